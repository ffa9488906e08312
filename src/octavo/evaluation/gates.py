"""The limits that make `eval` fail a checkpoint, for a build pipeline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from octavo.errors import OctavoError
from octavo.recipe import Kind


@dataclass(frozen=True)
class Limits:
    max_kl: float | None
    min_recovery: float | None
    min_cosine: float | None
    min_agreement: float | None


def limits(max_kl: Any, min_recovery: Any, min_cosine: Any, min_agreement: Any) -> Limits:
    return Limits(
        _number("max-kl", max_kl, math.inf, "a positive number, such as 0.01"),
        _share("min-recovery", min_recovery),
        _number("min-cosine", min_cosine, 1, "a number between 0 and 1, such as 0.995"),
        _share("min-agreement", min_agreement),
    )


def _number(flag: str, value: Any, most: float, expected: str) -> float | None:
    if value is None:
        return None
    try:
        if 0 < (number := float(value)) <= most and math.isfinite(number):
            return number
    except (TypeError, ValueError):
        pass
    raise OctavoError(f"--{flag} is {str(value)[:40]}. Give {expected}.")


def _share(flag: str, value: Any) -> float | None:
    """0.99, 99 and 99% mean the same."""
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    number = _number(flag, value.strip()[:-1] if is_percent else value, 100, "a share, such as 0.99 or 99%")
    return number and (number / 100 if is_percent or number > 1 else number)


def require_measurable(asked: Limits, kind: Kind, has_probabilities: bool, has_scores: bool) -> None:
    """A limit on a figure that will not be measured could never fail, so it is refused."""
    other = "--min-cosine" if kind == "embedder" else "--min-agreement"
    if asked.max_kl and not has_probabilities:
        raise OctavoError(f"This {kind} gives no probabilities, so it has no KL divergence. Use {other}.")
    if asked.min_cosine and kind != "embedder":
        raise OctavoError(f"--min-cosine is for embedders, and this is a {kind}. Use {other}.")
    if asked.min_agreement and kind == "embedder":
        raise OctavoError(f"An embedder predicts no token, label or order to agree on. Use {other}.")
    if asked.min_recovery and not has_scores:
        remedy = "--retrieval DIR" if kind in ("embedder", "reranker") else "--text with the expected answers or labels"
        raise OctavoError(f"--min-recovery needs a score to compare. Add {remedy}, or use {other}.")


def judge(asked: Limits, result: dict[str, Any]) -> list[dict[str, Any]]:
    """Each limit on each figure of one checkpoint. A figure that is missing fails."""
    figures: list[tuple[str, str, float | None]] = [
        ("max_kl", "KL divergence", result["kl"]),
        ("min_cosine", "cosine similarity", result["cosine"]),
        ("min_agreement", "top-1 agreement", result["top1"])
        if result["rank_agreement"] is None
        else ("min_agreement", "rank agreement", result["rank_agreement"]),
        *(("min_recovery", name, value) for name, value in list(_recoveries(result)) or [("recovery", None)]),
    ]
    return [
        {
            "flag": f"--{key.replace('_', '-')}",
            "figure": name,
            "value": value,
            "limit": limit,
            "passed": value is not None and (value <= limit if key == "max_kl" else value >= limit),
        }
        for key, name, value in figures
        if (limit := getattr(asked, key))
    ]


def _recoveries(result: dict[str, Any]) -> Iterator[tuple[str, float | None]]:
    """Those of every score. Perplexity counts as the score if there is no other."""
    scores = [score for stage in ("tasks", "retrieval") if result[stage] for score in result[stage]["scores"]]
    scores += [result["accuracy"]] if result["accuracy"] else []
    for score in scores:
        if score["recovery"] is not None:
            yield f"recovery of {score['metric']}{' on ' * bool(score['name'])}{score['name']}", score["recovery"]
    if not scores and result["perplexity"] and result["base_perplexity"]:
        yield "recovery of perplexity", result["base_perplexity"] / result["perplexity"]
