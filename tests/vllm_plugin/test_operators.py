"""The parts of the plugin that run without vLLM."""

import sys

import pytest
import torch

from octavo.methods import rtn
from octavo.scheme import W8A16
from octavo.vllm_plugin import hooks, operators


def test_a_bias_is_added_before_the_result_is_rounded():
    torch.manual_seed(0)
    layer = operators.pack(rtn.quantize(torch.randn(256, 64), W8A16, torch.float32))
    x, bias = torch.randn(8, 64).bfloat16(), 8 * torch.randn(256).bfloat16()
    once, twice = (layer(x.float()) + bias).bfloat16(), layer(x) + bias
    assert torch.equal(operators.linear(x, operators.register_layer(layer), bias), once)
    assert not torch.equal(once, twice)


@pytest.mark.parametrize(
    ("parameters", "attribute", "changed"),
    [("layer x", "isa", None), ("x layer", "isa", "Method.apply"), ("layer x", "cache_layout", "cache_layout")],
)
def test_a_hook_that_differs_is_named(monkeypatch, tmp_path, parameters, attribute, changed):
    (tmp_path / "engine_layers.py").write_text(
        "class Method:\n    def apply(self, layer, x):\n        return layer.isa\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "engine_layers", raising=False)
    monkeypatch.setattr(hooks, "SIGNATURES", {"engine_layers:Method.apply": parameters})
    monkeypatch.setattr(hooks, "ATTRIBUTES", {"engine_layers": attribute})
    assert hooks.first_changed() == changed
