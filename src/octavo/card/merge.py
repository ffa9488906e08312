"""Updating a model card without losing what a user wrote in it."""

import re
from collections import defaultdict
from difflib import SequenceMatcher

_FRONT_MATTER = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)


def merge(base: str, edited: str, updated: str) -> str:
    """A three-way merge, which applies our changes from `base` to `updated` to the user's `edited` card."""
    old, theirs, new = (_FRONT_MATTER.match(text) for text in (base, edited, updated))
    if not (old and new):
        return _merge_paragraphs(base, edited, updated)
    body = _merge_paragraphs(base[old.end() :], edited[theirs.end() if theirs else 0 :], updated[new.end() :])
    return f"---\n{_merge_keys(old[1], theirs[1], new[1])}---\n\n{body}" if theirs else body


def _merge_keys(base: str, edited: str, updated: str) -> str:
    """A key that the user changed stays as they wrote it."""
    if edited == base:
        return updated
    old, theirs, new = map(_by_key, (base, edited, updated))
    ours = {key: new.get(key, "") for key in old | new if theirs.get(key) == old.get(key)}
    return "".join((theirs | ours).values())


def _by_key(metadata: str) -> dict[str, str]:
    """The text of each top-level key, with the lines of its value. A comment counts as a key."""
    return {entry.partition(":")[0]: entry for entry in re.split(r"(?m)^(?=[^\s-])", metadata) if entry}


def _merge_paragraphs(base: str, edited: str, updated: str) -> str:
    """It works by paragraph, so that no text lands inside a table."""
    old, theirs, new = (text.strip("\n").split("\n\n") for text in (base, edited, updated))
    # By index in `old`: the user's paragraphs that go before that paragraph, and those that take its place.
    inserted: dict[int, list[str]] = defaultdict(list)
    rewritten: dict[int, list[str]] = {}
    for tag, start, stop, first, last in SequenceMatcher(None, old, theirs, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        rewritten |= {index: [] for index in range(start, stop)}
        outdated = {line for paragraph in old[start:stop] for line in paragraph.split("\n")} - {*updated.split("\n")}
        destination = inserted[stop] if tag == "insert" else rewritten[start]
        for paragraph in theirs[first:last]:
            # Text typed directly under ours shares its paragraph. It stays under whatever replaces our lines.
            lines = [line for line in paragraph.split("\n") if line not in outdated]
            if lines != paragraph.split("\n"):
                destination = inserted[stop]
            if lines:
                destination.append("\n".join(lines))

    merged: list[str] = []
    for tag, start, stop, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag != "equal":
            merged += inserted.pop(start, []) + new[first:last]
        for index in range(start, stop):
            merged += inserted.pop(index, []) + rewritten.get(index, [old[index]] if tag == "equal" else [])
    return "\n\n".join(merged + inserted[len(old)]) + "\n"
