"""`backtest_forecasts`, which evaluates a forecasting model beside simple baselines."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_tcn_layers.backtesting.baselines import compute_seasonal_forecast, select_seasonal_period
from keras_tcn_layers.backtesting.predictors import (
    ForecastSpec,
    Predictor,
    create_predictor,
    select_median,
)
from keras_tcn_layers.backtesting.result import BacktestResult, ForecastErrors, ForecastExample
from keras_tcn_layers.runtime import TFLiteModel
from keras_tcn_layers.validation import validate_int
from keras_tcn_layers.windows.index import WindowIndex, find_windows, gather_steps
from keras_tcn_layers.windows.recordings import Recording, standardize_recordings

# The limits on one batch of origins. They bound the memory for any amount of data.
_MAX_BATCH_VALUES = 2**22
_MAX_BATCH_STEPS = 2**17
# Compiling a Keras model takes about as long as running this many batches eagerly.
_MAX_EAGER_BATCHES = 8
# Each recording's plot covers this many horizons, and at least this many steps.
_EXAMPLE_HORIZON_COUNT = 7
_MIN_EXAMPLE_STEPS = 160


def backtest_forecasts(
    model: keras.Model | TFLiteModel | str | os.PathLike[str],
    recordings: Any,
    *,
    stride: int = 1,
    seasonal_period: int | None = None,
    targets: Sequence[int | str] | None = None,
) -> BacktestResult:
    """Forecast from every origin of held-out recordings, and compare the errors with those of baselines.

    An origin is a step that has a full window before it, and a full horizon from it on. Future covariates are
    taken from the recordings. The model's output must be in the units of the recordings.

    Args:
        model: A Keras model, a `TFLiteModel` or the path of a `.tflite` file. It contains a `Forecaster`, or
            maps `(steps, features)` to `(horizon, targets)`.
        recordings: An array or DataFrame of shape `(steps, features)`, or a list or dict of them. DataFrame
            columns are selected by name if the model has feature names.
        stride: The number of steps between origins.
        seasonal_period: The period of the seasonal naive forecast, at most the window length. Defaults to the
            period with the lowest error on `recordings`.
        targets: The indices or names of the predicted features, for a model without a `Forecaster` that does
            not predict all features.

    Returns:
        The errors of the model and of the baselines. Print the result for a table.

    Raises:
        TypeError: If `model` has an unsupported type.
        ValueError: If an argument is invalid, or `recordings` have no origin or do not match the model.

    Warns:
        DataWarning: If origins were skipped because of missing values or gaps, or a recording is too short.

    Example:
        >>> from keras_tcn_layers import Forecaster
        >>> series = np.sin(np.arange(300) * np.pi / 6)[:, None] + np.arange(300)[:, None] / 100
        >>> forecaster = Forecaster(horizon=4)
        >>> forecaster.adapt(series[:200])
        >>> result = backtest_forecasts(keras.Sequential([keras.Input((16, 1)), forecaster]), series[200:])
        >>> result.origin_count, result.seasonal_period, round(result.baselines["seasonal_naive"].mae, 2)
        (81, 12, 0.12)
    """
    predictor = create_predictor(model)
    window = predictor.spec.window
    if seasonal_period is not None:
        seasonal_period = validate_int("seasonal_period", seasonal_period, window)
    recording_list = _load_recordings(recordings, predictor.spec)
    feature_names = recording_list[0].columns or predictor.spec.feature_names
    predictor.spec = spec = replace(
        predictor.spec, targets=_resolve_targets(predictor, recording_list, targets, feature_names)
    )
    assert spec.targets is not None
    index = find_windows(recording_list, window + spec.horizon, stride)
    index.report_skipped(f"That is {window:,} input steps plus a horizon of {spec.horizon:,}.")

    rows = np.concatenate([recording.values for recording in recording_list])
    offsets = np.cumsum([0, *(len(recording.values) for recording in recording_list)])
    origins = offsets[index.recording_indices] + index.starts + window
    target_rows = rows[:, spec.targets]
    # A stream also runs on the steps that no origin reads, so those must be finite.
    input_rows = np.where(np.isfinite(rows), rows, 0).astype(predictor.dtype)
    if seasonal_period is None:
        # The sample is random, because a fixed stride could alias with the period.
        sample_size = min(len(origins), _get_batch_size(spec, window))
        sample = np.random.default_rng(0).choice(origins, sample_size, replace=False)
        segments = gather_steps(target_rows, sample - window, window + spec.horizon)
        seasonal_period = select_seasonal_period(segments[:, :window], segments[:, window:])

    sums: defaultdict[str, _ErrorSums] = defaultdict(lambda: _ErrorSums(index))
    covered_counts = np.zeros((spec.horizon, len(spec.targets)))
    is_example = _select_example_origins(index, spec.horizon, stride)
    example_outputs = []
    batch_size = _get_batch_size(spec, 1 if predictor.is_stream else window)
    if len(origins) > _MAX_EAGER_BATCHES * batch_size:
        predictor.compiled_batch_size = batch_size
    for start in range(0, len(origins), batch_size):
        batch = slice(start, start + batch_size)
        outputs = predictor.predict_outputs(input_rows, origins[batch])
        actual = gather_steps(target_rows, origins[batch], spec.horizon)
        forecasts = {
            "model": select_median(outputs, spec),
            "linear_path": predictor.predict_linear_path(input_rows, origins[batch]),
            "seasonal_naive": compute_seasonal_forecast(
                target_rows, origins[batch], spec.horizon, seasonal_period
            ),
            "last_value": compute_seasonal_forecast(target_rows, origins[batch], spec.horizon, period=1),
        }
        for name, forecast in forecasts.items():
            if forecast is not None:
                sums[name].add_errors(forecast - actual, batch)
        outputs = outputs.reshape(*actual.shape, -1)
        if spec.has_interval:
            # The comparison uses the outputs' precision, so that an exact forecast of a constant covers it.
            actual = actual.astype(outputs.dtype)
            covered_counts += ((outputs[..., 0] <= actual) & (actual <= outputs[..., -1])).sum(0)
        example_outputs.append(outputs[is_example[batch]])

    errors = {name: error_sums.compute_means() for name, error_sums in sums.items()}
    return BacktestResult(
        **vars(errors.pop("model")),
        baselines=errors,
        target_names=[str(feature_names[i]) if feature_names else f"feature {i}" for i in spec.targets],
        window=window,
        origin_count=len(origins),
        skipped_origin_count=sum(index.skipped.values()),
        seasonal_period=seasonal_period,
        quantiles=tuple(spec.quantiles),
        covered_fractions=covered_counts / len(origins) if spec.has_interval else None,
        examples=_create_examples(
            recording_list, index.select_windows(is_example), np.concatenate(example_outputs), spec
        ),
    )


class _ErrorSums:
    """Accumulates the errors of one forecast over the windows of `index`."""

    def __init__(self, index: WindowIndex) -> None:
        self._index = index
        self._absolute_sums: Any = 0
        self._squared_sums: Any = 0
        self._mae_by_origin = np.zeros(len(index))

    def add_errors(self, errors: np.ndarray, batch: slice) -> None:
        """Add `errors` of shape `(origins, horizon, targets)`, which belong to the windows at `batch`."""
        absolute_errors = np.abs(errors)
        self._absolute_sums += absolute_errors.sum(0)
        self._squared_sums += np.einsum("oht,oht->ht", errors, errors)
        self._mae_by_origin[batch] = absolute_errors.mean((1, 2))

    def compute_means(self) -> ForecastErrors:
        """Return the mean errors, after all windows have been added."""
        index = self._index
        counts = np.bincount(index.recording_indices)
        totals = np.bincount(index.recording_indices, self._mae_by_origin)
        return ForecastErrors(
            self._absolute_sums / len(index),
            self._squared_sums / len(index),
            {index.keys[i]: float(totals[i] / counts[i]) for i in np.flatnonzero(counts)},
        )


def _get_batch_size(spec: ForecastSpec, input_steps: int) -> int:
    """Return the number of origins to process at once, if each requires a copy of `input_steps` steps."""
    max_steps = min(_MAX_BATCH_VALUES // spec.feature_count, _MAX_BATCH_STEPS)
    return max(1, max_steps // (input_steps + spec.horizon))


def _load_recordings(recordings: Any, spec: ForecastSpec) -> list[Recording]:
    """Return `recordings` in float64, with the features of `spec` in order."""
    recording_list = standardize_recordings(recordings, default_columns=spec.feature_names, dtype="float64")
    first_recording = recording_list[0]
    if first_recording.values.shape[1] != spec.feature_count:
        received = first_recording.columns or f"shape {first_recording.values.shape}"
        raise ValueError(
            f"`recordings` must have the model's {spec.feature_count} features, in its order. Received: "
            f"{received}. Pass entire recordings of shape (steps, features), not windows and labels."
        )
    return recording_list


def _resolve_targets(
    predictor: Predictor,
    recordings: Sequence[Recording],
    targets: Sequence[int | str] | None,
    feature_names: Sequence[str] | None,
) -> list[int]:
    """Return the feature index of each target, from the user's `targets` or else from the model."""
    spec = predictor.spec
    # Any finite values in the data's range suffice, so this window may omit steps or span recordings.
    first_rows = np.concatenate([recording.values[: spec.window] for recording in recordings[:2]])
    known_targets = predictor.infer_targets(
        np.resize(np.nan_to_num(first_rows, posinf=0, neginf=0), (spec.window, spec.feature_count))
    )
    if targets is None and known_targets is not None:
        return list(known_targets)
    if targets is None:
        indices = list(range(spec.feature_count))
    else:
        indices = [
            _find_feature_index(target, spec.feature_count, feature_names)
            for target in np.atleast_1d(np.array(targets, object))
        ]
    if known_targets is not None and indices != list(known_targets):
        raise ValueError(
            f"`model` predicts the features {list(known_targets)}. Received: targets={targets}. Omit it."
        )
    size, *other_sizes = spec.output_shape
    if other_sizes:
        is_valid = other_sizes[0] == len(indices)
    else:
        # A flat output that is as wide as the input is taken as one step of each feature.
        is_valid = size == len(indices) or (
            (targets is not None or spec.feature_count == 1) and bool(indices) and size % len(indices) == 0
        )
    if not is_valid:
        raise ValueError(
            f"`targets` must list the features that an output of shape {spec.output_shape} predicts, "
            f"out of {spec.feature_count}. Received: targets={targets}. Pass their indices or column names."
        )
    return indices


