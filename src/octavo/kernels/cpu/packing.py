"""Repacking weights into the layout that a C++ kernel reads. `csrc/kernel.h` describes it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo import _native
from octavo.kernels.dispatch import cpu_kernel
from octavo.scheme import Scheme
from octavo.util import pages
from octavo.weight import QuantizedWeight, code_dtype


@dataclass(frozen=True)
class Packed:
    codes: Tensor  # int8 [panel, group, part, step, column * depth]
    scales: Tensor  # float32 [panel, group, column]
    bias: Tensor | None  # float32
    shape: tuple[int, int]  # N, K
    scheme: Scheme
    kernel: str
    input_scale: float  # 0 means dynamic, with a scale for each token
    column_sums: Tensor | None = None  # int32 [panel * column]: each channel's codes, for asymmetric activations


_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_PRODUCTS = {("int8", "int8"): "w8a8", ("int8", None): "w8a16", ("fp8", "fp8"): "fp8"}


def product_name(scheme: Scheme) -> str:
    """What the C++ calls the matmul for this scheme's element types."""
    return "w8a8 asymmetric" if scheme.asymmetric_activations else _PRODUCTS[scheme.weights, scheme.activations]


def pack(weight: QuantizedWeight, kernel: str | None = None, bias: Tensor | None = None) -> Packed:
    kernel = kernel or cpu_kernel()
    panel, depth, max_span, run = _native.layout(kernel, product_name(weight.scheme))
    (n, k), even_scales = weight.codes.shape, weight.evened().scales
    groups = even_scales.shape[1]
    parts = math.ceil(k // groups / max_span)
    # A multiple of every kernel's depth, so that all of them quantize W8A16's activations in the same segments.
    unit = max(4, run * depth)
    span = unit * math.ceil(k // groups / parts / unit)
    codes = weight.codes.view(torch.int8).reshape(n, groups, -1)
    codes = pad(codes, (0, parts * span - k // groups, 0, 0, 0, -n % panel)).contiguous()
    # Moving `depth` codes as one wider integer is several times faster than moving bytes.
    words = codes.view(_WORDS[depth]).reshape(-1, panel, groups, parts, span // depth)
    words = words.permute(0, 2, 3, 4, 1)
    codes = pages.empty_weight(words.shape, words.dtype).copy_(words).view(torch.int8)
    scales = pad(even_scales.float(), (0, 0, 0, -n % panel)).reshape(-1, panel, groups).transpose(1, 2)
    input_scale = 0.0 if weight.input_scale is None else float(weight.input_scale)
    bias = None if bias is None else bias.detach().float().contiguous()
    sums = pad(_channel_sums(weight.codes), (0, -n % panel)) if weight.scheme.asymmetric_activations else None
    return Packed(codes, scales.contiguous(), bias, (n, k), weight.scheme, kernel, input_scale, sums)


def _channel_sums(codes: Tensor) -> Tensor:
    """torch widens all that it sums at once, so it gets a few rows at a time."""
    return torch.cat([rows.sum(1, dtype=torch.int32) for rows in codes.split(256)])


def with_rows(model: Packed, count: int) -> Packed:
    """An unfilled weight like `model`, with `count` output channels. Neither has a bias or sums of columns."""
    panels = math.ceil(count / model.scales.shape[2])
    codes, scales = (pages.empty_weight((panels, *part.shape[1:]), part.dtype) for part in (model.codes, model.scales))
    return replace(model, codes=codes, scales=scales, shape=(count, model.shape[1]))


def set_rows(whole: Packed, start: int, part: Packed) -> None:
    """`start` is a multiple of the panel's width."""
    first = start // whole.scales.shape[2]
    whole.codes[first : first + len(part.codes)], whole.scales[first : first + len(part.codes)] = (
        part.codes,
        part.scales,
    )


def rows_from(packed: Packed, start: int) -> Packed:
    """A view of a weight without a bias or sums of columns. `start` is a multiple of the panel's width."""
    first, (n, k) = start // packed.scales.shape[2], packed.shape
    return replace(packed, codes=packed.codes[first:], scales=packed.scales[first:], shape=(n - start, k))


def take_rows(packed: Packed, rows: Tensor) -> Tensor:
    """Some output channels, dequantized, without unpacking the others."""
    _, groups, panel = packed.scales.shape
    words = packed.codes.view(_WORDS[packed.codes.shape[4] // panel])[rows // panel, :, :, :, rows % panel]
    codes = words.contiguous().flatten(2).view(code_dtype(packed.scheme))[:, :, : packed.shape[1] // groups]
    return (codes.float() * packed.scales[rows // panel, :, rows % panel, None]).flatten(1)


def unpack(packed: Packed) -> QuantizedWeight:
    n, k = packed.shape
    panels, groups, panel = packed.scales.shape
    words = packed.codes.view(_WORDS[packed.codes.shape[4] // panel]).permute(0, 4, 1, 2, 3).contiguous()
    codes = words.flatten().view(torch.int8).reshape(panels * panel, groups, -1)
    codes = codes[:n, :, : k // groups].reshape(n, k).view(code_dtype(packed.scheme))
    scales = packed.scales.transpose(1, 2).reshape(-1, groups)[:n, :: (packed.scheme.group_size or k) // (k // groups)]
    input_scale = torch.tensor([packed.input_scale]) if packed.input_scale else None
    return QuantizedWeight(codes, scales, packed.scheme, input_scale)
