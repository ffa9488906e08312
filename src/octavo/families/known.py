"""The architectures that Octavo describes. Adding one takes one entry in `FAMILIES`."""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.families.family import Family, VllmGap

# A decoder whose blocks compute what Llama's or Qwen3's do.
_standard = partial(Family, fused_kernels=True)

_QWEN3 = _standard("Qwen3", tool_parser="hermes", reasoning_parser="qwen3", gguf_architecture="qwen3")
_QWEN3_5 = Family(
    "Qwen3.5",
    projector="merger.linear_fc2",
    fused_kernels=True,
    tool_parser="qwen3_coder",
    reasoning_parser="qwen3",
    vllm_gaps=(
        VllmGap("Qwen3.5 and 3.6", True, "0.16.0", "0.17.0"),
        VllmGap("Qwen3.5 and 3.6 without their vision wrapper", False, "0.26.0", "0.27.0"),
    ),
)
_MIXTRAL = _standard(
    "Mixtral",
    renames=((".mlp.", ".block_sparse_moe."), (".gate_proj.", ".w1."), (".down_proj.", ".w2."), (".up_proj.", ".w3.")),
    tool_parser="mistral",
    gguf_architecture="llama",
)
_GEMMA3 = _standard(
    "Gemma 3",
    overflows_float16=True,
    rope_extends_context=False,
    config_defaults={
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
)
_BERT = Family("BERT", encoder=True, gated_mlp=False)

# By the `model_type` of the language model, which in a vision wrapper is that of its `text_config`.
FAMILIES = {
    "llama": _standard("Llama", tool_parser="llama3_json", gguf_architecture="llama"),
    "mistral": _standard("Mistral", tool_parser="mistral", gguf_architecture="llama"),
    "qwen2": _standard("Qwen2", tool_parser="hermes", gguf_architecture="qwen2"),
    "qwen3": replace(_QWEN3, instructed_queries=True),
    "granite": _standard("Granite", tool_parser="granite", gguf_architecture="granite"),
    "gemma3_text": _GEMMA3,
    "phi3": _standard("Phi-3"),
    "mixtral": _MIXTRAL,
    "qwen2_moe": _standard("Qwen2-MoE", tool_parser="hermes", gguf_architecture="qwen2moe"),
    "qwen3_moe": replace(_QWEN3, name="Qwen3-MoE", gguf_architecture="qwen3moe"),
    "granitemoe": _standard("GraniteMoE", tool_parser="granite", gguf_architecture="granitemoe"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="Qwen3.5-MoE"),
    "bert": _BERT,
    "xlm-roberta": replace(_BERT, name="XLM-RoBERTa", reserved_positions=2),
}

# Architectures without a `Family`, of which a few facts are known.
# Their linear layers are transformers' Conv1D, which stores its weight as [K, N].
CONV1D_TYPES = "gpt2", "openai-gpt", "imagegpt"
# How the model types start whose loaders in vLLM 0.32 have no names for one expert's gate, up and down layers.
STACKED_IN_VLLM = "aria", "dbrx", "gpt_oss", "inkling"
# vLLM 0.32 builds their attention without the quantization config, so it stops on the scales of a KV cache.
NO_CACHE_SCALES_IN_VLLM = "jamba", "lfm2", "lfm2_moe", "zamba2"
# Those to which vLLM 0.32 gives the quantization config for their embedding, and for their head.
EMBEDDING_IN_VLLM = {
    *("llama", "mistral", "phi3", "llama4_text", "glm4", "granite", "granitemoeshared", "gemma3_text", "gemma4_text"),
    *("qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text", "olmoe", "stablelm", "apertus"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "minimax_m2", "nemotron_h", "exaone4"),
}
HEAD_IN_VLLM = EMBEDDING_IN_VLLM | {
    *("mixtral", "granitemoe", "granitemoehybrid", "qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "lfm2", "lfm2_moe"),
    *("falcon", "nemotron"),
}
# vLLM 0.32 reorders the rows of their q_proj and k_proj as it loads them.
REORDERED_IN_VLLM = ("llama4_text",)
# The wrappers whose towers vLLM 0.32 leaves in float, given the names that the fp8 format lists.
FP8_TOWERS_IN_VLLM = {
    *("gemma3", "gemma4", "idefics3", "llama4", "llava", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
}
# Those whose loaders in SGLang 0.5.23 take the fp8 format according to their source: with KV scales, and without.
CACHE_SCALES_IN_SGLANG = {"llama", "mistral", "gemma3_text"}
FP8_IN_SGLANG = CACHE_SCALES_IN_SGLANG | {
    *("granite", "mixtral", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "minimax_m2"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl_text", "qwen3_5_text", "qwen3_5_moe_text"),
}
# vLLM refuses float16 for these language models (`_FLOAT16_NOT_SUPPORTED_MODELS` in its config/model.py).
REFUSE_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4", "plamo2", "shieldgemma2"}
# vLLM has no class for them, and cannot run transformers' own either.
NOT_IN_VLLM = "distilbert", "mpnet"

_UNKNOWN = Family(name="")
_UNGATED = replace(_UNKNOWN, gated_mlp=False)


def _recent(name: str, *model_types: str, **facts: Any) -> dict[str, Family]:
    """A family that only plans need described, and that was looked up only in the tested release of vLLM."""
    return dict.fromkeys(model_types, replace(_UNKNOWN, name=name, vllm_history=False, **facts))


_LFM2_DEFAULTS = {"tie_word_embeddings": True, "conv_L_cache": 3}
_PARTLY_KNOWN = {
    **_recent("DeepSeek", "deepseek_v2", "deepseek_v3", "deepseek_v32"),
    **_recent("GLM", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    **_recent("Kimi K2", "kimi_k2"),
    **_recent("Kimi Linear", "kimi_linear", missing_on_cpu="delta attention (KDA)"),
    **_recent("MiniMax-M2", "minimax_m2", missing_on_cpu="router that takes a sigmoid without groups"),
    **_recent("gpt-oss", "gpt_oss", loads_fp8=False),
    **_recent("Gemma 4", "gemma4_text", overflows_float16=True, config_defaults={"tie_word_embeddings": True}),
    **_recent("Llama 4", "llama4_text", config_defaults={"n_shared_experts": 1, "no_rope_layer_interval": 4}),
    **_recent("Nemotron-H", "nemotron_h", gated_mlp=False, config_defaults={"mamba_ssm_cache_dtype": "float32"}),
    **_recent("Qwen3-Next", "qwen3_next", tool_parser="hermes", config_defaults={"mtp_num_hidden_layers": 1}),
    **_recent("Qwen3-VL", "qwen3_vl_text", "qwen3_vl_moe_text", tool_parser="hermes"),
    **_recent("LFM2", "lfm2", config_defaults={**_LFM2_DEFAULTS, "block_auto_adjust_ff_dim": True}),
    **_recent("LFM2-MoE", "lfm2_moe", config_defaults=_LFM2_DEFAULTS),
    "roberta": FAMILIES["xlm-roberta"],
    "gpt2": replace(_UNGATED, config_defaults={"tie_word_embeddings": True}),
    **dict.fromkeys(("gpt_neox", "opt", "bloom", "falcon", "phi"), _UNGATED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), replace(_UNKNOWN, vllm_gaps=_QWEN3_5.vllm_gaps)),
}


def for_planning(model_type: str) -> Family:
    """The facts that a deployment plan needs, for any architecture. If it is not described, `name` is empty."""
    if family := FAMILIES.get(model_type) or _PARTLY_KNOWN.get(model_type):
        return family
    return replace(_UNKNOWN, overflows_float16=model_type.startswith("gemma") or model_type in REFUSE_FLOAT16)
