"""The block loop: read, calibrate, smooth, round, write, let go."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from octavo.errors import OctavoError, VerdictError
from octavo.formats import compressed_tensors
from octavo.methods import rtn, smooth
from octavo.models.model import Model
from octavo.models.store import list_file
from octavo.models.walk import Call, Walker, load_block
from octavo.pipeline.job import Job, Shard, rescaled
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
    return job.model.size(job.model.blocks[index]) * (ROUNDING_COST + (job.calibration.count if job.calibration else 0))


@torch.no_grad()
def write_shards(job: Job, work: Workspace, shards: list[Shard], step: Step) -> None:
    model = job.model
    samples: list[Sample] = []
    for shard in shards:
        tensors = {key: _read(model, key) for key in shard.others}
        for index in shard.blocks:
            step(f"Quantizing block {index + 1} of {len(model.blocks)}", cost(job, index))
            if job.calibration and not samples:
                samples = _start(job.calibration.tokens, model, work, index)
            tensors |= _block(job, index, samples)
        following = shard.blocks[-1] + 1 if shard.blocks else 0
        if samples and following < len(model.blocks):
            work.save(work.activations(following), {str(at): sample.hidden for at, sample in enumerate(samples)})
        work.save(work.model / shard.file, tensors)
        work.drop_activations(but=following)
        del tensors


def _start(tokens: list[list[int]], model: Model, work: Workspace, index: int) -> list[Sample]:
    walker = Walker(model)
    samples = [Sample(*walker.calls(sample)) for sample in tokens]
    if index:
        for stored in list_file(work.activations(index)):
            samples[int(stored.name)].hidden = stored.read()
    return samples


def _block(job: Job, index: int, samples: list[Sample]) -> dict[str, Tensor]:
    """The tensors that are stored for one block."""
    smoothed = _smooth(job, index, samples) if samples else {}
    tensors: dict[str, Tensor] = {}
    for key in job.contents[index]:
        value = smoothed.pop(key) if key in smoothed else _read(job.model, key)
        if layer := job.layers.get(key):
            weight = rtn.quantize(value.T if layer.transposed else value, scheme_of(job.recipe), layer.dtype)
            tensors |= compressed_tensors.tensors(layer.stored, weight, layer.transposed)
        else:
            tensors[key] = value.to(job.model.store[key].dtype)
    return tensors


def _smooth(job: Job, index: int, samples: list[Sample]) -> dict[str, Tensor]:
    """Take the samples through the block, smooth it and prove it unchanged. Gives the tensors that changed."""
    model, name = job.model, job.model.blocks[index]
    block = load_block(model, index)
    for parameter, value in block.named_parameters(name):
        _require_finite(model, model.stored_as[parameter], value)

    witness = Sample(samples[0].hidden, samples[0].calls)
    with smooth.observe(block, job.sites[index]) as sums:
        for sample in samples:
            sample.hidden = sample.through(block, index)
    if not all(_finite(sample.hidden) for sample in samples):
        raise OctavoError(f"The original model overflows in {name}. Check that it gives sound answers unquantized.")
    changed = {parameter.removeprefix(f"{name}."): model.stored(parameter) for parameter in rescaled(job, index)}
    smooth.fold(block, sums, {local: stored.dtype for local, stored in changed.items()})

    expected = samples[0].hidden
    change = float(((witness.through(block, index) - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-30)).max())
    if not change <= PROOF_TOLERANCE:
        raise VerdictError(
            f"Smoothing changed the float output of {name} by {change:.2%}, so this model differs from its family. "
            "Run again with --no-smooth."
        )
    return {stored.name: block.get_parameter(local).data for local, stored in changed.items()}


def _read(model: Model, key: str) -> Tensor:
    value = model.store[key].read()
    # Old checkpoints store attention masks that hold -inf, and that no model reads.
    if not key.endswith("masked_bias"):
        _require_finite(model, key, value)
    return value


def _require_finite(model: Model, key: str, value: Tensor) -> None:
    if not _finite(value):
        raise OctavoError(
            f"{key} in {model.store[key].file} holds NaN or infinite values. Download the model again, or go back to "
            "a checkpoint from before its training diverged."
        )


def _finite(value: Tensor) -> bool:
    # The extremes carry any NaN, and need no mask the size of the tensor.
    checked = value.is_floating_point() and value.numel() and value.dtype.itemsize > 1
    return not checked or all(bound.isfinite() for bound in value.aminmax())
