"""All of a model's blocks in one native call, for a decoding step or for a chunk of a prompt."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from octavo.kernels.cpu import blocks
from octavo.runtime.fused.decoder_block import FusedDecoderBlock
from octavo.runtime.fused.overrides import has_hooks, in_float32


@dataclass(frozen=True)
class DecoderStack:
    """It is checked only when it is built, so it must not outlive one call of `generate`."""

    decoder: Any  # transformers' model without its head
    cache: Any
    blocks: list[tuple[blocks.DecoderBlock, FusedDecoderBlock]]

    @classmethod
    def build(cls, decoder: Any, cache: Any) -> Self | None:
        """`cache` was made from the model's config, and so holds only what a sliding window still shows."""
        fused = []
        for layer in decoder.layers[: decoder.config.num_hidden_layers]:
            block = layer.forward
            if type(block) is not FusedDecoderBlock or block.unfused or has_hooks(layer) or not block.is_intact():
                return None
            if not (native := block.native()) or not block.mixer.can_extend(cache):
                return None
            fused.append((native, block))
        return cls(decoder, cache, fused) if in_float32(decoder.norm.weight) else None

    def takes(self, inputs: Tensor, padding: Tensor | None) -> bool:
        """Several tokens would each need their own mask for padding, or for a sliding window."""
        needs_no_mask = inputs.shape[1] == 1 or ((padding is None or padding.all()) and not any(self.cache.is_sliding))
        is_supported = inputs.ndim == 2 or in_float32(inputs)
        return bool(needs_no_mask) and is_supported and self.blocks[0][1].takes_rows(inputs.shape[:2].numel())

    def __call__(self, inputs: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        """The last hidden states of the new tokens, given as ids or embedded. `padding` is the 2-D attention mask."""
        x = self.decoder.embed_tokens(inputs) if inputs.ndim == 2 else inputs
        # Granite scales its embeddings outside that module.
        if multiplier := vars(self.decoder).get("embedding_multiplier"):
            x = x * multiplier
        # Qwen3.5 takes three positions for each token, and `generate` may put the position in the text before them.
        if hasattr(self.decoder.rotary_emb, "mrope_section"):
            positions = positions[-3:] if positions.ndim == 3 else positions.expand(3, -1, -1)
        seen = None if padding is None or padding.all() else padding.bool()[:, None, None]
        calls = [(native, block.mixer.next_cache(self.cache, x, seen)) for native, block in self.blocks]
        hidden: Tensor = self.decoder.norm(blocks.run_decoder(calls, x, self.decoder.rotary_emb(x, positions)))
        return hidden
