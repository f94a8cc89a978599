"""TFLite Micro's fusion and gate passes on hand-built graphs."""

import pytest

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import ABSENT, Quantization, Tensor
from keras_tcn_layers.tflite.ir.op_traits import FIXED_OUTPUT_QUANTIZATION
from keras_tcn_layers.tflite.targets.micro.fusion_passes import fold_biases, split_halves
from keras_tcn_layers.tflite.targets.micro.gate_passes import widen_gates
from tests.support.tflite_graphs import (
    assert_equivalent_graphs,
    build_graph,
    list_op_types,
    make_random_constant,
)

pytestmark = pytest.mark.slow


def add_matmul(builder, x, bias=ABSENT):
    return builder.add_op("FULLY_CONNECTED", [x, make_random_constant(4, 3), bias], Tensor((1, 4)))


@pytest.mark.parametrize(
    ("starts", "length", "expected_ops"),
    [
        ((0, 3), 3, ["SPLIT"]),
        ((3, 0), 3, ["SPLIT"]),
        ((0, 2), 3, ["SLICE"] * 2),
        ((0, 3), 2, ["SLICE"] * 2),
        ((0, 3, 0), 3, ["SLICE"] * 3),
    ],
)
def test_slices_become_split_only_if_they_are_the_two_halves(starts, length, expected_ops):
    builder, x = OpBuilder(), Tensor((1, 1, 2, 6))
    graph = build_graph(builder, [x], [builder.slice_axis(x, start, length, -1) for start in starts])
    rewritten = split_halves(graph)
    assert list_op_types(rewritten) == expected_ops
    assert_equivalent_graphs(rewritten, graph)


@pytest.mark.parametrize(
    ("obstacle", "add_count"), [(None, 1), ("existing_bias", 2), ("activation", 2), ("sum_is_output", 2)]
)
def test_bias_is_folded_into_matmul_only_if_no_result_changes(obstacle, add_count):
    builder, x, other = OpBuilder(), Tensor((1, 3)), Tensor((1, 4))
    matmul = add_matmul(builder, x, make_random_constant(4) if obstacle == "existing_bias" else ABSENT)
    activation = "RELU" if obstacle == "activation" else "NONE"
    total = builder.add_op("ADD", [other, matmul], Tensor((1, 4)), activation=activation)
    y = builder.add_op("ADD", [total, make_random_constant(4, seed=1)], Tensor((1, 4)))
    graph = build_graph(builder, [x, other], [y, total] if obstacle == "sum_is_output" else [y])
    rewritten = fold_biases(graph)
    assert list_op_types(rewritten).count("ADD") == add_count
    assert_equivalent_graphs(rewritten, graph)


def build_int8_gate_graph(size):
    builder, x = OpBuilder(), Tensor((1, size), "int8", Quantization.from_scales(1 / 32))
    branches = [
        builder.add_op(op_type, [x], Tensor(x.shape, "int8", FIXED_OUTPUT_QUANTIZATION[op_type]["int8"]))
        for op_type in ("TANH", "LOGISTIC")
    ]
    y = builder.add_op("MUL", branches, Tensor(x.shape, "int8", Quantization.from_scales(1 / 128)))
    return build_graph(builder, [x], [y])


def test_gate_is_computed_in_int16_with_one_conversion_at_each_end():
    graph = build_int8_gate_graph(16)
    widened = widen_gates(graph)
    assert list_op_types(widened) == ["QUANTIZE", "TANH", "LOGISTIC", "MUL", "QUANTIZE"]
    assert [op.output.dtype for op in widened.ops] == ["int16"] * 4 + ["int8"]
    assert_equivalent_graphs(widened, graph, atol=1 / 128)


@pytest.mark.parametrize("size", [7, 129])
def test_gate_outside_the_size_limits_stays_in_int8(size):
    graph = build_int8_gate_graph(size)
    assert widen_gates(graph).ops == graph.ops
