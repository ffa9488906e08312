"""A GGUF file's metadata as config.json. This needs no torch.

transformers' own conversion leaves out RoPE scaling, and lacks Granite and Mixtral.
"""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

from octavo.checkpoint.gguf_file import Gguf, Read
from octavo.errors import UnreadableError, damaged

Json = dict[str, Any]
# Gives the values of a small float32 tensor, or None if there is no such tensor.
Vector = Callable[[str], list[float] | None]

# By llama.cpp's name: the model type, and the start of its classes' names.
ARCHITECTURES = {
    "gemma2": ("gemma2", "Gemma2"),
    "gemma3": ("gemma3_text", "Gemma3"),
    "granite": ("granite", "Granite"),
    "granitemoe": ("granitemoe", "GraniteMoe"),
    "llama": ("llama", "Llama"),
    "phi3": ("phi3", "Phi3"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen2moe": ("qwen2_moe", "Qwen2Moe"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
    "qwen35": ("qwen3_5_text", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5Moe"),
}
# The tensors that become a part of the config.
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"

_KEYS = {
    "feed_forward_length": "intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_YARN_KEYS = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
_MAX_VECTOR, _MAX_BLOCKS = 4096, 10_000


def config(model: Gguf, readers: Mapping[str, Read], label: str) -> Json:
    """It has transformers 4's keys, which every engine reads. GGUF does not record the original's dtype."""
    if (name := model.metadata["general.architecture"]) not in ARCHITECTURES:
        raise UnreadableError(
            f"{label} has the architecture {str(name)[:40]!r}, and Octavo reads GGUF only for "
            f"{', '.join(ARCHITECTURES)}. Start from the model in the Hugging Face layout."
        )
    prefix, tensors = f"{name}.", model.tensors
    stated = {
        key.removeprefix(prefix): _plain(value) for key, value in model.metadata.items() if key.startswith(prefix)
    }
    experts = stated.get("expert_count")
    model_type, classes = ("mixtral", "Mixtral") if name == "llama" and experts else ARCHITECTURES[name]
    hidden, heads = int(stated["embedding_length"]), int(stated["attention.head_count"])
    if not 0 < (blocks := stated["block_count"] - stated.get("nextn_predict_layers", 0)) <= _MAX_BLOCKS:
        raise ValueError(f"its block_count is not between 1 and {_MAX_BLOCKS:,}")

    def vector(name: str) -> list[float] | None:
        if not (tensor := tensors.get(name)):
            return None
        if tensor.type != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_VECTOR:
            raise ValueError(f"{name} is not a short vector of float32")
        if len(data := readers[tensor.file](tensor.offset, tensor.nbytes)) < tensor.nbytes:
            raise damaged(label, f"it ends before the end of {name}")
        return [_plain(value) for (value,) in struct.iter_unpack("<f", data)]

    result = {
        "architectures": [f"{classes}ForCausalLM"],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": int(stated.get("attention.head_count_kv", heads)),
        "head_dim": int(stated.get("attention.key_length", hidden // heads)),
        "max_position_embeddings": int(stated["context_length"]),
        "rms_norm_eps": stated["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        **{key: stated[theirs] for theirs, key in _KEYS.items() if stated.get(theirs)},
    }
    result |= _rope(stated, result, vector)
    if experts and name.startswith("qwen"):
        result |= {"num_experts": experts, "norm_topk_prob": name != "qwen2moe"}
    elif experts:
        result["num_local_experts"] = experts
    if name.startswith("gemma"):
        result |= _gemma(name, stated, result)
    if name.startswith("qwen35"):
        result |= _qwen35(stated, model, result)
    if name == "phi3":
        result["sliding_window"] = stated.get("attention.sliding_window") or None
    return result


def _plain(value: Any) -> Any:
    """A float32 as the shortest decimal that stands for it, which is what the original's config had."""
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        raise ValueError(f"it holds the number {value}")
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((short for short in decimals if struct.pack("f", short) == struct.pack("f", value)), value)


def _rope(stated: Json, config: Json, vector: Vector) -> Json:
    theta, width = stated.get("rope.freq_base", 10_000.0), stated.get("rope.dimension_count", config["head_dim"])
    kind, factor = stated.get("rope.scaling.type", "linear"), stated.get("rope.scaling.factor")
    original = stated.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    keys: Json = {"rope_theta": theta}
    if width != config["head_dim"]:
        keys["partial_rotary_factor"] = width / config["head_dim"]
    if config["model_type"] == "phi3":
        keys["original_max_position_embeddings"] = original
    divisors, long, short = map(vector, ROPE_TENSORS)
    if divisors:
        keys["rope_scaling"] = _llama3(divisors, theta)
    elif long:
        keys["rope_scaling"] = {"type": "longrope", "long_factor": long, "short_factor": short}
    elif factor and kind == "linear":
        keys["rope_scaling"] = {"rope_type": kind, "factor": factor}
    elif factor and kind == "yarn":
        extra = {key: value for name, key in _YARN_KEYS.items() if (value := stated.get(f"rope.scaling.{name}"))}
        keys["rope_scaling"] = {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": original,
            **extra,
        }
    return keys


def _llama3(divisors: list[float], theta: float) -> Json:
    """The file has only what each frequency is divided by. These are the settings that give the same divisors."""
    factor, low, high = round(max(divisors), 4), 1.0, 4.0
    wavelengths = [2 * math.pi * theta ** (index / len(divisors)) for index in range(len(divisors))]

    def divisor(context: int, wavelength: float) -> float:
        smooth = min(1, max(0, (context / wavelength - low) / (high - low)))
        return 1 / ((1 - smooth) / factor + smooth)

    # A divisor between the extremes gives the original context away.
    solved = [
        round(wavelength * (low + (high - low) * (factor / value - 1) / (factor - 1)))
        for value, wavelength in zip(divisors, wavelengths, strict=True)
        if 1.001 < value < 0.999 * factor
    ]
    for context in (8192, *solved[:1]):
        pairs = zip(divisors, wavelengths, strict=True)
        if all(math.isclose(value, divisor(context, wavelength), rel_tol=1e-4) for value, wavelength in pairs):
            settings = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", **settings, "original_max_position_embeddings": context}
    raise UnreadableError(
        "rope_freqs.weight is not Llama 3's RoPE scaling, so no config can describe it. Start from the model in the "
        "Hugging Face layout."
    )


def _gemma(name: str, stated: Json, config: Json) -> Json:
    """llama.cpp knows the 27B models, whose queries have another scale, by their number of blocks."""
    blocks, window = config["num_hidden_layers"], stated.get("attention.sliding_window")
    is_27b = blocks == (46 if name == "gemma2" else 62)
    pattern = stated.get("attention.sliding_window_pattern", 2 if name == "gemma2" else 6) if window else 1
    slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(blocks)]
    keys = {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in slides],
    }
    return keys if name == "gemma2" else keys | {"rope_local_base_freq": stated.get("rope.freq_base_swa", 10_000.0)}


def _qwen35(stated: Json, model: Gguf, config: Json) -> Json:
    is_linear = (f"blk.{index}.ssm_a" in model.tensors for index in range(config["num_hidden_layers"]))
    axes = {"mrope_section": list(filter(None, stated["rope.dimension_sections"])), "mrope_interleaved": True}
    rope = {"rope_type": "default", **{key: config[key] for key in ("rope_theta", "partial_rotary_factor")}, **axes}
    return {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": stated["ssm.conv_kernel"],
        "linear_key_head_dim": stated["ssm.state_size"],
        "linear_num_key_heads": stated["ssm.group_count"],
        "linear_num_value_heads": stated["ssm.time_step_rank"],
        "linear_value_head_dim": stated["ssm.inner_size"] // stated["ssm.time_step_rank"],
        "rope_parameters": rope | config.pop("rope_scaling", {}),
    }
