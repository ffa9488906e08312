"""The plots of the model card and of a comparison, as PNG."""

import io
import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from octavo.card import tables
from octavo.results import Block, Measure, Speed

GREY, BLUE, RED = "#9aa3ad", "#2469b3", "#c0392b"


def errors(blocks: list[Block]) -> bytes:
    def or_nan(error: float | None) -> float:
        return math.nan if error is None else error

    layers = list(dict.fromkeys(name for block in blocks for name in block.layers))
    heights = [1.5, 0.22 * max(len(layers), 4)]
    figure = Figure(figsize=(8, sum(heights) + 1.2), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=heights)
    above.bar(range(len(blocks)), [or_nan(block.error) for block in blocks], color=BLUE)
    above.set_title("Relative error of each block's output, given the original's input", loc="left", fontsize=10)
    above.yaxis.set_major_formatter(PercentFormatter(1))
    above.spines[["top", "right"]].set_visible(False)
    if layers:
        cells = [[or_nan(block.layers.get(name)) for block in blocks] for name in layers]
        image = below.imshow(cells, aspect="auto", cmap="YlOrRd", vmin=0)
        figure.colorbar(image, ax=below, format=PercentFormatter(1), pad=0.01, aspect=12)
    below.set_yticks(range(len(layers)), layers, fontsize=8)
    below.set_title("Relative error of each quantized layer's output", loc="left", fontsize=10)
    below.set_xlabel("Block")
    below.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _png(figure)


def speed(record: Speed) -> bytes:
    titles: dict[Measure, str] = {"throughput": "Throughput, texts per second", "latency": "Latency, seconds"}
    if record.workload.output_len:
        titles |= {"throughput": "Output tokens per second", "first_token": "Time to first token, seconds"}
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    for axes, (measure, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        colours = GREY, RED if (record.speedup(measure) or 1) < 1 else BLUE
        labels = ["Original", "8-bit"]
        for x, series in enumerate(record.series(measure)):
            if series:
                axes.bar(x, series.median, 0.6, color=colours[x])
                axes.plot([x] * len(series.runs), series.runs, "k.", markersize=4)
                labels[x] += f"\n{series.dtype or ''}"
            else:
                labels[x] += f"\n{tables.MISSING}"
        axes.set_title(f"{title}\n{tables.speed_change(record, measure)}", fontsize=9)
        axes.set_xticks([0, 1], labels)
        axes.set_xlim(-0.6, 1.6)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Bars are medians, and dots are runs.", fontsize=8, color="dimgrey")
    return _png(figure)


def comparison(compared: Mapping[str, Any]) -> bytes:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(compared["checkpoints"], cycle("osD^vPX"), strict=False):
        low, high = row["interval"] or (row["error"], row["error"])
        bars = [[max(0, row["error"] - low)], [max(0, high - row["error"])]]
        # matplotlib reads text between dollar signs as a formula, and hides a label that starts with an underscore.
        label = f" {row['label']} ({row['scheme']})".replace("$", r"\$")
        axes.errorbar(row["bytes"] / 1e6, row["error"], bars, fmt=marker, capsize=3, label=label)
    axes.set_title("Error against size, with 95% intervals. Lower is better on both axes.", loc="left", fontsize=10)
    axes.set(xlabel="Weights, MB", ylabel=compared["measure"])
    # Sizes often differ by a few bytes, which must not look like a difference.
    sizes = [row["bytes"] / 1e6 for row in compared["checkpoints"]]
    axes.set_xlim(0.85 * min(sizes), 1.15 * max(sizes))
    axes.set_ylim(bottom=0)
    axes.ticklabel_format(useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=8)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()
