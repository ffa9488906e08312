"""The notes that help to read a plan beside an engine's log."""

from octavo.deploy import fit
from octavo.deploy.findings import Finding
from octavo.deploy.fit import Fit
from octavo.deploy.hardware import GIB
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.target import Target
from octavo.deploy.vllm.capacity import SHARED_FRACTION


def two_figures(fitted: Fit, target: Target) -> list[Finding]:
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


def rounding(logged: str, fitted: Fit, model: ModelInfo, target: Target) -> list[Finding]:
    """A size that was copied from a log stands for a range."""
    ends = (fitted.memory + step for step in (-(GIB // 200), GIB // 200))
    low, high = (fit.fit(model, target, fitted.options, fitted.asked, memory).tokens for memory in ends)
    message = f"A log rounds to two decimals, so {logged} stands for {low or 0:,} to {high or 0:,} tokens."
    return [Finding("rounded-memory", "note", message, "Give bytes for one figure.")] if low != high else []


def shared_memory(target: Target) -> Finding:
    rest = (1 - SHARED_FRACTION) * target.hardware.memory / GIB
    message = f"The host shares the memory of {target.hardware.name}, so the plan leaves it {rest:.0f} GiB."
    return Finding("shared-memory", "note", message, "To change that, give --gpu-memory-utilization.")


def image_plugin(model: ModelInfo, target: Target) -> list[Finding]:
    if not (target.plugin and model.scheme):
        return []
    message = "The image in the compose file does not have Octavo's plugin, which this plan counts on."
    return [Finding("image-plugin", "warning", message, "Build an image from it that installs Octavo.")]
