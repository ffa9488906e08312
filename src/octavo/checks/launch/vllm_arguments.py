"""Reading vLLM's arguments as its parser does, but without stopping at the first fault."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from octavo.checks.launch import flag_table, obsolete_flags, shell_words
from octavo.checks.launch.flag_table import Flag, Release, Table
from octavo.checks.launch.shell_words import UNKNOWN, Script, Word
from octavo.errors import OctavoError
from octavo.util import bounded_yaml
from octavo.util.files import parse_json

MAX_WORDS = 1000
_SIZE = r"([0-9]{1,15}(?:\.[0-9]{1,15})?)([kmgt])|([0-9]{1,15})([KMGT])"


@dataclass(eq=False)
class Argument:
    """A flag with its values, or a word that belongs to no flag."""

    words: list[Word]
    spelling: str = ""  # without underscores, the key or the value
    flag: Flag | None = None  # None if the release lacks it
    on: bool = True  # False for a form such as --no-NAME
    key: str = ""  # what follows the dot in --speculative-config.method
    values: list[Word] = field(default_factory=list)
    joined: bool = False  # It came in one word with other words.
    file: str = ""  # the --config file that it is from

    @property
    def name(self) -> str:
        return self.flag.name if self.flag else self.spelling

    @property
    def value(self) -> str | None:
        """None if it has none, or if that has an unknown variable."""
        text = " ".join(word.text for word in self.values)
        return text if self.values and UNKNOWN not in text else None


def parse(words: list[Word], release: Release) -> list[Argument]:
    parts = [(part, len(split) > 1) for word in words for split in [_split(word)] for part in split]
    if len(parts) > MAX_WORDS:
        raise OctavoError(f"vLLM is given over {MAX_WORDS:,} words. Check that it is the right command.")
    arguments: list[Argument] = []
    for word, joined in parts:
        last = arguments[-1] if arguments else None
        if _is_flag(word.text):
            arguments.append(_flag(word, release.table))
            arguments[-1].joined = joined
        elif last and last.spelling and _takes(last, word, release):
            last.words.append(word)
            last.values.append(word)
        else:
            arguments.append(Argument([word]))
    return arguments


def _split(word: Word) -> list[Word]:
    """A flag and its value in one item of a list are read as what was meant."""
    if not re.match(r"--?[A-Za-z][\w.-]*\s+\S", word.text):
        return [word]
    flag, value = word.shown.split(None, 1)
    if value.startswith(("{", "[")):
        return [Word(flag, place=word.place), replace(shell_words.item(value), place=word.place)]
    parts = next(shell_words.statements(Script(word.shown, "compose", True), {}))
    return [replace(part, place=word.place) for part in parts]


def _is_flag(text: str) -> bool:
    # Word processors turn two hyphens into a dash.
    return bool(re.match("[-\u2013\u2014]+[A-Za-z]", text))


def _flag(word: Word, table: Table) -> Argument:
    name, equals, _ = word.text.partition("=")
    spelling, _, key = name.partition(".")
    values = [word.after("=")] if equals else []
    if spelling.startswith("--"):
        spelling = spelling.replace("_", "-")
    elif spelling.startswith("-O") and not key:
        spelling, values = "--optimization-level", values or [Word(spelling[2:], place=word.place)] * (spelling != "-O")
    elif spelling[:2] in table and not flag_table.completions(spelling, table) and len(name) <= len("-qgptq"):
        spelling, key, values = spelling[:2], "", [Word(word.text[2:], place=word.place)]
    matches = (
        [] if obsolete_flags.is_listed(spelling) and spelling not in table else flag_table.completions(spelling, table)
    )
    flag, on = table[matches[0]] if len(matches) == 1 else (None, True)
    return Argument([word], spelling, flag, on, key, values)


def _takes(argument: Argument, word: Word, release: Release) -> bool:
    flag, taken = argument.flag, len(argument.values)
    if taken and (text := " ".join(value.text for value in argument.values)).count("{") > text.count("}"):
        return True  # It is JSON that a shell has split.
    if taken and "=" in argument.words[0].text:
        return False
    if not flag:
        other = release.last_with(lambda table: argument.spelling in table)
        flag = flag_table.table(other)[argument.spelling][0] if other else None
    if not flag:
        return not taken and (
            word.text.lower() in ("true", "false") or not obsolete_flags.was_switch(argument.spelling)
        )
    if flag.is_switch:
        return not taken and word.text.lower() in ("true", "false", "0", "1")
    if flag.nargs in ("+", "*") and not argument.key:
        return not taken or word.text != UNKNOWN or flag.name == "--api-key"
    return taken < (int(flag.nargs) if flag.nargs.isdigit() else 1)


def from_file(path: Path, release: Release) -> list[Argument]:
    """The arguments in a file that --config names."""
    settings = bounded_yaml.read(path, yaml.SafeLoader)
    if not isinstance(settings, dict):
        raise OctavoError(f"{path} is not a config of vLLM's. Write one `flag: value` a line.")
    texts = []
    for key, value in settings.items():
        if isinstance(value, bool):
            texts += [f"--{key}"] if value else [f"--no-{key}"] * (f"--no-{key}" in release.table)
        elif isinstance(value, dict):
            texts += [f"--{key}", json.dumps(value, default=str, skipkeys=True)]
        elif value != []:
            texts += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return [replace(argument, file=path.name) for argument in parse(list(map(Word, texts)), release)]


def size(text: str) -> int | None:
    """As vLLM reads it: 1k is 1,000 and 1K is 1,024."""
    if match := re.fullmatch(_SIZE, text.strip()):
        number, unit = match[1] or match[3], match[2] or match[4]
        return int(float(number) * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower()))
    return int(text) if re.fullmatch(r"\s*[-+]?[0-9](_?[0-9]){0,17}\s*", text) else None


def json_value(text: str) -> Any:
    """Raises ValueError. In most of vLLM's JSON, a number may be a size such as 80m."""
    sized = re.sub(rf'"(?:[^"\\]|\\.)*+"|\b(?:{_SIZE})\b', lambda match: str(size(match[0]) or match[0]), text)
    return parse_json(sized, "A flag's JSON")


def as_object(argument: Argument) -> dict[str, Any]:
    """What it adds to its flag's JSON. That is nothing if its value is faulty or unknown."""
    value: Any = argument.value
    with suppress(ValueError):
        value = json_value(value or "")
    if argument.key.endswith("+"):
        value = (argument.value or "").split(",")
    for key in reversed(argument.key.rstrip("+").split(".")[:8] if argument.key else []):
        value = {key: value}
    return value if isinstance(value, dict) else {}


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = (key for key in second if isinstance(first.get(key), dict) and isinstance(second[key], dict))
    return first | second | {key: merged(first[key], second[key]) for key in both}
