"""`bench --engine vllm`: driving `vllm bench`, and reading its JSON."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from octavo.benchmark.peak_memory import session_peak
from octavo.deploy import findings, hardware, model_info, target
from octavo.deploy.hardware import GIB
from octavo.deploy.known_lines import endings
from octavo.deploy.plan import wants_fp8_cache
from octavo.deploy.target import Installation, Target
from octavo.deploy.vllm import capacity, command, logs
from octavo.deploy.vllm.capacity import Options
from octavo.errors import OctavoError
from octavo.models.model import Model
from octavo.results import Measure, Series, Side, Speed, Workload
from octavo.util import progress
from octavo.util.files import read_json
from octavo.util.progress import duration, log, pluralize

# `vllm bench` must not be given these flags of `vllm serve`.
_SERVER_FLAGS = "--enable-auto-tool-choice", "--tool-call-parser", "--enable-prefix-caching"
# The bytes of weights that decoding reads in a second. These are used only to estimate the time.
_CPU_BANDWIDTH, _DEVICE_BANDWIDTH = 5e9, 3e11
# A dtype is dropped if its time to first token is more than this many times that of the fastest.
_MAX_SLOWDOWN = 4
# vLLM's random prompts come out a few tokens longer than requested.
_SPARE_TOKENS = 16


@dataclass
class _Candidate:
    """One model in one dtype."""

    label: str
    model: Model
    side: Side
    dtype: str | None
    flags: list[str] = field(default_factory=list)
    results: dict[Measure, Series] = field(default_factory=dict)
    failure: str | None = None
    startup_seconds: float = 0


@dataclass(frozen=True)
class _Session:
    engine: Installation
    workload: Workload
    on_cpu: bool
    folder: Path  # for vLLM's logs and results


def describe(engine: Installation, extra: list[str], workload: Workload) -> dict[str, Any]:
    machine = _target(engine, extra)
    cpu = f"{hardware.cpu_name()}, {len(os.sched_getaffinity(0))} cores"
    return {
        "engine": f"vLLM {engine.version} with Octavo's plugin" if machine.plugin else f"vLLM {engine.version}",
        "hardware": cpu if machine.hardware.platform == "cpu" else f"{machine.tp} x {machine.hardware.name}",
        "method": f"Each figure is {pluralize(workload.repeats, 'run')} of `vllm bench`, without prefix caching.",
    }


def _target(engine: Installation, extra: list[str]) -> Target:
    return target.this_machine(engine, command.number(command.parse(extra), "--tensor-parallel-size") or 1)


def run(engine: Installation, extra: list[str], original: Model, checkpoint: Model, speed: Speed) -> None:
    """Fill in `speed` run by run. If one model crashes, the other is still measured. `extra` is the user's flags."""
    machine, workload = _target(engine, extra), speed.workload
    on_cpu = machine.hardware.platform == "cpu"
    # Every accelerator is fastest in 16 bits, which is vLLM's default.
    dtypes = ["bfloat16", "float32"] if on_cpu and "--dtype" not in command.parse(extra) else [None]
    candidates = [_Candidate("the checkpoint", checkpoint, speed.checkpoint, None)]
    candidates += [_Candidate("the original", original, speed.original, dtype) for dtype in dtypes]
    for candidate in candidates:
        candidate.flags = _flags(candidate, machine, workload, extra)
    starts = 2 * len(candidates) + 2 * workload.repeats
    log.info("This starts vLLM up to %d times, at a minute or so each. A better estimate follows the first.", starts)

    session = _Session(engine, workload, on_cpu, Path(tempfile.mkdtemp(prefix="octavo-bench-")))
    try:
        _measure_first_token(session, candidates)
        _measure_in_turns(session, _viable(candidates), "latency", 1)
        _measure_in_turns(session, _fastest_dtypes(session, _viable(candidates)), "throughput", workload.repeats)
    finally:
        speed.checkpoint.failure, speed.original.failure = _failure(candidates[:1]), _failure(candidates[1:])
        if speed.checkpoint.failure or speed.original.failure:
            log.warning("vLLM's logs are in %s.", session.folder)
        else:
            shutil.rmtree(session.folder)


