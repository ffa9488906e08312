from dataclasses import replace

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import FP8, W8A8, W8A16, random_case, random_mlps, unscaled
from torch.utils.dlpack import to_dlpack

from octavo import OctavoError
from octavo.kernels import dispatch, reference
from octavo.kernels.cpu import matmul, onednn, packing
from octavo.methods import rtn
from octavo.scheme import FP8_BLOCK, MXFP8, W8A8_ASYMMETRIC, Scheme

every_kernel = pytest.mark.parametrize("kernel", dispatch.available())
every_scheme = pytest.mark.parametrize("scheme", [W8A8, W8A8_ASYMMETRIC, W8A16, FP8], ids=str)
every_w8a8 = pytest.mark.parametrize("scheme", [W8A8, W8A8_ASYMMETRIC], ids=str)


def integer_sums(packed, x):
    """W8A8's accumulators before the scales are applied, which the kernel writes if the output is int64."""
    out = torch.empty(len(x), packed.shape[0], dtype=torch.int64)
    matmul.Linear(packed).native.run(to_dlpack(x.contiguous()), to_dlpack(out), torch.get_num_threads())
    return out


def assert_matches_reference(x, weight, kernel):
    bias = torch.randn(len(weight.codes))
    actual = matmul.linear(x, packing.pack(weight, kernel, bias))
    # Float32 sums, and for W8A16 half a 16-bit step of the largest activation.
    sizes = x.abs().amax(1, keepdim=True) * weight.dequantize().abs().sum(1)
    allowed = sizes * (2e-5 if weight.scheme.weight_only else 1e-6) + 1e-6
    assert ((actual - bias - reference.linear(x, weight)).abs() <= allowed).all()


@every_kernel
@every_w8a8
@given(rows=st.integers(1, 40), k=st.integers(1, 4500), n=st.integers(1, 140), seed=st.integers(0, 99))
def test_w8a8_sums_equal_int64(kernel, scheme, rows, k, n, seed):
    torch.manual_seed(seed)
    x, codes = torch.randn(rows, k), torch.randint(-128, 128, (n, k), dtype=torch.int8)
    expected = reference.quantize_activations(x, scheme)[0].long() @ codes.long().T
    assert torch.equal(integer_sums(packing.pack(unscaled(codes, scheme), kernel), x), expected)


