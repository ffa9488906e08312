"""`octavo.plan`: what fits, in the original and in each scheme, and the command that serves it."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from octavo.checkpoint.gguf_folder import is_gguf_name
from octavo.checkpoint.source import Source, download, locate
from octavo.deploy import (
    compatibility,
    context_length,
    findings,
    fit,
    model_info,
    parallel,
    plan_notes,
    setups,
    variants,
    weight_bytes,
)
from octavo.deploy import compose as compose_file
from octavo.deploy.findings import Finding
from octavo.deploy.fit import Fit
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.read_shape import SENTENCE_CONFIG
from octavo.deploy.sglang import server_command
from octavo.deploy.target import Target, resolve
from octavo.deploy.vllm import command
from octavo.deploy.vllm.capacity import SHARED_FRACTION, Options
from octavo.deploy.vllm.kernel_rules import has_fp8_cache
from octavo.display import plans
from octavo.display.result import Result
from octavo.errors import OctavoError, from_os_error
from octavo.recipe import Recipe
from octavo.util.files import local_path, read_json

MAX_MTP, MAX_REQUESTS = 16, 1 << 20
_SIDE_FILES = "chat_template.jinja", "tokenizer_config.json", SENTENCE_CONFIG


@dataclass(frozen=True)
class Request:
    target: Target
    options: Options
    length: int | None = None
    memory: int | None = None  # for the cache on one device


def plan(
    model: str | os.PathLike[str],
    gpu: str | None = None,
    *,
    tp: int = 1,
    pp: int = 1,
    dp: int = 1,
    expert_parallel: bool = False,
    scheme: str | None = None,
    format: str | None = None,
    kv_cache: str | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    gpu_memory_utilization: float | None = None,
    kv_memory: str | int | None = None,
    mtp: int = 0,
    language_model_only: bool = False,
    vllm: str | None = None,
    compose: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    engine: str | None = None,
    driver: str | int | None = None,
) -> dict[str, Any]:
    """Plan `model`, a folder, Hub id or config.json, on `tp` * `pp` * `dp` devices named `gpu`. No weight is read.

    The figures at the top level are for the model as it is or, with `scheme` or `format`, as `quantize` would make it.
    `schemes` has them for the original and each scheme. A figure that is unknown is None.
    Without `gpu`, the result has `setups`: the fewest devices of some usual cards that the model fits on.
    Raises `OctavoError` for bad input; a model that does not fit is a result, not an error.
    """
    options = Options(False, mtp, not language_model_only, None, max_num_seqs, gpu_memory_utilization)
    on_card = partial(resolve, vllm=vllm, engine=engine, driver=driver)
    try:
        if gpu is None:
            sizes = {"--tp": tp != 1, "--pp": pp != 1, "--dp": dp != 1, "--expert-parallel": expert_parallel}
            _need_no_gpu(sizes | {"--kv-memory": kv_memory is not None, "--compose": compose is not None})
            cards = {card: on_card(card) for card in setups.CARDS}
            kept = {"--format": format, "--kv-cache": kv_cache, "--vllm": vllm, "--engine": engine, "--driver": driver}
            return Result(_setups(model, cards, options, max_model_len, scheme, kept), plans.print_setups)
        target = parallel.with_layout(on_card(gpu, tp), pp, dp, expert_parallel)
        source, name = open_model(model)
        current = model_info.from_config(source, name[0])
        request = Request(target, options, max_model_len, None if kv_memory is None else byte_count(kv_memory))
        _validate(current, request)
        columns, label = variants.of(current, target, scheme, format)
        chosen, options = _with_cache(columns[label], current, target, options, kv_cache)
        name, request = name if chosen is current else [chosen.name], replace(request, options=options)
        fitted, notes, flags = outcome(source, chosen, request)
        if compose is not None:
            local = chosen is not current or not source.revision
            compose_file.write(compose, compose_file.render(name, local, flags, target, notes), overwrite)
            notes += plan_notes.image_plugin(chosen, target)
    except OSError as error:
        raise from_os_error(error) from None

    table = {key: _column(variant, request, chosen) for key, variant in (columns | {label: chosen}).items()}
    if isinstance(kv_memory, str) and re.fullmatch(r"\d+\.\d\d ?GiB", kv_memory.strip()):
        notes += plan_notes.rounding(kv_memory.strip(), fitted, chosen, target)
    quantize = None
    if chosen is not current:
        # `quantize` knows of no parallelism but --tp, and of none of the limits that a plan takes.
        plain = Request(on_card(gpu, tp), Options(options.fp8_cache))
        quantize = variants.quantize_command(
            chosen, label, plain.target, _column(chosen, plain, chosen)["starts"], vllm
        )
    fields = {
        "model": current.name,
        "hardware": target.hardware.name,
        "devices": target.devices,
        "tp": tp,
        "pp": pp,
        "dp": dp,
        "expert_parallel": target.expert_parallel,
        **_engine(target),
        "scheme": label,
        **table[label],
        "estimated": fitted.estimated,
        "schemes": table,
        "suggested_scheme": None if _is_too_old(target) else variants.suggestion(current, target),
        "findings": findings.as_json(notes),
        "quantize_command": quantize,
        "command": shlex.join((server_command if target.engine == "sglang" else command).arguments(name, flags)),
    }
    return Result(fields, plans.print_plan)


def outcome(source: Source, chosen: ModelInfo, request: Request) -> tuple[Fit, list[Finding], command.Flags]:
    """The flags are those of the target's engine."""
    target, options = request.target, request.options
    fitted = fit.fit(chosen, target, options, request.length, request.memory)
    notes = compatibility.judge(chosen, target, options.fp8_cache, options.vision).findings
    notes += fit.findings(fitted, chosen, target) + plan_notes.two_figures(fitted, target)
    if target.hardware.shares_memory and not options.memory_fraction:
        options = replace(options, memory_fraction=SHARED_FRACTION)
        notes.append(plan_notes.shared_memory(target))
    if target.engine == "sglang":
        return (
            fitted,
            notes + server_command.findings(source, chosen),
            server_command.flags(source, chosen, target, options, request.length),
        )
    return fitted, notes, command.flags(source, chosen, target, options, fit.limits(fitted, target))


