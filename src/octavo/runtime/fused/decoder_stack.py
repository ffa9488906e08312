"""One decoding step through all of a model's blocks, in one native call."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from octavo.kernels.cpu import blocks, float_ops
from octavo.runtime import kv_cache
from octavo.runtime.fused.attention import FusedAttention, kernel_takes
from octavo.runtime.fused.decoder_block import FusedDecoderBlock
from octavo.runtime.fused.overrides import has_hooks, in_float32


@dataclass(frozen=True)
class DecoderStack:
    """It is checked only when it is built, so it must not outlive one call of `generate`."""

    decoder: Any  # transformers' model without its head
    cache: Any
    blocks: list[tuple[blocks.DecoderBlock, FusedAttention]]

    @classmethod
    def build(cls, decoder: Any, cache: Any, batch: int) -> Self | None:
        """`cache` was made from the model's config, and so holds only what a sliding window still shows."""
        fused = []
        for layer in decoder.layers[: decoder.config.num_hidden_layers]:
            block = layer.forward
            if type(block) is not FusedDecoderBlock or block.unfused or has_hooks(layer) or not block.is_intact():
                return None
            if not (native := block.native()) or not kv_cache.can_extend(cache, block.attention.index):
                return None
            fused.append((native, block.attention))
        is_supported = block.takes_rows(batch) and kernel_takes(vars(decoder.config), None)
        return cls(decoder, cache, fused) if is_supported and in_float32(decoder.norm.weight) else None

    def __call__(self, ids: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        """The last hidden states for one new token of each sequence. `padding` is the 2-D attention mask."""
        x = self.decoder.embed_tokens(ids)
        # Granite scales its embeddings outside that module.
        if multiplier := vars(self.decoder).get("embedding_multiplier"):
            x = x * multiplier
        seen, calls = None if padding is None or padding.all() else padding.bool()[:, None, None], []
        for native, attention in self.blocks:
            states = attention.extend(self.cache, x)
            assert states
            mask = None if seen is None else seen[..., -states[0].shape[2] :]
            calls.append(blocks.BlockCall(native, *states, float_ops.AttentionMask(mask, causal=False)))
        hidden: Tensor = self.decoder.norm(blocks.run_decoder(calls, x, self.decoder.rotary_emb(x, positions)))
        return hidden
