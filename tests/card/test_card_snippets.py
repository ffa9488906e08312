"""Whatever a card tells its reader to run is run here, or by the tests of the engine that it needs."""

import shlex
import shutil

import engine
import pytest
import retrieval_set
import snippets
import tiny
import torch
from engine import PROGRAMS
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification

import octavo
from octavo import Recipe

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FEW = "--samples 2 --seq-len 32"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--format mobilint --method rtn --rotate none --dtype auto",
        "--format mobilint --scheme w8a8",
        "--gpu T4 --dtype auto",
        "--gpu 910B --format compressed-tensors",
        "--gpu H100 --scheme w8a8 --no-smooth --ignore down_proj --ignore 're:.*\\.0\\.self_attn'",
        "--format gguf --group-size 32 --method gptq --seed 3",
        "--static --kv-cache fp8 --scales mse --rotate r2 --no-verify",
        "--calib 'my rows.csv:2' --calib-columns b,a",
    ],
)
def test_the_cards_command_and_the_record_make_the_same_bytes(cli, source, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    tiny.add_merges(source)
    tiny.write(tmp_path, {"my rows.csv": "a,b,text\nOne thing,And another,Not this\nA third,A fourth,Nor this\n"})
    if "mobilint" in flags:  # which takes no bfloat16
        tiny.save(source, dtype=torch.float16)
    assert cli("quantize", source, "-o", "first", *shlex.split(f"{FEW} {flags}")).exit_code == 0
    [command] = snippets.making(tmp_path / "first")
    assert cli(*command).exit_code == 0
    assert cli("quantize", source, "-o", "recorded", "--recipe", "first/octavo.json", "--no-verify").exit_code == 0
    first, *others = (tiny.snapshot(tmp_path / name) for name in ("first", "DIR", "recorded"))
    for other in others:
        assert {name for name in first | other if first.get(name) != other.get(name)} <= {"octavo.json", "README.md"}


def test_the_card_of_a_conversion_has_every_step(cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    octavo.quantize(source, "a", Recipe(scheme="w8a16"))
    octavo.convert("a", "b", "gptq", dtype="float16")
    octavo.convert("b", "c", "compressed-tensors")
    assert [cli(*command).exit_code for command in snippets.making(tmp_path / "c")] == [0, 0, 0]
    assert tiny.weights(tmp_path / "DIR") == tiny.weights(tmp_path / "c") != tiny.weights(tmp_path / "a")


@pytest.mark.parametrize(
    ("kind", "choices"),
    [
        ("generator", {}),
        ("generator", {"format": "torchao"}),
        ("generator", {"format": "mobilint"}),
        ("embedder", {}),
        ("embedder", {"scheme": "w8a16", "group_size": 32}),
        ("embedder", {"scheme": "fp8"}),
        ("embedder", {"format": "torchao"}),
        ("embedder", {"format": "mobilint"}),
        ("reranker", {"static": True}),
        ("reranker", {"format": "torchao"}),
        ("classifier", {}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("timing_in_process")
def test_every_snippet_runs(cli, original, tmp_path, monkeypatch, kind, choices):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "source"
    if kind in ("reranker", "classifier"):
        tiny.save(source, "bert", auto=AutoModelForSequenceClassification, num_labels=1 if kind == "reranker" else 3)
    else:
        shutil.copytree(original("bert" if kind == "embedder" else "llama"), source)
    if kind == "embedder":
        tiny.add_pooling(source, word_embedding_dimension=64, pooling_mode_mean_tokens=True)
    octavo.quantize(source, "DIR", Recipe(samples=2, **choices), verify=False)
    tiny.write(tmp_path, {"FILE": "Some words to score. " * 30})
    retrieval_set.write(tmp_path / "BEIR_FOLDER")

    calls, commands = snippets.offered(tmp_path / "DIR")
    assert any(call.startswith(("SentenceTransformer(", "CrossEncoder(", "pipeline(")) for call in calls) == (
        kind != "generator"
    )
    for call in calls:
        expected = snippets.output(call.replace("octavo.load", "tiny.pretrained").replace('"DIR"', "source"), source)
        assert 0 < tiny.error(snippets.output(call), expected) < 0.2, call
    brief = {"bench": "--input-len 8 --num-prompts 1 --repeats 1", "run": "--max-tokens 2", "eval": "--seq-len 16"}
    # Timing is the slowest command, so it is run for one card.
    for command in (one for one in commands if one[0] != "bench" or (kind, choices) == ("embedder", {})):
        words = ["L4" if word == "NAME" else word for word in command]
        fails_there = words[0] == "plan" and choices.get("format") == "torchao"  # Its W8A8 does not start on a GPU.
        assert cli(*words, *brief.get(words[0], "").split()).exit_code == fails_there, command
    assert "octavo bench" not in (tmp_path / "DIR/README.md").read_text() or choices.get("format") != "mobilint"


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "fp8"])
def test_sentence_transformers_opens_real_embedders_and_rerankers(tmp_path, scheme):
    for name, model in ("embedder", EMBEDDER), ("reranker", RERANKER):
        octavo.quantize(model, tmp_path / name, Recipe(scheme=scheme, samples=2), verify=False)
    texts = ["How do bees make honey?", "Bees turn nectar into honey in the hive.", "The bridge opened in 1932."]
    ours, theirs = (SentenceTransformer(str(model)).encode(texts) for model in (tmp_path / "embedder", EMBEDDER))
    assert 0.99 < (ours * theirs).sum(1).min() < 1
    pairs = [(texts[0], text) for text in texts[1:]]
    ours, theirs = (CrossEncoder(str(model)).predict(pairs) for model in (tmp_path / "reranker", RERANKER))
    assert ours == pytest.approx(theirs, abs=0.5) and ours[0] > ours[1] + 5


@pytest.mark.full
def test_the_cards_servers_answer(tmp_path):
    octavo.quantize(tiny.SMOLLM, tmp_path / "vllm", Recipe(samples=8), verify=False)
    octavo.quantize(tiny.SMOLLM, tmp_path / "gguf", Recipe(format="gguf"), verify=False)
    octavo.quantize(EMBEDDER, tmp_path / "embedder", Recipe(samples=8), verify=False)
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    # On a CPU, vLLM would otherwise take nearly all memory and compile for minutes.
    small = "--enforce-eager --kv-cache-memory-bytes 500000000"
    programs = {"vllm": (engine.BIN / "vllm", small), "llama-server": (PROGRAMS / "llama-server", "")}
    requests = []
    for name in "vllm", "gguf", "embedder":
        [line] = (piece for piece in snippets.inline(tmp_path / name) if piece.split()[0] in programs)
        program, *words = (word.replace("DIR", str(tmp_path / name)) for word in shlex.split(line))
        command = [programs[program][0], *words, "--host", "127.0.0.1", *programs[program][1].split()]
        requests.append({"command": command} | ({"text": snippets.TEXTS[1]} if name == "embedder" else question))
    *chats, embedded = engine.answers(engine.call("client.py", requests, tmp_path))
    assert all("Paris" in chat["whole"] for chat in chats)
    expected = SentenceTransformer(EMBEDDER).encode(snippets.TEXTS[1], convert_to_tensor=True)
    assert torch.cosine_similarity(expected, torch.tensor(embedded["embedding"]), 0) > 0.99
