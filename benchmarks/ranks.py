"""The GPTQ job of peer_speed.py on one rank and on several, each with one thread: whole-process time, and the score.

    python benchmarks/ranks.py wikitext2-validation.jsonl --texts wikitext2-test.jsonl --ranks 1 2

The counts take turns; times are medians. The machine needs a core for each rank.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import common


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("calib", type=Path)
    parser.add_argument("--texts", nargs="+", required=True)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    with tempfile.TemporaryDirectory() as scratch:
        job = ["-m", "octavo", "quantize", common.SMOLLM, "--method", "gptq", "--no-verify", "--overwrite", "--json"]
        job += ["--device", "cpu", "--seq-len", common.LENGTH, "--calib", common.calibration(args.calib, Path(scratch))]
        runs: dict[int, list[common.Run]] = {count: [] for count in args.ranks}
        for _ in range(args.rounds):
            for count in runs:
                # One rank is spared the launcher, as a user would spare it.
                launcher = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", count]
                runs[count].append(
                    common.run(sys.executable, *launcher * (count > 1), *job, "-o", f"{scratch}/{count}")
                )
        scores = common.score(common.SMOLLM, [Path(scratch, str(count)) for count in runs], args.texts)

    seconds = {count: sorted(run.seconds for run in found) for count, found in runs.items()}
    print("| Ranks | Seconds (range) | Speed | KL | Rank 0's stages in the last run, s |\n|---|---|---|---|---|")
    for (count, times), row in zip(seconds.items(), scores, strict=True):
        median, kl = statistics.median(times), ", ".join(f"{score:.5f}" for score in row)
        stages = ", ".join(
            f"{name} {value:.1f}" for name, value in json.loads(runs[count][-1].stdout)["seconds"].items()
        )
        speed = statistics.median(seconds[args.ranks[0]]) / median
        print(f"| {count} | {median:.1f} ({times[0]:.1f} to {times[-1]:.1f}) | {speed:.2f} | {kl} | {stages} |")


if __name__ == "__main__":
    main()
