"""The removal of RESHAPE ops for TFLite Micro."""

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN, TFLiteModel
from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import ABSENT, Tensor
from keras_tcn_layers.tflite.targets.micro.rank_passes import remove_reshapes
from tests.support.firmware import RECORDING, export_firmware
from tests.support.oracle import build_sequential
from tests.support.tflite_graphs import (
    assert_equivalent_graphs,
    build_graph,
    list_op_types,
    make_random_constant,
    run_graph,
)

pytestmark = pytest.mark.slow


def add_matmul(builder, x):
    return builder.add_op("FULLY_CONNECTED", [x, make_random_constant(4, x.size), ABSENT], Tensor((1, 4)))


def assert_same_values(actual_graph, expected_graph):
    """Assert that the graphs compute the same values, whatever the ranks of their inputs and outputs."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=x.shape) for x in expected_graph.inputs]
    reshaped_arrays = [array.reshape(x.shape) for array, x in zip(arrays, actual_graph.inputs, strict=True)]
    outputs = zip(run_graph(actual_graph, reshaped_arrays), run_graph(expected_graph, arrays), strict=True)
    for actual, expected in outputs:
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), rtol=1e-5, atol=1e-5)


def test_reshapes_move_after_elementwise_ops_and_merge():
    builder, x = OpBuilder(), Tensor((1, 3))
    branches = []
    for op_type in ("TANH", "LOGISTIC"):
        row = builder.add_reshape(add_matmul(builder, x), Tensor((1, 1, 1, 4)))
        branches.append(builder.add_op(op_type, [row], Tensor(row.shape)))
    graph = build_graph(builder, [x], [builder.add_op("MUL", branches, Tensor((1, 1, 1, 4)))])
    rewritten = remove_reshapes(graph)
    assert list_op_types(rewritten) == [
        "FULLY_CONNECTED",
        "TANH",
        "FULLY_CONNECTED",
        "LOGISTIC",
        "MUL",
        "RESHAPE",
    ]
    assert_equivalent_graphs(rewritten, graph)


def test_broadcast_row_needs_no_reshape():
    builder, x, sequence = OpBuilder(), Tensor((1, 3)), Tensor((1, 1, 5, 4))
    row = builder.add_reshape(add_matmul(builder, x), Tensor((1, 1, 1, 4)))
    graph = build_graph(
        builder, [x, sequence], [builder.add_op("ADD", [row, sequence], Tensor(sequence.shape))]
    )
    rewritten = remove_reshapes(graph)
    assert list_op_types(rewritten) == ["FULLY_CONNECTED", "ADD"]
    assert_equivalent_graphs(rewritten, graph)


def build_stream_graph():
    """Return two cached convolutions: `(sample, taps, taps) -> (output, new row, new row)`."""
    builder, x = OpBuilder(), Tensor((1, 1, 3))
    taps = [Tensor((1, 1, 2, 3)), Tensor((1, 1, 2, 4))]
    rows = [builder.add_reshape(x, Tensor((1, 1, 1, 3)))]
    for state_input in taps:
        window = builder.concatenate_tensors([state_input, rows[-1]], 2)
        rows.append(builder.add_reshape(add_matmul(builder, window), Tensor((1, 1, 1, 4))))
    return build_graph(builder, [x, *taps], [builder.add_reshape(rows.pop(), Tensor((1, 1, 4))), *rows])


def test_stream_with_flexible_ports_has_no_reshape():
    graph = build_stream_graph()
    rewritten = remove_reshapes(graph, {*graph.inputs[1:], *graph.outputs})
    assert list_op_types(rewritten) == ["CONCATENATION", "FULLY_CONNECTED"] * 2
    assert [x.shape for x in rewritten.inputs] == [(1, 1, 3), (1, 2, 3), (2, 4)]
    assert_same_values(rewritten, graph)


def test_other_ports_keep_their_shapes():
    graph = build_stream_graph()
    assert_equivalent_graphs(remove_reshapes(graph), graph)


def build_random_graph(seed):
    """Return a graph of random ops, with and without a rank requirement, on tensors of four channels."""
    rng = np.random.default_rng(seed)
    builder = OpBuilder()
    inputs = [Tensor((1,) * rng.integers(3) + (int(rows), 4)) for rows in rng.integers(1, 3, 3)]
    tensors = list(inputs)

    def add_rank_change(x, rank):
        return builder.add_reshape(x, Tensor((1,) * (rank - 2) + x.shape[-2:]))

    for op_type in rng.choice(["ADD", "CONCATENATION", "FULLY_CONNECTED", "MAX_POOL_2D", "MUL", "SLICE"], 8):
        rank = 4 if op_type == "MAX_POOL_2D" else int(rng.integers(2, 5))
        x, other = (add_rank_change(tensors[index], rank) for index in rng.integers(len(tensors), size=2))
        row_count = x.shape[-2]
        if op_type == "CONCATENATION":
            y = builder.concatenate_tensors([x, other], int(rng.choice([-2, rank - 2])))
        elif op_type == "SLICE":
            y = builder.slice_axis(x, row_count - 1, 1, rank - 2)
        elif op_type == "MAX_POOL_2D":
            options = {"padding": "VALID", "stride_h": 1, "stride_w": 1, "filter_height": 1}
            y = builder.add_op(op_type, [x], x.with_size(1, 2), filter_width=row_count, **options)
        elif op_type == "FULLY_CONNECTED":
            operands = [x, make_random_constant(4, 4), ABSENT]
            y = builder.add_op(op_type, operands, Tensor(x.shape), keep_num_dims=True)
        else:
            operand = add_matmul(builder, other) if op_type == "ADD" else make_random_constant(1, 4)
            y = builder.add_op(op_type, [x, operand], Tensor(x.shape))
        tensors.append(y)
    outputs = [add_rank_change(tensors[index], 4) for index in (-1, -1, -2, 0)]
    return build_graph(builder, inputs, outputs)


@pytest.mark.parametrize("has_flexible_ports", [False, True])
def test_random_graphs_compute_the_same_values(has_flexible_ports):
    for seed in range(60):
        graph = build_random_graph(seed)
        ports = graph.inputs + graph.outputs
        flexible_ports = set(ports[1:]) if has_flexible_ports else set()
        rewritten = remove_reshapes(graph, flexible_ports)
        assert_same_values(rewritten, graph)
        assert list_op_types(rewritten).count("RESHAPE") <= list_op_types(graph).count("RESHAPE")
        assert len(set(rewritten.outputs)) == len(graph.outputs)
        for port, new_port in zip(ports, rewritten.inputs + rewritten.outputs, strict=True):
            assert port in flexible_ports or new_port.shape == port.shape


def test_firmware_stream_has_no_reshape_and_returns_the_keras_shape(tmp_path):
    model = build_sequential((13, 3), TCN(8, dilations=[1, 2]), layers.Dense(4, "softmax"))
    report = export_firmware(tmp_path, model, streaming=True, quantize=None)
    tflite_model = TFLiteModel(report.path)
    outputs = tflite_model(RECORDING[None, :13])
    assert "RESHAPE" not in report.ops and tflite_model.metadata["format"] == 4
    assert outputs.shape == (1, 13, 4)
    np.testing.assert_allclose(outputs[:, -1], model(RECORDING[None, :13]), atol=1e-5)
