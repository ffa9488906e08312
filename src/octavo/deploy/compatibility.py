"""Applying the rules: will a checkpoint start on a target, on which kernels, and how fast?"""

import re
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from packaging.version import Version

from octavo.deploy.findings import Finding
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.rules import CT, Case, Fault, Kernel, Rule, Speed, releases
from octavo.deploy.sglang import sglang_rules
from octavo.deploy.shape import split_obstacle
from octavo.deploy.target import Target
from octavo.deploy.vllm import block_splits
from octavo.deploy.vllm.fault_rules import FAULTS
from octavo.deploy.vllm.kernel_rules import KERNELS
from octavo.scheme import FP8, SCHEMES, Scheme

RULES = {"vllm": (KERNELS, FAULTS), "sglang": (sglang_rules.KERNELS, sglang_rules.FAULTS)}
USUAL_TP = range(1, 17)


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    kernels: list[dict[str, Any]]
    speed: Speed


def judge(model: ModelInfo, target: Target, fp8_cache: bool, vision: bool = True) -> Verdict:
    findings = _model_findings(model, target, vision) + cache_risk(model, fp8_cache)
    if model.foreign:
        return Verdict([*findings, _foreign_scheme(model, target)], [], "unknown")
    nearest, (kernel_rules, fault_rules) = nearest_known(target), RULES[target.engine]
    faults: dict[Fault, Case] = {}  # each with the first layer that it applies to
    without_rule: dict[Scheme | None, str] = {}
    weights = Counter[Kernel | None]()
    speeds = Counter[Speed]()
    for (layer, scheme), count in model.layers.items():
        case = Case(model, target, fp8_cache, layer, scheme)
        layer_faults = [fault for fault in fault_rules if fault.matches(case)]
        faults = dict.fromkeys(layer_faults, case) | faults
        kernel = next((kernel for kernel in kernel_rules if kernel.matches(case)), None)
        if any(fault.level == "error" for fault in layer_faults):
            # No speed is promised for a layer that fails, but it is still worth knowing that a fix would be slow.
            kernel = kernel if kernel and kernel.speed == "slower" else None
        elif not kernel and nearest is target:
            without_rule.setdefault(scheme, layer.name)
        if not layer.is_embedding:  # A token reads only one of its rows.
            weights[kernel] += layer.n * layer.k * count
            speeds[kernel.speed if kernel else "unknown"] += layer.n * layer.k * count
    for scheme, name in without_rule.items():
        message = f"No rule says whether {name} in {scheme or 'float'} and {model.format} runs on {target}."
        findings.append(Finding("no-rule", "unknown", message, "Try it before you rely on it."))
    findings += [_finding(fault, case) for fault, case in faults.items()]
    if nearest is not target:
        findings += _unknown_release(model, target, nearest, fp8_cache)

    shares = {kernel: round(size / weights.total(), 4) for kernel, size in weights.most_common() if kernel}
    kernels = [
        {"name": kernel.name, "speed": kernel.speed, "share": share, **_origin(kernel, target)}
        for kernel, share in shares.items()
    ]
    return Verdict(findings, kernels, speeds.most_common(1)[0][0])


def as_unknown(findings: list[Finding]) -> list[Finding]:
    """Lowers to "unknown" the findings that assume tensor parallelism is the only way the weights are split."""
    ids = "weights-too-large", "cache-too-small", "group-split", "tensor-parallel"
    return [replace(finding, level="unknown") if finding.id in ids else finding for finding in findings]


def legal_tp(model: ModelInfo, target: Target, vision: bool) -> list[int]:
    """The sizes that work without expert parallelism."""
    sizes = (tp for tp in USUAL_TP if not split_obstacle(model.shape, tp, vision))
    return [tp for tp in sizes if splits_whole(model, replace(target, tp=tp))]


def splits_whole(model: ModelInfo, target: Target) -> bool:
    """Whether each device gets whole groups and blocks."""

    def is_cut(case: Case) -> bool:
        if case.in_blocks:
            return block_splits.misfits(case) or block_splits.needs_expert_parallel(case)
        return case.parts > 1 and case.layer.splits_inputs and case.k % (case.group or 1) != 0

    return not any(is_cut(Case(model, target, False, *entry)) for entry in model.layers)


def flag_faults(model: ModelInfo, target: Target) -> dict[str, Finding]:
    """The faults that a flag of the engine's avoids, by that flag with any value, as in "--moe-backend marlin"."""
    # A release that is newer than the rules probably still needs them.
    target = replace(target, version=min(target.version, nearest_known(target).version))
    cases = [Case(model, target, False, *entry) for entry in model.layers]
    avoidable = [fault for fault in RULES[target.engine][1] if fault.flag]
    matching = ((fault, case) for fault in avoidable for case in cases if fault.matches(case))
    return {fault.flag.format(case=case): _finding(fault, case) for fault, case in matching}


def required_flags(model: ModelInfo, target: Target) -> dict[str, str | None]:
    return {flag: value or None for flag, _, value in (text.partition(" ") for text in flag_faults(model, target))}


def _tp_choices(model: ModelInfo, target: Target, vision: bool) -> str:
    return "--tp " + " or ".join(map(str, legal_tp(model, target, vision) or [1]))


def _foreign_scheme(model: ModelInfo, target: Target) -> Finding:
    kind = "this scheme" if model.foreign_bits == 8 else f"{model.foreign_bits}-bit weights"
    message = f"Octavo has no rules for {kind}, so it gives only the sizes, and no verdict on {target.title}'s kernels."
    command = f"octavo quantize {shlex.quote(model.source)} -o {_new_name(model.name)} --gpu {gpu_flags(target)}"
    return Finding("foreign-scheme", "unknown", message, "Try it, or make an 8-bit checkpoint.", command)


