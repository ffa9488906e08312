"""Fused Gated DeltaNet, the linear attention of Qwen3.5's hybrids."""

from typing import Any, Self

from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer

from octavo.kernels.cpu import blocks, float_ops
from octavo.runtime.fused.overrides import KNOWN_ARGUMENTS, Fused, cache_of, fused_linear, in_float32, project


class FusedDeltaNet(Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.inputs, self.rate_layers = [module.in_proj_qkv, module.in_proj_z], [module.in_proj_b, module.in_proj_a]
        self.in_proj, self.out_proj, self.index = fused_linear(*self.inputs), module.out_proj, module.layer_idx
        self.history_shape = module.conv_dim, module.conv_kernel_size
        self.state_shape = module.num_v_heads, module.head_k_dim, module.head_v_dim

    @classmethod
    def build(cls, module: Any) -> Self | None:
        activations = {module.activation, getattr(module.norm, "activation", "silu")}
        return cls(module) if activations <= {"silu", "swish"} else None

    def _weights(self) -> float_ops.DeltaNet | None:
        module = self.module()
        norm = float_ops.RmsNorm(module.norm.weight, 0.0, module.norm.variance_epsilon)
        weights = float_ops.DeltaNet(module.conv1d.weight[:, 0], module.A_log, module.dt_bias, norm)
        return weights if in_float32(*weights[:3], norm.weight) else None

    def native(self) -> blocks.DeltaNetMixer | None:
        """None if the parameters have been cast, or if another tool quantized the layers that give the rates."""
        if not all(type(layer) is nn.Linear and layer.bias is None for layer in self.rate_layers):
            return None
        weights, rate_weights = self._weights(), [layer.weight for layer in self.rate_layers]
        return blocks.DeltaNetMixer(weights, *rate_weights) if weights and in_float32(*rate_weights) else None

    def can_extend(self, cache: Any) -> bool:
        # A cache that records its past, for speculative decoding, needs the state after every token.
        return cache is None or (
            type(layer := cache.layers[self.index]) is LinearAttentionLayer and not layer.record_past
        )

    def _takes(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        return kwargs.keys() <= KNOWN_ARGUMENTS and in_float32(x) and self.can_extend(cache_of(kwargs))

    def cache_for(self, x: Tensor, kwargs: dict[str, Any]) -> float_ops.DeltaNetCache | None:
        """Counts `x` as cached, unless the kernel does not support a block's call with these arguments."""
        is_padded = (mask := kwargs.get("attention_mask")) is not None and not mask.all()
        return self.next_cache(cache_of(kwargs), x, None) if self._takes(x, kwargs) and not is_padded else None

    def next_cache(self, cache: Any, x: Tensor, seen: Tensor | None) -> float_ops.DeltaNetCache:
        """Counts `x` as cached. Earlier padding left no trace in the states, so `seen` is not needed."""
        layer = None if cache is None else cache.layers[self.index]
        if layer is None or not layer.has_previous_state[0]:
            history, states = (x.new_zeros(len(x), *shape) for shape in (self.history_shape, self.state_shape))
            if layer is None:
                return float_ops.DeltaNetCache(history, states)
            cache.update_conv_state(history[..., :0], self.index, conv_kernel_size=history.shape[2])
            cache.update_recurrent_state(states, self.index)
        if hasattr(layer, "cumulative_length_linear"):  # transformers 5.17 does not count the tokens.
            layer.cumulative_length_linear.add_(x.shape[1])
        return float_ops.DeltaNetCache(layer.conv_states[0], layer.recurrent_states[0])

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if args or not self._takes(x := kwargs.pop("hidden_states"), kwargs) or not (weights := self._weights()):
            return None
        if (mask := kwargs.get("attention_mask")) is not None:
            x = x * mask[:, :, None].to(x.dtype)
        projected, (rates, steps) = project(self.in_proj, self.inputs, x), (layer(x) for layer in self.rate_layers)
        cache = self.next_cache(cache_of(kwargs), x, None)
        output: Tensor = self.out_proj(float_ops.delta_rule(self.kernel, projected, rates, steps, weights, cache))
        return output
