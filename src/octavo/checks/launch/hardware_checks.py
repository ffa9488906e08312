"""Flags that are at odds with the hardware, the engine's rules for it, and its memory."""

import re
from dataclasses import replace
from typing import Any

from octavo.checkpoint import quant_config
from octavo.checkpoint.source import Source
from octavo.checks.launch import plan_request
from octavo.checks.launch.draft import Draft
from octavo.deploy import compatibility, fit, model_info, plan
from octavo.deploy.findings import Finding, Level
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.target import Target
from octavo.deploy.vllm.command import Flags
from octavo.deploy.vllm.kernel_rules import has_fp8_cache
from octavo.scheme import FP8

_OF_MEMORY = "weights-too-large", "cache-too-small", "context-shortened", "too-many-requests"
# The plan's remedies name Octavo's flags.
_IN_VLLM = {
    "--tp": "--tensor-parallel-size",
    "--pp": "--pipeline-parallel-size",
    "--dp": "--data-parallel-size",
    "--expert-parallel": "--enable-expert-parallel",
    "--mtp": "--speculative-config",
    "--kv-cache none": "--kv-cache-dtype auto",
    "--kv-cache fp8": "--kv-cache-dtype fp8",
}


def in_vllm_terms(finding: Finding) -> Finding:
    def translate(text: str) -> str:
        return re.sub(rf"({'|'.join(_IN_VLLM)})\b(?!-)", lambda match: _IN_VLLM[match[0]], text)

    return replace(finding, message=translate(finding.message), remedy=translate(finding.remedy))


def check_device(draft: Draft, target: Target, model: ModelInfo | None) -> None:
    """What can be said without the model, though it helps."""
    device, dtype = target.hardware, draft.text("--dtype")
    is_310p = device.platform == "310p"
    if dtype == "bfloat16" and (is_310p or 0 < device.sm < 80):
        better = "float32" if model and model.shape.family.overflows_float16 and not is_310p else "float16"
        draft.report(
            "dtype", "error", f"The {device.name} has no bfloat16.", f"Use {better}.", draft.set("--dtype", better)
        )
    elif (
        is_310p
        and dtype in (None, "auto")
        and not draft.is_unknown("--dtype")
        and not (model and model.dtype == "float16")
    ):
        message = f"The {device.name} has no bfloat16, which vLLM would take from the model's config."
        finding = Finding("dtype", "error" if model else "warning", message, "Add --dtype float16.", stops=True)
        draft.require(finding, "--dtype", "float16")
    if (draft.text("--kv-cache-dtype") or "").startswith("fp8") and not has_fp8_cache(target):
        is_sure = device.platform == "cpu" or (device.platform == "cuda" and target.since("0.24.0"))
        message = f"vLLM {'has' if is_sure else 'may have'} no FP8 cache on {device.name}."
        corrected = is_sure and draft.drop("--kv-cache-dtype")
        draft.report("fp8-cache", "error" if is_sure else "unknown", message, "Drop --kv-cache-dtype.", corrected)
    if draft.text("--quantization") == "ascend" and not device.is_ascend:
        message = f"--quantization ascend is only for Ascend's chips, and not for {device.name}."
        draft.report("quantization", "error", message, "Use a checkpoint in another format.")
    if is_310p:
        _on_310p(draft, target, model)


def _on_310p(draft: Draft, target: Target, model: ModelInfo | None) -> None:
    """The failures were reported for a hybrid in w8a16, so for other models they are warnings."""
    is_hybrid = bool(model and model.shape.recurrent)
    if not draft.switch("--enforce-eager") and (not model or any(one and one.weight_only for _, one in model.layers)):
        message = "With w8a16, capturing graphs on the 310P is reported to fail, with error 507903."
        finding = Finding("310p-graphs", "error" if model else "warning", message, "Add --enforce-eager.", stops=True)
        draft.require(finding, "--enforce-eager") if model else draft.add(finding)
    caching = draft.switch("--enable-prefix-caching")
    if caching or (caching is None and (not is_hybrid or target.since("0.28.0"))):
        message, remedy = "Prefix caching is reported to fail on the 310P.", "Use --no-enable-prefix-caching."
        finding = Finding("310p-prefix-caching", "error" if is_hybrid else "warning", message, remedy)
        draft.require(finding, "--no-enable-prefix-caching")


