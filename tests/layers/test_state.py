"""Stateful layers, `initial_state` and `return_state`."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN
from tests.support import oracle
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    to_numpy,
)

X = make_random_array(2, 16, 3)


def build_stateful_model(**arguments):
    return build_sequential(
        (None, 3), layers.Masking(), TCN([4, 4], stateful=True, **arguments), batch_size=2
    )


def test_chunked_outputs_match_the_full_sequence_before_and_after_reset():
    model = build_stateful_model(return_sequences=True)
    mask = make_random_array(2, 16) > -0.7
    x = X * mask[..., None]
    for _ in range(2):
        chunks = [model.predict_on_batch(chunk) for chunk in np.split(x, [1, 4, 5], axis=1)]
        assert_close(np.concatenate(chunks, 1), oracle.compute_tcn_sequence(model.layers[1], x, mask))
        model.layers[1].reset_state()


def test_fit_propagates_state_between_batches():
    model = build_stateful_model()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    expected = oracle.compute_tcn_sequence(model.layers[1], X)
    chunks = np.concatenate(np.split(X, 4, axis=1))
    targets = np.concatenate([expected[:, step] for step in (3, 7, 11, 15)])
    history = model.fit(chunks, targets, batch_size=2, shuffle=False, verbose=0)
    assert history.history["loss"][0] < 1e-9


def test_functional_model_passes_state_between_calls(tmp_path):
    tcn = TCN([4, 4], return_sequences=True, return_state=True)
    first = keras.Input((None, 3))
    second = keras.Input((None, 3))
    _, *state = tcn(first)
    model = randomize_weights(
        keras.Model([first, second], tcn(layers.Masking()(second), initial_state=state)[0])
    )
    model.save(tmp_path / "m.keras")
    mask = np.ones((2, 16), bool)
    mask[:, 9] = False
    x = X * mask[..., None]
    actual = keras.saving.load_model(tmp_path / "m.keras").predict([x[:, :7], x[:, 7:]], verbose=0)
    assert_close(actual, oracle.compute_tcn_sequence(tcn, x, mask)[:, 7:])


def test_gradients_flow_through_initial_state():
    tcn = TCN([4, 4], return_state=True)
    tcn.build(X.shape)

    def compute_chunked_loss(x):
        return keras.ops.sum(tcn(x[:, 12:], initial_state=tcn(x[:, :12])[1:])[0])

    expected_gradients = oracle.compute_gradients(
        lambda x: keras.ops.sum(tcn(x)[0]), randomize_weights(tcn), X
    )
    for actual, expected in zip(
        oracle.compute_gradients(compute_chunked_loss, tcn, X), expected_gradients, strict=True
    ):
        assert_close(actual, expected)


def test_weights_transfer_between_stateful_and_stateless_models(tmp_path):
    source = build_sequential((None, 3), layers.Masking(), TCN([4, 4]), seed=5)
    target = build_stateful_model()
    source.save_weights(tmp_path / "m.weights.h5")
    target.load_weights(tmp_path / "m.weights.h5")
    assert_close(target(X), source(X))
    assert any(to_numpy(state).any() for state in target.layers[1].states)
    source.set_weights(target.get_weights())


def test_mismatched_state_shape_or_batch_size_is_rejected():
    with pytest.raises(ValueError, match="fixed batch size"):
        build_sequential((None, 3), TCN(4, stateful=True))
    tcn = build_stateful_model().layers[1]
    with pytest.raises(ValueError, match="state of shapes"):
        tcn(X, initial_state=tcn.get_initial_state(2)[::-1])
    with pytest.raises(ValueError, match="batch size 2"):
        tcn(X[:1])


def test_partial_last_batch_error_suggests_truncating_the_data():
    model = build_stateful_model()
    model.compile("sgd", "mse")
    # On TensorFlow the batch size is dynamic, so the error has its runtime error type.
    with pytest.raises(Exception, match="multiple of 2 samples"):
        model.fit(
            make_random_array(5, 16, 3), make_random_array(5, 4), batch_size=2, shuffle=False, verbose=0
        )


def test_state_with_a_different_feature_count_is_rejected_at_model_construction():
    _, *state = TCN(4, dilations=[1, 2], return_state=True)(keras.Input((16, 3)))
    with pytest.raises(ValueError, match=r"have 3 features.*has 2.*`Dense`"):
        TCN(4, dilations=[1, 2])(keras.Input((8, 2)), initial_state=state)
    assert TCN(4, dilations=[1, 2])(keras.Input((8, 3)), initial_state=state).shape == (None, 4)
