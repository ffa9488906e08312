"""Rendering a chat with the model's chat template, without losing what the template ignores or refuses."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from octavo.data.chats import TEMPLATE_FIELDS, Chat, Message, Messages, json_text, turn
from octavo.data.fields import paragraphs, replace_surrogates
from octavo.data.read_context import quoted
from octavo.errors import OctavoError, summary

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# Put in a message's text or a function's name, to see whether a template prints it.
_SENTINEL = "octavo{}mark"


@dataclass(frozen=True)
class Rendered:
    text: str
    as_text: list[str]  # the parts that were rewritten as ordinary text
    left_out: list[str]


def render(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> Rendered:
    """Tools and tool calls that the template does not support are written into the messages as JSON."""
    tool_parts = _tool_parts(chat)
    as_text = list(map(quoted, tool_parts))
    if not tokenizer.chat_template:
        turns = (f"{message['role'].title()}: {message['content']}" for message in _inline(chat, tool_parts).messages)
        text = replace_surrogates(paragraphs(*turns))
        return Rendered(text, as_text, _unprinted_fields(chat, text))
    try:
        return _render_inlined(tokenizer, chat, _ignored_parts(tokenizer, chat))
    except OctavoError:
        if not tool_parts and all(message["role"] not in ("system", "tool") for message in chat.messages):
            raise
    with suppress(OctavoError):
        return _render_inlined(tokenizer, chat, tool_parts)
    # The strictest templates accept only alternating user and assistant messages.
    messages = _inline(chat, tool_parts).messages
    as_text += [f"{quoted(role)} messages" for role in _roles(messages) if role in ("system", "tool")]
    text = apply(tokenizer, Chat(_alternating(messages)))
    return Rendered(text, as_text, _unprinted_fields(chat, text))


def apply(
    tokenizer: PreTrainedTokenizerBase, chat: Chat, add_generation_prompt: bool = False, today: bool = False
) -> str:
    tools = cast(Any, chat.tools or None)
    try:
        template = tokenizer.get_chat_template(tools=tools)
        if not today:
            # Some templates print today's date, which would change the samples from one day to the next.
            template = _TODAY.sub(lambda call: json.dumps(date(2025, 1, 1).strftime(call[2])), template)
        text = tokenizer.apply_chat_template(
            chat.messages, tools, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise OctavoError(
            f"The model's chat template refused a conversation ({summary(error)}). Use the roles that it expects, or "
            "repair the template."
        ) from None
    return replace_surrogates(cast(str, text))


def own_positions(tokenizer: PreTrainedTokenizerBase, text: str, messages: Messages) -> frozenset[int]:
    """Which tokens of a rendered chat are no part of a message's content. Empty if that cannot be told."""
    if not tokenizer.is_fast:
        return frozenset()
    in_content, end = bytearray(len(text)), len(text)
    # The search runs backwards, because a short message such as "a" may also occur in the template's preamble.
    for content in (message["content"].strip() for message in reversed(messages)):
        if (end := text.rfind(content, 0, end)) < 0:
            return frozenset()
        in_content[end : end + len(content)] = b"\1" * len(content)
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    # Some tokenizers give a space an empty span.
    return frozenset(at for at, (start, stop) in enumerate(spans) if not any(in_content[start : max(stop, start + 1)]))


def _render_inlined(tokenizer: PreTrainedTokenizerBase, chat: Chat, parts: list[str]) -> Rendered:
    chat = _inline(chat, parts)
    text = apply(tokenizer, chat)
    numbered = list(enumerate(chat.messages))
    marked = [message | {"content": message["content"] + _SENTINEL.format(index)} for index, message in numbered]
    printed = _printed_sentinels(tokenizer, replace(chat, messages=marked))
    dropped = [message for index, message in numbered if message["content"] and index not in printed]
    roles = [f"{quoted(role)} messages that the chat template skips" for role in _roles(dropped)]
    return Rendered(text, list(map(quoted, parts)), roles + _unprinted_fields(chat, text))


def _tool_parts(chat: Chat) -> list[str]:
    parts = ["tools"] if chat.tools else []
    if any("tool_calls" in message for message in chat.messages):
        parts.append("tool_calls")
    return parts


def _ignored_parts(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> list[str]:
    """Which of `tools` and `tool_calls` the template does not print. Some print only a message's first call."""
    ignored = []
    if chat.tools and apply(tokenizer, chat) == apply(tokenizer, Chat(chat.messages)):
        ignored.append("tools")
    marked = deepcopy(chat)
    calls = [call for message in marked.messages for call in message.get("tool_calls", ())]
    for index, call in enumerate(calls):
        call["function"]["name"] = _SENTINEL.format(index)
    if calls and len(_printed_sentinels(tokenizer, marked)) < len(calls):
        ignored.append("tool_calls")
    return ignored


def _printed_sentinels(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> set[int]:
    return set(map(int, re.findall(_SENTINEL.format(r"(\d{1,9})"), apply(tokenizer, chat))))


def _inline(chat: Chat, parts: list[str]) -> Chat:
    """The chat with these parts moved into the text of its messages, as JSON."""
    messages = list(map(_calls_as_text, chat.messages)) if "tool_calls" in parts else chat.messages
    if "tools" not in parts:
        return Chat(messages, chat.tools)
    system, *rest = messages if messages[0]["role"] == "system" else [turn("system", ""), *messages]
    return Chat([_append_text(system, json_text(chat.tools)), *rest])


def _calls_as_text(message: Message) -> Message:
    calls = "\n".join(json_text(call["function"]) for call in message.get("tool_calls", ()))
    return _append_text({name: value for name, value in message.items() if name != "tool_calls"}, calls)


def _alternating(messages: Messages) -> Messages:
    merged: Messages = []
    for message in messages:
        role = "user" if message["role"] in ("system", "tool") else message["role"]
        if merged and merged[-1]["role"] == role:
            merged[-1] = _append_text(merged[-1], message["content"])
        else:
            merged.append(turn(role, message["content"]))
    return merged


def _append_text(message: Message, text: str) -> Message:
    return message | {"content": paragraphs(message["content"], text)}


def _unprinted_fields(chat: Chat, text: str) -> list[str]:
    names = (name for name in TEMPLATE_FIELDS if any(message.get(name, "") not in text for message in chat.messages))
    return [f"{quoted(name)} of messages" for name in names]


def _roles(messages: Messages) -> list[str]:
    return list(dict.fromkeys(message["role"] for message in messages))
