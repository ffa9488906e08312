"""Whole transformer blocks on the C++ kernels. `csrc/blocks.h` says what each computes. Activations are float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.utils.dlpack import to_dlpack

from octavo import _native
from octavo.kernels.cpu.float_ops import (
    Angles,
    AttentionMask,
    DeltaNet,
    DeltaNetCache,
    RmsNorm,
    angle_arrays,
    norm_pair,
)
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


class AttentionMixer(NamedTuple):
    head_norms: Sequence[RmsNorm]  # q_norm and k_norm, or empty
    scale: float
    is_gated: bool

    def arrays(self) -> tuple[Any, float, bool]:
        return norm_pair(self.head_norms), float(self.scale), self.is_gated


class DeltaNetMixer(NamedTuple):
    weights: DeltaNet
    in_proj_b: Tensor
    in_proj_a: Tensor

    def arrays(self) -> tuple[Any, tuple[Any, Any]]:
        return self.weights.arrays(), (to_dlpack(self.in_proj_b.contiguous()), to_dlpack(self.in_proj_a.contiguous()))


class AttentionCache(NamedTuple):
    """The keys and values have room for the new tokens at their end."""

    keys: Tensor
    values: Tensor
    mask: AttentionMask

    def arrays(self) -> tuple[Any, Any, Any]:
        return to_dlpack(self.keys), to_dlpack(self.values), self.mask.arrays()


BlockCall = tuple[DecoderBlock, AttentionCache | DeltaNetCache]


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
    projections: tuple[Linear, Linear],
    mixer: AttentionMixer | DeltaNetMixer,
    mlp: FeedForward | None,
    norms: Sequence[RmsNorm],
    residual_multiplier: float,
) -> DecoderBlock:
    """`projections` come before and after the mixer. `norms` come before the first of them, and before the MLP."""
    layers = projections[0].native, projections[1].native
    return DecoderBlock(*layers, mixer.arrays(), mlp, norm_pair(norms), residual_multiplier)


def run_decoder(calls: Sequence[BlockCall], x: Tensor, angles: Angles) -> Tensor:
    """Take `x` through the blocks in turn."""
    return _run_decoder(calls, x, angles, x.new_empty(x.shape))


def run_attention_half(call: BlockCall, x: Tensor, angles: Angles) -> Tensor:
    """For a block without an MLP: the residual stream and the input for the caller's own MLP, stacked."""
    return _run_decoder([call], x, angles, x.new_empty((2, *x.shape)))


def _run_decoder(calls: Sequence[BlockCall], x: Tensor, angles: Angles, out: Tensor) -> Tensor:
    arrays = [(block, cache.arrays()) for block, cache in calls]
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
