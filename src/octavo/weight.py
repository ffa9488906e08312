"""The one quantized weight that methods make, and that formats and kernels take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.scheme import Scheme


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor  # [N, K], of `code_dtype(scheme)`
    scales: Tensor  # [N, groups], finite and positive, in the model's stored dtype
    scheme: Scheme
    input_scale: Tensor | None = None  # [1], for a static scheme

    def dequantize(self) -> Tensor:
        grouped = self.codes.float().unflatten(1, (self.scales.shape[1], -1))
        return (grouped * self.scales.float()[:, :, None]).flatten(1)


def code_dtype(scheme: Scheme) -> torch.dtype:
    return torch.float8_e4m3fn if scheme.name == "fp8" else torch.int8


def limit(scheme: Scheme) -> float:
    """What a scale takes the largest magnitude to."""
    return 448.0 if scheme.name == "fp8" else 127.5


def to_codes(values: Tensor, scheme: Scheme) -> Tensor:
    """The nearest codes to values that are already divided by their scales."""
    if scheme.name == "fp8":
        return values.clamp(-448, 448).to(torch.float8_e4m3fn)
    return values.round().clamp_(-128, 127).to(torch.int8)