def wants_fp8_cache(kv_cache: str | None, model: ModelInfo | None = None, target: Target | None = None) -> bool:
    """Without --kv-cache, a checkpoint's KV scales are used, unless the device cannot and vLLM would not try."""
    if kv_cache is not None:
        return Recipe(kv_cache=kv_cache).kv_cache == "fp8"
    if not (model and model.cache_scales):
        return False
    return not target or has_fp8_cache(target) or (target.engine == "vllm" and command.implies_fp8_cache(model, target))


def byte_count(size: str | int) -> int:
    try:
        if 0 < (count := int(TypeAdapter(ByteSize).validate_python(size))) < 1 << 50:
            return count
    except (ValidationError, OverflowError):
        pass
    raise OctavoError(f"--kv-memory is {str(size)[:40]!r}. Give the cache's size on one device, such as 7.24GiB.")


def model_arguments(model: str | os.PathLike[str], source: Source) -> list[str]:
    """What stands for the model after `vllm serve`, or after SGLang's --model-path."""
    text = os.fspath(model)
    if source.revision:
        return [source.name, *(["--revision", text.partition("@")[2]] if "@" in text else [])]
    return [source.name if text.startswith(("-", "~")) else text]


def open_model(model: str | os.PathLike[str]) -> tuple[Source, list[str]]:
    path = local_path(model)
    if not path.is_file() or is_gguf_name(path.name):
        source = locate(model)
        if source.revision:
            with suppress(OctavoError):  # Without them, the parsers go by the family and the context by the config.
                download(source, [name for name in _SIDE_FILES if name in source.listed])
        return source, model_arguments(model, source)
    if path.name == "config.json":
        return open_model(path.parent)
    if path.suffix.lower() != ".json":
        raise OctavoError(f"{path} is not a config. Give a model's folder, its config.json or its Hub id.")
    # Under another name, the files beside it are not the model's.
    return Source(path, path.stem, None, read_json(path), ()), [path.stem.lstrip("-")]


def _need_no_gpu(given: dict[str, bool]) -> None:
    if flag := next((flag for flag, is_given in given.items() if is_given), None):
        raise OctavoError(f"{flag} needs --gpu. Name the hardware, or drop {flag} to list the set-ups that fit.")


