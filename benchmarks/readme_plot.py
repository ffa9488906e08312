"""Draw the README's plot from the accuracy table in docs/benchmarks.md.

python benchmarks/readme_plot.py
"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
# The first cell of each row to draw, and its label.
ROWS = {
    "llm-compressor W8A8": "llm-compressor W8A8",
    "with SmoothQuant and GPTQ, fastest settings": "llm-compressor W8A8, SmoothQuant and GPTQ",
    "with rotations and GPTQ": "llm-compressor W8A8, rotations and GPTQ",
    "**Octavo W8A8 (default)**": "Octavo W8A8, default",
    "`--preset best --gpu a100`, which is asymmetric": "Octavo W8A8, best preset for an A100",
    "llama.cpp Q8_0": "llama.cpp Q8_0",
    "auto-round W8A16, 200 steps on `CALIB`": "AutoRound W8A16",
    "Octavo W8A16 with `--preset best`": "Octavo W8A16, best preset",
}


def main() -> None:
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line.startswith("|")]
    errors = [next(cells[2].strip("*") for cells in table if cells[0] == row) for row in ROWS]
    labels = list(ROWS.values())

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["#2469b3" if label.startswith("Octavo") else "#9aa3ad" for label in labels]
    axes.bar_label(axes.barh(labels, list(map(float, errors)), color=colours), errors, padding=3, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("KL divergence from SmolLM2-135M-Instruct, on WikiText-2.\nLower is better.", fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "accuracy.png", dpi=110)


if __name__ == "__main__":
    main()
