"""A checkpoint, real or planned, as the engine's rules and the memory plan see it."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from octavo.checkpoint import declared_schemes, kinds, quant_config
from octavo.checkpoint.folder import weight_files
from octavo.checkpoint.header import read_header
from octavo.checkpoint.source import Source
from octavo.deploy.read_shape import read_shape
from octavo.deploy.shape import Linear, Shape
from octavo.errors import OctavoError
from octavo.families.family import Family
from octavo.families.layer_names import draft_head
from octavo.recipe import Kind
from octavo.scheme import Scheme

# How many there are of each layer in each scheme. None is float.
Layers = Counter[tuple[Linear, Scheme | None]]


@dataclass(frozen=True)
class ModelInfo:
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
        """The scheme of most of the quantized weights."""
        weights = Counter[Scheme]()
        for (layer, scheme), count in self.layers.items():
            if scheme:
                weights[scheme] += layer.n * layer.k * count
        return weights.most_common(1)[0][0] if weights else None


def from_config(source: Source, name: str) -> ModelInfo:
    shape, format = read_shape(source), quant_config.format_name(source)
    kind = kinds.detect(source) or ("embedder" if "embedding" in Path(source.name).name.lower() else "generator")
    scheme = declared_schemes.usual_scheme(source)
    layers = Counter({(layer, scheme): count for layer, count in shape.linears.items()})
    original = name if format == quant_config.FLOAT else "ORIGINAL"
    cache_scales, sizes = quant_config.has_kv_scheme(source), _sizes(source, shape.family)
    return ModelInfo(name, original, shape, kind, format, layers, shape.dtype, cache_scales, sizes)


def planned(model: ModelInfo, name: str, scheme: Scheme | None, format: str, dtype: str | None = None) -> ModelInfo:
    """What `quantize` would make of the same model. It never gives routed experts a static scale."""
    layers: Layers = Counter()
    for layer, count in model.shape.linears.items():
        layers[layer, replace(scheme, static=False) if scheme and layer.routed else scheme] = count
    dtype = dtype or model.dtype
    return replace(model, name=name, format=format, layers=layers, dtype=dtype, cache_scales=False, sizes=None)


def _sizes(source: Source, family: Family) -> Counter[str] | None:
    """From the headers of a folder's safetensors. Without them, sizes come from the config."""
    entry, sizes = source.weights, Counter[str]()
    if source.gguf:
        return Counter(language=sum(tensor.nbytes for tensor in source.gguf.tensors.values()))
    if not entry or ".safetensors" not in entry or source.revision:
        return None
    try:
        for name in weight_files(source.folder, entry):
            for key, tensor in read_header(source.folder / name).tensors.items():
                # vLLM runs a float32 model in 16 bits.
                narrowed = tensor.dtype == "F32" and key.endswith(".weight")
                sizes[_part(key, source, family)] += tensor.nbytes // 2 if narrowed else tensor.nbytes
    except (OctavoError, OSError, ValueError):
        return None  # `check` says what is wrong with them.
    return sizes


def _part(key: str, source: Source, family: Family) -> str:
    if draft_head(key, source.config):
        return "draft"
    return "vision" if any(name in key for name in family.vision_names) else "language"
