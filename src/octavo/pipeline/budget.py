"""The error budget, `--max-kl`: move the fewest fused groups to W8A16, and then to float, for the budget to hold.

The groups are ranked on one text, the moves are measured on a second, and verification reports on a third.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn

from octavo.checkpoint.store import Store
from octavo.checkpoint.views import Transformed, transformed_view
from octavo.errors import VerdictError
from octavo.evaluation import divergence, scoring, sensitivity
from octavo.families.layer_names import fused_group
from octavo.formats.layout import Layer
from octavo.manifest import Budget
from octavo.models.cache_hooks import attention_of
from octavo.models.model import Model, Substitute
from octavo.models.walker import Walker
from octavo.pipeline import block_cache, estimate
from octavo.pipeline.activation_store import SpillStore
from octavo.pipeline.job import BUDGET_FALLBACK, Job
from octavo.pipeline.workspace import Workspace
from octavo.runtime.modules import linear_for, with_fp8_cache
from octavo.util.progress import Step

FLOAT = "float"
# The budget must also hold on unseen text with the same mix of subjects, so the search keeps a margin of this many
# standard errors of the mean over tokens. That is two standard errors of the difference between two texts, if
# correlation between neighbouring tokens halves their effective number.
MARGIN_ERRORS = 4
# Two texts also differ as wholes, so the margin is at least this share of the KL.
MIN_MARGIN = 0.15

# A fused group, and the scheme that it moves to or FLOAT.
Move = tuple[str, str]


def cost(job: Job) -> float:
    """For the progress bar and the dry run, in products of a weight and a token."""
    if not job.budget:
        return 0
    blocks, heads = (
        sum(map(job.model.active_parameters, job.model.blocks)),
        2 * job.model.parameter_count(job.model.head or ""),
    )
    tries = 1 + math.log2(2 * _group_count(job))
    searching = blocks + tries * (blocks * scoring.QUANTIZED_COST + heads)
    return job.budget.ranking.count * (sensitivity.COST * blocks + heads) + job.budget.stopping.count * searching


def apply(job: Job, moved: Mapping[str, str]) -> Job:
    layers = {}
    for key, layer in job.layers.items():
        target = moved.get(fused_group(layer.module))
        if target != FLOAT:
            layers[key] = replace(layer, scheme=BUDGET_FALLBACK) if target else layer
    return replace(job, layers=layers)


def search(job: Job, work: Workspace, step: Step) -> Budget:
    assert job.budget and job.recipe.max_kl
    limit, text = job.recipe.max_kl, job.budget.stopping
    blocks = [block_cache.open_block(work, index) for index in range(len(job.model.blocks))]
    original = Walker(job.original)
    expected = original.features(text.tokens, scoring.visitor(job.original, "original", 1, text, step))
    moves: list[Move] = []

    @cache
    def measure(count: int) -> tuple[float, float]:
        """After the first `count` moves: the KL on the stopping text, and a likely upper bound for other text."""
        walker = Walker(_mixed_model(apply(job, dict(moves[:count])), blocks))
        actual = walker.features(text.tokens, scoring.visitor(walker.model, "mix", scoring.QUANTIZED_COST, text, step))
        by_token = divergence.compare([original, walker], [expected, actual], step)[1]["kl"].cpu()
        kl = float(by_token.mean().nan_to_num(math.inf, math.inf))
        return kl, kl + max(MIN_MARGIN * kl, MARGIN_ERRORS * float(by_token.std()) / math.sqrt(len(by_token)))

    def holds(count: int) -> bool:
        return measure(count)[1] <= limit

    count = 0
    if not holds(0):
        moves = _ranked_moves(job, blocks, work, step)
        if (best := measure(len(moves))[0]) > limit:
            raise VerdictError(
                f"No mix reaches --max-kl {limit:g}. The best has a KL of {best:.3g}, with all but one group of layers "
                f"in float. Raise the budget, or drop it{' or --kv-cache' if job.has_kv_scales else ''}."
            )
        count = _first_that_holds(holds, len(moves))
    return Budget(
        limit=limit,
        ranked_on=job.budget.ranking.sources[0],
        stopped_on=text.sources[0],
        kl_before=min(measure(0)[0], 1e30),  # JSON has no infinity.
        kl_after=measure(count)[0],
        groups=_group_count(job),
        moved=dict(moves[:count]),
    )


def _first_that_holds(holds: Callable[[int], bool], most: int) -> int:
    """Bisect between no moves, which fail, and all of them, which are taken to hold."""
    failing, holding = 0, most
    while holding - failing > 1:
        middle = (failing + holding) // 2
        if holds(middle):
            holding = middle
        else:
            failing = middle
    return holding


def _group_count(job: Job) -> int:
    return len({fused_group(layer.module) for layer in job.layout.only_blocks().layers.values()})


def _ranked_moves(job: Job, blocks: list[Store], work: Workspace, step: Step) -> list[Move]:
    """Every move, in the order in which they are made. One group always stays in 8 bits."""
    assert job.budget
    samples, device = job.budget.ranking.tokens, job.model.device
    # For each layer, its variants under the key of its fused group and of whether it is in the fallback scheme.
    variants: dict[str, dict[tuple[str, bool], Substitute]] = {}
    group_sizes = Counter[str]()
    for index, block in enumerate(blocks):
        for layer in job.layers_of(index).values():
            group = fused_group(layer.module)
            variants[layer.module] = {(group, False): partial(_quantized_linear, block, layer, device)}
            if job.budget_has_fallback:
                fallback = replace(layer, scheme=BUDGET_FALLBACK)
                variants[layer.module][group, True] = partial(_quantized_linear, block, fallback, device)
            group_sizes[group] += math.prod(layer.shape)

    block_inputs = SpillStore(work.root / "ranking", estimate.activation_room(job), device)
    float_model = replace(_mixed_model(job, blocks), substitutes={})
    kl = sensitivity.kl_by_variant(float_model, variants, samples, block_inputs, step)
    block_inputs.delete()

    fallback_gain = {group: kl[group, False] - left for (group, is_fallback), left in kl.items() if is_fallback}
    # Float doubles a group's bytes, so a small group moves to float before a large one that causes the same KL.
    float_gain = {group: kl[group, group in fallback_gain] / size for group, size in group_sizes.items()}
    to_fallback = sorted(fallback_gain, key=fallback_gain.__getitem__, reverse=True)
    to_float = sorted(float_gain, key=float_gain.__getitem__, reverse=True)[:-1]
    return [(group, str(BUDGET_FALLBACK)) for group in to_fallback] + [(group, FLOAT) for group in to_float]


def _mixed_model(job: Job, blocks: list[Store]) -> Model:
    """The model as it would be written with the job's layers, read from the saved blocks."""
    store, device = dict(job.model.store), job.model.device
    substitutes: dict[str, Substitute] = {}
    for index, block in enumerate(blocks):
        store |= {key: stored for key, stored in block.items() if key in store}
        for layer in job.layers_of(index).values():
            substitutes[layer.module] = partial(_quantized_linear, block, layer, device)
        if block_cache.CACHE_SCALES in block:
            scales = block[block_cache.CACHE_SCALES].read()
            substitutes[attention_of(job.model, index)] = partial(with_fp8_cache, scales, device)
    # The embedding and the head are rounded if they are included. If they are rotated, storing them rounds them too.
    for key, stored in store.items():
        if (table := job.layers.get(key)) and table.module in (job.model.head, job.model.embedding):
            store[key] = transformed_view(stored, partial(_as_rounded, job, table), True, device)
        elif isinstance(stored, Transformed):
            store[key] = transformed_view(stored, partial(_as_stored, stored.dtype), stored.by_row, device)
    return replace(job.model, store=store, substitutes=substitutes)


def _as_rounded(job: Job, table: Layer, rows: torch.Tensor) -> torch.Tensor:
    return job.round_to_nearest(rows, table).dequantize()


def _as_stored(dtype: torch.dtype, value: torch.Tensor) -> torch.Tensor:
    return value.to(dtype).float()


def _quantized_linear(block: Store, layer: Layer, device: torch.device, original: nn.Module) -> nn.Module:
    return linear_for(block_cache.read_weight(block, layer).to(device), original)
