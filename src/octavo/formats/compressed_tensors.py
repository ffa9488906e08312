"""The compressed-tensors layout, which vLLM and transformers load.

The config is the smallest that they accept: the library's own carries fields that older engines reject.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.errors import OctavoError
from octavo.models.store import Store
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

_FORMATS = {"w8a8": "int-quantized", "w8a16": "pack-quantized", "fp8": "float-quantized"}


_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}


def config(targets: Mapping[Scheme, list[str]], ignore: list[str], cache: bool = False) -> dict[str, Any]:
    """The `quantization_config`. `targets` names each scheme's layers; a name outranks the class "Linear"."""
    formats = {_FORMATS[scheme.name] for scheme in targets}
    mixed = len(formats) > 1
    groups = [
        {"targets": names, **_arguments(scheme), **({"format": _FORMATS[scheme.name]} if mixed else {})}
        for scheme, names in targets.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if mixed else formats.pop(),
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
        **({"kv_cache_scheme": _CACHE} if cache else {}),
    }


def _arguments(scheme: Scheme) -> dict[str, Any]:
    common = {"num_bits": 8, "type": "float" if scheme.name == "fp8" else "int", "symmetric": True}
    weights = {"strategy": "group", "group_size": scheme.group_size} if scheme.group_size else {"strategy": "channel"}
    activations = {**common, "strategy": "tensor" if scheme.static else "token", "dynamic": not scheme.static}
    return {
        "weights": {**common, **weights, "dynamic": False},
        "input_activations": None if scheme.name == "w8a16" else activations,
    }


def cache_tensors(attention: str, scales: Tensor) -> dict[str, Tensor]:
    """What is stored for the scales of one layer's keys and values, in that order."""
    return {f"{attention}.k_scale": scales[:1].clone(), f"{attention}.v_scale": scales[1:].clone()}


def tensors(layer: str, weight: QuantizedWeight, transposed: bool = False) -> dict[str, Tensor]:
    """What is stored for one layer. `transposed` is for GPT-2's layers, whose `weight` vLLM expects as [K, N]."""
    if weight.scheme.name != "w8a16":
        codes = weight.codes.T.contiguous() if transposed else weight.codes
        static = {} if weight.input_scale is None else {f"{layer}.input_scale": weight.input_scale}
        return {f"{layer}.weight": codes, f"{layer}.weight_scale": weight.scales, **static}
    # Four codes to a word, each plus 128, the first in the lowest byte.
    unsigned = pad(weight.codes.view(torch.uint8) ^ 0x80, (0, -weight.codes.shape[1] % 4))
    return {
        f"{layer}.weight_packed": unsigned.view(torch.int32),
        f"{layer}.weight_scale": weight.scales,
        f"{layer}.weight_shape": torch.tensor(weight.codes.shape),
    }


def layers(model_config: Mapping[str, Any], store: Store) -> dict[str, Scheme]:
    """The quantized layers and their schemes: those that have scales, which the config must agree with."""
    declared = model_config.get("quantization_config")
    if not declared:
        raise OctavoError("This model is not quantized. Run `octavo quantize` on it first.")
    try:
        schemes = _targets(declared)
        named = _matcher([target for target in schemes if target != "Linear"])
        ignored = _matcher(declared.get("ignore") or [])
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        raise OctavoError(
            "This checkpoint's quantization_config is not one that Octavo reads: compressed-tensors with symmetric "
            "8-bit schemes. Run `octavo quantize` on the original model."
        ) from None
    found = {}
    for layer in (name.removesuffix(".weight_scale") for name in store if name.endswith(".weight_scale")):
        target = named(layer) or "Linear"
        if ignored(layer) or target not in schemes:
            raise OctavoError(f"{layer} is quantized, but config.json says that it is not. Quantize the model again.")
        found[layer] = schemes[target]
    return found


def _matcher(entries: list[str]) -> Callable[[str], str | None]:
    """Gives the entry that covers a layer: its name, or else a pattern."""
    exact, patterns = set(entries), {entry: re.compile(entry[3:]) for entry in entries if entry.startswith("re:")}
    return lambda name: name if name in exact else next((key for key in patterns if patterns[key].match(name)), None)


def _targets(declared: Mapping[str, Any]) -> dict[str, Scheme]:
    cache, groups = declared.get("kv_cache_scheme"), declared["config_groups"].values()
    if declared["quant_method"] != "compressed-tensors" or declared.get("transform_config") or not groups:
        raise ValueError
    if cache and not _holds(cache, _CACHE):
        raise ValueError
    return {target: _scheme(group) for group in groups for target in group["targets"]}


def _scheme(group: Mapping[str, Any]) -> Scheme:
    size = group["weights"].get("group_size")
    schemes = [Scheme(name, static=static) for name in ("w8a8", "fp8") for static in (False, True)]
    if not group.get("output_activations") and not group["weights"].get("actorder"):
        for scheme in *schemes, Scheme("w8a16", size if size and size > 0 else None):
            if all(_holds(group.get(part), wanted) for part, wanted in _arguments(scheme).items()):
                return scheme
    raise ValueError


def _holds(given: Mapping[str, Any] | None, wanted: Mapping[str, Any] | None) -> bool:
    return given is wanted if given is None or wanted is None else wanted.items() <= given.items()


def read(store: Store, layer: str, scheme: Scheme, shape: tuple[int, int], transposed: bool = False) -> QuantizedWeight:
    n, k = shape
    if k % (scheme.group_size or 1):
        raise OctavoError(f"config.json has a group size that does not divide {layer}. Quantize the model again.")

    def part(leaf: str, expected: tuple[int, int], dtype: torch.dtype | None = None) -> Tensor:
        stored = store.get(f"{layer}.{leaf}")
        if stored is None or stored.shape != expected or dtype not in (None, stored.dtype):
            raise OctavoError(
                f"{layer}.{leaf} is missing, or is not the {list(expected)} tensor that {scheme} needs. Check that "
                "config.json and the weights belong together."
            )
        return stored.read()

    if scheme.name == "w8a16":
        codes = (part("weight_packed", (n, -(-k // 4)), torch.int32).view(torch.uint8)[:, :k] ^ 0x80).view(torch.int8)
    elif transposed:
        codes = part("weight", (k, n), code_dtype(scheme)).T.contiguous()
    else:
        codes = part("weight", (n, k), code_dtype(scheme))
    input_scale = _one_scale(store, f"{layer}.input_scale") if scheme.static else None
    return QuantizedWeight(codes, part("weight_scale", (n, scheme.groups(k))), scheme, input_scale)


def has_cache(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config["quantization_config"].get("kv_cache_scheme"))


def read_cache(store: Store, attention: str) -> Tensor:
    return torch.cat([_one_scale(store, f"{attention}.{leaf}") for leaf in ("k_scale", "v_scale")])


def _one_scale(store: Store, name: str) -> Tensor:
    value = store[name].read().float().reshape(1) if name in store and store[name].shape in ((), (1,)) else None
    if value is None or not 0 < float(value) < torch.inf:
        raise OctavoError(f"{name} is missing, or is not one positive number. Quantize the model again.")
    return value
