"""Tokenizing documents in the form that the model receives at inference time."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from octavo.data import templates
from octavo.data.chats import Chat, Messages
from octavo.data.layouts import Attached, Document, Labelled, Passage, Query, TokenIds
from octavo.families import qwen3_reranker

# Text is cut to this many characters for each token before it is tokenized. A real token has only a few.
CHARACTERS_PER_TOKEN = 16

# The prompt that Qwen3's embedder was trained on. It is an input format, so it stays word for word.
QWEN_QUERY = f"Instruct: {qwen3_reranker.TASK}\nQuery:"
_TASK_IN_PREFIX = re.compile(r"(?<=^Instruct: ).*(?=\nQuery:)")


@dataclass(frozen=True)
class Media:
    """What a model takes for one sample besides its tokens, such as images, a recording or an encoder's text."""

    digest: str  # of the content, so that a run can tell whether it has changed
    # Gives the model's keyword arguments, as a batch of one. They can be large, so they are made when they are needed.
    load: Callable[[], dict[str, Tensor]] = field(compare=False, repr=False)
    length: int = 0  # the positions that it takes in an encoder. Images have 0, and are never batched.
    placeholders: frozenset[int] = frozenset()  # the sample's tokens that stand for it


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    types: list[int] | None = None  # which segment of a pair each token is in
    cut: bool = False
    as_text: tuple[str, ...] = ()  # the parts of a chat that the template has no form for
    left_out: tuple[str, ...] = ()  # the parts of the document that the model's form has no place for
    media: Media | None = None
    label: object = None  # as the user's file has it
    template: frozenset[int] = frozenset()  # the positions of the tokens that a chat template added


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    length: int
    # How the model takes a query and a document: "joined" as one text, "apart" as two texts (an embedder), as two
    # "segments" (a cross-encoder), or in a yes-or-no prompt ("verdict").
    pairs: str = "joined"
    prefixes: dict[str, str] = field(default_factory=dict)  # an embedder's, for "query" and "document"
    classifies: bool = False
    segment_ids: bool = True  # whether the model can be told which segment of a pair a token is in
    targets: bool = False  # whether the model is an encoder-decoder, whose records may have an expected output
    media: str | None = None  # "image" or "audio", if the model takes them

    def __call__(self, document: Document) -> list[Encoded]:
        assert not isinstance(document, Attached)  # Records have attachments only for an encoder with `media`.
        if isinstance(document, Labelled):
            return [replace(item, label=document.label) for item in self(document.document)]
        if isinstance(document, Passage):
            return self._windows(document.text)
        if isinstance(document, Query):
            left_out = () if not document.task or self._prompt_has_task(document) else ("the instructions of queries",)
            return [replace(item, left_out=left_out) for item in self._query(document)]
        if isinstance(document, TokenIds):
            return [self._truncate_ids(document.ids)]
        if isinstance(document, str):
            return [self._text(self.prefixes.get("document", "") + document)]
        return [self._chat(document)]

    def _chat(self, chat: Chat) -> Encoded:
        messages = [message | {"content": self._truncate_text(message["content"])} for message in chat.messages]
        rendered = templates.render(self.tokenizer, Chat(messages, chat.tools))
        if self.tokenizer.chat_template:
            encoded = self._truncate_ids(self.tokenizer.encode(rendered.text, add_special_tokens=False, verbose=False))
            encoded = replace(encoded, template=templates.own_positions(self.tokenizer, rendered.text, messages))
        else:
            encoded = self._text(rendered.text)
        return replace(encoded, as_text=tuple(rendered.as_text), left_out=tuple(rendered.left_out))

    def _truncate_ids(self, ids: list[int]) -> Encoded:
        return Encoded(ids[: self.length], cut=len(ids) > self.length)

    def _truncate_text(self, text: str) -> str:
        return text[: self.length * CHARACTERS_PER_TOKEN]

    def _text(self, *segments: str) -> Encoded:
        """The tokenizer does the truncation, because it keeps the final special token that an embedder pools."""
        short = [self._truncate_text(segment) for segment in segments]
        full_length = len(self.tokenizer.encode(*short, verbose=False))
        self.tokenizer.truncation_side = "right"
        tokenized = self.tokenizer(*short, truncation=True, max_length=self.length)
        has_types = self.segment_ids and len(segments) > 1 and "token_type_ids" in tokenized
        types = tokenized["token_type_ids"][: self.length] if has_types else None
        return Encoded(tokenized["input_ids"][: self.length], types, cut=full_length > self.length)

    def _windows(self, text: str) -> list[Encoded]:
        ids = self.tokenizer.encode(text, verbose=False)
        # Every window gets the BOS token, because models that expect one behave differently without it.
        has_bos = ids[:1] in ([self.tokenizer.bos_token_id], [self.tokenizer.cls_token_id])
        prefix = ids[:1] if has_bos and self.length > 1 else []
        step = self.length - len(prefix)
        return [Encoded(prefix + ids[start : start + step]) for start in range(len(prefix), len(ids), step)]

    def _prompt_has_task(self, query: Query) -> bool:
        if query.document and self.pairs != "apart":
            return self.pairs == "verdict"
        return bool(_TASK_IN_PREFIX.search(self.prefixes.get("query", "")))

    def _query(self, query: Query) -> list[Encoded]:
        prefix = self.prefixes.get("query", "")
        if query.task:
            prefix = _TASK_IN_PREFIX.sub(lambda _: query.task, prefix)
        if not query.document or self.pairs == "apart":
            document = self(query.document) if query.document else []
            return [self._text(prefix + query.text), *document]
        if self.pairs == "segments":
            return [self._text(query.text, query.document)]
        if self.pairs == "joined":
            return [self._text(f"{query.text}\n\n{query.document}")]
        request = qwen3_reranker.REQUEST.format(query.task or qwen3_reranker.TASK, query.text, query.document)
        start, middle, end = (
            self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            for text in (qwen3_reranker.PREFIX, self._truncate_text(request), qwen3_reranker.SUFFIX)
        )
        room = self.length - len(start) - len(end)
        # The answer is read at the last token, so if the prompt alone is too long, its start is dropped.
        ids = start + middle[:room] + end if room > 0 else (start + middle + end)[-self.length :]
        return [Encoded(ids, cut=len(middle) > room)]


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, add_generation_prompt: bool = False
) -> list[int]:
    text = templates.apply(tokenizer, Chat(messages), add_generation_prompt, today=add_generation_prompt)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
