"""Calibration's two large costs, the forward pass and the Hessians, on our integer kernels or in a GPU's TF32.

Both only feed statistics, which this approximation changes far less than the choice of calibration text does.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from octavo.kernels import dispatch
from octavo.kernels.cpu import matmul, packing
from octavo.methods import rtn
from octavo.methods.observers import column_sizes
from octavo.models import float32
from octavo.scheme import W8A8, W8A16
from octavo.util import devices

# The Hessian is computed in panels of this width that end at its diagonal, which saves nearly half of the work.
# The width is a multiple of every kernel's own panel.
PANEL, GPU_PANEL = 128, 1024
# With fewer tokens than this, rounding and packing a layer costs about as much time as it saves.
MIN_TOKENS = 4096


def _int8_is_faster() -> bool:
    return dispatch.cpu_kernel() != "portable" and (dispatch.threads() > 1 or torch.get_num_threads() == 1)


def approximate_forward(block: nn.Module, names: Iterable[str], device: torch.device) -> AbstractContextManager[None]:
    if device != devices.CPU:
        return devices.precision(device, "tf32")
    return _integer_layers(block, names) if _int8_is_faster() else nullcontext()


@contextmanager
def _integer_layers(block: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Within the context, these layers run with their weights rounded to nearest and with 16-bit activations."""
    layers = [block.get_submodule(name) for name in names]
    for layer in layers:
        # The block is not smoothed yet, so a small column that reads a large channel would be rounded away.
        sizes = column_sizes(layer.get_parameter("weight"))
        weight = rtn.quantize(layer.get_parameter("weight") / sizes, W8A16, torch.float32)
        product = matmul.Linear(packing.pack(weight, bias=layer.bias))  # type: ignore[arg-type]
        layer.forward = partial(_prescaled, product, sizes)
    yield
    for layer in layers:
        float32.accelerate(layer)


def _prescaled(product: Callable[[Tensor], Tensor], factors: Tensor, x: Tensor) -> Tensor:
    return product(x * factors)


def add_gram(hessian: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ rows to the upper triangle. Both sides round alike, so the sum stays positive semi-definite."""
    channels = rows.T.contiguous()
    packed = packing.pack(rtn.quantize(channels, W8A8, torch.float32)) if _int8_is_faster() else None
    for start in range(0, len(channels), PANEL):
        panel = channels[start : start + PANEL]
        if packed:
            product = matmul.linear(panel, packing.rows_from(packed, start))
        else:
            product = float32.linear(panel, channels[start:])
        hessian[start : start + PANEL, start:] += product


def add_gram_on_gpu(hessian: Tensor, rows: Tensor) -> None:
    with devices.precision(rows.device, "tf32"):
        for start in range(0, len(hessian), GPU_PANEL):
            stop = start + GPU_PANEL
            hessian[:stop, start:stop].addmm_(rows[:, :stop].T, rows[:, start:stop])
