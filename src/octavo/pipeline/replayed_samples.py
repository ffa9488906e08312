"""`BlockSamples` for a model whose blocks take or pass on more than hidden states.

Samples go one at a time. A run that is interrupted takes them through the finished blocks again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from octavo.data.tokens import Samples
from octavo.models import replay
from octavo.models.calls import BlockCall, hidden_states
from octavo.models.model import Model
from octavo.models.walker import Walker, load_block
from octavo.pipeline.activation_store import SpillStore
from octavo.pipeline.finite import require_finite_outputs, widened
from octavo.util.progress import log


class ReplayFeed:
    """The samples, as they enter the stack of blocks that is being worked on."""

    def __init__(self, model: Model, samples: Samples, room: int, path: Path) -> None:
        """`room` is how many bytes of activations may stay on the device, and `path` is a file for the rest."""
        self.walker, self.room, self._samples, self._path = Walker(model), room, samples, path
        self.numbers = range(len(samples.tokens))
        self._stack, self.entries = range(0), self.new_store(path)

    def new_store(self, path: Path) -> SpillStore:
        # The stack's inputs, a block's inputs and its outputs are in memory together.
        return SpillStore(path, self.room // 3, self.walker.model.device)

    def start(self, index: int, path_of: Callable[[int], Path]) -> "ReplayedSamples":
        """The samples before the first block of the stack that this block is in."""
        first = self.walker.model.stack_of(index)[0]
        return ReplayedSamples(self, first, self.new_store(path_of(first)), self.new_store(path_of(first + 1)))

    def length(self, number: int) -> int:
        return len(self._samples.tokens[number])

    def entry(self, index: int, number: int) -> BlockCall | None:
        """An earlier stack, such as an encoder, is run again for this."""
        model = self.walker.model
        if index not in self._stack:
            self._stack, self.entries = model.stack_of(index), self.new_store(self._path)
        if number not in self.entries:
            sample = self._samples.subset([number])
            self.entries[number] = self.walker.enter(
                index, sample.tokens, lambda earlier, call: call(load_block(model, earlier)), sample.extra_inputs()
            )
        return self.entries[number]


@dataclass(frozen=True)
class ReplayedSamples:
    """The samples as they enter one block and, after `run`, as they leave it."""

    feed: ReplayFeed
    index: int
    inputs: SpillStore
    outputs: SpillStore
    reached: list[int] = field(default_factory=list)  # the samples that went through the block

    @property
    def lengths(self) -> list[int]:
        return list(map(self.feed.length, self.reached))

    def next(self, outputs_path: Path) -> "ReplayedSamples":
        return ReplayedSamples(self.feed, self.index + 1, self.outputs, self.feed.new_store(outputs_path))

    def input_and_output(self, position: int) -> tuple[BlockCall, Tensor]:
        number = self.reached[position]
        call = self._call(number, self._progress(number))
        assert call
        return call, hidden_states(self.outputs[number].outputs[self.index])

    def run(self, block: nn.Module, name: str, keep: bool = True) -> None:
        bounds: list[Tensor] = []
        self.reached.clear()
        for number in self.feed.numbers:
            progress = self._progress(number)
            if call := self._call(number, progress):
                progress = replay.advance(progress, self.index, call, block)
                bounds = widened(bounds, hidden_states(progress.outputs[self.index]))
                self.reached.append(number)
            if keep:
                self.outputs[number] = progress
        require_finite_outputs(bounds, name)

    def make_room(self, shrink_batches: bool) -> bool:
        """Use less of the device's memory. Returns False if nothing more can be given up."""
        freed = [store.spill() for store in (self.feed.entries, self.inputs, self.outputs)]
        if any(freed):
            self.feed.room = 0
            log.warning("The GPU is full, so the samples now wait on disk.")
        return any(freed)

    def _progress(self, number: int) -> replay.Progress:
        starts_stack = self.index == self.feed.walker.model.stack_of(self.index)[0]
        return replay.Progress() if starts_stack else self.inputs[number]

    def _call(self, number: int, progress: replay.Progress) -> BlockCall | None:
        entry = self.feed.entry(self.index, number)
        return replay.call_of(self.feed.walker, entry, progress, self.index) if entry else None
