"""The parts of vLLM that the plugin extends or calls. None is a stable interface, so each is compared before use."""

import inspect
import pkgutil

_LAYERS, _KERNELS = "vllm.model_executor.layers", "vllm.model_executor.kernels.linear"
_METHODS = f"{_LAYERS}.quantization"
_CONFIG = f"{_METHODS}.compressed_tensors.compressed_tensors:CompressedTensorsConfig"
_SCHEMES = f"{_METHODS}.compressed_tensors.schemes"
_EMBEDDING = f"{_METHODS}.compressed_tensors.compressed_tensors_embedding:CompressedTensorsEmbeddingWNA16Int"
_ATTENTION = "vllm.v1.attention.backends.cpu_attn"
_APPLY = "layer x bias"

# Each function's parameters, without `self`.
SIGNATURES = {
    f"{_KERNELS}:register_linear_kernel": "kernel_class platform kernel_type",
    f"{_KERNELS}:MPLinearKernel.apply_weights": _APPLY,
    f"{_CONFIG}.get_quant_method": "layer prefix",
    f"{_CONFIG}.get_scheme": "layer layer_name",
    f"{_CONFIG}.get_scheme_dict": "layer layer_name",
    f"{_CONFIG}._add_fused_moe_to_target_scheme_map": "",
    f"{_SCHEMES}:CompressedTensorsW8A8Int8": "strategy is_static_input_scheme input_symmetric",
    f"{_SCHEMES}:CompressedTensorsW8A8Int8.apply_weights": _APPLY,
    f"{_SCHEMES}:CompressedTensorsW8A8Fp8": "weight_quant is_static_input_scheme",
    _EMBEDDING: "weight_quant",
    f"{_EMBEDDING}.embedding": "layer input_",
    f"{_METHODS}.fp8:Fp8LinearMethod": "quant_config",
    f"{_METHODS}.fp8:Fp8LinearMethod.apply": _APPLY,
    f"{_METHODS}.modelopt:ModelOptLinearMethod": "spec ctx format_scheme",
    f"{_METHODS}.auto_gptq:get_moe_quant_method": "config layer prefix moe_method_cls",
    f"{_METHODS}.utils.gptq_utils:get_linear_quant_method": "config layer prefix linear_method_cls",
    f"{_METHODS}.utils.quant_utils:is_layer_skipped": "prefix ignored_layers fused_mapping match_mode",
    f"{_LAYERS}.fused_moe:FusedMoEMethodBase": "moe",
    f"{_LAYERS}.fused_moe:FusedMoEMethodBase.apply": (
        "layer x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply": _APPLY,
    f"{_ATTENTION}:CPUAttentionBackendImpl.forward": (
        "layer query key value kv_cache attn_metadata output output_scale output_block_scale"
    ),
}
# Attributes that exist only once a model is built. Each is looked for in the source of the module that uses it.
ATTRIBUTES = {
    f"{_LAYERS}.linear": "_cpu_skip_gemm_dispatch",
    f"{_LAYERS}.fused_moe.routed_experts": "ckpt_gate_proj_name swiglu_limit apply_router_weight_on_input expert_map",
    f"{_METHODS}.fp8": "store_dtype ignored_layers_match_mode weight_scale_inv",
    _ATTENTION: "layer.isa query_start_loc seq_lens block_table",
}


def first_changed() -> str | None:
    """The name of a hook that differs. Raises ImportError or AttributeError for one that is gone."""
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
        if [parameter for parameter in parameters if parameter != "self"] != expected.split():
            return name.partition(":")[2]
    for module, attributes in ATTRIBUTES.items():
        source = inspect.getsource(pkgutil.resolve_name(module))
        if missing := next((attribute for attribute in attributes.split() if attribute not in source), None):
            return missing
    return None
