"""MLX's 8-bit layout, for mlx-lm: a weight is `scales * code + biases`, with four unsigned codes in each uint32.

Octavo's weights are symmetric, so their biases are -128 times their scales, which every float type holds exactly.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo.checkpoint import declared_schemes, quant_config
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.checkpoint.views import Quantized, rearranged_view, transformed_view
from octavo.errors import MisplacedTensorError
from octavo.formats import decoding, mlx_models, sharding
from octavo.formats.decoding import contradiction, require
from octavo.formats.format import Format, Item, Items, Json
from octavo.formats.layout import Layer, Layout
from octavo.formats.mlx_models import CONVOLUTIONS, OFFSET_NORMS
from octavo.formats.safetensors_writer import safetensors_writer
from octavo.models.model import Model
from octavo.scheme import W8A16, Scheme
from octavo.weight import QuantizedWeight

GROUP_SIZES = 128, 64, 32
DEFAULT_GROUP_SIZE = 64
_CODES_PER_WORD, _MIDDLE = 4, 128


def _holds(scheme: Scheme) -> bool:
    """Larger groups, and whole channels, are written with their scales repeated."""
    affine = scheme.float_zeros
    plain = replace(W8A16, group_size=scheme.group_size, asymmetric_weights=affine, float_zeros=affine)
    return scheme == plain and (scheme.group_size or 0) % min(GROUP_SIZES) == 0


def _group_size(layer: Layer) -> int:
    """0 if MLX has none that fits."""
    common = math.gcd(layer.shape[1], layer.scheme.group_size or 0)
    return next((size for size in GROUP_SIZES if common % size == 0), 0)


def _obstacle(layout: Layout) -> str | None:
    if misfit := next((layer for layer in layout.layers.values() if not _group_size(layer)), None):
        return f"it needs input widths that 32 divides, and that of {misfit.module} is {misfit.shape[1]}"
    return mlx_models.obstacle(layout.model)


def _notes(layout: Layout) -> list[str]:
    notes = []
    if window := mlx_models.lost_window(layout.model):
        notes.append(f"mlx-lm has no sliding window for this model, so its output differs beyond {window:,} tokens.")
    if layout.model.towers:
        notes.append("mlx-lm runs only the language model. The towers stay in the files, in float.")
    return notes


def _rounds(model: Model, key: str) -> bool:
    built = mlx_models.architecture(model.source)
    return built.offset_norms and not built.converts_floats and bool(OFFSET_NORMS.search(key))


def _tensor_bytes(layout: Layout, key: str) -> int:
    if not (layer := layout.layers.get(key)):
        return sharding.tensor_bytes(layout, key)
    n, k = layer.shape
    return n * (k + k // _group_size(layer) * 2 * layout.model.dtype.itemsize)


def _encode(layout: Layout, items: Items) -> dict[str, Tensor]:
    names, tensors = mlx_models.names(layout.model), {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key in filter(names.__contains__, items):
        name, number = names[key]
        for ending, value in _encode_item(layout, key, items[key]).items():
            full_name = name.removesuffix("weight") + ending if ending else name
            if number is None:
                tensors[full_name] = value
            else:
                stacks[full_name][number] = value
    for name in list(stacks):
        tensors[name] = torch.stack([value for _, value in sorted(stacks.pop(name).items())])
    return {name: value.view(torch.uint32) if value.dtype == torch.uint8 else value for name, value in tensors.items()}


def _encode_item(layout: Layout, key: str, item: Item) -> dict[str, Tensor]:
    """By the last part of each tensor's name, which is empty for the item's own."""
    model = layout.model
    if isinstance(item, Tensor):
        if CONVOLUTIONS.search(key) and item.ndim == 3 and not mlx_models.architecture(model.source).converts_floats:
            item = item.transpose(1, 2)
        return {"": item + 1 if _rounds(model, key) else item}
    # Scales of another type than the model's would make MLX compute in float32.
    weight = item.regrouped(_group_size(layout.layers[key]))
    scales, zeros = weight.scales.to(model.dtype), 0 if weight.zeros is None else weight.zeros
    biases = (-scales.double() * (zeros + _MIDDLE)).to(model.dtype)
    return {"": weight.codes.contiguous().view(torch.uint8) ^ _MIDDLE, "scales": scales, "biases": biases}


def _describe(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    names = mlx_models.names(layout.model)
    sizes = {names[key][0].removesuffix(".weight"): _group_size(layer) for key, layer in layout.layers.items()}
    usual = {"group_size": max(GROUP_SIZES, key=list(sizes.values()).count), "bits": 8, "mode": "affine"}
    others = {name: usual | {"group_size": size} for name, size in sizes.items() if size != usual["group_size"]}
    symmetric = not any(layer.scheme.float_zeros for layer in layout.layers.values())
    config = {
        "quantization": usual | others,
        "quantization_config": {"quant_method": "mlx", **usual, "symmetric": symmetric},
    }
    return {"config.json": mlx_models.settings(layout.model) | config}


def _read(source: Source, store: Store) -> Store:
    declared_schemes.usual_scheme(source)  # It refuses fewer bits.
    result: Store = {}
    converted = any(CONVOLUTIONS.search(name) and stored.shape[-1] == 1 for name, stored in store.items())
    for name, stored in store.items():
        module, _, ending = name.rpartition(".")
        if ending in ("scales", "biases"):
            require(store, f"{module}.weight", [store.get(f"{module}.weight", stored).shape], torch.uint32)
        elif not (key := mlx_models.usual_name(source, name)):
            continue
        elif module.endswith((".embed_q", ".unembed_out")):
            result[f"{key.rsplit('.', 2)[0]}.kv_b_proj.weight"] = _read_latent(source, store, module.rpartition(".")[0])
        elif "*" in key or stored.dtype == torch.uint32:
            parts = _read_parts(source, store, stored)
            result |= {key.replace("*", str(number)): part for number, part in enumerate(parts)}
        else:
            result[key] = _read_float(source, key, stored) if converted else stored
    return result


def _read_parts(source: Source, store: Store, stored: Stored) -> list[Stored]:
    """A quantized layer, or each layer of a stack."""
    if stored.dtype == torch.uint32:
        return _read_layers(source, store, stored.name.removesuffix(".weight"))
    return [stored.part(number) for number in range(stored.shape[0])]


def _read_float(source: Source, key: str, stored: Stored) -> Stored:
    if CONVOLUTIONS.search(key) and len(stored.shape) == 3:
        channels, length, width = stored.shape
        return rearranged_view(stored, (channels, width, length), partial(torch.transpose, dim0=1, dim1=2), [stored])
    if mlx_models.architecture(source).offset_norms and OFFSET_NORMS.search(key):
        return transformed_view(stored, lambda gains: gains - 1, by_row=True)
    return stored


def _read_layers(source: Source, store: Store, module: str) -> list[Stored]:
    settings = source.config["quantization"]
    own = settings[module] if isinstance(settings.get(module), dict) else settings
    if own["bits"] != 8:
        raise quant_config.not_8_bit(module, own["bits"])
    words = store[f"{module}.weight"]
    *stack, n, k = (*words.shape[:-1], words.shape[-1] * _CODES_PER_WORD)
    scheme = declared_schemes.mlx_scheme(source, own)
    if k % (scheme.group_size or 1) or len(stack) > 1:
        raise contradiction(f"{words.name} has the shape {list(words.shape)}", MisplacedTensorError)
    endings = ["scales"] if scheme.is_fp8 else ["scales", "biases"]
    tensors = [words, *(require(store, f"{module}.{ending}", [(*stack, n, scheme.groups(k))]) for ending in endings)]
    layers = [[stored.part(number) for stored in tensors] for number in range(stack[0])] if stack else [tensors]
    # `mlx_lm.convert --dtype` leaves the config's dtype as it was.
    dtype = decoding.float_dtype(source) if scheme.is_fp8 else tensors[1].dtype
    return [
        Quantized(words.file, words.name, (n, k), dtype, None, scheme=scheme, weight=partial(_decode, scheme, *layer))
        for layer in layers
    ]


def _decode(
    scheme: Scheme, words: Stored, stored_scales: Stored, stored_biases: Stored | None = None
) -> QuantizedWeight:
    codes, scales = words.read().view(torch.uint8), decoding.scales(stored_scales)
    if not stored_biases:
        return QuantizedWeight(codes.view(torch.float8_e4m3fn), scales, scheme)
    biases, zeros = decoding.finite(stored_biases), None
    if scheme.float_zeros:
        if (flat := scales == 0).any():  # Such a group is its bias, whatever its codes are.
            codes = codes.masked_fill(flat.repeat_interleave(codes.shape[1] // flat.shape[1], 1), 0)
            scales = scales.masked_fill(flat, 1)
        # In float64, the biases can be worked out again exactly.
        zeros = -biases.double() / scales.double() - _MIDDLE
    elif not torch.equal(biases, scales * -_MIDDLE):
        raise contradiction(f"it says symmetric, but {stored_biases.name} does not follow from the scales")
    return QuantizedWeight((codes ^ _MIDDLE).view(torch.int8), scales, scheme, zeros=zeros)


def _read_latent(source: Source, store: Store, attention: str) -> Stored:
    """Joins DeepSeek's kv_b_proj, in float. mlx-lm splits it into the keys' part, transposed, and the values'."""

    def heads(module: str) -> list[Stored]:
        if not (stored := store.get(f"{module}.weight")):
            raise contradiction(f"{module}.weight is missing")
        return _read_parts(source, store, stored)

    keys, values = heads(f"{attention}.embed_q"), heads(f"{attention}.unembed_out")
    (rank, key_width), count = keys[0].shape, len(keys)
    if len(values) != count or values[0].shape[1] != rank:
        raise contradiction(f"{values[0].name} does not fit {keys[0].name}", MisplacedTensorError)

    def join(*parts: Tensor) -> Tensor:
        return torch.cat([torch.stack(parts[:count]).mT, torch.stack(parts[count:])], 1).flatten(0, 1)

    return rearranged_view(keys[0], (count * (key_width + values[0].shape[0]), rank), join, keys + values)


FORMAT = Format(
    name="mlx",
    holds=_holds,
    obstacle=_obstacle,
    notes=_notes,
    holds_unused=False,
    needs_architecture=True,
    group_size=DEFAULT_GROUP_SIZE,
    smallest_group_size=min(GROUP_SIZES),
    table_obstacle=lambda model, table: None,
    ties_tables=True,
    embedding_scheme=replace(W8A16, group_size=DEFAULT_GROUP_SIZE),  # as in mlx_lm.convert
    rounds_float=_rounds,
    writer=safetensors_writer(_encode, _describe, nbytes=_tensor_bytes, whole_blocks=True),
    loaders=("octavo", "mlx-lm"),
    read=_read,
)
