"""Writing FP8 in blocks and MXFP8, judged by compressed-tensors, transformers and vLLM."""

import re

import engine
import foreign
import judges
import pytest
import tiny
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

import octavo
from octavo import OctavoError, Recipe
from octavo.methods import rtn
from octavo.scheme import FP8_BLOCK, MXFP8, Scheme

SMALL_BLOCKS = {"scheme": "fp8-block", "group_size": 32}
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "moe_intermediate_size": 128}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), "qwen3_moe", **WIDE, num_experts=4, num_hidden_layers=2)


@pytest.mark.parametrize("shape", [(256, 384), (200, 256), (70, 100)])
def test_each_block_has_one_scale(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    rounded, (_, scales, values) = rtn.quantize(weight, FP8_BLOCK, torch.float32), foreign.in_tiles(weight, 128, 128)
    assert torch.equal(rounded.scales[::128], scales) and tiny.error(rounded.dequantize(), values) < 1e-3


def test_mx_scales_are_the_least_powers_of_two_that_clip_nothing():
    weight = torch.randn(16, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-20, 5, 16)[:, None]
    weight[0, 0], weight[1, :32] = 448 * 2**-3, 0
    rounded = rtn.quantize(weight, MXFP8, torch.float16)
    assert torch.equal(rounded.dequantize(), foreign.in_tiles(weight, 1, 32, powers_of_two=True)[2].nan_to_num())


@pytest.mark.parametrize(("scheme", "preset"), [("fp8-block", "FP8_BLOCK"), ("mxfp8", "MXFP8")])
def test_the_config_is_the_librarys_preset(wide, out, scheme, preset):
    octavo.quantize(wide, out, Recipe(scheme=scheme), verify=False)
    [ours] = QuantizationConfig.model_validate(tiny.config(out)["quantization_config"]).config_groups.values()
    theirs, unused = preset_name_to_scheme(preset, ["Linear"]), {"zp_dtype"}
    for side in "weights", "input_activations":
        assert getattr(ours, side).model_dump(exclude=unused) == getattr(theirs, side).model_dump(exclude=unused)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("choices", [SMALL_BLOCKS, {"scheme": "mxfp8"}], ids=lambda choices: choices["scheme"])
def test_the_library_computes_what_octavo_does(quantized, original, choices, method):
    judges.assert_agrees_with_the_library(quantized(**choices, method=method), original())


def test_transformers_loads_them(quantized, original):
    judges.assert_agrees_with_transformers(quantized(**SMALL_BLOCKS), original())
    theirs = tiny.pretrained(checkpoint := quantized(scheme="mxfp8"), dtype="auto")
    judges.assert_close_to_the_original(tiny.logits(theirs).float(), tiny.logits(octavo.load(checkpoint)), original())


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_gptq_is_closer_than_rounding_to_nearest(wide, tmp_path, scheme):
    records = [octavo.quantize(wide, tmp_path / name, Recipe(scheme=scheme, method=name)) for name in ("rtn", "gptq")]
    assert records[1]["verification"]["kl"] < 0.9 * records[0]["verification"]["kl"]


def test_transformers_loads_the_fp8_format(wide, out):
    record = octavo.quantize(wide, out, Recipe(format="fp8", ignore="layers.1.self_attn.o_proj"))
    config = tiny.config(out)["quantization_config"]
    assert config["weight_block_size"] == [128, 128] and record["loaders"] == [
        "octavo",
        "vllm",
        "sglang",
        "transformers",
    ]
    assert tiny.tensors(out)["model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"].dtype == torch.float32
    theirs, ours = tiny.pretrained(out), octavo.load(out)
    for name in "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.o_proj":
        assert torch.equal(theirs.get_submodule(name).weight, ours.get_submodule(name).weight)
    judges.assert_close_to_the_original(tiny.logits(theirs), tiny.logits(ours), wide)
    assert octavo.check(out)["ok"]


@pytest.mark.parametrize(
    ("changes", "scheme", "message"),
    [
        ({}, "fp8-block", r"128 does not divide the 64 of .*q_proj\. Add --group-size 32"),
        (
            {**WIDE, "head_dim": 32},
            "fp8-block",
            r"fuses .*k_proj with other layers.* its 64 outputs\. Add --group-size 64",
        ),
        ({**WIDE, "model_type": "phi3", "num_key_value_heads": 1}, "fp8-block", r"splits .*qkv_proj.* 64 outputs"),
        ({"intermediate_size": 72}, "fp8-block", r"Use --scheme fp8, or --ignore"),
        ({"intermediate_size": 72}, "mxfp8", r"32 divides, and that of .*down_proj is 72"),
    ],
)
def test_widths_that_engines_refuse_are_refused(tmp_path, out, changes, scheme, message):
    with pytest.raises(OctavoError, match=message):
        octavo.quantize(tiny.save(tmp_path / "source", **changes), out, Recipe(scheme=scheme))


def test_a_short_last_block_of_outputs_is_written_where_engines_take_it(tmp_path, out):
    source = tiny.save(tmp_path / "source", "deepseek_v3")
    record = octavo.quantize(source, out, Recipe(**SMALL_BLOCKS, format="fp8"))
    assert tiny.tensors(out)["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"].shape == (2, 2)
    assert "vllm" in record["loaders"] and "transformers" not in record["loaders"]


def test_the_fp8_format_has_no_scales_per_channel(original, out):
    with pytest.raises(
        OctavoError, match=r"fp8 cannot hold this model: it has no layout for fp8\. Use --format compressed"
    ):
        octavo.quantize(original(), out, Recipe(scheme="fp8", format="fp8"))


def test_names():
    assert [str(scheme) for scheme in (FP8_BLOCK, MXFP8)] == ["fp8-block128x128", "mxfp8"]
    assert Scheme.named("fp8-block", 64).name == "fp8-block"


@pytest.mark.parametrize(
    ("model_type", "changes", "choices", "loader", "reason"),
    [
        ("lfm2", {}, {"format": "fp8", "kv_cache": "fp8"}, "vLLM", "no place for this architecture's KV scales"),
        ("llama4_text", {}, {}, "vLLM", "fails on the scales of this architecture's q_proj"),
        ("llama4_text", {"head_dim": 64}, {"format": "fp8"}, "vLLM", "reorders the rows of each head"),
        ("granitemoe", {}, {"format": "fp8"}, "SGLang", "not known to load"),
        ("qwen3", {}, {"format": "fp8", "kv_cache": "fp8"}, "SGLang", "not known to read this architecture's KV"),
    ],
)
def test_what_engines_misread_is_said(tmp_path, out, caplog, model_type, changes, choices, loader, reason):
    source = tiny.save(tmp_path / "source", model_type, num_attention_heads=2, **changes)
    octavo.quantize(source, out, Recipe(**SMALL_BLOCKS, **choices, samples=2), dry_run=True)
    assert re.search(f"Do not load this checkpoint with {loader}: .*{reason}", caplog.text)
    assert "--linear-backend triton" in caplog.text


@pytest.mark.engines
@pytest.mark.full
def test_vllm_loads_them(wide, tmp_path):
    recipes = {
        "ct": Recipe(scheme="fp8-block"),
        "mx": Recipe(scheme="mxfp8"),
        "fp8": Recipe(format="fp8", ignore="o_proj"),
    }
    for name, recipe in recipes.items():
        octavo.quantize(wide, tmp_path / name, recipe)
    engine.assert_vllm_agrees([tmp_path / name for name in recipes], tmp_path, plugin=True)
