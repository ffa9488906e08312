"""Whether a checkpoint was made by a given recipe, from the same model and the same text."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from octavo.checkpoint.composite import locate_original
from octavo.checkpoint.fingerprint import fingerprint
from octavo.checkpoint.source import Source
from octavo.data import sources
from octavo.deploy.findings import Finding
from octavo.errors import OctavoError
from octavo.manifest import MANIFEST, Origin
from octavo.models.model import Model
from octavo.pipeline import data_free, gpu_target
from octavo.pipeline.resolve import needs_data, resolve
from octavo.privacy import reference
from octavo.recipe import PRESET_KEYS, TARGET_KEYS, Recipe, scheme_of, split_count
from octavo.results import MODEL_WRITTEN
from octavo.util.files import local_path


def examine(
    source: Source, model: Model | None, recipe: Recipe, origin: str | None, recipe_path: str | None
) -> Iterator[Finding]:
    """`origin` is the model that the recipe's file names, if it names one."""
    command = ""
    if recipe_path:
        program = "octavo quantize" if origin else "octavo quantize ORIGINAL"
        command = f"{program} --recipe {shlex.quote(recipe_path)} -o DIR"

    def differs(message: str) -> Finding:
        return Finding("provenance", "error", message, "Make it from this recipe.", command, stops=False)

    manifest = source.manifest
    if not manifest or not manifest.recipe:
        yield differs(f"No recipe is on record in an {MANIFEST}, so nothing shows how this checkpoint was made.")
        return
    recorded, requested = manifest.recipe, _resolved(source, model, recipe)
    skipped = {"calib", "max_memory", *TARGET_KEYS}
    if recipe.preset == recorded.preset:  # What a preset chooses depends on the machine and the release.
        left_open = set(PRESET_KEYS[recipe.preset]) - recipe.model_fields_set
        if recipe.preset == "default" and not scheme_of(requested).is_fp8:
            left_open = set()
        requested = requested.model_copy(update=recorded.model_dump(include=left_open))
    elif recipe.preset == "default":  # A preset's result can also be spelt out, key by key.
        skipped.add("preset")
    if manifest.conversion:
        skipped |= {"format", "dtype"}  # Converting changes these, and leaves the quantized values as they are.
    if manifest.source.quantized:  # What the recipe leaves open may have come from the source.
        skipped |= {"scheme", "format", "group_size", "static", "asymmetric", "smooth"} - recipe.model_fields_set
    if recipe.gpu and recipe.gpu == recorded.gpu:  # What suits a device depends on the releases of vLLM and of Octavo.
        skipped |= {"scheme"} - recipe.model_fields_set
    if not (requested.asymmetric or recorded.asymmetric):  # Leaving it out means off.
        skipped.add("asymmetric")
    if manifest.kept_codes:
        skipped |= {"method", "scales", "steps"}
    for key in Recipe.model_fields:
        wanted, actual = getattr(requested, key), getattr(recorded, key)
        is_open = wanted is None and key in ("smooth", "kind", "steps")
        if wanted != actual and key not in skipped and not is_open:
            yield differs(f"The recipe has {key}: {_as_yaml(wanted)}, but it was made with {_as_yaml(actual)}.")
    # A folder may have moved, so only the last part of its path is compared.
    if origin and PurePath(origin.partition("@")[0]).name != PurePath(manifest.source.name).name:
        yield differs(f"The recipe is for {origin}, but it was made from {manifest.source.name}.")
    elif (
        origin
        and manifest.source.fingerprint
        and _fingerprint(origin, manifest.source.base) not in (None, manifest.source.fingerprint)
    ):
        yield differs(f"{origin} has changed since the checkpoint was made from it.")
    if not (needs_data(requested) or manifest.calibration):
        return

    mix, recorded_mix = _mix(requested), _mix(recorded)
    if mix != recorded_mix or len(mix) != len(manifest.calibration):
        yield differs(f"The recipe's mix is {', '.join(mix)}, but it was made with {', '.join(recorded_mix)}.")
        return
    for entry, data in zip(requested.calib, manifest.calibration, strict=False):
        name = split_count(entry)[0]
        if name == sources.SELF and not local_path(name).exists():
            if data.source != MODEL_WRITTEN:
                yield differs(
                    "The recipe has the model write its own text, but it was calibrated on a file named self."
                )
            continue
        if name != sources.BUILT_IN and not local_path(name).exists():
            message = f"{name} is not a file here, so only its name and count were compared."
            yield Finding("text-not-compared", "warning", message, "Put it beside the recipe to compare its hash.")
        elif name != sources.BUILT_IN and sources.fingerprint(entry) != data.sha256:
            yield differs(f"{name} does not hold the text that it was calibrated on.")
    for data in manifest.calibration:
        if requested.calib and data.samples < data.asked:
            name = PurePath(data.source).name
            message = f"{name} gave {data.samples} of the {data.asked} samples that were asked for."
            yield Finding("short-mix", "warning", message, "Add text, or ask for fewer.")


def _fingerprint(model: str, base: Origin | None) -> str | None:
    """None unless the model is a folder here that can be read."""
    try:
        return fingerprint(locate_original(local_path(model), reference(base) if base else None))
    except OctavoError:
        return None


def _resolved(source: Source, model: Model | None, recipe: Recipe) -> Recipe:
    """The recipe as `quantize` would record it for this model, without the steps that the model does not allow."""
    try:
        recipe = gpu_target.choose(recipe, source)[0]
        if model and model.tensors_only:
            recipe = data_free.restrict(source, recipe, verify=False)[0]
        resolved = resolve(model, recipe)[0] if model else recipe
    except OctavoError:
        return recipe
    return resolved.model_copy(update={"kind": recipe.kind})


def _as_yaml(value: object) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, tuple) else str(value).lower()


def _mix(recipe: Recipe) -> list[str]:
    """Its calibration sources, each as NAME or NAME:COUNT without any folder."""
    entries = map(split_count, recipe.calib or [sources.BUILT_IN])
    return [PurePath(name).name if count is None else f"{PurePath(name).name}:{count}" for name, count in entries]
