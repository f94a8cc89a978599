"""Detection of the calls that compute forecasts, and of the inputs that contain their future covariates."""

import keras
from keras import ops

from keras_tcn_layers.graph.keras_graph import Call, KerasGraph, SymbolicTensor, iter_nested_layers
from keras_tcn_layers.graph.layer_traits import get_operation_name
from keras_tcn_layers.layers.forecaster import Forecaster
from keras_tcn_layers.types import BackendTensor


def find_forecast_calls(graph: KerasGraph) -> set[Call]:
    """Return the calls of `graph` that contain a `Forecaster` or depend on its output.

    These calls are not quantized: in real units, a quantization step can exceed the forecast error, and the
    level of the series can leave the calibrated range.
    """
    forecast_tensors = graph.find_descendants(
        output
        for call in graph.calls
        if any(isinstance(layer, Forecaster) for layer in iter_nested_layers(call.operation))
        for output in call.outputs
    )
    return {call for call in graph.calls if forecast_tensors.intersection(call.outputs)}


def get_future_input(call: Call) -> SymbolicTensor | None:
    """Return the future covariates that `call` passes to a `Forecaster`, or None for any other call."""
    is_forecaster = isinstance(call.operation, Forecaster)
    return call.inputs[1] if is_forecaster and call.operation.future_covariates else None


def is_future_only(graph: KerasGraph, x: SymbolicTensor) -> bool:
    """Return whether the model input `x` reaches a `Forecaster`'s future covariates, but not its window.

    Such an input is not streamed, even if the horizon is as long as the window.
    """
    descendants = graph.find_descendants([x])
    return any(
        get_future_input(call) in descendants and call.inputs[0] not in descendants for call in graph.calls
    )


def is_softplus(call: Call) -> bool:
    """Return whether `call` is `Activation("softplus")` or `keras.ops.softplus`."""
    if type(call.operation) is keras.layers.Activation:
        return call.operation.activation is keras.activations.softplus
    return get_operation_name(call) == "Softplus"


def compute_stable_softplus(x: BackendTensor, **_: object) -> BackendTensor:
    """Return `softplus(x)`. The TFLite converter's form, `log(1 + exp(x))`, overflows above 88."""
    return ops.relu(x) + ops.log(1 + ops.exp(-ops.abs(x)))
