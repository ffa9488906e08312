"""The compressed-tensors layout, which vLLM and transformers load.

The config is the smallest that they accept: the library's own carries fields that older engines reject.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.errors import OctavoError
from octavo.models.store import Store
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight, code_dtype

_FORMATS = {"w8a8": "int-quantized", "w8a16": "pack-quantized", "fp8": "float-quantized"}


def config(scheme: Scheme, ignore: list[str]) -> dict[str, Any]:
    """The `quantization_config` for a model whose linear layers, but for `ignore`, all have this scheme."""
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMATS[scheme.name],
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **_arguments(scheme)}},
        "ignore": ignore,
    }


def _arguments(scheme: Scheme) -> dict[str, Any]:
    common = {"num_bits": 8, "type": "float" if scheme.name == "fp8" else "int", "symmetric": True}
    weights = {"strategy": "group", "group_size": scheme.group_size} if scheme.group_size else {"strategy": "channel"}
    activations = None if scheme.name == "w8a16" else {**common, "strategy": "token", "dynamic": True}
    return {"weights": {**common, **weights, "dynamic": False}, "input_activations": activations}


def tensors(layer: str, weight: QuantizedWeight, transposed: bool = False) -> dict[str, Tensor]:
    """What is stored for one layer. `transposed` is for GPT-2's layers, whose `weight` vLLM expects as [K, N]."""
    if weight.scheme.name != "w8a16":
        codes = weight.codes.T.contiguous() if transposed else weight.codes
        return {f"{layer}.weight": codes, f"{layer}.weight_scale": weight.scales}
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
        scheme = _scheme(declared)
        found = [name.removesuffix(".weight_scale") for name in store if name.endswith(".weight_scale")]
        ignore = declared.get("ignore") or []
        patterns, exact = [re.compile(entry[3:]) for entry in ignore if entry.startswith("re:")], set(ignore)
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        raise OctavoError(
            "This checkpoint's quantization_config is not one that Octavo reads: compressed-tensors with one symmetric "
            "8-bit scheme and dynamic activations. Run `octavo quantize` on the original model."
        ) from None
    for layer in found:
        if layer in exact or any(pattern.match(layer) for pattern in patterns):
            raise OctavoError(f"{layer} is quantized, but config.json says that it is not. Quantize the model again.")
    return dict.fromkeys(found, scheme)


def _scheme(declared: Mapping[str, Any]) -> Scheme:
    (group,) = declared["config_groups"].values()
    size = group["weights"].get("group_size")
    extras = declared.get("kv_cache_scheme") or declared.get("transform_config") or group.get("output_activations")
    if declared["quant_method"] == "compressed-tensors" and not extras and not group["weights"].get("actorder"):
        for scheme in Scheme("w8a8"), Scheme("fp8"), Scheme("w8a16", size if size and size > 0 else None):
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
    return QuantizedWeight(codes, part("weight_scale", (n, scheme.groups(k))), scheme)
