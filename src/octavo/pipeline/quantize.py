"""`octavo.quantize`: check, work, verify, and only then publish."""

import hashlib
import math
import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from octavo import progress
from octavo.errors import OctavoError, VerdictError, explain
from octavo.kernels import cpu
from octavo.manifest import Manifest, Verification
from octavo.measure import divergence
from octavo.measure.verify import Trial, cost, failure, verify_checkpoint
from octavo.models.source import locate
from octavo.pipeline import blocks, output
from octavo.pipeline.job import Job, Shard, prepare
from octavo.pipeline.workspace import Workspace, check_output, workspace
from octavo.progress import Step, log
from octavo.recipe import Recipe
from octavo.runtime.load import open_checkpoint
from octavo.texts import tokens


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    verify: bool = True,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Quantize `model`, a folder or Hub id, into the folder `out`. Returns the contents of its `octavo.json`.

    Raises `OctavoError` for bad input, and for a result that fails verification. `out` appears only on success.
    """
    recipe = Recipe() if recipe is None else recipe
    if not isinstance(recipe, Recipe):
        raise OctavoError(
            f"The recipe is a {type(recipe).__name__}. Give an octavo.Recipe, such as Recipe(scheme='fp8')."
        )
    cpu.chosen()
    try:
        texts = [path for path, _ in tokens.sources(recipe)] if recipe.calib else []
        source = locate(model)
        target = check_output(
            out, overwrite, source.folder, [*texts, *(source.folder / name for name in source.listed)]
        )
        job = prepare(source, recipe, verify)
        for note in job.notes:
            log.warning("%s", note)
        with workspace(target, _identity(job)) as work:
            try:
                record = _run(job, work)
                work.publish(overwrite)
            finally:
                work.keep_only(shard.file for shard in job.shards)
    except OSError as error:
        raise explain(error) from None
    return record.model_dump(mode="json")


def _run(job: Job, work: Workspace) -> Manifest:
    work.keep_only(shard.file for shard in job.shards)
    shards = blocks.remaining(job, work)
    if len(shards) < len(job.shards):
        log.info(
            "Continuing from %s: %d of %d shards are done.", work.root, len(job.shards) - len(shards), len(job.shards)
        )
    work.require_space(_space(job, shards))

    total = sum(blocks.cost(job, index) for shard in shards for index in shard.blocks)
    total += cost(job.model, job.trial) if job.trial else 0
    with progress.bar(total) as step:
        started = time.perf_counter()
        hashes = blocks.write_shards(job, work, shards, step)
        output.make_loadable(job, work.model)
        seconds = {"quantize": time.perf_counter() - started}
        verification = None
        if job.trial:
            verification = _verify(job, job.trial, work.model, step)
            seconds["verify"] = time.perf_counter() - started - seconds["quantize"]
        step("Writing the card", 0)
        return output.describe(job, work.model, hashes, verification, blocks.expert_report(job, work), seconds)


def _verify(job: Job, trial: Trial, folder: Path, step: Step) -> Verification:
    written = open_checkpoint(locate(folder), job.model.kind)
    result = verify_checkpoint(job.model, written, trial, step)
    found = failure(result)
    if found is None:
        return result

    step("Looking for the worst block", 0)
    errors = divergence.block_errors(job.model, written, trial.samples.tokens)
    worst = max(errors, key=errors.__getitem__)
    harm = f"off by {errors[worst]:.1%}" if math.isfinite(errors[worst]) else "not finite"
    gentler = "" if job.recipe.scheme == "w8a16" else "--scheme w8a16 or "
    raise VerdictError(
        f"Verification failed: {found}. The worst block is {worst}, whose output is {harm}. Try {gentler}--ignore "
        f"{worst}, or add --no-verify to finish the checkpoint as it is."
    )


def _identity(job: Job) -> str:
    """A digest of all that decides the shards, so that only the same job continues from them."""
    weights = sorted({stored.file for stored in job.model.store.values()})
    parts = (
        version("octavo"),
        job.model.source.config,
        [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in weights],
        job.recipe.model_dump(),
        job.calibration and job.calibration.tokens,
        job.shards,
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _space(job: Job, shards: list[Shard]) -> int:
    needed = sum(shard.nbytes for shard in shards) + sum(path.stat().st_size for path in output.copies(job).values())
    if job.calibration and len(shards) > 1:
        # Two sets of float32 activations are on disk while one replaces the other.
        needed += 2 * 4 * job.calibration.count * job.model.skeleton.config.get_text_config().hidden_size
    return needed
