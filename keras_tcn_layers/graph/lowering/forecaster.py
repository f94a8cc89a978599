"""The lowering rule for `Forecaster`.

Per-step and sliding stages become nodes that a stream can cache. The others are computed once per output.
Only the encoder and the decoder may be quantized: the other stages resolve small changes of a large level.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_tcn_layers.graph.affine import to_float64
from keras_tcn_layers.graph.forecast_calls import get_future_input
from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import Node, OpaqueNode, TensorFunction, ViewNode
from keras_tcn_layers.layers.convolution import ConvWeights
from keras_tcn_layers.layers.forecaster import Forecaster
from keras_tcn_layers.layers.step_grid import EVERY_STEP
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.schedules.receptive_field import compute_dependencies
from keras_tcn_layers.types import BackendTensor

# One matrix product per target is many times faster than a single depthwise convolution, unless there are so
# many targets, with kernels so small, that the per-op overhead dominates.
_MAX_SMALL_MATMUL_COUNT = 8
_SMALL_KERNEL_SIZE = 2000


@register_rule(Forecaster)
def lower_forecaster(builder: NodeBuilder) -> MaskedNode:
    """Lower the `Forecaster` call of `builder`.

    Raises:
        ValueError: If the layer has not been adapted.
    """
    layer: Forecaster = builder.layer
    if not to_float64(layer.adapted):
        raise ValueError(layer.unadapted_message)
    builder = builder.drop_mask()
    x = builder.input_node
    if x.dtype != builder.dtype:
        x = _map_in_float(builder, lambda rows: ops.cast(rows, builder.dtype), x)
    future_input = get_future_input(builder.call)
    future = []
    if future_input:
        future_node = builder.inputs[future_input].node
        future = [_compute_in_float(builder, lambda values: ops.cast(values, builder.dtype), [future_node])]

    newer_rows = _select_last_rows(builder, x, x.length - 1)
    older_rows = ViewNode(builder.call, x, x.length - 1, start=0)
    last_step = _select_last_rows(builder, x, 1)
    differences = _map_in_float(builder, layer.compute_differences, newer_rows, older_rows)
    target_count = len(layer.columns)
    target_differences = _map_in_float(builder, layer.select_targets, differences, width=target_count)
    change = _lower_linear_path(builder, differences, target_differences, last_step, future)
    gain = []
    if layer.uses_gain:
        gain_rows = _select_last_rows(builder, target_differences, layer.steps - 1)
        gain = [_compute_in_float(builder, layer.compute_gain, [gain_rows])]

    hidden = _lower_encoder(builder, differences, newer_rows, gain)
    if layer.decoder:
        targets = _map_in_float(builder, layer.select_targets, x, width=target_count)
        inputs = [_select_last_rows(builder, targets, layer.steps), last_step, change, *gain, *future]
        hidden = _lower_decoder(
            builder, _compute_in_float(builder, layer.compute_decoder_inputs, inputs), hidden
        )
    forecast = _compute_in_float(builder, layer.combine_paths, [last_step, change, hidden, *gain])
    forecast.set_macs(math.prod(layer.head.kernel.shape) * (layer.horizon if layer.decoder else 1))
    return MaskedNode(forecast)


def _lower_linear_path(
    builder: NodeBuilder, differences: Node, target_differences: Node, last_step: Node, future: Sequence[Node]
) -> Node:
    """Return the node of `Forecaster.compute_linear_change`. `future` is empty without future covariates."""
    layer: Forecaster = builder.layer
    inputs = target_differences
    if future:
        inputs = _map_in_float(builder, layer.compute_linear_inputs, differences, width=inputs.width)
    kernel = to_float64(layer.get_linear_kernel() if layer.has_reversion else layer.kernel)
    lag_count, *output_shape = kernel.shape
    products = builder.build_sliding_window_node(
        inputs, _split_linear_kernel(kernel), size=lag_count, length=inputs.length - lag_count + 1
    )
    products.needs_float = True

    def compute_change(
        last_step: BackendTensor, product: BackendTensor, *future: BackendTensor
    ) -> BackendTensor:
        return layer.compute_linear_change(last_step, ops.reshape(product, (-1, *output_shape)), *future)

    return _compute_in_float(
        builder, compute_change, [last_step, _select_last_rows(builder, products, 1), *future]
    )


def _lower_encoder(builder: NodeBuilder, differences: Node, newer_rows: Node, gain: Sequence[Node]) -> Node:
    """Return the node of the encoder's `(batch, filters)` output. `gain` is empty unless `uses_gain`."""
    layer: Forecaster = builder.layer
    if layer.normalizes_windows:
        # The inputs depend on the window's gain, so no step can be cached.
        windows = [_select_last_rows(builder, node, layer.steps - 1) for node in (differences, newer_rows)]
        inputs = _compute_in_float(builder, layer.compute_encoder_inputs, [*windows, *gain])
        encoded = OpaqueNode(builder.call, [inputs], layer.tcn)
        encoded.set_macs(_count_tcn_macs(layer.tcn, layer.steps - 1))
        return encoded
    inputs = differences
    if layer.covariate_columns:
        width = differences.width + len(layer.covariate_columns)
        inputs = _map_in_float(builder, layer.compute_encoder_inputs, differences, newer_rows, width=width)
    rows = layer.tcn.compute_steps(inputs, builder, EVERY_STEP)
    return builder.select_row(rows, rows.length - 1)


