"""Checks of the recordings passed to `Forecaster.adapt`: float32 resolution and missing values."""

import re
from collections.abc import Sequence

import numpy as np

from keras_tcn_layers.windows.recordings import Recording

# Changes of fewer ULPs than this are dominated by rounding error.
_MIN_RESOLVED_ULPS = 2
_MAX_EXACT_INTEGER = 2**24
# A feature with at most this many changes, in at most this fraction of the rows, is treated as constant:
# neither its scale nor its effect on the targets can be estimated.
_MAX_ISOLATED_CHANGES = 4
_MAX_ISOLATED_FRACTION = 0.01

# Sentinels are among this many lowest and highest distinct values.
_TAIL_VALUE_COUNT = 3
# Distance from the other values, in multiples of their range.
_MIN_OUTLIER_DISTANCE = 10
_MIN_KNOWN_SENTINEL_DISTANCE = 0.25
# An exact zero is often a valid "off" state, so it counts as an outlier only if it is much rarer.
_MAX_OUTLIER_FRACTION = 0.1
_MAX_ZERO_FRACTION = 0.005
# Outliers that increase the root mean square of the differences by less than this factor are accepted.
_MIN_RMS_INFLATION = 1.5
# The range of a shorter recording is unreliable, so all such recordings are searched together.
_MIN_SEARCH_LENGTH = 200
_INTEGER_LIMITS = (-(2**31), -(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)


def describe_feature(index: int, feature_names: Sequence[str] | None) -> str:
    """Return the name of feature `index` for an error message, from `feature_names` if available."""
    return f"column {feature_names[index]!r}" if feature_names else f"feature {index}"


def check_features_present(recordings: Sequence[Recording], feature_names: Sequence[str] | None) -> None:
    """Raise a `ValueError` if a feature is missing from an entire recording, or no step is complete."""
    for recording in recordings:
        is_absent = np.isnan(recording.values).all(0)
        if is_absent.any() and len(recording.values):
            raise ValueError(
                f"{_capitalize_text(recording.origin)} has only NaN for "
                f"{describe_feature(int(is_absent.argmax()), feature_names)}. Fill in that feature, or omit "
                "it or the recording."
            )
    if not any(recording.find_segments() for recording in recordings):
        raise ValueError("The recordings have no step without a missing value. Fill in the missing values.")


def _capitalize_text(text: str) -> str:
    return text[:1].upper() + text[1:]


def find_constant_features(
    runs: Sequence[np.ndarray], feature_names: Sequence[str] | None, dtype: str
) -> np.ndarray:
    """Find the features that are constant, except for rounding error and isolated changes.

    Args:
        runs: Arrays of shape `(steps, features)`, without missing values.
        feature_names: The column names for the error message, or None.
        dtype: The floating-point dtype in which the layer computes differences.

    Returns:
        A boolean array of shape `(features,)`.

    Raises:
        ValueError: If a feature drifts in increments that the layer's `dtype` cannot resolve.
    """
    lengths = np.array([len(run) for run in runs])
    is_constant = []
    for index in range(runs[0].shape[1]):
        values = np.concatenate([run[:, index] for run in runs])
        is_constant.append(_is_constant(values, lengths, describe_feature(index, feature_names), dtype))
    return np.array(is_constant)


def _is_constant(values: np.ndarray, lengths: np.ndarray, description: str, dtype: str) -> bool:
    """Return whether `values`, one feature of concatenated runs of `lengths`, is constant."""
    offsets = np.cumsum(lengths) - lengths
    magnitudes = np.abs(values)
    ulps = np.spacing(magnitudes.astype(dtype)).astype("float64")
    are_exact_integers = magnitudes.max() <= _MAX_EXACT_INTEGER and np.array_equal(values, values.round())
    resolutions = np.minimum(_MIN_RESOLVED_ULPS * ulps, 1 if are_exact_integers else np.inf)
    if not are_exact_integers:
        deviations = values - np.repeat(np.add.reduceat(values, offsets) / lengths, lengths)
        if np.mean(deviations**2) <= np.mean(resolutions**2):
            return True

    changes = np.diff(values, prepend=values[0])
    changes[offsets] = 0
    is_resolved = np.abs(changes) >= resolutions
    unresolved_changes = np.where(is_resolved, 0, changes)
    # The largest changes are excluded, so that a counter's reset does not hide its increments.
    resolved_distance = np.sort(np.abs(changes[is_resolved]))[:-_MAX_ISOLATED_CHANGES].sum()
    has_drift = np.ptp(np.cumsum(unresolved_changes / resolutions)) > _MAX_ISOLATED_CHANGES
    if has_drift and np.abs(unresolved_changes).sum() > resolved_distance:
        row = int(np.abs(unresolved_changes).argmax())
        raise ValueError(
            f"{dtype} cannot resolve the differences of {description}: near {values[row]:.6g} its resolution "
            f"is {ulps[row]:.3g}, and the mean change per step is {np.abs(unresolved_changes).mean():.3g}. "
            "Subtract a fixed offset in float64, or use the increments, both for training and for inference."
        )
    return bool(is_resolved.sum() <= min(_MAX_ISOLATED_CHANGES, _MAX_ISOLATED_FRACTION * len(values)))


def check_sentinels(recordings: Sequence[Recording], feature_names: Sequence[str] | None) -> None:
    """Check for missing-value sentinels, such as -9999, that are far from a feature's other values.

    Args:
        recordings: The recordings. Steps that contain NaN are ignored.
        feature_names: The column names for the error message, or None.

    Raises:
        ValueError: If there is a sentinel. The message contains its recording, first row and feature.
    """
    complete_rows = [np.flatnonzero(~np.isnan(recording.values).any(1)) for recording in recordings]
    lengths = np.array([len(rows) for rows in complete_rows])
    is_long = lengths >= _MIN_SEARCH_LENGTH
    groups = [*np.flatnonzero(is_long)[:, None], np.flatnonzero(~is_long & (lengths > 0))]
    for group in filter(len, groups):
        offsets = np.cumsum(lengths[group]) - lengths[group]
        group_values = np.concatenate([recordings[i].values[complete_rows[i]] for i in group.tolist()])
        for index, values in enumerate(group_values.T):
            is_sentinel = _find_sentinels(values, offsets)
            if not is_sentinel.any():
                continue
            row = int(is_sentinel.argmax())
            valid_values = values[~is_sentinel]
            group_index = np.searchsorted(offsets, row, "right") - 1
            recording_index = int(group[group_index])
            origin = _capitalize_text(recordings[recording_index].origin)
            raise ValueError(
                f"{origin} has the outlier {values[row]:.7g} at row "
                f"{complete_rows[recording_index][row - offsets[group_index]]}, "
                f"{describe_feature(index, feature_names)}, whose other values range from "
                f"{valid_values.min():.6g} to {valid_values.max():.6g}. Rows with outliers: "
                f"{is_sentinel.sum():,}. They would dominate the fit. If they mark missing data, replace "
                "them with NaN; if they are valid, pass `allow_outliers=True`."
            )


def _find_sentinels(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the sentinel mask of `values`, one feature of recordings that start at `offsets`."""
    distinct_values, counts = np.unique(values, return_counts=True)
    tail_indices = np.arange(len(distinct_values))
    inner_values = distinct_values[_TAIL_VALUE_COUNT:-_TAIL_VALUE_COUNT]
    tail_indices = np.union1d(tail_indices[:_TAIL_VALUE_COUNT], tail_indices[-_TAIL_VALUE_COUNT:])
    known_values = [value for value in distinct_values[tail_indices] if _is_known_sentinel(value)]
    other_values = np.setdiff1d(distinct_values, known_values, assume_unique=True)

    sentinels = []
    for value, count in zip(distinct_values[tail_indices], counts[tail_indices], strict=True):
        if value in known_values and len(other_values):
            is_sentinel = _is_outside(value, other_values, _MIN_KNOWN_SENTINEL_DISTANCE)
        else:
            is_rare = count <= len(values) * (_MAX_OUTLIER_FRACTION if value else _MAX_ZERO_FRACTION)
            has_range = len(inner_values) > 2 * _TAIL_VALUE_COUNT
            is_sentinel = is_rare and has_range and _is_outside(value, inner_values, _MIN_OUTLIER_DISTANCE)
        if is_sentinel:
            sentinels.append(value)

    mask = np.isin(values, sentinels)
    squared_changes = np.diff(values) ** 2
    squared_changes[offsets[1:] - 1] = 0
    is_harmful = (
        squared_changes.sum() > _MIN_RMS_INFLATION**2 * squared_changes[~(mask[1:] | mask[:-1])].sum()
    )
    return mask & is_harmful


def _is_outside(value: float, sorted_values: np.ndarray, range_multiple: float) -> bool:
    """Return whether `value` is outside `sorted_values` by more than `range_multiple` times their range."""
    low = sorted_values[0]
    high = sorted_values[-1]
    return bool(max(low - value, value - high) > range_multiple * (high - low))


def _is_known_sentinel(value: float) -> bool:
    """Return whether `value` is a conventional missing-value code: all nines, or an integer type's limit."""
    has_only_nines = bool(re.fullmatch(r"-?9+(\.9+)?", f"{value:.7g}")) and not -99 < value < 999
    return has_only_nines or value in _INTEGER_LIMITS
