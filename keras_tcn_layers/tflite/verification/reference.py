"""The expected outputs of an export: those of the user's model, called through Keras.

This module does not run a copy of the model, a `Stream` or the lowered graph, so a bug in one of those
cannot affect both sides of the comparison. The one deviation is that `LogMel` computes its FFT in float64;
`extensions/audio.py` bounds that difference separately.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import keras
import numpy as np
from keras import ops, tree

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.keras_graph import KerasGraph, iter_nested_layers
from keras_tcn_layers.graph.nodes import OpaqueNode
from keras_tcn_layers.layers.backend_ops import enable_float64_fft
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.conversion.device import disable_cudnn, use_cpu
from keras_tcn_layers.tflite.conversion.prepare import PreparedModel

# The machine epsilon of each half-precision compute dtype.
_ROUNDING_STEPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
# The number of series on which an unbounded stream is compared. A stateful model uses two batches instead.
_SERIES_COUNT = 64


class Reference:
    """Runs the user's model without modifying its weights, state or random seeds.

    Args:
        model: The user's model.
        prepared: The model as prepared for conversion, which supplies the signature and receptive field.
        unbounded: Whether the user passed `unbounded=True`. Each output then depends on all earlier steps,
            regardless of what a stateful model returns when it is called on chunks.

    Attributes:
        signature: The inputs and outputs of the TFLite model.
        rounding_step: The machine epsilon of the compute dtype in mixed precision; otherwise 0.
        may_mix_batch_rows: Whether the outputs for one batch row may depend on the other rows.
    """

    def __init__(self, model: keras.Model, prepared: PreparedModel, unbounded: bool) -> None:
        self._model = model
        self._graph = KerasGraph(model)
        self.signature = prepared.signature
        self._receptive_field = prepared.temporal_graph.receptive_field
        self._period = math.lcm(*(node.period for node in prepared.temporal_graph.nodes))
        self.may_mix_batch_rows = not all(
            node.is_batch_independent
            for node in prepared.temporal_graph.nodes
            if isinstance(node, OpaqueNode)
        )
        self._perturb: Callable[[np.ndarray], np.ndarray] | None = None
        self._layers = list(iter_nested_layers(model))
        self.rounding_step = max(_ROUNDING_STEPS.get(layer.compute_dtype, 0) for layer in self._layers)
        stateful_layers = [layer for layer in self._layers if getattr(layer, "stateful", False)]
        self._state_variables = [
            x
            for layer in stateful_layers
            for x in tree.flatten(getattr(layer, "states", None))
            if x is not None
        ]
        # Keras's output at a masked step depends on the chunk boundaries.
        is_masked = any(port.padding is not None for port in self.signature.inputs)
        self._runs_in_chunks = bool(stateful_layers) and not unbounded and not is_masked

    def with_perturbation(self, perturb: Callable[[np.ndarray], np.ndarray]) -> Reference:
        """Return a reference that first applies `perturb` to all inputs except integers, ids and padding."""
        perturbed = copy.copy(self)
        perturbed._perturb = perturb
        return perturbed

    def predict_windows(self, arrays: Arrays) -> Arrays:
        """Run the model on a batch of windows.

        Args:
            arrays: One array for each input.

        Returns:
            One array for each output. For a stream, a sequence is sliced to the steps that it returns.
        """
        with self._isolate_variables():
            return self._slice_output_steps(self._call_model(arrays))

    @property
    def series_count(self) -> int:
        """The number of series on which an unbounded stream is compared."""
        return 2 * self._state_variables[0].shape[0] if self._state_variables else _SERIES_COUNT

    @property
    def max_end_count(self) -> int:
        """The maximum number of compared steps per series. It is low for a stateless recurrent model."""
        # Such a model must recompute the whole prefix for each step.
        return 6 if self._receptive_field == math.inf and not self._runs_in_chunks else 32

    @property
    def series_length(self) -> int:
        """The number of steps in each series on which an unbounded stream is compared."""
        return max(self.signature.steady_state_steps, self._fixed_length or 0)

    def select_comparable_steps(self, ends: np.ndarray) -> np.ndarray:
        """Select the prefix lengths at which an unbounded stream can be compared with the model.

        Args:
            ends: The requested lengths, in ascending order.

        Returns:
            `ends` if the model runs on any length. Otherwise a subset of them, or the model's fixed length.

        Raises:
            ExportError: If the stream has no output at any length that the model runs on.
        """
        if self._fixed_length is None:
            return ends
        if self._receptive_field <= self._fixed_length:
            return np.union1d(ends[ends >= self._fixed_length], ends[-1:])
        if self._fixed_length % self.signature.every:
            raise ExportError(
                f"The model runs only on {self._fixed_length} steps, so a stream can be verified only at "
                f"that step. Received: every={self.signature.every}. Pass an `every` that divides "
                f"{self._fixed_length}, or build the model with `keras.Input((None, ...))`."
            )
        return np.array([self._fixed_length])

    def predict_prefixes(self, arrays: Arrays, ends: np.ndarray) -> Arrays:
        """Run the model on prefixes of a batch of series.

        Args:
            arrays: One array for each input.
            ends: The lengths of the prefixes, in ascending order.

        Returns:
            For each output, an array of shape `(series, ends, ...)`.
        """
        series_count = len(arrays[0])
        batch_size = self._state_variables[0].shape[0] if self._state_variables else series_count
        results = []
        for start in range(0, series_count, batch_size):
            batch = [x.take(range(start, start + batch_size), 0, mode="wrap") for x in arrays]
            if self._runs_in_chunks and self._fixed_length is None:
                outputs_by_end = self._predict_chunks(batch, ends)
            else:
                outputs_by_end = [self._predict_prefix(batch, end) for end in ends]
            results.append([np.stack(parts, 1) for parts in zip(*outputs_by_end, strict=True)])
        return [np.concatenate(parts)[:series_count] for parts in zip(*results, strict=True)]

    def _predict_prefix(self, arrays: Arrays, end: int) -> Arrays:
        """Return the outputs for the first `end` steps of `arrays`."""
        # Steps outside the receptive field have no effect, so a fixed-length model needs only the last ones.
        start = max(end - (self._fixed_length or end), 0)
        return self.predict_windows(self.signature.slice_steps(arrays, slice(start, end)))

    def _predict_chunks(self, arrays: Arrays, ends: np.ndarray) -> list[Arrays]:
        """Return a stateful model's outputs at each of `ends`, calling it on successive chunks."""
        outputs_by_end = []
        previous_outputs: Arrays = []
        with self._isolate_variables():
            for start, end in itertools.pairwise([0, *ends]):
                outputs = self._call_model(self.signature.slice_steps(arrays, slice(start, end)))
                for index, previous in enumerate(previous_outputs):
                    if self.signature.outputs[index].has_time_axis:
                        outputs[index] = np.concatenate([previous, outputs[index]], 1)
                previous_outputs = outputs
                outputs_by_end.append(self._slice_output_steps(outputs))
        return outputs_by_end

    @cached_property
    def _fixed_length(self) -> int | None:
        """The input length for a model that does not run on arbitrary lengths; None if it does."""
        signature = self.signature
        [declared_length, *_] = (
            x.shape[1]
            for x, port in zip(self._graph.inputs, signature.inputs, strict=True)
            if port.has_time_axis
        )
        long_length = signature.steady_state_steps + -signature.steady_state_steps % signature.every
        if declared_length is None or self._can_run_on(long_length):
            return None
        is_finite = self._receptive_field < math.inf
        receptive_field = math.ceil(self._receptive_field) if is_finite else signature.receptive_field
        for length in (receptive_field + -receptive_field % self._period, declared_length):
            if self._can_run_on(length):
                return length
        raise ExportError(
            "The model does not run on a long series, so an unbounded stream cannot be verified against it. "
            "Build it with `keras.Input((None, ...))`, or stream over a window."
        )

    def _can_run_on(self, length: int) -> bool:
        """Return whether the model accepts inputs of `length` steps."""
        batch_size = self._state_variables[0].shape[0] if self._state_variables else 1
        zeros = []
        for port in self.signature.inputs:
            leading_shape = (batch_size, length) if port.has_time_axis else (batch_size,)
            zeros.append(np.zeros((*leading_shape, *port.shape), port.dtype))
        try:
            self.predict_windows(zeros)
        except Exception:  # A fixed-length layer may raise any exception type for another length.
            return False
        return True

    @contextmanager
    def _isolate_variables(self) -> Iterator[None]:
        """Enter a scope in which the state starts at zero, and variable updates are discarded on exit."""
        with use_cpu(), disable_cudnn(self._layers), enable_float64_fft():
            zero_state = [(x, ops.zeros(x.shape, x.dtype)) for x in self._state_variables]
            with keras.StatelessScope(zero_state), warnings.catch_warnings(action="ignore"):
                yield

    def _call_model(self, arrays: Arrays) -> Arrays:
        """Return the model's flattened outputs for `arrays`, with half precision cast to float32."""
        arrays = self.signature.select_last_window(arrays)
        if self._perturb:
            arrays = [
                x
                if port.is_integer or port.vocabulary_size
                else np.where(x == port.padding, x, self._perturb(x))
                for x, port in zip(arrays, self.signature.inputs, strict=True)
            ]
        inputs = [
            ops.convert_to_tensor(x, value.dtype) for x, value in zip(arrays, self._graph.inputs, strict=True)
        ]
        # `call` runs the same computation, and skips only the check of the `Input`'s declared length.
        call = self._model.call if self.signature.is_unbounded else self._model
        outputs = tree.flatten(call(self._graph.pack_inputs(inputs), training=False))
        return [
            ops.convert_to_numpy(ops.cast(y, "float32") if "float16" in y.dtype.name else y) for y in outputs
        ]

    def _slice_output_steps(self, outputs: Arrays) -> Arrays:
        """Slice each sequence in `outputs` to the `span` steps that a stream returns at its `delay`."""
        signature = self.signature
        steps = slice(-signature.delay - signature.span, -signature.delay or None)
        return [
            y[:, steps] if signature.chunk and output.has_time_axis else y
            for y, output in zip(outputs, signature.outputs, strict=True)
        ]
