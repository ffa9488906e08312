"""Round to nearest (RTN). On the CPU, `csrc/rounding.h` does it in one pass over memory, where torch takes six."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo import _native
from octavo.errors import InternalError
from octavo.methods.method import Method
from octavo.scheme import Scheme
from octavo.util.devices import CPU
from octavo.weight import QuantizedWeight, code_dtype, power_of_two_above, quant_max, to_codes

_DTYPES = torch.float32, torch.bfloat16, torch.float16  # in the order of `Dtype` in csrc/kernel.h


def quantize(
    weight: Tensor,
    scheme: Scheme,
    scale_dtype: torch.dtype,
    kernel: str | None = None,
    search: bool = False,
    narrow_range: bool = False,
) -> QuantizedWeight:
    """Round an [N, K] weight. Codes are chosen against the scales as they will be stored.

    `search` looks for the scales with the least squared error. `narrow_range` takes the largest weight to 127, not to
    127.5. A value that is not finite makes its scale not finite.
    """
    if scheme.asymmetric_weights or scheme.act_order or scheme.prescaled:
        raise InternalError(f"Octavo cannot round to {scheme}: it makes only plain, symmetric scales.")
    if scheme.block_rows:
        return _in_blocks(weight, scheme, lambda rows: quantize(rows, scheme.base, scale_dtype, kernel, search))
    if scheme.microscaled:
        return _microscaled(weight, scheme)
    n, k = weight.shape
    weight = (weight if weight.dtype in _DTYPES else weight.float()).detach().contiguous()
    if weight.device != CPU:
        return in_torch(weight, scheme, scale_dtype, search, narrow_range)
    codes, scales = torch.empty(n, k, dtype=torch.int8), torch.empty(n, scheme.groups(k), dtype=torch.float32)
    _native.round_weight(
        kernel or _native.kernels()[0],
        weight.flatten().view(torch.uint8).view(n, -1),
        _DTYPES.index(weight.dtype),
        _DTYPES.index(scale_dtype) if scale_dtype in _DTYPES else 0,
        scheme.is_fp8,
        narrow_range,
        search,
        codes,
        scales,
        torch.get_num_threads(),
    )
    return QuantizedWeight(codes.view(code_dtype(scheme)), scales.to(scale_dtype), scheme)


def _in_blocks(weight: Tensor, scheme: Scheme, per_channel: Callable[[Tensor], QuantizedWeight]) -> QuantizedWeight:
    """Each block is rounded as one long channel. Those at a ragged edge are filled up with zeros."""
    assert scheme.block_rows and scheme.group_size
    (n, k), height, width = weight.shape, scheme.block_rows, scheme.group_size
    padded = pad(weight, (0, -k % width, 0, -n % height)) if k % width or n % height else weight
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
    rounded = per_channel(blocks.reshape(-1, height * width))
    codes = rounded.codes.view(blocks.shape).transpose(1, 2).reshape(padded.shape)[:n, :k]
    scales = rounded.scales.view(blocks.shape[:2]).repeat_interleave(height, 0)[:n]
    return QuantizedWeight(codes.contiguous(), scales, scheme)


def _microscaled(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """There is nothing to search for: a power of two changes no mantissa. bfloat16 holds every such scale exactly."""
    groups = weight.detach().float().unflatten(1, (-1, scheme.group_size))
    scales = power_of_two_above(groups.abs().amax(2, keepdim=True) / quant_max(scheme))
    return QuantizedWeight(to_codes(groups / scales, scheme).flatten(1), scales[:, :, 0].bfloat16(), scheme)


def scale_for(values: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """The one scale, [1], that clips none of these values."""
    return quantize(values.reshape(1, -1), scheme.base, dtype).scales[0]


def in_torch(weight: Tensor, scheme: Scheme, dtype: torch.dtype, search: bool, narrow_range: bool) -> QuantizedWeight:
    """Gives exactly the native loop's codes and scales, unless two scales tie in the search."""
    groups = weight.float().unflatten(1, (scheme.groups(weight.shape[1]), -1))
    top = groups.abs().amax(2, keepdim=True)
    # A GPU divides by a plain number through its reciprocal, which rounds twice.
    exact = top / torch.full_like(top, 127 if narrow_range else quant_max(scheme))
    scales = torch.where(top == 0, 2**-14, _storable(exact, dtype, narrow_range))
    if search:
        minmax, least_error = scales, torch.full_like(scales, torch.inf)
        for step in range(24):
            factor = torch.tensor(step) / 24 + 1 if scheme.is_fp8 else 1 - step / 256
            tried = _storable(minmax * float(factor), dtype, False)
            values = groups / tried
            error = values.sub_(to_codes(values, scheme).float()).square_().sum(2, keepdim=True) * (tried / minmax) ** 2
            scales, least_error = torch.where(error < least_error, tried, scales), torch.minimum(error, least_error)
    return QuantizedWeight(to_codes(groups / scales, scheme).flatten(1), scales[:, :, 0].to(dtype), scheme)


def _storable(exact: Tensor, dtype: torch.dtype, nearest: bool) -> Tensor:
    """Rounded up to a number of `dtype`, or to the nearest, as `csrc/rounding.h` explains."""
    exact, dropped = exact.clamp_min(2**-126), {torch.bfloat16: 0xFFFF, torch.float16: 0x1FFF}.get(dtype, 0)
    bits = exact.view(torch.int32) + ((dropped + 1) // 2 if nearest else dropped)
    rounded = torch.where(exact.isfinite(), (bits & ~dropped).view(torch.float32), exact)
    return torch.where(exact < 2**-14, (exact * 2**24).ceil() * 2**-24, rounded) if dtype is torch.float16 else rounded


METHOD = Method(round=lambda weights, nearest, factors: nearest)
