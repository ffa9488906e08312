"""Drawing tokenized samples from the sources."""

import hashlib
import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, islice, takewhile
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from octavo.data import drawings, seq2seq, sources
from octavo.data.documents import CLASSIFYING, SCORING, SPEECH, documents
from octavo.data.encoding import CHARACTERS_PER_TOKEN, Encoded, Encoder, Media
from octavo.data.prompting import Prompter
from octavo.data.read_context import AS_TEXT, COLUMNS_FLAGS, LEFT_OUT, NO_COLUMNS, ReadContext, join_names, quoted
from octavo.data.sources import TextSource
from octavo.data.vision import VisionEncoder
from octavo.errors import OctavoError
from octavo.recipe import Recipe
from octavo.results import BUILT_IN, BUILT_IN_IMAGES, BUILT_IN_SPEECH, MODEL_WRITTEN, Text
from octavo.util.files import sha256

T = TypeVar("T")

SCORING_LENGTH = 512


@dataclass(frozen=True)
class Samples:
    tokens: list[list[int]]
    sources: list[Text]
    types: list[list[int]] | None = None  # which segment of a pair each token is in
    notes: tuple[str, ...] = ()  # for the user, on how the files were read; they name no local folders
    media: list[Media | None] | None = None
    labels: tuple[object, ...] = ()  # each sample's label or expected output as the file has it, or None
    template: tuple[frozenset[int], ...] = ()  # for each sample, the positions of a chat template's own tokens

    @property
    def count(self) -> int:
        return sum(map(len, self.tokens))

    def __add__(self, other: "Samples") -> "Samples":
        """For a generator's samples, which have no types or labels."""
        media = [item for part in (self, other) for item in part.media or [None] * len(part.tokens)]
        template = tuple(item for part in (self, other) for item in part.template or [frozenset()] * len(part.tokens))
        notes = self.notes + other.notes
        return Samples(self.tokens + other.tokens, self.sources + other.sources, None, notes, media, template=template)

    def has_images(self, number: int) -> bool:
        media = self.media[number] if self.media else None
        return media is not None and not media.length

    def scored(self, number: int) -> list[bool]:
        """Which tokens' predictions count. A model is not trained to predict an image, or from within one."""
        ids, media = self.tokens[number], self.media[number] if self.media else None
        placeholders = media.placeholders if media else frozenset()
        return [placeholders.isdisjoint(ids[position : position + 2]) for position in range(len(ids))]

    def predicts_content(self, number: int) -> list[bool]:
        """For each scored token, whether the next one is text. In use, a chat template's tokens are given."""
        template = self.template[number] if self.template else frozenset()
        scored = (position for position, counts in enumerate(self.scored(number)) if counts)
        last = len(self.tokens[number]) - 1
        return [min(position + 1, last) not in template for position in scored]

    def subset(self, numbers: Iterable[int]) -> "Samples":
        numbers = list(numbers)
        types = [self.types[number] for number in numbers] if self.types else None
        media = [self.media[number] for number in numbers] if self.media else None
        template = tuple(self.template[number] for number in numbers) if self.template else ()
        return Samples([self.tokens[number] for number in numbers], [], types, media=media, template=template)

    def extra_inputs(self) -> dict[str, Tensor]:
        """The model's arguments for these samples as one batch, besides their tokens and their mask."""
        inputs = {}
        if self.types:
            inputs["token_type_ids"] = pad_sequence(list(map(torch.tensor, self.types)), batch_first=True)
        loaded = [media.load() for media in self.media or () if media]
        if len(loaded) > 1:  # These are an encoder's inputs, with their masks.
            return {name: pad_sequence([one[name][0] for one in loaded], batch_first=True) for name in loaded[0]}
        return inputs | loaded[0] if loaded else inputs


def calibration(recipe: Recipe, encoder: Encoder) -> Samples:
    """Samples that the model is to write are placeholders, until `with_written` replaces them."""
    text_sources = sources.mix(recipe)
    placeholders = map(Prompter(encoder, recipe.seed).placeholder, range(sum(text.count for text in text_sources)))
    encoded, descriptions, notes = [], [], []
    for source, columns in zip(text_sources, sources.columns_of_each(text_sources, recipe.calib_columns), strict=True):
        if source.name == MODEL_WRITTEN:
            drawn = list(map(Encoded, islice(placeholders, source.count)))
            encoded += drawn
            descriptions.append(_describe(source, source.file_hash(), drawn).model_copy(update={"tokens_sha256": ""}))
            continue
        drawn, description, context = draw(source, recipe.seed, encoder, columns)
        if not columns and source.has_records:
            context.note(NO_COLUMNS, map(quoted, recipe.calib_columns))
        encoded += drawn
        descriptions.append(description)
        notes += context.notes(source.label)
    return replace(to_samples(encoded, descriptions), notes=tuple(dict.fromkeys(notes)))


def unwritten(samples: Samples) -> int:
    """How many of the samples the model is to write."""
    return sum(text.samples for text in samples.sources if text.source == MODEL_WRITTEN)


def with_written(samples: Samples, written: list[list[int]]) -> Samples:
    ids, texts, remaining = list(samples.tokens), [], iter(written)
    for text, stop in zip(samples.sources, accumulate(text.samples for text in samples.sources), strict=True):
        if text.source == MODEL_WRITTEN:
            ids[stop - text.samples : stop] = own = list(islice(remaining, text.samples))
            text = text.model_copy(update={"tokens_sha256": _tokens_hash(own)})
        texts.append(text)
    return replace(samples, tokens=ids, sources=texts)


