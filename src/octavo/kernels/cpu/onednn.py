"""W8A8 with many rows on oneDNN, which uses AMX. Our own kernels do not.

A second copy of the weights would cancel the saving in memory, so each call unpacks them. Whether that pays off depends
on the shape and the machine. Both kernels sum the same integers, so the first call with a shape times both and keeps
the faster.
"""

import os
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from octavo.kernels import reference
from octavo.kernels.cpu.packing import Packed, unpack
from octavo.weight import QuantizedWeight, asymmetric_grid, to_codes

# Setting OCTAVO_KERNEL turns oneDNN off, so that only the named kernel runs.
HAS_AMX = torch.cpu._is_amx_tile_supported() and not os.environ.get("OCTAVO_KERNEL", "").strip()
# With fewer rows, unpacking takes about as long as our own kernel does.
MIN_ROWS = 128
# oneDNN accumulates in 32 bits, with one operand shifted to be unsigned: 65,536 * 255 * 128 < 2^31.
_MAX_K = 1 << 16

_onednn_is_faster: dict[tuple[object, ...], bool] = {}


def supports(packed: Packed) -> bool:
    return packed.scheme.activations == "int8" and packed.shape[1] <= _MAX_K


def has_enough_rows(x: Tensor) -> bool:
    return x.numel() >= MIN_ROWS * x.shape[-1]


def linear(parts: Sequence[Packed], x: Tensor) -> Tensor:
    rows, outputs, quantized_inputs = x.detach().reshape(-1, x.shape[-1]).float(), [], {}
    for part in parts:
        weight = unpack(part)
        if (rounding := (part.input_scale, part.scheme.asymmetric_activations)) not in quantized_inputs:
            quantized_inputs[rounding] = _quantize_rows(rows, weight)
        codes, scales, zeros = quantized_inputs[rounding]
        sums = torch._int_mm(codes, weight.codes.T)
        if zeros is not None and part.column_sums is not None:
            sums.addcmul_(zeros, part.column_sums[: part.shape[0]], value=-1)
        output = (scales * weight.scales.T).mul_(sums)
        outputs.append(output if part.bias is None else output.add_(part.bias))
    return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).view(*x.shape[:-1], -1).to(x.dtype)


def _quantize_rows(rows: Tensor, weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, their scales and any zero points. Integers cannot carry NaN to the output, so the scales do."""
    if weight.scheme.asymmetric_activations:
        scales, zeros = asymmetric_grid(rows)
        return to_codes((rows / scales).add_(zeros), weight.scheme), scales, zeros.int()
    codes, scales = reference.quantize_activations(rows, weight.scheme, weight.input_scale)
    return codes.to(torch.int8), scales + 0 * rows.abs().amax(1, keepdim=True), None


def run_faster(parts: Sequence[Packed], x: Tensor, native: Callable[[], Tensor]) -> Tensor:
    key = x.numel().bit_length(), *(part.shape for part in parts)
    if key not in _onednn_is_faster:
        native()  # This raises if the input is bad.
        _onednn_is_faster[key] = _seconds(lambda: linear(parts, x)) < _seconds(native)
    return linear(parts, x) if _onednn_is_faster[key] else native()


def _seconds(call: Callable[[], Tensor]) -> float:
    """Times the second call, because oneDNN compiles its code during the first."""
    call()
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
