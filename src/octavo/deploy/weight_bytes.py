"""The memory that a model's weights take, in all and on each device."""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from octavo.deploy import parallel
from octavo.deploy.declared_layers import Foreign, Storage
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import Linear, Shape
from octavo.deploy.target import Target
from octavo.deploy.vllm.capacity import Options
from octavo.scheme import W8A16

# vLLM builds both tables of most other models on every stage of a pipeline, until `_EMBEDDING_ONCE_SINCE`.
_EMBEDDING_ONCE = {
    *("llama", "mistral", "phi3", "qwen2", "qwen3", "granite", "falcon_h1", "glm4_moe", "glm4_moe_lite"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2", "minimax_m2"),
}
_EMBEDDING_ONCE_SINCE = "0.35.0"
_EMBEDDING_ALWAYS = {"gemma2", "gemma4_text", "granitemoe", "lfm2", "mixtral"}
_HEAD_ONCE = {"qwen3_5_text", "qwen3_5_moe_text", "lfm2"}  # in every release


@dataclass(frozen=True)
class _Parts:
    """Bytes, with floats in the dtype that is served."""

    linears: Counter[Linear]  # of all the blocks' layers of each kind
    head: int
    embedding: int
    shares_table: bool
    divided: int  # the rest of the language model, but for the small tensors that every device has
    replicated: int
    vision: int
    draft: int
    draft_experts: int  # a part of `draft`


def total(model: ModelInfo, options: Options) -> int:
    parts = _parts(model, options, float_bytes=2)
    tables = parts.embedding + (0 if parts.shares_table else parts.head)
    return parts.linears.total() + tables + parts.divided + parts.replicated + parts.vision + parts.draft


def by_stage(model: ModelInfo, target: Target, options: Options) -> list[int]:
    """Bytes on one device of each stage of the pipeline."""
    shape, parts = model.shape, _parts(model, options, float_bytes(model, target))
    sizes = []
    for stage, blocks in enumerate(parallel.stages(shape, target)):
        is_last, share = stage == target.pp - 1, len(blocks) / len(shape.blocks)
        counts = sum((shape.blocks[index] for index in blocks), Counter[Linear]()) if target.pp > 1 else shape.linears
        size = share * parts.replicated
        for layer, stored in parts.linears.items():
            in_stage = counts[layer] / shape.linears[layer] if layer in shape.linears else share
            size += stored * in_stage * _device_share(layer, shape, target)
        divided = share * parts.divided + parts.vision  # Every stage builds the vision tower.
        if stage == 0 or not _embeds_once(shape, target) or (is_last and (parts.shares_table or options.mtp)):
            divided += parts.embedding
        if not parts.shares_table and (is_last or not (_embeds_once(shape, target) or shape.model_type in _HEAD_ONCE)):
            divided += parts.head
        if is_last:
            divided += parts.draft - parts.draft_experts
            size += parts.draft_experts * parallel.expert_share(shape, target)
        sizes.append(round(size + divided / target.tp))
    return sizes


def float_bytes(model: ModelInfo, target: Target) -> int:
    """Of one float as it is served. Where a card lacks bfloat16, vLLM runs some models in float32."""
    return 4 if target.engine == "vllm" and model.served_dtype(target) == "float32" else 2


def _embeds_once(shape: Shape, target: Target) -> bool:
    if target.engine == "sglang" or shape.model_type in _EMBEDDING_ONCE:
        return True
    return target.since(_EMBEDDING_ONCE_SINCE) and shape.model_type not in _EMBEDDING_ALWAYS


def _device_share(layer: Linear, shape: Shape, target: Target) -> float:
    if layer.routed:
        return parallel.expert_share(shape, target)
    # With fewer KV heads than devices, each device has a copy of one (`QKVParallelLinear`).
    copies = max(target.tp - shape.kv.count, 0) * shape.kv.pair if layer.name == "qkv_proj" else 0
    return 1 if layer.replicated else (1 + copies / layer.n) / target.tp


def _parts(model: ModelInfo, options: Options, float_bytes: int) -> _Parts:
    shape, sizes, widening = model.shape, model.sizes, float_bytes // 2
    stored, served = Counter[Linear](), Counter[Linear]()
    for (layer, storage), count in (*model.layers.items(), *model.foreign.items()):
        stored[layer] += _bytes(layer, storage) * count
        served[layer] += _bytes(layer, storage) * count * (1 if storage else widening)
    table = 2 * shape.vocabulary * shape.hidden
    # vLLM cannot share a quantized table, so a tied pair becomes two.
    shares_table = shape.tied and not any(layer.is_table for layer in stored)
    head, embedding = (served.pop(layer, table * widening) for layer in shape.tables)
    draft_layers = {
        layer: shape.draft_layers * count * _bytes(layer, model.draft) for layer, count in shape.draft_block.items()
    }
    if sizes:
        float_tables = 1 if shares_table else sum(layer not in stored for layer in shape.tables)
        divided = sizes["language"] - 2 * shape.replicated - stored.total() - float_tables * table
        vision, draft = sizes["vision"], sizes["draft"]
    else:
        divided, vision = 2 * shape.divided - table * (1 if shape.tied else 2), 2 * shape.vision
        in_float = shape.draft_layers * sum(count * _bytes(layer, None) for layer, count in shape.draft_block.items())
        draft = 2 * shape.draft - in_float + sum(draft_layers.values())
    draft = draft if options.mtp else 0
    return _Parts(
        served,
        head,
        embedding,
        shares_table,
        divided=divided * widening,
        replicated=shape.replicated * float_bytes,
        vision=vision * widening if options.vision else 0,
        draft=draft,
        draft_experts=min(draft, sum(size for layer, size in draft_layers.items() if layer.routed)),
    )


def _bytes(layer: Linear, storage: Storage) -> int:
    if storage is None:
        return 2 * layer.n * layer.k
    groups = ceil(layer.k / (storage.group_size or layer.k))
    if isinstance(storage, Foreign):
        return ceil(layer.n * (layer.k * storage.bits + groups * storage.group_bits) / 8)
    scales = 1 if storage.per_tensor else ceil(layer.n / (storage.block_rows or 1)) * groups
    return layer.n * layer.k + scales * (1 if storage.microscaled else 2 if storage.base == W8A16 else 4)
