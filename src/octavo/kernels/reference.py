"""What the kernels compute, in slow and obvious torch."""

import torch
from torch import Tensor

from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight


def round_activations(x: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Codes (as floats) and one scale a token, by the rules of compressed-tensors."""
    if scheme.name == "w8a16":
        return x, torch.ones_like(x[..., :1])
    limit = 448.0 if scheme.name == "fp8" else 127.5
    scales = (x.abs().amax(-1, keepdim=True) / torch.tensor([limit])).clamp_min(torch.finfo(torch.float32).tiny)
    if scheme.name == "fp8":
        return (x / scales).to(torch.float8_e4m3fn).float(), scales
    return (x / scales).round().clamp(-128, 127), scales


def linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    codes, scales = round_activations(x.float(), weight.scheme)
    return codes.double() @ weight.dequantize().double().T * scales
