"""Retrieval metrics for an embedder or a reranker. In every list of models, the original comes first."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from octavo.data import bm25, tokens
from octavo.data.beir import Collection
from octavo.data.encoding import Encoder
from octavo.data.layouts import Query
from octavo.evaluation import batching, embeddings, paired_scores, scoring
from octavo.evaluation.engines import walker_for
from octavo.models.model import Model
from octavo.models.walker import Walker
from octavo.util import progress

TOP_K = 10
CANDIDATES = 20  # the BM25 results that a reranker scores for each query
# Texts that are tokenized and sorted by length together.
CHUNK = 1024

# Takes texts, a label for the progress bar and their length in characters. Yields [models, texts, ...] for each chunk.
RunModels = Callable[[Iterable[Query | str], str, int], Iterator[Tensor]]


@dataclass(frozen=True)
class _SearchResult:
    rankings: list[list[int]]  # for each query, the indices of this model's top documents
    scores: Tensor  # for each query, this model's scores for the original's top documents
    fields: dict[str, Any]  # the fields of `Retrieval` that depend on the kind of model


def measure(
    models: list[Model], eval_set: scoring.EvalSet, encoder: Encoder, collection: Collection
) -> list[dict[str, Any]]:
    """For each model but the original, the fields of `Retrieval`."""
    run_models = partial(_run_models, [walker_for(model) for model in models], eval_set, encoder)
    search = _dense_search if eval_set.pooling else _rerank
    original, *quantized = search(collection, run_models)
    return [_compare(original, result, collection) for result in quantized]


def _compare(original: _SearchResult, quantized: _SearchResult, collection: Collection) -> dict[str, Any]:
    scores, metrics = [], _metrics(quantized.rankings, collection)
    for metric, base in _metrics(original.rankings, collection).items():
        values = metrics[metric]
        means = fmean(base), fmean(values)
        scores.append(paired_scores.score(collection.name, metric, means, ([base], [values]), higher_is_better=True))
    agreement, _ = embeddings.rank_agreement(original.scores[:, :TOP_K], quantized.scores[:, :TOP_K])
    top1 = fmean(a[:1] == b[:1] for a, b in zip(original.rankings, quantized.rankings, strict=True))
    fields = {"name": collection.name, "documents": len(collection.ids), "scores": scores}
    return fields | {"rank_agreement": agreement, "top1": top1} | quantized.fields


def _run_models(
    walkers: list[Walker],
    eval_set: scoring.EvalSet,
    encoder: Encoder,
    texts: Iterable[Query | str],
    label: str,
    characters: int,
) -> Iterator[Tensor]:
    def run_batch(batch: tokens.Samples) -> Tensor:
        step(label, characters_per_token * batch.count)
        outputs = []
        for walker in walkers:
            visit = scoring.visitor(walker.model, "", 0, batch, lambda *_: None)
            outputs.append(embeddings.outputs(walker, batch, visit, eval_set.pooling, eval_set.yes_no_tokens))
        return torch.stack(outputs)

    stream = iter(texts)
    with progress.bar(characters + 1) as step:
        while chunk := list(islice(stream, CHUNK)):
            encoded = [encoder(text)[0] for text in chunk]
            # A text may be empty, but every sample needs at least one token.
            samples = tokens.to_samples([item if item.ids else encoder(".")[0] for item in encoded], [])
            characters_per_token = _characters(chunk) / samples.count
            order, batches = batching.each(samples, walkers[0].model.device, run_batch)
            yield torch.cat(batches, 1)[:, torch.tensor(order).argsort()]


def _characters(texts: Iterable[Query | str]) -> int:
    return sum(len(text) if isinstance(text, str) else len(text.text) + len(text.document) for text in texts)


def _dense_search(collection: Collection, run_models: RunModels) -> list[_SearchResult]:
    """Keeps a running top k, so that the corpus's embeddings never have to fit in memory."""
    texts = [Query(text) for text in collection.queries.values()]
    queries = normalize(torch.cat(list(run_models(texts, "Embedding the queries", _characters(texts))), 1), dim=2)
    cosines = [(queries * queries[0]).sum(2)]
    top_scores = rescored = torch.empty(len(queries), len(texts), 0)
    top_indices, end = top_scores.long(), 0
    for chunk in run_models(collection.documents(), "Embedding the documents", collection.characters):
        documents = normalize(chunk, dim=2)
        cosines.append((documents * documents[0]).sum(2))
        scores = queries @ documents.mT
        start, end = end, end + documents.shape[1]
        # One more than k is kept, because the query's own document may be among them.
        top_scores, kept = torch.cat([top_scores, scores], 2).topk(min(TOP_K + 1, end))
        top_indices = torch.cat([top_indices, torch.arange(start, end).expand_as(scores)], 2).gather(2, kept)
        rescored = torch.cat([rescored, scores], 2).gather(2, kept[0].expand_as(kept))
    results = []
    for rankings, scores, cosine in zip(top_indices.tolist(), rescored, torch.cat(cosines, 1), strict=True):
        fields = {"candidates": None, "cosine": float(cosine.mean()), "worst_cosine": float(cosine.min())}
        results.append(_SearchResult(rankings, scores, fields))
    return results


def _rerank(collection: Collection, run_models: RunModels) -> list[_SearchResult]:
    count = min(CANDIDATES, len(collection.ids))
    candidates = bm25.candidates(collection, count)
    needed = {index for indices in candidates for index in indices}
    texts = {index: text for index, text in enumerate(collection.documents()) if index in needed}
    by_query = zip(collection.queries.values(), candidates, strict=True)
    pairs = [Query(query, texts[index] or ".") for query, indices in by_query for index in indices]
    scores = torch.cat(list(run_models(pairs, "Reranking", _characters(pairs))), 1).unflatten(1, (-1, count))
    order = scores.argsort(dim=2, descending=True, stable=True)
    rankings = torch.tensor(candidates).expand_as(order).gather(2, order).tolist()
    rescored = scores.gather(2, order[0].expand_as(order))
    return [_SearchResult(*model, {"candidates": count}) for model in zip(rankings, rescored, strict=True)]


def _metrics(rankings: list[list[int]], collection: Collection) -> dict[str, list[float]]:
    """Each metric for each query, as trec_eval defines them. Unlike in trec_eval, gains may be fractional."""
    metrics: dict[str, list[float]] = {f"nDCG@{TOP_K}": [], "recall@1": [], f"recall@{TOP_K}": []}
    for query, indices in zip(collection.queries, rankings, strict=True):
        relevant, ids = collection.relevant[query], (collection.ids[index] for index in indices)
        # Some sets hold each query as a document too, under the same id.
        gains = [relevant.get(key, 0.0) for key in ids if key != query or key in relevant][:TOP_K]
        ideal_gains = sorted(relevant.values(), reverse=True)[:TOP_K]
        metrics[f"nDCG@{TOP_K}"].append(_dcg(gains) / _dcg(ideal_gains))
        for k in 1, TOP_K:
            metrics[f"recall@{k}"].append(sum(gain > 0 for gain in gains[:k]) / len(relevant))
    return metrics


def _dcg(gains: list[float]) -> float:
    return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains))
