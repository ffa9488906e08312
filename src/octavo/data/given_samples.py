"""Calibration or evaluation data that is in memory. It is read from a temporary file, as a user's file would be."""

import json
import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from octavo.data.sources import HUB_RECORDS
from octavo.errors import OctavoError, summary

NAME = "in-memory"
_EXPECTED = "Give a list of strings, of chats or of records, or a datasets.Dataset."


@contextmanager
def as_file(data: Any, seed: int = 0) -> Iterator[str]:
    if isinstance(data, Mapping):
        raise OctavoError(f"The data is a {type(data).__name__}. Give one of its splits, or a list of records.")
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise OctavoError(f"The data is a {type(data).__name__}. {_EXPECTED} A file's name goes in the recipe.")
    with tempfile.TemporaryDirectory(prefix="octavo-") as scratch:
        # Parquet keeps a data set's images and recordings. A stream has no length, and may never end.
        if hasattr(data, "to_parquet") and hasattr(data, "__len__"):
            path = Path(scratch, f"{NAME}.parquet")
            _at_most(data, seed).to_parquet(path)
        else:
            path = Path(scratch, f"{NAME}.jsonl")
            with path.open("w", encoding="utf-8") as file:
                items = data if hasattr(data, "__len__") else islice(data, HUB_RECORDS)
                file.writelines(f"{_to_json(item, number)}\n" for number, item in enumerate(items, 1))
        yield str(path)


def _at_most(table: Any, seed: int) -> Any:
    """A data set is mapped from disk and may be huge, so only a random part of it is copied."""
    if len(table) <= HUB_RECORDS or not hasattr(table, "select"):
        return table
    return table.select(sorted(random.Random(seed).sample(range(len(table)), HUB_RECORDS)), keep_in_memory=True)


def _to_json(item: object, number: int) -> str:
    record = {"text": item} if isinstance(item, str) else item
    if isinstance(item, list | tuple) and all(isinstance(message, Mapping) for message in item):
        record = {"messages": item}
    if not isinstance(record, Mapping):
        raise OctavoError(f"Item {number} of the data is a {type(item).__name__}. {_EXPECTED}")
    try:
        return json.dumps(dict(record), default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise OctavoError(
            f"Item {number} of the data holds more than text and numbers ({summary(error)}). Put images and "
            "recordings in a datasets.Dataset."
        ) from None
