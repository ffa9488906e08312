"""Deciding which layers are quantized, and in which scheme."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from octavo.errors import OctavoError, abbreviate
from octavo.families.layer_names import fused_group, is_routed
from octavo.formats import block_shapes
from octavo.formats.catalogue import FORMATS
from octavo.formats.format import Format, fitted
from octavo.formats.layout import Layer, block_layers
from octavo.models.experts import Experts, SharedExperts
from octavo.models.model import Model
from octavo.models.structure import Structure
from octavo.pipeline.quantized_source import kept_layers
from octavo.recipe import Recipe, scheme_of
from octavo.scheme import FP8_BLOCK, Scheme

# The group sizes that vLLM's usual weight-only kernels take.
ENGINE_GROUP_SIZES = 32, 64, 128


def choose(model: Model, structure: Structure, recipe: Recipe, keeps_codes: bool) -> tuple[list[Layer], list[str]]:
    """The blocks' layers to quantize, and notes for the user."""
    format, scheme, notes = FORMATS[recipe.format], scheme_of(recipe), []
    candidates = kept_layers(model, recipe) if keeps_codes else block_layers(model, scheme, format.scale_dtype)
    if not candidates:
        raise OctavoError(
            f"The blocks of {model.source.name} have no layer that is known to be plainly linear. Use another model."
        )

    ignored = ignored_modules(model, recipe)
    ignored_groups = {fused_group(name) for name in ignored & candidates.keys()}
    if siblings := [name for name in candidates if name not in ignored and fused_group(name) in ignored_groups]:
        notes.append(f"Also left in float, because engines fuse them with an ignored layer: {abbreviate(siblings)}.")
    layers = [layer for name, layer in candidates.items() if fused_group(name) not in ignored_groups]
    if not layers:
        raise OctavoError("--ignore leaves no layer to quantize. Narrow its patterns.")

    if scheme.static and any(is_routed(layer.module) and not layer.scheme.static for layer in layers):
        notes.append("The routed experts keep a scale for each token, because vLLM has no static kernel for them.")
    if scheme.asymmetric_activations and any(is_routed(one.module) and one.scheme == scheme.base for one in layers):
        notes.append("The routed experts stay symmetric, because vLLM's kernels for them have no zero point.")
    if scheme.static and (unobserved := _unobserved(model, structure, layers)):
        notes.append(
            f"These keep a scale for each token, because calibration does not reach them: {abbreviate(unobserved)}."
        )
        dynamic = replace(scheme, static=False)
        layers = [replace(layer, scheme=dynamic) if layer.module in unobserved else layer for layer in layers]

    if keeps_codes:
        return layers, notes
    if scheme.block_rows:
        _require_whole_blocks(layers)
    elif format.smallest_group_size and scheme.group_size == format.group_size:
        layers, misfits = _fit_groups(format, layers)
        if misfits:
            size = format.smallest_group_size
            notes.append(f"Left in float, because groups of {size} do not divide their inputs: {abbreviate(misfits)}.")
    # Where a format's own group size does not fit, the format names the remedies.
    elif scheme.group_size and scheme.group_size != format.group_size:
        _require_divisible(layers, scheme)
        if scheme.weight_only and scheme.group_size not in ENGINE_GROUP_SIZES:
            notes.append(f"vLLM's usual GPU kernels take groups of 32, 64 or 128, not {scheme.group_size}.")
    return layers, notes


def ignored_modules(model: Model, recipe: Recipe) -> set[str]:
    return {module for pattern in recipe.ignore for module in _matching_modules(model, pattern)}


def ignores_experts(model: Model, recipe: Recipe) -> bool:
    """Whether --ignore names every block's experts as a whole."""
    ignored = ignored_modules(model, recipe)
    modules = {name: module for name, module in model.skeleton.named_modules() if isinstance(module, Experts)}
    routed = {name for name, module in modules.items() if not isinstance(module, SharedExperts)}
    return bool(routed) and routed <= ignored


