"""Fused attention: the projections, the norms of each head, RoPE, the KV cache and the softmax."""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.cpu import blocks, float_ops
from octavo.runtime import kv_cache
from octavo.runtime.fused.overrides import KNOWN_ARGUMENTS, Fused, cache_of, fused_linear, in_float32, project


def kernel_takes(config: dict[str, Any], mask: Tensor | None) -> bool:
    """`config` is a config's dict, because reading one of its attributes goes through two Python calls."""
    is_plain = mask is None or (mask.dtype is torch.bool and mask.shape[1:-2] == (1,) and mask.stride(3) == 1)
    return is_plain and config.get("_attn_implementation_internal") == "sdpa"


class FusedAttention(Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        names = ["qkv_proj"] if hasattr(module, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        self.inputs = [getattr(module, name) for name in names]
        self.in_proj, self.out_proj = fused_linear(*self.inputs), module.o_proj
        self.norms = [module.q_norm, module.k_norm] if hasattr(module, "q_norm") else []
        self.heads, self.kv_heads = module.config.num_attention_heads, module.config.num_key_value_heads
        self.head_dim, self.index, self.config = module.head_dim, module.layer_idx, vars(module.config)
        # In Qwen3.5, q_proj also gives each head a gate for its output.
        self.is_gated = type(module).__name__.startswith("Qwen3_5")

    def head_norms(self) -> list[float_ops.RmsNorm]:
        return [norm.forward.params() for norm in self.norms]

    def mask(self, x: Tensor, kwargs: dict[str, Any]) -> float_ops.AttentionMask | None:
        """None if the kernel does not support the call."""
        mask = kwargs.get("attention_mask")
        if not (kwargs.keys() <= KNOWN_ARGUMENTS and kernel_takes(self.config, mask) and in_float32(x)):
            return None
        return float_ops.AttentionMask(mask, x.shape[1] > 1 and self.module().is_causal)

    def native(self) -> blocks.AttentionMixer | None:
        """None if the parameters have been cast."""
        norms = self.head_norms()
        is_supported = in_float32(*(norm.weight for norm in norms))
        return blocks.AttentionMixer(norms, self.module().scaling, self.is_gated) if is_supported else None

    def can_extend(self, cache: Any) -> bool:
        return kv_cache.can_extend(cache, self.index) and kernel_takes(self.config, None)

    def extend(self, cache: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
        batch, tokens, _ = x.shape
        return kv_cache.extend(cache, self.index, (batch, self.kv_heads, tokens, self.head_dim))

    def cache_for(self, x: Tensor, kwargs: dict[str, Any]) -> blocks.AttentionCache | None:
        """Makes room for `x`, unless the kernel does not support a block's call with these arguments."""
        states = (mask := self.mask(x, kwargs)) and self.extend(cache_of(kwargs), x)
        return blocks.AttentionCache(*states, mask) if mask and states else None

    def next_cache(self, cache: Any, x: Tensor, seen: Tensor | None) -> blocks.AttentionCache:
        """Makes room for `x` in a cache that `can_extend`. `seen` hides padding, and `x` is then one token."""
        states = self.extend(cache, x)
        assert states
        mask = None if seen is None else seen[..., -states[0].shape[2] :]
        return blocks.AttentionCache(*states, float_ops.AttentionMask(mask, causal=True))

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
        if args:
            return None
        x, cache, norms = kwargs.pop("hidden_states"), cache_of(kwargs), self.head_norms()
        if not (mask := self.mask(x, kwargs)) or not in_float32(*(norm.weight for norm in norms)):
            return None
        qkv, gates = project(self.in_proj, self.inputs, x), None
        if self.is_gated:
            qkv, gates = self._without_gates(qkv)
        extended = self.extend(cache, x)
        keys, values = extended or x.new_empty(2, len(x), self.kv_heads, x.shape[1], self.head_dim)
        float_ops.apply_rope(self.kernel, qkv, keys, values, norms, kwargs["position_embeddings"])
        if cache is not None and not extended:
            keys, values = (states.float().contiguous() for states in cache.update(keys, values, self.index))
            if mask.causal and mask.mask is None:  # A static cache also returns its unused places.
                keys, values = keys[:, :, : x.shape[1]], values[:, :, : x.shape[1]]
        mixed = float_ops.attention(self.kernel, qkv, keys, values, mask, module.scaling)
        return self.out_proj(mixed if gates is None else mixed.mul_(gates)), None

    def _without_gates(self, projected: Tensor) -> tuple[Tensor, Tensor]:
        width = 2 * self.heads * self.head_dim
        queries, gates = projected[..., :width].unflatten(2, (self.heads, 2, self.head_dim)).unbind(3)
        return torch.cat([queries.flatten(2), projected[..., width:]], 2), gates.sigmoid().flatten(2)