@every_kernel
@pytest.mark.parametrize("k", [1, 64, 4096, 140_001])  # the last overflows 32 bits
def test_w8a8_sums_are_exact_at_the_extremes(kernel, k):
    signs = torch.stack([torch.ones(k), -torch.ones(k), torch.arange(k) % 2 * 2 - 1, torch.arange(k) // 2 % 2 * 2 - 1])
    codes = torch.where(signs > 0, 127, -128)
    packed = packing.pack(unscaled(codes.to(torch.int8), W8A8), kernel)
    for rows in signs, signs.repeat(4, 1):
        assert torch.equal(integer_sums(packed, rows * 127.5), torch.where(rows > 0, 127, -128) @ codes.T)


@every_kernel
@pytest.mark.parametrize("rows", [1, 4, 300])
def test_w8a8_sums_are_exact_around_the_limits_of_16_bits(kernel, rows):
    """Pairs of these codes add up to about 128, and runs of them to about 255. csrc/runs.h spills beyond those."""
    torch.manual_seed(0)
    sizes = torch.tensor([0, 0, 0, 1, 2, 31, 32, 33, 63, 64, 65, 126, 127])
    x = sizes[torch.randint(len(sizes), (rows, 20_000))] * (torch.randint(2, (rows, 20_000)) * 2 - 1)
    x[x == -126], x[:, 0] = -128, -128
    # The weights that take the first rows' sums furthest, in each direction.
    furthest = torch.where(x[:4].repeat(16, 1) > 0, 127, -128)
    codes = torch.cat([furthest, ~furthest, torch.full_like(furthest, 127), torch.full_like(furthest, -128)])
    packed = packing.pack(unscaled(codes.to(torch.int8), W8A8), kernel)
    assert torch.equal(integer_sums(packed, x.clamp(min=-127.5)), x @ codes.T)


@every_kernel
@pytest.mark.parametrize("k", [1, 64, 1 << 16, 140_001])  # the last overflows 32 bits
def test_asymmetric_sums_are_exact_at_the_extremes(kernel, k):
    codes = torch.tensor([[127], [-128]]).repeat(1, k)
    x = torch.tensor([[255], [-255]]).repeat(4, k)
    packed = packing.pack(unscaled(codes.to(torch.int8), W8A8_ASYMMETRIC), kernel)
    assert torch.equal(integer_sums(packed, x.float()), x @ codes.T)


@every_kernel
def test_asymmetric_activations_round_as_compressed_tensors_does(kernel):
    torch.manual_seed(0)
    x = (torch.randn(200, 255) + torch.linspace(-5, 5, 200)[:, None]) * torch.logspace(-20, 20, 200)[:, None]
    # With a scale of 1, these are all ties. An odd zero point changes the way that they go.
    ties = torch.cat([torch.tensor([0, 255]), torch.arange(253) + 0.5]) - torch.tensor([[0], [7], [100.5], [255]])
    x = torch.cat([x, ties])
    rounding = QuantizationArgs(num_bits=8, symmetric=False, strategy="token", dynamic=True)
    scales, zeros = compute_dynamic_scales_and_zp(x, rounding, None)
    expected = quantize(x, scales, zeros, rounding) - zeros
    identity = packing.pack(unscaled(torch.eye(255, dtype=torch.int8), W8A8_ASYMMETRIC), kernel)
    assert torch.equal(integer_sums(identity, x), expected.long())
    assert torch.equal(matmul.linear(x, identity), expected * scales)
    assert all(map(torch.equal, reference.quantize_activations(x, W8A8_ASYMMETRIC), (expected, scales)))


def test_a_zero_point_is_refused_beside_a_static_scale():
    weight = replace(random_case(1, 8, 8, W8A8_ASYMMETRIC)[1], input_scale=torch.ones(1))
    with pytest.raises(ValueError, match="only dynamic W8A8"):
        matmul.Linear(packing.pack(weight))


@every_kernel
def test_w8a16_does_not_overflow_at_the_extremes(kernel):
    packed = packing.pack(unscaled(torch.full((3, 8192), -128, dtype=torch.int8), W8A16), kernel)
    torch.testing.assert_close(matmul.linear(-torch.ones(2, 8192), packed), torch.full((2, 3), 128.0 * 8192))


@every_kernel
@every_scheme
@pytest.mark.parametrize("rows", [*range(1, 18), 255, 256, 257, 600])
def test_any_number_of_rows(kernel, scheme, rows):
    assert_matches_reference(*random_case(rows, 577, 70, scheme), kernel)


@every_kernel
@pytest.mark.parametrize("scheme", [W8A8, W8A8_ASYMMETRIC, W8A16, FP8, Scheme.named("w8a16", 32), MXFP8], ids=str)
@pytest.mark.parametrize(("k", "n"), [(32, 256), (2112, 601), (65_600, 260)])
def test_one_row_in_several_streams_equals_that_row_in_a_batch(kernel, scheme, k, n):
    torch.manual_seed(0)
    x, packed = torch.randn(2, k), packing.pack(rtn.quantize(torch.randn(n, k), scheme, torch.float32), kernel)
    assert torch.equal(matmul.linear(x[:1], packed), matmul.linear(x, packed)[:1])


@every_kernel
@every_scheme
@given(rows=st.integers(1, 14), k=st.integers(1, 2200), n=st.integers(1, 140))
def test_any_width(kernel, scheme, rows, k, n):
    assert_matches_reference(*random_case(rows, k, n, scheme), kernel)


@every_kernel
@given(rows=st.integers(1, 14), size=st.integers(1, 130) | st.integers(500, 1100), groups=st.integers(1, 5))
def test_any_group_size(kernel, rows, size, groups):
    x, weight = random_case(rows, size * groups, 37, Scheme.named("w8a16", size))
    assert_matches_reference(x, weight, kernel)
    assert torch.equal(packing.unpack(packing.pack(weight, kernel)).dequantize(), weight.dequantize())


@every_kernel
@pytest.mark.parametrize("scheme", [FP8_BLOCK, Scheme.named("fp8-block", 1024), MXFP8], ids=str)
@given(rows=st.integers(1, 20), groups=st.integers(1, 70), n=st.integers(1, 140))
def test_fp8_activations_in_groups(kernel, scheme, rows, groups, n):
    x, weight = random_case(rows, 32 * groups, n, scheme)
    assert_matches_reference(x * torch.logspace(-3, 0, x.shape[1]), weight, kernel)
    assert torch.equal(packing.unpack(packing.pack(weight, kernel)).scales, weight.scales.float())


@every_kernel
@pytest.mark.parametrize("scheme", [W8A8, Scheme.named("w8a16", 32), FP8], ids=str)
def test_rows_are_taken_from_a_packed_weight(kernel, scheme):
    weight, rows = random_case(1, 1056, 70, scheme)[1], [69, 0, 33, 33]
    assert torch.equal(packing.take_rows(packing.pack(weight, kernel), torch.tensor(rows)), weight.dequantize(rows))


@every_kernel
def test_every_fp8_code_decodes_as_torch_does(kernel):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    weight = unscaled(codes.view(torch.float8_e4m3fn)[:, None], FP8)
    assert torch.equal(
        matmul.linear(torch.tensor([[448.0]]), packing.pack(weight, kernel))[0], 448 * weight.codes.float()[:, 0]
    )


@every_kernel
def test_fp8_activations_round_as_torch_does(kernel):
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, -ties, ties * 1.001, ties * 0.999])[None]
    identity = unscaled(torch.eye(x.shape[1]).to(torch.float8_e4m3fn), FP8)
    assert torch.equal(matmul.linear(x, packing.pack(identity, kernel)), x.to(torch.float8_e4m3fn).float())