def _unobserved(model: Model, structure: Structure, layers: list[Layer]) -> list[str]:
    """The layers that belong to no site, such as cross-attention, and so get no statistics."""
    observed = {
        f"{model.blocks[index]}.{reader}"
        for index, sites in structure.sites.items()
        for site in sites
        for reader in site.readers
    }
    return [layer.module for layer in layers if layer.module not in observed]


def _matching_modules(model: Model, pattern: str) -> set[str]:
    """A name or glob may leave out a module's first parts, and it covers everything inside that module."""
    # Names in the files count too. Those of tensors that the model never loads stand for no module.
    aliases = {key.rpartition(".")[0]: "" for key in model.store}
    aliases |= {key.rpartition(".")[0]: name.rpartition(".")[0] for name, key in model.stored_as.items()}
    aliases |= {name: name for name, _ in model.skeleton.named_modules() if name}
    if pattern.startswith("re:"):
        modules = {module for name, module in aliases.items() if re.match(pattern[3:], name)}
    else:
        glob = pattern.removesuffix(".weight")
        forms = glob, f"*.{glob}", f"{glob}.*", f"*.{glob}.*"
        modules = {module for name, module in aliases.items() if any(fnmatchcase(name, form) for form in forms)}
    if not modules:
        example = get_close_matches(pattern, aliases, 1, cutoff=0)[0]
        raise OctavoError(
            f"--ignore {pattern!r} matches no module. Give a name such as {example}, a glob, or re:PATTERN, which is "
            "matched from the start of the name."
        )
    return modules


def _fit_groups(format: Format, layers: list[Layer]) -> tuple[list[Layer], list[str]]:
    """The layers in groups that divide their widths, and those that no group fits. Fused layers share a scheme."""
    widths: dict[str, int] = defaultdict(int)
    for layer in layers:
        widths[fused_group(layer.module)] = math.gcd(widths[fused_group(layer.module)], layer.shape[1])
    schemes = [(layer, fitted(format, layer.scheme, widths[fused_group(layer.module)])) for layer in layers]
    if not (fitting := [replace(layer, scheme=scheme) for layer, scheme in schemes if scheme]):
        raise OctavoError(
            f"{format.name} needs input widths that {format.smallest_group_size} divides, and no layer has one. Use "
            "--format compressed-tensors."
        )
    return fitting, [layer.module for layer, scheme in schemes if not scheme]


def _require_whole_blocks(layers: list[Layer]) -> None:
    if not (misfit := block_shapes.misfit(layers)):
        return
    remedy = "Use --scheme fp8, or --ignore such layers."
    for size in reversed(ENGINE_GROUP_SIZES):
        scheme = Scheme.named(FP8_BLOCK.name, size)
        if not block_shapes.misfit([replace(layer, scheme=scheme) for layer in layers]):
            remedy = f"Add --group-size {size} for blocks of that size, or use --scheme fp8."
            break
    raise OctavoError(f"vLLM would not load the result: {misfit}. {remedy}")


def _require_divisible(layers: list[Layer], scheme: Scheme) -> None:
    group_size = scheme.group_size or 1
    if misfit := next((layer for layer in layers if layer.shape[1] % group_size), None):
        if scheme.microscaled:
            raise OctavoError(
                f"{scheme} needs input widths that {group_size} divides, and that of {misfit.module} is "
                f"{misfit.shape[1]}. Use --scheme fp8, or --ignore such layers."
            )
        common = math.gcd(*(layer.shape[1] for layer in layers))
        divisors = [size for size in range(1, common + 1) if common % size == 0]
        sizes = [size for size in ENGINE_GROUP_SIZES if size in divisors] or divisors[-3:]
        raise OctavoError(
            f"--group-size {group_size} does not divide {misfit.shape[1]}, the input width of {misfit.module}. Use "
            f"{' or '.join(map(str, sizes))}, or drop it for one scale per channel."
        )
