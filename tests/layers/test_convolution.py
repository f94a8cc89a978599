"""Small and large convolutions, in training and under TensorFlow's transforms, against the oracle."""

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers, ops

from keras_tcn_layers import TCN, ResidualBlock
from tests.support import oracle
from tests.support.oracle import assert_close, build_sequential, make_random_array, tensorflow_only, to_numpy

# On TensorFlow a small convolution uses a matmul, and one with a large batch uses a convolution op.
BATCH_SIZES = [2, 96]


@settings(max_examples={"tensorflow": 60, "torch": 20, "jax": 2}[keras.backend.backend()])
@given(
    steps=st.integers(1, 150),
    dilations=st.lists(st.sampled_from([1, 1, 2, 3, 5, 32]), min_size=1, max_size=2),
    taps=st.integers(1, 8),
    channels=st.sampled_from([1, 8, 19]),
    padding=st.sampled_from(["causal", "same"]),
    return_sequences=st.booleans(),
    batch=st.sampled_from(BATCH_SIZES),
)
@example(steps=131, dilations=[5], taps=7, channels=19, padding="causal", return_sequences=True, batch=96)
@example(
    steps=131, dilations=[3, 2], taps=7, channels=19, padding="causal", return_sequences=False, batch=300
)
def test_outputs_and_gradients_match_the_oracle(
    steps, dilations, taps, channels, padding, return_sequences, batch
):
    tcn = TCN(12, taps, dilations, padding=padding, activation="tanh", return_sequences=return_sequences)
    build_sequential((steps, channels), tcn)
    x = make_random_array(batch, steps, channels)
    output_steps = slice(None) if return_sequences else -1 if padding == "causal" else steps // 2
    expected = oracle.compute_tcn_sequence(tcn, x)[:, output_steps]
    assert_close(tcn(x, training=True), expected)

    # The gradient along a random direction, against the oracle's central difference.
    dy = make_random_array(*expected.shape, seed=1)
    initial_weights = tcn.get_weights()
    gradients = oracle.compute_gradients(lambda x: ops.sum(ops.multiply(tcn(x, training=True), dy)), tcn, x)
    direction = [make_random_array(*gradient.shape, seed=2 + i) for i, gradient in enumerate(gradients)]
    losses = []
    for epsilon in (2e-4, -2e-4):
        tcn.set_weights([w + epsilon * d for w, d in zip(initial_weights, direction[1:], strict=True)])
        losses.append(
            (
                oracle.compute_tcn_sequence(tcn, np.float64(x) + epsilon * direction[0])[:, output_steps] * dy
            ).sum()
        )
    directional_derivative = sum(np.vdot(g, d) for g, d in zip(gradients, direction, strict=True))
    gradient_norm = float(np.sqrt(sum(np.vdot(g, g) for g in gradients)))
    assert directional_derivative == pytest.approx((losses[0] - losses[1]) / 4e-4, abs=2e-3 * gradient_norm)


@tensorflow_only
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("padding", ["causal", "same"])
def test_long_kernels_match_the_oracle_in_a_training_graph(jit_compile, return_sequences, padding):
    import tensorflow as tf

    tcn = build_sequential(
        (150, 3), TCN([18] * 4, 7, padding=padding, return_sequences=return_sequences)
    ).layers[0]
    x = make_random_array(16, 150, 3)
    expected = oracle.compute_tcn_sequence(tcn, x)
    expected = expected if return_sequences else expected[:, -1 if padding == "causal" else 75]
    assert_close(
        tf.function(lambda x: tcn(x, training=True), jit_compile=jit_compile, autograph=False)(x), expected
    )


