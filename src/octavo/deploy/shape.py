"""A model's sizes, as an engine builds it. `read_shape.py` finds them in a config."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil
from typing import Literal

from octavo.families.family import Family
from octavo.families.layer_names import REPLICATED

# What a layer keeps for a request: every token, the last few, those of the current chunk, or a state of a fixed size.
CacheKind = Literal["full", "window", "chunk", "state"]
HEAD, EMBEDDING = "lm_head", "embed_tokens"


@dataclass(frozen=True)
class Linear:
    """A layer as an engine builds it, with its parts fused. Its weight is [n, k]."""

    name: str
    n: int
    k: int
    splits_inputs: bool = False  # tensor parallelism divides K, where otherwise it divides N
    routed: bool = False
    shared: bool = False  # a part of a shared expert

    @property
    def is_table(self) -> bool:
        return self.name in (HEAD, EMBEDDING)

    @property
    def is_embedding(self) -> bool:
        return self.name == EMBEDDING

    @property
    def replicated(self) -> bool:
        return self.name in REPLICATED


@dataclass(frozen=True)
class Heads:
    count: int
    width: int
    value_width: int = 0  # if it differs from that of the keys

    @property
    def pair(self) -> int:
        """The elements of one head's key and value."""
        return self.width + (self.value_width or self.width)


@dataclass(frozen=True)
class Recurrent:
    """A layer whose state is the last inputs of a convolution, and a matrix for each value head.

    "Mamba" is Mamba-2, whose groups and state size are its key heads and their width. Mamba-1 has a state size but no
    key heads, and a convolution has neither.
    """

    name: Literal["DeltaNet", "KDA", "Mamba", "Mamba-1", "convolution"]
    keys: Heads
    values: Heads
    kernel: int
    state_bytes: int = 4  # of one element of the matrices, in vLLM

    @property
    def width(self) -> int:
        return self.values.count * self.values.width

    @property
    def channels(self) -> int:
        return 2 * self.keys.count * self.keys.width + self.width

    def bytes_per_device(self, tp: int, element_bytes: int, draft_tokens: int = 0) -> int:
        """One layer's state for one request (vLLM's `mamba/mamba_utils.py`). A single group goes to every device."""
        channels = 2 * ceil(self.keys.count / tp) * self.keys.width + self.width // tp
        return 2 * channels * (self.kernel - 1 + draft_tokens) + self.width // tp * self.keys.width * element_bytes


@dataclass(frozen=True)
class Context:
    default: int  # the length that an engine takes unasked
    limit: int  # the most that it accepts


@dataclass(frozen=True)
class Contexts:
    vllm: Context
    older_vllm: Context  # in the releases that apply YaRN's factor
    sglang: Context


@dataclass
class Shape:
    model_type: str  # of the language model
    family: Family
    known: bool  # If not, its config is read as those of the known families are, and the plan says so.
    wrapped: bool  # in a vision wrapper
    dtype: str
    contexts: Contexts
    hidden: int
    vocabulary: int
    heads: int  # 0 in a model without attention
    kv: Heads
    full_kv: Heads  # in the layers with full attention, which in Gemma 4 differ from the others
    window: int
    chunk: int
    latent: int = 0  # with MLA, the width of what is cached
    recurrent: Recurrent | None = None
    experts: int = 0  # the routed ones of a block
    unknown_cache: str | None = None  # the part of the config that keeps the cache from being planned
    # The layers that have a cache of their own, each with the index of its block.
    cached: list[tuple[int, CacheKind]] = field(default_factory=list)
    indexers: dict[int, int] = field(default_factory=dict)  # by block, what its sparse indexer caches for a token
    linears: Counter[Linear] = field(default_factory=Counter)  # those that are quantized, and how many of each
    blocks: list[Counter[Linear]] = field(default_factory=list)  # the same layers, block by block
    draft_block: Counter[Linear] = field(default_factory=Counter)
    tied: bool = False  # there is one table for the embedding and the head
    # Counts of the parameters that stay in float. Tensor parallelism divides the large ones, and copies the rest.
    divided: int = 0
    replicated: int = 0
    vision: int = 0
    vision_heads: int = 0
    draft: int = 0
    draft_layers: int = 0

    @property
    def context(self) -> int:
        """The default length in the newest vLLM. `context_length.of` has that of any target."""
        return self.contexts.vllm.default

    @property
    def layers(self) -> Counter[CacheKind]:
        return Counter(kind for _, kind in self.cached)

    @property
    def indexer_bytes(self) -> int:
        return sum(self.indexers.values())

    @property
    def tables(self) -> tuple[Linear, Linear]:
        """The head and the embedding. vLLM pads the vocabulary."""
        rows = ceil(self.vocabulary / 64) * 64
        return Linear(HEAD, rows, self.hidden), Linear(EMBEDDING, rows, self.hidden)

    def kv_of(self, kind: CacheKind) -> Heads:
        return self.full_kv if kind == "full" else self.kv


def split_obstacle(shape: Shape, tp: int, vision: bool) -> str | None:
    """Why tensor parallelism cannot split the model over this many devices, or None if it can."""
    counts = {"attention heads": shape.heads, "heads of the vision tower": shape.vision_heads if vision else 0}
    for what, kv in ("KV heads", shape.kv), ("KV heads of full attention", shape.full_kv):
        if kv.count and tp % kv.count:  # Otherwise each head is copied to the same number of devices.
            counts[what] = kv.count
    if (mixer := shape.recurrent) and mixer.name == "Mamba":
        # A single group is copied to every device.
        counts |= {"Mamba heads": mixer.values.count, "Mamba groups": mixer.keys.count if mixer.keys.count > 1 else 0}
    elif mixer and mixer.keys.count:
        counts |= {f"{mixer.name} key heads": mixer.keys.count, f"{mixer.name} value heads": mixer.values.count}
    counts |= {f"inputs of {layer.name}": layer.k for layer in shape.linears if layer.splits_inputs}
    counts["rows of the padded embedding"] = shape.tables[0].n
    return next((f"{tp} does not divide the {count:,} {what}" for what, count in counts.items() if count % tp), None)
