"""A quantized weight, independent of any format. Methods produce it, and formats and kernels consume it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.scheme import Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor  # [N, K], of `code_dtype(scheme)`
    # [N, groups], so the rows of a block repeat its scale. Octavo's are positive; AutoRound's need not be.
    scales: Tensor
    scheme: Scheme
    input_scale: Tensor | None = None  # [1], for static activations
    zeros: Tensor | None = None  # [N, groups], for asymmetric weights: int8, or float64 with `float_zeros`
    input_zero: Tensor | None = None  # int8 [1], for static asymmetric activations
    g_idx: Tensor | None = None  # [K], GPTQ's g_idx, with act_order
    input_factors: Tensor | None = None  # [K], if the scheme is prescaled

    def regrouped(self, size: int | None) -> "QuantizedWeight":
        """The same weight in smaller groups, with the scales repeated. `size` must divide the present group size."""
        if size in (None, self.scheme.group_size):
            return self
        width = self.codes.shape[1]
        groups = torch.arange(0, width, size) // (self.scheme.group_size or width)
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return replace(self, scheme=replace(self.scheme, group_size=size), scales=self.scales[:, groups], zeros=zeros)

    def evened(self) -> "QuantizedWeight":
        """The same weight in groups of one size. Blocks that do not divide the width leave a short last one."""
        size = self.scheme.group_size
        return self.regrouped(math.gcd(size, self.codes.shape[1])) if size else self

    def to(self, device: torch.device) -> "QuantizedWeight":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    def dequantize(self, rows: slice | list[int] = slice(None)) -> Tensor:
        """Without the `input_factors`."""
        if self.codes.shape[1] % (self.scheme.group_size or 1):
            return self.evened().dequantize(rows)
        groups = slice(None) if self.g_idx is None else self.g_idx
        scales = self.scales[rows].float()[:, groups, None]
        grouped = self.codes[rows].float().unflatten(1, (scales.shape[1], -1))
        if self.zeros is not None:
            grouped.sub_(self.zeros[rows].float()[:, groups, None])
        return grouped.mul_(scales).flatten(1)


def code_dtype(scheme: Scheme) -> torch.dtype:
    return torch.float8_e4m3fn if scheme.is_fp8 else torch.int8


def quant_max(scheme: Scheme) -> float:
    """The value that the largest magnitude is scaled to."""
    return 448.0 if scheme.is_fp8 else 127.5


def asymmetric_grid(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each float32 row's int8 scale and zero point, as in compressed-tensors: 255 steps span its values and 0.

    The codes are `to_codes(x / scales + zeros)`, and stand for `(codes - zeros) * scales`.
    """
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    # The divisor is a tensor because a GPU multiplies by the reciprocal of a scalar, which rounds twice.
    scales = ((high - low) / torch.full_like(low, 255)).clamp_min(torch.finfo(torch.float32).tiny)
    return scales, (-128 - low / scales).clamp(-128, 127).round()


def power_of_two_above(scales: Tensor) -> Tensor:
    """MX scales for float32 ones. Rounding them up clips no value."""
    mantissa = (1 << 23) - 1
    rounded = ((scales.clamp_min(2**-126).view(torch.int32) + mantissa) & ~mantissa).view(torch.float32)
    return torch.where(scales.isfinite(), rounded, scales)


def to_codes(values: Tensor, scheme: Scheme) -> Tensor:
    """The nearest codes to values that are already divided by their scales."""
    if scheme.is_fp8:
        return values.clamp(-448, 448).to(torch.float8_e4m3fn)
    return values.round().clamp_(-128, 127).to(torch.int8)


def pair_sums(rows: Tensor) -> Tensor:
    """The sums of columns 0 and 1, 2 and 3, and so on. An odd last column is left out."""
    return rows[:, :-1:2] + rows[:, 1::2]
