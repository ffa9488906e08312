"""Reference implementations of the kernels, in plain torch."""

import torch
from torch import Tensor

from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, asymmetric_grid, power_of_two_above, quant_max, to_codes


def quantize_activations(x: Tensor, scheme: Scheme, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes (as floats) and their scales, as in compressed-tensors. Without `scales`, they are dynamic.

    A dynamic zero point is already subtracted from the codes, which then lie between -255 and 255.
    """
    if scheme.weight_only:
        return x, torch.ones_like(x[..., :1])
    if scales is None and scheme.asymmetric_activations:
        scales, zeros = asymmetric_grid(x)
        return to_codes(x / scales + zeros, scheme).float() - zeros, scales
    if scales is None:
        absmax = x.abs().amax(-1, keepdim=True)
        if size := scheme.input_group_size:
            groups = [part.abs().amax(-1, keepdim=True).expand_as(part) for part in x.split(size, -1)]
            absmax = torch.cat(groups, -1)
        scales = (absmax / torch.tensor([quant_max(scheme)])).clamp_min(torch.finfo(torch.float32).tiny)
        scales = power_of_two_above(scales) if scheme.microscaled else scales
    return to_codes(x / scales, scheme).float(), scales


def linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    codes, scales = quantize_activations(x.float(), weight.scheme, weight.input_scale)
    return (codes.double() * scales) @ weight.dequantize().double().T
