"""Everything that a run will do, worked out and checked before it starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePath

from octavo.errors import OctavoError, some
from octavo.manifest import Text
from octavo.measure import verify
from octavo.methods import rotate
from octavo.models import architecture, kinds
from octavo.models.families import Site, sites_in
from octavo.models.model import Model, open_model, owners, unused
from octavo.models.source import Source, fetch
from octavo.models.store import Changed, Store, open_store
from octavo.pipeline import layers
from octavo.pipeline.layers import Layer
from octavo.pipeline.resolve import resolve
from octavo.recipe import Recipe, needs_data
from octavo.texts import documents, tokens
from octavo.texts.tokens import Samples

# Ranking holds every block's input for these, and runs backwards as well.
RANKING_SAMPLES, RANKING_LENGTH = 12, 192
# One shard is in memory while the one before is written.
SHARD_BYTES = 256 << 20


@dataclass(frozen=True)
class Shard:
    file: str
    blocks: list[int]
    others: list[str]  # tensors that belong to no block
    nbytes: int  # an estimate


@dataclass(frozen=True)
class Job:
    original: Model
    model: Model  # the same, seen through its rotations
    r1: rotate.Rotation | None
    recipe: Recipe  # resolved
    layers: dict[str, Layer]  # those to quantize, by the name of their weight in the files
    sites: list[list[Site]]  # for each block, those with a reader to quantize
    contents: list[list[str]]  # for each block, its tensors in the files
    shards: list[Shard]
    calibration: Samples | None
    budget: tuple[Samples, Samples] | None  # the texts to rank on and to stop on
    trial: verify.Trial | None
    notes: list[str]

    @property
    def staged(self) -> bool:
        """Whether blocks are worked on and saved one by one. Plain rounding is as quick as reading them back."""
        return bool(self.calibration or self.budget) or self.recipe.rotate != "none"

    def layers_of(self, index: int) -> dict[str, Layer]:
        """A block's layers to quantize, by their names within it."""
        found = (self.layers[key] for key in self.contents[index] if key in self.layers)
        return {layer.module.removeprefix(f"{self.model.blocks[index]}."): layer for layer in found}


def download(source: Source) -> tuple[Source, Store]:
    source = fetch(source)
    return source, open_store(source.folder)


def prepare(
    source: Source, recipe: Recipe, verified: bool, get: Callable[[Source], tuple[Source, Store]] = download
) -> Job:
    model = original = _open(source, recipe, get)
    recipe, notes = resolve(model, recipe)
    r1 = None
    if recipe.rotate != "none":
        width = model.skeleton.config.get_text_config().hidden_size
        r1 = rotate.rotation(width, recipe.seed) if "r1" in recipe.rotate else None
        model = rotate.rotated(model, r1, "r2" in recipe.rotate, recipe.seed)
    chosen, more = layers.choose(model, recipe)
    notes += more + _model_notes(original)

    by_weight, quantized = {layer.key: layer for layer in chosen}, {layer.module for layer in chosen}
    sites = [_useful_sites(model, block, quantized) for block in model.blocks]
    owned = owners(model)
    contents = [[key for key, name in owned.items() if name.startswith(f"{block}.")] for block in model.blocks]
    shards = _shards(model, by_weight, contents)
    job = Job(original, model, r1, recipe, by_weight, sites, contents, shards, None, None, None, notes)
    return _with_texts(job, verified) if needs_data(recipe) or recipe.max_kl or verified else job


def _with_texts(job: Job, verified: bool) -> Job:
    model, recipe = job.original, job.recipe
    tokenizer, context = architecture.tokenizer(model.source), architecture.context_length(model.skeleton)
    calibration = budget = trial = None
    if needs_data(recipe):
        calibration = tokens.calibration(recipe, verify.encoder(model, tokenizer, recipe.seq_len))
        job.notes.extend(_text_notes(calibration.sources, min(recipe.seq_len, context)) if recipe.calib else [])
    if recipe.max_kl:
        ranking = tokens.scoring(tokenizer, min(context, RANKING_LENGTH), documents.CALIBRATION, RANKING_SAMPLES)
        budget = ranking, tokens.scoring(tokenizer, context, documents.BUDGET)
    if verified:
        trial = verify.trial(model, tokenizer, recipe.max_kl)
    for samples in filter(None, (calibration, *(budget or ()), trial.samples if trial else None)):
        _check_tokens(model, samples)
    return replace(job, calibration=calibration, budget=budget, trial=trial)


