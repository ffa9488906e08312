"""Telling what a record holds, from the names that data sets usually give their fields."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from octavo.errors import OctavoError, some

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Passage:
    """A stretch of running text, which may make several samples."""

    text: str


@dataclass(frozen=True)
class Query:
    text: str
    document: str = ""  # with one, this is a pair
    task: str = ""  # for models whose prompt states one


Document = str | Messages | Passage | Query

# Each in the order of preference.
_MESSAGES = "messages", "conversations", "conversation", "chat"
_QUERIES = "query", "question", "anchor"
_DOCUMENTS = "document", "doc", "passage", "positive", "pos", "context"
_TASKS = "instruction", "instruct", "task"
_ASKED = "instruction", "prompt", "question", "input"
_ANSWERED = "response", "output", "completion", "answer"
_TEXTS = "text", "content", "sentence", "body", "article", "code"
_KNOWN = {*_MESSAGES, *_QUERIES, *_DOCUMENTS, *_ASKED, *_TEXTS}

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def field_name(name: object) -> str:
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def has_text(names: Iterable[object]) -> bool:
    """Whether records with these fields hold something to read."""
    return any(field_name(name) in _KNOWN for name in names)


def document(record: Any, where: str) -> Document:
    """What the record holds, which is "" if its text is empty."""
    if isinstance(record, list):
        return _messages(record, where)
    if not isinstance(record, dict):
        record = {"text": record}
    fields = {field_name(name): value for name, value in record.items()}

    def first(names: tuple[str, ...]) -> str:
        return next((text for name in names if (text := text_of(fields.get(name)))), "")

    if chat := next((fields[name] for name in _MESSAGES if fields.get(name)), None):
        return _messages(chat, where)
    text, query, found = first(_TEXTS), first(_QUERIES), first(_DOCUMENTS)
    if query and (found or text or first(("query",))):
        return Query(query, found or text or first(("answer",)), first(_TASKS))
    asked = "\n\n".join(part for name in _ASKED if (part := text_of(fields.get(name))))
    if not text and asked and (answer := first(_ANSWERED)):
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    if text or found or query or asked:
        return Query(query, task=first(_TASKS)) if query else text or found or asked
    # Exports write an empty cell as null.
    if any(fields[name] in (None, []) or isinstance(fields[name], str) for name in _KNOWN & fields.keys()):
        return ""
    raise no_text(where, record)


def no_text(where: str, names: Iterable[object]) -> OctavoError:
    found = some([repr(str(name)[:40]) for name in names], 5)
    found = f"no text, only {found}" if found else "no text"
    return OctavoError(
        f'{where} has {found}. Name a field "text", "messages" or "query", and "document" beside a query.'
    )


def _messages(chat: Any, where: str) -> Messages:
    try:
        # A table holds a conversation as JSON in a cell.
        items = json.loads(chat) if isinstance(chat, str) else chat
        return [_message({field_name(name): value for name, value in item.items()}) for item in items]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise OctavoError(
            f'{where} has a message without text. Give each one a "role" and a "content" string.'
        ) from None


def _message(fields: dict[str, Any]) -> dict[str, str]:
    role = _clean(fields.get("role") or fields["from"]).lower()
    content = fields["content"] if "content" in fields else fields["value"]
    if isinstance(content, list):  # in parts, of which images and the like have no text
        content = "\n".join(part["text"] for part in content if part.get("text"))
    return {"role": _ROLES.get(role, role), "content": _clean(content or "")}


def text_of(value: Any) -> str:
    # Retrieval sets list several relevant passages.
    value = value[0] if isinstance(value, list) and value else value
    return _clean(value) if isinstance(value, str) else ""


def _clean(text: str) -> str:
    # JSON can spell half of a surrogate pair, which tokenizers refuse.
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()
