"""`octavo eval`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.card.tables import COMPARISON_PLOT
from octavo.cli import printing
from octavo.cli.options import COLUMNS_HELP, OUTPUT, Base, Device, Json, Report, arguments, examples, flag
from octavo.display import measurements

EXAMPLES = examples(
    ("Measure on your own text and questions.", "octavo eval smollm --text held-out.jsonl --tasks questions.jsonl"),
    ("Choose among several.", "octavo eval smollm smollm-fp8 smollm-w8a16"),
    ("Fail a build if the error is too high.", "octavo eval smollm --text held-out.jsonl --max-kl 0.02 --no-card"),
)
DATA, GATES = "What to measure on", "Limits (exit status 1 if one is missed)"
TEXT_HELP = "A file, a folder or a Hub dataset to measure on. Repeatable. Default: the built-in text."
SAMPLES_HELP = "Use at most N samples of the text. Default: 32; classifiers, 512."
TASKS_HELP = "A file of questions, names of lm-eval's tasks, or YAML files or folders of them."
RECOVERY_HELP = "Every score must be at least this share of the original's. Without a score, perplexity counts."
AGREEMENT_HELP = "The share of next tokens, labels or ranked pairs that must stay the same."
PLOT_HELP = f"Where to plot several checkpoints' error against their size. Default: {COMPARISON_PLOT}."
CARD_HELP = "Add the results to each checkpoint's card and octavo.json."


def evaluate(
    context: typer.Context,
    checkpoints: Annotated[list[str], Argument(metavar="CHECKPOINT...", help="Quantized versions of one model.")],
    base: Base = None,
    text: Annotated[list[str] | None, flag("SOURCE[:COUNT]", TEXT_HELP, DATA)] = None,
    text_columns: Annotated[str | None, flag("A,B", COLUMNS_HELP, DATA)] = None,
    samples: Annotated[int | None, flag("N", SAMPLES_HELP, DATA)] = None,
    seq_len: Annotated[int | None, flag("N", "Truncate samples to N tokens. Default: 512.", DATA)] = None,
    tasks: Annotated[list[str] | None, flag("NAMES", TASKS_HELP, DATA)] = None,
    retrieval: Annotated[
        str | None, flag("DIR", "A dataset in BEIR's layout, for embedders and rerankers.", DATA)
    ] = None,
    limit: Annotated[int | None, flag("N", "Use at most N questions of each task, or N queries.", DATA)] = None,
    max_kl: Annotated[float | None, flag("X", "The highest mean KL divergence from the original.", GATES)] = None,
    min_recovery: Annotated[str | None, flag("P", RECOVERY_HELP, GATES)] = None,
    min_cosine: Annotated[float | None, flag("X", "For embedders, the lowest mean cosine similarity.", GATES)] = None,
    min_agreement: Annotated[str | None, flag("P", AGREEMENT_HELP, GATES)] = None,
    card: Annotated[bool, Option("--card/--no-card", help=CARD_HELP, rich_help_panel=OUTPUT)] = True,
    report: Report = None,
    plot: Annotated[str | None, flag("FILE", PLOT_HELP, OUTPUT)] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Compare the quality of checkpoints with their original, and add the results to their model cards."""
    with printing.reporting(as_json):
        default_plot: dict[str, Any] = {"plot": COMPARISON_PLOT} if len(checkpoints) > 1 and report is None else {}
        result = octavo.evaluate(**default_plot | arguments(context))
        (printing.print_json if as_json else measurements.print_quality)(result)
    raise typer.Exit(not result["ok"])
