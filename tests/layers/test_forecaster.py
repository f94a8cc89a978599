"""`Forecaster`: the linear path, training, streaming, saving and argument validation."""

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import Forecaster, Stream
from keras_tcn_layers.errors import DataWarning
from tests.support import oracle
from tests.support.forecasting import (
    HORIZON,
    WINDOW,
    SubclassedForecastModel,
    build_adapted_model,
    make_forecast_series,
    make_forecast_windows,
    make_logistic_map,
)
from tests.support.oracle import assert_close, make_random_array, randomize_weights, to_numpy


def test_untrained_forecast_matches_lstsq_and_is_no_worse_than_the_last_value():
    x, y = make_forecast_windows(make_forecast_series())
    test_x, test_y = make_forecast_windows(make_forecast_series(seed=5) + np.float32([300, 0, 0]))
    errors = np.mean((to_numpy(build_adapted_model()(test_x)) - test_y) ** 2, (0, 1))
    weights = np.linalg.lstsq(*(np.float64(a[..., 0] - x[:, -1:, 0]) for a in (x, y)))[0]
    lstsq_mse = np.mean(
        ((test_x - test_x[:, -1:])[..., 0] @ weights - (test_y - test_x[:, -1:])[..., 0]) ** 2
    )
    last_value_mse = np.mean((test_x[:, -1:] - test_y) ** 2, (0, 1))
    assert errors[0] == pytest.approx(lstsq_mse, rel=0.02) and errors[0] < last_value_mse[0] / 5
    assert errors[1] == 0 and errors[2] < 1.02 * last_value_mse[2]


def test_cross_validated_penalty_is_robust_to_an_outlier():
    smooth_noise = np.convolve(make_random_array(2040), np.hanning(40) ** 3, "valid")
    recording = smooth_noise.astype("float32")[:2000, None]
    recording[700] += 0.03
    windows, labels = make_forecast_windows(recording.astype("float64"))
    last = windows[:, -1]
    difference_rms = np.sqrt(np.mean(np.diff(recording[:, 0]) ** 2))
    x = np.c_[windows[:, :-1, 0] - last, np.full(len(last), difference_rms)]
    y = labels[..., 0] - last

    def solve_ridge(rows, penalty):
        return np.linalg.solve(x[rows].T @ x[rows] + penalty * np.eye(WINDOW), x[rows].T @ y[rows])

    rows = np.arange(len(x))
    penalties = np.logspace(-9, 2, 23) * np.sum(x**2) / WINDOW
    errors = np.array(
        [
            [np.sum((x[fold] @ solve_ridge(np.delete(rows, fold), p) - y[fold]) ** 2) for p in penalties]
            for fold in np.array_split(rows, 5)
        ]
    )
    best_index = np.log(errors + np.median(errors.min(1))).sum(0).argmin()
    assert best_index < errors.sum(0).argmin()
    forecast = to_numpy(build_adapted_model(recording)(windows))[..., 0]
    assert_close(forecast - last, x @ solve_ridge(rows, penalties[best_index]), 1e-4)


@pytest.mark.parametrize("targets", [None, [2, 0], [-3]])
def test_layout_1_call_and_cached_stream_match_the_formula(targets):
    model = build_adapted_model(trained=True, targets=targets, layout_version=1)
    recording = make_forecast_series(40, seed=3)
    layer = model.layers[0]
    x, _ = make_forecast_windows(recording, 0)
    columns = targets or [0, 1, 2]
    difference_rms = np.sqrt(np.mean(np.diff(make_forecast_series().astype("float64"), axis=0) ** 2, 0))
    differences = np.diff(x.astype("float64"), axis=1) / np.where(difference_rms, difference_rms, np.inf)
    tcn_output = oracle.compute_tcn_sequence(layer.tcn, differences)[:, -1]
    head = tcn_output @ to_numpy(layer.head.kernel) + to_numpy(layer.head.bias)
    linear = (differences[:, :, columns, None] * to_numpy(layer.kernel)).sum(1) + to_numpy(layer.drift)
    change = (linear + head.reshape(linear.shape) * to_numpy(layer.error)).transpose(0, 2, 1)
    stream = Stream(model)
    units = np.where(difference_rms, difference_rms, 1)[columns]
    for forecast in to_numpy(model(x)), stream(recording[None])[0, stream.warmup :]:
        assert_close((forecast - x[:, -1:, columns]) / units, change * (difference_rms[columns] > 0))
    assert stream.cached and "padding" not in stream.reason


