"""The configs of published models, as far as their sizes go."""

import json

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
GRANITE_8B = QWEN3_8B | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "intermediate_size": 12800,
    "num_hidden_layers": 40,
    "vocab_size": 49155,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
QWEN3_235B = QWEN3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_local_experts": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
}


def _hybrid(model_type, **sizes):
    text = {"model_type": f"{model_type}_text", "dtype": "bfloat16", "vocab_size": 248320, "head_dim": 256, **sizes}
    text |= {"max_position_embeddings": 262144, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "spatial_merge_size": 2}
    return {"model_type": model_type, "text_config": text | {"linear_conv_kernel_dim": 4}, "vision_config": vision}


QWEN36_27B = _hybrid(
    "qwen3_5",
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    num_key_value_heads=4,
    linear_num_value_heads=48,
)
QWEN36_35B = _hybrid(
    "qwen3_5_moe",
    hidden_size=2048,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    num_experts=256,
    num_hidden_layers=40,
    num_attention_heads=16,
    num_key_value_heads=2,
    linear_num_value_heads=32,
)

TORCHAO = {"quant_method": "torchao", "quant_type": {"default": {"_type": "Int8DynamicActivationInt8WeightConfig"}}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 8, "group_size": 128, "sym": True}


def compressed(kind, activations=True, **weights):
    common = {"num_bits": 8, "type": kind, "dynamic": True}
    group = {"targets": ["Linear"], "weights": common | weights, "input_activations": common if activations else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def save(folder, config, quantization=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder
