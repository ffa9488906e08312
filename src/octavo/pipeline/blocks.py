"""The block loop: read, calibrate, smooth, round, write, let go."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from octavo.errors import OctavoError, VerdictError
from octavo.files import read_json_list, sha256, write_json
from octavo.formats import compressed_tensors
from octavo.manifest import Experts
from octavo.methods import rtn, smooth
from octavo.models.experts import Expert
from octavo.models.model import Model
from octavo.models.store import list_file, read_ahead
from octavo.models.walk import Call, Walker, load_block
from octavo.pipeline.job import SHARD_BYTES, Job, Shard, rescaled
from octavo.pipeline.workspace import Workspace
from octavo.progress import Step
from octavo.recipe import scheme_of

# Float32 rounding moves a token's output by about 1e-6 of its length; a wrong fold moves it by 1e-2 or more.
PROOF_TOLERANCE = 2e-4
# Reading and rounding a weight takes about as long as passing this many tokens through it.
ROUNDING_COST = 400


@dataclass
class Sample:
    """A calibration sample on its way through the float model."""

    hidden: Tensor
    calls: list[Call]

    def through(self, block: nn.Module, index: int) -> Tensor:
        call = self.calls[index]
        return block(self.hidden, *call.args, **call.kwargs)


def remaining(job: Job, work: Workspace) -> list[Shard]:
    """The shards from the first that is not written, or that calibration cannot continue after."""
    done = 0
    while done < len(job.shards) and (work.model / job.shards[done].file).exists():
        done += 1
    if job.calibration and done < len(job.shards):
        while (
            done and job.shards[done - 1].blocks and not work.activations(job.shards[done - 1].blocks[-1] + 1).exists()
        ):
            done -= 1
    return job.shards[done:]


def cost(job: Job, index: int) -> float:
    block, tokens = job.model.blocks[index], job.calibration.count if job.calibration else 0
    return job.model.size(block) * ROUNDING_COST + job.model.cost(block) * tokens


@torch.no_grad()
def write_shards(job: Job, work: Workspace, shards: list[Shard], step: Step) -> dict[str, str]:
    """Gives each shard's SHA-256. A shard is written and hashed while the next is made."""
    model = job.model
    samples: list[Sample] = []
    hashes: dict[str, Future[str]] = {}
    with ThreadPoolExecutor(1) as writer:
        for shard in shards:
            tensors = {key: _read(model, key) for key in shard.others}
            for index in shard.blocks:
                step(f"Quantizing block {index + 1} of {len(model.blocks)}", cost(job, index))
                if job.calibration and not samples:
                    samples = _start(job.calibration.tokens, model, work, index)
                if index + 1 < len(model.blocks):
                    read_ahead(model.store[key] for key in job.contents[index + 1])
                tensors |= _block(job, index, samples, work)
            for earlier in hashes.values():
                earlier.result()
            following = shard.blocks[-1] + 1 if shard.blocks else 0
            hidden = {str(at): sample.hidden for at, sample in enumerate(samples) if following < len(model.blocks)}
            hashes[shard.file] = writer.submit(_write, work, shard.file, tensors, following, hidden)
            del tensors, hidden
            # One huge tensor or block is all that memory should hold.
            if shard.nbytes > SHARD_BYTES:
                hashes[shard.file].result()
    return {file: future.result() for file, future in hashes.items()}


def _write(work: Workspace, file: str, tensors: dict[str, Tensor], following: int, hidden: dict[str, Tensor]) -> str:
    # Activations first: a shard on disk then means that calibration can continue after it.
    if hidden:
        work.save(work.activations(following), hidden)
    work.save(work.model / file, tensors)
    tensors.clear()
    work.drop_activations(but=following)
    return sha256(work.model / file)


def _start(tokens: list[list[int]], model: Model, work: Workspace, index: int) -> list[Sample]:
    walker = Walker(model)
    samples = [Sample(*walker.calls(sample)) for sample in tokens]
    if index:
        for stored in list_file(work.activations(index)):
            samples[int(stored.name)].hidden = stored.read()
    return samples


