"""Comparison of the user's data with the training statistics stored in a model's normalization layers."""

import contextlib
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers, ops

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.affine import to_float64
from keras_tcn_layers.graph.keras_graph import KerasGraph, iter_nested_layers
from keras_tcn_layers.layers.augmentation import AugmentationLayer
from keras_tcn_layers.layers.base import BaseResidualLayer
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.conversion.inference_copy import make_observed_copy
from keras_tcn_layers.tflite.datasets.distribution_checks import (
    Moments,
    check_columns,
    check_hidden_activations,
)
from keras_tcn_layers.tflite.datasets.segments import Recordings
from keras_tcn_layers.tflite.spec.data_spec import DataSpec
from keras_tcn_layers.types import BackendTensor

_NOISE_WINDOW_COUNT = 16
# Limits on the batch of real data that the model is called on.
_MAX_WINDOW_COUNT = 256
_MAX_STEPS = 2**16
# The size of the first sample of input rows, and the limit on the larger sample that follows a mismatch.
_SAMPLED_ROW_COUNT = 100_000
_MAX_SAMPLED_VALUES = 2**24
_MIN_CORRELATION = 0.9999


@dataclass(frozen=True)
class _ScaledColumn:
    """A layer's input channel that equals `slope * x + offset`, for `channel` x of input `input_index`."""

    input_index: int
    channel: int
    slope: float
    offset: float


class _CaptureComplete(BaseException):
    """Stops a model call early. Keras would wrap an `Exception` in another error message."""


