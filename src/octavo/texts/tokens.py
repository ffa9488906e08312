"""Choosing samples from documents."""

import hashlib
import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from transformers import PreTrainedTokenizerBase

from octavo.errors import OctavoError
from octavo.files import sha256
from octavo.measurements import Text
from octavo.recipe import Recipe
from octavo.texts import sources
from octavo.texts.documents import SCORING
from octavo.texts.encoding import CHARACTERS_PER_TOKEN, Encoded, Encoder
from octavo.texts.sources import BUILT_IN, TextSource

T = TypeVar("T")

SCORING_LENGTH = 512


@dataclass(frozen=True)
class Samples:
    tokens: list[list[int]]
    sources: list[Text]
    types: list[list[int]] | None = None  # which segment of a pair each token is in
    notes: tuple[str, ...] = ()  # what the user should know of how the files were read, without local folders

    @property
    def count(self) -> int:
        return sum(map(len, self.tokens))


def calibration(recipe: Recipe, encoder: Encoder) -> Samples:
    parts = [draw(source, recipe.seed, encoder) for source in sources.mix(recipe)]
    return joined([item for encoded, _ in parts for item in encoded], [text for _, text in parts])


def scoring(tokenizer: PreTrainedTokenizerBase, context: int, path: Path = SCORING, count: int = 1000) -> Samples:
    """One of the built-in texts."""
    encoded, text = draw(TextSource(BUILT_IN, (path,), count), 0, Encoder(tokenizer, min(SCORING_LENGTH, context)))
    return joined(encoded, [text])


def described(path: Path, encoded: list[Encoded]) -> Samples:
    """Samples that were made from a built-in file."""
    return joined(encoded, [_describe(TextSource(BUILT_IN, (path,), len(encoded)), sha256(path), encoded)])


def batch_at(samples: Samples, start: int, most: int) -> tuple[list[int], Samples]:
    """With the samples in order of falling length, those from `start` that make `most` tokens, and their places."""
    order = sorted(range(len(samples.tokens)), key=lambda at: -len(samples.tokens[at]))
    places = order[start : start + max(1, most // len(samples.tokens[order[start]]))]
    types = [samples.types[at] for at in places] if samples.types else None
    return places, Samples([samples.tokens[at] for at in places], [], types)


def draw(source: TextSource, seed: int, encoder: Encoder) -> tuple[list[Encoded], Text]:
    rng, digest = random.Random(seed), hashlib.sha256()
    chosen = _choose(sources.read(source, encoder.length * CHARACTERS_PER_TOKEN, digest), source.count, rng)
    encoded = _choose((item for document in chosen for item in encoder(document) if item.ids), source.count, rng)
    if not encoded:
        raise OctavoError(f"{source.name} holds no text. Give some, or drop the option to use the built-in text.")
    return encoded, _describe(source, sha256(source.files[0]) if source.single else digest.hexdigest(), encoded)


def _describe(source: TextSource, digest: str, encoded: list[Encoded]) -> Text:
    ids = [item.ids for item in encoded]
    return Text(
        source=source.name,
        sha256=digest,
        asked=source.count,
        samples=len(ids),
        cut=sum(item.cut for item in encoded),
        tokens=sum(map(len, ids)),
        tokens_sha256=hashlib.sha256(str(ids).encode()).hexdigest(),
    )


def joined(encoded: list[Encoded], texts: list[Text]) -> Samples:
    paired = any(item.types for item in encoded)
    types = [item.types or [0] * len(item.ids) for item in encoded] if paired else None
    return Samples([item.ids for item in encoded], texts, types)


def _choose(items: Iterable[T], count: int, rng: random.Random) -> list[T]:
    """A uniform sample in its original order, holding no more than `count` items at a time."""
    kept = heapq.nsmallest(count, enumerate(items), key=lambda _: rng.random())
    return [item for _, item in sorted(kept, key=lambda pair: pair[0])]
