"""Reading a vLLM log: the root cause of a failure, and which warnings matter."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.deploy import findings
from octavo.deploy.findings import Finding
from octavo.deploy.signatures import SIGNATURES, Signature
from octavo.errors import OctavoError, explain
from octavo.files import open_text

MAX_BYTES, MAX_LINE, MAX_QUOTE, MAX_UNKNOWN = 256 << 20, 2000, 400, 8
# A server that fails in a loop logs without end, and its first failures are the ones that matter.
MAX_KEPT = 5000

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What journald, Compose or kubectl, a runtime's clock, Slurm, torchrun and vLLM put before a line, in that order.
_PREFIX = re.compile(
    r"(?:(?:[A-Z][a-z]{2} +\d+ [\d:.]+|\d{4}-\d\d-\d\dT\S+) [\w.-]+ [\w.-]+\[\d+\]: )?"
    r"(?:[\w.-]+ +\| |\[pod/[\w./-]+\] )?(?:\[?\d{4}-\d\d-\d\d[T ]\d\d:\S+ (?:std(?:out|err) [FP] )?)?"
    r"(?: {0,3}\d+: |\[default\d+\]:)?(?:\[rank\d+\]: ?)?(?P<process>(?:\([\w:. -]+ pid=\d+[^)]*\) ?)*)"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.,]+ \[?[^\]]*\] ?)?(?:\[rank\d+\]: ?)?"
)
_RAISED = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*(?:Error|Exception|Failed|Unsupported)|Exception|KeyboardInterrupt)(?::|$)")
_FRAME = re.compile(r'\s*File "(?:.*?(?:site|dist)-packages/)?(.+)", line (\d+), in (\S+)')
# These only say that something else failed.
_ECHOES = re.compile(
    r"Engine core initialization failed|WorkerProc (initialization )?failed|Worker failed with error|EngineDeadError"
    r"|Engine process failed to start|CancelledError|KeyboardInterrupt|BrokenPipeError|EOFError"
)
_FIGURES = {
    "vllm": r"(?:LLM engine \(v|API server version |\s\sversion )(\d[\w.+]*)",
    "weights_gib": r"(?:Model loading|Loading model weights) took ([\d.]+) ?G",
    "kv_memory_gib": r"Available KV cache memory: ([\d.]+) GiB",
    "kv_tokens": r"KV cache size: ([\d,]+) tokens",
    "max_concurrency": r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x",
    "request": r"Maximum concurrency for ([\d,]+) tokens per request",
}
_ANY = re.compile("|".join(f"(?:{one.pattern.replace('(?i)', '')})" for one in SIGNATURES), re.IGNORECASE)


@dataclass
class _Failure:
    line: int
    text: str
    where: str  # the innermost frame
    code: str  # that frame's statement


def read(file: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return _read(Path(file).expanduser())
    except OSError as error:
        raise explain(error) from None


def _read(path: Path) -> dict[str, Any]:
    failures: list[_Failure] = []
    first: dict[Signature | str, tuple[int, str]] = {}
    figures: dict[str, str] = {}
    counts, others = Counter[Signature | str](), defaultdict[str, _Process](_Process)
    is_vllm = False
    for number, process, level, text in _lines(path):
        is_vllm = is_vllm or bool(level)
        figures |= {key: hit[1] for key, form in _FIGURES.items() if level and (hit := re.search(form, text))}
        # A traceback that is logged as a warning was handled.
        handled = level in ("DEBUG", "INFO", "WARNING")
        follower = others[process if process in others or len(others) < MAX_KEPT else ""]
        quoted = follower.feed(number, text, [] if handled or len(failures) >= MAX_KEPT else failures)
        known = None if quoted else _recognise(text, causes=not handled)
        strange = level == "WARNING" and text.strip() and not quoted and len(first) < MAX_KEPT
        if key := known or (re.sub(r"\d+", "0", text) if strange else None):
            first.setdefault(key, (number, text))
            counts[key] += 1

    found = _causes(failures, first) + _remarks(first, counts)
    if not found and not is_vllm:
        message = "This has no line of vLLM's, and no traceback."
        found = [Finding("not-a-log", "unknown", message, "Save both of vLLM's streams: vllm serve ... > FILE 2>&1")]
    numbers: dict[str, Any] = {key: value if key == "vllm" else _number(value) for key, value in figures.items()}
    found += _two_figures(numbers.get("kv_tokens"), numbers.get("max_concurrency"), numbers.pop("request", None))
    return {"ok": findings.passed(found), "findings": findings.listed(found), "logged": numbers}


def _lines(path: Path) -> Iterator[tuple[int, str, str, str]]:
    if not path.exists() or path.is_dir():
        raise OctavoError(f"There is no log {str(path)!r}. Give --log a file of vLLM's output.")
    too_long = OctavoError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Give the part around the failure.")
    if path.stat().st_size > MAX_BYTES:
        raise too_long
    number, size, starts = 0, 0, True
    with open_text(path, errors="replace") as file:
        while piece := file.readline(MAX_LINE):
            if (size := size + len(piece)) > MAX_BYTES:  # A pipe has no size beforehand.
                raise too_long
            first, starts = starts, piece.endswith("\n")
            if not first:
                continue
            number += 1
            line = _CONTROL.sub("", piece).replace("\xa0", " ").replace("\ufeff", "").rstrip()
            prefix = _PREFIX.match(line)
            assert prefix
            yield number, prefix["process"].strip(), prefix["level"] or "", line[prefix.end() :]


class _Process:
    """Follows one process's tracebacks, whose lines may be mixed with those of others."""

    def __init__(self) -> None:
        self.where, self.code = "", ""
        self.more: deque[_Failure] = deque()

    def feed(self, number: int, text: str, failures: list[_Failure]) -> bool:
        """Whether the line is part of a traceback."""
        if frame := _FRAME.match(text):
            self.where, self.code = "{}:{}, in {}".format(*frame.groups()), ""
        elif _RAISED.match(text.lstrip()) and not (self.where and text.startswith("    ") and not self.code):
            failures.append(_Failure(number, text.strip(), self.where, self.code))
            # pydantic, and a list of reasons, give the cause on the lines that follow.
            self.more = deque(failures[-1:] * 2 * (text.endswith(":") or "validation error" in text))
            self.where = self.code = ""
        elif self.more and text.startswith(" "):
            self.more.pop().text += f" {text.strip()}"
        elif self.where and text.startswith(" "):
            self.code = self.code or text.strip()
        else:
            self.more.clear()
            return text.startswith(("Traceback (most", "During handling of", "The above exception"))
        return True


