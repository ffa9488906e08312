"""How much memory vLLM needs for weights, and how many tokens its KV cache then holds.

The cache's arithmetic is that of vLLM's `v1/core/kv_cache_utils.py` and `platforms/interface.py`.
"""

from bisect import bisect_right
from dataclasses import dataclass
from math import ceil

from octavo.deploy.declared_layers import Foreign, Storage
from octavo.deploy.hardware import GIB
from octavo.deploy.model_info import ModelInfo
from octavo.deploy.shape import CacheKind, Linear, Recurrent, Shape
from octavo.deploy.target import Target
from octavo.scheme import W8A16

# Estimates for one device of the driver, libraries and graphs, and of a vision tower working on its largest image.
RUNTIME, VISION = GIB // 2, GIB
# A token in the FP8 cache of sparse attention, which keeps scales, and the rotary part in 16 bits.
SPARSE_FP8_BYTES = 656


@dataclass(frozen=True)
class Options:
    fp8_cache: bool = False
    mtp: int = 0  # speculative tokens
    vision: bool = True
    batch_tokens: int | None = None  # None: the server's default
    requests: int | None = None  # --max-num-seqs
    memory_fraction: float | None = None  # --gpu-memory-utilization


@dataclass(frozen=True)
class Cache:
    """The layout of one device's cache. Layers are put in groups of equal size, and a block serves one group."""

    block_tokens: int
    block_bytes: int
    groups: dict[CacheKind, int]  # for each kind of layer
    stretch: dict[CacheKind, int]  # a block of a layer with narrower heads holds this many times the tokens
    padding: int  # layers that fill a group up
    window_tokens: int  # the most that a windowed layer keeps
    chunk_tokens: int  # the same for a chunked layer
    state_blocks: int  # what one request takes in a group of recurrent layers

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
        return blocks // sum(self.groups.values()) * self.block_tokens


def prefix_caching(shape: Shape, target: Target, options: Options) -> bool:
    """Off on the 310P, where it is reported to fail, and for a hybrid's draft head on a CPU, which lacks a kernel."""
    platform = target.hardware.platform
    return platform != "310p" and not (platform == "cpu" and shape.recurrent and options.mtp)


