"""msmodelslim's ascendV1 layout, which vllm-ascend loads. A description beside the shards gives every tensor's type."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.checkpoint.declared_schemes import ASCEND_TYPES, ascend_schemes
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.families.layer_names import is_routed
from octavo.formats import decoding, sharding
from octavo.formats.decoding import contradiction, require
from octavo.formats.format import Format, Items, Json
from octavo.formats.layout import Layer, Layout
from octavo.formats.safetensors_writer import by_layer, safetensors_writer
from octavo.models.model import Model, is_tied
from octavo.registry import ASCEND_DESCRIPTION
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

_SUFFIXES = "weight", "weight_scale", "weight_offset", "input_scale", "input_offset", "deq_scale", "quant_bias"


def _quant_type(scheme: Scheme) -> str | None:
    """msmodelslim's name for the scheme. Its static type has a zero point for the activations."""
    if scheme.static:
        scheme = replace(scheme, asymmetric_activations=False)
    return next((name for name in ASCEND_TYPES if ASCEND_TYPES[name] == scheme), None)


def _obstacle(layout: Layout) -> str | None:
    if any(layer.transposed for layer in layout.layers.values()):
        return "it has no layout for Conv1D layers"
    if any(is_routed(layer.module) and _quant_type(layer.scheme) != "W8A8_DYNAMIC" for layer in layout.layers.values()):
        return "vllm-ascend runs 8-bit experts only in dynamic w8a8 (--ignore experts leaves them in float)"
    return None


def _notes(layout: Layout) -> list[str]:
    notes = ["No Ascend NPU has run Octavo's output; its layout is compared with msmodelslim's."]
    if layout.model.dtype != torch.float16:
        notes.append("The Ascend 310P runs only float16. For that chip, add --dtype float16.")
    elif any(layer.scheme.weight_only for layer in layout.layers.values()):
        notes.append("vllm-ascend has no W8A16 on the 310P without a patched runtime. It has w8a8.")
    return notes


def _tied_key(model: Model) -> str | None:
    """vllm-ascend looks up every linear layer in the description, so this tensor is written again as the head."""
    return model.stored_as[f"{model.head}.weight"] if is_tied(model) else None


def _encode(layout: Layout, items: Items) -> dict[str, Tensor]:
    def encode_layer(layer: Layer, weight: QuantizedWeight) -> dict[str, Tensor]:
        tensors, scales = {"weight": weight.codes}, weight.scales.float()
        if isinstance(bias := items.get(f"{layer.stored}.bias"), Tensor):
            tensors["bias"] = bias.float()
        if weight.input_scale is None:
            return tensors | {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
        input_scale = weight.input_scale.float()
        offset = torch.zeros(1) if weight.input_zero is None else weight.input_zero.float()
        deq_scale = input_scale * scales[:, 0]
        quant_bias = tensors.get("bias", 0) / deq_scale.double() - offset.double() * weight.codes.sum(1)
        return tensors | {
            "input_scale": input_scale,
            "input_offset": offset,
            # Unless the model is bfloat16, the NPU takes the float32's bits in an int64.
            "deq_scale": deq_scale if layout.model.dtype == torch.bfloat16 else deq_scale.view(torch.int32).long(),
            "quant_bias": quant_bias.nan_to_num().round().clamp(-(2**31), 2**31 - 1).int(),
        }

    encoded = by_layer(encode_layer)(layout, items)
    if (key := _tied_key(layout.model)) and key in encoded:
        encoded[f"{layout.model.head}.weight"] = encoded[key].clone()
    return encoded


def _tensor_bytes(layout: Layout, key: str) -> int:
    copies = 2 if key == _tied_key(layout.model) else 1
    return copies * sharding.tensor_bytes(layout, key)


def _describe(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    types = {layer.stored: _quant_type(layer.scheme) for layer in layout.layers.values()}
    description: Json = {}
    for stored in written:
        layer, _, suffix = stored.name.rpartition(".")
        description[stored.name] = types.get(layer, "FLOAT") if suffix in _SUFFIXES else "FLOAT"
    overall = [name for name in ASCEND_TYPES if name in types.values()][-1]
    description |= {"version": "1.0.0", "model_quant_type": overall, "metadata": {}, "group_size": 0, "optional": {}}
    return {ASCEND_DESCRIPTION: description}


def _read(source: Source, store: Store) -> Store:
    types = ascend_schemes(source)
    if unlisted := [name for name, stored in store.items() if stored.dtype == torch.int8 and name not in types]:
        raise contradiction(f"{unlisted[0]} is int8, but {ASCEND_DESCRIPTION} does not say so")
    store = dict(store)
    for name, scheme in types.items():
        if store and name.endswith(".weight"):
            _read_layer(source, store, name.removesuffix(".weight"), scheme)
    return store


def _read_layer(source: Source, store: Store, layer: str, scheme: Scheme) -> None:
    codes = require(store, f"{layer}.weight", dtype=torch.int8)
    n, k = codes.shape
    if scheme.static:
        inputs = require(store, f"{layer}.input_scale", [(1,)])
        offset = require(store, f"{layer}.input_offset", [(1,)])
        scales = require(store, f"{layer}.deq_scale", [(n,)])
        scheme = replace(scheme, asymmetric_activations=decoding.has_nonzero(offset))
    else:
        groups = require(store, f"{layer}.weight_scale").shape[1]
        if not groups or k % groups:
            raise contradiction(f"{layer} has {groups} groups in {k} columns")
        scales = require(store, f"{layer}.weight_scale", [(n, groups)])
        offset = require(store, f"{layer}.weight_offset", [(n, groups)])
        group_size = k // groups if groups > 1 else None
        scheme = replace(scheme, group_size=group_size, asymmetric_weights=decoding.has_nonzero(offset))

    def weight() -> QuantizedWeight:
        values, zeros = decoding.finite(scales), offset.read().round().char()
        if not scheme.static:
            return QuantizedWeight(codes.read(), values, scheme, zeros=zeros if scheme.asymmetric_weights else None)
        deq_scale = values.int().view(torch.float32) if values.dtype == torch.int64 else values
        input_scale, input_zero = decoding.positive(inputs).float(), zeros if scheme.asymmetric_activations else None
        return QuantizedWeight(codes.read(), (deq_scale / input_scale)[:, None], scheme, input_scale, None, input_zero)

    decoding.merge_layer(source, store, layer, _SUFFIXES, scheme, (n, k), weight)


FORMAT = Format(
    name="ascend",
    holds=lambda scheme: _quant_type(scheme) is not None,
    holds_mixes=True,
    needs_architecture=True,  # A tied head is written out under its own name.
    obstacle=_obstacle,
    notes=_notes,
    narrow_range=True,
    writer=safetensors_writer(_encode, _describe, stem="quant_model_weights", nbytes=_tensor_bytes),
    loaders=("octavo", "vllm-ascend"),
    read=_read,
)
