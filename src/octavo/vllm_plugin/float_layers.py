"""The parts of a quantized model that stay in floating point, where our kernels are faster than vLLM's."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

from octavo.kernels.cpu import float_ops
from octavo.vllm_plugin import operators


def method_for(layer: Any, stock: Any) -> Any:
    """The method for a layer that our 8-bit kernels do not run. Attention layers ask too, and are patched here."""
    kernel = operators.kernel()
    if not kernel.startswith("avx"):
        return stock
    if type(getattr(layer, "impl", None)) is CPUAttentionBackendImpl and _is_supported(layer.impl):
        layer.impl.__class__ = OctavoAttention
    # Embeddings are included, because a tied head is the embedding itself.
    unquantized = stock is None or type(stock) is UnquantizedEmbeddingMethod
    lacks_instructions = kernel != "avx512bf16" and torch.get_default_dtype().itemsize == 2
    if isinstance(layer, VocabParallelEmbedding) and unquantized and lacks_instructions:
        return OctavoHead()
    return stock


class OctavoHead(UnquantizedEmbeddingMethod):
    """A 16-bit output head, for a CPU that has no 16-bit float instructions."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Skips vLLM's own step, which packs a second copy of the weight for oneDNN."""
        operators.announce("The head")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None:
            return torch.ops.octavo.head(x, layer.weight)
        return (torch.ops.octavo.head(x.float(), layer.weight) + bias).to(x.dtype)


def _is_supported(attention: Any) -> bool:
    has_extras = attention.alibi_slopes is not None or attention.sinks is not None or attention.logits_soft_cap
    return attention.attn_type == "decoder" and attention.sliding_window == -1 and not has_extras


class OctavoAttention(CPUAttentionBackendImpl):
    """vLLM's kernel reads the KV cache at half of the memory bandwidth, and is the largest cost of decoding a batch."""

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        # vLLM lays the keys out differently for other instruction sets, such as AMX.
        is_causal = attn_metadata is not None and attn_metadata.causal
        supported = is_causal and layer.isa == "vec" and query.dtype is kv_cache.dtype is torch.bfloat16
        if not supported or any(option is not None for option in options.values()):
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, **options)
        operators.announce("Attention")
        sequences = attn_metadata.query_start_loc, attn_metadata.seq_lens, attn_metadata.block_table
        float_ops.paged_attention(operators.kernel(), query, kv_cache, *sequences, self.scale, output)
        return output
