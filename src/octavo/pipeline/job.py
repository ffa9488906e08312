"""Everything that a run will do. `prepare.py` works it out and checks it before any work starts."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pkgutil import resolve_name

from torch import Tensor

from octavo import registry
from octavo.checkpoint import adapter_files
from octavo.checkpoint.views import Transformed
from octavo.data.prompting import Prompter
from octavo.data.tokens import Samples
from octavo.evaluation.scoring import EvalSet
from octavo.formats.catalogue import FORMATS
from octavo.formats.format import Format
from octavo.formats.layout import Layer, Layout
from octavo.formats.sharding import Shard
from octavo.manifest import Skipped
from octavo.methods import quarot, rtn, saturation
from octavo.methods.method import Method
from octavo.models import streaming
from octavo.models.model import Model, weight_paths
from octavo.models.sites import Site
from octavo.models.structure import Structure
from octavo.recipe import TARGET_KEYS, Recipe, scheme_of
from octavo.scheme import W8A16, Scheme
from octavo.weight import QuantizedWeight

# An error budget moves layers to this scheme before it leaves any in float.
BUDGET_FALLBACK = W8A16


@dataclass(frozen=True)
class BudgetTexts:
    ranking: Samples  # The layers are ranked by their sensitivity on this text.
    stopping: Samples  # The search stops when the budget holds on this one.


@dataclass(frozen=True, kw_only=True)
class Job:
    original: Model
    model: Model  # the original as its rotations, if any, leave it
    r1: quarot.Rotation | None = None
    recipe: Recipe  # resolved for this model
    layers: dict[str, Layer]  # those to quantize, by key
    kept: frozenset[str] = frozenset()  # those of them whose codes are copied from a quantized source
    structure: Structure = field(default_factory=Structure)  # empty if the recipe neither calibrates nor rotates
    sites: list[list[Site]]  # for each block, those that bear on a layer to quantize
    block_keys: list[list[str]]  # for each block, the keys of its tensors
    shards: list[Shard]
    notes: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    calibration: Samples | None = None
    prompter: Prompter | None = None  # if the model writes some of the calibration samples itself
    budget: BudgetTexts | None = None
    eval_set: EvalSet | None = None  # for verification
    whole_blocks: bool = False  # the block loop streams no experts, however many there are
    fingerprint: str | None = None  # of the source. A dry run reads no weights, and so has none.

    @property
    def scheme(self) -> Scheme:
        return scheme_of(self.recipe)

    @property
    def method(self) -> Method:
        return method_of(self.recipe)

    @property
    def format(self) -> Format:
        return FORMATS[self.recipe.format]

    @property
    def has_kv_scales(self) -> bool:
        return self.recipe.kv_cache != "none"

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.model, self.layers, self.has_kv_scales)

    @property
    def uses_block_loop(self) -> bool:
        """If not, weights are rounded as the shards are written, which is as fast as reading saved blocks back."""
        return bool(self.calibration or self.budget) or self.recipe.rotate != "none"

    @property
    def replays_samples(self) -> bool:
        """Whether a block's arguments depend on more of a sample than its hidden states and its length."""
        return not self.structure.plain or bool(self.calibration and self.calibration.media)

    @property
    def budget_has_fallback(self) -> bool:
        return budget_has_fallback(self.recipe)

    def round_to_nearest(self, weight: Tensor, layer: Layer, scheme: Scheme | None = None) -> QuantizedWeight:
        search = self.recipe.scales == "mse"
        nearest = rtn.quantize(
            weight, scheme or layer.scheme, layer.dtype, search=search, narrow_range=self.format.narrow_range
        )
        return saturation.widened(weight, nearest, limit) if (limit := self.pair_limit(nearest)) else nearest

    def pair_limit(self, weight: QuantizedWeight) -> int | None:
        return self.format.pair_limit if weight.scheme.activations == "int8" else None

    def expert_groups(self, index: int) -> list[streaming.Group]:
        """The groups that the block loop streams a block's experts in. Tuning trains a block as a whole."""
        return [] if self.method.tuning or self.whole_blocks else streaming.groups(self.model, index)

    def layers_of(self, index: int) -> dict[str, Layer]:
        """A block's layers to quantize, by their names within it."""
        layers = (self.layers[key] for key in self.block_keys[index] if key in self.layers)
        return {layer.module.removeprefix(f"{self.model.blocks[index]}."): layer for layer in layers}


def method_of(recipe: Recipe) -> Method:
    return resolve_name(f"octavo.methods.{registry.METHODS[recipe.method].record}")


def budget_has_fallback(recipe: Recipe) -> bool:
    """Whether an error budget can use BUDGET_FALLBACK. Otherwise it moves layers straight to float."""
    return bool(recipe.max_kl) and not scheme_of(recipe).weight_only and FORMATS[recipe.format].holds_mixes


def transformed_parameters(job: Job, index: int) -> dict[str, str]:
    """The parameters of a block that smoothing or a rotation changes: their names within it, and their keys."""
    model, block = job.model, job.model.skeleton.get_submodule(job.model.blocks[index])
    keys = {name: model.stored_as.get(f"{model.blocks[index]}.{name}", "") for name, _ in block.named_parameters()}
    names = [name for name, key in keys.items() if isinstance(model.store.get(key), Transformed)]
    for site in job.sites[index]:
        if job.recipe.smooth and site.source:
            names += [name for name, _ in block.get_submodule(site.source.name).named_parameters(site.source.name)]
            names += [f"{reader}.weight" for reader in site.gates + site.readers]
    return {name: keys[name] for name in names}


def identity(job: Job, portable: bool = False) -> str:
    """A digest of everything that decides the blocks' results, so that only the same job continues from them.

    If `portable`, copies of the model and the texts on other machines give the same digest. Otherwise the files' times
    count too, because the fingerprint of a large model is taken from a sample.
    """
    paths, made_of = weight_paths(job.model), job.model.source.parts
    paths += [adapter_files.weights_path(made_of.adapter)] if made_of and made_of.adapter else []
    # A model in memory has a new copy in each run.
    files = [] if portable or (made_of and made_of.in_memory) else [(path.resolve(), path.stat()) for path in paths]
    texts = [job.calibration, job.budget.ranking, job.budget.stopping] if job.budget else [job.calibration]
    left_out = {"preset", "max_memory", "calib", *([] if portable else ["max_kl"]), *TARGET_KEYS}
    parts = (
        [version(name) for name in ("octavo", "torch", "transformers")],
        job.model.source.config,
        job.fingerprint,
        [(path, stat.st_size, stat.st_mtime_ns) for path, stat in files],
        job.recipe.model_dump(exclude=left_out),
        [(samples.tokens, samples.types, samples.media) for samples in texts if samples],
        job.shards,
        job.sites,
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