@every_kernel
@every_scheme
def test_zeros_stay_zero_and_nan_is_not_hidden(kernel, scheme):
    x, weight = random_case(6, 700, 9, scheme)
    x[0], x[1, 650], x[2, 3], x[3, 650], x[4, 3] = 0, torch.nan, torch.inf, -torch.nan, -torch.inf
    result = matmul.linear(x, packing.pack(weight, kernel))
    assert (result[0] == 0).all()
    assert not result[1:5].isfinite().any()
    assert result[5].isfinite().all()


@every_kernel
@pytest.mark.parametrize("rows", [1, 30, 300])
def test_weights_side_by_side_equal_each_alone(kernel, rows):
    x = torch.randn(rows, 640)
    schemes = W8A8, W8A8, W8A8_ASYMMETRIC, W8A8_ASYMMETRIC, FP8, W8A16, Scheme.named("w8a16", 128), W8A8, W8A8
    weights = [random_case(1, 640, 30 + 17 * i, scheme, i)[1] for i, scheme in enumerate(schemes)]
    weights[-1] = replace(weights[-1], input_scale=torch.tensor([0.01]))
    parts = [packing.pack(weight, kernel, torch.randn(len(weight.codes))) for weight in weights]
    assert torch.equal(matmul.Linear(*parts)(x), torch.cat([matmul.linear(x, part) for part in parts], 1))


