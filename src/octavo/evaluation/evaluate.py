"""`octavo.evaluate`: is the checkpoint as good as the original?"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from octavo.card.tables import COMPARISON_PLOT
from octavo.checkpoint import kinds
from octavo.data import beir, overlap, sources, tokens
from octavo.data.encoding import Encoder
from octavo.data.read_context import quoted
from octavo.display import measurements
from octavo.display.result import Result
from octavo.errors import OctavoError, abbreviate, from_os_error, require_count
from octavo.evaluation import classification, comparison, gates, pairing, quality, recording, retrieval, scoring
from octavo.evaluation.engines import engine_name
from octavo.evaluation.pairing import Checkpoint, Pairing
from octavo.evaluation.recording import count_flags
from octavo.kernels import dispatch
from octavo.models import architecture
from octavo.models.labels import Labels
from octavo.recipe import Recipe, split_count
from octavo.results import Measurements, Quality, Retrieval, Tasks
from octavo.runtime.load import in_stored_dtype, require_memory
from octavo.util import devices, progress
from octavo.util.files import PathLike, local_path, public_name
from octavo.util.progress import log

SAMPLES, SEQ_LEN = 32, 512
CLASSIFIER_SAMPLES = 512  # A sample is then one prediction, where it gives a generator hundreds.

Paths = PathLike | Sequence[PathLike]
# One kind of measurement: quality on text, retrieval or tasks. It yields a result for each checkpoint that it is given.
Stage = Callable[[list[Checkpoint]], Iterator[Measurements]]


@dataclass(frozen=True)
class _Context:
    """What the stages share."""

    pair: Pairing
    tokenizer: PreTrainedTokenizerBase
    encoder: Encoder
    eval_set: scoring.EvalSet
    sample_errors: dict[str, Sequence[torch.Tensor]] = field(default_factory=dict)  # by label, once they are measured

    def provenance(self, checkpoint: Checkpoint, flags: list[str]) -> dict[str, Any]:
        """The fields that every `Measurement` has."""
        own = f"Octavo {version('octavo')} ({dispatch.kernel_name(checkpoint.model.device)} kernel)"
        engine = engine_name(checkpoint.model) or own
        return {"base": self.pair.base, "flags": self.pair.base_flags(checkpoint) + flags, "engine": engine}


def evaluate(
    checkpoints: Paths,
    base: PathLike | torch.nn.Module | None = None,
    *,
    text: Paths | None = None,
    text_columns: str | Sequence[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    tasks: Paths | None = None,
    limit: int | None = None,
    retrieval: PathLike | None = None,
    report: PathLike | None = None,
    device: str | torch.device = "auto",
    max_kl: float | None = None,
    min_recovery: float | str | None = None,
    min_cosine: float | None = None,
    min_agreement: float | str | None = None,
    card: bool = True,
    plot: PathLike | None = None,
) -> dict[str, Any]:
    """Compare one checkpoint or several with `base`, their original, which `octavo.json` names by default.

    Returns `ok`, `base` and `results`, which has an entry for each checkpoint. With `card`, the figures also go on the
    card of each checkpoint that Octavo made. They go on a page in the folder `report` too. Several checkpoints are
    ranked in `comparison`, which is drawn in the file `plot`.
    Raises `OctavoError` for bad input. A missed limit, or output that is not finite, only makes `ok` false.
    """
    for flag, count, least in ("samples", samples, 1), ("seq-len", seq_len, 2), ("limit", limit, 1):
        if count is not None:
            require_count(flag, count, least)
    task_entries, limits = _task_entries(tasks), gates.limits(max_kl, min_recovery, min_cosine, min_agreement)
    if tasks is not None and not task_entries:
        raise OctavoError("--tasks is empty. Give names of lm-eval's tasks, such as mmlu.")
    if limit and not task_entries and retrieval is None:
        raise OctavoError("--limit is for --tasks and --retrieval. For text, use --samples.")
    device = devices.choose(device)
    stack = ExitStack()
    try:
        recipe = _text_recipe(text, text_columns, samples, seq_len)
        collection = None if retrieval is None else beir.read(retrieval, limit)
        pair = pairing.open_all(*stack.enter_context(pairing.located(_as_list(checkpoints), base)), device)
        context = _prepare(pair, recipe, samples, seq_len)
        _require_measurable(limits, context, has_retrieval=bool(collection))
        plot_path = _plot_path(plot, report, pair)
        flags = [word for entry in recipe.calib for word in ("--text", public_name(entry))]
        if recipe.calib_columns:
            flags += ["--text-columns", ",".join(recipe.calib_columns)]
        stages: list[Stage] = [partial(_quality, context, flags + count_flags(samples=samples, seq_len=seq_len))]
        if collection:
            stages.append(_retrieval_stage(context, collection, count_flags(limit=limit, seq_len=seq_len)))
        destinations = recording.destinations(pair, report, card)
        if task_entries:
            stages.append(_tasks_stage(context, task_entries, limit))
        log.info("Device: %s", devices.describe(device))
        with torch.no_grad(), devices.using(device):
            results = _run(stages, destinations)
        finite = [
            checkpoint for checkpoint, result in zip(pair.checkpoints, results, strict=True) if not result["error"]
        ]
        if (compared := comparison.compare(finite, context.sample_errors)) and plot_path:
            compared["plot"] = recording.save_comparison(compared, plot_path)
    except OSError as error:
        raise from_os_error(error) from None
    finally:
        stack.close()
    for result in results:
        result["gates"] = gates.judge(limits, result)
    ok = not any(result["error"] or not all(gate["passed"] for gate in result["gates"]) for result in results)
    fields = {"ok": ok, "base": pair.original.source.name, "device": devices.describe(device), "results": results}
    return Result(fields | {"comparison": compared}, measurements.print_quality)


def require_tasks(entries: Paths, limit: int | None) -> None:
    """Refuses tasks that do not load, without a model."""
    if limit is not None:
        require_count("limit", limit)
    from octavo.evaluation import tasks  # It imports lm-eval, which is an optional dependency.

    tasks.load(_task_entries(entries))


def _require_measurable(limits: gates.Limits, context: _Context, has_retrieval: bool) -> None:
    model, labels, given = context.pair.original, context.eval_set.labels, context.eval_set.samples.labels
    has_targets = classification.targets(labels, given) if labels else any(label is not None for label in given)
    has_scores = has_retrieval or bool(has_targets) or (model.kind == "generator" and not model.is_seq2seq)
    has_probabilities = model.kind == "generator" or bool(labels and labels.activation)
    gates.require_measurable(limits, model.kind, has_probabilities, has_scores)


def _plot_path(plot: PathLike | None, report: PathLike | None, pair: Pairing) -> Path | None:
    if plot is None:
        return None if report is None else local_path(report) / COMPARISON_PLOT
    path = local_path(plot)
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise OctavoError(f"--plot is {os.fspath(plot)!r}. Give a .png file in a folder that exists.")
    models = [pair.original, *(checkpoint.model for checkpoint in pair.checkpoints)]
    if any(path.resolve().is_relative_to(folder) for model in models for folder in model.source.folders):
        log.warning("No plot is drawn, because %s is in a model's folder. Give --plot another file.", path)
        return None
    return path


def _task_entries(tasks: Paths | None) -> list[str]:
    return [name for entry in _as_list(tasks) for name in _split_tasks(os.fspath(entry))]


def _as_list(value: Paths | None) -> list[PathLike]:
    return [value] if isinstance(value, str | os.PathLike) else list(value or ())


def _split_tasks(entry: str) -> list[str]:
    """Splits at commas, unless the entry is an existing path."""
    if os.path.lexists(entry):
        return [entry]
    return [name.strip() for name in entry.split(",") if name.strip()]


def _text_recipe(
    text: Paths | None, columns: str | Sequence[str] | None, samples: int | None, seq_len: int | None
) -> Recipe:
    """`--text` is read in the same way as calibration data, so a recipe describes and validates it."""
    entries = [os.fspath(entry) for entry in _as_list(text) if os.fspath(entry) != sources.BUILT_IN]
    samples = samples or SAMPLES + sum(split_count(entry)[1] or 0 for entry in entries)
    recipe = Recipe(calib=entries, calib_columns=columns or (), samples=samples, seq_len=seq_len or SEQ_LEN)
    if recipe.calib_columns and not entries:
        raise OctavoError("--text-columns names the fields of your own text. Add --text SOURCE, or drop it.")
    if sources.has_self(recipe):  # This also refuses a bad source before any model is opened.
        raise OctavoError("There is no file 'self', and only --calib takes text that the model writes. Give a file.")
    return recipe


def _prepare(pair: Pairing, recipe: Recipe, samples: int | None, seq_len: int | None) -> _Context:
    model, tokenizer = pair.original, architecture.tokenizer(pair.original.source)
    encoder = scoring.encoder(model, tokenizer, seq_len or kinds.max_seq_length(model.source) or SEQ_LEN)
    eval_set = scoring.built_in_eval_set(model, tokenizer)
    if eval_set.labels and not samples:
        recipe = recipe.model_copy(update={"samples": recipe.samples - SAMPLES + CLASSIFIER_SAMPLES})
    if recipe.calib:
        eval_set = replace(eval_set, samples=tokens.calibration(recipe, encoder), list_length=scoring.LIST_LENGTH)
        for note in eval_set.samples.notes:
            log.warning("%s", note)
    elif model.kind == "generator":
        eval_set = replace(eval_set, samples=scoring.generator_samples(model, encoder, samples or 1000))
    if model.kind == "reranker" and len(eval_set.samples.tokens) < 2:
        raise OctavoError("One sample cannot be ranked. Give --text several pairs of a query and a document.")
    scoring.require_tokens(model, eval_set.samples)
    if model.is_seq2seq:
        require_memory(model, "Generating an encoder-decoder's outputs")
    if model.includes_vision and not eval_set.samples.media:
        log.warning("This text has no images, so the figures leave out the quantized vision tower.")
    if eval_set.labels:
        _warn_of_unused_labels(eval_set.labels, eval_set.samples.labels)
    return _Context(pair, tokenizer, encoder, eval_set)


def _warn_of_unused_labels(labels: Labels, given: Sequence[object]) -> None:
    targets = classification.targets(labels, given)
    unused = [label for number, label in enumerate(given) if label is not None and number not in targets]
    if unused and labels.per_token:
        log.warning("The text's labels were not used, because Octavo does not align the labels of words with tokens.")
    elif unused:
        log.warning(
            "Accuracy leaves out %d of %d samples, whose labels, such as %s, do not fit the model's: %s. Give %s.",
            *(len(unused), len(given), quoted(unused[0]), abbreviate(labels.names, 8)),
            "those names, or their numbers from 0" if labels.activation else "a number for each",
        )


def _run(stages: list[Stage], destinations: list[recording.Destination]) -> list[dict[str, Any]]:
    """Each checkpoint's result. Measurements are saved as they arrive. A checkpoint that fails skips later stages."""
    results = [_empty_result(destination.checkpoint) for destination in destinations]
    for stage in stages:
        pending = [index for index, result in enumerate(results) if not result["error"]]
        if not pending:
            break
        for index, new in zip(pending, stage([destinations[index].checkpoint for index in pending]), strict=True):
            destination, result = destinations[index], results[index]
            if new.quality and (error := _not_finite_error(new.quality[0])):
                result["error"] = error
                continue
            recording.save(destination, new)
            result |= destination.pages
            for kind, records in new.model_dump(mode="json").items():
                if records:
                    result |= records[0] if kind == "quality" else {kind: records[0]}
    return results


