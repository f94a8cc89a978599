"""Checks that data matches a model's training distribution, and is sufficient for calibration."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.datasets.segments import Recordings

SKIP_CHECK_HINT = "If the data is correct, pass check_data=False (--no-check-data)."
# These limits are in training standard deviations. Ordinary drift shifts a mean by two or three, and a wrong
# unit changes a standard deviation about tenfold.
_MAX_MEAN_SHIFT = 4
_MAX_STD_RATIO = 5
_MIN_STD_RATIO = 1 / 6
# The stricter lower limit, which applies if more than three quarters of the channels are below it.
_MIN_MAJORITY_STD_RATIO = 1 / 4
_MAX_SWAP_CANDIDATES = 64
_MIN_STATIC_ROWS = 16


@dataclass(frozen=True)
class Moments:
    """Per-channel statistics.

    Attributes:
        mean: The mean of each channel.
        std: The standard deviation of each channel.
    """

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Moments:
        """Return the moments of `rows`, which has shape `(rows, channels)`."""
        return cls(rows.mean(0), rows.std(0))

    def get_first_channel(self) -> Moments:
        """Return the moments of channel 0 only."""
        return Moments(self.mean[:1], self.std[:1])

    def describe_channel(self, channel: int) -> str:
        """Return the mean and standard deviation of `channel` as text for an error message."""
        return f"mean {self.mean[channel]:.4g} and standard deviation {self.std[channel]:.4g}"


def check_columns(
    rows: np.ndarray, training_moments: Moments, channel_names: Sequence[str], data_name: str
) -> None:
    """Check that input columns have the same units and order as the training data.

    Args:
        rows: The data, with shape `(rows, channels)`.
        training_moments: The moments of the training data, in the units of the model's input.
        channel_names: The description of each channel in the error message.
        data_name: The description of the data in the error message.

    Raises:
        ExportError: If the moments of `rows` are far from `training_moments`.
    """
    # Clipping keeps an outlier from looking like a wrong unit. A channel that varies only in rare events
    # is constant after clipping, so it keeps its unclipped standard deviation.
    clipped = _compute_clipped_moments(rows)
    unclipped_std = rows.std(0)
    moments = Moments(clipped.mean, np.where(clipped.std > 0, clipped.std, unclipped_std))
    mismatch = _find_mismatch(moments, unclipped_std, training_moments, channel_names)
    if mismatch:
        channel, hint = mismatch
        raise ExportError(
            f"In {data_name}, {channel_names[channel]} has {moments.describe_channel(channel)}, but the "
            f"model was trained on {training_moments.describe_channel(channel)}. {hint} {SKIP_CHECK_HINT}"
        )


def _compute_clipped_moments(rows: np.ndarray) -> Moments:
    """Return the moments of `rows`, with 0.5 % of each channel's values clipped at either end."""
    return Moments.from_rows(np.clip(rows, *np.quantile(rows, [0.005, 0.995], 0)))


