"""`Forecaster.adapt` on data with constant features, large offsets, outliers and mixed scales."""

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import Forecaster, Stream
from tests.support.forecasting import (
    HORIZON,
    WINDOW,
    build_adapted_layer,
    build_adapted_model,
    make_cycle,
    make_forecast_series,
    make_forecast_windows,
)
from tests.support.oracle import assert_close, make_random_array, to_numpy


def compute_rmse(layer, recording):
    x, y = make_forecast_windows(recording)
    return np.sqrt(np.mean((to_numpy(layer(np.float32(x))) - y) ** 2, (0, 1)))


@pytest.mark.parametrize(
    ("level", "perturbed_value", "rows"),
    [
        (21.3, 21.299999999999997, [100]),
        (21.3, np.nextafter(np.float32(21.3), np.float32(0)), slice(0, None, 3)),
        (21.3, 21.301, [100]),
        (0.0, 0.1 + 0.2 - 0.3, [100]),
    ],
)
def test_near_constant_feature_does_not_affect_forecasts(level, perturbed_value, rows):
    recording = np.stack([make_cycle(), np.full(600, level)], 1)
    recording[rows, 1] = perturbed_value
    layer = build_adapted_layer(recording, 2, is_trained=True)
    x = np.float32(make_forecast_windows(recording[:40])[0])
    changed_x = x.copy()
    changed_x[:, -2:, 1] = level + 0.1
    forecast = to_numpy(layer(changed_x))
    np.testing.assert_array_equal(forecast[..., 0], to_numpy(layer(x))[..., 0])
    np.testing.assert_array_equal(forecast[..., 1], np.float32(level + 0.1))


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
@pytest.mark.parametrize("has_reset", [False, True])
def test_counter_below_float32_resolution_is_rejected(dtype, has_reset):
    counter = 1e9 + 2 * np.arange(2000)
    if has_reset:
        counter[1500:] -= 1e9
    table = pd.DataFrame({"load": make_cycle(2000), "energy": counter.astype(dtype)})
    with pytest.raises(ValueError, match=r"float32 cannot resolve .* column 'energy'.* is 64"):
        Forecaster(HORIZON).adapt(table)


@pytest.mark.parametrize(("offset", "increment"), [(1e7, 1), (1e9, 1000)])
def test_counter_within_float32_resolution_is_extrapolated(offset, increment):
    counter = (offset + increment * np.arange(600))[:, None]
    assert compute_rmse(build_adapted_layer(counter, 1), counter) < 0.1 * increment


@pytest.mark.parametrize(
    ("level", "scale", "sentinel", "rows"),
    [
        (20, 1, -9999, [700]),
        (20, 1, -9999, slice(700, None, 40)),
        (50_000, 3000, -9999, slice(700, None, 40)),
        (20, 1, 65535, slice(700, 900)),
        (20, 1, -200, slice(700, None, 20)),
        (101_325, 20, 0, [700]),
        (20, 0, -999.9, [700]),
    ],
)
def test_sentinel_error_names_the_row(level, scale, sentinel, rows):
    table = pd.DataFrame({"pump": make_cycle(2000, seed=1), "load": level + scale * make_cycle(2000)})
    corrupted = table.copy()
    corrupted.iloc[rows, 1] = sentinel
    with pytest.raises(
        ValueError, match=rf"Recording 1 has the outlier {sentinel} at row 700, column 'load'"
    ):
        Forecaster(HORIZON).adapt([table, corrupted])


def test_allow_outliers_includes_outliers_in_the_statistics():
    recording = make_cycle()[:, None]
    recording[300] = -9999
    layer = build_adapted_layer(recording, 1, allow_outliers=True)
    assert to_numpy(layer.spread)[0] == pytest.approx(np.sqrt(np.mean(np.diff(recording[:, 0]) ** 2)))


def test_rare_events_and_heavy_tails_are_neither_rejected_nor_constant():
    rng = np.random.default_rng(0)
    steps = np.arange(4000)
    is_event = steps % 700 == 350
    features = [
        is_event,
        rng.exponential(5, 4000) * (rng.random(4000) < 0.02),
        rng.standard_t(2.5, 4000),
        (steps % 1000 > 50) * rng.normal(1000, 1, 4000),
        is_event * 100 + rng.normal(0, 0.01, 4000),
        21.3 + np.exp(-(steps % 500) / 10),
    ]
    recording = np.stack(features, 1)
    expected = np.sqrt(np.mean(np.diff(recording, axis=0) ** 2, 0))
    np.testing.assert_allclose(to_numpy(build_adapted_layer(recording, len(features)).spread), expected, 1e-3)


