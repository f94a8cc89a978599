"""Passes that reduce the op count. On TFLite Micro each op costs about 200 bytes of RAM and a dispatch."""

from dataclasses import replace

import numpy as np

from keras_tcn_layers.tflite.ir.graph import ABSENT, Graph, Op, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands

_LAST_AXIS = make_constant(np.array(-1, "int32"))


def split_halves(graph: Graph) -> Graph:
    """Return `graph` with one SPLIT for each pair of SLICE ops that halve the channels, as in a gate."""
    consumers = graph.get_consumers()

    def rewrite_op(op: Op) -> list[Op] | None:
        if op.op_type != "SLICE":
            return None
        x = op.inputs[0]
        slices = consumers[x]
        halves = {_get_half_index(consumer): consumer for consumer in slices}
        if len(slices) != 2 or halves.keys() != {0, 1}:
            return None
        if op is not slices[0]:
            return []
        return [Op("SPLIT", (_LAST_AXIS, x), (halves[0].output, halves[1].output), {"num_splits": 2})]

    return graph.rewrite_ops(rewrite_op)


def _get_half_index(op: Op) -> int | None:
    """Return 0 or 1 if `op` slices the first or second half of its input's channels, else None."""
    if op.op_type != "SLICE" or not op.inputs[1].is_constant:
        return None
    *leading_shape, channel_count = op.inputs[0].shape
    first_channel = op.inputs[1].array[-1]
    half = channel_count / 2
    if op.output.shape != (*leading_shape, half) or first_channel not in (0, half):
        return None
    return int(first_channel > 0)


def fold_biases(graph: Graph) -> Graph:
    """Return `graph` with the bias of `(a + matmul(x)) + bias`, as in an LSTM step, moved into the matmul."""
    producers = graph.get_producers()
    consumers = graph.get_consumers()

    def get_exclusive_producer(x: Tensor, op_type: str) -> Op | None:
        """Return the producer of `x` if it is an `op_type` without activation and `x` has a single use."""
        op = producers.get(x)
        has_single_use = len(consumers[x]) == 1 and x not in graph.outputs
        return op if op and op.op_type == op_type and op.activation == "NONE" and has_single_use else None

    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if op.op_type != "ADD" or not op.output.is_float or not op.inputs[1].is_constant:
            continue
        bias = op.inputs[1]
        sum_op = get_exclusive_producer(op.inputs[0], "ADD")
        if sum_op is None or sum_op in replacements:
            continue
        matmul = get_exclusive_producer(sum_op.inputs[1], "FULLY_CONNECTED")
        if matmul is None:
            continue
        operands = get_weighted_operands(matmul)
        if operands and operands.bias is ABSENT and bias.shape == (operands.filter_count,):
            replacements[matmul] = [matmul.with_input(operands.indices.bias, bias)]
            replacements[sum_op] = []
            replacements[op] = [replace(op, inputs=sum_op.inputs)]
    return graph.rewrite_ops(replacements.get)
