"""GPTQ's two large costs, the forward pass and the Hessians, on our integer kernels.

Both only feed statistics, which the rounding here moves by far less than GPTQ's own damping does.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from octavo.kernels import choice, cpu, packing
from octavo.methods import rtn
from octavo.models import floats
from octavo.scheme import Scheme

# The Hessian is made in this many columns at a time, down to its diagonal, which spares nearly half of the work.
PANEL = 256


def integers_are_quicker() -> bool:
    return choice.chosen() != "portable" and (choice.threads() > 1 or torch.get_num_threads() == 1)


@contextmanager
def integer_layers(block: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """For a while, these layers run with their weights rounded to nearest and with 16-bit activations."""
    for name in names:
        layer = block.get_submodule(name)
        weight = rtn.quantize(layer.get_parameter("weight"), Scheme("w8a16"), torch.float32)
        layer.forward = cpu.Linear(packing.pack(weight, bias=layer.bias))  # type: ignore[arg-type]
    yield
    floats.accelerate(block)


def add_gram(hessian: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to the upper triangle. Both sides round alike, so the sum stays positive semi-definite."""
    channels, integers = rows.T.contiguous(), integers_are_quicker()
    for start in range(0, len(channels), PANEL):
        above, panel = channels[: start + PANEL], channels[start : start + PANEL]
        if integers:
            product = cpu.linear(above, packing.pack(rtn.quantize(panel, Scheme("w8a8"), torch.float32)))
        else:
            product = floats.linear(above, panel)
        hessian[: start + PANEL, start : start + PANEL] += product
