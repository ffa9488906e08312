"""Whether one checkpoint fits on a target, and with how much room."""

from dataclasses import dataclass, replace
from typing import Any

from octavo.deploy import context_length, parallel, weight_bytes
from octavo.deploy.findings import Finding, Level
from octavo.deploy.hardware import GIB
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.sglang import pool
from octavo.deploy.target import Target
from octavo.deploy.vllm import capacity
from octavo.deploy.vllm.capacity import Cache, Options
from octavo.deploy.vllm.command import Limits

# Where the model's whole context does not fit, a shorter one is planned, but not under this.
SHORTEST = 2048
# A CPU's memory is not vLLM's alone, so its cache gets room for this many full requests, and at most half of the rest.
CPU_REQUESTS = 8
# What it gets there, within the same half, if the size of a request is unknown.
CPU_UNKNOWN = 4 * GIB
# From this release, graph capture refuses more requests than a hybrid has blocks (`config/compilation.py`).
_STATES_CHECKED = "0.20.0"


@dataclass(frozen=True)
class Fit:
    options: Options
    weights: int  # bytes on the fullest device
    memory: int  # bytes for the cache on one device; negative if the weights lack room
    estimated: bool  # `memory` is Octavo's estimate, not the user's figure
    context: int  # the engine's default length
    asked: int | None  # the user's length
    longest: int | None  # the longest context that fits
    unknown: str | None = None  # why the cache cannot be planned
    concurrency: float | None = None
    tokens: int | None = None  # as the engine logs them
    usable_tokens: int | None = None
    cache: Cache | None = None  # vLLM's
    blocks: int = 0

    @property
    def length(self) -> int:
        """The planned context."""
        if not self.asked and self.longest and min(SHORTEST, self.context) <= self.longest:
            return self.longest
        return self.asked or self.context

    @property
    def fits(self) -> bool | None:
        if self.longest is None:
            return None if self.memory > 0 else False
        return self.length <= self.longest


