"""Stored tensors that are transformed as they are read. A view's `dtype` is the one that it will be written in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from octavo.checkpoint.store import Store, Stored
from octavo.scheme import Scheme
from octavo.util.devices import CPU
from octavo.weight import QuantizedWeight

# A `Computed` tensor is made this many elements at a time, which bounds its float32 intermediates to 16 MiB.
_COMPUTED_ELEMENTS = 1 << 22


def stored_fields(stored: Stored) -> list[Any]:
    """The fields that every `Stored` has, as the first arguments for a view of it."""
    return [getattr(stored, field.name) for field in fields(Stored)]


@dataclass(frozen=True, kw_only=True)
class Transformed(Stored):
    """A stored tensor with a function applied to it. It reads as float32, on the device that the function runs on."""

    change: Callable[[Tensor], Tensor]
    origin: Stored
    by_row: bool  # each row is changed on its own, so that it can be read in parts
    device: torch.device

    def read(self) -> Tensor:
        return self._changed(self.origin.read())

    def rows(self, start: int, stop: int) -> Tensor:
        return self._changed(self.origin.rows(start, stop)) if self.by_row else self.read()[start:stop]

    def take(self, rows: list[int]) -> Tensor:
        return self._changed(self.origin.take(rows)) if self.by_row else self.read()[rows]

    def _changed(self, value: Tensor) -> Tensor:
        return self.change(value.to(self.device, non_blocking=True).float())

    def written(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype)
        step = 2048 if self.by_row else len(out)
        for start in range(0, len(out), step):
            out[start : start + step] = self.rows(start, start + step)
        return out


def transformed_view(
    stored: Stored, change: Callable[[Tensor], Tensor], by_row: bool, device: torch.device = CPU
) -> Transformed:
    return Transformed(*stored_fields(stored), change=change, origin=stored, by_row=by_row, device=device)


@dataclass(frozen=True, kw_only=True)
class Recast(Stored):
    """Is written in a new dtype but reads in the stored one, so that a weight is not rounded before it is quantized."""

    origin: Stored

    def _read(self, spans: list[tuple[int, int]]) -> Tensor:
        return self.origin._read(spans)


@dataclass(frozen=True, kw_only=True)
class Rearranged(Stored):
    """Values of other tensors in another order, such as one expert's gate from a transposed stack."""

    arrange: Callable[..., Tensor]
    origins: list[Stored]

    def read(self) -> Tensor:
        return self.arrange(*(origin.read() for origin in self.origins)).contiguous()

    def _read(self, spans: list[tuple[int, int]]) -> Tensor:
        values = self.read().flatten()
        return torch.cat([values[start:stop] for start, stop in spans])


def rearranged_view(
    stored: Stored, shape: tuple[int, ...], arrange: Callable[..., Tensor], origins: list[Stored]
) -> Rearranged:
    """It has the name, file and dtype of `stored`."""
    return Rearranged(*stored_fields(replace(stored, shape=shape)), arrange=arrange, origins=origins)


Rows = range | list[int]  # along a tensor's first axis


def read_rows(stored: Stored, rows: Rows) -> Tensor:
    return stored.rows(rows.start, rows.stop) if isinstance(rows, range) else stored.take(rows)


@dataclass(frozen=True, kw_only=True)
class Computed(Stored):
    """A tensor whose rows are computed on request, and are rounded to its dtype as if they had been stored."""

    compute: Callable[[Rows], Tensor]
    width: int  # of a row of the whole tensor, even in a view of a part of it

    def _read(self, spans: list[tuple[int, int]]) -> Tensor:
        spans = [(self.first + start, self.first + stop) for start, stop in spans]
        if len(spans) != 1:  # These are single rows.
            return self.compute([start // self.width for start, _ in spans]).to(self.dtype).flatten()
        [(start, stop)], step = spans, max(1, _COMPUTED_ELEMENTS // self.width)
        rows = range(start // self.width, math.ceil(stop / self.width))
        values = torch.empty(len(rows), self.width, dtype=self.dtype)
        for done in range(0, len(rows), step):
            values[done : done + step] = self.compute(rows[done : done + step]).reshape(-1, self.width)
        return values.flatten()[start % self.width :][: stop - start]


def computed_view(stored: Stored, compute: Callable[[Rows], Tensor]) -> Computed:
    """It has the name, file, shape and dtype of `stored`."""
    return Computed(*stored_fields(replace(stored, first=0)), compute=compute, width=math.prod(stored.shape[1:]))


@dataclass(frozen=True, kw_only=True)
class Quantized(Stored):
    """A quantized layer's tensors, in any format, as the one float weight that they stand for."""

    scheme: Scheme
    weight: Callable[[], QuantizedWeight]
    transposed: bool = False  # the model holds it as [K, N]

    def read(self) -> Tensor:
        values = _decoded(self.weight())
        return values.T.contiguous() if self.transposed else values

    def rows(self, start: int, stop: int) -> Tensor:
        return self.read()[start:stop] if self.transposed else _decoded(_cached_weight(self.weight), slice(start, stop))

    def take(self, rows: list[int]) -> Tensor:
        return _decoded(_cached_weight(self.weight), rows)


def _decoded(weight: QuantizedWeight, rows: slice | list[int] = slice(None)) -> Tensor:
    values = weight.dequantize(rows)
    return values if weight.input_factors is None else values.mul_(weight.input_factors.float())


@lru_cache(maxsize=1)
def _cached_weight(weight: Callable[[], QuantizedWeight]) -> QuantizedWeight:
    """An embedding or a head is read many times, a few rows at a time."""
    return weight()


def recast(store: Store, usual: torch.dtype, dtype: torch.dtype) -> Store:
    """The store with its `usual` and 16-bit tensors as `dtype`. A 16-bit model's few float32 tensors stay float32."""
    result = dict(store)
    for key, stored in store.items():
        if stored.dtype != dtype and stored.dtype in (usual, torch.float16, torch.bfloat16):
            view = (
                stored if isinstance(stored, Quantized | Transformed) else Recast(*stored_fields(stored), origin=stored)
            )
            result[key] = replace(view, dtype=dtype)
    return result
