"""Checks that apply to both `Stream` and a streaming `TFLiteModel`."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.support.models import (
    WINDOW,
    compute_expected_stream,
    make_series,
    make_tcn,
    run_stream,
)
from tests.support.oracle import assert_close, make_random_array, randomize_weights

HORIZON = 3


def check_stream(stream, model, every, length=WINDOW, steps=40, cuts=(1, 2, 9, 9)):
    """Assert that `stream` matches `model` before and after a reset. `cuts` are the split indices."""
    arrays = make_series(model, steps)
    expected_outputs = compute_expected_stream(model, arrays, every, length)
    for _ in range(2):
        for actual, expected in zip(run_stream(stream, arrays, cuts), expected_outputs, strict=True):
            assert_close(actual, expected)
        stream.reset()


def build_known_future_model():
    past = keras.Input((WINDOW, 3))
    known = keras.Input((HORIZON, 2))
    future = layers.Concatenate()([layers.RepeatVector(HORIZON)(make_tcn()(past)), known])
    return randomize_weights(keras.Model([past, known], layers.Dense(1)(future)))


def check_known_future_backtest(runner, model, every):
    """Assert that each forecast uses the covariates of its window, and that a shared value is rejected."""
    series = make_random_array(1, 40, 3)
    known = make_random_array(1, 40 // every, HORIZON, 2, seed=1)
    first_count = 7 // every
    runner([series[:, :7], known[:, :first_count]])
    remaining = known[:, first_count:]
    for invalid in (known[:, 0], known[:, :1], known):
        with pytest.raises(ValueError, match=rf"Expected shape \(1, {remaining.shape[1]}, 3, 2\)"):
            runner([series[:, 7:], invalid])
    actual = runner([series[:, 7:], remaining])[0, runner.warmup - first_count :]
    windows = np.stack([series[0, end - WINDOW : end] for end in range(WINDOW, 41, every)])
    assert_close(actual, model([windows, known[0, runner.warmup :]]))

    samples = make_random_array(1, every, 3, seed=2)
    last_window = np.concatenate([series, samples], 1)[:, -WINDOW:]
    assert_close(runner([samples, known[:, 0]])[:, 0], model([last_window, known[:, 0]]))
