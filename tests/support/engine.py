"""Running real vLLM, in its own environment and with no network but loopback."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import tiny
import torch

import octavo
from octavo.deploy.hardware import this_cpu

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-vllm/bin"
# Without VNNI, vLLM's own int8 product saturates, which hides a wrong layer in noise. The plugin then stands in.
EXACT = bool({"avx512_vnni", "avx_vnni"} & this_cpu().features)

# vLLM's CPU attention needs wide heads, and it has one window for all of Qwen2's layers.
WIDE = {"hidden_size": 128, "intermediate_size": 128, "use_sliding_window": False}
WIDE_HYBRID = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
}
# Its latent attention needs the published width.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
UNSCALED = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
GRANITE_SHARED = {**tiny.DECODERS["granitemoe"], "shared_intermediate_size": 64}
# What each tiny config needs to run in vLLM. Some are keys of the published configs that only vLLM reads.
CHANGES = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT | UNSCALED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), WIDE_HYBRID | {"hidden_size": 64}),
    **dict.fromkeys(("glm4", "nemotron"), GROUPED),
    **{name: {"num_key_value_heads": 2} for name in ("stablelm", "apertus")},
    "exaone4": {**GROUPED, "sliding_window": 8, "sliding_window_pattern": 3},
    "glm4_moe_lite": LATENT,
    "granitemoehybrid": {**GRANITE_SHARED, "layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    "granitemoeshared": GRANITE_SHARED,
    "lfm2": {"conv_dim": 128, "block_dim": 128},
    "llama4": {"attention_chunk_size": 128},
    "nemotron_h": {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5},
    "qwen2": {"use_sliding_window": False},
    "qwen3_next": WIDE_HYBRID,
    "qwen3_vl": {"hidden_size": 64},
    "qwen3_vl_moe": {"hidden_size": 64, "moe_intermediate_size": 96, "norm_topk_prob": True},
}


def runnable(folder, model_type, **changes):
    """A tiny float model in the folder that vLLM's CPU build can run. It is made once."""
    source = folder / f"float-{model_type}"
    if source.exists():
        return source
    tiny.save(source, model_type, **{"hidden_size": 128} | CHANGES.get(model_type, {}) | changes)
    if model_type == "qwen3_vl_moe":  # The published files have these the other way round.
        transposed = {key: value.mT.contiguous() for key, value in tiny.tensors(source).items() if ".experts." in key}
        tiny.edit_tensors(source, lambda stored: stored.update(transposed))
    return source


def without_network():
    """A prefix that leaves a command only loopback. Where the system forbids it, vLLM's own settings must do."""
    for prefix in ["unshare", "-n"], ["unshare", "-rn"]:
        if shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def call(script, requests, folder):
    """For each request: its answer, or None if vLLM failed; and the path of its log."""
    folder = folder / f"vllm-{len(list(folder.glob('vllm-*')))}"
    folder.mkdir()
    places = [(folder / f"{index}.json", folder / f"{index}.log") for index in range(len(requests))]
    listed = [one | {"answer": answer, "log": log} for one, (answer, log) in zip(requests, places, strict=True)]
    (folder / "requests.json").write_text(json.dumps(listed, default=str))
    command = [BIN / "python", ROOT / "tests/engines" / script, folder / "requests.json"]
    subprocess.run([*without_network(), *command], check=True, timeout=300 + 400 * len(requests))
    return [(json.loads(answer.read_text()) if answer.exists() else None, log) for answer, log in places]


def answers(results):
    assert all(answer for answer, _ in results), [octavo.check(log=log)["findings"][:1] for _, log in results]
    return [answer for answer, _ in results]


def attempt(checkpoints, prompt, folder, plugin=False, **options):
    requests = [{"model": model, "prompt": prompt, "plugin": plugin, "options": options} for model in checkpoints]
    return call("run_vllm.py", requests, folder)


def ask(requests, prompt, folder):
    """Runs named requests with the plugin. For each name: its checkpoint, its answer or None, and its log."""
    listed = []
    for request in requests.values():
        config, options = tiny.config(request["model"]), {"kv_cache_dtype": "bfloat16"}
        if "vision_config" in config:
            options["language_model_only"] = True
        if config["model_type"].startswith("lfm2"):
            # With the CPU's rotary kernel, even the float model's answers are wrong.
            options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
        options |= request.get("options", {})
        listed.append({"prompt": prompt, "plugin": True, "tokens": 2} | request | {"options": options})
    found = call("run_vllm.py", listed, folder)
    return {name: (one["model"], *result) for name, one, result in zip(requests, listed, found, strict=True)}


def in_vllm(checkpoints, prompt, folder, **options):
    return answers(attempt(checkpoints, prompt, folder, **options))


def distance(answer, checkpoint, prompt):
    """The mean difference between vLLM's log-probabilities of the prompt and ours, as a share of their spread."""
    ids = torch.tensor(prompt)
    quantized = "quantization_config" in tiny.config(checkpoint) or (checkpoint / "hf_quant_config.json").exists()
    model = octavo.load(checkpoint) if quantized else tiny.pretrained(checkpoint)
    ours = tiny.logits(model, ids[None]).log_softmax(1)[:-1].gather(1, ids[1:, None])[:, 0]
    return float((torch.tensor(answer["logprobs"]) - ours).abs().mean() / ours.std())


def assert_vllm_agrees(checkpoints, folder, plugin=not EXACT, **options):
    prompt = tiny.token_ids()[0].tolist()
    found = in_vllm(checkpoints, prompt, folder, plugin=plugin, **options)
    distances = {out.name: distance(answer, out, prompt) for out, answer in zip(checkpoints, found, strict=True)}
    # A layer that is loaded wrongly gives about 1.
    assert max(distances.values()) < 0.2, distances


PROGRAMS = Path(os.environ.get("LLAMA_CPP") or ROOT / ".llama-cpp/bin")