def _empty_result(checkpoint: Checkpoint) -> dict[str, Any]:
    unset = dict.fromkeys(["error", *Quality.model_fields, "tasks", "retrieval", "card", "report"])
    return {"checkpoint": checkpoint.model.source.name, "label": checkpoint.label} | unset


def _not_finite_error(record: Quality) -> str | None:
    figures = record.kl, record.cosine, record.rank_agreement, record.logit_error
    if all(value is None or math.isfinite(value) for value in figures):
        return None
    first_block = next((block.name for block in record.blocks if block.error is None), None)
    location = f", first in {first_block}" if first_block else ""
    return f"Its output, or the original's, is not finite{location}. Run `octavo check` on both."


def _quality(context: _Context, flags: list[str], checkpoints: list[Checkpoint]) -> Iterator[Measurements]:
    original, samples = context.pair.original, context.eval_set.samples
    overlaps = [_warn_of_overlap(context, checkpoint) for checkpoint in checkpoints]
    models = [checkpoint.model for checkpoint in checkpoints]
    errors: list[Sequence[torch.Tensor]] = []
    with progress.bar(quality.cost(original, len(models), samples, by_block=True)) as step:
        results = quality.measure(original, models, context.eval_set, step, by_block=True, sample_errors=errors)
    context.sample_errors.update(zip((checkpoint.label for checkpoint in checkpoints), errors, strict=True))
    for checkpoint, figures, overlapping in zip(checkpoints, results, overlaps, strict=True):
        fields = context.provenance(checkpoint, flags) | figures
        yield Measurements(quality=[Quality(**fields, texts=samples.sources, overlap=overlapping)])


