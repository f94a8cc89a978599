"""Internal and external state, added to hand-built delay lines."""

import math

import numpy as np
import pytest

from keras_tcn_layers.streaming.plan import RingBufferSpec
from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import EntryPoint, Tensor
from keras_tcn_layers.tflite.passes.state import add_state_io, add_state_variables, build_reset_entry_point
from keras_tcn_layers.types import TIME_AXIS
from tests.support.tflite_graphs import (
    assert_equivalent_graphs,
    build_graph,
    create_interpreter,
    invoke_interpreter,
    list_op_types,
    make_random_constant,
    make_stateless_model,
    run_graph,
)

OFFSETS = [8, 7, 4, 2]


def make_ring(offsets, width, chunk=1):
    return RingBufferSpec(None, offsets, chunk, width, "float32")


def build_delay_model(*rings):
    """Return a model with one input and output per ring buffer: it stores the input and returns the taps."""
    builder = OpBuilder()
    inputs = [Tensor((1, 1, ring.rows, ring.width)) for ring in rings]
    taps = [Tensor((1, 1, len(ring.offsets), ring.width)) for ring in rings]
    outputs = [builder.add_reshape(x, Tensor(x.shape)) for x in taps + inputs]
    return make_stateless_model(build_graph(builder, inputs + taps, outputs), rings)


def assert_returns_delayed_inputs(invoke, initial_rows, chunk):
    history = initial_rows
    for x in make_random_constant(12, 1, 1, chunk, 2).array:
        np.testing.assert_array_equal(invoke(x), history[:, :, -np.array(OFFSETS)])
        history = np.concatenate([history, x], TIME_AXIS)


@pytest.mark.parametrize(
    ("chunk", "max_variable_bytes", "variable_count"), [(1, math.inf, 1), (1, 24, 3), (2, 32, 2), (2, 1, 4)]
)
def test_variables_return_delayed_inputs_however_they_are_split(chunk, max_variable_bytes, variable_count):
    graph = add_state_variables(build_delay_model(make_ring(OFFSETS, 2, chunk)), max_variable_bytes)
    op_types = list_op_types(graph)
    assert op_types[0] == "CALL_ONCE"
    assert op_types.count("READ_VARIABLE") == op_types.count("ASSIGN_VARIABLE") == variable_count
    interpreter = create_interpreter(graph)
    assert_returns_delayed_inputs(
        lambda x: invoke_interpreter(interpreter, [x])[0], np.zeros((1, 1, 8, 2)), chunk
    )


def test_reset_entry_point_restores_the_initial_state():
    initial_rows = make_random_constant(1, 1, 8, 2, seed=3).array
    graph = add_state_variables(build_delay_model(make_ring(OFFSETS, 2)), 24, [initial_rows])
    entry_points = {"step": EntryPoint(graph, ["x"], ["y"]), "reset": build_reset_entry_point(graph)}
    interpreter = create_interpreter(graph, entry_points)
    step, reset = map(interpreter.get_signature_runner, entry_points)
    for _ in range(2):
        assert_returns_delayed_inputs(lambda x: step(x=x)["y"], initial_rows, chunk=1)
        reset(unused=np.zeros(1, "float32"))


def test_ungrouped_ring_buffers_each_have_an_input_and_output():
    model = build_delay_model(make_ring([4, 2], 3), make_ring([1], 3))
    graph, entries = add_state_io(model, grouped=False)
    assert [(entry["input"], entry["output"], entry["rings"]) for entry in entries] == [
        (2, 2, [{"rows": 1, "offsets": [4, 2]}]),
        (3, 3, [{"rows": 1, "offsets": [1]}]),
    ]
    assert_equivalent_graphs(graph, model.graph)


def test_grouped_ring_buffers_share_zero_padded_tensors():
    model = build_delay_model(make_ring([64, 2], 3), make_ring([1], 2))
    graph, [entry] = add_state_io(model, grouped=True)
    assert (entry["width"], len(entry["rings"])) == (3, 2)
    wide_input, narrow_input, taps = (
        make_random_constant(*x.shape, seed=i).array for i, x in enumerate(graph.inputs)
    )
    *actual_outputs, actual_rows = run_graph(graph, [wide_input, narrow_input, taps])
    *expected_outputs, wide_row, narrow_row = run_graph(
        model.graph, [wide_input, narrow_input, taps[:, :, :2], taps[:, :, 2:, :2]]
    )
    np.testing.assert_equal(actual_outputs, expected_outputs)
    np.testing.assert_array_equal(actual_rows.ravel(), [*wide_row.ravel(), *narrow_row.ravel(), 0])


def test_narrow_ring_buffer_is_not_grouped_if_padding_is_expensive():
    _, entries = add_state_io(build_delay_model(make_ring([4, 2], 8), make_ring([4], 2)), grouped=True)
    assert [entry["width"] for entry in entries] == [8, 2]
