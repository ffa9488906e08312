"""`quantize --asymmetric`, from the flag to the verdicts of `check`."""

import json
import shutil

import configs
import foreign
import judges
import pytest
import tiny
import torch

import octavo
from octavo import OctavoError, Recipe, recipe_file
from octavo.checkpoint.source import locate
from octavo.deploy.target import PLUGIN_SWITCH
from octavo.pipeline import gpu_target
from octavo.runtime.modules import QuantizedLinear
from octavo.scheme import W8A8, W8A8_ASYMMETRIC

SHIFTED = str(W8A8_ASYMMETRIC)
# The rules for a CPU are about the one that runs the test, which must have a kernel in the plugin.
needs_plugin = pytest.mark.skipif(
    torch.cpu._is_amx_tile_supported() or not torch.cpu._is_avx2_supported(), reason="the plugin leaves W8A8 to vLLM"
)


def record_of(checkpoint):
    return json.loads((checkpoint / "octavo.json").read_text())


def levels(checkpoint, **options):
    return {finding["id"]: finding["level"] for finding in octavo.check(checkpoint, **options)["findings"]}


def loaded_schemes(checkpoint):
    """Those of the layers that run natively: outside the routed experts, and inside them."""
    layers = [(name, part) for name, part in octavo.load(checkpoint).named_modules() if type(part) is QuantizedLinear]
    return [{part.scheme for name, part in layers if (".experts." in name) == routed} for routed in (False, True)]


def test_it_runs_natively_as_transformers_runs_it(original, quantized):
    checkpoint = quantized(asymmetric=True)
    (group,) = tiny.config(checkpoint)["quantization_config"]["config_groups"].values()
    assert group["weights"]["symmetric"] and not group["input_activations"]["symmetric"]
    assert loaded_schemes(checkpoint) == [{W8A8_ASYMMETRIC}, set()]
    judges.assert_agrees_with_transformers(checkpoint, original())
    assert "SGLang silently" in (checkpoint / "README.md").read_text()


def test_verification_sees_the_gain(quantized):
    """Without smoothing, the two have the same weights."""
    plain, asymmetric = (
        record_of(quantized(smooth=False, asymmetric=on))["verification"]["kl"] for on in (False, True)
    )
    assert asymmetric < plain


def test_autoround_eval_run_and_bench_take_it(cli, quantized, out, timing_in_process):
    shutil.copytree(quantized(asymmetric=True, method="autoround", steps=2), out)
    assert loaded_schemes(out) == [{W8A8_ASYMMETRIC}, set()]
    brief = "--input-len", 8, "--output-len", 2, "--num-prompts", 2, "--repeats", 1
    for command, *flags in ("eval", "--samples", 2), ("run", "Hi", "--max-tokens", 2), ("bench", *brief):
        assert cli(command, out, *flags).exit_code == 0, command


def test_the_fused_block_uses_the_zero_point(quantized):
    model, ids = octavo.load(quantized(asymmetric=True)), tiny.token_ids(8)
    with torch.no_grad():
        fused = model(ids, use_cache=True).logits[0]
        for module in model.model.layers.modules():
            vars(module).pop("forward", None)
        assert tiny.typical_error(fused, model(ids, use_cache=True).logits[0]) < 1e-4


def test_routed_experts_stay_symmetric(quantized):
    checkpoint = quantized("qwen2_moe", asymmetric=True)
    assert loaded_schemes(checkpoint) == [{W8A8_ASYMMETRIC}, {W8A8}]
    assert any("experts stay symmetric" in note for note in record_of(checkpoint)["notes"])
    groups = tiny.config(checkpoint)["quantization_config"]["config_groups"].values()
    assert [group["input_activations"]["symmetric"] for group in groups if "Linear" in group["targets"]] == [False]
    assert levels(checkpoint, gpu="A100", driver=580) == {"sglang-asymmetric": "note"}


def test_check_warns_that_vllm_ignores_the_experts_zero_point(quantized, out):
    foreign.with_input_symmetry(quantized("qwen2_moe", asymmetric=True), out, False)
    assert loaded_schemes(out) == [{W8A8_ASYMMETRIC}] * 2
    assert levels(out, gpu="A100")["asymmetric-experts"] == "warning"


