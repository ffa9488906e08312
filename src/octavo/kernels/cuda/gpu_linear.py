"""A quantized linear layer on a GPU. It runs the fastest function of `gpu_matmul.py` that passes its self-check."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from octavo.kernels.cuda import gpu_matmul
from octavo.scheme import SCHEMES, W8A8_ASYMMETRIC, Scheme
from octavo.util import devices, selftest
from octavo.weight import QuantizedWeight, code_dtype

Matmul = Callable[[Tensor, QuantizedWeight, Tensor | None, Tensor | None], Tensor]

# The self-check has one row count for each of Triton's tile sizes, and none of them is a whole number of tiles.
_TEST_ROWS = {16: 13, 128: 77}
_LARGEST_TEST_ROWS = 131
# A custom operator takes only plain values, so a scheme reaches it as these two properties, and `code_sums`.
_SCHEMES = {(scheme.is_fp8, scheme.weight_only): scheme.base for scheme in SCHEMES.values()}


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    input_scale: Tensor | None,
    code_sums: Tensor | None,
    bias: Tensor | None,
    scheme: Scheme,
) -> Tensor:
    """The codes are viewed as int8 and the float32 scales as int32, so that casting a model cannot round them."""
    # torch.compile must see one opaque operator. Eager calls skip torch's dispatcher, which costs tens of microseconds.
    run = _operator if torch.compiler.is_compiling() else _linear
    return run(x, codes, scales, input_scale, code_sums, bias, scheme.is_fp8, scheme.weight_only)


def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    input_scale: Tensor | None,
    code_sums: Tensor | None,
    bias: Tensor | None,
    fp8: bool,
    a16: bool,
) -> Tensor:
    if x.shape[-1] != codes.shape[1] or x.device != codes.device:
        raise RuntimeError(
            f"This layer takes {codes.shape[1]} channels on {codes.device}, not {x.shape[-1]} on {x.device}."
        )
    scheme = _SCHEMES[fp8, a16] if code_sums is None else W8A8_ASYMMETRIC
    input_scale = None if input_scale is None else input_scale.view(torch.float32)
    weight = QuantizedWeight(codes.view(code_dtype(scheme)), scales.view(torch.float32), scheme, input_scale)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    # Autocast would sum the codes in 16 bits, where they overflow.
    with devices.current(x.device), devices.no_autocast(x.device):
        return _choose(rows, weight, bias, code_sums)(rows, weight, bias, code_sums).view(*x.shape[:-1], len(codes))


_operator = torch.library.custom_op("octavo::gpu_linear", _linear, mutates_args=())
_operator.register_fake(lambda x, codes, *_: x.new_empty((*x.shape[:-1], codes.shape[0])))


def _choose(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, code_sums: Tensor | None) -> Matmul:
    if not len(x) or x.device == devices.CPU:
        return gpu_matmul.float_mm
    rows = next((count for max_rows, count in _TEST_ROWS.items() if len(x) <= max_rows), _LARGEST_TEST_ROWS)
    shapes = rows, weight.codes.shape, weight.scales.shape
    variant = *shapes, x.dtype, weight.scheme, weight.input_scale is None, None if bias is None else bias.dtype
    for label, matmul in _candidates(weight, x.device):
        check = partial(_matches_float, matmul, rows, x.dtype, weight, bias, code_sums)
        if selftest.passes(label, x.device, variant, check):
            return matmul
    return gpu_matmul.float_mm


def _candidates(weight: QuantizedWeight, device: torch.device) -> Iterator[tuple[str, Matmul]]:
    scheme, (n, k) = weight.scheme, weight.codes.shape
    if k > (gpu_matmul.MAX_ASYMMETRIC_K if scheme.asymmetric_activations else gpu_matmul.MAX_K):
        return
    if scheme.is_fp8 and (n % 16 or k % 16 or not devices.is_at_least(device, devices.ADA)):
        return
    if selftest.has_triton() and devices.is_at_least(device, devices.AMPERE):
        yield selftest.MATMUL, gpu_matmul.triton
    if scheme.is_fp8:
        yield "torch._scaled_mm", gpu_matmul.scaled_mm
    elif not scheme.weight_only:
        yield "torch._int_mm", gpu_matmul.int_mm


def _matches_float(
    matmul: Matmul,
    rows: int,
    dtype: torch.dtype,
    weight: QuantizedWeight,
    bias: Tensor | None,
    code_sums: Tensor | None,
) -> bool:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, weight.codes.shape[1], generator=generator, device="cpu").to(weight.codes.device, dtype)
    with devices.precision(x.device, "ieee"):
        expected = gpu_matmul.float_mm(x.float(), weight, bias, code_sums)
    # Hopper's FP8 accumulators keep about 14 bits, and a 16-bit output has 8 or 11.
    tolerance = 2e-3 + torch.finfo(dtype).eps
    actual = matmul(x, weight, bias, code_sums)
    return bool(((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())
