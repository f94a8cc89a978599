"""`Stream`, which runs a trained Keras model incrementally on new samples."""

import copy
import math
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.graph.audio import get_frame_step
from keras_tcn_layers.graph.keras_graph import KerasGraph, SymbolicTensor, iter_nested_layers
from keras_tcn_layers.graph.layer_traits import is_arithmetic
from keras_tcn_layers.graph.nodes import Node, OpaqueNode, PerStepNode
from keras_tcn_layers.runtime import Arrays, Port, Runner
from keras_tcn_layers.streaming.compilation import CompiledStep, Tensors, compile_step, pack_ring_buffers
from keras_tcn_layers.streaming.cost_report import describe_cost
from keras_tcn_layers.streaming.executor import ExecutionOptions, append_to_ring, execute_plan
from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.streaming.planner import Planner, StreamOptions, check_repeats
from keras_tcn_layers.validation import MAX_WIDTH, validate_int

# Each block size is compiled separately. After this many sizes, new ones are split into powers of two.
_MAX_EXACT_BLOCK_SIZES = 4
# Longer blocks are faster, until their graph or their memory grows too large.
_MAX_BLOCK_WINDOWS = 1024
_MAX_BATCH_DEPENDENT_WINDOWS = 4
_MAX_BLOCK_VALUES = 2**22
_MAX_BLOCK_REPEATS = 32
# A block is fused only if it has at most this many steps across the batch.
_MAX_FUSED_STEPS = 16
# Ring buffers are copied once per block, which costs little compared with Keras's overhead.
_COPY_COST = 1


class Stream(Runner):
    """Runs a model incrementally: each call accepts new samples and returns the outputs that they complete.

    Each output equals the model's output on the window that ends at that sample, but only the values that
    the new samples change are computed. A call accepts shape `(batch, n, features)` for any `n`, and returns
    NumPy arrays of shape `(batch, outputs, ...)`. A call that raises an error leaves the state unchanged.
    `copy.deepcopy` returns a stream that continues independently.

    A non-streamed input is passed at each call: either one value, `(batch, ...)`, or one for each window
    that the call completes, `(batch, windows, ...)`. An input with a separate time axis, such as
    known-future covariates, requires the second form if the call completes several windows.

    Args:
        model: A built model. The stream copies its weights at construction and at each `reset`.
        batch_size: The number of series that are streamed in parallel.
        every: The number of samples between windows, which end at steps `every - 1`, `2 * every - 1`, ...
            None means 1, or the frame step if the model starts with `LogMel`.
        delay: For a sequence output, the number of steps between the returned step and the end of the
            window. None means 0, but raises an error if the output is not causal.
        span: For a sequence output, the number of steps returned per window. The newest is at `delay`.
        length: The window length, for a model that accepts any sequence length.
        unbounded: Whether to use the entire history instead of a window.

    Attributes:
        cached: Whether the stream caches anything other than its inputs.
        warmup: The number of outputs that precede the first full window.
        every: The number of samples between windows.
        span: The number of outputs per window.
        model: The Keras model.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If an argument is invalid, or the model cannot be streamed with these arguments.

    >>> from keras_tcn_layers import TCN
    >>> model = keras.Sequential([keras.Input((16, 3)), TCN([8, 8], return_sequences=True)])
    >>> stream = Stream(model)
    >>> stream.cached, stream.warmup, stream(np.zeros((1, 5, 3))).shape
    (True, 15, (1, 5, 8))
    """

    def __init__(
        self,
        model: keras.Model,
        batch_size: int = 1,
        *,
        every: int | None = None,
        delay: int | None = None,
        span: int = 1,
        length: int | None = None,
        unbounded: bool = False,
    ) -> None:
        batch_size = validate_int("batch_size", batch_size, MAX_WIDTH)
        options = StreamOptions(every, delay, span, length, unbounded)
        self._snapshot = _ModelSnapshot(model, options, batch_size)
        planner = self._snapshot.planner
        self.cached = self._snapshot.plan.cached
        self.warmup = planner.warmup * planner.span
        self.every = planner.every
        self.span = planner.span
        self.model = model
        temporal_graph = planner.temporal_graph
        graph = temporal_graph.keras_graph
        outputs = [
            _create_output_port(name, tensor, node)
            for name, tensor, node in zip(
                graph.output_names, graph.outputs, temporal_graph.outputs, strict=True
            )
        ]
        super().__init__(
            temporal_graph.get_ports(), outputs, graph.output_structure, batch_size, planner.every
        )
        self._state = self._snapshot.initial_state

    @property
    def reason(self) -> str:
        """A description of the cost per output, and of the changes that would reduce it."""
        return self._snapshot.cost_description

    def reset(self) -> None:
        """Discard all samples received so far, and load the model's current weights."""
        super().reset()
        self._snapshot = self._snapshot.with_current_weights()
        self._state = self._snapshot.initial_state

    def run(self, arrays: Arrays) -> Arrays:
        """Run `Runner.run` on `arrays`, and restore the state if any block raises an error."""
        previous_state = self._state
        try:
            return super().run(arrays)
        except BaseException:
            self._state = previous_state
            raise

    def __repr__(self) -> str:
        return f"Stream({self.reason}; warmup={self.warmup})"

    def __deepcopy__(self, memo: Any) -> Stream:
        # Each call replaces the state and never mutates it, so copies can share it.
        return copy.copy(self)

    def _choose_chunk_count(self, available_count: int) -> int:
        chunk_count = min(available_count, self._snapshot.max_window_count)
        compiled_steps = self._snapshot.compiled_steps
        if chunk_count in compiled_steps or len(compiled_steps) < _MAX_EXACT_BLOCK_SIZES:
            return chunk_count
        return 1 << (chunk_count.bit_length() - 1)

    def _run_block(self, arrays: Arrays) -> Arrays:
        window_count = arrays[self._series_index].shape[1] // self._snapshot.planner.every
        outputs, self._state = self._snapshot.run_step(window_count, arrays, self._state)
        return outputs


