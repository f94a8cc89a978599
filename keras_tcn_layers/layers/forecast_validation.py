"""Validation of the input shapes and the calibration data of `Forecaster`."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.layers.forecast_losses import validate_label_shape
from keras_tcn_layers.layers.linear_forecaster import LinearForecaster
from keras_tcn_layers.layers.linear_path import MAX_WINDOW_LENGTH


def validate_input_shape(layer: LinearForecaster, input_shape: Any, min_steps: int) -> tuple[int, int]:
    """Return the window length and feature count of `input_shape`, or raise a `ValueError`."""
    shapes = list(input_shape) if isinstance(input_shape[0], list | tuple) else [input_shape]
    if layer.future_covariates:
        future_shape = (layer.horizon, len(layer.future_covariates))
        if len(shapes) != 2 or tuple(shapes[1][1:]) != future_shape:
            raise ValueError(
                f"Layer '{layer.name}' has `future_covariates`, so it expects `[past, future]`. Received: "
                f"shapes {shapes}. Create `future` with `keras.Input({future_shape})`, and use a "
                "`keras.Model` instead of `keras.Sequential`."
            )
    elif shapes[0] is not input_shape:
        raise ValueError(
            f"Layer '{layer.name}' expects one tensor. Received: a list with the shapes {shapes}. To pass "
            "`[past, future]`, list the features of `future` in `future_covariates`."
        )
    steps, feature_count = shapes[0][1:] if len(shapes[0]) == 3 else (None, None)
    if steps is None or feature_count is None or not min_steps <= steps <= MAX_WINDOW_LENGTH:
        raise ValueError(
            f"Layer '{layer.name}' expects inputs of shape (batch, steps, features), with a fixed window "
            f"of {min_steps} to {MAX_WINDOW_LENGTH:,} steps. Received: shape {tuple(shapes[0])}. "
            "Start the model with `keras.Input((steps, features))`. A univariate series has one feature."
        )
    return steps, feature_count


def validate_calibration_data(layer: LinearForecaster, x: Any, y: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the input arrays in `x`, and `y` as `(windows, horizon, targets)`, or raise an error."""
    if y is None:
        raise ValueError(
            "`calibrate_intervals` requires arrays. Received: y=None. If `make_windows` returned a "
            "dataset, increase its `stride`."
        )
    inputs = x if isinstance(x, list | tuple) and (layer.future_covariates or len(x) == 1) else [x]
    labels, *arrays = (
        np.asarray(ops.convert_to_numpy(array), layer.variable_dtype) for array in (y, *inputs)
    )
    label_shape = (len(labels), layer.horizon, len(layer.columns))
    validate_label_shape(labels.shape, label_shape)
    expected_shapes = [(len(labels), *spec.shape[1:]) for spec in keras.tree.flatten(layer.input_spec)]
    if [array.shape for array in arrays] != expected_shapes:
        raise ValueError(
            f"For {len(labels):,} labels, `x` must have the shapes {expected_shapes}. Received: "
            f"{[array.shape for array in arrays]}. Pass the result of `make_windows`."
        )
    if not len(labels) or not all(np.isfinite(array).all() for array in (labels, *arrays)):
        raise ValueError(
            "`x` and `y` must be non-empty and finite. `make_windows` skips windows with missing values."
        )
    return arrays, labels.reshape(label_shape)
