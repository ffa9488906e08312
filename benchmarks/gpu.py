"""On a GPU: the 8-bit matmuls against bfloat16, and rotations with GPTQ on the shapes of Qwen3-0.6B and Qwen3-8B.

Weights and text are random, so nothing is downloaded. The 8B shape needs 30 GB of disk. Where llm-compressor is
installed, it runs GPTQ alone, at its fastest settings, on the same model and the smaller set of samples.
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
SMALL = {"Miniature": (2, {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8})}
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


def gptq(name: str, layers: int, sizes: dict, counts: list[int], length: int, device: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config, model, text, out = (Path(scratch, leaf) for leaf in ("config.json", "model", "text.jsonl", "out"))
        config.write_text(json.dumps(QWEN3 | sizes | {"tie_word_embeddings": sizes["hidden_size"] < 4096}))
        common.random_model(config, model, layers, "--bytes", "--device", device)
        for count in counts:
            data = "--calib", common.random_text(text, count, length), "--seq-len", length
            flags = "--method", "gptq", "--rotate", "r1r2", "--samples", count, "--device", device
            run, manifest = common.quantize(model, out, *data, *flags)
            shutil.rmtree(out)
            stages = ", ".join(f"{stage} {value:.1f}" for stage, value in manifest["seconds"].items())
            tokens, kl = f"{manifest['calibration'][0]['tokens']:,}", manifest["verification"]["kl"]
            common.print_row(name, tokens, "Octavo", f"{run.seconds:.1f}", f"{kl:.5f}", stages)
            if count == counts[0] and find_spec("llmcompressor"):
                run = common.peer(Path(sys.executable), model, out, "w8a8+gptq+fastest", *data, "--dtype", "bfloat16")
                shutil.rmtree(out)
                common.print_row(name, tokens, "llm-compressor", f"{run.seconds:.1f}", "", "")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    device = devices.choose(args.device)
    shapes, sample_counts, length = SHAPES, [44, 216], 2048
    n, k, row_counts = 6144, 4096, [1, 16, 64, 256, 4096]
    if args.small:
        shapes, sample_counts, length = SMALL, [4], 64
        n, k, row_counts = 64, 128, [1, 17]

    print(f"{devices.describe(device)}, torch {torch.__version__}")
    with torch.no_grad(), devices.using(device):
        matmuls(device, n, k, row_counts)
    devices.empty_cache(device)
    common.print_header("Shape", "Tokens", "Tool", "Whole process, s", "KL", "Stages, s")
    for name, (layers, sizes) in shapes.items():
        gptq(name, layers, sizes, sample_counts, length, args.device)


if __name__ == "__main__":
    main()
