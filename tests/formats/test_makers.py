"""llm-compressor, auto-round, ModelOpt, msmodelslim and an old torchao: they read ours, and we read theirs."""

import json
import os
import subprocess
from functools import cache

import pytest
import snippets
import tiny
import torch
from engine import ROOT, without_network
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer

import octavo
from octavo import Recipe

pytestmark = pytest.mark.full
MAKERS = ROOT / ".venv-makers"
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def ask(folder, requests, **environment):
    """Runs the requests in one process. Gives a function from a name to its checkpoint and the tool's own logits."""
    ids = tiny.token_ids().tolist()
    listed = [{"out": str(folder / name), "ids": ids, **request} for name, request in requests.items()]
    (folder / "requests.json").write_text(json.dumps(listed, default=str))
    command = [*without_network(), MAKERS / "bin/python", ROOT / "tests/engines/makers.py", folder / "requests.json"]
    subprocess.run(
        command, check=True, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1", **environment}, timeout=900
    )

    def answer(name):
        assert not (error := folder / f"{name}.error").exists(), error.read_text()
        return folder / name, load_file(folder / f"{name}.logits")["logits"]

    return answer


def group(weights=None, inputs=None):
    weights = {"num_bits": 8, "type": "int", "strategy": "channel", **(weights or {})}
    inputs = inputs and {"num_bits": 8, "type": weights["type"], **inputs}
    return {"config_groups": {"only": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}}


def compressor(modifier, **options):
    return {"tool": "llm_compressor", "modifier": modifier, **options}


def rounder(layout, **options):
    return {"tool": "auto_round", "layout": layout, **options}


def optimizer(config, **options):
    return {"tool": "modelopt", "config": f"{config}_CFG", **options}


# Each request, and the schemes that its layers then have.
THEIRS = {
    "dynamic": (compressor({"scheme": "W8A8"}), {"w8a8"}),
    "rotated": (compressor({"scheme": "W8A8"}, rotate=True), {"w8a8"}),
    "static": (compressor(group(inputs={"strategy": "tensor"})), {"w8a8-static"}),
    "shifted": (compressor(group(inputs={"strategy": "tensor", "symmetric": False})), {"w8a8-static-shifted"}),
    "asymmetric": (
        compressor(group({"symmetric": False, "strategy": "group", "group_size": 32})),
        {"w8a16-g32-asymmetric"},
    ),
    "fp8-tensor": (compressor({"scheme": "FP8"}), {"fp8-static"}),
    "fp8-block": (compressor({"scheme": "FP8_BLOCK"}), {"fp8-block128x128"}),
    "block-experts": (compressor({"scheme": "FP8_BLOCK"}, source="wide-experts"), {"fp8-block128x128"}),
    "mxfp8": (compressor({"scheme": "MXFP8"}), {"mxfp8"}),
    "modelopt-fp8": (optimizer("FP8_DEFAULT"), {"fp8-static"}),
    "modelopt-cache": (optimizer("FP8_DEFAULT", cache=True), {"fp8-static"}),
    "modelopt-experts": (optimizer("FP8_DEFAULT", source="sparse"), {"fp8-static"}),
    "modelopt-channels": (optimizer("FP8_PER_CHANNEL_PER_TOKEN"), {"fp8"}),
    "modelopt-blocks": (optimizer("FP8_2D_BLOCKWISE_WEIGHT_ONLY"), {"fp8-block128x128"}),
    "modelopt-int8": (optimizer("INT8_DEFAULT"), {"w8a8-static"}),
    "modelopt-w8a16": (optimizer("INT8_WEIGHT_ONLY"), {"w8a16"}),
    "cache": (
        compressor({"scheme": "FP8_DYNAMIC", "kv_cache_scheme": {"type": "float", "strategy": "attn_head"}}),
        {"fp8"},
    ),
    "experts": (compressor({"scheme": "FP8_DYNAMIC"}, source="sparse"), {"fp8"}),
    "auto-round": (rounder("auto_round", group_size=32), {"w8a16-g32"}),
    # Its own loader leaves out layers whose last group is short.
    "short-group": (rounder("auto_round", group_size=128, source="odd", reloads=False), {"w8a16-g64", "w8a16-g128"}),
    "gptq": (rounder("auto_gptq", group_size=-1), {"w8a16"}),
    "overrides": (
        rounder("auto_round", group_size=32, layer_config={"down_proj": {"group_size": 64}, "o_proj": {"bits": 16}}),
        {"w8a16-g32", "w8a16-g64"},
    ),
    "rounded-head": (rounder("auto_round", group_size=32, quant_lm_head=True, source="untied"), {"w8a16-g32"}),
    "rounded-experts": (rounder("auto_round", group_size=32, source="sparse"), {"w8a16-g32"}),
    "ascend-w8a16": ({"tool": "msmodelslim", "activations": None}, {"w8a16"}),
    "ascend-dynamic": ({"tool": "msmodelslim", "activations": ["per_token"]}, {"w8a8"}),
    "ascend-static": ({"tool": "msmodelslim", "activations": ["per_tensor", False]}, {"w8a8-static-shifted"}),
    "ascend-half": (
        {"tool": "msmodelslim", "activations": ["per_tensor", False], "source": "half"},
        {"w8a8-static-shifted"},
    ),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        "dense": tiny.save(folder / "dense", "qwen3", **WIDE),
        "half": tiny.save(
            folder / "half", "qwen3", torch.float16, attention_bias=True, tie_word_embeddings=True, **WIDE
        ),
        "untied": tiny.save(folder / "untied", "qwen3", tie_word_embeddings=False, vocab_size=320, **WIDE),
        "odd": tiny.save(folder / "odd", "llama", hidden_size=192, intermediate_size=256),
        "sparse": tiny.save(folder / "sparse", "qwen3_moe", **WIDE),
        "wide-experts": tiny.save(folder / "wide-experts", "qwen3_moe", moe_intermediate_size=128, **WIDE),
    }


