"""The writer for every format whose weights are safetensors shards with an index."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from octavo.checkpoint.header import sort_metadata
from octavo.checkpoint.store import Stored, list_file
from octavo.formats import sharding
from octavo.formats.format import ItemReader, Items, Json, Save, Writer
from octavo.formats.layout import Layer, Layout
from octavo.formats.sharding import Shard
from octavo.weight import QuantizedWeight

# Turns some items into the tensors to store. A layer's bias is always given together with its weight.
Encode = Callable[[Layout, Items], dict[str, Tensor]]


def safetensors_writer(
    encode: Encode,
    describe: Callable[[Layout, list[Stored]], dict[str, Json]] = lambda layout, written: {},
    *,
    header: Callable[[Layout], dict[str, str]] = lambda layout: {},
    stem: str = "model",
    nbytes: Callable[[Layout, str], int] = sharding.tensor_bytes,
    whole_blocks: bool = False,
) -> Writer:
    """`describe` gives the format's JSON files from the written tensors, and `header` every shard's metadata.

    With `whole_blocks`, `encode` gets all of a block's experts at once, and may copy them twice.
    """

    def shards(layout: Layout) -> list[Shard]:
        groups = sharding.split(sharding.unit_sizes(layout, nbytes, whole_blocks))
        planned = []
        for number, sizes in enumerate(groups, 1):
            position = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
            peak = sum(sizes.values()) + (2 * max(sizes.values()) if whole_blocks else 0)
            planned.append(sharding.shard_of(f"{stem}{position}.safetensors", sizes, peak))
        return planned

    def prepare(layout: Layout, shard: Shard, reader: ItemReader) -> Save:
        tensors = encode(layout, {key: reader.other(key) for key in shard.others})
        for part in shard.parts:
            tensors |= encode(layout, reader.block(part))
        return partial(save_tensors, tensors, metadata=header(layout))

    def metadata(layout: Layout, paths: list[Path]) -> dict[str, Json]:
        written = [stored for path in paths for stored in list_file(path)]
        files = describe(layout, written)
        if len(paths) > 1:
            files[f"{stem}.safetensors.index.json"] = {
                "metadata": {"total_size": sum(stored.nbytes for stored in written)},
                "weight_map": {stored.name: stored.file.name for stored in written},
            }
        return files

    return Writer(shards, prepare, metadata)


def by_layer(encode_layer: Callable[[Layer, QuantizedWeight], dict[str, Tensor]]) -> Encode:
    """Keep float tensors as they are. `encode_layer` names a layer's tensors by the last part of their names."""

    def encode(layout: Layout, items: Items) -> dict[str, Tensor]:
        tensors = {key: item for key, item in items.items() if isinstance(item, Tensor)}
        for key, item in items.items():
            if isinstance(item, QuantizedWeight):
                layer = layout.layers[key]
                tensors |= {f"{layer.stored}.{suffix}": value for suffix, value in encode_layer(layer, item).items()}
        return tensors

    return encode


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """The same tensors always give the same bytes. A full disk raises OSError."""
    contiguous = {name: value.contiguous() for name, value in tensors.items()}
    try:
        save_file(contiguous, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        # The library gives the system's error number only in its message.
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
        raise
    sort_metadata(path)
