"""Passes that express convolutions and reductions in the forms that TFLite Micro's optimized kernels run.

Each pass takes a float graph and returns an equivalent one. Activations have the shape
`(batch, 1, steps, channels)`, so time is the width axis of the 2D ops.
"""

import math

import numpy as np

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import KERNEL_INDEX, get_weighted_operands
from keras_tcn_layers.types import TIME_AXIS

# `rescale_means` first reduces a longer input with a pooling op, which needs no weights or scratch memory.
_MAX_WEIGHTED_ROWS = 24


def remove_dilations(graph: Graph) -> Graph:
    """Return `graph` without dilated convolutions, which the optimized kernels do not support.

    Layers with a lowering rule are already traced without dilation. This pass handles all other layers.
    """
    return graph.rewrite_ops(_remove_dilation)


def crop_unread_rows(graph: Graph) -> Graph:
    """Return `graph` with trailing input rows sliced off where a strided convolution does not read them.

    CMSIS-NN with Helium fails silently on such inputs.
    """
    return graph.rewrite_ops(_crop_convolution_input)


def convert_reductions_to_pools(graph: Graph) -> Graph:
    """Return `graph` with REDUCE_MAX and MEAN over adjacent axes replaced by pooling ops.

    A MEAN or SUM over the last axis becomes FULLY_CONNECTED. The reduction kernels execute about 95
    instructions per value, and REDUCE_MAX has no int16 kernel.
    """
    return graph.rewrite_ops(_convert_reduction)


def rescale_means(graph: Graph) -> Graph:
    """Return `graph` with a depthwise convolution as the last op of each global average pool.

    The convolution has an independent output scale. A pooling op keeps its input's scale, at which the mean
    of many rows spans only a few int8 quantization steps.
    """
    return graph.rewrite_ops(_convert_global_average)


def _remove_dilation(op: Op) -> list[Op] | None:
    if op.op_type not in ("CONV_2D", "DEPTHWISE_CONV_2D") or not get_weighted_operands(op):
        return None
    height_dilation = op.get_int_option("dilation_h_factor")
    width_dilation = op.get_int_option("dilation_w_factor")
    if height_dilation == width_dilation == 1:
        return None
    undilated_op = op.with_options(dilation_h_factor=1, dilation_w_factor=1)
    x, kernel = op.inputs[:2]
    if x.shape[1] == kernel.shape[1] == 1 and op.get_int_option("stride_w") == 1:
        return _build_polyphase_convolution(undilated_op, width_dilation)
    # In the general case, insert zeros between the taps.
    filter_count, kernel_height, kernel_width, channel_count = kernel.shape
    dilated_height = (kernel_height - 1) * height_dilation + 1
    dilated_width = (kernel_width - 1) * width_dilation + 1
    dilated_kernel = np.zeros((filter_count, dilated_height, dilated_width, channel_count))
    dilated_kernel[:, ::height_dilation, ::width_dilation] = kernel.array
    return [undilated_op.with_input(KERNEL_INDEX, make_constant(dilated_kernel))]


def _build_polyphase_convolution(op: Op, dilation: int) -> list[Op]:
    """Return ops that compute the 1D convolution `op` at `dilation`, with an undilated kernel.

    The time axis is reshaped to `dilation` columns, so that the taps are adjacent in a column. With
    dilation 3, the taps at steps 1, 4 and 7 form the middle column:

        0 1 2
        3 4 5
        6 7 8
    """
    x, kernel, *bias = op.inputs
    batch_size, _, output_steps, filter_count = op.output.shape
    kernel_size = kernel.shape[TIME_AXIS]
    output_height = math.ceil(output_steps / dilation)
    input_height = output_height + kernel_size - 1
    left_padding = (kernel_size - 1) * dilation // 2 if op.options["padding"] == "SAME" else 0
    builder = OpBuilder()
    if x.shape[TIME_AXIS] < input_height * dilation:
        padded_input = x.with_size(input_height * dilation, TIME_AXIS)
        x = builder.add_pad(x, padded_input, leading_padding=[0, 0, left_padding, 0])
    image = builder.add_reshape(x, Tensor((batch_size, input_height, dilation, x.shape[-1])))
    column_kernel = make_constant(kernel.array.swapaxes(1, TIME_AXIS))
    options = {**op.options, "padding": "VALID"}
    y = Tensor((batch_size, output_height, dilation, filter_count))
    builder.add_op(op.op_type, [image, column_kernel, *bias], y, **options)
    if output_height * dilation == output_steps:
        builder.add_reshape(y, op.output)
    else:
        padded_output = builder.add_reshape(y, op.output.with_size(output_height * dilation, TIME_AXIS))
        builder.add_slice(padded_output, 0, TIME_AXIS, op.output)
    return builder.ops


