"""Registration and selection of lowering rules."""

import math

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import Stream
from keras_tcn_layers.graph.keras_graph import KerasGraph
from keras_tcn_layers.graph.lowering import registry
from keras_tcn_layers.graph.lowering.builder import MaskedNode
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import PerStepNode, SlidingWindowNode, UnpackNode, ViewNode
from keras_tcn_layers.graph.temporal_graph import TemporalGraph


class Difference(layers.Layer):
    def call(self, x):
        return x[:, 1:] - x[:, :-1]


class DifferenceSubclass(Difference):
    pass


def lower_difference(builder):
    """The example rule in the docstring of `graph.lowering`."""
    x = builder.input_node
    newer = ViewNode(builder.call, x, length=x.length - 1, start=1)
    older = ViewNode(builder.call, x, length=x.length - 1, start=0)
    return MaskedNode(builder.map_steps(keras.ops.subtract, newer, older))


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_LAYER_RULES", dict(registry._LAYER_RULES))


def build_model(*model_layers, shape=(8, 3)):
    return keras.Sequential([keras.Input(shape), *model_layers])


def lower_layer(layer, shape=(8, 3), every=1):
    """Return the output node of a model that contains only `layer`."""
    [output] = TemporalGraph(KerasGraph(build_model(layer, shape=shape)), every=every).outputs
    return output


def is_opaque_sequence(node):
    return isinstance(node, UnpackNode) and node.receptive_field == math.inf


def test_layer_without_a_rule_is_opaque():
    assert is_opaque_sequence(lower_layer(Difference()))


def test_registered_rule_lowers_a_custom_layer():
    assert register_rule(Difference)(lower_difference) is lower_difference
    node = lower_layer(Difference())
    assert isinstance(node, PerStepNode)
    assert node.padding_free_rows == range(7)


def test_stream_with_a_custom_rule_equals_the_model_on_sliding_windows():
    register_rule(Difference)(lower_difference)
    model = build_model(Difference(), layers.Conv1D(2, 3, padding="causal"))
    x = np.random.default_rng(0).normal(size=(1, 12, 3)).astype("float32")
    windows = np.concatenate([x[:, start : start + 8] for start in range(5)])
    expected = keras.ops.convert_to_numpy(model(windows))[:, -1]
    actual = np.asarray(Stream(model)(x))[0, 7:]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_rule_does_not_match_a_subclass():
    register_rule(Difference)(lower_difference)
    assert is_opaque_sequence(lower_layer(DifferenceSubclass()))


def test_rule_matches_only_its_input_rank():
    register_rule(Difference, input_rank=4)(lower_difference)
    assert is_opaque_sequence(lower_layer(Difference(), shape=(8, 3)))
    assert isinstance(lower_layer(Difference(), shape=(8, 3, 2)), PerStepNode)


def test_rule_for_rank_4_is_not_used_for_a_single_window():
    assert isinstance(lower_layer(layers.Conv2D(2, 2), shape=(8, 3, 2)), SlidingWindowNode)
    assert is_opaque_sequence(lower_layer(layers.Conv2D(2, 2), shape=(8, 3, 2), every=None))


def test_layer_is_opaque_if_its_rule_returns_none():
    register_rule(Difference)(lambda builder: None)
    assert is_opaque_sequence(lower_layer(Difference()))


def test_rule_is_not_used_for_a_custom_activation():
    def subtract_time_mean(x):
        return x - keras.ops.mean(x, axis=1, keepdims=True)

    assert isinstance(lower_layer(layers.Conv1D(2, 3, activation="relu")), SlidingWindowNode)
    assert is_opaque_sequence(lower_layer(layers.Conv1D(2, 3, activation=subtract_time_mean)))


def test_layer_rule_takes_precedence_over_per_step_lowering():
    assert isinstance(lower_layer(layers.Dense(2)), SlidingWindowNode)
    assert isinstance(lower_layer(layers.Dense(2), shape=(8, 3, 2)), PerStepNode)


def test_duplicate_registration_raises_and_registers_nothing():
    with pytest.raises(ValueError, match="already registered for Conv1D with input_rank=3"):
        register_rule(Difference, layers.Conv1D)(lower_difference)
    assert is_opaque_sequence(lower_layer(Difference()))
