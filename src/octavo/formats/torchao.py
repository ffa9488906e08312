"""torchao's layout in safetensors, whose metadata describes the tensor subclasses. Its pickles are read too."""

import json
import math
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.checkpoint.declared_schemes import TORCHAO_CONFIGS, torchao_schemes
from octavo.checkpoint.quant_config import unreadable
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.families.layer_names import fused_name, is_routed, without_prefix
from octavo.formats import decoding, naming
from octavo.formats.decoding import contradiction, require
from octavo.formats.format import Format, Json
from octavo.formats.layout import Layer, Layout
from octavo.formats.safetensors_writer import by_layer, safetensors_writer
from octavo.scheme import Element, Scheme
from octavo.weight import QuantizedWeight

CODES = "._weight_qdata"

_SUFFIXES = "_weight_qdata", "_weight_scale", "_weight_zero_point"
# The last two are from before torchao 0.15, and only in pickles.
_CLASSES = "Int8Tensor", "Float8Tensor", "AffineQuantizedTensor", "LinearActivationQuantizedTensor"
# In a pickle, MappingType.ASYMMETRIC may be the number 3.
_ASYMMETRIC = re.compile(r'(?i)asymm|"MappingType", "_data": {"arguments": \[3')


def _obstacle(layout: Layout) -> str | None:
    if any(layer.transposed for layer in layout.layers.values()):
        return "torchao does not quantize Conv1D layers"
    if any(is_routed(layer.module) for layer in layout.layers.values()):
        return "neither vLLM nor transformers loads torchao's experts (--ignore experts leaves them in float)"
    return None


def _object(kind: str, data: Any, **more: Any) -> Json:
    """A Python object as torchao serializes it."""
    return {"_type": kind, "_data": data, **more}


_PER_ROW = _object("PerRow", {"dim": -1})
_SYMMETRIC = _object("MappingType", "SYMMETRIC")
_FLOAT8_MATMUL = {
    "mm_config": _object("Float8MMConfig", {"emulate": False, "use_fast_accum": True, "pad_inner_dim": False}),
    "kernel_preference": _object("KernelPreference", "AUTO"),
}


def _encode(layer: Layer, weight: QuantizedWeight) -> dict[str, Tensor]:
    tensors = {"_weight_qdata": weight.codes, "_weight_scale": weight.scales.float()}
    if not weight.scheme.is_fp8:
        tensors["_weight_zero_point"] = torch.zeros(weight.scales.shape, dtype=torch.int8)
    return tensors


def _header(layout: Layout) -> dict[str, str]:
    """Every shard describes all tensors: vLLM reads each shard's metadata, but in transformers one replaces another."""
    keys = [key for key in layout.model.store if key not in layout.model.duplicates]
    entries = {key: _tensor_entry(layout, key) for key in keys}
    return {name: json.dumps(value) for name, value in (entries | {"tensor_names": keys}).items()}


def _tensor_entry(layout: Layout, key: str) -> Json:
    if not (layer := layout.layers.get(key)):
        return {"_type": "Tensor"}
    dtype = _object("torch.dtype", str(layout.model.dtype).removeprefix("torch."))
    data: Json = {"block_size": [1, layer.scheme.group_size or layer.shape[1]], "dtype": dtype}
    if layer.scheme.is_fp8:
        inputs = _object("QuantizeTensorToFloat8Kwargs", {"granularity": _PER_ROW, **_FLOAT8_MATMUL})
        kind, data, parts = "Float8Tensor", data | _FLOAT8_MATMUL, ["qdata", "scale"]
    else:
        inputs = _object("QuantizeTensorToInt8Kwargs", {"granularity": _PER_ROW, "mapping_type": _SYMMETRIC})
        kind, parts = "Int8Tensor", ["zero_point", "qdata", "scale"]
    data["act_quant_kwargs"] = None if layer.scheme.weight_only else inputs
    return _object(kind, data, _tensor_data_names=parts)


