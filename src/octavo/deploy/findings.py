"""The errors, warnings and notes that `check` and `plan` report."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

# Only an error makes the verdict no.
Level = Literal["error", "warning", "unknown", "note"]
_DOUBTFUL = "error", "unknown"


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
    engine: str = ""  # whose versions those are


def passed(findings: Iterable[Finding]) -> bool:
    return all(finding.level != "error" for finding in findings)


def starts(findings: Iterable[Finding]) -> bool | None:
    """Whether vLLM will start, or None if that is not known."""
    stops = {finding.stops if finding.level == "error" else None for finding in findings if finding.level in _DOUBTFUL}
    if True in stops:
        return False
    return None if None in stops else True


def as_json(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """As JSON, without repeats and with the most severe first."""
    return list(map(asdict, sorted(dict.fromkeys(findings), key=lambda finding: get_args(Level).index(finding.level))))


def sentence(finding: Finding) -> str:
    return " ".join(filter(None, (finding.message, finding.remedy, finding.command and f"Run: {finding.command}")))