def test_stream_matches_the_model_with_many_targets():
    recording = make_random_array(200, 9).cumsum(0) + np.sin(np.arange(200))[:, None]
    model = build_adapted_model(recording, trained=True)
    assert_close(Stream(model)(recording[None, :20])[:, -1], model(recording[None, 20 - WINDOW : 20]))


def test_adapt_accepts_each_data_format_before_or_after_build_and_keeps_recordings_separate():
    recordings = [make_forecast_series(), make_forecast_series(300, seed=2) + np.float32([1e4, 0, 0])]
    x, _ = make_forecast_windows(make_forecast_series(seed=5))
    outputs = []
    tables = {"a": pd.DataFrame(recordings[0]), "b": pd.DataFrame(recordings[1])[[2, 0, 1]]}
    for data in recordings, tables, iter(recordings):
        forecaster = Forecaster(HORIZON, 4)
        if outputs:
            forecaster.build(x.shape)
            randomize_weights(forecaster.head)
        forecaster.adapt(data)
        outputs.append(to_numpy(forecaster(x)))
    assert np.array_equal(outputs[0], outputs[1]) and np.array_equal(outputs[0], outputs[2])
    assert np.abs(outputs[0] - to_numpy(build_adapted_model()(x))).max() < 1


def test_model_can_be_built_by_its_first_predict_call():
    forecaster = Forecaster(HORIZON, 4)
    x = make_forecast_windows(make_forecast_series(40)[:, :1])[0]
    forecaster.adapt(list(make_forecast_series()[:, 0]))
    assert_close(
        keras.Sequential([forecaster]).predict(x, verbose=0),
        build_adapted_model(make_forecast_series()[:, :1])(x),
        1e-6,
    )
    with pytest.raises(Exception, match="has not been adapted"):
        keras.Sequential([Forecaster(HORIZON, 4)]).predict(x, verbose=0)


def test_loss_rejects_transposed_and_broadcast_labels():
    loss = build_adapted_model().layers[0].relative_mse()
    y = make_random_array(5, 2, 3)
    assert to_numpy(loss(y[:, 0], y[:, :1])) == 0
    for labels in y.transpose(0, 2, 1), y[..., 0]:
        with pytest.raises(ValueError, match=r"\(batch, horizon, targets\)"):
            loss(labels, y)


def test_training_learns_nonlinear_dynamics_for_targets_of_different_scales(tmp_path):
    recording = np.float32(np.stack([np.roll(make_logistic_map(), 700) * 1e5, make_logistic_map() * 1e-5], 1))
    model = build_adapted_model(recording, horizon=1, filters=16, dropout=0)
    x, y = make_forecast_windows(recording, 1)
    initial_mse = np.mean((model.predict_on_batch(x) - y) ** 2, (0, 1))
    model.compile(keras.optimizers.Adam(1e-2), model.layers[0].relative_mse())
    assert model.test_on_batch(x, y) == pytest.approx(1, rel=0.01)
    model.fit(x, y, epochs=8, verbose=0)
    predictions = model.predict_on_batch(x)
    assert (np.mean((predictions - y) ** 2, (0, 1)) < initial_mse / 2).all()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert np.array_equal(loaded.predict_on_batch(x), predictions) and loaded.loss.sizes == model.loss.sizes


