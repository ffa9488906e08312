"""C++ kernels for what is not quantized: the output head, RMSNorm, attention and DeltaNet. All in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.utils.dlpack import to_dlpack

from octavo import _native


class RmsNorm(NamedTuple):
    """Divides by the root mean square, and multiplies by `weight + offset`."""

    weight: Tensor
    offset: float
    epsilon: float

    def arrays(self) -> tuple[Any, float, float]:
        return to_dlpack(self.weight), float(self.offset), float(self.epsilon)


# The rotary position embedding's cos and sin.
Angles = tuple[Tensor, Tensor]


class AttentionMask(NamedTuple):
    """All heads share one boolean mask. Without one, `causal` hides later keys from the tokens, which are the last."""

    mask: Tensor | None
    causal: bool

    def arrays(self) -> tuple[Any, bool]:
        return None if self.mask is None else to_dlpack(self.mask), self.causal


class DeltaNet(NamedTuple):
    """The parameters of a Gated DeltaNet layer, besides its projections."""

    filters: Tensor  # [channels, taps]
    log_decays: Tensor  # A_log
    step_biases: Tensor  # dt_bias
    norm: RmsNorm

    def arrays(self) -> tuple[Any, Any, Any, Any]:
        filters = to_dlpack(self.filters.contiguous())
        return filters, to_dlpack(self.log_decays), to_dlpack(self.step_biases), self.norm.arrays()


class DeltaNetCache(NamedTuple):
    """The kernel updates both in place."""

    history: Tensor  # [batch, channels, taps]
    states: Tensor  # [batch, heads, key_dim, value_dim]

    def arrays(self) -> tuple[Any, Any]:
        return to_dlpack(self.history), to_dlpack(self.states)


def norm_pair(norms: Sequence[RmsNorm]) -> tuple[Any, Any]:
    return (norms[0].arrays(), norms[1].arrays()) if norms else (None, None)


def angle_arrays(angles: Angles) -> tuple[Any, Any]:
    return to_dlpack(angles[0].contiguous()), to_dlpack(angles[1].contiguous())


def linear(kernel: str, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without a float32 copy of a 16-bit weight."""
    out = torch.empty((*x.shape[:-1], len(weight)), dtype=torch.float32)
    arrays = to_dlpack(x.float().contiguous()), to_dlpack(weight.contiguous()), to_dlpack(out)
    _native.float_linear(kernel, *arrays, get_num_threads())
    return out.to(x.dtype)


def candidates(logits: Tensor, errors: Tensor, x: Tensor, lowered: Tensor, keep: int) -> list[int]:
    """The tokens that can be among the `keep` highest of any row. `csrc/screening.h` describes the arguments."""
    return _native.candidates(to_dlpack(logits), to_dlpack(errors), to_dlpack(x), to_dlpack(lowered), keep)


def rms_norm(kernel: str, x: Tensor, norm: RmsNorm) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    _native.norm(kernel, to_dlpack(x), norm.arrays(), to_dlpack(out), get_num_threads())
    return out


def apply_rope(
    kernel: str, qkv: Tensor, keys: Tensor, values: Tensor, norms: Sequence[RmsNorm], angles: Angles
) -> None:
    """Apply q_norm and k_norm, if given, and RoPE in place, and write the new tokens to the end of `keys` and `values`.

    `qkv` is [batch, tokens, concatenated Q, K and V]. Keys and values are [batch, kv_heads, length, head_dim], in
    float32 or float16.
    """
    arrays = to_dlpack(qkv), to_dlpack(keys), to_dlpack(values)
    _native.rotate(kernel, *arrays, norm_pair(norms), angle_arrays(angles), get_num_threads())


def attention(kernel: str, qkv: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, scale: float) -> Tensor:
    """Returns [batch, tokens, heads * head_dim]."""
    (batch, tokens, width), kv_shape = qkv.shape, keys.shape
    out = qkv.new_empty((batch, tokens, width - 2 * kv_shape[1] * kv_shape[3]))
    arrays = to_dlpack(qkv), to_dlpack(keys), to_dlpack(values)
    _native.attend(kernel, *arrays, mask.arrays(), scale, to_dlpack(out), get_num_threads())
    return out


def delta_rule(
    kernel: str, projected: Tensor, rates: Tensor, steps: Tensor, weights: DeltaNet, cache: DeltaNetCache
) -> Tensor:
    """Returns [batch, tokens, heads * head_dim]. `csrc/kernel.h` describes the arguments."""
    out = projected.new_empty((*projected.shape[:2], cache.states.shape[1] * cache.states.shape[3]))
    inputs = to_dlpack(projected.contiguous()), to_dlpack(rates.contiguous()), to_dlpack(steps.contiguous())
    _native.delta_rule(kernel, *inputs, weights.arrays(), *cache.arrays(), to_dlpack(out), get_num_threads())
    return out


def paged_attention(
    kernel: str,
    queries: Tensor,
    cache: Tensor,
    starts: Tensor,
    lengths: Tensor,
    table: Tensor,
    scale: float,
    out: Tensor,
) -> None:
    """Causal attention on vLLM's paged KV cache. `csrc/kernel.h` describes the layout."""
    arrays = to_dlpack(queries), to_dlpack(cache), to_dlpack(starts), to_dlpack(lengths), to_dlpack(table.contiguous())
    _native.attend_pages(kernel, *arrays, scale, to_dlpack(out), get_num_threads())
