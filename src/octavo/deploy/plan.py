"""`octavo.plan`: what fits, in the original and in each scheme, and the command that serves it."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from octavo.checkpoint.gguf_folder import is_gguf_name
from octavo.checkpoint.quant_config import FLOAT
from octavo.checkpoint.source import Source, download, locate
from octavo.deploy import advice, compatibility, findings, fit, model_info
from octavo.deploy.findings import Finding
from octavo.deploy.fit import Fit
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.rules import OTHER_ENGINES
from octavo.deploy.target import Target, resolve
from octavo.deploy.vllm import capacity, command
from octavo.deploy.vllm import compose as compose_file
from octavo.deploy.vllm.capacity import Options
from octavo.deploy.vllm.kernel_rules import has_fp8_cache
from octavo.errors import OctavoError, from_os_error
from octavo.recipe import Recipe
from octavo.scheme import FP8, FP8_BLOCK, MXFP8, SCHEMES, W8A8, W8A16
from octavo.util.files import local_path, read_json

MAX_MTP = 16
_TEMPLATE_FILES = "chat_template.jinja", "tokenizer_config.json"
# The schemes that vLLM serves from each format. A scheme or format that is not here is planned, as "unknown".
_SERVED = {
    "compressed-tensors": (W8A8, W8A16, FP8, FP8_BLOCK, MXFP8),
    "torchao": (W8A8, W8A16, FP8),
    "fp8": (FP8_BLOCK,),
    **dict.fromkeys(("auto-round", "gptq"), (W8A16,)),
    "ascend": (W8A8, W8A16),
    **dict.fromkeys(OTHER_ENGINES, ()),
}


@dataclass(frozen=True)
class Request:
    target: Target
    options: Options
    length: int | None = None
    memory: int | None = None  # for the cache on one device


def plan(
    model: str | os.PathLike[str],
    gpu: str,
    *,
    tp: int = 1,
    scheme: str | None = None,
    format: str | None = None,
    kv_cache: str | None = None,
    max_model_len: int | None = None,
    kv_memory: str | int | None = None,
    mtp: int = 0,
    language_model_only: bool = False,
    vllm: str | None = None,
    compose: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    engine: str | None = None,
    driver: str | int | None = None,
) -> dict[str, Any]:
    """Plan `model`, a folder, Hub id or config.json, on `tp` devices named `gpu`. No weight is read.

    The figures at the top level are for the model as it is or, with `scheme` or `format`, as `quantize` would make it.
    `schemes` has them for the original and each scheme.
    Raises `OctavoError` for bad input; a model that does not fit is a result, not an error.
    """
    target = resolve(gpu, tp, vllm, engine=engine, driver=driver)
    try:
        source, name = _open(model)
        current = model_info.from_config(source, name[0])
        options = Options(wants_fp8_cache(kv_cache, current, target), mtp, not language_model_only)
        request = Request(target, options, max_model_len, None if kv_memory is None else byte_count(kv_memory))
        _validate(current, request)
        label = Recipe(scheme=scheme).scheme if scheme else _label(current)
        columns = {"original": model_info.planned(current, current.original, None, FLOAT)}
        columns |= {key: _quantized(current, target, key, advice.format(target.hardware)) for key in SCHEMES}
        columns[_label(current)] = current
        if format is not None:
            recipe = _served_recipe(scheme, format)
            label = recipe.scheme
            columns[label] = _quantized(current, target, label, recipe.format)
        chosen = columns[label]
        if chosen is not current:
            name, options = [chosen.name], replace(options, fp8_cache=wants_fp8_cache(kv_cache))
            # `quantize` is told to calibrate the scales that the cache needs.
            chosen = replace(chosen, cache_scales=options.fp8_cache and not target.hardware.is_ascend)
            request = replace(request, options=options)
        fitted, notes, flags = outcome(source, chosen, request)
        if compose is not None:
            local = chosen is not current or not source.revision
            compose_file.write(compose, compose_file.render(name, local, flags, target, notes), overwrite)
    except OSError as error:
        raise from_os_error(error) from None

    table = {key: _column(variant, request, chosen) for key, variant in (columns | {label: chosen}).items()}
    notes += _rounding(kv_memory, chosen, request)
    if compose is not None and target.plugin and chosen.scheme:
        message = "The image in the compose file does not have Octavo's plugin, which this plan counts on."
        notes.append(Finding("image-plugin", "warning", message, "Build an image from it that installs Octavo."))
    quantize = None if chosen is current else _quantize_command(chosen, label, target, table[label]["starts"], vllm)
    return {
        "model": current.name,
        "hardware": target.hardware.name,
        "tp": tp,
        "vllm": str(target.version),
        "scheme": label,
        **table[label],
        "estimated": fitted.estimated,
        "schemes": table,
        "suggested_scheme": _suggestion(current, target),
        "findings": findings.as_json(notes),
        "quantize_command": quantize,
        "command": shlex.join(command.arguments(name, flags)),
    }


def outcome(source: Source, chosen: ModelInfo, request: Request) -> tuple[Fit, list[Finding], command.Flags]:
    target, options = request.target, request.options
    fitted = fit.fit(chosen, target, options, request.length, request.memory)
    notes = compatibility.judge(chosen, target, options.fp8_cache, options.vision).findings
    notes += fit.findings(fitted, chosen, target) + _two_figures(fitted, target)
    return fitted, notes, command.flags(source, chosen, target, options, fit.limits(fitted, chosen, target))


def wants_fp8_cache(kv_cache: str | None, model: ModelInfo | None = None, target: Target | None = None) -> bool:
    """Without --kv-cache, a checkpoint's KV scales are used, unless the device cannot and vLLM would not try."""
    if kv_cache is not None:
        return Recipe(kv_cache=kv_cache).kv_cache == "fp8"
    if not (model and model.cache_scales):
        return False
    return not target or has_fp8_cache(target) or command.implies_fp8_cache(model, target)


