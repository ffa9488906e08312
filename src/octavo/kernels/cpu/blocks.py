"""Whole transformer blocks on the C++ kernels. `csrc/blocks.h` says what each computes. Activations are float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.utils.dlpack import to_dlpack

from octavo import _native
from octavo.kernels.cpu.float_ops import Angles, AttentionMask, RmsNorm, angle_arrays, norm_pair
from octavo.kernels.cpu.matmul import Linear, Mlps

# These keep pointers to the parameters that they were made from, and so do not see later replacements.
FeedForward = _native.FeedForward
DecoderBlock = _native.DecoderBlock


class Router(NamedTuple):
    """Takes the `top_k` of a softmax over the experts."""

    weight: Tensor
    top_k: int
    renormalize: bool  # the chosen experts' weights are scaled to sum to 1


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class BlockCall(NamedTuple):
    """The keys and values have room for the new tokens at their end."""

    block: DecoderBlock
    keys: Tensor
    values: Tensor
    mask: AttentionMask


def feed_forward(
    mlps: Mlps, router: Router | None = None, shared: Mlps | None = None, shared_gate: Tensor | None = None
) -> FeedForward:
    """One MLP, or experts with their router. A shared expert is weighted by the sigmoid of its gate."""
    routing = (to_dlpack(router.weight.contiguous()), *router[1:]) if router else None
    gate = None if shared_gate is None else to_dlpack(shared_gate.contiguous())
    return FeedForward(mlps.native, routing, shared.native if shared else None, gate)


def run_feed_forward(layer: FeedForward, x: Tensor) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    layer.run(to_dlpack(x), to_dlpack(out), get_num_threads())
    return out


def decoder_block(
    qkv_proj: Linear,
    o_proj: Linear,
    mlp: FeedForward | None,
    norms: Sequence[RmsNorm],
    head_norms: Sequence[RmsNorm],
    residual_multiplier: float,
    scale: float,
) -> DecoderBlock:
    """`norms` come before attention and before the MLP. `head_norms` are q_norm and k_norm, or empty."""
    layers = qkv_proj.native, o_proj.native, mlp
    return DecoderBlock(*layers, norm_pair(norms), norm_pair(head_norms), residual_multiplier, scale)


def run_decoder(calls: Sequence[BlockCall], x: Tensor, angles: Angles) -> Tensor:
    """Take `x` through the blocks in turn."""
    return _run_decoder(calls, x, angles, x.new_empty(x.shape))


def run_attention_half(call: BlockCall, x: Tensor, angles: Angles) -> Tensor:
    """For a block without an MLP: the residual stream and the input for the caller's own MLP, stacked."""
    return _run_decoder([call], x, angles, x.new_empty((2, *x.shape)))


def _run_decoder(calls: Sequence[BlockCall], x: Tensor, angles: Angles, out: Tensor) -> Tensor:
    arrays = [(block, to_dlpack(keys), to_dlpack(values), mask.arrays()) for block, keys, values, mask in calls]
    _native.decoder_blocks(arrays, to_dlpack(x.contiguous()), angle_arrays(angles), to_dlpack(out), get_num_threads())
    return out


def run_encoder(
    qkv_proj: Linear,
    o_proj: Linear,
    mlp: Mlps,
    norms: Sequence[LayerNorm],
    heads: int,
    scale: float,
    x: Tensor,
    mask: AttentionMask,
) -> Tensor:
    """One block of BERT. `norms` come after attention and after the MLP."""
    out, layers = x.new_empty(x.shape), (qkv_proj.native, o_proj.native, mlp.native)
    pair: Any = tuple((to_dlpack(weight), to_dlpack(bias), epsilon) for weight, bias, epsilon in norms)
    arrays = to_dlpack(x.contiguous()), mask.arrays(), to_dlpack(out)
    _native.encoder_block(*layers, pair, heads, scale, *arrays, get_num_threads())
    return out
