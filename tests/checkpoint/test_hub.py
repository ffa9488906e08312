"""Models from the Hub, which a server on loopback stands in for."""

import hashlib
import json
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import adapters
import foreign
import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import octavo
from octavo import OctavoError, Recipe

COMMIT = "c" * 40
FP8 = Recipe(scheme="fp8")


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` as any model. Each kind of request first fails `server.failures` times."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests[self.command, path] += 1
        name = path.partition("/resolve/")[2].partition("/")[2]
        if server.requests[self.command, path] <= server.failures:
            return self.reply(server.status, b"", {})
        if path.startswith("/api/"):
            return self.reply(200, json.dumps(self.describe(path)).encode(), {})
        if name not in self.files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        data = self.files[name]
        headers = {"ETag": hashlib.sha1(data).hexdigest()}
        if asked := self.headers.get("Range"):
            first, _, last = asked.removeprefix("bytes=").partition("-")
            part = data[int(first) : int(last) + 1 if last else None]
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        elif self.command == "GET":
            server.downloaded.append(name)
        self.reply(206 if asked else 200, part if asked else data, headers, server.cutting and "safetensors" in name)

    do_HEAD = do_GET

    @property
    def files(self):
        return self.server.adapter if "/a/adapter/" in self.path else self.server.files

    def describe(self, path):
        sizes = {name: len(data) for name, data in self.files.items()}
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()]
            return tree if path.endswith(("main", COMMIT)) else []
        return {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": n, "size": size} for n, size in sizes.items()]}

    def reply(self, status, data, headers, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data[:0] if cut else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(original, use_hub, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = tiny.snapshot(original()) | {"README.md": b"---\nlicense: mit\n---\n"}
        vars(server).update(requests=Counter(), downloaded=[], failures=0, status=503, cutting=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_hub(server)
        # The client's waits between its attempts.
        for module in _http, file_download:
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None}))
        yield server
        server.shutdown()


def test_offline_the_cache_of_transformers_is_enough(hub, quantized, out, monkeypatch):
    AutoModelForCausalLM.from_pretrained("a/b"), AutoTokenizer.from_pretrained("a/b")
    huggingface_hub.snapshot_download("a/b", allow_patterns="config.json")  # The cache then knows what it lacks.
    assert "README.md" not in hub.downloaded
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert octavo.quantize("a/b", out, FP8)["source"]["revision"] == COMMIT
    assert tiny.weights(out) == tiny.weights(quantized(scheme="fp8"))
    assert octavo.evaluate(out, samples=1)["ok"] and octavo.plan("a/b", "L4")["fits"] and octavo.check("a/b")["ok"]
    assert not hub.requests


def test_offline_an_embedder_is_said_to_lack_its_pooling(hub, original, out, monkeypatch):
    hub.files = tiny.snapshot(original("bert")) | {"modules.json": b"[]"}
    AutoModel.from_pretrained("a/b"), AutoTokenizer.from_pretrained("a/b")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    octavo.quantize("a/b", out, FP8)
    assert "may pool differently" in (out / "README.md").read_text()


def test_offline_what_the_cache_lacks_is_named(hub, out, monkeypatch):
    octavo.plan("a/b", "L4")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for model in "a/b", "a/other":
        with pytest.raises(OctavoError, match="HF_HUB_OFFLINE is set"):
            octavo.quantize(model, out, FP8)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_passing_failures_are_waited_out(hub, quantized, out, status):
    hub.failures, hub.status = 2, status
    assert octavo.quantize("a/b", out, FP8, dry_run=True)["output_bytes"] and "model.safetensors" not in hub.downloaded
    hub.requests.clear()
    octavo.quantize("a/b", out, FP8)
    assert tiny.weights(out) == tiny.weights(quantized(scheme="fp8"))
    assert "license: mit" in (out / "README.md").read_text()


def test_a_hub_that_stays_down_is_named_and_the_cache_serves(hub, tmp_path, out):
    hub.failures = 1000
    with pytest.raises(OctavoError, match=r"503.*then run again"):
        octavo.quantize("a/b", out, FP8)
    hub.failures = 0
    octavo.quantize("a/b", out, FP8, verify=False)
    hub.failures = 1000
    octavo.quantize("a/b", tmp_path / "again", FP8, verify=False)
    assert tiny.weights(tmp_path / "again") == tiny.weights(out)


def test_a_cut_download(hub, quantized, tmp_path, out):
    hub.cutting = True
    with pytest.raises(OctavoError, match="then run again"):
        octavo.quantize("a/b", out, FP8)
    assert not list(tmp_path.glob("out*"))
    hub.cutting = False
    octavo.quantize("a/b", out, FP8)
    assert tiny.weights(out) == tiny.weights(quantized(scheme="fp8"))


def test_the_disk_is_checked_before_any_weight_is_downloaded(hub, tmp_path, out, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OctavoError, match=r"100.0 kB free.*HF_HOME"):
        octavo.quantize("a/b", out, FP8)
    assert "model.safetensors" not in hub.downloaded


def test_the_weights_get_a_progress_bar(hub, out, monkeypatch):
    totals, real = [], huggingface_hub.utils.tqdm.__init__

    def record(bar, *args, **options):
        totals.append(None if options.get("disable") else options.get("total"))
        real(bar, *args, **options)

    monkeypatch.setattr(huggingface_hub.utils.tqdm, "__init__", record)
    octavo.quantize("a/b", out, FP8, verify=False)
    assert len(hub.files["model.safetensors"]) in totals


@pytest.mark.parametrize(
    ("files", "saying"),
    [
        ({"adapter_config.json": b'{"peft_type": "IA3"}', "adapter_model.safetensors": b"1"}, "IA3 adapter"),
        ({"adapter_config.json": b"{}", "config.json": None}, "but no adapter_model.safetensors"),
        ({"config.json": None}, "has no config.json"),
        ({"generation_config.json": b"{"}, "not valid JSON"),
        ({"tokenizer.json": None}, "has no tokenizer"),
    ],
)
def test_refusals_come_before_the_weights(hub, out, files, saying):
    hub.files = {name: data for name, data in (hub.files | files).items() if data}
    with pytest.raises(OctavoError, match=saying):
        octavo.quantize("a/b", out, FP8, verify=False)
    assert not any("safetensors" in name for name in hub.downloaded)


def test_a_model_with_its_own_code_is_refused_or_planned_without_its_weights(hub, out):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"model_type": "mine"}).encode()
    with pytest.raises(OctavoError, match="add --no-verify"):
        octavo.quantize("a/b", out, FP8)
    assert octavo.quantize("a/b", out, FP8, verify=False, dry_run=True)["coverage"]["block_share"] == 1
    assert "model.safetensors" not in hub.downloaded


def test_only_the_models_files_are_downloaded(hub, out):
    config = json.loads(hub.files["config.json"]) | {"auto_map": {"AutoModel": "mine.Model"}}
    needed = {"config.json": json.dumps(config).encode(), "mine.py": b"from .parts import Part", "parts.py": b"#"}
    unneeded = {"data/train.jsonl": b"{}", "onnx/model.onnx": b"1", "pytorch_model.bin": b"1", "train.py": b"#"}
    hub.files |= needed | unneeded
    assert octavo.quantize("a/b", out, FP8, verify=False)["files_left_out"] == list(unneeded)
    assert (out / "parts.py").exists() and not unneeded.keys() & set(hub.downloaded)


@pytest.mark.parametrize("beside", [{}, {"config.json": b'{"model_type": "other"}'}], ids=["alone", "with a config"])
def test_of_several_gguf_files_only_one_is_downloaded(hub, source, tmp_path, out, monkeypatch, beside):
    data = foreign.lone_gguf(source, tmp_path / "own", tmp_path / "one.gguf").read_bytes()
    hub.files = {"Q8_0/b-Q8_0.gguf": data, "b-Q4_K_M.gguf": b"", "README.md": hub.files["README.md"], **beside}
    assert octavo.plan("a/b", "L4")["format"] == "gguf" and not set(hub.downloaded) - set(beside)
    with pytest.raises(OctavoError, match=r"no GGUF file with Q6_K in the name.*b-Q4_K_M\.gguf"):
        octavo.load("a/b:Q6_K")
    hub.files["c-Q8_0.gguf"] = b""
    with pytest.raises(OctavoError, match=r"several GGUF files.*as in a/b:Q8_0/b-Q8_0\.gguf"):
        octavo.load("a/b")
    assert octavo.quantize("a/b:b-q8_0", out, FP8, verify=False)["source"]["revision"] == COMMIT
    assert set(hub.downloaded) == {"Q8_0/b-Q8_0.gguf", "README.md", *beside}
    assert "license: mit\nlibrary_name: transformers\nbase_model: a/b\n" in (out / "README.md").read_text()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert octavo.evaluate(out, samples=1)["ok"] and octavo.check("a/b:Q8_0")["ok"]


def test_an_adapter_and_its_base(hub, original, tmp_path, out, monkeypatch):
    adapter, merged = adapters.save(original(), tmp_path)
    hub.adapter = tiny.snapshot(adapter)
    with pytest.raises(OctavoError, match="names the local folder"):
        octavo.quantize("a/adapter", out, FP8)
    shutil.rmtree(tmp_path / "cache")
    settings = json.loads(hub.adapter["adapter_config.json"]) | {"base_model_name_or_path": "a/b"}
    hub.adapter["adapter_config.json"] = json.dumps(settings).encode()
    assert octavo.quantize("a/adapter", out, FP8, dry_run=True) and "model.safetensors" not in hub.downloaded

    data = huggingface_hub.ModelCard(octavo.quantize("a/adapter", out, FP8)["card"]).data
    assert (data.base_model, data.base_model_relation, data.license) == (["a/adapter", "a/b"], "quantized", "mit")
    octavo.quantize(merged, tmp_path / "expected", FP8)
    assert tiny.weights(out) == tiny.weights(tmp_path / "expected")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert octavo.evaluate(out, samples=1)["ok"]
