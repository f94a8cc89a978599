"""Series, windows and adapted models for the tests of `Forecaster`."""

import itertools

import keras
import numpy as np

from keras_tcn_layers import Forecaster
from tests.support.oracle import make_random_array, randomize_weights

WINDOW = 14
HORIZON = 3


def make_forecast_series(steps=600, seed=0):
    """Return three features: a noisy cycle with a large offset, a constant, and a small random walk."""
    cycle = 1000 + 5 * np.sin(np.arange(steps) / 2) + make_random_array(steps, seed=seed)
    random_walk = 1e-3 * make_random_array(steps, seed=seed + 1).cumsum()
    return np.stack([cycle, np.full(steps, 7), random_walk], 1).astype("float32")


def make_logistic_map():
    """Return a logistic map series, which is deterministic but not linearly predictable."""
    return np.array(list(itertools.accumulate(range(1500), lambda x, _: 3.95 * x * (1 - x), initial=0.3)))


def make_forecast_windows(recording, horizon=HORIZON):
    segments = np.stack(
        [recording[t : t + WINDOW + horizon] for t in range(len(recording) - WINDOW - horizon + 1)]
    )
    return segments[:, :WINDOW], segments[:, WINDOW:]


def build_adapted_model(data=None, horizon=HORIZON, trained=False, filters=4, **options):
    data = make_forecast_series() if data is None else data
    forecaster = Forecaster(horizon, filters, **options)
    forecaster.adapt(data)
    model = keras.Sequential([keras.Input((WINDOW, data.shape[1])), forecaster])
    if trained:
        randomize_weights(forecaster.tcn)
        randomize_weights(forecaster.head)
    return model


@keras.saving.register_keras_serializable()
class SubclassedForecastModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.forecaster = Forecaster(HORIZON, 4)
        self.last = keras.layers.Dense(1)

    def call(self, x):
        return self.last(self.forecaster(x, training=False))


def make_cycle(step_count=600, seed=0, period=12.0):
    rng = np.random.default_rng(seed)
    return np.sin(2 * np.pi * np.arange(step_count) / period) + rng.normal(0, 0.1, step_count)


def build_adapted_layer(data, feature_count, is_trained=False, **adapt_options):
    layer = Forecaster(HORIZON, 4)
    layer.adapt(data, **adapt_options)
    layer.build((None, WINDOW, feature_count))
    if is_trained:
        randomize_weights(layer.tcn)
        randomize_weights(layer.head)
    return layer
