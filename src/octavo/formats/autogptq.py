"""GPTQ's packed layout, and AutoRound's, which is the same with another config and without `g_idx`."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo.checkpoint import quant_config
from octavo.checkpoint.quant_config import not_8_bit, unreadable
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.families.layer_names import fused_name, is_routed
from octavo.formats import decoding, naming
from octavo.formats.compressed_tensors import pack, unpack, unread_table
from octavo.formats.decoding import contradiction, require
from octavo.formats.format import Format, Json, Table
from octavo.formats.layout import Layer, Layout
from octavo.formats.safetensors_writer import by_layer, safetensors_writer
from octavo.models.model import Model
from octavo.scheme import W8A16, Scheme
from octavo.weight import QuantizedWeight

CODES = ".qweight"

# Four zero points of 128. GPTQ stores each as its value minus one.
_SYMMETRIC_ZEROS = 0x7F7F7F7F
# vLLM pads the head to a multiple of this, along an axis that holds the inputs in this layout.
_VOCABULARY_STEP = 64
_SUFFIXES = "qweight", "qzeros", "scales", "g_idx"
# For each packing format, what it subtracts from a zero point to store it.
_ZERO_OFFSETS = {
    **dict.fromkeys(("gptq", "auto_round:auto_gptq", "auto_round:gptq", "auto_gptq"), 1),
    **dict.fromkeys(("gptq_v2", "auto_round", "auto_round:gptqmodel"), 0),
}


def _obstacle(layout: Layout) -> str | None:
    for layer in layout.layers.values():
        if any(side % 32 for side in layer.shape):
            return f"its loaders need widths that 32 divides, and {layer.module} is {list(layer.shape)}"
    return None


def _table_obstacle(model: Model, table: Table) -> str | None:
    if table == "embeddings":
        return "this format's engines need it in float"
    if fault := unread_table(model, table):
        return fault
    if (rows := model.stored(f"{model.head}.weight").shape[0]) % _VOCABULARY_STEP:
        return f"vLLM cannot pad its {rows} rows to a multiple of {_VOCABULARY_STEP} in this format"
    return None


def _encode(layer: Layer, weight: QuantizedWeight, with_g_idx: bool) -> dict[str, Tensor]:
    (n, k), groups = layer.shape, weight.scales.shape[1]
    qzeros = torch.full((groups, n // 4), _SYMMETRIC_ZEROS, dtype=torch.int32)
    tensors = {"qweight": pack(weight.codes).T, "qzeros": qzeros, "scales": weight.scales.T.half()}
    if with_g_idx:
        tensors["g_idx"] = torch.arange(k, dtype=torch.int32) // (k // groups)
    return tensors


def _settings(layout: Layout) -> tuple[Json, dict[str, Json]]:
    """The settings of most layers, and the overrides for the rest, by their names in the model and in the files."""
    group_size = layout.usual_scheme.group_size
    overrides = {name: {"bits": 16} for name in naming.float_in_blocks(layout)}
    for layer in layout.layers.values():
        if layer.scheme.group_size != group_size:
            overrides[layer.module] = overrides[layer.stored] = {"group_size": layer.scheme.group_size or -1}
    return {"bits": 8, "group_size": group_size or -1, "sym": True}, overrides


def _files(config: Json) -> dict[str, Json]:
    return {"config.json": {"quantization_config": config}, "quantization_config.json": config}


def _describe_auto_round(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    defaults, overrides = _settings(layout)
    first = next(iter(layout.only_blocks().layers.values()))
    blocks = [re.split(r"\.\d+\.", name)[0] for name in (first.module, first.stored)]
    config = {
        "quant_method": "auto-round",
        **defaults,
        "data_type": "int",
        "packing_format": "auto_round:auto_gptq",
        "block_name_to_quantize": ",".join(dict.fromkeys(blocks)),
    }
    if overrides:
        config["extra_config"] = {name: override for name, override in overrides.items() if not is_routed(name)}
    for name, override in overrides.items():
        # Only experts need patterns. They are anchored, because vLLM searches for a pattern anywhere in a name.
        config["extra_config"] |= {f"^{pattern}": override for pattern in naming.patterns(name) if "experts" in pattern}
    if head := layout.head:
        # A layer outside the blocks is float unless its bits are given.
        config.setdefault("extra_config", {})[head.module] = {"bits": 8, "group_size": head.scheme.group_size or -1}
    # A draft head may be stored among the blocks.
    for part in naming.draft_parts(layout.model):
        config.setdefault("extra_config", {})[f"^{naming.inside(part)}"] = {"bits": 16}
    return _files(config)


def _describe_gptq(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    defaults, overrides = _settings(layout)
    # "-:" before a pattern leaves its layers in float, and "+:" overrides their settings.
    dynamic: Json = {f"-:{pattern}": {} for pattern in naming.tower_patterns(layout)}
    for name, override in overrides.items():
        sign, settings = ("-", {}) if "bits" in override else ("+", override)
        dynamic |= {f"{sign}:{pattern}": settings for pattern in naming.patterns(name)}
    names = [name for layer in layout.layers.values() for name in (layer.module, layer.stored)]
    # vLLM does not know the parts of every fused layer, such as those of a dense MLP in Qwen3's mixtures.
    names += [fused_name(name) for name in names if not is_routed(name)]
    in_block = dict.fromkeys(re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in names)
    config = {"quant_method": "gptq", **defaults, "desc_act": False, "modules_in_block_to_quantize": [list(in_block)]}
    if layout.head:
        config["lm_head"] = True
    if dynamic:
        config["dynamic"] = dynamic
    return _files(config)


def _gptq_floats(source: Source) -> Callable[[str], bool]:
    config = quant_config.config(source)
    skipped = [re.compile(key[2:]) for key in config.get("dynamic") or {} if key.startswith("-:")]
    listed = config.get("modules_in_block_to_quantize") or []
    in_block = [name for entry in listed for name in (entry if isinstance(entry, list) else [entry])]
    # Without that list, vLLM tells from the tensors which layers are quantized, so any layer may be float.
    return lambda layer: any(skip.match(layer) for skip in skipped) or not any(name in layer for name in in_block)


def _auto_round_floats(source: Source) -> Callable[[str], bool]:
    config = quant_config.config(source)
    blocks = config.get("block_name_to_quantize") or config.get("to_quant_block_names") or ""
    prefixes = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)
    floats = {name for name, override in (config.get("extra_config") or {}).items() if override.get("bits", 8) >= 16}
    skipped = [re.compile(name) for name in floats if re.search(r"[*+?^$([{|\\]", name)]
    return lambda layer: (
        not layer.startswith(prefixes) or layer in floats or any(skip.search(layer) for skip in skipped)
    )


def _read(source: Source, store: Store) -> Store:
    config = quant_config.config(source) or {}
    overrides = [*(config.get("extra_config") or {}).values(), *(config.get("dynamic") or {}).values()]
    if config["bits"] != 8:
        raise not_8_bit("This checkpoint", config["bits"])
    packing = config.get("packing_format") or config.get("checkpoint_format") or "gptq"
    if packing not in _ZERO_OFFSETS or not str(config.get("data_type", "int")).startswith("int"):
        raise unreadable(f"{str(config.get('data_type', 'int'))[:20]} weights packed as {str(packing)[:40]!r}")
    if (config.get("act_bits") or 16) < 16 or config.get("rotation_config") or config.get("spinquant_config"):
        raise unreadable("AutoRound's own rounding or rotation of activations")
    sizes = [settings["group_size"] for settings in (config, *overrides) if "group_size" in settings]
    symmetric = all(settings.get("sym", True) for settings in (config, *overrides))
    store = dict(store)
    for layer in [name.removesuffix(CODES) for name in store if name.endswith(CODES)]:
        scheme = _read_layer(source, store, layer, sizes or [-1], _ZERO_OFFSETS[packing])
        if scheme.asymmetric_weights and symmetric:
            raise contradiction(f"{layer} has zero points, though the config says symmetric and {packing!r}")
    return store


def _read_layer(source: Source, store: Store, layer: str, sizes: list[int], offset: int) -> Scheme:
    """`sizes` are the group sizes that the config mentions, where -1 means a whole row."""
    qweight, qzeros = (require(store, f"{layer}.{suffix}", dtype=torch.int32) for suffix in ("qweight", "qzeros"))
    k, n, groups = 4 * qweight.shape[0], qweight.shape[1], qzeros.shape[0]
    if qzeros.shape[1] * 4 != n:
        raise not_8_bit(layer, round(32 * qzeros.shape[1] / n))
    scales = require(store, f"{layer}.scales", [(groups, n)])
    widths = (size if size > 0 else k for size in sizes)
    columns = next((width for width in widths if math.ceil(k / width) == groups), None)
    if columns is None:
        raise contradiction(f"{layer} has {groups} groups in {k} columns, which is not a group_size of {sizes[0]}")
    g_idx = decoding.group_order(decoding.optional(store, f"{layer}.g_idx", [(k,)]), columns)

    def zero_points() -> Tensor:
        return (unpack(qzeros.read(), n) + offset).T

    def expand(values: Tensor) -> Tensor:
        return decoding.expand(values, (n, k), 1, columns) if g_idx is None else values

    def weight() -> QuantizedWeight:
        codes, zeros = unpack(qweight.read().T, k), expand(zero_points()) if asymmetric else None
        return QuantizedWeight(codes, expand(decoding.finite(scales).T), scheme, zeros=zeros, g_idx=g_idx)

    group_size = decoding.even_group_size(k, columns) if columns in sizes else None
    asymmetric = qzeros.readable and bool(zero_points().any())
    scheme = replace(W8A16, group_size=group_size, asymmetric_weights=asymmetric, act_order=g_idx is not None)
    decoding.merge_layer(source, store, layer, _SUFFIXES, scheme, (n, k), weight)
    return scheme


def _transformers_fault(layout: Layout) -> str | None:
    if not layout.model.family:
        return naming.unjoined_experts(layout)
    renamed = layout.model.family.renames
    return "auto-round looks for this family's experts under other names, and only warns" if renamed else None


def _gptq_transformers_fault(layout: Layout) -> str | None:
    return "it builds the head in float, and fills it at random" if layout.head else _transformers_fault(layout)


GPTQ = Format(
    name="gptq",
    holds=lambda scheme: scheme == replace(W8A16, group_size=scheme.group_size),
    obstacle=_obstacle,
    table_obstacle=_table_obstacle,
    scale_dtype=torch.float16,
    writer=safetensors_writer(by_layer(partial(_encode, with_g_idx=True)), _describe_gptq),
    loaders=("octavo", "vllm", "transformers"),
    transformers_fault=_gptq_transformers_fault,
    vllm_fault=naming.unread_experts,
    read=_read,
    floats=_gptq_floats,
)
AUTO_ROUND = replace(
    GPTQ,
    name="auto-round",
    writer=safetensors_writer(by_layer(partial(_encode, with_g_idx=False)), _describe_auto_round),
    transformers_fault=_transformers_fault,
    floats=_auto_round_floats,
)