def _find_mismatch(
    moments: Moments, unclipped_std: np.ndarray, training_moments: Moments, channel_names: Sequence[str]
) -> tuple[int, str] | None:
    """Compare `moments` with `training_moments`.

    Returns:
        The channel with the clearest mismatch and a hint at the likely cause, or None if they match.
    """
    training_mean = training_moments.mean
    is_variable = training_moments.std > 1e-6 * np.abs(training_mean) + 1e-12
    scale = np.where(is_variable, training_moments.std, 1e-3 * np.abs(training_mean) + 1e-6)
    # `distances[i, j]` is the distance between column `i` of the data and channel `j` of the training data.
    mean_distances = np.abs(moments.mean[:, None] - training_mean) / scale
    std_distances = np.abs(np.log(np.maximum(moments.std[:, None] / scale, 1e-3)))
    distances = mean_distances + 1.5 * std_distances * is_variable
    channel_distances = distances.diagonal()
    worst_channel = int(channel_distances.argmax())

    if not unclipped_std.any():
        return worst_channel, "The data is constant. Pass real recordings."

    is_standardized = (np.abs(moments.mean) < 0.15).all() and (np.abs(unclipped_std - 1) < 0.1).all()
    if is_standardized and channel_distances[worst_channel] > 1.5:
        return worst_channel, (
            "The data appears to be standardized already. The model normalizes its input, so pass raw values."
        )

    swap_candidates = np.flatnonzero(channel_distances > 1)[:_MAX_SWAP_CANDIDATES].tolist()
    for i, j in itertools.combinations(swap_candidates, 2):
        swapped_distance = max(distances[i, j], distances[j, i])
        if swapped_distance < min(0.75, 0.3 * min(channel_distances[i], channel_distances[j])):
            return i, f"It appears to be swapped with {channel_names[j]}. Pass the columns in training order."

    is_shifted = mean_distances.diagonal() > _MAX_MEAN_SHIFT
    is_out_of_range = is_shifted | (is_variable & (moments.std > _MAX_STD_RATIO * scale))
    if is_out_of_range.any():
        channel = int(np.where(is_out_of_range, channel_distances, -1).argmax())
        return channel, "Check its units and the column order."

    # A low variance is valid for a flag that stays off, or for a slow signal with a large mean, such as a
    # pressure. The means have passed the check above.
    std_ratios = np.where(is_variable, unclipped_std / scale, 1)
    is_exempt = (unclipped_std == 0) | (np.abs(training_mean) > _MAX_MEAN_SHIFT * scale)
    has_low_std = (std_ratios < _MIN_STD_RATIO) & ~is_exempt
    if has_low_std.any():
        channel = int(np.where(has_low_std, std_ratios, np.inf).argmin())
    elif np.mean(std_ratios < _MIN_MAJORITY_STD_RATIO) > 0.75:
        channel = int(std_ratios.argmin())
    else:
        return None
    return channel, (
        "Either its units differ, or the training data had outliers, or the data covers only part of the "
        "training distribution. Check the units, and add recordings of every class and condition."
    )


def check_hidden_activations(
    rows: np.ndarray, training_moments: Moments, layer_name: str, data_name: str
) -> None:
    """Check that the input of a hidden layer is distributed as in training.

    Each hidden channel mixes the input columns, so the check uses the median over the channels.

    Args:
        rows: The layer's input, with shape `(rows, channels)`.
        training_moments: The moments that the layer stored in training.
        layer_name: The name of the layer.
        data_name: The description of the data in the error message.

    Raises:
        ExportError: If the moments of most channels are far from `training_moments`.
    """
    scale = np.maximum(training_moments.std, 1e-12)

    def is_mismatch(moments: Moments) -> bool:
        mean_shift = np.median(np.abs(moments.mean - training_moments.mean) / scale)
        std_ratio = np.median(moments.std / scale)
        return bool(mean_shift > _MAX_MEAN_SHIFT or not _MIN_STD_RATIO < std_ratio < _MAX_STD_RATIO)

    # The training statistics may or may not include outliers, so a match either way passes.
    moments = Moments.from_rows(rows)
    if is_mismatch(moments) and is_mismatch(_compute_clipped_moments(rows)):
        median_channel = int(np.argsort(moments.std / scale)[len(scale) // 2])
        raise ExportError(
            f"On {data_name}, channel {median_channel} of the input of '{layer_name}' has "
            f"{moments.describe_channel(median_channel)}, but the model was trained on "
            f"{training_moments.describe_channel(median_channel)}. Most channels differ as much. Check the "
            "units and order of the columns, and that the data covers every class and condition. "
            f"{SKIP_CHECK_HINT}"
        )


def check_static_inputs(recordings: Recordings) -> None:
    """Check that each input without a time axis has enough rows to calibrate its range.

    Such an input has only one row per recording. Token ids and binary flags are exempt.

    Args:
        recordings: The calibration data.

    Raises:
        ExportError: If an input has fewer than `_MIN_STATIC_ROWS` rows.
    """
    for input_index, spec in enumerate(recordings.data_spec.inputs):
        if spec.has_time_axis or spec.vocabulary_size:
            continue
        rows = recordings.get_rows(input_index)
        is_binary = np.isin(rows, (0, 1)).all() and rows.any(0).all()
        if not is_binary and len(rows) < _MIN_STATIC_ROWS:
            raise ExportError(
                f"`calibration` has only {len(rows)} rows of input '{spec.name}', too few to estimate its "
                f"range, and an integer model clips values outside that range. Pass at least "
                f"{_MIN_STATIC_ROWS} recordings or windows with different values of it. {SKIP_CHECK_HINT}"
            )
