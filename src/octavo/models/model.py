"""A model whose weights stay on disk until a part of it is asked for."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from octavo import manifest
from octavo.checkpoint.kinds import named_architecture
from octavo.checkpoint.source import Parts, Source
from octavo.checkpoint.store import Store, Stored
from octavo.checkpoint.views import Quantized, recast
from octavo.errors import MisplacedTensorError, MissingTensorError, OctavoError, abbreviate
from octavo.families.family import Family
from octavo.families.known import FAMILIES
from octavo.families.layer_names import draft_head
from octavo.models import architecture, parts, stack_layouts, stacks, weight_names
from octavo.models.experts import Experts, SharedExperts
from octavo.recipe import Kind
from octavo.scheme import Scheme
from octavo.util.devices import CPU

# Builds the replacement for a module, from the original with everything but its own weight loaded.
Substitute = Callable[[nn.Module], nn.Module]
_COUNT_KEYS = re.compile(r"(num_hidden_|num_|n_|decoder_|encoder_)layers?|depth|(num_|num_local_|n_routed_)experts")
_MAX_UNCHECKED_COUNT = 128
# Old checkpoints store positions, masks and rotary tables, which models now compute and vLLM skips.
_COMPUTED = "position_ids", "inv_freq", "cos_cached", "sin_cached", "attn.bias", "attention.bias", "masked_bias"
SCALES = re.compile(r"[._](weight_scale|scale_inv|input_scale|activation_scale)$|\.(scales|deq_scale|[kv]_scale)$")
CACHE_SCALES = re.compile(r"\.(k|v|q|kv|prob)_(scale|zero_point)$|\.[kv]_cache\.scale$")


@dataclass(frozen=True)
class Model:
    source: Source
    kind: Kind
    store: Store  # with the experts one by one, however they are stored
    skeleton: PreTrainedModel  # parameters on the meta device
    family: Family | None
    language: str  # in a vision wrapper, the language model; otherwise ""
    towers: list[str]  # the wrapper's other modules, which text never reaches
    embedding: str
    head: str | None  # the layer that gives a logit for each token of the vocabulary
    blocks: list[str]  # in the order in which they run. A tower's count only if it is quantized.
    stored_as: dict[str, str]  # parameter: its key in the store. A tie gives two parameters one key.
    converted: dict[str, weight_names.Conversion]
    duplicates: dict[str, str]  # a tensor stored for both sides of a tie, and the one that it equals
    substitutes: dict[str, Substitute]  # by module name
    device: torch.device = CPU  # where its weights are loaded
    compute_dtype: torch.dtype = torch.float32  # what they are loaded as
    format: str | None = None  # None for a float model
    tensors_only: bool = False  # transformers lacks the architecture, so `skeleton` is a stand-in that cannot run

    def stored(self, parameter: str) -> Stored:
        return self.store[self.stored_as[parameter]]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its float tensors, as they will be written."""
        return self.stored(f"{self.embedding}.weight").dtype

    @property
    def hidden_size(self) -> int:
        return self.skeleton.config.get_text_config().hidden_size

    @property
    def vocab_size(self) -> int:
        return self.stored(f"{self.embedding}.weight").shape[0]

    @cached_property
    def vision_blocks(self) -> list[str]:
        return [] if self.tensors_only else parts.vision_blocks(self.skeleton, self.towers)

    @property
    def includes_vision(self) -> bool:
        return self.blocks[0] in self.vision_blocks

    @property
    def has_several_stacks(self) -> bool:
        return len(self.stack_of(0)) < len(self.blocks)

    @property
    def is_seq2seq(self) -> bool:
        """Whether it generates from the output of an encoder, as T5 and Whisper do."""
        return self.kind == "generator" and bool(self.skeleton.config.is_encoder_decoder)

    @property
    def takes_speech(self) -> bool:
        return self.is_seq2seq and self.skeleton.main_input_name != "input_ids"

    @property
    def embeddings(self) -> list[str]:
        """The embedding, and those that are tied to it, as an encoder's and a decoder's are."""
        key = self.stored_as[f"{self.embedding}.weight"]
        tied = [name.removesuffix(".weight") for name, other in self.stored_as.items() if other == key]
        embeddings = [name for name in tied if isinstance(self.skeleton.get_submodule(name), nn.Embedding)]
        return list(dict.fromkeys([self.embedding, *embeddings]))

    @property
    def head_rows(self) -> int:
        """How many logits it gives. The stored head may have more rows, as padding."""
        return len(self.skeleton.get_parameter(f"{self.head}.weight"))

    def stack_of(self, index: int) -> range:
        """The blocks of the list that this one is in, such as a decoder's."""
        lists = [name.rpartition(".")[0] for name in self.blocks]
        first = lists.index(lists[index])
        return range(first, first + lists.count(lists[index]))

    def parameter_count(self, module: str) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.get_submodule(module).parameters())

    def active_parameters(self, block: str) -> float:
        """The number of active parameters: those that one token passes through."""
        top_k = getattr(self.skeleton.config.get_text_config(), "num_experts_per_tok", 1)
        modules = self.skeleton.get_submodule(block).named_modules(prefix=block)
        idle = [
            self.parameter_count(name) * (1 - top_k / moe.num_experts)
            for name, moe in modules
            if isinstance(moe, Experts) and not isinstance(moe, SharedExperts)
        ]
        return self.parameter_count(block) - sum(idle)


