"""Whole-process time and peak memory against a peer, on the same job.

    python benchmarks/peer_speed.py PEER fp8
    python benchmarks/peer_speed.py PEER gptq --calib wikitext2-validation.jsonl --texts wikitext2-test.jsonl
    python benchmarks/peer_speed.py PEER autoround --calib ... --texts ... --steps 200

PEER is a Python that has llmcompressor and auto-round. The tools take turns; figures are medians. Download the model
first. The peer is run in each of `--dtypes`, because which is quicker depends on the CPU.
"""

import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import common

# The model, Octavo's flags and the peer's recipe.
JOBS = {
    "fp8": (common.GRANITE, "--scheme fp8", "fp8"),
    "gptq": (common.SMOLLM, "--method gptq", "w8a8+smooth+gptq+fastest"),
    "autoround": (common.SMOLLM, "--method autoround --scheme w8a16", "autoround"),
}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--calib", type=Path)
    parser.add_argument("--texts", nargs="+", default=[])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, flags, recipe = JOBS[args.job]

    with tempfile.TemporaryDirectory() as scratch:
        shared = ["--calib", common.calibration(args.calib, Path(scratch))] if args.calib else []
        shared += ["--steps", args.steps] if args.steps else []

        def theirs(dtype: str, out: Path) -> common.Run:
            return common.peer(args.peer, model, out, recipe, "--dtype", dtype, *shared)

        def ours(out: Path) -> common.Run:
            return common.quantize(model, out, "--no-verify", "--seq-len", common.LENGTH, *flags.split(), *shared)[0]

        tools: dict[str, Callable[[Path], common.Run]] = {
            f"Peer, {kind}": partial(theirs, kind) for kind in args.dtypes
        }
        tools["Octavo"] = ours
        runs: dict[str, list[common.Run]] = {name: [] for name in tools}
        for _ in range(args.rounds):
            for name, tool in tools.items():
                shutil.rmtree(Path(scratch, name), ignore_errors=True)
                runs[name].append(tool(Path(scratch, name)))
        # auto-round writes into a folder of its own naming.
        folders = [next(Path(scratch, name).rglob("config.json")).parent for name in tools]
        scores = common.score(model, folders, args.texts) if args.texts else [[]] * len(tools)

    seconds = {name: sorted(run.seconds for run in found) for name, found in runs.items()}
    best = min(statistics.median(times) for name, times in seconds.items() if name != "Octavo")
    print("| Tool | Seconds (range) | Speed | Peak, GiB | KL |\n|---|---|---|---|---|")
    for (name, times), row in zip(seconds.items(), scores, strict=True):
        median, peak = statistics.median(times), max(run.peak_gib for run in runs[name])
        spread, kl = f"{times[0]:.1f} to {times[-1]:.1f}", ", ".join(f"{score:.5f}" for score in row)
        print(f"| {name} | {median:.1f} ({spread}) | {best / median:.2f} | {peak:.2f} | {kl} |")


if __name__ == "__main__":
    main()
