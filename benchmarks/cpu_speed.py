"""Octavo on a CPU against the hardware's limits, the float model and vLLM.

    python benchmarks/cpu_speed.py MODEL... [--vllm VLLM]

VLLM is the `vllm` of an environment that has Octavo. A MODEL is a folder, a Hub id, or CONFIG.json[:LAYERS] for random
weights. Only the first is run in vLLM. Contenders alternate.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import common
import matmul
import torch
from common import print_header, print_row
from engines import source_of

from octavo.benchmark import timing
from octavo.deploy.hardware import cpu_name
from octavo.kernels import dispatch

PROMPT, BATCHES = 256, (1, 4, 16, 64)
SCHEMES = {
    "W8A8": ["--no-smooth"],  # Smoothing changes no shape.
    "W8A16": ["--scheme", "w8a16"],
    "W8A16, groups of 128": ["--scheme", "w8a16", "--group-size", 128],
    "FP8": ["--scheme", "fp8"],
}
# Tokens in, tokens out and prompts. The first lengths are vLLM's default, and choose the float model's dtype.
VLLM_WORK = (1024, 128, 8), (256, 256, 16)
# vLLM runs in one process. Otherwise its scheduler spins on a core that its worker needs, which slows every model.
VLLM_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def single_matmul() -> None:
    torch.manual_seed(0)
    k, n, copies = 4096, 6144, 12
    contenders = matmul.contenders(torch.randn(n, k), dispatch.cpu_kernel(), copies)
    buffer = torch.randn(copies * k * n // 4)

    def all_copies(name: str, x: torch.Tensor) -> Callable[[], object]:
        return lambda: [call(x) for call in contenders[name][1]]

    one_row = common.medians({"read": buffer.sum, "w8a8": all_copies("w8a8", torch.randn(1, k))}, 41)
    x = torch.randn(256, k)
    many_rows = common.medians({name: all_copies(name, x) for name in ("w8a8", "float32", "float32, oneDNN")}, 5)
    our_bandwidth, bandwidth = (buffer.nbytes / one_row[name] for name in ("w8a8", "read"))
    operations = 2 * 256 * k * n * copies
    int8_rate = operations / many_rows["w8a8"]
    float_rate = operations / min(many_rows["float32"], many_rows["float32, oneDNN"])

    read_ratio, compute_ratio = our_bandwidth / bandwidth, int8_rate / float_rate
    print_header("Rows", "Octavo", "Baseline", "Ratio")
    print_row(1, f"{our_bandwidth / 1e9:.1f} GB/s", f"a sum, {bandwidth / 1e9:.1f} GB/s", f"{read_ratio:.2f}")
    print_row(256, f"{int8_rate / 1e9:.0f} GOP/s", f"float32, {float_rate / 1e9:.0f} GFLOP/s", f"{compute_ratio:.2f}")


def stepper(model: Any, prefilled: dict[str, Any], batch: int) -> Callable[[], object]:
    """Return a function that decodes one more token for each of `batch` copies of a prompt."""
    state, ids = deepcopy(prefilled), timing._prompts(model, batch, 1)
    for cache in state.values():
        cache.reorder_cache(torch.zeros(batch, dtype=torch.long))
    timing._decode_step(model, ids, state)
    return partial(timing._decode_step, model, ids, state)


def against_floats(source: Path, folder: Path) -> None:
    """For each scheme and batch, the speed of a step against the float model's faster dtype at that batch."""

    def prefilled(path: Path, dtype: str | None) -> tuple[Any, dict[str, Any]]:
        model = timing._load(str(path), "generator", dtype, torch.device("cpu"))
        return model, timing._decode_step(model, timing._prompts(model, 1, PROMPT), {})[1]

    floats = {dtype: prefilled(source, dtype) for dtype in ("bfloat16", "float32")}
    steps = [common.medians({name: stepper(*floats[name], batch) for name in floats}, 3) for batch in BATCHES]
    best = [min(seconds, key=seconds.__getitem__) for seconds in steps]
    cells = (f"{seconds[dtype] * 1e3:.0f} ({dtype})" for seconds, dtype in zip(steps, best, strict=True))
    print_row("", "float, ms", *cells)
    floats = {name: floats[name] for name in best}
    for scheme, flags in SCHEMES.items():
        common.quantize(source, folder / "quantized", *flags, "--no-verify")
        ours, ratios = prefilled(folder / "quantized", None), []
        for batch, dtype in zip(BATCHES, best, strict=True):
            seconds = common.medians({"ours": stepper(*ours, batch), "float": stepper(*floats[dtype], batch)}, 5)
            ratios.append(seconds["float"] / seconds["ours"])
        print_row("", scheme, *(f"{ratio:.2f}" for ratio in ratios))
        del ours


def in_vllm(program: Path, source: Path, folder: Path) -> None:
    def rate(model: Path, dtype: str, work: tuple[int, int, int]) -> float:
        flags = {"model": model, "dtype": dtype, "dataset-name": "random", "output-json": folder / "rate.json"}
        flags |= dict(zip(("random-input-len", "random-output-len", "num-prompts"), work, strict=True))
        flags |= {"num-warmups": 1, "max-model-len": 1200, "kv-cache-memory-bytes": 4 << 30}
        command = [program, "bench", "throughput", "--no-enable-prefix-caching"]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        subprocess.run(command, env=os.environ | VLLM_SETTINGS, stdout=subprocess.DEVNULL, check=True)
        return json.loads((folder / "rate.json").read_text())["tokens_per_second"]

    common.quantize(source, folder / "w8a8", *SCHEMES["W8A8"], "--no-verify")
    print_header("Tokens in, out; prompts", "Float", "W8A8 with the plugin", "Ratio")
    dtypes = ["bfloat16", "float32"]
    for work in VLLM_WORK:
        ours = rate(folder / "w8a8", "auto", work)
        theirs, dtype = max((rate(source, dtype, work), dtype) for dtype in dtypes)
        dtypes = [dtype]
        print_row("{}, {}; {}".format(*work), f"{theirs:.0f} ({dtype})", f"{ours:.0f}", f"{ours / theirs:.2f}")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--vllm", type=Path)
    args = parser.parse_args()

    print(f"{cpu_name()}, kernel {dispatch.cpu_kernel()}, {dispatch.threads()} threads")
    single_matmul()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        scratch = Path(folder)
        sources = dict(source_of(model, scratch) for model in args.models)
        print_header("Model", "Scheme", *(f"Batch {batch}" for batch in BATCHES))
        for name, source in sources.items():
            print_row(name)
            against_floats(source, scratch)
        if args.vllm:
            in_vllm(args.vllm, next(iter(sources.values())), scratch)


if __name__ == "__main__":
    main()
