"""A checkpoint, real or planned, as the engine's rules and the memory plan see it."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from octavo.deploy import shape as shapes
from octavo.deploy.shape import Linear, Shape
from octavo.errors import OctavoError
from octavo.files import MAX_JSON_BYTES
from octavo.models import declared, kinds
from octavo.models.folder import weight_files
from octavo.models.source import Source
from octavo.recipe import Kind
from octavo.scheme import Scheme

# How many there are of each layer in each scheme. None is float.
Layers = Counter[tuple[Linear, Scheme | None]]


@dataclass(frozen=True)
class Subject:
    name: str  # as a command would give it
    original: str  # the float model, for a remedy that starts again from it
    shape: Shape
    kind: Kind
    format: str
    layers: Layers
    dtype: str
    cache_scales: bool = False
    sizes: Counter[str] | None = None  # bytes in the files of the language model, the vision tower and the draft head

    @property
    def scheme(self) -> Scheme | None:
        """That of most of the quantized weights."""
        weights = Counter[Scheme]()
        for (layer, scheme), count in self.layers.items():
            weights.update({scheme: layer.n * layer.k * count} if scheme else {})
        return weights.most_common(1)[0][0] if weights else None


def from_config(source: Source, name: str) -> Subject:
    shape, format = shapes.of(source), declared.format_name(source)
    kind = kinds.detect(source) or ("embedder" if "embedding" in Path(source.name).name.lower() else "generator")
    layers, original = uniform(shape, declared.usual_scheme(source)), name if format == declared.FLOAT else "ORIGINAL"
    cache = declared.has_cache(source)
    return Subject(name, original, shape, kind, format, layers, shape.dtype, cache, _sizes(source))


def uniform(shape: Shape, scheme: Scheme | None) -> Layers:
    return Counter({(layer, scheme): count for layer, count in shape.linears.items()})


def planned(subject: Subject, name: str, scheme: Scheme | None, format: str, dtype: str | None = None) -> Subject:
    """What `quantize` would make of the same model. It never gives routed experts a static scale."""
    layers: Layers = Counter()
    for layer, count in subject.shape.linears.items():
        layers[layer, replace(scheme, static=False) if scheme and layer.routed else scheme] = count
    dtype = dtype or subject.dtype
    return replace(subject, name=name, format=format, layers=layers, dtype=dtype, cache_scales=False, sizes=None)


def _sizes(source: Source) -> Counter[str] | None:
    """From the headers of a folder's safetensors. Without them, sizes come from the config."""
    entry, found = source.weights, Counter[str]()
    if not entry or ".safetensors" not in entry or source.revision:
        return None
    try:
        for name in weight_files(source.folder, entry):
            with (source.folder / name).open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)))
            header.pop("__metadata__", None)
            for key, item in header.items():
                start, stop = item["data_offsets"]
                # vLLM runs a float32 model in 16 bits.
                narrowed = item["dtype"] == "F32" and key.endswith(".weight")
                found[_part(key)] += (stop - start) // (2 if narrowed else 1)
    except (OctavoError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # `check` says what is wrong with them.
    return found


def _part(key: str) -> str:
    towers = "visual.", "vision_", "multi_modal_projector."
    return "draft" if key.startswith("mtp.") else "vision" if any(name in key for name in towers) else "language"
