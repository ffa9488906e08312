"""The last step of the block loop: rounding a block's layers by the recipe's method, and collecting the result."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from octavo.formats.layout import Layer
from octavo.methods import hessian, rtn, saturation
from octavo.methods.hessian import SharedFactor
from octavo.methods.method import TuningData, Weights
from octavo.methods.observers import MIN_TOKENS, BlockStats
from octavo.models import streaming
from octavo.models.cache_hooks import attention_of, is_latent
from octavo.models.sites import Site
from octavo.models.streaming import Group
from octavo.pipeline.block_cache import CACHE_SCALES, BlockReport, BlockResult
from octavo.pipeline.job import BUDGET_FALLBACK
from octavo.pipeline.task import BlockTask
from octavo.scheme import FP8, Scheme
from octavo.util import devices

# Small Hessians, such as the experts', are factored this many elements at a time, with one wait for the device.
FACTOR_ELEMENTS = 1 << 24


def round_block(task: BlockTask, block: nn.Module, stats: BlockStats) -> BlockResult:
    """Each group of streamed experts is saved as soon as it is rounded. The result has the rest of the block."""
    report = BlockReport(expert_tokens=stats.expert_tokens)
    with task.clock("round"):
        factors = _factor_hessians(task, stats, None, report)
        for number, group in enumerate([] if task.job.kept else task.expert_groups):
            task.save_group(number, _round_group(task, block, stats, group, factors, report))
        result = _round_part(task, block, stats, None, factors, report)
        if stats.cache_peaks:
            result.tensors[CACHE_SCALES] = _cache_scales(task, stats)
        return _on_cpu(task, result)


def _round_group(
    task: BlockTask, block: nn.Module, stats: BlockStats, group: Group, shared: list[SharedFactor], report: BlockReport
) -> BlockResult:
    """`shared` has the factor of the input that all experts read."""
    factors = shared + _factor_hessians(task, stats, group, report)
    with ExitStack() as held:
        task.run("read", lambda: held.enter_context(streaming.holding(block, group)))
        return _on_cpu(task, _round_part(task, block, stats, group, factors, report))


def _on_cpu(task: BlockTask, result: BlockResult) -> BlockResult:
    return replace(result, tensors=devices.to_cpu(result.tensors, task.job.model.device))


def _round_part(
    task: BlockTask,
    block: nn.Module,
    stats: BlockStats,
    group: Group | None,
    factors: list[SharedFactor],
    report: BlockReport,
) -> BlockResult:
    """The layers in one group of streamed experts or, for None, in the rest of the block."""
    job, layers = task.job, task.within(group, task.layers)
    result = BlockResult(_float_tensors(task, block, group), report)
    input_peaks = {name: inputs.peaks for site, inputs in stats.sites.items() for name in site.readers}
    for name, layer in layers.items():
        if layer.scheme.static and (peaks := input_peaks[name]) is not None:
            result.add_input_scale(layer, rtn.scale_for(peaks, layer.scheme, layer.dtype))
    if job.kept:
        return result

    factors = [
        SharedFactor(factor, own) for factor, names in factors if (own := [name for name in names if name in layers])
    ]

    # The budget may move a layer to its fallback scheme, which can reuse the codes only if their type is the same.
    if job.budget_has_fallback and job.scheme.weights != BUDGET_FALLBACK.weights:
        for name, weight in _round(task, block, layers, factors, BUDGET_FALLBACK).items():
            result.add(layers[name], weight)

    weights = _round(task, block, layers, factors)
    if job.method.tuning and job.recipe.steps and task.samples and task.samples.lengths and weights:
        data = TuningData(task.samples.lengths, task.samples.input_and_output, job.recipe.seed)
        tuned = job.method.tuning.tune(block, weights, factors, data, job.recipe.steps, task.clock)
        weights, result.report.losses = tuned

    for name, weight in weights.items():
        result.add(layers[name], weight)
    return result


def _cache_scales(task: BlockTask, stats: BlockStats) -> Tensor:
    model, peaks = task.job.model, [stats.cache_peaks[name] for name in ("k", "v")]
    if is_latent(model.skeleton.get_submodule(attention_of(model, task.index))):
        peaks = [torch.cat(peaks)] * 2
    return torch.cat([rtn.scale_for(values, FP8, model.dtype) for values in peaks])


def _float_tensors(task: BlockTask, block: nn.Module, group: Group | None) -> dict[str, Tensor]:
    """The parameters that a transform changed and that may be written in float."""
    tensors, skeleton = {}, task.job.model.skeleton.get_submodule(task.job.model.blocks[task.index])
    for name, key in task.within(group, task.transformed).items():
        module = name.removesuffix(".weight")
        # An error budget may still leave any layer in float.
        may_stay_float = task.job.recipe.max_kl or module not in task.layers
        if may_stay_float:
            value = block.get_parameter(name).data
            if isinstance(skeleton.get_submodule(name.rpartition(".")[0]), Conv1D):
                value = value.t()
            tensors[key] = value.to(task.job.model.store[key].dtype, copy=True)
    return tensors


def _round(
    task: BlockTask,
    block: nn.Module,
    layers: Mapping[str, Layer],
    factors: list[SharedFactor],
    scheme: Scheme | None = None,
) -> Weights:
    """Without `scheme`, each layer is rounded in its own."""
    weights = {name: block.get_parameter(f"{name}.weight").data for name in layers}

    def attempt() -> Weights:
        nearest = {name: task.job.round_to_nearest(weights[name], layer, scheme) for name, layer in layers.items()}
        return {
            name: saturation.clamped(weight, limit) if (limit := task.job.pair_limit(weight)) else weight
            for name, weight in task.job.method.round(weights, nearest, factors).items()
        }

    return task.run("round", attempt)


def _factor_hessians(
    task: BlockTask, stats: BlockStats, group: Group | None, report: BlockReport
) -> list[SharedFactor]:
    """Each Hessian is freed once it is factored. The report names the layers for which that was hard or impossible."""
    layers = task.layers
    stats = BlockStats({site: stats.sites[site] for site in task.sites_within(group) if site in stats.sites})
    for site, inputs in stats.sites.items():
        inputs.restore()
        if inputs.tokens < MIN_TOKENS and site.expert:
            inputs.hessian = None
    shared, shrinkage = [], hessian.shrinkage_for(task.job.scheme, bool(task.job.recipe.smooth))
    for sites in _factoring_batches(stats):
        factors = task.run("round", partial(hessian.factor_all, [stats.sites[site] for site in sites], shrinkage))
        for site, factor in zip(sites, factors, strict=True):
            stats.sites[site].hessian = None
            names = [name for name in site.readers if name in layers]
            if factor is None:
                report.nearest += [layers[name].stored for name in names]
                continue
            shared.append(SharedFactor(factor, names))
            if factor.extra_damping:
                report.damped += [layers[name].stored for name in names]
    return shared


def _factoring_batches(stats: BlockStats) -> Iterator[list[Site]]:
    sizes = {site: inputs.hessian.numel() for site, inputs in stats.sites.items() if inputs.hessian is not None}
    batch: list[Site] = []
    for site, size in sizes.items():
        if batch and sum(map(sizes.__getitem__, batch)) + size > FACTOR_ELEMENTS:
            yield batch
            batch = []
        batch.append(site)
    if batch:
        yield batch
