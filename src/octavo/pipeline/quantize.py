"""`octavo.quantize`: prepare the job, do the work, verify the result, and only then publish it."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from octavo import recipe_file
from octavo.checkpoint import in_memory
from octavo.checkpoint.fingerprint import fingerprint
from octavo.checkpoint.source import Source
from octavo.data import given_samples, sources
from octavo.display import checkpoints
from octavo.display.result import Result
from octavo.distributed.launch import launched
from octavo.distributed.rendezvous import join_world
from octavo.distributed.world import World
from octavo.errors import OctavoError, SourceError, from_os_error
from octavo.evaluation import generation, quality
from octavo.formats.opening import download
from octavo.kernels import dispatch
from octavo.manifest import Budget, Manifest
from octavo.pipeline import (
    block_cache,
    budget,
    coverage,
    estimate,
    learned_rotation,
    loop,
    output,
    report,
    schedule,
    self_calibration,
    writing,
)
from octavo.pipeline.destination import check_output
from octavo.pipeline.dry_run import forecast, synthetic_weights
from octavo.pipeline.job import Job, identity
from octavo.pipeline.prepare import prepare
from octavo.pipeline.verify import require_sound
from octavo.pipeline.workspace import Workspace, workspace
from octavo.recipe import Recipe
from octavo.util import devices, progress
from octavo.util.progress import Clock, log


def quantize(
    model: str | os.PathLike[str] | torch.nn.Module,
    out: str | os.PathLike[str],
    recipe: Recipe | str | os.PathLike[str] | None = None,
    *,
    verify: bool | None = None,
    overwrite: bool = False,
    dry_run: bool | None = None,
    device: str | torch.device | None = None,
    distributed: bool = False,
    base: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    calib: Iterable[Any] | None = None,
) -> dict[str, Any]:
    """Quantize `model` into the folder `out`. Returns the contents of its `octavo.json`.

    `model` is a folder, a Hub id, or a transformers or PEFT model, which is left unchanged. An adapter is merged into
    `base`, which its config names by default. `tokenizer`, an object, a folder or a Hub id, replaces the model's own.
    `calib` is calibration data in memory: a list of strings, chats or records, or a `datasets.Dataset`.
    `recipe` is a `Recipe` or a recipe's file. The result is verified unless `verify` or that file says not to.
    With `dry_run`, nothing is written, and an estimate of the time, memory and disk is returned.
    `device` is auto (the default), cpu or cuda[:N]. With `distributed`, every rank that torchrun started must make this
    call, and they share the work; if one of them fails, the others' processes end.
    Raises `OctavoError` for bad input, and for a result that fails verification. `out` appears only on success.
    """
    if not isinstance(recipe, Recipe | str | os.PathLike | None):
        raise OctavoError(f"The recipe is a {type(recipe).__name__}. Give a path, or an octavo.Recipe(scheme='fp8').")
    try:
        settings = recipe_file.read(recipe) if isinstance(recipe, str | os.PathLike) else {}
        recipe = recipe if isinstance(recipe, Recipe) else recipe_file.recipe_of(settings)
        verify = settings.get("verify", True) if verify is None else verify
        dry_run = settings.get("dry_run", False) if dry_run is None else dry_run
        launch = launched() if distributed else None
        local_ranks = (launch.local_rank, launch.local_world_size) if launch else ()
        device = devices.choose(settings.get("device", "auto") if device is None else device, *local_ranks)
        base = settings.get("base") if base is None else base
        tokenizer = settings.get("tokenizer") if tokenizer is None else tokenizer
        dispatch.cpu_kernel()  # A wrong OCTAVO_KERNEL is refused before any download.
        with torch.no_grad(), join_world(launch, device) as world, devices.using(device), ExitStack() as stack:
            if calib is not None:
                file = stack.enter_context(given_samples.as_file(calib, recipe.seed))
                recipe = recipe.model_copy(update={"calib": (*recipe.calib, file)})
            clock = Clock(partial(devices.synchronize, device))
            with clock("prepare"):
                text_files = [path for text in sources.mix(recipe) for path in text.files] if recipe.calib else []
                near = None if in_memory.is_name(model) else check_output(out, overwrite or dry_run, None, text_files)
                near = near and next(folder for folder in near.parents if folder.exists())
                source = stack.enter_context(in_memory.opened(model, base, tokenizer, near))
                target = check_output(out, overwrite or dry_run, source, text_files)
            record = _quantize(source, target, recipe, verify, overwrite, dry_run, device, world, clock)
            return Result(record, checkpoints.print_estimate if dry_run else partial(checkpoints.print_quantized, out))
    except OSError as error:
        raise from_os_error(error) from None


def _quantize(
    source: Source,
    target: Path,
    recipe: Recipe,
    verify: bool,
    overwrite: bool,
    dry_run: bool,
    device: torch.device,
    world: World,
    clock: Clock,
) -> dict[str, Any]:
    with clock("prepare"):
        job = prepare(source, recipe, verify, synthetic_weights if dry_run else download, device)
        if not dry_run:
            job = replace(job, fingerprint=fingerprint(job.original.source))
        if world.size > 1:
            job = schedule.for_pipeline(job, world.local_size)
        _require_same_job(job, world)
        hardware = _describe_devices(device, world)

    notes = job.notes + report.loader_notes(job) + estimate.memory_notes(job)
    planned = coverage.measure(job, job.recipe)
    if world.is_main:
        log.info("Device: %s", hardware)
        # What may be a reason to stop a long run is said before it starts.
        skips = [f"Skipping {skip.transform}: {skip.reason}." for skip in job.skipped if not skip.layers]
        for note in filter(None, [*notes, *skips, planned.warning]):
            log.warning("%s", note)
    if dry_run:
        plan = {"coverage": planned.model_dump(), "skipped": list(map(asdict, job.skipped)), "notes": notes}
        return world.on_main(lambda: forecast(job, target, clock) | plan)

    if (inputs := job.calibration) and job.model.is_seq2seq:
        log.info("Generating the outputs that the decoder is calibrated on.")
        with clock("calibrate"):
            outputs = world.on_main(lambda: generation.with_outputs(job.original, inputs, lambda *_: None).tokens)
        job = replace(job, calibration=replace(inputs, tokens=outputs))

    identity_at_start = identity(job)
    with workspace(target, identity_at_start, job.shards, world) as work:
        if record := _run(job, work, clock, hardware):
            if identity(job) != identity_at_start:
                raise SourceError(f"{source.name} changed during the run. Let its training finish, and run again.")
            work.publish(overwrite)
    for note in record.notes if record else []:
        if note not in notes:
            log.warning("%s", note)
    return world.all_gather(record.model_dump(mode="json") if record else {})[0]


def _require_same_job(job: Job, world: World) -> None:
    identities = world.all_gather(identity(job, portable=True)) if world.size > 1 else []
    for rank, other in enumerate(identities):
        if other != identities[0]:
            raise OctavoError(
                f"Rank {rank} has another model, recipe, text or version of Octavo, torch or transformers than rank 0. "
                "Give every machine the same command and packages."
            )


def _describe_devices(device: torch.device, world: World) -> str:
    counts = Counter(world.all_gather(devices.describe(device)))
    return ", ".join(f"{count} x {name}" if count > 1 else name for name, count in counts.items())


def _run(job: Job, work: Workspace, clock: Clock, hardware: str) -> Manifest | None:
    """Only rank 0 searches under the budget, verifies and writes the report, so only it returns a manifest."""
    world = work.world
    if job.prompter:
        with clock("generate"):
            job = self_calibration.with_own_text(job, work)
    if job.recipe.learn_rotation:
        with clock("learn"):
            job = learned_rotation.with_learned_r1(job, work)
    pending, unwritten, must_search = world.on_main(partial(_remaining_work, job, work))
    shards = [shard for shard in job.shards if shard.file in unwritten]
    # Shards without blocks are written before the block loop: that is quick, and a fault in them then shows early.
    early = [shard for shard in shards if not shard.blocks and job.uses_block_loop]
    late = [shard for shard in shards if shard not in early]
    early, late = (world.share(group, lambda shard: shard.nbytes) for group in (early, late))

    total = sum(estimate.block_cost(job, index) for index in schedule.own_blocks(world, pending))
    total += sum(estimate.writing_cost(job, shard.parts) for shard in late)
    total += budget.cost(job) if must_search else 0
    total += quality.cost(job.model, 1, job.eval_set.samples) if job.eval_set else 0

    with progress.bar(total, world.is_main) as step:
        hashes = writing.write_shards(job, work, early, step, clock) if early else {}
        loop.quantize_blocks(schedule.Schedule(job, work, pending, step, clock))
        with clock("write"):
            world.barrier()
            work.drop_all_activations()

        outcome = None
        if job.budget:
            with clock("budget"):
                if world.is_main and must_search:
                    work.save_record(work.budget, budget.search(job, work, step))
                outcome = Budget.model_validate_json(world.on_main(partial(work.budget.read_text, "utf-8")))
            job = budget.apply(job, outcome.moved)

        hashes |= writing.write_shards(job, work, late, step, clock)
        with clock("write"):
            hashes = {file: digest for share in world.all_gather(hashes) for file, digest in share.items()}
            if not world.is_main:
                return None
            output.make_loadable(job, work.model)

        verification = None
        if job.eval_set:
            with clock("verify"):
                verification = require_sound(job, job.eval_set, work.model, outcome, step)

        step("Writing the card", 0)
        reports = list(filter(None, (block_cache.read_report(work, index) for index in range(len(job.block_keys)))))
        fields = report.quantization_fields(job, reports)
        fields |= {"budget": outcome, "verification": verification, "device": hardware}
        fields["notes"] += budget.notes(outcome) if outcome else []
        return report.write_report(job, work.model, hashes, clock.seconds, **fields)


def _remaining_work(job: Job, work: Workspace) -> tuple[list[int], list[str], bool]:
    """The blocks to quantize, the shards to write, and whether the budget's search has to run."""
    earlier = Budget.model_validate_json(work.budget.read_bytes()) if work.budget.exists() else None
    must_search = job.budget is not None and (earlier is None or earlier.limit != job.recipe.max_kl)
    if must_search:
        # Shards that were written for another budget are deleted before the record of that budget is.
        work.keep_only([])
        work.budget.unlink(missing_ok=True)

    count, shards = len(job.model.blocks), writing.unwritten(job, work)
    unwritten_blocks = {index for shard in shards for index in shard.blocks}
    pending = block_cache.pending(work, count, unwritten_blocks) if job.uses_block_loop else []
    if done := count - len(pending if job.uses_block_loop else unwritten_blocks):
        log.info("Continuing from %s: %d of %d blocks are done.", work.root, done, count)
    work.require_space(estimate.disk(job, work.world.size))
    return pending, [shard.file for shard in shards], must_search
