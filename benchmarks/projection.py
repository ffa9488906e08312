"""Projects GPTQ's time on many GPUs from the shapes and from assumed rates. It measures nothing.

Ranks take whole blocks in turn, and pass each batch of samples on as soon as it has left a block. So the time is that
of one rank's blocks, plus the time that the first batch takes to reach the last rank.
"""

import argparse
import math
from dataclasses import dataclass

import common

from octavo.pipeline.calibration import GPU_BATCH_TOKENS

# The outputs and inputs of each layer.
Layers = list[tuple[int, int]]


@dataclass(frozen=True)
class Shape:
    blocks: int
    hidden: int
    layers: Layers  # those that every token passes through
    expert: Layers
    experts: int = 0
    top_k: int = 0


def mlp(hidden: int, width: int) -> Layers:
    return [(2 * width, hidden), (hidden, width)]


def dense(blocks: int, hidden: int, width: int) -> Shape:
    return Shape(blocks, hidden, [(hidden + 2 * 1024, hidden), (hidden, hidden), *mlp(hidden, width)], [])


LATENT_ATTENTION = [(1536 + 576, 7168), (24_576, 1536), (32_768, 512), (7168, 16_384)]
SHAPES = {
    "Qwen3-8B": dense(36, 4096, 12_288),
    "Llama 3.1 70B": dense(80, 8192, 28_672),
    # Its first three blocks are dense, and are counted here as if they had experts too.
    "DeepSeek-V3 671B": Shape(61, 7168, LATENT_ATTENTION + mlp(7168, 2048), mlp(7168, 2048), 256, 8),
}


def minutes(shape: Shape, ranks: int, rates: argparse.Namespace) -> tuple[float, float]:
    """The whole time, and the part of it that no further rank can shorten."""
    every, active = (shape.layers + count * shape.expert for count in (shape.experts, shape.top_k))
    weights = sum(n * k for n, k in every)
    # The experts' first layers share one Hessian with the shared expert's.
    hessians, used_hessians = (shape.layers + count * shape.expert[1:] for count in (shape.experts, shape.top_k))
    per_token = (sum(2 * n * k for n, k in active) + sum(k * k for _, k in used_hessians)) / rates.tf32
    per_token += 4 * shape.hidden / rates.link if ranks > 1 else 0
    solving = (sum(n * k * k for n, k in every) + sum(k**3 / 3 for _, k in hessians)) / rates.float32
    reading, writing = 2 * weights / rates.storage, weights / rates.storage
    work = 2 * weights / rates.bus + rates.tokens * per_token + solving

    # A rank reads its next block and saves its last one while it works. Then it copies its share into the shards.
    turns, busy = math.ceil(shape.blocks / ranks), min(ranks, shape.blocks)
    hop = GPU_BATCH_TOKENS * per_token
    loop = max(turns * max(work, reading + writing) + (busy - 1) * hop, work + (shape.blocks - 1) * hop)
    total = rates.start + reading + loop + writing + 2 * writing * shape.blocks / ranks
    return total / 60, (rates.start + reading + work + (shape.blocks - 1) * hop + writing) / 60


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=128 * 1024)
    parser.add_argument("--tf32", type=float, default=150e12, help="operations a second, in calibration")
    parser.add_argument("--float32", type=float, default=25e12, help="operations a second, in factoring and solving")
    parser.add_argument("--link", type=float, default=3e9, help="bytes a second between two ranks, over TCP")
    parser.add_argument("--bus", type=float, default=25e9, help="bytes a second from the host to a GPU")
    parser.add_argument("--storage", type=float, default=2e9, help="bytes a second for each rank")
    parser.add_argument("--start", type=float, default=30, help="seconds to import, and to discover the structure")
    rates, counts = parser.parse_args(), (1, 8, 64)
    common.print_header("Model", *(f"{count} GPUs" for count in counts), "Least")
    for name, shape in SHAPES.items():
        alone = minutes(shape, 1, rates)[0]
        times = [minutes(shape, count, rates)[0] for count in counts]
        least = minutes(shape, counts[-1], rates)[1]
        common.print_row(name, *(f"{time:.1f} ({alone / time:.1f})" for time in times), f"{least:.1f}")


if __name__ == "__main__":
    main()
