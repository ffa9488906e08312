"""How much memory SGLang leaves for its KV pool, and how many tokens that then holds.

The arithmetic is that of `arg_groups/memory_hook.py`, `model_executor/pool_configurator.py` and
`mem_cache/kv_cache_configurator.py`, under SGLang's `srt`.
"""

from collections import Counter
from dataclasses import dataclass

from octavo.deploy import parallel
from octavo.deploy.hardware import GIB
from octavo.deploy.shape import CacheKind, Shape
from octavo.deploy.target import Target
from octavo.deploy.vllm.capacity import RUNTIME, SHARED_FRACTION, Options

# The defaults of --swa-full-tokens-ratio and --mamba-full-memory-ratio (`arg_groups/fields/schedule.py`).
WINDOW_RATIO, STATE_RATIO = 0.8, 0.9
# The states that its prefix cache keeps for a running request, with the buffers of its overlapped scheduler.
REQUEST_STATES = 5
# For cards of under so many GiB: the tokens of a prefill, and the largest graph for under 4 devices and for more.
_BATCHES = {20: (2048, 8, 8), 60: (4096, 128, 160), 160: (8192, 256, 512)}
_LARGEST_BATCH = 16384, 512, 512


@dataclass(frozen=True)
class Pool:
    tokens: int  # the log's max_total_num_tokens
    requests: int | None = None  # that a hybrid has states for


def unknown(shape: Shape, target: Target, options: Options) -> str | None:
    """What keeps the pool from being planned, beyond the shape's `unknown_cache`."""
    if "state" in shape.layers and shape.recurrent:
        if shape.recurrent.name == "Mamba-1" or not shape.heads or shape.model_type == "zamba2":
            return f"the states of {shape.model_type} in SGLang"
        if options.mtp:
            return "SGLang's states for speculation"
    # On a data-centre Blackwell, such a cache is FP8 unasked. Its layout then depends on the attention backend.
    if shape.indexers and (options.fp8_cache or target.hardware.sm >= 100):
        return "SGLang's FP8 cache for sparse attention"
    if any(layer.name == "q_proj" for layer in shape.linears) and not shape.latent:
        return "layers that share a cache in SGLang"
    return "SGLang's latent cache for minicpm3" if shape.model_type == "minicpm3" else None


def share(shape: Shape, target: Target, options: Options) -> int:
    """The bytes for the weights and the pool: a fraction of what is free once the driver has its part."""
    return int(
        (target.hardware.memory - RUNTIME) * (options.memory_fraction or default_fraction(shape, target, options))
    )


def default_fraction(shape: Shape, target: Target, options: Options) -> float:
    """Of --mem-fraction-static, as `handle_mem_fraction_static` works it out in MiB."""
    memory = target.hardware.memory
    tokens, few, many = next((sizes for gib, sizes in _BATCHES.items() if memory < gib * GIB), _LARGEST_BATCH)
    requests = options.requests or (few if target.tp < 4 else many)
    # It captures 42 graphs for prefills of up to 2,048 tokens, 50 up to 4,096, and one for every 512 more.
    graphs = 42 if tokens == 2048 else 50 + (tokens - 4096) // 512
    reserved = 512 + 1.5 * tokens + 128 * target.tp * target.pp + 2 * requests + (1536 if shape.latent else 8 * graphs)
    if memory > 60 * GIB:
        reserved = max(reserved, 10 * 1024)
    fraction = round(1 - reserved * 2**20 / memory, 3)
    if shape.vision and options.vision:
        # The measure is the tower's depth times its width squared, against ViT-L's. A block has 12 such squares.
        relative = shape.vision / 12 / (24 * 1024**2)
        fraction *= 0.95 * max(0.8, min(1.05, 1 - 0.1 * (relative - 1)))
    return SHARED_FRACTION if target.hardware.shares_memory else fraction


def pool(shape: Shape, target: Target, options: Options, memory: list[int]) -> Pool:
    """`memory` is what each stage has beside its weights. All stages go by the one with the least."""
    stages, room, requests = parallel.stages(shape, target), max(min(memory), 0), None
    layers = [Counter(kind for index, kind in shape.cached if index in stage) for stage in stages]
    if (mixer := shape.recurrent) and "state" in shape.layers:
        # Its matrices are in float32, whatever the model's dtype (`configs/mamba_utils.py`).
        slot = max(max(counts["state"] for counts in layers) * mixer.bytes_per_device(target.tp, 4), 1)
        slots = int(room * STATE_RATIO / (1 + STATE_RATIO)) // slot
        room, requests = room - slots * slot, max(slots - 1, 0) // REQUEST_STATES  # One slot is padding.
    cells = [
        sum(count * _token_bytes(shape, kind, target, options) for kind, count in counts.items() if kind != "state")
        + sum(size for index, size in shape.indexers.items() if index in stage)
        for stage, counts in zip(stages, layers, strict=True)
    ]
    # A draft head's layers count as the model's own do.
    cell = max(cells) * (1 + (shape.draft_layers / len(shape.cached) if options.mtp else 0))
    return Pool(int(room // cell), requests)


def _token_bytes(shape: Shape, kind: CacheKind, target: Target, options: Options) -> float:
    """What one layer takes on one device for each token of the pool."""
    kv = shape.kv_of(kind)
    size = (shape.latent or kv.pair * max(1, kv.count // target.tp)) * (1 if options.fp8_cache else 2)
    return size * WINDOW_RATIO if kind != "full" and _has_window_pool(shape, target) else size


def _has_window_pool(shape: Shape, target: Target) -> bool:
    """`arg_groups/model_overrides` turns it off for EXAONE's experts, and for Gemma 3 with Hopper's attention."""
    is_off = shape.model_type == "exaone_moe" or (shape.model_type == "gemma3_text" and target.hardware.sm == 90)
    return "full" in shape.layers and not is_off
