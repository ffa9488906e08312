"""A checkpoint, real or planned, as the engine's rules and the memory plan see it."""

import fnmatch
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from octavo.checkpoint import declared_schemes, kinds, quant_config
from octavo.checkpoint.folder import weight_files
from octavo.checkpoint.header import read_header
from octavo.checkpoint.source import Source
from octavo.deploy import declared_layers
from octavo.deploy.declared_layers import Foreign, Storage
from octavo.deploy.read_shape import read_shape
from octavo.deploy.shape import Linear, Shape
from octavo.deploy.target import Target
from octavo.errors import OctavoError, UnreadableError
from octavo.families.family import Family
from octavo.families.known import REFUSE_FLOAT16
from octavo.families.layer_names import draft_head
from octavo.privacy import local_name
from octavo.recipe import Kind
from octavo.scheme import Scheme

# How many there are of each layer in each scheme. None is float.
Layers = Counter[tuple[Linear, Scheme | None]]
# What stands in a command for a float model whose name is not on record.
ORIGINAL = "ORIGINAL"


@dataclass(frozen=True)
class ModelInfo:
    name: str  # as a command would give it
    original: str  # the float model, for a remedy that starts again from it
    shape: Shape
    kind: Kind
    format: str
    layers: Layers  # with the head and the embedding, if they are quantized
    dtype: str
    cache_scales: bool = False
    sizes: Counter[str] | None = None  # bytes in the files of the language model, the vision tower and the draft head
    foreign: Counter[tuple[Linear, Foreign]] = field(default_factory=Counter)  # the layers that `layers` leaves out
    draft: Storage = None
    method: str = ""  # the config's own word for its kind: ModelOpt's quant_algo, or else the quant_method
    in_config: bool = True  # config.json has the quantization config, and not only a file beside it
    per_head_cache_scales: bool = False
    reordered_groups: bool = False  # compressed-tensors' `actorder: group`, whatever order the tensors show
    lone_mistral_config: bool = False  # it has Mistral's params.json, without the weights that this describes

    def served_dtype(self, target: Target) -> str:
        """The dtype that vLLM runs it in unless told otherwise, as `_resolve_auto_dtype` in config/model.py has it."""
        device = target.hardware
        if device.platform == "310p" or 0 < device.sm < 80:
            return "float32" if device.sm and self.shape.model_type in REFUSE_FLOAT16 else "float16"
        wants_float16 = self.dtype == "float16" or (self.dtype == "float32" and self.kind != "generator")
        return "float16" if wants_float16 and self.shape.model_type not in REFUSE_FLOAT16 else "bfloat16"

    @property
    def foreign_bits(self) -> int | None:
        """The fewest bits of any layer, if the checkpoint is in a scheme that Octavo does not read."""
        return min((storage.bits for _, storage in self.foreign), default=None)

    @property
    def source(self) -> str:
        """The best model for `quantize` to start from: the original if it is known, or else this one."""
        decodable = not self.foreign or self.format == "mxfp4"
        return self.name if self.original == ORIGINAL and decodable else self.original

    @property
    def scheme(self) -> Scheme | None:
        """The scheme of most of the blocks' quantized weights."""
        weights = Counter[Scheme]()
        for (layer, scheme), count in self.layers.items():
            if scheme and not layer.is_table:
                weights[scheme] += layer.n * layer.k * count
        return weights.most_common(1)[0][0] if weights else None


def from_config(source: Source, name: str) -> ModelInfo:
    shape = read_shape(source)
    kind = kinds.detect(source) or ("embedder" if "embedding" in Path(source.name).name.lower() else "generator")
    stored, draft = declared_layers.read(source, shape)
    layers, foreign = Layers(), Counter[tuple[Linear, Foreign]]()
    for (layer, storage), count in stored.items():
        if isinstance(storage, Foreign):
            foreign[layer, storage] = count
        else:
            layers[layer, storage] = count
    settings = found if isinstance(found := quant_config.config(source), dict) else {}
    method = str(settings.get("quant_algo") or settings.get("quant_method") or "")[:40].lower()
    try:
        format = quant_config.format_name(source)
    except UnreadableError:
        format = method or "an unnamed format"
    original, manifest = name if format == quant_config.FLOAT else ORIGINAL, source.manifest
    if manifest and manifest.recipe and not manifest.source.in_memory and local_name(manifest.source) != source.name:
        original = local_name(manifest.source)
    return ModelInfo(
        *(name, original, shape, kind, format, layers, shape.dtype),
        cache_scales=quant_config.has_kv_scheme(source),
        sizes=_sizes(source, shape.family),
        foreign=foreign,
        draft=draft,
        method=method,
        in_config="quantization_config" in source.config,
        per_head_cache_scales=isinstance(kv := settings.get("kv_cache_scheme"), dict)
        and kv.get("strategy") == "attn_head",
        reordered_groups=format == "compressed-tensors" and declared_schemes.reorders_groups(settings),
        lone_mistral_config="params.json" in source.listed and not fnmatch.filter(source.listed, "consolidated*"),
    )


def planned(model: ModelInfo, name: str, scheme: Scheme | None, format: str, dtype: str | None = None) -> ModelInfo:
    """What `quantize` would make of the same model. Routed experts that have static scales keep them."""
    layers: Layers = Counter()
    for_experts = scheme.for_experts if scheme and not scheme.per_tensor else scheme
    for layer, count in model.shape.linears.items():
        layers[layer, for_experts if layer.routed else scheme] = count
    return ModelInfo(name, model.source, model.shape, model.kind, format, layers, dtype or model.dtype)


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
