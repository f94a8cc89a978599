"""A recording with covariates, and models of it, for the tests of streams, exports and backtests."""

import keras
import numpy as np
import pandas as pd

from keras_tcn_layers import Forecaster
from tests.support.forecasting import HORIZON, WINDOW

QUANTILES = (0.1, 0.5, 0.9)
# The targets are in another order than the columns, and differ in scale.
TARGETS = ["level", "demand"]
TARGET_INDICES = [2, 0]
FUTURE_INDEX = 1


def make_covariate_table(step_count=300, seed=0):
    """Return a mean-reverting target that depends on a known price, a random walk, and a past covariate."""
    rng = np.random.default_rng(seed)
    price = rng.uniform(0, 1, step_count)
    columns = {
        "demand": 1000 + 5 * np.sin(np.arange(step_count) / 2) - 8 * price + rng.normal(size=step_count),
        "price": price,
        "level": 1e-3 * rng.normal(size=step_count).cumsum(),
        "wind": rng.normal(20, 3, step_count),
    }
    return pd.DataFrame(columns).astype("float32")


def build_covariate_model(data=None, horizon=HORIZON, has_dict_inputs=False, **options):
    """Return a model with random weights. By default it has a future covariate and quantiles."""
    options = {"future_covariates": ["price"], "quantiles": QUANTILES, "seed": 0} | options
    forecaster = Forecaster(horizon, 4, TARGETS, **options)
    forecaster.adapt(make_covariate_table() if data is None else data)
    past = keras.Input((WINDOW, 4), name="past")
    future = keras.Input((horizon, 1), name="future")
    inputs = [past, future] if options["future_covariates"] else past
    forecast = forecaster(inputs)
    rng = np.random.default_rng(0)
    for weight in forecaster.head.weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    if options["quantiles"]:
        forecaster.gap_factors.assign(rng.uniform(0.5, 2, forecaster.gap_factors.shape))
    # Keras sorts dict inputs by key, which puts `future` first.
    return keras.Model({"past": past, "future": future} if has_dict_inputs else inputs, forecast)


def make_covariate_windows(table, horizon=HORIZON):
    """Return the `past`, `future` and labels at every origin of `table`."""
    values = table.to_numpy()
    origins = range(WINDOW, len(values) - horizon + 1)
    past = np.stack([values[origin - WINDOW : origin] for origin in origins])
    following = np.stack([values[origin : origin + horizon] for origin in origins])
    return past, following[..., [FUTURE_INDEX]], following[..., TARGET_INDICES]


def stream_forecasts(stream, table, horizon=HORIZON):
    """Return the output of `stream` at every origin of `table`, for a model with a future covariate."""
    series = table.to_numpy()[:-horizon]
    future = np.stack([table[["price"]][step + 1 : step + 1 + horizon] for step in range(len(series))])
    stream.reset()
    return stream({"past": series[None], "future": future[None]})[0, stream.warmup :]
