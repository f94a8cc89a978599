"""TFLite Micro's convolution and reduction passes on hand-built graphs."""

import numpy as np
import pytest

from keras_tcn_layers.tflite.ir.builder import OpBuilder, make_int32_constant
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Tensor
from keras_tcn_layers.tflite.targets.micro.conv_passes import (
    convert_reductions_to_pools,
    crop_unread_rows,
    remove_dilations,
    rescale_means,
)
from keras_tcn_layers.types import TIME_AXIS
from tests.support.tflite_graphs import (
    add_convolution,
    assert_equivalent_graphs,
    build_graph,
    list_op_types,
    make_random_constant,
)

pytestmark = pytest.mark.slow


def build_convolution_graph(input_steps, output_steps, op_type="CONV_2D", **options):
    builder, x = OpBuilder(), Tensor((2, 1, input_steps, 2))
    if op_type == "CONV_2D":
        kernel = make_random_constant(4, 1, 3, 2)
    else:
        kernel = make_random_constant(1, 1, 3, 4)
        options["depth_multiplier"] = 2
    y = add_convolution(builder, x, kernel, Tensor((2, 1, output_steps, 4)), op_type, **options)
    return build_graph(builder, [x], [y])


def build_reduction_graph(op_type, shape, axes):
    x, y = Tensor(shape), Tensor(np.zeros(shape).sum(axes).shape)
    op = Op(op_type, (x, make_int32_constant(axes)), (y,), options_type="ReducerOptions")
    return Graph((x,), (y,), (op,))


@pytest.mark.parametrize("op_type", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(
    ("padding", "input_steps", "output_steps", "expected_ops"),
    [
        ("VALID", 12, 6, "RESHAPE {} RESHAPE"),
        ("VALID", 13, 7, "PAD RESHAPE {} RESHAPE SLICE"),
        ("SAME", 12, 12, "PAD RESHAPE {} RESHAPE"),
    ],
)
def test_dilation_becomes_reshape_without_enlarging_the_kernel(
    op_type, padding, input_steps, output_steps, expected_ops
):
    graph = build_convolution_graph(input_steps, output_steps, op_type, padding=padding, dilation_w_factor=3)
    rewritten = remove_dilations(graph)
    assert list_op_types(rewritten) == expected_ops.format(op_type).split()
    [convolution] = (op for op in rewritten.ops if op.op_type == op_type)
    assert convolution.options["dilation_w_factor"] == 1
    assert convolution.inputs[1].shape[1:3] == (3, 1)
    assert_equivalent_graphs(rewritten, graph)


def test_strided_dilation_becomes_zeros_between_taps():
    graph = build_convolution_graph(13, 4, stride_w=2, dilation_w_factor=3)
    rewritten = remove_dilations(graph)
    [convolution] = rewritten.ops
    assert convolution.options["dilation_w_factor"] == 1
    assert convolution.inputs[1].shape == (4, 1, 7, 2)
    assert_equivalent_graphs(rewritten, graph)


@pytest.mark.parametrize(("input_steps", "expected_ops"), [(9, ["CONV_2D"]), (10, ["SLICE", "CONV_2D"])])
def test_strided_convolution_receives_only_the_rows_that_it_reads(input_steps, expected_ops):
    graph = build_convolution_graph(input_steps, 4, stride_w=2)
    rewritten = crop_unread_rows(graph)
    assert list_op_types(rewritten) == expected_ops
    assert rewritten.ops[-1].inputs[0].shape[TIME_AXIS] == 9
    assert_equivalent_graphs(rewritten, graph)


@pytest.mark.parametrize(
    ("op_type", "axes", "expected_ops"),
    [
        ("REDUCE_MAX", (1,), "RESHAPE MAX_POOL_2D RESHAPE"),
        ("REDUCE_MAX", (-1,), "RESHAPE MAX_POOL_2D RESHAPE"),
        ("MEAN", (1, 2), "RESHAPE AVERAGE_POOL_2D RESHAPE"),
        ("MEAN", (-1,), "FULLY_CONNECTED RESHAPE"),
        ("MEAN", (1, 3), "MEAN"),
        ("SUM", (2, 3), "FULLY_CONNECTED RESHAPE"),
        ("SUM", (1,), "SUM"),
    ],
)
def test_reduction_is_converted_only_over_adjacent_axes(op_type, axes, expected_ops):
    graph = build_reduction_graph(op_type, (2, 3, 4, 5), axes)
    rewritten = convert_reductions_to_pools(graph)
    assert list_op_types(rewritten) == expected_ops.split()
    assert_equivalent_graphs(rewritten, graph)


@pytest.mark.parametrize(
    ("row_count", "expected_ops"),
    [
        (24, "DEPTHWISE_CONV_2D"),
        (60, "AVERAGE_POOL_2D DEPTHWISE_CONV_2D"),
        (61, "PAD AVERAGE_POOL_2D DEPTHWISE_CONV_2D"),
    ],
)
def test_global_average_ends_with_a_depthwise_convolution(row_count, expected_ops):
    graph = build_reduction_graph("MEAN", (1, row_count, 3), (1,))
    rewritten = rescale_means(convert_reductions_to_pools(graph))
    assert list_op_types(rewritten) == ["RESHAPE", *expected_ops.split(), "RESHAPE"]
    assert_equivalent_graphs(rewritten, graph)
