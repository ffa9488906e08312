import hashlib
import json
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import damage
import foreign
import pytest
import tiny
import torch
from damage import DAMAGES, finding, ids

import octavo
from octavo import Recipe


@pytest.mark.parametrize("model_type", tiny.ARCHITECTURES)
def test_every_family_is_sound(original, quantized, model_type):
    for folder in original(model_type), quantized(model_type):
        result = octavo.check(folder)
        assert result["ok"] and not ids(result, "unknown"), result["findings"]


@pytest.mark.parametrize("format", ["compressed-tensors", "torchao", "auto-round", "gptq", "ascend"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5"])
def test_every_format_is_sound(quantized, model_type, format):
    result = octavo.check(quantized(model_type, format=format, ignore=("layers.1.mlp",)))
    assert result["ok"] and result["format"] == format and result["hashed"], result["findings"]


def test_gguf(source, out):
    tiny.add_merges(source)
    octavo.quantize(source, out, Recipe(format="gguf"), verify=False)
    assert octavo.check(out)["ok"] and ids(octavo.check(out, gpu="H100")) == ["gguf-format"]


@pytest.mark.parametrize("name", DAMAGES)
def test_damage(cli, quantized, out, name):
    result = cli("check", damage.damaged(quantized(), out, name), "--json")
    reply = json.loads(result.stdout)
    assert result.exit_code == 1 and not reply["ok"] and finding(reply, DAMAGES[name][1])["remedy"]


@pytest.mark.parametrize("format", ["gptq", "auto-round"])
def test_a_float_layer_that_the_config_does_not_declare(quantized, out, format):
    damage.copy(quantized(format=format, ignore=("layers.1.mlp",)), out)
    config = tiny.config(out)["quantization_config"]
    tiny.edit_config(out, quantization_config={k: v for k, v in config.items() if k not in ("dynamic", "extra_config")})
    assert ids(octavo.check(out)) == ["undeclared-float"]


def test_fused_parts_in_two_schemes(quantized, out):
    damage.copy(quantized(), out)
    config, other = tiny.config(out)["quantization_config"], tiny.config(quantized(scheme="fp8"))["quantization_config"]
    config["config_groups"]["other"] = other["config_groups"]["group_0"] | {"targets": [damage.LAYER]}
    tiny.edit_config(out, quantization_config=config)
    layer = {key: value for key, value in tiny.tensors(quantized(scheme="fp8")).items() if damage.LAYER in key}
    tiny.edit_tensors(out, lambda tensors: tensors.update(layer))
    assert "q_proj is fp8" in finding(octavo.check(out), "fused-group")["message"]


def test_kv_scales(quantized, out):
    assert "risk" in finding(octavo.check(quantized(), kv_cache="fp8"), "kv-scales-missing")["message"]
    damage.copy(quantized(kv_cache="fp8"), out)
    assert not octavo.check(out, kv_cache="fp8")["findings"]
    tiny.edit_tensors(out, lambda tensors: tensors.pop("model.layers.2.self_attn.v_scale"))
    tiny.edit_tensors(out, lambda tensors: tensors["model.layers.0.self_attn.k_scale"].zero_())
    assert ids(octavo.check(out)) == ["zero-scale", "kv-scales-missing"]


def test_hashes(quantized, out):
    shutil.copytree(quantized(), out)
    tiny.edit_tensors(out, lambda tensors: tensors[f"{damage.LAYER}.weight"][0, 0].bitwise_xor_(1))
    (out / "chat_template.jinja").write_text("edited")
    (out / "generation_config.json").unlink()
    assert ids(octavo.check(out)) == ["file-missing", "weights-changed", "file-changed"]
    (out / "octavo.json").write_text("{}")
    assert ids(octavo.check(out)) == ["damaged-manifest"]


def test_the_way_out_of_torchao_is_a_command_that_works(cli, original, tmp_path, monkeypatch):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig
    from transformers import AutoModelForCausalLM, TorchAoConfig

    monkeypatch.chdir(tmp_path)
    config = TorchAoConfig(Int8DynamicActivationInt8WeightConfig())
    theirs = AutoModelForCausalLM.from_pretrained(original("qwen3"), quantization_config=config)
    theirs.config.save_pretrained("their model")
    tiny.tokenizer().save_pretrained("their model")
    torch.save(theirs.state_dict(), "their model/pytorch_model.bin")
    refused = octavo.check("their model", gpu="A100", vllm="0.12.0")
    assert ids(refused) == ["torchao-int-mm"] and refused["starts"] is False
    assert cli(*shlex.split(refused["findings"][0]["command"])[1:]).exit_code == 0
    after = cli("check", "their model-new", "--gpu", "A100", "--vllm", "0.12.0")
    assert after.exit_code == 0 and all(word in after.stdout for word in ("CUTLASS int8", "faster", "not run"))


def test_experts_by_release(tmp_path, out):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    sizes |= {"num_attention_heads": 8, "linear_num_value_heads": 8}
    source = tiny.save(tmp_path / "source", "qwen3_5_moe", **sizes)
    octavo.quantize(source, out, Recipe(format="auto-round", group_size=32), verify=False)
    assert ids(octavo.check(out, gpu="3090", tp=2, vllm="0.20.1")) == ["marlin-int8-experts"]
    accepted = octavo.check(out, gpu="3090", tp=2, vllm="0.23.0")
    assert accepted["ok"] and accepted["starts"] and accepted["speed"] == "smaller"
    assert {kernel["name"] for kernel in accepted["kernels"]} == {"Marlin", "Marlin experts", "float"}
    unknown = octavo.check(out, gpu="3090", vllm="0.99.0")
    assert unknown["ok"] and unknown["starts"] is None


def test_provenance(original, tmp_path, out):
    text, recipe = tmp_path / "text.jsonl", tmp_path / "recipe.yaml"
    text.write_text("\n".join(json.dumps({"text": f"Sample number {number} of this mix."}) for number in range(9)))
    lines = {"model": original("qwen3_5_text"), "rotate": "r1r2", "seq-len": 64, "calib": "[text.jsonl:4, built-in:2]"}

    def save(**changes):
        recipe.write_text("".join(f"{key}: {value}\n" for key, value in (lines | changes).items()))
        return recipe

    def differences(**changes):
        result = octavo.check(out, recipe=save(**changes))
        assert result["ok"] == result["provenance"]
        return " ".join(entry["message"] for entry in result["findings"] if entry["id"] == "provenance")

    # This family takes only R1, so the record differs from the recipe in its letter.
    octavo.quantize(lines["model"], out, save(), verify=False)
    assert not differences() and octavo.check(out, recipe=out / "octavo.json")["ok"]
    assert "seq_len: 32" in differences(**{"seq-len": 32}) and "method: gptq" in differences(method="optq")
    assert "text.jsonl:5" in differences(calib="[text.jsonl:5, built-in:2]") and "other" in differences(model="a/other")
    text.write_text(text.read_text().replace("mix", "set"))
    assert "does not hold the text" in differences()
    (out / "octavo.json").unlink()
    assert "No recipe is on record" in differences()


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"gpu": "B200"}, ("fp8", "compressed-tensors", None)),
        ({"gpu": "T4"}, ("w8a8", "compressed-tensors", "float16")),
        ({"gpu": "310P3"}, ("w8a8", "ascend", "float16")),
        ({"gpu": 3090, "scheme": "fp8"}, ("fp8", "compressed-tensors", None)),
        ({"gpu": "L4", "group_size": 32}, ("w8a16", "compressed-tensors", None)),
    ],
)
def test_quantize_chooses_for_the_hardware(original, out, choices, expected):
    record = octavo.quantize(original(), out, recipe := Recipe(samples=2, **choices), verify=False)
    assert tuple(record["recipe"][key] for key in ("scheme", "format", "dtype")) == expected
    assert record["notes"][0].startswith("Chosen for")
    result = octavo.check(out, gpu=choices["gpu"], recipe=recipe)
    assert result["starts"] and result["provenance"], result["findings"]


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("--gpu 5090 --scheme w8a8 --vllm 0.12.0", "Blackwell"),
        ("--gpu 310P3 --scheme w8a16", "patched"),
        ("--gpu A100 --format torchao", "16 rows"),
        ("--gpu A100 --tp 3", "--tp 1 or 2 or 4"),
        ("--gpu A100 --tp 2 --group-size 32", "do not divide"),
        ("--gpu A100 --format gguf", "Drop --gpu"),
    ],
)
def test_quantize_refuses_before_it_opens_the_weights(cli, source, out, flags, saying):
    (source / "model.safetensors").unlink()
    result = cli("quantize", source, "-o", out, *flags.split())
    assert result.exit_code == 1 and saying in result.stderr and not list(out.parent.glob("out*"))