def build_model(source: Source, store: Store, kind: Kind, keep_stacks: bool = False) -> Model:
    """Match the tensors to the architecture, and check that they hold every parameter.

    With `keep_stacks`, experts that are stored stacked stay so, unless the model has a family.
    """
    _require_counts(source.config, store, source.name)
    skeleton = architecture.build(source, kind)
    family = FAMILIES.get(skeleton.config.get_text_config().model_type)
    language, towers, embedding, head = parts.top_level(skeleton)
    blocks = parts.blocks(skeleton, language)
    # Embedders are often saved without the pooler, which none of them uses.
    if kind == "embedder" and hasattr(skeleton, "pooler") and not any("pooler." in key for key in store):
        skeleton.pooler = None  # type: ignore[assignment]

    layouts = stack_layouts.find(skeleton)
    if family or not keep_stacks:
        prefixes = tuple(f"{block}." for block in blocks)
        store = stacks.unstack(skeleton, {name: layouts[name] for name in layouts if name.startswith(prefixes)}, store)
    for old, new in family.renames if family else ():
        store = {key.replace(old, new): stored for key, stored in store.items()}
    expert_keys = stacks.install(skeleton, layouts, store)
    stored_as, converted = weight_names.match(skeleton, store.keys() - expert_keys.values())
    stored_as |= expert_keys
    duplicates = _tie(skeleton, store, stored_as)
    _require_parameters(source, skeleton, store, stored_as, converted.keys())
    # Such a head is stored with rows of padding after the vocabulary, which transformers drops on loading.
    if (conversion := converted.get(f"{head}.weight")) and len(conversion.sources) == 1:
        (stored_as[f"{head}.weight"],) = conversion.sources
    names = language, towers, embedding, head, blocks
    return Model(source, kind, store, skeleton, family, *names, stored_as, converted, duplicates, {})


def with_vision(model: Model) -> Model:
    """The model with its vision tower's blocks among its own. They run first."""
    return model if model.includes_vision else replace(model, blocks=model.vision_blocks + model.blocks)


def without_vision(model: Model) -> Model:
    return replace(model, blocks=[name for name in model.blocks if name not in model.vision_blocks])


def in_dtype(model: Model, name: str | None) -> Model:
    """The model with its float tensors to be written in this dtype, or as it is for None."""
    return replace(model, store=recast(model.store, model.dtype, getattr(torch, name))) if name else model


