"""Reading the FP8 and INT8 checkpoints of other tools: `quant_method: fp8`, ModelOpt, and stacks of experts."""

import json
import re
import shutil

import foreign
import pytest
import tiny
import torch
from transformers.integrations import finegrained_fp8

import octavo
from octavo import OctavoError
from octavo.checkpoint.source import locate
from octavo.checkpoint.views import Quantized
from octavo.formats.opening import open_model

STACKS = re.compile(rf"{foreign.LINEAR.pattern}|experts\.(gate_up|down)_proj$|put_linear\.weight$")


def weights(folder):
    model = open_model(locate(folder), keep_stacks=False)
    return {name: model.stored(name).read().float() for name in model.stored_as}


def codes(folder):
    store = open_model(locate(folder)).store
    quantized = {key: stored.weight() for key, stored in store.items() if isinstance(stored, Quantized)}
    return {key: (one.codes.view(torch.int8).tolist(), one.scales.tolist()) for key, one in quantized.items()}


def stacked(folder, model_type):
    """transformers would save Qwen3.5's experts one by one, though they are published stacked."""
    return tiny.save(folder / "source", model_type, saving={"save_original_format": "qwen3_5" not in model_type})


def assert_reads_as(checkpoint, decoded, scheme):
    ours, expected = weights(checkpoint), weights(decoded)
    assert ours.keys() == expected.keys()
    assert [name for name in ours if not torch.equal(ours[name], expected[name])] == []
    report = octavo.check(checkpoint)
    assert report["ok"], report["findings"]
    assert report["schemes"] == [scheme]
    assert 0 < tiny.typical_error(tiny.logits(octavo.load(checkpoint)), tiny.logits(tiny.pretrained(decoded))) < 0.2


def test_blocks_are_read_as_transformers_loads_them(original, out):
    checkpoint, _ = foreign.block_fp8(original(), out)
    theirs = tiny.pretrained(checkpoint).state_dict()
    assert all(torch.equal(value, theirs[name]) for name, value in weights(checkpoint).items())


@pytest.mark.parametrize("size", [24, 40, 128])
def test_ragged_blocks_are_read_as_the_fp8_layers_of_transformers_do(original, out, size):
    checkpoint, decoded = foreign.block_fp8(original(), out, size)
    assert_reads_as(checkpoint, decoded, f"fp8-block{size}x{size}")
    stored, ours = tiny.tensors(checkpoint), weights(checkpoint)
    for name in filter(foreign.LINEAR.search, stored):
        arguments = stored[name], stored[f"{name}_scale_inv"], [size, size], torch.float32
        assert torch.equal(ours[name], finegrained_fp8._dequantize_fp8_weight(*arguments))


@pytest.mark.parametrize("static", [False, True])
def test_scales_per_tensor(original, out, static):
    assert_reads_as(*foreign.per_tensor_fp8(original(), out, static), "fp8-static" if static else "fp8")


@pytest.mark.parametrize(
    ("ending", "tile", "stored", "config", "scheme"),
    [
        (".scale", (32, 32), lambda s: s.to(torch.float8_e8m0fnu), {"scale_fmt": "ue8m0"}, "fp8-block32x32"),
        (".weight_scale_inv", (32, 32), torch.Tensor.bfloat16, {}, "fp8-block32x32"),
        (".weight_scale_inv", (1, 32), foreign.exponents, {"quant_method": "mxfp8"}, "mxfp8"),
        (".weight_scale", (1, None), torch.clone, {"quant_method": "fbgemm_fp8", "weight_block_size": None}, "fp8"),
    ],
)
def test_other_names_and_types_of_scales(original, out, ending, tile, stored, config, scheme):
    def encode(name, weight):
        values, scales, decoded = foreign.in_tiles(weight, *tile, powers_of_two=True)
        return {name: values, name.removesuffix(".weight") + ending: stored(scales)}, decoded

    assert_reads_as(*foreign.rewrite(original(), out, encode, foreign.BLOCK_CONFIG | config), scheme)


