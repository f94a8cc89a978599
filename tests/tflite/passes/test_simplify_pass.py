"""Simplification of hand-built graphs."""

import pytest

from keras_tcn_layers.tflite.ir.builder import MAX_CONCATENATION_INPUTS, OpBuilder
from keras_tcn_layers.tflite.ir.graph import ABSENT, Tensor
from keras_tcn_layers.tflite.passes.simplify import simplify_graph
from tests.support.tflite_graphs import (
    assert_equivalent_graphs,
    build_graph,
    list_op_types,
    make_random_constant,
)


def add_tanh(builder, x):
    return builder.add_op("TANH", [x], Tensor(x.shape))


def simplify_and_verify(graph):
    simplified = simplify_graph(graph)
    assert_equivalent_graphs(simplified, graph)
    return simplified


@pytest.mark.parametrize(
    ("final_shape", "expected_ops"), [((3, 4), ["TANH", "RESHAPE", "TANH"]), ((2, 6), ["TANH", "TANH"])]
)
def test_reshape_chain_collapses_to_one_op_or_none(final_shape, expected_ops):
    builder, x = OpBuilder(), Tensor((2, 6))
    flat = builder.add_reshape(add_tanh(builder, x), Tensor((12,)))
    y = add_tanh(builder, builder.add_reshape(flat, Tensor(final_shape)))
    assert list_op_types(simplify_and_verify(build_graph(builder, [x], [y]))) == expected_ops


def test_identity_reshape_of_graph_input_is_preserved():
    builder, x = OpBuilder(), Tensor((2, 6))
    y = add_tanh(builder, builder.add_reshape(x, Tensor(x.shape)))
    assert list_op_types(simplify_and_verify(build_graph(builder, [x], [y]))) == ["RESHAPE", "TANH"]


def test_single_row_matmul_bypasses_reshape():
    builder, x = OpBuilder(), Tensor((1, 1, 2, 3))
    row = builder.add_reshape(add_tanh(builder, x), Tensor((1, 6)))
    y = builder.add_op("FULLY_CONNECTED", [row, make_random_constant(4, 6), ABSENT], Tensor((1, 4)))
    assert list_op_types(simplify_and_verify(build_graph(builder, [x], [y]))) == ["TANH", "FULLY_CONNECTED"]


def test_nested_slices_read_from_the_concatenated_input():
    builder, first, second = OpBuilder(), Tensor((3, 2)), Tensor((5, 2))
    outer_slice = builder.slice_axis(builder.concatenate_tensors([first, second], 0), 2, 5, 0)
    y = builder.slice_axis(outer_slice, 2, 2, 0)
    [op] = simplify_and_verify(build_graph(builder, [first, second], [y])).ops
    assert op.inputs[0] is second
    assert op.inputs[1].array.tolist() == [1, 0]


def test_slice_across_two_inputs_keeps_the_concatenation():
    builder, inputs = OpBuilder(), [Tensor((3, 2)), Tensor((5, 2))]
    y = builder.slice_axis(builder.concatenate_tensors(inputs, 0), 2, 2, 0)
    assert list_op_types(simplify_and_verify(build_graph(builder, inputs, [y]))) == ["CONCATENATION", "SLICE"]


@pytest.mark.parametrize(("inner_count", "expected_input_counts"), [(3, [4]), (4, [4, 2])])
def test_nested_concatenations_merge_only_within_the_input_limit(inner_count, expected_input_counts):
    builder, inputs = OpBuilder(), [Tensor((1, 2)) for _ in range(inner_count + 1)]
    y = builder.concatenate_tensors([builder.concatenate_tensors(inputs[:-1], 0), inputs[-1]], 0)
    simplified = simplify_and_verify(build_graph(builder, inputs, [y]))
    assert [len(op.inputs) for op in simplified.ops] == expected_input_counts


def test_concatenations_on_different_axes_are_not_merged():
    builder, inputs = OpBuilder(), [Tensor((1, 2)), Tensor((1, 2)), Tensor((1, 4))]
    y = builder.concatenate_tensors([builder.concatenate_tensors(inputs[:2], 1), inputs[2]], 0)
    assert len(simplify_and_verify(build_graph(builder, inputs, [y])).ops) == 2


def test_concatenation_over_the_input_limit_is_split():
    builder, inputs = OpBuilder(), [Tensor((1, 2)) for _ in range(9)]
    y = builder.add_op("CONCATENATION", inputs, Tensor((9, 2)), axis=0)
    simplified = simplify_and_verify(build_graph(builder, inputs, [y]))
    assert max(len(op.inputs) for op in simplified.ops) == MAX_CONCATENATION_INPUTS


def test_only_equal_constants_are_merged():
    builder, x = OpBuilder(), Tensor((3,))
    y = x
    for seed in (0, 0, 1):
        y = builder.add_op("ADD", [y, make_random_constant(3, seed=seed)], Tensor(x.shape))
    first, second, third = (op.inputs[1] for op in simplify_and_verify(build_graph(builder, [x], [y])).ops)
    assert first is second
    assert first is not third
