"""Translating the recipe.yaml that llm-compressor saves. What has no equivalent is refused by name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from octavo.errors import OctavoError, abbreviate
from octavo.util import bounded_yaml
from octavo.util.progress import log

_METHODS = {"QuantizationModifier": "rtn", "GPTQModifier": "gptq", "AutoRoundModifier": "autoround"}
_PRESETS: dict[str, dict[str, Any]] = {
    "W8A8": {"scheme": "w8a8"},
    "INT8": {"scheme": "w8a8"},
    "W8A16": {"scheme": "w8a16", "group_size": 128},
    "FP8": {"scheme": "fp8", "static": True},
    "FP8_DYNAMIC": {"scheme": "fp8"},
    "FP8_BLOCK": {"scheme": "fp8-block"},
    "MXFP8": {"scheme": "mxfp8"},
}
# These decide how llm-compressor runs, and not what the checkpoint is.
_IRRELEVANT = {
    *("block_size", "sequential_targets", "sequential_update", "offload_hessians", "batched_quantization", "quantize"),
    *("bypass_divisibility_checks", "requires_calibration_data", "enable_torch_compile", "device_ids", "precision"),
    *("index", "group", "start", "end", "update", "mappings", "norm_mappings", "transform_config"),
}
# Octavo's own method chooses these.
_CHOSEN = {
    *("dampening_frac", "actorder", "smoothing_strength", "algorithm", "num_calibration_steps", "batch_size", "lr"),
    *("disable_opt_rtn", "transform_type", "transform_block_size", "randomize", "input_observer"),
}
_EMPTY: tuple[object, ...] = None, [], {}
_MANUAL = "The manual's page on coming from another tool lists the equivalents"


class _Loader(yaml.SafeLoader):
    """Older releases saved an enum as a call of its class. That is read as the call's argument, and never made."""


def _python_tag(loader: _Loader, suffix: str, node: Any) -> Any:
    if not isinstance(node, yaml.SequenceNode):
        return node.value if isinstance(node, yaml.ScalarNode) else loader.construct_mapping(node, deep=True)
    items = loader.construct_sequence(node, deep=True)
    return items[0] if suffix.startswith("object") and len(items) == 1 else items


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


def translate(path: Path) -> dict[str, Any]:
    """The settings of the equivalent recipe of Octavo's."""
    settings: dict[str, Any] = {"smooth": False, "scales": "minmax"}
    refused, chosen = list[str](), list[str]()
    try:
        for name, arguments in _modifiers(bounded_yaml.read(path, _Loader)):
            unread = {key: value for key, value in arguments.items() if value not in _EMPTY and key not in _IRRELEVANT}
            refused += _apply(name, unread, settings)
            chosen += [key for key in unread if key in _CHOSEN]
            refused += [f"{key} of {name}" for key in unread if key not in _CHOSEN]
    except (AttributeError, TypeError, ValueError, KeyError):
        raise OctavoError(
            f"{path} is not laid out as llm-compressor saves a recipe. Give the one that it saved."
        ) from None
    if not refused and "scheme" not in settings:
        refused.append("a recipe that quantizes no weights")
    if refused:
        raise OctavoError(
            f"{path} is llm-compressor's, and Octavo has no equivalent of {abbreviate(refused, 8)}. {_MANUAL}."
        )
    log.info("%s is llm-compressor's. It names no calibration data, which --calib gives.", path)
    if chosen:
        log.warning("Octavo makes its own choice of %s.", ", ".join(dict.fromkeys(chosen)))
    return settings


