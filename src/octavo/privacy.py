"""Keeping local paths out of a checkpoint, which gets published."""

import re
from pathlib import Path, PurePath
from typing import Any

from octavo.manifest import Manifest, Origin
from octavo.results import Measurements, Text
from octavo.util import locations
from octavo.util.files import public_name

_FOLDERS = re.compile(r"(?<![\w:/.<>])/(?:[^\s/'\"]+/)+")
# The keys in which transformers and training libraries record where they read a model or a tokenizer from.
_PATH_KEY = re.compile(r".*(name_or_path|_file|_path|_dir)")


def without_folders(message: str) -> str:
    return _FOLDERS.sub("", message)


def public_manifest(record: Manifest) -> Manifest:
    record = record.model_copy(deep=True)
    for source in record.source, *([record.conversion.source] if record.conversion else []):
        for origin in filter(None, (source, source.base)):
            if PurePath(origin.name).is_absolute():
                origin.name, origin.location = PurePath(origin.name).name, locations.remember(origin.name)
    for text in record.calibration:
        if PurePath(text.source).is_absolute():
            text.source, text.location = PurePath(text.source).name, locations.remember(text.source)
    if record.recipe:
        record.recipe = record.recipe.model_copy(update={"calib": tuple(map(public_name, record.recipe.calib))})
    record.notes = list(map(without_folders, record.notes))
    record.measurements = public_measurements(record.measurements)
    return record


def public_measurements(measured: Measurements) -> Measurements:
    measured = measured.model_copy(deep=True)
    for quality in measured.quality:
        for text in quality.texts:
            text.source = _last_part(text.source)
    for speed in measured.speed:
        speed.flags = [without_folders(_last_part(word)) for word in speed.flags]
        for side in speed.original, speed.checkpoint:
            side.failure = side.failure and without_folders(side.failure)
    return measured


def _last_part(name: str) -> str:
    return PurePath(name).name if PurePath(name).is_absolute() else name


def local_name(origin: Origin | Text) -> str:
    """Its path, if it was recorded on this machine. Otherwise the name that is on record."""
    return locations.recall(origin.location) or (origin.source if isinstance(origin, Text) else origin.name)


def reference(origin: Origin) -> str | Path:
    """What finds it again. A folder is given as a path, so that its name is never looked up on the Hub."""
    return f"{origin.name}@{origin.revision}" if origin.revision else Path(local_name(origin))


def without_path_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A model's or a tokenizer's config, without the keys that hold an absolute path."""
    return {
        key: without_path_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and _PATH_KEY.fullmatch(key) and PurePath(value).is_absolute())
    }


def without_paths(card: bytes, paths: list[str]) -> bytes:
    """A card that a trainer wrote names the base model by its path, in its metadata or in a link to the Hub."""
    paths = paths + re.findall(r"\(https://huggingface\.co/(/[^)\n]+)\)", card.decode(errors="replace"))
    for path in sorted((path for path in paths if PurePath(path).is_absolute()), key=len, reverse=True):
        # YAML may have broken a long path at a space.
        words, name = path.encode(errors="replace").split(), PurePath(path).name.encode(errors="replace")
        card = name.join(re.split(rb"\s+".join(map(re.escape, words)), card))
    return card
