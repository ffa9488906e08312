"""The uncertainty of a mean over tokens. It is taken between samples, because a sample's tokens are correlated."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def standard_error(samples: Sequence[Tensor]) -> float | None:
    """The cluster-robust standard error of the mean of all values. None if fewer than two samples have any."""
    samples = [sample.double() for sample in samples if len(sample)]
    if (count := len(samples)) < 2:
        return None
    values = torch.cat(samples)
    excess = torch.stack([sample.sum() - values.mean() * len(sample) for sample in samples])
    return float(excess.norm() * math.sqrt(count / (count - 1)) / len(values))


def margin(samples: Sequence[Tensor]) -> float | None:
    """Half the width of a symmetric 95% confidence interval for that mean."""
    error = standard_error(samples)
    return None if error is None else error * t_quantile(sum(len(sample) > 0 for sample in samples) - 1)


def interval(samples: Sequence[Tensor]) -> tuple[float, float] | None:
    """A 95% confidence interval for the mean of a KL divergence. That is skewed, so it is taken on a log scale."""
    half_width, mean = margin(samples), float(torch.cat(list(samples)).mean())
    if half_width is None or not math.isfinite(half_width):
        return None
    factor = math.exp(half_width / mean) if mean > 0 else 1
    return mean / factor, mean * factor


def t_quantile(degrees: int) -> float:
    """The 97.5th percentile of Student's t. The series in 1 / degrees is within 0.1% from 5 degrees of freedom."""
    if degrees < 5:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    return 1.95996 + 2.37227 / degrees + 2.8225 / degrees**2 + 2.55585 / degrees**3
