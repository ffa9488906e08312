"""W8A8 and W8A16 matmuls in Triton. Tensors are contiguous, and the weight is [N, K] as it is stored.

Every edge is masked, so any number of rows will do. Nothing is tuned or read back at run time, and the kernels are
not specialised on the number of rows, so a CUDA graph can capture a launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from octavo.scheme import Scheme
from octavo.util.triton_rounding import round_to_grid, to_code

_QUANTIZE_BLOCK = 1024


@triton.jit
def quantize_row(
    x: tensor, static_scale: tensor, codes: tensor, scales: tensor, k: constexpr, fp8: constexpr, block_k: constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # Compared as integers, NaN is larger than any number, so it reaches the output.
    lane_max = tl.zeros((block_k,), tl.int32)
    for start in range(0, k, block_k):
        offsets = start + tl.arange(0, block_k)
        values = tl.load(x + row * k + offsets, offsets < k, 0.0).to(tl.float32)
        lane_max = tl.maximum(lane_max, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    absmax = tl.max(lane_max, 0)
    scale = tl.div_rn(absmax.to(tl.float32, bitcast=True), 448.0 if fp8 else 127.5)
    scale = tl.maximum(scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1 << 23).to(tl.float32, bitcast=True)
    if static_scale is not None:
        scale = tl.where(absmax < 0x7F800000, tl.load(static_scale), scale)
    tl.store(scales + row, scale)
    for start in range(0, k, block_k):
        offsets = start + tl.arange(0, block_k)
        values = tl.load(x + row * k + offsets, offsets < k, 0.0).to(tl.float32)
        tl.store(codes + row * k + offsets, to_code(tl.div_rn(values, scale), fp8), offsets < k)


@triton.jit
def quantize_row_asymmetric(
    x: tensor, codes: tensor, scales: tensor, zeros: tensor, k: constexpr, block_k: constexpr
) -> None:
    """As `weight.asymmetric_grid` does."""
    row = tl.program_id(0).to(tl.int64)
    # Magnitudes are compared as integers here too.
    lane_high, lane_low = tl.zeros((block_k,), tl.int32), tl.zeros((block_k,), tl.int32)
    for start in range(0, k, block_k):
        offsets = start + tl.arange(0, block_k)
        bits = tl.load(x + row * k + offsets, offsets < k, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
        lane_high = tl.maximum(lane_high, bits)
        lane_low = tl.maximum(lane_low, tl.where(bits < 0, bits & 0x7FFFFFFF, 0))
    high = tl.max(lane_high, 0).to(tl.float32, bitcast=True)
    depth = tl.max(lane_low, 0).to(tl.float32, bitcast=True)
    scale = tl.div_rn(high + depth, 255.0)
    scale = tl.maximum(scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1 << 23).to(tl.float32, bitcast=True)
    zero = round_to_grid(tl.div_rn(depth, scale) - 128.0, False)
    tl.store(scales + row, scale)
    tl.store(zeros + row, zero.to(tl.int32))
    for start in range(0, k, block_k):
        offsets = start + tl.arange(0, block_k)
        values = tl.load(x + row * k + offsets, offsets < k, 0.0).to(tl.float32)
        tl.store(codes + row * k + offsets, to_code(tl.div_rn(values, scale) + zero, False), offsets < k)


@triton.jit(do_not_specialize=["m"])
def matmul_tile(
    x: tensor,
    row_scales: tensor,
    zeros: tensor,
    codes: tensor,
    scales: tensor,
    code_sums: tensor,
    bias: tensor,
    out: tensor,
    m: tensor,
    n: tensor,
    k: constexpr,
    group: constexpr,
    block_m: constexpr,
    block_n: constexpr,
    block_k: constexpr,
) -> None:
    """With `row_scales`, x is int8. Otherwise the codes are widened to its dtype, which holds them exactly."""
    rows = tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m)
    columns = tl.program_id(1).to(tl.int64) * block_n + tl.arange(0, block_n)
    steps: constexpr = (group + block_k - 1) // block_k  # in each group
    sums = tl.zeros((block_m, block_n), tl.float32 if row_scales is None else tl.int32)
    for step in range(k // group * steps):
        in_group = step % steps * block_k + tl.arange(0, block_k)
        offsets = step // steps * group + in_group
        a_mask = (rows[:, None] < m) & (in_group[None, :] < group)
        b_mask = (columns[None, :] < n) & (in_group[:, None] < group)
        a = tl.load(x + rows[:, None] * k + offsets[None, :], a_mask, 0)
        b = tl.load(codes + columns[None, :] * k + offsets[:, None], b_mask, 0)
        if row_scales is not None:
            sums = tl.dot(a, b, sums, out_dtype=tl.int32)
        elif group == k:
            sums = tl.dot(a, b.to(a.dtype), sums, input_precision="ieee")
        else:
            scale = tl.load(scales + columns * (k // group) + step // steps, columns < n, 0.0)
            sums += tl.dot(a, b.to(a.dtype), input_precision="ieee") * scale[None, :]
    if zeros is not None:
        sums -= tl.load(zeros + rows, rows < m, 0)[:, None] * tl.load(code_sums + columns, columns < n, 0)[None, :]
    result = sums.to(tl.float32)
    if group == k:
        result *= tl.load(scales + columns, columns < n, 0.0)[None, :]
    if row_scales is not None:
        result *= tl.load(row_scales + rows, rows < m, 0.0)[:, None]
    if bias is not None:
        result += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)[None, :]
    in_bounds = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], result.to(out.dtype.element_ty), in_bounds)


def quantize_rows(x: Tensor, static_scale: Tensor | None, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, viewed as int8, and each row's scale and zero point."""
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)
    if scheme.asymmetric_activations:
        zeros = torch.empty_like(scales, dtype=torch.int32)
        quantize_row_asymmetric[(len(x),)](x, codes, scales, zeros, x.shape[1], _QUANTIZE_BLOCK)
        return codes, scales, zeros
    quantize_row[(len(x),)](x, static_scale, codes, scales, x.shape[1], scheme.is_fp8, _QUANTIZE_BLOCK)
    return codes, scales, None


def _tile_config(rows: int, group: int, itemsize: int) -> dict[str, int]:
    """Few rows are memory-bound, and need many narrow tiles. The largest uses 96 KiB of shared memory, as Ada has."""
    if rows <= 16:
        block_m, block_n, k_bytes, warps = 16, 32, 256, 4
    elif rows <= 128:
        block_m, block_n, k_bytes, warps = 64, 64, 128, 4
    else:
        block_m, block_n, k_bytes, warps = 128, 128, 128, 8
    block_k = max(32, min(k_bytes // itemsize, triton.next_power_of_2(group)))
    return {"block_m": block_m, "block_n": block_n, "block_k": block_k, "num_warps": warps, "num_stages": 3}


def matmul(
    x: Tensor,
    row_scales: Tensor | None,
    zeros: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    code_sums: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    m, (n, k) = len(x), codes.shape
    out, group = x.new_empty(m, n, dtype=dtype), k // scales.shape[1]
    config = _tile_config(m, group, x.itemsize)
    grid = triton.cdiv(m, config["block_m"]), triton.cdiv(n, config["block_n"])
    matmul_tile[grid](x, row_scales, zeros, codes, scales, code_sums, bias, out, m, n, k, group, **config)
    return out
