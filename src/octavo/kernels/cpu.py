"""The Python face of the C++ kernels: choosing one, packing a weight for it, and calling it."""

import math
import os
from dataclasses import dataclass

# torch comes first, so that the native module binds to the OpenMP runtime that torch ships.
import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo import _native
from octavo.errors import OctavoError
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

# Beyond this many rows, widening the weight once for torch's product is quicker than widening it for each row.
HALF_ROWS = 8
SLICE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Packed:
    """A weight in the layout of one kernel, which `csrc/kernel.h` describes."""

    codes: Tensor  # int8 [panel, group, part, step, column * depth]
    scales: Tensor  # float32 [panel, group, column]
    shape: tuple[int, int]  # N, K
    scheme: Scheme
    kernel: str
    input_scale: float  # 0 gives each row its own


def available() -> list[str]:
    """The kernels that this CPU can run, fastest first."""
    return _native.kernels()


def chosen() -> str:
    name = os.environ.get("OCTAVO_KERNEL", "").strip().lower() or available()[0]
    if name not in available():
        raise OctavoError(
            f"OCTAVO_KERNEL is {name!r}, which this CPU cannot run. Unset it, or use one of: {', '.join(available())}."
        )
    return name


def threads() -> int:
    return torch.get_num_threads() if _native.THREADED else 1


def pack(weight: QuantizedWeight, kernel: str | None = None) -> Packed:
    kernel = kernel or chosen()
    panel, depth, longest = _native.layout(kernel, weight.scheme.name)
    n, k = weight.codes.shape
    groups = weight.scales.shape[1]
    parts = math.ceil(k // groups / longest)
    # A multiple of every kernel's depth, so that all of them round W8A16's activations in the same segments.
    span = 4 * math.ceil(k // groups / parts / 4)
    codes = weight.codes.view(torch.int8).reshape(n, groups, -1)
    codes = pad(codes, (0, parts * span - k // groups, 0, 0, 0, -n % panel)).contiguous()
    # Moving `depth` codes as one wider integer is several times quicker than moving bytes.
    words = codes.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[depth])
    words = words.reshape(-1, panel, groups, parts, span // depth).permute(0, 2, 3, 4, 1).contiguous()
    scales = pad(weight.scales.float(), (0, 0, 0, -n % panel)).reshape(-1, panel, groups).transpose(1, 2)
    input_scale = 0.0 if weight.input_scale is None else float(weight.input_scale)
    return Packed(words.view(torch.int8), scales.contiguous(), (n, k), weight.scheme, kernel, input_scale)


def unpack(packed: Packed) -> QuantizedWeight:
    n, k = packed.shape
    panels, groups, panel = packed.scales.shape
    codes = packed.codes.unflatten(4, (panel, -1)).permute(0, 4, 1, 2, 3, 5).reshape(panels * panel, groups, -1)
    codes = codes[:n, :, : k // groups].reshape(n, k).view(code_dtype(packed.scheme))
    return QuantizedWeight(codes, packed.scales.transpose(1, 2).reshape(-1, groups)[:n], packed.scheme)


def linear(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with the activations rounded as the scheme says."""
    rows = _rows(x, packed.shape[1])
    out = rows.new_empty(len(rows), packed.shape[0])
    if bias is not None:
        bias = bias.detach().float()
    _native.linear(
        packed.kernel, packed.scheme.name, rows, packed.codes, packed.scales, bias, packed.input_scale, out, threads()
    )
    return out.view(*x.shape[:-1], packed.shape[0]).to(x.dtype)


def integer_sums(x: Tensor, packed: Packed) -> Tensor:
    """What W8A8's `linear` has summed before it applies the scales, as int64 [rows, N]."""
    rows = _rows(x, packed.shape[1])
    out = torch.empty(len(rows), packed.shape[0], dtype=torch.int64)
    _native.sums(
        packed.kernel, packed.scheme.name, rows, packed.codes, packed.scales, None, packed.input_scale, out, threads()
    )
    return out


def float_linear(x: Tensor, weight: Tensor, kernel: str | None = None) -> Tensor:
    """`x @ weight.T` in float32, without a float32 copy of a 16-bit weight."""
    rows, weight = _rows(x, weight.shape[1]), weight.detach()
    out = rows.new_empty(len(rows), len(weight))
    if len(rows) <= HALF_ROWS and weight.dtype in (torch.bfloat16, torch.float16):
        bfloat16 = weight.dtype == torch.bfloat16
        _native.half_linear(kernel or chosen(), rows, weight.view(torch.uint16), bfloat16, out, threads())
    else:
        step = max(1, SLICE_ELEMENTS // weight.shape[1])
        for start in range(0, len(weight), step):
            out[:, start : start + step] = rows @ weight[start : start + step].float().T
    return out.view(*x.shape[:-1], len(weight)).to(x.dtype)


def _rows(x: Tensor, width: int) -> Tensor:
    if x.shape[-1] != width:
        raise ValueError(f"the input is {x.shape[-1]} wide, and the weight takes {width}")
    return x.detach().reshape(-1, width).float().contiguous()
