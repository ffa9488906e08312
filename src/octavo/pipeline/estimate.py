"""The memory, disk and computation that a job needs, from shapes alone."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from octavo.data.tokens import Samples
from octavo.evaluation.divergence import LOGIT_ELEMENTS
from octavo.formats.sharding import Part
from octavo.models import streaming
from octavo.models.experts import DispatchedExperts
from octavo.models.model import Model, linear_shape
from octavo.models.sites import Site
from octavo.models.streaming import Group
from octavo.pipeline import output, sampling
from octavo.pipeline.job import BUDGET_FALLBACK, Job
from octavo.util import devices
from octavo.util.files import format_size

# Python with torch and transformers, and what the allocator holds back.
BASE_BYTES = 600 << 20
# The activations that stay in memory without --max-memory. The rest come back through the system's file cache.
DEFAULT_ACTIVATION_ROOM = 1 << 30
# Reading and rounding a weight takes about as long as passing this many tokens through it.
ROUNDING_COST = 400


def block_cost(job: Job, index: int) -> float:
    """One block's share of the progress bar. Costs count products of a weight and a token."""
    block, tokens = job.model.blocks[index], job.calibration.count if job.calibration else 0
    if job.method.tuning and job.recipe.steps:
        tokens = 4 * tokens + 4 * job.recipe.steps * job.method.tuning.step_tokens
    return job.model.parameter_count(block) * ROUNDING_COST + job.model.active_parameters(block) * tokens


def writing_cost(job: Job, parts: Iterable[Part]) -> float:
    cost = sum(math.prod(job.model.store[key].shape) for part in parts for key in part.keys) * ROUNDING_COST
    return cost / 4 if job.uses_block_loop else cost


def activation_room(job: Job) -> int:
    """How many bytes of activations may stay in the device's memory."""
    if job.model.device != devices.CPU:
        # A third is left for larger batches, and for what the allocator cannot reuse.
        return max(0, devices.free_memory(job.model.device) - _block_loop_bytes(job)) * 2 // 3
    if job.recipe.max_memory:
        return max(0, job.recipe.max_memory - _block_loop_bytes(job))
    return DEFAULT_ACTIVATION_ROOM


def host_memory(job: Job) -> int:
    """The peak resident set."""
    writing = BASE_BYTES + max(shard.peak_bytes for shard in job.shards)
    if job.model.device != devices.CPU:
        # Two stored blocks and two blocks' codes are in pinned memory, which is allocated in powers of two.
        return max(writing, BASE_BYTES + 9 * _block_weights(job, job.expert_groups))
    return max(writing, device_memory(job, min(activation_room(job), 2 * _activation_bytes(job))))


def device_memory(job: Job, activations: int = 0) -> int:
    """What the device holds at the peak. Without activations, that is the least that the job can run in."""
    peaks = [_block_loop_bytes(job) + activations]
    if job.prompter:
        peaks.append(sampling_bytes(job.original))
    if job.eval_set:
        peaks.append(_scoring_bytes(job, job.eval_set.samples, passes=1))
    if job.budget:
        peaks.append(_scoring_bytes(job, job.budget.ranking, passes=3))
    return max(peaks)


def sampling_bytes(model: Model) -> int:
    """What the device holds while the model writes its own calibration text."""
    return BASE_BYTES + sampling.memory(model)


def memory_notes(job: Job) -> list[str]:
    limit, needed = job.recipe.max_memory, host_memory(job)
    if not limit or needed <= limit:
        return []
    return [
        f"This run needs about {format_size(needed)} even with its activations on disk, which is over --max-memory."
    ]


def output_bytes(job: Job) -> int:
    """The checkpoint's size, before an error budget has moved any layer to float."""
    total = sum(shard.nbytes for shard in job.shards)
    total += sum(path.stat().st_size for path in output.files_to_copy(job).values())
    if job.format.write_samples:
        total += _activation_bytes(job) + job.model.stored(f"{job.model.embedding}.weight").nbytes
    return total


def disk(job: Job, ranks: int = 1) -> int:
    """The most that the work folder holds."""
    total = output_bytes(job)
    if job.budget:
        # Each layer is kept in every form that it may end in, and may then be written in float.
        total += 2 * sum(job.model.store[key].nbytes for key in job.layers)
        if job.scheme.weights != BUDGET_FALLBACK.weights:
            total += sum(math.prod(layer.shape) for layer in job.layers.values())
    # A block's inputs are deleted when the next block has saved its outputs, and its result once it is in shards.
    by_block = (sum(shard.nbytes for shard in job.shards if index in shard.blocks) for index in range(len(job.sites)))
    saved_blocks = max(by_block) if job.uses_block_loop else 0
    streamed = max(_streaming_bytes(job, index) for index in range(len(job.sites)))
    return total + max(min(ranks, len(job.sites)) * (3 * _activation_bytes(job) + streamed), saved_blocks)