def _require_counts(config: dict[str, Any], store: Store, name: str) -> None:
    """Building thousands of layers or experts takes minutes, so a count that the files cannot have is refused first."""
    for key, value in config.items():
        if isinstance(value, dict):
            _require_counts(value, store, name)
        elif _COUNT_KEYS.fullmatch(key) and isinstance(value, int) and value > _MAX_UNCHECKED_COUNT:
            numbered = [int(number) + 1 for tensor in store for number in re.findall(r"\.(\d{1,9})(?=\.)", tensor)]
            # Experts may be stacked in one tensor.
            stacked = [stored.shape[0] for stored in store.values() if "experts" in key and len(stored.shape) == 3]
            if value > (most := max(numbered + stacked, default=0)):
                raise OctavoError(
                    f"{key} in the config of {name} is {value:,}, but its weights have no more than {most:,}. Check "
                    "that its config.json and weights belong together."
                )


def _require_parameters(
    source: Source, skeleton: PreTrainedModel, store: Store, stored_as: dict[str, str], converted: Collection[str]
) -> None:
    expected = skeleton.state_dict()
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    if missing := [name for name in parameters if name not in stored_as and name not in converted]:
        kind = MissingTensorError if store.keys() <= set(stored_as.values()) else OctavoError
        raise kind(
            f"{source.name} lacks {abbreviate(missing)}. Check that its config.json and weights belong together."
        )
    for name, key in stored_as.items():
        if store[key].shape != expected[name].shape:
            raise MisplacedTensorError(
                f"{key} has the shape {list(store[key].shape)}, where the config implies {list(expected[name].shape)}. "
                f"Check that the config.json and weights of {source.name} belong together."
            )
        if expected[name].is_floating_point() and store[key].dtype.itemsize == 1 and name in parameters:
            raise OctavoError(
                f"{key} is already quantized ({store[key].dtype}), though config.json does not say so. Start from the "
                "16-bit or 32-bit original."
            )


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """N and K, if the module is nothing but a matrix product. Other subclasses of Linear route or reshape too."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", "FalconLinear"):
        return module.out_features, module.in_features
    return None


def _tie(skeleton: PreTrainedModel, store: Store, stored_as: dict[str, str]) -> dict[str, str]:
    """Point both sides of each tie at one tensor. Like transformers, leave them apart if the files disagree."""
    duplicates = {}
    for target, origin in skeleton.all_tied_weights_keys.items():
        first, second = stored_as.get(origin), stored_as.get(target)
        if first and second and first != second:
            if not _equal(store[first], store[second]):
                continue
            duplicates[second] = first
        if kept := first or second:
            stored_as[target] = stored_as[origin] = kept
    return duplicates


def _equal(a: Stored, b: Stored, step: int = 4096) -> bool:
    """Reads `step` rows at a time. Tensors that have not been downloaded are compared only by shape."""
    starts = range(0, a.shape[0] if a.readable else 0, step)
    return a.shape == b.shape and all(torch.equal(a.rows(row, row + step), b.rows(row, row + step)) for row in starts)


def owners(model: Model) -> dict[str, str]:
    """For each tensor that the model loads, a parameter that it goes into."""
    direct = {key: name for name, key in model.stored_as.items()}
    return direct | {key: name for name, conversion in model.converted.items() for key in conversion.sources}


def is_tied(model: Model) -> bool:
    """Whether the head shares its weight with an embedding, which in an encoder-decoder is the decoder's."""
    return list(model.stored_as.values()).count(model.stored_as.get(f"{model.head}.weight", "")) > 1


def untied(model: Model) -> Model:
    """The model with a tensor of its own for the head."""
    table, head = model.stored_as[f"{model.embedding}.weight"], f"{model.head}.weight"
    store = {key: stored for key, stored in model.store.items() if key != table and model.duplicates.get(key) != table}
    # Either side of the tie may be the one that was stored.
    embedding = f"{model.embedding}.weight" if table == head else table
    store = {embedding: model.store[table], head: model.store[table], **store}
    stored_as = {**model.stored_as, f"{model.embedding}.weight": embedding, head: head}
    duplicates = {key: kept for key, kept in model.duplicates.items() if kept != table}
    return replace(model, store=store, stored_as=stored_as, duplicates=duplicates)