def byte_count(size: str | int) -> int:
    try:
        if 0 < (count := int(TypeAdapter(ByteSize).validate_python(size))) < 1 << 50:
            return count
    except (ValidationError, OverflowError):
        pass
    raise OctavoError(f"--kv-memory is {str(size)[:40]!r}. Give the cache's size on one device, such as 7.24GiB.")


def model_arguments(model: str | os.PathLike[str], source: Source) -> list[str]:
    """What stands for the model after `vllm serve`."""
    text = os.fspath(model)
    if source.revision:
        return [source.name, *(["--revision", text.partition("@")[2]] if "@" in text else [])]
    return [source.name if text.startswith(("-", "~")) else text]


def _open(model: str | os.PathLike[str]) -> tuple[Source, list[str]]:
    path = local_path(model)
    if not path.is_file() or is_gguf_name(path.name):
        source = locate(model)
        if source.revision:
            with suppress(OctavoError):  # Without them, the parsers go by the family.
                download(source, [name for name in _TEMPLATE_FILES if name in source.listed])
        return source, model_arguments(model, source)
    if path.name == "config.json":
        return _open(path.parent)
    if path.suffix.lower() != ".json":
        raise OctavoError(f"{path} is not a config. Give a model's folder, its config.json or its Hub id.")
    # Under another name, the files beside it are not the model's.
    return Source(path, path.stem, None, read_json(path), ()), [path.stem.lstrip("-")]


def _validate(current: ModelInfo, request: Request) -> None:
    shape, length, mtp = current.shape, request.length, request.options.mtp
    if length is not None and not (isinstance(length, int) and 0 < length <= shape.context):
        raise OctavoError(f"--max-model-len is {length!r}. Give a length up to the model's own, {shape.context}.")
    if not (isinstance(mtp, int) and 0 <= mtp <= MAX_MTP):
        raise OctavoError(f"--mtp is {mtp!r}. Give the number of speculative tokens, from 0 to {MAX_MTP}.")
    if mtp and not (current.sizes["draft"] if current.sizes else shape.draft_layers):
        raise OctavoError(f"{current.name} has no MTP head. Drop --mtp.")


def _label(model: ModelInfo) -> str:
    if model.foreign:
        return f"{model.foreign_bits}-bit"
    return model.scheme.name if model.scheme else "original"


def _suggestion(model: ModelInfo, target: Target) -> str:
    """No kind of FP8 is enough better than another to be worth rounding the weights again."""
    own = model.scheme
    keeps = own and own.is_fp8 and advice.runs_well(target, model, own, model.format)
    return _label(model) if keeps else advice.scheme(target, model)


