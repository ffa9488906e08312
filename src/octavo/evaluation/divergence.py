"""Comparing models' next-token distributions, a slice of the tokens at a time."""

from collections import defaultdict

import torch
from torch import Tensor

from octavo.models.model import Model
from octavo.models.walker import Walker
from octavo.util.devices import CPU
from octavo.util.progress import Step

# The logits that are held at once for each model: 128 MiB, whatever the vocabulary.
LOGIT_ELEMENTS = 1 << 25
# A CPU compares this many at a time, so that the intermediate tensors stay in its cache.
CPU_CHUNK_ELEMENTS = 1 << 18


def rows_at_once(model: Model) -> int:
    return max(1, LOGIT_ELEMENTS // model.stored(f"{model.head}.weight").shape[0])


def compare(
    walkers: list[Walker], features: list[Tensor], step: Step, next_tokens: Tensor | None = None
) -> list[dict[str, Tensor]]:
    """For each model, from its head's inputs, figures with one value for each token. The original comes first.

    The other models get `kl`, in nats, and `same_top1`. With `next_tokens`, every model gets `nll`, their negative
    log-likelihood.
    """
    model, count = walkers[0].model, rows_at_once(walkers[0].model)
    slices: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in walkers]
    tokens = min(walker.model.head_rows for walker in walkers)  # A model may lack the original's rows of padding.
    chunk = max(1, CPU_CHUNK_ELEMENTS // tokens) if model.device == CPU else count
    for start in range(0, len(features[0]), count):
        rows = slice(start, start + count)
        step("Comparing predictions", len(features[0][rows]) * len(walkers) * model.parameter_count(model.head or ""))
        for index, (walker, figures) in enumerate(zip(walkers, slices, strict=True)):
            logits = walker.logits(features[index][rows])[:, :tokens]
            if index == 0:
                expected, expected_top1 = logits, []
            for number, part in enumerate(logits.split(chunk)):
                actual, within = part.float().log_softmax(1), slice(number * chunk, (number + 1) * chunk)
                if next_tokens is not None:
                    figures["nll"].append(-actual.gather(1, next_tokens[rows][within, None])[:, 0])
                if index == 0:
                    expected_top1.append(actual.argmax(1))
                    part.copy_(actual)
                else:
                    figures["same_top1"].append(actual.argmax(1) == expected_top1[number])
                    figures["kl"].append(_kl(expected[within], actual))
    return [{name: torch.cat(values) for name, values in figures.items()} for figures in slices]


def _kl(expected: Tensor, actual: Tensor) -> Tensor:
    """For each row of two models' log-probabilities. It overwrites `actual`."""
    # A token that the original rules out adds nothing, though its difference of infinities is NaN.
    return -actual.sub_(expected).masked_fill_(expected == -torch.inf, 0).mul_(expected.exp()).sum(1)