def _block(job: Job, index: int, samples: list[Sample], work: Workspace) -> dict[str, Tensor]:
    """The tensors that are stored for one block."""
    smoothed = _smooth(job, index, samples, work) if samples else {}
    tensors: dict[str, Tensor] = {}
    for key in job.contents[index]:
        if layer := job.layers.get(key):
            value = smoothed.pop(key) if key in smoothed else job.model.store[key].read()
            weight = rtn.quantize(value.T if layer.transposed else value, scheme_of(job.recipe), layer.dtype)
            _require_finite(job.model, key, weight.scales)
            tensors |= compressed_tensors.tensors(layer.stored, weight, layer.transposed)
        elif key in smoothed:
            tensors[key] = smoothed.pop(key).to(job.model.store[key].dtype)
        else:
            tensors[key] = _read(job.model, key)
    return tensors


def _smooth(job: Job, index: int, samples: list[Sample], work: Workspace) -> dict[str, Tensor]:
    """Take the samples through the block, smooth it and prove it unchanged. Gives the tensors that changed."""
    model, name = job.model, job.model.blocks[index]
    block = load_block(model, index)
    for parameter, value in block.named_parameters(name):
        _require_finite(model, model.stored_as[parameter], value)

    witness = Sample(samples[0].hidden, samples[0].calls)
    with smooth.observe(block, job.sites[index]) as seen:
        for sample in samples:
            sample.hidden = sample.through(block, index)
    if not all(_finite(sample.hidden) for sample in samples):
        raise OctavoError(f"The original model overflows in {name}. Check that it gives sound answers unquantized.")
    changed = {parameter.removeprefix(f"{name}."): model.stored_as[parameter] for parameter in rescaled(job, index)}
    smooth.fold(block, seen, {local: model.store[key].dtype for local, key in changed.items()})

    routed = [total.tokens for site, total in seen.items() if isinstance(_parent(block, site.source), Expert)]
    if routed:
        write_json(work.expert_tokens(index), routed)

    expected = samples[0].hidden
    changes = ((witness.through(block, index) - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-30)).flatten()
    # Where a router's choice is a near tie, the last bit can send a token to another expert. That is no fault.
    excused = (len(changes) + 98) // 100 if any(isinstance(module, Expert) for module in block.modules()) else 0
    change = float(changes.sort().values[-1 - excused])
    if not change <= PROOF_TOLERANCE:
        raise VerdictError(
            f"Smoothing changed the float output of {name} by {change:.2%}, so this model differs from its family. "
            "Run again with --no-smooth."
        )
    return {key: block.get_parameter(local).data for local, key in changed.items()}


def _parent(block: nn.Module, name: str) -> nn.Module:
    return block.get_submodule(name.rpartition(".")[0])


def expert_report(job: Job, work: Workspace) -> Experts | None:
    """How calibration reached the experts, from the counts that each block left, in this run or an earlier one."""
    paths = (work.expert_tokens(index) for index in range(len(job.model.blocks)))
    counts = [count for path in paths if path.exists() for count in read_json_list(path)]
    few = sum(count < smooth.MIN_TOKENS for count in counts)
    return Experts(total=len(counts), few_tokens=few, no_tokens=counts.count(0)) if counts else None


def _read(model: Model, key: str) -> Tensor:
    value = model.store[key].read()
    # Old checkpoints store attention masks that hold -inf, and that no model reads.
    if not key.endswith("masked_bias"):
        _require_finite(model, key, value)
    return value


def _require_finite(model: Model, key: str, value: Tensor) -> None:
    if not _finite(value):
        raise OctavoError(
            f"{model.store[key].name} in {model.store[key].file} holds NaN or infinite values. Download the model "
            "again, or go back to a checkpoint from before its training diverged."
        )


def _finite(value: Tensor) -> bool:
    # The extremes carry any NaN, and need no mask the size of the tensor.
    checked = value.is_floating_point() and value.numel() and value.dtype.itemsize > 1
    return not checked or all(bound.isfinite() for bound in value.aminmax())