def check_plan(draft: Draft, source: Source, model: ModelInfo, target: Target) -> dict[str, Any]:
    """Applies the rules and the memory plan. The result has the kernels, and the figures of the corrected command."""
    unplanned = plan_request.unplanned(draft)
    if model.format == quant_config.FLOAT and (online := draft.text("--quantization")):
        if online == "fp8":
            model = model_info.planned(model, model.name, FP8, "compressed-tensors")
        else:
            unplanned.append("--quantization")
    _required_flags(draft, model, plan_request.laid_out(draft, target))
    target = plan_request.laid_out(draft, target)
    request = plan_request.request(draft, model, target)
    fitted, found, planned = plan.outcome(source, model, request)
    # The rules that a flag avoids, and those of the FP8 cache, have had their say.
    avoided = compatibility.flag_faults(model, target).values()
    found = [finding for finding in found if finding not in avoided and finding.id != "fp8-cache"]
    if unplanned:
        message = f"The memory plan does not know the effect of {', '.join(unplanned)}."
        draft.report("not-planned", "unknown", message, "Read the cache's size in vLLM's log.")
        found = [finding for finding in found if finding.id not in _OF_MEMORY]
    for finding in map(in_vllm_terms, compatibility.as_unknown(found) if draft.is_open else found):
        if finding.id == "context-shortened":
            _shorten(draft, fitted, planned)
        elif finding.id == "too-many-requests" and (most := fit.limits(fitted, target).requests):
            draft.require(finding, "--max-num-seqs", str(most))
        elif finding.id != "shared-memory" or not draft.last("--kv-cache-memory-bytes"):
            draft.add(finding)
    _planned_flags(draft, fitted, planned, is_planned=not unplanned)
    verdict = compatibility.judge(model, target, request.options.fp8_cache, request.options.vision)
    memory = fit.figures(fitted) | {"estimated": fitted.estimated}
    return {"speed": verdict.speed, "kernels": verdict.kernels, "memory": None if unplanned else memory}


def _required_flags(draft: Draft, model: ModelInfo, target: Target) -> None:
    for text, rule in compatibility.flag_faults(model, target).items():
        name, *values = text.split(" ", 1)
        given, finding = draft.last(name), replace(in_vllm_terms(rule), remedy=f"Add {text}.", command="")
        if given and values and given.value not in (values[0], "auto"):
            draft.add(replace(finding, level="unknown", remedy=f"If your value fails, use {text}."))
        elif not given or not given.on or given.value == "auto":
            draft.require(replace(finding, level="error", stops=True), name, *values)


def _shorten(draft: Draft, fitted: fit.Fit, planned: Flags) -> None:
    opening = "By Octavo's estimate, the" if fitted.estimated else "The"
    message = f"{opening} model's context of {fitted.context:,} tokens does not fit, and about {fitted.longest:,} does."
    if draft.last("--max-model-len"):
        draft.report("context-shortened", "note", message)
        return
    length = planned.get("--max-model-len") or str(fitted.longest)
    level: Level = "unknown" if fitted.estimated else "error"
    finding = Finding("context-shortened", level, message, f"Add --max-model-len {length}.", stops=not fitted.estimated)
    draft.require(finding, "--max-model-len", length)


def _planned_flags(draft: Draft, fitted: fit.Fit, planned: Flags, is_planned: bool) -> None:
    reasons = {
        "--quantization": "Some releases of vllm-ascend load this format only with the flag.",
        "--mamba-ssm-cache-dtype": "The 310P's kernels want a hybrid's state in float16.",
    }
    if not draft.switch("--enforce-eager"):
        reasons["--compilation-config"] = "vllm-ascend's guide captures only a few graphs on the 310P, in decoding."
        if fitted.fits and is_planned:
            blocks = f"about {fitted.blocks:,}"
            reasons["--max-num-seqs"] = (
                f"To capture graphs, a hybrid needs a cache block for each request, and has {blocks}."
            )
    for name, reason in reasons.items():
        if (value := planned.get(name)) and not draft.last(name):
            draft.require(Finding("missing-flag", "warning", reason, f"Add {name} {value}."), name, value)
