"""`octavo.convert`: the same codes in another format, with a check that they read back unchanged."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from octavo.checkpoint.fingerprint import fingerprint
from octavo.checkpoint.side_checks import has_tokenizer, refuse_damaged_files
from octavo.checkpoint.source import locate, weights_note
from octavo.checkpoint.views import Quantized
from octavo.display import checkpoints
from octavo.display.result import Result
from octavo.errors import OctavoError, VerdictError, abbreviate, from_os_error
from octavo.families.layer_names import fused_group
from octavo.formats import torchao
from octavo.formats.catalogue import FORMATS, require_fit
from octavo.formats.layout import Layer, Layout, stored_layout
from octavo.formats.opening import cache_scales, open_quantized
from octavo.manifest import Conversion, ConversionStep, Manifest
from octavo.models.model import (
    Model,
    in_dtype,
    is_tied,
    refuse_unexpected_tensors,
    source_record,
    weight_paths,
    without_vision,
)
from octavo.pipeline import estimate, outer_layers, output, report, roundtrip, writing
from octavo.pipeline.destination import check_output
from octavo.pipeline.job import Job, identity
from octavo.pipeline.quantized_source import dequantized
from octavo.pipeline.verify import require_sound_graph
from octavo.pipeline.workspace import Workspace, workspace
from octavo.recipe import Include, Recipe
from octavo.util import progress
from octavo.util.files import sha256
from octavo.util.progress import Clock, log


def convert(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str,
    *,
    dtype: str | torch.dtype | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write `checkpoint`, a folder or Hub id, in another format, without rounding any weight again.

    Returns the contents of the new `octavo.json`. `dtype` is for the tensors that are float.
    Raises `OctavoError` for bad input, and for a format that cannot hold the checkpoint. `out` appears only on success.
    """
    recipe = Recipe(format=format, dtype=dtype, smooth=False)
    if FORMATS[recipe.format].write_samples:
        raise OctavoError(
            f"{recipe.format} needs rotations and samples. Run `octavo quantize --format {recipe.format}` on the "
            "original."
        )
    clock = Clock()
    try:
        with torch.no_grad():
            with clock("prepare"):
                source = locate(checkpoint)
                target = check_output(out, overwrite, source)
                job = _prepare(open_quantized(source, to_run=False), recipe)
            for note in job.notes + report.loader_notes(job):
                log.warning("%s", note)
            with workspace(target, identity(job), job.shards) as work:
                try:
                    record = _run(job, work, clock)
                except VerdictError:
                    work.keep_only([])  # Running again would fail in the same way, so the shards are of no use.
                    raise
                work.publish(overwrite)
    except OSError as error:
        raise from_os_error(error) from None
    return Result(record.model_dump(mode="json"), partial(checkpoints.print_converted, out))


def _prepare(original: Model, recipe: Recipe) -> Job:
    refuse_damaged_files(original.source)
    # A tower, head or embedding stays quantized only if its maker asked for that, and the format can hold it.
    made_with = original.source.manifest.recipe if original.source.manifest else None
    included, format = made_with.include if made_with else _included_by_another_tool(original), FORMATS[recipe.format]
    if not ("vision" in included and format.holds_stacks):
        original = without_vision(original)
    model, tables, _ = outer_layers.tables(in_dtype(original, recipe.dtype), format, included)
    cache = bool(cache_scales(original))
    layers = _with_common_group_sizes(stored_layout(model).layers)
    if not layers:
        raise OctavoError(f"No linear layer in the blocks of {model.source.name} is quantized. Quantize the original.")
    if format.holds_unused:
        refuse_unexpected_tensors(model)
    tables = [table for table in tables if table in included or format.embedding_scheme]
    outside = outer_layers.kept(model, format, tables, layers.values())
    schemes, layers = {layer.scheme for layer in layers.values()}, layers | {layer.key: layer for layer in outside}
    layout = Layout(model, layers, cache)
    require_fit(format, schemes, cache, layout)

    notes = weights_note(model.source) + format.notes(layout)
    if not has_tokenizer(model.source):
        notes.append("The checkpoint has no tokenizer, so `octavo check` will fail it. Copy in the original's.")
    if floats := dequantized(layout):
        notes.append(
            f"Written in float, as code times scale, because engines expect that of them: {abbreviate(floats)}."
        )
    return Job(
        original=original,
        model=model,
        recipe=recipe.model_copy(update={"kv_cache": "fp8" if cache else "none"}),
        layers=layers,
        kept=frozenset(layers),
        sites=[[] for _ in model.blocks],
        block_keys=layout.block_keys,
        shards=format.writer.shards(layout),
        notes=notes,
        fingerprint=fingerprint(original.source),
    )


