"""The block loop. Each block is saved as it is finished, so a run that stops continues from the next."""

from concurrent.futures import Future, ThreadPoolExecutor

from octavo.methods.autoround import STEP_TOKENS
from octavo.models.store import read_ahead
from octavo.pipeline import parts
from octavo.pipeline.activations import Activations, Feed
from octavo.pipeline.block import Stream, quantize_block
from octavo.pipeline.job import Job
from octavo.pipeline.parts import Part
from octavo.pipeline.proof import Witness
from octavo.pipeline.workspace import Workspace, sync
from octavo.progress import Clock, Step

# Reading and rounding a weight takes about as long as passing this many tokens through it.
ROUNDING_COST = 400


def remaining(job: Job, work: Workspace) -> range:
    count = len(job.model.blocks) if job.staged else 0
    return range(len(parts.reports(work, count)), count)


def cost(job: Job, index: int) -> float:
    """For the progress bar, in products of a weight and a token."""
    block, tokens = job.model.blocks[index], job.calibration.count if job.calibration else 0
    if job.recipe.steps:
        tokens = 4 * tokens + 4 * job.recipe.steps * STEP_TOKENS
    return job.model.size(block) * ROUNDING_COST + job.model.cost(block) * tokens


def quantize_blocks(job: Job, work: Workspace, indices: range, room: int, step: Step, clock: Clock) -> None:
    """`room` is how many bytes of activations may stay in memory."""
    model = job.model
    with clock("transform"):
        witness = Witness(job)
        if job.r1:
            witness.check_ends()
    feed = Feed(model, job.calibration, room) if job.calibration else None
    inputs = feed.activations(work.activations(indices[0])) if feed else None
    if feed and inputs and indices[0] == 0:
        with clock("calibrate"):
            feed.embed(inputs)

    saving: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for index in indices:
            step(f"Quantizing block {index + 1} of {len(model.blocks)}", cost(job, index))
            if index + 1 < len(model.blocks):
                read_ahead(model.store[key] for key in job.contents[index + 1])
            stream = (
                Stream(feed, index, inputs, feed.activations(work.activations(index + 1))) if feed and inputs else None
            )
            part = quantize_block(job, index, stream, witness, clock)
            inputs = stream.outputs if stream else None
            with clock("write"):
                if saving:
                    saving.result()
                saving = writer.submit(_save, work, index, part, inputs)
            del part, stream
        with clock("write"):
            if saving:
                saving.result()
    work.activations(indices[-1] + 1).unlink(missing_ok=True)


def _save(work: Workspace, index: int, part: Part, outputs: Activations | None) -> None:
    if outputs:
        sync(outputs.path)
    work.save(work.part(index), part.tensors)
    part.tensors.clear()
    # The report goes last: once it is there, so is all that the next block needs.
    work.note(work.report(index), part.report)
    work.activations(index).unlink(missing_ok=True)
