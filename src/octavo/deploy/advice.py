"""The scheme, format and dtype that suit a target."""

from dataclasses import replace

from octavo.deploy import compatibility, findings
from octavo.deploy.hardware import Hardware
from octavo.deploy.model_info import ModelInfo, planned
from octavo.deploy.shape import Shape
from octavo.deploy.target import Target
from octavo.scheme import FP8, FP8_BLOCK, W8A8, W8A16, Scheme


def scheme(target: Target, model: ModelInfo, blocks: bool = True) -> str:
    """The scheme whose matmuls run in 8 bits there. Blackwell has only FP8, and Turing and Ampere only int8.

    `blocks` is whether the rest of the recipe allows FP8 in blocks.
    """
    sm, has_experts = target.hardware.sm, any(layer.routed for layer in model.shape.linears)
    if target.engine == "sglang" and has_experts and (sm < 89 or not model.shape.family.loads_fp8):
        return W8A16.name  # SGLang refuses w8a8 experts.
    if not model.shape.family.loads_fp8:
        return W8A16.name if sm >= 100 else W8A8.name
    if sm < 89:
        return W8A8.name
    return FP8_BLOCK.name if blocks and _blocks_are_best(target, model) else FP8.name


def _blocks_are_best(target: Target, model: ModelInfo) -> bool:
    """For experts, vLLM ranks FlashInfer and DeepGEMM first (`fused_moe/oracle/fp8.py`), and neither takes channels.

    Both need Hopper or a data-centre Blackwell, and bfloat16. vLLM's wheels have DeepGEMM from 0.20.0. A dense model is
    better off with a scale for each channel, which CUTLASS applies once, after the sum. In small matrices, blocks are
    reported to be slower even than 16 bits (vLLM's pull request 23280, and FlashInfer's issue 2146).
    """
    shape = model.shape
    if not (90 <= target.hardware.sm < 110 and target.since("0.20.0") and shape.known and model.dtype != "float16"):
        return False
    # Only the projections into a latent may end in a short block.
    whole = all(layer.n % 128 == 0 for layer in shape.linears if not (shape.latent and layer.replicated))
    in_blocks = planned(model, model.name, FP8_BLOCK, format(target.hardware))
    has_experts = any(layer.routed for layer in shape.linears)
    return has_experts and whole and compatibility.splits_whole(in_blocks, target)


def runs_well(target: Target, model: ModelInfo, stored: Scheme, format: str) -> bool:
    """Whether weights that are in this scheme already load in this format, and are multiplied in 8 bits."""
    if stored.weight_only or (stored.is_fp8 and target.hardware.sm < 89):
        return False
    variant = planned(model, model.name, stored, format, dtype(target.hardware, model.shape))
    if format == model.format:
        variant = replace(model, dtype=variant.dtype, cache_scales=False)
    known = compatibility.nearest_known(target)
    verdict = compatibility.judge(variant, known, fp8_cache=False)
    return findings.passed(verdict.findings) and verdict.speed != "smaller" and not _needs_fallback(variant, known)


def _needs_fallback(model: ModelInfo, target: Target) -> bool:
    """Whether it starts only once a flag has turned the card's own kernels off, as int8 does on Blackwell."""
    return "--linear-backend" in compatibility.required_flags(model, target)


def runs_at_full_speed(target: Target, model: ModelInfo) -> bool:
    """Whether the engine is known to start it, and to multiply every layer in 8 bits."""
    verdict = compatibility.judge(model, target, fp8_cache=False)
    ignores_a_part = any(finding.id == "zero-points-ignored" for finding in verdict.findings)
    return (
        bool(findings.starts(verdict.findings))
        and not (ignores_a_part or _needs_fallback(model, target))
        and {kernel["speed"] for kernel in verdict.kernels} == {"faster"}
    )


def format(hardware: Hardware) -> str:
    return "ascend" if hardware.is_ascend else "compressed-tensors"


def dtype(hardware: Hardware, shape: Shape) -> str | None:
    """float16 where the device has no bfloat16 and the model allows it. None keeps the source's dtype."""
    if hardware.platform == "310p":
        return "float16"
    return "float16" if 0 < hardware.sm < 80 and not shape.family.overflows_float16 else None
