"""Real vLLM runs `quant_method: fp8`, ModelOpt's FP8 and what Octavo makes of them, on the plugin's kernels."""

import json
import re

import foreign
import multimodal
import pytest
import tiny
from engine import ask, distance, runnable

import octavo
from octavo.families.known import FP8_TOWERS_IN_VLLM

pytestmark = [pytest.mark.engines, pytest.mark.full]

PROMPT = tiny.token_ids()[0].tolist()
# What stays in float: one part of a fused layer, and one block's experts.
FAMILIES = {
    "llama": ["layers.0.*.k_proj", "layers.1.*.up_proj"],
    "phi3": ["layers.0.*.qkv_proj"],
    "lfm2_moe": ["layers.0.*.in_proj", "layers.0.*.w1", "layers.1.*.experts"],
    "nemotron_h": ["layers.0.*.in_proj"],
    "deepseek_v3": ["layers.0.*.q_a_proj", "layers.1.*.experts"],
    "qwen3_5_moe": ["layers.0.*.in_proj_qkv", "layers.1.*.experts"],
    **{
        name: ["layers.1.*.k_proj", "layers.1.*.experts"]
        for name in ("mixtral", "qwen2_moe", "granitemoe", "glm4_moe", "qwen3_next", "qwen3_vl_moe", "llama4")
    },
}
CACHED = "llama", "qwen2_moe", "qwen3_5_moe"
# vLLM would read a router that the config does not list as FP8.
FLOATS = ["lm_head", *(f"model.layers.{n}.mlp.{name}" for n in range(3) for name in ("gate", "shared_expert_gate"))]


def in_fp8(source, out, **choices):
    record = octavo.quantize(
        source, out, octavo.Recipe(format="fp8", group_size=32, samples=4, **choices), verify=False
    )
    assert "vllm" in record["loaders"]
    return out


def assert_agrees(results, limit=0.15):
    """A layer that is loaded wrongly gives about 1, or NaN."""
    assert not {name: log.read_text()[-500:] for name, (_, answer, log) in results.items() if not answer}
    distances = {name: distance(answer, model, PROMPT) for name, (model, answer, _) in results.items()}
    assert all(value < limit for value in distances.values()), distances


def test_float_layers_experts_and_cache_scales(tmp_path):
    requests = {}
    for name, ignore in FAMILIES.items():
        out = in_fp8(
            runnable(tmp_path, name), tmp_path / name, ignore=ignore, kv_cache="fp8" if name in CACHED else "none"
        )
        requests[name] = {"model": out, "cache_scales": True}
    assert_agrees(results := ask(requests, PROMPT, tmp_path))
    for out, answer, _ in map(results.get, CACHED):
        tensors = tiny.tensors(out)
        keys = sorted(key for key in tensors if key.endswith(".k_scale"))
        ours = [[tensors[key].item(), tensors[key.replace(".k_scale", ".v_scale")].item()] for key in keys]
        assert ours and answer["cache_scales"] == ours


def test_towers_stay_in_float(tmp_path):
    requests = {}
    for name in sorted(FP8_TOWERS_IN_VLLM):
        if name in ("idefics3", "llava"):
            source = multimodal.save_vision(tmp_path / f"float-{name}", name)
            heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
            tiny.edit_config(source, text_config=tiny.config(source)["text_config"] | heads)
        else:
            source = runnable(tmp_path, name)
        requests[name] = {"model": in_fp8(source, tmp_path / name), "layers": True}
    for name, (_, answer, log) in ask(requests, PROMPT, tmp_path).items():
        assert answer, log.read_text()[-500:]
        assert answer["layers"] and all(re.search("(language|text)_model", layer) for layer in answer["layers"]), name


def from_modelopt(source, out, algorithm, rows, columns, shape_scales):
    def encode(name, weight):
        codes, scales, values = foreign.in_tiles(weight, rows, columns, powers_of_two=algorithm == "MXFP8")
        return {name: codes, f"{name}_scale": shape_scales(scales)}, values

    # vLLM matches these as substrings, so the name of a router would also match a dense model's gate_up_proj.
    ignore = FLOATS if "moe" in tiny.config(source)["model_type"] else ["lm_head"]
    described = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ignore}
    return foreign.rewrite(source, out, encode, described)[0]


def test_other_tools_checkpoints_and_their_conversions(tmp_path):
    llama, phi, qwen, deepseek = (runnable(tmp_path, name) for name in ("llama", "phi3", "qwen2_moe", "deepseek_v3"))
    wide = tiny.save(tmp_path / "wide", hidden_size=256, intermediate_size=256)
    checkpoints = [
        foreign.per_tensor_fp8(phi, tmp_path / "fused", static=True)[0],
        # These also have kv_b_proj in FP8.
        foreign.block_fp8(deepseek, tmp_path / "latent-blocks")[0],
        foreign.per_tensor_fp8(deepseek, tmp_path / "latent-tensors")[0],
        from_modelopt(qwen, tmp_path / "mx", "MXFP8", 1, 32, foreign.exponents),
        from_modelopt(llama, tmp_path / "rows", "FP8_PER_CHANNEL_PER_TOKEN", 1, None, lambda scales: scales[:, 0]),
        from_modelopt(wide, tmp_path / "blocks", "FP8_PB_WO", 128, 128, lambda scales: scales[:, None, :, None]),
    ]
    dynamic, _ = foreign.per_tensor_fp8(qwen, tmp_path / "dynamic")
    tiny.edit_config(
        dynamic, quantization_config=tiny.config(dynamic)["quantization_config"] | {"ignored_layers": FLOATS}
    )
    static, _ = foreign.modelopt(qwen, tmp_path / "static")
    described = json.loads((static / "hf_quant_config.json").read_text())
    described["quantization"]["exclude_modules"] = FLOATS
    (static / "hf_quant_config.json").write_text(json.dumps(described))
    for checkpoint in dynamic, static:
        checkpoints.append(checkpoint)
        for format in "fp8", "compressed-tensors":
            checkpoints.append(tmp_path / f"{checkpoint.name}-{format}")
            assert "vllm" in octavo.convert(checkpoint, checkpoints[-1], format)["loaders"]
    assert_agrees(ask({out.name: {"model": out} for out in checkpoints}, PROMPT, tmp_path))


def test_stock_vllm_runs_none_of_them_without_amx(tmp_path):
    llama = runnable(tmp_path, "llama")
    octavo.quantize(llama, tmp_path / "mx", octavo.Recipe(scheme="mxfp8"), verify=False)
    errors = {
        in_fp8(llama, tmp_path / "blocks"): "Failed to find a kernel",
        tmp_path / "mx": "Failed to find a kernel",
        foreign.per_tensor_fp8(llama, tmp_path / "tensors")[0]: "static_scaled_fp8_quant",
    }
    for out, answer, log in ask({out: {"model": out, "plugin": False} for out in errors}, PROMPT, tmp_path).values():
        assert not answer and errors[out] in log.read_text()
