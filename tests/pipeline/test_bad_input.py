"""Each fault exits 2 with its cause and remedy, and leaves nothing behind."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tiny
import torch

from octavo import OctavoError, Recipe

LAYER = "model.layers.2.mlp.up_proj.weight"


@pytest.fixture
def refused(cli, out):
    def check(model, *flags, saying):
        before = set(out.parent.iterdir())
        result = cli("quantize", model, "-o", out, "--samples", 2, *flags, "--json")
        assert result.exit_code == 2
        reply = json.loads(result.stdout)
        assert not reply["ok"] and reply["error"] in result.stderr
        assert all(words in reply["error"] for words in saying), reply["error"]
        assert set(out.parent.iterdir()) == before

    return check


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--scheme", "w4a16"], ["w4a16", "'w8a8', 'w8a16', 'fp8'"]),
        (["--group-size", 32], ["--scheme w8a16"]),
        (["--scheme", "w8a16", "--group-size", 64], ["does not divide 96", "down_proj", "Use 32"]),
        (["--scheme", "w8a16", "--group-size", 0], ["--group-size", "greater than 0"]),
        (["--ignore", "dwon_proj"], ["matches no module", "down_proj"]),
        (["--ignore", "re:("], ["not a regular expression"]),
        (["--scheme", "w8a16", "--static"], ["Drop --static"]),
        (["--max-kl", 0], ["--max-kl", "greater than 0"]),
        (["--max-kl", "nan"], ["--max-kl"]),
        (["--max-memory", "lots"], ["8GiB"]),
        (["--rotate", "r3"], ["'r1r2'"]),
        (["--recipe", "absent.yaml"], ["no recipe 'absent.yaml'"]),
        (["--ignore", "*"], ["no layer to quantize"]),
        (["--calib", "absent.txt"], ["no file 'absent.txt'"]),
    ],
)
def test_flags(refused, original, flags, saying):
    refused(original(), *flags, saying=saying)


def test_an_unknown_recipe_key():
    with pytest.raises(OctavoError, match=r"no key 'sheme'.*scheme"):
        Recipe(sheme="fp8")


def test_not_a_model(refused, source, tmp_path):
    refused(tmp_path / "absent", saying=["no folder"])
    refused(source / "config.json", saying=["is a file"])
    (source / "config.json").write_text("{")
    refused(source, saying=["not valid JSON"])
    (source / "config.json").unlink()
    refused(source, saying=["no config.json"])


def test_already_quantized(refused, quantized, tmp_path):
    refused(quantized(), saying=["already quantized", "original"])
    undeclared = shutil.copytree(quantized(), tmp_path / "undeclared")
    tiny.edit_config(undeclared, quantization_config=None)
    refused(undeclared, saying=["declares no quantization", "weight_scale"])


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"model_type": "mine"}, ["never runs a checkpoint's own code", "--no-verify"]),
        ({"architectures": ["LlamaForMultipleChoice"]}, ["LlamaForMultipleChoice"]),
        ({"hidden_size": "wide"}, ["cannot build"]),
        ({"intermediate_size": 128}, ["shape", "belong together"]),
        ({"num_hidden_layers": 4}, ["lacks model.layers.3"]),
        ({"num_hidden_layers": 9999}, ["is 9,999, but its weights have no more than 3"]),
    ],
)
def test_configs(refused, source, changes, saying):
    tiny.edit_config(source, **changes)
    refused(source, saying=saying)


def test_damaged_shards(refused, tmp_path):
    source = tiny.save(tmp_path / "source", saving={"max_shard_size": "100KB"})
    shard = sorted(source.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-10])
    refused(source, saying=[shard.name, "truncated"])
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(source, saying=["git lfs pull"])
    shard.unlink()
    refused(source, saying=[shard.name, "missing"])
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    refused(source, saying=["outside the model's folder"])


def test_a_pickle_is_never_run(refused, source, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (source / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, source / "pytorch_model.bin")
    refused(source, saying=["never loads"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
@pytest.mark.parametrize(("name", "value"), [(LAYER, torch.nan), (LAYER, -torch.inf), ("model.norm.weight", torch.inf)])
def test_non_finite_weights(refused, source, scheme, name, value):
    tiny.edit_tensors(source, lambda found: found[name].view(-1)[5].fill_(value))
    refused(source, "--scheme", scheme, saying=[name, "NaN or infinite"])


def test_no_tokenizer(refused, source):
    for path in source.glob("tokenizer*"):
        path.unlink()
    refused(source, saying=["has no tokenizer", "--tokenizer"])
    refused(source, "--no-smooth", "--no-verify", saying=["has no tokenizer"])


def test_too_little_disk(refused, source, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    refused(source, saying=["50.0 kB free", "larger disk"])


@pytest.mark.parametrize(
    ("model", "status", "code", "saying"),
    [
        ("owner/name", 403, "GatedRepo", "is gated"),
        ("owner/name", 404, "RepoNotFound", "neither a folder nor a model on the Hub"),
        ("owner/name@v9", 404, "RevisionNotFound", "no revision 'v9'"),
    ],
)
def test_what_the_hub_refuses(cli, use_hub, out, model, status, code, saying):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_hub(server)
        result = cli("quantize", model, "-o", out)
        server.shutdown()
    assert result.exit_code == 2
    assert saying in result.stderr and "Traceback" not in result.stderr
