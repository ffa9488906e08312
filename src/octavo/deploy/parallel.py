"""How pipeline, data and expert parallelism divide a model. `shape.split_obstacle` is about tensor parallelism."""

from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil

from octavo.deploy.findings import Finding
from octavo.deploy.shape import Shape
from octavo.deploy.target import MAX_TP, Target
from octavo.errors import OctavoError

# The most cards that a machine usually has.
MACHINE = 8
# Their classes in vLLM lack `SupportsPP`, as those of encoders do.
_NO_PIPELINE = "mamba2", "zamba2"


def with_layout(target: Target, pp: int, dp: int, expert_parallel: bool) -> Target:
    for flag, count, what in ("--pp", pp, "stages"), ("--dp", dp, "replicas"):
        if type(count) is not int or not 1 <= count <= MAX_TP:
            raise OctavoError(f"{flag} is {str(count)[:40]}. Give the number of {what}, from 1 to {MAX_TP}.")
    return replace(target, pp=pp, dp=dp, expert_parallel=bool(expert_parallel))


def stages(shape: Shape, target: Target) -> list[range]:
    """The blocks of each stage, as `get_pp_indices` in each engine's `distributed/utils.py` shares them out."""
    each, spare = divmod(len(shape.blocks), target.pp)
    # The spare blocks go to the last stages, except that vLLM spares the very last, which has the head.
    end = target.pp - (target.engine == "vllm")
    sizes = (each + (end - spare <= stage < end) for stage in range(target.pp))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def expert_ranks(target: Target) -> int:
    """The devices that share a block's experts. vLLM's replicas do so too (`fused_moe/config.py`), but not SGLang's."""
    return target.tp * (target.dp if target.engine == "vllm" else 1)


def expert_share(shape: Shape, target: Target) -> float:
    """The part of the routed experts that the fullest device holds."""
    ranks = expert_ranks(target)
    return ceil(shape.experts / ranks) / shape.experts if target.expert_parallel and shape.experts else 1 / ranks


def findings(shape: Shape, target: Target, mtp: int) -> list[Finding]:
    obstacles = {"pipeline-parallel": _of_pipeline(shape, target, mtp), "expert-parallel": _of_experts(shape, target)}
    found = [Finding(id, "error", *obstacle, stops=True) for id, obstacle in obstacles.items() if obstacle]
    if target.devices > MACHINE and target.hardware.platform == "cuda":
        message = f"Few machines have {target.devices} cards, and the command is for one machine."
        remedy = (
            f"For several, add --nnodes, --node-rank and the first one's address, as {target.title}'s manual shows."
        )
        found.append(Finding("several-machines", "note", message, remedy))
    return found


def _of_pipeline(shape: Shape, target: Target, mtp: int) -> tuple[str, str] | None:
    """A message and a remedy."""
    if target.pp == 1:
        return None
    if target.pp > len(shape.blocks):
        return f"--pp {target.pp} is more than the model's {len(shape.blocks)} blocks.", "Use fewer stages."
    if shape.family.encoder or shape.model_type in _NO_PIPELINE:
        return f"{target.title} has no pipeline parallelism for {shape.model_type}.", "Use --tp or --dp, not --pp."
    if mtp and target.engine == "sglang":  # srt/arg_groups/validation_hook.py
        return "SGLang does not speculate in a pipeline.", "Drop --mtp, or use --tp in place of --pp."
    return None


def _of_experts(shape: Shape, target: Target) -> tuple[str, str] | None:
    ranks, widths = expert_ranks(target), [layer.k for layer in shape.linears if layer.routed and layer.splits_inputs]
    if not target.expert_parallel:
        if widths and ranks > target.tp and widths[0] % ranks:
            message = (
                f"The {ranks} devices of all replicas share each expert, but do not divide its {widths[0]:,} rows."
            )
            return message, "Add --expert-parallel, or choose another --dp."
        return None
    if not widths:
        return "Expert parallelism needs routed experts, and the model has none.", "Drop --expert-parallel."
    # vLLM lets some devices have one expert more, but SGLang does not (`fused_moe_triton/layer.py`).
    if shape.experts < ranks or (target.engine == "sglang" and shape.experts % ranks):
        message = f"{target.title} cannot share {shape.experts} experts among {ranks} devices."
        return message, "Use a number of devices that divides them, or drop --expert-parallel."
    return None