def _measure_first_token(session: _Session, candidates: list[_Candidate]) -> None:
    estimated = False
    for candidate in candidates:
        _measure(session, candidate, "first_token")
        if not candidate.failure and not estimated:
            seconds = len(candidates) * _estimate(session, candidate, "latency")
            seconds += 2 * session.workload.repeats * _estimate(session, candidate, "throughput")
            log.info("This will take about %s more.", duration(seconds))
            estimated = True


def _measure_in_turns(session: _Session, candidates: list[_Candidate], measure: Measure, rounds: int) -> None:
    schedule = [(candidate, _estimate(session, candidate, measure)) for candidate in candidates] * rounds
    with progress.bar(sum(seconds for _, seconds in schedule)) as step:
        for candidate, seconds in schedule:
            step(f"Timing {candidate.label}: {measure}", seconds)
            if not candidate.failure:
                _measure(session, candidate, measure)


def _viable(candidates: list[_Candidate]) -> list[_Candidate]:
    return [
        candidate
        for candidate in candidates
        if not candidate.failure
        and (best := candidate.side.first_token)
        and candidate.results["first_token"].median <= _MAX_SLOWDOWN * best.median
    ]


def _fastest_dtypes(session: _Session, candidates: list[_Candidate]) -> list[_Candidate]:
    """For each model, the candidate with the best estimated throughput."""
    by_model = groupby(candidates, lambda candidate: candidate.label)
    return [min(group, key=lambda candidate: _estimate(session, candidate, "throughput")) for _, group in by_model]


def _failure(candidates: list[_Candidate]) -> str | None:
    """Why a model failed. A dtype that never started does not count if another dtype did."""
    started = [candidate for candidate in candidates if candidate.results]
    return next((candidate.failure for candidate in started or candidates if candidate.failure), None)


def _estimate(session: _Session, candidate: _Candidate, measure: Measure) -> float:
    """The seconds that one call of `vllm bench` will take."""
    workload, first_token = session.workload, candidate.results["first_token"].median
    if "latency" in candidate.results:
        latency = candidate.results["latency"].median
    else:
        bandwidth = _CPU_BANDWIDTH if session.on_cpu else _DEVICE_BANDWIDTH
        latency = first_token + workload.output_len * candidate.model.parameter_count("") / bandwidth
    if measure == "latency":
        return candidate.startup_seconds + (workload.repeats + 1) * latency
    # In a large batch, an output token costs about twice as much as an input token.
    batch_seconds = first_token * (1 + 2 * workload.output_len / workload.input_len)
    return candidate.startup_seconds + 2 * latency + workload.num_prompts / workload.batch_size * batch_seconds


