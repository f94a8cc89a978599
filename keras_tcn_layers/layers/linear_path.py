"""The fit of the linear path of `Forecaster`: a regression on covariates, with autoregressive errors.

For each target, the linear effect of the future covariates is subtracted, a ridge regression forecasts the
remainder from its own history, and the effect at the forecast steps is added back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from keras_tcn_layers.layers import ridge
from keras_tcn_layers.layers.series_statistics import DifferenceScales, compute_difference_scales
from keras_tcn_layers.windows.index import WindowIndex, find_windows, gather_windows
from keras_tcn_layers.windows.recordings import Recording

MAX_WINDOW_LENGTH = 2048
# The fit samples about `_MAX_SAMPLED_VALUES` values, but at least `_MIN_SAMPLED_WINDOWS` windows.
_MAX_SAMPLED_VALUES = 2**23
_MIN_SAMPLED_WINDOWS = 8192
# The covariate effects and the autoregression are fitted alternately, on some of the forecast steps.
_COVARIATE_ITERATIONS = 2
_MAX_COVARIATE_STEPS = 32
# The autoregression already accounts for a covariate that it predicts to within this relative error.
_MIN_COVARIATE_RESIDUAL = 0.05
# The fraction by which mean reversion must reduce the squared error on held-out windows.
_MIN_REVERSION_GAIN = 0.01


@dataclass(frozen=True)
class LinearPath:
    """The parameters of the linear path. The field names are those of the weights of `Forecaster`.

    Differences and changes are normalized: their unit is the feature's entry in `spread`.

    Attributes:
        adapted: The smallest ratio of two recordings' scales, or 1 if the targets have a similar scale in
            all recordings. The layer's weight of this name is 0 until it is adapted.
        spread: `(features,)`. The root mean square of the differences: `DifferenceScales.shared`.
        kernel: `(steps - 1, targets, horizon)`. Maps the differences of a target to its future changes
            from the last value.
        drift: `(targets, horizon)`. The intercept.
        error: `(targets, horizon)`. The root mean square of the residuals.
        covariate_effect: `(future covariates, targets)`. The change of a target per change of a covariate.
        reversion: `(targets, horizon)`. Maps a window's displacement to the future changes. It is zero
            unless held-out windows support mean reversion. The displacement is the distance of the last
            value from `reversion_center`, less the part that the window's differences explain.
        reversion_center: `(features,)`. The level to which the series reverts, in the data's units.
        displacement_kernel: `(steps - 1, targets)`. The weights of the differences in the displacement.
        displacement_offset: `(targets,)`. Its intercept.
        displacement_limit: `(targets,)`. The largest displacement in the training windows.
        mean_change: `(targets,)`. The mean absolute difference within a window.
        window_std: `(targets,)`. The mean of the standard deviations of the windows.
    """

    adapted: np.ndarray
    spread: np.ndarray
    kernel: np.ndarray
    drift: np.ndarray
    error: np.ndarray
    covariate_effect: np.ndarray
    reversion: np.ndarray
    reversion_center: np.ndarray
    displacement_kernel: np.ndarray
    displacement_offset: np.ndarray
    displacement_limit: np.ndarray
    mean_change: np.ndarray
    window_std: np.ndarray


# The `LinearPath` fields whose target axis is not the first.
_TARGET_AXES = {"kernel": 1, "covariate_effect": 1, "displacement_kernel": 1}


def find_segments(recordings: Sequence[Recording], steps: int, horizon: int) -> WindowIndex:
    """Find the segments of `steps + horizon` steps to fit on, and report those with missing values.

    Raises:
        ValueError: If there are fewer segments than cross-validation folds.
    """
    index = find_windows(recordings, steps + horizon)
    if len(index) < ridge.FOLD_COUNT:
        hint = "Pass entire recordings, not the windows extracted from them."
        if index.skipped:
            hint = f"{sum(index.skipped.values()):,} segments have missing values or time gaps: fill them."
        raise ValueError(
            f"`adapt` requires at least {ridge.FOLD_COUNT} segments of {index.length:,} steps (a window of "
            f"{steps:,} plus a horizon of {horizon:,}). Received: {len(recordings):,} recordings of at most "
            f"{max(len(recording.values) for recording in recordings):,} steps. {hint}"
        )
    index.report_skipped()
    return index


def fit_linear_path(
    recordings: Sequence[Recording],
    steps: int,
    horizon: int,
    targets: Sequence[int],
    covariates: Sequence[int],
    allows_reversion: bool,
) -> LinearPath:
    """Fit the linear path of each target.

    Args:
        recordings: The training recordings.
        steps: The window length.
        horizon: The number of steps to forecast.
        targets: The indices of the features to forecast.
        covariates: The indices of the features that are known for the forecast steps.
        allows_reversion: Whether the forecast may depend on the level of a target.

    Returns:
        The normalization statistics and the regression weights.

    Raises:
        ValueError: If the recordings contain too few segments of `steps + horizon` steps.
    """
    index = find_segments(recordings, steps, horizon)
    has_windows = np.isin(np.arange(len(recordings)), index.recording_indices)
    scales = compute_difference_scales(recordings, has_windows, targets)
    sampler = _SegmentSampler(recordings, index, scales)
    fits = [_fit_target(sampler, steps, target, covariates, allows_reversion) for target in targets]
    return LinearPath(
        adapted=scales.ratios.min(),
        spread=scales.shared,
        reversion_center=sampler.centers,
        **{
            field.name: np.stack([fit[field.name] for fit in fits], _TARGET_AXES.get(field.name, 0))
            for field in fields(LinearPath)
            if field.name in fits[0]
        },
    )


class _SegmentSampler:
    """Reads a fixed sample of the segments in `index`, one normalized feature at a time.

    With one shared scale, the largest recording would determine the fit. So if a feature's scale differs
    between the recordings, each of them is normalized separately.
    """

    def __init__(self, recordings: Sequence[Recording], index: WindowIndex, scales: DifferenceScales) -> None:
        max_count = max(_MAX_SAMPLED_VALUES // index.length, _MIN_SAMPLED_WINDOWS)
        if len(index) > max_count:
            # The sample is random, because a fixed stride could alias with a seasonal period.
            selection = np.random.default_rng(0).choice(len(index), max_count, replace=False)
            index = index.select_windows(np.sort(selection))
        self.index = index
        self.scales = scales
        self._arrays = [recording.values for recording in recordings]
        divisors = np.where(scales.ratios < 1, scales.by_recording, scales.shared)
        # Shape `(recordings, features)`. Zero for a constant.
        self._factors = 1 / np.where(divisors > 0, divisors, np.inf)
        # Weighted by precision, because the error of a large series' mean would swamp a small series.
        weights = self._factors**2 * [np.isfinite(array).sum(0) for array in self._arrays]
        weighted_sums = self._factors**2 * [np.nansum(array, 0) for array in self._arrays]
        self.centers = weighted_sums.sum(0) / np.where(weights.any(0), weights.sum(0), 1)

    def read_segments(self, feature: int) -> np.ndarray:
        """Return the `(segments, steps + horizon)` normalized distances of `feature` from its center."""
        series = [
            (array[:, feature] - self.centers[feature]) * factor
            for array, factor in zip(self._arrays, self._factors[:, feature], strict=True)
        ]
        return gather_windows(series, self.index)

    def get_relative_scales(self, feature: int) -> np.ndarray:
        """Return the unit of each segment of `feature`, as a multiple of the feature's shared scale."""
        if self.scales.ratios[feature] == 1:
            return np.ones(len(self.index))
        return self.scales.by_recording[self.index.recording_indices, feature] / self.scales.shared[feature]


