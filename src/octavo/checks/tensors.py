"""Whether a checkpoint's config and tensors agree with each other, and with what engines build."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator

import torch

from octavo.checkpoint import declared_schemes, quant_config
from octavo.checkpoint.source import Source
from octavo.checkpoint.store import Store, hub_store, open_store
from octavo.checkpoint.views import Quantized
from octavo.deploy.compatibility import cache_command
from octavo.deploy.findings import Finding, Level
from octavo.errors import (
    MisplacedTensorError,
    MissingTensorError,
    OctavoError,
    UnknownModelError,
    UnreadableError,
    abbreviate,
)
from octavo.families.layer_names import ROUTERS, fused_group
from octavo.formats import catalogue, decoding, opening
from octavo.formats.format import Format, cache_keys
from octavo.models.architecture import why_unbuildable
from octavo.models.cache_hooks import attention_layers
from octavo.models.model import CACHE_SCALES, SCALES, Model, is_tied, linear_shape, stored_scheme, unexpected_tensors
from octavo.registry import GGUF_FILE
from octavo.scheme import W8A16, Scheme


def examine(source: Source, name: str) -> tuple[Model | None, list[Finding]]:
    """The model and the findings. There is no model if a fault keeps the tensors from being matched to it."""
    if source.gguf:
        declared_schemes.require_q8_0(source.gguf, source.name)
    if source.revision and not _has_headers(source):
        message = "Its weights have no headers that can be read on the Hub, so only its config was checked."
        return None, [Finding("no-headers", "unknown", message, "Check a copy.", f"hf download {source.name}")]
    if quant_config.is_gguf(source):
        store = {}  # The format reads its own file.
    elif source.revision:
        store = hub_store(source)
    else:
        try:
            store = open_store(source.folder)
        except OctavoError as error:
            return None, [from_error("damaged-weights", error, stops=True)]
    findings = list(_stored_scales(store))
    try:
        model = opening.open_model(source, store=store, to_run=False)
        findings += [*_layers(model, name), *_strays(model), *_cache(model, name)]
        if not store:
            findings += _interleaved_scales(model.store)
    except UnknownModelError as error:
        return None, [*findings, Finding("not-examined", "unknown", f"Its tensors were not examined. {error}")]
    except UnreadableError:
        raise
    except OctavoError as error:
        return None, [*findings, from_error("config-against-tensors", error, _stops_vllm(error, source))]
    if reason := why_unbuildable(source, "this model"):
        message = (
            f"{reason}. Its files, scales and quantization config were checked, but not whether a tensor is missing or "
            "fits the architecture."
        )
        remedy = "Try it in an engine that has the architecture. If you trust its code, add --trust-remote-code there."
        findings.append(Finding("unknown-architecture", "unknown", message, remedy))
    if not all(stored.readable for stored in store.values()):
        message = "Only the headers were fetched, so the values of scales were not checked."
        findings.append(Finding("headers-only", "note", message, "To check those, run this again on a copy."))
    return model, findings


def _stops_vllm(error: OctavoError, source: Source) -> bool | None:
    """vLLM's `model_loader/default_loader.py` looks for missing tensors only in a float model."""
    if isinstance(error, MissingTensorError):
        return not quant_config.is_quantized(source)
    return True if isinstance(error, MisplacedTensorError) else None


def from_error(id: str, error: OctavoError, stops: bool | None = None) -> Finding:
    """An error's last sentence is its remedy."""
    cause, _, remedy = str(error).rpartition(". ")
    if not cause:
        return Finding(id, "error", remedy, stops=stops)
    return Finding(id, "error", f"{cause}.", remedy, stops=stops)


def schemes(model: Model) -> dict[str, Scheme | None]:
    """The scheme of every linear layer that engines may quantize. None is float."""
    by_layer = {}
    for name, module in model.skeleton.named_modules():
        key = model.stored_as.get(f"{name}.weight")
        if key and linear_shape(module) and name != model.head and not ROUTERS.intersection(name.split(".")):
            stored = model.store[key]
            by_layer[name] = stored.scheme if isinstance(stored, Quantized) else None
    return by_layer


def _has_headers(source: Source) -> bool:
    entry = source.weights or (*source.gguf_files, GGUF_FILE)[0]
    return ".safetensors" in entry or (not entry.endswith(".json") and (source.folder / entry).exists())


def _stored_scales(store: Store) -> Iterator[Finding]:
    zero, non_finite = [], []
    for name, stored in store.items():
        if stored.readable and SCALES.search(name):
            values = stored.read()
            values = decoding.from_exponents(values) if values.dtype == torch.uint8 else values.float()
            if not values.isfinite().all():
                non_finite.append(name)
            # A weight's scale may be negative, as AutoRound's are. That of an input or of the cache may not.
            invalid = values <= 0 if re.search(r"(input|activation|[kv])_scale$", name) else values == 0
            if invalid.any():
                zero.append(name)
    yield from _bad_scales("zero-scale", "zero", zero)
    yield from _bad_scales("non-finite-scale", "not finite", non_finite)


def _interleaved_scales(store: Store) -> Iterator[Finding]:
    """GGUF keeps its scales among the codes. Zero is allowed there, as the scale of a group of zeros."""
    quantized = ((name, stored) for name, stored in store.items() if isinstance(stored, Quantized))
    non_finite = [name for name, stored in quantized if not stored.weight().scales.isfinite().all()]
    yield from _bad_scales("non-finite-scale", "not finite", non_finite)


