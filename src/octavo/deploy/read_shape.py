"""A model's sizes, from its config alone. A key is taken to mean the same in every architecture that has it."""

from dataclasses import replace

from octavo.checkpoint.folder import read_json_or_empty
from octavo.checkpoint.source import Source
from octavo.deploy import block_kinds, context_length, implied_sizes
from octavo.deploy.block_sizes import block_of, shared_parameters
from octavo.deploy.config_sizes import MAX_SIZE, Sizes
from octavo.deploy.shape import Heads, Recurrent, Shape
from octavo.errors import OctavoError
from octavo.families.known import for_planning

SENTENCE_CONFIG = "sentence_bert_config.json"


def read_shape(source: Source) -> Shape:
    if source.config.get("is_encoder_decoder"):
        raise OctavoError(
            f"{source.name} is an encoder-decoder, whose memory and kernels in an engine Octavo does not model. Use it "
            "without --gpu or a plan."
        )
    outer = Sizes(source.name, source.config)
    text = outer.part("text_config").config or source.config
    model_type = str(text.get("model_type") or source.config.get("model_type"))
    family = for_planning(model_type)
    if model_type in implied_sizes.UNGATED:
        family = replace(family, gated_mlp=False)
    sizes = implied_sizes.completed(model_type, Sizes(source.name, {**family.config_defaults, **text}))
    hidden = sizes.need("hidden_size")
    heads = 0 if sizes.config.get("attention_free") else sizes.need("num_attention_heads")
    dtypes = (part.get(key) for part in (source.config, text) for key in ("dtype", "torch_dtype"))
    kv, full_kv = _kv_heads(sizes, hidden, heads) if heads else (Heads(0, 0), Heads(0, 0))
    shape = Shape(
        model_type,
        family,
        known=bool(family.name),
        wrapped=text is not source.config,
        dtype=str(next(filter(None, dtypes), "float32")),
        contexts=context_length.read(sizes, family, _sentence_length(source)),
        hidden=hidden,
        vocabulary=sizes.need("vocab_size"),
        heads=heads,
        kv=kv,
        full_kv=full_kv,
        window=sizes.get("sliding_window") if sizes.config.get("use_sliding_window", True) else 0,
        chunk=sizes.get("attention_chunk_size"),
        recurrent=_recurrent(sizes, hidden),
        experts=sizes.get("num_experts"),
    )
    if (rank := sizes.get("kv_lora_rank")) and sizes.config.get("caches_latent", True):
        shape.latent = rank + sizes.get("qk_rope_head_dim")
    _add_blocks(sizes, shape)
    shape.unknown_cache = None if family.encoder else block_kinds.unknown_cache(sizes, shape)
    shape.known &= not shape.unknown_cache

    tied = source.config.get("tie_word_embeddings", sizes.config.get("tie_word_embeddings"))
    shape.tied = bool(tied or family.encoder)
    shape.divided += shape.vocabulary * hidden * (1 if shape.tied else 2) + shared_parameters(sizes, shape)
    shape.replicated += hidden + (sizes.get("max_position_embeddings") * hidden if family.encoder else 0)
    if isinstance(source.config.get("vision_config"), dict):
        shape.vision, shape.vision_heads = _vision(outer.part("vision_config"), hidden)
    if draft_layers := sizes.get("num_nextn_predict_layers"):
        block = block_of(sizes, shape, 0, ("full",), block_kinds.mlp_kind(sizes, -1), shares_kv=False)
        shape.draft, shape.draft_layers = draft_layers * block.parameters + 2 * hidden * hidden, draft_layers
        shape.draft_block = block.linears
    return shape


def _sentence_length(source: Source) -> int | None:
    length = read_json_or_empty(source.folder / SENTENCE_CONFIG).get("max_seq_length")
    return length if isinstance(length, int) and 1 < length <= MAX_SIZE else None


def _kv_heads(sizes: Sizes, hidden: int, heads: int) -> tuple[Heads, Heads]:
    """Those of the windowed layers, and those of full attention."""
    count = sizes.get("num_key_value_heads", 1 if sizes.config.get("multi_query") else heads)
    width = sizes.get("head_dim", max(hidden // heads, 1))
    values = 0 if sizes.get("kv_lora_rank") else sizes.get("v_head_dim")
    windowed = sizes.get("swa_num_key_value_heads", count), sizes.get("swa_head_dim", width)
    # Gemma 4 was published with `global_` keys. transformers saves them as overrides for each layer that differs.
    overrides = sizes.part("per_layer_config")
    first = overrides.part(next(iter(overrides.config), ""))
    count = sizes.get("num_global_key_value_heads", count) if sizes.config.get("attention_k_eq_v") else count
    full = first.get("num_key_value_heads", count), first.get("head_dim", sizes.get("global_head_dim", width))
    return Heads(*windowed, sizes.get("swa_v_head_dim", values)), Heads(*full, values)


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
    if sizes.get("mamba1_rank") or (sizes.get("mamba_num_heads") and block_kinds.listed_types(sizes)):
        return _mamba(sizes, hidden)
    if kernel := sizes.get("conv_L_cache"):
        return Recurrent("convolution", Heads(0, 0), Heads(hidden, 1), kernel)
    return None


def _mamba(sizes: Sizes, hidden: int) -> Recurrent:
    width, kernel = sizes.get("mamba_d_ssm") or sizes.get("expand", 2) * hidden, sizes.get("conv_kernel", 4)
    state_bytes = 4 if sizes.config.get("mamba_ssm_cache_dtype") == "float32" else 2
    if sizes.get("mamba1_rank"):
        return Recurrent("Mamba-1", Heads(0, sizes.need("ssm_state_size")), Heads(width, 1), kernel, state_bytes)
    count = sizes.get("mamba_num_heads")
    # Some configs leave the width of a head to be worked out.
    given = 0 if sizes.config.get("mamba_d_head") == "auto" else sizes.get("mamba_head_dim")
    keys = Heads(sizes.get("n_groups", 1), sizes.need("ssm_state_size"))
    return Recurrent("Mamba", keys, Heads(count, given or max(width // count, 1)), kernel, state_bytes)


def _add_blocks(sizes: Sizes, shape: Shape) -> None:
    kinds = block_kinds.of_blocks(sizes, shape)
    for index, (mixers, mlp) in enumerate(kinds):
        shares_kv = index >= len(kinds) - sizes.get("num_kv_shared_layers")
        block = block_of(sizes, shape, index, mixers, mlp, shares_kv)
        shape.linears += block.linears
        shape.blocks.append(block.linears)
        shape.divided += block.divided
        shape.replicated += block.replicated
        if block.indexer_bytes:
            shape.indexers[index] = block.indexer_bytes
        if not shares_kv and not shape.family.encoder:
            shape.cached += [(index, kind) for kind in mixers]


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
