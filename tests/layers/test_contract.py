"""Outputs, gradients and state of `TCN` against the oracle, for listed and generated configurations."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from keras_tcn_layers import TCN
from tests.support import oracle
from tests.support.oracle import assert_close, make_random_array, randomize_weights

FEATURES = 3


def clone_layer(layer, **config_overrides):
    clone = TCN.from_config({**layer.get_config(), **config_overrides})
    clone.build((None, None, FEATURES))
    clone.set_weights(layer.get_weights())
    return clone


def make_masks(steps):
    """Return four masks: right-padded, left-padded, random, and fully masked."""
    step_indices = np.arange(steps)
    random_mask = np.random.default_rng(steps).random(steps) < 0.7
    return np.stack([step_indices <= steps // 2, step_indices >= steps // 3, random_mask, step_indices < 0])


def call_with_dynamic_length(layer, x, mask):
    if keras.backend.backend() != "tensorflow":
        return layer(x, mask=mask)  # Shapes are always static on clone backends.
    import tensorflow as tf

    specs = [tf.TensorSpec((None, None, FEATURES)), tf.TensorSpec((None, None), "bool")]
    call = tf.function(lambda x, m: layer(x, mask=None if mask is None else m), specs, autograph=False)
    return call(x, make_masks(x.shape[1]))


def check_contract(steps, masked, **config):
    sequence_layer = TCN(return_sequences=True, **config)
    sequence_layer.build((None, None, FEATURES))
    single_output_layer = clone_layer(randomize_weights(sequence_layer), return_sequences=False)
    x = make_random_array(4, steps, FEATURES)
    mask = make_masks(steps) if masked else None
    if masked:
        x[~mask] = np.nan
    output_step_mask = oracle.get_output_steps(sequence_layer, mask if masked else np.ones((4, steps), bool))[
        ..., None
    ]

    expected = oracle.compute_tcn_sequence(sequence_layer, x, mask)
    for layer, expected_output in (
        (sequence_layer, expected),
        (single_output_layer, (expected * output_step_mask).sum(1)),
    ):
        assert_close(layer(x, mask=mask), expected_output)
        assert_close(call_with_dynamic_length(layer, x, mask), expected_output)

    loss_weights = make_random_array(4, expected.shape[-1], seed=1)
    expected_gradients = oracle.compute_gradients(
        lambda x: ops.sum(
            ops.multiply(sequence_layer(x, mask=mask), output_step_mask * loss_weights[:, None])
        ),
        sequence_layer,
        x,
    )
    actual_gradients = oracle.compute_gradients(
        lambda x: ops.sum(ops.multiply(single_output_layer(x, mask=mask), loss_weights)),
        single_output_layer,
        x,
    )
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(actual_gradient, expected_gradient, 1e-3)

    if sequence_layer.padding == "causal" and not sequence_layer.go_backwards:
        state_layer = clone_layer(sequence_layer, return_state=True)
        state = state_layer.get_initial_state(4)
        outputs = []
        for chunk in np.split(np.arange(steps), [index for index in (1, 4) if index < steps]):
            y, *state = state_layer(x[:, chunk], initial_state=state, mask=mask[:, chunk] if masked else None)
            outputs.append(y)
        assert_close(ops.concatenate(outputs, axis=1), expected)

    if sequence_layer.normalization == "batch" and steps > 2:
        expected = oracle.compute_tcn_sequence(sequence_layer, x, mask, training=True)
        assert_close(
            single_output_layer(x, mask=mask, training=True), (expected * output_step_mask).sum(1), 1e-3
        )


CONFIGS = {
    "default": {},
    "dilation exceeds window": {"dilations": (1, 2, 4, 8, 16, 64)},
    "stacks": {"dilations": (1, 2), "stacks": 2},
    "powers of three": {"dilations": (1, 3, 9), "kernel_size": 2},
    "coprime": {"dilations": (2, 3), "normalization": None},
    "decreasing dilations": {"dilations": (6, 4, 1), "use_bias": False},
    "sparse": {"dilations": (1, 8), "kernel_size": 2, "activation": "tanh"},
    "pointwise": {"dilations": (1, 2), "kernel_size": 1},
    "batch norm": {"normalization": "batch"},
    "layer norm": {"normalization": "layer"},
    "skip sum": {"filters": (4, 5, 5, 6), "dilations": None, "skip_sum": True},
    "same": {"padding": "same"},
    "same, even kernel": {"padding": "same", "kernel_size": 4, "normalization": "batch"},
    "backwards": {"go_backwards": True},
    "gated": {"gated": True, "skip_sum": True},
    "separable": {"separable": True, "dilations": (1, 2, 3)},
    "keras-tcn's block": {"activate_branch": True, "activation": "sigmoid"},
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_listed_configs_satisfy_the_contract(name, masked):
    if keras.backend.backend() == "jax" and masked == list(CONFIGS).index(name) % 2:
        pytest.skip("JAX compiles each operation, so masked and unmasked cases alternate")
    check_contract(23, masked, **{"filters": 4, "dilations": (1, 2, 4), **CONFIGS[name]})


@st.composite
def generate_configs(draw):
    dilations = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    boolean_arguments = ("skip_sum", "gated", "separable", "go_backwards", "use_bias", "activate_branch")
    return {
        "dilations": dilations,
        "filters": [draw(st.integers(2, 5)) for _ in dilations],
        "kernel_size": draw(st.integers(1, 5)),
        "stacks": draw(st.integers(1, 2)),
        "padding": draw(st.sampled_from(["causal", "same"])),
        "activation": draw(st.sampled_from(sorted(oracle.ACTIVATIONS))),
        "normalization": draw(st.sampled_from(["weight", "batch", "layer", None])),
        **{name: draw(st.booleans()) for name in boolean_arguments},
    }


@settings(max_examples={"tensorflow": 14, "torch": 25, "jax": 2}[keras.backend.backend()])
@given(generate_configs(), st.integers(1, 70), st.booleans())
def test_generated_configs_satisfy_the_contract(config, steps, masked):
    check_contract(steps, masked, **config)
