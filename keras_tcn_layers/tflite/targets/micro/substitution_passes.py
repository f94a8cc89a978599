"""Passes that replace an op with an equivalent one whose TFLite Micro kernel is smaller or faster."""

import numpy as np

from keras_tcn_layers.tflite.ir.builder import OpBuilder, make_int32_constant
from keras_tcn_layers.tflite.ir.graph import ABSENT, Graph, Op, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import KERNEL_INDEX, get_weighted_operands


def convert_strided_slices(graph: Graph) -> Graph:
    """Return `graph` with SLICE in place of STRIDED_SLICE at stride 1. Its kernel is 9 kB smaller."""
    return graph.rewrite_ops(_convert_strided_slice)


def _convert_strided_slice(op: Op) -> list[Op] | None:
    if op.op_type != "STRIDED_SLICE" or not op.output.is_float:
        return None
    x, *bounds = op.inputs
    has_special_indices = any(op.options.get(name) for name in ("ellipsis_mask", "new_axis_mask", "offset"))
    if has_special_indices or not all(bound.is_constant for bound in bounds) or (bounds[2].array != 1).any():
        return None
    begin, shape = [0] * len(x.shape), list(x.shape)
    for axis, (start, stop) in enumerate(
        zip(bounds[0].array.tolist(), bounds[1].array.tolist(), strict=True)
    ):
        is_open_start, is_open_stop, is_scalar_index = (
            op.get_int_option(name, 0) >> axis & 1 for name in ("begin_mask", "end_mask", "shrink_axis_mask")
        )
        indices = range(x.shape[axis])[None if is_open_start else start : None if is_open_stop else stop]
        begin[axis], shape[axis] = indices.start, 1 if is_scalar_index else len(indices)
    builder = OpBuilder()
    y = op.output if tuple(shape) == op.output.shape else Tensor(tuple(shape))
    builder.add_op("SLICE", [x, make_int32_constant(begin), make_int32_constant(shape)], y)
    if y is not op.output:
        builder.add_reshape(y, op.output)
    return builder.ops


def fold_dequantization(graph: Graph) -> Graph:
    """Return `graph` with CAST in place of each DEQUANTIZE op that only float matmuls read.

    The scale and the zero point move into the weights of those matmuls. The DEQUANTIZE kernel computes in
    double precision, which costs about 100 instructions per value even with an FPU.

    Args:
        graph: A graph after quantization.

    Returns:
        A graph that is equivalent up to float32 rounding.
    """
    consumers = graph.get_consumers()
    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if op.op_type != "DEQUANTIZE" or op.output in graph.outputs:
            continue
        [x] = op.inputs
        matmuls = consumers[op.output]
        if all(matmul.op_type == "FULLY_CONNECTED" and get_weighted_operands(matmul) for matmul in matmuls):
            integers = Tensor(x.shape)
            replacements[op] = [Op("CAST", (x,), (integers,))]
            for matmul in matmuls:
                replacements[matmul] = [_fold_quantization(matmul, x).with_input(0, integers)]
    return graph.rewrite_ops(replacements.get)


def _fold_quantization(matmul: Op, x: Tensor) -> Op:
    """Return `matmul` with weights that apply to the stored integers of `x` instead of its real values."""
    operands = get_weighted_operands(matmul)
    assert operands and x.quantization
    kernel = np.float32(operands.kernel.array * x.quantization.scale)
    bias = -x.zero_point * np.sum(kernel, 1, "float64")
    if operands.bias is not ABSENT:
        bias += operands.bias.array
    matmul = matmul.with_input(KERNEL_INDEX, make_constant(np.asarray(kernel)))
    return matmul.with_input(operands.indices.bias, make_constant(bias))
