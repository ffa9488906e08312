"""Prefill and decoding on a CPU, against llama.cpp, its forks and OpenVINO GenAI, and against the memory's bandwidth.

    python benchmarks/engines.py MODEL... --llama-bench PROGRAM... [--optimum-cli PROGRAM] [--converter SCRIPT]

A MODEL is a folder, a Hub id, or CONFIG.json[:LAYERS] for random weights. Each PROGRAM of --llama-bench comes from a
native build, and runs Q8_0. OpenVINO runs int8 weights that --optimum-cli exports, and needs openvino-genai here too.
llama.cpp's convert_hf_to_gguf.py, if given, writes the GGUF file in Octavo's place.

The first round tries every peer's settings, and later rounds repeat the best for each phase. Contenders alternate.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import common
import torch
from transformers import GenerationConfig

import octavo
from octavo.checkpoint.source import fetch, locate
from octavo.deploy.hardware import cpu_name
from octavo.kernels import dispatch
from octavo.models.experts import Experts
from octavo.runtime.modules import QuantizedLinear
from octavo.util import pages

PROMPT, NEW = 512, 48
LLAMA_SETTINGS = "-fa 0", "-fa 1", "-fa 1 -ctk q8_0 -ctv q8_0"
# Octavo puts its weights on huge pages. This gives them to a peer that reads its weights instead of mapping them.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Activations get a scale for every 32 values by default, and one for each token with the largest size.
OPENVINO_SETTINGS = {}, {"DYNAMIC_QUANTIZATION_GROUP_SIZE": str(2**64 - 1)}, {"ATTENTION_BACKEND": "SDPA"}

# The converter does not recognise the tokenizer of a random model, and llama-bench does not use it.
CONVERT = """
import os, runpy, sys
del sys.argv[0]
sys.path[:0] = os.path.dirname(sys.argv[0]), os.path.join(os.path.dirname(sys.argv[0]), "gguf-py")
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "smollm"
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# Gives tokens per second in prefill and in decoding.
Contender = Callable[[], tuple[float, float]]
_seeds = count()


def prompt() -> torch.Tensor:
    """A new one each time, because OpenVINO would reuse an earlier prompt's cache."""
    return torch.randint(1000, 20_000, (1, PROMPT), generator=torch.Generator().manual_seed(next(_seeds)))


def run_octavo(folder: Path) -> tuple[float, float]:
    """Like every peer, it loads the model for each run, and warms up."""
    model = octavo.load(folder, "cpu")
    model.generation_config = GenerationConfig(use_cache=True)
    model.generate(prompt(), max_new_tokens=2)
    times: list[float] = []

    class Clock:
        def put(self, tokens: object) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            pass

    ids, started = prompt(), time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW + 1, streamer=Clock())
    return PROMPT / (times[1] - started), NEW / (times[-1] - times[1])


def llama_contenders(program: Path, gguf: Path) -> dict[str, Contender]:
    # ik_llama.cpp can repack its weights as it loads them, and has another flag for decoding after a prompt.
    is_ik = "-rtr" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    loading = ("-mmp 0", "-rtr 1 -mqkv 1 -muge 1") if is_ik else ("-lm none",)
    settings = [f"{attention} {weights}" for attention in LLAMA_SETTINGS for weights in loading]
    tests = f"-p {PROMPT} -n 0", f"-p 0 -n 0 -gp {PROMPT},{NEW}" if is_ik else f"-p 0 -n {NEW} -d {PROMPT}"

    def rate(flags: str) -> float:
        command = program, "-m", gguf, "-t", dispatch.threads(), "-r", 1, "-o", "json", *flags.split()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | HUGE_PAGES)
        # Some models crash with an 8-bit cache.
        return 0 if done.returncode else json.loads(done.stdout[done.stdout.index("[") :])[0]["avg_ts"]

    def run(setting: str) -> tuple[float, float]:
        return rate(f"{setting} {tests[0]}"), rate(f"{setting} {tests[1]}")

    return {setting: partial(run, setting) for setting in settings}


def run_openvino(folder: Path, properties: dict[str, str]) -> tuple[float, float]:
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **properties)
    for length in 2, NEW + 1:  # The first call compiles.
        result = pipeline.generate(openvino.Tensor(prompt().numpy()), max_new_tokens=length, ignore_eos=True)
    return 1e3 * PROMPT / result.perf_metrics.get_ttft().mean, 1e3 / result.perf_metrics.get_tpot().mean


def bandwidth() -> float:
    """Bytes per second, as the faster of two ways to read a gigabyte of huge pages."""
    with pages.huge_pages():
        values, vector = pages.empty_weight((1 << 10, 1 << 18), torch.float32).fill_(1), torch.ones(1 << 18)
    reads = values.sum, partial(torch.mv, values, vector)
    return values.nbytes / min(statistics.median(timeit.repeat(read, number=1, repeat=7)) for read in reads)


