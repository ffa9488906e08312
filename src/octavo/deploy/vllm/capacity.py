"""How much memory vLLM leaves for its KV cache, and how many tokens that then holds.

The cache's arithmetic is that of vLLM's `v1/core/kv_cache_utils.py` and `platforms/interface.py`.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from math import ceil

from octavo.deploy import parallel
from octavo.deploy.hardware import GIB
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import CacheKind, Recurrent, Shape
from octavo.deploy.target import Target

# Estimates for one device of the driver, libraries and graphs, and of a vision tower working on its largest image.
RUNTIME, VISION = GIB // 2, GIB
# What the plan gives an engine of a memory that the host shares. The rest is for the system and the engine's processes.
SHARED_FRACTION = 0.8
# A token in the FP8 cache of sparse attention, which keeps scales, and the rotary part in 16 bits.
SPARSE_FP8_BYTES = 656
# From these releases, prefix caching keeps a state from the middle of a prefill: in Mamba-2 (`mamba_mixer2.py`), and on
# a GPU in the other layers too (`mamba/abstract.py`).
_MAMBA_CHECKPOINTS, _ALL_CHECKPOINTS = "0.32.0", "0.35.0"


@dataclass(frozen=True)
class Options:
    fp8_cache: bool = False
    mtp: int = 0  # speculative tokens
    vision: bool = True
    batch_tokens: int | None = None  # None: the server's default
    requests: int | None = None  # --max-num-seqs
    memory_fraction: float | None = None  # --gpu-memory-utilization
    eager: bool = False  # no graphs are captured


@dataclass(frozen=True)
class Cache:
    """The layout of one device's cache. Layers are put in groups of equal size, and a block serves one group."""

    block_tokens: int  # 0 in a model without attention
    stage_bytes: tuple[int, ...]  # of a block, in each stage of the pipeline
    groups: dict[CacheKind, int]  # for each kind of layer
    stretch: dict[CacheKind, int]  # a block of a layer with narrower heads holds this many times the tokens
    padding: int  # layers that fill a group up
    window_tokens: int  # the most that a windowed layer keeps
    chunk_tokens: int  # the same for a chunked layer
    state_blocks: int  # what one request takes in a group of recurrent layers

    @property
    def block_bytes(self) -> int:
        return max(self.stage_bytes)

    def blocks(self, memory: list[int]) -> int:
        """Every stage gets as many as the one that has room for the fewest. `memory` is that of each."""
        return max(0, min(room // size for room, size in zip(memory, self.stage_bytes, strict=True) if size))

    def request_blocks(self, length: int) -> int:
        return sum(count * self._group_blocks(kind, length) for kind, count in self.groups.items())

    def _group_blocks(self, kind: CacheKind, length: int) -> int:
        if kind == "state":
            return self.state_blocks
        kept = {"full": length, "window": self.window_tokens, "chunk": self.chunk_tokens}[kind]
        # A window need not start where a block does.
        return ceil(min(kept, length) / (self.block_tokens * self.stretch[kind])) + (kind == "window")

    def longest(self, blocks: int, limit: int) -> int:
        """The longest request that fits. vLLM reserves one block."""
        return bisect_right(range(1, limit + 1), blocks - 1, key=self.request_blocks)

    def tokens(self, blocks: int, length: int) -> int:
        """What requests of this length can use."""
        return int(blocks / self.request_blocks(length) * length)

    def logged_tokens(self, blocks: int, length: int, target: Target) -> int:
        """Up to 0.20.0, the log shares the blocks equally among the groups, whatever each needs."""
        if target.since("0.20.1"):
            return self.tokens(blocks, length)
        return blocks // sum(self.groups.values()) * (self.block_tokens or length)


def prefix_caching(shape: Shape, target: Target, options: Options) -> bool:
    """Off on the 310P, where it is reported to fail, and for a hybrid's draft head on a CPU, which lacks a kernel.

    vLLM leaves it off without attention (`config/model.py`). Before 0.28.0 it would keep one of Mamba's states for
    every block of tokens (the mode `all` in `models/config.py`), so the plan does not turn it on there.
    """
    platform, mixer = target.hardware.platform, shape.recurrent
    if mixer and (not shape.heads or (mixer.name.startswith("Mamba") and not target.since("0.28.0"))):
        return False
    return platform != "310p" and not (platform == "cpu" and mixer and options.mtp)


def cache(shape: Shape, target: Target, options: Options, float_bytes: int = 2) -> Cache | None:
    """None for an encoder, which has no cache. It means nothing if the shape has an `unknown_cache`."""
    if not shape.cached:
        return None
    # The blocks that have each kind of layer. A draft head is on the last stage, as the last block is.
    last, owners = len(shape.blocks) - 1, defaultdict[CacheKind, list[int]](list)
    drafts = shape.draft_layers if options.mtp else 0
    for index, kind in shape.cached:
        owners[kind].append(index)
    if drafts:
        owners["full"] += [last] * drafts
    element = 1 if options.fp8_cache else float_bytes
    by_kind = {kind: _token_bytes(shape, kind, target.tp, element) for kind in owners if kind != "state"}
    token_bytes, block = max(by_kind.values(), default=0), _block_tokens(shape, target) if by_kind else 0
    page = block * token_bytes
    if (mixer := shape.recurrent) and "state" in owners:
        state = mixer.bytes_per_device(target.tp, _state_bytes(mixer, target), options.mtp)
        # A block grows until it is as large as one layer's state.
        block *= ceil(state / page) if page else 0
        page = block * token_bytes or max(state, 1)

    fewest, most = min(map(len, owners.values())), max(map(len, owners.values()))
    size = most if most < fewest * (1.5 if target.since("0.18.0") else 1.25) else fewest
    groups = {kind: ceil(len(indices) / size) for kind, indices in owners.items()}
    # Layers are dealt out to the groups in turn, and a stage's block is as large as its part of the fullest group.
    members = [owners[kind][first::count] for kind, count in groups.items() for first in range(count)]
    indexers = [*shape.indexers.items(), *[(last, max(shape.indexers.values(), default=0))] * drafts]
    stage_bytes = (
        page * max(sum(index in stage for index in group) for group in members)
        + block * sum(own for index, own in indexers if index in stage)
        for stage in parallel.stages(shape, target)
    )
    in_flight = (options.batch_tokens or batch(target)[0]) * _batches_in_flight(target)
    return Cache(
        block_tokens=block,
        stage_bytes=tuple(stage_bytes),
        groups=groups,
        stretch={kind: 1 if token_bytes % own else token_bytes // own for kind, own in by_kind.items()},
        padding=size * sum(groups.values()) - sum(map(len, owners.values())),
        window_tokens=shape.window - 1 + in_flight,
        chunk_tokens=shape.chunk + in_flight,
        state_blocks=_states(shape, target, options) + options.mtp,
    )


def _token_bytes(shape: Shape, kind: CacheKind, tp: int, element: int) -> int:
    """In one layer, on one device."""
    if element == 1 and shape.indexers:
        return SPARSE_FP8_BYTES
    kv = shape.kv_of(kind)
    return (shape.latent or kv.pair * max(1, kv.count // tp)) * element


def _block_tokens(shape: Shape, target: Target) -> int:
    device = target.hardware
    if shape.latent and shape.recurrent:
        return 128
    if device.platform == "cuda":
        return 64 if target.since("0.34.0") or shape.indexers else 16
    return 16 if device.platform == "cpu" and shape.latent and "amx_tile" not in device.features else 128


def _state_bytes(mixer: Recurrent, target: Target) -> int:
    if target.hardware.platform == "310p":
        return 2
    return 4 if "avx512_bf16" in target.hardware.features else mixer.state_bytes


def _states(shape: Shape, target: Target, options: Options) -> int:
    """Those that a recurrent layer keeps for one request, without speculation."""
    if not (shape.recurrent and prefix_caching(shape, target, options)):
        return 1
    if shape.recurrent.name == "Mamba":
        return 2 + target.since(_MAMBA_CHECKPOINTS)
    has_kernel = target.hardware.platform == "cuda" and shape.model_type != "olmo_hybrid"
    return 2 + (has_kernel and shape.recurrent.name != "Mamba-1" and target.since(_ALL_CHECKPOINTS))


def _batches_in_flight(target: Target) -> int:
    """From 0.26.0, one for each stage, and one that is scheduled ahead, except on a CPU (`config/vllm.py`)."""
    return target.pp + (target.hardware.platform != "cpu") if target.since("0.26.0") else 1


def batch(target: Target) -> tuple[int, int]:
    """The server's default limits on the tokens and on the requests in one step (`engine/arg_utils.py`)."""
    device = target.hardware
    if device.platform == "cpu":
        return 2048 * target.tp * target.pp, 128 * target.tp * target.pp
    if device.platform != "cuda" or device.memory < 70 * GIB or "A100" in device.name:
        return 2048, 256
    return 16384 if device.memory >= 160 * GIB and target.since("0.28.0") else 8192, 1024


def share(target: Target, options: Options) -> int:
    """The bytes of one device that vLLM may use."""
    device = target.hardware
    fraction = 0.9 if device.platform == "310p" or not target.since("0.20.0") else 0.92
    if device.platform == "cuda" and target.since("0.34.0"):
        fraction = 0.97  # It takes all that it finds free.
    memory = device.memory // (target.devices if device.platform == "cpu" else 1)
    return int(memory * (options.memory_fraction or (SHARED_FRACTION if device.shares_memory else fraction)))


def overhead(model: ModelInfo, target: Target, options: Options) -> int:
    """An estimate of what it needs there beside the weights and the cache. vLLM measures this as it starts."""
    shape, (tokens, requests) = model.shape, batch(target)
    # A step holds about 24 16-bit copies of the hidden states, and sampling five float32 copies of the logits.
    size = RUNTIME + 48 * (options.batch_tokens or tokens) * shape.hidden
    if model.kind == "generator":
        size += 20 * (options.requests or requests) * shape.vocabulary
    return size + (VISION if shape.vision and options.vision else 0)
