"""The compressed-tensors layout, which vLLM and transformers load.

The config is the smallest that they accept: the library's own carries fields that older engines reject.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.checkpoint import quant_config
from octavo.checkpoint.declared_schemes import group_scheme
from octavo.checkpoint.quant_config import unreadable
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.errors import MisplacedTensorError
from octavo.families.known import EMBEDDING_IN_VLLM, HEAD_IN_VLLM
from octavo.families.layer_names import is_routed
from octavo.formats import block_shapes, decoding, gpt_oss, naming, plain_codes
from octavo.formats.decoding import contradiction, require
from octavo.formats.format import Format, Items, Json, Table
from octavo.formats.layout import Layer, Layout
from octavo.formats.safetensors_writer import by_layer, safetensors_writer
from octavo.models.experts import Experts
from octavo.models.initialization import reads_weights_on_loading
from octavo.models.model import Model
from octavo.scheme import FP8, FP8A16, W8A8, W8A16, Scheme
from octavo.weight import QuantizedWeight, code_dtype

_COMPRESSORS = {W8A8: "int-quantized", W8A16: "pack-quantized", FP8: "float-quantized", FP8A16: "naive-quantized"}
_KV_CACHE_SCHEME = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_SUFFIXES = [f"weight{ending}" for ending in ("", "_packed", "_scale", "_shape", "_zero_point", "_g_idx")]
_SUFFIXES += ["input_scale", "input_zero_point"]
_SCALAR: decoding.Shapes = (1,), ()


def _is_packed(scheme: Scheme) -> bool:
    return scheme.weight_only and not scheme.is_fp8


def _compressor(scheme: Scheme) -> str:
    return "mxfp8-quantized" if scheme.microscaled else _COMPRESSORS[scheme.base]


def _dequantizes_on_loading(layout: Layout) -> bool:
    """Whether the config tells transformers to decompress the weights as it loads them. vLLM ignores that key.

    Otherwise it does so in a hook on the model's first call. But sentence-transformers calls `forward` directly, and
    `generate` calls an encoder or a tower first.
    """
    return layout.model.kind != "generator" or layout.model.has_several_stacks


def _per_tensor(layout: Layout) -> set[Scheme]:
    """The schemes to store with one scale per layer. vLLM takes static experts only so, and only in FP8."""
    static = [layer for layer in layout.layers.values() if layer.scheme.static and layer.scheme.is_fp8]
    routed = {layer.scheme for layer in static if is_routed(layer.module)}
    return routed - {layer.scheme for layer in static if not layer.scheme.per_tensor}


def _describe(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    targets, per_tensor = naming.targets(layout), _per_tensor(layout)
    compressors = {_compressor(scheme) for scheme in targets}
    mixed = len(compressors) > 1
    groups: dict[str, Json] = {}
    for number, (scheme, layers) in enumerate(targets.items()):
        group = groups[f"group_{number}"] = {"targets": layers, **_quantization_args(scheme)}
        if scheme in per_tensor:
            group["weights"]["strategy"] = "tensor"
        if mixed:
            group["format"] = _compressor(scheme)
    config: Json = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if mixed else compressors.pop(),
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": naming.ignore_list(layout),
    }
    if _is_gpt_oss(layout.model.source):
        config["ignore"] += gpt_oss.float_patterns(layout)
    if _dequantizes_on_loading(layout):
        config["dequantize"] = True
    if layout.kv_scales:
        per_head = any(stored.name.endswith(".k_scale") and len(stored.shape) == 3 for stored in written)
        config["kv_cache_scheme"] = {**_KV_CACHE_SCHEME, "strategy": "attn_head" if per_head else "tensor"}
    return {"config.json": {"quantization_config": config}}


def _quantization_args(scheme: Scheme) -> Json:
    common = {"num_bits": 8, "type": "float" if scheme.is_fp8 else "int"}
    if scheme.microscaled:
        common["scale_dtype"] = "torch.uint8"
    weights: Json = {"strategy": scheme.weight_granularity}
    if scheme.weight_granularity == "group":
        weights["group_size"] = scheme.group_size
    elif scheme.weight_granularity == "block":
        weights["block_structure"] = [scheme.block_rows, scheme.group_size]
    inputs: Json = {"strategy": scheme.activation_granularity}
    if scheme.activation_granularity == "group":
        inputs["group_size"] = scheme.group_size
    inputs = {**common, "symmetric": not scheme.asymmetric_activations, **inputs, "dynamic": not scheme.static}
    return {
        "weights": {**common, "symmetric": not scheme.asymmetric_weights, **weights, "dynamic": False},
        "input_activations": None if scheme.weight_only else inputs,
    }


def pack(codes: Tensor) -> Tensor:
    """Pack four codes of a row into each int32, each plus 128, with the first in the lowest byte."""
    unsigned = pad(codes.view(torch.uint8) ^ 0x80, (0, -codes.shape[1] % 4))
    return unsigned.flatten().view(torch.int32).view(len(codes), -1)


def unpack(words: Tensor, width: int) -> Tensor:
    return (words.flatten().view(torch.uint8).view(len(words), -1)[:, :width] ^ 0x80).view(torch.int8)


def _encode(per_tensor: set[Scheme], layer: Layer, weight: QuantizedWeight) -> dict[str, Tensor]:
    scales = weight.scales[0] if layer.scheme in per_tensor else weight.scales[:: weight.scheme.block_rows or 1]
    tensors = {
        "weight_scale": decoding.to_exponents(scales) if weight.scheme.microscaled else scales,
        "weight_zero_point": weight.zeros,
        "input_scale": weight.input_scale,
        "input_zero_point": weight.input_zero,
    }
    if _is_packed(weight.scheme):
        tensors |= {"weight_packed": pack(weight.codes), "weight_shape": torch.tensor(weight.codes.shape)}
        if weight.zeros is not None:
            tensors["weight_zero_point"] = pack(weight.zeros.T).T
    else:
        # vLLM expects Conv1D weights, such as GPT-2's, as [K, N].
        tensors["weight"] = weight.codes.T if layer.transposed else weight.codes
    return {suffix: tensor for suffix, tensor in tensors.items() if tensor is not None}


def _encode_items(layout: Layout, items: Items) -> dict[str, Tensor]:
    tensors = by_layer(partial(_encode, _per_tensor(layout)))(layout, items)
    return gpt_oss.fuse(layout, tensors) if _is_gpt_oss(layout.model.source) else tensors


def _is_gpt_oss(source: Source) -> bool:
    return source.config.get("model_type") == gpt_oss.MODEL_TYPE


def _transformers_fault(layout: Layout) -> str | None:
    layers = layout.layers.values()
    if any(layer.transposed for layer in layers):
        return "it cannot apply scales to Conv1D layers, and only warns"
    if layout.embedding:
        return "it fails on a quantized embedding"
    if layout.head and _dequantizes_on_loading(layout):
        return "it would decode the head with the scheme of the other layers"
    if layout.usual_scheme.microscaled and layout.model.dtype != torch.bfloat16:
        return "it decodes MXFP8 only to bfloat16 (add --dtype bfloat16)"
    packed = [layer.module for layer in layers if _is_packed(layer.scheme)]
    if not _dequantizes_on_loading(layout) and reads_weights_on_loading(layout.model, packed):
        return "its code for this architecture fails on packed weights, which only w8a16 has"
    moe_layers = [name for name, module in layout.model.skeleton.named_modules() if isinstance(module, Experts)]
    if not moe_layers:
        rearranges = any(key.endswith(".weight") for each in layout.model.converted.values() for key in each.sources)
        return "it fails on the float weights that it has to split or join" if rearranges else None
    if fault := naming.unjoined_experts(layout):
        return fault
    if any(layer.scheme.static and is_routed(layer.module) for layer in layers):
        return "it drops the scales of the experts' inputs, and only warns"
    schemes = {layer.module: layer.scheme.base if layer.scheme.native_on_gpu else None for layer in layers}
    all_schemes, expert_schemes = set(schemes.values()), {schemes.get(f"{name}.0.up_proj") for name in moe_layers}
    if all_schemes == {FP8} or all_schemes == expert_schemes == {W8A16}:
        return None
    return "it reads experts only where every layer is fp8, or where all of them are w8a16"


def _vllm_fault(layout: Layout) -> str | None:
    for scheme in {layer.scheme for layer in layout.layers.values()}:
        grouped = scheme.weight_granularity == "group" and not scheme.microscaled
        if not _is_packed(scheme) and (grouped or scheme.asymmetric_weights):
            return f"it has no kernel for {scheme}"
    static = {layer.scheme for layer in layout.layers.values() if layer.scheme.static and is_routed(layer.module)}
    if static - _per_tensor(layout):
        return "it takes experts with static activations only in FP8 with one scale per tensor"
    if block_shapes.reordered(layout):
        return "it fails on the scales of this architecture's q_proj and k_proj in blocks (--format fp8 does load)"
    if fault := block_shapes.misfit(layout.layers.values()) or naming.unread_cache_scales(layout):
        return fault
    return gpt_oss.vllm_fault(layout) if _is_gpt_oss(layout.model.source) else naming.unread_experts(layout)


def _notes(layout: Layout) -> list[str]:
    notes = block_shapes.notes(layout)
    if any(layer.scheme.asymmetric_activations for layer in layout.layers.values()):
        notes.append("vLLM runs the asymmetric activations. SGLang silently rounds them symmetrically instead.")
    return notes


def unread_table(model: Model, table: Table) -> str | None:
    known = HEAD_IN_VLLM if table == "head" else EMBEDDING_IN_VLLM
    if model.skeleton.config.get_text_config().model_type in known:
        return None
    return "vLLM is not known to load that in 8 bits for this architecture"


def _read(source: Source, store: Store) -> Store:
    config = quant_config.config(source)
    _refuse_unsupported(config)
    groups = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    schemes = {target: group_scheme(group) for target, group in groups.items()}
    target_of, ignored = _matcher(list(groups)), _matcher(config.get("ignore") or [])
    store = gpt_oss.split(store) if _is_gpt_oss(source) else dict(store)
    coded = {key.removesuffix(".weight"): key for key in plain_codes.coded(store)}
    with_scales = [name.rpartition(".")[0] for name in store if name.endswith((".weight_scale", ".weight_packed"))]
    for layer in dict.fromkeys([*with_scales, *coded]):
        is_embedding = "Embedding" in groups and re.search("embed|wte", layer)
        target = target_of(layer) or ("Embedding" if is_embedding else "Linear")
        is_float_table = layer.endswith("embed_tokens") and target == "Linear" and layer not in coded
        if ignored(layer) or target not in schemes or (is_float_table and f"{layer}.weight" in store):
            raise contradiction(f"{layer} is quantized, but config.json says that it is not", MisplacedTensorError)
        if (groups[target].get("format") or config.get("format")) == "pack-quantized":
            require(store, f"{layer}.weight_packed")
        if layer in coded and plain_codes.is_stack(store[coded[layer]]):
            plain_codes.read(source, store, coded[layer], schemes[target])
        else:
            _read_layer(source, store, layer, schemes[target])
    return store


def _refuse_unsupported(config: Json) -> None:
    if config.get("quantization_status", "compressed") != "compressed" or config.get("format") == "dense":
        raise unreadable("weights that were saved without being compressed")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unreadable("sparse weights")
    transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
    if any(not site["location"].startswith("weight") for group in transforms for site in group["apply"]):
        raise unreadable("rotations that are applied at run time")
    if (cache := config.get("kv_cache_scheme")) and not _KV_CACHE_SCHEME.items() <= {
        **_KV_CACHE_SCHEME,
        **cache,
    }.items():
        raise unreadable("a KV cache scheme other than static FP8")


def _matcher(entries: list[str]) -> Callable[[str], str | None]:
    """Returns a function that finds a layer's entry: its exact name, or else the first `re:` pattern that matches."""
    exact, patterns = set(entries), {entry: re.compile(entry[3:]) for entry in entries if entry.startswith("re:")}
    return lambda name: name if name in exact else next((key for key in patterns if patterns[key].match(name)), None)


