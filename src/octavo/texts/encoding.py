"""Turning documents into tokens, in the form that the model is given them in use."""

import json
import re
from dataclasses import dataclass, field
from datetime import date
from typing import cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from octavo.errors import OctavoError, summary
from octavo.texts.records import Document, Messages, Passage, Query

# Tokenizers give a token for every few characters, so this many for each token wanted is more than enough.
CHARACTERS_PER_TOKEN = 16

# The prompts that Qwen3's embedder and reranker were trained on. They are input formats, so they stay word for word.
_TASK = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_QUERY = f"Instruct: {_TASK}\nQuery:"
_VERDICT_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_VERDICT_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    types: list[int] | None = None  # which segment of a pair each token is in
    cut: bool = False


@dataclass(frozen=True)
class Encoder:
    tokenizer: PreTrainedTokenizerBase
    length: int
    # How the model takes a pair: as two texts, in a yes-or-no prompt, as two segments, or as one text.
    pairs: str = "joined"  # or "apart", "verdict", "segments"
    prefixes: dict[str, str] = field(default_factory=dict)  # an embedder's, for "query" and "document"

    def __call__(self, document: Document) -> list[Encoded]:
        if isinstance(document, Passage):
            return self._windows(document.text)
        if isinstance(document, Query):
            return self._query(document)
        if isinstance(document, str):
            return [self._text(self.prefixes.get("document", "") + document)]
        if not self.tokenizer.chat_template:
            return [self._text("\n\n".join(f"{item['role'].title()}: {item['content']}" for item in document))]
        ids = encode_chat(self.tokenizer, [{**item, "content": self._short(item["content"])} for item in document])
        return [Encoded(ids[: self.length], cut=len(ids) > self.length)]

    def _short(self, text: str) -> str:
        return text[: self.length * CHARACTERS_PER_TOKEN]

    def _text(self, *segments: str) -> Encoded:
        """Cut by the tokenizer, which keeps the closing token that an embedder's vector is read from."""
        short = [self._short(segment) for segment in segments]
        whole = len(self.tokenizer.encode(*short, verbose=False))
        self.tokenizer.truncation_side = "right"
        found = self.tokenizer(*short, truncation=True, max_length=self.length)
        types = found.get("token_type_ids") if len(segments) > 1 else None
        return Encoded(found["input_ids"][: self.length], types and types[: self.length], whole > self.length)

    def _windows(self, text: str) -> list[Encoded]:
        ids = self.tokenizer.encode(text, verbose=False)
        # Every window starts as real input does: models that expect a first token behave differently without it.
        special = ids[:1] in ([self.tokenizer.bos_token_id], [self.tokenizer.cls_token_id])
        first = ids[:1] if special and self.length > 1 else []
        step = self.length - len(first)
        return [Encoded(first + ids[start : start + step]) for start in range(len(first), len(ids), step)]

    def _query(self, query: Query) -> list[Encoded]:
        prefix = self.prefixes.get("query", "")
        if query.task:
            prefix = re.sub(r"(?<=^Instruct: ).*(?=\nQuery:)", lambda _: query.task, prefix)
        if not query.document or self.pairs == "apart":
            return [self._text(prefix + query.text), *(self(query.document) if query.document else [])]
        if self.pairs == "segments":
            return [self._text(query.text, query.document)]
        if self.pairs == "joined":
            return [self._text(f"{query.text}\n\n{query.document}")]
        asked = f"<Instruct>: {query.task or _TASK}\n<Query>: {query.text}\n<Document>: {query.document}"
        start, middle, end = (
            self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            for text in (_VERDICT_START, self._short(asked), _VERDICT_END)
        )
        room = self.length - len(start) - len(end)
        # The verdict is read at the end, so where the prompt alone is too long it loses its start.
        ids = start + middle[:room] + end if room > 0 else (start + middle + end)[-self.length :]
        return [Encoded(ids, cut=len(middle) > room)]


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, add_generation_prompt: bool = False
) -> list[int]:
    try:
        template = tokenizer.get_chat_template()
        if not add_generation_prompt:
            # Some templates print today's date, which would change the samples from one day to the next.
            template = _TODAY.sub(lambda call: json.dumps(date(2025, 1, 1).strftime(call[2])), template)
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise OctavoError(
            f"The model's chat template refused a conversation ({summary(error)}). Use the roles that it expects, or "
            "repair the template."
        ) from None
    return tokenizer.encode(cast(str, text), add_special_tokens=False, verbose=False)
