"""Round to nearest."""

import torch
from torch import Tensor

from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

# Rows are rounded in slices that stay in the cache, which also bounds the temporaries.
SLICE_ELEMENTS = 1 << 19


def quantize(weight: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> QuantizedWeight:
    """Round a finite [N, K] weight. Codes are chosen against the scales as they will be stored."""
    n, k = weight.shape
    codes = torch.empty(n, k, dtype=code_dtype(scheme))
    scales = torch.empty(n, scheme.groups(k), dtype=scale_dtype)
    step = max(1, SLICE_ELEMENTS // k)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        groups = weight[rows].float().unflatten(1, (scheme.groups(k), -1))
        scales[rows] = _scales(groups.abs().amax(2), scheme, scale_dtype)
        scaled = groups / scales[rows, :, None].float()
        codes[rows] = (scaled.clamp_(-448, 448) if scheme.name == "fp8" else scaled.round_().clamp_(-128, 127)).flatten(
            1
        )
    return QuantizedWeight(codes, scales, scheme)


def _scales(peaks: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    exact = peaks / (448 if scheme.name == "fp8" else 127.5)
    # The floor is for rows of zeros; it is a number that float16 holds too, should an engine cast the scales.
    stored = torch.where(peaks > 0, exact.clamp_min(torch.finfo(torch.float32).tiny), 2.0**-14).to(dtype)
    # Rounded up, a scale clips nothing and is never zero.
    return torch.where(stored.float() < exact, stored.nextafter(torch.tensor(torch.inf, dtype=dtype)), stored)
