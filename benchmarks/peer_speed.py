"""Whole-process time and peak memory to make an FP8 checkpoint, against llm-compressor.

    python benchmarks/peer_speed.py PEER_VENV/bin/python

The two take turns, after one run each that is not counted and that downloads the model. Figures are medians.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import common


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("peer", type=Path, help="a Python that has llmcompressor")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    runs: dict[str, list[common.Run]] = {"llm-compressor": [], "Octavo": []}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        for _ in range(args.rounds + 1):
            runs["llm-compressor"].append(common.peer(args.peer, args.model, out, "fp8"))
            shutil.rmtree(out)
            runs["Octavo"].append(common.quantize(args.model, out, "--scheme", "fp8", "--no-verify")[0])
            shutil.rmtree(out)

    seconds = {name: sorted(run.seconds for run in found[1:]) for name, found in runs.items()}
    print("| Tool | Seconds (range) | Speed | Peak, GiB |\n|---|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        speed = statistics.median(seconds["llm-compressor"]) / median
        peak = max(run.peak_gib for run in runs[name][1:])
        print(f"| {name} | {median:.1f} ({times[0]:.1f} to {times[-1]:.1f}) | {speed:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
