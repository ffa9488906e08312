"""`octavo plan`."""

import shlex
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.cli import printing
from octavo.cli.options import GPU_HELP, Driver, Engine, Json, KvCache, Tp, Vllm, arguments, flag
from octavo.deploy.target import ENGINE_TITLES
from octavo.registry import WRITTEN_FORMATS
from octavo.scheme import SCHEMES
from octavo.util.progress import console, log

FORMAT_HELP = f"Plan for one of {', '.join(WRITTEN_FORMATS)}. Default: the one that suits the GPU."
CONTEXT_HELP = "The context length. Default: the model's, or the longest that fits."
CARD_HELP = f"{GPU_HELP} Default: list the smallest set-ups that fit."
EXPERT_HELP = "Keep each routed expert whole on one device."
FRACTION_HELP = "The share of each device's memory that the engine may use. Default: the engine's own."


def plan(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id or a config.json.")],
    gpu: Annotated[str | None, flag("NAME", CARD_HELP)] = None,
    tp: Tp = 1,
    pp: Annotated[int, flag("N", "The number of stages for pipeline parallelism.")] = 1,
    dp: Annotated[int, flag("N", "The number of replicas for data parallelism.")] = 1,
    expert_parallel: Annotated[bool, Option("--expert-parallel", help=EXPERT_HELP)] = False,
    scheme: Annotated[str | None, flag("|".join(SCHEMES), "Plan for this scheme. Default: the model as it is.")] = None,
    format: Annotated[str | None, flag("NAME", FORMAT_HELP)] = None,
    kv_cache: KvCache = None,
    max_model_len: Annotated[int | None, flag("N", CONTEXT_HELP)] = None,
    max_num_seqs: Annotated[int | None, flag("N", "The most requests in one step. Default: the engine's own.")] = None,
    gpu_memory_utilization: Annotated[float | None, flag("0.9", FRACTION_HELP)] = None,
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
        failed = result["fits"] is False or result.get("starts") is False
        if as_json:
            printing.print_json({"ok": not failed, **result})
        elif gpu is None:
            _print_setups(result)
        else:
            _print_plan(result)
        if compose and result["starts"] is False:
            log.warning("Wrote %s, with the errors that you must deal with first.", compose)
        elif compose:
            log.info("Wrote %s. Start it with: docker compose -f %s up", compose, shlex.quote(compose))
    raise typer.Exit(failed)


def _print_setups(result: dict[str, Any]) -> None:
    engine, setups = _engine(result), result["setups"]
    if not setups:
        print(f"{result['model']} starts with {engine} on none of the usual cards, alone or with up to 15 more.")
        print("To see why, plan it with --gpu and --tp.")
        return
    rows = [["Cards", "Scheme", "Split", "Weights, GiB each", "Longest context", "Starts", "Speed"]]
    for setup in setups:
        cards = f"{setup['devices']} x {setup['hardware']}"
        split = " ".join(f"--{size} {setup[size]}" for size in ("tp", "pp") if setup[size] > 1)
        sizes = f"{setup['weights_bytes_per_device'] / 2**30:.2f}", _figure(setup["longest_context"], "~{:,}")
        rows.append([cards, setup["scheme"], split, *sizes, printing.YES_OR_NO[setup["starts"]], setup["speed"]])
    if not any(setup["devices"] > 1 for setup in setups):
        rows = [row[:2] + row[3:] for row in rows]
    printing.print_rows(f"The smallest set-ups for {result['model']} with {engine}\n", rows, align_right=True)
    if result["fits"] is None:
        print("\nOctavo cannot size this model's cache, so these are only the set-ups that hold its weights.")
    else:
        print(
            "\n~ This rests on an estimate of the engine's overheads. --max-model-len sets the context that must fit."
        )
    printing.print_paragraph([result["plan_command"]])


def _engine(result: dict[str, Any]) -> str:
    return f"{ENGINE_TITLES[result['engine']]} {result['engine_version']}"


def _print_plan(result: dict[str, Any]) -> None:
    columns, engine = [_column(name, result) for name in result["schemes"]], ENGINE_TITLES[result["engine"]]
    title = f"{result['model']} on {result['devices']} x {result['hardware']} with {_engine(result)}\n"
    for part in _parts(columns):
        rows = [[label, *(column[label] for column in part)] for label in part[0]]
        printing.print_rows(title, rows, align_right=True)
        title = ""
    print(f"\n{_tp_sizes(result)}")
    if result["suggested_scheme"]:
        print(f"The scheme that suits this hardware is {result['suggested_scheme']}.")
    else:
        print(f"{engine} has no 8-bit kernel for this card. llama.cpp runs --format gguf on it.")
    if result["dp"] > 1 and result["kv_tokens"] is not None:
        print(f"The tokens and the concurrency are those of each of the {result['dp']} replicas.")
    scheme = result["scheme"]
    chosen = "the original" if scheme == "original" else f"{scheme}, in the format {result['format']}"
    print(f"* The commands are for {chosen}.")
    if result["estimated"] and result["kv_tokens"] is not None:
        print(f"~ This rests on an estimate of {engine}'s overheads. --kv-memory takes the real size from its log.")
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
    if result["devices"] > 1:
        label = "  on the fullest device" if result["pp"] > 1 else "  on each device"
        cells[label] = f"{fit['weights_bytes_per_device'] / 2**30:.2f}"
    # An encoder has no cache, but its longest context is known.
    if result["kv_tokens"] is not None or result["longest_context"] is None:
        memory = fit["kv_memory_bytes"] and fit["kv_memory_bytes"] / 2**30
        cells["KV cache, GiB" if result["devices"] == 1 else "KV GiB per device"] = _figure(memory, mark + "{:.2f}")
        cells["KV cache, tokens"] = _figure(fit["kv_tokens"], mark + "{:,}")
        cells["Concurrency"] = _figure(fit["max_concurrency"], mark + "{:.2f}x")
        cells["  at this context"] = f"{fit['max_model_len']:,}"
    return cells | {
        "Longest context": _figure(fit["longest_context"], mark + "{:,}"),
        "Fits": printing.YES_OR_NO[fit["fits"]],
        "Starts": printing.YES_OR_NO[fit["starts"]],
        "Speed": fit["speed"],
    }


def _figure(value: float | None, template: str) -> str:
    return "unknown" if value is None else template.format(value)
