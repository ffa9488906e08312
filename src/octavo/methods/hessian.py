"""Factoring the Hessian H = XᵀX of a layer's inputs as (I + M)ᵀ D (I + M), where M is strictly lower triangular."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.methods.observers import ActivationStats
from octavo.scheme import Scheme

# The shares of the mean diagonal that are added to the diagonal. They are tried in turn until the factoring succeeds.
DAMPING = 0.01, 0.1, 1.0
# The diagonal is also multiplied by one plus this. Much of the correlation between channels belongs to the subject of
# the calibration text, and error that cancels on that subject adds up on others.
SHRINKAGE = 0.5


@dataclass(frozen=True)
class Factor:
    order: Tensor  # the columns, the most active first (GPTQ's act-order)
    feedback: Tensor  # M, in that order
    extra_damping: bool  # it needed more than the usual damping


class SharedFactor(NamedTuple):
    factor: Factor
    layers: list[str]  # those that read the same input


def shrinkage_for(scheme: Scheme, smoothed: bool) -> float:
    """With weights alone and no smoothing, shrinkage raises the error on the subject and lowers it on no other."""
    return SHRINKAGE if smoothed or not scheme.weight_only else 0


def factor_all(inputs: Sequence[ActivationStats], shrinkage: float) -> list[Factor | None]:
    """None where no damping makes the Hessian positive definite. It waits for the device once for each damping."""
    factors: list[Factor | None] = [None] * len(inputs)
    for damping in DAMPING:
        attempts = {
            index: _attempt(stats, damping, shrinkage) for index, stats in enumerate(inputs) if not factors[index]
        }
        if not attempts:
            break
        succeeded = torch.stack([flag for _, flag in attempts.values()]).tolist()
        for index, success in zip(attempts, succeeded, strict=True):
            factors[index] = attempts[index][0] if success else None
        del attempts  # Failed factors are as large as their Hessians.
    return factors


def _attempt(stats: ActivationStats, damping: float, shrinkage: float) -> tuple[Factor, Tensor]:
    """A factor, and a flag on the device that says whether it is valid."""
    hessian = stats.hessian
    assert hessian is not None
    ascending = hessian.diagonal().argsort(stable=True)
    # Few tokens leave most directions unobserved, and error that is pushed into those does not cancel either.
    shrinkage = min(1.0, shrinkage + (len(hessian) / stats.tokens) ** 2)
    # Indexing both axes at once would make a GPU build two int64 matrices of the Hessian's size.
    damped = hessian.index_select(0, ascending).index_select(1, ascending)
    damped.diagonal().add_(damping * hessian.diagonal().mean()).mul_(1 + shrinkage)
    # The lower Cholesky factor of the reversed matrix is the upper factor of the matrix.
    lower, failed = torch.linalg.cholesky_ex(damped)
    del damped
    valid = (failed == 0) & lower.sum().isfinite()
    feedback = lower.div_(lower.diagonal().clone()).T.flip(0, 1)
    return Factor(ascending.flip(0), feedback, extra_damping=damping != DAMPING[0]), valid