def _lower_decoder(builder: NodeBuilder, decoder_inputs: Node, encoded: Node) -> Node:
    """Return the node of `Forecaster.run_decoder`."""
    layer: Forecaster = builder.layer
    assert layer.decoder_projection and layer.decoder_tcn

    def run_decoder(inputs: BackendTensor, tcn_output: BackendTensor) -> BackendTensor:
        return layer.run_decoder(inputs, ops.cast(tcn_output, layer.compute_dtype))

    decoded = OpaqueNode(builder.call, [decoder_inputs, encoded], run_decoder)
    projection_macs = layer.horizon * math.prod(layer.decoder_projection.kernel.shape)
    decoded.set_macs(projection_macs + _count_tcn_macs(layer.decoder_tcn, layer.horizon))
    return decoded


def _map_in_float(
    builder: NodeBuilder, function: TensorFunction, *inputs: Node, width: int | None = None
) -> Node:
    """Return the result of `builder.map_steps`, marked to stay in float."""
    node = builder.map_steps(function, *inputs, width=width)
    node.needs_float = True
    return node


def _compute_in_float(builder: NodeBuilder, function: TensorFunction, inputs: Sequence[Node]) -> Node:
    """Return a node that applies `function` to `inputs` once per output, and stays in float."""
    node = OpaqueNode(builder.call, inputs, function)
    node.needs_float = True
    return node


def _select_last_rows(builder: NodeBuilder, x: Node, row_count: int) -> Node:
    """Return a view of the last `row_count` rows of `x`."""
    return ViewNode(builder.call, x, row_count, start=x.length - row_count)


def _count_tcn_macs(tcn: TCN, step_count: int) -> int:
    """Return the multiply-accumulates of one call of the encoder or decoder `tcn` on `step_count` steps."""
    row_counts = [step_count] * 2 * len(tcn.blocks)
    if not tcn.return_sequences:
        bitsets = compute_dependencies(tcn.schedule.blocks, tcn.skip_sum, step_count, step_count - 1)
        row_counts = [bitset.bit_count() for bitset in bitsets[1:]]
    macs = 0
    for block, first_count, second_count in zip(tcn.blocks, row_counts[::2], row_counts[1::2], strict=True):
        first_conv, second_conv = block.convs
        for conv, row_count in (
            (first_conv, first_count),
            (second_conv, second_count),
            (block.projection, second_count),
        ):
            if conv:
                macs += row_count * math.prod(conv.kernel.shape)
    return macs


def _split_linear_kernel(kernel: np.ndarray) -> list[ConvWeights]:
    """Return the `(lags, targets, horizon)` `kernel` as one group per target, or as one depthwise group."""
    groups = [ConvWeights(kernel[:, [index]]) for index in range(kernel.shape[1])]
    if len(groups) > _MAX_SMALL_MATMUL_COUNT and groups[0].kernel.size < _SMALL_KERNEL_SIZE:
        return [ConvWeights(kernel, depthwise=True)]
    return groups
