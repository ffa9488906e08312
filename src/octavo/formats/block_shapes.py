"""Which widths engines take for FP8 in blocks (`validate_fp8_block_shape` in vLLM's source)."""

from collections import Counter
from collections.abc import Collection

from octavo.families.layer_names import fused_group
from octavo.formats.layout import Layer, Layout

# vLLM fuses it after q_a_proj, and the last part of a fused layer may end in a short block.
_LAST_IN_GROUP = "kv_a_proj_with_mqa"


def misfit(layers: Collection[Layer]) -> str | None:
    """Why vLLM cannot run these layers, if it cannot. A short block of outputs is fine unless other rows follow it."""
    members = Counter(fused_group(layer.module) for layer in layers)
    for layer in layers:
        (n, k), rows, columns = layer.shape, layer.scheme.block_rows, layer.scheme.group_size
        if not (rows and columns):
            continue
        if k % columns:
            return f"its kernels need whole blocks of inputs, and {columns} does not divide the {k} of {layer.module}"
        if n % rows and members[fused_group(layer.module)] > 1 and not layer.module.endswith(_LAST_IN_GROUP):
            return f"it fuses {layer.module} with other layers, and blocks of {rows} do not divide its {n} outputs"
    return None


def ragged(layout: Layout) -> Layer | None:
    """A layer that has several blocks along a side, of which the last is short."""
    for layer in layout.layers.values():
        sides = zip(layer.shape, (layer.scheme.block_rows, layer.scheme.group_size), strict=True)
        if layer.scheme.block_rows and any(size and length > size and length % size for length, size in sides):
            return layer
    return None