def _recognise(text: str, causes: bool) -> Signature | None:
    candidates = (one for one in SIGNATURES if causes or one.level != "error") if _ANY.search(text) else ()
    return next((one for one in candidates if re.search(one.pattern, text)), None)


def _causes(failures: list[_Failure], first: dict[Signature | str, tuple[int, str]]) -> list[Finding]:
    """The first failure that is known or, failing that, the first that is more than an echo of another."""
    signed = ((one, _recognise(f"{one.text} {one.code}", causes=True)) for one in failures)
    known = [(one, signature) for one, signature in signed if signature and signature.level == "error"]
    # An NPU's driver, and the shell, print their errors outside any traceback.
    bare = ((key, *place) for key, place in first.items() if isinstance(key, Signature) and key.level == "error")
    known += [(_Failure(line, text.strip(), "", ""), key) for key, line, text in bare]
    own = [one for one in failures if not _ECHOES.search(one.text)]
    found: dict[str, Finding] = {}
    for one, signature in known:
        if signature.id not in found:
            found[signature.id] = _cause(one, failures, signature, not found)
    if found or own:
        return list(found.values()) or [_cause(own[0], failures, None, True)]
    if echo := next((one for one in failures if re.search("ngine|Worker", one.text)), None):
        message = f"vLLM failed, but the cause is not in this log. Line {echo.line} has only: {echo.text[:MAX_QUOTE]}"
        remedy = "Give the whole log, with standard error. If that is all, the system may have killed it for memory."
        return [Finding("cause-missing", "error", message, remedy, stops=True)]
    return []


def _cause(one: _Failure, failures: list[_Failure], known: Signature | None, is_root: bool) -> Finding:
    times = sum(other.text == one.text for other in failures)
    place = f"line {one.line}" + f", {times} times" * (times > 1) + f", at {one.where}" * bool(one.where)
    quote = one.text if ":" in one.text or not one.code else f"{one.text} on `{one.code}`"
    message = f"{'Root cause' if is_root else 'Also'} ({place}): {quote[:MAX_QUOTE].rstrip('.')}."
    if known:
        return Finding(known.id, "error", f"{message} {known.meaning}", known.remedy, known.command, True)
    remedy = "Octavo does not know this error. Rule out the checkpoint first."
    return Finding("root-cause", "error", message, remedy, "octavo check CHECKPOINT --gpu NAME", True)


def _remarks(first: dict[Signature | str, tuple[int, str]], counts: Counter[Signature | str]) -> list[Finding]:
    found, strangers = [], []
    for key, (line, text) in first.items():
        times = f", {counts[key]} times" * (counts[key] > 1)
        quote = f"'{text.strip()[: MAX_QUOTE // 2]}' (line {line}{times})"
        if isinstance(key, str):
            strangers.append(Finding("other-warning", "unknown", f"Not a warning that Octavo knows: {quote}."))
        elif key.level != "error":
            message = f"{quote} is {'harmless' if key.level == 'note' else 'a risk'}: {key.meaning}"
            found.append(Finding(key.id, key.level, message, key.remedy, key.command))
    if rest := strangers[MAX_UNKNOWN:]:
        found.append(Finding("other-warning", "unknown", f"{len(rest)} more warnings are not shown."))
    return strangers[:MAX_UNKNOWN] + found


def _two_figures(tokens: float | None, concurrency: float | None, request: float | None) -> list[Finding]:
    if not (tokens and concurrency and request) or concurrency * request < 1.1 * tokens:
        return []
    message = (
        f"It logs {tokens:,} tokens of cache, and yet {concurrency}x at {request:,} tokens a request. Up to 0.20.0, "
        f"vLLM counts too few for a model with several kinds of layer: about {round(concurrency * request, -3):,.0f} "
        "are usable."
    )
    return [Finding("two-figures", "note", message, "Go by the concurrency.", "octavo plan MODEL --gpu NAME")]


def _number(text: str) -> float | None:
    digits = text.replace(",", "")
    return int(digits) if digits.isdigit() else float(digits) if re.fullmatch(r"\d+\.\d+", digits) else None
