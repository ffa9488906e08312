"""Measurements as tables of plain text, for both the model card and the terminal.

Where a table compares checkpoints, `records` maps each checkpoint's label to its measurement.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from octavo.errors import abbreviate
from octavo.families.layer_names import by_pattern
from octavo.manifest import Coverage, Skipped
from octavo.results import (
    BUILT_IN_TITLES,
    Block,
    KlContext,
    Measure,
    Quality,
    Retrieval,
    Score,
    Series,
    Speed,
    Tasks,
    Text,
)
from octavo.util.files import format_size, public_name
from octavo.util.progress import duration, pluralize

WORST_BLOCKS = 5
# How many groups of float tensors are shown, and the share of the weights below which one is not.
LARGEST_FLOATS, LEAST_SHARE = 6, 0.001
MISSING = "not measured"
COMPARISON_PLOT = "octavo-comparison.png"
# For embedders and rerankers: the label and the number format of each field.
_SIMILARITIES = {
    "cosine": ("Mean cosine similarity to the original's embeddings", ".5f"),
    "worst_cosine": ("Lowest cosine similarity", ".5f"),
    "rank_agreement": ("Pairs ranked as the original ranks them", ".1%"),
    "top1": ("Same best passage", ".1%"),
}
_OUTPUTS = {
    "image_kl": ("KL divergence on samples with images, mean", ".5f"),
    "same_output": ("Outputs that are the original's word for word", ".1%"),
    "changed_words": ("Words that differ from the original's output", ".1%"),
}
_PREDICTIONS = {
    "top1": ("Same label as the original", ".1%"),
    "kl": ("KL divergence of the label probabilities, mean", ".5f"),
    "kl_max": ("KL divergence of the label probabilities, maximum", ".5f"),
    "logit_error": ("Error of the logits, as a share of their spread", ".1%"),
}


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]


def shares(coverage: Coverage) -> str:
    """Rounded down, so that 100% means all."""
    whole, blocks = (math.floor(1000 * share) / 1000 for share in (coverage.share, coverage.block_share))
    return f"{whole:.1%} of all weight bytes, and {blocks:.1%} of the blocks' matrices"


def largest_floats(coverage: Coverage) -> Table:
    groups = [group for group in coverage.in_float if group.bytes >= LEAST_SHARE * coverage.float_bytes]
    rows = [
        [_counted(group.name, group.count), format_size(group.bytes), group.reason] for group in groups[:LARGEST_FLOATS]
    ]
    return Table("These are the largest tensors that stay in float.", ["Tensors", "Size", "Reason"], rows)


def skipped(records: Iterable[Skipped]) -> Table:
    layers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for record in records:
        layers[record.transform, record.reason] += record.layers
    rows = []
    for (transform, reason), names in layers.items():
        places = [_counted(name, len(group)) for name, group in by_pattern(dict.fromkeys(names)).items()]
        rows.append([transform, abbreviate(places) or "the whole model", reason])
    return Table("These transforms were skipped.", ["Transform", "Where", "Reason"], rows)


def _counted(pattern: str, count: int) -> str:
    return f"{pattern} ({count:,})" if count > 1 else pattern


def quality(records: Mapping[str, Quality]) -> Table:
    first = next(iter(records.values()))
    samples, tokens = (sum(getattr(text, key) for text in first.texts) for key in ("samples", "tokens"))
    caption = f"On {' and '.join(map(text_name, first.texts))}: {tokens:,} tokens in {pluralize(samples, 'sample')}."
    if first.logit_error is not None:
        rows = _similarity_rows(records, _PREDICTIONS)
    elif first.kl is None:
        rows = _similarity_rows(records)
    else:
        rows = _divergence_rows(list(records.values())) + _similarity_rows(records, _OUTPUTS)
        caption += " KL divergence is in nats per token, and ± is one standard error."
        if first.kl_floor is not None:
            caption += " The bfloat16 floor is that of the original in bfloat16, against itself in float32."
    if overlapping := [label for label, record in records.items() if record.overlap]:
        caption += f" This text overlaps the calibration data of {', '.join(overlapping)}, so the error may look low."
    return _without_empty_columns(caption, ["Measure", "Original", *records], rows)


def _divergence_rows(records: list[Any]) -> list[list[str]]:
    rows = [
        ["KL divergence, mean", "", *(_mean_kl(record.kl, record.kl_error) for record in records)],
        *_context_rows(records),
        ["KL divergence, median", "", *(_number(record.kl_median) for record in records)],
        ["KL divergence, 99th percentile", "", *(_number(record.kl_p99) for record in records)],
        ["KL divergence, maximum", "", *(_number(record.kl_max) for record in records)],
        ["Top-1 agreement", "", *(f"{record.top1:.1%}" for record in records)],
    ]
    if records[0].base_perplexity and all(record.perplexity for record in records):
        cells = [
            f"{record.perplexity:,.3f} ({record.perplexity / record.base_perplexity - 1:+.2%})" for record in records
        ]
        rows.append(["Perplexity", f"{records[0].base_perplexity:,.3f}", *cells])
    return rows


def _context_rows(records: list[Quality]) -> list[list[str]]:
    """The original's column holds the bfloat16 floor."""
    rows, first = [], records[0]
    if all(record.kl_interval for record in records):
        rows.append(["KL divergence, 95% interval", "", *(_interval(record.kl_interval) for record in records)])
    if first.content_kl is not None:
        cells = (f"{_number(record.content_kl or 0)} ({_interval(record.content_kl_interval)})" for record in records)
        rows.append(["KL divergence without the chat template", "", *cells])
    for label, floor in ("", first.kl_floor), (" without the chat template", first.content_kl_floor):
        if floor is not None:
            rows.append([f"bfloat16 floor{label}", _number(floor), *[""] * len(records)])
    return rows


