"""Tensors in memory that comes straight from the system, and goes back to it when they are freed."""

import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor

# Pages take no memory until they are used, so the unused end of a chunk costs at most one huge page.
_CHUNK_BYTES = 256 << 20
_CACHE_LINE = 64


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(_mapping(math.prod(shape) * dtype.itemsize), dtype=dtype).view(*shape)


def release_freed() -> None:
    """glibc keeps the gaps that torch's aligned tensors leave in its heap, and seldom reuses them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _mapping(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


class _Arena:
    """Hands out consecutive parts of large chunks. A chunk is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._chunk: mmap.mmap | bytes = b""
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = math.ceil(count * dtype.itemsize / _CACHE_LINE) * _CACHE_LINE
        if self._used + size > len(self._chunk):
            self._chunk, self._used = _mapping(max(size, _CHUNK_BYTES)), 0
            with suppress(AttributeError, OSError):  # Only Linux has it, and not in every build.
                self._chunk.madvise(mmap.MADV_HUGEPAGE)
        start, self._used = self._used, self._used + size
        return torch.frombuffer(self._chunk, dtype=dtype, count=count, offset=start).view(*shape)


_ARENA: ContextVar[_Arena | None] = ContextVar("arena", default=None)


@contextmanager
def huge_pages() -> Iterator[None]:
    """For weights that will be freed together. Decoding reads them up to a third faster from huge pages."""
    token = _ARENA.set(_Arena())
    try:
        yield
    finally:
        _ARENA.reset(token)


def empty_weight(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Outside `huge_pages`, this is an ordinary tensor."""
    arena = _ARENA.get()
    return arena.empty(shape, dtype) if arena else torch.empty(*shape, dtype=dtype)
