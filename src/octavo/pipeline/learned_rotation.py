"""`--learn-rotation`: fitting R1 to the residual stream of a few calibration samples.

A prepared job has the fixed R1. The learned part is kept in the work folder, so that a resumed run rotates its
remaining blocks exactly as it did the earlier ones.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from octavo.methods import quarot, rotation_fit
from octavo.models.calls import BlockCall
from octavo.models.walker import Walker, load_block, token_mask
from octavo.pipeline.job import Job
from octavo.pipeline.workspace import Workspace
from octavo.util import devices, progress

SAMPLES, LENGTH = 16, 128
# The activations that are kept, over all blocks. They take 268 MB at a width of 4,096.
ROWS = 16_384


def with_learned_r1(job: Job, work: Workspace) -> Job:
    """Rank 0 learns the rotation, and every rank gets it."""
    assert job.r1
    saved = work.world.on_main(partial(_saved_rotation, job, work))
    learned = rotation_fit.LowRankRotation(**{name: torch.tensor(saved[name]).to(job.model.device) for name in saved})
    r1, recipe = replace(job.r1, learned=learned), job.recipe
    model = quarot.rotated(job.original, job.structure, r1, "r2" in recipe.rotate, recipe.seed)
    return replace(job, model=model, r1=r1)


def samples(job: Job) -> list[list[int]]:
    """They are spread evenly over the calibration samples, and so over all sources."""
    assert job.calibration
    tokens = job.calibration.tokens
    count = min(SAMPLES, len(tokens))
    return [tokens[number * len(tokens) // count][:LENGTH] for number in range(count)]


def _saved_rotation(job: Job, work: Workspace) -> dict[str, list[list[float]]]:
    """The matrices are lists, because ranks exchange JSON."""
    if not work.rotation.exists():
        learned = rotation_fit.fit(_block_inputs(job), job.recipe.seed)
        work.save(work.rotation, partial(save_file, {name: part.cpu() for name, part in learned._asdict().items()}))
        devices.empty_cache(job.model.device)
    return {name: part.tolist() for name, part in load_file(work.rotation).items()}


def _block_inputs(job: Job) -> Tensor:
    """Random tokens at each block, with the fixed R1 and at unit length, as a norm without a gain passes them on."""
    model, batch, kept = job.original, samples(job), []
    mask, generator = token_mask(batch, model.device), torch.Generator().manual_seed(job.recipe.seed % 2**63)

    with progress.bar(len(model.blocks)) as step:

        def visit(index: int, call: BlockCall) -> Any:
            assert job.r1
            step("Learning the rotation", 1)
            rows = call.hidden[mask]
            chosen = torch.randperm(len(rows), generator=generator)[: ROWS // len(model.blocks)]
            # The block loop reports a model that overflows, and names the block.
            kept.append(normalize(job.r1(rows[chosen])).nan_to_num())
            return call(load_block(model, index))

        Walker(model).walk(batch, visit)
    return torch.cat(kept)
