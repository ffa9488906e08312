"""Reading documents from text and JSON Lines files, as a stream."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import yaml

from octavo.errors import OctavoError, summary
from octavo.files import open_text

CALIBRATION = Path(__file__).with_name("calibration.yaml")
SCORING = Path(__file__).with_name("scoring.yaml")

MAX_LINE = 16 << 20  # characters in one record

_TEXT_KEYS = ("text", "content", "prompt")
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
_OTHER_FORMATS = (".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".pdf", ".docx", ".xlsx")

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Passage:
    """A stretch of running text, which may make several samples. Any other document makes one."""

    text: str


Document = str | Messages | Passage


def documents(path: Path, passage_length: int) -> Iterator[Document]:
    """Each record of a JSON Lines file, or a text file in passages of about `passage_length` characters."""
    if path in (CALIBRATION, SCORING):
        yield from (_record(item, str(path)) for item in yaml.safe_load(path.read_text(encoding="utf-8")))
        return
    if path.suffix.lower() in _OTHER_FORMATS:
        raise OctavoError(
            f'{path} is neither plain text nor JSON Lines. Save it as .txt, or as .jsonl with a "text" key.'
        )
    try:
        with open_text(path) as file:
            if path.suffix.lower() in _JSON_LINES:
                yield from _json_lines(file, path)
            else:
                yield from _passages(file, path, passage_length)
    except UnicodeError:
        raise _not_text(path) from None


def _passages(file: TextIO, path: Path, length: int) -> Iterator[Passage]:
    while text := file.read(length) + file.readline(length):
        if "\0" in text:
            raise _not_text(path)
        if text.strip():
            yield Passage(text.strip())


def _json_lines(file: TextIO, path: Path) -> Iterator[str | Messages]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        where = f"Line {number} of {path}"
        if len(line) > MAX_LINE:
            raise OctavoError(f"{where} is over the limit of {MAX_LINE:,} characters. Split it into several records.")
        if "\0" in line:
            raise _not_text(path)
        # Files joined with `cat` keep their byte-order marks.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise OctavoError(
                    f"{where} is not JSON ({summary(error)}). Put one JSON object on each line."
                ) from None
            if document := _record(value, where):
                yield document


def _record(value: Any, where: str) -> str | Messages:
    fields = {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {"text": value}
    if isinstance(messages := fields.get("messages"), list):
        if not all(
            isinstance(m, dict) and all(isinstance(m.get(k), str) for k in ("role", "content")) for m in messages
        ):
            raise OctavoError(f'{where} has a message without text. Give each one a "role" and a "content" string.')
        return [
            {"role": _clean(message["role"]).lower(), "content": _clean(message["content"])} for message in messages
        ]
    for key in _TEXT_KEYS:
        # Exports write an empty cell as null.
        if key in fields and isinstance(fields[key], str | None):
            return _clean(fields[key] or "")
    raise OctavoError(f'{where} has no text. Give each record a "text" string, or a "messages" list.')


def _clean(text: str) -> str:
    # JSON can spell half of a surrogate pair, which tokenizers refuse.
    return text.strip().encode(errors="replace").decode()


def _not_text(path: Path) -> OctavoError:
    return OctavoError(f"{path} is not UTF-8 text, nor UTF-16 with a byte-order mark. Save it as UTF-8.")
