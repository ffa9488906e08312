"""`octavo plan`."""

import shlex
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.cli import printing
from octavo.cli.options import GPU_HELP, Driver, Engine, Json, KvCache, Tp, Vllm, arguments, flag
from octavo.registry import WRITTEN_FORMATS
from octavo.scheme import SCHEMES
from octavo.util.progress import console, log

FORMAT_HELP = f"Plan for one of {', '.join(WRITTEN_FORMATS)}. Default: the one that suits the GPU."
CONTEXT_HELP = "The context length. Default: the model's, or the longest that fits."


def plan(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id or a config.json.")],
    gpu: Annotated[str, flag("NAME", GPU_HELP)],
    tp: Tp = 1,
    scheme: Annotated[str | None, flag("|".join(SCHEMES), "Plan for this scheme. Default: the model as it is.")] = None,
    format: Annotated[str | None, flag("NAME", FORMAT_HELP)] = None,
    kv_cache: KvCache = None,
    max_model_len: Annotated[int | None, flag("N", CONTEXT_HELP)] = None,
    kv_memory: Annotated[str | None, flag("7.24GiB", "Use this KV cache size per device, not an estimate.")] = None,
    mtp: Annotated[int, flag("N", "Speculate N tokens with the model's multi-token prediction head.")] = 0,
    language_model_only: Annotated[bool, Option("--language-model-only", help="Leave out the vision tower.")] = False,
    vllm: Vllm = None,
    engine: Engine = None,
    driver: Driver = None,
    compose: Annotated[str | None, flag("FILE", "Write a Docker Compose file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the Compose file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Work out from a model's config what fits on a GPU, and print the command that serves it."""
    with printing.reporting(as_json):
        result = octavo.plan(**arguments(context))
        if as_json:
            printing.print_json({"ok": result["fits"], **result})
        else:
            _print_plan(result)
        if compose and result["starts"] is False:
            log.warning("Wrote %s, with the errors that you must deal with first.", compose)
        elif compose:
            log.info("Wrote %s. Start it with: docker compose -f %s up", compose, shlex.quote(compose))
    raise typer.Exit(not result["fits"])


def _print_plan(result: dict[str, Any]) -> None:
    columns = [_column(name, result) for name in result["schemes"]]
    title = f"{result['model']} on {result['tp']} x {result['hardware']} with vLLM {result['vllm']}\n"
    for part in _parts(columns):
        rows = [[label, *(column[label] for column in part)] for label in part[0]]
        printing.print_rows(title, rows, align_right=True)
        title = ""
    print(f"\n{_tp_sizes(result)}\nThe scheme that suits this hardware is {result['suggested_scheme']}.")
    scheme = result["scheme"]
    chosen = "the original" if scheme == "original" else f"{scheme}, in the format {result['format']}"
    print(f"* The commands are for {chosen}.")
    if result["estimated"] and result["kv_tokens"] is not None:
        print("~ This rests on an estimate of vLLM's overheads. --kv-memory takes the real size from vLLM's log.")
    printing.print_paragraph(printing.finding_lines(result["findings"]))
    caution = "# This will not start until the errors above are dealt with." if result["starts"] is False else None
    printing.print_paragraph([line for line in (result["quantize_command"], caution, result["command"]) if line])


def _parts(columns: list[dict[str, str]]) -> list[list[dict[str, str]]]:
    """The table whole, or in halves if the terminal would otherwise break its numbers."""
    texts = [list(columns[0]), *(list(column.values()) for column in columns)]
    width = sum(2 + max(map(len, cells)) for cells in texts)
    half = len(columns) // 2
    return [columns[:half], columns[half:]] if sys.stdout.isatty() and width > console.width else [columns]


def _tp_sizes(result: dict[str, Any]) -> str:
    """Those of most schemes, and then the exceptions."""
    by_sizes: dict[str, list[str]] = {}
    for scheme, column in result["schemes"].items():
        sizes = ",".join(map(str, column["tensor_parallel_sizes"])) or "none"
        by_sizes.setdefault(sizes, []).append(scheme)
    usual, *others = sorted(by_sizes, key=lambda sizes: -len(by_sizes[sizes]))
    differing = "".join(f"; for {' and '.join(by_sizes[sizes])}, {sizes}" for sizes in others)
    return f"Tensor parallel sizes: {usual}{differing}."


def _column(scheme: str, result: dict[str, Any]) -> dict[str, str]:
    """One scheme's cells, by the labels of their rows."""
    fit, mark = result["schemes"][scheme], "~" if result["estimated"] else ""
    cells = {"": f"{scheme}*" if scheme == result["scheme"] else scheme}
    cells["Weights, GiB"] = f"{fit['weights_bytes'] / 2**30:.2f}"
    if result["tp"] > 1:
        cells["  on each device"] = f"{fit['weights_bytes_per_device'] / 2**30:.2f}"
    if result["kv_tokens"] is not None:
        cells["KV cache, GiB" if result["tp"] == 1 else "KV GiB per device"] = (
            f"{mark}{fit['kv_memory_bytes'] / 2**30:.2f}"
        )
        cells["KV cache, tokens"] = f"{mark}{fit['kv_tokens']:,}"
        cells["Concurrency"] = f"{mark}{fit['max_concurrency']:.2f}x"
        cells["  at this context"] = f"{fit['max_model_len']:,}"
    return cells | {
        "Longest context": f"{mark}{fit['longest_context']:,}",
        "Fits": printing.YES_OR_NO[fit["fits"]],
        "Starts": printing.YES_OR_NO[fit["starts"]],
        "Speed": fit["speed"],
    }
