"""Input and output scalings, and static input shapes, in hand-built graphs."""

from dataclasses import replace

import numpy as np
import pytest

from keras_tcn_layers.graph.affine import FUSION_BARRIER, IDENTITY, Affine
from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import (
    Quantization,
    Tensor,
    make_constant,
)
from keras_tcn_layers.tflite.passes.scalings import (
    inline_scalings,
    is_precise_on_host,
    remove_fusion_barriers,
)
from keras_tcn_layers.tflite.passes.static_shapes import make_inputs_static
from tests.support.tflite_graphs import (
    assert_equivalent_graphs,
    build_graph,
    create_interpreter,
    list_op_types,
    make_stateless_model,
    run_graph,
)


def build_tanh_graph():
    builder, x = OpBuilder(), Tensor((1, 2))
    return build_graph(builder, [x], [builder.add_op("TANH", [x], Tensor(x.shape))])


def make_scaled_model(input_scaling, output_scaling=IDENTITY):
    model = make_stateless_model(build_tanh_graph())
    return replace(model, input_scalings=[input_scaling], output_scalings=[output_scaling])


def test_inlined_scalings_are_float_ops_that_match_the_host():
    model = make_scaled_model(Affine.from_parameters([1, -2], [0.5, 2]), Affine.from_parameters(0, 3, [4, 5]))
    inlined = inline_scalings(model)
    assert list_op_types(inlined.graph) == ["ADD", "MUL", "TANH", "MUL", "ADD"]
    assert [op.needs_float for op in inlined.graph.ops] == [True, True, False, True, True]
    assert all(scaling.is_identity for scaling in (*inlined.input_scalings, *inlined.output_scalings))
    x = np.array([[0.3, -1.9]])
    [unscaled_output] = run_graph(model.graph, [(x - [1, -2]) * [0.5, 2]])
    np.testing.assert_allclose(run_graph(inlined.graph, [x])[0], 3 * unscaled_output + [4, 5], atol=1e-5)


@pytest.mark.parametrize(
    ("scaling", "expected_ops"),
    [
        (IDENTITY, ["TANH"]),
        (Affine.from_parameters(scale=2), ["MUL", "TANH"]),
        (Affine.from_parameters(shift=2), ["ADD", "TANH"]),
        (Affine.from_parameters(scale=[0, 2], shift=1), ["MUL", "ADD", "TANH"]),
    ],
)
def test_input_scaling_adds_only_the_required_ops(scaling, expected_ops):
    graph = inline_scalings(make_scaled_model(scaling)).graph
    assert list_op_types(graph) == expected_ops
    x = np.array([[0.3, -0.9]])
    np.testing.assert_allclose(
        run_graph(graph, [x])[0], np.tanh(x * scaling.scale + scaling.offset), atol=1e-5
    )


def test_mean_that_float32_cannot_represent_loses_no_precision():
    mean = 1e7 + 0.3
    graph = inline_scalings(make_scaled_model(Affine.from_parameters(mean, 0.5))).graph
    assert list_op_types(graph) == ["ADD", "MUL", "ADD", "TANH"]
    x = np.array([[1e7, 1e7 + 1]])
    np.testing.assert_allclose(run_graph(graph, [x])[0], np.tanh((x - mean) * 0.5), atol=1e-5)


@pytest.mark.parametrize(("offset", "expected"), [(1e4, True), (1e5, False)])
def test_host_is_imprecise_if_offset_spans_too_many_quantization_steps(offset, expected):
    assert (
        is_precise_on_host(Affine.from_parameters(shift=offset), Quantization.from_scales(0.01)) is expected
    )


def test_fusion_barriers_are_removed_and_other_maximum_ops_stay():
    builder, x = OpBuilder(), Tensor((1, 4))
    y = x
    for lower_bound in (FUSION_BARRIER, 0.0, FUSION_BARRIER):
        y = builder.add_op("MAXIMUM", [y, make_constant(np.array([lower_bound]))], Tensor(x.shape))
    graph = build_graph(builder, [x], [y])
    rewritten = remove_fusion_barriers(graph)
    assert list_op_types(rewritten) == ["MAXIMUM"]
    assert_equivalent_graphs(rewritten, graph)


def test_static_input_rejects_resizing():
    graph = build_tanh_graph()
    guarded = make_inputs_static(graph, 1)
    assert list_op_types(guarded) == list_op_types(make_inputs_static(guarded, 1)) == ["RESHAPE", "TANH"]
    assert_equivalent_graphs(guarded, graph)
    interpreter = create_interpreter(guarded)
    interpreter.resize_tensor_input(0, (3, 2))
    with pytest.raises(RuntimeError, match="RESHAPE"):
        interpreter.allocate_tensors()