def _create_output_port(name: str, tensor: SymbolicTensor, node: Node) -> Port:
    """Return the `Port` of the model output `tensor`, which `node` computes."""
    shape: Any = tensor.shape[1 if isinstance(node, OpaqueNode) else 2 :]
    return Port(name, shape, np.dtype(tensor.dtype.replace("bfloat16", "float32")), streamed=True)


def _compute_max_window_count(plan: Plan, batch_size: int) -> int:
    """Return the maximum number of windows per block, which limits the graph's size and memory."""
    if not plan.is_batch_independent:
        graph_limit = _MAX_BATCH_DEPENDENT_WINDOWS
    elif plan.count_repeats(2) > 1:
        graph_limit = _MAX_BLOCK_REPEATS // plan.count_repeats(1)
    else:
        graph_limit = _MAX_BLOCK_WINDOWS
    values_per_window = batch_size * sum(map(plan.count_values, plan.computed_rows))
    return max(1, min(graph_limit, _MAX_BLOCK_VALUES // max(values_per_window, 1)))


class _ModelSnapshot:
    """A model's plan, a copy of its weights, and the step compiled from them for each block size."""

    def __init__(self, model: keras.Model, options: StreamOptions, batch_size: int) -> None:
        self._model = model
        self._options = options
        self._batch_size = batch_size
        self.planner = Planner(KerasGraph(model), options, _COPY_COST)
        self.plan = plan = self.planner.find_fastest_plan()
        check_repeats(plan, 1)
        self._weights = [np.array(weight) for weight in model.get_weights()]

        # Seeds are written back to the model after each call, so that streams and their copies never repeat
        # random numbers. Only a batch-dependent node can be random.
        self._seeds = []
        if not plan.is_batch_independent:
            variables = {id(x): x for layer in iter_nested_layers(model) for x in layer.variables}
            self._seeds = [variable for variable in variables.values() if "seed_generator" in variable.path]

        self._ring_specs = plan.get_ring_specs(1, read_all_rows=True)
        self._initial_rings = [
            ops.zeros((batch_size, 1, spec.length, spec.width), spec.dtype) for spec in self._ring_specs
        ]
        self.initial_state = pack_ring_buffers(self._initial_rings)
        # Keyed by the number of windows per block.
        self.compiled_steps: dict[int, CompiledStep] = {}
        self.max_window_count = _compute_max_window_count(plan, batch_size)
        self._is_fusable = all(
            node.call is None or (is_arithmetic(node.call.operation) and not node.call.kwargs.get("training"))
            for node in plan.computed_rows
            if isinstance(node, PerStepNode | OpaqueNode)
        )

    @cached_property
    def cost_description(self) -> str:
        return describe_cost(self.planner, self.plan)

    def with_current_weights(self) -> _ModelSnapshot:
        """Return this snapshot if the model's weights are unchanged, or else a new snapshot."""
        pairs = zip(self._weights, self._model.get_weights(), strict=True)
        if all(old.tobytes() == new.tobytes() for old, new in pairs):
            return self
        return _ModelSnapshot(self._model, self._options, self._batch_size)

    def run_step(self, window_count: int, arrays: Arrays, state: Tensors) -> tuple[Arrays, Tensors]:
        """Return the outputs and the new state for a block of `window_count` windows."""
        if self._seeds:
            arrays = arrays + [ops.convert_to_numpy(seed.value) for seed in self._seeds]
        if window_count not in self.compiled_steps:
            step_count = window_count * math.ceil(self.planner.every / get_frame_step(self._model))
            should_fuse = self._is_fusable and step_count * self._batch_size <= _MAX_FUSED_STEPS
            self.compiled_steps[window_count] = compile_step(
                self._compute_step, arrays, self._initial_rings, should_fuse
            )
        outputs, state = self.compiled_steps[window_count](arrays, state)
        for seed in reversed(self._seeds):
            seed.assign(outputs.pop())
        return outputs, state

    def _compute_step(self, inputs: Tensors, rings: Tensors) -> tuple[Tensors, Tensors]:
        """Return the outputs and the updated `rings`. The seeds follow both `inputs` and the outputs."""
        input_count = len(inputs) - len(self._seeds)
        variables = [*self._model.weights, *self._seeds]
        values = [*self._weights, *inputs[input_count:]]
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            state = dict(zip(self._ring_specs, rings, strict=True))
            outputs, new_rows = execute_plan(self.plan, inputs[:input_count], state, ExecutionOptions())
        seeds = [scope.get_current_value(seed) for seed in self._seeds]
        return outputs + seeds, list(map(append_to_ring, rings, new_rows, strict=True))