def weight_paths(model: Model) -> list[Path]:
    return sorted({stored.file for stored in model.store.values()})


def unused(model: Model) -> list[str]:
    """The stored weights that transformers does not load."""
    used = owners(model).keys() | model.duplicates.keys()
    return [key for key in model.store if key not in used and not key.endswith(_COMPUTED)]


def unexpected_tensors(model: Model) -> tuple[list[str], list[str]]:
    """The unused tensors that are sure to make vLLM fail, and those that vLLM's implementation may load."""
    keys = [key for key in unused(model) if not draft_head(key, model.source.config) and not CACHE_SCALES.search(key)]
    # An embedder's files often keep the head that it was trained with, which engines skip.
    keys = [key for key in keys if model.kind == "generator" or not key.startswith(("lm_head.", "cls."))]
    # Gemma 4's files have keys and values for the blocks that read another block's, which engines skip too.
    sharing = [name for name, module in model.skeleton.named_modules() if getattr(module, "is_kv_shared_layer", False)]
    keys = [key for key in keys if not key.startswith(tuple(f"{name}.{side}_" for name in sharing for side in "kv"))]
    # Only for a known family is it certain that vLLM's blocks have no more parts than transformers' have.
    loaded = model.stored_as.values() if model.family else ()
    blocks = tuple({block[0] for key in loaded if (block := re.match(r".*?\.\d+\.", key))})
    fatal = {key for key in keys if key.startswith(blocks) or SCALES.search(key)}
    return [key for key in keys if key in fatal], [key for key in keys if key not in fatal]


def refuse_unexpected_tensors(model: Model) -> None:
    if fatal := unexpected_tensors(model)[0]:
        raise MisplacedTensorError(
            f"The config of {model.source.name} has no place for {abbreviate(fatal)}, and vLLM would stop on that. "
            "Check that its config.json and weights belong together, or remove those tensors."
        )


def stored_scheme(model: Model) -> Scheme | None:
    """That of most of its 8-bit layers, if it has any."""
    schemes = Counter(stored.scheme for stored in model.store.values() if isinstance(stored, Quantized))
    return schemes.most_common(1)[0][0] if schemes else None


def source_record(model: Model, fingerprint: str | None = None) -> manifest.Source:
    model_type, model_class = model.skeleton.config.model_type, type(model.skeleton).__name__
    if model.tensors_only:
        model_class = named_architecture(model.source)
        model_type = str(model.source.config.get("model_type") or model_class)
    made_of = model.source.parts or Parts(model.source)
    base = made_of.loaded_from if made_of.in_memory else made_of.weights if made_of.adapter else None
    # An adapter's files may hold a second embedding, so the merged tensors are counted instead of the files.
    merged_bytes = sum(stored.nbytes for key, stored in model.store.items() if key not in model.duplicates)
    other = made_of.tokenizer
    return manifest.Source(
        base=manifest.Origin(name=base.name, revision=base.revision) if base else None,
        adapter=bool(made_of.adapter),
        tokenizer=(other.name if other.revision else other.folder.name) if other else None,
        in_memory=made_of.in_memory,
        name=model.source.name,
        revision=model.source.revision,
        model_type=model_type,
        model_class=model_class,
        tensors_only=model.tensors_only,
        encoder_input=("audio" if model.takes_speech else "text") if model.is_seq2seq else None,
        family=model.family.name if model.family else None,
        weights_bytes=merged_bytes if made_of.adapter else sum(path.stat().st_size for path in weight_paths(model)),
        fingerprint=fingerprint,
        quantized=str(stored_scheme(model) or model.format) if model.format else None,
    )
