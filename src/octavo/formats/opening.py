"""Opening a model, float or quantized, in any format. Its weights stay on disk until a part of it is needed."""

import re
from dataclasses import replace
from functools import partial

from torch import Tensor

from octavo.checkpoint import adapter_files, declared_schemes, kinds, quant_config
from octavo.checkpoint.encoded_stacks import EncodedStack
from octavo.checkpoint.source import Source, fetch, refuse_adapter
from octavo.checkpoint.store import Store, open_store
from octavo.checkpoint.views import Quantized
from octavo.errors import OctavoError, UnreadableError
from octavo.families.layer_names import draft_head
from octavo.formats import catalogue, decoding, mobilint
from octavo.formats.format import cache_keys
from octavo.models import adapter_merge, architecture
from octavo.models.cache_hooks import attention_layers
from octavo.models.model import Model, build_model, unused, with_vision
from octavo.models.stand_in import build_stand_in
from octavo.recipe import Kind


def open_model(
    source: Source,
    kind: Kind | None = None,
    store: Store | None = None,
    to_run: bool = True,
    keep_stacks: bool | None = None,
) -> Model:
    """The weights are downloaded if necessary, unless the caller has already listed the files' tensors in `store`.

    Unless it is opened `to_run`, a model that transformers cannot build gets a stand-in for its skeleton.
    `keep_stacks` leaves float experts stacked. By default a quantized checkpoint does, as its loaders expect.
    """
    if to_run:
        architecture.require_buildable(source)
    if store is None:
        source, store = download(source)
    format, store = catalogue.read(source, store)
    if keep_stacks is None:
        keep_stacks = bool(format) and not any(isinstance(stored, EncodedStack) for stored in store.values())
    build = build_stand_in if architecture.why_unbuildable(source) else partial(build_model, keep_stacks=keep_stacks)
    kind = kind or kinds.detect(source) or "generator"
    if source.parts and source.parts.adapter:
        adapter = adapter_files.read(source.parts.adapter)
        skeleton = None if build is build_stand_in else architecture.build(source, kind)
        has_new_head = kinds.named_architecture(source) != kinds.named_architecture(source.parts.weights)
        store = adapter_merge.with_saved_tensors(store, adapter, skeleton, has_new_head)
        return adapter_merge.with_updates(build(source, store, kind), adapter, skeleton)
    model = build(source, store, kind)
    if not format:
        return model
    vision = tuple(f"{block}." for block in model.vision_blocks)
    tower_keys = (key for name, key in model.stored_as.items() if name.startswith(vision))
    if format.holds_stacks and any(isinstance(model.store[key], Quantized) for key in tower_keys):
        model = with_vision(model)
    return replace(_without_zero_biases(model), format=format.name)


def download(source: Source) -> tuple[Source, Store]:
    """The model on disk, and the tensors in its safetensors or pickle files."""
    if source.parts:
        return source, download(source.parts.weights)[1]
    format = catalogue.declared_format(source)
    # What the config or the header alone rules out is refused before any download.
    if source.gguf:
        declared_schemes.require_q8_0(source.gguf, source.name)
    elif format and not quant_config.is_gguf(source):
        catalogue.decode(format, source, {})
    source = fetch(source)
    return source, {} if quant_config.is_gguf(source) else open_store(source.folder)


def open_quantized(source: Source, kind: Kind | None = None, to_run: bool = True) -> Model:
    """`open_model` for a checkpoint that must be quantized. A float model on the Hub is refused without its weights."""
    refuse_adapter(source, quantized=True)
    require_8_bits(source)
    if source.revision and not quant_config.is_quantized(source):
        source = fetch(source, weights=False)
        if not quant_config.is_quantized(source):
            raise _not_quantized(source)
    model = open_model(source, kind, to_run=to_run)
    if model.format is None:
        raise _not_quantized(source)
    return model


def require_8_bits(source: Source) -> None:
    if (format := catalogue.declared_format(source)) and format.bits != 8:
        raise UnreadableError(
            f"{source.name} is {format.bits}-bit, and Octavo takes only 8-bit checkpoints. `octavo plan` can still "
            "size it, and `octavo quantize` can take it to 8 bits."
        )


def _not_quantized(source: Source) -> OctavoError:
    if mobilint.TABLE in source.listed:
        return OctavoError(f"{source.name} is a float model for Mobilint's compiler. Load it with transformers.")
    return OctavoError(f"{source.name} is not quantized. Run `octavo quantize` on it first.")


def _without_zero_biases(model: Model) -> Model:
    """GPTQ's tools give every layer a bias of zeros. Any other bias that the model has no place for is an error."""
    quantized = (key for key, stored in model.store.items() if isinstance(stored, Quantized))
    quantized = (key for key in quantized if not draft_head(key, model.source.config))
    blocks = tuple({block[0] for key in quantized if (block := re.match(r".*?\.\d+\.", key))})
    biases = {key for key in unused(model) if key.endswith(".bias") and key.startswith(blocks)}
    for key in sorted(biases):
        if decoding.has_nonzero(model.store[key]):
            raise quant_config.unreadable(f"a bias that its architecture has no place for ({key})")
    return replace(model, store={key: stored for key, stored in model.store.items() if key not in biases})


def cache_scales(model: Model) -> dict[str, list[Tensor]]:
    """For each attention layer, the scales of its keys and of its values: one of each, or one for each head."""
    # ModelOpt may declare an FP8 cache and store no scales, for the engine to use 1.
    if not quant_config.has_kv_scheme(model.source) or not any(key.endswith(".k_scale") for key in model.store):
        return {}
    config = model.skeleton.config.get_text_config()
    # In Gemma 4 the blocks differ in their number of heads, and transformers then refuses to give one for the model.
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    heads = sorted({getattr(one, "num_key_value_heads", 1) for one in configs})
    shapes: list[tuple[int, ...]] = [(1,), (), *((count, 1, 1) for count in heads)]
    return {
        name: [decoding.positive(decoding.require(model.store, key, shapes)) for key in cache_keys(stored)]
        for name, stored in attention_layers(model).items()
    }
