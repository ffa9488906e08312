"""Redrawing a card without losing what a user wrote in it."""

from difflib import SequenceMatcher


def merge(drawn: str, edited: str, redrawn: str) -> str:
    """Make the changes from `drawn` to `redrawn` in `edited`. By paragraph, so that no text lands inside a table."""
    old, theirs, new = (text.strip("\n").split("\n\n") for text in (drawn, edited, redrawn))
    added: dict[int, list[str]] = {}
    removed: set[int] = set()
    outdated = {line for part in old for line in part.split("\n")} - {*redrawn.split("\n")}
    for tag, start, stop, first, last in SequenceMatcher(None, old, theirs, autojunk=False).get_opcodes():
        if tag != "equal":
            removed.update(range(start, stop))
            # Text that was typed right under ours is in one paragraph with it.
            stale = outdated & {line for part in old[start:stop] for line in part.split("\n")}
            parts = ([line for line in part.split("\n") if line not in stale] for part in theirs[first:last])
            added[stop] = ["\n".join(lines) for lines in parts if lines]

    merged: list[str] = []
    for tag, start, stop, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag != "equal":
            merged += added.pop(start, []) + new[first:last]
        for index in range(start, stop):
            merged += added.pop(index, []) + [old[index]] * (tag == "equal" and index not in removed)
    return "\n\n".join(merged + added.pop(len(old), [])) + "\n"
