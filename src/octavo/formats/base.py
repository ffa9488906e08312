"""What a format is given to write, and what it must offer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.model import Model
from octavo.models.source import Source
from octavo.models.store import Store, Stored
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

# Tensors in no format yet, by their keys in the model's store.
Items = Mapping[str, Tensor | QuantizedWeight]
Json = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    module: str  # its name in the model
    stored: str  # its name in the files
    shape: tuple[int, int]  # N, K
    dtype: torch.dtype  # of its scales
    transposed: bool  # stored as [K, N], as GPT-2's are
    scheme: Scheme

    @property
    def key(self) -> str:
        return f"{self.stored}.weight"


@dataclass(frozen=True)
class Plan:
    model: Model
    layers: Mapping[str, Layer]  # the quantized ones, by key
    cache: bool  # there are scales for keys and values


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    holds: Callable[[Scheme], bool]
    holds_mixes: bool = False  # of layers that round their activations differently
    holds_cache: bool = False
    # Why it cannot hold this model, with the remedy, if it cannot.
    obstacle: Callable[[Plan], str | None] = lambda plan: None
    notes: Callable[[Plan], list[str]] = lambda plan: []
    scale_dtype: torch.dtype | None = None  # None: the model's
    narrow: bool = False  # its own tool takes the largest weight to 127
    stem: str = "model"  # of its shards' names

    # The tensors for some items. A layer's bias comes with its weight.
    encode: Callable[[Plan, Items], dict[str, Tensor]] = lambda plan, items: {}
    # The text for every shard's header.
    header: Callable[[Plan], dict[str, str]] = lambda plan: {}
    # From the tensors written: JSON files by name. What is given for config.json is added to the source's.
    describe: Callable[[Plan, list[Stored]], dict[str, Json]] = lambda plan, written: {}
    # The programs that load it, and why each of two does not load this one, if it does not.
    loaders: tuple[str, ...]
    transformers_fault: Callable[[Plan], str | None] = lambda plan: None
    vllm_fault: Callable[[Plan], str | None] = lambda plan: None

    # The files' tensors with each quantized layer as one `Quantized`. With none, it only checks the config.
    read: Callable[[Source, Store], Store] = lambda source, store: store
    # Gives a test of whether the config lets a linear layer be float. None: the tensors decide.
    floats: Callable[[Source], Callable[[str], bool]] | None = None


def by_layer(
    encode: Callable[[Layer, QuantizedWeight], dict[str, Tensor]],
) -> Callable[[Plan, Items], dict[str, Tensor]]:
    """An `encode` that leaves float tensors as they are. The given one names a layer's tensors by their last part."""

    def whole(plan: Plan, items: Items) -> dict[str, Tensor]:
        found = {key: item for key, item in items.items() if isinstance(item, Tensor)}
        for key, item in items.items():
            if isinstance(item, QuantizedWeight):
                layer = plan.layers[key]
                found |= {f"{layer.stored}.{leaf}": value for leaf, value in encode(layer, item).items()}
        return found

    return whole
