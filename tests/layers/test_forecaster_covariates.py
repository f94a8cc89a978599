"""`Forecaster` with covariates, named columns, missing values and mean reversion."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.signal

from keras_tcn_layers import Forecaster
from keras_tcn_layers.errors import DataWarning
from tests.support import oracle
from tests.support.forecasting import HORIZON, WINDOW, make_cycle, make_forecast_windows
from tests.support.oracle import assert_close, make_random_array, randomize_weights, to_numpy


def make_table(step_count=400, seed=0):
    """Return a load that is linear in a temperature, with that temperature and a humidity."""
    noise, temperature_noise, humidity = make_random_array(3, step_count, seed=seed).astype("float64")
    temperature = 20 + 5 * np.sin(np.arange(step_count) / 40) + temperature_noise
    load = 1000 - 3 * temperature + 0.1 * noise.cumsum()
    return pd.DataFrame({"temperature": temperature, "load": load, "humidity": humidity})


def build_model(layer, feature_count):
    inputs = keras.Input((WINDOW, feature_count))
    if layer.future_covariates:
        inputs = [inputs, keras.Input((layer.horizon, len(layer.future_covariates)))]
    return keras.Model(inputs, layer(inputs))


def build_layer(data, horizon=HORIZON, is_trained=False, **arguments):
    layer = Forecaster(horizon, 4, **arguments)
    layer.adapt(data)
    build_model(layer, np.shape(data)[-1])
    if is_trained:
        for sublayer in filter(None, (layer.tcn, layer.decoder_projection, layer.decoder_tcn, layer.head)):
            randomize_weights(sublayer)
    return layer


def compute_rmse(layer, recording):
    x, y = layer.make_windows(recording, WINDOW)
    return np.sqrt(np.mean((to_numpy(layer(x)) - y) ** 2))


def train_model(model, x, y, update_count):
    model.compile(keras.optimizers.Adam(1e-2), model.layers[-1].get_loss())
    for _ in range(update_count):
        model.train_on_batch(x, y)


def apply_dense(layer, x):
    return x @ to_numpy(layer.kernel) + to_numpy(layer.bias)


def make_autoregression(coefficient, seed, step_count=3000):
    noise = make_random_array(step_count, seed=seed)
    return scipy.signal.lfilter([1], [1, -coefficient], noise)[:, None]


@pytest.mark.parametrize("horizon", [HORIZON, 2 * WINDOW + 3])
def test_decoder_forecast_matches_the_formula(horizon):
    values = make_table().to_numpy()
    layer = build_layer(values, horizon, is_trained=True, targets=[1], future_covariates=[0])
    inputs, _ = layer.make_windows(make_table(60, seed=1) * [1.2, 1, 2], WINDOW)
    past, future = (np.float64(array) for array in inputs)

    def standardize(levels, columns):
        training = values[:, columns]
        return (np.clip(levels, training.min(0), training.max(0)) - training.mean(0)) / training.std(0)

    difference_rms = np.sqrt(np.mean(np.diff(values, axis=0) ** 2, 0))
    differences = np.diff(past, axis=1) / difference_rms
    encoder_inputs = np.concatenate([differences, standardize(past[:, 1:, [0, 2]], [0, 2])], -1)
    context = oracle.compute_tcn_sequence(layer.tcn, encoder_inputs)[:, -1:]

    training_windows = layer.make_windows(values, WINDOW)[0][0][..., 1].astype("float64")
    window = past[..., [1]]
    mean_change = np.abs(np.diff(window, axis=1)).mean(1, keepdims=True)
    gain = 0.2 + 0.8 * mean_change / np.abs(np.diff(training_windows)).mean()
    linear = to_numpy(layer.compute_linear_forecast(inputs))
    steps = np.arange(horizon)
    series = [linear, window[:, steps % WINDOW], window[:, (steps - horizon) % WINDOW]]
    scale = gain * training_windows.std(1).mean()
    channels = [(x - window.mean(1, keepdims=True)) / scale for x in series]
    channels += [gain - 1, np.linspace(-1, 1, horizon)[:, None], standardize(future, [0])]
    channels.append(np.diff(future, axis=1, prepend=past[:, -1:, [0]]) / difference_rms[0])
    decoder_inputs = np.clip(np.concatenate(np.broadcast_arrays(*channels), -1), -6, 6)
    projected = apply_dense(layer.decoder_projection, decoder_inputs)
    hidden = oracle.compute_tcn_sequence(layer.decoder_tcn, projected + context)
    correction = apply_dense(layer.head, hidden) * gain * to_numpy(layer.error).T * difference_rms[1]
    assert_close(to_numpy(layer(inputs)) - linear, correction, 1e-3)


def test_linear_path_extrapolates_the_effect_of_a_drifting_future_covariate():
    layer = build_layer(make_table(), targets=["load"], future_covariates=["temperature"])
    table = make_table(seed=1) + np.arange(400)[:, None] * np.array([0.5, -1.5, 0])
    # The rest of the load is a random walk, whose best forecast is its last value.
    x, y = make_forecast_windows((table["load"] + 3 * table["temperature"]).to_numpy())
    assert compute_rmse(layer, table) == pytest.approx(np.sqrt(np.mean((y - x[:, -1:]) ** 2)), rel=0.05)


def test_covariate_level_counts_only_within_the_adapted_range():
    table = make_table()
    layer = build_layer(table, is_trained=True, targets=["load"])
    x = layer.make_windows(table[:20], WINDOW)[0]
    unchanged, warmer, far, farther = (to_numpy(layer(x + np.float32([t, 0, 0]))) for t in (0, 4, 64, 256))
    assert np.abs(warmer - unchanged).max() > 0.01
    assert_close(far, farther, 1e-6)


def test_training_learns_a_static_covariate():
    # The windows are random walks, whose drift is evident from the covariate but not from a short window.
    recordings = [
        np.c_[(make_random_array(150, seed=index) + 0.4 * sign).cumsum(), np.full(150, 50 + sign)]
        for index, sign in enumerate([-1, 1] * 2)
    ]
    layer = Forecaster(HORIZON, 8, targets=[0], dilations=[4], dropout=0, seed=0)
    layer.adapt(recordings)
    model = build_model(layer, 2)
    x, y = layer.make_windows(recordings, WINDOW)
    train_model(model, x, y, 40)
    rising, falling = (to_numpy(layer(x * np.float32([1, 0]) + np.float32([0, level]))) for level in (51, 49))
    assert (rising - falling)[:, -1].mean() > 0.5


def test_constant_window_has_a_finite_gradient_and_responds_to_future_covariates():
    layer = build_layer(make_table(), is_trained=True, targets=[1], future_covariates=[0])
    past = np.full((2, WINDOW, 3), [20, 940, 0], "float32")
    future = np.full((2, HORIZON, 1), [[[20]], [[24]]], "float32")
    correction = to_numpy(layer([past, future]) - layer.compute_linear_forecast([past, future]))
    assert np.abs(correction[0] - correction[1]).max() > 1e-3
    model = build_model(layer, 3)
    model.compile("sgd", layer.get_loss())
    model.train_on_batch([past, future], np.full((2, HORIZON, 1), 940, "float32"))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_decoder_forecast_is_equivariant_to_scale_and_offset_of_each_feature():
    values = make_table().to_numpy()
    scale = np.array([1e-5, 1e4, 30])
    offset = scale * [50, -900, 7]
    forecasts = []
    for data in values, values * scale + offset:
        layer = build_layer(data, is_trained=True, targets=[1], future_covariates=[0], quantiles=[0.1, 0.9])
        forecasts.append(to_numpy(layer(layer.make_windows(data[:40], WINDOW)[0])))
    assert_close((forecasts[1] - offset[1]) / scale[1] - 940, forecasts[0] - 940, 1e-3)


def test_mean_reversion_matches_least_squares_and_fades_at_a_new_level():
    training, held_out = (make_autoregression(0.9, seed) + 50 for seed in (0, 1))
    (x, y), (test_x, test_y) = (make_forecast_windows(series, 12) for series in (training, held_out))
    weights = np.linalg.lstsq(np.c_[x[..., 0], np.ones(len(x))], y[..., 0])[0]
    lstsq_rmse = np.sqrt(np.mean((np.c_[test_x[..., 0], np.ones(len(x))] @ weights - test_y[..., 0]) ** 2))
    layer = build_layer(training, 12)
    level_free_rmse = compute_rmse(build_layer(training, 12, layout_version=1), held_out)
    assert compute_rmse(layer, held_out) < 1.01 * lstsq_rmse < 0.95 * level_free_rmse
    assert compute_rmse(layer, held_out + 100) == pytest.approx(level_free_rmse, rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_random_walk_has_no_mean_reversion(seed):
    assert not build_layer(make_autoregression(1, seed), 12).has_reversion


def test_training_learns_a_small_series_beside_a_large_one_with_other_dynamics():
    logistic_map = itertools.accumulate(range(299), lambda x, _: 3.95 * x * (1 - x), initial=0.3)
    small = np.array(list(logistic_map))[:, None]
    large = 1e4 * make_cycle(300)[:, None]
    layer = Forecaster(1, 16, dropout=0, seed=0)
    layer.adapt([small, large])
    model = build_model(layer, 1)
    linear_rmse = compute_rmse(layer, small)
    x, y = layer.make_windows([small, large], WINDOW)
    train_model(model, x, y, 60)
    assert compute_rmse(layer, small) < 0.5 * linear_rmse


def test_make_windows_selects_named_columns_and_counts_missing_values():
    table = make_table(60)
    layer = Forecaster(HORIZON, targets=["load"], future_covariates=["humidity", "temperature"])
    layer.adapt(make_table())
    table.loc[20, "humidity"] = np.nan
    with pytest.warns(DataWarning, match="Skipped 9 of 22 windows"):
        (past, future), y = layer.make_windows(table.iloc[:, ::-1].assign(note="text"), WINDOW, stride=2)
    starts = [0, 2, *range(22, 44, 2)]
    segments = np.float32([table[start : start + WINDOW + HORIZON] for start in starts])
    np.testing.assert_array_equal(past, segments[:, :WINDOW])
    np.testing.assert_array_equal(future, segments[:, WINDOW:, [2, 0]])
    np.testing.assert_array_equal(y, segments[:, WINDOW:, [1]])


def test_make_windows_returns_a_shuffled_dataset_above_max_bytes():
    layer = Forecaster(HORIZON, future_covariates=[1])
    with pytest.warns(DataWarning, match="max_bytes=100"):
        dataset, y = layer.make_windows(np.arange(60)[:, None] + [0, 0.5], WINDOW, max_bytes=100)
    origins = []
    for (past, future), labels in (dataset[index] for index in range(len(dataset))):
        np.testing.assert_array_equal(labels, past[:, -HORIZON:, :1] + HORIZON)
        np.testing.assert_array_equal(future, labels + 0.5)
        origins += labels[:, 0, 0].tolist()
    assert y is None and origins != sorted(origins) == list(range(WINDOW, 61 - HORIZON))


def test_adapt_skips_missing_values_as_if_the_recording_were_split():
    values = make_table().to_numpy(copy=True)
    pieces = [values[:200], values[201:]]
    values[200] = np.nan
    arguments = {"targets": [1], "future_covariates": [0]}
    with pytest.warns(DataWarning, match=f"Skipped {WINDOW + HORIZON} of 384 windows"):
        layer = build_layer(values, **arguments)
    expected_layer = Forecaster(HORIZON, 4, **arguments)
    expected_layer.adapt(pieces)
    x = layer.make_windows(pieces[0][:30], WINDOW)[0]
    assert_close(layer(x), expected_layer(x), 1e-6)


def test_sentinel_error_counts_rows_with_missing_values():
    values = make_cycle()
    values[[10, 11, 300]] = np.nan, np.nan, -9999
    with pytest.raises(ValueError, match="-9999 at row 300"):
        Forecaster(HORIZON).adapt(values)


def test_names_are_resolved_by_a_later_adapt_by_loaded_weights_and_in_the_config(tmp_path):
    arguments = {"targets": ["load"], "future_covariates": ["temperature"]}
    expected_layer = build_layer(make_table(), targets=[1], future_covariates=[0])
    x = expected_layer.make_windows(make_table(30), WINDOW)[0]
    adapted, loaded = (build_model(Forecaster(HORIZON, 4, **arguments), 3) for _ in range(2))
    adapted.layers[-1].adapt(
        make_table().assign(note="text").iloc[:, ::-1], columns=["temperature", "load", "humidity"]
    )
    adapted.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    clone = keras.models.clone_model(adapted)
    clone.set_weights(adapted.get_weights())
    for model in adapted, loaded, clone:
        assert_close(model(x), expected_layer(x), 1e-6)


@pytest.mark.parametrize(
    ("run_invalid_call", "message"),
    [
        (lambda: Forecaster(1, targets=["lod"]).adapt(make_table()), r"'lod'.*\['temperature', 'load'"),
        (lambda: Forecaster(1, targets=["load"]).adapt(make_table().to_numpy()), "with DataFrames"),
        (lambda: Forecaster(1, future_covariates="load"), r"future_covariates=\[0\]"),
        (lambda: Forecaster(1, 4, [1], future_covariates=["load"]).adapt(make_table()), "not targets"),
        (lambda: Forecaster(1, future_covariates=[0, 1, 2]).adapt(make_table()), "at least one target"),
        (lambda: Forecaster(1, future_covariates=[0], decoder=False), "require a decoder"),
        (lambda: Forecaster(1, quantiles=[0.5], layout_version=1), "layout_version=1 supports neither"),
        (lambda: Forecaster(2, future_covariates=[0])(keras.Input((8, 3))), r"keras.Input\(\(2, 1\)\)"),
        (lambda: Forecaster(2)([keras.Input((8, 3)), keras.Input((2, 1))]), "expects one tensor"),
        (lambda: build_layer(make_table()).make_windows(make_table(), 20), "14 steps. Received: length=20"),
        (lambda: build_layer(make_table()).make_windows(np.zeros((50, 2)), WINDOW), "expects 3 features"),
        (lambda: Forecaster(HORIZON).make_windows(make_table(16), WINDOW), "length=14 plus horizon=3"),
        (
            lambda: build_layer(make_table(), targets=["load"]).adapt(make_table().iloc[:, [1, 0, 2]]),
            "in the same order",
        ),
        (lambda: Forecaster(1).adapt(make_cycle(), columns=["load"]), "`columns` requires DataFrames"),
        (lambda: Forecaster(1).adapt([1, 2, np.inf]), "infinity.* step 2"),
        (lambda: build_layer(np.where(np.arange(90) % 9, make_cycle(90), np.nan)[:, None]), "74 segments"),
    ],
)
def test_invalid_input_is_rejected(run_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        run_invalid_call()
