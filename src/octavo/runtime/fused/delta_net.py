"""Fused Gated DeltaNet, the linear attention of Qwen3.5's hybrids."""

from typing import Any, Self

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from octavo.kernels.cpu import float_ops
from octavo.runtime.fused.overrides import (
    CACHE_ARGUMENTS,
    IGNORED_ARGUMENTS,
    Fused,
    cache_of,
    fused_linear,
    in_float32,
    project,
)

_KNOWN_ARGUMENTS = {"hidden_states", "attention_mask", *CACHE_ARGUMENTS, *IGNORED_ARGUMENTS}


class FusedDeltaNet(Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.inputs, self.rate_inputs = [module.in_proj_qkv, module.in_proj_z], [module.in_proj_b, module.in_proj_a]
        self.in_proj, self.rate_proj = fused_linear(*self.inputs), fused_linear(*self.rate_inputs)

    @classmethod
    def build(cls, module: Any) -> Self | None:
        activations = {module.activation, getattr(module.norm, "activation", "silu")}
        return cls(module) if activations <= {"silu", "swish"} else None

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or not kwargs.keys() <= _KNOWN_ARGUMENTS:
            return None
        x, mask, cache = kwargs["hidden_states"], kwargs.get("attention_mask"), cache_of(kwargs)
        layer: Any = None if cache is None else cache.layers[module.layer_idx]
        # A cache that records its past, for speculative decoding, needs the state after every token.
        if cache is not None and (
            type(cache.layers[module.layer_idx]) is not LinearAttentionLayer or layer.record_past
        ):
            return None
        norm = float_ops.RmsNorm(module.norm.weight, 0.0, module.norm.variance_epsilon)
        weights = float_ops.DeltaNet(module.conv1d.weight[:, 0], module.A_log, module.dt_bias, norm)
        if not in_float32(x, *weights[:3], norm.weight):
            return None

        x = x if mask is None else x * mask[:, :, None].to(x.dtype)
        projected, rates = project(self.in_proj, self.inputs, x), project(self.rate_proj, self.rate_inputs, x)
        continues = cache is not None and layer.has_previous_state[0]
        history = layer.conv_states[0] if continues else None
        shape = len(x), module.num_v_heads, module.head_k_dim, module.head_v_dim
        states = layer.recurrent_states[0] if continues else x.new_zeros(shape)
        mixed = float_ops.delta_rule(self.kernel, projected, rates, weights, history, states)
        if cache is not None:
            convolved = projected[..., : module.conv_dim].transpose(1, 2)
            cache.update_conv_state(convolved, module.layer_idx, conv_kernel_size=module.conv_kernel_size)
            cache.update_recurrent_state(states, module.layer_idx)
        output: Tensor = module.out_proj(mixed)
        return output
