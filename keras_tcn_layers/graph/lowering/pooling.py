"""Lowering rules for local and global pooling layers."""

import math

import keras
import numpy as np
from keras import layers, ops

from keras_tcn_layers.graph.keras_graph import Call
from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder
from keras_tcn_layers.graph.lowering.geometry import AxisGeometry
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import (
    GlobalPoolNode,
    Node,
    PerStepNode,
    PoolType,
    SlidingWindowNode,
    ViewNode,
)
from keras_tcn_layers.types import BackendTensor

# If two stages save fewer row reads per call, the overhead of the second stage exceeds the saving.
_MIN_SAVED_ROWS = 24


@register_rule(layers.MaxPooling1D, layers.AveragePooling1D)
@register_rule(layers.MaxPooling2D, layers.AveragePooling2D, input_rank=4)
def lower_pooling(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the pooling layer of `builder`. A 2-D layer pools the bins of each row, and then over time."""
    layer = builder.layer
    x = builder.input_node
    is_average = isinstance(layer, layers.AveragePooling1D | layers.AveragePooling2D)
    if is_average and layer.padding == "same" and keras.backend.backend() == "torch":
        return None  # Keras pads this case differently on the torch backend.
    pool_type: PoolType = "average" if is_average else "max"
    if len(x.shape) == 2:
        x = _pool_bins(builder, x, pool_type)
    return MaskedNode(builder.apply_sliding_window(x, pool_type, AxisGeometry.from_layer(layer, 0, x.length)))


@register_rule(layers.GlobalMaxPooling1D, layers.GlobalAveragePooling1D)
def lower_global_pooling(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the global pooling layer of `builder` to two stages, so that a stream can cache the first.

    For 70 rows, the first stage pools groups of 7 rows, and the second pools the 10 results. A new sample
    then requires one new result of the first stage, so a call reads 7 + 10 rows instead of 70.

    Returns:
        The output. None if the stream has no sliding window; if the layer has a mask, a cast or `keepdims`;
        or if two stages save too little.
    """
    x = builder.input_node
    every = builder.context.every
    if builder.context.is_unbounded or every is None:
        return None
    if builder.mask is not None or x.dtype != builder.dtype or builder.layer.keepdims:
        return None
    rows_per_shift = int(math.lcm(every, x.period) / x.rate)
    group_size = _choose_group_size(len(x.padding_free_rows), rows_per_shift)
    group_count = len(x.padding_free_rows) // group_size
    if group_count * (group_size - 1) - group_size < _MIN_SAVED_ROWS:
        return None
    pool_type: PoolType = "max" if isinstance(builder.layer, layers.GlobalMaxPooling1D) else "average"
    return MaskedNode(_build_two_stage_pool(builder.call, x, pool_type, group_size, group_count))


def _pool_bins(builder: NodeBuilder, x: Node, pool_type: PoolType) -> Node:
    """Return `x` with each `(bins, channels)` row pooled along its bins, as the builder's 2-D layer does."""
    bin_axis = AxisGeometry.from_layer(builder.layer, 1, x.shape[0])
    if bin_axis.size == bin_axis.stride == 1:
        return x
    pool = ops.average_pool if pool_type == "average" else ops.max_pool

    def pool_rows(rows: BackendTensor) -> BackendTensor:
        rows = ops.cast(rows, builder.dtype)
        return pool(rows, (1, bin_axis.size), (1, bin_axis.stride), bin_axis.padding, "channels_last")

    shape = (bin_axis.output_length, x.shape[1])
    return PerStepNode(builder.call, [x], shape, builder.dtype, pool_rows, supports_any_rank=False)


def _build_two_stage_pool(
    call: Call, x: Node, pool_type: PoolType, group_size: int, group_count: int
) -> GlobalPoolNode:
    """Return the global pool of `x`, whose first stage pools `group_count` groups of `group_size` rows."""
    start = x.padding_free_rows.start
    stop = start + group_count * group_size
    groups = SlidingWindowNode(
        call, x, pool_type, x.dtype, size=group_size, length=group_count, start=start, stride=group_size
    )
    # Rows that depend on padding, and those that do not fill a group, go directly to the second stage.
    leading_rows = ViewNode(call, x, length=start, start=0)
    trailing_rows = ViewNode(call, x, length=x.length - stop, start=stop)
    partial_results = [node for node in (leading_rows, groups, trailing_rows) if node.length]
    # The number of rows of `x` that each row of the second stage's input represents.
    row_counts = np.concatenate(
        [np.full(node.length, group_size if node is groups else 1) for node in partial_results]
    )

    def pool_partial_results(*tensors: BackendTensor) -> BackendTensor:
        rows = ops.concatenate(tensors, 1) if len(tensors) > 1 else tensors[0]
        if pool_type == "max":
            y = ops.max_pool(rows, len(row_counts), 1, "valid", "channels_last")
        else:
            kernel = np.tile((row_counts / x.length)[:, None, None], (1, x.width, 1))
            y = ops.depthwise_conv(
                rows, ops.convert_to_tensor(kernel, rows.dtype), 1, "valid", "channels_last"
            )
        return ops.reshape(y, (-1, *call.outputs[0].shape[1:]))

    return GlobalPoolNode(call, x, partial_results, pool_partial_results)


def _choose_group_size(row_count: int, rows_per_shift: int) -> int:
    """Return the multiple of `rows_per_shift` that minimizes the rows read per call to pool `row_count` rows.

    >>> _choose_group_size(70, 1), _choose_group_size(71, 1), _choose_group_size(70, 4)
    (7, 7, 8)
    """

    def estimate_cost(group_size: int) -> float:
        group_count, remainder = divmod(row_count, group_size)
        # A remainder also requires a concatenation, and a longer ring buffer before the first stage.
        remainder_cost = 2 + remainder / 2 if remainder else 0
        return group_size + group_count + remainder_cost

    max_size = rows_per_shift + 2 * math.isqrt(row_count)
    return min(range(rows_per_shift, max_size + 1, rows_per_shift), key=estimate_cost)