def _included_by_another_tool(model: Model) -> tuple[Include, ...]:
    """An int8 head of its own, as auto-round makes on request. GGUF, MLX and torchao quantize theirs unasked."""
    format = FORMATS[model.format or ""]
    if not model.head or is_tied(model) or format.embedding_scheme or format is torchao.FORMAT:
        return ()
    head = model.stored(f"{model.head}.weight")
    return ("head",) if isinstance(head, Quantized) and head.scheme.weight_only and head.scheme.native else ()


def _with_common_group_sizes(layers: Mapping[str, Layer]) -> dict[str, Layer]:
    """Engines give fused layers one scheme, but evening out short last groups can give experts different sizes."""
    grouped = [
        layer for layer in layers.values() if layer.scheme.weight_granularity == "group" and not layer.scheme.act_order
    ]
    sizes: dict[str, int] = defaultdict(int)
    for layer in grouped:
        sizes[fused_group(layer.module)] = math.gcd(sizes[fused_group(layer.module)], layer.scheme.group_size or 0)
    return dict(layers) | {
        layer.key: replace(layer, scheme=replace(layer.scheme, group_size=sizes[fused_group(layer.module)]))
        for layer in grouped
    }


def _run(job: Job, work: Workspace, clock: Clock) -> Manifest:
    work.require_space(estimate.disk(job))
    shards = writing.unwritten(job, work)
    comparing = sum(estimate.writing_cost(job, shard.parts) for shard in job.shards)
    total = comparing + sum(estimate.writing_cost(job, shard.parts) for shard in shards)
    with progress.bar(total) as step:
        hashes = writing.write_shards(job, work, shards, step, clock)
        with clock("write"):
            output.make_loadable(job, work.model)
        with clock("verify"):
            written = open_quantized(locate(work.model), job.model.kind, to_run=False)
            figures = roundtrip.compare(
                job.model, written, job.layers, lambda: step("Comparing codes", comparing / len(job.layers))
            )
            if job.format.engine and has_tokenizer(job.model.source):
                require_sound_graph(job, written)

    assert job.model.format
    source, earlier = source_record(job.model, job.fingerprint), job.model.source.manifest
    steps = [*(earlier.conversion_steps if earlier else []), ConversionStep(**job.recipe.model_dump())]
    conversion = Conversion(
        source=source, source_format=job.model.format, dequantized=dequantized(job.layout), steps=steps, **figures
    )
    history = _history(job, earlier, conversion) if earlier else {"source": source, "recipe": None}
    return report.write_report(job, work.model, hashes, clock.seconds, conversion=conversion, **history)


def _history(job: Job, earlier: Manifest, conversion: Conversion) -> dict[str, Any]:
    """How Octavo made the source. Its verification carries over only if every number is still the same."""
    fields = ["source", "recipe", "calibration", "experts", "rounding", "skipped", "budget", "kept_codes"]
    recorded = {job.model.source.folder / name: file.sha256 for name, file in earlier.files.items()}
    exact = not conversion.scales_rounded and not conversion.dequantized and job.model.dtype == job.original.dtype
    if exact and all(recorded.get(path) == sha256(path) for path in weight_paths(job.model)):
        fields.append("verification")
    return {field: getattr(earlier, field) for field in fields}
