"""Detection of the model outputs that are forecasts of a model input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from keras import layers, ops

from keras_tcn_layers.graph.forecast_calls import find_forecast_calls, get_future_input
from keras_tcn_layers.graph.keras_graph import Call, KerasGraph
from keras_tcn_layers.graph.layer_traits import is_reshape_only
from keras_tcn_layers.layers.forecaster import Forecaster


@dataclass(frozen=True)
class ForecastOutput:
    """A `Forecaster` that reads model inputs directly, and whose forecast is a model output.

    Attributes:
        layer: The `Forecaster`.
        input_index: The index of the model input that contains its window.
        future_index: The index of the model input that contains its future covariates, if it has any.
        output_index: The index of the model output.
        postprocessing: The per-step calls between the layer and the output, such as a `ReLU`.
        is_reshaped: Whether the model's output has another shape than the layer's.
    """

    layer: Forecaster
    input_index: int
    future_index: int | None
    output_index: int
    postprocessing: tuple[Call, ...]
    is_reshaped: bool

    def apply_postprocessing(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which have the shape of the layer's output, in the units of the model's output."""
        for call in self.postprocessing:
            values = _apply_call(call, values)
        return values


def find_forecast_outputs(graph: KerasGraph) -> list[ForecastOutput]:
    """Find the model outputs that are forecasts of a model input.

    Args:
        graph: The graph of the user's model.

    Returns:
        One entry for each output that is a `Forecaster`'s, optionally followed by per-step functions and
        reshapes.
    """
    forecast_calls = find_forecast_calls(graph)
    if not forecast_calls:
        return []
    results = []
    for output_index, output in enumerate(graph.outputs):
        call = graph.get_producer(output)
        postprocessing: list[Call] = []
        while call and _is_reshape(call):  # Scoring reshapes the labels to the output's shape.
            call = graph.get_producer(call.inputs[0])
        while call and call in forecast_calls and _is_stepwise_function(call):
            postprocessing.insert(0, call)
            call = graph.get_producer(call.inputs[0])
        if call and _is_input_forecaster(graph, call):
            future = get_future_input(call)
            results.append(
                ForecastOutput(
                    layer=call.operation,
                    input_index=graph.inputs.index(call.inputs[0]),
                    future_index=graph.inputs.index(future) if future else None,
                    output_index=output_index,
                    postprocessing=tuple(postprocessing),
                    is_reshaped=output.shape[1:] != call.outputs[0].shape[1:],
                )
            )
    return results


def compute_median(forecasts: np.ndarray, quantiles: Sequence[float] | None) -> np.ndarray:
    """Return the point forecasts in the output of a `Forecaster`.

    Args:
        forecasts: The layer's output.
        quantiles: Its quantiles, if any. Without 0.5, the nearest ones are interpolated.

    Returns:
        An array of shape `(batch, horizon, targets)`.

    >>> compute_median(np.array([[[[10.0, 40.0]]]]), [0.25, 1.0])
    array([[[20.]]])
    """
    if not quantiles:
        return forecasts
    position = float(np.interp(0.5, quantiles, range(len(quantiles))))
    lower = forecasts[..., math.floor(position)]
    upper = forecasts[..., math.ceil(position)]
    return np.asarray(lower + (upper - lower) * (position % 1))


def find_input_forecasters(graph: KerasGraph) -> list[tuple[int, Forecaster]]:
    """Return `(input_index, layer)` for each `Forecaster` in `graph` that reads a model input directly."""
    return [
        (graph.inputs.index(call.inputs[0]), call.operation)
        for call in graph.calls
        if _is_input_forecaster(graph, call)
    ]


def _is_input_forecaster(graph: KerasGraph, call: Call) -> bool:
    return type(call.operation) is Forecaster and all(x in graph.inputs for x in call.inputs)


def _is_reshape(call: Call) -> bool:
    is_flatten = type(call.operation) is layers.Flatten and call.operation.data_format == "channels_last"
    return is_flatten or is_reshape_only(call)


def _is_stepwise_function(call: Call) -> bool:
    """Return whether `call` has no kernel, and applies one shape-preserving function to every step.

    The function is tested on random steps, because a `Lambda` or a custom layer does not declare this.
    """
    output, *other_outputs = call.outputs
    weights = getattr(call.operation, "weights", ())
    if other_outputs or len(set(call.inputs)) != 1 or any("kernel" in weight.name for weight in weights):
        return False
    step_shape = output.shape[1:]
    if call.inputs[0].shape[1:] != step_shape or len(step_shape) < 2 or "float" not in output.dtype:
        return False

    def rotate_steps(x: np.ndarray) -> np.ndarray:
        return np.roll(x, x[0, 0].size)

    x = np.random.default_rng(0).normal(size=[size or 2 for size in output.shape])
    expected = rotate_steps(_apply_call(call, x))
    return np.allclose(_apply_call(call, rotate_steps(x)), expected, atol=1e-6, equal_nan=True)


def _apply_call(call: Call, x: np.ndarray) -> np.ndarray:
    """Return the float32 result of `call` with `x` in place of each tensor argument."""
    args, kwargs = call.map_arguments(lambda value: ops.convert_to_tensor(x, value.dtype))
    return np.asarray(ops.convert_to_numpy(call.operation(*args, **kwargs)), "float32")
