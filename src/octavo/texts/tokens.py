"""Choosing samples from documents, and turning them into tokens."""

import heapq
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, TypeVar, cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from octavo.errors import OctavoError, summary
from octavo.files import sha256
from octavo.manifest import Text
from octavo.recipe import Recipe
from octavo.texts.documents import CALIBRATION, SCORING, Document, Messages, Passage, documents

T = TypeVar("T")

SCORING_LENGTH = 512
# Tokenizers give a token for every few characters, so this many for each token wanted is more than enough.
CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class Samples:
    tokens: list[list[int]]
    sources: list[Text]
    types: list[list[int]] | None = None  # which segment of a pair each token is in

    @property
    def count(self) -> int:
        return sum(map(len, self.tokens))


def sources(recipe: Recipe) -> list[tuple[Path, int]]:
    """Each calibration file and how many samples it gives. Files without a count share what `samples` leaves."""
    parsed = [_parse(entry) for entry in recipe.calib] or [(CALIBRATION, 0)]
    uncounted = [index for index, (_, count) in enumerate(parsed) if not count]
    left = recipe.samples - sum(count for _, count in parsed)
    if uncounted and left < len(uncounted):
        raise OctavoError(
            f"--samples {recipe.samples} leaves none for {parsed[uncounted[-1]][0]}. Raise it, or add :COUNT."
        )
    shares = {index: len(range(place, left, len(uncounted))) for place, index in enumerate(uncounted)}
    return [(path, count or shares[index]) for index, (path, count) in enumerate(parsed)]


def _parse(entry: str) -> tuple[Path, int]:
    counted = re.fullmatch(r"(.+):([0-9]{1,9})", entry, re.DOTALL)
    name, count = (counted[1], int(counted[2])) if counted and not Path(entry).is_file() else (entry, None)
    path = Path(name).expanduser()
    if not path.is_file():
        raise OctavoError(f"There is no calibration file {name!r}. Give --calib a text or JSON Lines file.")
    if count == 0:
        raise OctavoError(f"--calib {entry} asks for no samples. Give a count of 1 or more.")
    return path.resolve(), count or 0


def calibration(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, context: int) -> Samples:
    parts = [
        _sample(path, count, min(recipe.seq_len, context), recipe.seed, tokenizer) for path, count in sources(recipe)
    ]
    return Samples([tokens for part in parts for tokens in part.tokens], [part.sources[0] for part in parts])


def scoring(tokenizer: PreTrainedTokenizerBase, context: int) -> Samples:
    return _sample(SCORING, 1000, min(SCORING_LENGTH, context), 0, tokenizer)


def _sample(path: Path, count: int, length: int, seed: int, tokenizer: PreTrainedTokenizerBase) -> Samples:
    rng = random.Random(seed)
    chosen = _choose(documents(path, length * CHARACTERS_PER_TOKEN), count, rng)
    encoded = (ids for document in chosen for ids in _encode(document, tokenizer, length) if ids)
    tokens = _choose(encoded, count, rng)
    if not tokens:
        raise OctavoError(f"{path} holds no text. Give a file with some, or drop --calib to use the built-in text.")
    return described(path, tokens)


def described(path: Path, tokens: list[list[int]], types: list[list[int]] | None = None) -> Samples:
    name = "built-in" if path.parent == CALIBRATION.parent else str(path)
    text = Text(source=name, sha256=sha256(path), samples=len(tokens), tokens=sum(map(len, tokens)))
    return Samples(tokens, [text], types)


def _choose(items: Iterable[T], count: int, rng: random.Random) -> list[T]:
    """A uniform sample in its original order, holding no more than `count` items at a time."""
    kept = heapq.nsmallest(count, enumerate(items), key=lambda _: rng.random())
    return [item for _, item in sorted(kept, key=lambda pair: pair[0])]


def _encode(document: Document, tokenizer: PreTrainedTokenizerBase, length: int) -> list[list[int]]:
    if isinstance(document, Passage):
        ids = tokenizer.encode(document.text, verbose=False)
        # Every window starts as real input does: models that expect a first token behave differently without it.
        first = ids[:1] if ids[:1] in ([tokenizer.bos_token_id], [tokenizer.cls_token_id]) and length > 1 else []
        step = length - len(first)
        return [first + ids[start : start + step] for start in range(len(first), len(ids), step)]
    if isinstance(document, list):
        if tokenizer.chat_template:
            return [encode_chat(tokenizer, document)[:length]]
        document = "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in document)
    return [tokenizer.encode(document[: length * CHARACTERS_PER_TOKEN], verbose=False)[:length]]


def encode_chat(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, add_generation_prompt: bool = False
) -> list[int]:
    try:
        # Some templates print today's date, which would change the tokens from one day to the next.
        fixed: dict[str, Any] = {} if add_generation_prompt else {"strftime_now": date(2025, 1, 1).strftime}
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **fixed
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise OctavoError(
            f"The model's chat template refused a conversation ({summary(error)}). Use the roles that it expects, or "
            "repair the template."
        ) from None
    return tokenizer.encode(cast(str, text), add_special_tokens=False, verbose=False)