def test_bad_input(cli, source):
    assert "--gpu" in cli("check", source, "--tp", 2).stderr and cli("check").exit_code == 2
    tiny.edit_config(source, quantization_config={"quant_method": "gptq", "bits": 4})
    result = cli("check", source)
    assert result.exit_code == 2 and "4-bit" in result.stderr


def test_a_hub_id_is_checked_from_its_headers(original, quantized, use_hub, tmp_path):
    formats = "compressed-tensors", "torchao", "gptq", "ascend"
    repos = {name: quantized(format=name, scheme="w8a16") for name in formats}
    repos["damaged"] = damage.damaged(quantized(), tmp_path / "damaged", "half-a-group")
    repos["changed"] = shutil.copytree(quantized(), tmp_path / "changed")
    tiny.edit_tensors(repos["changed"], lambda tensors: tensors["model.norm.weight"].add_(1))
    repos["modelopt"] = foreign.modelopt(original(), tmp_path / "modelopt", "W8A8_SQ_PER_CHANNEL")[0]
    repos["fp8"] = foreign.per_tensor_fp8(original(), tmp_path / "fp8", static=True)[0]
    whole = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].split("/")
            if parts[1] == "api":
                files = [
                    {"rfilename": name, "path": name, "type": "file", "oid": "0", "size": len(data)}
                    | {"lfs": {"sha256": (digest := hashlib.sha256(data).hexdigest()), "oid": digest}}
                    for name, data in tiny.snapshot(repos[parts[4]]).items()
                ]
                for file in files:
                    file["lfs"] |= {"size": file["size"], "pointerSize": 1}
                described = {"id": "/".join(parts[3:5]), "sha": "a" * 40, "siblings": files}
                data = json.dumps(files if "tree" in parts else described).encode()
            else:
                data = (repos[parts[2]] / parts[-1]).read_bytes()
                if span := self.headers.get("Range"):
                    start, stop = map(int, span.removeprefix("bytes=").split("-"))
                    data = data[start : stop + 1]
                elif self.command == "GET":
                    whole.append(parts[-1])
            self.send_response(200)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(data).hexdigest(), "Content-Length": len(data)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_hub(server)
        assert octavo.plan("o/modelopt", "A100")["format"] == "modelopt"
        results = [octavo.check(f"o/{name}", gpu="A100") for name in repos]
        server.shutdown()
    errors = [[], [], [], ["ascend-format"], ["fused-group"], ["weights-changed"], ["modelopt-int8"], []]
    assert list(map(ids, results)) == errors
    assert all("headers-only" in ids(result, "note") for result in results)
    assert "config.json" in whole and not [name for name in whole if name.endswith(".safetensors")]
