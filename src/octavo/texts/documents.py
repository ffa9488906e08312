"""Reading documents from files, as a stream."""

import csv
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import yaml

from octavo.errors import OctavoError, needs_extra, summary
from octavo.files import MAX_JSON_BYTES, open_text, parse_json, require_pulled
from octavo.texts import records
from octavo.texts.records import Document, Passage

CALIBRATION = Path(__file__).with_name("calibration.yaml")
BUDGET = Path(__file__).with_name("budget.yaml")
SCORING = Path(__file__).with_name("scoring.yaml")

MAX_LINE = 16 << 20  # characters in one record
MAX_TITLE_ROWS = 20

_JSON_LINES = ".jsonl", ".ndjson", ".jsonlines"
_TABLES = ".csv", ".tsv"
_OTHER_FORMATS = ".arrow", ".gz", ".zip", ".zst", ".bz2", ".xz", ".tar", ".pdf", ".docx", ".xlsx", ".xls"
# What is read in a folder. A file that is named on its own is plain text unless its suffix says otherwise.
SUFFIXES = ".txt", ".md", ".rst", ".json", *_JSON_LINES, *_TABLES, ".parquet"

# Each record, and its place for messages.
Records = Iterator[tuple[Any, str]]


def documents(path: Path, passage_length: int) -> Iterator[Document]:
    """Each record of a file, or a text file in passages of about `passage_length` characters."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise OctavoError(f"Octavo does not read {path}. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    require_pulled(path)
    if suffix == ".parquet":
        yield from read(_parquet(path))
        return
    try:
        with open_text(path) as file:
            if path in (CALIBRATION, BUDGET, SCORING):
                yield from read((item, str(path)) for item in yaml.safe_load(file))
            elif suffix in _JSON_LINES:
                yield from read(_json_lines(file, path))
            elif suffix == ".json":
                yield from read(_json(file, path))
            elif suffix in _TABLES:
                yield from read(_table(file, path))
            else:
                yield from _passages(file, path, passage_length)
    except UnicodeError:
        raise _not_text(path) from None


def json_records(path: Path) -> Records:
    yield from _decoded(path, _json if path.suffix.lower() == ".json" else _json_lines)


def lines(path: Path) -> Iterator[str]:
    yield from _decoded(path, _lines)


def _decoded(path: Path, reader: Callable[[TextIO, Path], Iterator[Any]]) -> Iterator[Any]:
    require_pulled(path)
    try:
        with open_text(path) as file:
            yield from reader(file, path)
    except UnicodeError:
        raise _not_text(path) from None


def read(found: Records) -> Iterator[Document]:
    return filter(None, (records.document(*item) for item in found))


def _passages(file: TextIO, path: Path, length: int) -> Iterator[Passage]:
    while text := file.read(length) + file.readline(length):
        if "\0" in text:
            raise _not_text(path)
        if text.strip():
            yield Passage(text.strip())


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise OctavoError(
                f"Line {number} of {path} is over the limit of {MAX_LINE:,} characters. Split it into several records."
            )
        if "\0" in line:
            raise _not_text(path)
        # Files joined with `cat` keep their byte-order marks.
        yield line.removeprefix("\ufeff")


def _json_lines(file: TextIO, path: Path) -> Records:
    for number, line in enumerate(_lines(file, path), 1):
        where = f"Line {number} of {path}"
        if line.strip():
            try:
                yield parse_json(line.strip(), where), where
            except ValueError as error:
                raise OctavoError(
                    f"{where} is not JSON ({summary(error)}). Put one JSON object on each line."
                ) from None


def _json(file: TextIO, path: Path) -> Records:
    """A list of records, perhaps under one key. Many files that are named .json hold JSON Lines."""
    if path.stat().st_size > MAX_JSON_BYTES:
        if not _is_record(file.readline(MAX_LINE)):
            raise OctavoError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB. Save it as JSON Lines.")
    else:
        try:
            value = parse_json(file.read(), path)
        except json.JSONDecodeError as error:
            file.seek(0)
            if not _is_record(next((line for line in file if line.strip()), "")):
                raise OctavoError(f"{path} is not valid JSON ({summary(error)}). Repair it.") from None
        else:
            yield from ((item, f"Record {number} of {path}") for number, item in enumerate(_listed(value), 1))
            return
    file.seek(0)
    yield from _json_lines(file, path)


def _is_record(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith("}")


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        lists = {name: item for name, item in value.items() if isinstance(item, list)}
        if not records.has_text(value):
            return next(iter(lists.values())) if len(lists) == 1 else [value]
        # Column by column, unless the one list is a conversation.
        if len(lists) == len(value) and not any(isinstance(cell, dict) for cell in chain(*lists.values())):
            return [dict(zip(lists, row, strict=False)) for row in zip(*lists.values(), strict=False)]
    return value if isinstance(value, list) else [value]


def _table(file: TextIO, path: Path) -> Records:
    lines = _lines(file, path)
    names, separator, skipped = _header(lines, path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # Strict, because a quote that is never closed would swallow the rest of the file. TSV is rarely quoted.
    rows = csv.reader(lines, delimiter=separator, strict=separator != "\t", skipinitialspace=True)
    try:
        for row in rows:
            where = f"Line {skipped + rows.line_num} of {path}"
            if any(cell.strip() for cell in row[len(names) :]):
                raise OctavoError(f"{where} has more cells than the header. Put quotes around text with {separator!r}.")
            # Joined files repeat the header, and a table from a chat ends with a fence.
            if [cell.strip() for cell in row] not in (names, ["```"]):
                yield dict.fromkeys(names) | dict(zip(names, row, strict=False)), where
    except csv.Error as error:
        raise OctavoError(
            f"Line {skipped + rows.line_num} of {path} is not CSV ({summary(error)}). Check its quotes."
        ) from None


def _header(lines: Iterator[str], path: Path) -> tuple[list[str], str, int]:
    """The first row that names a column of text: its cells, its separator and its line. Title rows may precede it."""
    first: list[str] = []
    for number, line in enumerate(islice(lines, MAX_TITLE_ROWS), 1):
        splits = {mark: next(csv.reader([line[:10_000]], delimiter=mark), []) for mark in ",\t;|"}
        separator = max(splits, key=lambda mark: len(splits[mark]))
        names = [name.strip() for name in splits[separator]]
        if records.has_text(names):
            # With one column, a comma belongs to the text.
            return names, separator if len(names) > 1 else "\x1f", number
        first = first or names
    raise records.no_text(f"The header of {path}", first)


def _parquet(path: Path) -> Records:
    with needs_extra("datasets", f"Reading {path}"):
        import pyarrow
        from pyarrow import parquet
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((row, f"Row {number} of {path}") for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise OctavoError(f"{path} is damaged, or is not Parquet ({summary(error)}). Download it again.") from None


def _not_text(path: Path) -> OctavoError:
    return OctavoError(f"{path} is not UTF-8 text, nor UTF-16 with a byte-order mark. Save it as UTF-8.")