def _model_findings(model: ModelInfo, target: Target, vision: bool) -> list[Finding]:
    """The findings that hold in every release."""
    findings = []
    if obstacle := split_obstacle(model.shape, target.tp, vision):
        message, remedy = f"--tp {obstacle}.", f"Use {_tp_choices(model, target, vision)}."
        findings.append(Finding("tensor-parallel", "error", message, remedy, stops=True, source="config/model.py"))
    if not model.shape.known:
        message = (
            f"{model.shape.model_type} is not a family that Octavo describes. Its weights and cache are counted "
            f"from the usual keys of a config, so they may be far off, and whether {target.title} has it is unknown."
        )
        remedy = f"Look it up in {target.title}'s list of supported models."
        findings.append(Finding("unknown-family", "unknown", message, remedy))
    return findings


def cache_risk(model: ModelInfo, fp8_cache: bool) -> list[Finding]:
    if not fp8_cache or model.cache_scales:
        return []
    message = (
        "The checkpoint has no KV scales, so an FP8 cache uses 1.0 for them. That is a risk: keys or values beyond 448 "
        "are clipped, and small ones lose their precision."
    )
    remedy = "Add them, which leaves its weights as they are" if model.scheme else "Calibrate them"
    remedy, source = f"{remedy}, or keep the cache in 16 bits.", "model_executor/layers/quantization/kv_cache.py"
    command = "" if model.foreign else cache_command(model.name, model.scheme)
    return [Finding("kv-scales-missing", "warning", message, remedy, command, source=source, evidence="read")]


def sglang_risk(model: ModelInfo, for_vllm: bool) -> list[Finding]:
    """It is only a note if the checkpoint is known to be meant for vLLM."""
    if model.format not in CT or not any(scheme and scheme.asymmetric_activations for _, scheme in model.layers):
        return []
    return [
        Finding(
            "sglang-asymmetric",
            "note" if for_vllm else "warning",
            "The activations are asymmetric. SGLang silently rounds them symmetrically, which is less accurate.",
            "Serve it with vLLM, or make a symmetric copy and measure that.",
            f"octavo quantize {shlex.quote(model.name)} -o {_new_name(model.name)} --scheme w8a8 --no-asymmetric",
            source="sglang/srt/layers/quantization/compressed_tensors/schemes/compressed_tensors_w8a8_int8.py",
            evidence="read",
        )
    ]


def cache_command(checkpoint: str, scheme: Scheme | None) -> str:
    """The command that calibrates KV scales. Without --scheme, an 8-bit source keeps its own."""
    flags = "" if scheme and scheme.name in SCHEMES else f" --scheme {FP8.name}"
    return f"octavo quantize {shlex.quote(checkpoint)} -o {_new_name(checkpoint)}{flags} --kv-cache fp8"


def nearest_known(target: Target) -> Target:
    oldest, newest = map(Version, releases(target))
    if oldest.release <= target.version.release <= newest.release:
        return target
    return replace(target, version=oldest if target.version < oldest else newest)


def _unknown_release(model: ModelInfo, target: Target, nearest: Target, fp8_cache: bool) -> list[Finding]:
    span = " to ".join(dict.fromkeys(releases(target)))
    age = "newer" if target.version > nearest.version else "older"
    message = (
        f"vLLM {target.version} is {age} than the rules for this hardware, which cover {span}, so whether it starts "
        "is unknown."
    )
    # What failed in the nearest release is likely to fail in this one, but that is not known.
    flagged = flag_faults(model, nearest).values()
    likely = [
        replace(finding, level="unknown", stops=None, message=f"As of vLLM {nearest.version}: {finding.message}")
        for finding in judge(model, nearest, fp8_cache).findings
        if (finding.level == "error" and finding.versions) or finding in flagged
    ]
    return [Finding("unknown-release", "unknown", message, f"Try it, or use vLLM {nearest.version}."), *likely]


def _origin(rule: Rule, target: Target) -> dict[str, str]:
    return {"source": rule.source, "versions": " to ".join(dict.fromkeys(rule.span(target))), "evidence": rule.evidence}


def _new_name(checkpoint: str) -> str:
    return shlex.quote(f"{PurePath(checkpoint).name.lstrip('-')}-new")


def gpu_flags(target: Target) -> str:
    """What follows `--gpu` in a command."""
    device = target.hardware
    described = f"sm{device.sm}:{device.memory / 2**30:.0f}GB" if device.name.startswith("SM ") else device.name
    name = "cpu" if device.platform == "cpu" else re.sub(r"\s+", "-", described)
    flags = [f"--tp {target.tp}"] * (target.tp > 1) + [f"--engine {target.engine}"] * (target.engine != "vllm")
    return " ".join([shlex.quote(name), *flags])


def _finding(fault: Fault, case: Case) -> Finding:
    model, target = case.model, case.target
    fields = {
        "case": case,
        "version": target.version,
        "splits": _tp_choices(model, target, False),
        "checkpoint": shlex.quote(model.name),
        "original": shlex.quote(model.original),
        "source": shlex.quote(model.source),
        "new": _new_name(model.name),
        "gpu": gpu_flags(target),
    }
    message, remedy, command = (text.format(**fields) for text in (fault.message, fault.remedy, fault.command))
    origin = _origin(fault, target) | {"engine": target.title}
    return Finding(fault.id, fault.level, message, remedy, command, fault.level == "error", **origin)
