"""Whether FP8 blocks stay whole on each device: `validate_fp8_block_shape` and its twin for experts, in vLLM."""

from math import gcd

from octavo.deploy.rules import FP8_FORMAT, Case

# Layers whose outputs tensor parallelism divides, and that no other layer's inputs vouch for.
_BY_HEADS = "q_proj", "q_b_proj", "kv_b_proj", "in_proj_qkvz"


def is_refined(case: Case) -> bool:
    """Whether vLLM cuts the experts' blocks into smaller ones that fit, which only its Triton kernel then runs."""
    if not (case.layer.routed and case.model.format in FP8_FORMAT and case.sm >= 89 and case.target.since("0.29.0")):
        return False
    fits_smaller = gcd(case.group or 1, _width(case) // case.parts, _hidden(case)) >= 32
    return case.target.engine == "vllm" and _cuts(case, case.parts) and fits_smaller


def needs_expert_parallel(case: Case) -> bool:
    """Whether tensor parallelism would cut the blocks of experts that are fine on one device."""
    return case.layer.routed and _cuts(case, case.parts) and not (_cuts(case, 1) or is_refined(case))


def misfits(case: Case) -> bool:
    """Whether a block is cut, even with expert parallelism."""
    if case.layer.routed:
        return _cuts(case, 1) and not is_refined(case)
    return _cuts(case, case.target.tp)


def _cuts(case: Case, tp: int) -> bool:
    layer, scheme = case.layer, case.scheme
    if not (scheme and scheme.block_rows and scheme.group_size):
        return False
    # Inputs that are not divided may end in a short block as far as vLLM's checks go, but not in its GPU kernels.
    if case.sm and layer.k % scheme.group_size:
        return True
    if layer.routed:
        return bool(_width(case) // tp % scheme.block_rows)
    parts = [layer.n // tp] if tp > 1 and layer.name in _BY_HEADS else []
    if layer.name == "gate_up_proj":
        parts = [layer.n // 2 // tp]
    # vLLM lets the parts of a fused layer be ragged, for architectures such as MiMo-V2 whose own code deals with it.
    if layer.name == "qkv_proj" and case.model.shape.known:
        parts = [kv.width * max(1, kv.count // tp) for kv in (case.model.shape.kv, case.model.shape.full_kv)]
    cuts_inputs = tp > 1 and layer.splits_inputs and layer.k // tp % scheme.group_size != 0
    return cuts_inputs or any(part % scheme.block_rows for part in parts)


def _width(case: Case) -> int:
    """That of an expert's hidden layer."""
    layer = case.layer
    return layer.k if layer.splits_inputs else layer.n // (2 if case.model.shape.family.gated_mlp else 1)


def _hidden(case: Case) -> int:
    return case.layer.n if case.layer.splits_inputs else case.layer.k