def _warn_of_overlap(context: _Context, checkpoint: Checkpoint) -> bool:
    if not checkpoint.record:
        return False
    is_local = checkpoint.model.source.revision is None
    if reason := overlap.find(checkpoint.record, context.eval_set.samples, context.encoder, is_local):
        log.warning("This text overlaps the calibration data of %s: %s. Score on other text.", checkpoint.label, reason)
    return bool(reason)


def _retrieval_stage(context: _Context, collection: beir.Collection, flags: list[str]) -> Stage:
    original = context.pair.original
    if original.kind not in ("embedder", "reranker"):
        verb = "generates" if original.kind == "generator" else "classifies"
        raise OctavoError(f"--retrieval is for embedders and rerankers, and {original.source.name} {verb}. Drop it.")
    if kinds.has_dense(original.source):
        log.warning("Vectors are taken before the Dense layers, so scores may differ from sentence-transformers'.")

    def stage(checkpoints: list[Checkpoint]) -> Iterator[Measurements]:
        models = [original, *(checkpoint.model for checkpoint in checkpoints)]
        results = retrieval.measure(models, context.eval_set, context.encoder, collection)
        for checkpoint, figures in zip(checkpoints, results, strict=True):
            fields = context.provenance(checkpoint, ["--retrieval", collection.name, *flags])
            yield Measurements(retrieval=[Retrieval(**fields, **figures)])

    return stage


