"""What a model is for: generating, embedding, reranking or classifying. That decides how it is built and verified."""

import re
from pathlib import Path
from typing import Any, Literal, get_args

from octavo.checkpoint.folder import read_optional_json, sentence_transformers_modules
from octavo.checkpoint.source import Source
from octavo.errors import OctavoError
from octavo.recipe import Kind
from octavo.util.files import front_matter, read_json

Pooling = Literal["cls", "mean", "max", "lasttoken"]

_PIPELINE_TAGS: dict[str, Kind] = {
    "text-ranking": "reranker",
    "sentence-similarity": "embedder",
    "feature-extraction": "embedder",
    "text-generation": "generator",
}
_RANKING_WORDS = re.compile("rerank|ms.?marco|relevan", re.IGNORECASE)
_LEGACY_POOLING: dict[str, Pooling] = {"cls_token": "cls", "lasttoken": "lasttoken", "max_tokens": "max"}


def detect(source: Source) -> Kind | None:
    """The kind that the model's files point to, strongest evidence first. None if they say nothing."""
    architecture = named_architecture(source)
    if source.manifest:
        return source.manifest.kind
    if architecture.endswith("ForTokenClassification"):
        return "classifier"
    if architecture.endswith("ForSequenceClassification"):
        return "reranker" if _ranks(source) else "classifier"
    if _module(source, "LogitScore") is not None:
        return "reranker"
    if _module(source, "Pooling") is not None:
        return "embedder"
    if (
        architecture.endswith("Model")
        and not architecture.endswith(("LMHeadModel", "MTModel"))
        and not _is_own_generator(source)
    ):
        return "embedder"
    # Qwen3-Reranker's config and weights are exactly those of a generator.
    if "rerank" in Path(source.name).name.lower():
        return "reranker"
    return _tagged_kind(source)


def _tagged_kind(source: Source) -> Kind | None:
    return _PIPELINE_TAGS.get(str(front_matter(source.folder / "README.md").get("pipeline_tag")))


def _is_own_generator(source: Source) -> bool:
    """ChatGLM and InternVL call a generator a Model, and give AutoModel and AutoModelForCausalLM the same class."""
    classes = source.config.get("auto_map")
    return isinstance(classes, dict) and classes.get("AutoModel", "") == classes.get("AutoModelForCausalLM")


def _ranks(source: Source) -> bool:
    """Whether a sequence classifier is a reranker. The tag text-classification is no evidence, as both carry it."""
    config = source.config
    names = [str(name) for name in config["id2label"].values()] if isinstance(config.get("id2label"), dict) else []
    count = len(names) or config.get("num_labels", 2)
    if count not in (1, 2):
        return False
    if _tagged_kind(source) == "reranker" or _RANKING_WORDS.search(" ".join([Path(source.name).name, *names])):
        return True
    if not all(re.fullmatch(r"(LABEL_)?\d", name) for name in names):
        return False
    if {
        "sentence_transformers",
        "sbert_ce_default_activation_function",
    } & config.keys() or "modules.json" in source.listed:
        return True
    return count == 1 and not config.get("problem_type")


def named_architecture(source: Source) -> str:
    classes = source.config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def pooling(source: Source, default: Pooling) -> Pooling:
    """The pooling mode in sentence-transformers' files. A weighted mean counts as the mean."""
    module = _module(source, "Pooling")
    if module is None:
        return default
    path = source.folder / Path(str(module.get("path", ""))).name / "config.json"
    if not path.is_file():
        raise OctavoError(f"{path} is missing, though modules.json names it. Download the model again.")
    settings = read_json(path)
    if settings.get("pooling_mode") in get_args(Pooling):
        return settings["pooling_mode"]
    return next((mode for key, mode in _LEGACY_POOLING.items() if settings.get(f"pooling_mode_{key}")), "mean")


def prefixes(source: Source) -> dict[str, str]:
    """sentence-transformers' prompts, which go before a "query" and before a "document"."""
    prompts = read_optional_json(source.folder / "config_sentence_transformers.json").get("prompts")
    if not isinstance(prompts, dict):
        return {}
    renamed = {"document" if key == "passage" else key: text for key, text in prompts.items()}
    return {key: text for key, text in renamed.items() if isinstance(text, str)}


def max_seq_length(source: Source) -> int | None:
    """The number of tokens at which sentence-transformers truncates a text."""
    if not (settings := read_optional_json(source.folder / "sentence_bert_config.json")):
        return None
    # Recent releases save it as the tokenizer's limit, which is a huge number where there is none.
    length = settings.get("max_seq_length") or read_optional_json(source.folder / "tokenizer_config.json").get(
        "model_max_length"
    )
    return length if isinstance(length, int) and 1 < length < 1 << 31 else None


def has_dense(source: Source) -> bool:
    return _module(source, "Dense") is not None


def _module(source: Source, class_name: str) -> dict[str, Any] | None:
    modules = sentence_transformers_modules(source.folder)
    return next((module for module in modules if str(module.get("type")).endswith(class_name)), None)
