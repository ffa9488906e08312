"""Fitting a recipe to a model: what will really be done, with a note for whatever is left out."""

from typing import Any

from octavo import registry
from octavo.errors import OctavoError, abbreviate
from octavo.evaluation.scoring import structure_of
from octavo.formats.catalogue import FORMATS
from octavo.manifest import Skipped
from octavo.methods import quarot
from octavo.models import architecture
from octavo.models.cache_hooks import attention_layers
from octavo.models.model import Model, is_tied
from octavo.models.structure import Structure, unseen_caches
from octavo.pipeline.job import method_of
from octavo.recipe import TUNING_STEPS, Recipe, scheme_of
from octavo.util.files import format_size

# With fewer calibration tokens than this, Hessians are too noisy for a method to gain much.
ENOUGH_TOKENS = 16_000


def needs_data(recipe: Recipe) -> bool:
    calibrates_scales = recipe.smooth or recipe.static or recipe.kv_cache != "none"
    fits_weights = method_of(recipe).needs_data or _learns_rotation(recipe)
    return calibrates_scales or fits_weights or FORMATS[recipe.format].write_samples is not None


def _learns_rotation(recipe: Recipe) -> bool:
    return recipe.learn_rotation and "r1" in recipe.rotate and scheme_of(recipe).activations == "int8"


def resolve(model: Model, recipe: Recipe) -> tuple[Recipe, Structure, list[str], list[Skipped]]:
    if recipe.smooth is None:
        # Outliers cost int8 activations their resolution. FP8's error is relative, so they do it little harm.
        recipe = recipe.model_copy(update={"smooth": scheme_of(recipe).activations == "int8"})
    runs_blocks = needs_data(recipe) or recipe.max_kl or recipe.rotate != "none"
    structure = structure_of(model) if runs_blocks else Structure()
    _refuse_impossible(model, structure, recipe)

    changes: dict[str, Any] = {"kind": model.kind, "group_size": recipe.group_size or FORMATS[recipe.format].group_size}
    notes, skipped = list[str](), list[Skipped]()
    if structure.obstacle:
        changes |= {"smooth": False, "method": "rtn"}
        wanted = {"smoothing": recipe.smooth, registry.METHODS[recipe.method].title: method_of(recipe).needs_data}
        skipped += [Skipped(name, [], structure.obstacle) for name, is_wanted in wanted.items() if is_wanted]
    if recipe.rotate != "none":
        obstacles = quarot.obstacles(model, structure)
        requested = [name for name in ("r1", "r2") if name in recipe.rotate]
        skipped += [Skipped(name.upper(), [], obstacles[name]) for name in requested if name in obstacles]
        changes["rotate"] = "".join(name for name in requested if name not in obstacles) or "none"
        if "r1" in changes["rotate"] and is_tied(model):
            notes.append(_untying_note(model, has_r2="r2" not in obstacles))
    if recipe.steps and not method_of(recipe).tuning:
        notes.append(f"--steps was not used: --method {recipe.method} takes no steps.")
    recipe = recipe.model_copy(update=changes)

    if recipe.learn_rotation and not _learns_rotation(recipe):
        notes.append("--learn-rotation was not used: it needs R1, which --rotate r1r2 adds, and int8 activations.")
        recipe = recipe.model_copy(update={"learn_rotation": False})

    method = method_of(recipe)
    recipe = recipe.model_copy(update={"steps": (recipe.steps or TUNING_STEPS) if method.tuning else None})
    if recipe.calib and not needs_data(recipe):
        notes.append("--calib was not used: rounding to nearest without smoothing needs no data.")
        recipe = recipe.model_copy(update={"calib": (), "calib_columns": ()})
    if method.needs_data and not recipe.calib:
        own_text = "self, or " if model.kind == "generator" and not model.is_seq2seq else ""
        notes.append(
            f"The built-in text is too little for --method {recipe.method}. Give --calib {own_text}text like "
            f"yours, with {ENOUGH_TOKENS:,} tokens or more."
        )
    return recipe, structure, notes, skipped


def _refuse_impossible(model: Model, structure: Structure, recipe: Recipe) -> None:
    """These options promise something about the result, so they cannot be dropped with only a note."""
    cache = recipe.kv_cache != "none"
    for flag, value in ("--static", recipe.static), ("--kv-cache", cache), ("--max-kl", recipe.max_kl):
        if value and structure.obstacle:
            raise OctavoError(f"{model.source.name} cannot be calibrated, because {structure.obstacle}. Drop {flag}.")
    if model.is_seq2seq and (cache or recipe.max_kl):
        flag = "--kv-cache" if cache else "--max-kl"
        raise OctavoError(f"{flag} is for decoder-only models, and {model.source.name} has an encoder too. Drop it.")
    if model.includes_vision and recipe.max_kl:
        raise OctavoError("--max-kl ranks layers on text, which never reaches the tower. Drop it or --include vision.")
    if cache and (architecture.is_encoder(model.skeleton.config) or not attention_layers(model)):
        raise OctavoError(f"{model.source.name} has no KV cache. Drop --kv-cache.")
    if cache and (unseen := unseen_caches(model, structure)):
        raise OctavoError(f"Octavo cannot see what {abbreviate(unseen, 1)} keeps in its cache. Drop --kv-cache.")
    if recipe.max_kl and model.kind != "generator":
        raise OctavoError(
            f"The budget is for a generator, and the kind of {model.source.name} is {model.kind}. Drop --max-kl, and "
            "use --scheme w8a16 or --ignore for a closer result."
        )


def _untying_note(model: Model, has_r2: bool) -> str:
    size = format_size(model.stored(f"{model.embedding}.weight").nbytes)
    alternative = " --rotate r2 keeps the tie." if has_r2 else ""
    return f"R1 unties the head from the embedding, which adds {size} to the checkpoint.{alternative}"
