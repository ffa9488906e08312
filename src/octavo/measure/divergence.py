"""How far a checkpoint's predictions are from the original's, with one block of each in memory at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.models.model import Model
from octavo.models.walk import Call, Walker, embedding_and_head, hidden_states, load_block, real_tokens
from octavo.progress import Step, silent

# Logits held at once for each model: 128 MiB, whatever the vocabulary.
LOGIT_ELEMENTS = 1 << 25
# The time that a token takes in a quantized block, where a float block takes 1. Only the progress bar uses it.
QUANTIZED_COST = 0.4


@dataclass(frozen=True)
class Divergence:
    kl: float  # mean over tokens, original to quantized, in nats
    top1: float  # share of tokens for which both predict the same next token


def cost(model: Model, tokens: int) -> float:
    """The total of the amounts that `divergence` passes to its `step`."""
    blocks = sum(model.size(name) for name in model.blocks)
    return tokens * (blocks * (1 + QUANTIZED_COST) + 2 * model.size(embedding_and_head(model)[1]))


def divergence(original: Model, quantized: Model, samples: list[list[int]], step: Step = silent) -> Divergence:
    """The samples go through as one batch, so a few thousand tokens is the right size."""
    tokens = sum(map(len, samples))

    def features(walker: Walker, label: str, rate: float) -> Tensor:
        def visit(index: int, call: Call) -> Any:
            step(f"Scoring the {label}, block {index + 1}", tokens * rate * original.size(original.blocks[index]))
            return call(load_block(walker.model, index))

        return walker.features(samples, visit)

    first, second = Walker(original), Walker(quantized)
    expected, actual = features(first, "original", 1), features(second, "result", QUANTIZED_COST)

    head = embedding_and_head(original)[1]
    rows = max(1, LOGIT_ELEMENTS // original.stored(f"{head}.weight").shape[0])
    kl = agreed = 0.0
    for a, b in zip(expected.split(rows), actual.split(rows), strict=True):
        step("Comparing predictions", 2 * len(a) * original.size(head))
        p, q = first.logits(a).log_softmax(1), second.logits(b).log_softmax(1)
        agreed += float((p.argmax(1) == q.argmax(1)).sum())
        # A token that the original rules out adds nothing, though its difference of infinities is NaN.
        kl -= float(q.sub_(p).masked_fill_(p == -torch.inf, 0).mul_(p.exp_()).sum())
    return Divergence(kl / tokens, agreed / tokens)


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

    Walker(original).features(samples, visit)
    return errors
