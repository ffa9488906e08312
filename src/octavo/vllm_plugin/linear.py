"""Linear layers. vLLM's own classes create and load the parameters, and only the matmul is ours."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW8A8Fp8,
    CompressedTensorsW8A8Int8,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod
from vllm.scalar_type import scalar_types

from octavo.scheme import W8A16
from octavo.vllm_plugin import operators
from octavo.weight import QuantizedWeight


class OctavoW8A16Kernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if config.weight_type != scalar_types.uint8b128 or config.zero_points:
            return False, "it takes symmetric 8-bit weights"
        if config.group_size > 0 and config.partition_weight_shape[0] % config.group_size:
            return False, "the group size does not divide the width"
        return True, None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        words, scales = (getattr(layer, name).data for name in (self.w_q_name, self.w_s_name))
        if self.w_q_name == "qweight":
            words, scales = words.T, scales.T
        codes = operators.unpack_int32(words, self.config.partition_weight_shape[0])
        self.handle = operators.register_layer(operators.pack(QuantizedWeight(codes, scales, W8A16)))
        operators.release(layer, self.w_q_name)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return operators.linear(x, self.handle, bias)


class OctavoGPTQMethod(AutoGPTQLinearMethod):
    def __init__(self, config: Any) -> None:
        """Skips vLLM's constructor, which refuses 8 bits on a CPU before it looks for a kernel."""
        self.quant_config, self.quant_type, self.input_dtype = config, config.quant_type, None


class _QuantizesActivations:
    """For W8A8 and FP8, vLLM prefers its own kernels to registered ones, so this is also mixed into its methods."""

    input_symmetric = True  # vLLM's int8 scheme sets its own.

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        input_scales = getattr(layer, "input_scale", None)
        weight = operators.w8a8_weight(layer, layer.weight.data, scales.data, input_scales, self.input_symmetric)
        if getattr(layer, "_cpu_skip_gemm_dispatch", False):
            # Latent attention reads the weight of kv_b_proj itself, and keeps it in 16 bits.
            layer.weight = nn.Parameter(weight.dequantize().to(layer.params_dtype), requires_grad=False)
            layer.quant_method = UnquantizedLinearMethod()
            layer.quant_method.process_weights_after_loading(layer)
            return
        self.handle = operators.register_layer(operators.pack(weight))
        operators.release(layer, "weight")

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return operators.linear(x, self.handle, bias)

    apply = apply_weights


class OctavoW8A8(_QuantizesActivations, CompressedTensorsW8A8Int8):
    pass


class OctavoFP8(_QuantizesActivations, CompressedTensorsW8A8Fp8):
    pass


class OctavoFP8Method(_QuantizesActivations, Fp8LinearMethod):
    pass


class OctavoModelOptMethod(_QuantizesActivations, ModelOptLinearMethod):
    pass


class OctavoGroupedFP8Kernel(_QuantizesActivations):
    """For block FP8 and MXFP8 in any format. vLLM's two base classes for them only add quantizers of their own."""

    supports_pre_processed_weights = False

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    def input_quant_key(self) -> None:
        return None
