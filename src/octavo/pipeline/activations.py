"""The calibration samples on their way through the float model."""

from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy
import torch
from torch import Tensor

from octavo.errors import OctavoError
from octavo.models.model import Model
from octavo.models.walk import Call, Walker
from octavo.texts.tokens import Samples


class Activations:
    """One float32 tensor for each sample. All go to a file, which a later run can continue from, and those that fit
    in `room` bytes stay in memory too."""

    def __init__(self, path: Path, shapes: list[tuple[int, ...]], room: int) -> None:
        self.path, self._shapes, self._room = path, shapes, room
        self._ends = list(accumulate(4 * int(numpy.prod(shape)) for shape in shapes))
        self._held: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, number: int) -> Tensor:
        if number in self._held:
            return self._held[number]
        value = torch.empty(self._shapes[number], dtype=torch.float32)
        with self.path.open("rb") as file:
            file.seek(self._ends[number] - value.nbytes)
            if file.readinto(value.numpy().data) != value.nbytes:
                raise OctavoError(f"{self.path} has been cut short. Delete its folder, and run again.")
        return value

    def __setitem__(self, number: int, value: Tensor) -> None:
        """Samples are set in their order."""
        with self.path.open("ab" if number else "wb") as file:
            file.write(value.contiguous().numpy().data)
        if self._ends[number] <= self._room:
            self._held[number] = value


class Feed:
    """Gives a block its samples one at a time, so that no padding reaches the statistics."""

    def __init__(self, model: Model, samples: Samples, room: int) -> None:
        # Masks and positions depend only on the length, so samples of one length are neighbours and share them.
        order = sorted(range(len(samples.tokens)), key=lambda number: len(samples.tokens[number]))
        self._samples = [(samples.tokens[at], samples.types[at] if samples.types else None) for at in order]
        self.lengths = [len(ids) for ids, _ in self._samples]
        self._walker, self._room = Walker(model), room
        self._width = model.skeleton.config.get_text_config().hidden_size
        by_length = {len(ids): ids for ids, _ in self._samples}
        self._calls = lru_cache(maxsize=48)(lambda length: self._walker.calls(by_length[length])[1])

    def activations(self, path: Path) -> Activations:
        # A block's inputs and its outputs are both alive.
        return Activations(path, [(1, length, self._width) for length in self.lengths], self._room // 2)

    def embed(self, into: Activations) -> None:
        for number, sample in enumerate(self._samples):
            into[number] = self._walker.calls(*sample)[0]

    def call(self, index: int, hidden: Tensor) -> Call:
        return self._calls(hidden.shape[1])[index].on(hidden)
