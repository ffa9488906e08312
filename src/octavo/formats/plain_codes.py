"""Reading weights that are stored as plain int8 or FP8 codes, with a tensor of scales beside them.

Several formats have that layout, for single layers and for stacks of experts, and differ in what they call the scales.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from octavo.checkpoint.encoded_stacks import QuantizedStack, tile_numbers
from octavo.checkpoint.quant_config import unreadable
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.formats import decoding
from octavo.formats.decoding import contradiction, require
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

# In spite of its name, a code is multiplied by weight_scale_inv. The last two are DeepSeek-V4's and Mistral's names.
_SCALES = "weight_scale_inv", "weight_scale", "scale_inv", "scale", "qscale_weight"
_INPUT_SCALES = "input_scale", "activation_scale", "qscale_act"
_CODE_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8

# For each shape that a tensor of scales may have, the rows and columns of weights that one scale then covers.
Tilings = dict[tuple[int, ...], tuple[int, int]]


def coded(store: Store) -> list[str]:
    """The keys of the weights and the stacks of experts that have one byte to an element."""
    return [
        key
        for key, stored in store.items()
        if stored.dtype in _CODE_DTYPES and (key.endswith(".weight") or (key.endswith("_proj") and is_stack(stored)))
    ]


def is_stack(stored: Stored) -> bool:
    return len(stored.shape) == 3


def read(source: Source, store: Store, key: str, scheme: Scheme) -> None:
    """Replace the codes under `key`, and the tensors that go with them, with one tensor that reads as float."""
    (_read_stack if is_stack(store[key]) else _read_layer)(source, store, key, scheme)


def _take(store: Store, key: str, names: Iterable[str], shapes: decoding.Shapes) -> Stored:
    """Remove and return the tensor that has one of these names beside a weight, or after a stack's own name."""
    candidates = [f"{key.removesuffix('.weight')}{joint}{name}" for name in names for joint in "._"]
    name = next((name for name in candidates if name in store), candidates[0])
    require(store, name, shapes)
    return store.pop(name)


def _scale_names(scheme: Scheme) -> tuple[str, ...]:
    """The usual one comes first, for the error that none is there."""
    return _SCALES if scheme.block_rows else ("weight_scale", *_SCALES)


def _tilings(scheme: Scheme, n: int, k: int) -> Tilings:
    if scheme.group_size:
        tile = scheme.block_rows or 1, scheme.group_size
        rows, columns = math.ceil(n / tile[0]), math.ceil(k / tile[1])
        # ModelOpt has the second shape, or a scalar for a single block.
        return {(rows, columns): tile, (rows, 1, columns, 1): tile} | ({(): tile} if rows == columns == 1 else {})
    per_tensor: Tilings = {(): (n, k), (1,): (n, k), (1, 1): (n, k)}
    per_channel: Tilings = {(n, 1): (1, k), (n,): (1, k)}
    return per_tensor | per_channel if scheme.per_tensor else per_channel | per_tensor


def _read_layer(source: Source, store: Store, key: str, scheme: Scheme) -> None:
    layer, codes = key.removesuffix(".weight"), require(store, key, dtype=code_dtype(scheme))
    transposed = decoding.is_transposed(source, layer)
    n, k = codes.shape[::-1] if transposed else codes.shape
    if scheme.microscaled and k % (scheme.group_size or 1):
        raise contradiction(f"{key} has {k} columns, which groups of {scheme.group_size} do not divide")
    tilings = _tilings(scheme, n, k)
    scales = _take(store, key, _scale_names(scheme), list(tilings))
    rows, columns = tilings[scales.shape]
    input_scale = _take(store, key, _INPUT_SCALES, [(), (1,)]) if scheme.static else None
    factors = decoding.optional(store, f"{layer}.pre_quant_scale", [(k,)])
    scheme = replace(scheme, per_tensor=not scheme.group_size and rows == n, prescaled=factors is not None)

    def weight() -> QuantizedWeight:
        grid = decoding.scales(scales).reshape(math.ceil(n / rows), math.ceil(k / columns))
        return QuantizedWeight(
            codes.read().T.contiguous() if transposed else codes.read(),
            grid.repeat_interleave(rows, 0)[:n],
            scheme,
            input_scale=decoding.positive(input_scale).reshape(1) if input_scale else None,
            input_factors=decoding.finite(factors) if factors else None,
        )

    # Some tools leave an input scale in a layer that has no use for it.
    decoding.merge_layer(source, store, layer, ["weight", "pre_quant_scale", *_INPUT_SCALES], scheme, (n, k), weight)


def _read_stack(source: Source, store: Store, key: str, scheme: Scheme) -> None:
    """An expert's matrix may be [K, N]. That shows only later, when the stack is matched to the model."""
    codes = require(store, key, [store[key].shape], code_dtype(scheme))
    if scheme.asymmetric_weights or scheme.asymmetric_activations:
        raise unreadable(f"stacked experts with zero points ({key})")
    count, rows, columns = codes.shape
    tilings = _tilings(scheme, rows, columns)
    if not scheme.group_size:
        # Transposed experts have their channels in the columns. A square one is taken to be upright.
        tilings = {(1, columns): (rows, 1), (columns,): (rows, 1), (2,): (math.ceil(rows / 2), columns)} | tilings
    by_shape: Tilings = {(count, *shape): tile for shape, tile in reversed(tilings.items())}
    if not scheme.group_size:
        by_shape |= {(): (rows, columns), (1,): (rows, columns)}  # one scale for all the experts
    stored_scales = _take(store, key, _scale_names(scheme), list(by_shape))
    tile = by_shape[stored_scales.shape]
    inputs = _take(store, key, _INPUT_SCALES, [(count,), (count, 1), (1,), ()]) if scheme.static else None

    def scales(number: int) -> Tensor:
        return decoding.scales(_of_expert(stored_scales, number))

    def input_scale(number: int) -> Tensor:
        assert inputs
        return decoding.positive(_of_expert(inputs, number)).reshape(1)

    def decode(number: int) -> Tensor:
        return codes.rows(number, number + 1)[0].float() * scales(number).flatten()[tile_numbers((rows, columns), tile)]

    store[key] = QuantizedStack(
        *(codes.file, key, codes.shape, decoding.float_dtype(source), None),
        decode=decode,
        expert_size=rows * columns,
        scheme=replace(scheme, per_tensor=not scheme.group_size and 1 not in tile),
        codes=codes,
        tile=tile,
        scales=scales,
        input_scale=input_scale if inputs else None,
    )


def _of_expert(stored: Stored, number: int) -> Stored:
    """One expert's part of a tensor. A single value is every expert's."""
    return stored if math.prod(stored.shape) == 1 else stored.part(number)
