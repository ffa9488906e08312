"""GPTQ: each column of a weight is rounded so as to make up for the errors of the columns before it.

With the inputs' Hessian factored as H = (I + M)ᵀ D (I + M), where M is strictly lower triangular, the best value for
column i is W[:, i] + Σ_j M[i, j] · (W[:, j] - Ŵ[:, j]). That is GPTQ's update in the form of LDLQ (Chee et al., 2023),
which needs one Cholesky factorisation and no inverse. Scales are fixed beforehand, so the order leaves no trace.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import _native
from octavo.scheme import Scheme
from octavo.weight import QuantizedWeight

# Shares of the mean diagonal that are added to it, tried in turn until the factorisation succeeds.
DAMPING = 0.01, 0.1, 1.0
# Rows are independent. This many weights at a time bound the copies, and this many rows keep the threads fed.
SOLVE_ELEMENTS, MIN_ROWS = 1 << 23, 2048


@dataclass(frozen=True)
class Factor:
    order: Tensor  # the columns, most active first
    feedback: Tensor  # M, in that order
    raised: bool  # it took more than the usual damping


# A factor, and the layers whose input it is of.
Shared = tuple[Factor, list[str]]


def factor(hessian: Tensor, tokens: int) -> Factor | None:
    """From the Hessian of this many tokens. None if no damping makes it positive definite."""
    rising = hessian.diagonal().argsort(stable=True)
    mean = float(hessian.diagonal().mean())
    # Few tokens leave most directions unseen, and error that is pushed into those does not go away.
    doubt = min(1.0, (len(hessian) / tokens) ** 2)
    for damping in DAMPING:
        damped = hessian[rising[:, None], rising]
        damped.diagonal().add_(damping * mean).mul_(1 + doubt)
        # The lower factor of the reversed matrix is the upper factor of the matrix.
        lower, failed = torch.linalg.cholesky_ex(damped)
        del damped
        if not failed and lower.sum().isfinite():
            return Factor(rising.flip(0), lower.div_(lower.diagonal().clone()).T.flip(0, 1), damping != DAMPING[0])
    return None


def solve(weight: Tensor, scales: Tensor, scheme: Scheme, found: Factor, kernel: str | None = None) -> Tensor:
    """The [N, K] values, over their scales, whose nearest codes are GPTQ's."""
    n, k = weight.shape
    weights, by_group = weight.index_select(1, found.order).T.contiguous(), scales.float().T.contiguous()
    groups = found.order // (k // len(by_group))
    targets, errors = torch.zeros(k, n), torch.empty(k, n)
    for start in range(0, k, _native.SOLVE_COLUMNS):
        part = slice(start, start + _native.SOLVE_COLUMNS)
        if start:
            targets[part] = found.feedback[part, :start] @ errors[:start]
        _native.solve_columns(
            kernel or _native.kernels()[0],
            weights[part],
            by_group[groups[part]],
            found.feedback[part, part].contiguous(),
            scheme.name == "fp8",
            targets[part],
            errors[part],
            torch.get_num_threads(),
        )
    return errors.index_copy_(0, found.order, targets).T.contiguous()


def solve_all(
    factors: Iterable[Shared], weights: Mapping[str, Tensor], nearest: Mapping[str, QuantizedWeight]
) -> Iterator[tuple[str, Tensor]]:
    """`solve` for each layer that has a factor, with the scales of `nearest`. Layers that share one are stacked."""
    for found, names in factors:
        rows = max(MIN_ROWS, SOLVE_ELEMENTS // len(found.order))
        count = max(1, rows // max(len(weights[name]) for name in names))
        for stacked in (names[start : start + count] for start in range(0, len(names), count)):
            weight = torch.cat([weights[name] for name in stacked]) if len(stacked) > 1 else weights[stacked[0]]
            scales, scheme = torch.cat([nearest[name].scales for name in stacked]), nearest[stacked[0]].scheme
            pieces = zip(weight.split(rows), scales.split(rows), strict=True)
            values = torch.cat([solve(*piece, scheme, found) for piece in pieces])
            yield from zip(stacked, values.split([len(weights[name]) for name in stacked]), strict=True)
