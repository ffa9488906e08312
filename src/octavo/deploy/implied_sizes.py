"""What a model's class in transformers implies but its config does not say, under the keys that the others use."""

from collections.abc import Callable
from math import ceil
from typing import Any

from octavo.deploy.config_sizes import Sizes

Config = dict[str, Any]

# Their MLP has no gate.
UNGATED = {"apertus", "arcee", "gpt_bigcode", "gptj", "jais2", "mpt", "nemotron", "persimmon", "starcoder2"}
# Older configs leave tie_word_embeddings out where it is true.
_TIED = {
    *("bloom", "cohere", "cohere2", "cohere2_moe", "ernie4_5", "ernie4_5_moe", "falcon", "falcon_mamba", "gemma"),
    *("gemma2", "gemma3n_text", "gpt_bigcode", "granite_swa", "mamba", "minicpm3", "mpt", "opt", "smollm3"),
    *("starcoder2", "vaultgemma", "zamba", "zamba2"),
}
_DEFAULTS: dict[str, Config] = {
    **{name: {"sliding_window_pattern": 2} for name in ("gemma2", "gpt_oss", "vaultgemma")},
    **{name: {"sliding_window_pattern": 4} for name in ("cohere2", "cohere2_moe", "exaone4", "exaone_moe", "olmo3")},
    **{name: {"use_sliding_window": False} for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")},
    **{name: {"attn_output_gate": True} for name in ("afmoe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
    "hunyuan_v1_moe": {"num_shared_experts": 1},
}


def completed(model_type: str, sizes: Sizes) -> Sizes:
    defaults = {"tie_word_embeddings": model_type in _TIED} | _DEFAULTS.get(model_type, {})
    sizes = Sizes(sizes.name, defaults | sizes.config)
    translate = _TRANSLATIONS.get(model_type)
    return Sizes(sizes.name, sizes.config | translate(sizes)) if translate else sizes


def _indices(sizes: Sizes) -> range:
    return range(sizes.need("num_hidden_layers"))


def _mamba1(sizes: Sizes, rank_key: str = "mamba_dt_rank") -> Config:
    rank = (
        ceil(sizes.need("hidden_size") / 16) if sizes.config.get(rank_key, "auto") == "auto" else sizes.need(rank_key)
    )
    return {"mamba1_rank": rank, "ssm_state_size": sizes.get("state_size", sizes.get("ssm_state_size", 16))}


def _only_states() -> Config:
    return {"layer_types": ["mamba"], "mlp_layer_types": ["none"], "attention_free": True}


def _mamba(sizes: Sizes) -> Config:
    return _mamba1(sizes, "time_step_rank") | _only_states()


def _mamba2(sizes: Sizes) -> Config:
    heads = {"mamba_num_heads": sizes.get("num_heads", 128), "n_groups": sizes.get("n_groups", 8)}
    return heads | {"ssm_state_size": sizes.get("state_size", 128)} | _only_states()


def _jamba(sizes: Sizes) -> Config:
    def pattern(prefix: str, marked: str, other: str) -> list[str]:
        period, offset = sizes.need(f"{prefix}_layer_period"), sizes.get(f"{prefix}_layer_offset")
        return [marked if index % period == offset else other for index in _indices(sizes)]

    mlps = pattern("expert", "sparse", "dense") if sizes.get("num_experts") > 1 else ["dense"]
    return _mamba1(sizes) | {"layer_types": pattern("attn", "attention", "mamba"), "mlp_layer_types": mlps}


def _bamba(sizes: Sizes) -> Config:
    attending = sizes.listed("attn_layer_indices")
    return {"layer_types": ["attention" if index in attending else "mamba" for index in _indices(sizes)]}


def _zamba2(sizes: Sizes) -> Config:
    """Its hybrid blocks take turns to use a few shared blocks of attention and MLP, on inputs of twice the width."""
    return {
        "mamba_num_heads": sizes.need("n_mamba_heads"),
        "n_groups": sizes.get("mamba_ngroups", 1),
        "head_dim": 2 * sizes.need("hidden_size") // sizes.need("num_attention_heads"),
        "mlp_layer_types": ["none"],
        "num_mem_blocks": sizes.get("num_mem_blocks", 1),
    }


def _granite_hybrid(sizes: Sizes) -> Config:
    return {} if sizes.get("num_experts") else {"intermediate_size_mlp": sizes.get("shared_intermediate_size")}


def _falcon(sizes: Sizes) -> Config:
    """As in vLLM's `model_arch_config_convertor.py`, the newer decoder disregards multi_query."""
    if sizes.config.get("multi_query") and not sizes.config.get("new_decoder_architecture"):
        return {"num_key_value_heads": 1}
    return {"multi_query": False}


def _dbrx(sizes: Sizes) -> Config:
    attention, mlp = sizes.part("attn_config"), sizes.part("ffn_config")
    experts = {"num_experts": mlp.get("moe_num_experts", 4), "moe_intermediate_size": mlp.get("ffn_hidden_size", 3584)}
    return experts | {"num_key_value_heads": attention.get("kv_n_heads", 1)}


def _shared_indexers(sizes: Sizes) -> Config:
    """vLLM goes by these keys, and not by the `indexer_types` that transformers derives (`models/deepseek_v2.py`)."""
    pattern, period = sizes.listed("index_topk_pattern"), sizes.get("index_topk_freq", 1)
    offset = sizes.get("index_skip_topk_offset") if "index_skip_topk_offset" in sizes.config else 2

    def is_shared(index: int) -> bool:
        return pattern[index : index + 1] == ["S"] if pattern else max(index - offset + 1, 0) % period > 0

    return {"indexer_types": ["shared" if is_shared(index) else "full" for index in _indices(sizes)]}


def _kimi_linear(sizes: Sizes) -> Config:
    """transformers saves at the top level what the published config has in `linear_attn_config`."""
    if not (heads := sizes.get("linear_num_heads")):
        return {}
    kernel = sizes.get("linear_conv_kernel_dim", 4)
    return {
        "linear_attn_config": {
            "num_heads": heads,
            "head_dim": sizes.need("linear_head_dim"),
            "short_conv_kernel_size": kernel,
        }
    }


def _longcat(sizes: Sizes) -> Config:
    """A block has two layers of attention and two MLPs, and one set of experts beside them."""
    return {"num_hidden_layers": 2 * sizes.need("num_layers"), "mlp_layer_types": ["both", "dense"]}


def _mimo(sizes: Sizes) -> Config:
    return {"swa_num_key_value_heads": sizes.get("swa_num_key_value_heads", 2 * sizes.need("num_key_value_heads"))}


def _minicpm3(sizes: Sizes) -> Config:
    """vLLM caches its keys and values whole, with the values padded to the keys' width (`models/minicpm3.py`)."""
    heads, width = sizes.need("num_attention_heads"), sizes.get("qk_nope_head_dim", 64) + sizes.get("qk_rope_head_dim")
    values = sizes.get("v_head_dim", sizes.need("hidden_size") // heads)
    return {"caches_latent": False, "num_key_value_heads": heads, "head_dim": width, "v_head_dim": values}


_TRANSLATIONS: dict[str, Callable[[Sizes], Config]] = {
    "bamba": _bamba,
    "dbrx": _dbrx,
    "deepseek_v32": _shared_indexers,
    "falcon": _falcon,
    "falcon_h1": lambda _: {"layer_types": ["hybrid"]},
    "falcon_mamba": _mamba,
    "glm_moe_dsa": _shared_indexers,
    "granitemoehybrid": _granite_hybrid,
    "jamba": _jamba,
    "kimi_linear": _kimi_linear,
    "longcat_flash": _longcat,
    "mamba": _mamba,
    "mamba2": _mamba2,
    "mimo_v2_flash": _mimo,
    "minicpm3": _minicpm3,
    "zamba2": _zamba2,
}