def _text_notes(texts: list[Text], length: int) -> list[str]:
    # Without their folders, because notes go on the card.
    short = [
        f"{PurePath(text.source).name} has {text.samples} of {text.asked}"
        for text in texts
        if text.samples < text.asked
    ]
    notes = [f"Calibration has fewer samples than were asked for: {some(short, 8)}."] if short else []
    if cut := sum(text.cut for text in texts):
        notes.append(
            f"{cut} of {sum(text.samples for text in texts)} calibration samples were cut to {length:,} tokens."
        )
    return notes


def _open(source: Source, recipe: Recipe, get: Callable[[Source], tuple[Source, Store]]) -> Model:
    _refuse_quantized(source)
    kind = recipe.kind or kinds.detect(source)
    if source.revision:
        architecture.build(source, kind or "generator")  # What cannot work is refused before the download.
    source, store = get(source)
    if kind is None and "embed_tokens.weight" in store and "lm_head.weight" not in store:
        raise OctavoError(
            f"{source.name} is saved without a head, as embedders are, but its config says that it generates. Add "
            "--kind embedder or --kind generator."
        )
    return open_model(source, store, kind or "generator")


def _model_notes(model: Model) -> list[str]:
    notes = []
    if stacked := [name for name, value in model.skeleton.named_parameters() if value.ndim == 3 and "experts" in name]:
        notes.append(f"These experts stay float, because Octavo does not know their layout: {some(stacked, 1)}.")
    if left := unused(model):
        notes.append(f"Copied as they are, because transformers does not load them: {some(left)}.")
    return notes


def _useful_sites(model: Model, block: str, quantized: set[str]) -> list[Site]:
    sites = sites_in(model.family, model.skeleton.get_submodule(block)) if model.family else []
    return [site for site in sites if any(f"{block}.{reader}" in quantized for reader in site.readers)]


def transformed(job: Job, index: int) -> dict[str, str]:
    """The parameters of a block that smoothing or a rotation changes: their names within it, and in the files."""
    model, block = job.model, job.model.skeleton.get_submodule(job.model.blocks[index])
    keys = {name: model.stored_as.get(f"{model.blocks[index]}.{name}", "") for name, _ in block.named_parameters()}
    names = [name for name, key in keys.items() if isinstance(model.store.get(key), Changed)]
    for site in (site for site in job.sites[index] if job.recipe.smooth and site.source):
        names += [name for name, _ in block.get_submodule(site.source).named_parameters(site.source)]
        names += [f"{reader}.weight" for reader in site.gates + site.readers]
    return {name: keys[name] for name in names}


def _refuse_quantized(source: Source) -> None:
    configs = [source.config, *(value for value in source.config.values() if isinstance(value, dict))]
    if any(
        config.get(key) for config in configs for key in ("quantization_config", "compression_config", "quantization")
    ):
        raise OctavoError(
            f"{source.name} is already quantized, and rounding twice loses more than once. Start from the 16-bit or "
            "32-bit original."
        )


def _check_tokens(model: Model, samples: Samples) -> None:
    highest, size = max(map(max, samples.tokens)), model.stored(f"{model.embedding}.weight").shape[0]
    if highest >= size:
        raise OctavoError(
            f"The tokenizer of {model.source.name} gives token {highest}, but the model has only {size}. Use the "
            "tokenizer that the model was trained with."
        )


def _shards(model: Model, quantized: dict[str, Layer], contents: list[list[str]]) -> list[Shard]:
    def nbytes(key: str) -> int:
        if key not in quantized:
            return model.store[key].nbytes
        n, k = quantized[key].shape
        return n * (k + quantized[key].scheme.groups(k) * quantized[key].dtype.itemsize)

    placed = {key for keys in contents for key in keys} | model.duplicates.keys()
    # The embedding and head go first: they are quick, so a fault in them shows early.
    units: list[tuple[int | str, int]] = [(key, nbytes(key)) for key in model.store if key not in placed]
    units += [(index, sum(map(nbytes, keys))) for index, keys in enumerate(contents)]
    groups: list[dict[int | str, int]] = [{}]
    for unit, size in units:
        if groups[-1] and sum(groups[-1].values()) + size > SHARD_BYTES:
            groups.append({})
        groups[-1][unit] = size
    return [
        Shard(
            f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors",
            [unit for unit in group if isinstance(unit, int)],
            [unit for unit in group if isinstance(unit, str)],
            sum(group.values()),
        )
        for number, group in enumerate(groups, 1)
    ]
