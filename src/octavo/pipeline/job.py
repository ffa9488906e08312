"""Everything that a run will do, worked out and checked before it starts."""

from dataclasses import dataclass

from octavo.errors import OctavoError, some
from octavo.manifest import Tensors
from octavo.models import architecture
from octavo.models.families import FAMILIES, Site
from octavo.models.model import Model, open_model
from octavo.models.source import Source, fetch
from octavo.models.store import open_store
from octavo.pipeline import layers
from octavo.pipeline.layers import Layer
from octavo.recipe import Recipe, scheme_of
from octavo.texts import tokens
from octavo.texts.tokens import Samples

# A shard is held in memory until it is written, and is the most work that an interruption loses.
SHARD_BYTES = 512 << 20


@dataclass(frozen=True)
class Shard:
    file: str
    blocks: list[int]
    others: list[str]  # tensors that belong to no block
    nbytes: int  # an estimate


@dataclass(frozen=True)
class Job:
    model: Model
    recipe: Recipe  # `smooth` is never None
    layers: dict[str, Layer]  # those to quantize, by the name of their weight in the files
    sites: list[list[Site]]  # for each block
    contents: list[list[str]]  # for each block, its tensors in the files
    shards: list[Shard]
    calibration: Samples | None
    scoring: Samples | None
    loaders: list[str]
    notes: list[str]


def prepare(source: Source, recipe: Recipe, verify: bool) -> Job:
    _refuse_quantized(source)
    architecture.build(source)  # An architecture that cannot work is refused before the download.
    source = fetch(source)
    model = open_model(source, open_store(source.folder))
    chosen, notes = layers.choose(model, recipe)

    wanted = recipe.scheme == "w8a8" if recipe.smooth is None else recipe.smooth
    recipe = recipe.model_copy(update={"smooth": wanted and model.family is not None})
    if model.family is None:
        known = ", ".join(family.name for family in FAMILIES.values())
        notes.append(
            f"{model.skeleton.config.model_type} is not a family that Octavo describes ({known}), so it gets plain "
            "rounding, without smoothing."
        )
    if recipe.calib and not recipe.smooth:
        notes.append("--calib was not used: rounding without smoothing needs no data.")
        recipe = recipe.model_copy(update={"calib": ()})
    owners = _owners(model)
    if unused := [key for key in model.store if key not in owners and key not in model.duplicates]:
        notes.append(f"Copied as they are, because transformers does not load them: {some(unused)}.")
    loaders = ["octavo", "vllm", "transformers"]
    if any(layer.transposed for layer in chosen):
        loaders.remove("transformers")
        notes.append(
            "Do not load this checkpoint with transformers: it cannot apply scales to Conv1D layers, and only warns. "
            "Use vLLM or octavo.load."
        )

    calibration = scoring = None
    if recipe.smooth or verify:
        tokenizer, context = architecture.tokenizer(source), architecture.context_length(model.skeleton)
        calibration = _checked(model, tokens.calibration(recipe, tokenizer, context)) if recipe.smooth else None
        scoring = _checked(model, tokens.scoring(tokenizer, context)) if verify else None

    by_weight = {f"{layer.stored}.weight": layer for layer in chosen}
    quantized = {layer.module for layer in chosen}
    sites = model.family.sites if model.family and recipe.smooth else ()
    # Smoothing helps only a reader that is quantized.
    useful = [[s for s in sites if any(f"{block}.{r}" in quantized for r in s.readers)] for block in model.blocks]
    contents = [[key for key, name in owners.items() if name.startswith(f"{block}.")] for block in model.blocks]
    shards = _shards(model, recipe, by_weight, contents)
    return Job(model, recipe, by_weight, useful, contents, shards, calibration, scoring, loaders, notes)


def rescaled(job: Job, index: int) -> list[str]:
    """The parameters of a block that smoothing changes."""
    block = job.model.blocks[index]
    names = []
    for site in job.sites[index]:
        source = f"{block}.{site.source}"
        names += [name for name, _ in job.model.skeleton.get_submodule(source).named_parameters(source)]
        names += [f"{block}.{reader}.weight" for reader in site.readers]
    return list(dict.fromkeys(names))


def account(job: Job) -> Tensors:
    """What becomes of each tensor of the source."""
    model = job.model
    changed = [model.stored_as[name] for index in range(len(model.blocks)) for name in rescaled(job, index)]
    listed = {*changed, *job.layers, *model.duplicates}
    return Tensors(
        quantized=list(job.layers),
        rescaled=[key for key in changed if key not in job.layers],
        copied=[key for key in model.store if key not in listed],
        tied=model.duplicates,
    )


def _refuse_quantized(source: Source) -> None:
    configs = [source.config, *(value for value in source.config.values() if isinstance(value, dict))]
    if any(
        config.get(key) for config in configs for key in ("quantization_config", "compression_config", "quantization")
    ):
        raise OctavoError(
            f"{source.name} is already quantized, and rounding twice loses more than once. Start from the 16-bit or "
            "32-bit original."
        )


def _checked(model: Model, samples: Samples) -> Samples:
    highest, size = max(map(max, samples.tokens)), len(model.skeleton.get_input_embeddings().weight)  # type: ignore[arg-type]
    if highest >= size:
        raise OctavoError(
            f"The tokenizer of {model.source.name} gives token {highest}, but the model has only {size}. Use the "
            "tokenizer that the model was trained with."
        )
    return samples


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
