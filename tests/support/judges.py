"""Readers of our checkpoints that share no code with Octavo."""

import json
import re
import tempfile
from pathlib import Path

import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from safetensors.torch import save_file

import octavo
from octavo.models.experts import Experts
from octavo.runtime.modules import QuantizedLinear


def assert_close_to_the_original(theirs, ours, source):
    """End to end, an activation that rounds the other way spreads, so this is loose; the callers are strict."""
    original = tiny.logits(tiny.pretrained(source))
    for result in theirs, ours:
        assert 1e-4 < tiny.typical_error(result, original) < 0.2
    # Two independent roundings of the same size would differ by the square root of two.
    assert tiny.typical_error(ours, theirs) < 1.5 * tiny.typical_error(ours, original)


def assert_agrees_with_transformers(checkpoint, source, auto=None):
    theirs, ours = tiny.pretrained(checkpoint, auto), octavo.load(checkpoint)
    # transformers dequantizes experts as it loads them, in the 16 bits of their scales, so only weights compare.
    for name, experts in ours.named_modules():
        for number in range(experts.num_experts if type(experts) is Experts else 0):
            expert, stacked = experts.get_submodule(str(number)), theirs.get_submodule(name)
            first = torch.cat([expert.gate_proj.weight, expert.up_proj.weight])
            assert tiny.error(stacked.gate_up_proj.data[number], first) < 2**-8
            assert tiny.error(stacked.down_proj.data[number], expert.down_proj.weight) < 2**-8
    named = ((name, part) for name, part in ours.named_modules() if type(part) is QuantizedLinear)
    layers = {theirs.get_submodule(name): part for name, part in named if ".experts." not in name}
    errors = []
    for layer in layers:
        layer.register_forward_hook(lambda at, args, result: errors.append(tiny.error(layers[at](args[0]), result)))
    expected = tiny.logits(theirs)
    assert errors and max(errors) < 1e-4
    assert_close_to_the_original(expected, tiny.logits(ours), source)


def assert_agrees_with_the_library(checkpoint, source):
    """compressed-tensors decompresses module by module, and transformers runs the result as a float model."""
    config = tiny.config(checkpoint)
    declared = QuantizationConfig.model_validate(config.pop("quantization_config"))
    scheme, compressor = declared.config_groups["group_0"], BaseCompressor.get_value_from_registry(declared.format)
    tensors, weights = tiny.tensors(checkpoint), []
    for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        leaves = [
            leaf for leaf in ("weight", "weight_packed", "weight_scale", "weight_shape") if f"{layer}.{leaf}" in tensors
        ]
        parts = {leaf: tensors.pop(f"{layer}.{leaf}") for leaf in leaves}
        if parts["weight_scale"].is_floating_point():
            parts["weight_scale"] = parts["weight_scale"].float()
        tensors[f"{layer}.weight"] = compressor.decompress(parts, scheme)["weight"].float()
        weights.append(tensors[f"{layer}.weight"])
    if config["model_type"] == "granitemoe":
        restack_granite(tensors, config["num_local_experts"])
    with tempfile.TemporaryDirectory() as scratch:
        save_file({name: value.contiguous() for name, value in tensors.items()}, Path(scratch, "model.safetensors"))
        Path(scratch, "config.json").write_text(json.dumps(config))
        expected = tiny.logits(tiny.pretrained(Path(scratch)))

    ours = octavo.load(checkpoint)
    layers = [part for part in ours.modules() if type(part) is QuantizedLinear]
    assert sorted(layer.weight.numpy().tobytes() for layer in layers) == sorted(
        w.contiguous().numpy().tobytes() for w in weights
    )

    # With the same weights in the same places, and activations left alone, the two are the same float model.
    errors = []

    def unrounded(layer, args, result):
        x, rounding = args[0], scheme.input_activations
        if rounding:
            x = fake_quantize(x, *compute_dynamic_scales_and_zp(x, rounding, layer), rounding)
        errors.append(tiny.error(result, torch.nn.functional.linear(x, layer.weight, layer.bias)))
        return torch.nn.functional.linear(args[0], layer.weight, layer.bias)

    # One of the two may send a token to another expert, so they are compared with each other only below.
    original = tiny.logits(tiny.pretrained(source))
    assert all(1e-4 < tiny.typical_error(result, original) < 0.2 for result in (expected, tiny.logits(ours)))
    for layer in layers:
        layer.register_forward_hook(unrounded)
    assert tiny.error(tiny.logits(ours), expected) < 1e-4
    assert max(errors) < 1e-4


def restack_granite(tensors, count):
    for parent in {found[1] for name in tensors if (found := re.match(r"(.*)\.experts\.0\.", name))}:
        for stack, leaves in ("input_linear", ("gate", "up")), ("output_linear", ("down",)):
            experts = [
                [tensors.pop(f"{parent}.experts.{n}.{leaf}_proj.weight") for leaf in leaves] for n in range(count)
            ]
            tensors[f"{parent}.{stack}.weight"] = torch.stack([torch.cat(parts) for parts in experts])
