"""The per-feature statistics with which `Forecaster` normalizes its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.windows.recordings import Recording

# Recordings whose differences vary in scale by more than this factor are normalized separately.
_MAX_SHARED_SCALE_RATIO = 10
# If a feature is constant within recordings, this fraction of its values on each side counts as glitches.
_GLITCH_FRACTION = 0.01
_MIN_RESOLVED_ULPS = 2


@dataclass(frozen=True)
class DifferenceScales:
    """The root mean square of the differences between consecutive steps.

    Attributes:
        shared: `(features,)`. The value over all recordings, or its maximum if `ratios` is below 1.
        by_recording: `(recordings, features)`. Zero if the recording is constant or has no window.
        ratios: `(features,)`. The ratio of the smallest to the largest positive entry of `by_recording`.
            It is 1 if they are similar, and for all features if those of the targets are similar.
    """

    shared: np.ndarray
    by_recording: np.ndarray
    ratios: np.ndarray


@dataclass(frozen=True)
class LevelStatistics:
    """The distribution of each feature's values. The field names are those of the weights of `Forecaster`.

    Attributes:
        level_mean: `(features,)`. The mean.
        level_scale: `(features,)`. The reciprocal of the standard deviation, or zero for a constant.
        level_range: `(2, features)`. The minimum and the maximum.
    """

    level_mean: np.ndarray
    level_scale: np.ndarray
    level_range: np.ndarray


def get_runs(recording: Recording) -> list[np.ndarray]:
    """Return the values of each run of steps in `recording` that has no missing value and no time gap."""
    return [recording.values[start:stop] for start, stop in recording.find_segments()]


def compute_difference_scales(
    recordings: Sequence[Recording], has_windows: np.ndarray, targets: Sequence[int]
) -> DifferenceScales:
    """Compute the scale of each feature's differences.

    Args:
        recordings: The training recordings.
        has_windows: For each recording, whether it contains a training window.
        targets: The indices of the features to forecast.

    Returns:
        The scales.
    """
    squared_sums = np.zeros((len(recordings), recordings[0].values.shape[1]))
    magnitudes = np.zeros_like(squared_sums)
    counts = np.zeros(len(recordings))
    for index, recording in enumerate(recordings):
        for run in get_runs(recording):
            squared_sums[index] += (np.diff(run, axis=0) ** 2).sum(0)
            magnitudes[index] = np.maximum(magnitudes[index], np.abs(run).max(0))
            counts[index] += len(run) - 1
    by_recording = np.sqrt(squared_sums / np.maximum(counts, 1)[:, None]) * has_windows[:, None]
    by_recording[by_recording < np.spacing(magnitudes.astype("float32"))] = 0
    ratios = np.array([_compute_scale_ratio(scales) for scales in by_recording.T])
    if (ratios[list(targets)] == 1).all():
        ratios[:] = 1
    shared = np.where(ratios < 1, by_recording.max(0), np.sqrt(squared_sums.sum(0) / counts.sum()))
    return DifferenceScales(shared, by_recording, ratios)


def compute_level_statistics(recordings: Sequence[Recording], is_constant: np.ndarray) -> LevelStatistics:
    """Compute the mean, the standard deviation and the range of each feature.

    Args:
        recordings: The training recordings. Missing values are ignored.
        is_constant: For each feature, whether it is constant within every recording, except for rounding
            error and isolated changes. It may still differ between recordings, as a static covariate does.

    Returns:
        The statistics.
    """
    values = np.concatenate([recording.values for recording in recordings])
    level_range = np.stack([np.nanmin(values, 0), np.nanmax(values, 0)])
    if is_constant.any():
        # The medians keep a value that only one of many recordings has.
        medians = [np.nanmedian(recording.values[:, is_constant], 0) for recording in recordings]
        tails = np.nanquantile(values[:, is_constant], [_GLITCH_FRACTION, 1 - _GLITCH_FRACTION], 0)
        typical_values = np.vstack([*medians, tails])
        level_range[:, is_constant] = np.nanmin(typical_values, 0), np.nanmax(typical_values, 0)
    values = np.clip(values, *level_range)
    resolutions = _MIN_RESOLVED_ULPS * np.spacing(np.abs(level_range).max(0).astype("float32"))
    std = np.where(np.ptp(level_range, 0) > resolutions, np.nanstd(values, 0), np.inf)
    return LevelStatistics(np.nanmean(values, 0), 1 / std, level_range)


def _compute_scale_ratio(scales: np.ndarray) -> float:
    """Return the ratio of the smallest positive to the largest of `scales`, or 1 if they are similar."""
    ratio = scales[scales > 0].min() / scales.max() if scales.any() else 1.0
    return float(ratio) if ratio * _MAX_SHARED_SCALE_RATIO < 1 else 1.0
