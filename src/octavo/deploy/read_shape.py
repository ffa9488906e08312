"""A model's sizes, from its config alone. A key is taken to mean the same in every architecture that has it."""

from octavo.checkpoint.source import Source
from octavo.deploy.block_sizes import block_of
from octavo.deploy.config_sizes import Sizes
from octavo.deploy.shape import CacheKind, Heads, Recurrent, Shape
from octavo.errors import OctavoError
from octavo.families.family import Family
from octavo.families.known import for_planning

# The entries of `layer_types`, and the characters of Nemotron-H's pattern.
_CACHE_KINDS: dict[str, CacheKind] = {
    "sliding_attention": "window",
    "chunked_attention": "chunk",
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention", "*"), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "state"),
}
# A model with such blocks has only one of attention, Mamba and MLP in each block.
_MLP_BLOCKS = {"mlp": "dense", "-": "dense", "moe": "sparse", "E": "sparse"}


def read_shape(source: Source) -> Shape:
    if source.config.get("is_encoder_decoder"):
        raise OctavoError(
            f"{source.name} is an encoder-decoder, whose memory and kernels in vLLM Octavo does not model. Use it "
            "without --gpu or a plan."
        )
    outer = Sizes(source.name, source.config)
    text = outer.part("text_config").config or source.config
    model_type = str(text.get("model_type") or source.config.get("model_type"))
    family = for_planning(model_type)
    sizes = Sizes(source.name, {**family.config_defaults, **text})
    hidden, heads = sizes.need("hidden_size"), sizes.need("num_attention_heads")
    dtypes = (part.get(key) for part in (source.config, text) for key in ("dtype", "torch_dtype"))
    kv_heads = sizes.get("num_key_value_heads", 1 if text.get("multi_query") else heads)
    kv = Heads(kv_heads, sizes.get("head_dim", max(hidden // heads, 1)))
    shape = Shape(
        model_type,
        family,
        known=bool(family.name),
        wrapped=text is not source.config,
        dtype=str(next(filter(None, dtypes), "float32")),
        context=_context(sizes, family),
        hidden=hidden,
        vocabulary=sizes.need("vocab_size"),
        heads=heads,
        kv=kv,
        full_kv=_full_kv(sizes, kv),
        window=sizes.get("sliding_window") if text.get("use_sliding_window", True) else 0,
        chunk=sizes.get("attention_chunk_size"),
        recurrent=_recurrent(sizes, hidden),
    )
    if rank := sizes.get("kv_lora_rank"):
        shape.latent = rank + sizes.get("qk_rope_head_dim")
    _add_blocks(sizes, shape)

    tied = source.config.get("tie_word_embeddings", sizes.config.get("tie_word_embeddings"))
    shape.tied = bool(tied or family.encoder)
    shape.divided += shape.vocabulary * hidden * (1 if shape.tied else 2)
    shape.replicated += hidden + (shape.context * hidden if family.encoder else 0)
    if isinstance(source.config.get("vision_config"), dict):
        shape.vision, shape.vision_heads = _vision(outer.part("vision_config"), hidden)
    if draft_layers := sizes.get("num_nextn_predict_layers"):
        block = block_of(sizes, shape, 0, "full", _mlp_kind(sizes, -1), shares_kv=False)
        shape.draft, shape.draft_layers = draft_layers * block.parameters + 2 * hidden * hidden, draft_layers
        shape.draft_block = block.linears
    return shape


def _context(sizes: Sizes, family: Family) -> int:
    """vLLM's default for --max-model-len."""
    rope = sizes.config.get("rope_parameters") or sizes.config.get("rope_scaling")
    rope = rope if isinstance(rope, dict) and family.rope_extends_context else {}
    kind, length = rope.get("rope_type") or rope.get("type"), sizes.get("max_position_embeddings", 2048)
    if kind in ("longrope", "su"):
        return sizes.get("original_max_position_embeddings", length)
    if kind in ("linear", "dynamic") and isinstance(factor := rope.get("factor"), int | float) and 1 < factor < 1e6:
        return int(length * factor)
    return length - family.reserved_positions


def _full_kv(sizes: Sizes, kv: Heads) -> Heads:
    """Gemma 4 was published with `global_` keys. transformers saves them as overrides for each layer that differs."""
    overrides = sizes.part("per_layer_config")
    first = overrides.part(next(iter(overrides.config), ""))
    count = sizes.get("num_global_key_value_heads", kv.count) if sizes.config.get("attention_k_eq_v") else kv.count
    return Heads(first.get("num_key_value_heads", count), first.get("head_dim", sizes.get("global_head_dim", kv.width)))


def _recurrent(sizes: Sizes, hidden: int) -> Recurrent | None:
    def heads(count: str, width: str) -> Heads:
        return Heads(sizes.need(count), sizes.need(width))

    if sizes.get("linear_num_value_heads"):
        keys, values = (heads(f"linear_num_{side}_heads", f"linear_{side}_head_dim") for side in ("key", "value"))
        state_bytes = 4 if sizes.config.get("mamba_ssm_dtype") == "float32" else 2
        return Recurrent("DeltaNet", keys, values, sizes.need("linear_conv_kernel_dim"), state_bytes)
    if (kda := sizes.part("linear_attn_config")).get("num_heads"):
        both = Heads(kda.need("num_heads"), kda.need("head_dim"))
        return Recurrent("KDA", both, both, kda.get("short_conv_kernel_size", 4))
    if sizes.get("mamba_num_heads") and _listed_types(sizes):
        count = sizes.get("mamba_num_heads")
        # Some configs leave the width to be worked out.
        width = 2 * hidden // count if sizes.config.get("mamba_d_head") == "auto" else sizes.need("mamba_head_dim")
        keys = Heads(sizes.get("n_groups", 1), sizes.need("ssm_state_size"))
        state_bytes = 4 if sizes.config.get("mamba_ssm_cache_dtype") == "float32" else 2
        return Recurrent("Mamba", keys, Heads(count, width), sizes.get("conv_kernel", 4), state_bytes)
    if kernel := sizes.get("conv_L_cache"):
        return Recurrent("convolution", Heads(0, 0), Heads(hidden, 1), kernel)
    return None


def _add_blocks(sizes: Sizes, shape: Shape) -> None:
    listed = _listed_types(sizes)
    count = sizes.get("num_hidden_layers", len(listed)) or sizes.need("num_hidden_layers")
    one_layer_each = any(entry in _MLP_BLOCKS for entry in listed)
    shape.known &= all(entry in _CACHE_KINDS or entry in _MLP_BLOCKS for entry in listed)
    for index in range(count):
        entry = listed[index % len(listed)] if listed else ""
        kind = None if entry in _MLP_BLOCKS else _cache_kind(sizes, shape, index, entry)
        mlp = _MLP_BLOCKS.get(entry) if one_layer_each else _mlp_kind(sizes, index)
        shares_kv = index >= count - sizes.get("num_kv_shared_layers")
        block = block_of(sizes, shape, index, kind, mlp, shares_kv)
        shape.linears += block.linears
        shape.blocks.append(block.linears)
        shape.divided += block.divided
        shape.replicated += block.replicated
        shape.indexer_bytes += block.indexer_bytes
        if kind and not shares_kv and not shape.family.encoder:
            shape.layers[kind] += 1


def _listed_types(sizes: Sizes) -> list[str]:
    lists = map(sizes.listed, ("layer_types", "layers_block_type", "hybrid_override_pattern"))
    return [str(entry) for entry in next(filter(None, lists), [])]


def _cache_kind(sizes: Sizes, shape: Shape, index: int, entry: str) -> CacheKind:
    """`entry` is the block's in `layer_types`, or empty in a config from before that key."""
    if entry:
        kind = _CACHE_KINDS.get(entry, "full")
        described = {"full": True, "window": shape.window, "chunk": shape.chunk, "state": shape.recurrent}
        return kind if described[kind] else "full"
    if shape.recurrent:
        # Kimi numbers its blocks from 1.
        full = index + 1 in sizes.part("linear_attn_config").listed("full_attn_layers")
        full |= index in sizes.listed("full_attn_idxs")
        full |= shape.recurrent.name == "DeltaNet" and (index + 1) % sizes.get("full_attention_interval", 4) == 0
        return "full" if full else "state"
    period = sizes.get("sliding_window_pattern", sizes.get("no_rope_layer_interval"))
    if index < sizes.get("max_window_layers") or (period and (index + 1) % period == 0):
        return "full"
    if sizes.of_block("hybrid_layer_pattern", index) == 0:
        return "full"
    return "window" if shape.window else "chunk" if shape.chunk else "full"


def _mlp_kind(sizes: Sizes, index: int) -> str:
    """An index of -1 stands for the draft head."""
    dense = (
        not sizes.get("num_experts")
        or sizes.config.get("enable_moe_block") is False
        or 0 <= index < sizes.get("first_k_dense_replace")
        or (index + 1) % sizes.get("decoder_sparse_step", 1)
        or index in sizes.listed("mlp_only_layers")
        or sizes.of_block("mlp_layer_types", index) == "dense"
        or sizes.of_block("moe_layer_freq", index) == 0
    )
    return "dense" if dense else "sparse"


def _vision(sizes: Sizes, text_width: int) -> tuple[int, int]:
    """The parameters and heads of a vision transformer with its projector."""
    width, depth = sizes.get("hidden_size", 768), sizes.get("depth", sizes.get("num_hidden_layers", 12))
    mlp_matrices = 3 if sizes.config.get("model_type") == "gemma4_vision" else 2
    blocks = depth * (4 * width * width + mlp_matrices * width * sizes.get("intermediate_size", 4 * width))
    merged = width * sizes.get("spatial_merge_size", 2 if sizes.listed("merge_kernel_size") else 0) ** 2
    patches = 3 * sizes.get("temporal_patch_size", 1) * sizes.get("patch_size") ** 2
    embeddings = width * (patches + sizes.get("num_position_embeddings", 2 * sizes.get("position_embedding_size")))
    # Qwen3-VL has one more projector for each block whose output goes to the language model.
    projectors = (1 + len(sizes.listed("deepstack_visual_indexes"))) * (
        merged * merged + (merged or width) * text_width
    )
    return blocks + embeddings + projectors, sizes.get("num_heads", sizes.get("num_attention_heads", 12))
