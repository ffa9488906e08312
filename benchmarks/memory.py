"""Peak memory and time of `octavo quantize`, with its defaults, on random full-width models.

    python benchmarks/memory.py Qwen3-8B/config.json --layers 4 36

Each model is written to a temporary folder (TMPDIR), which needs 1.6 times its size, and is removed afterwards.
The time for the whole model is projected along the line through the first two depths.
"""

import json
import sys
import tempfile
from pathlib import Path

import common


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4])
    args = parser.parse_args()

    print(
        "| Layers | Source, GB | Output, GB | Peak, GiB | Quantize, s | Verify, s | Process, s | KL |\n"
        + "|---" * 8
        + "|"
    )
    seconds = []
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            common.run(sys.executable, Path(__file__).with_name("random_model.py"), args.config, source, layers)
            run, record = common.quantize(source, Path(scratch, "out"))
        sizes = f"{record['source']['weights_bytes'] / 1e9:.1f} | {record['weights_bytes'] / 1e9:.1f}"
        verifying = record["seconds"].pop("verify")
        times = " | ".join(f"{taken:.0f}" for taken in (sum(record["seconds"].values()), verifying, run.seconds))
        print(f"| {layers} | {sizes} | {run.peak_gib:.2f} | {times} | {record['verification']['kl']:.4f} |", flush=True)
        seconds.append(run.seconds)

    if len(seconds) > 1:
        config = json.loads(args.config.read_text())
        depth = config.get("text_config", config)["num_hidden_layers"]
        per_block = (seconds[1] - seconds[0]) / (args.layers[1] - args.layers[0])
        print(f"\nProjected for all {depth} layers: {(seconds[0] + per_block * (depth - args.layers[0])) / 60:.0f} min")


if __name__ == "__main__":
    main()
