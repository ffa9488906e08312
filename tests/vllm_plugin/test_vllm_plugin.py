"""Real vLLM on Octavo's kernels, and behind `octavo serve`."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
from engine import BIN, ROOT, WIDE, WIDE_HYBRID, answers, assert_vllm_agrees, attempt, call, distance
from retrievers import EMBEDDER
from transformers import AutoTokenizer

import octavo
from octavo import Recipe

pytestmark = pytest.mark.engines
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def made(source, folder, recipes):
    for name, choices in recipes.items():
        octavo.quantize(source, folder / name, Recipe(samples=4, **choices), verify=False)
    return [folder / name for name in recipes]


def test_installing_octavo_moved_no_pin():
    listing = subprocess.run([BIN / "pip", "list", "--format=json"], capture_output=True, check=True).stdout
    installed = {one["name"].lower().replace("_", "-"): one["version"].partition("+")[0] for one in json.loads(listing)}
    lines = (ROOT / "tests/engines/vllm-pins.txt").read_text().lower().replace("_", "-").splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line and not line.startswith("#"))
    assert "octavo" in installed and {name: installed[name] for name in pins} == pins


def test_weight_only_and_block_layers_experts_and_tables(tmp_path):
    granite, qwen = (tiny.save(tmp_path / name, name, **WIDE) for name in ("granitemoe", "qwen3_moe"))
    blocks = {"scheme": "fp8-block", "group_size": 32, "include": ("head", "embeddings")}
    checkpoints = made(granite, tmp_path, {"w8a16": {"scheme": "w8a16"}}) + made(qwen, tmp_path, {"blocks": blocks})
    assert_vllm_agrees(checkpoints, tmp_path, plugin=True)


@pytest.mark.full
def test_every_scheme_and_format(tmp_path):
    recipes = {
        "w8a8": {"static": True},
        "fp8": {"scheme": "fp8", "static": True},
        "grouped": {"scheme": "w8a16", "group_size": 32, "ignore": "layers.1.*.experts"},
        "gptq": {"format": "gptq", "ignore": "layers.1.*.experts"},
        "auto-round": {"format": "auto-round", "group_size": 32, "ignore": "layers.2.*.experts"},
    }
    source = tiny.save(tmp_path / "source", "qwen2_moe", **WIDE)
    assert_vllm_agrees(made(source, tmp_path, recipes), tmp_path, plugin=True)


@pytest.mark.full
def test_the_experts_of_every_family(tmp_path):
    checkpoints = []
    for name, choices in {
        "mixtral": {"scheme": "fp8"},
        "qwen3_moe": {},
        "qwen3_5_moe": {"format": "auto-round"},
    }.items():
        source = tiny.save(tmp_path / f"source-{name}", name, **WIDE_HYBRID if name == "qwen3_5_moe" else WIDE)
        checkpoints += made(source, tmp_path, {name: choices})
    assert_vllm_agrees(checkpoints, tmp_path, plugin=True, language_model_only=True)


@pytest.mark.full
def test_the_granite_mixture_answers_and_two_ranks_say_the_same(tmp_path):
    checkpoints = made(tiny.GRANITE_MOE, tmp_path, {"w8a8": {}, "w8a16": {"scheme": "w8a16"}})
    tokenizer = AutoTokenizer.from_pretrained(checkpoints[0])
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    results = attempt(checkpoints, prompt, tmp_path, plugin=True)
    for checkpoint, answer, (_, log) in zip(checkpoints, answers(results), results, strict=True):
        assert "Paris" in answer["text"] and distance(answer, checkpoint, prompt) < 0.1
        assert f"{checkpoint.name} runs on Octavo's" in log.read_text()
    (split,) = answers(attempt(checkpoints[1:], prompt, tmp_path, plugin=True, tensor_parallel_size=2))
    assert split["text"] == answer["text"] and distance(split, checkpoints[1], prompt) < 0.1


@pytest.mark.full
def test_openai_client_gets_chat_streaming_and_embeddings(tmp_path):
    (chat,), (embedder,) = (
        made(tiny.SMOLLM, tmp_path, {"chat": {"scheme": "w8a16"}}),
        made(EMBEDDER, tmp_path, {"e": {}}),
    )
    serve, text = [sys.executable, "-m", "octavo", "serve"], "Bees make honey."
    # The first is compiled, as it is by default.
    requests = [
        {"command": [*serve, chat, "--", "--max-model-len", "256"], "messages": QUESTION},
        {"command": [*serve, embedder, "--", "--enforce-eager"], "text": text},
    ]
    chatted, embedded = answers(call("client.py", requests, tmp_path))
    assert "Paris" in chatted["whole"] and "".join(chatted["pieces"]) == chatted["whole"] and len(chatted["pieces"]) > 2
    ours = tiny.logits(
        octavo.load(embedder), AutoTokenizer.from_pretrained(embedder)(text, return_tensors="pt").input_ids
    )
    assert torch.cosine_similarity(ours.mean(0), torch.tensor(embedded["embedding"]), 0) > 0.99


@pytest.mark.full
def test_bench_reads_real_runs_and_explains_a_real_crash(tmp_path):
    # vLLM draws its random tokens from the first 10,000.
    source = tiny.save(tmp_path / "source", "qwen3", vocab_size=10240, **WIDE)
    (checkpoint,) = made(source, tmp_path, {"w8a16": {"scheme": "w8a16"}})
    bench = [sys.executable, "-m", "octavo", "bench", checkpoint, "--engine", "vllm", "--json", "--repeats", "1"]
    bench += [
        "--input-len",
        "16",
        "--output-len",
        "4",
        "--num-prompts",
        "4",
        "--",
        "--enforce-eager",
        "--dtype=bfloat16",
    ]
    requests = [{"command": bench}, {"command": ["env", "OCTAVO_VLLM_PLUGIN=0", f"TMPDIR={tmp_path}", *bench]}]
    whole, stock = answers(call("command.py", requests, tmp_path))
    assert whole["ok"] and all(whole["speedup"].values()) and whole["checkpoint"]["peak_bytes"] > 3e8
    assert not stock["ok"] and stock["original"]["throughput"] and "install Octavo" in stock["checkpoint"]["failure"]


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["qwen3", "llama"])  # the second has a tied head
def test_our_attention_and_head_over_several_pages(tmp_path, model_type, monkeypatch):
    monkeypatch.setenv("OCTAVO_KERNEL", "avx2")
    source = tiny.save(tmp_path / "source", model_type, max_position_embeddings=512, **WIDE)
    (checkpoint,), prompt = made(source, tmp_path, {"w8a16": {"scheme": "w8a16"}}), tiny.token_ids(300)[0].tolist()
    results = attempt([checkpoint], prompt, tmp_path, plugin=True, max_model_len=512, max_num_batched_tokens=100)
    assert distance(answers(results)[0], checkpoint, prompt) < 0.05
    assert all(f"{part} runs on Octavo's avx2" in results[0][1].read_text() for part in ("Attention", "The head"))