def _describe(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    scheme = layout.usual_scheme
    floats = [*naming.float_layers(layout), *naming.float_in_blocks(layout)]
    # vLLM matches each of these as a substring, and looks up fused layers by their fused names.
    skipped = [*floats, *(without_prefix(fused_name(name)) for name in floats)]
    data = {} if scheme.is_fp8 and scheme.weight_only else {"granularity": {**_PER_ROW, "_version": 1}}
    config: Json = {
        "quant_method": "torchao",
        "quant_type": {"default": _object(TORCHAO_CONFIGS[scheme.base], data, _version=2)},
        "modules_to_not_convert": list(dict.fromkeys([*skipped, *naming.towers(layout)])),
    }
    if layout.embedding:
        config["include_input_output_embeddings"] = True
    return {"config.json": {"quantization_config": config}}


def _vllm_fault(layout: Layout) -> str | None:
    return "in this format it needs the head and the embedding in float" if layout.head or layout.embedding else None


def _read(source: Source, store: Store) -> Store:
    allowed = torchao_schemes(source)
    by_file = {stored.file: stored for stored in store.values()}
    store, metadata = dict(store), {file: stored.notes() for file, stored in by_file.items()}
    if other := next((name for name in store if "._" in name and not name.endswith(_SUFFIXES)), None):
        raise unreadable(f"the torchao tensor {other}")
    for layer in [name.removesuffix(CODES) for name in store if name.endswith(CODES)]:
        entry = metadata[store[layer + CODES].file].get(f"{layer}.weight")
        if entry is None:
            raise contradiction(f"the header of {store[layer + CODES].file.name} does not describe {layer}")
        scheme = _read_layer(source, store, layer, json.loads(entry))
        is_table = not re.search(r"\.\d+\.", layer)
        if allowed and scheme.base not in allowed and not (is_table and scheme.weight_only):
            raise contradiction(f"{layer} is {scheme.name}, not {' or '.join(sorted(map(str, allowed)))}")
    return store


def _read_layer(source: Source, store: Store, layer: str, entry: Json) -> Scheme:
    codes = require(store, layer + CODES)
    if entry["_type"] not in _CLASSES or codes.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise unreadable(f"a {str(entry['_type'])[:40]} of {codes.dtype}")
    (n, k), data = codes.shape, entry["_data"]
    inputs = data.get("act_quant_kwargs") or data.get("input_quant_func")
    rows, columns = data.get("original_weight_tensor", entry)["_data"].get("block_size") or (n, k)
    grid = math.ceil(n / rows), math.ceil(k / columns)
    shapes: list[tuple[int, ...]] = [grid, (math.prod(grid),)]
    if grid == (1, 1):
        shapes.append(())
    scales = require(store, f"{layer}._weight_scale", shapes)
    zeros = decoding.optional(store, f"{layer}._weight_zero_point", shapes)
    element: Element = "int8" if codes.dtype == torch.int8 else "fp8"
    scheme = Scheme(
        weights=element,
        activations=element if inputs else None,
        group_size=decoding.even_group_size(k, columns) if columns < k else None,
        block_rows=rows if 1 < rows < n and columns < k else None,
        per_tensor=grid == (1, 1),
        asymmetric_weights=decoding.has_nonzero(zeros),
        asymmetric_activations=bool(_ASYMMETRIC.search(json.dumps(inputs))),
    )

    def weight() -> QuantizedWeight:
        expand = partial(decoding.expand, shape=(n, k), rows=rows, columns=columns)
        zero_points = expand(zeros.read()).char() if zeros and scheme.asymmetric_weights else None
        return QuantizedWeight(codes.read(), expand(decoding.finite(scales)), scheme, zeros=zero_points)

    decoding.merge_layer(source, store, layer, _SUFFIXES, scheme, (n, k), weight)
    return scheme


FORMAT = Format(
    name="torchao",
    holds=lambda scheme: scheme == scheme.base,
    table_obstacle=lambda model, table: None,
    ties_tables=True,
    obstacle=_obstacle,
    writer=safetensors_writer(by_layer(_encode), _describe, header=_header),
    loaders=("octavo", "vllm", "transformers"),
    transformers_fault=naming.unjoined_experts,
    vllm_fault=_vllm_fault,
    read=_read,
)