def _fit_target(
    sampler: _SegmentSampler, steps: int, target: int, covariates: Sequence[int], allows_reversion: bool
) -> dict[str, np.ndarray]:
    """Return the entries for `target` of the per-target fields of `LinearPath`."""
    segments = sampler.read_segments(target)
    windows = segments[:, :steps]
    statistics: dict[str, Any] = {
        "mean_change": np.abs(np.diff(windows)).mean(),
        "window_std": windows.std(1).mean(),
    }
    # A drift or a covariate effect in the units of the largest recording would swamp the others. Without a
    # drift, the kernel extrapolates a trend.
    has_shared_scale = sampler.scales.ratios[target] == 1
    effects = np.zeros(len(covariates))
    for _ in range(_COVARIATE_ITERATIONS if covariates and has_shared_scale else 0):
        updates = _fit_covariate_effects(sampler, segments, steps, covariates)
        for covariate, update in zip(covariates, updates, strict=True):
            segments = segments - update * sampler.read_segments(covariate)
        effects += updates

    x, y = _split_segments(segments, steps, has_intercept=has_shared_scale)
    levels = segments[:, steps - 1]
    # The level is regressed on the window too. Its residual is the displacement.
    weights = ridge.solve_ridge(x, np.c_[y, levels], ridge.select_penalty(x, y))
    residuals = y - x @ weights[:, :-1]
    displacements = levels - x @ weights[:, -1]
    reversion = np.zeros(y.shape[1])
    if allows_reversion and _has_mean_reversion(displacements, residuals):
        reversion = displacements @ residuals / (displacements @ displacements)
        residuals -= np.outer(displacements, reversion)
    # Convert weights on `x[t] - x[last]` to weights on differences. With the differences d0 = x1 - x0 and
    # d1 = x2 - x1, w0 * (x0 - x2) + w1 * (x1 - x2) = -w0 * d0 - (w0 + w1) * d1.
    kernel = -np.cumsum(weights[:-1], 0)
    return statistics | {
        "kernel": kernel[:, :-1],
        "drift": weights[-1, :-1],
        "error": np.sqrt(np.mean(residuals**2, 0)),
        "covariate_effect": effects,
        "reversion": reversion,
        "displacement_kernel": -kernel[:, -1],
        "displacement_offset": -weights[-1, -1],
        "displacement_limit": np.abs(displacements * sampler.get_relative_scales(target)).max(),
    }


