"""Round to nearest. The loop is native (`csrc/rounding.h`): one pass over memory, where torch would make six."""

import torch
from torch import Tensor

from octavo import _native
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

_DTYPES = torch.float32, torch.bfloat16, torch.float16  # in the order of `Dtype` in csrc/kernel.h


def quantize(weight: Tensor, scheme: Scheme, scale_dtype: torch.dtype, kernel: str | None = None) -> QuantizedWeight:
    """Round an [N, K] weight. Codes are chosen against the scales as they will be stored.

    A value that is not finite makes its scale so. Every kernel gives the same result.
    """
    n, k = weight.shape
    weight = (weight if weight.dtype in _DTYPES else weight.float()).detach().contiguous()
    codes, scales = torch.empty(n, k, dtype=torch.int8), torch.empty(n, scheme.groups(k), dtype=torch.float32)
    _native.round_weight(
        kernel or _native.kernels()[0],
        weight.view(torch.uint8),
        _DTYPES.index(weight.dtype),
        _DTYPES.index(scale_dtype) if scale_dtype in _DTYPES else 0,
        scheme.name == "fp8",
        codes,
        scales,
        torch.get_num_threads(),
    )
    return QuantizedWeight(codes.view(code_dtype(scheme)), scales.to(scale_dtype), scheme)
