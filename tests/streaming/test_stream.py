"""`Stream` on cached, recomputed and unbounded models: outputs, state, weights and errors."""

import copy
import re

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_tcn_layers import TCN, Stream
from keras_tcn_layers.streaming import stream as stream_module
from tests.support import oracle
from tests.support.models import (
    CACHED_MODELS,
    RECOMPUTING_MODELS,
    UNBOUNDED_MODELS,
    WINDOW,
    build_functional_model,
    build_window_model,
    compute_expected_stream,
    make_series,
    make_tcn,
    run_stream,
)
from tests.support.oracle import assert_close, build_sequential, make_random_array
from tests.support.streams import check_stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("every", [1, 6])
@pytest.mark.parametrize("name", CACHED_MODELS)
def test_cached_stream_matches_model(name, every):
    model = CACHED_MODELS[name]()
    stream = Stream(model, 2, every=every)
    assert stream.cached, stream.reason
    check_stream(stream, model, every)


@pytest.mark.parametrize("name", RECOMPUTING_MODELS)
def test_partly_recomputed_stream_matches_model_and_reports_the_cause(name):
    build_model, is_cached, reason_pattern = RECOMPUTING_MODELS[name]
    model = build_model()
    stream = Stream(model, 2, every=3, delay=0, length=WINDOW)
    assert stream.cached == is_cached
    assert re.search(reason_pattern, stream.reason)
    check_stream(stream, model, 3, cuts=(1, 20))


@pytest.mark.parametrize("name", UNBOUNDED_MODELS)
def test_unbounded_and_windowed_streams_match_variable_length_model(name):
    model = UNBOUNDED_MODELS[name]()
    stream = Stream(model, 2, every=2, unbounded=True)
    assert (stream.cached, stream.warmup) == (True, 0)
    check_stream(stream, model, 2, None, steps=14, cuts=(1, 2, 9))
    check_stream(Stream(model, 2, length=WINDOW), model, 1, steps=20)


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(1, 40),
    st.integers(1, 9),
    st.booleans(),
    st.lists(st.integers(0, 60), max_size=3).map(sorted),
)
def test_stream_matches_oracle_for_generated_tcns_and_chunk_sizes(
    dilations, kernel_size, length, every, return_sequences, split_indices
):
    model = build_sequential((None, 3), TCN(4, kernel_size, dilations, return_sequences=return_sequences))
    stream = Stream(model, 2, every=every, length=length)
    x = make_random_array(2, 60, 3)
    ends = [end for end in range(every, 61, every) if end >= length]
    expected = [oracle.compute_tcn_sequence(model.layers[0], x[:, end - length : end])[:, -1] for end in ends]
    assert_close(run_stream(stream, [x], split_indices)[0], np.stack(expected, 1))


class SubclassedForecaster(keras.Model):
    def __init__(self, flatten):
        super().__init__()
        self.stages = [
            make_tcn(flatten),
            *([layers.Flatten()] if flatten else []),
            layers.Dense(WINDOW),
            layers.Reshape((WINDOW, 1)),
        ]

    def call(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


def apply_forecast_head(x):
    return layers.Reshape((4, 3))(layers.Dense(12)(make_tcn()(x)))


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: build_functional_model(lambda x: layers.Add()([apply_forecast_head(x), x[:, -1:]])),
        lambda: build_functional_model(lambda x: layers.Add()([apply_forecast_head(x), x[:, -4:]]), None),
        lambda: build_functional_model(lambda x: make_tcn()(x[:, -1:] + x), None),
        lambda: build_functional_model(layers.EinsumDense("btc,th->bhc", (WINDOW, 3))),
        lambda: SubclassedForecaster(False),
        lambda: SubclassedForecaster(True),
    ],
)
def test_forecast_horizon_is_not_treated_as_the_time_axis(build_model):
    model = build_model()
    x = make_random_array(1, 20, 3)
    expected = model(x[:, -WINDOW:])
    assert_close(Stream(model, length=WINDOW)(x)[:, -1], expected)


