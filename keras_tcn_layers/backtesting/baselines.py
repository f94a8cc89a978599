"""The seasonal naive forecast, and the selection of its period."""

import numpy as np


def compute_seasonal_forecast(rows: np.ndarray, origins: np.ndarray, horizon: int, period: int) -> np.ndarray:
    """Repeat the `period` steps before each origin. A period of 1 repeats the last value.

    Args:
        rows: An array of shape `(steps, targets)`.
        origins: The index in `rows` of each forecast's first step.
        horizon: The number of steps to forecast.
        period: The seasonal period.

    Returns:
        An array of shape `(origins, horizon, targets)`.

    >>> compute_seasonal_forecast(np.arange(9)[:, None], np.array([5]), horizon=4, period=3).ravel().tolist()
    [2, 3, 4, 2]
    """
    return rows[origins[:, None] - period + np.arange(horizon) % period]


def select_seasonal_period(past: np.ndarray, actual: np.ndarray) -> int:
    """Return the period, from 2 to the window length, whose seasonal naive forecast is the most accurate.

    Each target's squared error counts relative to that of the last value, so its unit has no effect.

    Args:
        past: The windows, of shape `(windows, steps, targets)`.
        actual: The steps that follow them, of shape `(windows, horizon, targets)`.
    """
    step_count = past.shape[1]
    horizon = actual.shape[1]
    last_values = past[:, -1:]
    scales = np.sqrt(np.mean((actual - last_values) ** 2, (0, 1)))
    x, y = (
        np.moveaxis((values - last_values) / np.where(scales > 0, scales, 1), 1, 0).reshape(length, -1)
        for values, length in ((past, step_count), (actual, horizon))
    )
    # `errors[h, s]` is the squared error of predicting step h of the horizon with step s of the window.
    errors = (y**2).sum(1)[:, None] - 2 * y @ x.T + (x**2).sum(1)
    periods = np.arange(min(2, step_count), step_count + 1)[:, None]
    steps = np.arange(horizon)
    period_errors = errors[steps, steps % periods - periods].sum(1)
    # The multiples of an exact period differ only by rounding, so take the smallest.
    is_best = period_errors <= period_errors.min() + 1e-9 * y.size
    return int(periods[is_best][0, 0])
