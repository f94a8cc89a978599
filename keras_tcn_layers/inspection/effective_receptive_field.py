"""Measures the influence of each past step on a trained model's output, by its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_tcn_layers.graph.keras_graph import KerasGraph
from keras_tcn_layers.graph.temporal_graph import TemporalGraph
from keras_tcn_layers.runtime import Arrays, convert_tensors
from keras_tcn_layers.types import BackendTensor

_BATCH_SIZE = 64
# With more output values than this, the gradient's norm is estimated from this many random projections.
_MAX_PROJECTIONS = 8


def effective_receptive_field(model: keras.Model, x: Any) -> np.ndarray:
    """Measure the influence of each lag on the model's newest output.

    The influence of a step is the root mean square, over the windows in `x`, of the norm of the output's
    gradient with respect to that step. For more than 8 output values, it is estimated from 8 seeded random
    projections.

    Args:
        model: A model with a float series input. For token ids, pass the part after the `Embedding`.
        x: A batch of representative windows, in the structure of the model's inputs.

    Returns:
        A 1D array indexed by lag. Lag 0 is the newest step or, after a `Masking` layer, the last unmasked
        step.

    Raises:
        ValueError: If `x` is not a batch of the model's inputs, or the model has no float series input.

    >>> model = keras.Sequential([keras.Input((4, 1)), keras.layers.Conv1D(1, 2, padding="causal")])
    >>> model.set_weights([np.array([[[3.0]], [[-2.0]]]), np.zeros(1)])
    >>> effective_receptive_field(model, np.ones((5, 4, 1))).tolist()
    [2.0, 3.0, 0.0, 0.0]
    """
    temporal_graph = TemporalGraph(KerasGraph(model))
    graph = temporal_graph.keras_graph
    arrays = _standardize_inputs(graph, x)
    series_indices = _find_float_series(temporal_graph)
    arrays = _move_padding_to_front(temporal_graph, arrays)

    def compute_newest_outputs(inputs: list[BackendTensor]) -> BackendTensor:
        # The scope leaves a stateful model's state unchanged.
        with keras.StatelessScope():
            outputs = tree.flatten(model(graph.pack_inputs(inputs), training=False))
        flat_outputs = [
            ops.reshape(y[:, -1] if tensor in temporal_graph.temporal_tensors else y, (y.shape[0], -1))
            for y, tensor in zip(outputs, graph.outputs, strict=True)
        ]
        return ops.cast(ops.concatenate(flat_outputs, 1), "float32")

    window_count = len(arrays[0])
    step_count = arrays[series_indices[0]].shape[1]
    squared_norms = np.zeros(step_count)
    for start in range(0, window_count, _BATCH_SIZE):
        batch = [
            ops.convert_to_tensor(array[start : start + _BATCH_SIZE], tensor.dtype)
            for array, tensor in zip(arrays, graph.inputs, strict=True)
        ]
        (batch_size, output_size), vjp = _compute_vjp(compute_newest_outputs, batch, series_indices)
        for projection in _make_projections(batch_size, output_size, seed=start):
            for gradient in vjp(ops.convert_to_tensor(projection, "float32")):
                squares = ops.convert_to_numpy(gradient).astype("float64") ** 2
                squared_norms += squares.reshape(batch_size, step_count, -1).sum((0, 2))
    return np.sqrt(squared_norms / window_count)[::-1]


def _standardize_inputs(graph: KerasGraph, x: Any) -> Arrays:
    """Return `x` as one array per input of `graph`, or raise a ValueError if it is not a non-empty batch."""
    if isinstance(x, dict):
        values = [x[tensor.name] for tensor in graph.inputs]
    else:
        values = x if len(graph.inputs) > 1 else [x]
    arrays = [np.asarray(convert_tensors(value)) for value in values]
    expected_shapes = [tensor.shape for tensor in graph.inputs]
    if [array.ndim for array in arrays] != list(map(len, expected_shapes)) or not len(arrays[0]):
        raise ValueError(
            f"`x` must be a batch with shapes {expected_shapes}. "
            f"Received: shapes {[array.shape for array in arrays]}."
        )
    return arrays


def _find_float_series(temporal_graph: TemporalGraph) -> list[int]:
    """Return the indices of the differentiable series inputs, or raise a ValueError if there are none."""
    graph = temporal_graph.keras_graph
    indices = [
        i
        for i, tensor in enumerate(graph.inputs)
        if tensor in temporal_graph.streamed_inputs
        and "float" in tensor.dtype
        and not any(isinstance(x.operation, keras.layers.Embedding) for x in graph.get_consumers(tensor))
    ]
    if not indices:
        raise ValueError(
            "`model` must have a float series input to differentiate. For token ids, pass the part of the "
            "model after the `Embedding`."
        )
    return indices


def _move_padding_to_front(temporal_graph: TemporalGraph, arrays: Arrays) -> Arrays:
    """Return `arrays` with each window's trailing masked steps rotated to its front, so that lags align."""
    graph = temporal_graph.keras_graph
    for tensor, array in zip(graph.inputs, arrays, strict=True):
        if tensor not in temporal_graph.streamed_inputs:
            continue
        for call in graph.get_consumers(tensor):
            if not isinstance(call.operation, keras.layers.Masking):
                continue
            mask = ops.convert_to_numpy(call.operation.compute_mask(array))
            mask = mask.reshape(*array.shape[:2], -1).any(-1)
            window_count, step_count = mask.shape
            trailing_counts = mask[:, ::-1].argmax(1)
            # The mask [1, 1, 1, 0] has one trailing masked step, so its steps become [3, 0, 1, 2].
            steps = (np.arange(step_count) - trailing_counts[:, None]) % step_count
            windows = np.arange(window_count)[:, None]
            return [
                x[windows, steps] if model_input in temporal_graph.streamed_inputs else x
                for x, model_input in zip(arrays, graph.inputs, strict=True)
            ]
    return arrays


def _make_projections(batch_size: int, output_size: int, seed: int) -> np.ndarray:
    """Return cotangents `(projections, batch_size, output_size)`: unit vectors, or scaled random signs."""
    if output_size <= _MAX_PROJECTIONS:
        return np.eye(output_size)[:, None].repeat(batch_size, 1)
    signs = np.random.default_rng(seed).choice([-1, 1], (_MAX_PROJECTIONS, batch_size, output_size))
    return signs / _MAX_PROJECTIONS**0.5


def _compute_vjp(
    function: Callable[[list[BackendTensor]], BackendTensor], inputs: list[BackendTensor], indices: list[int]
) -> tuple[Sequence[int], Callable[[BackendTensor], Sequence[BackendTensor]]]:
    """Return the shape of `function(inputs)`, and its vector-Jacobian product for the inputs at `indices`."""
    sources = [inputs[i] for i in indices]
    if keras.backend.backend() == "jax":
        import jax

        def call_with_sources(*values: BackendTensor) -> BackendTensor:
            replacements = dict(zip(indices, values, strict=True))
            return function([replacements.get(i, x) for i, x in enumerate(inputs)])

        y, vjp = jax.vjp(call_with_sources, *sources)
        return y.shape, vjp
    if keras.backend.backend() == "torch":
        import torch

        sources = [source.requires_grad_() for source in sources]
        y = function(inputs)
        return y.shape, lambda cotangent: torch.autograd.grad(
            y, sources, cotangent, retain_graph=True, materialize_grads=True
        )
    import tensorflow as tf

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(sources)
        y = function(inputs)
    return y.shape, lambda cotangent: tape.gradient(y, sources, cotangent, unconnected_gradients="zero")
