"""What a format is asked to write: a model, and which of its layers are quantized in which scheme."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from transformers.pytorch_utils import Conv1D

from octavo.checkpoint import quant_config
from octavo.checkpoint.views import Quantized
from octavo.families.layer_names import is_routed, never_quantized, stays_float
from octavo.models.cache_hooks import attention_layers
from octavo.models.model import Model, linear_shape, owners
from octavo.scheme import W8A16, Scheme


@dataclass(frozen=True)
class Layer:
    """A weight to quantize: that of a linear layer, the head or the embedding."""

    module: str  # its name in the model
    stored: str  # its name in the files
    shape: tuple[int, int]  # output channels (N) and input channels (K)
    dtype: torch.dtype  # of its scales
    transposed: bool  # stored as [K, N], as GPT-2's are
    scheme: Scheme

    @property
    def key(self) -> str:
        """The name of its weight in the model's store."""
        return f"{self.stored}.weight"


@dataclass(frozen=True)
class Layout:
    model: Model
    layers: Mapping[str, Layer]  # the quantized ones, by key
    kv_scales: bool  # whether there are scales for the KV cache

    @cached_property
    def block_keys(self) -> list[list[str]]:
        """For each decoder block, the keys of its tensors."""
        by_block: dict[str, list[str]] = {block: [] for block in self.model.blocks}
        depths = {block.count(".") + 1 for block in by_block}
        for key, parameter in owners(self.model).items():
            for block in by_block.keys() & {".".join(parameter.split(".")[:depth]) for depth in depths}:
                by_block[block].append(key)
        return list(by_block.values())

    def only_blocks(self) -> "Layout":
        """With everything outside the decoder blocks in float, as most formats have it."""
        inside = {key for keys in self.block_keys for key in keys}
        return replace(self, layers={key: layer for key, layer in self.layers.items() if key in inside})

    @property
    def head(self) -> Layer | None:
        """None if it stays in float. A head that is tied is the embedding's layer."""
        return self.layers.get(self.model.stored_as.get(f"{self.model.head}.weight", ""))

    @property
    def embedding(self) -> Layer | None:
        return self.layers.get(self.model.stored_as[f"{self.model.embedding}.weight"])

    @property
    def usual_scheme(self) -> Scheme:
        return Counter(layer.scheme for layer in self.only_blocks().layers.values()).most_common(1)[0][0]


def block_layers(
    model: Model, scheme: Scheme, scale_dtype: torch.dtype | None = None, is_float: Callable[[str], bool] = stays_float
) -> dict[str, Layer]:
    """The linear layers of the decoder blocks that can be quantized, by their names in the model."""
    uses = Counter(model.stored_as.values())
    layers = {}
    for block in model.blocks:
        for name, module in model.skeleton.get_submodule(block).named_modules(prefix=block):
            shape, key = linear_shape(module), model.stored_as.get(f"{name}.weight", "")
            # A weight that is tied, or that transformers rearranges on loading, could not be read back with scales.
            if shape and key.endswith(".weight") and uses[key] == 1 and not is_float(name):
                layers[name] = Layer(
                    module=name,
                    stored=key.removesuffix(".weight"),
                    shape=shape,
                    dtype=scale_dtype or model.store[key].dtype,
                    transposed=isinstance(module, Conv1D),
                    scheme=scheme.for_experts if is_routed(name) else scheme,
                )
    return layers


def stored_layout(model: Model) -> Layout:
    """That of a checkpoint that is already quantized."""
    layers = {
        layer.key: replace(layer, scheme=stored.scheme)
        for layer in block_layers(model, W8A16, is_float=never_quantized).values()
        if isinstance(stored := model.store[layer.key], Quantized)
    }
    return Layout(model, layers, quant_config.has_kv_scheme(model.source) and bool(attention_layers(model)))
