"""A model that is put together from parts: weights, an adapter on them, and a tokenizer from somewhere else.

Its folder is a temporary one, with the resulting config and links to the side files. The weights stay where they are.
"""

import os
import re
import tempfile
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.models.auto import modeling_auto

from octavo.checkpoint import adapter_files, scratch
from octavo.checkpoint.adapter_files import Adapter
from octavo.checkpoint.folder import (
    ADAPTER_CONFIG,
    EMBEDDINGS,
    FORMAT_FILES,
    TOKENIZER_FILES,
    side_files,
    weight_files,
)
from octavo.checkpoint.quant_config import is_quantized
from octavo.checkpoint.side_checks import has_tokenizer
from octavo.checkpoint.source import Parts, Source, fetch, locate, refuse_adapter
from octavo.errors import OctavoError
from octavo.manifest import MANIFEST
from octavo.util.files import PathLike, front_matter, local_path, write_json
from octavo.util.progress import log

# For PEFT's tasks that put a new head on the base model: the class of each model type.
_HEAD_CLASSES = {
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
_LABEL_WEIGHTS = re.compile(r"(score|classifier(\.out_proj)?|classification_head\.out_proj)\.weight")
# What a training script sets for a classifier. An adapter has these only if a config.json was saved beside it.
_LABEL_KEYS = "id2label", "label2id", "problem_type", "pad_token_id"
_LICENCES = re.compile(r"(LICEN[CS]E|NOTICE)(\.\w+)?")
_TOKENIZER_COMPANIONS = "processor_config.json", ".py"


def locate_original(model: PathLike, base: PathLike | None = None, tokenizer: PathLike | None = None) -> Source:
    """`locate` for a model that may be an adapter, or that takes another's tokenizer."""
    parts = locate_parts(model, base)
    if tokenizer is not None:
        parts = replace(parts, tokenizer=locate_tokenizer(tokenizer))
    return compose(parts)


def locate_parts(model: PathLike, base: PathLike | None) -> Parts:
    source = locate(model, needs_config=False)
    is_model = bool(source.config and source.weights)
    if ADAPTER_CONFIG in source.listed and (source.has_adapter or not is_model):
        return Parts(_locate_base(source, base), source)
    if base is not None:
        raise OctavoError(f"--base names the base model of an adapter, and {source.name} is no adapter. Drop it.")
    if not source.config:
        source = locate(model)  # It says what is missing.
    refuse_adapter(source, quantized=is_quantized(source))
    return Parts(source)


def locate_tokenizer(name: PathLike) -> Source:
    source = locate(name, needs_config=False)
    if not has_tokenizer(source):
        raise OctavoError(f"{source.name} has no tokenizer. Give --tokenizer a folder or a Hub id that has one.")
    return source


def _locate_base(adapter: Source, base: PathLike | None) -> Source:
    settings = adapter_files.read_settings(adapter)
    adapter_files.weights_path(adapter)
    name = settings.base_model_name_or_path
    if base is not None:
        source = locate(base)
    elif adapter.weights and adapter.config:
        source = adapter
    elif not name:
        raise OctavoError(f"{adapter.name} is an adapter that names no base model. Add --base MODEL.")
    elif adapter.revision and os.path.lexists(local_path(name)):
        # A stranger's adapter must not choose which files of this machine go into a checkpoint.
        raise OctavoError(f"{adapter.name} names the local folder {name} as its base. Confirm that with --base.")
    else:
        try:
            is_pinned = settings.revision and not os.path.lexists(local_path(name))
            source = locate(f"{name}@{settings.revision}" if is_pinned else name)
        except OctavoError as error:
            raise OctavoError(
                f"The base model of the adapter {adapter.name} is {name}, which could not be opened. Say where it is "
                f"with --base. The error was: {error}"
            ) from None
    if source.has_adapter and source.folder != adapter.folder:
        raise OctavoError(f"The base model {source.name} has an adapter of its own. {adapter_files.MERGE_REMEDY}")
    if is_quantized(source) or source.gguf_files:
        raise OctavoError(
            f"The base model of the adapter {adapter.name} is {source.name}, which is quantized. Give --base its "
            "16-bit original."
        )
    return source


def with_tokenizer(source: Source, tokenizer: Source) -> Source:
    return compose(replace(source.parts or Parts(source), tokenizer=tokenizer))


def compose(parts: Parts) -> Source:
    main = parts.adapter or parts.weights
    if parts == Parts(main):
        return main
    if parts.weights.gguf_files:
        raise OctavoError(f"{main.name} is GGUF, which holds its own tokenizer. Drop --tokenizer.")
    config = deepcopy(parts.weights.config)
    if parts.adapter:
        _adapt_config(config, adapter_files.read(parts.adapter), parts.adapter.config)
    return _linked(main, config, _side_files(parts, _classifies(config)), parts)


def for_timing(source: Source) -> Source:
    """A folder that an engine can load. An adapter is left out, because merging it does not change the speed."""
    if not source.parts:
        return source
    weights = fetch(source.parts.weights)
    entry = weights.weights or ""
    files = {name: source.folder / name for name in source.listed if name != "config.json"}
    files |= {name: weights.folder / name for name in (entry, *weight_files(weights.folder, entry))}
    head = {key: value for key, value in source.config.items() if key in ("architectures", *_LABEL_KEYS)}
    return replace(_linked(source, weights.config | head, files, None), revision=None, remote={})


def _linked(main: Source, config: dict[str, Any], files: dict[str, Path], parts: Parts | None) -> Source:
    folder = Path(tempfile.mkdtemp(dir=scratch.root()))
    for name, path in files.items():
        scratch.link(folder, name, path)
    write_json(folder / "config.json", config)
    return replace(main, folder=folder, config=config, listed=tuple(sorted(["config.json", *files])), parts=parts)


def _classifies(config: dict[str, Any]) -> bool:
    return "Classification" in str(config.get("architectures"))


def _side_files(parts: Parts, classifies: bool) -> dict[str, Path]:
    """A later part's files replace an earlier one's. A tokenizer is replaced as a whole."""
    files: dict[str, Path] = {}
    for source in filter(None, (parts.loaded_from, parts.weights, parts.adapter, parts.tokenizer)):
        source = fetch(source, weights=False)
        if has_tokenizer(source):
            files = {name: path for name, path in files.items() if not TOKENIZER_FILES.fullmatch(name)}
        for name in _names_to_take(source, parts, classifies):
            path = source.folder / name
            # PEFT writes a card of placeholders beside every adapter, so only one with a licence replaces the base's.
            if name == "README.md" and name in files and "license" not in front_matter(path):
                continue
            if _LICENCES.fullmatch(name) and files.get(name, path) != path:
                files[f"BASE-{name}"] = files[name]
            files[name] = path
    return files


def _names_to_take(source: Source, parts: Parts, classifies: bool) -> list[str]:
    listed = list(source.listed)
    # An embedder's pooling does not apply to a classifier that was built on it.
    if classifies and source.config and not _classifies(source.config):
        listed = [name for name in listed if name != "modules.json" and "sentence_" not in name]
    names = [name for name in side_files(source.folder, listed) if name != "config.json"]
    if source.folder == parts.weights.folder:
        return names + [name for name in listed if name in (MANIFEST, *FORMAT_FILES)]
    if parts.tokenizer and source.folder == parts.tokenizer.folder:
        return [name for name in names if TOKENIZER_FILES.fullmatch(name) or name.endswith(_TOKENIZER_COMPANIONS)]
    return names


def _adapt_config(config: dict[str, Any], adapter: Adapter, saved_config: dict[str, Any]) -> None:
    """An adapter may have added tokens, or a classification head."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    sizes = [stored.shape[0] for name, stored in adapter.saved.items() if EMBEDDINGS.search(name) and stored.shape]
    trained = [token + 1 for module in adapter.tokens for token in adapter.settings.token_ids(module)]
    if sizes or max(trained, default=0) > text.get("vocab_size", float("inf")):
        for section in text, *([config] if "vocab_size" in config else []):
            section["vocab_size"] = max(sizes or trained)

    heads = [stored for name, stored in adapter.saved.items() if _LABEL_WEIGHTS.fullmatch(name) and stored.shape]
    model_type, trained_class = config.get("model_type"), (adapter.settings.auto_mapping or {}).get("base_model_class")
    for task, classes in _HEAD_CLASSES.items():
        model_class = classes.get(str(model_type))
        if not (heads and model_class and (task == adapter.settings.task_type or model_class == trained_class)):
            continue
        config |= {key: saved_config[key] for key in _LABEL_KEYS if key in saved_config}
        config["architectures"], count = [model_class], heads[0].shape[0]
        if len(config.get("id2label") or ()) != count:
            log.warning("The adapter does not record its labels' names. Save the model's config.json beside it.")
            config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
            config["label2id"] = {label: int(number) for number, label in config["id2label"].items()}