@pytest.fixture(scope="module")
def theirs(sources, tmp_path_factory):
    # The tools patch transformers, so each has a process of its own.
    @cache
    def run(tool):
        requests = {name: request for name, (request, _) in THEIRS.items() if request["tool"] == tool}
        placed = {name: one | {"source": sources[one.get("source", "dense")]} for name, one in requests.items()}
        return ask(tmp_path_factory.mktemp(tool), placed)

    return lambda name: run(THEIRS[name][0]["tool"])(name)


@pytest.mark.parametrize("name", THEIRS)
def test_their_checkpoints_load_and_convert(theirs, out, name):
    (folder, expected), schemes = theirs(name), THEIRS[name][1]
    ours = tiny.logits(octavo.load(folder))
    # A rounded activation that falls the other way spreads, and a model that was not reloaded has 16-bit weights.
    exact = all("a16" in scheme for scheme in schemes) and not name.startswith(("ascend", "short"))
    assert tiny.typical_error(ours, expected) < (2e-3 if exact else 0.12 if "fp8" in str(schemes) else 0.05)
    record = octavo.convert(folder, out, "compressed-tensors")
    assert set(record["layers"].values()) == {*schemes, *([] if name == "rounded-head" else ["float"])}
    assert torch.equal(tiny.logits(octavo.load(out)), ours)
    if "transformers" in record["loaders"]:
        assert tiny.typical_error(tiny.logits(tiny.pretrained(out)), ours) < (2e-3 if exact else 0.12)


def test_modelopts_smoothquant_runs_as_it_does_there_and_can_be_rounded_again(sources, tmp_path, out):
    folder, expected = ask(tmp_path, {"made": optimizer("INT8_SMOOTHQUANT", source=sources["dense"])})("made")
    assert tiny.typical_error(tiny.logits(octavo.load(folder)), expected) < 1e-3
    octavo.quantize(folder, out, Recipe(scheme="w8a16"))
    assert tiny.typical_error(tiny.logits(tiny.pretrained(out)), expected) < 0.12


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("ascend-w8a16", {"scheme": "w8a16"}),
        ("ascend-dynamic", {}),
        ("ascend-static", {"static": True}),
        ("ascend-half", {"static": True}),
    ],
)
def test_our_ascend_is_msmodelslims(theirs, sources, tmp_path, out, name, choices):
    def described(folder):
        return json.loads((folder / "quant_model_description.json").read_text())

    folder, source = theirs(name)[0], sources[THEIRS[name][0].get("source", "dense")]
    octavo.quantize(source, out, Recipe(format="ascend", smooth=False, samples=4, **choices))
    expected, actual = tiny.tensors(folder), tiny.tensors(out)
    assert described(out) == described(folder)
    assert {key: (t.dtype, t.shape) for key, t in actual.items()} == {
        key: (t.dtype, t.shape) for key, t in expected.items()
    }
    steps = [
        (actual[key].int() - codes.int()).abs().max() for key, codes in expected.items() if codes.dtype == torch.int8
    ]
    assert len(steps) == 21 and max(steps) <= 1

    # Given their codes and scales, our writer must arrive at their quant_bias and deq_scale.
    octavo.convert(folder, tmp_path / "between", "compressed-tensors")
    octavo.convert(tmp_path / "between", tmp_path / "back", "ascend")
    for key, value in tiny.tensors(tmp_path / "back").items():
        # In a float16 model, msmodelslim divides the bias in float16.
        last_bit = {"quant_bias": (1, 2**-10), "deq_scale": (0, 2**-22)}.get(key.rpartition(".")[2], (0, 0))
        if value.dtype == torch.int64:
            value, expected[key] = (bits.int().view(torch.float32) for bits in (value, expected[key]))
        torch.testing.assert_close(value, expected[key], atol=last_bit[0], rtol=last_bit[1])


