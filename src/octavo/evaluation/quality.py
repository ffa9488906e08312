"""Measuring checkpoints against their original on any amount of text, with one batch and one block in memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.data.tokens import Samples
from octavo.evaluation import (
    batching,
    classification,
    divergence,
    embeddings,
    floor,
    generation,
    intervals,
    layer_error,
    scoring,
)
from octavo.evaluation.engines import walker_for
from octavo.evaluation.scoring import QUANTIZED_COST, EvalSet
from octavo.models.bfloat16 import BFloat16Walker
from octavo.models.calls import BlockCall
from octavo.models.model import Model
from octavo.models.walker import Visit, Walker
from octavo.results import Block
from octavo.util.progress import Step

# One model's figures, each with a value for every token or sample.
Figures = dict[str, Tensor]


def cost(model: Model, checkpoints: int, samples: Samples, by_block: bool = False) -> float:
    """The total of the amounts that `measure` passes to its `step`."""
    head = model.parameter_count(model.head) if model.head and model.kind == "generator" else 0
    blocks = sum(map(model.active_parameters, model.blocks))
    quantized_tokens = samples.count + (batching.first(samples, model.device).count if by_block else 0)
    generating = (1 + checkpoints) * generation.cost(model, samples) if model.is_seq2seq else 0
    running = samples.count * (blocks + head * (1 + checkpoints))
    if floor.applies_to(model):
        running += samples.count * (floor.rate(model) * blocks + head)
    return generating + running + quantized_tokens * checkpoints * QUANTIZED_COST * blocks


def measure(
    original: Model,
    checkpoints: list[Model],
    eval_set: EvalSet,
    step: Step,
    by_block: bool = False,
    sample_errors: list[Sequence[Tensor]] | None = None,
) -> list[dict[str, Any]]:
    """For each checkpoint, fields of `Quality`. `by_block` adds each block's and layer's error on the first batch.

    Each checkpoint's errors, sample by sample, are appended to `sample_errors` for a paired comparison.
    """
    output_figures: list[dict[str, Any]] = [{} for _ in checkpoints]
    if original.is_seq2seq:
        eval_set, output_figures = _compare_outputs(original, checkpoints, eval_set, step)
    walkers = [walker_for(model) for model in (original, *checkpoints)]
    in_bfloat16 = BFloat16Walker(original) if floor.applies_to(original) else None
    block_errors: list[list[Block]] = [[] for _ in checkpoints]
    needs_image = original.includes_vision and bool(eval_set.samples.media)

    def run(batch: Samples) -> list[Figures]:
        nonlocal block_errors
        visits = [scoring.visitor(original, "original", 1, batch, step)]
        visits += [scoring.visitor(model, "checkpoint", QUANTIZED_COST, batch, step) for model in checkpoints]
        # Only a sample with an image reaches a quantized tower.
        if not by_block or block_errors[0] or (needs_image and not batch.has_images(0)):
            return _batch_figures(walkers, in_bfloat16, visits, batch, eval_set, step)
        # They are kept only if the batch completes, because it is run again if the device runs out of memory.
        errors: list[list[Block]] = [[] for _ in checkpoints]
        visits[0] = _comparing_layers(original, checkpoints, batch, errors, step)
        figures, block_errors = _batch_figures(walkers, in_bfloat16, visits, batch, eval_set, step), errors
        return figures

    def closing_tokens(tokens: list[int]) -> int:
        """The classification heads of BART and T5 refuse a batch whose samples differ in their number."""
        config = original.skeleton.config
        return tokens.count(config.eos_token_id) if config.is_encoder_decoder and not original.is_seq2seq else 0

    order, batches = batching.each(eval_set.samples, original.device, run, closing_tokens)
    base, *others = (
        {name: torch.cat([figures[name] for figures in by_batch]).cpu() for name in by_batch[0]}
        for by_batch in zip(*batches, strict=True)
    )
    if sample_errors is not None:
        sample_errors += [_by_sample(base, figures, eval_set, order) for figures in others]
    if original.kind == "generator":
        samples = eval_set.samples.subset(order)
        results = [
            _token_summary(figures, base["floor"], samples) | {"base_perplexity": _perplexity(base)} | more
            for figures, more in zip(others, output_figures, strict=True)
        ]
    else:
        # A token classifier has a row for each token, and none of its figures depends on their order.
        unsorted = slice(None) if eval_set.labels and eval_set.labels.per_token else torch.tensor(order).argsort()
        expected = base["outputs"][unsorted]
        results = [_output_summary(expected, figures["outputs"][unsorted], eval_set) for figures in others]
    return [result | {"blocks": errors} for result, errors in zip(results, block_errors, strict=True)]


def _by_sample(base: Figures, figures: Figures, eval_set: EvalSet, order: list[int]) -> Sequence[Tensor]:
    if "kl" in figures:
        return figures["kl"].double().clamp_min(0).split([sum(eval_set.samples.scored(number)) for number in order])
    expected, actual = (one["outputs"].double().reshape(len(one["outputs"]), -1) for one in (base, figures))
    if eval_set.pooling and not eval_set.labels:
        return (1 - torch.cosine_similarity(expected, actual)).clamp_min(0).split(1)
    # A token classifier has a row for each token.
    lengths = [len(eval_set.samples.tokens[number]) for number in order]
    return (actual - expected).square().mean(1).split(lengths if len(actual) == sum(lengths) else 1)


def _compare_outputs(
    original: Model, checkpoints: list[Model], eval_set: EvalSet, step: Step
) -> tuple[EvalSet, list[dict[str, Any]]]:
    """The eval set with the original's outputs as the decoder's tokens, and how each checkpoint's outputs differ."""
    assert eval_set.tokenizer
    expected, *others = (generation.with_outputs(model, eval_set.samples, step) for model in (original, *checkpoints))
    # The perplexity of the original's own output says nothing about a task.
    figures = [
        generation.compare(eval_set.tokenizer, expected, actual, original.takes_speech)
        | {"perplexity": None, "base_perplexity": None}
        for actual in others
    ]
    return replace(eval_set, samples=expected), figures


