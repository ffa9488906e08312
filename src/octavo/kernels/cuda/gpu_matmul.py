"""The quantized matmuls for a GPU. Each takes a contiguous [M, K] input and a weight with float32 scales.

Asymmetric activations also need `code_sums`, the int32 sum of each of the weight's rows, to take the zero point out.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from octavo.weight import QuantizedWeight, asymmetric_grid, quant_max, to_codes

# Beyond this width, a sum of int8 products can overflow 32 bits. A zero point doubles the range of the codes.
MAX_K, MAX_ASYMMETRIC_K = (1 << 17) - 1, 1 << 16


def sum_codes(weight: QuantizedWeight) -> Tensor | None:
    return weight.codes.sum(1, dtype=torch.int32) if weight.scheme.asymmetric_activations else None


def triton(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, code_sums: Tensor | None) -> Tensor:
    from octavo.kernels.cuda import triton_matmul  # Triton is an optional dependency.

    if weight.scheme.weight_only:
        return triton_matmul.matmul(x, None, None, weight.codes, weight.scales, None, bias, x.dtype)
    codes, scales, zeros = triton_matmul.quantize_rows(x, weight.input_scale, weight.scheme)
    if weight.scheme.is_fp8:
        return _fp8_mm(codes.view(torch.float8_e4m3fn), scales, weight, bias, x.dtype)
    return triton_matmul.matmul(codes, scales, zeros, weight.codes, weight.scales, code_sums, bias, x.dtype)


def scaled_mm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, code_sums: Tensor | None) -> Tensor:
    """FP8 on the GPU's FP8 tensor cores. N and K must be multiples of 16."""
    codes, scales, _ = _quantize_rows(x, weight)
    return _fp8_mm(codes, scales, weight, bias, x.dtype)


def int_mm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, code_sums: Tensor | None) -> Tensor:
    """W8A8 on cuBLAS, which refuses 16 rows or fewer, and some widths that are not multiples of 16."""
    (codes, scales, zeros), (n, k) = _quantize_rows(x, weight), weight.codes.shape
    padded = pad(weight.codes, (0, -k % 16, 0, -n % 16)) if k % 16 or n % 16 else weight.codes
    sums = torch._int_mm(pad(codes, (0, -k % 16, 0, -len(x) % 32)), padded.T)[: len(x), :n]
    if zeros is not None:
        assert code_sums is not None
        sums = sums - zeros.int() * code_sums
    return _add_bias(sums * weight.scales.T * scales, bias, x.dtype)


def float_mm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, code_sums: Tensor | None) -> Tensor:
    """Any scheme on any GPU, through a float copy of the weight."""
    if weight.scheme.weight_only:
        return _add_bias(linear(x, weight.dequantize().to(x.dtype)), bias, x.dtype)
    codes, scales, zeros = _quantize_rows(x, weight)
    values = codes.float() if zeros is None else codes - zeros
    return _add_bias(linear(values, weight.codes.float()) * weight.scales.T * scales, bias, x.dtype)


def _quantize_rows(x: Tensor, weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, and each row's scale and zero point."""
    if weight.scheme.asymmetric_activations:
        scales, zeros = asymmetric_grid(x.float())
        return to_codes(x / scales + zeros, weight.scheme), scales, zeros
    absmax = x.abs().amax(1, keepdim=True).float()
    # The divisor is a tensor because a GPU multiplies by the reciprocal of a scalar, which rounds twice.
    scales = (absmax / torch.full_like(absmax, quant_max(weight.scheme))).clamp_min_(torch.finfo(torch.float32).tiny)
    if weight.input_scale is not None:
        # A row that is not finite keeps its own scale, so that its output is not finite either.
        scales = torch.where(scales.isfinite(), weight.input_scale, scales)
    return to_codes(x / scales, weight.scheme), scales, None


def _fp8_mm(codes: Tensor, scales: Tensor, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype is torch.bfloat16:  # Only for bfloat16 does every version of torch support row-wise scales.
        weight_scales = weight.scales.view(1, -1)
        return _add_bias(torch._scaled_mm(codes, weight.codes.T, scales, weight_scales, out_dtype=dtype), bias, dtype)
    unit_scale = scales.new_ones(())
    sums = torch._scaled_mm(codes, weight.codes.T, unit_scale, unit_scale, out_dtype=torch.float32)
    return _add_bias(sums.mul_(weight.scales.T).mul_(scales), bias, dtype)


def _add_bias(out: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (out if bias is None else out.add_(bias)).to(dtype)
