"""The one quantized weight that methods make, and that formats and kernels take."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.scheme import Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor  # [N, K], of `code_dtype(scheme)`
    scales: Tensor  # [N, groups]. Octavo's are positive; AutoRound's need not be.
    scheme: Scheme
    input_scale: Tensor | None = None  # [1], for a static scheme
    zeros: Tensor | None = None  # int8 [N, groups], for an asymmetric one
    input_zero: Tensor | None = None  # int8 [1], for a static and shifted one
    group_of: Tensor | None = None  # [K], for a reordered one

    def regrouped(self, size: int | None) -> "QuantizedWeight":
        """The same weight in groups of a size that divides its own, with the scales repeated."""
        if size in (None, self.scheme.group_size):
            return self
        scheme = replace(self.scheme, group_size=size)
        times = scheme.groups(self.codes.shape[1]) // self.scales.shape[1]
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(times, 1)
        return replace(self, scheme=scheme, scales=self.scales.repeat_interleave(times, 1), zeros=zeros)

    def to(self, device: torch.device) -> "QuantizedWeight":
        moved: dict[str, Any] = {name: one.to(device) for name, one in vars(self).items() if isinstance(one, Tensor)}
        return replace(self, **moved)

    def dequantize(self, rows: slice | list[int] = slice(None)) -> Tensor:
        def spread(values: Tensor) -> Tensor:
            return values[rows].float()[:, slice(None) if self.group_of is None else self.group_of, None]

        scales = spread(self.scales)
        grouped = self.codes[rows].float().unflatten(1, (scales.shape[1], -1))
        return (grouped if self.zeros is None else grouped.sub_(spread(self.zeros))).mul_(scales).flatten(1)


def code_dtype(scheme: Scheme) -> torch.dtype:
    return torch.float8_e4m3fn if scheme.is_fp8 else torch.int8


def limit(scheme: Scheme) -> float:
    """What a scale takes the largest magnitude to."""
    return 448.0 if scheme.is_fp8 else 127.5


def to_codes(values: Tensor, scheme: Scheme) -> Tensor:
    """The nearest codes to values that are already divided by their scales."""
    if scheme.is_fp8:
        return values.clamp(-448, 448).to(torch.float8_e4m3fn)
    return values.round().clamp_(-128, 127).to(torch.int8)
