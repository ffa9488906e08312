"""Everything that a run will do, worked out and checked before it starts."""

from dataclasses import dataclass

from octavo.errors import OctavoError, some
from octavo.manifest import Tensors
from octavo.measure import verify
from octavo.models import architecture, kinds
from octavo.models.families import Site, sites_in
from octavo.models.model import Model, open_model
from octavo.models.source import Source, fetch
from octavo.models.store import open_store
from octavo.pipeline import layers, loaders
from octavo.pipeline.layers import Layer
from octavo.recipe import Recipe, scheme_of
from octavo.texts import tokens
from octavo.texts.tokens import Samples

# One shard is in memory while the one before is written, and that is the most work that an interruption loses.
SHARD_BYTES = 256 << 20


@dataclass(frozen=True)
class Shard:
    file: str
    blocks: list[int]
    others: list[str]  # tensors that belong to no block
    nbytes: int  # an estimate


@dataclass(frozen=True)
class Job:
    model: Model
    recipe: Recipe  # `smooth` and `kind` are never None
    layers: dict[str, Layer]  # those to quantize, by the name of their weight in the files
    sites: list[list[Site]]  # for each block
    contents: list[list[str]]  # for each block, its tensors in the files
    shards: list[Shard]
    calibration: Samples | None
    trial: verify.Trial | None
    loaders: list[str]
    notes: list[str]


def prepare(source: Source, recipe: Recipe, verified: bool) -> Job:
    model = _open(source, recipe)
    chosen, notes = layers.choose(model, recipe)
    wanted = recipe.scheme == "w8a8" if recipe.smooth is None else recipe.smooth
    recipe = recipe.model_copy(update={"smooth": wanted and model.family is not None, "kind": model.kind})
    if recipe.calib and not recipe.smooth:
        notes.append("--calib was not used: rounding without smoothing needs no data.")
        recipe = recipe.model_copy(update={"calib": ()})
    notes += _model_notes(model)
    readers = ["octavo", "vllm"]
    if fault := loaders.transformers_fault(model, chosen, recipe):
        notes.append(f"Do not load this checkpoint with transformers: {fault}. Use vLLM or octavo.load.")
    else:
        readers.append("transformers")

    calibration = trial = None
    if recipe.smooth or verified:
        tokenizer = architecture.tokenizer(model.source)
        if recipe.smooth:
            calibration = tokens.calibration(recipe, tokenizer, architecture.context_length(model.skeleton))
            _check_tokens(model, calibration)
        if verified:
            trial = verify.trial(model, tokenizer)
            _check_tokens(model, trial.samples)

    by_weight = {f"{layer.stored}.weight": layer for layer in chosen}
    quantized = {layer.module for layer in chosen} if recipe.smooth else set()
    sites = [_useful_sites(model, block, quantized) for block in model.blocks]
    owners = _owners(model)
    contents = [[key for key, name in owners.items() if name.startswith(f"{block}.")] for block in model.blocks]
    shards = _shards(model, recipe, by_weight, contents)
    return Job(model, recipe, by_weight, sites, contents, shards, calibration, trial, readers, notes)


def _open(source: Source, recipe: Recipe) -> Model:
    _refuse_quantized(source)
    kind = recipe.kind or kinds.detect(source)
    if source.revision:
        architecture.build(source, kind or "generator")  # What cannot work is refused before the download.
    source = fetch(source)
    store = open_store(source.folder)
    if kind is None and "embed_tokens.weight" in store and "lm_head.weight" not in store:
        raise OctavoError(
            f"{source.name} is saved without a head, as embedders are, but its config says that it generates. Add "
            "--kind embedder or --kind generator."
        )
    return open_model(source, store, kind or "generator")


def _model_notes(model: Model) -> list[str]:
    notes = []
    if model.family is None:
        model_type = model.skeleton.config.get_text_config().model_type
        notes.append(
            f"{model_type} is not a family that Octavo describes, so it gets plain rounding, without smoothing."
        )
    if stacked := [name for name, value in model.skeleton.named_parameters() if value.ndim == 3 and "experts" in name]:
        notes.append(f"These experts stay float, because Octavo does not know their layout: {some(stacked, 1)}.")
    owners = _owners(model)
    # Old checkpoints also hold positions and masks, which models now compute; those are not worth a note.
    weights = (key for key in model.store if not key.endswith(("position_ids", "inv_freq", "attn.bias", "masked_bias")))
    if unused := [key for key in weights if key not in owners and key not in model.duplicates]:
        notes.append(f"Copied as they are, because transformers does not load them: {some(unused)}.")
    return notes


def _useful_sites(model: Model, block: str, quantized: set[str]) -> list[Site]:
    """Smoothing helps only a reader that is quantized."""
    sites = sites_in(model.family, model.skeleton.get_submodule(block)) if model.family and quantized else []
    return [site for site in sites if any(f"{block}.{reader}" in quantized for reader in site.readers)]


def rescaled(job: Job, index: int) -> list[str]:
    """The parameters of a block that smoothing changes."""
    block = job.model.blocks[index]
    names = []
    for site in job.sites[index]:
        source = f"{block}.{site.source}"
        names += [name for name, _ in job.model.skeleton.get_submodule(source).named_parameters(source)]
        names += [f"{block}.{reader}.weight" for reader in site.gates + site.readers]
    return list(dict.fromkeys(names))


def account(job: Job) -> Tensors:
    """What becomes of each tensor of the source."""
    model = job.model
    changed = [model.stored_as[name] for index in range(len(model.blocks)) for name in rescaled(job, index)]
    listed = {*changed, *job.layers, *model.duplicates}
    groups = {
        "quantized": list(job.layers),
        "rescaled": [key for key in changed if key not in job.layers],
        "copied": [key for key in model.store if key not in listed],
    }
    # Under the source's names, where all the experts of a stack have one.
    named = {fate: list(dict.fromkeys(model.store[key].name for key in keys)) for fate, keys in groups.items()}
    return Tensors(**named, tied=model.duplicates)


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


def _owners(model: Model) -> dict[str, str]:
    """For each tensor that the model loads, a parameter that it goes into."""
    owners = {key: name for name, key in model.stored_as.items()}
    return owners | {key: name for name, conversion in model.converted.items() for key in conversion.sources}


def _shards(model: Model, recipe: Recipe, quantized: dict[str, Layer], contents: list[list[str]]) -> list[Shard]:
    def nbytes(key: str) -> int:
        if key not in quantized:
            return model.store[key].nbytes
        n, k = quantized[key].shape
        return n * (k + scheme_of(recipe).groups(k) * quantized[key].dtype.itemsize)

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
