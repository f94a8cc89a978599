"""Decomposition of ops that lack a correct integer kernel."""

import pytest

from keras_tcn_layers.tflite.ir.graph import Graph, Op, Tensor
from keras_tcn_layers.tflite.passes.legalize import legalize_integer_ops
from tests.support.tflite_graphs import assert_equivalent_graphs, list_op_types, make_random_constant

SHAPE = (1, 8, 4)


def build_single_op_graph(op_type, dtype="float32"):
    inputs = tuple(Tensor(SHAPE, dtype) for _ in range(2 if op_type == "SQUARED_DIFFERENCE" else 1))
    constants = (make_random_constant(1, 4),) if op_type == "PRELU" else ()
    op = Op(op_type, inputs + constants, (Tensor(SHAPE, dtype),), layer="'source'")
    return Graph(inputs, op.outputs, (op,))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    ("op_type", "int8_ops", "int16_ops"),
    [
        ("SQUARE", "MUL", "MUL"),
        ("NEG", "MUL", "MUL"),
        ("SQUARED_DIFFERENCE", "SQUARED_DIFFERENCE", "SUB MUL"),
        ("PRELU", "PRELU", "RELU MINIMUM MUL ADD"),
        ("RELU_0_TO_1", "RELU_0_TO_1", "MAXIMUM MINIMUM"),
        ("RELU_N1_TO_1", "RELU_N1_TO_1", "MAXIMUM MINIMUM"),
    ],
)
def test_op_is_decomposed_only_for_dtypes_without_a_kernel(op_type, int8_ops, int16_ops, dtype):
    graph = build_single_op_graph(op_type)
    legalized = legalize_integer_ops(graph, dtype)
    assert list_op_types(legalized) == (int8_ops if dtype == "int8" else int16_ops).split()
    assert {op.layer for op in legalized.ops} == {"'source'"}
    assert_equivalent_graphs(legalized, graph)


def test_int32_op_is_unchanged():
    graph = build_single_op_graph("NEG", "int32")
    assert legalize_integer_ops(graph, "int8").ops == graph.ops
