"""A common interface for computing forecasts with Keras and TFLite models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import keras
import numpy as np
from keras import ops, tree

from keras_tcn_layers.graph.forecast_outputs import compute_median, find_forecast_outputs
from keras_tcn_layers.graph.keras_graph import KerasGraph, iter_nested_layers
from keras_tcn_layers.layers.forecaster import Forecaster
from keras_tcn_layers.runtime import Arrays, TFLiteModel
from keras_tcn_layers.windows.index import gather_steps


@dataclass(frozen=True)
class ForecastSpec:
    """What a model reads and predicts.

    Attributes:
        input_shapes: The shape of each input for one window.
        output_shape: The shape of the forecast for one window.
        output_index: The index of the forecast among the model's outputs.
        targets: The feature index of each target, or None if unknown.
        future_covariates: The indices of the features that a second input contains for the forecast steps.
        quantiles: The quantiles on the last axis of the forecast, in ascending order.
        feature_names: The names of the features, or None if unknown.
    """

    input_shapes: Sequence[tuple[int, ...]]
    output_shape: tuple[int, ...]
    output_index: int = 0
    targets: Sequence[int] | None = None
    future_covariates: Sequence[int] = ()
    quantiles: Sequence[float] = ()
    feature_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        is_valid = len(self.input_shapes) == 1 + bool(self.future_covariates) and all(
            len(shape) == 2 and None not in shape for shape in self.input_shapes
        )
        if not is_valid or not 1 <= len(self.output_shape) <= 2 + bool(self.quantiles):
            raise ValueError(
                "`model` must map windows of a fixed shape (steps, features) to forecasts of shape (horizon, "
                "targets). Only a `Forecaster` may also have future covariates and quantiles. Received: "
                f"input shapes {list(self.input_shapes)} and output shape {self.output_shape}."
            )

    @property
    def series_index(self) -> int:
        """The index of the input that contains all features. It is wider than the future covariates."""
        return int(np.argmax([shape[1] for shape in self.input_shapes]))

    @property
    def window(self) -> int:
        """The number of steps that a forecast reads."""
        return self.input_shapes[self.series_index][0]

    @property
    def feature_count(self) -> int:
        """The number of features per step."""
        return self.input_shapes[self.series_index][1]

    @property
    def horizon(self) -> int:
        """The number of forecast steps. A flat output contains all targets of one step before the next."""
        if len(self.output_shape) > 1:
            return self.output_shape[0]
        return self.output_shape[0] // len(self.targets or [0])

    @property
    def has_interval(self) -> bool:
        """Whether the forecast has a lower and an upper quantile."""
        return len(self.quantiles) > 1

    def gather_inputs(self, rows: np.ndarray, origins: np.ndarray) -> Arrays:
        """Return the model's inputs for the windows of `rows` that end before each of `origins`."""
        return self.insert_future(gather_steps(rows, origins - self.window, self.window), rows, origins)

    def insert_future(self, series: np.ndarray, rows: np.ndarray, origins: np.ndarray) -> Arrays:
        """Return `series` and any future covariates of `rows` at `origins`, in the order of the inputs."""
        if not self.future_covariates:
            return [series]
        steps = (origins[..., None] + np.arange(self.horizon)).clip(0, len(rows) - 1)
        future = rows[steps[..., None], np.array(self.future_covariates)]
        return [future, series] if self.series_index else [series, future]