def _validate(current: ModelInfo, request: Request) -> None:
    shape, length, options = current.shape, request.length, request.options
    limit = context_length.of(shape, request.target).limit
    if length is not None and not (isinstance(length, int) and 0 < length <= limit):
        raise OctavoError(f"--max-model-len is {length!r}. Give a length up to the model's own, {limit}.")
    if not (isinstance(options.mtp, int) and 0 <= options.mtp <= MAX_MTP):
        raise OctavoError(f"--mtp is {options.mtp!r}. Give the number of speculative tokens, from 0 to {MAX_MTP}.")
    if options.mtp and not (current.sizes["draft"] if current.sizes else shape.draft_layers):
        raise OctavoError(f"{current.name} has no MTP head. Drop --mtp.")
    requests, fraction = options.requests, options.memory_fraction
    if requests is not None and not (type(requests) is int and 0 < requests <= MAX_REQUESTS):
        raise OctavoError(f"--max-num-seqs is {requests!r}. Give a number of requests, from 1 to {MAX_REQUESTS:,}.")
    if fraction is not None and not (type(fraction) in (int, float) and 0 < fraction <= 1):
        raise OctavoError(f"--gpu-memory-utilization is {fraction!r}. Give a share above 0 and up to 1, such as 0.9.")
    keeps_tower = request.target.engine == "sglang" and shape.model_type not in server_command.WITHOUT_TOWER
    if shape.vision and not options.vision and keeps_tower:
        raise OctavoError(f"SGLang cannot leave out the tower of {shape.model_type}. Drop --language-model-only.")


def _with_cache(
    variant: ModelInfo, current: ModelInfo, target: Target, options: Options, kv_cache: str | None
) -> tuple[ModelInfo, Options]:
    if variant is current:
        return variant, replace(options, fp8_cache=wants_fp8_cache(kv_cache, current, target))
    fp8_cache = wants_fp8_cache(kv_cache)
    return variants.with_cache_scales(variant, target, fp8_cache), replace(options, fp8_cache=fp8_cache)


def _is_too_old(target: Target) -> bool:
    """Whether the engine has no 8-bit kernel at all for the card."""
    return 0 < target.hardware.sm < (80 if target.engine == "sglang" else 75)


def _engine(target: Target) -> dict[str, str | None]:
    version = str(target.version)
    return {"engine": target.engine, "engine_version": version, "vllm": version if target.engine == "vllm" else None}


def _column(variant: ModelInfo, request: Request, chosen: ModelInfo) -> dict[str, Any]:
    """--kv-memory is measured for the chosen variant. Another gets that, less the extra size of its weights."""
    target, options, memory = request.target, request.options, request.memory
    if memory is not None:
        measured, own = (max(weight_bytes.by_stage(one, target, options)) for one in (chosen, variant))
        memory += measured - own
    fitted = fit.fit(variant, target, options, request.length, memory)
    verdict = compatibility.judge(variant, target, options.fp8_cache, options.vision)
    return {
        "format": variant.format,
        "weights_bytes": weight_bytes.total(variant, options),
        **fit.figures(fitted),
        "tensor_parallel_sizes": compatibility.legal_tp(variant, target, options.vision),
        "starts": findings.starts(verdict.findings + fit.findings(fitted, variant, target)),
        "speed": verdict.speed,
    }


def _setups(
    model: str | os.PathLike[str],
    cards: dict[str, Target],
    options: Options,
    length: int | None,
    scheme: str | None,
    kept: dict[str, Any],
) -> dict[str, Any]:
    """`kept` has the other flags that were given, which a set-up's own command repeats."""
    source, name = open_model(model)
    current, first = model_info.from_config(source, name[0]), next(iter(cards.values()))
    _validate(current, Request(first, options, length))

    def choose(target: Target, wanted: str | None) -> tuple[str, ModelInfo, Options]:
        is_own = wanted is None or (wanted == variants.label(current) and not kept["--format"])
        columns, label = variants.of(current, target, *((None, None) if is_own else (wanted, kept["--format"])))
        return label, *_with_cache(columns[label], current, target, options, kept["--kv-cache"])

    if kept["--format"]:  # It may hold only one scheme, whatever suits the card.
        scheme = variants.of(current, first, scheme, kept["--format"])[1]
    found = setups.smallest(current, cards, choose, scheme, length)
    given = kept | {"--max-model-len": length, "--max-num-seqs": options.requests, "--mtp": options.mtp}
    given["--gpu-memory-utilization"] = options.memory_fraction

    def plan_command(setup: setups.Setup) -> str:
        own = given | {"--format": None} if setup.is_current else given
        words = [word for flag, value in own.items() if value for word in (flag, str(value))]
        words += ["--language-model-only"] * (not options.vision)
        path = os.fspath(model)
        return shlex.join(["octavo", "plan", "./" * path.startswith("-") + path, *setups.flags(setup), *words])

    return {
        "model": current.name,
        **_engine(first),
        "fits": (None if all(setup.fitted.fits is None for setup in found) else True) if found else False,
        "setups": [setups.as_json(setup) | {"plan_command": plan_command(setup)} for setup in found],
        "plan_command": plan_command(setups.preferred(found)) if found else None,
    }
