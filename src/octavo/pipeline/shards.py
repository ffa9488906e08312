"""Writing the checkpoint's tensors, a shard at a time."""

from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from octavo.files import sha256
from octavo.formats import compressed_tensors
from octavo.methods import rtn
from octavo.models.cache import attention_layers
from octavo.models.families import ATTENTION
from octavo.models.store import Store, Stored, read_ahead
from octavo.pipeline import parts
from octavo.pipeline.blocks import ROUNDING_COST
from octavo.pipeline.finite import require_finite
from octavo.pipeline.job import SHARD_BYTES, Job, Shard
from octavo.pipeline.workspace import Workspace
from octavo.progress import Clock, Step


def remaining(job: Job, work: Workspace) -> list[Shard]:
    return [shard for shard in job.shards if not (work.model / shard.file).exists()]


def cost(job: Job, index: int) -> float:
    return job.model.size(job.model.blocks[index]) * ROUNDING_COST / (4 if job.staged else 1)


def write_shards(job: Job, work: Workspace, shards: list[Shard], step: Step, clock: Clock) -> dict[str, str]:
    """Gives each shard's SHA-256. A shard is written and hashed while the next is made."""
    model = job.model
    hashes: dict[str, Future[str]] = {}
    with clock("write"), ThreadPoolExecutor(1) as writer:
        for shard in shards:
            tensors = {key: _copy(model.store[key]) for key in shard.others}
            for index in shard.blocks:
                doing = "Writing" if job.staged else "Quantizing"
                step(f"{doing} block {index + 1} of {len(model.blocks)}", cost(job, index))
                if not job.staged and index + 1 < len(model.blocks):
                    read_ahead(model.store[key] for key in job.contents[index + 1])
                with clock("write" if job.staged else "round"):
                    tensors |= block_tensors(job, index, parts.open_part(work, index) if job.staged else {})
            for earlier in hashes.values():
                earlier.result()
            hashes[shard.file] = writer.submit(_write, job, work, shard, tensors)
            del tensors
            # One huge tensor or block is all that memory should hold.
            if shard.nbytes > SHARD_BYTES:
                hashes[shard.file].result()
    return {file: future.result() for file, future in hashes.items()}


def _write(job: Job, work: Workspace, shard: Shard, tensors: dict[str, Tensor]) -> str:
    work.save(work.model / shard.file, tensors)
    tensors.clear()
    # Another budget can start from the same blocks.
    for index in [] if job.budget else shard.blocks:
        work.part(index).unlink(missing_ok=True)
    return sha256(work.model / shard.file)


def block_tensors(job: Job, index: int, part: Store) -> dict[str, Tensor]:
    """What is stored for one block: from its part or, for plain rounding, from the source."""
    tensors: dict[str, Tensor] = {}
    for key in job.contents[index]:
        stored, layer = part.get(key) or job.model.store[key], job.layers.get(key)
        if not layer:
            tensors[key] = _copy(stored)
            continue
        if part:
            weight = parts.weight(part, layer)
        else:
            value = stored.read().T if layer.transposed else stored.read()
            weight = rtn.quantize(value, layer.scheme, layer.dtype, search=job.recipe.scales == "mse")
            require_finite(stored, weight.scales)
        tensors |= compressed_tensors.tensors(layer.stored, weight, layer.transposed)
    if parts.CACHE in part:
        attention = attention_layers(job.model)[f"{job.model.blocks[index]}.{ATTENTION}"]
        tensors |= compressed_tensors.cache_tensors(attention, part[parts.CACHE].read())
    return tensors


def _copy(stored: Stored) -> Tensor:
    return require_finite(stored, stored.written())
