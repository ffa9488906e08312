"""What happens around the block loop: sharing blocks among ranks, prefetching, resuming and saving.

Every block is calibrated on the float model's activations, so none waits for another to be rounded. Ranks therefore
take whole blocks in turn, and form a pipeline: each sample goes on to the next rank as soon as it has left a block.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from octavo.checkpoint.store import Store, read_ahead
from octavo.distributed.relay import Sender
from octavo.distributed.world import World
from octavo.families.layer_names import expert_of
from octavo.models import prefetch
from octavo.pipeline import block_cache, estimate, steps
from octavo.pipeline.activation_store import ActivationStore, SpillStore
from octavo.pipeline.block_cache import BlockResult
from octavo.pipeline.calibration import BlockSamples, SampleFeed
from octavo.pipeline.equivalence import EquivalenceCheck
from octavo.pipeline.job import Job
from octavo.pipeline.replayed_samples import ReplayedSamples, ReplayFeed
from octavo.pipeline.task import BlockTask
from octavo.pipeline.workspace import Workspace, sync
from octavo.util import cgroups, devices
from octavo.util.devices import CPU
from octavo.util.progress import Clock, Step

# A block, and the samples as they enter it.
_Visit = tuple[int, BlockSamples | ReplayedSamples | None]


def own_blocks(world: World, blocks: list[int]) -> list[int]:
    return [index for index in blocks if index % world.size == world.rank]


def for_pipeline(job: Job, ranks_on_machine: int) -> Job:
    """A streamed block has no output until its last expert has run, which stalls all later ranks.

    So a GPU in a pipeline holds its blocks whole, if it and its machine have the memory. The result is the same.
    """
    whole, device = replace(job, whole_blocks=True), job.model.device
    if device == CPU or not job.calibration:
        return job
    host_room = job.recipe.max_memory or cgroups.memory_limit() // ranks_on_machine
    fits = (
        estimate.device_memory(whole) <= 0.9 * devices.free_memory(device) and estimate.host_memory(whole) <= host_room
    )
    return whole if fits else job


class Schedule:
    """Hands out this rank's blocks. While one is worked on, the next is read and the one before is written."""

    def __init__(self, job: Job, work: Workspace, pending: list[int], step: Step, clock: Clock) -> None:
        self._job, self._work, self._pending, self._step, self._clock = job, work, pending, step, clock
        self._own = own_blocks(work.world, pending)
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._prefetched: dict[int, Store] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._reader.shutdown()
        self._writer.shutdown()

    def pending_blocks(self) -> Iterator[BlockTask]:
        if not self._pending:
            return
        job, equivalence = self._job, EquivalenceCheck(self._job)
        if job.r1 and self._own:
            with self._clock("transform"):
                equivalence.check_ends()
        for index, samples in self._visits():
            files = self._scratch, partial(self._save_group, index)
            task = BlockTask(
                _reading_from(job, self._prefetched.pop(index)), index, samples, equivalence, self._clock, *files
            )
            position = f"block {index + 1} of {len(job.model.blocks)}"
            if index in self._own:
                self._step(f"Quantizing {position}", estimate.block_cost(job, index))
                yield task
            else:
                self._step(f"Passing {position}", 0)
                steps.pass_through(task)
                self.save(task, None)
            # The caller still refers to the task, which must not keep this block's tensors alive.
            task.job, task.samples = job, None
        with self._clock("write"):
            self._wait_for_saving()

    def save(self, task: BlockTask, result: BlockResult | None) -> None:
        with self._clock("write"):
            self._wait_for_saving()
            # Now that the previous block is saved, no later run needs that block's inputs.
            self._work.activations(task.index - 1).unlink(missing_ok=True)
            if result:
                outputs = task.samples.outputs if task.samples else None
                self._saving = self._writer.submit(_save, self._work, task.index, result, outputs)

    def _visits(self) -> Iterator[_Visit]:
        """The samples must also pass through the blocks that are already done."""
        job = self._job
        if not job.calibration:
            return ((index, None) for index in self._prefetching(self._own))
        return self._in_pipeline() if self._work.world.size > 1 and not job.replays_samples else self._alone()

    def _alone(self) -> Iterator[_Visit]:
        """This rank takes the samples through every block, those of other ranks included."""
        if not self._own:
            return
        with self._clock("calibrate"):
            samples = self._first_samples()
        for index in self._prefetching(list(range(samples.index, self._own[-1] + 1))):
            yield index, samples
            samples = samples.next(self._work.activations(index + 2))

    def _in_pipeline(self) -> Iterator[_Visit]:
        job, work, world, last = self._job, self._work, self._work.world, self._pending[-1]
        assert job.calibration
        # The inputs of this rank's next block arrive while it holds the inputs and outputs of the current one.
        feed = SampleFeed(job.model, job.calibration, estimate.activation_room(job) * 2 // 3)

        indices = own_blocks(world, list(range(last + 1)))
        if not indices:
            return
        with self._clock("calibrate"):
            first = work.activations(indices[0])
            upcoming = feed.embed(first) if world.is_main else feed.receive(first, world)
        for index in self._prefetching(indices):
            inputs, outputs = upcoming, feed.new_store(self._scratch("outputs"))
            if index + world.size <= last:
                upcoming = feed.receive(work.activations(index + world.size), world, after=inputs)
            if job.expert_groups(index):
                # Later ranks wait for this block's outputs, so streamed experts should come from the system's cache.
                self._reader.submit(read_ahead, [job.original.store[key] for key in job.block_keys[index]])
            yield index, BlockSamples(feed, index, inputs, outputs, Sender(world) if index < last else None)
            inputs.path.unlink(missing_ok=True)

    def _prefetching(self, indices: list[int]) -> Iterator[int]:
        for position, index in enumerate(indices):
            for ahead in indices[position : position + 2]:
                if ahead not in self._prefetched:
                    self._prefetched[ahead] = self._prefetch(ahead)
            yield index

    def _save_group(self, index: int, number: int, result: BlockResult) -> None:
        with self._clock("write"):
            self._wait_for_saving()
            self._saving = self._writer.submit(block_cache.save_group, self._work, index, number, result)

    def _scratch(self, name: str) -> Path:
        return self._work.activations(f"of-{name}")

    def _wait_for_saving(self) -> None:
        if self._saving:
            self._saving.result()

    def _prefetch(self, index: int) -> Store:
        keys, streamed = self._job.block_keys[index], self._job.expert_groups(index)
        return prefetch.start(
            self._job.original, [key for key in keys if not (streamed and expert_of(key))], self._reader
        )

    def _first_samples(self) -> BlockSamples | ReplayedSamples:
        """The samples as an earlier run left them before the first pending block, or else before block 0."""
        job, work, index = self._job, self._work, self._pending[0]
        assert job.calibration
        room = estimate.activation_room(job)
        if job.replays_samples:
            return ReplayFeed(job.model, job.calibration, room, work.activations("stack")).start(
                index, work.activations
            )
        # On a GPU, recomputing activations is faster than writing them to disk.
        feed = SampleFeed(job.model, job.calibration, room, durable=job.model.device == CPU)
        if (saved := block_cache.saved_inputs(work, index)) and saved.stat().st_size == feed.total_bytes:
            inputs = feed.new_store(saved)
        else:
            index, inputs = 0, feed.embed(work.activations(0))
        return BlockSamples(feed, index, inputs, feed.new_store(work.activations(index + 1)))


def _reading_from(job: Job, prefetched: Store) -> Job:
    original = prefetch.with_prefetched(job.original, prefetched)
    model = original if job.model is job.original else prefetch.with_prefetched(job.model, prefetched)
    return replace(job, original=original, model=model)


def _save(work: Workspace, index: int, result: BlockResult, outputs: ActivationStore | SpillStore | None) -> None:
    if outputs is not None and outputs.durable:
        sync(outputs.path)
        result.report.outputs_saved = True
    block_cache.save(work, index, result)
