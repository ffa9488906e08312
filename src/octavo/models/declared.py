"""What a checkpoint's config says about its quantization. No tensor is opened, so this needs no torch."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from octavo.errors import OctavoError, UnreadableError, summary
from octavo.files import read_json
from octavo.models.folder import GGUF_FILE
from octavo.models.source import Source
from octavo.scheme import Scheme

FLOAT = "float"
CONFIG_KEYS = "quantization_config", "compression_config", "quantization"
ASCEND_DESCRIPTION = "quant_model_description.json"

# The last of these that a model has is its own type.
ASCEND_TYPES = {"W8A16": Scheme("w8a16"), "W8A8_DYNAMIC": Scheme("w8a8"), "W8A8": Scheme("w8a8", static=True)}
TORCHAO_CONFIGS = {
    "w8a8": "Int8DynamicActivationInt8WeightConfig",
    "w8a16": "Int8WeightOnlyConfig",
    "fp8": "Float8DynamicActivationFloat8WeightConfig",
    "fp8a16": "Float8WeightOnlyConfig",
}

# MIX has the tensors of both kinds of W8A8.
_ASCEND_READ_AS = {**ASCEND_TYPES, "W8A8_MIX": ASCEND_TYPES["W8A8_DYNAMIC"], "W8A8S": ASCEND_TYPES["W8A8"]}
_METHODS = {name: name for name in ("compressed-tensors", "torchao", "auto-round", "gptq")}
_METHODS |= {"auto_round": "auto-round", "intel/auto-round": "auto-round"}


def unreadable(what: str) -> OctavoError:
    return UnreadableError(
        f"This checkpoint has {what}, which Octavo does not read. Run `octavo quantize` on the original."
    )


def not_8_bit(what: str, bits: object) -> OctavoError:
    return UnreadableError(
        f"{what} is {str(bits)[:20]}-bit, and Octavo takes only 8-bit checkpoints. Run `octavo quantize` on the 16-bit "
        "original."
    )


@contextmanager
def malformed(source: Source, format: str) -> Iterator[None]:
    """Around code that takes a config to be as its format says."""
    try:
        yield
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError, re.error, RecursionError) as error:
        raise OctavoError(
            f"{source.name} says that it is {format}, but its config is incomplete or malformed "
            f"({type(error).__name__}: {summary(error)}). Repair it, or run `octavo quantize` on the original."
        ) from None


def config(source: Source) -> Any:
    """The `quantization_config`, wherever in config.json it is. AutoGPTQ kept it in a file of its own."""
    parts = [source.config, *(value for value in source.config.values() if isinstance(value, dict))]
    found = next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), None)
    path = source.folder / "quantize_config.json"
    return found or ({"quant_method": "gptq"} | read_json(path) if path.is_file() else None)


def is_gguf(source: Source) -> bool:
    return GGUF_FILE in source.listed and not source.weights


def is_quantized(source: Source) -> bool:
    return bool(config(source)) or ASCEND_DESCRIPTION in source.listed or is_gguf(source)


def has_cache(source: Source) -> bool:
    found = config(source)
    return isinstance(found, dict) and bool(found.get("kv_cache_scheme"))


def format_name(source: Source) -> str:
    if ASCEND_DESCRIPTION in source.listed:
        return "ascend"
    found = config(source)
    if not found:
        return "gguf" if is_gguf(source) else FLOAT
    found = found if isinstance(found, dict) else {}
    method = str(found.get("quant_method")).lower()
    if method in _METHODS:
        return _METHODS[method]
    if (bits := 4 if found.get("load_in_4bit") else found.get("bits", 8)) != 8:
        raise not_8_bit(source.name, bits)
    raise UnreadableError(
        f"{source.name} is in an unknown format: its quant_method is {method[:40]!r}. Octavo reads "
        "compressed-tensors, torchao, auto-round, gptq and ascend. Run `octavo quantize` on the original."
    )


def usual_scheme(source: Source) -> Scheme | None:
    """That of the layers which the config does not single out. None for a float model."""
    name, found = format_name(source), config(source)
    with malformed(source, name):
        if name == "compressed-tensors":
            groups = list(found["config_groups"].values())
            return group_scheme(next((group for group in groups if "Linear" in group["targets"]), groups[0]))
        if name == "torchao":
            return torchao_schemes(source)[0]
        if name == "ascend":
            schemes = list(ascend_schemes(source).values())
            return max(dict.fromkeys(schemes), key=schemes.count)
        if name in ("gptq", "auto-round"):
            if found["bits"] != 8:
                raise not_8_bit("This checkpoint", found["bits"])
            size = max(int(found.get("group_size", -1)), 0) or None
            reordered = bool(size and found.get("desc_act"))
            return Scheme("w8a16", size, asymmetric=not found.get("sym", True), reordered=reordered)
    return Scheme("w8a16", 32) if name == "gguf" else None


def group_scheme(group: Mapping[str, Any]) -> Scheme:
    """Of one of compressed-tensors' `config_groups`."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or group.get("output_activations"):
        raise unreadable("quantized attention or outputs")
    for what, arguments in ("weights", weights), ("activations", inputs or weights):
        if arguments.get("num_bits", 8) != 8:
            raise not_8_bit(f"This checkpoint, in its {what},", arguments["num_bits"])
    kinds = {arguments.get("type", "int") for arguments in (weights, inputs or weights)}
    # MXFP8 stores its scales as exponents.
    if kinds not in ({"int"}, {"float"}) or "int" in str(weights.get("scale_dtype")):
        raise unreadable("a scheme that is neither int8 nor plain FP8")
    rows, size = weights.get("block_structure") or (None, weights.get("group_size"))
    return Scheme(
        ("w8a8" if inputs else "w8a16") if kinds == {"int"} else ("fp8" if inputs else "fp8a16"),
        int(size) if size and size > 0 else None,
        static=bool(inputs and not inputs.get("dynamic")),
        asymmetric=not weights.get("symmetric", True),
        shifted=bool(inputs and not inputs.get("symmetric", True)),
        block=rows and int(rows),
    )


def torchao_schemes(source: Source) -> list[Scheme]:
    named = json.dumps((config(source) or {}).get("quant_type"))
    if narrow := re.search(r"(?i)(?:int|fp)([1-7x])", named):
        raise not_8_bit("This torchao checkpoint", narrow[1] if narrow[1].isdigit() else "under 8")
    schemes = Scheme("w8a8"), Scheme("w8a16"), Scheme("fp8"), Scheme("fp8a16")
    # Early configs name a scheme in snake case.
    plain = named.replace("_", "").lower()
    return [one for one in schemes if TORCHAO_CONFIGS[one.name].removesuffix("Config").lower() in plain]


def ascend_schemes(source: Source) -> dict[str, Scheme]:
    """For each tensor that the description does not call float."""
    description = read_json(source.folder / ASCEND_DESCRIPTION)
    types = {name: str(kind) for name, kind in description.items() if "." in name and kind != "FLOAT"}
    for name, kind in types.items():
        if narrow := re.match(r"W([1-7])", kind):
            raise not_8_bit(name, narrow[1])
        if kind not in _ASCEND_READ_AS:
            raise unreadable(f"tensors of the type {kind[:40]!r}")
    if "quarot" in (description.get("metadata") or {}):
        raise unreadable("rotations that are applied at run time")
    return {name: _ASCEND_READ_AS[kind] for name, kind in types.items()}
