"""What the benchmarks share: running Octavo or a peer as a whole process, making inputs and printing tables."""

import argparse
import json
import os
import random
import statistics
import string
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAMPLES, LENGTH = 32, 512  # for calibration
# OpenVINO's tools send telemetry unless this is set.
os.environ.setdefault("CI", "true")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_gib: float  # maximum resident set size
    stdout: str


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: object) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def time_range(runs: list[Run]) -> str:
    seconds = [run.seconds for run in runs]
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"


def run(*command: object) -> Run:
    """A child's peak memory starts at its parent's size, so measure it from a process without torch."""
    started = time.perf_counter()
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return Run(time.perf_counter() - started, usage.ru_maxrss / 2**20, stdout)


def medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds for each call. The calls alternate, so that a busy moment on the host slows them alike."""
    seconds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*seconds, strict=True)), strict=True))


def calibration(path: Path, folder: Path) -> Path:
    """Copy the first articles that are long enough to fill a sample, so that every tool gets the same ones."""
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if len(line) > 6 * LENGTH][:SAMPLES]
    if len(lines) < SAMPLES:
        sys.exit(f"{path} has only {len(lines)} long records.")
    (folder / "calibration.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return folder / "calibration.jsonl"


def quantize(model: object, out: Path, *flags: object) -> tuple[Run, dict]:
    result = run(sys.executable, "-m", "octavo", "quantize", model, "-o", out, "--overwrite", "--json", *flags)
    return result, json.loads(result.stdout)


def peer(python: Path, model: object, out: Path, recipe: str, *flags: object) -> Run:
    return run(python, Path(__file__).with_name("peer.py"), model, out, recipe, *flags)


def score(model: str, checkpoints: Iterable[Path], texts: list[str], *flags: object) -> list[list[float]]:
    result = run(sys.executable, Path(__file__).with_name("score.py"), model, *checkpoints, *flags, "--texts", *texts)
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("[")]


def depth(config: Path) -> int:
    fields = json.loads(config.read_text())
    return fields.get("text_config", fields)["num_hidden_layers"]


def shape(argument: str) -> tuple[Path, int]:
    """Parse CONFIG[:LAYERS]. The default is all of the config's layers."""
    name, _, layers = argument.partition(":")
    config = Path(name).absolute()
    return config, int(layers or depth(config))


def random_model(config: Path, out: Path, layers: int, *flags: str) -> Path:
    run(sys.executable, Path(__file__).with_name("random_model.py"), config, out, layers, *flags)
    return out


def random_text(path: Path, samples: int, length: int) -> Path:
    """Write records that a byte-level tokenizer truncates to exactly `length` tokens."""
    letters = partial(random.Random(0).choices, string.ascii_lowercase + " " * 6, k=length + 1)
    path.write_text("".join(json.dumps({"text": f"a{''.join(letters())}z"}) + "\n" for _ in range(samples)))
    return path
