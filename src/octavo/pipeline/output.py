"""The files that turn shards into a checkpoint: config, index, side files, manifest and card."""

import shutil
from importlib.metadata import version
from pathlib import Path

from octavo import manifest
from octavo.files import sha256, write_json
from octavo.formats import compressed_tensors
from octavo.manifest import MANIFEST, Experts, Manifest, Verification
from octavo.measure import card
from octavo.models.source import side_files
from octavo.models.store import list_file
from octavo.pipeline.job import Job, account
from octavo.pipeline.loaders import float_layers, ignore_list
from octavo.recipe import scheme_of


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
    added = compressed_tensors.config(scheme_of(job.recipe), ignore_list(job.model, list(job.layers.values())))
    write_json(folder / "config.json", {**job.model.source.config, "quantization_config": added})


def describe(
    job: Job,
    folder: Path,
    hashes: dict[str, str],
    verification: Verification | None,
    experts: Experts | None,
    seconds: dict[str, float],
) -> Manifest:
    """Write the manifest and the card. `hashes` are those already known."""
    model, source = job.model, job.model.source
    weights = {stored.file for stored in model.store.values()}
    used = {*weights, *copies(job).values(), source.folder / "config.json"}
    floats = float_layers(model, list(job.layers.values()))
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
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
        layers={layer.stored: str(scheme_of(job.recipe)) for layer in job.layers.values()}
        | dict.fromkeys(floats, "float"),
        experts=experts,
        tensors=account(job),
        weights_bytes=sum((folder / shard.file).stat().st_size for shard in job.shards),
        files={
            name: manifest.File(bytes=path.stat().st_size, sha256=hashes.get(name) or sha256(path))
            for name, path in paths.items()
        },
        files_left_out=[n for n in source.listed if source.folder / n not in used and not n.endswith(".index.json")],
        verification=verification,
        loaders=job.loaders,
        notes=job.notes,
        seconds={stage: round(taken, 2) for stage, taken in seconds.items()},
        versions={name: version(name) for name in ("octavo", "torch", "transformers", "safetensors")},
    )
    (folder / card.CARD).write_text(card.render(record, folder), encoding="utf-8", errors="replace")
    write_json(folder / MANIFEST, record.model_dump(mode="json"))
    return record
