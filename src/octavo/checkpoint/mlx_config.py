"""What a config says if MLX's tools or `--format mlx` wrote it. This needs no torch."""

from typing import Any

Config = dict[str, Any]

# For the language model of each wrapper: the model type and the class in which it stands alone.
_ALONE = {
    "gemma3_text": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma4_text": ("gemma4_text", "Gemma4ForCausalLM"),
    "llama4_text": ("llama4_text", "Llama4ForCausalLM"),
    "ministral3": ("ministral3", "Ministral3ForCausalLM"),
    "mistral": ("mistral", "MistralForCausalLM"),
    "qwen3_5_text": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "qwen3_vl_text": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3_vl_moe_text": ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
_SHARED_KEYS = "quantization", "quantization_config", "dtype", "torch_dtype", "eos_token_id"


def is_mlx(config: Config) -> bool:
    settings = config.get("quantization")
    return isinstance(settings, dict) and {"bits", "group_size"} <= settings.keys() and "quant_method" not in settings


def own_settings(config: Config) -> Config:
    """What Octavo records beside `quantization`. MLX's tools overwrite it with a copy of that."""
    settings = config.get("quantization_config")
    return settings if isinstance(settings, dict) and settings.get("quant_method") == "mlx" else {}


def without_towers(config: Config) -> Config:
    """A wrapper's config as that of its language model, because mlx-lm drops the towers and mlx-vlm rearranges them."""
    text = config.get("text_config")
    if not is_mlx(config) or not isinstance(text, dict) or (own_settings(config) and "vision_config" in config):
        return config
    result = text | {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}
    if "tie_word_embeddings" in config:
        result.setdefault("tie_word_embeddings", config["tie_word_embeddings"])
    if alone := _ALONE.get(str(text.get("model_type"))):
        result |= {"model_type": alone[0], "architectures": [alone[1]]}
    if result.get("model_type") != text.get("model_type"):
        # For text, Qwen3-VL's three rotary axes hold the same position, which makes them the ordinary one.
        for key in (key for key in ("rope_parameters", "rope_scaling") if isinstance(result.get(key), dict)):
            result[key] = {name: value for name, value in result[key].items() if not name.startswith("mrope")}
    return result
