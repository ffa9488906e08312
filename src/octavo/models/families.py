"""Each architecture, described once. Module names are relative to a block."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """Scaling an output channel of `source` scales the matching input of every reader, and changes nothing else."""

    source: str
    readers: tuple[str, ...]
    # The source makes value heads, each of which several of the reader's heads may share.
    by_head: bool = False


@dataclass(frozen=True)
class Family:
    name: str
    sites: tuple[Site, ...]


_LLAMA_SITES = (
    Site("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
    Site("self_attn.v_proj", ("self_attn.o_proj",), by_head=True),
    Site("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
    Site("mlp.up_proj", ("mlp.down_proj",)),
)

# By `model_type`.
FAMILIES = {
    "llama": Family("Llama", _LLAMA_SITES),
    "mistral": Family("Mistral", _LLAMA_SITES),
    "qwen2": Family("Qwen2", _LLAMA_SITES),
    "qwen3": Family("Qwen3", _LLAMA_SITES),
    "granite": Family("Granite", _LLAMA_SITES),
}

# Siblings that vLLM joins into one layer, which then has one scheme. The names mean the same in every architecture.
FUSED = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
)

# Routers and the gates of state-space layers: tiny, sensitive, and built as float by engines whatever the config says.
ALWAYS_FLOAT = {"gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "dt_proj", "x_proj"}
