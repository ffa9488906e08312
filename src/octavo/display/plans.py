"""The results of `plan`."""

import sys
from typing import Any

from octavo.display.text import YES_OR_NO, finding_lines, print_paragraph, print_rows
from octavo.registry import ENGINE_TITLES
from octavo.util.progress import console


def print_setups(result: dict[str, Any]) -> None:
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
        rows.append([cards, setup["scheme"], split, *sizes, YES_OR_NO[setup["starts"]], setup["speed"]])
    if not any(setup["devices"] > 1 for setup in setups):
        rows = [row[:2] + row[3:] for row in rows]
    print_rows(f"The smallest set-ups for {result['model']} with {engine}\n", rows, align_right=True)
    if result["fits"] is None:
        print("\nOctavo cannot size this model's cache, so these are only the set-ups that hold its weights.")
    else:
        print(
            "\n~ This rests on an estimate of the engine's overheads. --max-model-len sets the context that must fit."
        )
    print_paragraph([result["plan_command"]])


def _engine(result: dict[str, Any]) -> str:
    return f"{ENGINE_TITLES[result['engine']]} {result['engine_version']}"


def print_plan(result: dict[str, Any]) -> None:
    columns, engine = [_column(name, result) for name in result["schemes"]], ENGINE_TITLES[result["engine"]]
    title = f"{result['model']} on {result['devices']} x {result['hardware']} with {_engine(result)}\n"
    for part in _parts(columns):
        rows = [[label, *(column[label] for column in part)] for label in part[0]]
        print_rows(title, rows, align_right=True)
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
    print_paragraph(finding_lines(result["findings"]))
    caution = "# This will not start until the errors above are dealt with." if result["starts"] is False else None
    print_paragraph([line for line in (result["quantize_command"], caution, result["command"]) if line])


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
        "Fits": YES_OR_NO[fit["fits"]],
        "Starts": YES_OR_NO[fit["starts"]],
        "Speed": fit["speed"],
    }


def _figure(value: float | None, template: str) -> str:
    return "unknown" if value is None else template.format(value)
