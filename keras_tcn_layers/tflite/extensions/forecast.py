"""Export of models that contain a `Forecaster`.

The extension matches table columns to those that the layer was adapted on, and derives labels from the
future steps of the recordings. It rejects data in other units, and a model whose error is much larger than
that of its linear path.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import override

import numpy as np
from keras import ops

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.forecast_outputs import (
    ForecastOutput,
    compute_median,
    find_forecast_outputs,
    find_input_forecasters,
)
from keras_tcn_layers.graph.keras_graph import KerasGraph, iter_nested_layers
from keras_tcn_layers.layers.forecaster import Forecaster
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.datasets.columns import order_columns
from keras_tcn_layers.tflite.datasets.distribution_checks import SKIP_CHECK_HINT
from keras_tcn_layers.tflite.datasets.labels import Labels
from keras_tcn_layers.tflite.datasets.loader import LabelledData
from keras_tcn_layers.tflite.datasets.segments import Recordings, sample_indices
from keras_tcn_layers.tflite.extensions.base import Extension
from keras_tcn_layers.tflite.spec.data_spec import DataSpec
from keras_tcn_layers.tflite.spec.metadata import ForecastEntry, UserMetadata
from keras_tcn_layers.tflite.spec.signature import OutputSpec, Signature
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet
from keras_tcn_layers.tflite.verification.metrics import get_loss_metric

# The maximum ratio between the RMS step-to-step differences of the data and the adapted ones. Differences
# vary more between seasons than levels do, but a wrong unit causes a still larger ratio.
_MAX_UNIT_RATIO = 8
_MAX_DIFFERENCE_COUNT = 100_000
# Overfitting raises the root mean square error by tens of percent, and wrong labels severalfold.
_MAX_RMSE_RATIO = 2
_MIN_WINDOW_COUNT = 16
_MAX_WINDOW_COUNT = 256
# The approximate limit on the forecast values of those windows.
_MAX_FORECAST_VALUES = 2**20


class ForecastExtension(Extension):
    """Matches data to the columns that a `Forecaster` was adapted on, and scores its forecasts."""

    @property
    @override
    def is_active(self) -> bool:
        return any(isinstance(layer, Forecaster) for layer in iter_nested_layers(self.graph.model))

    @property
    @override
    def derives_labels(self) -> bool:
        return bool(self._scored_outputs)

    @override
    def validate_model(self, signature: Signature) -> None:
        if self.options.columns:
            _check_column_order(self.graph, signature, order_columns(signature, self.options.columns))

    @override
    def get_default_columns(self, signature: Signature) -> list[str] | None:
        return _get_adapted_columns(self.graph, signature)

    @override
    def explain_data_error(self, signature: Signature, error: ExportError) -> str | None:
        columns = None if self.options.columns else self.get_default_columns(signature)
        if not any(f"no column {name!r}" in str(error) for name in columns or ()):
            return None
        return (
            f"The Forecaster was adapted on the columns {columns}. If they were renamed, pass the new names "
            "as `columns`, in that order."
        )

    @override
    def validate_data(self, signature: Signature, data: LabelledData, argument_name: str) -> None:
        _check_column_order(self.graph, signature, data.recordings.columns or ())
        if self.options.check_data:
            _check_forecasters(
                self.graph, self._scored_outputs, signature.outputs, data, f"the {argument_name} data"
            )

    @override
    def derive_labels(self, recordings: Recordings) -> dict[int, Labels]:
        if not self._scored_outputs:
            return {}
        recordings = recordings.merge_sliding_windows()
        horizon = max(output.layer.horizon for output in self._scored_outputs)
        if len(recordings.get_full_segments(horizon)):
            return {
                output.output_index: _derive_labels(output, recordings) for output in self._scored_outputs
            }
        if self.options.validation is not None:
            raise ExportError(
                f"`validation` has no labels, and no recording continues for horizon={horizon} steps after "
                "its first window. Pass longer recordings, or `(x, y)`."
            )
        return {}

    @override
    def get_metadata(self, keras_outputs: EvaluationSet | None) -> UserMetadata:
        if not self._forecast_outputs:
            return UserMetadata()
        forecast = self._forecast_outputs[0]
        entry = ForecastEntry(
            output=forecast.output_index,
            targets=forecast.layer.columns,
            future_covariates=forecast.layer.future_columns,
            quantiles=list(forecast.layer.quantiles or ()),
        )
        return UserMetadata(forecast=entry)

    @cached_property
    def _forecast_outputs(self) -> list[ForecastOutput]:
        return find_forecast_outputs(self.graph)

    @property
    def _scored_outputs(self) -> list[ForecastOutput]:
        """The forecasts that derived labels fit. The quantile loss requires the layer's output shape."""
        return [
            output for output in self._forecast_outputs if not (output.layer.quantiles and output.is_reshaped)
        ]


