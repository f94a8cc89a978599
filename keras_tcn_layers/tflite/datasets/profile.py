"""A single pass over the data that rejects invalid values and finds each channel's extrema."""

import math
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.datasets.segments import Recordings, Segments

_MAX_EXTREMA = 256
# An extremum is reported as an outlier if its `excess` is above this.
_MAX_UNREPORTED_EXCESS = 2
# A relative range of a few float32 steps is rounding error in a constant.
_FLOAT32_RESOLUTION = 2**-22


@dataclass(frozen=True)
class Extremum:
    """The maximum or minimum of one channel.

    Attributes:
        value: The extreme value.
        excess: The distance of `value` from the channel's typical range, divided by that range's width.
        input_index: The input that contains the value.
        row: The value's row in `Recordings.get_rows(input_index)`.
        channel: The value's channel.
    """

    value: float
    excess: float
    input_index: int
    row: int
    channel: int


class DataProfile:
    """The typical range and the extrema of each channel of the data.

    The typical range lies between the quantiles 0.002 and 0.998, or less extreme ones for a small sample.

    Args:
        recordings: The data to profile.

    Attributes:
        extrema: Up to `_MAX_EXTREMA` extrema of all channels, by descending `excess`.

    Raises:
        ExportError: If the data contains NaN, infinity or an invalid token id.
    """

    def __init__(self, recordings: Recordings) -> None:
        self._recordings = recordings
        self._data_spec = recordings.data_spec
        # By input index, the lower and upper bounds as a `(2, channels)` array.
        self._typical_ranges: dict[int, np.ndarray] = {}
        extrema = []
        for input_index in range(len(recordings.arrays)):
            if input_index not in recordings.derived_indices:
                extrema += self._scan_input(input_index)
        self.extrema = sorted(extrema, key=lambda extremum: -extremum.excess)[:_MAX_EXTREMA]

    def get_extremum_segments(self, recordings: Recordings, call_count: int) -> Segments:
        """Return segments in which each extremum moves through the model's window.

        Args:
            recordings: The profiled data, with the `data_spec` of the TFLite model to run.
            call_count: The approximate number of model calls that the segments may require.

        Returns:
            One segment per extremum for a stream, or several windows per extremum for a window model.
        """
        data_spec = recordings.data_spec
        usable_indices = recordings.get_full_segments().recording_indices
        unique_locations = dict.fromkeys(
            recordings.locate_row(extremum.input_index, extremum.row) for extremum in self.extrema
        )
        usable_locations = [(index, step) for index, step in unique_locations if index in usable_indices]
        locations = np.array(usable_locations or [(usable_indices[0], 0)])
        # `positions` are the steps within a segment at which the extremum appears.
        if data_spec.chunk:
            # An unbounded stream has no window, so its receptive field determines the context.
            left_context = data_spec.window - 1 if data_spec.window else data_spec.receptive_field
            length = left_context + (data_spec.window or data_spec.receptive_field) + data_spec.chunk
            locations = locations[: max(2, call_count * data_spec.chunk // length)]
            positions = np.array([left_context])
        else:
            length = data_spec.window or 1
            position_count = min(call_count // len(locations), length // data_spec.frame_step)
            positions = _sample_positions(length, position_count)
        recording_indices = locations[:, 0].repeat(len(positions))
        recording_lengths = recordings.lengths[recording_indices]
        lengths = np.minimum(recording_lengths, length)
        starts = np.clip((locations[:, 1:] - positions).ravel(), 0, recording_lengths - lengths)
        return Segments(recordings, *np.unique(np.stack([recording_indices, starts, lengths]), axis=1))

    def find_outlier_steps(self, arrays: Arrays) -> np.ndarray:
        """Find the steps at which a channel is outside its typical range by more than that range's width.

        Args:
            arrays: A batch of series, with one array per input. Padding values are ignored.

        Returns:
            A boolean array of shape `(series, steps)`.
        """
        is_outlier_step = np.zeros((len(arrays[0]), self._data_spec.count_steps(arrays)), bool)
        for input_index, (low, high) in self._typical_ranges.items():
            spec = self._data_spec.inputs[input_index]
            x = arrays[input_index].reshape(len(is_outlier_step), -1, spec.width)
            margin = np.maximum(high - low, _FLOAT32_RESOLUTION * np.abs(high))
            is_outlier = (x < low - margin) | (x > high + margin)
            is_outlier_step |= (is_outlier & (x != spec.padding)).any(-1)
        return is_outlier_step

    def describe_outlier(self) -> str | None:
        """Return the value and location of the largest outlier for a message, or None if there is none."""
        if not self.extrema or self.extrema[0].excess <= _MAX_UNREPORTED_EXCESS:
            return None
        outlier = self.extrema[0]
        low, high = self._typical_ranges[outlier.input_index][:, outlier.channel]
        location = self._recordings.describe_location(outlier.input_index, outlier.row, outlier.channel)
        return f"{outlier.value:g} at {location}, whose typical range is {low:.4g} to {high:.4g}"

    def _scan_input(self, input_index: int) -> list[Extremum]:
        """Validate input `input_index`, store its typical range, and return its extrema."""
        spec = self._data_spec.inputs[input_index]
        rows = self._recordings.get_rows(input_index)
        # `argmax` and `argmin` return the first NaN, so validating the extrema validates all values.
        locations = [
            (int(row), channel)
            for extremum_rows in (rows.argmax(0), rows.argmin(0))
            for channel, row in enumerate(extremum_rows)
        ]
        for row, channel in locations:
            self._validate_value(input_index, row, channel)
        if spec.vocabulary_size:
            return []

        sample = self._recordings.sample_rows(input_index)
        tail_fraction = min(max(0.002, 2 / len(sample)), 0.1)
        typical_range = np.quantile(sample, [tail_fraction, 1 - tail_fraction], 0)
        self._typical_ranges[input_index] = typical_range
        extrema = []
        for row, channel in locations:
            value = float(rows[row, channel])
            low, high = typical_range[:, channel]
            if value == spec.padding:
                excess = 0.0
            elif high - low > _FLOAT32_RESOLUTION * abs(high):
                excess = max(value - high, low - value) / (high - low)
            else:
                # In a nearly constant channel, other values are events, not outliers.
                excess = 1.0
            extrema.append(Extremum(value, excess, input_index, row, channel))
        return extrema

    def _validate_value(self, input_index: int, row: int, channel: int) -> None:
        """Reject the value at `row` and `channel` if it is not finite in float32, or an invalid token id."""
        spec = self._data_spec.inputs[input_index]
        value = float(self._recordings.get_rows(input_index)[row, channel])
        if math.isnan(value) or abs(value) > float(np.finfo("float32").max):
            location = self._recordings.describe_location(input_index, row, channel)
            raise ExportError(
                f"The data contains NaN or infinity at {location}. Drop or impute such samples."
            )
        if spec.vocabulary_size and spec.dtype.kind == "i" and not 0 <= value < spec.vocabulary_size:
            location = self._recordings.describe_location(input_index, row, channel)
            raise ExportError(
                f"The data must contain token ids from 0 to {spec.vocabulary_size - 1}. "
                f"Received: {value:g} at {location}."
            )


def _sample_positions(window: int, position_count: int) -> np.ndarray:
    """Return `position_count` steps of `window`, and at least 4, sampled more densely near its end.

    Half of the ages are spaced geometrically and half linearly, so steps may repeat. If `window` has too few
    steps, all are returned.

    >>> _sample_positions(100, 6).tolist()
    [99, 90, 0, 99, 50, 0]
    """
    position_count = max(position_count, 4)
    if position_count >= window:
        return np.arange(window)
    geometric_ages = np.geomspace(1, window, position_count // 2)
    linear_ages = np.linspace(1, window, (position_count + 1) // 2)
    return window - np.concatenate([geometric_ages, linear_ages]).astype(int)