def _crop_convolution_input(op: Op) -> list[Op] | None:
    if op.op_type != "CONV_2D" or op.options["padding"] != "VALID":
        return None
    x, kernel = op.inputs[:2]
    kernel_span = (kernel.shape[TIME_AXIS] - 1) * op.get_int_option("dilation_w_factor") + 1
    read_row_count = (op.output.shape[TIME_AXIS] - 1) * op.get_int_option("stride_w") + kernel_span
    builder = OpBuilder()
    cropped = builder.slice_axis(x, 0, read_row_count, TIME_AXIS)
    return [*builder.ops, op.with_input(0, cropped)]


def _convert_reduction(op: Op) -> list[Op] | None:
    if (
        op.op_type not in ("REDUCE_MAX", "MEAN", "SUM")
        or not op.output.is_float
        or not op.inputs[1].is_constant
    ):
        return None
    x = op.inputs[0]
    axes = np.unique(op.inputs[1].array % max(len(x.shape), 1))
    if not len(axes) or (np.diff(axes) > 1).any():
        return None
    outer_size = math.prod(x.shape[: axes[0]])
    reduced_size = math.prod(x.shape[axes[0] : axes[-1] + 1])
    inner_size = math.prod(x.shape[axes[-1] + 1 :])
    builder = OpBuilder()
    if op.op_type != "REDUCE_MAX" and inner_size == 1:
        kernel = make_constant(np.full((1, reduced_size), 1.0 if op.op_type == "SUM" else 1 / reduced_size))
        bias = make_constant(np.zeros(1))
        y = builder.add_op("FULLY_CONNECTED", [x, kernel, bias], Tensor((outer_size, 1)))
    elif op.op_type == "SUM":
        return None
    else:
        op_type = "MAX_POOL_2D" if op.op_type == "REDUCE_MAX" else "AVERAGE_POOL_2D"
        image = builder.add_reshape(x, Tensor((outer_size, 1, reduced_size, inner_size)))
        y = _add_pool(builder, op_type, image, reduced_size)
    builder.add_reshape(y, op.output)
    return builder.ops


def _convert_global_average(op: Op) -> list[Op] | None:
    if op.op_type != "AVERAGE_POOL_2D" or op.output.shape[1:3] != (1, 1):
        return None
    [x] = op.inputs
    _, height, row_count, channel_count = x.shape
    if height > 1 or op.get_int_option("filter_width") != row_count:
        return None
    builder = OpBuilder()
    pool_size = 1
    if row_count > _MAX_WEIGHTED_ROWS:
        # Choose the pool size that requires the least zero padding.
        min_pool_size = math.ceil(row_count / _MAX_WEIGHTED_ROWS)
        pool_size = min(range(min_pool_size, 4 * min_pool_size), key=lambda size: -row_count % size)
        if padding := -row_count % pool_size:
            x = builder.add_pad(x, x.with_size(row_count + padding, TIME_AXIS))
        x = _add_pool(builder, "AVERAGE_POOL_2D", x, pool_size)
    kernel = make_constant(np.full((1, 1, x.shape[TIME_AXIS], channel_count), pool_size / row_count))
    bias = make_constant(np.zeros(channel_count))
    builder.add_op(
        "DEPTHWISE_CONV_2D",
        [x, kernel, bias],
        op.output,
        padding="VALID",
        stride_h=1,
        stride_w=1,
        depth_multiplier=1,
        activation=op.activation,
    )
    return builder.ops


def _add_pool(builder: OpBuilder, op_type: str, x: Tensor, pool_size: int) -> Tensor:
    """Add an `op_type` op that pools non-overlapping groups of `pool_size` rows, and return its output."""
    y = x.with_size(x.shape[TIME_AXIS] // pool_size, TIME_AXIS)
    return builder.add_op(
        op_type,
        [x],
        y,
        padding="VALID",
        stride_h=1,
        stride_w=pool_size,
        filter_height=1,
        filter_width=pool_size,
    )