class Predictor:
    """Computes a model's forecasts at given origins of a series.

    Attributes:
        spec: What the model reads and predicts.
        dtype: The dtype of the rows that it expects.
        is_stream: Whether it reads each step once, instead of a copy of each window.
        compiled_batch_size: The number of origins for which to compile a Keras model, which is at least that
            of any call. None means eager execution.
    """

    spec: ForecastSpec
    dtype = "float32"
    is_stream = False
    compiled_batch_size: int | None = None

    def predict_outputs(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Return the model's output at each origin.

        Args:
            rows: A finite array of shape `(steps, features)`.
            origins: The index of the first forecast step in `rows`, in ascending order.
        """
        raise NotImplementedError

    def predict_linear_path(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray | None:
        """Return the linear path's `(origins, horizon, targets)` forecasts, or None if there is none."""
        raise NotImplementedError

    def infer_targets(self, window: np.ndarray) -> Sequence[int] | None:
        """Return the feature index of each target, or None. `window` is a typical input to test with."""
        return self.spec.targets


class KerasPredictor(Predictor):
    """Runs the Keras `model` on batches of windows."""

    def __init__(self, model: keras.Model) -> None:
        self._graph = graph = KerasGraph(model)
        if graph.inputs[0].dtype == "float64":
            self.dtype = "float64"
        forecast = next(iter(find_forecast_outputs(graph)), None)
        # The linear path is comparable only if the layer reads the model's inputs and computes its output.
        self._layer = forecast.layer if forecast else None
        output_index = forecast.output_index if forecast else 0
        input_shapes: Any = [x.shape[1:] for x in graph.inputs]
        output_shape: Any = graph.outputs[output_index].shape[1:]
        layer = self._layer or _find_matching_forecaster(graph)
        if layer is None:
            self.spec = ForecastSpec(input_shapes, output_shape)
            return
        quantiles = layer.quantiles or ()
        self.spec = ForecastSpec(
            input_shapes,
            _get_forecast_shape(layer),
            output_index,
            layer.columns,
            layer.future_columns,
            quantiles,
            layer.feature_names,
        )

    @override
    def predict_outputs(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        graph = self._graph
        if self.compiled_batch_size:
            # The last origin is repeated, because another batch size would be compiled again.
            batch = origins.take(np.arange(self.compiled_batch_size), mode="clip")
            outputs = graph.model.predict_on_batch(graph.pack_inputs(self.spec.gather_inputs(rows, batch)))
        else:
            tensors = list(map(ops.convert_to_tensor, self.spec.gather_inputs(rows, origins)))
            outputs = graph.model(graph.pack_inputs(tensors), training=False)
        forecasts = tree.flatten(outputs)[self.spec.output_index][: len(origins)]
        return np.asarray(ops.convert_to_numpy(ops.cast(forecasts, self.dtype)))

    @override
    def predict_linear_path(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray | None:
        if self._layer is None:
            return None
        inputs = [ops.convert_to_tensor(x) for x in self.spec.gather_inputs(rows, origins)]
        past = inputs.pop(self.spec.series_index)
        return np.asarray(
            ops.convert_to_numpy(self._layer.compute_linear_forecast([past, *inputs] if inputs else past))
        )


class TFLitePredictor(Predictor):
    """Runs a private copy of the window or streaming `model`, so that the caller's state is unaffected."""

    def __init__(self, model: TFLiteModel) -> None:
        self._model = model = TFLiteModel(model.content)
        metadata = model.metadata
        if metadata["window"] is None:
            raise ValueError(
                "`model` must have a window length, but it is an unbounded stream. Export it without "
                "`unbounded=True`."
            )
        self.is_stream = metadata["chunk"] is not None
        entry = metadata.get("forecast", {})
        output_index = entry.get("output", 0)
        output_shape = model.outputs[output_index].shape
        if entry:  # The forecast may have been reshaped.
            quantile_axis = (len(entry["quantiles"]),) if entry["quantiles"] else ()
            output_shape = np.empty(output_shape).reshape(-1, len(entry["targets"]), *quantile_axis).shape
        self.spec = ForecastSpec(
            [(metadata["window"], *port.shape) if port.streamed else port.shape for port in model.inputs],
            output_shape,
            output_index,
            entry.get("targets"),
            entry.get("future_covariates", ()),
            entry.get("quantiles", ()),
            metadata.get("columns"),
        )
        # The linear path is the median, which other quantiles only approximate.
        has_linear_path = bool(entry) and 0.5 in (entry["quantiles"] or [0.5])
        self._linear_model = self._extract_linear_path() if has_linear_path else None

    @override
    def predict_outputs(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return self._run_model(self._model, rows, origins)

    @override
    def predict_linear_path(self, rows: np.ndarray, origins: np.ndarray) -> np.ndarray | None:
        if self._linear_model is None:
            return None
        return select_median(self._run_model(self._linear_model, rows, origins), self.spec)

    @override
    def infer_targets(self, window: np.ndarray) -> Sequence[int] | None:
        # Release 0.4.0 did not store the targets. An offset to a target shifts its forecast equally.
        spec = self.spec
        if spec.targets is not None or len(spec.output_shape) != 2:
            return spec.targets
        offsets = 100 * np.abs(window).max(0) + 1
        windows = np.concatenate([window[None], window + np.diag(offsets)[:, None]], dtype="float32")
        forecasts = self.predict_outputs(
            np.concatenate(windows), spec.window * np.arange(1, len(windows) + 1)
        )
        is_shifted = (np.abs((forecasts[1:] - forecasts[0]) / offsets[:, None, None] - 1) < 0.02).all(1)
        if (is_shifted.sum(0) != 1).any():
            return None
        self._linear_model = self._extract_linear_path()
        return list(map(int, is_shifted.argmax(0)))

    def _extract_linear_path(self) -> TFLiteModel:
        # The import requires LiteRT, which is optional for Keras models.
        from keras_tcn_layers.backtesting.linear_path import extract_linear_path

        return extract_linear_path(self._model, self.spec.output_index, len(self.spec.quantiles))

    def _run_model(self, model: TFLiteModel, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Return the forecast output of `model` at `origins`."""
        every = model.metadata["every"]
        if not self.is_stream:
            return model.run(self.spec.gather_inputs(rows, origins))[self.spec.output_index]
        forecasts = np.empty((len(origins), *model.outputs[self.spec.output_index].shape), "float32")
        # A stream returns one output per `every` steps, so it runs once for each phase.
        for phase in np.unique(origins % every):
            has_phase = origins % every == phase
            forecasts[has_phase] = self._run_stream(model, rows, origins[has_phase])
        return forecasts

    def _run_stream(self, model: TFLiteModel, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Return the forecasts at `origins`, whose differences are multiples of the stream's `every`.

        An output depends only on its window, so the stream runs across skipped steps without a reset.
        """
        every = model.metadata["every"]
        window = self.spec.window
        # Each series of the stream's batch receives a part of the origins. The last origin is repeated.
        part_length = -(-len(origins) // model.batch_size)
        parts = origins.take(np.arange(model.batch_size * part_length), mode="clip").reshape(-1, part_length)
        starts = parts[:, :1] - window - -window % every
        step_count = int((parts - starts).max())
        step_count += -step_count % model.metadata["chunk"]
        series = rows.take(starts + np.arange(step_count), 0, mode="clip")
        inputs = self.spec.insert_future(series, rows, starts + np.arange(every, step_count + 1, every))
        model.reset()
        outputs = model(inputs if len(inputs) > 1 else series)
        forecasts = list(outputs.values()) if isinstance(outputs, dict) else tree.flatten(outputs)
        selected = forecasts[self.spec.output_index][
            np.arange(len(parts))[:, None], (parts - starts) // every - 1
        ]
        return np.concatenate(selected)[: len(origins)]


def create_predictor(model: keras.Model | TFLiteModel | str | os.PathLike[str]) -> Predictor:
    """Return the predictor of a Keras model, a `TFLiteModel` or the path of a `.tflite` file."""
    if isinstance(model, str | os.PathLike):
        model = TFLiteModel(model)
    if isinstance(model, TFLiteModel):
        return TFLitePredictor(model)
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`model` must be a Keras model, a `TFLiteModel` or the path of a .tflite file. Received: "
            f"{type(model).__name__}. Wrap a layer in `keras.Sequential([keras.Input(...), layer])`."
        )
    return KerasPredictor(model)


def select_median(outputs: np.ndarray, spec: ForecastSpec) -> np.ndarray:
    """Return the point forecasts in a batch of model `outputs`, with shape `(batch, horizon, targets)`."""
    forecasts = outputs.reshape(len(outputs), spec.horizon, -1, len(spec.quantiles) or 1)
    return compute_median(forecasts, spec.quantiles or [0.5])


def _get_forecast_shape(layer: Forecaster) -> tuple[int, ...]:
    """Return the shape of the output of `layer` for one window."""
    return (layer.horizon, len(layer.columns), *([len(layer.quantiles)] if layer.quantiles else []))


def _find_matching_forecaster(graph: KerasGraph) -> Forecaster | None:
    """Return the only `Forecaster` in `graph`, if it has the input and output shapes of the whole model."""
    forecasters = [layer for layer in iter_nested_layers(graph.model) if isinstance(layer, Forecaster)]
    if len(forecasters) != 1:
        return None
    [layer] = forecasters
    has_input_shape = (layer.steps, layer.features) in [x.shape[1:] for x in graph.inputs]
    return layer if has_input_shape and graph.outputs[0].shape[1:] == _get_forecast_shape(layer) else None
