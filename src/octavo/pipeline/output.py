"""The files that turn shards into a checkpoint: config, index, side files, manifest and card."""

import shutil
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

from octavo import manifest
from octavo.errors import some
from octavo.files import sha256, write_json
from octavo.formats import compressed_tensors
from octavo.manifest import MANIFEST, Budget, Experts, Manifest, Rounding, Tensors, Verification
from octavo.measure import card
from octavo.methods.observe import MIN_TOKENS
from octavo.models.source import side_files
from octavo.models.store import Changed, list_file
from octavo.pipeline.job import Job, transformed
from octavo.pipeline.loaders import float_layers, ignore_list, targets, transformers_fault
from octavo.pipeline.parts import Report


def copies(job: Job) -> dict[str, Path]:
    """The source's files that are copied byte for byte, by their names in the output."""
    source = job.model.source
    found = {name: source.folder / name for name in side_files(source.listed) if name not in ("config.json", MANIFEST)}
    # Any letter case, because some file systems would take readme.md for our card.
    return {card.SOURCE_CARD if name.lower() == card.CARD.lower() else name: path for name, path in found.items()}


def make_loadable(job: Job, folder: Path) -> None:
    for name, path in copies(job).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    if len(job.shards) > 1:
        written = [stored for shard in job.shards for stored in list_file(folder / shard.file)]
        index = {
            "metadata": {"total_size": sum(stored.nbytes for stored in written)},
            "weight_map": {stored.name: stored.file.name for stored in written},
        }
        write_json(folder / "model.safetensors.index.json", index)
    # Edited as JSON: transformers 5 would rename keys such as rope_theta, which version 4 then misses in silence.
    config, chosen = deepcopy(job.model.source.config), list(job.layers.values())
    config["quantization_config"] = compressed_tensors.config(
        targets(job.model, chosen), ignore_list(job.model, chosen), cache=job.recipe.kv_cache != "none"
    )
    if job.r1 and job.model.skeleton.config.tie_word_embeddings:
        for part in config, config.get("text_config", {}):
            part["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)


def loader_notes(job: Job) -> list[str]:
    fault = transformers_fault(job.model, list(job.layers.values()))
    return [f"Do not load this checkpoint with transformers: {fault}. Use vLLM or octavo.load."] if fault else []


def _account(job: Job) -> Tensors:
    """What became of each tensor of the source."""
    model = job.model
    changed = [key for index in range(len(model.blocks)) for key in transformed(job, index).values()]
    changed += [key for key, stored in model.store.items() if isinstance(stored, Changed)]
    listed = {*changed, *job.layers, *model.duplicates}
    groups = {
        "quantized": list(job.layers),
        "rescaled": [key for key in changed if key not in job.layers],
        "copied": [key for key in model.store if key not in listed],
    }
    # Under the source's names, where all the experts of a stack have one.
    named = {fate: list(dict.fromkeys(model.store[key].name for key in keys)) for fate, keys in groups.items()}
    # Untying writes the second side of a tie anew.
    named["rescaled"] += [key for key in job.original.duplicates if key not in model.duplicates]
    return Tensors(**named, tied=model.duplicates)


def _experts(reports: list[Report]) -> Experts | None:
    counts = [count for report in reports for count in report.expert_tokens]
    few = sum(count < MIN_TOKENS for count in counts)
    return Experts(total=len(counts), few_tokens=few, no_tokens=counts.count(0)) if counts else None


def _rounding(job: Job, reports: list[Report]) -> tuple[Rounding | None, list[str]]:
    if job.recipe.method == "rtn":
        return None, []
    damped, nearest = ([name for report in reports for name in getattr(report, key)] for key in ("damped", "nearest"))
    losses = {block: report.losses for block, report in zip(job.model.blocks, reports, strict=True) if report.losses}
    notes = [f"These layers needed more damping than usual: {some(damped)}."] if damped else []
    if nearest:
        notes.append(f"GPTQ could not factor the Hessian of these layers, so it rounded to nearest: {some(nearest)}.")
    return Rounding(damped=damped, nearest=nearest, losses=losses), notes


def describe(
    job: Job,
    folder: Path,
    hashes: dict[str, str],
    verification: Verification | None,
    reports: list[Report],
    budget: Budget | None,
    seconds: dict[str, float],
) -> Manifest:
    """Write the manifest and the card. `hashes` are those already known."""
    model, source = job.model, job.model.source
    weights = {stored.file for stored in model.store.values()}
    used = {*weights, *copies(job).values(), source.folder / "config.json"}
    floats = float_layers(model, list(job.layers.values()))
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    rounding, rounding_notes = _rounding(job, reports)
    warnings = loader_notes(job)
    record = Manifest(
        source=manifest.Source(
            name=source.name,
            revision=source.revision,
            model_type=model.skeleton.config.model_type,
            model_class=type(model.skeleton).__name__,
            family=model.family.name if model.family else None,
            weights_bytes=sum(path.stat().st_size for path in weights),
        ),
        recipe=job.recipe,
        calibration=job.calibration.sources if job.calibration else [],
        layers={layer.stored: str(layer.scheme) for layer in job.layers.values()} | dict.fromkeys(floats, "float"),
        experts=_experts(reports),
        rounding=rounding,
        budget=budget,
        tensors=_account(job),
        weights_bytes=sum((folder / shard.file).stat().st_size for shard in job.shards),
        files={
            name: manifest.File(bytes=path.stat().st_size, sha256=hashes.get(name) or sha256(path))
            for name, path in paths.items()
        },
        files_left_out=[n for n in source.listed if source.folder / n not in used and not n.endswith(".index.json")],
        verification=verification,
        loaders=["octavo", "vllm", *([] if warnings else ["transformers"])],
        notes=job.notes + rounding_notes + warnings,
        seconds={stage: round(taken, 2) for stage, taken in seconds.items()},
        versions={name: version(name) for name in ("octavo", "torch", "transformers", "safetensors")},
    )
    (folder / card.CARD).write_text(card.render(record, folder), encoding="utf-8", errors="replace")
    write_json(folder / MANIFEST, record.model_dump(mode="json"))
    return record