@pytest.mark.parametrize("steps", [4, WINDOW, 20])
def test_known_future_covariates_are_passed_at_each_call(steps):
    past = keras.Input((WINDOW, 3))
    known = keras.Input((steps, 2))
    future = layers.Concatenate()([layers.RepeatVector(steps)(make_tcn()(past)), layers.Dense(2)(known)])
    model = oracle.randomize_weights(keras.Model([past, known], make_tcn(True)(future)))
    x = [make_random_array(1, 21, 3), make_random_array(1, steps, 2)]
    actual = Stream(model)([x[0], np.repeat(x[1][:, None], 21, 1)])
    assert_close(actual[:, -1], model([x[0][:, -WINDOW:], x[1]]))


def test_rank_2_series_is_streamed_when_a_static_vector_is_longer():
    series = keras.Input((WINDOW,))
    static = keras.Input((20,))
    features = make_tcn()(layers.Reshape((WINDOW, 1))(layers.Rescaling(2)(series)))
    model = keras.Model([series, static], layers.Concatenate()([features, static]))
    x = [make_random_array(1, 25), make_random_array(1, 20)]
    assert_close(Stream(model)(x)[:, -1], model([x[0][:, -WINDOW:], x[1]]))


def test_nested_variable_length_model_is_cached():
    model = build_functional_model(
        lambda x: layers.Add()([build_sequential((None, 3), TCN([3], return_sequences=True))(x), x])
    )
    stream = Stream(model, 2)
    assert stream.cached
    check_stream(stream, model, 1)


def test_static_input_may_change_between_calls():
    model = RECOMPUTING_MODELS["conditioned"][0]()
    x, static = make_series(model, WINDOW)
    stream = Stream(model, 2)
    stream({"series": x[:, :-1], "static": static + 1})
    assert_close(stream([x[:, -1:], static])[:, 0], model([x, static]))


def test_stateful_model_streams_unbounded_and_keeps_its_state():
    model = build_sequential((4, 3), make_tcn(True, stateful=True), batch_size=8)
    x = make_random_array(1, 30, 3)
    assert_close(Stream(model)(x), oracle.compute_tcn_sequence(model.layers[0], x))
    assert not any(oracle.to_numpy(state).any() for state in model.layers[0].states)


def test_reset_loads_current_weights():
    model = build_window_model(layers.Normalization(), make_tcn())
    x = make_random_array(1, WINDOW, 3)
    stream = Stream(model)
    stream(x)
    model.layers[0].adapt(5 * x + 3)
    oracle.randomize_weights(model, seed=7)
    stream.reset()
    assert_close(stream(x)[:, -1], model(x))


@pytest.mark.parametrize("was_called", [False, True])
def test_reset_is_unaffected_by_temporary_weight_changes(was_called):
    model = build_window_model(make_tcn())
    x = make_random_array(1, WINDOW, 3)
    stream = Stream(model)
    trained_weights = model.get_weights()
    if was_called:
        stream(x[:, :2])
    oracle.randomize_weights(model, seed=7)
    stream(x[:, :1])
    model.set_weights(trained_weights)
    stream.reset()
    assert_close([stream(x[:, t : t + 1]) for t in range(WINDOW)][-1][:, 0], model(x))


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="JAX compiles every step")
def test_lambda_head_may_call_numpy():
    def sort_with_numpy(h):
        if keras.backend.backend() == "torch":
            return keras.ops.convert_to_tensor(np.sort(h.detach().numpy()))
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(np.sort, [h], h.dtype), h.shape)

    model = build_window_model(TCN([4, 4]), layers.Lambda(sort_with_numpy, output_shape=(4,)))
    stream = Stream(model)
    x = make_random_array(1, WINDOW, 3)
    assert_close([stream(x[:, t : t + 1]) for t in range(WINDOW)][-1][:, 0], model(x))


def test_mixed_precision_stream_matches_model():
    model = build_window_model(make_tcn(dtype="mixed_float16"), layers.Dense(2))
    x = make_random_array(1, WINDOW, 3)
    assert_close(Stream(model)(x)[:, -1], model(x), 0.02)


def test_output_does_not_drift_after_a_million_steps():
    model = build_window_model(make_tcn())
    x = make_random_array(1, 10**6 + WINDOW, 3)
    assert_close(Stream(model)(x)[:, -1], model(x[:, -WINDOW:]), 1e-5)


