"""`octavo check`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import octavo
from octavo.cli import printing
from octavo.cli.options import GPU_HELP, Driver, Engine, Json, KvCache, Tp, Vllm, arguments, flag

SPEEDS = {
    "faster": "faster than 16 bits, judging by the kind of kernel",
    "smaller": "only smaller: its matmuls stay 16-bit, which helps small batches and not large ones",
    "slower": "slower than 16 bits",
    "same": "the same as 16 bits",
    "unknown": "unknown",
}
LOG_OUTCOMES = {
    "started": "No failure",
    "failed": "A failure",
    "not-started": "No sign of a start",
    "not-a-log": "No vLLM log",
}
LOGGED_VALUES = {
    "vllm": "vLLM {}",
    "weights_gib": "weights {} GiB",
    "kv_memory_gib": "KV cache {} GiB",
    "kv_tokens": "{:,} tokens",
    "max_concurrency": "concurrency {}x",
}


def check(
    context: typer.Context,
    checkpoint: Annotated[str | None, Argument(metavar="CHECKPOINT", help="A folder or a Hub id.")] = None,
    gpu: Annotated[str | None, flag("NAME", GPU_HELP)] = None,
    tp: Tp = 1,
    vllm: Vllm = None,
    engine: Engine = None,
    driver: Driver = None,
    kv_cache: KvCache = None,
    recipe: Annotated[str | None, flag("FILE", "Check that the checkpoint was made by this recipe.")] = None,
    log: Annotated[str | None, Option("--log", metavar="FILE", help="Diagnose a vLLM log instead.")] = None,
    as_json: Json = False,
) -> None:
    """Check that a checkpoint is intact and will start in vLLM, or find out why vLLM failed."""
    with printing.reporting(as_json):
        result = octavo.check(**arguments(context))
        if as_json:
            printing.print_json(result)
        elif log is not None:
            _print_log_result(log, result)
        else:
            _print_result(result)
    if result.get("outcome") == "not-a-log":
        raise typer.Exit(octavo.OctavoError.exit_status)
    raise typer.Exit(not result["ok"])


def _print_result(result: dict[str, Any]) -> None:
    rows = {"Format": ", ".join([result["format"], *result["schemes"]])}
    rows["Hashes"] = "compared with octavo.json" if result["hashed"] else "none on record"
    if result["provenance"] is not None:
        rows["Recipe"] = "the same" if result["provenance"] else "differs"
    if result["target"]:
        rows["Starts"] = f"{printing.YES_OR_NO[result['starts']]}, on {result['target']}"
    if result["kernels"] and result["starts"] is not False:
        rows["Kernels"] = ", ".join(
            f"{kernel['name']} ({kernel['share']:.0%}; {printing.EVIDENCE[kernel['evidence']]})"
            for kernel in result["kernels"]
            if kernel["name"] != "float" or kernel["share"] >= 0.01
        )
        rows["Speed"] = SPEEDS[result["speed"]]
    if not result["ok"]:
        outcome = "Failed"
    elif any(finding["level"] == "unknown" for finding in result["findings"]):
        outcome = "No fault found, but not all is known"
    else:
        outcome = "Passed"
    printing.print_rows(f"{outcome}: {result['checkpoint']}", rows.items())
    printing.print_paragraph(printing.finding_lines(result["findings"]))


def _print_log_result(file: str, result: dict[str, Any]) -> None:
    outcome = LOG_OUTCOMES[result["outcome"]]
    if result["ok"] and any(finding["id"] == "other-error" for finding in result["findings"]):
        outcome = "A start, but also errors,"
    logged = [LOGGED_VALUES[key].format(value) for key, value in result["logged"].items() if value is not None]
    printing.print_rows(f"{outcome} in {file}", [["Logged", ", ".join(logged)]] if logged else [])
    printing.print_paragraph(printing.finding_lines(result["findings"]))
