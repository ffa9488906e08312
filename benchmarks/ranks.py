"""GPTQ and data-free FP8 on one rank and on several, each with one thread.

    python benchmarks/ranks.py wikitext2-validation.jsonl --ranks 1 2

The rank counts alternate, and times are medians. The machine needs a core for each rank. Every rank imports the
libraries and prepares the job, so the time after that is given too.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import common


def compare(name: str, job: list[object], counts: list[int], rounds: int, out: Path) -> None:
    command = "-m", "octavo", "quantize", *job, "--no-verify", "--overwrite", "--json", "--device", "cpu", "-o", out
    runs: dict[int, list[common.Run]] = {count: [] for count in counts}
    for _ in range(rounds):
        for count in counts:
            # A user would not start a single rank through torchrun.
            launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", count]
            runs[count].append(common.run(sys.executable, *(launcher if count > 1 else []), *command))

    def after_preparing(run: common.Run) -> float:
        return sum(seconds for stage, seconds in json.loads(run.stdout)["seconds"].items() if stage != "prepare")

    whole = {count: statistics.median(run.seconds for run in runs[count]) for count in counts}
    work = {count: statistics.median(map(after_preparing, runs[count])) for count in counts}
    files = {count: json.loads(runs[count][-1].stdout)["files"] for count in counts}
    for count in counts:
        speed_ups = (f"{seconds[count]:.1f} ({seconds[counts[0]] / seconds[count]:.2f})" for seconds in (whole, work))
        common.print_row(name, count, *speed_ups, files[count] == files[counts[0]])


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("calib", type=Path)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    common.print_header("Job", "Ranks", "Whole process, s", "After preparing, s", "Same bytes")
    with tempfile.TemporaryDirectory() as scratch:
        data = ["--seq-len", common.LENGTH, "--calib", common.calibration(args.calib, Path(scratch))]
        jobs = {"GPTQ": [common.SMOLLM, "--method", "gptq", *data], "FP8": [common.GRANITE, "--scheme", "fp8"]}
        for name, job in jobs.items():
            compare(name, job, args.ranks, args.rounds, Path(scratch, "out"))


if __name__ == "__main__":
    main()
