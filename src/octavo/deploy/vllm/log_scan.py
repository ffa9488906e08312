"""One pass over a log's lines, which keeps its failures, its warnings and whether the engine started."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from octavo.deploy.known_lines import endings, lookup
from octavo.deploy.known_lines.known_line import Engine, KnownLine
from octavo.deploy.tracebacks import MAX_PROCESSES, Failure, Follower
from octavo.deploy.vllm import log_patterns
from octavo.deploy.vllm.log_lines import Line

# A server that fails in a loop logs without end, and its first failures are the ones that matter.
MAX_KEPT = 2000
MAX_MESSAGE, MAX_BARE_LINES = 400, 3

_FIGURES = {
    "vllm": re.compile(r"(?:LLM engine \(v|server version |\s\sversion )(\d[\w.+]*)"),
    "weights_gib": re.compile(
        r"(?:(?:Model loading|Loading model weights) took |Load weight end\..*usage=)([\d.]+) ?G"
    ),
    "kv_memory_gib": re.compile(r"Available KV cache memory: ([\d.]+) GiB"),
    "kv_tokens": re.compile(r"(?:KV cache size: |^max_total_num_tokens=)(\d(?:,?\d)*)"),
    "max_concurrency": re.compile(r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x"),
    "request": re.compile(r"Maximum concurrency for ([\d,]+) tokens per request"),
}
_ANY_FIGURE = re.compile(r"LLM engine| version |oading|KV cache [ms]|Maximum concurrency|Load weight end|max_total_num")
# Two plain words before an error, or five in a row around it, suggest a sentence about the error.
_SENTENCE = re.compile(r"(?: [a-z]++,?){5} ")
_PROSE = re.compile(r"(?<!\S)[A-Za-z][a-z]*+,? [a-z]++[,:]? ")
_EXCEPTION_REPR = re.compile(r"\w+Error\(['\"]")


@dataclass
class Tally:
    """The first line of each kind, and how many lines there were of that kind."""

    first: dict[KnownLine | str, Failure] = field(default_factory=dict)
    counts: Counter[KnownLine | str] = field(default_factory=Counter)

    def add(self, entry: Failure, known_line: KnownLine | None = None) -> None:
        kind = known_line or re.sub(r"\d+", "0", entry.text)
        if known_line or kind in self.first or len(self.first) < MAX_KEPT:
            self.first.setdefault(kind, entry)
            self.counts[kind] += 1


@dataclass
class Scan:
    is_log: bool = False
    engine: Engine = "vLLM"
    is_server: bool = False
    # These three describe the latest launch, since a supervisor may start vLLM again in the same log.
    started: bool = False
    finished: bool = False  # An offline run has done its work.
    stop_request: Failure | None = None

    last_message: Failure | None = None
    figures: dict[str, str] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    # These are failures too, unless vLLM shows afterwards that it still works.
    suspects: list[Failure] = field(default_factory=list)
    error_lines: Tally = field(default_factory=Tally)  # the unknown ones since vLLM last showed that it works
    outlived: Tally = field(default_factory=Tally)  # errors after which it went on
    warnings: Tally = field(default_factory=Tally)
    # Each process's latest warning or error, with its header, while further lines may still belong to it.
    open_messages: dict[str, tuple[str, Failure]] = field(default_factory=dict)


def scan(lines: Iterable[Line]) -> Scan:
    log, follower, has_header, is_binary = Scan(), Follower(), False, False
    for line in lines:
        has_header = has_header or line.has_header or bool(line.process)
        log.is_server = log.is_server or "(APIServer" in line.process
        is_binary = is_binary or "\0" in line.text
        if log.engine == "vLLM" and log_patterns.SGLANG.search(line.own_text):
            log.engine = "SGLang"
        has_header = has_header or (log.engine == "SGLang" and bool(line.header))
        if follower.feed(line):
            log.open_messages.pop(line.process, None)
        elif line.text:
            _read_progress(log, line, follower)
            _read_message(log, line)
        _take_tracebacks(log, follower, line)
    follower.close()
    _take_tracebacks(log, follower, None)
    log.failures = sorted(log.failures + log.suspects, key=lambda failure: failure.line)
    # An engine's message that was pasted alone reads like prose.
    if log.failures and log.last_message and log.last_message.line <= MAX_BARE_LINES:
        log.is_log = log.is_log or bool(lookup.cause(log.failures[0].text))
    # A program or a library holds the texts of errors too.
    log.is_log = has_header or ((log.is_log or log.started) and not is_binary)
    return log


def _take_tracebacks(log: Scan, follower: Follower, line: Line | None) -> None:
    for failure in follower.failures:
        if failure.where or not line or not _PROSE.search(line.text.removesuffix(failure.text)):
            log.is_log = True
        if failure.severity == "ignored":
            log.warnings.add(failure)
        else:
            _add_failure(log, failure)
    follower.failures.clear()


def _read_progress(log: Scan, line: Line, follower: Follower) -> None:
    text = line.own_text
    if (line.level or line.header) and _ANY_FIGURE.search(text):
        log.figures |= {key: figure[1] for key, form in _FIGURES.items() if (figure := form.search(text))}
    mark = log_patterns.PROGRESS.search(text)
    if not mark or (not line.has_header and _PROSE.search(text, 0, mark.start()) and "INFO" not in text):
        return
    if log_patterns.LAUNCH.search(text):
        log.is_server = log.is_server or "server version" in text
        follower.close()
        _take_tracebacks(log, follower, None)
        # Imports may print errors before a launch's first line, but a traceback there ended an earlier launch.
        if log.started or any(suspect.where for suspect in log.suspects):
            log.failures += log.suspects[: MAX_KEPT - len(log.failures)]
            log.suspects = []
        log.started, log.finished, log.stop_request = False, False, None
    elif log_patterns.STOP_REQUEST.search(text):
        _request_stop(log, Failure(line.number, line.text.strip()))
    elif log_patterns.STATISTICS.search(text):
        # A server goes on logging these after its engine has died, so they excuse no error.
        log.started = True
    elif not _is_early(log, text):
        log.started, log.finished = True, bool(log_patterns.FINISHED.search(text))
        if not log.failures:
            _excuse_errors(log)


def _is_early(log: Scan, text: str) -> bool:
    """vLLM's server opens its port after its engine is ready, and SGLang's warms up after it has opened its port."""
    if log.engine == "SGLang":
        return bool(log_patterns.PORT_OPEN.search(text))
    return log.is_server and bool(log_patterns.ENGINE_READY.search(text))


def _excuse_errors(log: Scan) -> None:
    for failure in log.suspects:
        log.outlived.add(failure)
    for kind, entry in log.error_lines.first.items():
        log.outlived.add(entry)
        if kind in log.outlived.counts:
            log.outlived.counts[kind] += log.error_lines.counts[kind] - 1
    if log.suspects or log.error_lines.first:
        log.suspects, log.error_lines = [], Tally()


def _request_stop(log: Scan, request: Failure) -> None:
    if log.stop_request:
        return
    log.stop_request = request
    # asyncio answers Ctrl-C by cancelling its tasks, and prints that before the KeyboardInterrupt.
    for failures in log.failures, log.suspects:
        if failures and "CancelledError" in failures[-1].text:
            failures.pop()


def _read_message(log: Scan, line: Line) -> None:
    text = line.own_text
    entry = log.last_message = Failure(line.number, line.text.strip())
    header, message = log.open_messages.pop(line.process, ("", entry))
    # C++ prints an uncaught exception's message on the next line.
    if "what():" in text and log.failures and log.failures[-1].line == line.number - 1:
        log.failures[-1].text += f" {text[text.index('what():') :]}"
    elif _is_failure(line):
        _add_failure(log, entry)
        is_prose = _PROSE.match(entry.text) or (_SENTENCE.search(text) and not _EXCEPTION_REPR.match(entry.text))
        log.is_log = log.is_log or not is_prose or bool(endings.ANY_ENDING.match(entry.text))
    elif log_patterns.SERVER_ERROR.search(text):
        log.outlived.add(entry)
    elif header and header == line.header and _continues(message, text):
        if len(message.text) < MAX_MESSAGE:
            message.text += f" {entry.text}"
        entry = message
    elif line.level == "ERROR":
        (log.outlived if log.stop_request else log.error_lines).add(entry)
        log.is_log = log.is_log or not _PROSE.match(entry.text)
    elif (remark := lookup.remark(text)) or (line.level == "WARNING" and line.has_header):
        log.warnings.add(entry, remark)
    is_listed = (
        line.has_header and line.level != "INFO" and not (log.failures[-1:] == [entry] or log.suspects[-1:] == [entry])
    )
    if is_listed and len(log.open_messages) < MAX_PROCESSES:
        log.open_messages[line.process] = line.header, entry


def _continues(message: Failure, text: str) -> bool:
    """A logger repeats its header on a message's later lines. A call that logs again starts with the same words."""
    return text.split()[:2] != message.text.split()[:2] and not lookup.remark(text)


