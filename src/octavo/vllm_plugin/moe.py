"""Routed experts. vLLM's own methods create the parameters. Their constructors refuse a CPU, so they are skipped."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8,
    compressed_tensors_moe_w8a8_int8,
    compressed_tensors_moe_w8a8_mxfp8,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8MoEMethod, ModelOptMxFp8FusedMoE

from octavo.kernels.cpu import matmul
from octavo.scheme import W8A16
from octavo.vllm_plugin import operators
from octavo.weight import QuantizedWeight


def _swigluoai(gate_up: Tensor) -> Tensor:
    """gpt-oss's activation, with the constants of vLLM's `SwigluOAIAndMul`."""
    gate, up = gate_up[:, ::2].clamp(max=7), gate_up[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# For experts that the fused kernel does not take, by vLLM's names.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda gate_up: torch.nn.functional.silu(gate_up.chunk(2, 1)[0]) * gate_up.chunk(2, 1)[1],
    "swigluoai": _swigluoai,
}


def is_supported(layer: Any, biases: bool = False) -> bool:
    """Whether the layer is a set of routed experts that we can run. Only some of vLLM's methods create `biases`."""
    if not isinstance(layer, RoutedExperts) or layer.swiglu_limit is not None:
        return False
    return _is_plain(layer) or (layer.activation.value in _ACTIVATIONS and (biases or not layer.moe_config.has_bias))


def runs_on_amx(layer: Any, block: list[int] | None) -> bool:
    """Whether vLLM has a kernel of its own for these FP8 experts. It uses instructions that ours do not."""
    is_usual = block == [128, 128] and _is_plain(layer) and layer.activation.value == "silu"
    return is_usual and torch.cpu._is_amx_tile_supported()


def _is_plain(layer: Any) -> bool:
    has_extras = layer.moe_config.has_bias or layer.apply_router_weight_on_input
    return not has_extras and layer.activation.value in matmul.ACTIVATIONS


class _OneByOne:
    """Stands in for `matmul.Mlps` where experts have biases, another activation, or weighted inputs."""

    def __init__(self, layer: Any, pairs: list[tuple[matmul.Linear, matmul.Linear]]) -> None:
        self.pairs, self.width = pairs, pairs[0][1].width
        self.activate, self.weighs_inputs = _ACTIVATIONS[layer.activation.value], layer.apply_router_weight_on_input
        has_bias = layer.moe_config.has_bias
        self.biases = list(zip(layer.w13_bias, layer.w2_bias, strict=True)) if has_bias else [(0, 0)] * len(pairs)

    def route(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = torch.zeros(len(x), self.width, dtype=torch.float32)
        for number in ids[ids >= 0].unique().tolist():
            (first, down), (first_bias, down_bias) = self.pairs[number], self.biases[number]
            rows, slots = (ids == number).nonzero(as_tuple=True)
            weight = weights[rows, slots, None].float()
            before, after = (weight, 1) if self.weighs_inputs else (1, weight)
            hidden = self.activate(first(x[rows].float() * before) + first_bias)
            output.index_add_(0, rows, (down(hidden) + down_bias) * after)
        return output.to(x.dtype)


class _Experts:
    is_monolithic = supports_eplb = False
    # The parameters' names after w13_ and w2_.
    codes, scales = "weight", "weight_scale"

    def __init__(self, moe: Any, **settings: Any) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        vars(self).update(settings)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def weight(self, layer: Any, codes: Tensor, scales: Tensor, input_scales: Tensor | None) -> QuantizedWeight:
        return operators.w8a8_weight(layer, codes, scales, input_scales)

    def process_weights_after_loading(self, layer: Any) -> None:
        projections = []
        for prefix in "w13", "w2":
            codes, scales = (getattr(layer, f"{prefix}_{name}").data for name in (self.codes, self.scales))
            input_scales = getattr(layer, f"{prefix}_input_scale", None)
            weights = (self.weight(layer, *expert, input_scales) for expert in zip(codes, scales, strict=True))
            projections.append(list(map(operators.pack, weights)))
            operators.release(layer, f"{prefix}_{self.codes}")
        pairs = list(zip(*projections, strict=True))
        mlps = matmul.Mlps(pairs, layer.activation.value) if _is_plain(layer) else _OneByOne(layer, pairs)
        self.handle = operators.register_layer(mlps)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        # The map gives -1 for an expert on another device, which the kernel skips.
        local_ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return torch.ops.octavo.experts(x, local_ids, topk_weights, self.handle)


class OctavoW8A8Experts(_Experts, compressed_tensors_moe_w8a8_int8.CompressedTensorsW8A8Int8MoEMethod):
    static_input_scales = False

    def weight(self, layer: Any, codes: Tensor, scales: Tensor, input_scales: Tensor | None) -> QuantizedWeight:
        return operators.w8a8_weight(layer, codes, scales, input_scales, self.input_quant.symmetric)


class OctavoFP8Experts(_Experts, compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod):
    def __init__(self, moe: Any, weight_quant: Any, input_quant: Any) -> None:
        super().__init__(moe, weight_quant=weight_quant, input_quant=input_quant)
        self.weight_block_size, self.static_input_scales = weight_quant.block_structure, not input_quant.dynamic
        self.block_quant = self.weight_block_size is not None


class OctavoMXFP8Experts(_Experts, compressed_tensors_moe_w8a8_mxfp8.CompressedTensorsW8A8Mxfp8MoEMethod):
    pass


class OctavoFP8MethodExperts(_Experts, Fp8MoEMethod):
    weight_scale_refine = None

    def __init__(self, moe: Any, quant_config: Any) -> None:
        super().__init__(moe, quant_config=quant_config)
        self.weight_block_size = self.moe_block_shape = quant_config.weight_block_size
        self.block_quant = self.weight_block_size is not None
        self.scales = self.weight_scale_name = "weight_scale_inv" if self.block_quant else "weight_scale"


# vLLM's loader looks for "ModelOpt" in the name of the method's class.
class OctavoModelOptExperts(_Experts, ModelOptFp8MoEMethod):
    pass


class OctavoModelOptMXFP8Experts(_Experts, ModelOptMxFp8FusedMoE):
    pass


class OctavoW8A16Experts(_Experts, compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod):
    codes, symmetric, packed_factor = "weight_packed", True, Fraction(4)

    def weight(self, layer: Any, codes: Tensor, scales: Tensor, input_scales: Tensor | None) -> QuantizedWeight:
        return QuantizedWeight(operators.unpack_int32(codes, 4 * codes.shape[1]), scales, W8A16)


# The loader of gpt-oss recognises packed codes by the name of the method's class.
OctavoW8A16Experts.__name__ = compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod.__name__


class OctavoGPTQExperts(_Experts, AutoGPTQMoEMethod):
    codes, scales, input_dtype = "qweight", "scales", None

    def weight(self, layer: Any, codes: Tensor, scales: Tensor, input_scales: Tensor | None) -> QuantizedWeight:
        return QuantizedWeight(operators.unpack_int32(codes.T, 4 * len(codes)), scales.T, W8A16)
