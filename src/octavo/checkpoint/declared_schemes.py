"""The schemes that a checkpoint's config declares, in each format's own terms. This needs no torch."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.checkpoint import mlx_config
from octavo.checkpoint.gguf_file import Gguf, bits_of
from octavo.checkpoint.quant_config import FLOAT, config, format_name, malformed, not_8_bit, unreadable
from octavo.checkpoint.source import Source
from octavo.registry import ASCEND_DESCRIPTION, FORMATS
from octavo.scheme import FP8, FP8_BLOCK, FP8A16, MXFP8, W8A8, W8A16, Element, Scheme
from octavo.util.files import read_json

# A model's overall quant type is the last of these that any of its layers has.
ASCEND_TYPES = {"W8A16": W8A16, "W8A8_DYNAMIC": W8A8, "W8A8": replace(W8A8, static=True)}
TORCHAO_CONFIGS = {
    W8A8: "Int8DynamicActivationInt8WeightConfig",
    W8A16: "Int8WeightOnlyConfig",
    FP8: "Float8DynamicActivationFloat8WeightConfig",
    FP8A16: "Float8WeightOnlyConfig",
}

# W8A8_MIX stores the tensors of both static and dynamic W8A8.
_ASCEND_READ_AS = {**ASCEND_TYPES, "W8A8_MIX": ASCEND_TYPES["W8A8_DYNAMIC"], "W8A8S": ASCEND_TYPES["W8A8"]}
# By ModelOpt's quant_algo. FP8_PB_WO is named weight-only, but vLLM runs it as any other block FP8.
_MODELOPT = {
    "FP8": replace(FP8, static=True, per_tensor=True),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": FP8_BLOCK,
    "FP8_BLOCK_SCALES": FP8_BLOCK,
    "MXFP8": MXFP8,
    "W8A8_SQ_PER_CHANNEL": replace(W8A8, static=True, prescaled=True),
    "INT8": replace(W8A8, static=True),
    "W8A16": W8A16,
}


def usual_scheme(source: Source) -> Scheme | None:
    """The scheme of the layers that the config does not single out. None for a float model."""
    format, settings = format_name(source), config(source)
    if format == FLOAT:
        return None
    with malformed(source, format):
        if format == "compressed-tensors":
            groups = list(settings["config_groups"].values())
            return group_scheme(next((group for group in groups if "Linear" in group["targets"]), groups[0]))
        if format == "fp8":
            return fp8_scheme(source)
        if format == "modelopt":
            return Counter(modelopt_schemes(source).values()).most_common(1)[0][0]
        if format == "mxfp4":
            raise not_8_bit("This checkpoint, in its experts,", 4)
        if format == "mlx":
            return mlx_scheme(source, source.config["quantization"])
        if format == "onnx":
            return Scheme.named(settings["scheme"], int(settings["group_size"] or 0))
        if format == "torchao":
            return torchao_schemes(source)[0]
        if format == "ascend":
            return Counter(ascend_schemes(source).values()).most_common(1)[0][0]
        if format in ("gptq", "auto-round"):
            if settings["bits"] != 8:
                raise not_8_bit("This checkpoint", settings["bits"])
            size = max(int(settings.get("group_size", -1)), 0) or None
            act_order = bool(size and settings.get("desc_act"))
            return Scheme("int8", None, size, asymmetric_weights=not settings.get("sym", True), act_order=act_order)
    if format == "gguf":
        if source.gguf:
            require_q8_0(source.gguf, source.name)
        return replace(W8A16, group_size=32)  # Q8_0
    return Scheme.named(FORMATS[format].defaults.get("scheme", W8A8.name))


def group_scheme(group: Mapping[str, Any]) -> Scheme:
    """The scheme of one of compressed-tensors' `config_groups`."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or group.get("output_activations"):
        raise unreadable("quantized attention or outputs")
    for what, arguments in ("weights", weights), ("activations", inputs or weights):
        if arguments.get("num_bits", 8) != 8:
            raise not_8_bit(f"This checkpoint, in its {what},", arguments["num_bits"])
    types = {arguments.get("type", "int") for arguments in (weights, inputs or weights)}
    rows, size = weights.get("block_structure") or (None, weights.get("group_size"))
    microscaled = "int" in str(weights.get("scale_dtype"))  # Its scales are stored as exponents.
    if types not in ({"int"}, {"float"}) or (microscaled and (types, size) != ({"float"}, MXFP8.group_size)):
        raise unreadable("a scheme that is neither int8, FP8 nor MXFP8")
    element: Element = "int8" if types == {"int"} else "fp8"
    return Scheme(
        element,
        element if inputs else None,
        int(size) if size and size > 0 else None,
        static=bool(inputs and not inputs.get("dynamic")),
        asymmetric_weights=not weights.get("symmetric", True),
        asymmetric_activations=bool(inputs and not inputs.get("symmetric", True)),
        block_rows=int(rows) if rows else None,
        microscaled=microscaled,
        per_tensor=weights.get("strategy") == "tensor",
    )


