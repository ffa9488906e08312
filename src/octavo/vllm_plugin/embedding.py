"""The 8-bit embedding, whose rows vLLM looks up with a Triton kernel."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_embedding import (
    CompressedTensorsEmbeddingWNA16Int,
)

from octavo.scheme import W8A16
from octavo.vllm_plugin import operators
from octavo.weight import QuantizedWeight


class OctavoEmbedding(CompressedTensorsEmbeddingWNA16Int):
    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        ids = input_.flatten()
        codes, scales = operators.unpack_int32(layer.weight_packed[ids], layer.hidden_size), layer.weight_scale[ids]
        return QuantizedWeight(codes, scales, W8A16).dequantize().to(scales.dtype).unflatten(0, input_.shape)
