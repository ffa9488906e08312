"""`quantize` on a checkpoint that is already quantized."""

import foreign
import pytest
import tiny
import torch

import octavo
from octavo import OctavoError, Recipe

FEW = {"samples": 4, "seq_len": 48}


@pytest.fixture(scope="module")
def block_fp8(original, tmp_path_factory):
    return foreign.block_fp8(original("qwen3_moe"), tmp_path_factory.mktemp("foreign") / "fp8")


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name].float(), b[name].float()) for name in a)


def quantized_values(folder):
    tensors = tiny.tensors(folder).items()
    return {name: value for name, value in tensors if value.itemsize == 1 or value.dtype == torch.int32}


@pytest.mark.parametrize(
    "choices",
    [
        {"scheme": "w8a8", "method": "gptq", "rotate": "r1r2"},
        {"scheme": "w8a8", "method": "autoround", "steps": 2},
        {"scheme": "w8a16"},
        {"scheme": "fp8", "static": True, "kv_cache": "fp8"},
    ],
    ids=str,
)
def test_the_result_is_that_of_the_decoded_model(block_fp8, tmp_path, choices):
    """The decoded model is float32 where the source was quantized, and its scales are therefore too."""
    recipe = Recipe(**choices, **FEW, dtype="float32")
    records = [octavo.quantize(source, tmp_path / source.name, recipe) for source in block_fp8]
    assert same(*(tiny.tensors(tmp_path / source.name) for source in block_fp8))
    assert records[0]["verification"]["kl"] == records[1]["verification"]["kl"]
    assert [record["source"]["quantized"] for record in records] == ["fp8-block32x32", None]
    assert "is itself quantized, as fp8-block32x32" in records[0]["card"] and not records[0]["kept_codes"]


def test_eval_finds_the_quantized_source(block_fp8, out):
    record = octavo.quantize(block_fp8[0], out, Recipe(scheme="w8a16"))
    [result] = octavo.evaluate(out)["results"]
    assert result["kl"] == pytest.approx(record["verification"]["kl"], rel=0.05)


def test_a_dry_run_reads_a_quantized_source(block_fp8, quantized, out):
    for source in block_fp8[0], quantized(scheme="w8a16", format="gptq"), quantized(scheme="mxfp8"):
        estimate = octavo.quantize(source, out, Recipe(scheme="w8a8", **FEW), dry_run=True)
        assert estimate["source_bytes"] == (source / "model.safetensors").stat().st_size and estimate["total_seconds"]


def test_kv_scales_are_added_and_nothing_else_changes(quantized, out):
    source = quantized(scheme="fp8", scales="mse", ignore="layers.0.mlp")
    record = octavo.quantize(source, out, Recipe(kv_cache="fp8", **FEW))
    before, after = tiny.tensors(source), tiny.tensors(out)
    added = {name: after.pop(name) for name in after.keys() - before.keys()}
    assert same(before, after) and len(added) == 6 and all(name.endswith(("k_scale", "v_scale")) for name in added)
    assert record["kept_codes"] and record["recipe"]["scheme"] == "fp8" and "keep their values" in record["card"]
    assert octavo.check(out, recipe=Recipe(kv_cache="fp8", **FEW))["ok"]


def test_the_format_stays_with_the_scheme(block_fp8, out):
    record = octavo.quantize(block_fp8[0], out, Recipe(kv_cache="fp8", **FEW))
    after = {name: value for name, value in tiny.tensors(out).items() if not name.endswith(("k_scale", "v_scale"))}
    assert record["format"] == "fp8" and same(tiny.tensors(block_fp8[0]), after)
    assert octavo.check(out)["ok"]


@pytest.mark.parametrize(
    ("made", "asked"),
    [
        ({"method": "gptq"}, {"scheme": "w8a8", "method": "gptq", "kv_cache": "fp8"}),
        ({"scheme": "fp8"}, {"static": True}),
        ({"scheme": "fp8", "static": True}, {"scheme": "fp8"}),
        ({"scheme": "w8a16", "group_size": 32}, {"include": "head"}),
        ({"scheme": "mxfp8"}, {"scheme": "mxfp8", "dtype": "float16"}),
        ({"max_kl": 2e-5}, {"kv_cache": "fp8"}),
    ],
    ids=str,
)
def test_where_the_scheme_stays_the_codes_stay(quantized, out, made, asked):
    record = octavo.quantize(source := quantized(**made), out, Recipe(**asked, **FEW))
    before, after = quantized_values(source), quantized_values(out)
    assert record["kept_codes"] and same(before, {name: after[name] for name in before})
    assert any(name.endswith("input_scale") for name in tiny.tensors(out)) == asked.get("static", False)
    assert ("GPTQ" in [skip["transform"] for skip in record["skipped"]]) == ("method" in asked)


def test_int8_activations_are_not_added_without_smoothing(quantized, out):
    record = octavo.quantize(quantized(scheme="w8a16"), out, Recipe(scheme="w8a8", **FEW))
    assert record["recipe"]["smooth"] and not record["kept_codes"]


def test_stale_kv_scales_are_left_out(quantized, out):
    record = octavo.quantize(quantized(scheme="fp8", kv_cache="fp8"), out, Recipe(scheme="w8a8", **FEW))
    assert not any(name.endswith("k_scale") for name in tiny.tensors(out))
    assert any("Add --kv-cache fp8" in note for note in record["notes"])


def test_rounding_again_has_to_be_asked_for(block_fp8, out):
    with pytest.raises(OctavoError, match=r"already quantized, as fp8-block32x32\. Give a --scheme"):
        octavo.quantize(block_fp8[0], out)


def test_gpu_chooses_int8_only_where_fp8_would_be_slow(quantized, tmp_path):
    for gpu, scheme in ("A100", "w8a8"), ("H100", "fp8"):
        record = octavo.quantize(quantized(scheme="fp8"), tmp_path / gpu, Recipe(gpu=gpu, **FEW), verify=False)
        assert (record["recipe"]["scheme"], record["kept_codes"]) == (scheme, scheme == "fp8")


def test_mxfp4_experts_are_a_source(original, tmp_path):
    sources = foreign.mxfp4(original("gpt_oss"), tmp_path / "mxfp4")
    records = [octavo.quantize(source, tmp_path / f"{source.name}-w8a8", Recipe(**FEW)) for source in sources]
    assert same(*(tiny.tensors(tmp_path / f"{source.name}-w8a8") for source in sources))
    assert records[0]["source"]["quantized"] == "mxfp4" and records[0]["coverage"]["block_share"] > 0.95
    assert octavo.evaluate(tmp_path / "mxfp4-w8a8")["results"][0]["kl"] < 0.01


def test_modelopts_input_factors_are_decoded(original, tmp_path):
    sources = foreign.modelopt(original(), tmp_path / "int8", "W8A8_SQ_PER_CHANNEL")
    for source in sources:
        octavo.quantize(source, tmp_path / f"{source.name}-w8a8", Recipe(scheme="w8a8", dtype="float32", **FEW))
    assert same(*(tiny.tensors(tmp_path / f"{source.name}-w8a8") for source in sources))