def test_invalid_models_and_arguments_are_rejected():
    pooled_model = build_sequential((None, 3), make_tcn(True), layers.GlobalMaxPooling1D(name="pool"))
    for model, arguments, message in [
        (pooled_model, {}, "Pass `length`"),
        (pooled_model, {"unbounded": True}, "'pool'"),
        (pooled_model, {"unbounded": True, "length": 8}, "length=8"),
        (pooled_model, {"length": 10**9}, "length=1000000000"),
        (
            build_sequential(
                (8, 3),
                make_tcn(),
                layers.RepeatVector(2),
                layers.GRU(2, stateful=True, name="g"),
                batch_size=1,
            ),
            {},
            "'g'",
        ),
        (pooled_model, {"length": 2**21}, "length=2097152"),
        (UNBOUNDED_MODELS["lstm"](), {"unbounded": True, "every": 5000}, "recurrent steps"),
        (build_window_model(make_tcn()), {"length": 8}, "fixed window of 16"),
        (build_window_model(make_tcn()), {"every": 0}, "every=0"),
        (keras.Sequential([make_tcn()]), {}, "no known input shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            Stream(model, **arguments)
    with pytest.raises(TypeError, match="Keras model"):
        Stream(make_tcn())


def test_invalid_shape_is_rejected_and_leaves_state_unchanged():
    model = build_window_model(make_tcn())
    x = make_random_array(1, WINDOW, 3)
    stream = Stream(model, every=WINDOW)
    assert stream(x[:, :5]).shape == (1, 0, 4)
    for invalid in (x[0], x[..., :2], make_random_array(2, 1, 3)):
        with pytest.raises(ValueError, match=r"shape \(1, n, 3\)"):
            stream(invalid)
    assert_close(stream(x[:, 5:])[:, 0], model(x))


def test_stream_uses_weights_from_construction_until_reset():
    model = build_window_model(layers.Normalization(), make_tcn(True, normalization="layer"), layers.GRU(2))
    x = make_random_array(1, 60, 3)
    expected = compute_expected_stream(model, [x])[0]
    stream = Stream(model)
    model.layers[0].adapt(5 * x + 3)
    oracle.randomize_weights(model, seed=7)
    assert_close(run_stream(stream, [x], (1, 2, 5, 45))[0], expected)


def test_deep_copy_continues_independently():
    model = build_window_model(make_tcn())
    x = make_random_array(1, 30, 3)
    stream = Stream(model, every=2)
    stream(x[:, :21])
    branch = copy.deepcopy(stream)
    assert_close(branch(-x[:, 21:])[:, -1], model(np.concatenate([x[:, 14:21], -x[:, 21:]], 1)))
    oracle.randomize_weights(model, seed=7)
    branch.reset()
    oracle.randomize_weights(model)
    assert_close(stream(x[:, 21:])[:, -1], model(x[:, 14:]))


def test_monte_carlo_dropout_differs_between_calls_and_copies():
    model = build_functional_model(lambda x: TCN(16, dropout=0.3)(x, training=True))
    x = np.ones((1, 1, 3))
    stream = Stream(model)
    stream(np.ones((1, WINDOW, 3)))
    outputs = [stream(x), stream(x), copy.deepcopy(stream)(x), stream(x), *stream(np.ones((1, 3, 3)))[0]]
    assert len({y.tobytes() for y in outputs}) == len(outputs)


def test_failure_in_a_later_block_leaves_state_unchanged(monkeypatch):
    model = build_window_model(make_tcn())
    x = make_random_array(1, 20, 3)
    stream = Stream(model, every=2)
    stream(x[:, :11])
    compile_step = stream_module.compile_step
    block_lengths = []

    def raise_on_second_block(step, example_inputs, *args):
        block_lengths.append(example_inputs[0].shape[1])
        if len(block_lengths) == 2:
            raise MemoryError("injected")
        return compile_step(step, example_inputs, *args)

    with monkeypatch.context() as patch:
        patch.setattr(stream_module, "compile_step", raise_on_second_block)
        with pytest.raises(MemoryError, match="injected"):
            stream(make_random_array(1, 2050, 3, seed=1))
    assert block_lengths == [2048, 2]
    assert_close(stream(x[:, 11:])[:, -3:], compute_expected_stream(model, [x], every=2)[0])


def test_non_causal_output_requires_delay_and_matches_offline_result():
    model = build_sequential((32, 3), make_tcn(True, padding="same", name="t"))
    x = make_random_array(1, 90, 3)
    with pytest.raises(ValueError, match=r"'t'.*delay=6 .*delay=0"):
        Stream(model)
    stream = Stream(model, every=4, delay=6, span=4)
    offline = oracle.compute_tcn_sequence(model.layers[0], x)
    assert stream.warmup == 28
    assert_close(stream(x)[:, 28:], offline[:, 28 - 6 : 88 - 6])
    for arguments, message in [({"delay": 30, "span": 3}, "32 steps"), ({"delay": -1}, "delay=-1")]:
        with pytest.raises(ValueError, match=message):
            Stream(model, **arguments)


@pytest.mark.parametrize(
    "apply_layers",
    [
        lambda x: make_tcn(True)(x[:, ::-1])[:, ::-1],
        lambda x: layers.Bidirectional(make_tcn(True))(x),
        lambda x: layers.MultiHeadAttention(1, 2)(x, x),
    ],
)
def test_error_reports_an_output_with_unbounded_lookahead(apply_layers):
    with pytest.raises(ValueError, match=r"no step is ever final.*delay=0"):
        Stream(build_functional_model(apply_layers))


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: layers.Conv1D(2, 3, padding="same", name="n"), "'n'.*same"),
        (lambda: layers.Conv1D(2, 3, strides=4, name="n"), "'n'.*multiple of 4"),
        (lambda: layers.UpSampling1D(name="n"), "'n'"),
        (lambda: layers.ZeroPadding1D((0, 1), name="n"), "'n'.*looks ahead"),
    ],
)
def test_unbounded_stream_error_names_the_unsupported_layer(make_layer, message):
    with pytest.raises(ValueError, match=message):
        Stream(build_sequential((None, 3), make_layer()), every=2, unbounded=True)


