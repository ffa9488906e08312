"""A whole decoder block in one native call."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo.families.layer_names import ATTENTION
from octavo.kernels.cpu import blocks, matmul, onednn
from octavo.runtime.fused.attention import FusedAttention
from octavo.runtime.fused.delta_net import FusedDeltaNet
from octavo.runtime.fused.feed_forward import FusedMlp, FusedMoe
from octavo.runtime.fused.overrides import Fused, fused_linear, in_float32

_NORMS = "input_layernorm", "post_attention_layernorm"
_MIXERS, _MLPS = {ATTENTION, "linear_attn"}, {"mlp", "block_sparse_moe"}
# The block's buffers are kept between calls, which saves their page faults. With more rows they would be large.
_MAX_ROWS = 1024


class FusedDecoderBlock(Fused):
    """Each matmul evicts the interpreter from the CPU's caches, so in decoding even a few Python calls are costly."""

    def __init__(
        self,
        block: Any,
        mixer: FusedAttention | FusedDeltaNet,
        layers: tuple[matmul.Linear, matmul.Linear],
        mlp: nn.Module,
    ) -> None:
        self.feed_forward = mlp.forward if isinstance(mlp.forward, FusedMlp | FusedMoe) else None
        self.unfused = None if self.feed_forward else mlp
        super().__init__(block, self.unfused)
        self.mixer, self.layers, self.norms = mixer, layers, [getattr(block, name) for name in _NORMS]
        self.multiplier = getattr(block, "residual_multiplier", 1.0)

    @classmethod
    def build(cls, block: Any) -> Self | None:
        children = {name: child for name, child in block.named_children() if type(child) is not nn.Dropout}
        mixers, mlps = children.keys() & _MIXERS, children.keys() & _MLPS
        if len(mixers) != 1 or len(mlps) != 1 or children.keys() - mixers - mlps != set(_NORMS):
            return None
        if not isinstance(mixer := children[mixers.pop()].forward, FusedAttention | FusedDeltaNet):
            return None
        out_proj = fused_linear(mixer.out_proj)
        return (
            cls(block, mixer, (mixer.in_proj, out_proj), children[mlps.pop()]) if mixer.in_proj and out_proj else None
        )

    def native(self) -> blocks.DecoderBlock | None:
        """The block with its parameters as they are now. None if they have been cast."""
        norms, mixer = [norm.forward.params() for norm in self.norms], self.mixer.native()
        feed_forward = self.feed_forward.native() if self.feed_forward else None
        if not (mixer and (feed_forward or self.unfused) and in_float32(*(norm.weight for norm in norms))):
            return None
        return blocks.decoder_block(self.layers, mixer, feed_forward, norms, self.multiplier)

    def takes_rows(self, count: int) -> bool:
        return count < onednn.MIN_ROWS if self.layers[0].may_use_onednn else count <= _MAX_ROWS

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if len(args) != 1 or not self.takes_rows((x := args[0]).numel() // x.shape[-1]):
            return None
        if not (native := self.native()) or not (cache := self.mixer.cache_for(x, kwargs)):
            return None
        call, angles = (native, cache), kwargs["position_embeddings"]
        if not self.unfused:
            return blocks.run_decoder([call], x, angles)
        x, normed = blocks.run_attention_half(call, x, angles)
        return torch.add(x, self.unfused(normed), alpha=self.multiplier)