def bytes_per_token(model: Any) -> float:
    """What one decoding step must read: the active layers, the head in 8 bits, and the cache in 16."""

    def size(module: torch.nn.Module) -> float:
        if type(module) is QuantizedLinear:
            return module.in_features * module.out_features
        own = sum(parameter.nbytes for parameter in module.parameters(recurse=False))
        share = config.num_experts_per_tok / module.num_experts if type(module) is Experts else 1
        return own + share * sum(map(size, module.children()))

    config, blocks = model.config.get_text_config(), model.get_decoder().layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cached = sum(hasattr(block, "self_attn") for block in blocks) * config.num_key_value_heads * head_dim
    return size(blocks) + config.vocab_size * config.hidden_size + 4 * cached * (PROMPT + NEW / 2)


def peers(source: Path, folder: Path, args: argparse.Namespace) -> dict[str, dict[str, Contender]]:
    gguf, found = folder / "gguf/model.gguf", {}
    if args.converter and not gguf.exists():
        gguf.parent.mkdir()
        common.run(
            sys.executable, "-c", CONVERT, args.converter, source, "--outtype", "q8_0", "--no-mtp", "--outfile", gguf
        )
    elif not gguf.exists():
        common.quantize(source, gguf.parent, "--format", "gguf", "--no-verify")
    for program in args.llama_bench:
        found[str(program)] = llama_contenders(program, gguf)
    if args.optimum_cli:
        if not (out := folder / "openvino").exists():
            flags = "--task", "text-generation-with-past", "--weight-format", "int8"
            common.run(args.optimum_cli, "export", "openvino", "--model", source, *flags, out)
        found["OpenVINO GenAI"] = {str(setting): partial(run_openvino, out, setting) for setting in OPENVINO_SETTINGS}
    return found


def compare(label: str, source: Path, folder: Path, args: argparse.Namespace) -> None:
    if not (folder / "w8a8").exists():
        common.quantize(source, folder / "w8a8", "--no-smooth", "--no-verify")  # Smoothing changes no shape.
    contenders = {"Octavo": {"": partial(run_octavo, folder / "w8a8")}} | peers(source, folder, args)
    rates: dict[str, dict[str, list[tuple[float, float]]]] = {name: {} for name in contenders}
    bandwidths = []
    for _ in range(args.rounds):
        bandwidths.append(bandwidth())
        for name, settings in contenders.items():
            for setting, run in settings.items():
                rates[name].setdefault(setting, []).append(run())
            best = {max(settings, key=lambda setting: rates[name][setting][0][phase]) for phase in (0, 1)}
            contenders[name] = {setting: settings[setting] for setting in best}

    def median(name: str, phase: int) -> tuple[float, str]:
        return max((statistics.median(run[phase] for run in rates[name][key]), key) for key in contenders[name])

    for name in contenders if args.rounds else ():
        cells = []
        for phase in 0, 1:
            (ours, _), (theirs, setting) = median("Octavo", phase), median(name, phase)
            cells += [f"{theirs:.1f}", f"{ours / theirs:.2f}" if theirs else "", setting]
        common.print_row(label, name, *cells)
    if args.rounds:
        model = octavo.load(folder / "w8a8", "cpu")
        read, limit = bytes_per_token(model) * median("Octavo", 1)[0], statistics.median(bandwidths)
        common.print_row(label, f"Octavo decodes at {read / 1e9:.1f} of {limit / 1e9:.1f} GB/s, {read / limit:.0%}")


def source_of(model: str, scratch: Path) -> tuple[str, Path]:
    """A MODEL argument's label and folder."""
    if not model.partition(":")[0].endswith(".json"):
        return Path(model).name, fetch(locate(model)).folder
    config, layers = common.shape(model)
    label = config.parent.name if config.stem == "config" else config.stem
    if layers != common.depth(config):
        label += f" in {layers} layers"  # llama-bench would split a path at a comma.
    out = scratch / f"{label} original"
    return label, out if out.exists() else common.random_model(config, out, layers)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--llama-bench", nargs="+", type=Path, default=[])
    parser.add_argument("--optimum-cli", type=Path)
    parser.add_argument("--converter", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the converted models for later runs")
    args = parser.parse_args()

    print(f"{cpu_name()}, kernel {dispatch.cpu_kernel()}, {dispatch.threads()} threads")
    common.print_header("Model", "Engine", "Prefill", "Ratio", "Setting", "Decoding", "Ratio", "Setting")
    with tempfile.TemporaryDirectory() as temporary:
        for model in args.models:
            label, source = source_of(model, scratch := args.keep or Path(temporary))
            (scratch / label).mkdir(exist_ok=True)
            compare(label, source, scratch / label, args)


if __name__ == "__main__":
    main()
