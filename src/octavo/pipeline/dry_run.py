"""`--dry-run`: the time, memory and disk that a job will take.

Time is measured. One block of each shape goes through the real code on this machine, with synthetic weights and a few
of the samples, and each stage is then scaled to the whole job. So no weight is read or downloaded.
"""

import math
import shutil
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from octavo.checkpoint import quant_config
from octavo.checkpoint.source import Source, fetch
from octavo.checkpoint.store import Store, Stored, hub_store, open_store
from octavo.checkpoint.views import stored_fields
from octavo.data.tokens import Samples, unwritten
from octavo.evaluation import batching, divergence, floor, quality
from octavo.evaluation.scoring import QUANTIZED_COST
from octavo.formats.format import ItemReader
from octavo.formats.layout import Layer
from octavo.formats.opening import download
from octavo.methods import rotation_fit
from octavo.models.calls import BlockCall
from octavo.models.model import SCALES, Model, weight_paths
from octavo.models.probe import random_block
from octavo.models.walker import Walker, load_block
from octavo.pipeline import budget, estimate, learned_rotation, sampling, writing
from octavo.pipeline.calibration import BlockSamples, SampleFeed
from octavo.pipeline.equivalence import EquivalenceCheck
from octavo.pipeline.job import Job
from octavo.pipeline.loop import quantize_block
from octavo.pipeline.replayed_samples import ReplayedSamples, ReplayFeed
from octavo.pipeline.task import BlockTask
from octavo.pipeline.workspace import sync
from octavo.runtime.modules import linear_for
from octavo.util import cgroups, devices
from octavo.util.files import sha256
from octavo.util.progress import Clock, log

# How many calibration tokens, tuning steps, parts of a block and written bytes are timed.
PROBE_TOKENS, PROBE_STEPS, PROBE_PARTS, PROBE_BYTES = 4096, 14, 8, 32 << 20


def synthetic_weights(source: Source) -> tuple[Source, Store]:
    """Stands in for the download: only the headers are read, and every tensor reads as noise."""
    if source.parts:
        return source, synthetic_weights(source.parts.weights)[1]
    if quant_config.is_gguf(source):
        return download(source)  # Its tensors are listed within the file.
    source = fetch(source, weights=False)
    store = hub_store(source) if source.revision else open_store(source.folder)
    return source, {key: _Synthetic(*stored_fields(stored)) for key, stored in store.items()}


def forecast(job: Job, target: Path, clock: Clock) -> dict[str, Any]:
    device, memory, installed = job.model.device, estimate.host_memory(job), cgroups.memory_limit()
    fits, device_memory, free_device_memory = memory < installed, None, None
    if device != devices.CPU:
        device_memory, free_device_memory = estimate.device_memory(job), devices.free_memory(device)
        fits &= device_memory <= free_device_memory
    seconds = None
    # Timing a block that does not fit would run out of memory, as the job itself would.
    if fits:
        log.info("Timing one block of each shape.")
        with tempfile.TemporaryDirectory() as scratch:
            by_stage = clock.seconds | _job_seconds(job, Path(scratch))
        seconds = {stage: round(taken, 2) for stage, taken in by_stage.items() if taken}
    return {
        "dry_run": True,
        "recipe": job.recipe.model_dump(mode="json"),
        "calibration": [text.model_dump() for text in job.calibration.sources] if job.calibration else [],
        "kept_codes": bool(job.kept),
        "seconds": seconds,
        "total_seconds": round(sum(seconds.values()), 2) if seconds else None,
        "memory_bytes": memory,
        "installed_memory_bytes": installed,
        "device": devices.describe(device),
        "device_memory_bytes": device_memory,
        "free_device_memory_bytes": free_device_memory,
        "disk_bytes": estimate.disk(job),
        "free_disk_bytes": shutil.disk_usage(next(folder for folder in target.parents if folder.exists())).free,
        "source_bytes": _source_bytes(job.original),
        "output_bytes": estimate.output_bytes(job),
    }


def _source_bytes(model: Model) -> int:
    if not model.format:
        return sum(stored.nbytes for stored in model.store.values())
    # A quantized model's tensors have the sizes that they decode to.
    remote = {model.source.folder / name: file.size for name, file in model.source.remote.items()}
    return sum(remote.get(path) or path.stat().st_size for path in weight_paths(model))


