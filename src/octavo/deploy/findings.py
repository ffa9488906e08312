"""One thing that a check found."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

# Only an error makes the verdict no.
Level = Literal["error", "warning", "unknown", "note"]


@dataclass(frozen=True)
class Finding:
    id: str
    level: Level
    message: str
    remedy: str = ""
    command: str = ""  # that carries the remedy out
    # For an error: vLLM refuses to start. False: it starts, and may answer wrongly. None: either can happen.
    stops: bool | None = None
    # For a rule about an engine:
    source: str = ""
    versions: str = ""
    evidence: str = ""  # ran, read or reported


def passed(findings: Iterable[Finding]) -> bool:
    return all(finding.level != "error" for finding in findings)


def starts(findings: Iterable[Finding]) -> bool | None:
    """None: not known."""
    doubts = [one.stops if one.level == "error" else None for one in findings if one.level in ("error", "unknown")]
    return False if True in doubts else None if None in doubts else True


def listed(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """The gravest first."""
    return [asdict(one) for one in sorted(dict.fromkeys(findings), key=lambda one: get_args(Level).index(one.level))]


def sentence(finding: Finding) -> str:
    return " ".join(filter(None, (finding.message, finding.remedy, finding.command and f"Run: {finding.command}")))