def _flags(candidate: _Candidate, machine: Target, workload: Workload, extra: list[str]) -> list[str]:
    source, length = candidate.model.source, workload.input_len + workload.output_len + _SPARE_TOKENS
    flags: command.Flags = {"--max-model-len": str(length)}
    with suppress(OctavoError):  # vLLM may still run a model that we cannot plan for.
        info = model_info.from_config(source, source.name)
        options = Options(fp8_cache=wants_fp8_cache(None, info, machine), vision=False)
        limits = command.Limits(min(length, info.shape.context))
        if machine.hardware.platform == "cpu" and (cache := capacity.cache(info.shape, machine, options)):
            # Without a limit, the CPU backend takes nearly all memory for its KV cache.
            blocks = max(workload.num_prompts, workload.batch_size) * cache.request_blocks(length) + 1
            size = blocks * cache.block_bytes * (2 if candidate.dtype == "float32" else 1)
            limits = replace(limits, cache_bytes=min(size, machine.hardware.memory // 3))
        flags = command.flags(source, info, machine, options, limits)
    flags = {flag: value for flag, value in flags.items() if flag not in _SERVER_FLAGS}
    flags["--no-enable-prefix-caching"] = None
    if candidate.dtype:
        flags["--dtype"] = candidate.dtype
    return ["--model", str(source.folder), *command.words(command.without(flags, command.parse(extra))), *extra]


def _subcommand(session: _Session, measure: Measure) -> list[str]:
    workload = session.workload
    if measure == "throughput":
        text = f"throughput --random-input-len {workload.input_len} --random-output-len {workload.output_len}"
        text += f" --dataset-name random --num-prompts {workload.num_prompts}"
        if target.parse_version(session.engine.version) >= target.parse_version(target.TESTED):
            text += " --num-warmups 1"
    else:
        output_len = workload.output_len if measure == "latency" else 1
        text = f"latency --input-len {workload.input_len} --output-len {output_len} --batch-size {workload.batch_size}"
        text += f" --num-iters-warmup 1 --num-iters {workload.repeats}"
    return text.split()


def _measure(session: _Session, candidate: _Candidate, measure: Measure) -> None:
    """Call `vllm bench` once, and record its result or its failure."""
    number = len(list(session.folder.glob("*.log"))) + 1
    log_file = session.folder / f"{number}-{candidate.label.split()[-1]}-{measure}.log"
    result_file = log_file.with_suffix(".json")
    arguments = [*_subcommand(session, measure), "--output-json", str(result_file), *candidate.flags]
    started = time.perf_counter()
    status, peak = _call([session.engine.program, "bench", *arguments], log_file)
    diagnosis = _read_log(log_file)
    try:
        runs = _runs(read_json(result_file), measure, session.workload)
    except (OSError, OctavoError, LookupError, TypeError, ValueError, ArithmeticError):
        candidate.failure = _failure_message(diagnosis, status).replace(str(candidate.model.source.folder), "DIR")
        log.warning("vLLM failed on %s%s.", candidate.label, f" in {candidate.dtype}" if candidate.dtype else "")
        return

    if earlier := candidate.results.get(measure):
        runs = earlier.runs + runs
    series = candidate.results[measure] = Series.of(runs, candidate.dtype)
    side, best = candidate.side, getattr(candidate.side, measure)
    if measure == "throughput" or not best or series.median < best.median:
        setattr(side, measure, series)
    if measure == "first_token":
        measuring_seconds = (session.workload.repeats + 1) * series.median
        candidate.startup_seconds = max(time.perf_counter() - started - measuring_seconds, 0)
    if measure == "throughput":
        side.device_weights_bytes = int((diagnosis["logged"].get("weights_gib") or 0) * GIB) or None
        # Otherwise vLLM fills the memory whatever the model. An accelerator's memory is not in the resident set.
        if "--kv-cache-memory-bytes" in candidate.flags:
            side.peak_bytes = max(peak, side.peak_bytes or 0) or None


def _runs(result: dict[str, Any], measure: Measure, workload: Workload) -> list[float]:
    if measure == "throughput":  # vLLM's own rate counts the input tokens too.
        runs = [result["num_requests"] * workload.output_len / result["elapsed_time"]]
    else:
        runs = result["latencies"]
    if not min(runs) > 0:
        raise ValueError(runs)
    return [float(run) for run in runs]


def _call(words: list[str], log_file: Path) -> tuple[int, int]:
    """Run vLLM, end any workers that it leaves behind, and return its exit status and peak memory."""
    # vLLM's processes would otherwise connect to each other on the machine's external address.
    environment = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"} | dict(os.environ)
    with log_file.open("wb") as file:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    peak = 0
    try:
        while process.poll() is None:
            peak = max(peak, session_peak(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait(), peak


def _read_log(log_file: Path) -> dict[str, Any]:
    try:
        return logs.read(log_file)
    except OctavoError:  # Even if the log is too large to read, vLLM's result and its exit status count.
        return {"outcome": "not-started", "findings": [], "logged": {}}


def _failure_message(diagnosis: dict[str, Any], status: int) -> str:
    if diagnosis["outcome"] == "failed":
        return findings.sentence(findings.Finding(**diagnosis["findings"][0]))
    if crash := endings.CRASHES.get(-status):
        return f"vLLM was ended by {signal.Signals(-status).name}. {crash.meaning} {crash.remedy}"
    return f"vLLM ended with status {status} and wrote no result, and its log shows no cause that Octavo knows."
