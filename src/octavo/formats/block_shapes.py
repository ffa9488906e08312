"""Which widths engines take for FP8 in blocks (`validate_fp8_block_shape` in vLLM's source)."""

from collections import Counter
from collections.abc import Collection

from octavo.families.known import REORDERED_IN_VLLM
from octavo.families.layer_names import fused_group
from octavo.formats.layout import Layer, Layout
from octavo.scheme import FP8_BLOCK

# vLLM fuses it after q_a_proj, and the last part of a fused layer may end in a short block.
_LAST_IN_GROUP = "kv_a_proj_with_mqa"


def misfit(layers: Collection[Layer]) -> str | None:
    """Why vLLM cannot run these layers, if it cannot. A short block of outputs is fine unless other rows follow it."""
    members = Counter(fused_group(layer.module) for layer in layers)
    widths = {layer.module: layer.shape[1] for layer in layers}
    for layer in layers:
        (n, k), rows, columns = layer.shape, layer.scheme.block_rows, layer.scheme.group_size
        if not (rows and columns):
            continue
        if k % columns:
            return f"its kernels need whole blocks of inputs, and {columns} does not divide the {k} of {layer.module}"
        if n % rows and members[fused_group(layer.module)] > 1 and not layer.module.endswith(_LAST_IN_GROUP):
            return f"it fuses {layer.module} with other layers, and blocks of {rows} do not divide its {n} outputs"
        # Phi-3 stores q, k and v as one layer. The queries are as wide as the inputs of o_proj.
        queries = widths.get(layer.module.replace(".qkv_proj", ".o_proj"))
        if layer.module.endswith(".qkv_proj") and queries and (keys := (n - queries) // 2) % rows:
            return f"it splits {layer.module}, and blocks of {rows} do not divide the {keys} outputs of its keys"
    return None


def reordered(layout: Layout) -> list[Layer]:
    """The layers in blocks whose rows vLLM reorders within each attention head."""
    if layout.model.skeleton.config.get_text_config().model_type not in REORDERED_IN_VLLM:
        return []
    layers = (layer for layer in layout.layers.values() if layer.scheme.block_rows)
    return [layer for layer in layers if layer.module.endswith((".q_proj", ".k_proj"))]


def notes(layout: Layout) -> list[str]:
    """vLLM 0.32 prefers Marlin to Triton, and Marlin takes any other block for a scale per tensor, and then fails."""
    usual = FP8_BLOCK.block_rows, FP8_BLOCK.group_size
    schemes = {layer.scheme for layer in layout.layers.values() if layer.scheme.block_rows}
    if all((scheme.block_rows, scheme.group_size) == usual for scheme in schemes):
        return []
    return [
        "On an NVIDIA GPU, vLLM's default kernels are for blocks of 128 by 128. Serve this checkpoint with "
        "--linear-backend triton, on a GPU that has FP8, or use --scheme fp8."
    ]


def ragged(layout: Layout) -> Layer | None:
    """A layer that has several blocks along a side, of which the last is short."""
    for layer in layout.layers.values():
        sides = zip(layer.shape, (layer.scheme.block_rows, layer.scheme.group_size), strict=True)
        if layer.scheme.block_rows and any(size and length > size and length % size for length, size in sides):
            return layer
    return None