def scoring(tokenizer: PreTrainedTokenizerBase, context: int, path: Path = SCORING, count: int = 1000) -> Samples:
    """One of the built-in texts."""
    return built_in(Encoder(tokenizer, min(SCORING_LENGTH, context)), path, count)


def built_in(encoder: Encoder, path: Path = SCORING, count: int = 1000) -> Samples:
    """One of the built-in texts or, for a speech model, the recordings that stand in for it."""
    encoded, description, _ = draw(TextSource(BUILT_IN, (path,), count), 0, encoder)
    return to_samples(encoded, [description])


def built_in_images(encoder: Encoder, seed: int, count: int = drawings.COUNT) -> Samples:
    """They are not cut into tiles, which would multiply the work and add no detail."""
    assert isinstance(encoder, VisionEncoder)
    encoded = [encoder.untiled()(document)[0] for document in islice(drawings.drawings(seed), count)]
    digest = hashlib.sha256(str([item.media for item in encoded]).encode()).hexdigest()
    return to_samples(encoded, [_describe(TextSource(BUILT_IN_IMAGES, (), count), digest, encoded)])


def classifying(encoder: Encoder) -> Samples:
    """The built-in texts and pairs of texts for classifiers."""
    context = ReadContext(pairs=True, classifies=True)
    return from_built_in(CLASSIFYING, [encoder(document)[0] for document in documents(CLASSIFYING, 0, context)])


def from_built_in(path: Path, encoded: list[Encoded]) -> Samples:
    """Samples that were made from a built-in file."""
    return to_samples(encoded, [_describe(TextSource(BUILT_IN, (path,), len(encoded)), sha256(path), encoded)])


def batch_at(samples: Samples, start: int, max_tokens: int) -> tuple[list[int], Samples]:
    """Sorts the samples longest first. Returns the indices and the batch from `start` that fit in `max_tokens`."""
    media = samples.media or [None] * len(samples.tokens)
    sizes = [len(ids) + (item.length if item else 0) for ids, item in zip(samples.tokens, media, strict=True)]
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    indices = order[start : start + max(1, max_tokens // sizes[order[start]])]
    indices = list(takewhile(lambda index: not samples.has_images(index), indices)) or indices[:1]
    return indices, samples.subset(indices)


def draw(
    source: TextSource, seed: int, encoder: Encoder, columns: tuple[str, ...] = ()
) -> tuple[list[Encoded], Text, ReadContext]:
    """The samples, their description, and the notes on what was not used."""
    rng, digest = random.Random(seed), hashlib.sha256()
    context = ReadContext(columns, encoder.pairs != "joined", encoder.classifies, encoder.targets, encoder.media)
    is_built_in, is_speech = source.name == BUILT_IN, encoder.media == "audio"
    if is_built_in and is_speech:
        source = replace(source, name=BUILT_IN_SPEECH, files=(SPEECH / source.files[0].name,))
    stream = sources.read(source, encoder.length * CHARACTERS_PER_TOKEN, digest, context)
    if is_built_in and encoder.targets and not is_speech:
        stream = seq2seq.tasks(source.files[0])
    chosen = _random_subset(stream, source.count, rng)
    # One document can make several samples, so a second draw limits their number.
    encoded = _random_subset((item for document in chosen for item in encoder(document) if item.ids), source.count, rng)
    if not encoded and is_speech:
        raise OctavoError(
            f'{source.name} holds no recordings. Give a folder of them, or records whose "audio" is a path beside '
            "their file."
        )
    if not encoded and (left_out := context.names_by_note.get(LEFT_OUT)):
        raise OctavoError(
            f"{source.name} holds no text in the fields that were read, but has {join_names(left_out)}. "
            f"Name the fields to read with {COLUMNS_FLAGS}."
        )
    if not encoded:
        raise OctavoError(f"{source.name} holds no text. Give some, or drop the option to use the built-in text.")
    # The user cannot change the built-in text, so notes on it would only be noise.
    if not is_built_in:
        for item in encoded:
            context.note(LEFT_OUT, item.left_out)
            context.note(AS_TEXT, item.as_text)
    fingerprint = source.file_hash() if source.files else digest.hexdigest()
    return encoded, _describe(source, fingerprint, encoded), context


def _describe(source: TextSource, digest: str, encoded: list[Encoded]) -> Text:
    ids = [item.ids for item in encoded]
    return Text(
        source=source.name,
        sha256=digest,
        asked=source.count,
        samples=len(ids),
        cut=sum(item.cut for item in encoded),
        tokens=sum(map(len, ids)),
        tokens_sha256=_tokens_hash(ids),
    )


def _tokens_hash(ids: list[list[int]]) -> str:
    return hashlib.sha256(str(ids).encode()).hexdigest()


def to_samples(encoded: list[Encoded], texts: list[Text]) -> Samples:
    paired = any(item.types for item in encoded)
    types = [item.types or [0] * len(item.ids) for item in encoded] if paired else None
    media, labels = [item.media for item in encoded], tuple(item.label for item in encoded)
    ids, template = [item.ids for item in encoded], tuple(item.template for item in encoded)
    return Samples(ids, texts, types, media=media if any(media) else None, labels=labels, template=template)


def _random_subset(items: Iterable[T], count: int, rng: random.Random) -> list[T]:
    """A uniform sample in its original order, holding no more than `count` items at a time."""
    kept = heapq.nsmallest(count, enumerate(items), key=lambda _: rng.random())
    return [item for _, item in sorted(kept)]
