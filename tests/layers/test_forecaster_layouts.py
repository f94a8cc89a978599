"""Files of each layout version of `Forecaster` keep their forecasts."""

import keras
import numpy as np
import pytest

from keras_tcn_layers import Forecaster
from tests.support.forecasting import HORIZON, WINDOW, build_adapted_model, make_forecast_series
from tests.support.oracle import assert_close
from tests.support.paths import FORMATS_DIRECTORY


def test_config_without_a_version_is_layout_1_and_stays_so_when_saved_again(tmp_path):
    expected = np.load(FORMATS_DIRECTORY / "v3_forecast.npz")
    keras.saving.load_model(FORMATS_DIRECTORY / "v3_forecast.keras").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.layers[0].layout_version == 1
    assert_close(model(expected["x"]), expected["y"], 1e-5)


@pytest.mark.parametrize(("saved_version", "other_version"), [(1, 2), (2, 1)])
def test_weights_error_names_the_saved_layout_version(tmp_path, saved_version, other_version):
    build_adapted_model(layout_version=saved_version).save_weights(tmp_path / "saved.weights.h5")
    model = build_adapted_model(layout_version=other_version)
    model.save_weights(tmp_path / "other.weights.h5")
    with pytest.raises(ValueError, match=rf"Pass layout_version={saved_version}\."):
        model.load_weights(tmp_path / "saved.weights.h5")
    model.load_weights(tmp_path / "other.weights.h5")
    x = make_forecast_series(WINDOW)[None]
    assert_close(model(x), build_adapted_model(layout_version=other_version)(x), 1e-6)


def test_layout_2_files_reproduce_outputs():
    expected = np.load(FORMATS_DIRECTORY / "forecast_layout_2.npz")
    inputs = [keras.Input((WINDOW, 3)), keras.Input((HORIZON, 1))]
    layer = Forecaster(HORIZON, 4, ["load"], future_covariates=["temperature"], quantiles=[0.1, 0.5, 0.9])
    rebuilt = keras.Model(inputs, layer(inputs))
    rebuilt.load_weights(FORMATS_DIRECTORY / "forecast_layout_2.weights.h5")
    loaded = keras.saving.load_model(FORMATS_DIRECTORY / "forecast_layout_2.keras")
    for model in rebuilt, loaded:
        assert_close(model([expected["past"], expected["future"]]), expected["y"], 1e-5)
    assert layer.has_reversion