def _comparing_layers(
    original: Model, checkpoints: list[Model], batch: Samples, errors: list[list[Block]], step: Step
) -> Visit:
    compare = layer_error.comparing(original, checkpoints, batch.tokens, errors)

    def visit(index: int, call: BlockCall) -> Any:
        rate = 1 + len(checkpoints) * QUANTIZED_COST
        step(
            f"Comparing layers, block {index + 1}",
            batch.count * rate * original.active_parameters(original.blocks[index]),
        )
        return compare(index, call)

    return visit


def _batch_figures(
    walkers: list[Walker],
    in_bfloat16: Walker | None,
    visits: list[Visit],
    batch: Samples,
    eval_set: EvalSet,
    step: Step,
) -> list[Figures]:
    model, pairs = walkers[0].model, zip(walkers, visits, strict=True)
    if eval_set.labels:
        return [{"outputs": classification.logits(walker, batch, visit)} for walker, visit in pairs]
    if model.kind != "generator":
        return [
            {"outputs": embeddings.outputs(walker, batch, visit, eval_set.pooling, eval_set.yes_no_tokens)}
            for walker, visit in pairs
        ]
    extras = batch.extra_inputs()
    scored = torch.tensor([keep for number in range(len(batch.tokens)) for keep in batch.scored(number)])
    features = [walker.features(batch.tokens, visit, extras)[scored.to(model.device)] for walker, visit in pairs]
    # A sample's last token has no successor, which -1 marks.
    next_tokens = torch.tensor([token for sample in batch.tokens for token in (*sample[1:], -1)])[scored].to(
        model.device
    )
    if in_bfloat16 and (rounded := floor.features(in_bfloat16, batch, step, extras)) is not None:
        *by_model, of_floor = divergence.compare(
            [*walkers, in_bfloat16], [*features, rounded[scored.to(model.device)]], step, next_tokens.clamp_min(0)
        )
        by_model[0]["floor"] = of_floor["kl"]
    else:
        by_model = divergence.compare(walkers, features, step, next_tokens.clamp_min(0))
        by_model[0]["floor"] = torch.full([len(next_tokens)], torch.nan)
    return [figures | {"nll": figures["nll"][next_tokens >= 0]} for figures in by_model]


def _token_summary(figures: Figures, floor_kl: Tensor, samples: Samples) -> dict[str, Any]:
    kl, count = figures["kl"].double().clamp_min(0), len(samples.tokens)
    lengths = [sum(samples.scored(number)) for number in range(count)]
    with_images = [values for number, values in enumerate(kl.split(lengths)) if samples.has_images(number)]
    ranked = kl.sort().values
    means = _mean_in_context("kl", kl.split(lengths), floor_kl)
    content = torch.tensor([keep for number in range(count) for keep in samples.predicts_content(number)])
    if content.any() and not content.all():
        by_sample = [values[keep] for values, keep in zip(kl.split(lengths), content.split(lengths), strict=True)]
        means |= _mean_in_context("content_kl", by_sample, floor_kl[content])
    return means | {
        "kl_error": intervals.standard_error(kl.split(lengths)),
        "kl_median": float(ranked[(len(kl) - 1) // 2]),
        "kl_p99": float(ranked[math.ceil(0.99 * len(kl)) - 1]),
        "kl_max": float(ranked[-1]),
        "top1": float(figures["same_top1"].double().mean()),
        "perplexity": _perplexity(figures),
        "image_kl": float(torch.cat(with_images).mean()) if with_images else None,
    }


def _mean_in_context(key: str, by_sample: Sequence[Tensor], floor_kl: Tensor) -> dict[str, Any]:
    floor_mean = float(floor_kl.double().clamp_min(0).mean())
    return {
        key: float(torch.cat(list(by_sample)).mean()),
        f"{key}_interval": intervals.interval(by_sample),
        f"{key}_floor": floor_mean if math.isfinite(floor_mean) else None,
    }


def _perplexity(figures: Figures) -> float | None:
    value = float(figures["nll"].double().mean().exp())
    return value if math.isfinite(value) else None


def _output_summary(expected: Tensor, actual: Tensor, eval_set: EvalSet) -> dict[str, Any]:
    if labels := eval_set.labels:
        targets = classification.targets(labels, eval_set.samples.labels)
        accuracy = classification.accuracy(labels, targets, expected, actual) if targets else None
        return classification.compare(labels, expected, actual) | {"accuracy": accuracy}
    if eval_set.pooling:
        cosines = torch.cosine_similarity(expected, actual)
        return {"cosine": float(cosines.mean()), "worst_cosine": float(cosines.min())}
    length = min(eval_set.list_length, len(expected))
    lists = (scores[: len(scores) // length * length].view(-1, length) for scores in (expected, actual))
    agreement, top1 = embeddings.rank_agreement(*lists)
    return {"rank_agreement": agreement, "top1": top1}
