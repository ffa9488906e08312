"""Laying out rows, tables and findings."""

import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import rich.table
from rich.text import Text

from octavo.card.tables import Table
from octavo.util.progress import console

UNLIMITED_WIDTH = 1_000_000
YES_OR_NO = {True: "yes", False: "no", None: "unknown"}
EVIDENCE = {"ran": "run", "read": "read, not run", "reported": "reported, not run"}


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