def _job_seconds(job: Job, scratch: Path) -> dict[str, float]:
    shapes = [tuple((job.model.store[key].shape, key in job.layers) for key in keys) for keys in job.block_keys]
    # The first block of each shape, and the number of blocks that it stands for.
    probes = {shapes.index(shape): count for shape, count in Counter(shapes).items()}
    seconds: dict[str, float] = defaultdict(float)
    for index, count in probes.items():
        if job.model.device != devices.CPU:
            _block_seconds(job, index, scratch)  # A GPU compiles or loads each kernel on its first use.
        for stage, taken in _block_seconds(job, index, scratch).items():
            seconds[stage] += count * taken
    # The block loop writes the codes a second time, but does not hash them.
    writes = 1.5 if job.uses_block_loop else 1
    seconds["write"] += writes * estimate.output_bytes(job) * _seconds_per_written_byte(scratch)
    if job.prompter:
        seconds["generate"] = _sampling_seconds(job, probes)
    if job.recipe.learn_rotation:
        seconds["learn"] = _learning_seconds(job, probes)
    if job.eval_set:
        seconds["verify"] = _scoring_seconds(job, job.eval_set.samples, probes)
    if job.budget:
        samples = job.eval_set.samples if job.eval_set else job.budget.stopping
        scoring = seconds["verify"] or _scoring_seconds(job, samples, probes)
        seconds["budget"] = scoring * budget.cost(job) / quality.cost(job.model, 1, samples)
    return seconds


def _block_seconds(job: Job, index: int, scratch: Path) -> dict[str, float]:
    clock = Clock(partial(devices.synchronize, job.model.device))
    if not job.uses_block_loop:
        return {"round": _rounding_seconds(job, index, clock)}

    samples, factors = None, {}
    if job.calibration:
        reaching = (
            _by_images(job.calibration)[-1] if job.model.blocks[index] in job.model.vision_blocks else job.calibration
        )
        few = _few_samples(reaching)
        samples = _samples_at(job, few, index, scratch)
        factors = dict.fromkeys(("calibrate", "hessians", "score"), reaching.count / few.count)
    if job.recipe.steps:
        steps = min(job.recipe.steps, PROBE_STEPS)
        factors["tune"] = job.recipe.steps / steps
        job = replace(job, recipe=job.recipe.model_copy(update={"steps": steps}))
    quantize_block(BlockTask(job, index, samples, EquivalenceCheck(job), clock, scratch.joinpath, lambda *_: None))
    return {stage: taken * factors.get(stage, 1) for stage, taken in clock.seconds.items()}


def _rounding_seconds(job: Job, index: int, clock: Clock) -> float:
    """Where a block is written expert by expert, a few of them stand for all."""
    parts = [part for shard in job.shards for part in shard.parts if part.block == index]
    timed = parts[:PROBE_PARTS]
    with clock("round"):
        for part in timed:
            items = writing.block_items(job, part, {})
            reader = ItemReader({part: items}.__getitem__, items.__getitem__)
            job.format.writer.prepare(job.layout, replace(job.shards[0], parts=[part], others=[]), reader)
    return clock.seconds["round"] * estimate.writing_cost(job, parts) / estimate.writing_cost(job, timed)


def _samples_at(job: Job, few: Samples, index: int, scratch: Path) -> BlockSamples | ReplayedSamples:
    model, room = job.model, estimate.DEFAULT_ACTIVATION_ROOM
    if not job.replays_samples:
        feed = SampleFeed(model, few, room, durable=model.device == devices.CPU)
        samples = BlockSamples(feed, index, feed.embed(scratch / "inputs"), feed.new_store(scratch / "outputs"))
        samples.call(0)(load_block(model, index))  # The first product of each shape includes its set-up.
        return samples
    # The block may need what earlier ones pass on, which their probes give at little cost.
    replayed = ReplayFeed(model, few, room, scratch / "stack").start(index, lambda block: scratch / str(block))
    for name in model.blocks[replayed.index : index]:
        replayed.run(random_block(model.skeleton.get_submodule(name)).to(model.device), name)
        replayed = replayed.next(scratch / name)
    return replayed


def _by_images(samples: Samples) -> list[Samples]:
    """Those without images and those with them, where there are any."""
    numbers = sorted(range(len(samples.tokens)), key=samples.has_images)
    return [samples.subset(group) for _, group in groupby(numbers, samples.has_images)]