@pytest.mark.parametrize(
    ("algorithm", "scheme"), [("FP8", "fp8-static"), ("W8A8_SQ_PER_CHANNEL", "w8a8-static-prescaled")]
)
def test_modelopt(original, out, algorithm, scheme):
    checkpoint, decoded = foreign.modelopt(original(), out, algorithm)
    ours, expected = weights(checkpoint), weights(decoded)
    assert all(torch.equal(ours[name], expected[name]) for name in expected)
    assert (report := octavo.check(checkpoint))["ok"] and (report["format"], report["schemes"]) == (
        "modelopt",
        [scheme],
    )
    assert 0 < tiny.typical_error(tiny.logits(octavo.load(checkpoint)), tiny.logits(tiny.pretrained(decoded))) < 0.2


@pytest.mark.parametrize("format", ["compressed-tensors", "fp8"])
def test_modelopt_converts_with_its_kv_scales(original, out, tmp_path, format):
    checkpoint, _ = foreign.modelopt(original(), out, cache="FP8")
    octavo.convert(checkpoint, converted := tmp_path / "converted", format)
    assert codes(converted) == codes(checkpoint) and not (converted / "hf_quant_config.json").exists()
    assert tiny.tensors(converted)["model.layers.1.self_attn.v_scale"].tolist() == [pytest.approx(0.02)]
    assert octavo.check(converted)["ok"]
    assert torch.equal(tiny.logits(octavo.load(converted)), tiny.logits(octavo.load(checkpoint)))


def test_no_format_has_a_place_for_modelopts_input_factors(original, out, tmp_path):
    checkpoint, _ = foreign.modelopt(original(), out, "W8A8_SQ_PER_CHANNEL")
    with pytest.raises(OctavoError, match=r"no layout for w8a8-static-prescaled.*octavo quantize"):
        octavo.convert(checkpoint, tmp_path / "converted", "compressed-tensors")


@pytest.mark.parametrize("size", [32, 40])
def test_a_conversion_between_layouts_keeps_every_code(original, out, tmp_path, size):
    checkpoint, _ = foreign.block_fp8(original("qwen3_moe"), out, size)
    there = octavo.convert(checkpoint, tmp_path / "there", "compressed-tensors")
    octavo.convert(tmp_path / "there", tmp_path / "back", "fp8")
    before, after = tiny.tensors(checkpoint), tiny.tensors(tmp_path / "back")
    assert before.keys() == after.keys() and all(
        torch.equal(before[name].float(), after[name].float()) for name in before
    )
    assert ("vllm" in there["loaders"]) == (size == 32)


def test_a_conversion_keeps_quantized_mtp_layers(out, tmp_path):
    tiny.add_draft_block(source := tiny.save(tmp_path / "source", "deepseek_v3"))
    checkpoint, _ = foreign.block_fp8(source, out, pattern=re.compile(rf"^(?!.*eh_proj).*{foreign.LINEAR.pattern}"))
    record = octavo.convert(checkpoint, tmp_path / "converted", "compressed-tensors")
    assert codes(tmp_path / "converted") == codes(checkpoint) and record["conversion"]["dequantized"] == []
    assert not any(
        "layers\\.3" in entry for entry in tiny.config(tmp_path / "converted")["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen3_vl_moe", "granitemoe", "llama4_text"])
def test_stacked_experts_in_blocks(out, tmp_path, model_type):
    checkpoint, decoded = foreign.block_fp8(stacked(tmp_path, model_type), out, pattern=STACKS)
    assert any(value.ndim == 3 and value.itemsize == 1 for value in tiny.tensors(checkpoint).values())
    ours, expected = weights(checkpoint), weights(decoded)
    assert [name for name in expected if not torch.equal(ours[name], expected[name])] == []
    octavo.convert(checkpoint, tmp_path / "converted", "compressed-tensors")
    assert any(".experts.3." in key for key in codes(checkpoint))
    assert codes(tmp_path / "converted").items() <= codes(checkpoint).items()