def test_receptive_field_is_checked_for_a_window_but_not_an_unbounded_stream():
    model = keras.Sequential([TCN(4)])
    x = make_random_array(1, 40, 3)
    model(x[:, :10])
    assert_close(Stream(model, unbounded=True)(x), oracle.compute_tcn_sequence(model.layers[0], x))
    with pytest.warns(UserWarning, match="ignores 1747 of the 2000"):
        Stream(build_sequential((None, 1), TCN(2)), length=2000)


def test_reason_suggests_cropping_and_exact_fit():
    pooled = build_sequential((98, 40), TCN([32] * 3, return_sequences=True), layers.GlobalAveragePooling1D())
    assert re.search(r"Cropping1D\(\(28, 0\)\).* 20,480", Stream(pooled).reason)
    assert 'dilations="fit"' in Stream(build_sequential((98, 4), TCN(8))).reason
    assert "dilations" not in Stream(build_sequential((98, 4), TCN(8, dilations="fit"))).reason


def test_rows_before_the_first_sample_do_not_put_nan_in_the_state():
    def apply_layers(x):
        return layers.GRU(2, return_sequences=True)(make_tcn(True)(x[:, 1:] / x[:, :-1]))

    model = build_functional_model(apply_layers, None)
    x = 2 + np.tanh(make_random_array(1, 10, 3))
    assert_close(Stream(model, unbounded=True)(x)[:, 1:], model(x))


def test_unbounded_stream_rejects_a_layer_applied_to_padding():
    model = build_sequential(
        (None, 2), layers.ZeroPadding1D((2, 0)), layers.Dense(3, name="d"), layers.Conv1D(2, 3)
    )
    with pytest.raises(ValueError, match="'d'"):
        Stream(model, unbounded=True)


def test_mask_input_is_streamed():
    series = keras.Input((WINDOW, 3))
    mask = keras.Input((WINDOW,), dtype="bool")
    model = oracle.randomize_weights(keras.Model([series, mask], make_tcn()(series, mask=mask)))
    x = make_random_array(1, 21, 3)
    assert_close(Stream(model)([x, x[..., 0] > 0])[:, -1], model([x[:, 5:], x[:, 5:, 0] > 0]))
