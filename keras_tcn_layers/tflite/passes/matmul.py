"""Selection between FULLY_CONNECTED and CONV_2D for each kernel, for TFLite Micro.

For a single output row, FULLY_CONNECTED executes a third fewer instructions and needs no RAM for scales.
However, it must have a per-tensor scale: the Arduino library silently applies one scale to a per-channel
kernel, and CMSIS-NN has no per-channel int16 kernel.
"""

import functools
import math

import numpy as np

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import ABSENT, Graph, Op, Shape, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands


def select_matmul_ops(graph: Graph, max_filter_ratio: float = math.inf) -> Graph:
    """Use FULLY_CONNECTED for kernels whose filters can share a scale, and CONV_2D for the others.

    Args:
        graph: A float graph. Its convolutions are converted only if they have a single output row.
        max_filter_ratio: The maximum ratio between the peak magnitudes of nonzero filters that share a scale.

    Returns:
        An equivalent float graph.
    """

    # Cached so that the steps of an unrolled recurrence continue to share their kernels.
    @functools.cache
    def reshape_kernel(kernel: Tensor, shape: Shape) -> Tensor:
        return make_constant(kernel.array.reshape(shape))

    def rewrite_op(op: Op) -> list[Op] | None:
        operands = get_weighted_operands(op)
        if operands is None or op.op_type not in ("CONV_2D", "FULLY_CONNECTED"):
            return None
        filter_count = operands.filter_count
        filter_size = operands.kernel.size // filter_count
        row_count = op.output.size // filter_count
        peaks = np.abs(operands.kernel.array).reshape(filter_count, filter_size).max(1)
        can_share_scale = not peaks.any() or peaks.max() <= max_filter_ratio * peaks[peaks > 0].min()
        builder = OpBuilder()
        if op.op_type == "CONV_2D" and can_share_scale and _has_single_output_row(op):
            kernel = reshape_kernel(operands.kernel, (filter_count, filter_size))
            # CMSIS-NN uses its fast path only for an output of rank 2.
            result = Tensor((row_count, filter_count))
            inputs = (operands.data, kernel, operands.bias)
            builder.add_op("FULLY_CONNECTED", inputs, result, activation=op.activation)
        elif op.op_type == "FULLY_CONNECTED" and not can_share_scale:
            image = builder.add_reshape(operands.data, Tensor((1, 1, row_count, filter_size)))
            kernel = reshape_kernel(operands.kernel, (filter_count, 1, 1, filter_size))
            bias = make_constant(np.zeros(filter_count)) if operands.bias is ABSENT else operands.bias
            result = Tensor((1, 1, row_count, filter_count))
            inputs = (image, kernel, bias)
            builder.add_op(
                "CONV_2D", inputs, result, padding="VALID", stride_w=1, stride_h=1, activation=op.activation
            )
        else:
            return None
        builder.add_reshape(result, op.output)
        return builder.ops

    return graph.rewrite_ops(rewrite_op)


def _has_single_output_row(op: Op) -> bool:
    """Return whether the kernel of the convolution `op` covers its entire input, with no padding."""
    x, kernel = op.inputs[:2]
    return (
        op.options["padding"] == "VALID"
        and x.shape[1:] == kernel.shape[1:]
        and op.output.shape[1:3] == (1, 1)
    )
