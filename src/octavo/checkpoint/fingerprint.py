"""A digest of a model's config and weights, to detect that a model has changed since it was quantized.

It is stored in `octavo.json`, so the same model must give the same digest in every release. It does not depend on how
the tensors are spread over files. It guards against accidents, not against forgery.
"""

import json
import math
import os
from itertools import groupby
from pathlib import Path

import torch
from xxhash import xxh3_128

from octavo.checkpoint import adapter_files, quant_config
from octavo.checkpoint.folder import EMBEDDINGS
from octavo.checkpoint.pickles import unpickle
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Stored, list_file, open_store
from octavo.registry import GGUF_FILE

# A model up to this size is read whole. Of a larger one, about this much is read, evenly from all of its tensors:
# training changes nearly every value of a tensor that it touches.
SAMPLE_BYTES = 512 << 20
# A tensor is divided into pieces, and the start of each piece is read: at least LEAST_BYTES of it.
PIECE_BYTES, LEAST_BYTES = 1 << 20, 4096
# Config keys that saving a model again may change, and that do not affect its output.
_IGNORED_KEYS = "_name_or_path", "transformers_version", "use_cache"


def fingerprint(source: Source) -> str:
    """The digest in hexadecimal. The weights must be on disk."""
    if source.parts:
        base, adapter = fingerprint(source.parts.weights), source.parts.adapter
        if not adapter:
            return base
        settings = adapter_files.read_settings(adapter).model_dump(exclude={"base_model_name_or_path", "revision"})
        path = adapter_files.weights_path(adapter)
        return xxh3_128(
            json.dumps([base, settings, _digests(path, list_file(path), 1)], sort_keys=True).encode()
        ).hexdigest()
    if quant_config.is_gguf(source):
        # The files' own names do not count.
        paths = {f"{GGUF_FILE}{number or ''}": source.folder / name for number, name in enumerate(source.gguf_files)}
        tensors = [Stored(path, name, (path.stat().st_size,), torch.uint8, 0) for name, path in paths.items()]
    else:
        tensors = list(open_store(source.folder).values())
    fraction = SAMPLE_BYTES / max(SAMPLE_BYTES, sum(stored.nbytes for stored in tensors))
    digests: dict[str, str] = {}
    for path, in_file in groupby(tensors, lambda stored: stored.file):
        digests |= _digests(path, list(in_file), fraction)
    config = {key: value for key, value in source.config.items() if key not in _IGNORED_KEYS}
    return xxh3_128(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()


def _digests(path: Path, tensors: list[Stored], fraction: float) -> dict[str, str]:
    """A digest for each of one file's tensors, by name."""
    digests = {}
    pickled = unpickle(path)[0] if tensors[0].offset is None else {}
    with path.open("rb") as file:
        for stored in tensors:
            digest = xxh3_128(f"{list(stored.shape)} {stored.dtype}".encode())
            if stored.offset is None:
                data = pickled[stored.name].detach().contiguous().flatten().view(torch.uint8).numpy().data
                for start, length in _spans(stored, fraction):
                    digest.update(bytes(data[start : start + length]))
            else:
                for start, length in _spans(stored, fraction):
                    digest.update(os.pread(file.fileno(), length, stored.offset + start))
            digests[stored.name] = digest.hexdigest()
    return digests


def _spans(stored: Stored, fraction: float) -> list[tuple[int, int]]:
    """The start and length, in bytes, of each part of the tensor that is read."""
    # An embedding is read whole, because training new tokens changes only a few of its rows.
    length = PIECE_BYTES if EMBEDDINGS.search(stored.name) else max(LEAST_BYTES, math.ceil(fraction * PIECE_BYTES))
    return [(start, min(length, stored.nbytes - start)) for start in range(0, stored.nbytes, PIECE_BYTES)]
