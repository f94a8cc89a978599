"""Executes a plan on a chunk of consecutive windows.

A node's `RowBuffer` contains the rows read from its ring buffer, followed by the computed rows of the chunk's
first window, of its second window, and so on. A cached row is therefore an earlier position in that buffer.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from keras_tcn_layers.graph.nodes import (
    Node,
    OpaqueNode,
    PerStepNode,
    RecurrentNode,
    SeriesNode,
    SlidingWindowNode,
    StaticInputNode,
    UnpackNode,
    ViewNode,
)
from keras_tcn_layers.layers.tensor_ops import slice_axis
from keras_tcn_layers.streaming.gather import PADDING, RowBuffer
from keras_tcn_layers.streaming.plan import Plan, RingBufferSpec
from keras_tcn_layers.streaming.sliding_window import ConvFunction, apply_sliding_window, convolve_with_keras
from keras_tcn_layers.types import TIME_AXIS, BackendTensor


@dataclass(frozen=True)
class ExecutionOptions:
    """Runtime-specific choices of how to express a plan as ops.

    Attributes:
        max_slices: The maximum number of slice ops that are cheaper than one gather.
        convolve: The implementation of convolution.
        scope: Returns a context manager that is entered around the ops of a node.
    """

    max_slices: float = 6
    convolve: ConvFunction = convolve_with_keras
    scope: Callable[[Node], Any] = contextlib.nullcontext


def execute_plan(
    plan: Plan,
    inputs: list[BackendTensor],
    state: Mapping[RingBufferSpec, BackendTensor],
    options: ExecutionOptions,
) -> tuple[list[BackendTensor], list[BackendTensor]]:
    """Execute a plan on one chunk.

    Args:
        plan: The plan to execute.
        inputs: The model's inputs. A streamed input contains only the new samples.
        state: For each ring buffer, its rows at `ring.offsets`, with shape `(batch, 1, rows, width)`.
        options: The runtime-specific options.

    Returns:
        The model's outputs, and the rows to append to each ring buffer of `state`.
    """
    executor = _ChunkExecutor(plan, inputs, state, options)
    for node in plan.temporal_graph.nodes:
        with options.scope(node):
            executor.compute_node(node)
    outputs = [
        executor.get_output(node, rows)
        for node, rows in zip(plan.temporal_graph.outputs, plan.output_rows, strict=True)
    ]
    return outputs, [executor.get_new_rows(ring) for ring in state]


class _ChunkExecutor:
    """The intermediate results of one `execute_plan` call."""

    def __init__(
        self,
        plan: Plan,
        inputs: list[BackendTensor],
        state: Mapping[RingBufferSpec, BackendTensor],
        options: ExecutionOptions,
    ) -> None:
        self._plan = plan
        self._inputs = inputs
        self._options = options
        self._rings = {ring.key: ring for ring in state}
        self._state = {ring.key: tensor for ring, tensor in state.items()}
        self._window_count = 1
        if plan.every:
            series = plan.temporal_graph.series_node
            self._batch_size, row_count = inputs[series.index].shape[:2]
            self._window_count = int(row_count * series.rate) // plan.every
        # Each group of windows forms one batch when an opaque node is computed.
        if plan.is_batch_independent:
            self._window_groups = [slice(None)]
        else:
            self._window_groups = [slice(i, i + 1) for i in range(self._window_count)]
        # The value is None for a mask that turns out to be absent.
        self._buffers: dict[Node, RowBuffer | None] = {}
        # One value per window group.
        self._opaque_values: dict[Node, list[Any]] = {}
        self._new_recurrent_state: dict[tuple[Node, int], BackendTensor] = {}

    def compute_node(self, node: Node) -> None:
        """Compute the planned rows of `node`. Its inputs must already be computed."""
        rows = self._plan.computed_rows.get(node)
        if rows is None or isinstance(node, ViewNode):
            return
        if isinstance(node, OpaqueNode):
            self._opaque_values[node] = [
                self._compute_opaque_value(node, i) for i in range(len(self._window_groups))
            ]
            return
        if not len(rows):  # Consumers read only this node's padding.
            parts = [ops.zeros((self._inputs[0].shape[0], 1, 1, node.width), node.dtype)]
        elif isinstance(node, SlidingWindowNode):
            parts = self._compute_sliding_window(node, rows)
        else:
            results = self._compute_rows(node, rows)
            if results[0] is None:
                self._buffers[node] = None
                return
            parts = [self._reshape_to_rows(y, node) for y in results]
        if (node, 0) in self._state:
            parts = [self._state[node, 0], *parts]
        self._buffers[node] = RowBuffer(parts)

    def get_output(self, node: Node, rows: np.ndarray) -> BackendTensor:
        """Return `rows` of `node`: `(batch, outputs, ...)` for a stream, else in the model's shape."""
        if not isinstance(node, OpaqueNode):
            return self._gather_rows(node, rows, node.shape)
        if not self._plan.every:
            return self._opaque_values[node][0]
        parts = [ops.reshape(y, (self._batch_size, -1, *y.shape[1:])) for y in self._opaque_values[node]]
        return ops.concatenate(parts, 1) if len(parts) > 1 else parts[0]

    def get_new_rows(self, ring: RingBufferSpec) -> BackendTensor:
        """Return the rows that this chunk appends to `ring`."""
        if ring.key in self._new_recurrent_state:
            return ops.reshape(self._new_recurrent_state[ring.key], (-1, 1, 1, ring.width))
        node, _ = ring.key
        buffer, positions = self._locate_rows(node, self._plan.cache_lookups[node].written_rows)
        assert buffer
        return buffer.gather_rows(positions.ravel()[-ring.rows :], self._options.max_slices)

    def _compute_rows(self, node: Node, rows: np.ndarray) -> list[BackendTensor]:
        """Return `rows` of a series, unpack, per-step or recurrent `node`, in one or more parts."""
        if isinstance(node, SeriesNode):
            return [self._inputs[node.index]]
        if isinstance(node, UnpackNode):
            return self._opaque_values[node.inputs[0]]
        if isinstance(node, PerStepNode):
            inputs = [
                self._gather_rows(x, rows, None if node.supports_any_rank else x.shape) for x in node.inputs
            ]
            return [node.function(*inputs)]
        assert isinstance(node, RecurrentNode)
        keys = [(node, i + 1) for i in range(len(node.widths))]
        state = [ops.squeeze(self._state[key], (1, TIME_AXIS)) for key in keys]
        inputs = [self._gather_rows(x, rows, x.shape) for x in node.inputs]
        y, state = node.function(*inputs, state)
        self._new_recurrent_state.update(zip(keys, state, strict=True))
        return [y]

    def _reshape_to_rows(self, y: BackendTensor, node: Node) -> BackendTensor:
        """Return `y` with the dtype of `node` and shape `(batch, 1, rows, width)`."""
        row_count = len(self._plan.computed_rows[node]) * self._window_count
        if isinstance(node, UnpackNode):
            row_count //= len(self._window_groups)
        shape = (1, row_count, node.width)
        y = ops.cast(y, node.dtype)
        return y if tuple(y.shape[1:]) == shape else ops.reshape(y, (-1, *shape))

    def _compute_sliding_window(self, node: SlidingWindowNode, rows: np.ndarray) -> list[BackendTensor]:
        """Return `rows` of `node` for every window, in one or more parts."""
        buffer, positions = self._locate_rows(node.inputs[0], node.get_tap_rows(rows))
        assert buffer
        hop = int((self._plan.every or 0) / node.rate)
        output_rows = np.arange(self._window_count)[:, None] * hop + rows
        return apply_sliding_window(
            node,
            buffer,
            positions.reshape(-1, node.size),
            output_rows.ravel(),
            self._options.max_slices,
            self._options.convolve,
        )

    def _compute_opaque_value(self, node: OpaqueNode, group_index: int) -> Any:
        """Return the value of `node` for one group of windows, which are folded into the batch axis."""
        group = self._window_groups[group_index]
        if isinstance(node, StaticInputNode):
            x = self._inputs[node.index]
            window_count = len(range(self._window_count)[group])
            if window_count == 1:
                return x
            # Every runtime supports concatenation, but not all support tiling.
            repeated = ops.concatenate([ops.expand_dims(x, 1)] * window_count, 1)
            return ops.reshape(repeated, (-1, *x.shape[1:]))
        inputs = []
        for source in node.inputs:
            if isinstance(source, OpaqueNode):
                inputs.append(self._opaque_values[source][group_index])
            else:
                x = self._gather_rows(source, np.arange(source.length), None, group)
                inputs.append(None if x is None else ops.reshape(x, (-1, source.length, *source.shape)))
        return node.function(*inputs)

    def _gather_rows(
        self, node: Node, rows: np.ndarray, row_shape: tuple[int, ...] | None, group: slice = slice(None)
    ) -> BackendTensor:
        """Return `rows` of `node` for each window in `group`, or None for an absent mask.

        The shape is `(batch, rows, *row_shape)`, or `(batch, 1, rows, width)` if `row_shape` is None.
        """
        buffer, positions = self._locate_rows(node, rows)
        if buffer is None:
            return None
        y = buffer.gather_rows(positions[group].ravel(), self._options.max_slices)
        return y if row_shape is None else ops.reshape(y, (-1, y.shape[TIME_AXIS], *row_shape))

    def _locate_rows(self, node: Node, rows: np.ndarray) -> tuple[RowBuffer | None, np.ndarray]:
        """Return the buffer that contains `rows` of `node`, and their positions, `(windows, *rows.shape)`.

        For example, a node computes row 9 of each window, and row 7 is row 9 of two windows earlier. With
        three windows, the buffer contains two cached rows and three computed rows. Row 9 is then at
        positions 2, 3 and 4, and row 7 at positions 0, 1 and 2.
        """
        in_bounds = (rows >= 0) & (rows < node.length)
        if isinstance(node, ViewNode):
            source_rows = np.where(in_bounds, node.get_tap_rows(rows)[..., 0], -1)
            buffer, positions = self._locate_rows(node.inputs[0], source_rows)
            if node.fold == 1:
                return buffer, positions
            assert buffer
            subrows = (node.start + rows * node.stride) % node.fold
            positions = np.where(positions == PADDING, PADDING, positions * node.fold + subrows)
            return buffer.unfold_rows(node.fold), positions

        computed_rows = self._plan.computed_rows[node]
        windows = np.arange(self._window_count).reshape(-1, *[1] * rows.ndim)
        positions = windows * len(computed_rows) + np.searchsorted(computed_rows, rows)
        if lookup := self._plan.cache_lookups.get(node):
            ascending_offsets = np.array(self._rings[node, 0].offsets[::-1])
            indices = np.searchsorted(lookup.rows, rows).clip(max=len(lookup.rows) - 1)
            age = lookup.age[indices]
            slot = lookup.slot[indices]
            # A cached row comes from an earlier window of this chunk, or else from the ring buffer. Both
            # positions are relative to the first computed row, so those in the ring buffer are negative.
            written_positions = np.searchsorted(computed_rows, lookup.written_rows)
            chunk_positions = (windows - age) * len(computed_rows) + written_positions[slot]
            offsets = (age - windows) * len(lookup.written_rows) - slot
            ring_positions = -1 - np.searchsorted(ascending_offsets, offsets)
            cached_positions = np.where(windows >= age, chunk_positions, ring_positions)
            is_cached = lookup.rows[indices] == rows
            positions = np.where(is_cached, cached_positions, positions) + len(ascending_offsets)
        return self._buffers[node], np.where(in_bounds, positions, PADDING)


def append_to_ring(ring: BackendTensor, new_rows: BackendTensor) -> BackendTensor:
    """Return the ring buffer `ring` with `new_rows` appended and the same number of old rows dropped."""
    new_count = new_rows.shape[TIME_AXIS]
    kept_count = ring.shape[TIME_AXIS] - new_count
    if not kept_count:
        return new_rows
    return ops.concatenate([slice_axis(ring, new_count, kept_count), new_rows], TIME_AXIS)
