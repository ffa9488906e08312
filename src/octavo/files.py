"""Reading users' text files, and small helpers for files of any kind."""

import codecs
import hashlib
import json
from pathlib import Path
from typing import Any, TextIO

from octavo.errors import OctavoError, summary

MAX_JSON_BYTES = 64 << 20  # the shard index of a trillion-parameter mixture of experts is about 15 MiB

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_text(path: Path) -> TextIO:
    """UTF-8, or what a byte-order mark says; any line ending reads as a newline."""
    with path.open("rb") as file:
        start = file.read(4)
    return path.open(encoding=next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig"))


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise OctavoError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB. Check that it is the right file.")
    try:
        with open_text(path) as file:
            value = json.load(file)
    except (ValueError, RecursionError) as error:
        raise OctavoError(f"{path} is not valid JSON ({summary(error)}). Repair it, or download it again.") from None
    if not isinstance(value, dict):
        raise OctavoError(f"{path} should hold a JSON object. Repair it, or download it again.")
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
