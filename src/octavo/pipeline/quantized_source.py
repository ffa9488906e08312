"""A quantized checkpoint as the source of `quantize`: its codes are either kept, or decoded and rounded again."""

from dataclasses import replace

from octavo import registry
from octavo.checkpoint import declared_schemes, quant_config
from octavo.checkpoint.source import Source
from octavo.checkpoint.views import Quantized
from octavo.errors import OctavoError, abbreviate
from octavo.families.layer_names import is_routed
from octavo.formats import catalogue
from octavo.formats.layout import Layer, Layout, stored_layout
from octavo.manifest import Skipped
from octavo.models.model import CACHE_SCALES, Model, stored_scheme
from octavo.pipeline import gpu_target
from octavo.recipe import Recipe, scheme_of
from octavo.scheme import SCHEMES, W8A8, Scheme


def declared(source: Source) -> Scheme | None:
    """The scheme of an 8-bit source. None for a float one, and for one with fewer bits that Octavo can decode."""
    format = catalogue.declared_format(source)
    return declared_schemes.usual_scheme(source) if format and format.bits == 8 else None


def inherit(recipe: Recipe, source: Source) -> Recipe:
    """Without --scheme, an 8-bit source keeps its own, and its format too, unless --gpu calls for other arithmetic."""
    asked, scheme = recipe.model_fields_set, declared(source)
    if not scheme or "scheme" in asked:
        return recipe
    gpu_format = gpu_target.keeping_format(recipe, source, scheme) if recipe.gpu else None
    if recipe.gpu and not gpu_format:
        return recipe
    if scheme.name not in SCHEMES:
        raise _needs_scheme(source, scheme)
    format, cache = catalogue.declared_format(source), recipe.kv_cache != "none"
    inherited: dict[str, object] = {"scheme": scheme.name, "static": scheme.static and not recipe.asymmetric}
    if scheme.base == W8A8 and scheme.asymmetric_activations and not (scheme.static or recipe.static):
        inherited["asymmetric"] = True
    if scheme.group_size != SCHEMES[scheme.name].group_size:
        inherited["group_size"] = scheme.group_size
    if gpu_format:
        inherited["format"] = gpu_format
    elif format and format.holds(scheme) and (format.holds_kv_scales or not cache):
        inherited["format"] = format.name
    result = Recipe(**inherited | recipe.model_dump(include=asked))
    adds_something = cache or recipe.include or recipe.gpu or kept_scheme(scheme, result) != scheme
    if keeps_codes(result, scheme) and not adds_something:
        raise _needs_scheme(source, scheme)
    return result


def _needs_scheme(source: Source, scheme: Scheme) -> OctavoError:
    return OctavoError(
        f"{source.name} is already quantized, as {scheme}. Give a --scheme to round it again, --kv-cache fp8 or "
        "--include to add to it, or change only its format with `octavo convert`. For the closest result, start from "
        "the original."
    )


def keeps_codes(recipe: Recipe, stored: Scheme | None) -> bool:
    """Whether the recipe leaves the weights as they are, on the grid that they already lie on."""
    wanted = scheme_of(recipe)
    wanted = replace(wanted, group_size=wanted.group_size or catalogue.FORMATS[recipe.format].group_size)
    if (
        not stored
        or stored.prescaled
        or _grid(stored) != _grid(wanted)
        or recipe.rotate != "none"
        or recipe.max_kl
        or recipe.smooth
    ):
        return False
    if stored.float_zeros and not catalogue.FORMATS[recipe.format].holds(stored):
        return False
    # Activations that become int8 need smoothing, and weights without zero points.
    gains_int8 = wanted.base == W8A8 and stored.base != W8A8
    return not gains_int8 or (recipe.smooth is False and not stored.asymmetric_weights)


def _grid(scheme: Scheme) -> tuple[object, ...]:
    return scheme.weights, scheme.group_size, scheme.block_rows, scheme.microscaled


def for_kept_codes(recipe: Recipe) -> tuple[Recipe, list[Skipped]]:
    wanted = {registry.METHODS[recipe.method].title: recipe.method != "rtn", "the scale search": recipe.scales == "mse"}
    wanted["--preset best"] = recipe.preset == "best"
    reason = "the weights are already in this scheme, and keep their values"
    skipped = [Skipped(name, [], reason) for name, asked in wanted.items() if asked]
    return recipe.model_copy(update={"method": "rtn", "scales": "minmax", "smooth": False}), skipped


def kept_scheme(stored: Scheme, recipe: Recipe) -> Scheme:
    """The stored scheme with the recipe's activations. If they are otherwise the same, any zero point stays unasked."""
    wanted = scheme_of(recipe)
    if (stored.activations, stored.static) == (wanted.activations, wanted.static) and recipe.asymmetric is None:
        return stored
    asymmetric = wanted.asymmetric_activations
    return replace(stored, activations=wanted.activations, static=wanted.static, asymmetric_activations=asymmetric)


def kept_layers(model: Model, recipe: Recipe) -> dict[str, Layer]:
    """The blocks' quantized layers, by their names in the model. Those outside the usual scheme stay in their own."""
    usual, layers = stored_scheme(model), {}
    for layer in stored_layout(model).layers.values():
        if usual and layer.scheme.base == usual.base:
            scheme = kept_scheme(layer.scheme, recipe)
            if is_routed(layer.module) and not layer.scheme.asymmetric_activations:
                scheme = replace(scheme, asymmetric_activations=False)
            # vLLM has no static kernel for int8 experts, so no expert gets a static scale that it did not have.
            if not (is_routed(layer.module) and scheme.static and not layer.scheme.static):
                layer = replace(layer, scheme=scheme)
        layers[layer.module] = layer
    return layers


def without_cache_scales(model: Model, recipe: Recipe) -> tuple[Model, list[str]]:
    """A transform can change the keys and the values, so their scales are always calibrated again."""
    store = {key: stored for key, stored in model.store.items() if not CACHE_SCALES.search(key)}
    lost = len(store) < len(model.store) and recipe.kv_cache == "none"
    notes = ["The source's KV scales are left out. Add --kv-cache fp8 to calibrate new ones."] if lost else []
    return replace(model, store=store), notes


def notes(original: Model, layout: Layout, kept: bool) -> list[str]:
    result = []
    if not kept:
        result.append(
            f"The source is already quantized, as {stored_scheme(original) or original.format}, so its own error adds "
            "to that of this rounding. If there is a 16-bit original, that gives a closer result."
        )
    if floats := dequantized(replace(layout, model=original)):
        result.append(f"Written in float, though they are quantized in the source: {abbreviate(floats)}.")
    return result


def dequantized(layout: Layout) -> list[str]:
    """The layers that are quantized in the source, and that will be written in float."""
    quantized = (key for key, stored in layout.model.store.items() if isinstance(stored, Quantized))
    written = layout.layers.keys() | layout.model.duplicates.keys()
    return [key.removesuffix(".weight") for key in quantized if key not in written]


def require_declared(model: Model) -> None:
    if model.format and not quant_config.is_quantized(model.source):
        raise OctavoError(
            f"{model.source.name} is already quantized, though its config does not say so. Start from the original, "
            f"or write that config with `octavo convert --format {model.format}`."
        )
