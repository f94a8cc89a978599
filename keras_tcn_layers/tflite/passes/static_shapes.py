"""A pass that makes LiteRT raise an error if a caller resizes an input."""

from dataclasses import replace

from keras_tcn_layers.tflite.ir.builder import OpBuilder, make_int32_constant
from keras_tcn_layers.tflite.ir.graph import Graph, Op


def make_inputs_static(graph: Graph, input_count: int) -> Graph:
    """Route inputs through a RESHAPE to a constant shape, which fails for any other input size.

    The graph slices at fixed offsets, so it would otherwise silently process part of a larger input.

    Args:
        graph: The graph to rewrite.
        input_count: The number of leading inputs to guard.

    Returns:
        An equivalent graph. An input that was already reshaped gets no additional op.
    """
    guarded_inputs = graph.inputs[:input_count]
    reshaped_inputs = set()

    def set_static_shape(op: Op) -> list[Op] | None:
        if op.op_type != "RESHAPE" or op.inputs[0] not in guarded_inputs:
            return None
        reshaped_inputs.add(op.inputs[0])
        # The converter may have written -1 for one dimension.
        return [op.with_input(1, make_int32_constant(op.output.shape))]

    graph = graph.rewrite_ops(set_static_shape)
    inputs = list(graph.inputs)
    builder = OpBuilder()
    for index, x in enumerate(guarded_inputs):
        if x not in reshaped_inputs:
            inputs[index] = x.with_shape(x.shape)
            builder.add_reshape(inputs[index], x)
    return replace(graph, inputs=tuple(inputs), ops=(*builder.ops, *graph.ops))
