"""The GPU's kernels against the references of the C++ ones: in Triton's interpreter, and on any real GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gptq_cases import SCHEMES, factor, problem, textbook
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernel_cases import FP8, W8A8, W8A16, random_case, unscaled

from octavo.kernels import reference
from octavo.kernels.cuda import gpu_matmul
from octavo.methods import gptq, gptq_columns, rtn
from octavo.scheme import W8A8_ASYMMETRIC, Scheme
from octavo.util import devices
from octavo.weight import QuantizedWeight, to_codes

pytest.importorskip("triton")
# The interpreter computes in NumPy, which remarks on the infinities that some tests are about.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
few = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
MATMULS = [(W8A8, gpu_matmul.int_mm), (W8A8_ASYMMETRIC, gpu_matmul.int_mm), (FP8, gpu_matmul.scaled_mm)]
MATMULS += [
    (scheme, matmul)
    for scheme in (W8A8, W8A8_ASYMMETRIC, W8A16, FP8)
    for matmul in (gpu_matmul.triton, gpu_matmul.float_mm)
]
every_matmul = pytest.mark.parametrize(
    ("scheme", "matmul"), MATMULS, ids=lambda value: getattr(value, "__name__", str(value))
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])])
def device(request):
    with devices.using(chosen := devices.choose(request.param)):
        yield chosen


def product(matmul, x, weight, device, bias=None):
    if (
        weight.scheme.is_fp8
        and matmul is not gpu_matmul.float_mm
        and device != devices.CPU
        and not devices.is_at_least(device, devices.ADA)
    ):
        pytest.skip("This card has no FP8")
    weight = replace(weight, scales=weight.scales.float()).to(device)
    return matmul(x.to(device), weight, None if bias is None else bias.to(device), gpu_matmul.sum_codes(weight)).cpu()


def assert_matches_reference(matmul, x, weight, device):
    bias = torch.randn(len(weight.codes))
    actual, expected = product(matmul, x, weight, device, bias), reference.linear(x, weight) + bias
    sizes = x.float().abs().amax(1, keepdim=True) * weight.dequantize().abs().sum(1) + bias.abs()
    # A card's FP8 sums are coarser than float32.
    share = 1e-4 if weight.scheme.is_fp8 and device != devices.CPU else 1e-6
    assert actual.dtype == x.dtype
    assert ((actual - expected).abs() <= sizes * max(share, torch.finfo(x.dtype).eps / 2)).all()


@pytest.mark.parametrize("matmul", [gpu_matmul.triton, gpu_matmul.int_mm])
@pytest.mark.parametrize("scheme", [W8A8, W8A8_ASYMMETRIC], ids=str)
@few
@given(rows=st.integers(1, 40), k=st.integers(1, 4500), n=st.integers(1, 140), seed=st.integers(0, 99))
def test_w8a8_sums_equal_int64(device, scheme, matmul, rows, k, n, seed):
    torch.manual_seed(seed)
    x, codes = torch.randn(rows, k), torch.randint(-128, 128, (n, k), dtype=torch.int8)
    rounded, scales = reference.quantize_activations(x, scheme)
    assert torch.equal(product(matmul, x, unscaled(codes, scheme), device), (rounded.long() @ codes.long().T) * scales)


@pytest.mark.parametrize("matmul", [gpu_matmul.triton, gpu_matmul.int_mm])
@pytest.mark.parametrize("k", [1, 4096, gpu_matmul.MAX_K])
def test_w8a8_sums_are_exact_at_the_extremes(device, matmul, k):
    signs = torch.stack([torch.ones(k), -torch.ones(k), torch.arange(k) % 2 * 2 - 1])
    codes = torch.where(signs > 0, 127, -128)
    actual = product(matmul, signs * 127.5, unscaled(codes.to(torch.int8), W8A8), device)
    assert torch.equal(actual, (codes @ codes.T).float())


@pytest.mark.parametrize("matmul", [gpu_matmul.triton, gpu_matmul.int_mm])
def test_asymmetric_sums_are_exact_at_the_extremes(device, matmul):
    x = torch.tensor([[255.0], [-255.0]]).repeat(1, gpu_matmul.MAX_ASYMMETRIC_K)
    codes = torch.where(x > 0, 127, -128)
    actual = product(matmul, x, unscaled(codes.to(torch.int8), W8A8_ASYMMETRIC), device)
    assert torch.equal(actual, (x.long() @ codes.T).float())


@every_matmul
@pytest.mark.parametrize("rows", [1, 2, 15, 16, 17, 33, 128, 129, 257])
def test_any_number_of_rows(device, scheme, matmul, rows):
    assert_matches_reference(matmul, *random_case(rows, *((336, 80) if scheme.is_fp8 else (333, 70)), scheme), device)


@every_matmul
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_activations(device, scheme, matmul, dtype):
    if matmul is gpu_matmul.triton and dtype is torch.bfloat16 and device == devices.CPU and scheme.weight_only:
        pytest.skip("The interpreter cannot multiply bfloat16")
    x, weight = random_case(5, 336, 80, scheme)
    assert_matches_reference(matmul, x.to(dtype), weight, device)


@few
@given(rows=st.integers(1, 20), size=st.integers(1, 130) | st.integers(500, 1100), groups=st.integers(1, 5))
def test_any_group_size(device, rows, size, groups):
    assert_matches_reference(
        gpu_matmul.triton, *random_case(rows, size * groups, 37, Scheme.named("w8a16", size)), device
    )


@every_matmul
@pytest.mark.parametrize("static", [False, True])
def test_zeros_stay_zero_nan_is_not_hidden_and_a_static_scale_clips(device, scheme, matmul, static):
    x, weight = random_case(4, 1136, 16, scheme)
    weight = replace(weight, input_scale=torch.tensor([0.004])) if static and scheme != W8A8_ASYMMETRIC else weight
    assert_matches_reference(matmul, x, weight, device)
    x[0], x[1, 1100], x[2, 3] = 0, torch.nan, torch.inf
    result = product(matmul, x, weight, device)
    assert (result[0] == 0).all() and not result[1:3].isfinite().any() and result[3].isfinite().all()


def test_fp8_activations_round_as_torch_does(device):
    from octavo.kernels.cuda import triton_matmul

    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, -ties, ties * 1.001, ties * 0.999])[None]
    codes, scales, _ = triton_matmul.quantize_rows(x.to(device), None, FP8)
    assert torch.equal(codes.cpu(), x.to(torch.float8_e4m3fn).view(torch.int8)) and scales.item() == 1


@pytest.mark.parametrize("inner", [gptq_columns.triton, gptq_columns.plain])
@pytest.mark.parametrize("scheme", SCHEMES[1:3], ids=str)
def test_the_column_loop_gives_the_textbook_codes(device, inner, scheme):
    weight, hessian, tokens = problem(40, 150)
    scales, factored = rtn.quantize(weight, scheme, torch.bfloat16).scales, factor(hessian.to(device), tokens)
    codes = to_codes(gptq.solve(weight.to(device), scales.to(device), scheme, factored, inner), scheme).float().cpu()
    assert (codes == textbook(weight, scales, scheme, hessian, tokens)).all(1).float().mean() > 0.8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("narrow", [False, True])
def test_rounding_in_torch_gives_the_native_bytes(device, dtype, scheme, narrow):
    torch.manual_seed(0)
    weight = torch.randn(300, 200) * torch.logspace(-40, 4, 300)[:, None]
    weight[7] = 0

    def bits(quantized: QuantizedWeight):
        return torch.cat([quantized.codes.view(torch.int8), quantized.scales.contiguous().view(torch.int8)], 1).cpu()

    for search, share in (False, 1), (True, 0.97):
        expected = rtn.quantize(weight, scheme, dtype, search=search, narrow_range=narrow)
        actual = rtn.in_torch(weight.to(device), scheme, dtype, search, narrow)
        assert (bits(actual) == bits(expected)).all(1).double().mean() >= share
    weight[3, 5], weight[4, 5] = torch.nan, torch.inf
    assert not rtn.in_torch(weight.to(device), scheme, dtype, False, narrow).scales[3:5, 0].isfinite().any()


@pytest.mark.parametrize("architecture", [80, 89, 90, 100])
def test_every_kernel_compiles_ahead_of_time(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = {"quantize_row", "quantize_row_asymmetric", "matmul_tile", "solve_strip"}
    assert {line.split()[0] for line in done.stdout.splitlines()} == kernels


@pytest.mark.full
def test_the_gpu_benchmark_runs_in_miniature():
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/gpu.py", "--device", "cpu", "--small"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "| Miniature | 256 |" in printed and "\n| 17 | " in printed
