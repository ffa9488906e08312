"""How long `octavo plan` takes as a whole process.

python benchmarks/plan_time.py Qwen3.6-35B-A3B/config.json --gpu 3090 --tp 2 --scheme w8a16
"""

import statistics
import sys

import common

ROUNDS = 11

if __name__ == "__main__":
    seconds = [common.run(sys.executable, "-m", "octavo", "plan", *sys.argv[1:]).seconds for _ in range(ROUNDS)]
    print(f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
