"""Splitting a command into words that remember their place, so that it can be corrected where it stands.

shlex removes the quotes. It does not give places, tell '$X' from "$X", or know $(...), so a pattern finds the words.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from octavo.errors import OctavoError

MAX_CHARACTERS = 32 << 10
MAX_VALUE = 1 << 10  # A variable with a longer value counts as unknown, which bounds what assignments expand to.
UNKNOWN = "\0"  # stands in a word's text for a variable whose value is not known

_BRACES = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+"
_PLAIN_VARIABLE = rf"\$\{{(?P<braced>\w+)(?::?-(?P<default>{_BRACES})|:?\?{_BRACES})?\}}|\$(?P<bare>\w+)"
_SUBSTITUTION = rf"\$\{{{_BRACES}\}}|\$\((?:[^()]|\([^()]*+\))*+\)|`[^`]*+`"
_VARIABLE = rf"{_PLAIN_VARIABLE}|{_SUBSTITUTION}|\$[@*]"
_QUOTED = r"""'[^']*+'|"(?:\\.|[^"\\])*+\""""
_PLACEHOLDER = r"<[A-Za-z][\w /.-]{0,60}(?<! )>"  # as in a model card's <your-key>
# PowerShell continues a line with a backtick, and cmd with a caret.
_CONTINUATION = r"[\\`^]\n"
_SHELL_TOKEN = re.compile(
    rf"(?P<gap>(?:{_CONTINUATION}|\\(?=\s|\Z)|\s|(?<!\S)#[^\n]*+|```\w*)++)"
    r"|(?P<heredoc><<-?\s*['\"]?(?P<mark>\w++).*?\n\s*(?P=mark)$)"
    rf"|(?P<redirection>(?!{_PLACEHOLDER})[\d&]?[<>]++&?)|(?P<operator>[;&|()]++)"
    rf"|(?P<word>(?:{_QUOTED}|\\\n(?![\s-])|\\[^\n]|{_SUBSTITUTION}|{_PLACEHOLDER}|[^\s'\"\\;&|()<>])++)|.",
    re.DOTALL | re.MULTILINE,
)
_COMPOSE_TOKEN = re.compile(
    r"(?P<gap>(?:\\(?=\s|\Z)|\s)++)|(?P<operator>[;&|<>]++)"
    rf"|(?P<word>(?:{_QUOTED}|\\\S|{_SUBSTITUTION}|{_PLACEHOLDER}|[^\s'\"\\;&|<>])++)|.",
    re.DOTALL,
)


@dataclass(frozen=True, eq=False)
class Script:
    """Text that a shell splits, that Compose splits, or that is one item of a list."""

    text: str
    syntax: Literal["shell", "compose", "item"]
    in_compose: bool = False  # Compose replaces its variables first, whatever the quotes.
    parent: "Place | None" = None  # the word that it is, as after `bash -c`


@dataclass(frozen=True)
class Place:
    script: Script
    gap: int  # where the space before the word starts
    start: int
    end: int
    broken: bool = False  # The space before it is meant to continue the command, and does not.

    @property
    def raw(self) -> str:
        return self.script.text[self.start : self.end]


@dataclass(frozen=True)
class Word:
    text: str  # as the program gets it
    written: str = ""  # with its variables, if it has any
    place: Place | None = None

    @property
    def is_known(self) -> bool:
        return UNKNOWN not in self.text

    @property
    def shown(self) -> str:
        return self.written or self.text

    def after(self, separator: str) -> "Word":
        """The value in NAME=value."""
        written = self.written.partition(separator)[2]
        return replace(self, text=self.text.partition(separator)[2], written=written if "$" in written else "")


def item(text: str) -> Word:
    """An item of a list in a Compose file."""
    expanded = _interpolate(text)
    return Word(expanded, text if expanded != text else "", Place(Script(text, "item", True), 0, 0, len(text)))


def statements(script: Script, variables: dict[str, str]) -> Iterator[list[Word]]:
    """The simple commands, without their redirections. Each one's assignments are then added to `variables`."""
    if len(script.text) > MAX_CHARACTERS:
        raise OctavoError(f"The command is over the limit of {MAX_CHARACTERS >> 10} KiB. Give only vLLM's part of it.")
    words: list[Word] = []
    gap, redirected = "", False
    for token in (_SHELL_TOKEN if script.syntax == "shell" else _COMPOSE_TOKEN).finditer(script.text):
        if token.lastgroup is None:
            line = script.text.count("\n", 0, token.start()) + 1
            raise OctavoError(f"A quote on line {line} of the command is not closed. Close it.")
        if token.lastgroup == "gap":
            gap = token[0]
            continue
        ends, broken = _read_gap(gap, token[0], script)
        if words and (ends or token.lastgroup in ("operator", "heredoc")):
            yield words
            variables |= assignments(words)
            words = []
        if token.lastgroup == "word" and not redirected:
            place = Place(script, token.start() - len(gap), *token.span(), broken and bool(words))
            words += _expand(place, variables)
        gap, redirected = "", token.lastgroup == "redirection"
    if words:
        yield words


