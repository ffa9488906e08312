"""Reading documents from files, as a stream."""

import bz2
import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import yaml

from octavo.data import attachments, csv_files, json_files, records
from octavo.data.layouts import Document, Passage
from octavo.data.read_context import ReadContext
from octavo.errors import OctavoError, damaged, needs_extra, summary
from octavo.util.files import MAX_JSON_BYTES, open_text, parse_json, refuse_lfs_pointer

CALIBRATION = Path(__file__).with_name("calibration.yaml")
BUDGET = Path(__file__).with_name("budget.yaml")
PROMPTS = Path(__file__).with_name("prompts.yaml")
SCORING = Path(__file__).with_name("scoring.yaml")
CLASSIFYING = Path(__file__).with_name("classifying.yaml")
SPEECH = Path(__file__).with_name("speech")  # It has a calibration.yaml and a scoring.yaml of its own.

MAX_LINE = 16 << 20  # characters in one record

_TABLES = ".csv", ".tsv"
RECORD_SUFFIXES = ".json", ".jsonl", ".ndjson", ".jsonlines", *_TABLES, ".parquet"
_UNSUPPORTED = ".arrow", ".zip", ".zst", ".tar", ".tgz", ".pdf", ".docx", ".xlsx", ".xls"
_COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# The files that are read in a folder. A file that is given by name is plain text unless its suffix says otherwise.
SUFFIXES = ".txt", ".md", ".rst", *RECORD_SUFFIXES

# Each record, and its location for error messages.
Records = Iterator[tuple[Any, str]]


def unpacked(path: Path) -> Path:
    """The path without its compression suffix."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def suffix_of(path: Path) -> str:
    return unpacked(path).suffix.lower()


def medium_of(path: Path) -> str | None:
    """Whether it is an "image" or "audio" by its suffix."""
    return next((medium for medium, suffixes in attachments.SUFFIXES.items() if path.suffix.lower() in suffixes), None)


def documents(path: Path, passage_length: int, context: ReadContext | None = None) -> Iterator[Document]:
    """Each record of a file, or a text file in passages of about `passage_length` characters."""
    context = context or ReadContext()
    context.folder = path.parent
    if suffix_of(path) in _UNSUPPORTED or (suffix_of(path) == ".parquet" and unpacked(path) != path):
        raise OctavoError(f"Octavo does not read {path}. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    if medium := medium_of(path):
        if medium != context.media:
            raise OctavoError(f"{path} is not text, and this model takes no {medium} input. Give a file of text.")
        yield from from_records(iter([({medium: path.name}, "The source")]), context)
    elif path in (CALIBRATION, BUDGET, SCORING, CLASSIFYING) or path.parent == SPEECH:
        yield from from_records(((item, str(path)) for item in deepcopy(_built_in(path))), context)
    elif suffix_of(path) in RECORD_SUFFIXES:
        yield from from_records(file_records(path, context), context)
    elif context.classifies:
        yield from filter(None, map(str.strip, lines(path)))
    else:
        yield from _passages(path, passage_length)


@cache
def _built_in(path: Path) -> list[Any]:
    return yaml.safe_load(path.read_bytes())


def file_records(path: Path, context: ReadContext) -> Records:
    """A file of running text has no records."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        yield from _parquet(path)
    elif suffix in _TABLES:
        yield from csv_files.read(lines(path), path, suffix == ".tsv", MAX_LINE, context)
    elif suffix == ".json":
        yield from _json(path, context)
    elif suffix in RECORD_SUFFIXES:
        yield from _json_lines(path)


def from_records(stream: Records, context: ReadContext) -> Iterator[Document]:
    for record, location in stream:
        for flat in records.flatten(record, context):
            if document := records.to_document(flat, location, context):
                yield document


def lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise OctavoError(f"Line {number} of {path} is over the limit of {MAX_LINE:,} characters. Split it up.")
            if "\0" in line:
                raise _not_text_error(path)
            # Files joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff")


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    refuse_lfs_pointer(path)
    decompress = _COMPRESSIONS.get(path.suffix.lower())
    try:
        with decompress(path, "rt", encoding="utf-8-sig") if decompress else open_text(path) as file:
            yield file
    except UnicodeError:
        raise _not_text_error(path) from None
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        # gzip and bz2 report bad data as an OSError that has no error number.
        if getattr(error, "errno", None):
            raise
        raise damaged(path, summary(error)) from None


def _passages(path: Path, length: int) -> Iterator[Passage]:
    with _open(path) as file:
        while text := file.read(length) + file.readline(length):
            if "\0" in text:
                raise _not_text_error(path)
            if text.strip():
                yield Passage(text.strip())


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(lines(path), 1):
        if not line.strip():
            continue
        location = f"Line {number} of {path}"
        try:
            yield parse_json(line.strip(), location), location
        except ValueError as error:
            raise OctavoError(f"{location} is not JSON ({summary(error)}). Put one JSON object on each line.") from None


def _json(path: Path, context: ReadContext) -> Records:
    """Reads the file as one JSON value, or else as JSON Lines, which many files that are named .json hold."""
    with _open(path) as file:
        # The size on disk would not bound a compressed file, so this looks for a byte beyond the limit.
        file.buffer.seek(MAX_JSON_BYTES)
        too_large = bool(file.buffer.read(1))
        file.seek(0)
        if too_large:
            if _is_json_object(file.readline(MAX_LINE)):
                return _json_lines(path)
            raise OctavoError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB. Save it as JSON Lines.")
        try:
            items = json_files.records_in(parse_json(file.read(), path), context)
        except json.JSONDecodeError as error:
            file.seek(0)
            if _is_json_object(next((line for line in file if line.strip()), "")):
                return _json_lines(path)
            raise OctavoError(f"{path} is not valid JSON ({summary(error)}). Repair it.") from None
    return ((item, f"Record {number} of {path}") for number, item in enumerate(items, 1))


def _is_json_object(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith("}")


def _parquet(path: Path) -> Records:
    refuse_lfs_pointer(path)
    with needs_extra("datasets", f"Reading {path}"):
        import pyarrow
        from pyarrow import parquet
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((row, f"Row {number} of {path}") for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise OctavoError(f"{path} is damaged, or is not Parquet ({summary(error)}). Download it again.") from None


def _not_text_error(path: Path) -> OctavoError:
    if unpacked(path) != path:
        return OctavoError(f"{path} does not hold UTF-8 text. Unpack it, or save it as UTF-8.")
    return OctavoError(f"{path} is not UTF-8 text, nor UTF-16 with a byte-order mark. Save it as UTF-8.")