def cache(shape: Shape, target: Target, options: Options) -> Cache | None:
    """None for an encoder, which has no cache."""
    layers, platform = shape.layers.copy(), target.hardware.platform
    if not layers:
        return None
    if options.mtp:
        layers["full"] += shape.draft_layers
    by_kind = {kind: _token_bytes(shape, kind, target.tp, options.fp8_cache) for kind in layers}
    token_bytes, block = max(by_kind.values()), _block_tokens(shape, target)
    if (mixer := shape.recurrent) and layers["state"]:
        matrices = mixer.width * mixer.keys.width
        state = 2 * mixer.channels * (mixer.kernel - 1 + options.mtp) + matrices * _state_bytes(mixer, target)
        # A block grows until it is as large as one layer's state.
        block *= ceil(state / target.tp / (block * token_bytes))

    fewest, most = min(layers.values()), max(layers.values())
    size = most if most < fewest * (1.5 if target.since("0.18.0") else 1.25) else fewest
    groups = {kind: ceil(count / size) for kind, count in layers.items()}
    # From 0.26.0, the batch that is scheduled ahead counts too. The CPU backend schedules none.
    in_flight = (options.batch_tokens or batch(target)[0]) * (2 if target.since("0.26.0") and platform != "cpu" else 1)
    # Prefix caching keeps a second state, and Mamba a third for the middle of a prefill.
    states = (3 if mixer and mixer.name == "Mamba" else 2) if prefix_caching(shape, target, options) else 1
    return Cache(
        block_tokens=block,
        block_bytes=block * (size * token_bytes + shape.indexer_bytes),
        groups=groups,
        stretch={kind: 1 if token_bytes % own else token_bytes // own for kind, own in by_kind.items()},
        padding=size * sum(groups.values()) - layers.total(),
        window_tokens=shape.window - 1 + in_flight,
        chunk_tokens=shape.chunk + in_flight,
        state_blocks=states + options.mtp,
    )


def _token_bytes(shape: Shape, kind: CacheKind, tp: int, fp8: bool) -> int:
    """In one layer, on one device."""
    if fp8 and shape.indexer_bytes:
        return SPARSE_FP8_BYTES
    kv = shape.kv_of(kind)
    return (shape.latent or 2 * kv.width * max(1, kv.count // tp)) * (1 if fp8 else 2)


def _block_tokens(shape: Shape, target: Target) -> int:
    device = target.hardware
    if shape.latent and shape.recurrent:
        return 128
    if device.platform == "cuda":
        return 64 if target.since("0.34.0") or shape.indexer_bytes else 16
    return 16 if device.platform == "cpu" and shape.latent and "amx_tile" not in device.features else 128


def _state_bytes(mixer: Recurrent, target: Target) -> int:
    if target.hardware.platform == "310p":
        return 2
    return 4 if "avx512_bf16" in target.hardware.features else mixer.state_bytes


def batch(target: Target) -> tuple[int, int]:
    """The server's default limits on the tokens and on the requests in one step."""
    device = target.hardware
    if device.platform == "cpu":
        return 2048 * target.tp, 128 * target.tp
    if device.platform != "cuda" or device.memory < 70 * GIB or "A100" in device.name:
        return 2048, 256
    return 16384 if device.memory >= 160 * GIB and target.since("0.28.0") else 8192, 1024


def weights(model: ModelInfo, options: Options, tp: int = 1) -> int:
    """Bytes on one device."""
    shape, sizes = model.shape, model.sizes
    stored = [*model.layers.items(), *model.foreign.items()]
    layers = [(layer, _bytes(layer, storage) * count) for (layer, storage), count in stored]
    if sizes:
        language, vision, draft = sizes["language"] - 2 * shape.replicated, sizes["vision"], sizes["draft"]
    else:
        language = sum(size for _, size in layers) + 2 * shape.divided
        if tables := sum(layer.is_table for layer, _ in layers):
            # They replace float ones. vLLM cannot share a quantized table, so a tied pair becomes two.
            language -= 2 * shape.vocabulary * shape.hidden * (tables - shape.tied)
        saved = sum(count * (_bytes(one, None) - _bytes(one, model.draft)) for one, count in shape.draft_block.items())
        vision, draft = 2 * shape.vision, 2 * shape.draft - shape.draft_layers * saved
    copied = sum(size for layer, size in layers if layer.replicated)
    split = language - copied + (vision if options.vision else 0) + (draft if options.mtp else 0)
    return split // tp + copied + 2 * shape.replicated


def _bytes(layer: Linear, storage: Storage) -> int:
    if storage is None:
        return 2 * layer.n * layer.k
    groups = ceil(layer.k / (storage.group_size or layer.k))
    if isinstance(storage, Foreign):
        return ceil(layer.n * (layer.k * storage.bits + groups * storage.group_bits) / 8)
    scales = 1 if storage.per_tensor else ceil(layer.n / (storage.block_rows or 1)) * groups
    return layer.n * layer.k + scales * (1 if storage.microscaled else 2 if storage.base == W8A16 else 4)


def available(model: ModelInfo, target: Target, options: Options) -> int:
    """An estimate of the bytes that one device has left for the cache. vLLM measures this as it starts."""
    shape, device, (tokens, requests) = model.shape, target.hardware, batch(target)
    fraction = 0.9 if device.platform == "310p" or not target.since("0.20.0") else 0.92
    if device.platform == "cuda" and target.since("0.34.0"):
        fraction = 0.97  # It takes all that it finds free.
    # A step holds about 24 16-bit copies of the hidden states, and sampling five float32 copies of the logits.
    overhead = RUNTIME + 48 * tokens * shape.hidden
    if model.kind == "generator":
        overhead += 20 * requests * shape.vocabulary
    if shape.vision and options.vision:
        overhead += VISION
    memory = device.memory // (target.tp if device.platform == "cpu" else 1)
    return int(memory * fraction) - weights(model, options, target.tp) - overhead
