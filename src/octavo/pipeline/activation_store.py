"""Activations that may be larger than the device's memory."""

import io
import math
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from octavo.distributed.relay import Receiver
from octavo.distributed.world import World
from octavo.errors import OctavoError
from octavo.models.calls import map_tensors, tensors_in
from octavo.util.devices import CPU


class ActivationStore:
    """One float32 tensor for each shape. Those that fit in `room` bytes stay on the device, and the rest go to a file.

    If it is `durable`, all of them also go to the file, from which a later run can continue.
    """

    def __init__(
        self, path: Path, shapes: list[tuple[int, ...]], room: int, device: torch.device = CPU, durable: bool = False
    ) -> None:
        self.path, self.durable, self._shapes, self._room, self._device = path, durable, shapes, room, device
        self._ends = list(accumulate(4 * math.prod(shape) for shape in shapes))
        self._in_memory: dict[int, Tensor] = {}

    def __getitem__(self, number: int) -> Tensor:
        if number in self._in_memory:
            return self._in_memory[number].to(self._device, non_blocking=True)
        value = torch.empty(self._shapes[number], dtype=torch.float32)
        with self.path.open("rb") as file:
            file.seek(self._ends[number] - value.nbytes)
            if file.readinto(value.numpy().data) != value.nbytes:
                raise OctavoError(f"{self.path} has been cut short. Delete its folder, and run again.")
        return value.to(self._device, non_blocking=True)

    def __setitem__(self, number: int, value: Tensor) -> None:
        if self._ends[number] <= self._room:
            self._in_memory[number] = value
        if self.durable or number not in self._in_memory:
            self._write(number, value)

    def spill(self) -> bool:
        """Move everything to the file, from now on. Returns whether that freed any memory."""
        values, self._in_memory, self._room = self._in_memory, {}, 0
        for number, value in values.items():
            self._write(number, value)
        return bool(values)

    def _write(self, number: int, value: Tensor) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self._ends[number] - value.nbytes)
            file.write(value.contiguous().cpu().numpy().data)


class IncomingStore(ActivationStore):
    """Its tensors come from the previous rank, and reading one waits for it. `room` is in the host's memory."""

    def __init__(
        self, path: Path, shapes: list[tuple[int, ...]], room: int, device: torch.device, world: World, after: object
    ) -> None:
        """If `after` is such a store too, its tensors come first."""
        super().__init__(path, shapes, room, device)
        earlier = after._receiver if isinstance(after, IncomingStore) else None
        self._receiver: Receiver = Receiver(world, shapes, self.__setitem__, earlier)

    def __getitem__(self, number: int) -> Tensor:
        self._receiver.wait_for(number)
        return super().__getitem__(number)

    def spill(self) -> bool:
        return False


class RowFile:
    """Float32 matrices in a file, of which single rows can be read and added to."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._device = path, device
        self._places: list[tuple[int, tuple[int, ...]]] = []  # each matrix's first byte and shape
        path.write_bytes(b"")

    def append(self, value: Tensor) -> None:
        with self._path.open("ab") as file:
            self._places.append((file.tell(), tuple(value.shape)))
            file.write(value.contiguous().cpu().numpy().data)

    def read(self, number: int, rows: Tensor | None = None) -> Tensor:
        matrix = self._mapped(number)
        return (matrix.clone() if rows is None else matrix[rows.cpu()]).to(self._device)

    def add(self, number: int, rows: Tensor, values: Tensor) -> None:
        self._mapped(number).index_add_(0, rows.cpu(), values.cpu())

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def _mapped(self, number: int) -> Tensor:
        """Mapped pages count as resident, so each mapping ends with the tensor that is returned."""
        offset, shape = self._places[number]
        return torch.from_numpy(numpy.memmap(self._path, numpy.float32, "r+", offset, shape))


class SpillStore:
    """Like `ActivationStore`, for values that nest tensors of any shape. No later run can continue from its file."""

    durable = False

    def __init__(self, path: Path, room: int, device: torch.device = CPU) -> None:
        self.path, self._room, self._device = path, room, device
        # A value in the file keeps its structure here, with empty tensors in the places of its own.
        self._values: dict[int, Any] = {}
        self._spans: dict[int, tuple[int, int]] = {}
        self._bytes_in_memory: dict[int, int] = {}
        self.delete()

    def __contains__(self, number: int) -> bool:
        return number in self._values

    def __getitem__(self, number: int) -> Any:
        if number not in self._spans:
            return self._values[number]
        with self.path.open("rb") as file:
            file.seek(self._spans[number][0])
            tensors = iter(torch.load(io.BytesIO(file.read(self._spans[number][1])), weights_only=True))
        return map_tensors(lambda _: _moved(next(tensors), self._device), self._values[number])

    def __setitem__(self, number: int, value: Any) -> None:
        tensors = tensors_in(value)
        self._bytes_in_memory[number] = sum(tensor.nbytes for tensor in tensors if not tensor.is_meta)
        if sum(self._bytes_in_memory.values()) <= self._room:
            self._values[number] = value
            self._spans.pop(number, None)
            return
        del self._bytes_in_memory[number]
        buffer = io.BytesIO()
        torch.save([_moved(tensor, CPU).clone() for tensor in tensors], buffer)
        with self.path.open("ab") as file:
            self._spans[number] = file.tell(), file.write(buffer.getbuffer())
        self._values[number] = map_tensors(lambda _: torch.empty(0), value)

    def spill(self) -> bool:
        """Move everything to the file, from now on. Returns whether that freed any memory."""
        held, self._room = [number for number, size in self._bytes_in_memory.items() if size], 0
        for number in held:
            self[number] = self._values[number]
        return bool(held)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.is_meta else tensor.to(device)