def test_pickle_shards_of_an_old_torchao(sources, tmp_path):
    configs = {
        "w8a8": "Int8DynamicActivationInt8WeightConfig",
        "w8a16": "Int8WeightOnlyConfig",
        "fp8a16": "Float8WeightOnlyConfig",
    }
    requests = {name: {"tool": "old_torchao", "source": sources["dense"], "config": c} for name, c in configs.items()}
    answer = ask(tmp_path, requests, PYTHONPATH=str(MAKERS / "old-torchao"))
    for scheme in configs:
        (folder, expected), out = answer(scheme), tmp_path / f"{scheme}-converted"
        assert set(octavo.convert(folder, out, "compressed-tensors")["layers"].values()) == {scheme, "float"}
        for model in octavo.load(folder), tiny.pretrained(out):
            assert tiny.typical_error(tiny.logits(model), expected) < (0.05 if scheme == "w8a8" else 1e-3)


OURS = [("llama", {}), ("qwen3", {"group_size": 32, "method": "gptq", "ignore": "layers.1.*.q_proj"}), ("gpt2", {})]
OURS += [
    (name, {"group_size": 32}) for name in ("qwen3_5", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "qwen3_5_moe")
]
OURS = {
    f"{layout}-{name}": (name, choices | {"format": layout})
    for layout in ("auto-round", "gptq")
    for name, choices in OURS
}
OVERRIDES = "auto-round-overrides", "gptq-overrides"


@pytest.fixture(scope="module")
def ours(original, sources, theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    for name, (model_type, choices) in OURS.items():
        octavo.quantize(original(model_type), folder / name, Recipe(samples=4, **choices), verify=False)
    for name in OVERRIDES:
        octavo.convert(theirs("overrides")[0], folder / name, name.removesuffix("-overrides"))
    octavo.quantize(sources["untied"], folder / "head", Recipe(format="auto-round", include="head"), verify=False)
    return ask(folder, {name: {"tool": "read", "source": None} for name in [*OURS, *OVERRIDES, "head"]})


@pytest.mark.parametrize("name", [*OURS, *OVERRIDES, "head"])
def test_auto_round_reads_ours(ours, name):
    if "mixtral" in name:
        # The card warns of this, and should stop when it is no longer so.
        with pytest.raises(AssertionError, match="missing_keys"):
            ours(name)
        return
    folder, expected = ours(name)
    assert "transformers" in json.loads((folder / "octavo.json").read_text())["loaders"]
    assert tiny.typical_error(tiny.logits(octavo.load(folder)), expected) < 5e-3


def test_the_cards_call_of_sentence_transformers(tmp_path):
    source, requests = tiny.save(tmp_path / "source", "bert"), {}
    tiny.add_pooling(source, word_embedding_dimension=64, pooling_mode_mean_tokens=True)
    for format in "auto-round", "gptq":
        octavo.quantize(source, tmp_path / format, Recipe(format=format), verify=False)
        [call] = (piece for piece in snippets.inline(tmp_path / format) if piece.startswith("SentenceTransformer"))
        requests[format] = {"tool": "snippet", "source": None, "call": call}
    for folder, actual in map(ask(tmp_path, requests), requests):
        assert tiny.typical_error(actual, tiny.logits(octavo.load(folder))) < 0.02


def test_our_divergence_for_their_real_checkpoint_is_that_of_transformers(tmp_path):
    source = snapshot_download(tiny.SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder, _ = ask(tmp_path, {"real": compressor({"scheme": "W8A8"}, source=source)})("real")
    paragraphs = [part for part in (ROOT / "LICENSE").read_text().split("\n\n") if len(part) > 200]
    (tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, paragraphs)))
    before = tiny.snapshot(folder)
    (found,) = octavo.evaluate(folder, tiny.SMOLLM, text=tmp_path / "text.jsonl")["results"]

    tokenizer, models = AutoTokenizer.from_pretrained(source), (tiny.pretrained(tiny.SMOLLM), tiny.pretrained(folder))
    samples = [torch.tensor([tokenizer.encode(part.strip())]) for part in paragraphs]
    expected = tiny.kl(*(torch.cat([tiny.logits(model, ids) for ids in samples]) for model in models))
    assert found["kl"] == pytest.approx(expected, rel=0.1) and tiny.snapshot(folder) == before
