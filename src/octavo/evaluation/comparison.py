"""Ranking several checkpoints by their error, and saying which differences are more than noise."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from octavo.evaluation import intervals
from octavo.evaluation.pairing import Checkpoint
from octavo.models.model import stored_scheme, weight_paths

_MEASURES = {"generator": "KL divergence", "embedder": "1 - cosine similarity"}


def compare(checkpoints: list[Checkpoint], errors: dict[str, Sequence[Tensor]]) -> dict[str, Any] | None:
    """`errors` has each checkpoint's errors on the same samples, by its label. None if there are fewer than two."""
    if len(checkpoints) < 2:
        return None
    rows = [_row(checkpoint, errors[checkpoint.label]) for checkpoint in checkpoints]
    rows.sort(key=lambda row: row["error"])
    differences = []
    for better, worse in combinations(rows, 2):
        # Pairing cancels what makes a sample hard for every checkpoint.
        paired = [b - a for a, b in zip(errors[better["label"]], errors[worse["label"]], strict=True)]
        difference, margin = worse["error"] - better["error"], intervals.margin(paired)
        differences.append(
            {
                "better": better["label"],
                "worse": worse["label"],
                "difference": difference,
                "margin": margin,
                "significant": margin is not None and difference > margin,
            }
        )
    measure = _MEASURES.get(checkpoints[0].model.kind, "squared error of the logits")
    return {"measure": measure, "checkpoints": rows, "differences": differences, "plot": None}


def _row(checkpoint: Checkpoint, errors: Sequence[Tensor]) -> dict[str, Any]:
    return {
        "label": checkpoint.label,
        "scheme": str(stored_scheme(checkpoint.model) or checkpoint.model.format),
        "bytes": sum(path.stat().st_size for path in weight_paths(checkpoint.model)),
        "error": float(torch.cat(list(errors)).double().mean()),
        "interval": intervals.interval(errors),
    }