@pytest.mark.parametrize("ratio", [30, 1e4])
def test_joint_adaptation_of_small_and_large_series_preserves_accuracy(ratio):
    small, held_out = (make_cycle(seed=seed)[:, None] for seed in (0, 1))
    large = ratio * (make_cycle(seed=2) + 5)[:, None]
    layer = build_adapted_layer([large, small], 1)
    assert compute_rmse(layer, held_out) < 1.1 * compute_rmse(build_adapted_layer(small, 1), held_out)
    assert compute_rmse(layer, large) < 1.1 * compute_rmse(build_adapted_layer(large, 1), large)


def test_trained_correction_follows_the_scale_of_each_series():
    small = make_cycle()[:, None]
    large = 1e4 * make_cycle(seed=2)[:, None]
    layer = build_adapted_layer([large, small], 1, is_trained=True)
    assert compute_rmse(layer, small) < 0.2
    model = keras.Sequential([keras.Input((WINDOW, 1)), layer])
    for recording in np.float32(small[:30]), np.float32(large[:30]):
        assert_close(
            Stream(model)(recording[None])[0, WINDOW - 1 :], model(make_forecast_windows(recording, 0)[0])
        )


@pytest.mark.parametrize("seed", range(4))
def test_forecast_is_equivariant_to_scale_and_offset_of_each_feature(seed):
    rng = np.random.default_rng(seed)
    flag = np.arange(600) % 50 < 10
    recording = np.stack([make_cycle(seed=seed), rng.normal(size=600).cumsum(), flag, np.full(600, 0.3)], 1)
    scale = 10 ** rng.uniform(-6, 6, 4)
    offset = scale * rng.uniform(-100, 100, 4)
    x = make_forecast_windows(recording[:60])[0]
    expected = to_numpy(build_adapted_layer(recording, 4, is_trained=True)(np.float32(x)))
    layer = build_adapted_layer(recording * scale + offset, 4, is_trained=True)
    assert_close((to_numpy(layer(np.float32(x * scale + offset))) - offset) / scale, expected, 1e-3)


def test_linear_forecast_equals_the_output_before_training():
    x = make_forecast_windows(make_forecast_series(40))[0]
    assert_close(
        build_adapted_model(trained=True).layers[0].compute_linear_forecast(x), build_adapted_model()(x), 1e-6
    )


def test_column_names_are_saved_with_the_model_and_with_its_weights(tmp_path):
    names = ("load", "état", "Temp (°C)")
    model = build_adapted_model(pd.DataFrame(make_forecast_series(), columns=names))
    model.save(tmp_path / "named.keras")
    model.save_weights(tmp_path / "named.weights.h5")
    assert keras.saving.load_model(tmp_path / "named.keras").layers[0].feature_names == names
    other_model = build_adapted_model(pd.DataFrame(make_forecast_series()))
    assert other_model.layers[0].feature_names is None
    other_model.save_weights(tmp_path / "unnamed.weights.h5")
    other_model.load_weights(tmp_path / "named.weights.h5")
    assert other_model.layers[0].feature_names == names
    model.load_weights(tmp_path / "unnamed.weights.h5")
    assert model.layers[0].feature_names is None


@pytest.mark.parametrize("method", ["predict", "predict_on_batch", "evaluate", "fit"])
def test_model_is_usable_after_a_call_before_adapt(method):
    forecaster = Forecaster(HORIZON, 4)
    x, y = make_forecast_windows(make_forecast_series(30))
    model = keras.Sequential([keras.Input((WINDOW, 3)), forecaster, keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    kernel, bias = model.layers[1].get_weights()
    with pytest.raises(ValueError, match="has not been adapted"):
        getattr(model, method)(*([x] if "predict" in method else [x, y]))
    forecaster.adapt(make_forecast_series())
    assert_close(model.predict(x, verbose=0), to_numpy(build_adapted_model()(x)) @ kernel + bias, 1e-5)


def test_get_loss_validates_the_label_shape_in_fit():
    model = build_adapted_model(targets=[0])
    x, y = make_forecast_windows(make_forecast_series(30))
    model.compile("sgd", model.layers[0].get_loss())
    with pytest.raises(ValueError, match=r"Labels must be \(batch, horizon, targets\)"):
        model.fit(x, y, verbose=0)


def test_get_loss_does_not_broadcast_flat_labels():
    loss = build_adapted_model(horizon=1, targets=[0]).layers[0].get_loss()
    y = make_random_array(5)
    assert to_numpy(loss(y, y[:, None, None])) == 0
