"""The head, norms and attention against torch in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import conv1d, rms_norm, scaled_dot_product_attention, silu, softplus
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from octavo.kernels import dispatch
from octavo.kernels.cpu import float_ops

pytestmark = pytest.mark.parametrize("kernel", dispatch.available())


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@given(rows=st.integers(0, 20), k=st.integers(1, 300), n=st.integers(1, 400))
def test_the_head(kernel, dtype, rows, k, n):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, k), (torch.randn(n, k) * torch.logspace(-6, 1, n)[:, None]).to(dtype)
    difference = float_ops.linear(kernel, x, weight) - x.double() @ weight.double().T
    assert (difference.abs() <= 1e-6 * x.abs() @ weight.float().abs().T).all()


@given(rows=st.integers(0, 300), width=st.integers(1, 300), offset=st.sampled_from([0.0, 1.0]))
def test_norms(kernel, rows, width, offset):
    torch.manual_seed(0)
    x, gains = torch.randn(width, rows).T * 0.01, torch.randn(width)
    expected = rms_norm(x.double(), (width,), gains.double() + offset, 1e-4)
    assert_close(float_ops.rms_norm(kernel, x, float_ops.RmsNorm(gains, offset, 1e-4)), expected)


def split(qkv, heads, width):
    """Queries, keys and values, [batch, heads, tokens, width]."""
    every = qkv.double().unflatten(2, (-1, width)).transpose(1, 2)
    return every.split([every.shape[1] - 2 * heads, heads, heads], 1)


@given(
    tokens=st.integers(1, 9), half=st.integers(1, 40), rest=st.integers(0, 5), normed=st.booleans(), each=st.booleans()
)
def test_the_rotary_embedding(kernel, tokens, half, rest, normed, each):
    torch.manual_seed(0)
    width, rotary_dim = 2 * half + rest, 2 * half
    qkv, angles = torch.randn(2, tokens, 10 * width), torch.randn(2, 1 + each, tokens, rotary_dim)
    norms = [float_ops.RmsNorm(gains, 0.0, 1e-6) for gains in torch.randn(2, width)] if normed else []
    q, k, v = split(qkv, 2, width)
    if normed:
        q, k = (
            rms_norm(states, (width,), norm.weight.double(), 1e-6) for states, norm in zip((q, k), norms, strict=True)
        )
    q[..., :rotary_dim], k[..., :rotary_dim] = apply_rotary_pos_emb(
        q[..., :rotary_dim], k[..., :rotary_dim], *angles.double()
    )

    cache = torch.zeros(2, 2, 2, tokens + 7, width)
    float_ops.apply_rope(kernel, qkv, *cache[:, :, :, : tokens + 3], norms, angles)
    assert_close(split(qkv, 2, width)[0], q)
    assert_close(cache, torch.nn.functional.pad(torch.stack([k, v]), (0, 0, 3, 4)))


@given(
    tokens=st.integers(1, 70) | st.integers(64, 140),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    past=st.integers(0, 300),
    group=st.integers(1, 7),
    width=st.sampled_from([2, 16, 23, 64, 80, 128]),
    seen=st.sampled_from(["all", "causal", "window", "random", "one row"]),
)
def test_attention(kernel, tokens, dtype, past, group, width, seen):
    torch.manual_seed(0)
    length, qkv = past + tokens, torch.randn(2, tokens, (group + 2) * 2 * width)
    keys, values = torch.randn(2, 2, 2, length + 3, width).to(dtype)[:, :, :, :length]
    age = (torch.arange(tokens)[:, None] + past - torch.arange(length)).expand(2, 1, -1, -1)
    mask = {
        "window": (age >= 0) & (age < 40) & (torch.arange(length) > 2),  # the first tokens may see nothing
        "random": torch.rand(2, 1, tokens, length) < 0.1,
        "one row": torch.rand(1, 1, 1, length) < 0.5,
    }.get(seen)
    arguments = split(qkv, 2, width)[0], keys.double(), values.double(), mask
    if seen == "causal":
        arguments = *arguments[:3], causal_lower_right(qkv.shape[1], keys.shape[2])
    expected = scaled_dot_product_attention(*arguments, scale=0.3, enable_gqa=True)
    actual = float_ops.attention(kernel, qkv, keys, values, float_ops.AttentionMask(mask, seen == "causal"), 0.3)
    assert_close(actual, expected.transpose(1, 2).flatten(2))


@given(
    lengths=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 400)), min_size=1, max_size=3),
    page=st.sampled_from([32, 96, 128, 160]),
    group=st.integers(1, 5),
)
def test_attention_on_pages(kernel, lengths, page, group):
    torch.manual_seed(0)
    width, counts = 32, torch.tensor([new for new, _ in lengths])
    queries = torch.randn(int(counts.sum()) + 1, 3 * group, width).bfloat16()[:, : 2 * group]
    cache, table = torch.full((42, 2, 2, page * width), torch.nan).bfloat16(), torch.randperm(42).view(3, 14).int()
    starts, expected = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), []
    for (new, past), pages, start in zip(lengths, table, starts, strict=False):
        keys, values = torch.randn(2, 2, past + new, width).bfloat16()
        for token in range(past + new):
            slots = cache[pages[token // page]]
            slots[:, 0, token % page :: page] = keys[:, token]
            slots[:, 1].view(2, page, width)[:, token % page] = values[:, token]
        arguments = (part.double()[None] for part in (queries[start : start + new].transpose(0, 1), keys, values))
        mask = torch.ones(new, past + new).tril(past).bool()
        expected.append(scaled_dot_product_attention(*arguments, mask, scale=0.3, enable_gqa=True)[0].transpose(0, 1))

    out, totals = torch.empty(queries.shape, dtype=torch.bfloat16), torch.tensor(list(map(sum, lengths))).int()
    arguments = kernel, queries, cache.view(42, 2, page, -1), starts
    float_ops.paged_attention(*arguments, totals, table, 0.3, out)
    torch.testing.assert_close(out[:-1].double(), torch.cat(expected), atol=1e-5, rtol=2**-8)
    with pytest.raises(ValueError, match="no such page"):
        float_ops.paged_attention(*arguments, totals + 1, table + 42, 0.3, out)


def test_a_float16_cache_rounds_as_torch_does(kernel):
    torch.manual_seed(0)
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    ties = (every_half + every_half.roll(1)) / 2
    values = torch.cat([every_half, ties, torch.randn(2**16) * torch.logspace(-10, 6, 2**16)]).view(1, -1, 64)
    cache, angles = torch.empty(2, 1, 1, values.shape[1], 64).half(), torch.ones(2, 1, values.shape[1], 2)
    float_ops.apply_rope(kernel, values.repeat(1, 1, 3), *cache, [], angles)
    torch.testing.assert_close(cache[1, 0], values.half(), atol=0, rtol=0, equal_nan=True)


@given(
    tokens=st.integers(1, 12),
    group=st.integers(1, 3),
    key_width=st.integers(1, 40),
    width=st.sampled_from([3, 32, 70]),
    taps=st.integers(1, 5),
)
def test_the_delta_rule(kernel, tokens, group, key_width, width, taps):
    torch.manual_seed(0)
    heads, sizes = 2 * group, [2 * key_width, 2 * key_width, 2 * group * width]
    projected, rates = torch.randn(2, tokens, sum(sizes) + sizes[2]), torch.randn(2, tokens, 2 * heads) * 9
    norm, history = float_ops.RmsNorm(torch.randn(width), 0.0, 1e-3), torch.randn(2, sum(sizes), taps)
    weights = float_ops.DeltaNet(torch.randn(sum(sizes), taps), *torch.randn(2, heads), norm)
    states = torch.randn(2, heads, key_width, width)

    inputs, gates = projected.split([sum(sizes), sizes[2]], 2)
    convolved = silu(conv1d(torch.cat([history, inputs.mT], 2), weights.filters[:, None], groups=sum(sizes)))
    q, k, v = convolved[..., 1:].mT.split(sizes, 2)
    q, k = (part.unflatten(2, (2, -1)).repeat_interleave(group, 2) for part in (q, k))
    decays = -weights.log_decays.exp() * softplus(rates[..., heads:] + weights.step_biases)
    arguments = q, k, v.unflatten(2, (heads, -1)), decays, rates[..., :heads].sigmoid()
    options = {"initial_state": states.clone(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    mixed, last_states = torch_recurrent_gated_delta_rule(*arguments, **options)
    expected = rms_norm(mixed, (width,), norm.weight, norm.epsilon).flatten(2) * silu(gates)

    last_inputs, cache = torch.cat([history, inputs.mT], 2)[..., -taps:], float_ops.DeltaNetCache(history, states)
    actual = float_ops.delta_rule(kernel, projected, *rates.chunk(2, 2), weights, cache)
    assert torch.equal(history, last_inputs)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    assert_close(states, last_states)


@pytest.mark.parametrize("repeats", [1, 30])
def test_attention_takes_huge_scores_and_does_not_hide_nan(kernel, repeats):
    keys, values = torch.linspace(-1e4, 1e4, 300).view(1, 1, 300, 1).repeat(1, 1, 1, 2), torch.randn(1, 1, 300, 2)
    qkv = torch.tensor([1.0, -1.0, torch.nan]).view(1, 3, 1).repeat(1, repeats, 6)
    actual = float_ops.attention(kernel, qkv, keys, values, float_ops.AttentionMask(None, False), 1.0)[0]
    assert torch.equal(actual[:2], values[0, 0, [-1, 0]]) and actual[2].isnan().all()


def test_shapes_that_do_not_fit_are_refused(kernel):
    qkv, keys, angles = torch.randn(1, 4, 24), torch.randn(1, 1, 6, 8), torch.randn(2, 1, 4, 8)
    for call, message in {
        lambda: float_ops.linear(kernel, qkv, torch.randn(3, 25)): "24 wide",
        lambda: float_ops.rms_norm(kernel, qkv, float_ops.RmsNorm(torch.ones(8), 0, 0)): "24 wide",
        lambda: float_ops.apply_rope(kernel, qkv, keys[:, :, :3], keys[:, :, :3], [], angles): "need room",
        lambda: float_ops.apply_rope(kernel, qkv, keys, keys, [], angles[:, :, :3]): "angles do not fit",
        lambda: float_ops.attention(
            kernel, qkv, keys, keys[:, :, 1:], float_ops.AttentionMask(None, True), 1
        ): "one shape",
        lambda: float_ops.attention(
            kernel, qkv, keys, keys, float_ops.AttentionMask(torch.ones(1, 1, 4, 5) > 0, True), 1
        ): "mask does not",
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
