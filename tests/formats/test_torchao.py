"""transformers with torchao reads ours, and we read what they write."""

import os
import subprocess
import sys

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, TorchAoConfig

import octavo
from octavo import OctavoError, Recipe
from octavo.formats import sharding
from octavo.runtime.modules import QuantizedLinear

ao = pytest.importorskip("torchao.quantization", reason="`make test` installs it")


@pytest.mark.parametrize(
    "choices", [{}, {"scheme": "w8a16"}, {"ignore": "layers.1.*.k_proj", "dtype": "float32"}], ids=str
)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5"])
def test_transformers_with_torchao_agrees(original, out, monkeypatch, model_type, choices):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 100_000)
    octavo.quantize(original(model_type), out, Recipe(format="torchao", samples=3, **choices))
    theirs, ours = tiny.pretrained(out, dtype="auto"), octavo.load(out)
    for name, layer in ours.named_modules():
        if type(layer) is QuantizedLinear:
            weight = theirs.get_submodule(name).weight
            assert torch.equal(weight.dequantize(torch.float32), layer.weight)
            assert (weight.act_quant_kwargs is None) == (choices.get("scheme") == "w8a16")
    assert tiny.typical_error(tiny.logits(theirs).float(), tiny.logits(ours)) < 0.06


def test_torchao_reads_our_float8(quantized):
    """Its float8 product needs a GPU, so only the weights compare."""
    folder = quantized(format="torchao", scheme="fp8")
    theirs, ours = (
        model.model.layers[1].mlp.up_proj.weight
        for model in (tiny.pretrained(folder, dtype="auto"), octavo.load(folder))
    )
    assert type(theirs).__name__ == "Float8Tensor" and type(theirs.act_quant_kwargs.granularity).__name__ == "PerRow"
    assert torch.equal(theirs.dequantize(torch.float32), ours)


TORCHAO = {
    "w8a8": ao.Int8DynamicActivationInt8WeightConfig(),
    "w8a8-shifted": ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC),
    "w8a16": ao.Int8WeightOnlyConfig(),
    "w8a16-g32": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "fp8a16": ao.Float8WeightOnlyConfig(),
}


@pytest.mark.parametrize(("scheme", "pickled"), [(s, p) for s in TORCHAO for p in (False, True) if p or "g32" not in s])
def test_torchaos_own_checkpoints_load_and_convert(original, tmp_path, out, caplog, scheme, pickled):
    config, made = TorchAoConfig(TORCHAO[scheme]), tmp_path / "made"
    theirs = AutoModelForCausalLM.from_pretrained(original("qwen3"), dtype=torch.float32, quantization_config=config)
    if pickled:
        theirs.config.save_pretrained(made)
        torch.save(theirs.state_dict(), made / "pytorch_model.bin")
    else:
        theirs.save_pretrained(made, max_shard_size="100kB")
    expected = tiny.logits(theirs)
    tolerance = 1e-3 if "a16" in scheme else 0.02
    assert tiny.typical_error(tiny.logits(octavo.load(made)), expected) < tolerance
    assert ("run dequantized" in caplog.text) == (scheme == "fp8a16")
    record = octavo.convert(made, out, "compressed-tensors")
    assert set(record["layers"].values()) == {scheme, "float"} and record["recipe"] is None
    assert tiny.typical_error(tiny.logits(tiny.pretrained(out)), expected) < tolerance


def test_a_head_that_torchao_quantized_in_place_becomes_float(original, tmp_path, out):
    theirs = tiny.pretrained(original("qwen3"))
    ao.quantize_(theirs, ao.Int8WeightOnlyConfig())
    theirs.config.save_pretrained(tmp_path / "made")
    torch.save(theirs.state_dict(), tmp_path / "made/pytorch_model.bin")
    assert octavo.convert(tmp_path / "made", out, "compressed-tensors")["conversion"]["dequantized"] == ["lm_head"]
    for model in octavo.load(tmp_path / "made"), tiny.pretrained(out):
        assert tiny.error(tiny.logits(model), tiny.logits(theirs)) < 1e-3


def test_a_pickle_that_names_torchao_still_runs_nothing(source, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (source / "model.safetensors").unlink()
    torch.save({"a": ao.PerRow(), "b": Payload()}, source / "pytorch_model.bin")
    with pytest.raises(OctavoError, match="never loads"):
        octavo.load(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_a_pickle_converts_in_a_process_without_torchao(original, tmp_path, out):
    theirs = tiny.pretrained(original("qwen3"))
    ao.quantize_(theirs.model, TORCHAO["w8a8-shifted"])
    theirs.config.save_pretrained(tmp_path / "made")
    torch.save(theirs.state_dict(), tmp_path / "made/pytorch_model.bin")
    command = [
        sys.executable,
        "-m",
        "octavo",
        "convert",
        tmp_path / "made",
        "-o",
        out,
        "--format",
        "compressed-tensors",
    ]
    assert "w8a8-shifted in 21 layers" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert tiny.typical_error(tiny.logits(octavo.load(out)), tiny.logits(theirs)) < 0.02
