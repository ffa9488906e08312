"""`--calib self`: calibrating on text that the model writes itself.

A prepared job holds placeholders of the right length. They are replaced once the work folder is open, and the text is
kept there, so that a resumed run has the same samples even on another device.
"""

import gc
import math
from dataclasses import replace
from functools import partial

from pydantic import RootModel

from octavo.checkpoint.source import Source
from octavo.data import tokens
from octavo.errors import OctavoError
from octavo.models.model import Model
from octavo.pipeline import estimate, sampling
from octavo.pipeline.job import Job
from octavo.pipeline.workspace import Workspace
from octavo.recipe import Kind, Recipe
from octavo.runtime.load import available_memory
from octavo.util import devices, progress
from octavo.util.files import format_size
from octavo.util.progress import log, pluralize

_Written = RootModel[list[list[int]]]


def obstacle(model: Model, recipe: Recipe) -> str | None:
    """Why the model cannot write its own calibration text on its device, or None if it can. It reads no weights."""
    if model.tensors_only:
        return f"Octavo cannot run {model.source.name}"
    if reason := kind_obstacle(model.source, model.kind, model.is_seq2seq):
        return reason
    needed, on_cpu = estimate.sampling_bytes(model), model.device == devices.CPU
    holding = f"holding the whole model in 8 bits takes about {format_size(needed)}"
    if on_cpu and recipe.max_memory and needed > recipe.max_memory:
        return f"{holding}, which is over --max-memory"
    if needed > (available := available_memory(model.device)):
        return f"{holding}, and {devices.describe(model.device)} has {format_size(available)}"
    return None


def kind_obstacle(source: Source, kind: Kind, has_encoder: bool) -> str | None:
    """The part of `obstacle` that is known before any download."""
    if kind != "generator":
        return f"the kind of {source.name} is {kind}, and only a generator writes text"
    return f"{source.name} writes only from an encoder's input" if has_encoder else None


def refuse(reason: str | None) -> None:
    if reason:
        raise OctavoError(
            f"--calib self cannot be used: {reason}. Give --calib data of your own, or drop it for the built-in data."
        )


def with_own_text(job: Job, work: Workspace) -> Job:
    """Rank 0 writes the text, and every rank gets it."""
    assert job.calibration
    written = work.world.on_main(partial(_write, job, work))
    gc.collect()  # The 8-bit copy has reference cycles.
    devices.empty_cache(job.model.device)
    return replace(job, calibration=tokens.with_written(job.calibration, written))


def _write(job: Job, work: Workspace) -> list[list[int]]:
    assert job.calibration and job.prompter
    count, length = tokens.unwritten(job.calibration), job.prompter.length
    written = _Written.model_validate_json(work.own_text.read_bytes()).root if work.own_text.exists() else []
    if len(written) == count:
        return written
    log.info("The model is writing %s of %d tokens to calibrate on.", pluralize(count - len(written), "sample"), length)
    size = math.ceil(count / math.ceil(count / sampling.batch_size(job.original, length)))
    with progress.bar((count - len(written)) * length) as step:
        step("Rounding a copy of the model", 0)
        sampler = sampling.Sampler(job.original, job.prompter)
        for start in range(len(written), count, size):
            written += sampler.write(range(start, min(start + size, count)), step)
            work.save_record(work.own_text, _Written(written))
    return written
