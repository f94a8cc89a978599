"""Selection between FULLY_CONNECTED and CONV_2D in hand-built graphs."""

import numpy as np
import pytest

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import ABSENT, Tensor, make_constant
from keras_tcn_layers.tflite.passes.matmul import select_matmul_ops
from tests.support.tflite_graphs import (
    add_convolution,
    assert_equivalent_graphs,
    build_graph,
    list_op_types,
    make_random_constant,
)


def make_kernel(filter_peaks, filter_shape):
    signs = np.sign(make_random_constant(*filter_shape, len(filter_peaks)).array)
    return make_constant(np.moveaxis(signs * filter_peaks, -1, 0))


@pytest.mark.parametrize(
    ("input_steps", "filter_peaks", "expected_ops"),
    [
        (3, [1, 2], ["FULLY_CONNECTED", "RESHAPE"]),
        (3, [0, 2], ["FULLY_CONNECTED", "RESHAPE"]),
        (3, [1, 3], ["CONV_2D"]),
        (4, [1, 2], ["CONV_2D"]),
    ],
)
def test_convolution_becomes_matmul_only_with_one_row_and_similar_filters(
    input_steps, filter_peaks, expected_ops
):
    builder, x = OpBuilder(), Tensor((1, 1, input_steps, 4))
    kernel = make_kernel(filter_peaks, (1, 3, 4))
    y = add_convolution(builder, x, kernel, Tensor((1, 1, input_steps - 2, 2)), activation="RELU")
    graph = build_graph(builder, [x], [y])
    rewritten = select_matmul_ops(graph, max_filter_ratio=2)
    assert list_op_types(rewritten) == expected_ops
    assert rewritten.ops[0].activation == "RELU"
    assert_equivalent_graphs(rewritten, graph)


@pytest.mark.parametrize("bias", [ABSENT, make_random_constant(2)], ids=["no_bias", "bias"])
def test_matmul_with_dissimilar_filters_becomes_convolution(bias):
    builder, x = OpBuilder(), Tensor((5, 4))
    y = builder.add_op("FULLY_CONNECTED", [x, make_kernel([1, 3], (4,)), bias], Tensor((5, 2)))
    graph = build_graph(builder, [x], [y])
    rewritten = select_matmul_ops(graph, max_filter_ratio=2)
    assert list_op_types(rewritten) == ["RESHAPE", "CONV_2D", "RESHAPE"]
    assert_equivalent_graphs(rewritten, graph)


def test_shared_kernel_stays_shared():
    builder, inputs = OpBuilder(), [Tensor((1, 1, 3, 4)) for _ in range(2)]
    kernel = make_random_constant(2, 1, 3, 4)
    outputs = [add_convolution(builder, x, kernel, Tensor((1, 1, 1, 2))) for x in inputs]
    rewritten = select_matmul_ops(build_graph(builder, inputs, outputs))
    first, second = (op.inputs[1] for op in rewritten.ops if op.op_type == "FULLY_CONNECTED")
    assert first is second
