"""Recording what a job did, in `octavo.json` and on the model card."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from octavo import manifest, privacy
from octavo.card import page
from octavo.checkpoint.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FORMAT_FILES
from octavo.checkpoint.views import Transformed
from octavo.errors import abbreviate
from octavo.formats.format import loader_faults
from octavo.formats.naming import float_layers
from octavo.manifest import MANIFEST, Experts, Manifest, Rounding, Skipped, Tensors
from octavo.methods.observers import MIN_TOKENS
from octavo.models.model import source_record, weight_paths
from octavo.pipeline import coverage
from octavo.pipeline.block_cache import BlockReport
from octavo.pipeline.job import Job, transformed_parameters
from octavo.pipeline.output import files_to_copy
from octavo.util.files import sha256, write_json


def write_report(
    job: Job, folder: Path, hashes: dict[str, str], seconds: dict[str, float], notes: Sequence[str] = (), **fields: Any
) -> Manifest:
    """`hashes` are those of the files that are already hashed, and `fields` are further fields of the manifest."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    record = Manifest(
        format=job.recipe.format,
        kind=job.model.kind,
        layers=_layer_schemes(job),
        tensors=_tensors(job),
        coverage=coverage.measure(job, fields["recipe"], fields.get("budget")),
        weights_bytes=sum((folder / shard.file).stat().st_size for shard in job.shards),
        files={
            name: manifest.File(bytes=path.stat().st_size, sha256=hashes.get(name) or sha256(path))
            for name, path in paths.items()
        },
        files_left_out=_files_left_out(job),
        loaders=_loaders(job),
        notes=[*job.notes, *notes, *loader_notes(job)],
        seconds={stage: round(taken, 2) for stage, taken in seconds.items()},
        versions={name: version(name) for name in ("octavo", "torch", "transformers", "safetensors")},
        **fields,
    )
    record = privacy.public_manifest(record)
    record.card = page.render(record, job.layout.usual_scheme, folder / page.SOURCE_CARD)
    (folder / page.CARD).write_text(record.card, encoding="utf-8")
    write_json(folder / MANIFEST, record.model_dump(mode="json"))
    return record


def quantization_fields(job: Job, reports: list[BlockReport]) -> dict[str, Any]:
    """The manifest's fields that say how the model was quantized."""
    rounding = _rounding(job, reports) if job.method.needs_data else None
    experts, skipped, notes = _experts(reports), list(job.skipped), []
    if rounding and rounding.damped:
        notes.append(f"These layers needed more damping than usual: {abbreviate(rounding.damped)}.")
    if rounding and rounding.nearest:
        skipped.append(Skipped("GPTQ", rounding.nearest, "the Hessian could not be factored"))
    if experts and experts.few_tokens:
        blocks = [
            block
            for block, report in zip(job.model.blocks, reports, strict=True)
            if any(count < MIN_TOKENS for count in report.expert_tokens)
        ]
        reason = (
            f"of {experts.total:,} experts, {experts.few_tokens:,} saw too few tokens ({experts.no_tokens:,} saw none)"
        )
        skipped.append(Skipped("calibration of some experts", blocks, reason))
    return {
        "source": source_record(job.original, job.fingerprint),
        "recipe": job.recipe,
        "calibration": job.calibration.sources if job.calibration else [],
        "experts": experts,
        "rounding": rounding,
        "skipped": skipped,
        "kept_codes": bool(job.kept),
        "notes": notes,
    }


def loader_notes(job: Job) -> list[str]:
    faults = loader_faults(job.format, job.layout)
    others = " or ".join(page.LOADERS.get(name, name) for name in job.format.loaders if name not in faults)
    return [
        f"Do not load this checkpoint with {page.LOADERS.get(name, name)}: {fault}. Use {others}."
        for name, fault in faults.items()
    ]


def _loaders(job: Job) -> list[str]:
    model, faults = job.model, loader_faults(job.format, job.layout)
    loaders = [name for name in job.format.loaders if name not in faults]
    # With --engine sglang, a job that SGLang's rules find fault with has been refused.
    if job.recipe.engine == "sglang" and "sglang" not in job.format.loaders:
        loaders.append("sglang")
    if model.tensors_only:
        return [name for name in loaders if name != "octavo"]
    # Without its own files, sentence-transformers would have to guess the pooling or the prompt.
    described = "modules.json" in model.source.listed or (model.kind == "reranker" and not model.head)
    if {"transformers", "optimum"} & {*loaders} and model.kind in ("embedder", "reranker") and described:
        loaders.append("sentence-transformers")
    return loaders


def _layer_schemes(job: Job) -> dict[str, str]:
    """For every linear layer. The embedding is not one, but a head that is tied to it has its scheme."""
    model = job.model
    schemes = {layer.stored: str(layer.scheme) for layer in job.layers.values() if layer.module != model.embedding}
    schemes |= dict.fromkeys(float_layers(job.layout), "float")
    if model.head and (head := job.layers.get(model.stored_as[f"{model.head}.weight"])):
        schemes[model.head] = str(head.scheme)
    return schemes


def _tensors(job: Job) -> Tensors:
    """What became of each tensor of the source."""
    model = job.model
    changed = [key for index in range(len(model.blocks)) for key in transformed_parameters(job, index).values()]
    changed += [key for key, stored in model.store.items() if isinstance(stored, Transformed)]
    loaded = {*model.stored_as.values(), *model.duplicates}
    left_out = [] if job.format.holds_unused else [key for key in model.store if key not in loaded]
    not_copied = {*changed, *job.layers, *model.duplicates, *left_out}

    def source_names(keys: list[str]) -> list[str]:
        """All the experts of a stack have one name in the source."""
        return list(dict.fromkeys(model.store[key].name for key in keys))

    untied = [key for key in job.original.duplicates if key not in model.duplicates]
    return Tensors(
        quantized=source_names(list(job.layers)),
        rescaled=source_names([key for key in changed if key not in job.layers]) + untied,
        copied=source_names([key for key in model.store if key not in not_copied]),
        left_out=source_names(left_out),
        tied=model.duplicates,
    )


def _files_left_out(job: Job) -> list[str]:
    source = job.model.source
    rewritten = {"config.json", *FORMAT_FILES}
    used = {path.resolve() for path in (*weight_paths(job.model), *files_to_copy(job).values())}
    if source.parts:
        source, rewritten = source.parts.adapter or source.parts.weights, {*rewritten, ADAPTER_CONFIG, *ADAPTER_WEIGHTS}
    if MANIFEST in source.listed:
        rewritten |= {MANIFEST, page.CARD}
    names = (name for name in source.listed if name not in rewritten and name != source.weights)
    return [name for name in names if (source.folder / name).resolve() not in used]


def _experts(reports: list[BlockReport]) -> Experts | None:
    counts = [count for report in reports for count in report.expert_tokens]
    few = sum(count < MIN_TOKENS for count in counts)
    return Experts(total=len(counts), few_tokens=few, no_tokens=counts.count(0)) if counts else None


def _rounding(job: Job, reports: list[BlockReport]) -> Rounding:
    return Rounding(
        damped=[name for report in reports for name in report.damped],
        nearest=[name for report in reports for name in report.nearest],
        losses={block: report.losses for block, report in zip(job.model.blocks, reports, strict=True) if report.losses},
    )
