"""The quantiles of `Forecaster`: a parameterization that cannot cross, and its conformal calibration.

Each quantile is the median plus or minus a sum of non-negative gaps. Gap `i` is the distance from quantile
`i` to its neighbour on the median's side.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
from keras import ops

from keras_tcn_layers.types import BackendTensor

_MAX_QUANTILE_COUNT = 99
# The standard error of a coverage is estimated from this many blocks of consecutive windows.
_BLOCK_COUNT = 20


def validate_quantiles(quantiles: Any) -> tuple[float, ...]:
    """Return `quantiles` as a tuple of increasing probabilities, or raise a `ValueError`."""
    values = list(quantiles) if np.ndim(quantiles) == 1 else []
    has_numbers = 1 <= len(values) <= _MAX_QUANTILE_COUNT and all(isinstance(q, Real) for q in values)
    if not has_numbers or not all(lower < upper for lower, upper in pairwise([0, *values, 1])):
        raise ValueError(
            f"`quantiles` must list 1 to {_MAX_QUANTILE_COUNT} probabilities between 0 and 1, exclusive, in "
            f"increasing order. Received: quantiles={quantiles!r:.80}. For the median and an 80 % interval, "
            "pass quantiles=[0.1, 0.5, 0.9]."
        )
    return tuple(map(float, values))


def get_gap_signs(quantiles: Sequence[float]) -> np.ndarray:
    """Return the `(gaps, quantiles)` matrix that maps the gaps to each quantile's offset from the median.

    >>> get_gap_signs([0.1, 0.5, 0.8, 0.9]).astype(int)
    array([[-1,  0,  0,  0],
           [ 0,  0,  0,  0],
           [ 0,  0,  1,  1],
           [ 0,  0,  0,  1]])
    """
    sides = np.sign(np.subtract(quantiles, 0.5))[:, None]
    return sides * (sides * np.subtract(quantiles, np.array(quantiles)[:, None]) >= 0)


def compute_gaps(logits: BackendTensor, quantiles: Sequence[float]) -> BackendTensor:
    """Return non-negative gaps, which are those of a standard normal distribution if `logits` is zero."""
    offsets = [NormalDist().inv_cdf(quantile) for quantile in quantiles]
    normal_gaps = np.abs(np.linalg.lstsq(get_gap_signs(quantiles).T, offsets)[0])
    x = logits + math.log(math.e - 1)
    # The TFLite converter's form of softplus, `log(1 + exp(x))`, overflows above 88.
    softplus = ops.relu(x) + ops.log(1 + ops.exp(-ops.abs(x)))
    return softplus * ops.convert_to_tensor(normal_gaps, logits.dtype)


def fit_gap_factors(residuals: np.ndarray, gaps: np.ndarray, quantiles: Sequence[float]) -> np.ndarray:
    """Fit a factor for each gap by split conformal prediction, from the median outwards.

    Args:
        residuals: The labels minus the medians, of shape `(windows, horizon, targets)`.
        gaps: The uncalibrated gaps in the same units, of shape `(windows, horizon, targets, quantiles)`.
        quantiles: The probability of each quantile.

    Returns:
        Non-negative factors of shape `(targets, quantiles)`.

    Raises:
        ValueError: If there are too few windows for the outermost quantile.
    """
    window_count, _, target_count = residuals.shape
    coverages = np.maximum(quantiles, np.subtract(1, quantiles))
    min_window_count = math.ceil(round(coverages.max() / (1 - coverages.max()), 6))
    if window_count < min_window_count:
        raise ValueError(
            f"`calibrate_intervals` requires at least {min_window_count:,} windows for "
            f"quantiles={tuple(quantiles)}. Received: {window_count:,} windows. Hold out more data."
        )
    sides = np.sign(np.subtract(quantiles, 0.5))
    factors = np.ones((target_count, len(quantiles)))
    for side in -1, 1:
        # The distance of each label beyond the outermost quantile that has been calibrated on this side.
        excess = side * residuals
        for index in np.flatnonzero(sides == side)[::side]:
            for target in range(target_count):
                factors[target, index] = _fit_gap_factor(
                    excess[:, :, target], gaps[:, :, target, index], coverages[index]
                )
            excess = excess - gaps[..., index] * factors[:, index]
    return factors


def _fit_gap_factor(excess: np.ndarray, gaps: np.ndarray, coverage: float) -> float:
    """Return the factor by which `gaps` covers the fraction `coverage` of `excess`, with a margin.

    Both arrays have shape `(windows, horizon)`. The usual finite-sample correction assumes independent
    windows, but forecast errors come in runs, such as a stormy day. So the margin is at least the standard
    error of the coverage between blocks of consecutive windows.
    """
    is_positive = gaps > 0
    if not is_positive.any():  # A constant target.
        return 1
    scores = np.divide(excess, gaps, out=np.zeros(gaps.shape), where=is_positive)
    is_covered = scores <= np.quantile(scores, coverage)
    block_coverages = [block.mean() for block in np.array_split(is_covered, min(_BLOCK_COUNT, len(scores)))]
    standard_error = np.std(block_coverages) / math.sqrt(max(len(block_coverages) - 1, 1))
    level = min(coverage + max(coverage / len(scores), standard_error), 1)
    return max(float(np.quantile(scores, level, method="inverted_cdf")), 0)
