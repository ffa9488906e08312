"""Flags that a release does not have, and words that belong to no flag."""

import re
from collections.abc import Iterable

from rapidfuzz import fuzz, process

from octavo.checks.launch import flag_table, obsolete_flags, redaction
from octavo.checks.launch.draft import Draft
from octavo.checks.launch.flag_table import Table
from octavo.checks.launch.vllm_arguments import Argument
from octavo.deploy.findings import Level
from octavo.errors import abbreviate

# Similarities, out of 100. A name is suggested from the first, and put in the corrected command from the second.
NEAR, SURE = 70, 85


def check(draft: Draft) -> None:
    for argument in list(draft.arguments):
        if argument.joined:
            message = f"{argument.spelling} is in one word with what follows it, so vLLM does not see a flag."
            draft.report("joined-words", "error", message, "Make each word an item of its own.", corrected=True)
        if argument.flag and argument.spelling not in draft.release.table:
            (full,) = flag_table.completions(argument.spelling, draft.release.table)
            message = f"{label(argument)} is read as {full}, until a release has another flag that starts so."
            draft.report("abbreviated-flag", "note", message, "Write it in full.", _rename(draft, argument, full))
        elif argument.flag and "deprecated" in argument.flag.traits and not draft.release.predates_table:
            message = f"{label(argument)} is deprecated in vLLM {draft.release.version}."
            draft.report("deprecated-flag", "warning", message, *_retire(draft, argument, True))
        elif argument.spelling and not argument.flag:
            _missing(draft, argument)
    _stray_words(draft)


def label(argument: Argument) -> str:
    name = argument.spelling[:60] + (f".{argument.key[:60]}" if argument.key else "")
    return f"{name} in {argument.file}" if argument.file else name


def nearest(name: str, names: Iterable[str]) -> tuple[str, float]:
    """An empty name if none is near."""

    def plain(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    match = process.extractOne(name, list(names), scorer=fuzz.ratio, processor=plain, score_cutoff=NEAR)
    return (match[0], match[1]) if match else ("", 0)


def _missing(draft: Draft, argument: Argument) -> None:
    release, spelling = draft.release, argument.spelling

    def has(table: Table) -> bool:
        return spelling in table

    level, last, first = release.refusal(has), release.last_with(has), release.first_with(has)
    sure, lacks = level == "error", f"vLLM {release.version if level == 'error' else release.listed} has no"
    name = spelling.replace("--no-", "--", 1)
    if last or obsolete_flags.is_listed(name):
        gone = f" The last known release with it is {last}." if last else ""
        retired = _retire(draft, argument, not release.predates_table)
        draft.report("obsolete-flag", level, f"{label(argument)} is obsolete: {lacks} such flag.{gone}", *retired)
    elif len(matches := flag_table.completions(spelling, release.table)) > 1 and not _meant(spelling, release.table)[1]:
        message = f"{label(argument)} could be {abbreviate(matches, 4)}."
        draft.report("ambiguous-flag", level, message, "Write it in full.")
    elif first:
        older = ["--limit-mm-per-prompt", '{"image":0,"video":0}'] if spelling == "--language-model-only" else []
        remedy = f"Use vLLM {first} or later, or " + (f"{' '.join(older)}." if older else "drop it.")
        draft.report(
            "newer-flag", level, f"{lacks} {label(argument)} yet.", remedy, sure and draft.swap(argument, *older)
        )
    else:
        meant, is_close = _meant(spelling, release.table)
        corrected = sure and (_rename(draft, argument, meant) if is_close else not meant and draft.swap(argument))
        remedy = f"Did you mean {meant}?" if meant else "Drop it, unless a plugin adds it."
        draft.report("unknown-flag", level, f"{lacks} {label(argument)}.", remedy, corrected)


def _meant(spelling: str, table: Table) -> tuple[str, bool]:
    """The nearest flag, and whether it is near enough to put in."""
    bare = spelling.lstrip("-\u2013\u2014").replace("_", "-")
    inverse = re.sub(r"^(disable|no)-(enable-)?", "no-enable-", bare)
    for guess in obsolete_flags.FROM_SGLANG.get(f"--{bare}"), f"--{bare}", f"-{bare}", f"--{inverse}":
        if guess in table:
            return table[guess][0].name if table[guess][1] else guess, True
    # The opposite of a flag is spelt much like it.
    negative = bool(re.match("no-|dis", bare))
    meant, score = nearest(bare, (name for name in table if bool(re.match("--(no-|disa)", name)) == negative))
    return meant, score >= SURE


def _rename(draft: Draft, argument: Argument, name: str) -> bool:
    return draft.swap(argument, f"{name}.{argument.key}" if argument.key else name, *argument.values)


def _retire(draft: Draft, argument: Argument, correct: bool) -> tuple[str, bool]:
    """The remedy for a flag that is gone or going, and whether it was applied."""
    words = obsolete_flags.replacement(argument.spelling, argument.value or "").split()
    if words and words[0].partition(".")[0] in draft.release.table:
        new = [part for word in words for part in (argument.values if word == "{}" else [word])]
        return f"Use {' '.join(word for word in words if word != '{}')}.", correct and draft.swap(argument, *new)
    remark = obsolete_flags.REMARKS.get(argument.spelling, "")
    # A deprecated flag still works, so it stays unless it is known not to be needed.
    correct = correct and (bool(remark) or not argument.flag)
    return f"Drop it. {remark}".strip(), correct and draft.swap(argument)


def _stray_words(draft: Draft) -> None:
    """Each run of them is reported once."""
    model, flag, is_reported = draft.model, None, False
    for argument in list(draft.arguments):
        word = argument.words[0]
        if argument.spelling or argument is model:
            flag, is_reported = argument if argument.spelling else None, False
            continue
        # After a secret, it may be a part of that, so it is neither quoted nor kept.
        is_secret = bool(flag and word.is_known and redaction.is_secret(flag.spelling) and draft.swap(argument))
        if is_reported or not word.is_known:
            continue
        subject = ("A word" if is_secret else repr(word.text[:40])) + (f" after {label(flag)}" if flag else "")
        remedy = "Drop it, or put quotes around the value that it is a part of."
        if word.text.startswith("#"):
            remedy = "Within a YAML string, # starts no comment. Move the comment out of it."
        level: Level = "unknown" if flag and not flag.flag else "error"
        draft.report("stray-word", level, f"{subject} belongs to no flag.", remedy, is_secret)
        is_reported = True
