"""Synthetic model inputs, for use when real data is missing or must stay private."""

import numpy as np

from keras_tcn_layers.tflite.datasets.segments import Recordings
from keras_tcn_layers.tflite.datasets.split import DataSplit
from keras_tcn_layers.tflite.spec.data_spec import DataSpec
from keras_tcn_layers.types import InputKind

_MAX_STEPS = 2**16


def generate_random_split(data_spec: DataSpec) -> DataSplit:
    """Generate random inputs in the model's input units, with valid token ids and padded steps.

    Args:
        data_spec: The inputs and window of the TFLite model.

    Returns:
        A split that uses the same data for calibration, selection and testing.
    """
    series_count, step_count = _choose_batch_shape(data_spec)
    # The series cycle through three masks: no padding, trailing padding, and leading and interior padding.
    steps = np.arange(step_count)
    no_padding = np.zeros(step_count, bool)
    trailing_padding = steps >= step_count - step_count // 5
    leading_and_interior_padding = (steps < step_count // 3) | (steps % 7 == 5)
    is_padded = np.stack([no_padding, trailing_padding, leading_and_interior_padding] * (series_count // 3))

    rng = np.random.default_rng(0)
    arrays = []
    for spec in data_spec.inputs:
        shape = (series_count, step_count, *spec.shape) if spec.has_time_axis else (series_count, *spec.shape)
        scaling = spec.scaling
        if spec.vocabulary_size or (spec.is_integer and scaling.is_identity):
            values = rng.integers(0, spec.vocabulary_size or 2, shape).astype("float64")
        else:
            if spec.kind is InputKind.AUDIO:
                scaled_values = _generate_audio(rng, shape, data_spec.frame_step)
            else:
                scaled_values = rng.normal(size=shape)
            values = (scaled_values - scaling.offset) / np.where(scaling.scale, scaling.scale, 1)
        if spec.has_time_axis and spec.padding is not None:
            values[is_padded] = spec.padding
        arrays.append(values.round() if spec.is_integer else values)
    segments = Recordings.from_batches(data_spec, [arrays]).get_full_segments()
    return DataSplit(
        segments, segments, segments, extremes=None, profile=None, overlaps=False, origin="random inputs"
    )


def _choose_batch_shape(data_spec: DataSpec) -> tuple[int, int]:
    """Return the number of series to generate for `data_spec`, a multiple of 3, and their length."""
    window = data_spec.window or 0
    if data_spec.is_unbounded:
        return 3, data_spec.steady_state_steps
    if data_spec.chunk:
        return 3, window + min(window, 1024) + 16 * data_spec.chunk + 8
    if 48 * data_spec.estimate_cost(window) > _MAX_STEPS:
        return 6, window
    return 48, window


def _generate_audio(rng: np.random.Generator, shape: tuple[int, ...], frame_step: int) -> np.ndarray:
    """Return noise of `shape` whose amplitude and bandwidth change every `4 * frame_step` samples.

    Stationary noise would make all frames nearly equal.
    """
    series_count, step_count = shape[:2]
    steps = np.arange(step_count)
    block_indices = steps // (4 * frame_step)
    blocks_shape = (series_count, block_indices[-1] + 1)
    amplitudes = 10 ** rng.uniform(-3.5, -0.7, blocks_shape)[:, block_indices]
    # Repeating each sample lowers the bandwidth.
    repeat_counts = rng.integers(1, 12, blocks_shape)[:, block_indices]
    noise = rng.normal(size=shape)[np.arange(series_count)[:, None], steps // repeat_counts * repeat_counts]
    return noise * amplitudes.reshape(series_count, step_count, *[1] * (len(shape) - 2))


def generate_rows(recordings: Recordings, input_index: int, row_count: int) -> np.ndarray:
    """Generate rows that share only each channel's mean, standard deviation and typical range with the data.

    Args:
        recordings: The real data.
        input_index: The input to generate rows for.
        row_count: The number of rows.

    Returns:
        A float32 array of shape `(row_count, channels)`.
    """
    spec = recordings.data_spec.inputs[input_index]
    rng = np.random.default_rng(input_index)
    if spec.vocabulary_size:
        return rng.integers(0, spec.vocabulary_size, (row_count, spec.width)).astype("float32")
    sample = recordings.sample_rows(input_index)
    # A common component correlates the channels, as the bands of a spectrum usually are.
    noise = (rng.normal(size=(row_count, spec.width)) + rng.normal(size=(row_count, 1))) / np.sqrt(2)
    rows = sample.mean(0) + sample.std(0) * noise
    # Clipping would reveal the data's exact limits, so tanh compresses the rows into the range.
    low, high = np.quantile(sample, [0.002, 0.998], 0)
    center = (low + high) / 2
    half_range = (high - low) / 2
    rows = center + half_range * np.tanh((rows - center) / np.where(half_range > 0, half_range, 1))
    return (rows.round() if spec.is_integer else rows).astype("float32")
