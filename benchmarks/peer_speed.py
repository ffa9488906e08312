"""Whole-process time and peak memory against llm-compressor and auto-round, on the same jobs.

    python benchmarks/peer_speed.py PEER wikitext2-validation.jsonl --texts wikitext2-test.jsonl [--jobs gptq]

PEER is a Python that has both tools. The tools alternate, and times are medians. Download the models first.
Where a job calibrates, the peer runs in each of `--dtypes`, because which is faster depends on the CPU.
"""

import argparse
import shutil
import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import common


@dataclass(frozen=True)
class Job:
    model: str
    flags: list[str]
    peer_recipes: list[str]
    calibrated: bool = True
    rounds: int = 1


JOBS = {
    "fp8": Job(
        common.GRANITE,
        ["--scheme fp8", "--scheme fp8 --preset fast"],
        ["fp8", "model-free"],
        calibrated=False,
        rounds=3,
    ),
    "gptq": Job(common.SMOLLM, ["--method gptq"], ["w8a8+smooth+gptq+fastest"]),
    "autoround": Job(common.SMOLLM, ["--method autoround --scheme w8a16"], ["autoround"]),
}


def compare(name: str, args: argparse.Namespace, scratch: Path) -> None:
    job, shared, dtypes = JOBS[name], [], ["auto"]
    if job.calibrated:
        shared, dtypes = ["--calib", common.calibration(args.calib, scratch)], args.dtypes
    if name == "autoround":
        shared += ["--steps", args.steps]
    if "model-free" in job.peer_recipes:
        common.peer(args.peer, job.model, scratch / "unstacked", "unstack")

    def run_peer(recipe: str, dtype: str, out: Path) -> common.Run:
        model = scratch / "unstacked" if recipe == "model-free" else job.model
        return common.peer(args.peer, model, out, recipe, "--dtype", dtype, *shared)

    def run_octavo(own_flags: str, out: Path) -> common.Run:
        flags = "--no-verify", "--seq-len", common.LENGTH, *own_flags.split(), *shared
        return common.quantize(job.model, out, *flags)[0]

    peers = product(job.peer_recipes, dtypes)
    tools = {f"Peer, {recipe}, {dtype}": partial(run_peer, recipe, dtype) for recipe, dtype in peers}
    tools |= {f"Octavo {flags}": partial(run_octavo, flags) for flags in job.flags}
    runs: dict[str, list[common.Run]] = {label: [] for label in tools}
    for _ in range(args.rounds or job.rounds):
        for label, tool in tools.items():
            shutil.rmtree(scratch / label, ignore_errors=True)
            runs[label].append(tool(scratch / label))

    seconds = {label: statistics.median(run.seconds for run in runs[label]) for label in tools}
    fastest_peer = min(median for label, median in seconds.items() if label.startswith("Peer"))
    for label in tools:
        scores = []
        if args.texts and job.calibrated:
            # auto-round writes into a subfolder that it names itself.
            checkpoint = next((scratch / label).rglob("config.json")).parent
            (scores,) = common.score(job.model, [checkpoint], args.texts)
        peak = max(run.peak_gib for run in runs[label])
        speed_up, kl = fastest_peer / seconds[label], ", ".join(f"{score:.5f}" for score in scores)
        common.print_row(name, label, common.time_range(runs[label]), f"{speed_up:.2f}", f"{peak:.2f}", kl)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("calib", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--texts", nargs="+", help="score the calibrated jobs on these")
    parser.add_argument("--steps", type=int, default=10, help="AutoRound's steps for each block")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, help="default: 3 for fp8, and 1 for the others")
    args = parser.parse_args()

    common.print_header("Job", "Tool", "Seconds (range)", "Speed-up", "Peak, GiB", "KL")
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, args, Path(scratch))


if __name__ == "__main__":
    main()