def fit(model: ModelInfo, target: Target, options: Options, length: int | None, memory: int | None) -> Fit:
    """`length` and `memory` are the user's --max-model-len and --kv-memory, if any."""
    shape, weights = model.shape, weight_bytes.by_stage(model, target, options)
    if target.engine == "sglang":
        budget, unknown = (
            pool.share(shape, target, options),
            shape.unknown_cache or pool.unknown(shape, target, options),
        )
    else:
        budget, unknown = (
            capacity.share(target, options) - capacity.overhead(model, target, options),
            shape.unknown_cache,
        )
    rooms = [budget - size if memory is None else memory for size in weights]
    if max(weights) >= target.hardware.memory:
        rooms = [min(room, 0) for room in rooms]
    context = context_length.of(shape, target).default
    fitted = Fit(options, max(weights), min(rooms), memory is None, context, length, None, unknown)
    cache = None
    if target.engine == "vllm" and not unknown:
        cache = capacity.cache(shape, target, options, weight_bytes.float_bytes(model, target))
    if memory is None and target.hardware.platform == "cpu" and fitted.memory > 0:
        enough = cache.block_bytes * (CPU_REQUESTS * cache.request_blocks(length or context) + 1) if cache else 0
        room = min(fitted.memory // 2, CPU_UNKNOWN if unknown else enough + (1 << 20)) >> 20 << 20
        fitted, rooms = replace(fitted, memory=room), [room] * target.pp
    if unknown:
        return fitted
    if cache:
        return _in_blocks(fitted, cache, cache.blocks(rooms), target)
    if shape.cached:
        return _in_pool(fitted, pool.pool(shape, target, options, rooms))
    return replace(fitted, longest=max(context, length or 0) if fitted.memory > 0 else 0)


def _in_blocks(fitted: Fit, cache: Cache, blocks: int, target: Target) -> Fit:
    fitted = replace(fitted, cache=cache, blocks=blocks, longest=cache.longest(blocks, _most(fitted)))
    return replace(
        fitted,
        concurrency=blocks / cache.request_blocks(fitted.length),
        tokens=cache.logged_tokens(blocks, fitted.length, target),
        usable_tokens=cache.tokens(blocks, fitted.length),
    )


def _in_pool(fitted: Fit, sized: pool.Pool) -> Fit:
    fitted = replace(fitted, longest=0 if sized.requests == 0 else min(sized.tokens, _most(fitted)))
    usable = sized.tokens if sized.requests is None else min(sized.tokens, sized.requests * fitted.length)
    return replace(fitted, concurrency=usable / fitted.length, tokens=sized.tokens, usable_tokens=usable)


def _most(fitted: Fit) -> int:
    return max(fitted.context, fitted.asked or 0)


def figures(fitted: Fit) -> dict[str, Any]:
    cache = fitted.cache
    return {
        "fits": fitted.fits,
        "weights_bytes_per_device": fitted.weights,
        "kv_memory_bytes": None if fitted.tokens is None else max(fitted.memory, 0),
        "kv_tokens": fitted.tokens,
        "usable_kv_tokens": fitted.usable_tokens,
        "max_concurrency": fitted.concurrency,
        "max_model_len": fitted.length,
        "longest_context": fitted.longest,
        "block_tokens": (cache and cache.block_tokens) or None,
        "padding_layers": cache and cache.padding,
    }


def limits(fitted: Fit, target: Target) -> Limits:
    """For vLLM's command."""
    on_cpu, cache = target.hardware.platform == "cpu", fitted.cache
    length: int | str | None = fitted.asked or (fitted.length if fitted.length != fitted.context else None)
    # An estimated length could be too high, as could a default that only just fits, so vLLM is left to choose.
    tight = fitted.estimated and (fitted.length < fitted.context or (fitted.concurrency or 2) < 1.1)
    if (tight or fitted.unknown) and not (fitted.asked or on_cpu) and target.since("0.14.0"):
        length = "auto"
    requests = None
    # Graph capture fails if a hybrid has fewer blocks than requests.
    if cache and "state" in cache.groups and not on_cpu and fitted.blocks < 1.5 * capacity.batch(target)[1]:
        requests = min(max(1, fitted.blocks // cache.request_blocks(1)), max(1, int(fitted.blocks / 1.5)))
    # Left to itself, the CPU backend takes nearly all memory, and fails if that is not free.
    return Limits(length, requests, max(fitted.memory, 0) if on_cpu else None)


def findings(fitted: Fit, model: ModelInfo, target: Target) -> list[Finding]:
    found = parallel.findings(model.shape, target, fitted.options.mtp)
    if too_large := _weights_finding(fitted, target):
        return [*found, too_large]
    return found + _cache_findings(fitted, model, target) + _request_findings(fitted, model, target)


def _weights_finding(fitted: Fit, target: Target) -> Finding | None:
    memory, fraction = target.hardware.memory, fitted.options.memory_fraction
    if fitted.weights >= memory:
        room, remedy = f"which has {memory / GIB:.1f}", "Use more devices (--tp), or a larger one."
    elif fraction and fitted.estimated and fitted.weights >= fraction * memory:
        room, remedy = f"of which {fraction} is {fraction * memory / GIB:.1f}", "Raise --gpu-memory-utilization."
    else:
        return None
    message = f"The weights take {fitted.weights / GIB:.1f} GiB on each device, {room}."
    return Finding("weights-too-large", "error", message, remedy, stops=True)


def _cache_findings(fitted: Fit, model: ModelInfo, target: Target) -> list[Finding]:
    opening, is_vllm = "By Octavo's estimate, the" if fitted.estimated else "The", target.engine == "vllm"
    more_room = "more devices (--tp), a larger one" + ("" if fitted.options.fp8_cache else ", or --kv-cache fp8")
    if model.shape.vision and fitted.options.vision and is_vllm:
        more_room += " or --language-model-only"
    if fitted.fits is None:
        message = f"Octavo does not model {fitted.unknown}, so the size of the cache and whether it fits are unknown."
        return [Finding("unknown-cache", "unknown", message, f"Start {target.title}, which logs what its cache holds.")]
    if not fitted.fits:
        message = f"{opening} cache holds no request of {fitted.length:,} tokens."
        shorter = f", or --max-model-len {fitted.longest}" if fitted.longest else ""
        # An engine measures its own overheads, so an estimate refuses nothing. SGLang starts with any pool at all.
        level: Level = "warning" if fitted.longest and not is_vllm else "unknown" if fitted.estimated else "error"
        return [Finding("cache-too-small", level, message, f"Use {more_room}{shorter}.", stops=level == "error")]
    if fitted.length < fitted.context and not fitted.asked:
        outcome = "vLLM starts only with the --max-model-len that `plan` and `serve` add"
        message = (
            f"{opening} model's context of {fitted.context:,} tokens does not fit, and about {fitted.longest:,} does. "
            f"{outcome if is_vllm else 'SGLang starts, but refuses longer prompts'}."
        )
        return [Finding("context-shortened", "warning", message, f"For all of it: use {more_room}.")]
    return []


def _request_findings(fitted: Fit, model: ModelInfo, target: Target) -> list[Finding]:
    cache, options, requests = fitted.cache, fitted.options, fitted.options.requests or 0
    captures = target.hardware.platform == "cuda" and not options.eager and target.since(_STATES_CHECKED)
    if not (cache and "state" in cache.groups and captures and 0 < fitted.blocks < requests):
        return []
    # The verdict does not rest on the estimate if there would be too few blocks even without any overhead.
    spare = capacity.overhead(model, target, options) // min(filter(None, cache.stage_bytes)) if fitted.estimated else 0
    certain = fitted.blocks + spare < requests
    message = (
        f"The cache has {'about ' * fitted.estimated}{fitted.blocks:,} blocks, and vLLM does not start a model that "
        f"has recurrent layers with fewer blocks than the {requests:,} requests of --max-num-seqs."
    )
    remedy = f"Use --max-num-seqs {limits(fitted, target).requests or fitted.blocks}, or give the cache more room."
    return [Finding("too-many-requests", "error" if certain else "unknown", message, remedy, stops=certain)]