def _bad_scales(id: str, fault: str, names: list[str]) -> Iterator[Finding]:
    if names:
        message = f"There are scales that are {fault} in {abbreviate(names)}. An engine would answer wrongly."
        stops = None if CACHE_SCALES.search(names[0]) else False
        yield Finding(id, "error", message, "Quantize the original again.", stops=stops)


def _layers(model: Model, name: str) -> Iterator[Finding]:
    if not model.format:
        return
    format, layers = catalogue.FORMATS[model.format], schemes(model)
    examples = defaultdict[str, dict[str, str]](dict)  # for each fused group, one layer in each of its schemes
    for layer, scheme in layers.items():
        examples[fused_group(layer)].setdefault(str(scheme or "float"), layer)
    # mlx-lm fuses no layers.
    if mixed := [group for group in examples.values() if len(group) > 1 and "mlx-lm" not in format.loaders]:
        example = " and ".join(f"{layer} is {scheme}" for scheme, layer in mixed[0].items())
        message = f"Layers that engines fuse differ in {len(mixed)} of the groups: {example}."
        remedy = "Quantize the original again. Octavo keeps such groups whole."
        yield Finding("fused-group", "error", message, remedy, stops=True if "float" in mixed[0] else None)

    rewrite = f"octavo convert {shlex.quote(name)} -o DIR --format {format.name}"
    if not quant_config.is_quantized(model.source):
        message = f"The tensors are {format.name}'s, but config.json does not say so, which is all that engines go by."
        yield Finding("undeclared-format", "error", message, "Write the config anew.", rewrite, stops=True)
    if undeclared := _undeclared_floats(model, format, layers):
        message = f"The config says that these layers are quantized, but they are float: {abbreviate(undeclared)}."
        # vLLM casts a float weight to the codes' type, but a packed layer has no `weight` to load it into.
        packed = {scheme.base == W8A16 for scheme in layers.values() if scheme}
        stops = packed.pop() if len(packed) == 1 and format.name == "compressed-tensors" else None
        yield Finding("undeclared-float", "error", message, "Write the config anew from the tensors.", rewrite, stops)

    quantized = [weight for weight, key in model.stored_as.items() if isinstance(model.store[key], Quantized)]
    expected = {*layers, model.head}
    if not format.table_obstacle(model, "embeddings") and (format.ties_tables or not is_tied(model)):
        expected.add(model.embedding)
    unexpected = [weight for weight in quantized if weight.removesuffix(".weight") not in expected]
    if unexpected and not format.embedding_scheme:
        message = f"Engines build routers and embeddings in float, but these are quantized: {abbreviate(unexpected)}."
        yield Finding("quantized-float-part", "error", message, "Write them in float.", rewrite)


def _undeclared_floats(model: Model, format: Format, layers: dict[str, Scheme | None]) -> list[str]:
    """The stored names of the float layers, in blocks and towers, that the config says are quantized."""
    if not format.floats:
        return []
    prefixes, undeclared = tuple(f"{part}." for part in model.blocks + model.towers), []
    with quant_config.malformed(model.source, format.name):
        may_be_float = format.floats(model.source)
        for layer, scheme in layers.items():
            stored_name = model.stored_as[f"{layer}.weight"].removesuffix(".weight")
            if not scheme and layer.startswith(prefixes) and not (may_be_float(layer) or may_be_float(stored_name)):
                undeclared.append(stored_name)
    return undeclared


def _strays(model: Model) -> Iterator[Finding]:
    fatal, keys = unexpected_tensors(model)
    if fatal:
        message = f"The model has no place for {abbreviate(fatal)}, and vLLM stops on a tensor that it cannot place."
        yield Finding("stray-tensors", "error", message, "Remove them from the files.", stops=True)
    elif keys:
        message = (
            f"transformers has no place for {abbreviate(keys)}. vLLM stops on those, unless its own model uses them."
        )
        yield Finding("stray-tensors", "unknown", message, "Remove them, unless they are a draft head.")


def _cache(model: Model, name: str) -> Iterator[Finding]:
    present = {key for key in model.store if CACHE_SCALES.search(key)}
    if not quant_config.has_kv_scheme(model.source):
        if present and model.format != "fp8":
            message = f"There are KV scales, such as {min(present)}, but the config declares no kv_cache_scheme."
            yield Finding("kv-scales-undeclared", "warning", message, "Ask for the FP8 cache with --kv-cache fp8.")
        return
    expected = (key for layer in attention_layers(model).values() for key in cache_keys(layer))
    if missing := [key for key in expected if key not in present]:
        message = (
            f"The config declares an FP8 cache, but {abbreviate(missing)} is missing. That is a risk: vLLM uses 1.0."
        )
        remedy = "Calibrate them, which leaves its weights as they are, or serve it with a 16-bit cache."
        # ModelOpt stores no scales where it means them all to be 1.
        level: Level = "warning" if model.format == "modelopt" and not present else "error"
        command = cache_command(name, stored_scheme(model))
        yield Finding("kv-scales-missing", level, message, remedy, command, stops=False)
