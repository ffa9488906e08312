"""The record that describes a checkpoint format. Each format's module defines one, and `registry.py` names it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store
from octavo.errors import InternalError
from octavo.families.known import NOT_IN_VLLM
from octavo.formats.layout import Layout
from octavo.formats.sharding import Part, Shard
from octavo.models.model import Model
from octavo.recipe import Kind
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

# A float tensor or a quantized weight, not yet in any format.
Item = Tensor | QuantizedWeight
# By their keys in the model's store.
Items = Mapping[str, Item]
Table = Literal["head", "embeddings"]
Json = dict[str, Any]
# Writes one file of weights to the given path.
Save = Callable[[Path], None]


@dataclass(frozen=True)
class ItemReader:
    """Gives a writer the tensors when it asks for them, so that few are in memory at a time."""

    block: Callable[[Part], Items]  # those of a decoder block, or of a part of one
    other: Callable[[str], Item]  # one that belongs to no block


@dataclass(frozen=True)
class Writer:
    # Which tensors go into which file.
    shards: Callable[[Layout], list[Shard]]
    # Encodes a shard, or leaves that to its `Save` if the file is written piece by piece.
    prepare: Callable[[Layout, Shard, ItemReader], Save]
    # Given the written shards, the JSON files to add, by name. What it gives for config.json extends the source's.
    metadata: Callable[[Layout, list[Path]], dict[str, Json]] = lambda layout, paths: {}


@dataclass(frozen=True)
class Engine:
    """A library that runs a whole checkpoint in this process."""

    title: str
    version: Callable[[], str]
    # Returns a function from a batch's inputs, by name, to the model's first output.
    open: Callable[[Source], Callable[[Mapping[str, Tensor]], Tensor]]


def _not_written(*arguments: object) -> NoReturn:
    raise InternalError("Octavo only reads this format.")


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    bits: int = 8  # With fewer, a checkpoint is only a source to quantize, and a base to compare with.

    # What Octavo can write in it.
    holds: Callable[[Scheme], bool] = lambda scheme: False
    holds_mixes: bool = False  # layers with different element types in one checkpoint
    holds_kv_scales: bool = False  # scales for an FP8 KV cache
    holds_stacks: bool = False  # quantized blocks in more than one list: an encoder's or a vision tower's
    holds_unused: bool = True  # tensors that the model does not load
    holds_draft: bool = False  # quantized MTP layers
    # For --include: why its engines would not load this model's head or embedding in 8 bits, or None if they would.
    table_obstacle: Callable[[Model, Table], str | None] = lambda model, table: "this format's engines need it in float"
    ties_tables: bool = False  # a quantized head and embedding that share their weights
    needs_architecture: bool = False  # the tensors' names and shapes are not enough to write it
    # Why it cannot hold this model, with the remedy, or None if it can.
    obstacle: Callable[[Layout], str | None] = lambda layout: None
    # The same, as far as the architecture alone shows it, which is known before any download.
    model_obstacle: Callable[[PreTrainedModel, Kind], str | None] | None = None
    # Tries whatever could fail in writing and needs no weights, before the long work starts.
    rehearse: Callable[[Layout], None] = lambda layout: None
    notes: Callable[[Layout], list[str]] = lambda layout: []

    # What it requires of the rounding.
    group_size: int | None = None  # its own size of group, which is then the default
    # If a width does not take whole groups of that size, it gets this one, or else stays float. None: it is refused.
    smallest_group_size: int | None = None
    embedding_scheme: Scheme | None = None  # if it always quantizes the embedding and the head
    scale_dtype: torch.dtype | None = None  # None: the model's
    loaders_cast_scales: bool = False  # to the model's dtype, whatever dtype they are stored in
    narrow_range: bool = False  # the largest weight maps to 127 instead of 127.5, as in the format's own tool
    pair_limit: int | None = None  # with int8 activations, on the sum of two neighbouring codes (methods/saturation.py)

    writer: Writer = Writer(_not_written, _not_written)
    # Whether it stores this float tensor with one added, which rounds it.
    rounds_float: Callable[[Model, str], bool] = lambda model, key: False
    # For a compiler's input: each weight is stored as code times scale, so the checkpoint opens as a float model.
    stores_floats: bool = False
    # For a compiler that calibrates again: writes the calibration samples into the checkpoint's folder.
    write_samples: Callable[[Model, list[list[int]], Path], None] | None = None

    # The files' tensors, with each quantized layer as one `Quantized`. Given no tensors, it only checks the config.
    read: Callable[[Source, Store], Store] = lambda source, store: store
    # Returns a test of whether the config lets a linear layer be float. None: only the tensors say so.
    floats: Callable[[Source], Callable[[str], bool]] | None = None

    engine: Engine | None = None  # if checkpoints are scored in it, instead of on Octavo's kernels

    # The programs that load the format, and why one of them would not load a checkpoint in it.
    loaders: tuple[str, ...]
    transformers_fault: Callable[[Layout], str | None] = lambda layout: None
    vllm_fault: Callable[[Layout], str | None] = lambda layout: None
    sglang_fault: Callable[[Layout], str | None] = lambda layout: None


def loader_faults(format: Format, layout: Layout) -> dict[str, str]:
    """The programs that do not load this checkpoint, though they support its format, and why."""
    faults = {"transformers": format.transformers_fault(layout), "vllm": format.vllm_fault(layout)}
    config = layout.model.skeleton.config
    if config.model_type in NOT_IN_VLLM or (config.is_encoder_decoder and config.model_type != "whisper"):
        faults["vllm"] = "it does not have this architecture"
    if (family := layout.model.family) and family.encoder:
        faults["vllm-ascend"] = "it does not find the types of this architecture's attention layers"
    faults["sglang"] = format.sglang_fault(layout)
    return {name: fault for name, fault in faults.items() if fault and name in format.loaders}


def fitted(format: Format, scheme: Scheme, width: int) -> Scheme | None:
    """The scheme in groups that divide this width, or None if the format has none."""
    sizes = (size for size in (scheme.group_size or 1, format.smallest_group_size) if size and width % size == 0)
    if not (size := next(sizes, None)):
        return None
    return replace(scheme, group_size=size) if scheme.group_size else scheme


def cache_keys(attention: str) -> tuple[str, str]:
    """The keys of an attention layer's KV-cache scales among a block's items."""
    return f"{attention}.k_scale", f"{attention}.v_scale"