def test_an_error_budget_mixes_it_with_w8a16(original, quantized, out):
    limit = 1.1 * record_of(quantized(asymmetric=True, max_kl=1))["budget"]["kl_before"]  # less than the margin
    recipe = Recipe(asymmetric=True, max_kl=limit, samples=6)
    record = octavo.quantize(original(), out, recipe, verify=False)
    assert {SHIFTED, "w8a16"} <= set(record["layers"].values()) and "w8a8" not in record["layers"].values()
    judges.assert_agrees_with_transformers(out, original())


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--scheme", "fp8"], "Drop it, or use --scheme w8a8."),
        (["--scheme", "w8a16"], "Drop it, or use --scheme w8a8."),
        (["--format", "gguf"], "--scheme w8a8 --format compressed-tensors"),
        (["--static"], "Drop one"),
        *((["--format", name], "Use --format compressed-tensors") for name in ("torchao", "ascend", "onnx")),
        (["--format", "mobilint"], "--format compressed-tensors"),
        (["--gpu", "910B"], "Use --no-asymmetric"),
        (["--gpu", "B200", "--vllm", "0.12.0"], "Use FP8"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_on_the_config_alone(cli, source, out, flags, remedy):
    (source / "model.safetensors").write_bytes(b"")
    result = cli("quantize", source, "-o", out, "--asymmetric", "--json", *flags)
    assert result.exit_code and remedy in json.loads(result.stdout)["error"]


def test_a_target_makes_the_scheme_w8a8_but_never_turns_it_on(original):
    source = locate(original())
    assert gpu_target.choose(Recipe(gpu="H100", asymmetric=True), source)[0].scheme == "w8a8"
    assert not gpu_target.choose(Recipe(gpu="A100"), source)[0].asymmetric


@pytest.mark.parametrize(
    ("config", "choices", "expected"),
    [
        (configs.QWEN3_8B, {"gpu": "A100"}, True),
        (configs.QWEN3_8B, {"gpu": "H100", "scheme": "w8a8"}, True),
        (configs.QWEN3_235B, {"gpu": "A100", "tp": 8}, True),
        pytest.param(configs.QWEN3_8B, {"gpu": "cpu"}, True, marks=needs_plugin),
        (configs.QWEN3_8B, {}, False),
        (configs.QWEN3_8B, {"gpu": "H100"}, False),  # which gets FP8
        (configs.QWEN3_8B, {"gpu": "B200", "scheme": "w8a8"}, False),
        (configs.QWEN3_8B, {"gpu": "910B", "format": "compressed-tensors"}, False),
        (configs.QWEN3_8B, {"gpu": "A100", "static": True}, False),
        (configs.QWEN3_8B, {"gpu": "A100", "include": "vision"}, False),
        (configs.QWEN3_8B, {"gpu": "A100", "format": "torchao"}, False),
        (configs.QWEN3_8B, {"gpu": "A100", "vllm": "9.0"}, False),
        (configs.QWEN3_8B | {"intermediate_size": 12304}, {"gpu": "A100", "tp": 2}, False),
    ],
)
def test_which_targets_are_known_to_run_it(install, tmp_path, config, choices, expected):
    source = locate(configs.save(tmp_path / "model", config))
    assert gpu_target.runs_asymmetric(Recipe(**choices), source) is expected


def test_widths_that_cutlass_does_not_take_are_refused_for_a_gpu(source, out):
    tiny.edit_config(source, intermediate_size=99)
    with pytest.raises(OctavoError, match=r"widths that 16 divides.*--no-asymmetric"):
        octavo.quantize(source, out, Recipe(asymmetric=True, gpu="A100"))


def test_check_warns_of_sglang_and_its_command_keeps_the_weights(cli, quantized, tmp_path, monkeypatch):
    checkpoint = quantized(asymmetric=True)
    (finding,) = octavo.check(checkpoint)["findings"]
    assert finding["level"] == "warning" and "SGLang" in finding["message"]
    monkeypatch.chdir(tmp_path)
    assert cli(*finding["command"].split()[1:], "--no-verify").exit_code == 0
    copy = tmp_path / "out-new"
    assert not levels(copy) and loaded_schemes(copy) == [{W8A8}, set()]
    torch.testing.assert_close(tiny.tensors(copy), tiny.tensors(checkpoint), atol=0, rtol=0)


@needs_plugin
def test_check_counts_on_the_plugin_unless_it_is_off(install, tmp_path, monkeypatch):
    settings = configs.compressed("int")
    for group in settings["config_groups"].values():
        group["input_activations"]["symmetric"] = False
    folder = configs.save(tmp_path / "model", configs.QWEN3_8B, settings)
    assert octavo.check(folder, gpu="cpu")["kernels"][0]["name"] == "Octavo"
    monkeypatch.setenv(PLUGIN_SWITCH, "0")
    assert octavo.check(folder, gpu="cpu")["kernels"][0]["name"] == "oneDNN int8"


@pytest.mark.parametrize(
    ("made_with", "choices", "expected"),
    [
        ({}, {"asymmetric": True}, SHIFTED),
        ({"static": True}, {"asymmetric": True}, SHIFTED),
        ({"asymmetric": True}, {"kv_cache": "fp8"}, SHIFTED),
        ({"asymmetric": True}, {"static": True}, "w8a8-static"),
        ({"asymmetric": True}, {"asymmetric": False, "format": "torchao"}, "w8a8"),
    ],
    ids=str,
)
def test_a_quantized_source_keeps_its_codes(quantized, out, made_with, choices, expected):
    record = octavo.quantize(quantized(**made_with), out, Recipe(samples=2, **choices), verify=False)
    assert record["kept_codes"] and set(record["layers"].values()) == {expected, "float"}
    assert set(map(str, loaded_schemes(out)[0])) == {expected}


def test_static_scales_are_calibrated_again_when_they_lose_their_zero_point(quantized, tmp_path, out):
    theirs = foreign.with_input_symmetry(quantized(static=True), tmp_path / "theirs", False)
    scales = {name: value for name, value in tiny.tensors(theirs).items() if name.endswith("input_scale")}
    added = {name.replace("_scale", "_zero_point"): torch.tensor([9], dtype=torch.int8) for name in scales}
    added |= {name: value / 4 for name, value in scales.items()}
    tiny.edit_tensors(theirs, lambda stored: stored.update(added))
    assert octavo.quantize(theirs, out, Recipe(asymmetric=False, samples=6), verify=False)["kept_codes"]
    torch.testing.assert_close(tiny.tensors(out), tiny.tensors(quantized(static=True)), atol=0, rtol=0.2)


def test_a_sources_experts_gain_no_zero_point(quantized, tmp_path, out):
    plain = tmp_path / "plain"
    octavo.quantize(quantized("qwen2_moe", asymmetric=True), plain, Recipe(asymmetric=False), verify=False)
    assert loaded_schemes(plain) == [{W8A8}, {W8A8}]
    octavo.quantize(plain, out, Recipe(asymmetric=True), verify=False)
    assert loaded_schemes(out) == [{W8A8_ASYMMETRIC}, {W8A8}]


def test_only_compressed_tensors_is_converted_to(quantized, out):
    checkpoint = quantized(asymmetric=True)
    with pytest.raises(OctavoError, match=r"no layout for w8a8-shifted.*quantize --no-asymmetric"):
        octavo.convert(checkpoint, out, "torchao")
    assert octavo.convert(checkpoint, out, "compressed-tensors")["layers"] == record_of(checkpoint)["layers"]


def test_provenance_takes_a_missing_key_for_off(quantized, tmp_path):
    (tmp_path / "off.yaml").write_text("no-asymmetric: true\nsamples: 6\n")
    assert recipe_file.recipe_of(recipe_file.read(tmp_path / "off.yaml")).asymmetric is False
    assert octavo.check(quantized(), recipe=tmp_path / "off.yaml")["provenance"]
    asymmetric = quantized(asymmetric=True)
    assert octavo.check(asymmetric, recipe=asymmetric / "octavo.json")["provenance"]
    assert not octavo.check(asymmetric, recipe=Recipe(samples=6))["provenance"]
