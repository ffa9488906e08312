"""On a GPU: the 8-bit matmuls against bfloat16, and each method on the shapes of Qwen3-0.6B and Qwen3-8B.

Weights and text are random, so nothing is downloaded. The 8B shape needs 30 GB of disk. Where llm-compressor is
installed, it runs GPTQ alone, at its fastest settings, on the same models and samples. Each row is printed as soon as
it is measured, and the most useful come first, so an interruption loses little.
With `--device cpu --small`, everything runs in miniature, which tests this script and measures nothing.
"""

import json
import shutil
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import common
import torch

from octavo.kernels import dispatch
from octavo.methods import rtn
from octavo.runtime.modules import GpuLinear
from octavo.scheme import W8A8, W8A8_ASYMMETRIC, Scheme
from octavo.util import devices

QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128}
QWEN3 |= {"num_key_value_heads": 8, "max_position_embeddings": 40_960, "rope_theta": 1e6, "dtype": "bfloat16"}
# The number of layers, and the config's sizes. Only the small model's head is tied.
SHAPES = {
    "Qwen3-0.6B": (28, {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}),
    "Qwen3-8B": (36, {"hidden_size": 4096, "intermediate_size": 12_288, "num_attention_heads": 32}),
}
MINIATURE = 2, {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8}
GPTQ, PEER = "--method gptq --rotate r1r2", "llm-compressor"
# The shape, the flags and the number of samples.
JOBS = [
    ("Qwen3-0.6B", GPTQ, 44),
    ("Qwen3-8B", GPTQ, 44),
    ("Qwen3-0.6B", PEER, 44),
    ("Qwen3-0.6B", "--method rtn", 44),
    ("Qwen3-0.6B", "--scheme fp8", 0),
    ("Qwen3-0.6B", "--method autoround --scheme w8a16 --steps 10", 44),
    ("Qwen3-8B", PEER, 44),
    ("Qwen3-8B", GPTQ, 216),
]
MINIATURE_JOBS = list(dict.fromkeys(("Miniature", job, min(samples, 4)) for _, job, samples in JOBS))
SCHEMES = W8A8, W8A8_ASYMMETRIC, Scheme.named("w8a16"), Scheme.named("w8a16", 128), Scheme.named("fp8")
# Enough copies of the weight that none stays in the cache, which is 50 MB on an H100.
COPIES = 8


def seconds(calls: list[Callable[[], object]], device: torch.device) -> float:
    """Median seconds per call. On a GPU the calls replay as a CUDA graph, as in an engine, so Python is not timed."""
    next_calls = cycle(calls)

    def run() -> None:
        for _ in range(4 * len(calls)):
            next(next_calls)()

    run()
    if device != devices.CPU:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    times = timeit.repeat(lambda: (run(), devices.synchronize(device)), number=1, repeat=21)
    return statistics.median(times) / (4 * len(calls))


def matmuls(device: torch.device, n: int, k: int, counts: list[int]) -> None:
    weights = torch.randn(COPIES, n, k, dtype=torch.bfloat16, device=device)
    layers = [
        [GpuLinear(rtn.quantize(weight, scheme, torch.bfloat16), None) for weight in weights] for scheme in SCHEMES
    ]
    print(f"K {k}, N {n}: speed-up over bfloat16, including activation quantization.")
    common.print_header("Rows", "bfloat16, µs", *SCHEMES)
    for rows in counts:
        x = torch.randn(rows, k, dtype=torch.bfloat16, device=device)
        base = seconds([partial(torch.nn.functional.linear, x, weight) for weight in weights], device)
        ratios = [base / seconds([partial(layer, x) for layer in copies], device) for copies in layers]
        common.print_row(rows, f"{base * 1e6:.1f}", *(f"{ratio:.2f}" for ratio in ratios))
    print(f"\nKernel: {dispatch.kernel_name(device)}\n")


def random_model(name: str, small: bool, scratch: Path, device: str) -> Path:
    layers, sizes = MINIATURE if small else SHAPES[name]
    if not (scratch / name).exists():
        config = QWEN3 | sizes | {"tie_word_embeddings": sizes["hidden_size"] < 4096}
        (scratch / "config.json").write_text(json.dumps(config))
        common.random_model(scratch / "config.json", scratch / name, layers, "--bytes", "--device", device)
    return scratch / name


def quantizing(scratch: Path, small: bool, device: str) -> None:
    common.print_header("Shape", "Tokens", "Job", "Whole process, s", "KL", "Stages, s")
    out, length = scratch / "out", 64 if small else 2048
    for name, job, samples in MINIATURE_JOBS if small else JOBS:
        if job == PEER and not find_spec("llmcompressor"):
            continue
        model, text = (
            random_model(name, small, scratch, device),
            common.random_text(scratch / "a.jsonl", samples, length),
        )
        data = ("--calib", text, "--seq-len", length) if samples else ()
        if job == PEER:
            run = common.peer(Path(sys.executable), model, out, "w8a8+gptq+fastest", *data, "--dtype", "bfloat16")
            kl = stages = ""
        else:
            flags = *job.split(), *data, *(("--samples", samples) if samples else ()), "--device", device
            run, manifest = common.quantize(model, out, *flags)
            stages = ", ".join(f"{stage} {value:.1f}" for stage, value in manifest["seconds"].items())
            kl = f"{manifest['verification']['kl']:.5f}"
        common.print_row(name, f"{samples * length:,}", job, f"{run.seconds:.1f}", kl, stages)
        shutil.rmtree(out)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    device = devices.choose(args.device)
    n, k, row_counts = (64, 128, [1, 17]) if args.small else (6144, 4096, [1, 16, 64, 256, 4096])

    print(f"{devices.describe(device)}, torch {torch.__version__}")
    with torch.no_grad(), devices.using(device):
        matmuls(device, n, k, row_counts)
    devices.empty_cache(device)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            quantizing(Path(scratch), args.small, args.device)
        except KeyboardInterrupt:
            print("\nInterrupted, so the remaining jobs were not timed.")


if __name__ == "__main__":
    main()
