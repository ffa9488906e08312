"""Subclasses of vLLM's quantization configs, which select our kernels for the layers that they support."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS, register_linear_kernel
from vllm.model_executor.layers.linear import LinearBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import auto_gptq, fp8, modelopt, register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import PlatformEnum

from octavo.kernels import dispatch
from octavo.vllm_plugin import embedding, float_layers, linear, moe


def register() -> None:
    register_linear_kernel(linear.OctavoW8A16Kernel, PlatformEnum.CPU, "mp")
    register_linear_kernel(linear.OctavoGroupedFP8Kernel, PlatformEnum.CPU, "mxfp8")
    # vLLM has no hook for this list. Its own kernels, which need AMX, stay first.
    _POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU].append(linear.OctavoGroupedFP8Kernel)
    for method in linear.OctavoGPTQMethod, linear.OctavoFP8Method, linear.OctavoModelOptMethod:
        register_weight_loader_v2_supported_method(method)
    register_quantization_config("compressed-tensors")(CompressedTensors)
    register_quantization_config("inc")(AutoRound)
    register_quantization_config("fp8")(FP8)
    register_quantization_config("modelopt")(ModelOptFP8)
    for name in "modelopt_mxfp8", "mxfp8":
        register_quantization_config(name)(ModelOptMXFP8)
    for name in "auto_gptq", "gptq", "gptq_marlin":
        register_quantization_config(name)(GPTQ)


class CompressedTensors(CompressedTensorsConfig):
    def get_scheme(self, layer: Any, layer_name: str | None = None) -> Any:
        stock = super().get_scheme(layer, layer_name)
        if type(stock) is schemes.CompressedTensorsW8A8Fp8 and stock.weight_block_size is None:
            return linear.OctavoFP8(stock.weight_quant, stock.is_static_input_scheme)
        # vLLM's oneDNN kernel uses AMX and Arm's matrix instructions, which ours do not.
        ours_is_faster = dispatch.cpu_kernel().startswith("avx") and not torch.cpu._is_amx_tile_supported()
        if type(stock) is not schemes.CompressedTensorsW8A8Int8 or not ours_is_faster:
            return stock
        if stock.is_static_input_scheme and not stock.input_symmetric:  # Our zero points are always dynamic.
            return stock
        return linear.OctavoW8A8(stock.strategy, stock.is_static_input_scheme, stock.input_symmetric)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if moe.is_supported(layer, biases=True) and (method := self._experts(layer, prefix)):
            return method
        stock = super().get_quant_method(layer, prefix)
        if type(stock) is embedding.CompressedTensorsEmbeddingWNA16Int and stock.num_bits == 8:
            return embedding.OctavoEmbedding(self.get_scheme_dict(layer, prefix)["weights"])
        return float_layers.method_for(layer, stock)

    def _experts(self, layer: Any, prefix: str) -> Any:
        self._add_fused_moe_to_target_scheme_map()
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        gate, up, down = (self.get_scheme_dict(layer, f"{prefix}.0.{name}") for name in names)
        if not gate or up != gate or down != gate:
            return None
        weights, inputs = gate["weights"], gate.get("input_activations")
        if weights.num_bits != 8 or not weights.symmetric:
            return None
        if inputs is None and weights.type == "int" and gate["format"] == "pack-quantized":
            size = weights.group_size or -1
            return moe.OctavoW8A16Experts(layer.moe_config, strategy=weights.strategy, group_size=size)
        if not inputs:
            return None
        strategies = weights.strategy, inputs.strategy
        if weights.type == "int" and strategies == ("channel", "token"):
            return moe.OctavoW8A8Experts(layer.moe_config, weight_quant=weights, input_quant=inputs)
        if weights.type == "int" or not inputs.symmetric:
            return None
        if layer.moe_config.has_bias or moe.runs_on_amx(layer, weights.block_structure):
            return None
        if self._is_mxfp8(weights):
            return moe.OctavoMXFP8Experts(layer.moe_config)
        # vLLM takes no other pair on any device.
        if strategies in (("channel", "token"), ("tensor", "tensor"), ("block", "group")):
            return moe.OctavoFP8Experts(layer.moe_config, weights, inputs)
        return None


class FP8(fp8.Fp8Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if moe.is_supported(layer) and not (self.store_dtype or moe.runs_on_amx(layer, self.weight_block_size)):
            mode = self.ignored_layers_match_mode
            if not is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping, match_mode=mode):
                return moe.OctavoFP8MethodExperts(layer.moe_config, self)
        stock = super().get_quant_method(layer, prefix)
        if type(stock) is fp8.Fp8LinearMethod and not stock.block_quant:
            return linear.OctavoFP8Method(self)
        return float_layers.method_for(layer, stock)


class ModelOptFP8(modelopt.ModelOptFp8Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if moe.is_supported(layer) and self.quant_method == "FP8" and not self.is_layer_excluded(prefix):
            return moe.OctavoModelOptExperts(layer.moe_config, quant_config=self)
        stock = super().get_quant_method(layer, prefix)
        if type(stock) is modelopt.ModelOptLinearMethod and not self.has_blocked_weights():
            return linear.OctavoModelOptMethod(stock.spec, stock.ctx)
        return float_layers.method_for(layer, stock)


class ModelOptMXFP8(modelopt.ModelOptMxFp8Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if moe.is_supported(layer) and not self.is_layer_excluded(prefix):
            return moe.OctavoModelOptMXFP8Experts(layer.moe_config, quant_config=self)
        return float_layers.method_for(layer, super().get_quant_method(layer, prefix))


def _gptq_experts(config: Any, moe_config: Any) -> Any:
    return moe.OctavoGPTQExperts(moe_config, quant_config=config)


class GPTQ(auto_gptq.AutoGPTQConfig):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        overrides = [changes.get("bits", 8) for changes in self.dynamic.values()]
        if {self.weight_bits, *overrides} == {8}:
            if moe.is_supported(layer):
                return auto_gptq.get_moe_quant_method(self, layer, prefix, _gptq_experts)
            if isinstance(layer, LinearBase) or (isinstance(layer, ParallelLMHead) and self.lm_head_quantized):
                return get_linear_quant_method(self, layer, prefix, linear.OctavoGPTQMethod)
        return float_layers.method_for(layer, super().get_quant_method(layer, prefix))


class AutoRound(INCConfig):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_moe = moe.is_supported(layer)
        has_weights = is_moe or isinstance(layer, LinearBase | ParallelLMHead)
        spec = self.config_parser.resolve(layer, prefix) if has_weights else None
        # vLLM's own config also looks for a float layer under this name.
        is_float = (self.extra_config or {}).get(f"model.{prefix}", {}).get("bits", 8) >= 16
        if not spec or is_float or not (spec.is_wna16_int and spec.is_gptq and spec.bits == 8 and spec.sym):
            return float_layers.method_for(layer, super().get_quant_method(layer, prefix))
        config = auto_gptq.AutoGPTQConfig(8, spec.group_size, False, True, False, {}, {})
        return _gptq_experts(config, layer.moe_config) if is_moe else linear.OctavoGPTQMethod(config)
