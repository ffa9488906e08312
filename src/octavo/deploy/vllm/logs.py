"""Reading a log of vLLM's or SGLang's: whether it started, the root cause of a failure, and which warnings matter."""

import os
import re
from typing import Any

from octavo.deploy import findings
from octavo.deploy.findings import Finding
from octavo.deploy.known_lines import ascend_errors, endings, lookup
from octavo.deploy.known_lines.known_line import CHECK_ON_GPU, Engine, KnownLine, command_for
from octavo.deploy.tracebacks import Failure
from octavo.deploy.vllm.log_lines import read_lines
from octavo.deploy.vllm.log_scan import Scan, Tally, scan
from octavo.errors import from_os_error
from octavo.util.files import local_path

MAX_QUOTE, MAX_UNKNOWN = 400, 8
# A shorter message may stand in another by chance, and only a log's first few exceptions can be its cause.
MIN_MESSAGE, MAX_ORIGINALS = 16, 50

_Cause = tuple[Failure, KnownLine | None]


def read(file: str | os.PathLike[str]) -> dict[str, Any]:
    """`outcome` is `failed`, `not-started`, `started` or `not-a-log`. `engine` is `vllm` or `sglang`."""
    path = local_path(file)
    try:
        log = scan(read_lines(path))
    except OSError as error:
        raise from_os_error(error) from None
    if not log.is_log:
        message = "This is not a log of vLLM's or SGLang's: it has none of their lines, no traceback and no crash."
        remedy = "Save both streams as plain text: vllm serve ... > FILE 2>&1"
        listed = findings.as_json([Finding("not-a-log", "error", message, remedy)])
        return {"ok": False, "outcome": "not-a-log", "engine": None, "findings": listed, "logged": {}}

    causes = _causes(log)
    if causes:
        outcome, report = "failed", causes
    elif log.started:
        outcome, report = "started", []
    else:
        outcome, report = "not-started", [_no_start(log)]
    report += _unknown_errors(log) + _warnings(log.warnings, log.engine)
    numbers: dict[str, Any] = {key: value if key == "vllm" else _number(value) for key, value in log.figures.items()}
    report += _two_figures(numbers.get("kv_tokens"), numbers.get("max_concurrency"), numbers.pop("request", None))
    return {
        "ok": findings.passed(report),
        "outcome": outcome,
        "engine": log.engine.lower(),
        "findings": findings.as_json(report),
        "logged": numbers,
    }


def _causes(log: Scan) -> list[Finding]:
    """The failures that best explain the log, with the root cause first."""
    causes = _named_causes(log.failures, log.engine) or _last_resort(log)
    first_of_kind: dict[str, _Cause] = {}
    for failure, known_line in sorted(causes, key=lambda cause: cause[0].line):
        first_of_kind.setdefault(known_line.id if known_line else "", (failure, known_line))
    return [
        _cause(failure, known and ascend_errors.reconcile(known, first_of_kind), log, is_root=index == 0)
        for index, (failure, known) in enumerate(first_of_kind.values())
    ]


def _named_causes(failures: list[Failure], engine: Engine) -> list[_Cause]:
    """The known errors, or else the first unknown one, or else the first secondary one, and then the crashes."""
    known: list[_Cause] = []
    secondary: list[_Cause] = []
    unknown: list[_Cause] = []
    crashes: list[_Cause] = []
    deaths: list[_Cause] = []
    for failure in _without_repeats(failures):
        ending = endings.ending(failure.text)
        if known_line := lookup.cause(f"{failure.text} {failure.code}", failure.frames, engine):
            (secondary if _is_secondary(failure, known_line) else known).append((failure, known_line))
        elif ending is endings.DEAD_WORKER:
            deaths.append((failure, ending))
        elif ending and ending is not endings.FAILED_EXIT:
            crashes.append((failure, ending))
        elif _is_unknown_exception(failure):
            unknown.append((failure, None))
    # A library may print an exception that it has handled, but seldom with its frames.
    unknown.sort(key=lambda cause: not cause[0].where)
    if secondary and unknown and not unknown[0][0].where and secondary[0][0].where:
        unknown = []
    causes = (known or unknown[:1] or secondary[:1]) + crashes
    # A worker's death is the root cause only if nothing before it, and no crash, explains it.
    if deaths and not crashes and all(deaths[0][0].line < failure.line for failure, _ in causes):
        causes += deaths[:1]
    return causes


def _without_repeats(failures: list[Failure]) -> list[Failure]:
    """Other processes and outer handlers quote an exception's message, without the frames that say what it means."""
    originals: dict[str, Failure] = {}
    for failure in failures:
        message = failure.text.partition(": ")[2][:MAX_QUOTE]
        is_new = len(originals) < MAX_ORIGINALS and not any(earlier in failure.text for earlier in originals)
        if failure.where and len(message) >= MIN_MESSAGE and is_new and not endings.ECHO.search(failure.text):
            originals[message] = failure
    return [
        failure
        for failure in failures
        if endings.ending(failure.text)
        or all(failure is original or message not in failure.text for message, original in originals.items())
    ]


