"""The forms in which a plan considers a model: as it is, in float, and as `quantize` would make it in each scheme."""

import shlex
from dataclasses import replace
from pathlib import Path

from octavo.checkpoint.quant_config import FLOAT
from octavo.deploy import advice, compatibility, model_info
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.rules import OTHER_ENGINES
from octavo.deploy.target import Target
from octavo.errors import OctavoError
from octavo.recipe import Recipe
from octavo.scheme import FP8, FP8_BLOCK, MXFP8, SCHEMES, W8A8, W8A16

# The schemes that an engine may serve from each format. A scheme or format that is not here is planned, as "unknown".
_SERVED = {
    "compressed-tensors": (W8A8, W8A16, FP8, FP8_BLOCK, MXFP8),
    "torchao": (W8A8, W8A16, FP8),
    "fp8": (FP8_BLOCK,),
    **dict.fromkeys(("auto-round", "gptq"), (W8A16,)),
    "ascend": (W8A8, W8A16),
    **dict.fromkeys(OTHER_ENGINES, ()),
}


def of(current: ModelInfo, target: Target, scheme: str | None, format: str | None) -> tuple[dict[str, ModelInfo], str]:
    """Every variant by its label, and the label of the one that `scheme` and `format` choose."""
    chosen = Recipe(scheme=scheme).scheme if scheme else label(current)
    variants = {"original": model_info.planned(current, current.original, None, FLOAT)}
    variants |= {key: _quantized(current, target, key, advice.format(target.hardware)) for key in SCHEMES}
    variants[label(current)] = current
    if format is not None:
        recipe = _served_recipe(scheme, format, target)
        chosen = recipe.scheme
        variants[chosen] = _quantized(current, target, chosen, recipe.format)
    return variants, chosen


def label(model: ModelInfo) -> str:
    if model.foreign:
        return f"{model.foreign_bits}-bit"
    return model.scheme.name if model.scheme else "original"


def suggestion(model: ModelInfo, target: Target) -> str:
    """No kind of FP8 is enough better than another to be worth rounding the weights again."""
    own = model.scheme
    keeps = own and own.is_fp8 and advice.runs_well(target, model, own, model.format)
    return label(model) if keeps else advice.scheme(target, model)


def with_cache_scales(variant: ModelInfo, target: Target, fp8_cache: bool) -> ModelInfo:
    """`quantize` is told to calibrate the scales that the cache needs."""
    return replace(variant, cache_scales=fp8_cache and not target.hardware.is_ascend)


def quantize_command(variant: ModelInfo, scheme: str, target: Target, starts: bool | None, vllm: str | None) -> str:
    words = [shlex.join(["octavo", "quantize", variant.original, "-o", variant.name, "--scheme", scheme])]
    if starts is False:  # With --gpu, `quantize` would refuse.
        words.append(f"--format {variant.format}")
        if dtype := advice.dtype(target.hardware, variant.shape):
            words.append(f"--dtype {dtype}")
    else:
        words.append(f"--gpu {compatibility.gpu_flags(target)}")
        if vllm:
            words.append(f"--vllm {target.version}")
        if variant.format != advice.format(target.hardware):
            words.append(f"--format {variant.format}")
    if variant.cache_scales:
        words.append("--kv-cache fp8")
    return " ".join(words)


def _quantized(model: ModelInfo, target: Target, scheme: str, format: str) -> ModelInfo:
    name, dtype = f"{Path(model.name).resolve().name}-{scheme}", advice.dtype(target.hardware, model.shape)
    return model_info.planned(model, name, SCHEMES[scheme], format, dtype)


def _served_recipe(scheme: str | None, format: str, target: Target) -> Recipe:
    recipe = Recipe(format=format, scheme=scheme) if scheme else Recipe(format=format)
    formats = [name for name, schemes in _SERVED.items() if SCHEMES[recipe.scheme] in schemes]
    if formats and recipe.format in _SERVED and recipe.format not in formats:
        message = f"{target.title} serves no {recipe.scheme} in {recipe.format}."
        raise OctavoError(f"{message} Use --format {' or '.join(formats)}.")
    return recipe