def _tasks_stage(context: _Context, entries: list[str], limit: int | None) -> Stage:
    original, names = context.pair.original, [public_name(entry) for entry in entries]
    if original.is_seq2seq:
        raise OctavoError("--tasks is for decoder-only models. Give --text records that have their expected outputs.")
    if original.kind != "generator":
        remedy = "--text with labelled records" if original.kind == "classifier" else "--retrieval DIR"
        raise OctavoError(f"--tasks is for generators, and {original.source.name} is not one. Use {remedy}.")
    require_memory(original, "--tasks")
    from octavo.evaluation import tasks  # It imports lm-eval, which is an optional dependency.

    log.info("Loading %s", ", ".join(names))
    suite = tasks.load(entries)

    def stage(checkpoints: list[Checkpoint]) -> Iterator[Measurements]:
        base = tasks.run(suite, in_stored_dtype(original), context.tokenizer, limit, "the original")
        for checkpoint in checkpoints:
            quantized = tasks.run(suite, checkpoint.model, context.tokenizer, limit, checkpoint.label)
            scores = tasks.scores(suite, base, quantized)
            fields = context.provenance(checkpoint, ["--tasks", ",".join(names), *count_flags(limit=limit)])
            fields["engine"] = f"{tasks.ENGINE} on {fields['engine']}"
            yield Measurements(tasks=[Tasks(**fields, names=names, limit=limit, scores=scores)])

    return stage
