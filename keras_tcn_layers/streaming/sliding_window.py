"""Computes a convolution or a pool at arbitrary rows, as a few unpadded ops on rearranged input rows."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from keras import ops

from keras_tcn_layers.graph.nodes import SlidingFunction, SlidingWindowNode
from keras_tcn_layers.layers.convolution import ConvWeights, convolve_rows
from keras_tcn_layers.layers.tensor_ops import slice_axis
from keras_tcn_layers.streaming.gather import PADDING, RowBuffer, count_operations, find_runs
from keras_tcn_layers.types import TIME_AXIS, BackendTensor

# Copying this many values, or reading them as weights, costs about as much as dispatching one op.
_VALUES_PER_OP = 1000
_MAX_RUNS = 8

# The signature of `convolve_with_keras`.
type ConvFunction = Callable[[BackendTensor, ConvWeights, int, int, int], BackendTensor]


@dataclass(frozen=True)
class _InputLayout:
    """An arrangement of input rows in which tap j of output i is `positions[i * stride + j * dilation]`."""

    positions: np.ndarray
    output_count: int
    stride: int
    dilation: int

    @classmethod
    def from_taps(cls, taps: np.ndarray, stride: int, dilation: int) -> _InputLayout | None:
        """Return the layout of `taps`, `(outputs, taps)`, or None if two positions conflict at one index.

        >>> _InputLayout.from_taps(np.array([[-1, 0, 1], [1, 2, 3]]), stride=2, dilation=1).positions.tolist()
        [-1, 0, 1, 2, 3]
        """
        indices = np.arange(len(taps))[:, None] * stride + np.arange(taps.shape[1]) * dilation
        positions = np.full(indices.max() + 1, PADDING)
        positions[indices] = taps
        return cls(positions, len(taps), stride, dilation) if (positions[indices] == taps).all() else None


def convolve_with_keras(
    x: BackendTensor, weights: ConvWeights, output_count: int, stride: int, dilation: int
) -> BackendTensor:
    """Apply an unpadded convolution with Keras ops, as a matmul if the outputs' taps are disjoint and dense.

    Args:
        x: The input, with shape `(batch, 1, rows, width)`.
        weights: The kernel, bias and activation.
        output_count: The number of output rows.
        stride: The number of input rows between consecutive outputs.
        dilation: The number of input rows between consecutive taps.

    Returns:
        A tensor of shape `(batch, 1, output_count, filters)`.
    """
    kernel = ops.convert_to_tensor(weights.kernel, x.dtype)
    bias = None if weights.bias is None else ops.convert_to_tensor(weights.bias, x.dtype)
    weights = replace(weights, kernel=kernel, bias=bias)
    if weights.depthwise or dilation > 1 or (stride != weights.taps and output_count > 1):
        return convolve_rows(x, weights, 0, output_count, stride, dilation)
    matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
    y = weights.apply_bias_and_activation(ops.matmul(ops.reshape(x, (-1, matrix.shape[0])), matrix))
    return ops.reshape(y, (-1, 1, output_count, matrix.shape[1]))


def apply_sliding_window(
    node: SlidingWindowNode,
    buffer: RowBuffer,
    taps: np.ndarray,
    output_rows: np.ndarray,
    max_slices: float,
    convolve: ConvFunction,
) -> list[BackendTensor]:
    """Compute some rows of a convolution, pool or other sliding-window function.

    Args:
        node: The node to compute.
        buffer: The rows of its input.
        taps: The position in `buffer` of each tap of each output, with shape `(outputs, taps)`.
        output_rows: The row index of each output, counted continuously across the chunk's windows.
        max_slices: The maximum number of slice ops that are cheaper than one gather.
        convolve: The implementation of convolution.

    Returns:
        Consecutive parts of the output, each with shape `(batch, 1, rows, width)`.
    """
    operator = node.operator
    if isinstance(operator, list):
        # Trim the leading and trailing kernel taps that read only padding.
        used_taps = np.flatnonzero((taps != PADDING).any(0))
        tap_range = slice(used_taps[0], used_taps[-1] + 1) if len(used_taps) else slice(1)
        taps = taps[:, tap_range]
        operator = [replace(weights, kernel=weights.kernel[tap_range]) for weights in operator]

    parts = []
    for layout in _choose_layouts(node, buffer, taps, output_rows, max_slices):
        x = buffer.gather_rows(layout.positions, max_slices)
        if isinstance(operator, SlidingFunction):
            x = ops.reshape(x, (-1, len(layout.positions), *node.inputs[0].shape))
            # An audio front end reads its samples uncast, whatever its output dtype is.
            if not node.needs_float:
                x = ops.cast(x, node.dtype)
            y = operator.function(x, layout.output_count, layout.stride)
            parts.append(ops.reshape(y, (-1, 1, layout.output_count, node.width)))
        elif isinstance(operator, str):
            pool = ops.max_pool if operator == "max" else ops.average_pool
            x = ops.cast(x, node.dtype)
            parts.append(pool(x, (1, node.size), (1, layout.stride), "valid", "channels_last"))
        else:
            x = ops.cast(x, node.dtype)
            group_width = buffer.width // len(operator)
            groups = []
            for i, weights in enumerate(operator):
                group_input = slice_axis(x, i * group_width, group_width, axis=3)
                groups.append(
                    convolve(group_input, weights, layout.output_count, layout.stride, layout.dilation)
                )
            parts.append(ops.concatenate(groups, -1) if len(groups) > 1 else groups[0])

    if operator == "average" and (taps == PADDING).any():  # Average pooling excludes padding from the mean.
        correction = node.size / (taps != PADDING).sum(1, keepdims=True)
        return [ops.concatenate(parts, TIME_AXIS) * ops.convert_to_tensor(correction, node.dtype)]
    return parts


def _choose_layouts(
    node: SlidingWindowNode, buffer: RowBuffer, taps: np.ndarray, output_rows: np.ndarray, max_slices: float
) -> list[_InputLayout]:
    """Return the cheapest layouts that cover `taps`: output-major, tap-major, or one per run of outputs."""
    output_count, kernel_size = taps.shape
    candidates = [[_InputLayout.from_taps(taps, kernel_size if output_count > 1 else 1, 1)]]
    if output_count > 1 and kernel_size > 1:
        candidates.append([_InputLayout.from_taps(taps, 1, output_count)])
        candidates.append(_make_layouts_per_run(node, taps, output_rows))

    def estimate_cost(layouts: list[_InputLayout]) -> float:
        slice_plans = [buffer.plan_slices(layout.positions, max_slices) for layout in layouts]
        slice_cost = sum(max_slices if runs is None else count_operations(runs) for runs in slice_plans)
        kernel_cost = sum(3 if layout.dilation > 1 else 2 for layout in layouts)
        value_count = sum(len(layout.positions) * buffer.width + node.macs for layout in layouts)
        return slice_cost + kernel_cost + value_count / _VALUES_PER_OP

    supports_dilation = isinstance(node.operator, list)
    valid_candidates = []
    for candidate in candidates:
        layouts = [x for x in candidate if x is not None and (supports_dilation or x.dilation == 1)]
        if layouts and len(layouts) == len(candidate):
            valid_candidates.append(layouts)
    return min(valid_candidates, key=estimate_cost)


def _make_layouts_per_run(
    node: SlidingWindowNode, taps: np.ndarray, output_rows: np.ndarray
) -> list[_InputLayout | None]:
    """Return one layout per evenly spaced run of `output_rows`. Adjacent short runs share a layout."""
    kernel_size = taps.shape[1]
    layouts = []
    all_runs = find_runs(output_rows, _MAX_RUNS) or []
    for is_long, group in itertools.groupby(all_runs, lambda run: run.length > 2):
        runs = list(group)
        if not is_long:
            stop = runs[-1].start + runs[-1].length
            layouts.append(_InputLayout.from_taps(taps[runs[0].start : stop], kernel_size, 1))
            continue
        for start, length, step in runs:
            # Evenly spaced outputs read a subgrid of the input. For example, stride 4 with dilation 6 reads
            # every second row, and on those rows it is stride 2 with dilation 3.
            spacing = np.gcd(step * node.stride, node.dilation)
            stride = int(step * node.stride // spacing)
            dilation = int(node.dilation // spacing)
            shares_inputs = stride < kernel_size and dilation < length * stride
            if not shares_inputs:
                stride = kernel_size
                dilation = 1
            layouts.append(_InputLayout.from_taps(taps[start : start + length], stride, dilation))
    return layouts
