"""Decomposition of float ops whose integer kernels are missing or incorrect."""

import numpy as np

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Tensor, filter_float_tensors, make_constant

# The lower bound of each op that clips to an upper bound of 1.
_CLIP_LOWER_BOUNDS = {"RELU_0_TO_1": 0, "RELU_N1_TO_1": -1}


def _make_scalar(value: float) -> Tensor:
    return make_constant(np.array([value], "float32"))


def legalize_integer_ops(graph: Graph, dtype: str) -> Graph:
    """Replace the ops that cannot be quantized to `dtype` with equivalent ops that can.

    The int16 PRELU kernel silently treats every slope as zero. The other replaced ops lack a kernel.

    Args:
        graph: A float graph.
        dtype: The dtype that activations will be quantized to: "int8" or "int16".

    Returns:
        An equivalent float graph.
    """

    def rewrite_op(op: Op) -> list[Op] | None:
        if not filter_float_tensors(op.outputs):
            return None
        builder = OpBuilder()
        if op.op_type == "SQUARE":
            builder.add_op("MUL", op.inputs * 2, op.output)
        elif op.op_type == "NEG":
            builder.add_op("MUL", [*op.inputs, _make_scalar(-1)], op.output)
        elif op.op_type == "SQUARED_DIFFERENCE" and dtype == "int16":
            difference = builder.add_op("SUB", op.inputs, Tensor(op.output.shape))
            builder.add_op("MUL", [difference, difference], op.output)
        elif op.op_type == "PRELU" and dtype == "int16":
            x, slopes = op.inputs
            positive_part = builder.add_op("RELU", [x], Tensor(x.shape))
            negative_part = builder.add_op("MINIMUM", [x, _make_scalar(0)], Tensor(x.shape))
            scaled_part = builder.add_op("MUL", [negative_part, slopes], Tensor(op.output.shape))
            builder.add_op("ADD", [positive_part, scaled_part], op.output)
        elif op.op_type in _CLIP_LOWER_BOUNDS and dtype == "int16":
            lower_bound = _make_scalar(_CLIP_LOWER_BOUNDS[op.op_type])
            clipped = builder.add_op("MAXIMUM", [*op.inputs, lower_bound], Tensor(op.output.shape))
            builder.add_op("MINIMUM", [clipped, _make_scalar(1)], op.output)
        return builder.ops or None

    return graph.rewrite_ops(rewrite_op)