@tensorflow_only
@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize(("kernel_size", "padding"), [(3, "causal"), (7, "causal"), (4, "same")])
def test_one_sgd_step_subtracts_the_gradient(return_sequences, kernel_size, padding):
    tcn = TCN([18] * 3, kernel_size, padding=padding, activation="tanh", return_sequences=return_sequences)
    model = build_sequential((70, 3), tcn)
    x = make_random_array(32, 70, 3)
    initial_weights = model.get_weights()
    y = make_random_array(32, *model.output_shape[1:], seed=1)
    expected = oracle.compute_gradients(lambda x: ops.mean((model(x) - y) ** 2), model, x)[1:]
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=False)
    model.fit(x, y, verbose=0)
    for old_weight, new_weight, gradient in zip(initial_weights, model.get_weights(), expected, strict=True):
        assert_close(old_weight - new_weight, gradient, 1e-5)


def test_softmax_activation_is_equal_in_training_and_inference():
    block = ResidualBlock(4, 7, activation="softmax")
    x = make_random_array(96, 128, 3)
    assert_close(block(x, training=True), block(x))


def test_nan_input_does_not_affect_earlier_outputs():
    """`test_in_keras` also runs this in a subprocess, with each value of TF_ENABLE_ONEDNN_OPTS."""
    model = build_sequential((150, 3), TCN([18] * 2, 7, activation="tanh", return_sequences=True))
    for batch in BATCH_SIZES:
        x = make_random_array(batch, 150, 3)
        expected = oracle.compute_tcn_sequence(model.layers[0], x)[:, :101]
        x[:, 101] = np.nan
        for training in (False, True):
            assert_close(to_numpy(model(x, training=training))[:, :101], expected)


def test_repeated_calls_return_identical_outputs():
    model = build_sequential((16, 3), TCN(4), layers.Dense(1))
    x = make_random_array(2, 16, 3)
    x[0, 12] = np.nan
    first, *later = (to_numpy(model(x)) for _ in range(9))
    for y in later:
        np.testing.assert_array_equal(y, first)


@pytest.mark.parametrize("shape", [(3, 5, 2), (1, 1, 2)])
def test_moving_statistics_match_keras_batch_normalization(shape):
    block = build_sequential(shape[1:], ResidualBlock(4, normalization="batch")).layers[0]
    x = make_random_array(*shape)
    reference_norm = build_sequential((shape[1], 4), layers.BatchNormalization()).layers[0]
    reference_norm.set_weights(block.norms[0].get_weights())
    block(x, training=True)
    reference_norm(block.convs[0](x), training=True)
    for actual, expected in zip(block.norms[0].weights, reference_norm.weights, strict=True):
        assert_close(actual.value, expected.value, 1e-6)


@tensorflow_only
@pytest.mark.parametrize("steps", [8, 4000])
def test_per_example_gradients_can_be_vectorized_after_an_eager_fit(steps):
    import tensorflow as tf

    model = build_sequential((steps, 3), TCN([4, 4], return_sequences=True))
    x = make_random_array(2, steps, 3)
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(x, make_random_array(2, steps, 4), epochs=8, verbose=0)
    tcn = model.layers[0]
    with tf.GradientTape() as tape:
        losses = tf.reduce_sum(tcn(x, training=True), (1, 2))
    gradients = tape.jacobian(losses, [v.value for v in tcn.trainable_variables])
    expected = oracle.compute_gradients(lambda x: ops.sum(tcn(x)), tcn, x[1:])[1:]
    for actual, expected_gradient in zip(gradients, expected, strict=True):
        assert_close(actual[1], expected_gradient)


@tensorflow_only
def test_forward_mode_derivative_through_batch_statistics_matches_finite_difference():
    import tensorflow as tf

    tcn = build_sequential(
        (8, 3), TCN([4], normalization="batch", activation="tanh", return_sequences=True)
    ).layers[0]
    x = tf.constant(make_random_array(2, 8, 3))
    tangent = make_random_array(2, 8, 3, seed=1)
    with tf.autodiff.ForwardAccumulator(x, tf.constant(tangent)) as accumulator:
        y = tf.function(lambda x: tcn(x, training=True), autograph=False)(x)
    forward_output, backward_output = (
        oracle.compute_tcn_sequence(tcn, np.float64(x) + epsilon * tangent, training=True)
        for epsilon in (1e-4, -1e-4)
    )
    assert_close(accumulator.jvp(y), (forward_output - backward_output) / 2e-4, 1e-3)
