"""How far a checkpoint's predictions are from the original's, with one block of each in memory at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.models.model import Model
from octavo.models.walk import Call, Walker, hidden_states, load_block, real_tokens
from octavo.progress import Step

# Logits held at once for each model: 128 MiB, whatever the vocabulary.
LOGIT_ELEMENTS = 1 << 25


def rows_at_once(model: Model) -> int:
    return max(1, LOGIT_ELEMENTS // model.stored(f"{model.head}.weight").shape[0])


def divergence(first: Walker, expected: Tensor, second: Walker, actual: Tensor, step: Step) -> tuple[Tensor, float]:
    """From each walker's features: each token's KL in nats, and the share whose likeliest successor is the same."""
    vocabulary, width = first.model.stored(f"{first.model.head}.weight").shape
    rows = rows_at_once(first.model)
    kl, agreed = [], 0.0
    for a, b in zip(expected.split(rows), actual.split(rows), strict=True):
        step("Comparing predictions", 2 * len(a) * vocabulary * width)
        p, q = first.logits(a).log_softmax(1), second.logits(b).log_softmax(1)
        agreed += float((p.argmax(1) == q.argmax(1)).sum())
        # A token that the original rules out adds nothing, though its difference of infinities is NaN.
        kl.append(-q.sub_(p).masked_fill_(p == -torch.inf, 0).mul_(p.exp_()).sum(1))
    return torch.cat(kl), agreed / len(expected)


def block_errors(original: Model, quantized: Model, samples: list[list[int]]) -> dict[str, float]:
    """Each quantized block's relative error on the original's own input, so that none inherits another's blame."""
    real = real_tokens(samples)
    errors = {}

    def visit(index: int, call: Call) -> Any:
        actual = hidden_states(call(load_block(quantized, index)))
        output = call(load_block(original, index))
        expected = hidden_states(output)
        # By token, because a few tokens with huge activations would hide all the others.
        by_token = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
        error = float((by_token[real] if by_token.shape == real.shape else by_token).mean())
        errors[original.blocks[index]] = error if math.isfinite(error) else math.inf
        return output

    Walker(original).walk(samples, visit)
    return errors
