"""Op scheduling of hand-built graphs."""

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import Tensor
from keras_tcn_layers.tflite.passes.schedule import schedule_ops
from tests.support.tflite_graphs import assert_equivalent_graphs, build_graph, list_op_types


def test_early_branch_is_deferred_until_its_consumer_is_nearly_ready():
    builder, x = OpBuilder(), Tensor((1, 8))
    shortcut = builder.add_op("RELU", [x], Tensor(x.shape))
    y = x
    for _ in range(3):
        y = builder.add_op("TANH", [y], Tensor(x.shape))
    graph = build_graph(builder, [x], [builder.add_op("ADD", [y, shortcut], Tensor(x.shape))])
    scheduled = schedule_ops(graph)
    assert list_op_types(scheduled) == ["TANH", "TANH", "TANH", "RELU", "ADD"]
    assert_equivalent_graphs(scheduled, graph)


def test_op_that_frees_memory_precedes_op_with_a_longer_path():
    builder, x = OpBuilder(), Tensor((1, 8))
    long_branch = builder.add_op("TANH", [builder.add_op("ABS", [x], Tensor(x.shape))], Tensor(x.shape))
    large = builder.concatenate_tensors([x, x], 1)
    small = builder.slice_axis(builder.add_op("RELU", [large], Tensor(large.shape)), 4, 8, 1)
    graph = build_graph(builder, [x], [builder.add_op("ADD", [long_branch, small], Tensor(x.shape))])
    scheduled = schedule_ops(graph)
    assert list_op_types(scheduled) == ["CONCATENATION", "RELU", "SLICE", "ABS", "TANH", "ADD"]
    assert_equivalent_graphs(scheduled, graph)


def test_op_with_a_repeated_operand_is_scheduled_once():
    builder, x = OpBuilder(), Tensor((1, 8))
    hidden = builder.add_op("TANH", [x], Tensor(x.shape))
    graph = build_graph(builder, [x], [builder.add_op("MUL", [hidden, hidden], Tensor(x.shape))])
    assert schedule_ops(graph).ops == graph.ops
