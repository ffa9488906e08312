"""A local file of questions, for `eval --tasks`. Either all of them have choices, or none has."""

import string
from pathlib import Path
from typing import Any

from octavo.data import documents
from octavo.data.fields import field_name
from octavo.data.read_context import ReadContext, quoted
from octavo.errors import OctavoError

MAX_QUESTIONS = 100_000
_QUESTIONS = "question", "prompt", "query", "input", "problem"
_CHOICES = "choices", "options", "endings"
_ANSWERS = "answer", "answers", field_name("answerKey"), "answer_key", "label", "target", "gold", "output"
_LETTERS = list(string.ascii_lowercase)


def is_questions(path: Path) -> bool:
    return path.is_file() and documents.suffix_of(path) in documents.RECORD_SUFFIXES


def read(path: Path) -> list[dict[str, Any]]:
    """Each has `question`, and either `choices` with the number `gold` of the right one, or a list of `answers`."""
    questions: list[dict[str, Any]] = []
    for record, location in documents.file_records(path, ReadContext((*_QUESTIONS, *_ANSWERS))):
        if isinstance(record, dict) and not any(str(value or "").strip() for value in record.values()):
            continue  # A spreadsheet saves its empty rows too.
        if len(questions) == MAX_QUESTIONS:
            raise OctavoError(f"{path} has more than {MAX_QUESTIONS:,} questions. Split it up.")
        questions.append(_question(record, location))
        if questions[-1].keys() != questions[0].keys():
            raise OctavoError(f"{location} and the first differ in having choices. Put the two kinds in two files.")
    if not questions:
        raise OctavoError(f"{path} holds no questions. Give each a record with a question and its answer.")
    return questions


def _question(record: Any, location: str) -> dict[str, Any]:
    items = record.items() if isinstance(record, dict) else ()
    fields = {field_name(key): value for key, value in items if value not in (None, "", [])}
    question, choices, answer = (
        next((fields[name] for name in names if name in fields), None) for names in (_QUESTIONS, _CHOICES, _ANSWERS)
    )
    if not isinstance(question, str) or answer is None:
        raise OctavoError(f'{location} lacks a question or an answer. Give it the fields "question" and "answer".')
    # A table has a column for each choice, named by its letter.
    choices = choices or {letter: fields[letter] for letter in _LETTERS if letter in fields and "a" in fields}
    if not choices:
        return {
            "question": question.strip(),
            "answers": _texts(answer if isinstance(answer, list) else [answer], location),
        }
    labels: Any = _LETTERS
    if isinstance(choices, dict):
        labels, choices = (
            (choices.get("label", labels), choices["text"])
            if "text" in choices
            else (list(choices), list(choices.values()))
        )
    if not isinstance(choices, list | tuple) or len(choices) < 2:
        raise OctavoError(
            f"{location} has no list of choices. Give two or more, or in a table the columns A, B and so on."
        )
    texts = _texts(choices, location)
    return {
        "question": question.strip(),
        "choices": texts,
        "gold": _gold(answer, texts, _texts(labels, location), location),
    }


def _texts(values: Any, location: str) -> list[str]:
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, str | int | float) and str(value).strip() for value in values
    ):
        raise OctavoError(f"{location} has a choice or an answer that is empty, or is not text. Repair it.")
    return [str(value).strip() for value in values]


def _gold(answer: object, choices: list[str], labels: list[str], location: str) -> int:
    """A JSON number counts from 0. Text is the choice itself, or else its letter, or else such a number."""
    text, labels = str(answer).strip(), [label.lower() for label in labels[: len(choices)]]
    is_number = text.isascii() and text.isdecimal() and len(text) < 9 and int(text) < len(choices)
    if type(answer) is int and is_number:
        return answer
    if text in choices:
        return choices.index(text)
    if text.lower() in labels:
        return labels.index(text.lower())
    if is_number:
        return int(text)
    raise OctavoError(
        f"{location} has the answer {quoted(answer)}, which is none of its choices. Give the choice's text, its "
        "letter, or its number from 0."
    )
