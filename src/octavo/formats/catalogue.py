"""All the formats: which one a checkpoint is in, and which ones can hold a model."""

import re
from collections.abc import Collection
from dataclasses import replace
from pkgutil import resolve_name

from octavo import registry
from octavo.checkpoint import kinds, quant_config
from octavo.checkpoint.encoded_stacks import EncodedStack
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store
from octavo.checkpoint.views import Quantized
from octavo.errors import MisplacedTensorError, OctavoError, abbreviate
from octavo.formats import torchao
from octavo.formats.decoding import contradiction
from octavo.formats.format import Format
from octavo.formats.layout import Layout
from octavo.models import architecture
from octavo.recipe import Kind
from octavo.scheme import W8A8, W8A8_ASYMMETRIC, Scheme

FORMATS: dict[str, Format] = {
    name: resolve_name(f"octavo.formats.{entry.record}") for name, entry in registry.FORMATS.items()
}
_QUANTIZED_NAMES = re.compile(r"\.(qweight|_weight_qdata|weight_packed)$|[._](weight_scale|scale_inv|proj_blocks)$")
# What other tools call an attention layer's KV scales, and the sides that each name stands for.
_CACHE_SCALES = {
    re.compile(rf"(.+)\.({side}_proj\.({side}|output)_scale|(qkv_proj|attn)\.{side}_scale|{side}_cache\.scale)"): side
    for side in "kv"
} | {re.compile(r"(.+)\.kv_scale"): "kv"}


def declared_format(source: Source) -> Format | None:
    return FORMATS.get(quant_config.format_name(source))


def _detect(source: Source, store: Store) -> Format | None:
    """None for a float model."""
    if declared := declared_format(source):
        return declared
    # A model that torchao quantized in place is saved with no quantization_config.
    return torchao.FORMAT if any(name.endswith(torchao.CODES) for name in store) else None


def quantized_tensors(store: Store) -> list[str]:
    """Those whose names only a quantized checkpoint has."""
    return list(filter(_QUANTIZED_NAMES.search, store))


def decode(format: Format, source: Source, store: Store) -> Store:
    with quant_config.malformed(source, format.name):
        return format.read(source, store)


def read(source: Source, store: Store) -> tuple[Format | None, Store]:
    """The checkpoint's format, and its tensors with each quantized layer as one `Quantized`."""
    format = _detect(source, store)
    if format:
        store = _with_usual_cache_names(decode(format, source, store))
    leftovers = quantized_tensors(store)
    if leftovers and format:
        raise contradiction(f"it says {format.name}, which has no tensor such as {leftovers[0]}", MisplacedTensorError)
    if leftovers:
        raise contradiction(f"it declares no quantization, but there is {leftovers[0]}", MisplacedTensorError)
    if format and not any(isinstance(stored, Quantized | EncodedStack) for stored in store.values()):
        raise contradiction(f"it says {format.name}, but no layer is quantized")
    return format, store


def _with_usual_cache_names(store: Store) -> Store:
    result = dict(store)
    for key in (key for key in store if key.endswith("scale")):
        for pattern, sides in _CACHE_SCALES.items():
            # GPT-2's attention is itself called attn.
            if (match := pattern.fullmatch(key)) and not match[1].rpartition(".")[2].isdigit():
                del result[key]
                result |= {f"{match[1]}.{side}_scale": store[key] for side in sides}
    # transformers refuses a KV scale that has no axis.
    scalars = (key for key, stored in result.items() if key.endswith((".k_scale", ".v_scale")) and not stored.shape)
    return result | {key: replace(result[key], shape=(1,)) for key in scalars}


def require_architecture(target: Format, source: Source, kind: Kind | None) -> None:
    """Refuse what the config alone rules out."""
    if not target.model_obstacle or architecture.why_unbuildable(source):
        return
    kind = kind or kinds.detect(source) or "generator"
    if reason := target.model_obstacle(architecture.build(source, kind), kind):
        raise OctavoError(f"{target.name} cannot hold this model: {reason}. Use --format compressed-tensors.")


def require_fit(target: Format, schemes: Collection[Scheme], cache: bool, layout: Layout | None = None) -> None:
    """Refuse what the format cannot hold, and name the formats that can. Without a layout, only schemes are checked."""

    def obstacle(format: Format, layout: Layout | None) -> str | None:
        if layout and layout.model.tensors_only and format.needs_architecture:
            return "it depends on the architecture, which transformers does not know"
        if layout and layout.model.has_several_stacks and not format.holds_stacks:
            return f"it has no layout for a quantized {'vision tower' if layout.model.includes_vision else 'encoder'}"
        if unsupported := sorted(str(scheme) for scheme in schemes if not format.holds(scheme)):
            return f"it has no layout for {abbreviate(unsupported)}"
        if not format.holds_mixes and len(names := sorted({str(scheme.base) for scheme in schemes})) > 1:
            return f"it has no layout for a mix of {' and '.join(names)}"
        if cache and not format.holds_kv_scales:
            return "it has no place for the scales of a KV cache"
        return format.obstacle(layout) if layout else None

    def fits(format: Format) -> bool:
        # Without a layout, it is not known whether a format for only some architectures has this one.
        if format.model_obstacle and not layout:
            return False
        try:
            return not format.stores_floats and obstacle(format, layout.only_blocks() if layout else None) is None
        except OctavoError:  # The extra that it needs is not installed.
            return False

    if reason := obstacle(target, layout):
        others = [format.name for format in FORMATS.values() if fits(format)]
        remedy = (
            f"Use --format {' or '.join(others)}"
            if others
            else "No format can, so round it again with `octavo quantize --scheme`"
        )
        if W8A8_ASYMMETRIC in schemes and target.holds(W8A8) and not target.holds(W8A8_ASYMMETRIC):
            remedy += ", or leave out the activations' zero point with `octavo quantize --no-asymmetric`"
        raise OctavoError(f"{target.name} cannot hold this model: {reason}. {remedy}.")
