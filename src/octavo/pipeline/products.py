"""GPTQ's two large costs, the forward pass and the Hessians, on our integer kernels or in a GPU's TF32.

Both only feed statistics, which the rounding here moves by far less than GPTQ's own damping does.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from octavo import devices
from octavo.kernels import choice, cpu, packing
from octavo.methods import rtn
from octavo.models import floats
from octavo.scheme import Scheme

# The Hessian is made in this many columns at a time, down to its diagonal, which spares nearly half of the work.
PANEL, GPU_PANEL = 256, 1024


def integers_are_quicker() -> bool:
    return choice.chosen() != "portable" and (choice.threads() > 1 or torch.get_num_threads() == 1)


def quickly(block: nn.Module, names: Iterable[str], device: torch.device) -> AbstractContextManager[None]:
    if device != devices.CPU:
        return devices.precision(device, "tf32")
    return _integer_layers(block, names) if integers_are_quicker() else nullcontext()


@contextmanager
def _integer_layers(block: nn.Module, names: Iterable[str]) -> Iterator[None]:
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


def add_gram_on_gpu(hessian: Tensor, rows: Tensor) -> None:
    with devices.precision(rows.device, "tf32"):
        for start in range(0, len(hessian), GPU_PANEL):
            stop = start + GPU_PANEL
            hessian[:stop, start:stop].addmm_(rows[:, :stop].T, rows[:, start:stop])
