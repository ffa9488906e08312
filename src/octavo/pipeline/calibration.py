"""Taking the calibration samples block by block through a float model whose blocks pass on only hidden states."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from octavo.data.tokens import Samples
from octavo.distributed.world import World
from octavo.models.calls import BlockCall
from octavo.models.model import Model
from octavo.models.walker import Walker
from octavo.pipeline.activation_store import ActivationStore, IncomingStore
from octavo.pipeline.finite import require_finite_outputs, widened
from octavo.util.devices import CPU
from octavo.util.progress import log

# A GPU takes samples of equal length together, up to this many tokens. A CPU is as fast on one sample at a time.
GPU_BATCH_TOKENS = 16_384
# Beside a GPU, this much of a block's inputs from another rank waits in the host's memory, and the rest on disk.
GPU_INCOMING_BYTES = 4 << 30


class SampleFeed:
    """The samples, in batches of equal length, so that no padding reaches the statistics."""

    def __init__(self, model: Model, samples: Samples, room: int, durable: bool = False) -> None:
        """`room` is how many bytes of activations may stay on the device."""
        order = sorted(range(len(samples.tokens)), key=lambda number: len(samples.tokens[number]))
        self._samples = samples.subset(order)
        self._tokens = self._samples.tokens
        self._walker, self._device, self._durable = Walker(model), model.device, durable
        self.lengths = list(map(len, self._tokens))
        self._shapes: list[tuple[int, ...]] = [(1, length, model.hidden_size) for length in self.lengths]
        self.room = room
        self.batch_tokens = 1 if model.device == CPU else GPU_BATCH_TOKENS
        self.total_bytes = 4 * samples.count * model.hidden_size  # of the activations at one block
        # Masks and positions depend only on the length. Making them waits for a GPU, so there all are kept.
        by_length = {len(ids): ids for ids in self._tokens}
        cached = lru_cache(maxsize=48 if model.device == CPU else None)
        self._calls = cached(lambda length: self._walker.calls(by_length[length])[1])

    def new_store(self, path: Path) -> ActivationStore:
        # A block's inputs and its outputs are in memory together.
        return ActivationStore(path, self._shapes, self.room // 2, self._device, self._durable)

    def embed(self, path: Path) -> ActivationStore:
        """The inputs of the first block."""
        store = self.new_store(path)
        for number, ids in enumerate(self._tokens):
            store[number], _ = self._walker.calls(ids, self._samples.subset([number]).extra_inputs())
        return store

    def receive(self, path: Path, world: World, after: ActivationStore | None = None) -> ActivationStore:
        """The inputs of a block, as the previous rank sends them once it has sent those of `after`."""
        room = self.room // 2 if self._device == CPU else GPU_INCOMING_BYTES
        return IncomingStore(path, self._shapes, room, self._device, world, after)

    def batches(self) -> Iterator[list[int]]:
        for length, group in groupby(range(len(self.lengths)), self.lengths.__getitem__):
            numbers, count = list(group), max(1, self.batch_tokens // length)
            yield from (numbers[start : start + count] for start in range(0, len(numbers), count))

    def shrink_batches(self) -> bool:
        """Halve the largest batch. Returns False if every batch is already a single sample."""
        sizes = [len(batch) * self.lengths[batch[0]] for batch in self.batches() if len(batch) > 1]
        self.batch_tokens = max(sizes, default=2) // 2
        return bool(sizes)

    def call(self, index: int, hidden: Tensor) -> BlockCall:
        return self._calls(hidden.shape[1])[index].with_hidden(hidden)


@dataclass(frozen=True)
class BlockSamples:
    """The samples as they enter one block and, after `run`, as they leave it."""

    feed: SampleFeed
    index: int
    inputs: ActivationStore
    outputs: ActivationStore
    send: Callable[[int, Tensor], None] | None = None  # gives an output to the rank that has the next block

    @property
    def lengths(self) -> list[int]:
        return self.feed.lengths

    def next(self, outputs_path: Path) -> "BlockSamples":
        return BlockSamples(self.feed, self.index + 1, self.outputs, self.feed.new_store(outputs_path))

    def call(self, *numbers: int) -> BlockCall:
        samples = [self.inputs[number] for number in numbers]
        return self.feed.call(self.index, torch.cat(samples) if len(samples) > 1 else samples[0])

    def input_and_output(self, number: int) -> tuple[BlockCall, Tensor]:
        return self.call(number), self.outputs[number]

    def run(self, block: nn.Module, name: str, keep: bool = True) -> None:
        """Without `keep`, the pass is only for the block's hooks."""
        bounds: list[Tensor] = []
        for numbers in self.feed.batches():
            output = self.call(*numbers)(block)
            bounds = widened(bounds, output)
            for number, sample in zip(numbers, output.split(1), strict=True) if keep else ():
                self.outputs[number] = sample
                if self.send:
                    self.send(number, sample)
        require_finite_outputs(bounds, name)

    def make_room(self, shrink_batches: bool) -> bool:
        """Use less of the device's memory. Returns False if nothing more can be given up."""
        if shrink_batches and self.feed.shrink_batches():
            log.warning("The GPU is full, so batches now have at most %d tokens.", self.feed.batch_tokens)
            return True
        freed = [self.inputs.spill(), self.outputs.spill()]
        if any(freed):
            self.feed.room = 0
            log.warning("The GPU is full, so the samples now wait on disk.")
        return any(freed)
