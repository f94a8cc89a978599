"""Streams of a `Forecaster` with covariates, quantiles and series of different scales."""

import keras
import numpy as np
import pytest

from keras_tcn_layers import Stream
from tests.support.covariates import (
    build_covariate_model,
    make_covariate_table,
    make_covariate_windows,
    stream_forecasts,
)
from tests.support.forecasting import WINDOW
from tests.support.oracle import to_numpy

TABLE = make_covariate_table(50, seed=1)


def assert_equal_forecasts(actual, expected):
    """Compare each target relative to its own variation, because the targets' scales differ."""
    expected = to_numpy(expected)
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) <= 1e-3 * expected.std(0)).all()


@pytest.mark.parametrize("horizon", [1, WINDOW, WINDOW + 6])
def test_future_covariates_are_not_streamed_at_any_horizon(horizon):
    model = build_covariate_model(horizon=horizon)
    past, future, _ = make_covariate_windows(TABLE, horizon)
    stream = Stream(model)
    assert stream.cached and [port.streamed for port in stream.inputs] == [True, False]
    assert_equal_forecasts(stream_forecasts(stream, TABLE, horizon), model([past, future]))


@pytest.mark.parametrize("decoder", [False, True])
def test_past_covariates_and_quantiles_are_cached(decoder):
    model = build_covariate_model(future_covariates=None, decoder=decoder)
    past, _, _ = make_covariate_windows(TABLE, 0)
    stream = Stream(model)
    assert stream.cached
    assert_equal_forecasts(stream(TABLE.to_numpy()[None])[0, stream.warmup :], model(past))


@pytest.mark.parametrize("unbounded", [False, True])
def test_series_of_different_scales_recompute_the_encoder(unbounded):
    table = make_covariate_table()
    model = build_covariate_model([table, table * [1e3, 1, 1e3, 1]])
    past, future, _ = make_covariate_windows(TABLE)
    stream = Stream(model, unbounded=unbounded)
    assert stream.cached == unbounded
    assert_equal_forecasts(stream_forecasts(stream, TABLE), model([past, future]))


def test_future_covariates_can_pass_through_another_layer():
    forecaster = build_covariate_model(horizon=WINDOW).layers[-1]
    inputs = [keras.Input((WINDOW, 4), name="past"), keras.Input((WINDOW, 1), name="future")]
    model = keras.Model(inputs, forecaster([inputs[0], keras.layers.Rescaling(0.5)(inputs[1])]))
    past, future, _ = make_covariate_windows(TABLE, WINDOW)
    assert_equal_forecasts(stream_forecasts(Stream(model), TABLE, WINDOW), model([past, future]))
