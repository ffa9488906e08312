"""Finding Python's exceptions in a log by the structure of their tracebacks.

What stands before `File "...", line N` is the traceback's margin. The exception is the first later line that has the
same margin and is not indented, so neither the prefix nor the exception's name has to be known.
"""

import keyword
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from octavo.deploy.vllm.log_lines import Line

MAX_PROCESSES = 1000
# A traceback that has had no line for this long was cut off.
MAX_GAP = 1000
# These reach from a weight loader back to the model that called it.
MAX_FRAMES = 4

# Python's heading, an exception group's, rich's and IPython's.
_HEADING = re.compile(
    r"(\+ Exception Group |╭─+ |(?<!\S)[\w.]++ ++(?=Traceback.{24}$))?Traceback \(most recent call last"
)
_FRAME = re.compile(r'File "([^"]++)", line (\d++)(?:, in (\S++))?$|File (\S+):(\d++), in ([\w.<>]++)')
# IPython shows several lines of a frame, with an arrow at its statement.
_MARKED_STATEMENT = re.compile(r"-++> \d++ ++(.*)")
_CHAIN = re.compile(r"During handling of the above|The above exception was the direct cause")
_EXCEPTION = re.compile(r"(?!(?:DEBUG|INFO|WARNING|ERROR|CRITICAL):)([^\W\d][\w.<>]*+)(?:$|:(?:$| (?! *+\d++%)))")
# Outside a traceback, only its name shows that a line is an exception.
_NAMED_EXCEPTION = re.compile(
    r"(?<![\w.'\"`])(?:\w++\.)*+(?:(?:[A-Z]\w*)?(?:Error|Exception): \S|KeyboardInterrupt(?::|$))"
    r"|^[\w.]*\w(?:Error|Exception):?$"
)
# The field that pydantic names, which it does not indent.
_FIELD = re.compile(r"[\w.]++(?:$|  )")
_IGNORED = re.compile(r"Exception ignored |--- Logging error ---")
# An exception that nothing caught has one of these as its outermost frame.
_ENTRY_POINTS = "<module>", "_run_module_as_main", "_bootstrap"

# A fatal exception ended its process. The process may have outlived one that was logged as an error or that ended
# only a thread. An ignored one was printed after a warning, and a handled one was itself logged as a warning.
Severity = Literal["fatal", "logged", "ignored", "handled"]


@dataclass
class Failure:
    line: int
    text: str  # empty for a traceback that was cut off
    severity: Severity = "logged"
    where: str = ""  # the innermost frame
    code: str = ""  # that frame's statement
    callers: list[str] = field(default_factory=list)  # the frames just before it, each with its statement

    @property
    def frames(self) -> str:
        return "\n".join([*self.callers, f"{self.where} {self.code}"]) if self.where else ""


@dataclass
class _Traceback:
    margin: re.Pattern[str]
    failure: Failure
    has_heading: bool
    is_flush: bool = False  # The latest frame has lost its indentation, and so has its statement.


