"""Real vLLM judges `--include head`, `embeddings` and `mtp`."""

from itertools import cycle

import modern
import pytest
import tiny
import torch
from engine import ask, distance, runnable
from transformers import AutoTokenizer

import octavo
from octavo.families.known import HEAD_IN_VLLM
from octavo.formats import autogptq, compressed_tensors

pytestmark = [pytest.mark.engines, pytest.mark.full]

PROMPT = tiny.token_ids()[0].tolist()
TABLES = "head", "embeddings"
WRAPPED = {inner: outer for outer, (inner, _) in (tiny.WRAPPERS | modern.WRAPPERS).items() if inner.endswith("_text")}
# The CPU build has no sparse attention.
RUNNABLE = sorted(WRAPPED.get(name, name) for name in HEAD_IN_VLLM - {"deepseek_v32"})


def made(source, out, **choices):
    octavo.quantize(source, out, octavo.Recipe(samples=4, **choices), verify=False)
    return out


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    requests = {
        name: {"model": made(runnable(folder, name), folder / name, include=TABLES, scheme=scheme), "layers": True}
        for name, scheme in zip(RUNNABLE, cycle(["w8a8", "w8a16"]))
    }
    # With this router, the CPU build runs MiniMax, but computes something else.
    requests["minimax_m2"]["options"] = {"hf_overrides": {"scoring_func": "softmax"}}
    return ask(requests, PROMPT, folder)


@pytest.mark.parametrize("name", RUNNABLE)
def test_vllm_loads_the_tables_of_each_listed_family(listed, name):
    out, answer, log = listed[name]
    assert answer, log.read_text()[-1000:]
    assert any(layer.endswith("lm_head") for layer in answer["layers"])
    assert distance(answer, out, PROMPT) < (0.5 if name == "minimax_m2" else 0.2)


def test_vllm_loads_a_head_in_gptqs_layout(tmp_path):
    requests = {}
    for family, group_size in ("llama", None), ("qwen3_moe", 32), ("qwen3_5", 32):
        source = runnable(tmp_path, family, vocab_size=320)
        for format in "auto-round", "gptq":
            out = made(source, tmp_path / f"{family}-{format}", include="head", format=format, group_size=group_size)
            requests[family, format] = {"model": out, "layers": True}
    for out, answer, log in ask(requests, PROMPT, tmp_path).values():
        assert answer, log.read_text()[-1000:]
        assert "lm_head.qweight" in tiny.tensors(out) and distance(answer, out, PROMPT) < 0.2


def test_vllm_cannot_pad_a_head_in_gptqs_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(autogptq, "_VOCABULARY_STEP", 32)
    out = made(runnable(tmp_path, "llama", vocab_size=288), tmp_path / "out", include="head", format="gptq")
    ((_, answer, log),) = ask({"odd": {"model": out}}, PROMPT, tmp_path).values()
    assert not answer and "must match the size of tensor" in log.read_text()


def test_vllm_stops_on_the_tables_that_octavo_does_not_offer_it(tmp_path, monkeypatch):
    for known in "EMBEDDING_IN_VLLM", "HEAD_IN_VLLM":
        monkeypatch.setattr(compressed_tensors, known, {"mixtral", "qwen3_next", "llama"})
    cases = {
        "embedding": ("mixtral", {"include": "embeddings"}, "no module or parameter named 'embed_tokens.weight_packed"),
        "head": ("qwen3_next", {"include": "head"}, "no module or parameter named 'lm_head.weight_packed"),
        **{f"torchao-{table}": ("llama", {"include": table, "format": "torchao"}, "tensor_data") for table in TABLES},
    }
    requests = {
        name: {"model": made(runnable(tmp_path, family), tmp_path / name, **choices)}
        for name, (family, choices, _) in cases.items()
    }
    for name, (_, answer, log) in ask(requests, PROMPT, tmp_path).items():
        assert not answer and cases[name][2] in log.read_text()


def test_a_quantized_draft_head_proposes_what_a_float_one_does(tmp_path):
    speculating = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}, "enable_prefix_caching": False}
    recipes = {"fp8": ({"format": "fp8", "group_size": 32}, ()), "w8a8": ({}, TABLES)}
    requests = {}
    for family in "deepseek_v3", "glm4_moe", "qwen3_5", "qwen3_5_moe":
        source = runnable(tmp_path, family)
        (tiny.add_draft_head if family.startswith("qwen") else tiny.add_draft_block)(source)
        for name, (choices, tables) in recipes.items():
            for draft in (), ("mtp",):
                out = made(source, tmp_path / f"{family}-{name}-{len(draft)}", include=tables + draft, **choices)
                requests[family, name, bool(draft)] = {"model": out, "options": speculating, "draft": True}
        assert octavo.check(out)["ok"]
    results = ask(requests, PROMPT, tmp_path)
    assert not {case: log.read_text()[-500:] for case, (_, answer, log) in results.items() if not answer}
    logits = {case: torch.tensor(answer["draft"]) for case, (_, answer, _) in results.items()}
    errors = {case: tiny.error(logits[case], logits[*case[:2], False]) for case in logits if case[2]}
    assert all(0 < error < 0.1 for error in errors.values()), errors


def test_compiled_and_on_two_ranks(tmp_path):
    source = runnable(tmp_path, "qwen2_moe")
    out = made(source, tmp_path / "out", scheme="mxfp8", include=TABLES, ignore="experts")
    options = {"compiled": {"enforce_eager": False}, "split": {"tensor_parallel_size": 2}}
    requests = {name: {"model": out, "options": one} for name, one in options.items()}
    for _, answer, log in ask(requests, PROMPT, tmp_path).values():
        assert answer, log.read_text()[-1000:]
        assert distance(answer, out, PROMPT) < 0.1


def test_smollm_answers_with_8_bit_tables_and_in_blocks(tmp_path):
    recipes = {"tables": {"include": TABLES, "scheme": "w8a16"}, "blocks": {"format": "fp8", "group_size": 64}}
    requests = {
        name: {"model": made(tiny.SMOLLM, tmp_path / name, **one), "tokens": 12} for name, one in recipes.items()
    }
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(tiny.SMOLLM).apply_chat_template(question, add_generation_prompt=True)
    for out, answer, log in ask(requests, prompt["input_ids"], tmp_path).values():
        assert answer, log.read_text()[-1000:]
        assert "Paris" in answer["text"] and distance(answer, out, prompt["input_ids"]) < 0.1