def _few_samples(samples: Samples) -> Samples:
    """They are spread evenly from the shortest to the longest."""
    ordered = sorted(range(len(samples.tokens)), key=lambda number: len(samples.tokens[number]))
    count = min(len(ordered), math.ceil(PROBE_TOKENS * len(ordered) / samples.count))
    return samples.subset(ordered[(2 * number + 1) * len(ordered) // (2 * count)] for number in range(count))


def _seconds_per_written_byte(scratch: Path) -> float:
    clock = Clock()
    with clock("write"):
        save_file({"probe": torch.ones(PROBE_BYTES, dtype=torch.int8)}, scratch / "shard")
        sync(scratch / "shard")
        sha256(scratch / "shard")
    return clock.seconds["write"] / PROBE_BYTES


def _sampling_seconds(job: Job, probes: dict[int, int]) -> float:
    """One step of decoding is timed in parts. The head is taken to be as fast per weight as the blocks."""
    assert job.calibration and job.prompter
    model, clock = sampling.rounded_copy(job.original), Clock(partial(devices.synchronize, job.model.device))
    count, length = unwritten(job.calibration), job.prompter.length
    rows, outputs = min(count, sampling.batch_size(model, length)), []

    def visit(index: int, call: BlockCall) -> Any:
        if index in probes:
            with clock(f"round {index}"):
                block = load_block(model, index, whole=True)
            outputs.append(call(block))  # The first product of each shape includes its set-up.
            with clock(f"step {index}"):
                call(block)
        return outputs[-1]

    Walker(model).walk([[number % model.vocab_size] for number in range(rows)], visit)
    rounding, step = (
        sum(blocks * clock.seconds.get(f"{stage} {index}", 0) for index, blocks in probes.items())
        for stage in ("round", "step")
    )
    head_share = model.parameter_count(model.head or "") / sum(map(model.active_parameters, model.blocks))
    logits, cache = (torch.ones(size, device=model.device) for size in ((rows, model.vocab_size), [PROBE_BYTES // 4]))
    with clock("draw"):
        sampling.draw(logits, [0.5] * rows)
    with clock("cache"):
        cache.dot(cache)
    # Attention reads half the final cache on average, and transformers passes over the logits as often as we do.
    reading = clock.seconds["cache"] * rows * length / 2 * sampling.cache_bytes_per_token(model) / PROBE_BYTES
    return rounding + (step * (1 + head_share) + 2 * clock.seconds["draw"] + reading) * length * count / rows


def _learning_seconds(job: Job, probes: dict[int, int]) -> float:
    model, clock, outputs = job.original, Clock(partial(devices.synchronize, job.model.device)), []

    def visit(index: int, call: BlockCall) -> Any:
        if index in probes:
            with clock(str(index)):
                outputs.append(call(load_block(model, index)))
        return outputs[-1]

    Walker(model).walk(learned_rotation.samples(job), visit)
    rows = torch.eye(rotation_fit.STEP_ROWS, model.hidden_size, device=model.device)
    rotation_fit.fit(rows, 0, 1)  # The first use of an optimizer imports much of torch.
    with clock("fit"):
        rotation_fit.fit(rows, 0, PROBE_STEPS)
    walking = sum(count * clock.seconds.get(str(index), 0) for index, count in probes.items())
    return walking + clock.seconds["fit"] * rotation_fit.STEPS / PROBE_STEPS


def _scoring_seconds(job: Job, samples: Samples, probes: dict[int, int]) -> float:
    batches = [(group, batching.first(group, job.model.device)) for group in _by_images(samples)]
    return sum(_batch_seconds(job, batch, probes) * group.count / batch.count for group, batch in batches)


def _batch_seconds(job: Job, samples: Samples, probes: dict[int, int]) -> float:
    model, clock = job.original, Clock(partial(devices.synchronize, job.model.device))

    def rounded(layer: Layer, original: nn.Module) -> nn.Module:
        value = model.store[layer.key].read().to(model.device)
        return linear_for(job.round_to_nearest(value.T if layer.transposed else value, layer), original)

    quantized = replace(model, substitutes={layer.module: partial(rounded, layer) for layer in job.layers.values()})
    outputs = []

    def visit(index: int, call: BlockCall) -> Any:
        if index in probes:
            with clock(str(index)):
                call(load_block(quantized, index))
                outputs.append(call(load_block(model, index)))
        return outputs[-1]

    walker = Walker(model)
    features = walker.walk(samples.tokens, visit, samples.extra_inputs())
    seconds = sum(count * clock.seconds.get(str(index), 0) for index, count in probes.items())
    if model.kind == "generator":
        rows = features.flatten(0, 1)[: divergence.rows_at_once(model)]
        with clock("head"):
            divergence.compare([walker, walker], [rows, rows], lambda *_: None)
        seconds += clock.seconds["head"] * samples.count / len(rows)
    if floor.applies_to(model):
        # The floor is not timed, but scaled from the original's share of the blocks' time and of the head's.
        head = clock.seconds["head"] * samples.count / len(rows)
        seconds += floor.rate(model) * ((seconds - head) / (1 + QUANTIZED_COST) + head / 2)
    return seconds


@dataclass(frozen=True)
class _Synthetic(Stored):
    readable: ClassVar[bool] = False  # A format's reader must not take sizes or indices from noise.

    def _read(self, spans: list[tuple[int, int]]) -> Tensor:
        count, noise = sum(stop - start for start, stop in spans), _noise(self.dtype)
        if SCALES.search(self.name) or self.name.endswith((".scale", "_scales")):
            return torch.full([count], 119 if self.dtype == torch.uint8 else 2**-8).to(self.dtype)  # 2⁻⁸ either way
        values = noise[:count].repeat(math.ceil(count / len(noise)))[:count]
        return values + 1 if len(self.shape) == 1 else values  # A norm's gains are near one.


@cache
def _noise(dtype: torch.dtype) -> Tensor:
    # The length is prime, so that a weight's rows do not repeat.
    values = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    is_code = dtype.itemsize == 1 or not dtype.is_floating_point
    return (values * (5 if is_code else 0.02)).to(dtype)
