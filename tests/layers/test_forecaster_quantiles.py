"""The quantiles of `Forecaster`: their order, their loss and their conformal calibration."""

import keras
import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import mean_pinball_loss

from keras_tcn_layers import Forecaster
from keras_tcn_layers.layers.forecast_losses import scale_gradient
from keras_tcn_layers.layers.quantiles import fit_gap_factors
from tests.support.forecasting import HORIZON, WINDOW, build_adapted_model, make_forecast_series
from tests.support.oracle import assert_close, make_random_array, to_numpy

QUANTILES = [0.05, 0.25, 0.5, 0.9]


def make_skewed_walk(step_count, seed):
    return (np.random.default_rng(seed).exponential(size=(step_count, 1)) - 1).cumsum(0)


@pytest.mark.parametrize("quantiles", [QUANTILES, [0.1, 0.9], [0.8], [0.5]])
def test_untrained_quantiles_are_those_of_normal_linear_residuals(quantiles):
    layer = build_adapted_model(quantiles=quantiles).layers[0]
    x, y = layer.make_windows(make_forecast_series(), WINDOW)
    linear = to_numpy(layer.compute_linear_forecast(x))
    offsets = np.sqrt(np.mean((linear - y) ** 2, 0))[..., None] * scipy.stats.norm.ppf(quantiles)
    np.testing.assert_allclose(to_numpy(layer(x[:4])), linear[:4, ..., None] + offsets, 1e-6, 1e-7)


@pytest.mark.parametrize("decoder", [False, True])
def test_quantiles_never_cross_even_with_huge_weights_and_unsuitable_calibration(decoder):
    layer = build_adapted_model(trained=True, quantiles=QUANTILES, decoder=decoder).layers[0]
    layer.head.kernel.assign(layer.head.kernel * 300)
    x, y = layer.make_windows(make_forecast_series(100, seed=3), WINDOW)
    assert (np.diff(to_numpy(layer(x))) >= 0).all()
    layer.head.kernel.assign(layer.head.kernel / 300)
    layer.calibrate_intervals(x, y + 50)
    assert (np.diff(to_numpy(layer(x))) >= 0).all()


def test_loss_equals_the_pinball_loss_and_rejects_other_label_shapes():
    loss = build_adapted_model(horizon=2, quantiles=QUANTILES).layers[0].get_loss()
    y = make_random_array(5, 2, 3)
    forecast = make_random_array(5, 2, 3, 4, seed=1)
    losses = [
        mean_pinball_loss(y[..., target], forecast[..., target, index], alpha=quantile) / size
        for target, size in enumerate(loss.sizes)
        for index, quantile in enumerate(QUANTILES)
    ]
    assert to_numpy(loss(y, forecast)) == pytest.approx(np.mean(losses), rel=1e-5)
    for labels in y.transpose(0, 2, 1), y[..., 0], forecast:
        with pytest.raises(ValueError, match=r"\(batch, horizon, targets\)"):
            loss(labels, forecast)


def test_calibration_corrects_each_quantile_keeps_the_median_and_is_saved(tmp_path):
    # The held-out data is skewed, and has twice the scale of the adapted data.
    model = build_adapted_model(make_skewed_walk(2000, 0) / 2, quantiles=QUANTILES)
    layer = model.layers[0]
    x, y = layer.make_windows(make_skewed_walk(6000, 1), WINDOW)
    uncalibrated = to_numpy(model(x))
    assert np.mean(y <= uncalibrated[..., -1]) < 0.85
    for seed in 2, 3:  # The second calibration replaces the first.
        layer.calibrate_intervals(*layer.make_windows(make_skewed_walk(3000, seed), WINDOW))
    forecast = to_numpy(model(x))
    np.testing.assert_array_equal(forecast[..., 2], uncalibrated[..., 2])
    frequencies = np.mean(y[..., None] <= forecast, (0, 1, 2))
    np.testing.assert_allclose(frequencies[[0, 1, 3]], [0.05, 0.25, 0.9], atol=0.025)

    model.compile("sgd", layer.get_loss())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(x[:8]), forecast[:8], 1e-6)
    assert loaded.loss.get_config() == model.loss.get_config()
    layer.adapt(make_skewed_walk(2000, 0) / 2)
    assert_close(model(x[:8]), uncalibrated[:8], 1e-6)


def test_calibration_margin_grows_if_large_errors_come_in_runs():
    residuals = np.linspace(0, 1, 2000).reshape(-1, 1, 1)
    gaps = np.ones((2000, 1, 1, 1))
    in_runs = fit_gap_factors(residuals, gaps, [0.9]).item()
    shuffled = fit_gap_factors(np.random.default_rng(0).permutation(residuals), gaps, [0.9]).item()
    assert 0.9 < shuffled < 0.91 and 0.95 < in_runs < 0.98


@pytest.mark.parametrize(("is_enabled", "expected"), [(0, [1] * 8), (1, [2] * 7 + [40])])
def test_scale_gradient_weights_and_clips_each_window(is_enabled, expected):
    class WeightedBias(keras.layers.Layer):
        def build(self, input_shape):
            self.bias = self.add_weight((8, 1), "zeros")

        def call(self, weights):
            return scale_gradient(weights * 0 + self.bias, weights, keras.ops.cast(is_enabled, "float32"))

    model = keras.Sequential([keras.Input((1,), batch_size=8), WeightedBias()])
    model.compile(keras.optimizers.SGD(8.0), "mae")
    assert model.train_on_batch(np.float32([[2]] * 7 + [[1e6]]), np.ones((8, 1), "float32")) == 1
    assert_close(model.get_weights()[0][:, 0], np.float32(expected))


@pytest.mark.parametrize(
    "quantiles", [[], 0.5, [0.9, 0.1], [0.5, 0.5], [0, 0.5], [10, 90], [np.nan], ["0.5"]]
)
def test_invalid_quantiles_are_rejected(quantiles):
    with pytest.raises(ValueError, match="in increasing order"):
        Forecaster(HORIZON, quantiles=quantiles)


def test_invalid_calibration_is_rejected():
    layer = build_adapted_model(horizon=2, quantiles=QUANTILES).layers[0]
    x, y = layer.make_windows(make_forecast_series(50), WINDOW)
    for arguments, message in [
        ((x[:18], y[:18]), "at least 19 windows"),
        ((x, y[1:]), "must have the shapes"),
        ((x, y.transpose(0, 2, 1)), "Labels must be"),
        ((x, y * np.nan), "finite"),
        ((x, None), "requires arrays"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.calibrate_intervals(*arguments)
    with pytest.raises(ValueError, match="requires `quantiles`"):
        Forecaster(2).calibrate_intervals(x, y)
    with pytest.raises(ValueError, match="has not been adapted"):
        Forecaster(2, quantiles=QUANTILES).calibrate_intervals(x, y)
