"""What a user's vLLM flags ask of the plan."""

from dataclasses import replace
from typing import NamedTuple

from octavo.checks.launch.draft import Draft
from octavo.deploy import plan
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.target import MAX_TP, Target
from octavo.deploy.vllm import command
from octavo.deploy.vllm.capacity import Options

_PARALLEL = "--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"
_SIZING = "--max-model-len", "--gpu-memory-utilization", "--kv-cache-dtype", "--kv-cache-memory-bytes"
_SIXTEEN_BITS = "float16", "bfloat16"


class Sizes(NamedTuple):
    tp: int
    pp: int
    dp: int


def parallel_sizes(draft: Draft) -> Sizes | None:
    """None if one is unknown, faulty or beyond what is planned."""
    sizes = [draft.number(name) or 0 if draft.last(name) else 1 for name in _PARALLEL]
    return Sizes(*sizes) if all(0 < size <= MAX_TP for size in sizes) else None


def spans_machines(draft: Draft) -> bool:
    uses_ray = "ray" in (draft.text("--distributed-executor-backend"), draft.text("--data-parallel-backend"))
    remote = "size-local", "rank", "start-rank", "address", "external-lb", "hybrid-lb"
    return (
        uses_ray or (draft.number("--nnodes") or 1) > 1 or any(draft.last(f"--data-parallel-{end}") for end in remote)
    )


def laid_out(draft: Draft, target: Target) -> Target:
    tp, pp, dp = parallel_sizes(draft) or (1, 1, 1)
    return replace(target, tp=tp, pp=pp, dp=dp, expert_parallel=bool(draft.switch("--enable-expert-parallel")))


def mtp_tokens(draft: Draft) -> int:
    """The tokens that the model's own MTP head drafts."""
    settings = draft.object("--speculative-config")
    method = str(settings.get("method") or draft.text("--spec-method") or "")
    if not method.endswith("mtp") or settings.get("model") or draft.last("--spec-model"):
        return 0
    tokens = settings.get("num_speculative_tokens") or draft.number("--spec-tokens")
    return min(tokens, plan.MAX_MTP) if isinstance(tokens, int) and tokens > 0 else 1


def uses_vision(draft: Draft) -> bool:
    limits = draft.object("--limit-mm-per-prompt")
    return not draft.switch("--language-model-only") and (limits.get("image"), limits.get("video")) != (0, 0)


def wants_fp8_cache(draft: Draft, model: ModelInfo, target: Target) -> bool:
    cache = draft.text("--kv-cache-dtype") or "auto"
    return command.implies_fp8_cache(model, target) if cache == "auto" else cache.startswith("fp8")


def request(draft: Draft, model: ModelInfo, target: Target) -> plan.Request:
    fraction = draft.real("--gpu-memory-utilization")
    options = Options(
        fp8_cache=wants_fp8_cache(draft, model, target),
        mtp=mtp_tokens(draft) if model.shape.draft_layers else 0,
        vision=uses_vision(draft),
        batch_tokens=draft.number("--max-num-batched-tokens"),
        requests=draft.number("--max-num-seqs"),
        memory_fraction=fraction if fraction and 0 < fraction <= 1 else None,
        eager=bool(draft.switch("--enforce-eager")),
    )
    return plan.Request(target, options, draft.number("--max-model-len"), draft.number("--kv-cache-memory-bytes"))


def unplanned(draft: Draft) -> list[str]:
    """The flags whose effect on memory the plan does not know."""
    names = [name for name in _SIZING if draft.is_unknown(name)]
    if not parallel_sizes(draft):
        names += [name for name in _PARALLEL if draft.last(name)]
    cache, speculation = draft.text("--kv-cache-dtype") or "auto", draft.object("--speculative-config")
    conditions = {
        "--cpu-offload-gb": draft.real("--cpu-offload-gb"),
        "--offload-group-size": draft.number("--offload-group-size"),
        "--num-gpu-blocks-override": draft.number("--num-gpu-blocks-override"),
        "--decode-context-parallel-size": (draft.number("--decode-context-parallel-size") or 1) > 1,
        "--dtype": draft.text("--dtype") in ("float", "float32"),
        "--kv-cache-dtype": cache not in ("auto", *_SIXTEEN_BITS) and not cache.startswith("fp8"),
        "--speculative-config": speculation.get("model") not in (None, "ngram", "[ngram]"),
    }
    return names + [name for name, holds in conditions.items() if holds]
