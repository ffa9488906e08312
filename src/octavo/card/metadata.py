"""The card's metadata, which the Hub reads."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from octavo.card import tables
from octavo.manifest import Manifest, Verification
from octavo.results import Quality, Score

# The keys that are copied from the original's card.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
# The Hub's names for the libraries of formats that transformers does not load.
_LIBRARIES = {"gguf": "gguf", "mlx": "mlx", "onnx": "onnx"}
_TASKS = {"generator": "text-generation", "embedder": "sentence-similarity", "reranker": "text-ranking"}
_METRICS = {
    "kl": ("kl_divergence", "KL divergence from the original"),
    "top1": ("top1_agreement", "Top-1 agreement with the original"),
    "perplexity": ("perplexity", "Perplexity"),
    "cosine": ("cosine_similarity", "Cosine similarity to the original"),
    "rank_agreement": ("rank_agreement", "Rank agreement with the original"),
    "logit_error": ("logit_error", "Error of the logits"),
}


def build(manifest: Manifest, name: str, scheme: str, original: Mapping[str, Any]) -> dict[str, Any]:
    """`original` is the metadata of the original's card."""
    source = manifest.source
    metadata = {key: value for key, value in original.items() if key in _INHERITED}
    if library := _library(manifest, original.get("library_name")):
        metadata["library_name"] = library
    if source.base and source.model_class.endswith("Classification") and source.base.name != source.name:
        metadata["pipeline_tag"] = task(manifest)  # The card may be that of a base model with another head.
    if manifest.kind == "classifier":
        metadata.setdefault("pipeline_tag", task(manifest))
    # The Hub refuses a base model that is not on the Hub.
    on_hub = [origin.name.partition(":")[0] for origin in (source, source.base) if origin and origin.revision]
    if on_hub := list(dict.fromkeys(on_hub)):
        metadata |= {"base_model": on_hub if len(on_hub) > 1 else on_hub[0], "base_model_relation": "quantized"}
    metadata["tags"] = ["octavo", manifest.format, scheme]
    if results := [_result(task(manifest), dataset, metrics) for dataset, metrics in _measured(manifest) if metrics]:
        metadata["model-index"] = [{"name": f"{name}-{scheme}", "results": results}]
    return metadata


def task(manifest: Manifest) -> str:
    if manifest.source.encoder_input == "audio":
        return "automatic-speech-recognition"
    per_token = manifest.source.model_class.endswith("TokenClassification")
    return _TASKS.get(manifest.kind, "token-classification" if per_token else "text-classification")


def _library(manifest: Manifest, original: object) -> str | None:
    """The Hub shows code for this library, so it must be one that loads the checkpoint."""
    if original in manifest.loaders:
        return str(original)
    return _LIBRARIES.get(manifest.format) or ("transformers" if "transformers" in manifest.loaders else None)


def _measured(manifest: Manifest) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each data set's name and its metrics. Of several measurements on one, the latest counts."""
    measured, by_dataset = manifest.measurements, dict[str, list[dict[str, Any]]]()
    if manifest.verification:
        by_dataset[tables.text_name(manifest.verification.text)] = _text_metrics(manifest.verification)
    for quality in measured.quality:
        by_dataset[" and ".join(map(tables.text_name, quality.texts))] = _text_metrics(quality)
    for scores in [record.scores for record in measured.tasks] + [record.scores for record in measured.retrieval]:
        for name in dict.fromkeys(score.name for score in scores):
            by_dataset[name] = [metric for score in scores if score.name == name for metric in _score_metrics(score)]
    yield from by_dataset.items()


def _text_metrics(record: Quality | Verification) -> list[dict[str, Any]]:
    figures = [(*names, getattr(record, key, None)) for key, names in _METRICS.items()]
    return _metrics(*figures) + (_score_metrics(record.accuracy) if record.accuracy else [])


def _score_metrics(score: Score) -> list[dict[str, Any]]:
    return _metrics((_identifier(score.metric), f"{score.metric}, on {score.count:,} samples", score.score))


def _metrics(*figures: tuple[str, str, float | None]) -> list[dict[str, Any]]:
    return [
        {"type": kind, "name": name, "value": float(f"{value:.5g}")}
        for kind, name, value in figures
        if value is not None and math.isfinite(value)
    ]


def _result(task: str, dataset: str, metrics: list[dict[str, Any]]) -> dict[str, Any]:
    return {"task": {"type": task}, "dataset": {"name": dataset, "type": _identifier(dataset)}, "metrics": metrics}


def _identifier(name: str) -> str:
    """The Hub wants a type that has the form of a repository's id."""
    if re.fullmatch(r"([\w-]+/)?[\w.-]+", name, re.ASCII):
        return name
    return re.sub(r"[^\w.]+", "-", name.replace("'", ""), flags=re.ASCII).strip("-").lower() or "text"