def _is_failure(line: Line) -> bool:
    text = line.own_text
    if line.level == "INFO" or log_patterns.STATISTICS.search(text):
        return False
    if line.level == "WARNING" and line.has_header:
        # vLLM reports the death of its engine core as a warning.
        return endings.DEAD_WORKER.matches(text)
    # SGLang logs no levels, and its notices may quote the errors that it has handled.
    has_no_level = bool(line.header) and not line.level
    if has_no_level and lookup.remark(text):
        return False
    is_echo = (line.level == "ERROR" or has_no_level) and endings.ECHO.search(text)
    return bool(is_echo or lookup.cause(text) or endings.ending(text) or endings.is_stopped(text))


def _add_failure(log: Scan, failure: Failure) -> None:
    text = failure.text
    if re.fullmatch(r"SystemExit: (0|None)", text):
        return
    ending, is_echo = endings.ending(text), endings.ECHO.search(text)
    is_dead = ending is endings.DEAD_WORKER
    # The processes of a server that was told to stop notice one another's exits.
    if log.stop_request and (is_dead or (not ending and (is_echo or endings.VAGUE.search(text)))):
        return
    if endings.is_stopped(text) and not is_dead:
        _request_stop(log, failure)
    elif log.finished and is_dead and "Engine core proc" in text:
        log.warnings.add(failure, endings.EXIT_AFTER_WORK)
    else:
        kept = log.failures if failure.severity == "fatal" or ending or is_echo else log.suspects
        if len(kept) < MAX_KEPT:
            kept.append(failure)
