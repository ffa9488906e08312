"""A whole block of BERT in one native call."""

from typing import Any, Self

from torch import Tensor

from octavo.kernels.cpu import blocks, float_ops, matmul, onednn
from octavo.runtime.fused.attention import kernel_takes
from octavo.runtime.fused.feed_forward import fused_mlps
from octavo.runtime.fused.overrides import KNOWN_ARGUMENTS, Fused, cache_of, fused_linear, in_float32

# transformers' copies of the same block.
BERT_BLOCKS = "BertLayer", "CamembertLayer", "ElectraLayer", "RobertaLayer", "XLMRobertaLayer"
# A block that is no decoder ignores another encoder's states.
_KNOWN_ARGUMENTS = {"encoder_attention_mask", *KNOWN_ARGUMENTS - {"attention_mask"}}


class FusedEncoderBlock(Fused):
    def __init__(self, block: Any, layers: tuple[matmul.Linear, matmul.Linear, matmul.Mlps]) -> None:
        super().__init__(block)
        attention = block.attention.self
        self.layers, self.norms = layers, (block.attention.output.LayerNorm, block.output.LayerNorm)
        self.heads, self.scale, self.config = attention.num_attention_heads, attention.scaling, vars(attention.config)

    @classmethod
    def build(cls, block: Any) -> Self | None:
        if type(block).__name__ not in BERT_BLOCKS or block.is_decoder:
            return None
        attention, intermediate = block.attention.self, block.intermediate
        qkv_proj = fused_linear(attention.query, attention.key, attention.value)
        o_proj = fused_linear(block.attention.output.dense)
        mlp = fused_mlps(intermediate.intermediate_act_fn, [[intermediate.dense, block.output.dense]])
        return cls(block, (qkv_proj, o_proj, mlp)) if qkv_proj and o_proj and mlp else None

    def run_fused(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if len(args) < 2 or not kwargs.keys() <= _KNOWN_ARGUMENTS or cache_of(kwargs) is not None or module.training:
            return None
        x, mask = args[:2]
        if not (kernel_takes(self.config, mask) and in_float32(x, *(norm.weight for norm in self.norms))):
            return None
        if self.layers[0].may_use_onednn and onednn.has_enough_rows(x):
            return None
        norms = [blocks.LayerNorm(norm.weight, norm.bias, norm.eps) for norm in self.norms]
        return blocks.run_encoder(*self.layers, norms, self.heads, self.scale, x, float_ops.AttentionMask(mask, False))