def _convert_labels(forecast: ForecastOutput, targets: np.ndarray) -> np.ndarray:
    """Return future `targets` in the units of the output of `forecast`, if they are in its domain."""
    quantiles = forecast.layer.quantiles
    converted = compute_median(
        forecast.apply_postprocessing(_repeat_for_quantiles(targets, quantiles)), quantiles
    )
    return converted if np.isfinite(converted).all() else targets


def _repeat_for_quantiles(values: np.ndarray, quantiles: Sequence[float] | None) -> np.ndarray:
    """Return `(batch, horizon, targets)` `values` with a last axis for `quantiles`, if there are any."""
    return np.repeat(values[..., None], len(quantiles), -1) if quantiles else values


def _derive_labels(forecast: ForecastOutput, recordings: Recordings) -> Labels:
    """Return the target columns of `recordings` as labels, in the units of the output of `forecast`."""
    targets = recordings.arrays[forecast.input_index][:, forecast.layer.columns]
    horizon = forecast.layer.horizon
    target_count = targets.shape[1]
    # The post-processing layers were built for the forecast's shape.
    batches = np.resize(targets, (len(targets) // horizon + 1, horizon, target_count))
    values = _convert_labels(forecast, batches).reshape(-1, target_count)[: len(targets)]
    return Labels(values, "future", recordings, horizon)


def _get_adapted_columns(graph: KerasGraph, data_spec: DataSpec) -> list[str] | None:
    """Return the column names that a `Forecaster` was adapted on, if they cover all columns of a table."""
    for input_index, layer in find_input_forecasters(graph):
        if layer.feature_names and data_spec.table_inputs == [data_spec.inputs[input_index]]:
            return list(layer.feature_names)
    return None


def _check_column_order(graph: KerasGraph, data_spec: DataSpec, columns: Sequence[str]) -> None:
    """Raise an `ExportError` if `columns` assigns an adapted column name to another feature index."""
    for input_index, layer in find_input_forecasters(graph):
        offset = sum(port.width for port in data_spec.inputs[:input_index] if port in data_spec.table_inputs)
        input_columns = list(columns[offset : offset + layer.features])
        adapted_names = [name.casefold() for name in layer.feature_names or ()]
        for index, name in enumerate(map(str.casefold, map(str, input_columns))):
            if name in adapted_names and adapted_names[index] != name:
                raise ExportError(
                    f"Layer '{layer.name}' was adapted on the columns {list(layer.feature_names or ())}, and "
                    f"would receive {input_columns}. Pass `columns` in the adapted order."
                )


def _check_forecasters(
    graph: KerasGraph,
    forecasts: Sequence[ForecastOutput],
    outputs: Sequence[OutputSpec],
    data: LabelledData,
    subject: str,
) -> None:
    """Raise an `ExportError` if `data` is in other units, or a model is far worse on it than its linear path.

    Args:
        graph: The graph of the user's model.
        forecasts: The outputs to compare with their linear paths.
        outputs: The specifications of all outputs.
        data: The calibration or validation data.
        subject: The name of `data` in error messages.
    """
    for input_index, layer in find_input_forecasters(graph):
        _check_units(layer, data.recordings, input_index, subject)
    for forecast in forecasts:
        inputs, targets = _sample_windows(forecast, data)
        if len(targets) >= _MIN_WINDOW_COUNT:
            _, loss = get_loss_metric(graph.model, forecast.output_index, outputs)
            output_shape = tuple(
                size or -1 for size in (None, *graph.outputs[forecast.output_index].shape[1:])
            )
            _check_against_linear_path(forecast, inputs, targets, loss, output_shape, subject)


def _check_units(layer: Forecaster, recordings: Recordings, input_index: int, subject: str) -> None:
    """Raise an `ExportError` if a feature's RMS difference is far from a nonzero one adapted in `layer`."""
    rows = recordings.get_rows(input_index)
    adapted_rms = ops.convert_to_numpy(layer.spread)
    indices = np.setdiff1d(sample_indices(len(rows), _MAX_DIFFERENCE_COUNT), recordings.offsets)
    differences = np.abs(rows[indices].astype("float64") - rows[indices - 1])
    # The upper bound ignores outliers, and the lower bound includes rare events.
    clipped_rms = np.sqrt(np.mean(np.minimum(differences, np.quantile(differences, 0.99, 0)) ** 2, 0))
    rms = np.sqrt(np.mean(differences**2, 0))
    is_too_large = clipped_rms > _MAX_UNIT_RATIO * adapted_rms
    is_too_small = (rms > 0) & (_MAX_UNIT_RATIO * rms < layer.scale_ratio * adapted_rms)
    mismatches = np.flatnonzero((adapted_rms > 0) & (is_too_large | is_too_small))
    if len(mismatches):
        channel = int(mismatches[0])
        raise ExportError(
            f"In {subject}, {recordings.describe_channel(input_index, channel)} changes by about "
            f"{rms[channel]:.3g} from step to step, and the model was adapted to {adapted_rms[channel]:.3g}. "
            f"Check its units, the order of the columns, and both data sets for outliers. {SKIP_CHECK_HINT}"
        )


def _sample_windows(forecast: ForecastOutput, data: LabelledData) -> tuple[Arrays, np.ndarray]:
    """Return the layer's inputs for evenly sampled windows of `data`, and the targets that follow them."""
    layer = forecast.layer
    recordings = data.recordings
    label_shape = (len(recordings.lengths), layer.horizon, len(layer.columns))
    labels = _stack_labels(data.labels, label_shape)
    window_count = int(
        np.clip(
            _MAX_FORECAST_VALUES // recordings.data_spec.output_size, 2 * _MIN_WINDOW_COUNT, _MAX_WINDOW_COUNT
        )
    )
    if labels is not None and forecast.output_index == 0 and (recordings.lengths == layer.steps).all():
        indices = sample_indices(len(labels), window_count)
        rows = recordings.offsets[indices, None] + np.arange(layer.steps)
        inputs = [recordings.arrays[forecast.input_index][rows]]
        if forecast.future_index is not None:
            inputs.append(recordings.arrays[forecast.future_index][indices])
        return inputs, labels[indices]
    recordings = recordings.merge_sliding_windows()
    segments = recordings.get_full_segments(layer.horizon)
    if len(segments):
        segments = segments.sample_windows(layer.steps, window_count)
    starts = recordings.offsets[segments.recording_indices] + segments.starts
    values = recordings.arrays[forecast.input_index][starts[:, None] + np.arange(layer.steps + layer.horizon)]
    past, future = np.split(values, [layer.steps], 1)
    inputs = [past, future[..., layer.future_columns]] if layer.future_columns else [past]
    return inputs, future[..., layer.columns]


def _stack_labels(batches: Sequence[object], shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the label `batches` as one array of `shape`, or None unless they are numeric and that large."""
    arrays = [np.ravel(np.asarray(batch)) for batch in batches if hasattr(batch, "shape")]
    if sum(array.size for array in arrays if array.dtype.kind in "iuf") != np.prod(shape):
        return None
    return np.concatenate(arrays).reshape(shape)


def _check_against_linear_path(
    forecast: ForecastOutput,
    arrays: Arrays,
    targets: np.ndarray,
    loss: Callable[[np.ndarray, np.ndarray], float],
    output_shape: tuple[int, ...],
    subject: str,
) -> None:
    """Raise an `ExportError` if `forecast` is worse than its linear path in both RMSE and `loss`."""
    layer = forecast.layer
    tensors = [ops.convert_to_tensor(x, "float32") for x in arrays]
    inputs = tensors if layer.future_columns else tensors[0]
    trained = forecast.apply_postprocessing(ops.convert_to_numpy(layer(inputs, training=False)))
    linear = ops.convert_to_numpy(layer.compute_linear_forecast(inputs))
    linear = forecast.apply_postprocessing(_repeat_for_quantiles(linear, layer.quantiles))
    rounding_error = np.spacing(np.abs(compute_median(linear, layer.quantiles)).max((0, 1)))

    def compute_rmse(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        errors = compute_median(predictions, layer.quantiles).astype("float64") - labels
        return np.sqrt(np.mean(errors**2, (0, 1)))

    # The model may have been trained on labels in the units of its input or of its output.
    for labels in (_convert_labels(forecast, targets), targets):
        trained_rmse = compute_rmse(trained, labels)
        linear_rmse = compute_rmse(linear, labels)
        is_worse = trained_rmse > _MAX_RMSE_RATIO * (linear_rmse + rounding_error)
        if not is_worse.any():
            return
        # A quantile loss, for example, increases the squared error on purpose.
        y = labels if layer.quantiles else labels.reshape(output_shape)
        if loss(y, trained.reshape(output_shape)) <= loss(y, linear.reshape(output_shape)):
            return
    target = int(is_worse.argmax())
    raise ExportError(
        f"On {subject}, layer '{layer.name}' forecasts feature {layer.columns[target]} with an RMSE of "
        f"{trained_rmse[target]:.3g}, and its linear path alone with {linear_rmse[target]:.3g}. Check that "
        f"the training labels had shape (windows, {layer.horizon}, {len(layer.columns)}): Keras's losses "
        "broadcast other shapes, and `forecaster.get_loss()` validates them. If they had, train on more data "
        f"or for fewer epochs. `adapt` resets the layer to its linear path. {SKIP_CHECK_HINT}"
    )