def _floats(source: Source) -> Callable[[str], bool]:
    config = quant_config.config(source)
    targets = [target for group in config["config_groups"].values() for target in group["targets"]]
    target_of, ignored = _matcher(targets), _matcher(config.get("ignore") or [])
    return lambda layer: bool(ignored(layer)) or not (target_of(layer) or "Linear" in targets)


def _read_layer(source: Source, store: Store, layer: str, scheme: Scheme) -> None:
    packed, transposed = f"{layer}.weight_packed" in store, decoding.is_transposed(source, layer)
    if packed:
        shape, words = require(store, f"{layer}.weight_shape", [(2,)]), require(store, f"{layer}.weight_packed").shape
        n, k = shape.read().tolist() if shape.readable else (words[0], 4 * words[1])
        codes = require(store, f"{layer}.weight_packed", [(n, math.ceil(k / 4))], torch.int32)
        if not _is_packed(scheme):
            raise contradiction(f"{layer} is packed, which {scheme} is not")
    else:
        codes = require(store, f"{layer}.weight", dtype=code_dtype(scheme))
        n, k = codes.shape[::-1] if transposed else codes.shape

    # Each scale covers `rows` by `columns` weights.
    rows, columns = scheme.block_rows or 1, scheme.group_size or k
    if scheme.per_tensor:
        rows = n
    grid = math.ceil(n / rows), math.ceil(k / columns)
    shapes = [grid, *_SCALAR] if scheme.per_tensor else [grid]
    scales = require(store, f"{layer}.weight_scale", shapes)
    zeros = input_scale = input_zero = None
    if scheme.asymmetric_weights:
        zeros = require(store, f"{layer}.weight_zero_point", [*shapes, (math.ceil(n / 4), grid[1])])
    g_idx = decoding.group_order(decoding.optional(store, f"{layer}.weight_g_idx", [(k,)]), columns)
    if scheme.static:
        input_scale = require(store, f"{layer}.input_scale", _SCALAR)
        if scheme.asymmetric_activations:
            input_zero = require(store, f"{layer}.input_zero_point", _SCALAR)
    if not scheme.block_rows:
        scheme = replace(scheme, group_size=decoding.even_group_size(k, scheme.group_size), act_order=g_idx is not None)

    def expand(values: Tensor) -> Tensor:
        if scheme.block_rows:
            return values.repeat_interleave(rows, 0)[:n]
        return decoding.expand(values, (n, k), rows, columns) if g_idx is None else values

    def weight() -> QuantizedWeight:
        values, zero_points = codes.read(), None
        if packed:
            values = unpack(values, k)
        elif transposed:
            values = values.T.contiguous()
        if zeros:
            zero_points = expand(unpack(zeros.read().T, n).T if zeros.dtype == torch.int32 else zeros.read().char())
        x_scale = decoding.positive(input_scale).reshape(1) if input_scale else None
        x_zero = input_zero.read().char().reshape(1) if input_zero else None
        return QuantizedWeight(values, expand(decoding.scales(scales)), scheme, x_scale, zero_points, x_zero, g_idx)

    decoding.merge_layer(source, store, layer, _SUFFIXES, scheme, (n, k), weight)


def _holds(scheme: Scheme) -> bool:
    return not (
        scheme.act_order or scheme.prescaled or scheme.float_zeros or (scheme.microscaled and scheme.weight_only)
    )


FORMAT = Format(
    name="compressed-tensors",
    holds=_holds,
    holds_mixes=True,
    holds_kv_scales=True,
    holds_stacks=True,
    holds_draft=True,
    table_obstacle=unread_table,
    notes=_notes,
    loaders_cast_scales=True,
    writer=safetensors_writer(_encode_items, _describe),
    loaders=("octavo", "vllm", "transformers"),
    transformers_fault=_transformers_fault,
    vllm_fault=_vllm_fault,
    read=_read,
    floats=_floats,
)