@pytest.mark.parametrize(
    ("model_type", "tile", "shape", "ending"),
    [
        ("granitemoe", (1, None), lambda scales: scales, "_scale"),
        ("llama4_text", (None, 1), lambda scales: scales, "_scale"),
        ("gpt_oss", (None, 1), lambda scales: scales[:, 0], "_weight_scale"),
        ("qwen3_5_moe_text", (None, None), torch.flatten, "_scale_inv"),
    ],
)
def test_stacked_experts_by_channel_or_tensor(tmp_path, out, model_type, tile, shape, ending):
    def encode(name, weight):
        values, scales, decoded = foreign.in_tiles(weight, *(tile if weight.ndim == 3 else (1, None)))
        return {name: values} | (
            {name + ending: shape(scales)} if weight.ndim == 3 else {f"{name}_scale": scales}
        ), decoded

    config = {
        "quant_method": "fbgemm_fp8",
        "modules_to_not_convert": ["in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z"],
    }
    assert_reads_as(*foreign.rewrite(stacked(tmp_path, model_type), out, encode, config, STACKS), "fp8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(f"{name}_scale_inv"), r"up_proj\.weight_scale_inv is missing"),
        (lambda tensors, name: tensors.pop(name), r"up_proj\.weight_scale_inv"),
        (
            lambda tensors, name: tensors.update({f"{name}_scale_inv": torch.ones(2, 2)}),
            r"up_proj.*\[2, 2\], not \[3, 2\]",
        ),
        (
            lambda tensors, name: tensors[f"{name}_scale_inv"].fill_(torch.nan),
            r"up_proj\.weight_scale_inv.*finite|finite.*up_proj",
        ),
        (
            lambda tensors, name: tensors.update({name: tensors[name].to(torch.float8_e5m2)}),
            r"up_proj\.weight is.*e5m2",
        ),
        (lambda tensors, name: tensors.update({name: tensors[name].bfloat16()}), r"up_proj\.weight_scale_inv"),
    ],
)
def test_an_inconsistent_checkpoint_names_the_tensor(original, out, tmp_path, change, message):
    checkpoint, _ = foreign.block_fp8(original(), out)
    tiny.edit_tensors(checkpoint, lambda tensors: change(tensors, "model.layers.1.mlp.up_proj.weight"))
    report = octavo.check(checkpoint)
    assert not report["ok"] and re.search(message, " ".join(finding["message"] for finding in report["findings"]))
    with pytest.raises(OctavoError, match=message):
        octavo.load(checkpoint)
    with pytest.raises(OctavoError, match=message):
        octavo.quantize(checkpoint, tmp_path / "again", octavo.Recipe(scheme="w8a16"))


def test_a_truncated_file_names_the_first_tensor_that_it_lacks(original, out):
    checkpoint, _ = foreign.block_fp8(original(), out)
    data = (checkpoint / "model.safetensors").read_bytes()
    (checkpoint / "model.safetensors").write_bytes(data[:-10])
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    last = max(header.keys() - {"__metadata__"}, key=lambda name: header[name]["data_offsets"])
    with pytest.raises(OctavoError, match=f"ends within {last}"):
        octavo.load(checkpoint)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "mxfp4"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"quant_method": "awq", "bits": 4},
        foreign.BLOCK_CONFIG | {"expert_dtype": "fp4"},
    ],
    ids=lambda config: config["quant_method"],
)
def test_four_bits_are_refused_plainly(original, out, tmp_path, config):
    tiny.edit_config(shutil.copytree(original(), out), quantization_config=config)
    for call in octavo.check, octavo.load, lambda folder: octavo.convert(folder, tmp_path / "converted", "fp8"):
        with pytest.raises(OctavoError, match="4-bit, and Octavo takes only 8-bit"):
            call(out)
