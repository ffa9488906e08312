"""Opening checkpoints and their original, and refusing those that do not belong together."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from octavo.checkpoint import in_memory, kinds
from octavo.checkpoint.composite import with_tokenizer
from octavo.checkpoint.fingerprint import fingerprint
from octavo.checkpoint.quant_config import is_quantized
from octavo.checkpoint.side_checks import has_tokenizer
from octavo.checkpoint.source import Source, locate, weights_note
from octavo.errors import OctavoError
from octavo.families.layer_names import without_prefix
from octavo.formats.catalogue import FORMATS
from octavo.formats.format import Format
from octavo.formats.opening import open_model
from octavo.manifest import MANIFEST, Manifest, Origin
from octavo.models.model import Model, weight_paths, with_vision
from octavo.privacy import local_name, reference
from octavo.recipe import Kind
from octavo.runtime.load import open_checkpoint
from octavo.util.files import PathLike, front_matter, sha256
from octavo.util.progress import log


@dataclass(frozen=True)
class Checkpoint:
    label: str  # a short name, which differs from those of the other checkpoints
    model: Model

    @cached_property
    def hashes(self) -> dict[str, str]:
        folder = self.model.source.folder
        return {path.relative_to(folder).as_posix(): sha256(path) for path in weight_paths(self.model)}

    @cached_property
    def record(self) -> Manifest | None:
        """Its octavo.json, if that lists these weights. It may have been copied from another checkpoint."""
        manifest = self.model.source.manifest
        if not manifest or not manifest.files:
            return None
        listed_hashes = {name: file.sha256 for name, file in manifest.files.items()}
        return manifest if self.hashes.items() <= listed_hashes.items() else None


@dataclass(frozen=True)
class Pairing:
    original: Model
    checkpoints: list[Checkpoint]

    @property
    def base(self) -> str:
        """The original's name for publishing: a Hub id with its commit, or a folder's name without its path."""
        source = self.original.source
        return f"{source.name}@{source.revision}" if source.revision else Path(source.name).name

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.original.source)

    def original_has_changed(self, checkpoint: Checkpoint) -> bool:
        """Warns if the checkpoint was made from other weights, and returns whether those had the original's name."""
        made_from = checkpoint.record.source if checkpoint.record and checkpoint.record.recipe else None
        if not made_from or not made_from.fingerprint or made_from.fingerprint == self.fingerprint:
            return False
        name = self.original.source.name
        # A card shows only the last part of a folder's name, so it could not tell two such originals apart.
        same_name = Path(made_from.name).name == Path(name).name
        if same_name:
            cause = f"{name} has changed since {checkpoint.label} was made from it"
        else:
            cause = f"{name} is not the model that {checkpoint.label} was made from"
        remedy = "Quantize it again, or give --base the model that was quantized."
        log.warning("%s, so these figures do not show what quantizing cost. %s", cause, remedy)
        return same_name

    def base_flags(self, checkpoint: Checkpoint) -> list[str]:
        """`--base`, if a command needs it to find this original."""
        source, record = self.original.source, checkpoint.record
        if record and record.recipe and _original_named_in(record) == (source.name, source.revision):
            return []
        return ["--base", self.base]


@contextmanager
def located(checkpoints: list[PathLike], base: object) -> Iterator[tuple[Source, list[Source]]]:
    """The original and the checkpoints. No weight is downloaded yet. `base` may be a model in memory."""
    sources = list({source.folder: source for source in map(locate, checkpoints)}.values())
    if not sources:
        raise OctavoError("Give a checkpoint, as in: octavo eval CHECKPOINT")
    made_from = [source.manifest.source for source in sources if source.manifest and source.manifest.recipe]
    # An adapter may have been merged into another base model than the one that it names.
    model = _recorded_original(sources) if base is None else base
    is_recorded_adapter = (
        made_from and made_from[0].adapter and not made_from[0].in_memory and _is_recorded(model, made_from[0])
    )
    adapter_base = reference(made_from[0].base) if is_recorded_adapter and made_from[0].base else None
    if isinstance(adapter_base, Path) and not adapter_base.exists():
        adapter_base = None
    with in_memory.opened(model, adapter_base, None) as original:
        if is_quantized(original):
            if original.folder in (source.folder for source in sources):
                raise OctavoError(
                    f"{original.name} is quantized, and cannot be its own base. Give --base its original."
                )
            log.warning("%s is quantized itself. Its decoded weights stand in for the original.", original.name)
        was_replaced = any(record.tokenizer for record in made_from)
        if (was_replaced or not has_tokenizer(original)) and has_tokenizer(sources[0]):
            original = with_tokenizer(original, sources[0])
        yield original, sources


