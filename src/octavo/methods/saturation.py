"""Keeping the sum of each two neighbouring codes within a limit.

On x86 without VNNI, the fastest 8-bit instruction (VPMADDUBSW) adds two products in 16 bits, and saturates. The usual
remedy is 7-bit weights. Bounding only the pairs' sums is as safe, and costs about a third of a bit instead of a whole.
"""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.weight import QuantizedWeight, pair_sums, to_codes


def widened(values: Tensor, nearest: QuantizedWeight, limit: int) -> QuantizedWeight:
    """The [N, K] values rounded again, with each channel's scale raised as far as its largest pair needs."""
    # Rounding adds at most 1 to a pair.
    needed = pair_sums(values.float()).abs().amax(1, keepdim=True) / (limit - 1)
    scales = torch.maximum(nearest.scales, needed.to(nearest.scales.dtype))
    return replace(nearest, codes=to_codes(values.float() / scales, nearest.scheme), scales=scales)


def clamped(weight: QuantizedWeight, limit: int) -> QuantizedWeight:
    """GPTQ moves codes by a few steps, which takes a few pairs over the limit. Their two codes share the excess."""
    codes = weight.codes.short()
    sums = pair_sums(codes)
    excess, end = sums - sums.clamp(-limit, limit), 2 * sums.shape[1]
    codes[:, 0:end:2] -= excess // 2
    codes[:, 1:end:2] -= excess - excess // 2
    return replace(weight, codes=codes.to(torch.int8))