def assignments(words: Iterable[Word]) -> dict[str, str]:
    pairs = (word.text.partition("=") for word in words if re.match(r"[A-Za-z_]\w*=", word.text))
    return {name: value if len(value) <= MAX_VALUE else UNKNOWN for name, _, value in pairs}


def _read_gap(gap: str, following: str, script: Script) -> tuple[bool, bool]:
    """Whether the space ends a command, and whether it is a faulty continuation. No command starts with a dash."""
    if script.syntax == "compose":
        return False, "\\" in gap
    gap = re.sub(r"#[^\n]*", "", gap)  # A backslash in a comment continues nothing.
    if not re.search(r"[\\\n]", re.sub(_CONTINUATION, "", gap)):
        return False, False
    ends = "\n" in re.sub(r"[\\`^][^\n]*\n", "", gap) and not following.startswith("-")
    return ends, not ends


def _interpolate(text: str) -> str:
    """As Compose does, where no variable is set."""

    def value(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else _interpolate(match["default"] or "") or UNKNOWN

    return re.sub(rf"\$\$|{_PLAIN_VARIABLE}|\$\{{{_BRACES}\}}", value, text)


def _substitute(text: str, variables: dict[str, str], quoted: bool = False) -> str:
    """Replaces a shell's variables, and leaves the quotes for shlex."""

    def value(match: re.Match[str]) -> str:
        if match[0] in ("\\\n", "\\$"):
            return match[0][1:].strip()
        if match[0][0] in "'\\":
            return match[0]
        if match[0][0] == '"':
            return f'"{_substitute(match[0][1:-1], variables, True)}"'
        if known := variables.get(match["braced"] or match["bare"]):
            return re.sub(r'["\\]' if quoted else r"""['"\\]""", r"\\\g<0>", known)
        return _substitute(match["default"] or "", variables, quoted) or UNKNOWN

    pattern = rf"\\.|{_VARIABLE}" + ("" if quoted else f"|{_QUOTED}|{_PLACEHOLDER}")
    return re.sub(pattern, value, text, flags=re.DOTALL)


def _expand(place: Place, variables: dict[str, str]) -> list[Word]:
    script, raw = place.script, place.raw
    expanded = _interpolate(raw) if script.in_compose else raw
    expanded = (
        _substitute(expanded, variables) if script.syntax == "shell" else re.sub(_PLACEHOLDER, _outside, expanded)
    )
    with suppress(ValueError):
        texts, written = shlex.split(expanded), " ".join(shlex.split(raw))
        if len(texts) == 1:
            return [Word(texts[0], written if texts[0] != written else "", place)]
        return [Word(text, written if UNKNOWN in text else "", place) for text in texts]
    return [Word(UNKNOWN, raw, place)]


def _outside(placeholder: re.Match[str]) -> str:
    """Within quotes, such a word as <think> is only text."""
    return placeholder[0] if re.search("['\"]", placeholder.string) else UNKNOWN


def quote(word: Word) -> str:
    return _double_quote(word.written) if word.written else shlex.quote(word.text)


def _double_quote(text: str) -> str:
    """Variables stay variables."""
    return '"' + re.sub(r'"|\\(?![$\n])', r"\\\g<0>", text) + '"'


def rewrite(before: list[Word], after: list[Word], mend: list[Word]) -> dict[Script, list[str]]:
    """The new text of each outermost script that changes. An item of a list may become several items, or none.

    Each word of `after` takes the place that it names. Faulty continuations before the words of `mend` are repaired.
    """
    old, new = _by_place(before), _by_place(after)
    edits: dict[Script, dict[Place, list[str]]] = defaultdict(dict)
    for place in (word.place for word in mend if word.place and word.place.broken):
        edits[place.script][place] = [place.raw]
    for place in (place for place in old if old[place] != new[place]):
        is_item = place.script.syntax == "item"
        edits[place.script][place] = [
            place.raw if [word] == old[place] else word.shown if is_item else quote(word) for word in new[place]
        ]
    while inner := max((script for script in edits if script.parent), key=_depth, default=None):
        text, outer = _splice(inner, edits.pop(inner)), inner.parent
        assert outer
        if outer.script.syntax != "item":
            text = _double_quote(text) if outer.raw.startswith('"') else shlex.quote(text)
        edits[outer.script][outer] = [text]
    return {
        script: next(iter(places.values())) if script.syntax == "item" else [_splice(script, places)]
        for script, places in edits.items()
    }


def _depth(script: Script) -> int:
    return 1 + _depth(script.parent.script) if script.parent else 0


def _by_place(words: list[Word]) -> dict[Place, list[Word]]:
    places = defaultdict(list)
    for word in words:
        if word.place:
            places[word.place].append(word)
    return places


def _splice(script: Script, edits: dict[Place, list[str]]) -> str:
    text = script.text
    for place in sorted(edits, key=lambda place: -place.start):
        gap = text[place.gap : place.start]
        if place.broken:
            gap = " \\\n  " if script.syntax == "shell" and "\n" in gap else " "
        text = text[: place.gap] + (gap + " ".join(edits[place]) if edits[place] else "") + text[place.end :]
    return text.strip()
