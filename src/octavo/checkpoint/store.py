"""Tensors on disk, read one at a time. Nothing stays mapped, because mapped pages count as resident memory."""

import math
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.checkpoint import hub, onnx_file, training_runs
from octavo.checkpoint.folder import WEIGHT_FILES, read_optional_json, weight_entry, weight_files
from octavo.checkpoint.header import Header, parse_header, read_header
from octavo.checkpoint.pickles import unpickle
from octavo.checkpoint.source import Source, shard_names
from octavo.errors import OctavoError, abbreviate, damaged, summary
from octavo.util.files import read_json, refuse_lfs_pointer

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Stored:
    """Where a tensor is on disk. Its values are read only on request."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None  # of its first byte; None in a pickle
    first: int = 0  # for a part of the tensor, such as one expert: the element that it starts at

    readable: ClassVar[bool] = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        return self._read([(0, math.prod(self.shape))]).view(self.shape)

    def part(self, number: int) -> "Stored":
        """One entry along the first axis, such as an expert of a stack."""
        return replace(self, shape=self.shape[1:], first=number * math.prod(self.shape[1:]))

    def written(self) -> Tensor:
        """The tensor as it goes into a checkpoint."""
        return self.read().to(self.dtype)

    def rows(self, start: int, stop: int) -> Tensor:
        width = math.prod(self.shape[1:])
        return self._read([(start * width, min(stop, self.shape[0]) * width)]).view(-1, *self.shape[1:])

    def take(self, rows: list[int]) -> Tensor:
        width = math.prod(self.shape[1:])
        return self._read([(row * width, (row + 1) * width) for row in rows]).view(-1, *self.shape[1:])

    def notes(self) -> dict[str, str]:
        """The metadata of its file."""
        if self.file.suffix != ".safetensors":
            return unpickle(self.file)[1]
        return read_header(self.file).metadata

    def _read(self, spans: list[tuple[int, int]]) -> Tensor:
        """Ranges of elements, joined. safetensors' own slices read the whole tensor unless the file is mapped."""
        spans = [(self.first + start, self.first + stop) for start, stop in spans]
        if self.offset is None:
            flat = unpickle(self.file)[0][self.name].detach().flatten()
            return torch.cat([flat[start:stop] for start, stop in spans])
        size = self.dtype.itemsize
        out = torch.empty(sum(stop - start for start, stop in spans), dtype=self.dtype)
        buffer = out.view(torch.uint8).numpy().data
        with self.file.open("rb") as file:
            for start, stop in spans:
                count = (stop - start) * size
                file.seek(self.offset + start * size)
                if file.readinto(buffer[:count]) != count:
                    raise damaged(self.file, "it shrank while it was being read")
                buffer = buffer[count:]
        return out


@dataclass(frozen=True, kw_only=True)
class Remote(Stored):
    """A tensor on the Hub, of which only the header was fetched."""

    readable: ClassVar[bool] = False
    metadata: dict[str, str] = field(compare=False, repr=False)

    def notes(self) -> dict[str, str]:
        return self.metadata


Store = dict[str, Stored]


def open_store(folder: Path) -> Store:
    """Check every weight file's header, and list the tensors."""
    config = read_optional_json(folder / "config.json")
    entry = weight_entry([path.name for path in folder.iterdir() if path.exists()], config)
    if entry is None:
        remedy = training_runs.consolidation(folder) or "Download the model again"
        raise OctavoError(f"{folder} has no weights: none of {', '.join(WEIGHT_FILES)}. {remedy}.")
    shards = weight_files(folder, entry)
    index = read_json(folder / entry)["weight_map"] if shards != [entry] else {}
    store: Store = {}
    for shard in shards:
        for stored in list_file(folder / shard):
            # Where two shards hold one name, the index says which counts.
            if stored.name not in store or index.get(stored.name) == shard:
                store[stored.name] = stored
    # The index names a pickled torchao tensor as a whole, while the store has its codes and scales.
    wholes = {re.sub(r"\._(\w+?)_(qdata|scale)\w*$", r".\1", name) for name in store}
    if missing := [name for name in index if name not in store and name not in wholes]:
        raise OctavoError(
            f"{folder / entry} lists {abbreviate(missing)}, which no shard holds. Download the model again."
        )
    return store


def hub_store(source: Source) -> Store:
    """A Hub model's tensors, from the cache or else from their headers alone, in which case they cannot be read."""
    files = shard_names(source, source.weights or WEIGHT_FILES[0])
    if all((source.folder / name).exists() for name in files):
        return open_store(source.folder)
    with ThreadPoolExecutor(hub.PARALLEL_DOWNLOADS) as pool:
        return {stored.name: stored for listed in pool.map(partial(_list_remote, source), files) for stored in listed}


def _list_remote(source: Source, name: str) -> list[Remote]:
    try:
        if not name.endswith(".safetensors"):
            raise ValueError(f"{name} has none")
        header = parse_header(partial(hub.read_start, source.name, source.revision or "", name))
    except ValueError as error:
        raise OctavoError(
            f"The safetensors headers of {source.name} could not be read ({summary(error)}). Download the model with "
            f"`hf download {source.name}`, then run again."
        ) from None
    return [Remote(**vars(stored), metadata=header.metadata) for stored in _tensors(source.folder / name, header)]


def read_ahead(tensors: Iterable[Stored]) -> None:
    """Ask the system to fetch these from disk in the background. Its cache is not part of our resident memory."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path, group in groupby(tensors, lambda stored: stored.file):
        with path.open("rb") as file:
            for stored in group:
                if stored.offset is not None:
                    start = stored.offset + stored.first * stored.dtype.itemsize
                    os.posix_fadvise(file.fileno(), start, stored.nbytes, os.POSIX_FADV_WILLNEED)


def list_file(path: Path) -> list[Stored]:
    if not path.is_file():
        raise OctavoError(f"The shard {path} is missing. Download it again.")
    refuse_lfs_pointer(path)
    if path.suffix == ".onnx":
        return [Stored(path, *entry) for entry in onnx_file.initializers(path)]
    if path.suffix != ".safetensors":
        return [Stored(path, name, tuple(value.shape), value.dtype, None) for name, value in unpickle(path)[0].items()]
    try:
        # The library checks the header's size and nesting, and that the tensors fill the file exactly.
        with safe_open(path, "pt", backend="pread"):
            return _tensors(path, read_header(path))
    except SafetensorError as error:
        raise damaged(path, _cut_tensor(path) or summary(error)) from None


def _cut_tensor(path: Path) -> str | None:
    """Where a file ends, if that is before the end of its tensors. The library does not say."""
    with suppress(ValueError, TypeError):
        size, tensors = path.stat().st_size, read_header(path).tensors
        if cut := [(entry.offset, name) for name, entry in tensors.items() if entry.offset + entry.nbytes > size]:
            return f"it ends within {min(cut)[1][:200]}"
    return None


def _tensors(path: Path, header: Header) -> list[Stored]:
    if unknown := sorted({str(entry.dtype) for entry in header.tensors.values()} - _DTYPES.keys()):
        raise OctavoError(
            f"{path} holds tensors of type {abbreviate(unknown)}. Start from the 16-bit or 32-bit original."
        )
    return [
        Stored(path, name, entry.shape, _DTYPES[entry.dtype], entry.offset) for name, entry in header.tensors.items()
    ]
