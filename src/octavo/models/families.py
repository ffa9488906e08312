"""Each architecture, described once. Module names are relative to a block, and `*` stands for an expert's number."""

import re
from dataclasses import dataclass, replace
from typing import cast

from torch import nn


@dataclass(frozen=True)
class Site:
    """Scaling an output channel of `source` scales the matching input of every reader, and changes nothing else.

    Where the source is a fused layer with more outputs than the readers take, they take its last ones. Without a
    source, the readers still share an input, but nothing can take a scale for it.
    """

    source: str
    readers: tuple[str, ...]
    # Readers that always stay float, such as a router. Each sees every token.
    gates: tuple[str, ...] = ()
    # Several of the reader's heads may share one head of the source.
    by_head: bool = False
    # The source is a norm whose gain is one plus its weight.
    zero_centred: bool = False
    # The source is a norm of the residual stream. The readers of every other site write to that stream.
    residual: bool = False


@dataclass(frozen=True)
class Family:
    name: str
    sites: tuple[Site, ...]
    # Replacements that turn transformers' own names into the ones that vLLM loads.
    renames: tuple[tuple[str, str], ...] = ()
    # Why the residual stream cannot be rotated, and why the value heads cannot.
    no_r1: str = ""
    no_r2: str = ""
    # Attention is projections, perhaps norms of the heads, the rotary embedding, softmax and `o_proj`, and no more.
    plain_attention: bool = True


def _gated_mlp(name: str) -> Site:
    return Site(f"{name}.up_proj", (f"{name}.down_proj",))


def _inputs(*mlps: str) -> tuple[str, ...]:
    return tuple(f"{mlp}.{leaf}" for mlp in mlps for leaf in ("gate_proj", "up_proj"))


_QKV = Site("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), residual=True)
_VALUES = Site("self_attn.v_proj", ("self_attn.o_proj",), by_head=True)
_MLP = Site("post_attention_layernorm", _inputs("mlp"), residual=True)
_DENSE = (_QKV, _VALUES, _MLP, _gated_mlp("mlp"))

# Some of these models have dense blocks among the sparse ones, and some a shared expert.
_MLPS = "mlp", "mlp.experts.*", "mlp.shared_expert"
_ROUTED = replace(_MLP, readers=_inputs(*_MLPS), gates=("mlp.gate", "mlp.shared_expert_gate"))
_SPARSE = (_QKV, _VALUES, _ROUTED, *map(_gated_mlp, _MLPS))

_GRANITE_EXPERTS = "block_sparse_moe.experts.*"
_GRANITE_SPARSE = (
    _QKV,
    _VALUES,
    replace(_MLP, readers=_inputs(_GRANITE_EXPERTS), gates=("block_sparse_moe.router",)),
    _gated_mlp(_GRANITE_EXPERTS),
)

# The attention's output gate multiplies channel by channel, so it does not stand between values and output.
_HYBRID = (
    replace(
        _QKV,
        readers=(*_QKV.readers, "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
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
    replace(_MLP, source="pre_feedforward_layernorm", zero_centred=True),
    _gated_mlp("mlp"),
)

_PHI3 = (
    replace(_QKV, readers=("self_attn.qkv_proj",)),
    Site("self_attn.qkv_proj", ("self_attn.o_proj",), by_head=True),
    replace(_MLP, readers=("mlp.gate_up_proj",)),
    Site("mlp.gate_up_proj", ("mlp.down_proj",)),
)

# An encoder's norms feed the residual stream too, and its MLP has no gate, so neither can take a scale.
_ENCODER = (
    Site("", tuple(f"attention.self.{leaf}" for leaf in ("query", "key", "value"))),
    Site("attention.self.value", ("attention.output.dense",), by_head=True),
    Site("", ("intermediate.dense",)),
    Site("", ("output.dense",)),
)

_LATE_NORMS = "its norms follow the layers that write to the residual stream"
_OUTPUT_GATE = "a gate stands between its values and their output layer"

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
    "gemma3_text": Family("Gemma 3", _GEMMA3, no_r1=_LATE_NORMS),
    "phi3": Family("Phi-3", _PHI3),
    "mixtral": Family("Mixtral", _SPARSE, _MIXTRAL_NAMES),
    "qwen2_moe": Family("Qwen2-MoE", _SPARSE),
    "qwen3_moe": Family("Qwen3-MoE", _SPARSE),
    "granitemoe": Family("GraniteMoE", _GRANITE_SPARSE),
    "qwen3_5_text": Family("Qwen3.5", _HYBRID, no_r2=_OUTPUT_GATE, plain_attention=False),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", _HYBRID, no_r2=_OUTPUT_GATE, plain_attention=False),
    "bert": Family("BERT", _ENCODER, no_r1=_LATE_NORMS, plain_attention=False),
    "xlm-roberta": Family("XLM-RoBERTa", _ENCODER, no_r1=_LATE_NORMS, plain_attention=False),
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

# The module that writes to the KV cache, in the blocks that have one.
ATTENTION = "self_attn"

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


def value_heads(block: nn.Module, site: Site) -> tuple[int, int]:
    """For a site whose source makes values: a head's width, and how many of the reader's heads share each."""
    attention = block.get_submodule(site.source.rpartition(".")[0])
    width = getattr(attention, "head_dim", None) or attention.attention_head_size
    return cast(int, width), getattr(attention, "num_key_value_groups", 1)


def fused_group(name: str) -> str:
    """A name that layers share if engines make one layer of them. All the routed experts of a block are one."""
    if experts := re.match(r".*experts(?=\.\d+\.)", name):
        return experts[0]
    parent, _, leaf = name.rpartition(".")
    return next((f"{parent}.{min(group)}" for group in FUSED if leaf in group), name)


def is_routed(name: str) -> bool:
    """Whether a layer belongs to an expert that sees only some tokens."""
    return fused_group(name).endswith("experts")