def _modifiers(recipe: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for stage in (stage for key, stage in recipe.items() if key.endswith("_stage")):
        for group in (group for key, group in stage.items() if key.endswith("_modifiers")):
            yield from ((str(name)[:60], arguments or {}) for name, arguments in group.items())


def _apply(name: str, unread: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    """Takes the arguments that it translates out of `unread`, and yields what it refuses."""
    if name == "SmoothQuantModifier":
        settings["smooth"] = True
    elif name == "SpinQuantModifier":
        rotations = sorted(str(rotation).upper() for rotation in unread.pop("rotations", ["R1", "R2"]))
        yield from (f"the online rotation {rotation}" for rotation in rotations if rotation not in ("R1", "R2"))
        settings |= {"rotate": "".join(rotations).lower(), "learn_rotation": unread.pop("learnable", False)}
    elif name in _METHODS:
        yield from _quantization(name, unread, settings)
    else:
        unread.clear()
        yield name


def _quantization(name: str, unread: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    if cache := unread.pop("kv_cache_scheme", None):
        settings["kv_cache"] = "fp8"
        if (cache.get("num_bits", 8), cache.get("type"), cache.get("strategy") or "tensor") != (8, "float", "tensor"):
            yield "a KV cache that is not FP8 with one scale for each layer"
    targets, scheme = _listed(unread.pop("targets", "Linear")), unread.pop("scheme", {})
    presets = {scheme: targets} if isinstance(scheme, str) else scheme
    groups = [(preset, _listed(names)) for preset, names in presets.items()]
    groups += [(group, _listed(group.get("targets") or targets)) for group in unread.pop("config_groups", {}).values()]
    observers = [unread.pop("weight_observer", None), unread.pop("observer", {}).get("weights")]
    # Octavo leaves the head in float unless it is asked not to. llm-compressor's other patterns mean the same here.
    ignored = [pattern for pattern in _listed(unread.pop("ignore", [])) if not pattern.rstrip("$").endswith("lm_head")]
    if "iters" in unread:
        settings["steps"] = unread.pop("iters")
    if not groups:
        return
    if len(groups) > 1 or "scheme" in settings:
        yield "several schemes in one model (--max-kl chooses a mix)"
        return
    [(group, targets)] = groups
    if others := [target for target in targets if target != "Linear"]:
        yield f"the targets {abbreviate(others)} (name the other layers in --ignore)"
    choices = _PRESETS.get(group.upper()) if isinstance(group, str) else _from_group(group)
    if not choices:
        yield f"the scheme {group[:40] if isinstance(group, str) else _describe(group)}"
        return
    observers += [] if isinstance(group, str) else [group["weights"].get("observer")]
    settings |= choices | {"method": _METHODS[name], "ignore": ignored}
    if any("mse" in str(observer) for observer in observers):
        settings["scales"] = "mse"
    if choices["scheme"] == "fp8" and choices.get("static"):
        log.warning("Octavo gives FP8 weights a scale for each channel, where this recipe may have one for each layer.")


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else [str(item) for item in value]


def _from_group(group: dict[str, Any]) -> dict[str, Any] | None:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    kind, strategy = (
        weights.get("type", "int"),
        weights.get("strategy") or ("group" if weights.get("group_size") else "channel"),
    )
    if (
        not weights
        or weights.get("num_bits", 8) != 8
        or not weights.get("symmetric", True)
        or group.get("output_activations")
    ):
        return None
    size = weights.get("group_size") if strategy == "group" else None
    if not inputs:
        return {"scheme": "w8a16", "group_size": size} if kind == "int" and strategy in ("channel", "group") else None
    if (inputs.get("num_bits", 8), inputs.get("type", "int")) != (8, kind):
        return None
    static, asymmetric = not inputs.get("dynamic", False), not inputs.get("symmetric", True)
    if kind == "int":
        is_held = strategy in ("channel", "tensor") and not (static and asymmetric)
        return {"scheme": "w8a8", "static": static, "asymmetric": asymmetric} if is_held else None
    if strategy == "block":
        block = weights["block_structure"]
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        return {"scheme": "fp8-block", "group_size": rows} if rows == columns and not static else None
    if size == 32 and "uint8" in str(weights.get("scale_dtype")):
        return {"scheme": "mxfp8"}
    return None if asymmetric else {"scheme": "fp8", "group_size": size, "static": static}


def _describe(group: dict[str, Any]) -> str:
    parts = []
    for side in "weights", "input_activations", "output_activations":
        if arguments := group.get(side):
            symmetry = "" if arguments.get("symmetric", True) else "asymmetric "
            kind = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
            parts.append(f"{symmetry}{kind} {side} by {arguments.get('strategy') or 'tensor'}")
    return f"with {' and '.join(parts) or 'no weights'}"
