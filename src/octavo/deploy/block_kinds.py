"""Which layers each block of a model has, and whether Octavo can tell what they cache."""

import re

from octavo.deploy.config_sizes import Sizes
from octavo.deploy.shape import CacheKind, Shape

Mixers = tuple[CacheKind, ...]

_INDEXED = "indexed_attention", "deepseek_sparse_attention"
# A model with such blocks has only one of attention, Mamba and MLP in each block.
_MLP_BLOCKS = {"mlp": "dense", "-": "dense", "moe": "sparse", "E": "sparse"}
# The entries of `layer_types`, and the characters of Nemotron-H's pattern.
_MIXERS: dict[str, Mixers] = {
    "sliding_attention": ("window",),
    "chunked_attention": ("chunk",),
    "hybrid": ("full", "state"),
    **dict.fromkeys(("full_attention", "attention", "*", *_INDEXED), ("full",)),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), ("state",)),
    **dict.fromkeys(_MLP_BLOCKS, ()),
}
# Keys that tell of a state, which count only if no state was read; and the same for a sparse indexer.
_STATE_KEYS = re.compile(
    r"mamba|ssm_|state_size|d_state|conv_kernel|conv1d|lru_width|^linear_(attn|num|key|value|head)|attn_type_list"
    r"|layer_group_size|^kda_|^cca_|rescale_every|lightning"
)
_INDEXER_KEYS = re.compile(r"^index(er)?_|sparse_attention|^sparse_(config|index)")
# Keys of compressed, shared or repeated attention, and of layers that differ in ways that are not read.
_OTHER_KEYS = re.compile(
    r"compress_ra|^swa_(kv_lora|qk_)|^ple_layer|^use_cla$|cross_attention|^block_(configs|types)$|^attn_layers$"
    r"|^attention_(types|layers)$|^[HL]_cycles$|(^|_)loops?(_|$)|^total_ut_steps$|^sliding_window_size$|^mem_len$"
)


def listed_types(sizes: Sizes) -> list[str]:
    lists = map(sizes.listed, ("layer_types", "layers_block_type", "hybrid_override_pattern"))
    return [str(entry) for entry in next(filter(None, lists), [])]


def of_blocks(sizes: Sizes, shape: Shape) -> list[tuple[Mixers, str | None]]:
    """For each block, the layers that mix its tokens, and the kind of its MLP."""
    listed = listed_types(sizes)
    count = sizes.get("num_hidden_layers", len(listed)) or sizes.need("num_hidden_layers")
    if not listed:
        return [((_unlisted(sizes, shape, index),), mlp_kind(sizes, index)) for index in range(count)]
    entries, one_each = (
        [listed[index % len(listed)] for index in range(count)],
        not _MLP_BLOCKS.keys().isdisjoint(listed),
    )
    return [
        (_listed(shape, entry), _MLP_BLOCKS.get(entry) if one_each else mlp_kind(sizes, index))
        for index, entry in enumerate(entries)
    ]


def unknown_cache(sizes: Sizes, shape: Shape) -> str | None:
    """The first thing in the config that may change the cache and that is not read, as a message would name it."""
    for entry in dict.fromkeys(listed_types(sizes)):
        kinds = _MIXERS.get(entry)
        if (
            kinds is None
            or ("state" in kinds and not shape.recurrent)
            or ("window" in kinds and "sliding_window" not in sizes.config)
            or (entry in _INDEXED and not shape.indexers)
        ):
            return f"the layer type {entry[:40]!r}"
    has_state, window = "state" in shape.layers, sizes.get("sliding_window")
    unread = [_OTHER_KEYS, *([] if has_state else [_STATE_KEYS]), *([] if shape.indexers else [_INDEXER_KEYS])]
    # Granite's hybrid class has its Mamba keys even where it lists only attention, and MiMo gives its window twice.
    idle = ("mamba",) * bool(shape.recurrent and listed_types(sizes)) + ("sliding_window_size",) * bool(window)
    keys = (key for key, value in sizes.config.items() if value and not key.startswith(idle))
    if key := next((key for key in keys if any(pattern.search(key) for pattern in unread)), None):
        return f"the key {key[:40]!r}"
    if shape.indexers and shape.layers.keys() != {"full"}:
        return "a sparse indexer beside other kinds of layers"
    return None


def _listed(shape: Shape, entry: str) -> Mixers:
    """The weights of a layer that is not described are counted as those of attention."""
    described = {"full": True, "window": shape.window, "chunk": shape.chunk, "state": shape.recurrent}
    kinds = _MIXERS.get(entry, ("full",))
    return kinds if all(described[kind] for kind in kinds) else ("full",)


def _unlisted(sizes: Sizes, shape: Shape, index: int) -> CacheKind:
    """In a config from before `layer_types`."""
    if shape.recurrent:
        # Kimi numbers its blocks from 1.
        full = index + 1 in sizes.part("linear_attn_config").listed("full_attn_layers")
        full |= index in sizes.listed("full_attn_idxs")
        full |= shape.recurrent.name == "DeltaNet" and (index + 1) % sizes.get("full_attention_interval", 4) == 0
        return "full" if full else "state"
    if isinstance(pattern := sizes.config.get("sliding_window_pattern"), str):  # EXAONE writes "LLLG".
        period = len(pattern)
    else:
        period = sizes.get("sliding_window_pattern", sizes.get("no_rope_layer_interval"))
    if index < sizes.get("max_window_layers") or (period and (index + 1) % period == 0):
        return "full"
    if sizes.of_block("hybrid_layer_pattern", index) == 0:
        return "full"
    return "window" if shape.window else "chunk" if shape.chunk else "full"


def mlp_kind(sizes: Sizes, index: int) -> str | None:
    """It is "dense", "sparse" or "both". An index of -1 stands for the draft head."""
    if (listed := sizes.of_block("mlp_layer_types", index)) in ("none", "both"):
        return None if listed == "none" else "both"
    dense = (
        not sizes.get("num_experts")
        or sizes.config.get("enable_moe_block") is False
        or 0 <= index < sizes.get("first_k_dense_replace")
        or (index + 1) % sizes.get("decoder_sparse_step", 1)
        or index in sizes.listed("mlp_only_layers")
        or listed == "dense"
        or sizes.of_block("moe_layer_freq", index) == 0
    )
    # Gemma 4 has its experts beside a dense MLP.
    return "dense" if dense else "both" if sizes.config.get("enable_moe_block") else "sparse"