def reorders_groups(settings: Mapping[str, Any]) -> bool:
    """Whether a config of compressed-tensors has `actorder: group`, in any of its spellings."""
    orders = ((group.get("weights") or {}).get("actorder") for group in settings["config_groups"].values())
    return any(str(order).lower() in ("group", "dynamic", "true") for order in orders)


def require_q8_0(model: Gguf, name: str) -> None:
    if (kind := model.main_type) != "Q8_0":
        example = next(key for key, tensor in model.tensors.items() if tensor.type == kind)
        if bits_of(kind) == 8:
            raise unreadable(f"{kind} in {example[:200]}")
        raise not_8_bit(f"{name}, with {kind} in {example[:200]},", bits_of(kind))


def mlx_scheme(source: Source, settings: Mapping[str, Any]) -> Scheme:
    """`settings` are those of the whole model, or of one layer. MLX's MXFP8 leaves the activations in float."""
    if settings["bits"] != 8:
        raise not_8_bit("This checkpoint", settings["bits"])
    if (mode := settings.get("mode", "affine")) == "mxfp8":
        return replace(MXFP8, activations=None)
    if mode != "affine" or settings["group_size"] not in (32, 64, 128):
        raise unreadable(f"the mode {str(mode)[:20]!r} in groups of {str(settings['group_size'])[:20]}")
    affine = not mlx_config.own_settings(source.config).get("symmetric")
    return replace(W8A16, group_size=int(settings["group_size"]), asymmetric_weights=affine, float_zeros=affine)


def torchao_schemes(source: Source) -> list[Scheme]:
    quant_type = json.dumps((config(source) or {}).get("quant_type"))
    if low_bits := re.search(r"(?i)(?:int|fp)([1-7x])", quant_type):
        raise not_8_bit("This torchao checkpoint", low_bits[1] if low_bits[1].isdigit() else "under 8")
    # Early configs name a scheme in snake case.
    folded = quant_type.replace("_", "").lower()
    return [scheme for scheme, name in TORCHAO_CONFIGS.items() if name.removesuffix("Config").lower() in folded]


def ascend_schemes(source: Source) -> dict[str, Scheme]:
    """The scheme of each tensor that the description does not call float."""
    description = read_json(source.folder / ASCEND_DESCRIPTION)
    types = {name: str(kind) for name, kind in description.items() if "." in name and kind != "FLOAT"}
    for name, kind in types.items():
        if low_bits := re.match(r"W([1-7])", kind):
            raise not_8_bit(name, low_bits[1])
        if kind not in _ASCEND_READ_AS:
            raise unreadable(f"tensors of the type {kind[:40]!r}")
    if "quarot" in (description.get("metadata") or {}):
        raise unreadable("rotations that are applied at run time")
    return {name: _ASCEND_READ_AS[kind] for name, kind in types.items()}


def fp8_scheme(source: Source) -> Scheme:
    """That of `quant_method` fp8, and of mxfp8 and fbgemm_fp8, which have the same tensors."""
    settings = config(source)
    method, block = settings["quant_method"].lower(), settings.get("weight_block_size")
    if "fp4" in str([settings.get("expert_dtype"), settings.get("store_dtype"), source.config.get("expert_dtype")]):
        raise not_8_bit("This checkpoint, in its experts,", 4)
    if "e4m3" not in (element := str(settings.get("fmt") or "e4m3")).lower():
        raise unreadable(f"FP8 of the type {element[:20]!r}")
    static = {"dynamic": False, "static": True}[(settings.get("activation_scheme") or "dynamic").lower()]
    if method == "mxfp8" or block == [1, MXFP8.group_size]:
        return MXFP8
    if not block:
        return replace(FP8, static=static, per_tensor=method == "fp8")
    return _with_block(replace(FP8, static=static), block)


def modelopt_schemes(source: Source) -> dict[str, Scheme]:
    """By the name of a layer or of a module that holds several. The empty name stands for the whole model."""
    settings = config(source)
    by_module = settings["quantized_layers"] if settings["quant_algo"] == "MIXED_PRECISION" else {"": settings}
    schemes = {}
    for module, entry in by_module.items():
        if low_bits := re.search(r"(?:FP|INT|W)([1-7])", algorithm := entry["quant_algo"].upper()):
            raise not_8_bit(module or "This checkpoint", low_bits[1])
        if algorithm not in _MODELOPT:
            raise unreadable(f"the quant_algo {algorithm[:40]!r}")
        scheme, size = _MODELOPT[algorithm], entry.get("group_size")
        schemes[module] = _with_block(scheme, [size, size]) if scheme.block_rows and size else scheme
    return schemes


def _with_block(scheme: Scheme, block: list[int]) -> Scheme:
    rows, columns = map(int, block)
    if min(rows, columns) < 1:
        raise ValueError(f"a block cannot be {rows} by {columns}")
    return replace(scheme, block_rows=rows, group_size=columns)
