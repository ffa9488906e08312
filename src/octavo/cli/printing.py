"""What the commands' output has in common. Results go to standard output, and progress and errors to standard error."""

import json
import logging
import sys
import tempfile
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import rich.table
import typer
from rich.text import Text

from octavo.card import tables
from octavo.card.tables import Table
from octavo.errors import InternalError, OctavoError, abbreviate, from_os_error, summary
from octavo.manifest import Coverage, Skipped
from octavo.results import KlContext
from octavo.util.files import format_size
from octavo.util.progress import console, duration, log

INTERRUPTED = 130
UNLIMITED_WIDTH = 1_000_000
YES_OR_NO = {True: "yes", False: "no", None: "unknown"}
EVIDENCE = {"ran": "run", "read": "read, not run", "reported": "reported, not run"}


class _LogHandler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        # An error is only logged where it cannot be raised: just before the process ends because another rank has.
        if record.levelno >= logging.ERROR:
            _print_error(record.getMessage(), self.as_json)
        else:  # The console keeps these lines above the progress bar.
            console.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Show the log, and turn any exception into a message and an exit status."""
    handler = _LogHandler(as_json)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    except (OctavoError, OSError) as caught:
        error = from_os_error(caught) if isinstance(caught, OSError) else caught
        _print_error(str(error), as_json)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        _print_error("Interrupted. The source and any earlier output are untouched.", as_json, prefix="")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        _print_error(_bug_report(error), as_json)
        raise typer.Exit(InternalError.exit_status) from None
    finally:
        log.removeHandler(handler)


def _bug_report(error: Exception) -> str:
    message = (
        f"Octavo failed with {type(error).__name__}: {summary(error)}. That is a fault in Octavo, and no verdict on "
        "the model. Please report it"
    )
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", prefix="octavo-", suffix=".log", errors="replace", delete=False) as file:
            traceback.print_exception(error, file=file)
        return f"{message}, with {file.name}."
    return f"{message}."


def _print_error(message: str, as_json: bool, prefix: str = "Error: ") -> None:
    console.print(prefix + message, style="red")
    if as_json:
        print_json({"ok": False, "error": message})


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps({"ok": True, **result}), flush=True)


def _lay_out(rows: Iterable[Sequence[str]], width: int, align_right: bool = False) -> list[str]:
    """The lines of a table, with no trailing spaces. `align_right` applies to every column but the first."""
    grid = rich.table.Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))  # rich would read a plain string as markup.
    if not grid.rows:
        return []
    for index, column in enumerate(grid.columns):
        column.overflow = "fold"
        column.justify = "right" if align_right and index else "left"
    lines = console.render_lines(grid, console.options.update_width(width), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def print_rows(title: str, rows: Iterable[Sequence[str]], align_right: bool = False) -> None:
    """Cells wrap to fit a terminal. In a pipe or a file, each row stays on one line."""
    width = console.width - 2 if sys.stdout.isatty() else UNLIMITED_WIDTH
    print(title, *(f"  {line}" for line in _lay_out(rows, width, align_right)), sep="\n")


def print_table(table: Table) -> None:
    print_rows(f"\n{wrap(table.caption)}", [table.header, *table.rows])


def wrap(text: str) -> str:
    return textwrap.fill(text, min(console.width, 120), break_on_hyphens=False, break_long_words=False)


def print_paragraph(lines: list[str]) -> None:
    if lines:
        print("", *lines, sep="\n")


def finding_lines(findings: Iterable[dict[str, Any]]) -> list[str]:
    """These are never wrapped, so that a command can be copied whole."""
    rows = []
    for finding in findings:
        rows.append([finding["level"].capitalize(), finding["message"]])
        if finding["remedy"]:
            rows.append(["", finding["remedy"]])
        if finding["command"]:
            rows.append(["", f"$ {finding['command']}"])
        if finding["versions"]:
            releases = f"{finding['engine']} {finding['versions']}"
            rows.append(["", f"[{EVIDENCE[finding['evidence']]}; {releases}; {finding['source']}]"])
    return _lay_out(rows, UNLIMITED_WIDTH)


def page_lines(*results: dict[str, Any]) -> list[str]:
    """A line for each model card and report that `eval` or `bench` wrote."""
    return [f"Wrote {path}" for result in results for path in (result["card"], result["report"]) if path]


def print_checkpoint(out: str, manifest: dict[str, Any], details: dict[str, str]) -> None:
    """The summary of a checkpoint that `quantize` or `convert` wrote, around that command's own rows."""
    layer_counts = Counter(scheme for scheme in manifest["layers"].values() if scheme != "float")
    schemes = [f"{scheme} in {count:,} layers" for scheme, count in layer_counts.most_common()]
    if manifest["recipe"] and manifest["recipe"]["kv_cache"] != "none":
        schemes.append(f"{manifest['recipe']['kv_cache']} KV cache")
    rows = {
        "Model": f"{manifest['source']['family'] or manifest['source']['model_type']}, {manifest['kind']}",
        "Scheme": ", ".join(schemes),
        "Format": manifest["format"],
    } | details
    # A folder is named once, however many of its files were not copied.
    if left_out := dict.fromkeys("".join(name.partition("/")[:2]) for name in manifest["files_left_out"]):
        rows["Left out"] = abbreviate(list(left_out), 8)
    rows["Time"] = stage_times(manifest["seconds"])
    print_rows(f"Wrote {out}", [*rows.items(), *coverage_rows(manifest)])


def kl_rows(verification: dict[str, Any]) -> dict[str, str]:
    """A generator's KL divergence with its interval and floor, on all tokens and without a chat template's."""
    record = KlContext.model_validate(verification)
    rows = {"Quality": f"KL divergence {verification['kl']:.4f} from the original (limit {verification['limit']})"}
    rows[""] = tables.kl_context(record)
    if record.content_kl is not None:
        limit = f" (limit {verification['content_limit']})" if verification["content_limit"] else ""
        rows["Content"] = f"KL divergence {record.content_kl:.4f} without the chat template's tokens{limit}"
        rows[" "] = tables.kl_context(record, content=True)
    return {label: text for label, text in rows.items() if text}


def coverage_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    """What became 8-bit, what did not, and what was skipped, from a manifest or a dry run."""
    coverage = Coverage.model_validate(result["coverage"])
    skipped = tables.skipped(Skipped(**record) for record in result["skipped"])
    sections = {
        "8-bit": [tables.shares(coverage)],
        "Float": [f"{name}, {size}: {reason}" for name, size, reason in tables.largest_floats(coverage).rows],
        "Skipped": [f"{transform}, in {where}: {reason}" for transform, where, reason in skipped.rows],
        "WARNING": [coverage.warning] if coverage.warning else [],
    }
    return [("" if index else label, line) for label, lines in sections.items() for index, line in enumerate(lines)]


def size_change(before: int, after: int) -> str:
    return f"{format_size(before)} -> {format_size(after)} ({after / before:.0%})"


def stage_times(seconds: dict[str, float]) -> str:
    """The total, then each stage that took at least 1% of it, longest first."""
    total = sum(seconds.values())
    stages = [f"{stage} {duration(time)}" for stage, time in Counter(seconds).most_common() if time >= total / 100]
    return f"{duration(total)}: {', '.join(stages)}"
