"""The error budget, `--max-kl`: move the fewest fused groups to W8A16, and then to float, for the budget to hold.

The groups are ranked on one text, the moves are measured on a second, and verification reports on a third. No size is
spent on KL that the original has in bfloat16, or that leaving layers in float does not measurably remove.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from functools import cache, partial

import torch
from torch import Tensor, nn

from octavo.checkpoint.store import Store
from octavo.checkpoint.views import Transformed, transformed_view
from octavo.data.tokens import Samples
from octavo.errors import VerdictError
from octavo.evaluation import divergence, floor, intervals, scoring, sensitivity
from octavo.families.layer_names import fused_group
from octavo.formats.layout import Layer
from octavo.manifest import Budget
from octavo.models.bfloat16 import BFloat16Walker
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
# A chat template's tokens are noise if the bfloat16 floor on them is this many times that on the other tokens.
NOISY_TEMPLATE = 4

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
    searching = blocks * (1 + floor.rate(job.model)) + heads + tries * (blocks * scoring.QUANTIZED_COST + heads)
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

    def by_token(walker: Walker, features: Tensor) -> Tensor:
        kl = divergence.compare([original, walker], [expected, features], step)[1]["kl"]
        return kl.cpu().nan_to_num(math.inf, math.inf)

    floor_kl, counted = None, torch.ones(text.count, dtype=torch.bool)
    # Engines compute in the checkpoint's dtype, and float16 and float32 are far closer to the original.
    if job.model.dtype is torch.bfloat16:
        rounded = floor.features(walker := BFloat16Walker(job.original), text, step)
        if rounded is not None:
            counted = _counted_tokens(text, of_bfloat16 := by_token(walker, rounded), limit)
            floor_kl = float(of_bfloat16[counted].mean())
    target, moves = max(limit, floor_kl or 0), list[Move]()

    @cache
    def on_all_tokens(count: int) -> Tensor:
        """Each token's KL after the first `count` moves."""
        walker = Walker(_mixed_model(apply(job, dict(moves[:count])), blocks))
        actual = walker.features(text.tokens, scoring.visitor(walker.model, "mix", scoring.QUANTIZED_COST, text, step))
        return by_token(walker, actual)

    def measure(count: int) -> Tensor:
        return on_all_tokens(count)[counted]

    count = 0
    if not _upper_bound(measure(0)) <= target:
        moves = _ranked_moves(job, blocks, work, step)
        if (best := float(measure(len(moves)).mean())) > limit:
            remark = f" The original in bfloat16 has {floor_kl:.3g}, which is also over it." if target > limit else ""
            raise VerdictError(
                f"No mix reaches --max-kl {limit:g}. The best has a KL of {best:.3g}, with all but one group of layers "
                f"in float.{remark} Raise the budget, or drop it{' or --kv-cache' if job.has_kv_scales else ''}."
            )
        count = _first_that_holds(lambda count: _upper_bound(measure(count)) <= target, len(moves))
        free = sum(scheme != FLOAT for _, scheme in moves)  # These come first, and add no size.
        lengths = [int(sample.sum()) for sample in counted.split(list(map(len, text.tokens)))]
        if count > free and _within_noise((measure(free) - measure(count)).split(lengths)):
            count, target = free, max(target, _upper_bound(measure(free)))
    return Budget(
        limit=limit,
        ranked_on=job.budget.ranking.sources[0],
        stopped_on=text.sources[0],
        kl_before=min(float(on_all_tokens(0).mean()), 1e30),  # JSON has no infinity.
        kl_after=float(on_all_tokens(count).mean()),
        groups=_group_count(job),
        moved=dict(moves[:count]),
        content_only=not counted.all(),
        floor=floor_kl,
        raised_limit=_rounded_up(target) if target > limit else None,
    )


def notes(outcome: Budget) -> list[str]:
    """Where the search did not take the limit as it was given."""
    found, flag = [], f"--max-kl {outcome.limit:g}"
    if outcome.content_only:
        found.append(
            f"On the chat template's tokens, the original in bfloat16 is itself over {flag}, so the limit applies to "
            "the other tokens."
        )
    if (floor_kl := outcome.floor or 0) > outcome.limit:
        found.append(
            f"{flag} is below the bfloat16 floor: the unquantized model has a KL of {floor_kl:.2g} in bfloat16. "
            "No layer was moved to get below that."
        )
    if outcome.raised_limit and (floor_kl <= outcome.limit or outcome.raised_limit > _rounded_up(floor_kl)):
        found.append("No layer was left in float for --max-kl, because that would not lower the KL measurably.")
    if outcome.raised_limit:
        found[-1] += f" The limit was raised to {outcome.raised_limit:g}."
    return found


def _counted_tokens(text: Samples, floor_kl: Tensor, limit: float) -> Tensor:
    """All tokens, or all but a chat template's if bfloat16 is over the limit on those, and far worse than elsewhere."""
    content = torch.tensor([keep for number in range(len(text.tokens)) for keep in text.predicts_content(number)])
    is_noisy = floor_kl[~content].mean() > max(limit, NOISY_TEMPLATE * float(floor_kl[content].mean()))
    return content if is_noisy else torch.ones_like(content)


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    return float(Context(2, ROUND_CEILING).create_decimal_from_float(value))


def _upper_bound(by_token: Tensor) -> float:
    """What the mean KL is likely to stay under on other text."""
    kl = float(by_token.mean())
    return kl + max(MIN_MARGIN * kl, MARGIN_ERRORS * float(by_token.std()) / math.sqrt(len(by_token)))


def _within_noise(gains: Sequence[Tensor]) -> bool:
    """Whether a gain in KL, paired by token, could be none at all. One that every sample shows is real."""
    means = [sample.mean() for sample in gains if len(sample)]
    if not all(mean.isfinite() for mean in means) or all(mean > 0 for mean in means):
        return False
    return float(torch.cat(list(gains)).mean()) <= (intervals.margin(gains) or 0)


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
