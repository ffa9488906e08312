"""The layers outside the decoder blocks that can be quantized: the head, the embedding and the MTP layers.

No calibration reaches them, so they are rounded to nearest.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from torch import nn

from octavo.checkpoint.views import Quantized
from octavo.families.layer_names import draft_head
from octavo.formats.format import Format, Table, fitted
from octavo.formats.layout import Layer
from octavo.manifest import Skipped
from octavo.models.model import Model, is_tied, untied, unused
from octavo.scheme import W8A16, Scheme
from octavo.util.files import format_size

# One scale for a whole row of the head costs too much quality. These are sizes that engines' kernels take.
TABLE_GROUP_SIZES = 64, 32
TABLES: tuple[Table, ...] = "head", "embeddings"


def tables(model: Model, format: Format, include: Collection[str]) -> tuple[Model, list[Table], list[Skipped]]:
    """The tables to quantize, and the included ones that cannot be. The model is untied if they need that."""
    if format.embedding_scheme:
        return model, [table for table in TABLES if _module(model, table)], []
    obstacles = {table: _obstacle(model, format, table) for table in TABLES if table in include}
    if is_tied(model) and obstacles.get("head") and obstacles.get("embeddings") is None and "embeddings" in include:
        obstacles["embeddings"] = f"it is tied to the head, and {obstacles['head']}"
    chosen = [table for table, obstacle in obstacles.items() if not obstacle]
    if chosen and is_tied(model) and not (format.ties_tables and len(chosen) == len(TABLES)):
        model = untied(model)
    return model, chosen, [Skipped(f"--include {table}", [], why) for table, why in obstacles.items() if why]


def untying_note(model: Model, chosen: list[Table]) -> str:
    size = format_size(model.stored(f"{model.embedding}.weight").nbytes // 2)
    if len(chosen) == len(TABLES):
        return (
            f"The head is untied from the embedding, because vLLM cannot share a quantized one. The two take about as "
            f"much as the float one did. Formats that keep the tie, such as torchao and gguf, save {size}."
        )
    return f"The head is untied from the embedding, and only one of them is quantized, which adds {size}."


def _module(model: Model, table: Table) -> str | None:
    return model.head if table == "head" else model.embedding


def _obstacle(model: Model, format: Format, table: Table) -> str | None:
    if not (module := _module(model, table)):
        return "this model has no head for the vocabulary"
    if model.tensors_only or model.is_seq2seq:
        return "Octavo does that only for the decoder-only models that it can run"
    layer, weight = model.skeleton.get_submodule(module), f"{module}.weight"
    if weight in model.converted or not (isinstance(layer, nn.Embedding) or type(layer) is nn.Linear):
        return "it is not a plain table of weights"
    if (width := model.stored(weight).shape[1]) % min(TABLE_GROUP_SIZES):
        return f"groups of {min(TABLE_GROUP_SIZES)} do not divide its width of {width}"
    return format.table_obstacle(model, table)


def table_layers(model: Model, format: Format, chosen: Iterable[Table], ignored: Collection[str]) -> list[Layer]:
    """If the two are tied, they are one layer, and ignoring either ignores both."""
    keys = {module: model.stored_as[f"{module}.weight"] for table in chosen if (module := _module(model, table))}
    ignored_keys = {key for module, key in keys.items() if module in ignored}
    layers = {}
    for module, key in keys.items():
        rows, columns = model.store[key].shape
        scheme = fitted(format, format.embedding_scheme or _table_scheme(columns), columns)
        if key not in ignored_keys and scheme:
            dtype = format.scale_dtype or model.dtype
            layers[key] = Layer(module, key.removesuffix(".weight"), (rows, columns), dtype, False, scheme)
    return [layers[key] for key in sorted(layers)]


def _table_scheme(width: int) -> Scheme:
    return replace(W8A16, group_size=next(size for size in TABLE_GROUP_SIZES if width % size == 0))


def draft_obstacle(model: Model, format: Format, in_blocks: Iterable[Layer]) -> str | None:
    if not draft_layers(model, in_blocks):
        return "this model has no MTP layers that are like its own blocks"
    return None if format.holds_draft else f"{format.name} has no way to describe them to an engine"


def draft_layers(model: Model, in_blocks: Iterable[Layer]) -> list[Layer]:
    """The MTP layers that have a quantized twin in the model's own blocks. Engines build the rest of them in float."""
    twins = {_within_block(layer.stored): layer for layer in in_blocks}
    layers = []
    for key in unused(model):
        name, shape = key.removesuffix(".weight"), model.store[key].shape
        twin = twins.get(_within_block(name))
        if twin and twin.shape == shape and draft_head(key, model.source.config):
            layers.append(replace(twin, module=name, stored=name, scheme=replace(twin.scheme, static=False)))
    return layers


def _within_block(name: str) -> str:
    return re.split(r"\.\d+\.", name, maxsplit=1)[-1]


def kept(model: Model, format: Format, chosen: Iterable[Table], in_blocks: Iterable[Layer]) -> list[Layer]:
    """The chosen tables and the MTP layers, as far as they are quantized in a scheme that the format holds."""
    layers = table_layers(model, format, chosen, ()) + (draft_layers(model, in_blocks) if format.holds_draft else [])
    sources = ((layer, model.store[layer.key]) for layer in layers)
    return [
        replace(layer, scheme=stored.scheme)
        for layer, stored in sources
        if isinstance(stored, Quantized) and (stored.scheme == layer.scheme or format.holds(stored.scheme))
    ]
