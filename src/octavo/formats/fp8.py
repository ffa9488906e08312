"""`quant_method: fp8`, the layout of DeepSeek's and Qwen's FP8 releases, which vLLM, SGLang and transformers load.

MXFP8 and FBGEMM's FP8 have the same tensors under other method names, and are read too.
"""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from octavo.checkpoint import declared_schemes, quant_config
from octavo.checkpoint.quant_config import not_8_bit
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, Stored
from octavo.families.known import CACHE_SCALES_IN_SGLANG, FP8_IN_SGLANG, FP8_TOWERS_IN_VLLM
from octavo.families.layer_names import fused_name
from octavo.formats import block_shapes, naming, plain_codes
from octavo.formats.format import Format, Json
from octavo.formats.layout import Layer, Layout
from octavo.formats.safetensors_writer import by_layer, safetensors_writer
from octavo.scheme import FP8, FP8A16, Scheme
from octavo.weight import QuantizedWeight


def _holds(scheme: Scheme) -> bool:
    if scheme.block_rows:
        return scheme == replace(FP8, group_size=scheme.block_rows, block_rows=scheme.block_rows)
    return scheme.per_tensor and replace(scheme, static=False) == FP8


def _obstacle(layout: Layout) -> str | None:
    layers = layout.layers.values()
    if any(layer.transposed for layer in layers):
        return "it has no layout for Conv1D layers"
    if len({(layer.scheme, layer.scheme.per_tensor) for layer in layers}) > 1:
        return "its config has one scheme for all layers, and these differ in their scales"
    return None


def _encode(layer: Layer, weight: QuantizedWeight) -> dict[str, Tensor]:
    if weight.scheme.block_rows:
        return {"weight": weight.codes, "weight_scale_inv": weight.scales[:: weight.scheme.block_rows].float()}
    tensors = {"weight": weight.codes, "weight_scale": weight.scales[0, 0].float().clone()}
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale[0].float()
    return tensors


def _in_vllms_tower(name: str) -> str:
    """vLLM still has the level of SigLIP's and CLIP's towers that transformers 5 dropped."""
    return name.replace("vision_tower.encoder.", "vision_tower.vision_model.encoder.")


def _describe(layout: Layout, written: list[Stored]) -> dict[str, Json]:
    scheme = layout.usual_scheme
    config: Json = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "static" if scheme.static else "dynamic"}
    if scheme.block_rows:
        config["weight_block_size"] = [scheme.block_rows, scheme.group_size]
    if layout.kv_scales:
        config["kv_cache_scheme"] = "static"
    # vLLM compares whole names, and looks up some fused layers only by their fused names.
    floats = [*naming.float_modules(layout), *naming.float_layers(layout), *naming.float_experts(layout)]
    floats += [_in_vllms_tower(name) for name in floats]
    skipped = list(dict.fromkeys([*floats, *map(fused_name, floats)]))
    # transformers reads the first key. vLLM and SGLang prefer the second, and their older releases read only that.
    config |= {"modules_to_not_convert": skipped, "ignored_layers": skipped}
    return {"config.json": {"quantization_config": config}}


def _transformers_fault(layout: Layout) -> str | None:
    if not layout.usual_scheme.block_rows:
        return "it has other names than vLLM for scales per tensor, and only warns"
    if ragged := block_shapes.ragged(layout):
        return f"unless it runs on a GPU with FP8, it misreads blocks that do not divide a layer, as in {ragged.stored}"
    return naming.unjoined_experts(layout)


def _vllm_fault(layout: Layout) -> str | None:
    for layer in block_shapes.reordered(layout):
        if (layer.scheme.block_rows or 1) % layout.model.skeleton.config.get_text_config().head_dim:
            return f"it reorders the rows of each head in {layer.module} without their scales, and gives no warning"
    misfit = block_shapes.misfit(layout.layers.values())
    return misfit or naming.unread_cache_scales(layout) or naming.unread_experts(layout)


def _sglang_fault(layout: Layout) -> str | None:
    model_type = layout.model.skeleton.config.get_text_config().model_type
    if model_type not in FP8_IN_SGLANG:
        return "it is not known to load this architecture in this format"
    if layout.kv_scales and model_type not in CACHE_SCALES_IN_SGLANG:
        return "it is not known to read this architecture's KV scales, so leave out --kv-cache"
    return block_shapes.misfit(layout.layers.values())


def _notes(layout: Layout) -> list[str]:
    notes, model = block_shapes.notes(layout), layout.model
    if layout.kv_scales:
        notes.append("In this format, vLLM uses the KV scales only if it is started with --kv-cache-dtype fp8.")
    if model.towers and model.skeleton.config.model_type not in FP8_TOWERS_IN_VLLM:
        notes.append(
            "This format lists float layers by their exact names. If vLLM has other names for this model's tower, it "
            "misreads the tower without a warning. Try it with an image or a sound, or use --format compressed-tensors."
        )
    return notes


def _read(source: Source, store: Store) -> Store:
    scheme, store = declared_schemes.fp8_scheme(source), dict(store)
    tables = tuple(f"{name}.weight" for name in quant_config.config(source).get("modules_to_convert") or ())
    for key in plain_codes.coded(store):
        if store[key].dtype in (torch.int8, torch.uint8):  # Two FP4 values to a byte, as in DeepSeek-V4's experts.
            raise not_8_bit(key, 4)
        plain_codes.read(source, store, key, replace(FP8A16, per_tensor=True) if key.endswith(tables) else scheme)
    return store


def _floats(source: Source) -> Callable[[str], bool]:
    """transformers' rule, which also lets an entry be the end of a name, or a pattern."""
    config = quant_config.config(source)
    entries = [*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())]
    exact, patterns = set(entries), [re.compile(rf"(?:{entry})(\.|$)") for entry in entries if "*" in entry]

    def is_float(layer: str) -> bool:
        parts = layer.split(".")
        runs = {".".join(parts[start:stop]) for stop in range(1, len(parts) + 1) for start in range(stop)}
        return not exact.isdisjoint([*runs, fused_name(layer)]) or any(pattern.match(layer) for pattern in patterns)

    return is_float


FORMAT = Format(
    name="fp8",
    holds=_holds,
    holds_kv_scales=True,
    holds_draft=True,
    obstacle=_obstacle,
    notes=_notes,
    scale_dtype=torch.float32,
    writer=safetensors_writer(by_layer(_encode), _describe),
    loaders=("octavo", "vllm", "sglang", "transformers"),
    transformers_fault=_transformers_fault,
    vllm_fault=_vllm_fault,
    sglang_fault=_sglang_fault,
    read=_read,
    floats=_floats,
)
