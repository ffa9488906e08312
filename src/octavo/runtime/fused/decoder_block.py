"""A whole decoder block in one native call."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo.families.layer_names import ATTENTION
from octavo.kernels.cpu import blocks, matmul, onednn
from octavo.runtime.fused.attention import FusedAttention
from octavo.runtime.fused.feed_forward import FusedMlp, FusedMoe
from octavo.runtime.fused.overrides import Fused, cache_of, fused_linear, in_float32

_CHILDREN = [{"input_layernorm", ATTENTION, "post_attention_layernorm", mlp} for mlp in ("mlp", "block_sparse_moe")]
# The block's buffers are kept between calls, which saves their page faults. With more rows they would be large.
_MAX_ROWS = 1024


class FusedDecoderBlock(Fused):
    """Each matmul evicts the interpreter from the CPU's caches, so in decoding even a few Python calls are costly."""

    def __init__(self, block: Any, qkv_proj: matmul.Linear, o_proj: matmul.Linear, mlp: nn.Module) -> None:
        self.feed_forward = mlp.forward if isinstance(mlp.forward, FusedMlp | FusedMoe) else None
        self.unfused = None if self.feed_forward else mlp
        super().__init__(block, self.unfused)
        self.layers = qkv_proj, o_proj
        self.attention: FusedAttention = block.self_attn.forward
        self.norms = block.input_layernorm, block.post_attention_layernorm
        self.multiplier = getattr(block, "residual_multiplier", 1.0)

    @classmethod
    def build(cls, block: Any) -> Self | None:
        names = {name for name, child in block.named_children() if type(child) is not nn.Dropout}
        if names not in _CHILDREN or (attention := block.self_attn.forward).is_gated:
            return None
        o_proj, mlp = fused_linear(attention.o_proj), block.mlp if "mlp" in names else block.block_sparse_moe
        return cls(block, attention.qkv_proj, o_proj, mlp) if attention.qkv_proj and o_proj else None

    def native(self) -> blocks.DecoderBlock | None:
        """The block with its parameters as they are now. None if they have been cast."""
        norms, head_norms = [norm.forward.params() for norm in self.norms], self.attention.head_norms()
        feed_forward = self.feed_forward.native() if self.feed_forward else None
        if not (feed_forward or self.unfused) or not in_float32(*(norm.weight for norm in norms + head_norms)):
            return None
        scale = self.attention.module().scaling
        return blocks.decoder_block(*self.layers, feed_forward, norms, head_norms, self.multiplier, scale)

    def takes_rows(self, count: int) -> bool:
        return count < onednn.MIN_ROWS if self.layers[0].may_use_onednn else count <= _MAX_ROWS

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if len(args) != 1 or not self.takes_rows((x := args[0]).numel() // x.shape[-1]):
            return None
        if not (mask := self.attention.mask(x, kwargs)) or not (native := self.native()):
            return None
        if not (states := self.attention.extend(cache_of(kwargs), x)):
            return None
        call, angles = blocks.BlockCall(native, *states, mask), kwargs["position_embeddings"]
        if not self.unfused:
            return blocks.run_decoder([call], x, angles)
        x, normed = blocks.run_attention_half(call, x, angles)
        return torch.add(x, self.unfused(normed), alpha=self.multiplier)
