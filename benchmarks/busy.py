"""The default `quantize`, and decoding with `run`, alone and beside one process that keeps a core busy.

    python benchmarks/busy.py [--model MODEL]

The two conditions alternate, and times are medians. Decoding is timed without loading.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import common

PROMPT = "Write a long story about a lighthouse keeper."


def beside_busy_process(work: Callable[[], float]) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return work()
        finally:
            busy.kill()


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default=common.SMOLLM)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")

        def quantize() -> float:
            return common.quantize(args.model, out)[0].seconds

        def decode() -> float:
            answer = json.loads(common.run(sys.executable, "-m", "octavo", "run", out, PROMPT, "--json").stdout)
            return 1e3 * answer["seconds"] / answer["tokens"]

        common.print_header("Work", "Alone", "Beside a busy process", "Ratio")
        for name, work in {"Quantizing, s": quantize, "Decoding, ms a token": decode}.items():
            rounds = [(work(), beside_busy_process(work)) for _ in range(args.rounds)]
            alone, beside = map(statistics.median, zip(*rounds, strict=True))
            common.print_row(name, f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.2f}")


if __name__ == "__main__":
    main()
