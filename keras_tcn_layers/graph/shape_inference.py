"""Inference of a model's window length, and of the tensors that have time on axis 1."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_tcn_layers.graph.forecast_calls import is_future_only
from keras_tcn_layers.graph.keras_graph import Call, KerasGraph, Shape, SymbolicTensor, iter_nested_layers
from keras_tcn_layers.graph.layer_traits import get_operation_name
from keras_tcn_layers.layers.base import BaseResidualLayer
from keras_tcn_layers.validation import validate_int

# Substituted for an unknown length when testing whether an output grows with its input.
_PROBE_LENGTH = 64


def find_sequence_inputs(graph: KerasGraph) -> tuple[list[SymbolicTensor], list[SymbolicTensor]]:
    """Return the inputs of a model that may share its time axis.

    The window length is that of the longest sequence input that the first TCN depends on.

    Args:
        graph: The model's graph.

    Returns:
        A tuple `(primary_inputs, secondary_inputs)`: the inputs that determine the window length, and the
        other sequence inputs of that length.
    """
    sequences = [x for x in graph.inputs if _is_sequence(graph, x) and not is_future_only(graph, x)]
    sequences = sequences or [x for x in graph.inputs if len(x.shape) == 2]
    tcn_call = next(filter(_contains_tcn, graph.calls), None)
    tcn_inputs = [
        x for x in sequences if tcn_call and graph.find_descendants([x]).intersection(tcn_call.inputs)
    ]
    candidates = tcn_inputs or sequences
    max_length = max((x.shape[1] for x in candidates), key=lambda size: size or math.inf, default=None)
    primary_inputs = [x for x in candidates if x.shape[1] == max_length]
    secondary_inputs = [x for x in sequences if x.shape[1] == max_length and x not in primary_inputs]
    return primary_inputs, secondary_inputs


def is_known_future(graph: KerasGraph, x: SymbolicTensor, temporal_tensors: set[SymbolicTensor]) -> bool:
    """Return whether a sequence input contains known future values, and must not be streamed.

    Args:
        graph: The model's graph.
        x: A secondary sequence input.
        temporal_tensors: The tensors that have the time axis of the primary inputs.

    Returns:
        Whether `x` is first merged with a forecast: a sequence that is computed from the primary inputs but
        does not have their time axis.
    """
    descendants = graph.find_descendants([x])
    series_descendants = graph.find_descendants(temporal_tensors)
    forecasts = series_descendants - temporal_tensors
    for call in graph.calls:
        if descendants.intersection(call.inputs) and series_descendants.intersection(call.inputs):
            other_inputs = [y for y in call.inputs if y not in descendants]
            has_forecast_input = any(y in forecasts and len(y.shape) > 2 for y in other_inputs)
            return has_forecast_input and not temporal_tensors.intersection(other_inputs)
    return False


def resolve_window_length(
    graph: KerasGraph, sequence_inputs: list[SymbolicTensor], length: int | None, unbounded: bool
) -> int | None:
    """Return the window length, from the model's input shape and the user's `length`.

    Args:
        graph: The model's graph.
        sequence_inputs: The inputs that share the time axis.
        length: The requested window length, or None.
        unbounded: Whether the model is streamed over all data so far, so that it needs no window.

    Returns:
        `length` if given, otherwise the model's input length. None if both are unspecified.

    Raises:
        ValueError: If `length` is invalid or conflicts with a fixed input length, or if it is None and the
            model's input length is only that of its first call.
    """
    model_length = sequence_inputs[0].shape[1] if sequence_inputs else None
    if length is not None:
        length = validate_int("length", length)
    is_lone_layer = not isinstance(graph.model, keras.Model)
    if model_length is None or length == model_length or unbounded or is_lone_layer:
        return length or model_length
    if length is None:
        if not graph.has_declared_shapes and (
            _can_run_at_length(graph, sequence_inputs, model_length - 1)
            or _can_run_at_length(graph, sequence_inputs, model_length + 1)
        ):
            raise ValueError(
                f"The model does not declare its window length: it was built on {model_length} steps, but "
                "also accepts other lengths. Pass the window length used in training, for example "
                f"length={model_length} (--length {model_length}), or start the model with "
                "`keras.Input((steps, features))`."
            )
        return model_length
    if graph.has_declared_shapes or not _can_run_at_length(graph, sequence_inputs, length):
        raise ValueError(
            f"The model has a fixed window of {model_length} steps, so `length` must be None or "
            f"{model_length}. Received: length={length}."
        )
    return length


def update_shapes_in_place(graph: KerasGraph, sequence_inputs: list[SymbolicTensor], length: int) -> None:
    """Overwrite the shape of every tensor of a graph with its shape at a given window length.

    The graph is mutated, not copied: callers use its tensors and calls as dictionary keys, and read the
    updated shapes through their references to them.

    Args:
        graph: The graph to modify. A call whose shapes cannot be inferred keeps its output shapes.
        sequence_inputs: The inputs that share the time axis.
        length: Their new number of steps.
    """
    for x in sequence_inputs:
        x.shape = (x.shape[0], length, *x.shape[2:])
    for call in graph.calls:
        output_shapes = _infer_output_shapes(call, lambda x: x.shape) or []
        for y, shape in zip(call.outputs, output_shapes, strict=False):
            y.shape = shape


def find_temporal_outputs(call: Call, temporal_tensors: set[SymbolicTensor]) -> list[SymbolicTensor]:
    """Return the outputs of an arbitrary call that have time on axis 1.

    Args:
        call: A call that no lowering rule applies to.
        temporal_tensors: The tensors that are known to have time on axis 1.

    Returns:
        The outputs whose axis 1 changes size with the length of the call's temporal inputs.
    """
    input_lengths = {x.shape[1] for x in call.inputs if x in temporal_tensors}
    candidates = [
        y for y in call.outputs if len(y.shape) > 2 or (len(y.shape) == 2 and y.shape[1] in input_lengths)
    ]
    if not input_lengths or not candidates:
        return []

    def infer_scaled_shapes(factor: float) -> list[Shape] | None:
        def get_scaled_shape(x: SymbolicTensor) -> Shape:
            if x not in temporal_tensors:
                return x.shape
            return (x.shape[0], math.ceil(factor * (x.shape[1] or _PROBE_LENGTH)), *x.shape[2:])

        return _infer_output_shapes(call, get_scaled_shape)

    # Try a shorter input as well, because a nested TCN may reject a longer one.
    if scaled_shapes := infer_scaled_shapes(2) or infer_scaled_shapes(0.5):
        return [
            y
            for y, shape in zip(call.outputs, scaled_shapes, strict=True)
            if y in candidates and (shape[1] != y.shape[1] or shape[1] is None)
        ]
    # A fixed-length layer preserves the time axis if it preserves the length and does not flatten its input.
    if any(isinstance(layer, layers.Flatten) for layer in iter_nested_layers(call.operation)):
        return []
    is_reshape = isinstance(call.operation, layers.Reshape)
    return [y for y in candidates if y.shape[1] in input_lengths and (is_reshape or len(y.shape) > 2)]


class _TracedOperation(keras.Operation):
    """Wrapper that makes Keras infer a call's shapes by tracing, ignoring those that its layer declares."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.traced_call = call

    def call(self, *inputs: Any) -> Any:
        tensors = dict(zip(self.traced_call.inputs, inputs, strict=True))
        args, kwargs = self.traced_call.map_arguments(tensors.__getitem__)
        return self.traced_call.operation(*args, **kwargs)


