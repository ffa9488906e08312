"""Fitting smoothing scales to the error that rounding will cause in a layer's output.

Rounding adds noise in proportion to a token's largest activation, and to a row's largest weight. With each largest
value taken as a fourth-power norm, the squared error for scales s is at most

    sqrt(Σ x⁴/s⁴) · Σ w² s²  +  sqrt(Σ w⁴ s⁴) · Σ x²/s²

where the sums run over the input channels. The first term is the activations' noise, and the second the weights'. Both
are convex in log s. They depend only on x/s and w·s, so it does not matter how a model came to split its scales.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# These bring the error within 0.2% of its minimum.
STEPS = 6
# A channel that was inactive on the calibration text may be active on other text. So none counts as more than this
# many times smaller than the median channel.
MAX_QUIETNESS = 16.0
# Only a column of zeros reaches this ratio to the median. It keeps every scale finite.
MAX_RATIO = 2.0**20


class Noise(NamedTuple):
    """How much each term of the error counts."""

    activations: float
    weights: float


def weight_moments(weights: Iterable[Tensor], fourth_powers: Tensor) -> Tensor:
    """[2, K]: each column's w² and w⁴, summed over all rows. `fourth_powers` is the activations' x⁴.

    The sum of the rows' squared peaks is bounded through Cauchy-Schwarz, which is tight where each row's w⁴ is divided
    by its squared peak. That peak is estimated with the scales that would make all activations equal.
    """
    moments = fourth_powers.new_zeros(2, len(fourth_powers))
    total = fourth_powers.new_zeros(())
    for weight in weights:
        for rows in weight.split(256):
            powers = rows.square()
            moments[0] += powers.sum(0)
            peaks = (powers.square_() @ fourth_powers).sqrt_().clamp_min_(1e-18)
            moments[1] += peaks.reciprocal() @ powers
            total += peaks.sum()
    moments[1] *= total
    return moments


def fit(activations: Tensor, weights: Tensor, noise: Noise) -> Tensor:
    """The scales, with a median of 1, from [2, K] second and fourth moments of the activations and of the weights."""
    (x2, x4), (w2, w4) = activations.double(), weights.double()
    # From here on, each channel is in the units in which its weight column has a norm of 1.
    w2 = w2.clamp_min(typical(w2) / MAX_RATIO**2)
    x2, x4, w4 = _floored(x2 * w2, 2), _floored(x4 * w2**2, 4), _floored(w4 / w2**2, 4)
    squares = (x4 / x4.median()) ** (1 / 3)
    for _ in range(STEPS):
        x_energy, x_peak, w_peak = x2 / squares, x4 / squares**2, w4 * squares**2
        from_x = noise.activations * x_peak.sum().sqrt() * squares.sum()
        from_w = noise.weights * w_peak.sum().sqrt() * x_energy.sum()
        # The parts of the gradient that ask for a larger scale and for a smaller one are equal at the optimum.
        larger = from_x * _shares(x_peak) + from_w * _shares(x_energy)
        smaller = from_x * _shares(squares) + from_w * _shares(w_peak)
        squares = squares * (larger / smaller) ** (1 / 3)
    scales = (squares / w2).sqrt()
    return (scales / scales.median()).clamp(1 / MAX_RATIO, MAX_RATIO).float()


def typical(sizes: Tensor) -> Tensor:
    """The median of those that are not 0, or 1 if all are. Behind a ReLU, most may be."""
    # Without an axis, a GPU would stop to count the NaNs.
    return sizes.where(sizes > 0, torch.nan).nanmedian(0).values.nan_to_num(1)


def _floored(moments: Tensor, power: int) -> Tensor:
    return moments.clamp_min(typical(moments) / MAX_QUIETNESS**power)


def _shares(values: Tensor) -> Tensor:
    return values / values.sum()