def kl_context(record: KlContext, content: bool = False) -> str:
    """What is shown beside a verification's `kl` or `content_kl`. It is empty where neither figure was recorded."""
    interval, floor = record.kl_interval, record.kl_floor
    if content:
        interval, floor = record.content_kl_interval, record.content_kl_floor
    parts = [f"95% interval {interval[0]:.4f} to {interval[1]:.4f}"] if interval else []
    if floor is not None:
        parts.append(f"bfloat16 floor {floor:.4f}")
    return ", ".join(parts)


def _interval(bounds: tuple[float, float] | None) -> str:
    return " to ".join(map(_number, bounds)) if bounds else "no interval"


def _similarity_rows(
    records: Mapping[str, Quality | Retrieval], fields: Mapping[str, tuple[str, str]] = _SIMILARITIES
) -> list[list[str]]:
    return [
        [label, "", *(format(getattr(record, key), spec) for record in records.values())]
        for key, (label, spec) in fields.items()
        if all(getattr(record, key) is not None for record in records.values())
    ]


def comparison(compared: Mapping[str, Any]) -> Table:
    def others(label: str, significant: bool) -> str:
        pairs = [pair for pair in compared["differences"] if pair["significant"] == significant]
        below = [pair["worse"] for pair in pairs if pair["better"] == label]
        above = [] if significant else [pair["better"] for pair in pairs if pair["worse"] == label]
        return ", ".join(above + below)

    rows = [
        [
            *(row["label"], row["scheme"], format_size(row["bytes"]), _number(row["error"])),
            *(_interval(row["interval"]), others(row["label"], True), others(row["label"], False)),
        ]
        for row in compared["checkpoints"]
    ]
    measure = compared["measure"]
    header = ["Checkpoint", "Scheme", "Size", measure[0].upper() + measure[1:], "95% interval"]
    caption = "From the lowest error to the highest. Each pair is compared on the same samples, at the 95% level."
    return _without_empty_columns(
        caption, [*header, "Significantly better than", "No significant difference from"], rows
    )


def worst_blocks(blocks: list[Block], checkpoint: str | None = None) -> Table:
    def magnitude(error: float | None) -> float:
        return math.inf if error is None else error

    def percent(error: float | None) -> str:
        return "not finite" if error is None else f"{error:.2%}"

    rows = []
    for block in sorted(blocks, key=lambda block: magnitude(block.error), reverse=True)[:WORST_BLOCKS]:
        layer = max(block.layers, key=lambda name: magnitude(block.layers[name]), default="")
        rows.append([block.name, percent(block.error), layer, percent(block.layers[layer]) if layer else ""])
    which = f"blocks of {checkpoint}" if checkpoint else "blocks"
    caption = f"Given the original's input, these {which} have the largest relative error, of {len(blocks)} in all."
    return Table(caption, ["Block", "Error", "Worst layer", "Layer's error"], rows)


def accuracy(records: Mapping[str, Quality]) -> Table:
    caption = "Against the records' own labels or expected outputs. ± is one standard error, paired by sample."
    scores = {label: [record.accuracy] for label, record in records.items() if record.accuracy}
    return _scores(caption, "", "Samples", scores)


def tasks(records: Mapping[str, Tasks]) -> Table:
    first = next(iter(records.values()))
    caption = f"Measured by {first.engine}"
    if first.limit:
        caption += f", on the first {first.limit} questions of each task"
    caption += ". ± is one standard error, paired by question. A flipped answer went from right to wrong, or back."
    return _scores(caption, "Task", "Questions", {label: record.scores for label, record in records.items()})


def retrieval(records: Mapping[str, Retrieval]) -> Table:
    first = next(iter(records.values()))
    caption = f"Measured by searching the {first.documents:,} documents of {first.name}"
    if first.candidates:
        caption += f", reranking BM25's top {first.candidates}"
    scores = {label: record.scores for label, record in records.items()}
    return _scores(f"{caption}. ± is one standard error, paired by query.", "Dataset", "Queries", scores)


def agreement(records: Mapping[str, Retrieval]) -> Table:
    caption = "These figures are for the same texts. The pairs are among the original's top ten for each query."
    return _without_empty_columns(caption, ["Measure", "Original", *records], _similarity_rows(records))


