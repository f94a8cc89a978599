"""Estimates the threshold that normal data exceeds a given number of times.

An alarm with hysteresis fires once per *excursion*: a run of scores above the release threshold whose peak
reaches the threshold. The n-th highest peak of the data is therefore expected to be exceeded n times in new
data of the same length. For fewer than one alarm, the peaks are extrapolated with an exponential tail.
"""

import math

import numpy as np

# The number of peaks from which the tail's decay is estimated.
_TAIL_PEAK_COUNT = 20
# A lower release threshold would keep the alarm active for over 10 % of the normal data. That would meet
# any rate, because an active alarm cannot fire.
_MIN_RELEASE_QUANTILE = 0.9
_MAX_ITERATIONS = 16


def estimate_thresholds(means: np.ndarray, alarm_count: float, is_probability: bool) -> tuple[float, float]:
    """Return the threshold and release threshold at which `alarm_count` alarms are expected.

    Args:
        means: The float32 mean scores of one class, which are higher for faults. NaN separates recordings.
        alarm_count: The allowed number of alarms in as many scores. It must be positive.
        is_probability: Whether the magnitudes are in [0, 1], so that the tail is extrapolated in logits.

    Returns:
        The threshold, and a release threshold about halfway between it and the median.

    >>> means = np.float32([0, 9, 7, 9, 0, 8, 0, 6] + [0] * 100)
    >>> np.round(estimate_thresholds(means, 2, is_probability=False), 3).tolist()
    [8.0, 4.0]
    """
    median, min_release = np.nanquantile(means, [0.5, _MIN_RELEASE_QUANTILE]).astype("float32")
    rank = math.floor(alarm_count) or _TAIL_PEAK_COUNT
    # The release threshold and the peaks depend on each other. Both decrease to a fixed point.
    level = np.nanmax(means)
    for _ in range(_MAX_ITERATIONS):
        release = max((median + level) / 2, min_release, np.nextafter(median, level))
        peaks = _find_peaks(means, release)[:rank]
        previous_level, level = level, peaks[-1] if len(peaks) == rank else release
        if level == previous_level:
            break
    if alarm_count >= 1:
        return _get_next_float(level), float(release)
    threshold = _extrapolate_tail(peaks, level, alarm_count, is_probability)
    threshold = max(threshold, _get_next_float(peaks[0]))
    return threshold, max((float(median) + threshold) / 2, float(release))


def _find_peaks(means: np.ndarray, release: float) -> np.ndarray:
    """Return the maximum of each run of `means` that is at least `release`, in descending order."""
    is_held = means >= release
    starts = np.flatnonzero(np.diff(is_held, prepend=False) & is_held)
    return np.sort(np.fmax.reduceat(means, starts))[::-1]


def _extrapolate_tail(peaks: np.ndarray, level: float, alarm_count: float, is_probability: bool) -> float:
    """Return the value with `alarm_count` < 1 expected exceedances, from the descending `peaks` ≥ `level`."""
    values = np.append(peaks, level).astype("float64")
    # Negated probabilities, for direction="below", are shifted to [0, 1].
    offset = float(is_probability and level < 0)
    if is_probability:
        values = np.clip(values + offset, 1e-30, 1 - 1e-15)
        values = np.log(values / (1 - values))
    mean_excess = values[:-1].mean() - values[-1]
    threshold = values[0] - mean_excess * math.log(alarm_count)
    return float(np.exp(-np.logaddexp(0, -threshold)) - offset if is_probability else threshold)


def _get_next_float(value: float) -> float:
    """Return the smallest float32 above `value`."""
    return float(np.nextafter(np.float32(value), np.float32(np.inf)))
