"""Splitting a log into lines, each with its process, its level and its text.

Any program may put a prefix before a line, so the marks that loggers write are searched for wherever they stand.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from octavo.errors import OctavoError
from octavo.util.files import open_text

MAX_BYTES = 256 << 20
# A JSON record must be read whole to be parsed. Of any other line, the start is enough.
MAX_RECORD, MAX_LINE = 1 << 16, 2000

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x01-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
# vLLM's logger and torch's repeat their header on every line of a message.
_HEADER = re.compile(
    r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (?:\d{4}-)?\d\d-\d\d \d\d:[\d:.,]++ (?:\[?[^\s\]]{1,200}+\] ?)?"
    r"|[IWEF](?:\d{3,4} \d\d:[\d:.]++ [^\]]{0,200}+| \w++\.cpp:\d++)\] ?"
)
# SGLang's has no level, and stands only before a message's first line. It may name ranks, as in `DP0 TP1`.
_SGLANG_HEADER = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d++)?(?: [A-Z_]{2,8}\d++)*+\] ?")
_RAY_REPEATS = re.compile(r" \[repeated \d++x across cluster\].*")
# Other loggers each have their own layout, in which only the level is sure to appear.
_LEVEL = re.compile(
    r"(?<![\w'\"`/.])(?:(WARN(?:ING)?|ERROR|CRITICAL|FATAL)[\]:|\s-]++[^#]|[A-Z][A-Za-z]{0,40}(Warning): "
    r"|(?<=: )(error): |(Error) response from daemon)"
)
_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "ERROR", "C": "ERROR", "D": "INFO"}
_PROCESS = re.compile(r"\((?:[\w:. =-]{0,80} )?pid=\d++[^()]{0,80}+\) ?|\[rank\d++\]: ?")
# A prompt or an answer may say anything, so nothing after this mark is taken as the log's own words.
_PROMPT = re.compile(r"(?:[Pp]rompts?|[Tt]ext|[Oo]utputs?|content|[Rr]esponse)['\"]?[:=] ?['\"\[]|Prompt: |ted text: ")
# Docker's, Python's JSON loggers', journald's and Google Cloud's names for the text of a record.
_JSON_TEXTS = "log", "message", "msg", "MESSAGE", "textPayload", "exc_info", "exception"


class Line(NamedTuple):
    number: int
    process: str  # as vLLM, Ray or torch tags it
    level: str  # INFO, WARNING, ERROR or empty. DEBUG counts as INFO, and CRITICAL as ERROR.
    has_header: bool  # The level is that of vLLM's or torch's logger, or of a JSON record.
    text: str  # what follows the process and the header, which is the whole line if it has neither
    own_text: str  # the text up to any prompt or answer that it quotes
    header: str  # vLLM's, torch's or SGLang's, if it has one


def read_lines(path: Path) -> Iterator[Line]:
    for number, raw in enumerate(_raw_lines(path), 1):
        level, texts = _unwrap(raw)
        for text in texts:
            yield _parse(number, text[:MAX_LINE], level)


def _raw_lines(path: Path) -> Iterator[str]:
    if not path.exists() or path.is_dir():
        raise OctavoError(f"There is no log {str(path)!r}. Give --log a file of vLLM's or SGLang's output.")
    too_long = OctavoError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Give the part around the failure.")
    if path.stat().st_size > MAX_BYTES:
        raise too_long
    size, starts_line = 0, True
    with open_text(path, errors="replace") as file:
        while piece := file.readline(MAX_RECORD):
            if (size := size + len(piece)) > MAX_BYTES:  # A pipe has no size beforehand.
                raise too_long
            if starts_line:
                yield piece
            starts_line = piece.endswith("\n")


def _unwrap(raw: str) -> tuple[str, list[str]]:
    """The level and the lines of a JSON record. Any other line is returned as it is."""
    start = raw.find('{"')
    if start < 0 or not raw.rstrip().endswith("}") or _HEADER.search(raw, 0, start) or _PROMPT.search(raw, 0, start):
        return "", [raw]
    try:
        record = json.loads(raw[start:])
    except (ValueError, RecursionError):
        return "", [raw]
    texts = [record[key] for key in _JSON_TEXTS if isinstance(record.get(key), str)]
    # A record after an exception's name is that exception's message.
    if not texts or re.search(r"Error|ERROR|Exception", raw[:start]):
        return "", [raw]
    level = str(record.get("levelname") or record.get("level") or "")
    return _LEVELS.get(level[:1].upper(), ""), "\n".join(texts).splitlines()


def _parse(number: int, raw: str, level: str) -> Line:
    text = _CONTROL.sub("", raw).replace("\xa0", " ").rstrip()
    text = _RAY_REPEATS.sub("", text)
    prompt = _PROMPT.search(text)
    own_end = prompt.start() if prompt else len(text)
    header = _HEADER.search(text, 0, own_end)
    start, process = header.end() if header else 0, ""
    if "pid=" in text or "[rank" in text:
        for tag in _PROCESS.finditer(text, 0, own_end):
            # A tag further on is part of the message.
            if tag.start() > start and (header or process):
                break
            start, process = max(start, tag.end()), process + tag[0].strip()
    if header:
        level = _LEVELS[header[0][0]]
    elif header := _SGLANG_HEADER.search(text, 0, own_end):
        start = max(start, header.end())
    has_header = bool(level)
    if not level and (word := _LEVEL.search(text, start, own_end)):
        level = _LEVELS["".join(word.groups(""))[0].upper()]
    return Line(number, process, level, has_header, text[start:], text[start:own_end], header[0] if header else "")
