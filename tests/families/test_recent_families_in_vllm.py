"""Real vLLM runs a tiny model of each recent family, and judges its names, its KV scales and its planned capacity."""

import re
import shutil

import modern
import pytest
import tiny
import torch
from damage import ids
from engine import LATENT, UNSCALED, WIDE_HYBRID, call, distance

import octavo

pytestmark = [pytest.mark.engines, pytest.mark.full]

PROMPT = tiny.token_ids()[0].tolist()
LENGTH = 4096
# vLLM's CPU attention needs wide heads, and chunks that its blocks divide.
WIDE = {"hidden_size": 128, "max_position_embeddings": LENGTH}
# The changes to each tiny config. Some are keys of the published configs that only vLLM reads.
RUNS = {
    "deepseek_v2": LATENT | UNSCALED,
    "deepseek_v3": LATENT | UNSCALED,
    "glm4_moe": {},
    "glm4_moe_lite": LATENT,
    "gemma4": {},
    "gpt_oss": {"rope_parameters": modern.DECODERS["gpt_oss"]["rope_parameters"] | {"factor": LENGTH / 32}},
    "lfm2": {"conv_dim": 128, "block_dim": 128},
    "lfm2_moe": {},
    "llama4": {"attention_chunk_size": 128},
    "nemotron_h": {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5},
    "qwen3_next": WIDE_HYBRID,
    "qwen3_vl": {"hidden_size": 64},
    "qwen3_vl_moe": {"hidden_size": 64, "moe_intermediate_size": 96, "norm_topk_prob": True},
}
# For each float model that the CPU backend cannot run: the changes, the end of vLLM's log, and the plan's finding.
FAILS = {
    "deepseek_v32": (LATENT | UNSCALED, "Sparse Attention is not supported", "cpu-sparse-attention"),
    "glm_moe_dsa": (LATENT, "Sparse Attention is not supported", "cpu-sparse-attention"),
    # With AVX-512 BF16, vLLM imports this model earlier, and its worker fails sooner, on what that import brought in.
    "kimi_linear": (LATENT, "No module named 'cutlass'|'_lib_fn_wrapper' object", "cpu-architecture"),
    "minimax_m2": ({}, 'assert self.scoring_func == "softmax"', "cpu-architecture"),
    "nemotron_h": ({}, "is_act_and_mul=False is supported only", "cpu-ungated-experts"),
}
# One part of a fused layer in each of the first two blocks. The later blocks have the same layers in 8 bits.
IGNORE = [
    r"re:.*layers\.0\..*\.(k_proj|kv_a_proj_with_mqa|in_proj|in_proj_qkvz)$",
    r"re:.*layers\.1\..*\.(up_proj|w1)$",
]


def request(model, **options):
    options |= {"max_model_len": LENGTH, "max_num_batched_tokens": 2048, "kv_cache_dtype": "bfloat16"}
    if "vision_config" in tiny.config(model):
        options["language_model_only"] = True
    if tiny.config(model)["model_type"].startswith("lfm2"):
        # With the CPU's rotary kernel, even the float model's answers are wrong.
        options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    return {"model": model, "prompt": PROMPT, "plugin": True, "cache_scales": True, "options": options}


def quantized(folder, name):
    source, out = tiny.save(folder / f"float-{name}", name, **WIDE | RUNS[name]), folder / name
    if name == "qwen3_vl_moe":  # The published files have these the other way round.
        transposed = {key: value.mT.contiguous() for key, value in tiny.tensors(source).items() if ".experts." in key}
        tiny.edit_tensors(source, lambda stored: stored.update(transposed))
    if name in ("deepseek_v3", "glm4_moe"):
        tiny.add_draft_block(source)
    cache = "none" if name.startswith("lfm2") else "fp8"
    octavo.quantize(source, out, octavo.Recipe(samples=4, ignore=IGNORE, kv_cache=cache), verify=False)
    return out


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, its folder, vLLM's answer and its log. vLLM is imported once."""
    folder = tmp_path_factory.mktemp("recent")
    requests = {name: request(quantized(folder, name)) for name in RUNS}
    for name, (changes, *_) in FAILS.items():
        source = tiny.save(folder / f"fails-{name}", name, **WIDE | changes)
        requests[source.name] = request(source, enable_prefix_caching=False)
    # With another router, vLLM runs MiniMax, but then only vLLM itself can say what the answers should be.
    source, out = folder / "fails-minimax_m2", folder / "minimax_m2"
    octavo.quantize(source, out, octavo.Recipe(samples=4, ignore=IGNORE), verify=False)
    softmax = {"scoring_func": "softmax"}
    requests |= {f"softmax-{model.name}": request(model, hf_overrides=softmax) for model in (source, out)}
    found = call("run_vllm.py", list(requests.values()), folder)
    return {name: (one["model"], *result) for (name, one), result in zip(requests.items(), found, strict=True)}


def started(results, name):
    model, answer, log = results[name]
    assert answer, log.read_text()[-1000:]
    return model, answer, log


@pytest.mark.parametrize("name", RUNS)
def test_vllm_computes_what_octavo_does(results, tmp_path, name):
    out, answer, _ = started(results, name)
    assert octavo.check(out, gpu="cpu", vllm="0.32.0", kv_cache="none")["starts"]
    # vLLM ran with a 16-bit cache, because its CPU build has an FP8 one only with AVX-512.
    plain = shutil.copytree(out, tmp_path / "plain")
    tiny.edit_config(plain, quantization_config=tiny.config(out)["quantization_config"] | {"kv_cache_scheme": None})
    assert distance(answer, plain, PROMPT) < 0.2


@pytest.mark.parametrize("name", [name for name in RUNS if not name.startswith("lfm2")])
def test_vllm_has_the_cache_scales_unless_check_says_otherwise(results, name):
    out, answer, _ = started(results, name)
    tensors = tiny.tensors(out)
    keys = sorted(key for key in tensors if key.endswith(".k_scale"))
    ours = [[tensors[key].item(), tensors[key.replace(".k_scale", ".v_scale")].item()] for key in keys]
    dropped = "kv-scales-dropped" in ids(octavo.check(out, gpu="H100", vllm="0.32.0"), "warning")
    assert ours and answer["cache_scales"] == ([[1, 1]] * len(ours) if dropped else ours)
    if name == "gemma4":  # The last two blocks read the cache of the first two, with scales of their own.
        assert ours[2:] == ours[:2]


@pytest.mark.parametrize("name", RUNS)
def test_plan_gives_the_logged_capacity(results, name):
    out, _, log = started(results, name)
    planned = octavo.plan(out, "cpu", vllm="0.32.0", max_model_len=LENGTH, kv_memory="256MiB", kv_cache="none")
    assert planned["kv_tokens"] == octavo.check(log=log)["logged"]["kv_tokens"]


@pytest.mark.parametrize("name", FAILS)
def test_the_cpu_backend_lacks_the_float_model_too(results, name):
    (source, answer, log), (_, error, finding) = results[f"fails-{name}"], FAILS[name]
    assert not answer and re.search(error, log.read_text()[-1000:])
    assert finding in ids(octavo.plan(source, "cpu", vllm="0.32.0"))


def test_vllm_loads_minimax(results):
    names = "softmax-fails-minimax_m2", "softmax-minimax_m2"
    original, rounded = (torch.tensor(started(results, name)[1]["logprobs"]) for name in names)
    assert 0 < (rounded - original).abs().mean() / original.std() < 0.2