class StatisticsProbe:
    """Finds the layers that store training statistics, and the input columns that they read.

    Args:
        model: The user's model.
        recordings: The data to compare with those statistics.

    Attributes:
        moments: The stored mean and standard deviation of each `Normalization` and `BatchNormalization`.
        windows: One batch of windows from `recordings`.
        columns: For each of those layers that reads scaled input columns, the column of each channel.
        hidden_layer: The first of those layers if none reads input columns, and otherwise None.
    """

    def __init__(self, model: keras.Model, recordings: Recordings) -> None:
        self._model = model
        self.moments = _collect_moments(model)
        self.windows: Arrays = []
        self.columns: dict[keras.Layer, list[_ScaledColumn]] = {}
        self.hidden_layer: keras.Layer | None = None
        if not self.moments:
            return
        data_spec = recordings.data_spec
        length = data_spec.window or data_spec.steady_state_steps
        window_count = max(2, min(_MAX_WINDOW_COUNT, _MAX_STEPS // data_spec.estimate_cost(length)))
        batches = recordings.get_full_segments().sample_windows(length, window_count).make_batches()
        self.windows = data_spec.select_last_window(
            max(batches, key=lambda batch: len(batch.segments)).arrays
        )
        # Noise identifies the column of each channel even if the real columns are constant or correlated.
        # Integers are exact in float32, so rounding adds no spurious offset to a column with tiny values.
        rng = np.random.default_rng(0)
        noise = [
            x[np.arange(_NOISE_WINDOW_COUNT) % len(x)]
            if spec.vocabulary_size
            else rng.normal(0, 1000, (_NOISE_WINDOW_COUNT, *x.shape[1:])).round()
            for x, spec in zip(self.windows, data_spec.inputs, strict=True)
        ]
        layer_inputs = _capture_layer_inputs(model, list(self.moments), noise)
        for layer, layer_input in layer_inputs.items():
            if columns := _match_columns(layer_input, noise, data_spec):
                self.columns[layer] = columns
        if not self.columns:
            self.hidden_layer = next(iter(layer_inputs), None)

    def observe_rows(self, layer: keras.Layer, windows: Arrays, augment: bool = False) -> np.ndarray:
        """Return the `(rows, channels)` input of `layer` on `windows`. `augment` enables augmentation."""
        [x] = _capture_layer_inputs(self._model, [layer], windows, augment).values()
        return x.reshape(-1, x.shape[-1] if len(self.moments[layer].mean) > 1 else 1)


def check_training_statistics(model: keras.Model, recordings: Recordings, data_name: str) -> None:
    """Check data against the statistics in a model's `Normalization` and `BatchNormalization` layers.

    Args:
        model: The user's model.
        recordings: The data to check.
        data_name: The description of the data in the error message.

    Raises:
        ExportError: If the data's mean or standard deviation is far from that of the training data.
    """
    probe = StatisticsProbe(model, recordings)
    try:
        for layer, columns in probe.columns.items():
            _check_scaled_columns(recordings, columns, probe.moments[layer], data_name)
        if (layer := probe.hidden_layer) is not None:
            rows = probe.observe_rows(layer, probe.windows)
            check_hidden_activations(rows, probe.moments[layer], layer.name, data_name)
    except ExportError:
        # The statistics may be those of augmented data. A rotation spreads gravity over all axes.
        if not (has_augmentation(model) and _matches_after_augmentation(probe)):
            raise


def has_augmentation(model: keras.Model) -> bool:
    """Return whether `model` contains an augmentation layer."""
    return any(isinstance(layer, AugmentationLayer) for layer in iter_nested_layers(model))


def _matches_after_augmentation(probe: StatisticsProbe) -> bool:
    """Return whether the windows of `probe` match its statistics after the model's augmentation layers."""
    try:
        for layer in probe.columns:
            rows = probe.observe_rows(layer, probe.windows, augment=True)
            check_columns(rows, probe.moments[layer], [layer.name] * rows.shape[1], "augmented data")
        if (layer := probe.hidden_layer) is not None:
            rows = probe.observe_rows(layer, probe.windows, augment=True)
            check_hidden_activations(rows, probe.moments[layer], layer.name, "augmented data")
    except ExportError:
        return False
    return True


def _collect_moments(model: keras.Model) -> dict[keras.Layer, Moments]:
    """Return the training statistics of each layer of `model` that stores any."""
    nested_layers = list(iter_nested_layers(model))
    # A TCN folds its batch normalization layers into its kernels, and never calls them.
    folded_layer_ids = {
        id(sublayer)
        for layer in nested_layers
        if isinstance(layer, BaseResidualLayer)
        for sublayer in iter_nested_layers(layer)
    }
    return {
        layer: moments
        for layer in nested_layers
        if id(layer) not in folded_layer_ids and (moments := _read_moments(layer))
    }


def _read_moments(layer: keras.Layer) -> Moments | None:
    """Return the statistics that `layer` stores for its last axis, or None if it has none or is untrained."""
    if isinstance(layer, layers.Normalization) and layer.built and not layer.invert:
        mean = to_float64(layer.mean)
        variance = to_float64(layer.variance)
    elif isinstance(layer, layers.BatchNormalization) and layer.built and layer.axis == -1:
        mean = to_float64(layer.moving_mean)
        variance = to_float64(layer.moving_variance) + layer.epsilon
        if not mean.any():
            return None
    else:
        return None
    has_initial_values = not mean.any() and (variance == 1).all()
    has_other_axes = mean.size != max(mean.shape[-1:], default=1)
    if has_initial_values or has_other_axes:
        return None
    return Moments(mean.ravel(), np.sqrt(variance.ravel()))


def _capture_layer_inputs(
    model: keras.Model, target_layers: list[keras.Layer], arrays: Arrays, augment: bool = False
) -> dict[keras.Layer, np.ndarray]:
    """Call `model` on `arrays`, and return the first input of each of `target_layers`, in call order."""
    layer_inputs: dict[keras.Layer, np.ndarray] = {}

    def record_input(layer: keras.Layer, x: BackendTensor) -> None:
        if layer in target_layers and layer not in layer_inputs:
            layer_inputs[layer] = ops.convert_to_numpy(x).astype("float64")
        if len(layer_inputs) == len(target_layers):
            raise _CaptureComplete

    graph = KerasGraph(model)
    inputs = [ops.convert_to_tensor(x, value.dtype) for x, value in zip(arrays, graph.inputs, strict=True)]
    with contextlib.suppress(_CaptureComplete), keras.StatelessScope():
        make_observed_copy(model, target_layers, record_input, augment).call(graph.pack_inputs(inputs))
    return layer_inputs


def _match_columns(
    layer_input: np.ndarray, model_inputs: Arrays, data_spec: DataSpec
) -> list[_ScaledColumn] | None:
    """Return the column of `model_inputs` that each channel of `layer_input` is an affine function of.

    The result is None unless every channel matches a different column.
    """
    candidates = {
        input_index: x
        for input_index, (x, spec) in enumerate(zip(model_inputs, data_spec.inputs, strict=True))
        if layer_input.shape[:-1] == x.shape[: 1 + spec.has_time_axis]
    }
    if not candidates or not np.isfinite(layer_input).all():
        return None
    channel_count = layer_input.shape[-1]
    layer_rows = layer_input.reshape(-1, channel_count)
    columns: dict[int, _ScaledColumn] = {}
    for input_index, x in candidates.items():
        input_rows = x.reshape(len(layer_rows), -1).astype("float64")
        covariance = (layer_rows - layer_rows.mean(0)).T @ (input_rows - input_rows.mean(0)) / len(layer_rows)
        correlation = covariance / np.maximum(np.outer(layer_rows.std(0), input_rows.std(0)), 1e-30)
        for layer_channel, input_channel in np.argwhere(np.abs(correlation) > _MIN_CORRELATION).tolist():
            slope = covariance[layer_channel, input_channel] / input_rows[:, input_channel].var()
            offset = layer_rows[:, layer_channel].mean() - slope * input_rows[:, input_channel].mean()
            columns[layer_channel] = _ScaledColumn(input_index, input_channel, slope, offset)
    if len({(column.input_index, column.channel) for column in columns.values()}) != channel_count:
        return None
    return [columns[layer_channel] for layer_channel in range(channel_count)]


def _check_scaled_columns(
    recordings: Recordings, columns: list[_ScaledColumn], layer_moments: Moments, data_name: str
) -> None:
    """Check `columns` of `recordings` against `layer_moments`, converted to the units of the input."""
    slopes, offsets = np.array([(column.slope, column.offset) for column in columns]).T
    channel_names = [recordings.describe_channel(column.input_index, column.channel) for column in columns]
    moments = Moments((layer_moments.mean - offsets) / slopes, layer_moments.std / np.abs(slopes))
    input_indices = {column.input_index for column in columns}

    def check_sample(include_padding: bool, max_count: int) -> None:
        samples = {
            index: recordings.sample_rows(index, include_padding, max_count) for index in input_indices
        }
        row_count = min(map(len, samples.values()))
        rows = np.stack([samples[column.input_index][:row_count, column.channel] for column in columns], 1)
        if len(layer_moments.mean) < len(columns):  # The layer stores one mean for all channels.
            check_columns(rows.reshape(-1, 1), moments.get_first_channel(), ["the data"], data_name)
        else:
            check_columns(rows, moments, channel_names, data_name)

    # The data passes if any sample does. A small sample may miss an outlier that the training statistics
    # include, and a layer may have been adapted to windows with their padding.
    attempts = [(False, _SAMPLED_ROW_COUNT)]
    max_row_count = _MAX_SAMPLED_VALUES // len(columns)
    if min(max_row_count, recordings.lengths.sum()) > _SAMPLED_ROW_COUNT:
        attempts.append((False, max_row_count))
    if any(recordings.data_spec.inputs[index].padding is not None for index in input_indices):
        attempts.append((True, _SAMPLED_ROW_COUNT))
    for attempt in attempts[:-1]:
        with contextlib.suppress(ExportError):
            check_sample(*attempt)
            return
    check_sample(*attempts[-1])