def _infer_output_shapes(call: Call, get_shape: Callable[[SymbolicTensor], Shape]) -> list[Shape] | None:
    """Return the output shapes of `call` if each input `x` has shape `get_shape(x)`; None if it raises."""
    args, kwargs = call.map_arguments(lambda x: keras.KerasTensor(get_shape(x), x.dtype))
    try:
        with warnings.catch_warnings(action="ignore"):
            specs = tree.flatten(call.operation.compute_output_spec(*args, **kwargs))
            # A declared shape may have an unknown length, and never reflects that `glu` halves the width.
            has_glu = getattr(call.operation, "activation", None) is keras.activations.glu
            if has_glu or any(None in spec.shape[1:] for spec in specs):
                inputs = (keras.KerasTensor(get_shape(x), x.dtype) for x in call.inputs)
                specs = tree.flatten(_TracedOperation(call).compute_output_spec(*inputs))
        return [tuple(spec.shape) for spec in specs]
    except Exception:  # A fixed-length layer may reject another length with any exception type.
        return None


def _can_run_at_length(graph: KerasGraph, sequence_inputs: list[SymbolicTensor], length: int) -> bool:
    """Return whether the model of `graph` accepts `sequence_inputs` with `length` steps."""
    shapes = [(1, length, *x.shape[2:]) if x in sequence_inputs else (1, *x.shape[1:]) for x in graph.inputs]
    return length > 0 and graph.can_run_on([np.zeros([size or 1 for size in shape]) for shape in shapes])


def _contains_tcn(call: Call) -> bool:
    """Return whether the layer of `call` is, or contains, a `TCN` or a `ResidualBlock`."""
    return any(isinstance(layer, BaseResidualLayer) for layer in iter_nested_layers(call.operation))


def _is_sequence(graph: KerasGraph, x: SymbolicTensor) -> bool:
    """Return whether axis 1 of `x` is a time axis.

    A rank-2 tensor of fixed size is a static vector, unless it is used as a mask or gains a feature axis, as
    token ids do in an `Embedding`.
    """
    if len(x.shape) != 2 or x.shape[1] is None:
        return len(x.shape) >= 2
    consumers = graph.get_consumers(x)
    if any(call.mask is x for call in consumers):
        return True
    return any(
        y.shape[1:2] == x.shape[1:] and _is_sequence(graph, y)
        for call in consumers
        if not isinstance(call.operation, layers.Dense | layers.RepeatVector)
        and (len(call.inputs) == 1 or get_operation_name(call) == "Stack")
        for y in call.outputs
    )