def assert_rows_agree(actual, expected):
    """A last bit can round one activation the other way, so a few rows may be a little further off."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-9)
    assert errors.max() < 0.05 and (errors > 1e-4).sum() <= 1 + len(errors) // 20


@every_kernel
@every_scheme
@pytest.mark.parametrize("activation", matmul.ACTIVATIONS)
@pytest.mark.parametrize("rows", [5, 300])
def test_an_mlp_equals_its_products(kernel, scheme, activation, rows):
    mlp, plain = random_mlps(1, 70, 130, scheme, kernel, activation)
    x = torch.randn(rows, 70) * torch.logspace(-2, 2.5, rows)[:, None]
    assert_rows_agree(mlp(x), plain(0, x))
    assert mlp(x * torch.nan).isnan().all()


@every_kernel
@every_scheme
@pytest.mark.parametrize("rows", [1, 9, 700])
def test_experts_equal_their_products(kernel, scheme, rows):
    experts, plain = random_mlps(6, 40, 24, scheme, kernel)
    x, topk_ids, topk_weights = torch.randn(rows, 40), torch.randint(-1, 6, (rows, 3)), torch.rand(rows, 3)
    expected = sum(plain(number, x) * (topk_weights * (topk_ids == number)).sum(1, keepdim=True) for number in range(6))
    assert_rows_agree(experts.route(x, topk_ids, topk_weights), expected)
    with pytest.raises(ValueError, match="no such expert"):
        experts.route(x, topk_ids + 7, topk_weights)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_are_rounded_once(kernel, dtype):
    x, weight = random_case(300, 90, 77, W8A8)
    layer = matmul.Linear(packing.pack(weight, kernel, torch.randn(77)))
    assert torch.equal(layer(x.to(dtype)), layer(x.to(dtype).float()).to(dtype))


@every_w8a8
@pytest.mark.parametrize("k", [33, 4096, 1 << 16])
def test_onednn_sums_equal_int64(scheme, k):
    signs = torch.stack([torch.ones(k), -torch.ones(k), *torch.randn(30, k).sign()])
    x, codes = torch.cat([signs * 127.5, torch.randn(9, k)]), torch.where(signs > 0, 127, -128)
    rounded, scales = reference.quantize_activations(x, scheme)
    actual = onednn.linear([packing.pack(unscaled(codes.to(torch.int8), scheme))], x)
    assert torch.equal(actual, (rounded.long() @ codes.T).float() * scales)


@pytest.mark.parametrize("wins", [True, False])
def test_with_amx_the_faster_kernel_is_kept_and_gives_the_same(monkeypatch, wins):
    x, weight = random_case(onednn.MIN_ROWS, 200, 70, W8A8)
    x[3, 4] = torch.nan
    parts = packing.pack(weight), packing.pack(replace(weight, input_scale=torch.tensor([0.1])), bias=torch.randn(70))
    parts += (packing.pack(replace(weight, scheme=W8A8_ASYMMETRIC)),)
    expected, calls, linear, times = matmul.Linear(*parts)(x), [], onednn.linear, [1, 2] if wins else [2, 1]
    monkeypatch.setattr(onednn, "HAS_AMX", True)
    monkeypatch.setattr(onednn, "_onednn_is_faster", {})
    monkeypatch.setattr(onednn, "_seconds", lambda call: times.pop(0))
    monkeypatch.setattr(onednn, "linear", lambda *args: calls.append(1) or linear(*args))
    for rows in None, None, 9:
        torch.testing.assert_close(matmul.Linear(*parts)(x[:rows]), expected[:rows], equal_nan=True)
    assert len(calls) == 2 * wins


def test_inputs_of_any_shape_layout_and_dtype():
    x, weight = random_case(6, 40, 9, W8A8)
    packed = packing.pack(weight)
    expected = matmul.linear(x, packed)
    assert torch.equal(matmul.linear(x.T.contiguous().T.requires_grad_(), packed), expected)
    assert torch.equal(matmul.linear(x.view(2, 3, 40), packed), expected.view(2, 3, 9))
    assert matmul.linear(x.bfloat16(), packed).dtype == torch.bfloat16
    assert matmul.linear(x[:0], packed).shape == (0, 9)
    with pytest.raises(ValueError, match="39 wide"):
        matmul.linear(x[:, 1:], packed)


def test_the_override(monkeypatch):
    monkeypatch.setenv("OCTAVO_KERNEL", "portable")
    assert packing.pack(random_case(1, 4, 4, W8A8)[1]).kernel == "portable"
    monkeypatch.setenv("OCTAVO_KERNEL", "mmx")
    with pytest.raises(OctavoError, match=r"cannot run.*portable"):
        dispatch.cpu_kernel()
