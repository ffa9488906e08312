from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from octavo import OctavoError
from octavo.kernels import choice, cpu, floats, packing, reference
from octavo.methods import rtn
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

W8A8, W8A16, FP8 = Scheme("w8a8"), Scheme("w8a16"), Scheme("fp8")
every_kernel = pytest.mark.parametrize("kernel", choice.available())
every_scheme = pytest.mark.parametrize("scheme", [W8A8, W8A16, FP8], ids=str)


def unscaled(codes, scheme):
    return QuantizedWeight(codes, torch.ones(len(codes), 1), scheme)


def random_case(rows, k, n, scheme, seed=0):
    torch.manual_seed(seed)
    return torch.randn(rows, k) * torch.rand(rows, 1) * 9, rtn.quantize(torch.randn(n, k), scheme, torch.bfloat16)


def assert_matches_reference(x, weight, kernel):
    bias = torch.randn(len(weight.codes))
    actual = cpu.linear(x, packing.pack(weight, kernel, bias))
    # Float32 sums, and for W8A16 half a 16-bit step of the largest activation.
    sizes = x.abs().amax(1, keepdim=True) * weight.dequantize().abs().sum(1)
    allowed = sizes * (2e-5 if weight.scheme.name == "w8a16" else 1e-6) + 1e-6
    assert ((actual - bias - reference.linear(x, weight)).abs() <= allowed).all()


@every_kernel
@given(rows=st.integers(1, 40), k=st.integers(1, 4500), n=st.integers(1, 140), seed=st.integers(0, 99))
def test_w8a8_sums_equal_int64(kernel, rows, k, n, seed):
    torch.manual_seed(seed)
    x, codes = torch.randn(rows, k), torch.randint(-128, 128, (n, k), dtype=torch.int8)
    expected = reference.round_activations(x, W8A8)[0].long() @ codes.long().T
    assert torch.equal(cpu.Linear(packing.pack(unscaled(codes, W8A8), kernel)).integer_sums(x), expected)


@every_kernel
@pytest.mark.parametrize("k", [1, 64, 4096, 140_001])  # the last overflows 32 bits
def test_w8a8_sums_are_exact_at_the_extremes(kernel, k):
    signs = torch.stack([torch.ones(k), -torch.ones(k), torch.arange(k) % 2 * 2 - 1, torch.arange(k) // 2 % 2 * 2 - 1])
    codes = torch.where(signs > 0, 127, -128)
    packed = packing.pack(unscaled(codes.to(torch.int8), W8A8), kernel)
    for rows in signs, signs.repeat(4, 1):
        assert torch.equal(cpu.Linear(packed).integer_sums(rows * 127.5), torch.where(rows > 0, 127, -128) @ codes.T)


@every_kernel
def test_w8a16_does_not_overflow_at_the_extremes(kernel):
    packed = packing.pack(unscaled(torch.full((3, 8192), -128, dtype=torch.int8), W8A16), kernel)
    torch.testing.assert_close(cpu.linear(-torch.ones(2, 8192), packed), torch.full((2, 3), 128.0 * 8192))


@every_kernel
@every_scheme
@pytest.mark.parametrize("rows", [*range(1, 18), 255, 256, 257, 600])
def test_any_number_of_rows(kernel, scheme, rows):
    assert_matches_reference(*random_case(rows, 577, 70, scheme), kernel)


@every_kernel
@every_scheme
@given(rows=st.integers(1, 14), k=st.integers(1, 2200), n=st.integers(1, 140))
def test_any_width(kernel, scheme, rows, k, n):
    assert_matches_reference(*random_case(rows, k, n, scheme), kernel)


@every_kernel
@given(rows=st.integers(1, 14), size=st.integers(1, 130) | st.integers(500, 1100), groups=st.integers(1, 5))
def test_any_group_size(kernel, rows, size, groups):
    x, weight = random_case(rows, size * groups, 37, Scheme("w8a16", size))
    assert_matches_reference(x, weight, kernel)
    assert torch.equal(packing.unpack(packing.pack(weight, kernel)).dequantize(), weight.dequantize())


@every_kernel
def test_every_fp8_code_decodes_as_torch_does(kernel):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    weight = unscaled(codes.view(torch.float8_e4m3fn)[:, None], FP8)
    assert torch.equal(
        cpu.linear(torch.tensor([[448.0]]), packing.pack(weight, kernel))[0], 448 * weight.codes.float()[:, 0]
    )


@every_kernel
def test_fp8_activations_round_as_torch_does(kernel):
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, -ties, ties * 1.001, ties * 0.999])[None]
    identity = unscaled(torch.eye(x.shape[1]).to(torch.float8_e4m3fn), FP8)
    assert torch.equal(cpu.linear(x, packing.pack(identity, kernel)), x.to(torch.float8_e4m3fn).float())


@every_kernel
@every_scheme
def test_zeros_stay_zero_and_nan_is_not_hidden(kernel, scheme):
    x, weight = random_case(4, 700, 9, scheme)
    x[0], x[1, 650], x[2, 3] = 0, torch.nan, torch.inf
    result = cpu.linear(x, packing.pack(weight, kernel))
    assert (result[0] == 0).all()
    assert not result[1:3].isfinite().any()
    assert result[3].isfinite().all()


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_float_head(kernel, dtype, rows):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 203), (torch.randn(77, 203) * torch.logspace(-6, 1, 77)[:, None]).to(dtype)
    difference = floats.linear(kernel, x, weight) - x.double() @ weight.double().T
    assert (difference.abs() <= 1e-6 * x.abs() @ weight.float().abs().T).all()


def test_inputs_of_any_shape_layout_and_dtype():
    x, weight = random_case(6, 40, 9, W8A8)
    packed = packing.pack(weight)
    expected = cpu.linear(x, packed)
    assert torch.equal(cpu.linear(x.T.contiguous().T.requires_grad_(), packed), expected)
    assert torch.equal(cpu.linear(x.view(2, 3, 40), packed), expected.view(2, 3, 9))
    assert cpu.linear(x.bfloat16(), packed).dtype == torch.bfloat16
    assert cpu.linear(x[:0], packed).shape == (0, 9)
    with pytest.raises(ValueError, match="39 wide"):
        cpu.linear(x[:, 1:], packed)


@every_scheme
def test_threads_do_not_change_the_result(scheme):
    x, weight = random_case(300, 600, 500, scheme)
    packed, before = packing.pack(weight), torch.get_num_threads()
    try:
        results = []
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(cpu.linear(x, packed))
    finally:
        torch.set_num_threads(before)
    with ThreadPoolExecutor(3) as pool:
        results += pool.map(lambda _: cpu.linear(x, packed), range(6))
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_override(monkeypatch):
    monkeypatch.setenv("OCTAVO_KERNEL", "portable")
    assert packing.pack(random_case(1, 4, 4, W8A8)[1]).kernel == "portable"
    monkeypatch.setenv("OCTAVO_KERNEL", "mmx")
    with pytest.raises(OctavoError, match=r"cannot run.*portable"):
        choice.chosen()
