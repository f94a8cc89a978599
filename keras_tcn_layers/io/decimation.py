"""Anti-aliased downsampling of signals whose samples need not be evenly spaced."""

import numpy as np
import soxr

# The range of the padding at each end, in output samples. It covers the main part of soxr's impulse response.
_PADDING_COUNTS = np.arange(24, 56)
# The intermediate grid has at most this many points per input sample, even if the input comes in bursts.
_MAX_OVERSAMPLING = 8


def decimate_signals(
    times: np.ndarray, values: np.ndarray, interval: float, output_times: np.ndarray, sample_rate: float
) -> np.ndarray:
    """Low-pass filter signals below the new Nyquist frequency, and sample them.

    Args:
        times: The increasing times of the input in seconds, with shape `(samples,)`.
        values: The finite input, with shape `(samples, signals)`.
        interval: The typical difference of `times`.
        output_times: Times within the range of `times`, `1 / sample_rate` apart.
        sample_rate: The output rate in Hz.

    Returns:
        An array of shape `(len(output_times), signals)`. Each signal stays within the range of its input, so
        that the filter's overshoot cannot make a count negative.
    """
    mean = values.mean(0)
    duration = times[-1] - times[0]
    if duration * sample_rate < 1:
        return np.tile(mean, (len(output_times), 1))
    interval = max(interval, duration / (_MAX_OVERSAMPLING * len(times)))
    # soxr needs evenly spaced input that starts on an output time. The padding is chosen so that this grid
    # also coincides with evenly spaced `times`, where the interpolation onto it is exact.
    phases = (output_times[0] - _PADDING_COUNTS / sample_rate - times[0]) / interval
    padding_count = int(_PADDING_COUNTS[np.abs(phases - np.rint(phases)).round(3).argmin()])
    padding = padding_count / sample_rate
    grid_size = int((output_times[-1] - output_times[0] + 2 * padding) / interval)
    grid = output_times[0] - padding + interval * np.arange(grid_size)
    padded = _interpolate_padded(times, values - mean, grid, 1.5 / sample_rate)
    filtered = soxr.resample(padded, 1 / interval, sample_rate)
    outputs = mean + filtered[padding_count : padding_count + len(output_times)]
    return np.clip(outputs, values.min(0), values.max(0))


def _interpolate_padded(
    times: np.ndarray, values: np.ndarray, grid: np.ndarray, fit_seconds: float
) -> np.ndarray:
    """Interpolate `values` at `grid`, which extends beyond both ends of `times`.

    Beyond an end, the signal is its point reflection, which preserves its level and slope, faded to zero. The
    centre of the reflection comes from a line fitted to `fit_seconds` of samples, since one sample is noisy.
    """
    nearest_times = np.clip(grid, times[0], times[-1])
    reflected_times = 2 * nearest_times - grid
    padded = np.stack([np.interp(reflected_times, times, signal) for signal in values.T], 1)
    for end_time, grid_end, rows in (
        (times[0], grid[0], slice(0, np.searchsorted(grid, times[0]))),
        (times[-1], grid[-1], slice(np.searchsorted(grid, times[-1], "right"), None)),
    ):
        distances = np.abs(times - end_time)
        is_near = distances <= max(fit_seconds, np.partition(distances, 1)[1])
        centre = np.polynomial.polynomial.polyfit(distances[is_near], values[is_near], 1)[0]
        fraction = (grid[rows] - end_time) / (grid_end - end_time)
        fade = np.cos(np.pi / 2 * np.maximum(2 * fraction - 1, 0)) ** 2
        padded[rows] = (2 * centre - padded[rows]) * fade[:, None]
    return padded
