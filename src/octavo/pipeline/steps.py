"""The steps of the block loop up to the rounding: load, calibrate, smooth and check."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from torch import Tensor, nn

from octavo.families.layer_names import expert_of
from octavo.methods import smoothquant
from octavo.methods.observers import AddGram, BlockStats, observe, observe_cache
from octavo.models import streaming
from octavo.models.model import Model
from octavo.models.streaming import Group
from octavo.models.walker import load_block
from octavo.pipeline import expert_passes, fast_matmul
from octavo.pipeline.finite import all_finite, extremes, require_finite
from octavo.pipeline.task import BlockTask
from octavo.util import devices


def load(task: BlockTask) -> tuple[nn.Module, Tensor | None]:
    """The block with any rotations applied and, if a transform will change it, the original block's output."""
    job, original_output = task.job, None
    block = task.run("read", partial(_load_finite, task, job.original))
    if task.transformed:
        original_output = task.run("transform", partial(task.equivalence.original_output, block, task.index))
    if job.model is not job.original:
        del block
        block = task.run("transform", partial(_load_finite, task, job.model))
    return block, original_output


def calibrate(task: BlockTask, block: nn.Module) -> BlockStats:
    """One pass collects every statistic, and also gives the next block its inputs."""
    if task.samples is None:
        return BlockStats()
    stats = task.run("calibrate", partial(_run_samples, task, block), batched=True)
    devices.empty_cache(task.job.model.device)
    return stats


def pass_through(task: BlockTask) -> None:
    """Take the samples through a block that is already done, or is another rank's, exactly as `calibrate` would."""
    task.run("calibrate", lambda: _run_samples(task, _load_finite(task, task.job.model), observed=False), batched=True)


def smooth(task: BlockTask, block: nn.Module, stats: BlockStats) -> None:
    job = task.job
    if not job.recipe.smooth:
        return
    with task.clock("transform"):
        # An error budget may leave layers in float. Rounding those to 16 bits again would flip a router's near ties,
        # and so put a floor under the KL that the budget can reach.
        powers_of_two = bool(job.recipe.max_kl and stats.expert_tokens)
        noise = smoothquant.noise_of(job.scheme, job.method.needs_hessians)
        scales = smoothquant.choose_scales(block, stats, noise, powers_of_two)
        dtypes = {name: job.model.store[key].dtype for name, key in task.transformed.items()}
        smoothquant.fold(block, job.sites[task.index], stats, scales, dtypes)


def check_output(task: BlockTask, block: nn.Module, original_output: Tensor | None) -> None:
    if original_output is not None:
        task.run("transform", partial(task.equivalence.check_block, block, task.index, original_output))


def _load_finite(task: BlockTask, model: Model) -> nn.Module:
    block = load_block(model, task.index, whole=not task.expert_groups)
    _require_finite(model, block, model.blocks[task.index])
    streaming.check_when_read(block, partial(_require_finite, model))
    return block


def _require_finite(model: Model, module: nn.Module, prefix: str) -> None:
    stored = {name: value for name, value in module.named_parameters(prefix) if name in model.stored_as}
    # Testing all tensors together waits for a GPU only once.
    if not all_finite([bound for value in stored.values() for bound in extremes(value)]):
        for name, value in stored.items():
            require_finite(model.stored(name), value)


def _run_samples(task: BlockTask, block: nn.Module, observed: bool = True) -> BlockStats:
    assert task.samples
    job, stats = task.job, BlockStats()
    add_gram = _gram_function(task) if job.method.needs_hessians else None

    @contextmanager
    def observing(group: Group | None) -> Iterator[None]:
        sites = task.sites_within(group) if observed else []
        with observe(block, sites, add_gram, peaks=job.recipe.static) as seen:
            yield
        stats.sites |= seen
        if group and add_gram:
            for site, inputs in seen.items():
                inputs.spill(task.scratch(site.observed))

    @contextmanager
    def running(group: Group) -> Iterator[None]:
        with _approximate(task, block, group), observing(group):
            yield

    with ExitStack() as hooks:
        hooks.enter_context(_approximate(task, block, None))
        hooks.enter_context(expert_passes.precomputed(task, block, running))
        hooks.enter_context(observing(None))
        if observed and job.has_kv_scales:
            stats.cache_peaks = hooks.enter_context(observe_cache(block))
        task.samples.run(block, job.model.blocks[task.index])
    # The sites' order decides that of later sums, and so must not depend on whether experts are streamed.
    stats.sites = {site: stats.sites[site] for site in job.sites[task.index] if site in stats.sites}
    return stats


def _approximate(task: BlockTask, block: nn.Module, group: Group | None) -> AbstractContextManager[None]:
    """Hessians and smoothing tolerate an approximate forward pass, but tuning takes the outputs as its target."""
    job, names = task.job, list(task.within(group, task.layers))
    assert job.calibration
    if job.method.tuning:
        return nullcontext()
    if not job.method.needs_hessians:
        if not job.recipe.smooth or job.calibration.count < fast_matmul.MIN_TOKENS:
            return nullcontext()
        names = [name for name in names if not expert_of(name)]  # Each expert sees only a few of the tokens.
    return fast_matmul.approximate_forward(block, names, job.model.device)


def _gram_function(task: BlockTask) -> AddGram:
    def add_gram_timed(hessian: Tensor, rows: Tensor) -> None:
        with task.clock("hessians"):
            fast_matmul.add_gram(hessian, rows)

    # On a GPU it is not timed apart, because reading the clock waits for the device.
    return add_gram_timed if task.job.model.device == devices.CPU else fast_matmul.add_gram_on_gpu