def _find_feature_index(target: int | str, feature_count: int, feature_names: Sequence[str] | None) -> int:
    """Return the non-negative index of `target`, which is an index or one of `feature_names`."""
    if not isinstance(target, str):
        return validate_int("targets", target, feature_count - 1, -feature_count) % feature_count
    if target not in (feature_names or ()):
        raise ValueError(
            f"`targets` must contain feature indices or column names. Received: {target!r}, and the columns "
            f"are {list(feature_names) if feature_names else 'unnamed'}."
        )
    return list(feature_names or ()).index(target)


def _select_example_origins(index: WindowIndex, horizon: int, stride: int) -> np.ndarray:
    """Return a mask of the first few windows of each recording in `index` whose forecasts do not overlap."""
    first_starts = index.starts[np.searchsorted(index.recording_indices, index.recording_indices)]
    distances = index.starts - first_starts
    spacing = horizon + -horizon % stride
    return (distances % spacing == 0) & (
        distances < max(_EXAMPLE_HORIZON_COUNT * spacing, _MIN_EXAMPLE_STEPS)
    )


def _create_examples(
    recordings: Sequence[Recording], index: WindowIndex, outputs: np.ndarray, spec: ForecastSpec
) -> dict[Hashable, ForecastExample]:
    """Return the `outputs` at the windows of `index`, with the actual values, by recording key."""
    examples = {}
    first_output = 0
    for recording, starts in zip(recordings, index.split_starts(), strict=True):
        if not len(starts):
            continue
        origins = starts + spec.window
        steps = np.arange(origins[0] - min(spec.window, 2 * spec.horizon), origins[-1] + spec.horizon)
        forecasts = outputs[first_output : first_output + len(origins)]
        examples[recording.key] = ForecastExample(
            steps,
            recording.values[steps][:, spec.targets],
            origins,
            select_median(forecasts, spec),
            forecasts[..., [0, -1]] if spec.has_interval else None,
        )
        first_output += len(origins)
    return examples
