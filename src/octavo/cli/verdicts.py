"""Printing what `check`, `plan` and `serve` found."""

from collections.abc import Callable
from typing import Any

from octavo.cli.printing import print_rows

_SPEEDS = {
    "faster": "faster than 16 bits, by its kind of kernel",
    "smaller": "only smaller: its products stay 16-bit, which helps small batches and not large ones",
    "slower": "slower than 16 bits",
    "same": "that of 16 bits",
    "unknown": "unknown",
}
_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_EVIDENCE = {"ran": "run", "read": "read, not run", "reported": "reported, not run"}
_OUTCOMES = {"started": "No failure", "failed": "A failure", "not-started": "No sign of a start"}
_OUTCOMES |= {"not-a-log": "No log of vLLM's"}
_LOGGED = {"vllm": "vLLM {}", "weights_gib": "weights {} GiB", "kv_memory_gib": "cache {} GiB"}
_LOGGED |= {"kv_tokens": "{:,} tokens", "max_concurrency": "{}x"}


def finding_lines(findings: list[dict[str, Any]]) -> list[str]:
    lines = []
    for one in findings:
        lines += [f"{one['level'].capitalize():<9}{one['message']}"]
        origin = f"[{_EVIDENCE[one['evidence']]}; vLLM {one['versions']}; {one['source']}]" if one["versions"] else ""
        lines += [
            f"{'':<9}{text}" for text in (one["remedy"], one["command"] and f"$ {one['command']}", origin) if text
        ]
    return lines


def _print_findings(findings: list[dict[str, Any]]) -> None:
    if findings:
        print("", *finding_lines(findings), sep="\n")


def print_check(result: dict[str, Any]) -> None:
    rows = {"Format": ", ".join([result["format"], *result["schemes"]])}
    rows["Hashes"] = "compared with octavo.json" if result["hashed"] else "none on record"
    if result["provenance"] is not None:
        rows["Recipe"] = "the same" if result["provenance"] else "differs"
    if result["target"]:
        rows["Starts"] = f"{_ANSWERS[result['starts']]}, on {result['target']}"
    if result["kernels"] and result["starts"] is not False:
        shown = (one for one in result["kernels"] if one["name"] != "float" or one["share"] >= 0.01)
        kernels = (f"{one['name']} ({one['share']:.0%}; {_EVIDENCE[one['evidence']]})" for one in shown)
        rows |= {"Kernels": ", ".join(kernels), "Speed": _SPEEDS[result["speed"]]}
    unsure = any(one["level"] == "unknown" for one in result["findings"])
    outcome = "Failed" if not result["ok"] else "No fault found, but not all is known" if unsure else "Passed"
    print_rows(f"{outcome}: {result['checkpoint']}", rows)
    _print_findings(result["findings"])


def print_log(file: str, result: dict[str, Any]) -> None:
    logged = ", ".join(_LOGGED[key].format(value) for key, value in result["logged"].items() if value is not None)
    headline = _OUTCOMES[result["outcome"]]
    if result["ok"] and any(finding["id"] == "other-error" for finding in result["findings"]):
        headline = "A start, but also errors,"
    print_rows(f"{headline} in {file}", {"Logged": logged} if logged else {})
    _print_findings(result["findings"])


def print_plan(result: dict[str, Any]) -> None:
    mark = "~" if result["estimated"] else ""
    forms: dict[str, Callable[[dict[str, Any]], str]] = {
        "Weights, GiB": lambda one: f"{one['weights_bytes'] / 2**30:.2f}",
        "  on each device": lambda one: f"{one['weights_bytes_per_device'] / 2**30:.2f}",
        "Cache on each, GiB": lambda one: f"{mark}{one['kv_memory_bytes'] / 2**30:.2f}",
        "KV tokens": lambda one: f"{mark}{one['kv_tokens']:,}",
        "Concurrency": lambda one: f"{mark}{one['max_concurrency']:.2f}x",
        "  at this context": lambda one: f"{one['max_model_len']:,}",
        "Longest context": lambda one: f"{mark}{one['longest_context']:,}",
        "Tensor parallel": lambda one: ",".join(map(str, one["tensor_parallel_sizes"])),
        "Fits": lambda one: _ANSWERS[one["fits"]],
        "Starts": lambda one: _ANSWERS[one["starts"]],
        "Speed": lambda one: one["speed"],
    }
    unwanted = ["  on each device"] * (result["tp"] == 1)
    unwanted += list(forms)[2:6] if result["kv_tokens"] is None else []
    columns = result["schemes"]
    table = [["", *(f"{name}{'*' * (name == result['scheme'])}" for name in columns)]]
    table += [[label, *map(form, columns.values())] for label, form in forms.items() if label not in unwanted]
    width = max(len(cell) for row in table for cell in row[1:]) + 2
    print(f"{result['model']} on {result['tp']} x {result['hardware']} with vLLM {result['vllm']}\n")
    for label, *cells in table:
        print(f"{label:<19}{''.join(cell.rjust(width) for cell in cells)}")
    chosen = "the original" if result["scheme"] == "original" else f"{result['scheme']} in {result['format']}"
    print(f"\n* The commands are for {chosen}. The scheme that suits this hardware is {result['suggested_scheme']}.")
    if mark and result["kv_tokens"] is not None:
        print("~ Rests on an estimate of vLLM's overheads. --kv-memory takes the size that its log gives.")
    _print_findings(result["findings"])
    caution = "# This will not start until the errors above are dealt with." if result["starts"] is False else None
    print("", *filter(None, (result["quantize_command"], caution, result["command"])), sep="\n")
