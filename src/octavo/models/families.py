"""Each architecture, described once. Module names are relative to a block, and `*` stands for an expert's number."""

import re
from dataclasses import dataclass, replace

from torch import nn


@dataclass(frozen=True)
class Site:
    """Scaling an output channel of `source` scales the matching input of every reader, and changes nothing else.

    Where the source is a fused layer with more outputs than the readers take, they take its last ones.
    """

    source: str
    readers: tuple[str, ...]
    # Readers that always stay float, such as a router. Each sees every token.
    gates: tuple[str, ...] = ()
    # Several of the reader's heads may share one head of the source.
    by_head: bool = False
    # The source is a norm whose gain is one plus its weight.
    zero_centred: bool = False


@dataclass(frozen=True)
class Family:
    name: str
    sites: tuple[Site, ...]
    # Replacements that turn transformers' own names into the ones that vLLM loads.
    renames: tuple[tuple[str, str], ...] = ()


def _gated_mlp(name: str) -> Site:
    return Site(f"{name}.up_proj", (f"{name}.down_proj",))


def _inputs(*mlps: str) -> tuple[str, ...]:
    return tuple(f"{mlp}.{leaf}" for mlp in mlps for leaf in ("gate_proj", "up_proj"))


_QKV = Site("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
_VALUES = Site("self_attn.v_proj", ("self_attn.o_proj",), by_head=True)
_DENSE = (_QKV, _VALUES, Site("post_attention_layernorm", _inputs("mlp")), _gated_mlp("mlp"))

# Some of these models have dense blocks among the sparse ones, and some a shared expert.
_MLPS = "mlp", "mlp.experts.*", "mlp.shared_expert"
_ROUTED = Site("post_attention_layernorm", _inputs(*_MLPS), gates=("mlp.gate", "mlp.shared_expert_gate"))
_SPARSE = (_QKV, _VALUES, _ROUTED, *map(_gated_mlp, _MLPS))

_GRANITE_EXPERTS = "block_sparse_moe.experts.*"
_GRANITE_SPARSE = (
    _QKV,
    _VALUES,
    Site("post_attention_layernorm", _inputs(_GRANITE_EXPERTS), gates=("block_sparse_moe.router",)),
    _gated_mlp(_GRANITE_EXPERTS),
)

# The attention's output gate multiplies channel by channel, so it does not stand between values and output.
_HYBRID = (
    Site(
        "input_layernorm",
        (*_QKV.readers, "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
        gates=("linear_attn.in_proj_a", "linear_attn.in_proj_b"),
        zero_centred=True,
    ),
    _VALUES,
    Site("linear_attn.norm", ("linear_attn.out_proj",), by_head=True),
    replace(_ROUTED, zero_centred=True),
    *map(_gated_mlp, _MLPS),
)

_GEMMA3 = (
    replace(_QKV, zero_centred=True),
    _VALUES,
    Site("pre_feedforward_layernorm", _inputs("mlp"), zero_centred=True),
    _gated_mlp("mlp"),
)

_PHI3 = (
    Site("input_layernorm", ("self_attn.qkv_proj",)),
    Site("self_attn.qkv_proj", ("self_attn.o_proj",), by_head=True),
    Site("post_attention_layernorm", ("mlp.gate_up_proj",)),
    Site("mlp.gate_up_proj", ("mlp.down_proj",)),
)

# An encoder's norms feed the residual stream too, and its MLP has no gate, so neither can take a scale.
_ENCODER = (Site("attention.self.value", ("attention.output.dense",)),)

_MIXTRAL_NAMES = (
    (".mlp.", ".block_sparse_moe."),
    (".gate_proj.", ".w1."),
    (".down_proj.", ".w2."),
    (".up_proj.", ".w3."),
)

# By the `model_type` of the language model, which in a vision wrapper is that of its `text_config`.
FAMILIES = {
    "llama": Family("Llama", _DENSE),
    "mistral": Family("Mistral", _DENSE),
    "qwen2": Family("Qwen2", _DENSE),
    "qwen3": Family("Qwen3", _DENSE),
    "granite": Family("Granite", _DENSE),
    "gemma3_text": Family("Gemma 3", _GEMMA3),
    "phi3": Family("Phi-3", _PHI3),
    "mixtral": Family("Mixtral", _SPARSE, _MIXTRAL_NAMES),
    "qwen3_moe": Family("Qwen3-MoE", _SPARSE),
    "granitemoe": Family("GraniteMoE", _GRANITE_SPARSE),
    "qwen3_5_text": Family("Qwen3.5", _HYBRID),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", _HYBRID),
    "bert": Family("BERT", _ENCODER),
    "xlm-roberta": Family("XLM-RoBERTa", _ENCODER),
}

# Siblings that vLLM joins into one layer, which then has one scheme. The names mean the same in every architecture.
FUSED = (
    {"q_proj", "k_proj", "v_proj"},
    {"query", "key", "value"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
)

# Routers and the gates of state-space layers: tiny, sensitive, and built as float by engines whatever the config says.
ALWAYS_FLOAT = {"gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "dt_proj", "x_proj"}


def sites_in(family: Family, block: nn.Module) -> list[Site]:
    """The family's sites as this block has them: experts spelled out, and absent modules dropped."""
    modules = dict(block.named_modules())
    numbers = sorted({found[1] for name in modules if (found := re.search(r"experts\.(\d+)$", name))}, key=int) or [""]

    def present(patterns: tuple[str, ...], experts: list[str]) -> tuple[str, ...]:
        names = (pattern.replace("*", number) for number in experts for pattern in patterns)
        return tuple(dict.fromkeys(name for name in names if name in modules))

    sites = []
    for site in family.sites:
        for experts in [[number] for number in numbers] if "*" in site.source else [numbers]:
            source, readers = present((site.source,), experts), present(site.readers, experts)
            if source and readers:
                sites.append(replace(site, source=source[0], readers=readers, gates=present(site.gates, experts)))
    return sites
