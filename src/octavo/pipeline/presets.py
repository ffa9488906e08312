"""`--preset`: choosing the keys that a recipe leaves open. `docs/benchmarks.md` has the scores behind these choices."""

from dataclasses import replace
from typing import Any

from octavo.data import sources
from octavo.evaluation.scoring import structure_of
from octavo.formats.catalogue import FORMATS
from octavo.methods import quarot
from octavo.models.model import Model, is_tied, linear_shape
from octavo.models.structure import Structure
from octavo.pipeline import gpu_target, self_calibration
from octavo.recipe import Recipe, scheme_of
from octavo.scheme import W8A16
from octavo.util.files import format_size

# Enough for smoothing, which needs only each channel's size.
FAST_SAMPLES = 8
# Smaller groups round better, and this is the smallest that vLLM's usual kernels take.
GROUP_SIZE = 32
# R1 may untie a table that has up to this share of the model's weights, which adds twice that share to the checkpoint.
MAX_UNTIED_SHARE = 0.05

# Values for some of a recipe's keys, and notes for the user.
Choice = tuple[dict[str, Any], list[str]]


def apply(recipe: Recipe, model: Model) -> tuple[Recipe, list[str]]:
    """The recipe with the preset's choices, and notes on what the preset could not choose."""
    scheme, choices = scheme_of(recipe), list[Choice]()
    # A few large weights cause most of an FP8 row's error, so the choice of its scale matters far more than in int8.
    if recipe.preset != "fast" and scheme.is_fp8 and not scheme.group_size:
        choices.append(({"scales": "mse"}, []))
    if recipe.preset == "fast" and not recipe.calib and recipe.method == "rtn":
        choices.append(({"samples": FAST_SAMPLES}, []))
    if recipe.preset == "best" and not model.tensors_only:
        choices += [({"method": "gptq"}, []), _grid(recipe, model)]
        # Where there is an obstacle, `resolve` reports that GPTQ is skipped.
        if not (structure := structure_of(model)).obstacle:
            choices += [_calibration(recipe, model), _rotation(recipe, model, structure)]
    chosen = {
        key: value for values, _ in choices for key, value in values.items() if key not in recipe.model_fields_set
    }
    return recipe.model_copy(update=chosen), [note for _, notes in choices for note in notes]


def _calibration(recipe: Recipe, model: Model) -> Choice:
    """The two texts together do better than either."""
    cannot_write = self_calibration.kind_obstacle(model.source, model.kind, model.is_seq2seq)
    rounds_to_nearest = "method" in recipe.model_fields_set and recipe.method == "rtn"
    if cannot_write or rounds_to_nearest or recipe.samples < 2 or "calib" in recipe.model_fields_set:
        return {}, []
    reason = self_calibration.obstacle(model, recipe)
    if not reason and not sources.has_self(Recipe(calib=sources.SELF)):
        reason = f"a file here is named {sources.SELF}"
    if reason:
        return {}, [f"--preset best calibrates without the model's own text, because {reason}."]
    return {"calib": (sources.BUILT_IN, sources.SELF)}, []


def _rotation(recipe: Recipe, model: Model, structure: Structure) -> Choice:
    """R2 gains nothing measurable without R1, and R1 doubles the error of FP8."""
    if scheme_of(recipe).is_fp8:
        return {}, []
    if "r1" in (obstacles := quarot.obstacles(model, structure)):
        return {}, []
    learned = {"learn_rotation": scheme_of(recipe).activations == "int8"}
    if "rotate" in recipe.model_fields_set:
        return learned if "r1" in recipe.rotate else {}, []
    rotate, table = "r1" if "r2" in obstacles else "r1r2", model.embedding or ""
    if not is_tied(model) or model.parameter_count(table) <= MAX_UNTIED_SHARE * model.parameter_count(""):
        return {"rotate": rotate} | learned, []
    size = format_size(model.stored(f"{table}.weight").nbytes)
    reason = f"that would untie the head and add {size}"
    return {}, [f"--preset best does not rotate, because {reason}. For a closer result, add --rotate {rotate}."]


def _grid(recipe: Recipe, model: Model) -> Choice:
    """Zero points for int8 activations, or groups for weights alone."""
    scheme, format = scheme_of(recipe), FORMATS[recipe.format]
    if gpu_target.runs_asymmetric(recipe, model.source):
        return {"asymmetric": True}, []
    if scheme != W8A16 or format.group_size or "group_size" in recipe.model_fields_set:
        return {}, []
    modules = (module for block in model.blocks for module in model.skeleton.get_submodule(block).modules())
    divides = not any(shape[1] % GROUP_SIZE for shape in map(linear_shape, modules) if shape)
    # Without groups, smoothing would take from GPTQ more than it gives.
    grouped = {"group_size": GROUP_SIZE, "smooth": True}
    fits = divides and format.holds(replace(scheme, group_size=GROUP_SIZE))
    runs = fits and gpu_target.runs_as_well(recipe, recipe.model_copy(update=grouped), model.source)
    return grouped if runs else {}, []
