"""Removal of the redundant copies and constants that other passes introduce."""

import functools
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from keras_tcn_layers.tflite.ir.builder import MAX_CONCATENATION_INPUTS, OpBuilder, make_int32_constant
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Shape, Tensor


def simplify_graph(graph: Graph) -> Graph:
    """Return `graph` after all passes of this module and dead op removal, also applied to its subgraphs."""
    graph = graph.map_bodies(simplify_graph)
    graph = fold_reshapes(graph)
    graph = fold_slices(graph)
    graph = merge_concatenations(graph)
    graph = graph.remove_unused_ops()
    return merge_constants(graph)


def fold_reshapes(graph: Graph) -> Graph:
    """Collapse the RESHAPE chains in `graph`, and bypass identity reshapes.

    A FULLY_CONNECTED op with one output row flattens its input, so it also bypasses a reshape.

    Args:
        graph: The graph to rewrite.

    Returns:
        An equivalent graph, in which bypassed ops remain as dead ops.
    """
    sources: dict[Tensor, Tensor] = {}
    aliases: dict[Tensor, Tensor] = {}

    def rewrite_op(op: Op) -> list[Op]:
        op = replace(op, inputs=tuple(aliases.get(x, x) for x in op.inputs))
        flattens_input = op.op_type == "FULLY_CONNECTED" and not op.options.get("keep_num_dims")
        if flattens_input and op.output.shape[0] == 1:
            return [op.with_input(0, sources.get(op.inputs[0], op.inputs[0]))]
        if op.op_type != "RESHAPE" or op.inputs[0].dynamic_shape or op.output.dynamic_shape:
            return [op]
        source = sources.get(op.inputs[0], op.inputs[0])
        # A reshape of a graph input is never bypassed, because it may enforce a static input shape.
        if source not in graph.inputs:
            sources[op.output] = source
            if source.shape == op.output.shape and op.output not in graph.outputs:
                aliases[op.output] = source
        return [op.with_input(0, source)]

    return graph.rewrite_ops(rewrite_op)


def merge_constants(graph: Graph) -> Graph:
    """Return `graph` with equal constants merged, because every tensor uses RAM on TFLite Micro."""
    constants_by_content: dict[Hashable, Tensor] = {}

    @functools.cache
    def get_canonical_tensor(x: Tensor) -> Tensor:
        if not x.is_constant:
            return x
        return constants_by_content.setdefault((x.shape, x.dtype, x.quantization, x.array.tobytes()), x)

    return graph.rewrite_ops(lambda op: [replace(op, inputs=tuple(map(get_canonical_tensor, op.inputs)))])


def fold_slices(graph: Graph) -> Graph:
    """Return `graph` with each SLICE reading from the source of any slice or concatenation before it."""
    producers: dict[Tensor, Op] = {}
    aliases: dict[Tensor, Tensor] = {}

    def rewrite_op(op: Op) -> list[Op]:
        op = replace(op, inputs=tuple(aliases.get(x, x) for x in op.inputs))
        if op.op_type == "SLICE" and op.inputs[1].is_constant:
            source = op.inputs[0]
            begin = op.inputs[1].array
            shape = op.output.shape
            while location := _locate_slice_in_inputs(producers.get(source), begin, shape):
                source, begin = location
            if source is not op.inputs[0]:
                op = replace(op, inputs=(source, make_int32_constant(begin), make_int32_constant(shape)))
            if shape == source.shape and op.output not in graph.outputs:
                aliases[op.output] = source
        producers.update(dict.fromkeys(op.outputs, op))
        return [op]

    return graph.rewrite_ops(rewrite_op)


def _locate_slice_in_inputs(
    op: Op | None, begin: np.ndarray, shape: Shape
) -> tuple[Tensor, np.ndarray] | None:
    """Return the input of `op` and the offset that a slice of its output is copied from, or None.

    >>> first, second = Tensor((3,)), Tensor((4,))
    >>> op = Op("CONCATENATION", (first, second), (Tensor((7,)),), {"axis": 0})
    >>> source, begin = _locate_slice_in_inputs(op, np.array([4]), (2,))
    >>> source is second, begin.tolist()
    (True, [1])
    """
    if op is None:
        return None
    if op.op_type == "SLICE" and op.inputs[1].is_constant:
        return op.inputs[0], begin + op.inputs[1].array
    if op.op_type == "CONCATENATION" and op.activation == "NONE":
        axis = op.get_int_option("axis")
        begin = begin.copy()
        for x in op.inputs:
            if 0 <= begin[axis] <= x.shape[axis] - shape[axis] and not x.is_constant:
                return x, begin
            begin[axis] -= x.shape[axis]
    return None


def merge_concatenations(graph: Graph) -> Graph:
    """Return `graph` with concatenations merged or split to at most `MAX_CONCATENATION_INPUTS` inputs."""
    producers = graph.get_producers()

    def expand_concatenation(x: Tensor, axis: int) -> tuple[Tensor, ...]:
        """Return the tensors that are concatenated on `axis` to form `x`, or only `x`."""
        producer = producers.get(x)
        if producer is None or producer.op_type != "CONCATENATION":
            return (x,)
        can_merge = producer.get_int_option("axis") == axis and producer.activation == "NONE"
        return producer.inputs if can_merge else (x,)

    def rewrite_op(op: Op) -> list[Op] | None:
        if op.op_type != "CONCATENATION":
            return None
        axis = op.get_int_option("axis")
        merged_inputs = [source for x in op.inputs for source in expand_concatenation(x, axis)]
        inputs = merged_inputs if len(merged_inputs) <= MAX_CONCATENATION_INPUTS else op.inputs
        builder = OpBuilder()
        builder.add_concatenation(inputs, axis, op.output, op.activation)
        return [replace(new_op, version=op.version) for new_op in builder.ops]

    return graph.rewrite_ops(rewrite_op)