def _scores(caption: str, name_header: str, count_header: str, records: Mapping[str, list[Score]]) -> Table:
    def row(label: str, score: Score) -> list[str]:
        checkpoint = label if len(records) > 1 else ""
        return [
            *(
                score.name,
                score.metric,
                checkpoint,
                f"{score.count:,}",
                f"{score.base_score:.4f}",
                f"{score.score:.4f}",
            ),
            f"{score.score - score.base_score:+.4f}{_plus_minus(score.error, 4)}",
            "" if score.recovery is None else f"{score.recovery:.1%}",
            "" if score.flipped is None else f"{score.flipped:.1%} (-{score.lost}, +{score.gained})",
        ]

    header = [name_header, "Metric", "Checkpoint", count_header]
    header += ["Original", "8-bit", "Difference", "Recovery", "Flipped"]
    by_checkpoint = [[row(label, score) for score in scores] for label, scores in records.items()]
    rows = [cells for same_metric in zip(*by_checkpoint, strict=False) for cells in same_metric]
    return _without_empty_columns(caption, header, rows)


def throughput(speed: Speed) -> Table:
    workload = speed.workload

    def derived_row(label: str, factor: float) -> list[str]:
        cells = [_number(factor * series.median) if series else MISSING for series in speed.series("throughput")]
        return [label, *cells, ""]

    if workload.output_len:
        rows = [
            _timing_row("Output tokens per second", speed, "throughput", _number),
            derived_row("Total tokens per second", 1 + workload.input_len / workload.output_len),
            derived_row("Requests per second", 1 / workload.output_len),
        ]
    else:
        rows = [_timing_row("Texts per second", speed, "throughput", _number)]
    for label, key in ("Peak memory", "peak_bytes"), ("Weights in the engine", "device_weights_bytes"):
        sizes = getattr(speed.original, key), getattr(speed.checkpoint, key)
        if any(sizes):
            rows.append([label, *(format_size(size) if size else MISSING for size in sizes), _memory_change(*sizes)])
    caption = f"Throughput is for {pluralize(workload.num_prompts, 'prompt')}, with {_lengths(speed)}."
    return Table(caption, ["Throughput", "Original", "8-bit", "Change"], rows)


def latency(speed: Speed) -> Table:
    rows = [_timing_row("End to end", speed, "latency", _seconds)]
    if speed.workload.output_len:
        rows.append(_timing_row("Time to first token", speed, "first_token", _seconds))
    caption = f"Latency is for a batch of {speed.workload.batch_size}, with {_lengths(speed)}."
    return Table(caption, ["Latency", "Original", "8-bit", "Change"], rows)


def speed_change(speed: Speed, measure: Measure) -> str:
    ratio = speed.speedup(measure)
    if ratio is None:
        return ""
    text = f"{ratio:.2f}x as fast" if ratio >= 1 else f"SLOWER: {ratio:.2f}x as fast"
    before, after = (series.runs for series in speed.series(measure) if series)
    if min(before) <= max(after) and min(after) <= max(before):
        return f"{text}, but the runs overlap"
    return text


def setup(speed: Speed) -> str:
    return f"{speed.engine}, on {speed.hardware}. {speed.method} Figures are medians, with the range of the runs."


def failures(speed: Speed) -> list[str]:
    sides = {"The original": speed.original, "The checkpoint": speed.checkpoint}
    return [f"{label} failed. {side.failure}" for label, side in sides.items() if side.failure]


def text_name(text: Text) -> str:
    return BUILT_IN_TITLES.get(text.source) or public_name(text.source)


def _timing_row(label: str, speed: Speed, measure: Measure, show: Callable[[float], str]) -> list[str]:
    def cell(series: Series | None) -> str:
        if not series:
            return MISSING
        text = show(series.median)
        if len(series.runs) > 1:
            text += f" ({show(min(series.runs))} to {show(max(series.runs))})"
        return f"{text}, {series.dtype}" if series.dtype else text

    return [label, *map(cell, speed.series(measure)), speed_change(speed, measure)]


def _memory_change(before: int | None, after: int | None) -> str:
    if not (before and after):
        return ""
    text = f"{after / before:.2f}x as much"
    return f"MORE: {text}" if after > 1.01 * before else text


def _lengths(speed: Speed) -> str:
    if speed.workload.output_len:
        return f"{speed.workload.input_len:,} input and {speed.workload.output_len:,} output tokens each"
    return f"{speed.workload.input_len:,} input tokens each"


def _without_empty_columns(caption: str, header: list[str], rows: list[list[str]]) -> Table:
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    header, *rows = ([row[index] for index in kept] for row in (header, *rows))
    return Table(caption, header, rows)


def _seconds(value: float) -> str:
    if value < 1:
        return f"{_number(1000 * value)} ms"
    return f"{_number(value)} s" if value < 120 else duration(value)


def _mean_kl(kl: float, error: float | None) -> str:
    return _number(kl) + _plus_minus(error, _decimals(kl))


def _plus_minus(error: float | None, decimals: int) -> str:
    return "" if error is None else f" ± {error:.{decimals}f}"


def _number(value: float) -> str:
    return f"{value:,.{_decimals(value)}f}"


def _decimals(value: float) -> int:
    """The decimal places that show three significant figures without an exponent."""
    return min(8, max(0, 2 - math.floor(math.log10(abs(value))))) if value else 0
