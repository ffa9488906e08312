"""Real vLLM, with Octavo's plugin off, judges `check` and `plan`."""

import re

import damage
import pytest
import tiny
from damage import DAMAGES, ids
from engine import WIDE, WIDE_HYBRID, attempt, call, distance

import octavo
from octavo import Recipe

pytestmark = [pytest.mark.engines, pytest.mark.full]


@pytest.fixture(autouse=True)
def _stock(monkeypatch):
    monkeypatch.setenv("OCTAVO_VLLM_PLUGIN", "0")


def test_check_agrees_with_the_start_and_reads_the_log(tmp_path):
    dense, sparse = (tiny.save(tmp_path / name, name, **WIDE) for name in ("llama", "granitemoe"))
    recipes = {
        "w8a8": (dense, {}),
        "fp8": (dense, {"scheme": "fp8"}),
        "w8a16": (dense, {"scheme": "w8a16"}),
        "gptq": (dense, {"format": "gptq"}),
        "static-fp8": (dense, {"scheme": "fp8", "static": True}),
        "ascend": (dense, {"format": "ascend"}),
        "experts": (sparse, {"scheme": "fp8"}),
        "narrow-heads": (tiny.save(tmp_path / "narrow"), {}),
    }
    for name, (source, choices) in recipes.items():
        octavo.quantize(source, tmp_path / name, Recipe(samples=4, **choices), verify=False)
    folders = [dense, *(tmp_path / name for name in recipes)]
    folders += [damage.damaged(tmp_path / "w8a8", tmp_path / name, name) for name in DAMAGES]
    folders += [damage.damaged(dense, tmp_path / "float-without-norm", "no-norm")]

    prompt, rows = tiny.token_ids()[0].tolist(), {}
    for folder, (answer, log) in zip(folders, attempt(folders, prompt, tmp_path), strict=True):
        reference = tmp_path / "w8a8" if folder.name in DAMAGES else folder
        right = bool(answer) and distance(answer, reference, prompt) < 0.2
        verdict, read = octavo.check(folder, gpu="cpu", vllm="0.32.0"), octavo.check(log=log)
        rows[folder.name] = verdict["starts"], bool(answer), verdict["ok"], right, ids(read)
    for name, (foretold, started, ok, right, causes) in rows.items():
        assert foretold == started and ok == right and bool(causes) != started, (name, rows[name])
    expected = {"w8a16": "no-kernel", "gptq": "no-kernel", "experts": "no-kernel", "cut": "damaged-file"}
    expected["cut-tokenizer"] = "damaged-file"
    expected |= {"half-a-group": "fused-group", "stray-tensor": "tensors", "static-fp8": "cpu-static-fp8"}
    assert {name: rows[name][4][0] for name in expected} == expected


def test_plan_gives_the_logged_capacity(tmp_path):
    long = {"max_position_embeddings": 16384}
    layers = ["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"] * 3 + ["full_attention"]
    windowed = {"num_hidden_layers": 7, "layer_types": layers, "sliding_window": 256}
    hybrid = tiny.save(tmp_path / "hybrid", "qwen3_5", **WIDE_HYBRID, **long)
    tiny.add_draft_head(hybrid)
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "enable_prefix_caching": False}
    cases = [
        (tiny.save(tmp_path / "dense", **WIDE, **long), {}),
        (tiny.save(tmp_path / "windowed", "gemma3_text", **windowed, **long), {}),
        (hybrid, {"language_model_only": True}),
        (hybrid, {"language_model_only": True, **drafting}),
    ]
    # 2,048 is the server's default for a step.
    limits = {"max_model_len": 10_000, "max_num_batched_tokens": 2048}
    requests = [{"model": model, "prompt": [5, 6], "plugin": False, "options": limits | more} for model, more in cases]
    for (model, more), (_, log) in zip(cases, call("run_vllm.py", requests, tmp_path), strict=True):
        mtp = 2 * ("speculative_config" in more)
        planned = octavo.plan(model, "cpu", vllm="0.32.0", max_model_len=10_000, kv_memory="256MiB", mtp=mtp)
        tokens, times = re.search(r"KV cache size: ([\d,]+) tokens.*?([\d.]+)x", log.read_text(), re.DOTALL).groups()
        assert (f"{planned['kv_tokens']:,}", f"{planned['max_concurrency']:.2f}") == (tokens, times), model.name
        assert octavo.check(log=log)["logged"]["kv_tokens"] == planned["kv_tokens"]
