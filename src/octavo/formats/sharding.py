"""Dividing a checkpoint's tensors among files."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from octavo.families.layer_names import expert_of
from octavo.formats.layout import Layout

# A shard is built in memory, and then written.
SHARD_BYTES = 256 << 20


@dataclass(frozen=True)
class Part:
    """A whole decoder block. Or else one of its experts, or all of it but the experts."""

    block: int
    keys: tuple[str, ...]
    is_expert: bool = False


# A part of a block, or the key of a tensor that belongs to no block. Neither is ever split between files.
Unit = Part | str


@dataclass(frozen=True)
class Shard:
    file: str
    parts: list[Part]
    others: list[str]  # the tensors that belong to no block
    nbytes: int  # an estimate
    peak_bytes: int  # the most memory that writing it takes

    @property
    def blocks(self) -> list[int]:
        return list(dict.fromkeys(part.block for part in self.parts))


def tensor_bytes(layout: Layout, key: str) -> int:
    """Counts one byte for each quantized value and two for each scale."""
    if not (layer := layout.layers.get(key)):
        return layout.model.store[key].nbytes
    n, k = layer.shape
    return n * (k + 2 * layer.scheme.groups(k))


def unit_sizes(layout: Layout, nbytes: Callable[[Layout, str], int], whole_blocks: bool = False) -> dict[Unit, int]:
    """In the order of writing. The embedding and the head come first, so that a fault in them shows early."""
    placed = {key for keys in layout.block_keys for key in keys} | layout.model.duplicates.keys()
    sizes: dict[Unit, int] = {key: nbytes(layout, key) for key in layout.model.store if key not in placed}
    for index, keys in enumerate(layout.block_keys):
        fits = whole_blocks or sum(nbytes(layout, key) for key in keys) <= SHARD_BYTES
        for part in [Part(index, tuple(keys))] if fits else _by_expert(index, keys):
            sizes[part] = sum(nbytes(layout, key) for key in part.keys)
    return sizes


def _by_expert(index: int, keys: list[str]) -> list[Part]:
    by_expert = defaultdict(list)
    for key in keys:
        by_expert[expert_of(key) or ""].append(key)
    # Ordered by length first, so that expert 10 follows expert 9.
    experts = sorted(by_expert, key=lambda name: (len(name), name))
    return [Part(index, tuple(by_expert[name]), is_expert=bool(name)) for name in experts]


def split(sizes: dict[Unit, int]) -> list[dict[Unit, int]]:
    groups: list[dict[Unit, int]] = [{}]
    for unit, size in sizes.items():
        if groups[-1] and sum(groups[-1].values()) + size > SHARD_BYTES:
            groups.append({})
        groups[-1][unit] = size
    return groups


def shard_of(file: str, sizes: dict[Unit, int], peak_bytes: int) -> Shard:
    parts = [unit for unit in sizes if isinstance(unit, Part)]
    others = [unit for unit in sizes if isinstance(unit, str)]
    return Shard(file, parts, others, sum(sizes.values()), peak_bytes)