def _split_segments(segments: np.ndarray, steps: int, has_intercept: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `steps` values of each segment and the others, relative to the window's last value."""
    changes = segments - segments[:, [steps - 1]]
    # The window's last step is now always zero, so its column is reused for the intercept.
    changes[:, steps - 1] = has_intercept
    return changes[:, :steps], changes[:, steps:]


def _fit_covariate_effects(
    sampler: _SegmentSampler, segments: np.ndarray, steps: int, covariates: Sequence[int]
) -> np.ndarray:
    """Return the weights from the `covariates`' autoregression errors to those of `segments`."""
    horizon = segments.shape[1] - steps
    forecast_steps = np.linspace(0, horizon - 1, min(horizon, _MAX_COVARIATE_STEPS)).round().astype(int)
    x, y = _split_segments(segments, steps, has_intercept=True)
    y = y[:, forecast_steps]
    weights = ridge.solve_ridge(x, y, ridge.select_penalty(x, y))
    residuals = (y - x @ weights).reshape(-1, 1)
    covariate_residuals = np.zeros((len(residuals), len(covariates)))
    for column, covariate in enumerate(covariates):
        x, y = _split_segments(sampler.read_segments(covariate), steps, has_intercept=False)
        y = y[:, forecast_steps]
        errors = y - x @ weights
        errors -= errors.mean(0)
        has_shared_scale = sampler.scales.ratios[covariate] == 1
        if has_shared_scale and np.linalg.norm(errors) > _MIN_COVARIATE_RESIDUAL * np.linalg.norm(y):
            covariate_residuals[:, column] = errors.ravel()
    penalty = ridge.select_penalty(covariate_residuals, residuals)
    return ridge.solve_ridge(covariate_residuals, residuals, penalty)[:, 0]


def _has_mean_reversion(displacements: np.ndarray, residuals: np.ndarray) -> bool:
    """Return whether `displacements` predict the `(windows, horizon)` `residuals` of held-out windows.

    Any finite random walk appears to revert to its own mean. So each fold is predicted from the earlier
    folds only, and all but one of those predictions must reduce the error.
    """
    gains = []
    _, *folds = np.array_split(np.arange(len(residuals)), ridge.FOLD_COUNT)
    for fold in folds:
        center = displacements[: fold[0]].mean()
        earlier = displacements[: fold[0]] - center
        if not earlier.any():
            return False
        slopes = earlier @ residuals[: fold[0]] / (earlier @ earlier)
        errors = residuals[fold] - np.outer(displacements[fold] - center, slopes)
        gains.append(np.sum(residuals[fold] ** 2) - np.sum(errors**2))
    min_gain = _MIN_REVERSION_GAIN * np.sum(residuals[folds[0][0] :] ** 2)
    return bool(sum(gains) > min_gain and sorted(gains)[1] > 0)