def test_layer_raises_until_adapted_or_weights_are_loaded(tmp_path):
    model = build_adapted_model(trained=True)
    x, y = make_forecast_windows(make_forecast_series(40))
    model.save_weights(tmp_path / "model.weights.h5")
    for run_model in (
        lambda m: m(x),
        Stream,
        lambda m: m.predict_on_batch(x),
        lambda m: m.fit(x, y, verbose=0),
    ):
        new_model = keras.Sequential([keras.Input((WINDOW, 3)), Forecaster(HORIZON, 4)])
        new_model.compile("adam", "mse")
        with pytest.raises(Exception, match="has not been adapted"):
            run_model(new_model)
    for load_weights in (
        (lambda m: m.load_weights(tmp_path / "model.weights.h5")),
        (lambda m: m.set_weights(model.get_weights())),
    ):
        new_model = keras.Sequential([keras.Input((WINDOW, 3)), Forecaster(HORIZON, 4)])
        load_weights(new_model)
        assert_close(new_model.predict_on_batch(x), model(x), 1e-6)

    wrapped = SubclassedForecastModel()
    wrapped.forecaster.adapt(make_forecast_series())
    expected = wrapped.predict(x, verbose=0)
    wrapped.save(tmp_path / "wrapped.keras")
    assert_close(keras.saving.load_model(tmp_path / "wrapped.keras")(x), expected, 1e-6)


def test_mixed_precision_preserves_a_large_offset():
    x = make_forecast_windows(make_forecast_series(40))[0]
    assert_close(build_adapted_model(dtype="mixed_bfloat16")(x), build_adapted_model()(x), 1e-6)


@pytest.mark.parametrize(
    ("run_invalid_call", "message"),
    [
        (lambda: Forecaster(0), "horizon=0"),
        (lambda: Forecaster(1, targets=0), r"targets=\[0\]"),
        (lambda: Forecaster(1, targets=[0, "load"]), "targets"),
        (lambda: build_adapted_model(targets=[3]), "from 0 to 2"),
        (lambda: Forecaster(1)(keras.Input((None, 3))), "fixed window of 6 to"),
        (lambda: Forecaster(1)(keras.Input((5, 3))), "fixed window of 6 to"),
        (lambda: build_adapted_model()(make_random_array(1, WINDOW + 1, 3)), "shape"),
        (lambda: build_adapted_model(make_forecast_series(18)), "at least 5 segments of 17"),
        (
            lambda: build_adapted_model().layers[0].adapt(make_forecast_windows(make_forecast_series())[0]),
            "not the windows",
        ),
        (lambda: build_adapted_model().layers[0].adapt(make_random_array(100, 2)), "expects 3 features"),
        (
            lambda: Forecaster(1).adapt([make_forecast_series(), make_forecast_series() * [1, np.nan, 1]]),
            "Recording 1 .* feature 1",
        ),
        (
            lambda: Forecaster(1).adapt(pd.DataFrame({"day": ["Mon", "Tue"]})),
            r"non-numeric columns \['day'\]",
        ),
        (
            lambda: Forecaster(1).adapt([pd.DataFrame({name: [1.0]}) for name in "ab"]),
            r"\['b'\] in recording 1",
        ),
        (lambda: Forecaster(1).adapt("load.csv"), "read_recordings"),
        (lambda: Forecaster(1).adapt([]), "at least one recording"),
    ],
)
def test_invalid_input_is_rejected(run_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        run_invalid_call()


def test_layer_builds_for_the_corrected_shape_after_rejecting_one():
    series = make_forecast_series()
    forecaster, expected_forecaster = Forecaster(HORIZON), Forecaster(HORIZON)
    forecaster.adapt(series)
    expected_forecaster.adapt(series)
    with pytest.raises(ValueError, match="expects 4 features"):
        forecaster(keras.Input((WINDOW, 4)))
    x = series[None, :WINDOW]
    assert_close(forecaster(x), to_numpy(expected_forecaster(x)), 1e-6)


def test_warning_of_a_deferred_fit_is_attributed_to_the_caller():
    series = make_forecast_series()
    series[100] = np.nan
    forecaster = Forecaster(HORIZON)
    forecaster.adapt(series)
    with pytest.warns(DataWarning, match="contain NaN") as records:
        keras.Sequential([keras.Input((WINDOW, 3)), forecaster])
    assert records.pop(DataWarning).filename == __file__
