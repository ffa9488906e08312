"""vLLM's arguments while they are being corrected, with the findings so far."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from octavo.checks.launch import vllm_arguments
from octavo.checks.launch.flag_table import Release
from octavo.checks.launch.shell_words import UNKNOWN, Place, Word
from octavo.checks.launch.vllm_arguments import Argument
from octavo.deploy.findings import Finding, Level


@dataclass
class Draft:
    """Each check sees the corrections of the earlier ones, so that one fault is reported once."""

    release: Release
    arguments: list[Argument]  # Those from a --config file come first, because the last of a name counts.
    end: Place | None = None  # where new flags go
    has_unread_file: bool = False
    findings: list[Finding] = field(default_factory=list)
    corrected: list[Finding] = field(default_factory=list)  # those that the corrections resolve

    def find(self, name: str) -> list[Argument]:
        return [argument for argument in self.arguments if argument.flag and argument.flag.name == name]

    def last(self, name: str) -> Argument | None:
        return next(reversed(self.find(name)), None)

    def text(self, name: str) -> str | None:
        argument = self.last(name)
        return argument.value if argument and argument.value not in ("", "None") else None

    def number(self, name: str) -> int | None:
        """None for anything but a positive number, such as auto."""
        return max(vllm_arguments.size(self.text(name) or "") or 0, 0) or None

    def real(self, name: str) -> float | None:
        with suppress(ValueError):
            return float(self.text(name) or "")
        return None

    def switch(self, name: str) -> bool | None:
        return argument.on if (argument := self.last(name)) else None

    def object(self, name: str) -> dict[str, Any]:
        """A flag's JSON. Its dotted forms together replace a whole one."""
        given = self.find(name)
        parts = [argument for argument in given if argument.key] or given[-1:]
        return reduce(vllm_arguments.merged, map(vllm_arguments.as_object, parts), {})

    def is_unknown(self, name: str) -> bool:
        return any(argument.values and argument.value is None for argument in self.find(name))

    @property
    def positionals(self) -> list[Argument]:
        return [argument for argument in self.arguments if not argument.spelling]

    @property
    def model(self) -> Argument | None:
        named = self.last("--model")
        if named and not named.file:
            return named
        # A variable is the model only where the model usually stands.
        first = next((argument for argument in self.arguments if not argument.file), None)
        return next((one for one in self.positionals if one is first or one.words[0].text != UNKNOWN), named)

    @property
    def is_open(self) -> bool:
        """Whether a variable or a file may hold more flags."""
        extra = (one for one in self.positionals if one is not self.model)
        return self.has_unread_file or any(not one.words[0].is_known for one in extra)

    @property
    def words(self) -> list[Word]:
        return [word for argument in self.arguments if not argument.file for word in argument.words]

    def report(self, id: str, level: Level, message: str, remedy: str = "", corrected: bool = False) -> None:
        self.add(Finding(id, level, message, remedy, stops=True if level == "error" else None), corrected)

    def add(self, finding: Finding, corrected: bool = False) -> None:
        self.findings.append(finding)
        if corrected:
            self.corrected.append(finding)

    def require(self, finding: Finding, name: str, *values: str) -> None:
        """Reports a flag that is missing or has the wrong value, and sets it."""
        if self.is_open and not self.last(name) and finding.level == "error":
            finding = replace(finding, level="unknown", stops=None)
        self.add(finding, self.set(name, *values))

    def swap(self, argument: Argument, *words: str | Word) -> bool:
        """Puts other words in its place. Returns whether the printed command shows that, as no file is changed."""
        place, own = argument.words[0].place, argument.words
        placed = [Word(word, place=place) if isinstance(word, str) else word for word in words]
        if len(own) > 1 and len(placed) == len(own):
            placed = [replace(new, place=old.place) for new, old in zip(placed, own, strict=True)]
        else:
            placed = [replace(word, place=place) for word in placed]
        index = self.arguments.index(argument)
        parsed = vllm_arguments.parse(placed, self.release)
        self.arguments[index : index + 1] = [replace(new, file=argument.file) for new in parsed]
        return not argument.file

    def drop(self, name: str) -> bool:
        dropped = [self.swap(argument) for argument in self.find(name)]
        return all(dropped)

    def set(self, spelling: str, *values: str) -> bool:
        """On the command line, which overrides a file."""
        if spelling not in self.release.table:
            return False
        own = [argument for argument in self.find(self.release.table[spelling][0].name) if not argument.file]
        for argument in own[:-1]:
            self.swap(argument)
        if own:
            return self.swap(own[-1], spelling, *values)
        words = [Word(text, place=self.end) for text in (spelling, *values)]
        self.arguments += vllm_arguments.parse(words, self.release)
        return True


def start(words: list[Word], release: Release) -> Draft:
    return Draft(release, vllm_arguments.parse(words, release), words[-1].place if words else None)


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str, skipkeys=True)
