"""The results of `check`."""

import textwrap
from typing import Any

from octavo.display.text import EVIDENCE, YES_OR_NO, finding_lines, print_paragraph, print_rows
from octavo.util.files import PathLike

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
    "not-a-log": "No log of vLLM's or SGLang's",
}
LOGGED_VALUES = {
    "vllm": "vLLM {}",
    "weights_gib": "weights {} GiB",
    "kv_memory_gib": "KV cache {} GiB",
    "kv_tokens": "{:,} tokens",
    "max_concurrency": "concurrency {}x",
}


def print_verdict(log: PathLike | None, result: dict[str, Any]) -> None:
    if log is not None:
        _print_log_result(log, result)
    elif "launches" in result:
        for index, launch in enumerate(result["launches"]):
            print(end="\n" if index else "")
            _print_launch(launch)
    else:
        _print_result(result)


def _print_result(result: dict[str, Any]) -> None:
    rows = {"Format": ", ".join([result["format"], *result["schemes"]])}
    rows["Hashes"] = "compared with octavo.json" if result["hashed"] else "none on record"
    if result["provenance"] is not None:
        rows["Recipe"] = "the same" if result["provenance"] else "differs"
    print_rows(f"{_outcome(result)}: {result['checkpoint']}", (rows | _target_rows(result)).items())
    print_paragraph(finding_lines(result["findings"]))


def _print_launch(launch: dict[str, Any]) -> None:
    rows = {"Release": f"vLLM {launch['vllm']}"} if not launch["target"] else {}
    if launch["checkpoint"]:
        rows["Model"] = f"{launch['checkpoint']} ({', '.join([launch['format'], *launch['schemes']])})"
    rows |= _target_rows(launch)
    if launch["memory"]:
        rows["Memory"] = _memory(launch["memory"])
    subject = f"the service {launch['service']}" if launch["service"] else "the command"
    print_rows(f"{_outcome(launch)}: {subject}", rows.items())
    print_paragraph(finding_lines(launch["findings"]))
    if launch["changed"]:
        left = f" No flag resolves {', '.join(launch['uncorrected'])}." if launch["uncorrected"] else ""
        corrected = textwrap.indent(launch["compose"].rstrip(), "    ") if launch["compose"] else launch["command"]
        print_paragraph([f"# This is the corrected command.{left}", corrected])


def _outcome(result: dict[str, Any]) -> str:
    if not result["ok"]:
        return "Failed"
    is_known = all(finding["level"] != "unknown" for finding in result["findings"])
    return "Passed" if is_known else "No fault found, but not all is known"


def _target_rows(result: dict[str, Any]) -> dict[str, str]:
    rows = {"Starts": f"{YES_OR_NO[result['starts']]}, on {result['target']}"} if result["target"] else {}
    if result["kernels"] and result["starts"] is not False:
        rows["Kernels"] = ", ".join(
            f"{kernel['name']} ({kernel['share']:.0%}; {EVIDENCE[kernel['evidence']]})"
            for kernel in result["kernels"]
            if kernel["name"] != "float" or kernel["share"] >= 0.01
        )
        rows["Speed"] = SPEEDS[result["speed"]]
    return rows


def _memory(figures: dict[str, Any]) -> str:
    verdict = {True: "fits", False: "does not fit", None: "unknown"}[figures["fits"]]
    text = f"{verdict}, with {figures['weights_bytes_per_device'] / 2**30:.2f} GiB of weights on each device"
    if not figures["kv_tokens"]:
        return text
    tokens = f"{'about ' * figures['estimated']}{figures['kv_tokens']:,} tokens"
    return f"{text} and a cache of {tokens}, for a context of {figures['max_model_len']:,}"


def _print_log_result(file: PathLike, result: dict[str, Any]) -> None:
    outcome = LOG_OUTCOMES[result["outcome"]]
    if result["ok"] and any(finding["id"] == "other-error" for finding in result["findings"]):
        outcome = "A start, but also errors,"
    logged = [LOGGED_VALUES[key].format(value) for key, value in result["logged"].items() if value is not None]
    print_rows(f"{outcome} in {file}", [["Logged", ", ".join(logged)]] if logged else [])
    print_paragraph(finding_lines(result["findings"]))