def _activation_bytes(job: Job) -> int:
    """Of all the calibration samples at one block."""
    return 4 * job.calibration.count * job.model.hidden_size if job.calibration else 0


def _block_weights(job: Job, groups_of: Callable[[int], list[Group]]) -> int:
    """The most weights that are in memory together."""

    def held(index: int, block: str) -> int:
        sizes = [
            len(group.numbers) * job.model.parameter_count(f"{block}.{group.stack}.0") for group in groups_of(index)
        ]
        return job.model.parameter_count(block) - sum(sizes) + max(sizes, default=0)

    return max(held(index, block) for index, block in enumerate(job.model.blocks))


def _streaming_bytes(job: Job, index: int) -> int:
    """What calibration keeps on disk for streamed experts: each stack's inputs and outputs, and their Hessians."""
    stacks = {group.stack for group in job.expert_groups(index)} if job.calibration else set()
    hessians = _hessian_bytes(job, index, job.sites[index]) if stacks and job.method.needs_hessians else []
    return 2 * len(stacks) * _activation_bytes(job) + sum(hessians)


def _forward_bytes(job: Job, tokens: int) -> int:
    """The float32 tensors that are alive during a block's forward pass."""
    shapes = filter(None, map(linear_shape, job.model.skeleton.get_submodule(job.model.blocks[-1]).modules()))
    # Llama 4 makes a copy of the tokens for each expert, then a weighted one, and gets as many outputs.
    dispatched = (
        module.num_experts for module in job.model.skeleton.modules() if isinstance(module, DispatchedExperts)
    )
    copies = 3 * max(dispatched, default=0) * job.model.hidden_size
    return 4 * tokens * (4 * max(map(max, shapes), default=0) + 8 * job.model.hidden_size + copies)


def _block_loop_bytes(job: Job) -> int:
    """Without the activations of the samples that are waiting."""
    if not job.uses_block_loop:
        return BASE_BYTES
    tokens = max(map(len, job.calibration.tokens)) if job.calibration else 0
    per_weight = 5  # float32, and its code
    if job.budget:
        per_weight += 2  # the 16-bit copy, for a layer that stays in float
    if tuning := job.method.tuning:
        per_weight += tuning.bytes_per_weight
        tokens = 3 * max(tokens, tuning.step_tokens)  # The backward pass keeps the intermediate tensors.
    hessians: list[int] = []
    if job.method.needs_hessians:
        hessians = max(
            (_hessian_bytes(job, index, _held_sites(job, index)) for index in range(len(job.sites))), key=sum
        )
    # Factoring makes two more copies of a Hessian.
    temporary = max(_forward_bytes(job, tokens), 2 * max(hessians, default=0))
    return BASE_BYTES + per_weight * _block_weights(job, job.expert_groups) + sum(hessians) + temporary


def _held_sites(job: Job, index: int) -> list[Site]:
    """Those whose Hessians are in memory together. No group of experts is larger than the first."""
    on_disk = {expert for group in job.expert_groups(index)[1:] for expert in group.experts}
    return [site for site in job.sites[index] if site.expert not in on_disk]


def _hessian_bytes(job: Job, index: int, sites: list[Site]) -> list[int]:
    block = job.model.skeleton.get_submodule(job.model.blocks[index])
    shapes = (linear_shape(block.get_submodule(site.readers[0])) for site in sites if site.readers)
    return [4 * shape[1] ** 2 for shape in shapes if shape]


def _scoring_bytes(job: Job, samples: Samples, passes: int) -> int:
    tokens = len(samples.tokens) * max(map(len, samples.tokens))
    # Comparing two models holds four float32 tensors of logits.
    logits = 16 * min(LOGIT_ELEMENTS, tokens * job.model.vocab_size) if job.model.head else 0
    # A backward pass holds the whole block.
    weights = _block_weights(job, partial(streaming.groups, job.model) if passes == 1 else lambda index: [])
    return BASE_BYTES + max(4 * weights + passes * _forward_bytes(job, tokens), logits)
