"""Writing the checkpoint's tensors, a shard at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path, PurePath

from octavo.checkpoint.store import Store, read_ahead
from octavo.checkpoint.views import Quantized
from octavo.formats.format import Item, ItemReader, Items, cache_keys
from octavo.formats.layout import Layer
from octavo.formats.sharding import Part, Shard
from octavo.kernels import dispatch
from octavo.models.cache_hooks import attention_layers, attention_of
from octavo.pipeline import block_cache, estimate
from octavo.pipeline.finite import finite_for_writing, require_finite
from octavo.pipeline.job import Job
from octavo.pipeline.workspace import Workspace
from octavo.util.devices import CPU
from octavo.util.files import sha256
from octavo.util.progress import Clock, Step
from octavo.weight import QuantizedWeight

# `map`, or a pool's.
_Map = Callable[..., Iterator[Item]]


def unwritten(job: Job, work: Workspace) -> list[Shard]:
    return [shard for shard in job.shards if not (work.model / shard.file).exists()]


def write_shards(job: Job, work: Workspace, shards: list[Shard], step: Step, clock: Clock) -> dict[str, str]:
    """Returns each shard's SHA-256. Memory holds one shard. It is flushed and hashed while the next is prepared."""
    following = dict(pairwise(part for shard in shards for part in shard.parts))
    open_block = lru_cache(maxsize=1)(partial(block_cache.open_block, work))

    def read_block(part: Part) -> Items:
        step(f"Writing block {part.block + 1} of {len(job.block_keys)}", estimate.writing_cost(job, [part]))
        if job.uses_block_loop:
            return block_items(job, part, open_block(part.block))
        if part in following:
            read_ahead(job.model.store[key] for key in following[part].keys)
        with clock("round"):
            return block_items(job, part, {}, map_items)

    reader = ItemReader(read_block, lambda key: item(job, key, {}))
    files_of = defaultdict(list)
    for shard in job.shards:
        for index in shard.blocks:
            files_of[index].append(shard.file)
    hashes: dict[str, str] = {}
    finishing: Future[None] | None = None

    def finish(shard: Shard, draft: Path) -> None:
        hashes[shard.file] = sha256(draft)
        work.commit(draft, work.model / shard.file)
        if job.uses_block_loop and not job.budget:  # A run with another budget can start from the same blocks.
            for index in shard.blocks:
                if all((work.model / file).exists() for file in files_of[index]):
                    block_cache.drop_tensors(work, index)

    with clock("write"), ThreadPoolExecutor(1) as finisher, ThreadPoolExecutor(2) as rounders:
        # One tensor is read while another is rounded. A GPU has one queue, and would gain nothing.
        map_items: _Map = rounders.map if job.model.device == CPU and dispatch.threads() > 1 else map
        for number, shard in enumerate(shards):
            # The previous shard's draft may still be there.
            draft = work.draft(f"-{number % 2}{PurePath(shard.file).suffix}")
            job.format.writer.prepare(job.layout, shard, reader)(draft)
            if finishing:
                finishing.result()
            finishing = finisher.submit(finish, shard, draft)
        if finishing:
            finishing.result()
    return hashes


def block_items(job: Job, part: Part, saved: Store, map_items: _Map = map) -> Items:
    """`saved` is what the block loop left of the block, and is empty if that did not run."""
    items = dict(zip(part.keys, map_items(lambda key: item(job, key, saved), part.keys), strict=True))
    if block_cache.CACHE_SCALES in saved and not part.is_expert:
        attention = attention_layers(job.model)[attention_of(job.model, part.block)]
        scales = [scale.clone() for scale in saved[block_cache.CACHE_SCALES].read().split(1)]
        items |= zip(cache_keys(attention), scales, strict=True)
    return items


def item(job: Job, key: str, saved: Store) -> Item:
    """A quantized weight comes from a quantized source or from the block loop, or else is rounded here."""
    stored, layer = saved.get(key) or job.model.store[key], job.layers.get(key)
    if not layer:
        return finite_for_writing(stored)
    if key in job.kept:
        return _kept_weight(job, layer, saved)
    if saved:
        return block_cache.read_weight(saved, layer)
    value = stored.read().T if layer.transposed else stored.read()
    weight = job.round_to_nearest(value.to(job.model.device), layer).to(CPU)
    require_finite(stored, weight.scales)
    return weight


def _kept_weight(job: Job, layer: Layer, saved: Store) -> QuantizedWeight:
    stored = job.model.store[layer.key]
    assert isinstance(stored, Quantized)
    weight = replace(stored.weight().regrouped(layer.scheme.group_size), scheme=layer.scheme)
    now, before = layer.scheme, stored.scheme
    if now.static != before.static or now.asymmetric_activations != before.asymmetric_activations:
        weight = replace(weight, input_scale=block_cache.read_input_scale(saved, layer), input_zero=None)
    # If the scales are cast here instead of by the loader, a conversion's record includes that rounding.
    if job.recipe.dtype and job.format.loaders_cast_scales and not layer.scheme.microscaled:
        return replace(weight, scales=weight.scales.to(stored.dtype))
    return weight
