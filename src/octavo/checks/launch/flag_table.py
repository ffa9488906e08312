"""The flags of `vllm serve` in each release. `tools/vllm_flags.py` generates `flag_table.json`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from packaging.version import Version

from octavo.deploy.findings import Level


@dataclass(frozen=True)
class Flag:
    name: str
    # boolean (it has a --no- form), switch, int, float, size (such as 8k), size-or-auto, json, json-or-text, text, or
    # name (text whose case and dashes do not count)
    type: str = "text"
    nargs: str = ""  # as in argparse
    default: str | None = None  # None where vLLM decides as it starts
    aliases: tuple[str, ...] = ()
    negations: tuple[str, ...] = ()  # besides --no-NAME
    choices: tuple[str, ...] = ()
    registered: tuple[str, ...] = ()  # choices that a plugin can add to
    keys: tuple[str, ...] = ()  # of its JSON
    traits: tuple[str, ...] = ()  # deprecated, repeatable, optional (it takes None), strict (it refuses other keys)

    @property
    def is_switch(self) -> bool:
        return self.type in ("boolean", "switch")


# For each spelling, its flag, and False if the spelling turns that off.
Table = dict[str, tuple[Flag, bool]]


@dataclass(frozen=True)
class Release:
    version: Version
    stock: bool = True  # False for a nightly build or a fork, whose flags may differ

    @property
    def listed(self) -> str:
        """The last listed release up to this one, or else the oldest."""
        return next((known for known in reversed(releases()) if Version(known) <= self.version), releases()[0])

    @property
    def table(self) -> Table:
        return table(self.listed)

    @property
    def predates_table(self) -> bool:
        return self.version < Version(releases()[0])

    @property
    def is_covered(self) -> bool:
        return self.stock and not self.predates_table and self.version <= Version(releases()[-1])

    def since(self, version: str) -> bool:
        return self.version >= Version(version)

    def refusal(self, accepts: Callable[[Table], object]) -> Level:
        """The level for what `table` refuses. A release between two listed ones may have what the later one has."""
        if not self.is_covered:
            return "unknown"
        later = next(known for known in releases() if Version(known) >= self.version)
        return "unknown" if later != self.listed and accepts(table(later)) else "error"

    def first_with(self, accepts: Callable[[Table], object]) -> str | None:
        """The next release that accepts something."""
        return next((known for known in releases() if Version(known) > self.version and accepts(table(known))), None)

    def last_with(self, accepts: Callable[[Table], object]) -> str | None:
        earlier = (known for known in reversed(releases()) if Version(known) < self.version)
        return next((known for known in earlier if accepts(table(known))), None)


def releases() -> list[str]:
    return _data()["releases"]


@cache
def table(release: str) -> Table:
    spellings: Table = {}
    for name, record in _data()["flags"].items():
        if not _holds(record["releases"], release):
            continue
        facts: dict[str, Any] = {
            kind: tuple(value for value, ranges in values.items() if _holds(ranges, release))
            for kind, values in record.items()
            if kind != "releases"
        }
        single = {kind: values[0] for kind in ("type", "nargs", "default") if (values := facts.pop(kind, None))}
        flag = Flag(name, **single, **facts)
        negations = [f"--no-{name[2:]}"] * (flag.type == "boolean") + list(flag.negations)
        spellings |= dict.fromkeys((name, *flag.aliases), (flag, True)) | dict.fromkeys(negations, (flag, False))
    return spellings


def completions(spelling: str, table: Table) -> list[str]:
    """What argparse could take a spelling for: itself, or each flag that it is a prefix of."""
    if spelling in table:
        return [spelling]
    matches = {(flag.name, on): full for full, (flag, on) in reversed(table.items()) if full.startswith(spelling)}
    return sorted(matches.values()) if spelling.strip("-") else []


@cache
def _holds(ranges: str, release: str) -> bool:
    if ranges == "*":
        return True
    ends = (map(Version, run.split("-")) for run in ranges.split())
    return any(first <= Version(release) <= last for first, last in ends)


@cache
def _data() -> dict[str, Any]:
    return json.loads(files(__package__).joinpath("flag_table.json").read_bytes())