def _is_secondary(failure: Failure, known: KnownLine) -> bool:
    # An import error with no frames is usually a library's report of an optional part.
    return known.secondary or (not failure.where and failure.text.startswith(("ImportError", "ModuleNotFoundError")))


def _is_unknown_exception(failure: Failure) -> bool:
    text = failure.text
    if not text or endings.ECHO.search(text) or endings.VAGUE.search(text):
        return False
    # An exception may quote the exit status of a command that it ran.
    return not endings.ending(text) or (bool(failure.where) and not endings.FAILED_EXIT.matches(text))


def _last_resort(log: Scan) -> list[_Cause]:
    """The most informative failure, when none names a cause."""
    candidates: list[_Cause] = [(failure, None) for failure in log.failures if not failure.text]
    candidates += [(failure, endings.CAUSE_MISSING) for failure in log.failures if endings.ECHO.search(failure.text)]
    candidates += [(failure, None) for failure in log.failures if endings.VAGUE.search(failure.text)]
    if not candidates and log.error_lines.first:
        # It is taken out so that it is not listed again among the other errors.
        return [(log.error_lines.first.pop(next(iter(log.error_lines.first))), None)]
    candidates += [(failure, endings.FAILED_EXIT) for failure in log.failures]
    return candidates[:1]


def _cause(failure: Failure, known: KnownLine | None, log: Scan, is_root: bool) -> Finding:
    place = _place(failure, sum(other.text == failure.text for other in log.failures))
    if not failure.text:
        message = f"A traceback is cut off before its exception ({place})."
        return Finding("cut-traceback", "error", message, "Give the whole log, with standard error.", stops=True)
    quote = failure.text if ":" in failure.text or not failure.code else f"{failure.text} on `{failure.code}`"
    label = "Root cause" if is_root else "Also"
    if known in (endings.CAUSE_MISSING, endings.FAILED_EXIT):
        label = "Failed"
    message = f"{label} ({place}): {quote[:MAX_QUOTE].rstrip('.')}."
    if known:
        known = known.for_engine(log.engine)
        return Finding(known.id, "error", f"{message} {known.meaning}", known.remedy, known.command, True)
    remedy = "Octavo does not know this error. Rule out the checkpoint first."
    return Finding("root-cause", "error", message, remedy, command_for(CHECK_ON_GPU, log.engine), True)


def _no_start(log: Scan) -> Finding:
    if log.stop_request:
        message = f"{log.engine} was told to stop before it had started, at {_quote(log.stop_request)}."
        remedy = "If a supervisor stopped it, allow more time for the start, as with a longer Kubernetes startup probe."
    else:
        message = f"The log ends before {log.engine} has started"
        message += f", at {_quote(log.last_message)}." if log.last_message else "."
        remedy = (
            "If it is still loading, check again later. If it is gone, save standard error too, "
            "and look for an out-of-memory kill in dmesg or the container's status."
        )
    return Finding("no-start", "error", message, remedy)


def _unknown_errors(log: Scan) -> list[Finding]:
    messages = [
        f"{words}: {_quote(entry, tally.counts[kind])}."
        for words, tally in (
            ("Also logged as an error", log.error_lines),
            (f"{log.engine} went on after an error", log.outlived),
        )
        for kind, entry in tally.first.items()
    ]
    return _first_few("other-error", messages, "errors")


def _warnings(warnings: Tally, engine: Engine) -> list[Finding]:
    known, unknown = [], []
    for kind, entry in warnings.first.items():
        quote = _quote(entry, warnings.counts[kind])
        if isinstance(kind, str):
            unknown.append(f"Not a warning that Octavo knows: {quote}.")
        else:
            remark = kind.for_engine(engine)
            message = f"{quote} is {'harmless' if remark.level == 'note' else 'a risk'}: {remark.meaning}"
            known.append(Finding(remark.id, remark.level, message, remark.remedy, remark.command))
    return _first_few("other-warning", unknown, "warnings") + known


def _first_few(id: str, messages: list[str], noun: str) -> list[Finding]:
    shown = messages[:MAX_UNKNOWN]
    if rest := messages[MAX_UNKNOWN:]:
        shown.append(f"{len(rest)} more {noun} are not shown.")
    return [Finding(id, "unknown", message) for message in shown]


def _quote(entry: Failure, times: int = 1) -> str:
    return f"'{entry.text[: MAX_QUOTE // 2]}' ({_place(entry, times)})"


def _place(entry: Failure, times: int) -> str:
    parts = [f"line {entry.line}"]
    if times > 1:
        parts.append(f"{times} times")
    if entry.where:
        parts.append(f"at {entry.where}")
    return ", ".join(parts)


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
    if digits.isdigit():
        return int(digits)
    return float(digits) if re.fullmatch(r"\d+\.\d+", digits) else None