class _Stream:
    """The lines of one process and one logger, which may be mixed with those of others."""

    def __init__(self, failures: list[Failure]) -> None:
        self.failures = failures
        self.open: _Traceback | None = None
        self.ended: _Traceback | None = None
        self.reasons_left = 0
        # The line before a traceback says how grave it is.
        self.severity: Severity = "fatal"

    def feed(self, line: Line) -> bool:
        text = line.own_text
        if self.open and line.number - self.open.failure.line > MAX_GAP:
            self.close()
        if "Traceback (most recent call last" in text and (heading := _HEADING.search(text)):
            self.close()
            prefix = text[: heading.start()] + ("| " if heading[0].startswith("+") else "")
            self.open = _Traceback(_margin(prefix), Failure(line.number, "", self._severity(line)), True)
        elif "File " in text and (frame := _FRAME.search(text)):
            self._add_frame(line, frame)
        elif self.ended and _CHAIN.search(text):
            self.severity, self.reasons_left = self.ended.failure.severity, 0
        elif not (self._continues(line) or self._adds_reason(line) or self._names_exception(line)):
            if re.search(r"[A-Za-z]", self._unprefixed(line)):
                self.severity, self.reasons_left = _announced(line), 0
            return False
        return True

    def close(self) -> None:
        """Frames with no heading and no exception are a stack that something printed, unless they end in an assert."""
        if self.open and self.open.failure.severity != "handled":
            if self.open.failure.code.startswith("assert "):
                self.failures.append(replace(self.open.failure, text="AssertionError"))
            elif self.open.has_heading:
                self.failures.append(self.open.failure)
        self.open = None

    def _severity(self, line: Line) -> Severity:
        if line.level:
            return "logged" if line.level == "ERROR" else "handled"
        if line.header:
            # SGLang logs no levels, and its processes end when they say this.
            return "fatal" if " hit an exception: " in line.text else "logged"
        return self.severity

    def _unprefixed(self, line: Line) -> str:
        margin = self.ended.margin.match(line.text) if self.ended else None
        if margin:
            return line.text[margin.end() :]
        # Trailing spaces were stripped, so a blank line has only part of the margin.
        return "" if self.ended and self.ended.margin.fullmatch(f"{line.text} ") else line.text

    def _add_frame(self, line: Line, frame: re.Match[str]) -> None:
        prefix = line.text[: frame.start()]
        margin = _margin(prefix.removesuffix("  "))
        self.open = self.open or _Traceback(margin, Failure(line.number, "", self._severity(line)), False)
        failure = self.open.failure
        file, number, function = frame.group(1, 2, 3) if frame[1] else frame.group(4, 5, 6)
        if failure.severity == "ignored" and not failure.where and function in _ENTRY_POINTS:
            failure.severity = "fatal"
        if failure.where:
            failure.callers = [*failure.callers, f"{failure.where} {failure.code}"][1 - MAX_FRAMES :]
        failure.where = f"{re.split(r'(?:site|dist)-packages/', file)[-1]}:{number}"
        if function:
            failure.where += f", in {function}"
        self.open.margin, failure.line, failure.code = margin, line.number, ""
        self.open.is_flush = not prefix.endswith("  ")

    def _continues(self, line: Line) -> bool:
        margin = self.open.margin.match(line.text) if self.open else None
        if not (self.open and margin):
            return False
        failure, text = self.open.failure, line.text[margin.end() :]
        name = _EXCEPTION.match(text)
        # Code that has lost its indentation may be one keyword, such as `raise`.
        if name and not keyword.iskeyword(name[1]):
            self._end(self.open, line.number, text)
            return True
        if marked := _MARKED_STATEMENT.match(text):
            failure.code = marked[1]
            return True
        if text.startswith((" ", "--")) or (self.open.is_flush and text and not failure.code):
            failure.code = failure.code or text.strip()
            return True
        if text and not self.open.has_heading:
            self.open = None
        return False

    def _adds_reason(self, line: Line) -> bool:
        if not (self.ended and self.reasons_left):
            return False
        text = self._unprefixed(line)
        if not (text.startswith(" ") or ("validation error" in self.ended.failure.text and _FIELD.match(text))):
            return False
        self.ended.failure.text += f" {text.strip()}"
        self.reasons_left -= 1
        return True

    def _names_exception(self, line: Line) -> bool:
        text = line.own_text
        if line.level not in ("", "ERROR") or not ("Error" in text or "Exception" in text or "Interrupt" in text):
            return False
        # After a header there is no prefix, so a name further on is only quoted by the message.
        if not (name := _NAMED_EXCEPTION.search(text)) or (line.has_header and text[: name.start()].strip(" |")):
            return False
        failure = self.open.failure if self.open else Failure(line.number, "")
        self._end(_Traceback(_margin(text[: name.start()]), failure, False), line.number, line.text[name.start() :])
        return True

    def _end(self, traceback: _Traceback, number: int, text: str) -> None:
        traceback.failure.line, traceback.failure.text = number, text
        if traceback.failure.severity != "handled":
            self.failures.append(traceback.failure)
        self.open, self.ended, self.severity = None, traceback, "fatal"
        # pydantic, and a list of reasons, give the cause on the lines that follow.
        self.reasons_left = 2 if text.endswith(":") or "validation error" in text else 0


class Follower:
    """Follows the tracebacks of every process, and appends each to `failures` when it ends."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self._streams: dict[tuple[str, str], _Stream] = {}

    def feed(self, line: Line) -> bool:
        """Whether the line is part of a traceback."""
        key = line.process, line.level if line.has_header else ""
        if key not in self._streams:
            if len(self._streams) == MAX_PROCESSES:
                self._streams.pop(next(iter(self._streams))).close()
            self._streams[key] = _Stream(self.failures)
        return self._streams[key].feed(line)

    def close(self) -> None:
        """Takes the tracebacks that are still open as cut off."""
        for stream in self._streams.values():
            stream.close()


def _announced(line: Line) -> Severity:
    """The severity of a traceback that comes straight after this line."""
    if line.level == "WARNING" or _IGNORED.search(line.text):
        return "ignored"
    # SGLang's header has no level, and it logs a request's error as a line and then a traceback.
    is_error = line.level == "ERROR" or (line.header and not line.level and re.search("[Ee]rror|xception", line.text))
    return "logged" if is_error or "Exception in thread " in line.text else "fatal"


def _margin(prefix: str) -> re.Pattern[str]:
    """Matches the prefix on other lines, where its times, line numbers and padding differ."""
    return _compile_margin(re.sub(r"\w++", lambda word: word[0] if word[0].isalpha() else "0", prefix))


@lru_cache(maxsize=64)
def _compile_margin(shape: str) -> re.Pattern[str]:
    body = shape.rstrip()
    # grep puts a colon after the number of a line that matches, and a dash after those around it.
    loose = {"0": r"\w++", ":": "[:-]", "-": "[:-]"}
    parts = (r"\s*+" + loose.get(part, re.escape(part)) for part in re.findall(r"\w++|\S", body))
    return re.compile("".join(parts) + shape[len(body) :])
