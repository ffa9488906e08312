"""Stacks of experts that are stored quantized. They read as the float stacks that they stand for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from octavo.checkpoint.store import Stored
from octavo.checkpoint.views import Quantized
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

# Takes one expert's part of a stack, and returns one of its layers as [N, K]. It only moves elements.
Select = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class EncodedStack(Stored):
    """[experts, rows, columns], decoded an expert at a time."""

    decode: Callable[[int], Tensor]
    expert_size: int  # in elements

    def _read(self, spans: list[tuple[int, int]]) -> Tensor:
        parts, size = [], self.expert_size
        for start, stop in ((self.first + start, self.first + stop) for start, stop in spans):
            for number in range(start // size, math.ceil(stop / size)):
                parts.append(self.decode(number).flatten()[max(0, start - number * size) : stop - number * size])
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).float()


@dataclass(frozen=True, kw_only=True)
class QuantizedStack(EncodedStack):
    """One in 8 bits, whose experts' layers can keep their codes."""

    scheme: Scheme
    codes: Stored
    tile: tuple[int, int]  # the rows and columns of an expert's stored matrix that share a scale
    scales: Callable[[int], Tensor]  # an expert's, one for each tile
    input_scale: Callable[[int], Tensor] | None


def tile_numbers(shape: tuple[int, ...], tile: tuple[int, int]) -> Tensor:
    """For each element of a matrix, the position of its scale in the flattened grid."""
    rows, columns = (torch.arange(size, dtype=torch.int32) // side for size, side in zip(shape, tile, strict=True))
    return rows[:, None] * math.ceil(shape[1] / tile[1]) + columns


def expert_layers(stack: QuantizedStack, select: Select) -> list[Stored] | None:
    """One layer of every expert, each as a `Quantized`. None if their scales do not follow channels or blocks."""
    tiles = select(tile_numbers(stack.shape[1:], stack.tile)[None])
    (n, k), scheme = tiles.shape, stack.scheme
    # Where a tile holds rows of both the gate and the up layer, each of them gets blocks with fewer rows.
    rows, columns = _run_length(tiles[:, 0]), _run_length(tiles[0])
    if scheme.group_size and columns != min(k, scheme.group_size):
        return None
    if not scheme.group_size and columns != k:
        return None
    if scheme.block_rows and rows != min(n, scheme.block_rows):
        scheme = replace(scheme, block_rows=rows)
    positions = tiles[:, ::columns].long()

    def weight(number: int) -> QuantizedWeight:
        codes = select(stack.codes.rows(number, number + 1).view(torch.int8)).contiguous().view(stack.codes.dtype)
        input_scale = stack.input_scale(number) if stack.input_scale else None
        return QuantizedWeight(codes, stack.scales(number).flatten()[positions], scheme, input_scale)

    return [
        Quantized(stack.file, stack.name, (n, k), stack.dtype, None, scheme=scheme, weight=partial(weight, number))
        for number in range(stack.shape[0])
    ]


def _run_length(values: Tensor) -> int:
    """The longest runs of equal values that these divide into. The last run may be shorter."""
    starts = (values.diff() != 0).nonzero().flatten() + 1
    return math.gcd(*starts.tolist()) or len(values)
