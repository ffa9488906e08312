"""Growing transformers' KV cache in place. On its own, it copies every key and value for each new token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from octavo.util import pages

# A new buffer has 25% spare tokens, so that the copying stays linear in the length. It has at least this many.
_MIN_SPARE = 64
# A compact cache is float16 from this many tokens on, counting all its sequences. Before that, it would save little.
FLOAT32_TOKENS = 512

Shape = tuple[int, int, int, int]  # batch, heads, tokens, head_dim


class CompactCache(DynamicCache):
    """A cache that changes to float16 as it grows, as those of serving engines are. Attention stays in float32."""

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        shape: Any = key_states.shape
        is_plain = len(shape) == 4 and shape == value_states.shape and key_states.dtype is torch.float32
        if not is_plain or not (states := extend(self, layer_idx, shape)):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        for cached, new in zip(states, (key_states, value_states), strict=True):
            cached[:, :, -shape[2] :] = new
        return states[0].float(), states[1].float()


@dataclass
class _Buffer:
    keys: Tensor
    values: Tensor
    end: int
    # The views that the layer was last handed. If it holds others, it was reordered, cropped or copied since.
    views: tuple[Tensor, Tensor] | None = None


def can_extend(cache: Any, index: int) -> bool:
    if type(cache) not in (DynamicCache, CompactCache) or cache.offloading or index >= len(cache.layers):
        return False
    layer = cache.layers[index]
    is_sliding = type(layer) is DynamicSlidingWindowLayer and not getattr(layer, "record_past", False)
    return is_sliding or type(layer) is DynamicLayer


def extend(cache: Any, index: int, new: Shape) -> tuple[Tensor, Tensor] | None:
    """One layer's keys and values, with space for the `new` ones at the end. None if the cache is unsupported."""
    if not can_extend(cache, index):
        return None
    layer: Any = cache.layers[index]
    if not layer.is_initialized:
        layer.lazy_initialization(torch.empty(0), torch.empty(0))

    (batch, heads, tokens, head_dim), shape = new, layer.keys.shape
    cached = shape[2] if len(shape) == 4 else 0
    if cached and shape != (batch, heads, cached, head_dim):
        return None
    buffer, length = vars(layer).get("_buffer"), cached + tokens
    seen = layer.cumulative_length + tokens if layer.is_sliding else length
    dtype = torch.float16 if type(cache) is CompactCache and batch * seen >= FLOAT32_TOKENS else torch.float32
    unchanged = buffer and buffer.views[0] is layer.keys and buffer.views[1] is layer.values
    if not (
        buffer and unchanged and cached and buffer.end + tokens <= buffer.keys.shape[2] and buffer.keys.dtype is dtype
    ):
        size = batch, heads, length + max(_MIN_SPARE, length // 4), head_dim
        buffer = layer._buffer = _Buffer(_allocate(size, dtype), _allocate(size, dtype), cached)
        if cached:
            buffer.keys[:, :, :cached], buffer.values[:, :, :cached] = layer.keys, layer.values

    # This is the same as slicing, but faster.
    layout = (batch, heads, length, head_dim), buffer.keys.stride(), (buffer.end - cached) * head_dim
    keys, values = buffer.keys.as_strided(*layout), buffer.values.as_strided(*layout)
    buffer.end += tokens
    buffer.views = keys, values
    if layer.is_sliding:
        layer.cumulative_length += tokens
        buffer.views = keys[:, :, 1 - layer.sliding_window :], values[:, :, 1 - layer.sliding_window :]
    layer.keys, layer.values = buffer.views
    return keys, values


def _allocate(size: Shape, dtype: torch.dtype) -> Tensor:
    """A large cache bypasses malloc, which would keep the buffers that it outgrew. Unused pages then take no memory."""
    return torch.empty(size, dtype=dtype) if dtype is torch.float32 else pages.empty(size, dtype)
