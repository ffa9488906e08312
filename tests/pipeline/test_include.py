"""`--include head`, `embeddings` and `mtp`."""

import pytest
import tiny
import torch

import octavo
from octavo import Recipe
from octavo.runtime.modules import QuantizedLinear

BOTH = {"include": ("head", "embeddings")}


def skipped(record):
    return {skip["transform"]: skip["reason"] for skip in record["skipped"]}


@pytest.mark.parametrize("include", [("head",), ("embeddings",), ("head", "embeddings")])
def test_compressed_tensors_unties_the_tables(quantized, include):
    checkpoint = quantized(include=include)
    packed = {name for name in tiny.tensors(checkpoint) if name.endswith("_packed")}
    names = {"head": "lm_head.weight_packed", "embeddings": "model.embed_tokens.weight_packed"}
    assert packed == {names[table] for table in include} and not tiny.config(checkpoint)["tie_word_embeddings"]
    assert octavo.check(checkpoint)["ok"]
    assert ("| transformers" in (checkpoint / "README.md").read_text()) == (include == ("head",))


@pytest.mark.parametrize(
    "choices",
    [
        *({"scheme": scheme, "include": "head"} for scheme in ("w8a8", "w8a16", "fp8")),
        *({"format": "torchao", "include": include} for include in ("head", "embeddings", BOTH["include"])),
    ],
    ids=str,
)
def test_transformers_computes_what_octavo_does(quantized, choices):
    theirs, ours = tiny.pretrained(checkpoint := quantized(**choices)), octavo.load(checkpoint)
    assert tiny.typical_error(tiny.logits(ours), tiny.logits(theirs)) < 0.1
    ids, features = tiny.token_ids(), torch.randn(3, 64)
    assert tiny.error(ours.model.embed_tokens(ids), theirs.model.embed_tokens(ids)) < 2**-8
    assert tiny.error(ours.lm_head(features), theirs.lm_head(features)) < 2**-8
    assert octavo.check(checkpoint)["ok"]


@pytest.mark.parametrize("format", ["auto-round", "gptq"])
def test_gptqs_layout_takes_a_head_that_needs_no_padding(original, tmp_path, out, format):
    source, recipe = tiny.save(tmp_path / "source", "llama", vocab_size=320), Recipe(format=format, **BOTH)
    assert "cannot pad" in skipped(octavo.quantize(original(), out, recipe, dry_run=True))["--include head"]
    octavo.quantize(source, out, recipe)
    assert {"lm_head.qweight", "model.embed_tokens.weight"} <= tiny.tensors(out).keys()
    assert 0 < tiny.error(octavo.load(out).lm_head.weight, tiny.pretrained(source).lm_head.weight) < 0.01
    assert octavo.check(out, gpu="A100")["ok"]


def test_torchao_keeps_the_tie(quantized):
    checkpoint = quantized(format="torchao", **BOTH)
    assert tiny.config(checkpoint)["tie_word_embeddings"] and not any(
        "head" in name for name in tiny.tensors(checkpoint)
    )
    assert "| vLLM" not in (checkpoint / "README.md").read_text()


def test_tables_stay_in_8_bits_in_memory(quantized):
    model, plain = octavo.load(quantized(format="gguf", **BOTH)), octavo.load(quantized())
    assert isinstance(model.lm_head, QuantizedLinear) and model.model.embed_tokens.table is model.lm_head
    assert model.generate(tiny.token_ids(5), max_new_tokens=3, min_new_tokens=3).shape == (1, 8)
    ids, embedding = tiny.token_ids(5), model.get_input_embeddings()
    assert torch.equal(embedding.weight[ids], embedding(ids))
    assert model.get_memory_footprint() < plain.get_memory_footprint()


def test_a_scaled_embedding_keeps_its_scale(quantized, original):
    ours, theirs = octavo.load(quantized("gemma3_text", **BOTH)), tiny.pretrained(original("gemma3_text"))
    assert tiny.error(ours.model.embed_tokens(tiny.token_ids()), theirs.model.embed_tokens(tiny.token_ids())) < 0.01


def test_rotation_is_free_with_two_8_bit_tables(quantized):
    sizes = [(quantized(**choices) / "model.safetensors").stat().st_size for choices in ({}, BOTH | {"rotate": "r1r2"})]
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize(
    ("model_type", "format", "reasons"),
    [
        ("llama", "ascend", {"head": "need it in float", "embeddings": "need it in float"}),
        ("mixtral", "compressed-tensors", {"embeddings": "vLLM is not known to load"}),
        ("bert", "compressed-tensors", {"head": "has no head", "embeddings": "vLLM is not known to load"}),
    ],
)
def test_what_cannot_be_loaded_is_said_beforehand(original, out, model_type, format, reasons):
    recipe = Recipe(format=format, smooth=False, include=("head", "embeddings", "mtp"))
    said = skipped(octavo.quantize(original(model_type), out, recipe, dry_run=True))
    assert said.keys() == {f"--include {part}" for part in (*reasons, "mtp")}
    assert all(reason in said[f"--include {part}"] for part, reason in reasons.items())


def test_the_budget_counts_the_tables(original, out):
    record = octavo.quantize(original(), out, Recipe(max_kl=2e-5, samples=6, **BOTH))
    assert record["budget"]["moved"] and record["layers"]["lm_head"] == "w8a16-g64"


def test_a_conversion_keeps_the_included_tables(quantized, out):
    record = octavo.convert(source := quantized(scheme="w8a16", format="gguf", **BOTH), out, "compressed-tensors")
    assert record["conversion"]["dequantized"] == [] and "lm_head.weight_packed" in tiny.tensors(out)
    assert torch.equal(tiny.logits(octavo.load(out)), tiny.logits(octavo.load(source)))


@pytest.mark.parametrize("choices", [{"static": True, "scheme": "fp8"}, {"format": "fp8", "group_size": 32}], ids=str)
def test_mtp_layers_get_the_scheme_of_their_twins(tmp_path, out, choices):
    tiny.add_draft_block(source := tiny.save(tmp_path / "source", "deepseek_v3"))
    record = octavo.quantize(source, out, Recipe(include="mtp", samples=4, **choices))
    layers = {name.removeprefix("model.layers.3."): one for name, one in record["layers"].items() if ".3." in name[:15]}
    floats = {name for name, scheme in layers.items() if scheme == "float"}
    assert floats == {"eh_proj", "embed_tokens", "shared_head.head", "mlp.gate", "self_attn.kv_b_proj"}
    assert set(layers.values()) - {"float"} == {"fp8-block32x32" if "format" in choices else "fp8"}
    assert octavo.check(out)["ok"]


def test_mtp_layers_keep_their_biases(tmp_path, out):
    draft = tiny.add_draft_block(source := tiny.save(tmp_path / "source", "glm4_moe"))
    octavo.quantize(source, out, Recipe(include="mtp", smooth=False))
    name = "model.layers.3.self_attn.k_proj.bias"
    assert torch.equal(tiny.tensors(out)[name], draft[name])
