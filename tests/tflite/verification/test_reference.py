"""Verification against the user's model, in cases where a copy of it or a `Stream` would differ."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_tcn_layers import TCN, ExportError, Stream
from tests.support.export import EXPORT_KINDS, compute_relative_error, export_model
from tests.support.models import WINDOW, Subclassed, build_functional_model, build_window_model, make_tcn
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    to_numpy,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "make_rnn",
    [
        lambda: layers.Bidirectional(layers.LSTM(4, return_sequences=True)),
        lambda: layers.Bidirectional(layers.GRU(4)),
        lambda: layers.GRU(4, go_backwards=True, return_sequences=True, zero_output_for_mask=True),
        lambda: layers.SimpleRNN(4, go_backwards=True, zero_output_for_mask=True),
        lambda: layers.Bidirectional(layers.SimpleRNN(4, return_sequences=True, unroll=True)),
    ],
)
def test_masked_backward_rnn_matches_keras(tmp_path, make_rnn):
    model = build_sequential((10, 3), layers.Masking(), make_rnn(), layers.Dense(2))
    x = make_random_array(3, 10, 3)
    x[0, -4:] = x[1, :3] = x[2, 5] = 0
    assert_close(export_model(tmp_path, model)[0](x), model(x))


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [make_tcn(True, name="plain"), layers.LSTM(3, stateful=True)],
        lambda: [make_tcn(True, stateful=True), layers.LSTM(3, name="plain")],
        lambda: [layers.Conv1D(2, 2, padding="causal", name="plain"), make_tcn(stateful=True)],
    ],
)
def test_stateless_layer_in_a_stateful_model_requires_explicit_unbounded(tmp_path, stack):
    model = build_sequential((8, 3), *stack(), batch_size=1)
    x = make_random_array(1, 24, 3)
    with pytest.raises(ValueError, match=r"'plain'.*unbounded=True"):
        Stream(model, every=8)
    with pytest.raises(ValueError, match=r"'plain'.*unbounded=True"):
        export_model(tmp_path, model, streaming=True, every=8)
    tflite_model, _ = export_model(tmp_path, model, streaming=True, every=8, unbounded=True)
    assert_close(tflite_model(x)[:, -1], model(x))


def test_export_preserves_the_state_of_a_stateful_model(tmp_path):
    stack = (
        layers.MaxPooling1D(2),
        make_tcn(True, stateful=True),
        layers.GRU(3, stateful=True),
        layers.Dense(2),
    )
    model = build_sequential((8, 3), *stack, batch_size=2)
    x = make_random_array(2, 24, 3)
    expected = [to_numpy(model(x[:, :8]))]
    initial_values = [to_numpy(variable.value) for variable in model.variables]
    tflite_model, _ = export_model(tmp_path, model, streaming=True, every=8, batch_size=2)
    keras.tree.map_structure(
        np.testing.assert_array_equal, [to_numpy(v.value) for v in model.variables], initial_values
    )
    expected += [to_numpy(model(x[:, start : start + 8])) for start in (8, 16)]
    assert_close(tflite_model(x), np.stack(expected, 1))


@pytest.mark.parametrize("is_nested", [False, True])
def test_unbounded_stream_of_a_fixed_length_model_matches_keras(tmp_path, is_nested):
    """The `TCN` chooses its depth for 13 steps, and the nested model validates its input length."""
    model = build_sequential(
        (13, 3), build_functional_model(make_tcn(), 13) if is_nested else TCN(4), layers.Dense(2)
    )
    tflite_model, report = export_model(tmp_path, model, streaming=True, unbounded=True)
    x = make_random_array(1, 40, 3)
    assert_close(tflite_model(x)[:, -1], model(x[:, -13:]))
    assert report.accuracy[0].samples > 8


@pytest.mark.parametrize("kind", EXPORT_KINDS)
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_model_is_verified_in_its_compute_dtype(tmp_path, kind, policy):
    model = build_sequential((61, 3), TCN(16, dtype=policy), layers.Dense(2, dtype=policy))
    report = export_model(tmp_path, model, **EXPORT_KINDS[kind])[1]
    assert 1e-4 < report.accuracy[0].relative_rms < (0.005 if policy == "mixed_float16" else 0.04)


def test_model_with_large_mixed_precision_error_is_rejected(tmp_path):
    scaling = layers.Rescaling(1, -3000, dtype="mixed_bfloat16")
    with pytest.raises(ExportError, match="mixed precision"):
        export_model(tmp_path, build_window_model(scaling, make_tcn()))


def build_model_without_input_shape(kind):
    model = Subclassed() if kind == "subclass" else keras.Sequential([make_tcn(True), layers.GRU(2)])
    model(make_random_array(2, 4, 3))
    return randomize_weights(model)


@pytest.mark.parametrize("kind", ["sequential", "saved", "subclass"])
def test_length_is_required_if_the_model_declares_no_window(tmp_path, kind):
    model = build_model_without_input_shape(kind)
    x = make_random_array(1, 13, 3)
    if kind == "saved":
        model.save(tmp_path / "m.keras")
        model = keras.saving.load_model(tmp_path / "m.keras")
    for convert in (Stream, lambda model: export_model(tmp_path, model)):
        with pytest.raises(ValueError, match=r"does not declare its window.*length=4"):
            convert(model)
    assert_close(export_model(tmp_path, model, length=13)[0](x), model(x))
    expected = to_numpy(model(x))[:, -1] if kind == "subclass" else model(x)
    assert_close(export_model(tmp_path, model, length=13, streaming=True)[0](x)[:, -1], expected)


def test_length_is_not_required_if_the_window_is_declared_or_inferred(tmp_path):
    fixed_length_model = keras.Sequential([make_tcn(True), layers.Flatten(), layers.Dense(2)])
    fixed_length_model(make_random_array(2, WINDOW, 3))
    for model in (fixed_length_model, build_sequential((WINDOW, 3), make_tcn(), batch_size=2)):
        assert export_model(tmp_path, model)[0].metadata["window"] == WINDOW
        with pytest.raises(ValueError, match="fixed window of 16"):
            export_model(tmp_path, model, length=13)


@pytest.mark.parametrize("merge", [layers.Add(), layers.Average(), lambda pair: pair[0] + pair[1]])
def test_masked_merge_of_one_channel_matches_keras(tmp_path, merge):
    x = keras.Input((12, 1))
    series = make_random_array(2, 12, 1) * (make_random_array(2, 12, 1, seed=1) > -0.5)
    model = randomize_weights(keras.Model(x, merge([x, layers.Dense(1)(layers.Masking()(x))])))
    assert_close(export_model(tmp_path, model)[0](series), model(series))


@pytest.mark.parametrize(
    ("build_model", "options", "message"),
    [
        (
            lambda: build_functional_model(lambda x: make_tcn(dropout=0.3, name="t")(x, training=True)),
            {},
            "'t'.*random.*training=True",
        ),
        (
            lambda: build_functional_model(lambda x: layers.BatchNormalization(name="n")(x, training=True)),
            {},
            "'n'.*training=True",
        ),
        (
            lambda: build_sequential((16_000, 1), layers.LSTM(2, name="long")),
            {"quantize": "int8", "calibration": make_random_array(17_000, 1)},
            "'long'.*16,000.*unbounded=True",
        ),
    ],
)
def test_unsupported_model_is_rejected_with_its_cause_and_left_unmodified(
    tmp_path, build_model, options, message
):
    model = build_model()
    initial_values = [to_numpy(variable.value) for variable in model.variables]
    with pytest.raises(ExportError, match=message):
        export_model(tmp_path, model, **options)
    keras.tree.map_structure(
        np.testing.assert_array_equal, [to_numpy(v.value) for v in model.variables], initial_values
    )


def build_frame_model(frame_layer):
    stack = layers.TimeDistributed(frame_layer), layers.TimeDistributed(layers.Flatten()), make_tcn()
    return build_sequential((13, 6, 6, 2), *stack)


@pytest.mark.parametrize(
    ("build_model", "is_known"),
    [
        (lambda: build_functional_model(lambda x: TCN(8)(x - x[:, -1:])), False),
        (lambda: build_frame_model(layers.Conv2D(4, 3)), True),
        (lambda: build_frame_model(layers.Dense(4)), True),
        (lambda: build_frame_model(layers.SeparableConv2D(4, 3)), False),
        (lambda: build_functional_model(lambda x: layers.Dense(8)(x - ops.mean(x, 1, True))[:, -1]), True),
        (lambda: build_window_model(make_tcn(True), layers.LSTM(4)), False),
    ],
)
def test_stream_cost_matches_the_tflite_model_or_is_omitted(tmp_path, build_model, is_known):
    _, report = export_model(tmp_path, build_model(), streaming=True, state="external")
    assert report.reason.startswith("each output costs") == is_known
    if is_known:
        mac_count = int(report.reason.split()[3].replace(",", ""))
        assert mac_count == pytest.approx(report.multiply_accumulates, rel=0.1)


def build_two_input_model(has_dict_inputs):
    temp = keras.Input((WINDOW, 1), name="temp")
    hum = keras.Input((WINDOW, 1), name="hum")
    y = layers.Dense(1)(TCN(8)(layers.Concatenate()([temp, hum])))
    return randomize_weights(keras.Model({"temp": temp, "hum": hum} if has_dict_inputs else [temp, hum], y))


@pytest.mark.parametrize(
    ("has_dict_inputs", "header", "columns", "expected_columns"),
    [
        (True, "temp,hum", None, ["hum", "temp"]),
        (True, "Temp_C,b", ["Temp_C", "b"], ["b", "Temp_C"]),
        (True, "a,b", ["temp=a", "hum=b"], ["b", "a"]),
        (False, "temp,hum", ["hum", "temp"], ["temp", "hum"]),
        (False, "a,b", None, ["a", "b"]),
    ],
)
def test_columns_are_assigned_to_inputs_by_name(tmp_path, has_dict_inputs, header, columns, expected_columns):
    model = build_two_input_model(has_dict_inputs)
    rows = make_random_array(400, 2) * [3, 1] + [4, 0]
    windows = make_random_array(50, WINDOW, 2) * [3, 1] + [4, 0]
    np.savetxt(tmp_path / "log.csv", rows, delimiter=",", header=header, comments="")
    tflite_model, _ = export_model(
        tmp_path, model, quantize="int8", calibration=tmp_path / "log.csv", columns=columns
    )
    x = {"temp": windows[..., :1], "hum": windows[..., 1:]}
    assert (
        compute_relative_error(tflite_model(x), to_numpy(model(x if has_dict_inputs else list(x.values()))))
        < 0.1
    )
    assert tflite_model.metadata["columns"] == expected_columns


@pytest.mark.parametrize("columns", [None, ["a", "b"]])
def test_columns_that_match_no_dict_input_are_rejected(tmp_path, columns):
    np.savetxt(tmp_path / "log.csv", make_random_array(400, 2), delimiter=",", header="a,b", comments="")
    with pytest.raises(ExportError, match=r"assignment of the columns .* is ambiguous"):
        export_model(tmp_path, build_two_input_model(True), calibration=tmp_path / "log.csv", columns=columns)


@pytest.mark.parametrize("features", [1, 3])
def test_self_test_contains_no_calibration_rows(tmp_path, features):
    model = build_sequential((WINDOW, features), make_tcn(), layers.Dense(2))
    data = 100 + make_random_array(300, features)
    tflite_model, _ = export_model(
        tmp_path, model, calibration=data, android_dir=tmp_path / "app", c_dir=tmp_path / "c"
    )
    [rows] = np.float32(tflite_model.metadata["self_test"]["rows"])
    assert np.isin(rows, data).mean() < 0.1
    assert (data.min() < rows).all() and (rows < data.max()).all() and 0.5 < rows.std() < 1.5