def _is_recorded(model: object, record: Origin) -> bool:
    return isinstance(model, str | Path) and (model == reference(record) or Path(model).resolve() == reference(record))


def open_all(original: Source, sources: list[Source], device: torch.device) -> Pairing:
    models = [_open(source, kinds.detect(source) or kinds.detect(original), device) for source in sources]
    base = open_model(original, models[0].kind)
    for note in weights_note(base.source):
        log.warning("%s", note)
    for model in models:
        _require_same_shape(base, model)
    if any(model.includes_vision for model in (base, *models)):
        base, *models = map(with_vision, (base, *models))
    names = [Path(source.name).name for source in sources]
    labels = [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]
    return Pairing(replace(base, device=device), list(map(Checkpoint, labels, models)))


def is_fake_quantized(source: Source) -> bool:
    """Whether it is fake-quantized, as a compiler's input: its weights are floats that lie on an 8-bit grid."""
    return source.manifest is not None and FORMATS[source.manifest.format].stores_floats


def open_for_scoring(source: Source, format: Format | None, kind: Kind | None, device: torch.device) -> Model:
    """`format` is the one that Octavo wrote the checkpoint in, if it did."""
    if format and format.stores_floats:
        return replace(open_model(source, kind), device=device, format=format.name)
    return open_checkpoint(source, kind, device)


def _open(source: Source, kind: Kind | None, device: torch.device) -> Model:
    if is_fake_quantized(source):
        log.info("%s is scored with its weights rounded. The compiler will round activations too.", source.name)
    return open_for_scoring(source, FORMATS[source.manifest.format] if source.manifest else None, kind, device)


def _original_named_in(manifest: Manifest | None) -> tuple[str, str | None] | None:
    """The original's name and Hub commit, if they are known."""
    if not manifest or manifest.source.in_memory:
        return None
    if manifest.recipe:
        return local_name(manifest.source), manifest.source.revision
    # Without a recipe, the recorded source is another tool's checkpoint, but a measurement may name the original.
    bases = (record.base.partition("@") for _, records in manifest.measurements for record in records)
    on_hub = {(name, commit) for name, _, commit in bases if re.fullmatch("[0-9a-f]{40}", commit)}
    return on_hub.pop() if len(on_hub) == 1 else None


def _recorded_original(sources: list[Source]) -> PathLike:
    originals = list(dict.fromkeys(filter(None, (_original_named_in(source.manifest) for source in sources))))
    if not originals and sources[0].manifest and sources[0].manifest.source.in_memory:
        raise OctavoError(
            f"{sources[0].name} was made from a model in memory. Give that model as `base`, or save it and add --base."
        )
    if not originals:
        message = f"No readable {MANIFEST} names the original of {sources[0].name}. Add --base MODEL."
        if base_model := front_matter(sources[0].folder / "README.md").get("base_model"):
            message += f" Its card says {str(base_model if isinstance(base_model, str) else base_model[0])[:100]!r}."
        raise OctavoError(message)
    names = [f"{name}@{revision}" if revision else name for name, revision in originals]
    if len(originals) > 1:
        raise OctavoError(f"These were made from different originals: {', '.join(names)}. Choose one with --base.")
    [(name, revision)] = originals
    if not revision and not Path(name).exists():
        raise OctavoError(f"The original was {name}, which is not here. Say where it is with --base.")
    return names[0] if revision else Path(name)


def _require_same_shape(original: Model, other: Model) -> None:
    def shapes(model: Model) -> dict[str, list[int]]:
        # Experts may be stacked in one model and separate in the other.
        weights = model.skeleton.named_parameters(remove_duplicate=False)
        found = {name: list(value.shape) for name, value in weights if "experts." not in name and "pooler." not in name}
        if bool(original.language) == bool(other.language):
            return found
        # GGUF and MLX hold only the language model of a wrapper.
        towers = tuple(f"{tower}." for tower in model.towers)
        return {without_prefix(name): shape for name, shape in found.items() if not name.startswith(towers)}

    before, after = shapes(original), shapes(other)
    if other.source.gguf and other.skeleton.config.model_type == "gemma3_text":
        # llama.cpp's converter drops the rows of padding after the vocabulary.
        for shape in (shape for shape in before.values() if shape == [original.vocab_size, original.hidden_size]):
            shape[0] = min(shape[0], other.vocab_size)
    if name := next((name for name in before | after if before.get(name) != after.get(name)), None):
        raise OctavoError(
            f"{other.source.name} was not made from {original.source.name}: {name} is {after.get(name, 'missing')} in "
            f"one and {before.get(name, 'missing')} in the other. Give its own original with --base."
        )
