"""Round to nearest. The loop is native (`csrc/rounding.h`): one pass over memory, where torch would make six."""

import torch
from torch import Tensor

from octavo import _native
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

_DTYPES = torch.float32, torch.bfloat16, torch.float16  # in the order of `Dtype` in csrc/kernel.h


def quantize(
    weight: Tensor,
    scheme: Scheme,
    scale_dtype: torch.dtype,
    kernel: str | None = None,
    search: bool = False,
    narrow: bool = False,
) -> QuantizedWeight:
    """Round an [N, K] weight. Codes are chosen against the scales as they will be stored.

    `search` looks for the scales with the least squared error. `narrow` takes the largest weight to 127, not to
    127.5. A value that is not finite makes its scale so.
    """
    n, k = weight.shape
    weight = (weight if weight.dtype in _DTYPES else weight.float()).detach().contiguous()
    codes, scales = torch.empty(n, k, dtype=torch.int8), torch.empty(n, scheme.groups(k), dtype=torch.float32)
    _native.round_weight(
        kernel or _native.kernels()[0],
        weight.flatten().view(torch.uint8).view(n, -1),
        _DTYPES.index(weight.dtype),
        _DTYPES.index(scale_dtype) if scale_dtype in _DTYPES else 0,
        scheme.name == "fp8",
        narrow,
        search,
        codes,
        scales,
        torch.get_num_threads(),
    )
    return QuantizedWeight(codes.view(code_dtype(scheme)), scales.to(scale_dtype), scheme)


def scale_for(values: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """The one scale, [1], that clips none of these values."""
    return quantize(values.reshape(1, -1), Scheme(scheme.name), dtype).scales[0]