def _quantized(model: ModelInfo, target: Target, scheme: str, format: str) -> ModelInfo:
    name, dtype = f"{Path(model.name).resolve().name}-{scheme}", advice.dtype(target.hardware, model.shape)
    return model_info.planned(model, name, SCHEMES[scheme], format, dtype)


def _served_recipe(scheme: str | None, format: str) -> Recipe:
    recipe = Recipe(format=format, scheme=scheme) if scheme else Recipe(format=format)
    formats = [name for name, schemes in _SERVED.items() if SCHEMES[recipe.scheme] in schemes]
    if formats and recipe.format in _SERVED and recipe.format not in formats:
        raise OctavoError(f"vLLM serves no {recipe.scheme} in {recipe.format}. Use --format {' or '.join(formats)}.")
    return recipe


def _column(variant: ModelInfo, request: Request, chosen: ModelInfo) -> dict[str, Any]:
    """--kv-memory is measured for the chosen variant. Another gets that, less the extra size of its weights."""
    target, options, memory = request.target, request.options, request.memory
    if memory is not None:
        memory += capacity.weights(chosen, options, target.tp) - capacity.weights(variant, options, target.tp)
    fitted = fit.fit(variant, target, options, request.length, memory)
    verdict = compatibility.judge(variant, target, options.fp8_cache, options.vision)
    return {
        "format": variant.format,
        "weights_bytes": capacity.weights(variant, options),
        **fit.figures(fitted, target),
        "tensor_parallel_sizes": compatibility.legal_tp(variant, target, options.vision),
        "starts": findings.starts(verdict.findings + fit.findings(fitted, variant, target)),
        "speed": verdict.speed,
    }


def _two_figures(fitted: Fit, target: Target) -> list[Finding]:
    cache = fitted.cache
    if not cache or target.since("0.20.1") or len(cache.groups) == 1 or not fitted.blocks:
        return []
    logged = cache.logged_tokens(fitted.blocks, fitted.length, target)
    usable = cache.tokens(fitted.blocks, fitted.length)
    message = (
        f"vLLM {target.version} logs {logged:,} tokens and yet {fitted.concurrency:.2f}x at {fitted.length:,} tokens a "
        f"request. The first figure shares the {fitted.blocks:,} blocks equally among {sum(cache.groups.values())} "
        f"groups of layers, though only full attention grows with the context. The second is right: one request takes "
        f"{cache.request_blocks(fitted.length):,} blocks, so {usable:,} tokens are usable."
    )
    return [Finding("two-figures", "note", message, "Go by the concurrency. From 0.20.1 the log agrees with it.")]


def _rounding(size: str | int | None, chosen: ModelInfo, request: Request) -> list[Finding]:
    """A size that was copied from a log stands for a range."""
    if not (isinstance(size, str) and re.fullmatch(r"\d+\.\d\d ?GiB", size.strip()) and request.memory):
        return []
    target, half = request.target, (1 << 30) // 200
    ends = [fit.fit(chosen, target, request.options, request.length, request.memory + step) for step in (-half, half)]
    low, high = (fit.figures(end, target)["kv_tokens"] for end in ends)
    message = f"A log rounds to two decimals, so {size.strip()} stands for {low or 0:,} to {high or 0:,} tokens."
    return [Finding("rounded-memory", "note", message, "Give bytes for one figure.")] if low != high else []


def _quantize_command(chosen: ModelInfo, scheme: str, target: Target, starts: bool | None, vllm: str | None) -> str:
    words = [shlex.join(["octavo", "quantize", chosen.original, "-o", chosen.name, "--scheme", scheme])]
    if starts is False:  # With --gpu, `quantize` would refuse.
        words.append(f"--format {chosen.format}")
        if dtype := advice.dtype(target.hardware, chosen.shape):
            words.append(f"--dtype {dtype}")
    else:
        words.append(f"--gpu {compatibility.gpu_flags(target)}")
        if vllm:
            words.append(f"--vllm {target.version}")
        if chosen.format != advice.format(target.hardware):
            words.append(f"--format {chosen.format}")
    if chosen.cache_scales:
        words.append("--kv-cache fp8")
    return " ".join(words)
