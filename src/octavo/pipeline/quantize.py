"""`octavo.quantize`: check, work, verify, and only then publish."""

import os
from pathlib import Path
from typing import Any

import torch

from octavo import progress, recipe_file
from octavo.errors import OctavoError, VerdictError, explain
from octavo.kernels import choice
from octavo.manifest import Budget, Manifest, Verification
from octavo.measure import errors, verify
from octavo.models.model import open_model
from octavo.models.source import locate
from octavo.models.store import open_store
from octavo.pipeline import blocks, budget, forecast, needs, output, parts, shards
from octavo.pipeline.job import Job, download, identity, prepare
from octavo.pipeline.workspace import Workspace, check_output, workspace
from octavo.progress import Clock, Step, log
from octavo.recipe import Recipe
from octavo.runtime.load import open_checkpoint
from octavo.texts import sources


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe | str | os.PathLike[str] | None = None,
    *,
    verify: bool | None = None,
    overwrite: bool = False,
    dry_run: bool | None = None,
) -> dict[str, Any]:
    """Quantize `model`, a folder or Hub id, into the folder `out`. Returns the contents of its `octavo.json`.

    `recipe` is a `Recipe` or a recipe's file. The result is verified unless `verify` or that file says not to.
    With `dry_run`, nothing is written, and the forecast is returned.
    Raises `OctavoError` for bad input, and for a result that fails verification. `out` appears only on success.
    """
    try:
        settings = recipe_file.read(recipe) if isinstance(recipe, str | os.PathLike) else {}
        if not isinstance(recipe, Recipe | str | os.PathLike | None):
            raise OctavoError(
                f"The recipe is a {type(recipe).__name__}. Give a path, or an octavo.Recipe(scheme='fp8')."
            )
        recipe = recipe if isinstance(recipe, Recipe) else recipe_file.recipe_of(settings)
        verify = settings.get("verify", True) if verify is None else verify
        dry_run = settings.get("dry_run", False) if dry_run is None else dry_run
        with torch.no_grad():
            return _quantize(model, out, recipe, verify, overwrite, dry_run)
    except OSError as error:
        raise explain(error) from None


def _quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe,
    verified: bool,
    overwrite: bool,
    dry_run: bool,
) -> dict[str, Any]:
    choice.chosen()
    clock = Clock()
    with clock("prepare"):
        texts = [path for text in sources.mix(recipe) for path in text.files] if recipe.calib else []
        source = locate(model)
        inputs = [*texts, *(source.folder / name for name in source.listed)]
        target = check_output(out, overwrite or dry_run, source.folder, inputs)
        job = prepare(source, recipe, verified, forecast.headers if dry_run else download)
    notes = job.notes + output.loader_notes(job) + needs.memory_notes(job)
    for note in notes:
        log.warning("%s", note)
    if dry_run:
        return {**forecast.forecast(job, target, clock), "notes": notes}
    with workspace(target, identity(job)) as work:
        try:
            record = _run(job, work, clock)
            work.publish(overwrite)
        finally:
            work.keep_only(shard.file for shard in job.shards)
    for note in (note for note in record.notes if note not in notes):
        log.warning("%s", note)
    return record.model_dump(mode="json")


def _run(job: Job, work: Workspace, clock: Clock) -> Manifest:
    settled = Budget.model_validate_json(work.budget.read_bytes()) if work.budget.exists() else None
    settled = settled if settled and settled.limit == job.recipe.max_kl else None
    unsettled = job.budget is not None and settled is None
    # Shards that were written for another budget go before the record of it does.
    work.keep_only(shard.file for shard in job.shards if not unsettled)
    if unsettled:
        work.budget.unlink(missing_ok=True)
    indices, unwritten = blocks.remaining(job, work), shards.remaining(job, work)
    count = len(job.model.blocks)
    if done := count - (len(indices) if job.staged else sum(len(shard.blocks) for shard in unwritten)):
        log.info("Continuing from %s: %d of %d blocks are done.", work.root, done, count)
    work.require_space(needs.disk(job) - work.size())

    total = sum(blocks.cost(job, index) for index in indices) + unsettled * budget.cost(job)
    total += sum(shards.cost(job, index) for shard in unwritten for index in shard.blocks)
    total += verify.cost(job.model, job.trial) if job.trial else 0
    with progress.bar(total) as step:
        # What belongs to no block goes first: it is quick, so a fault in it shows early.
        early = [shard for shard in unwritten if not shard.blocks and job.staged]
        hashes = shards.write_shards(job, work, early, step, clock) if early else {}
        if indices:
            blocks.quantize_blocks(job, work, indices, needs.room(job), step, clock)
        if unsettled:
            with clock("budget"):
                settled = budget.settle(job, work, needs.room(job), step)
                work.note(work.budget, settled)
        job = budget.apply(job, settled.moved) if settled else job
        hashes |= shards.write_shards(job, work, shards.remaining(job, work), step, clock)
        with clock("write"):
            output.make_loadable(job, work.model)
        verification = None
        if job.trial:
            with clock("verify"):
                verification = _verify(job, job.trial, work.model, step)
        step("Writing the card", 0)
        history = output.history(job, parts.reports(work, count), settled)
        return output.describe(job, work.model, hashes, clock.seconds, verification=verification, **history)


def _verify(job: Job, trial: verify.Trial, folder: Path, step: Step) -> Verification:
    try:
        source, kind = locate(folder), job.model.kind
        floats = job.recipe.format == "mobilint"
        written = open_model(source, open_store(folder), kind) if floats else open_checkpoint(source, kind)
        result = verify.verify_checkpoint(job.original, written, trial, step)
    except OctavoError as error:
        raise VerdictError(f"Verification failed: the files do not reload. {error}") from None
    found = verify.failure(result)
    if found is None:
        return result

    step("Looking for the worst block", 0)
    block = errors.worst_block(job.model, written, trial.samples.tokens)
    worst, harm = block.name, "not finite" if block.error is None else f"off by {block.error:.1%}"
    raise VerdictError(
        f"Verification failed: {found}. The worst block is {worst}, whose output is {harm}. "
        f"{_remedy(job.recipe, worst)}, or add --no-verify to finish the checkpoint as it is."
    )


def _remedy(recipe: Recipe, worst: str) -> str:
    if recipe.max_kl:
        return "The budget held on the text that the search stopped on, but not on this one. Choose another --max-kl"
    if recipe.static:
        budgeted = " or keep it for the layers that bear it with --max-kl" if recipe.kind == "generator" else ""
        return f"One scale for all tokens suits few small models. Drop --static for the dynamic scheme{budgeted}"
    options = [] if recipe.scheme == "w8a16" else ["--scheme w8a16"]
    options += [] if recipe.kv_cache == "none" else ["--kv-cache none"]
    return f"Try {' or '.join([*options, f'--ignore {worst}'])}"
