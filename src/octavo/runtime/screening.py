"""Reading half as many bytes of a 16-bit head for each token, without changing which token is chosen.

An 8-bit copy of the head gives every logit to within a known bound. Only the tokens that can then still be among the
highest are scored with the head's own rows. The others keep their approximate logits, which decide nothing.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.kernels.cpu import float_ops, matmul, packing
from octavo.methods import rtn
from octavo.scheme import W8A16
from octavo.util import pages

# The head is read this many rows at a time. It is a multiple of every kernel's panel.
_READ_ROWS = 128


@dataclass(frozen=True)
class Selection:
    """What the caller will do with the logits of one head: take the `keep` highest, after lowering those of some."""

    head: object
    keep: int
    lowered: Tensor  # bool [vocabulary]


SELECTION: ContextVar[Selection | None] = ContextVar("selection", default=None)


@dataclass(frozen=True)
class Screen:
    approximate: matmul.Linear
    errors: Tensor  # for each token, the bound on its logit's error for an input of norm 1

    @classmethod
    def build(cls, read: Callable[[int, int], Tensor], count: int) -> "Screen":
        """`read` gives a range of the head's `count` rows."""
        errors, whole = torch.empty(count), None
        for start in range(0, count, _READ_ROWS):
            rows = read(start, min(count, start + _READ_ROWS)).float()
            weight = rtn.quantize(rows, W8A16, torch.float32)
            # The second term covers the 16-bit activations, and float32's rounding in both products.
            slack = math.sqrt(rows.shape[1]) * 2**-15 + rows.shape[1] * 2**-23
            errors[start : start + len(rows)] = (weight.dequantize() - rows).norm(dim=1) + slack * rows.norm(dim=1)
            part = packing.pack(weight)
            if not whole:
                with pages.huge_pages():
                    whole = packing.with_rows(part, count)
            packing.set_rows(whole, start, part)
        assert whole
        return cls(matmul.Linear(whole), errors)

    def logits(self, x: Tensor, selection: Selection, take: Callable[[list[int]], Tensor]) -> Tensor:
        """`take` gives some of the head's own rows."""
        x = x.contiguous()
        logits = self.approximate(x)
        chosen = float_ops.candidates(logits, self.errors, x, selection.lowered, selection.keep)
        for start in range(0, len(chosen), _READ_ROWS):
            tokens = chosen[start : start + _READ_ROWS]
            exact = float_ops.linear(self.approximate.parts[0].kernel, x, take(tokens))
            logits.index_copy_(-1, torch.tensor(tokens), exact)
        return logits
