"""The base class of `Forecaster`: its features, its adapted statistics and its linear path."""

import json
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.layers import series_checks
from keras_tcn_layers.layers.forecast_windows import ForecastWindowReader
from keras_tcn_layers.layers.linear_path import MAX_WINDOW_LENGTH, fit_linear_path
from keras_tcn_layers.layers.series_coercion import (
    FeatureKeys,
    coerce_recordings,
    resolve_feature_keys,
    round_recordings,
    validate_feature_keys,
)
from keras_tcn_layers.layers.series_statistics import LevelStatistics, compute_level_statistics, get_runs
from keras_tcn_layers.layers.tensor_ops import slice_axis
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import validate_int
from keras_tcn_layers.windows.dataset import MAX_ARRAY_BYTES
from keras_tcn_layers.windows.index import find_windows
from keras_tcn_layers.windows.recordings import Recording

# Version 1 is the layout of release 0.4.0, whose files store no version.
LAYOUT_VERSION = 2
_MAX_HORIZON = 4096
# The entry of a weights file that contains the adapted column names, as UTF-8 JSON.
_FEATURE_NAMES_KEY = "feature_names"

type Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class _TrainingData:
    """The validated argument of `adapt`."""

    recordings: list[Recording]
    levels: LevelStatistics


class LinearForecaster(keras.layers.Layer):
    """The part of `Forecaster` that `adapt` fits, and that training does not change.

    `Forecaster` describes the arguments. The non-trainable weights are attributes with the names of the
    fields of `LinearPath` and `LevelStatistics`. Layout version 1 has only the first five.
    """

    def __init__(
        self,
        horizon: int,
        targets: Sequence[int] | Sequence[str] | None,
        future_covariates: Sequence[int] | Sequence[str] | None,
        layout_version: int,
        **kwargs: Any,
    ) -> None:
        # Half precision cannot resolve a small change in a large level, so inputs are not autocast.
        super().__init__(**{**kwargs, "autocast": False})
        self.horizon: int = validate_int("horizon", horizon, _MAX_HORIZON)
        self.targets: FeatureKeys | None = validate_feature_keys("targets", targets)
        self.future_covariates: FeatureKeys | None = validate_feature_keys(
            "future_covariates", future_covariates
        )
        self.layout_version: int = validate_int("layout_version", layout_version, LAYOUT_VERSION)
        self.feature_names: tuple[str, ...] | None = None
        self._adapted_feature_count: int | None = None
        self._pending_data: _TrainingData | None = None

    @property
    def columns(self) -> list[int]:
        """The non-negative index of each target."""
        return self._resolve_columns(self.features, self.feature_names)[0]

    @property
    def future_columns(self) -> list[int]:
        """The non-negative index of each future covariate."""
        return self._resolve_columns(self.features, self.feature_names)[1]

    @property
    def scale_ratio(self) -> float:
        """The ratio of the smallest to the largest adapted recording's scale, or 1 if they are similar."""
        return float(ops.convert_to_numpy(self.adapted))

    @property
    def has_reversion(self) -> bool:
        """Whether `adapt` found mean reversion in any target."""
        return self.layout_version > 1 and bool(ops.convert_to_numpy(self.reversion).any())

    @property
    def unadapted_message(self) -> str:
        """The error message for using the layer before `adapt`."""
        return (
            f"Layer '{self.name}' has not been adapted, so it has no normalization statistics or linear "
            "weights. Call its `adapt(recording)` method with the training data, or load its weights."
        )

    @property
    def _input_dtype_name(self) -> str:
        return "float64" if self.variable_dtype == "float64" else "float32"

    def adapt(self, data: Any, *, columns: Sequence[str] | None = None, allow_outliers: bool = False) -> None:
        """Fit the normalization and the linear path to `data`, and reset the head to zero.

        If the layer is not built, the fit is deferred to `build`, which determines the window length.

        Args:
            data: A recording of shape `(steps, features)` as an array or DataFrame, a list of
                recordings, or the result of `read_recordings`. Rows must be consecutive time steps, as
                in the windows. NaN marks a missing value.
            columns: The features of DataFrames, in order. Defaults to all columns but times.
            allow_outliers: Whether to fit isolated values far outside a feature's range, such as -9999,
                instead of raising an error.

        Raises:
            ValueError: If `data` is invalid or too short, lacks a named column, contains such outliers, or
                has differences that float32 cannot resolve.

        Warns:
            DataWarning: If windows are skipped because of missing values or time gaps, with their count.
        """
        recordings, feature_names = coerce_recordings(data, columns)
        if columns is not None and recordings[0].columns is None:
            raise ValueError(f"`columns` requires DataFrames. Received: arrays, and columns={columns!r}.")
        feature_count = recordings[0].values.shape[1]
        if self.built:
            self._validate_feature_count(feature_count, self.features)
        indices = self._resolve_columns(feature_count, feature_names)
        if self.built and self.feature_names and indices != (self.columns, self.future_columns):
            raise ValueError(
                f"Layer '{self.name}' was built for the columns {list(self.feature_names)}. Received: "
                f"{list(feature_names or ())}. Pass the columns in the same order, or create a new layer."
            )
        series_checks.check_features_present(recordings, feature_names)
        if not allow_outliers:
            series_checks.check_sentinels(recordings, feature_names)
        runs = [run for recording in recordings for run in get_runs(recording)]
        is_constant = series_checks.find_constant_features(runs, feature_names, self._input_dtype_name)
        training_data = _TrainingData(
            round_recordings(recordings, is_constant, self._input_dtype_name),
            compute_level_statistics(recordings, is_constant),
        )
        if self.built:
            values = self._fit_statistics(training_data, *indices)
            for name in self._get_statistic_shapes():
                getattr(self, name).assign(values[name])
            self._reset_head()
        else:
            self._pending_data = training_data
        self.feature_names = feature_names
        self._adapted_feature_count = feature_count

    def make_windows(
        self, recordings: Any, length: int, stride: int = 1, *, max_bytes: int = MAX_ARRAY_BYTES
    ) -> tuple[Any, Any]:
        """Cut recordings into the layer's inputs and labels.

        Args:
            recordings: As in `adapt`. If the layer was adapted on named columns, it selects those from
                each DataFrame.
            length: The number of steps in a window.
            stride: The number of steps between the starts of consecutive windows.
            max_bytes: The size above which the windows are returned as a dataset.

        Returns:
            `(x, y)`. `x` is `past`, of shape `(windows, length, features)`, or `[past, future]` if the layer
            has `future_covariates`. `y` has shape `(windows, horizon, targets)`, also with `quantiles`.
            Above `max_bytes`, `x` is a shuffled dataset that includes the labels, and `y` is None.

        Raises:
            ValueError: If the recordings do not match the layer, or contain no valid window.

        Warns:
            DataWarning: If windows are skipped because they or their forecast steps contain a missing
                value or a time gap, with their count.
        """
        length = validate_int("length", length, MAX_WINDOW_LENGTH)
        max_bytes = validate_int("max_bytes", max_bytes, 2**62, min_value=0)
        if self.built and length != self.steps:
            raise ValueError(
                f"Layer '{self.name}' was built for windows of {self.steps} steps. Received: length={length}."
            )
        recording_list, feature_names = coerce_recordings(recordings, self.feature_names)
        feature_count = recording_list[0].values.shape[1]
        expected_count = self.features if self.built else self._adapted_feature_count
        self._validate_feature_count(feature_count, expected_count or feature_count)
        columns = self._resolve_columns(feature_count, self.feature_names or feature_names)
        index = find_windows(recording_list, length + self.horizon, stride)
        index.report_skipped(f"That is length={length} plus horizon={self.horizon}.")
        reader = ForecastWindowReader(recording_list, index, self.horizon, *columns, self._input_dtype_name)
        return reader.read_all(max_bytes)

    def compute_linear_forecast(self, inputs: Any) -> BackendTensor:
        """Return the linear path's `(batch, horizon, targets)` forecast, which is that before training."""
        last_step, _, change = self._compute_linear_path(*self._split_inputs(inputs))
        return self._restore_units(last_step, change)

    # The next five methods are stages of `call`. Graph lowering applies them separately.

    def select_targets(self, x: BackendTensor) -> BackendTensor:
        """Return the target features of `x`, along its last axis."""
        return select_features(x, self.columns)

    def compute_differences(self, newer: BackendTensor, older: BackendTensor) -> BackendTensor:
        """Return `newer - older`, divided by the root mean square of the adapted differences.

        The result is zero for a feature that was constant in the adapted data.
        """
        return (newer - older) * compute_reciprocal(self.spread)

    def compute_linear_inputs(self, differences: BackendTensor) -> BackendTensor:
        """Return the targets' `differences`, less the linear effect of those of the future covariates."""
        target_differences = self.select_targets(differences)
        if not self.future_covariates:
            return target_differences
        covariate_differences = select_features(differences, self.future_columns)
        return target_differences - ops.matmul(covariate_differences, self.covariate_effect)

    def get_linear_kernel(self) -> BackendTensor:
        """Return `kernel`, with `displacement_kernel` as one more step of its last axis if it exists."""
        if self.layout_version == 1:
            return ops.convert_to_tensor(self.kernel)
        return ops.concatenate([self.kernel, ops.expand_dims(self.displacement_kernel, -1)], -1)

    def compute_linear_change(
        self, last_step: BackendTensor, linear_output: BackendTensor, future: BackendTensor | None = None
    ) -> BackendTensor:
        """Compute the linear path's normalized changes from the last value.

        Args:
            last_step: The last step of the window, of shape `(batch, 1, features)`.
            linear_output: The product of the window's `compute_linear_inputs` and `get_linear_kernel`, of
                shape `(batch, targets, horizon + 1)`. Unless `has_reversion`, `kernel` alone suffices.
            future: The future covariates, if the layer has any.

        Returns:
            A tensor of shape `(batch, horizon, targets)`.
        """
        change = slice_axis(linear_output, 0, self.horizon, axis=2) + self.drift
        if linear_output.shape[2] > self.horizon:
            window_term = slice_axis(linear_output, self.horizon, 1, axis=2)
            change = change + self._compute_displacement(last_step, window_term) * self.reversion
        change = ops.transpose(change, (0, 2, 1))
        if future is None:
            return change
        factors = select_features(compute_reciprocal(self.spread), self.future_columns)
        covariate_changes = (future - select_features(last_step, self.future_columns)) * factors
        return change + ops.matmul(covariate_changes, self.covariate_effect)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Write the weights and `feature_names` to `store`."""
        super().save_own_variables(store)
        if self.feature_names:
            store[_FEATURE_NAMES_KEY] = np.frombuffer(json.dumps(self.feature_names).encode(), "uint8")

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Read the weights and `feature_names` from `store`."""
        entries = {key: store[key] for key in list(store.keys())}
        encoded_names = entries.pop(_FEATURE_NAMES_KEY, None)
        super().load_own_variables(entries)
        self.feature_names = None if encoded_names is None else tuple(json.loads(encoded_names.tobytes()))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments. A built and adapted layer reports column names as indices."""
        config = super().get_config() | {"horizon": self.horizon, "layout_version": self.layout_version}
        for name in "targets", "future_covariates":
            keys = getattr(self, name)
            if keys and self.built and self.feature_names:
                keys = tuple(resolve_feature_keys(name, keys, self.features, self.feature_names))
            config[name] = keys
        return config

    def _build_statistics(self) -> None:
        """Create the non-trainable weights for `steps` and `features`, fitted if `adapt` has been called."""
        keys = (*(self.targets or ()), *(self.future_covariates or ()))
        if not any(isinstance(key, str) for key in keys):  # Names cannot be validated until `adapt`.
            self._resolve_columns(self.features, None)
        initial_values = {}
        if self._pending_data:
            self._validate_feature_count(self._pending_data.recordings[0].values.shape[1], self.features)
            initial_values = self._fit_statistics(self._pending_data, self.columns, self.future_columns)
        self._pending_data = None
        self._is_initially_adapted = bool(initial_values)
        for name, shape in self._get_statistic_shapes().items():
            setattr(self, name, self._add_statistic(name, initial_values.get(name, np.zeros(shape))))

    def _add_statistic(self, name: str, value: np.ndarray) -> keras.Variable:
        """Return a new non-trainable weight with the initial `value`."""
        # Unlike an assignment, an initializer also takes effect if the model is built by tracing.
        return self.add_weight(
            name=name,
            shape=np.shape(value),
            initializer=lambda shape, dtype: ops.convert_to_tensor(value, dtype),
            trainable=False,
            autocast=False,
        )

    def _get_statistic_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight that `adapt` sets. Keras locates saved weights by this order."""
        target_count = self._count_targets(self.features)
        shapes = {
            "adapted": (),
            "spread": (self.features,),
            "kernel": (self.steps - 1, target_count, self.horizon),
            "drift": (target_count, self.horizon),
            "error": (target_count, self.horizon),
        }
        if self.layout_version > 1:
            shapes |= {
                "reversion": (target_count, self.horizon),
                "reversion_center": (self.features,),
                "displacement_kernel": (self.steps - 1, target_count),
                "displacement_offset": (target_count,),
                "displacement_limit": (target_count,),
                "mean_change": (target_count,),
                "window_std": (target_count,),
                "level_mean": (self.features,),
                "level_scale": (self.features,),
                "level_range": (2, self.features),
            }
        if self.future_covariates:
            shapes["covariate_effect"] = (len(self.future_covariates), target_count)
        return shapes

    def _fit_statistics(
        self, data: _TrainingData, columns: list[int], future_columns: list[int]
    ) -> dict[str, np.ndarray]:
        """Return the values of the non-trainable weights for `data`, by weight name."""
        allows_reversion = self.layout_version > 1
        path = fit_linear_path(
            data.recordings, self.steps, self.horizon, columns, future_columns, allows_reversion
        )
        return vars(path) | vars(data.levels)

    def _reset_head(self) -> None:
        """Reset whatever was trained on the residuals of the previous linear path."""

    def _count_targets(self, feature_count: int) -> int:
        """Return the number of targets, which is known before their names are resolved."""
        return len(self.targets) if self.targets else feature_count - len(self.future_covariates or ())

    def _resolve_columns(
        self, feature_count: int, feature_names: Sequence[str] | None
    ) -> tuple[list[int], list[int]]:
        """Return the indices of the targets and of the future covariates, or raise a `ValueError`."""
        future_columns = resolve_feature_keys(
            "future_covariates", self.future_covariates or (), feature_count, feature_names
        )
        columns = resolve_feature_keys("targets", self.targets or (), feature_count, feature_names)
        columns = columns or [index for index in range(feature_count) if index not in future_columns]
        if not columns or len({*columns, *future_columns}) < len(set(columns)) + len(future_columns):
            raise ValueError(
                "`future_covariates` must list distinct features that are not targets, and leave at least "
                f"one target. Received: targets={self.targets}, future_covariates={self.future_covariates}, "
                f"for {feature_count} features."
            )
        return columns, future_columns

    def _validate_feature_count(self, feature_count: int, expected_count: int) -> None:
        if feature_count != expected_count:
            raise ValueError(
                f"Layer '{self.name}' expects {expected_count} features, but the recordings have "
                f"{feature_count}. Pass `(steps, features)` with the targets and all covariates, in the "
                "model's order. A DataFrame's time columns are not features."
            )

    def _split_inputs(self, inputs: Any) -> tuple[BackendTensor, BackendTensor | None]:
        """Return the window and the future covariates, or None for the latter, in the variable dtype."""
        if not self.future_covariates:
            return ops.cast(inputs, self.variable_dtype), None
        past, future = inputs
        return ops.cast(past, self.variable_dtype), ops.cast(future, self.variable_dtype)

    def _compute_linear_path(
        self, past: BackendTensor, future: BackendTensor | None
    ) -> tuple[BackendTensor, BackendTensor, BackendTensor]:
        """Return the last step of `past`, its normalized differences, and the linear path's changes."""
        difference_count = self.steps - 1
        differences = self.compute_differences(
            slice_axis(past, 1, difference_count, axis=1), slice_axis(past, 0, difference_count, axis=1)
        )
        last_step = slice_axis(past, difference_count, 1, axis=1)
        output = ops.einsum("bst,sth->bth", self.compute_linear_inputs(differences), self.get_linear_kernel())
        return last_step, differences, self.compute_linear_change(last_step, output, future)

    def _compute_displacement(self, last_step: BackendTensor, window_term: BackendTensor) -> BackendTensor:
        """Return the `(batch, targets, 1)` displacement of each window from the center of mean reversion."""
        center = ops.convert_to_tensor(self.reversion_center)
        level = self.compute_linear_inputs(self.compute_differences(last_step, center))
        displacement = level + ops.transpose(window_term, (0, 2, 1)) + self.displacement_offset
        # A displacement beyond the limit indicates a new level, so it fades to zero at twice the limit.
        bound = ops.relu(2 * ops.convert_to_tensor(self.displacement_limit) - ops.abs(displacement))
        return ops.transpose(ops.maximum(ops.minimum(displacement, bound), 0 - bound), (0, 2, 1))

    def _restore_units(self, last_step: BackendTensor, change: BackendTensor) -> BackendTensor:
        """Return the forecast for a normalized `change` of shape `(batch, horizon, targets)`."""
        units = self.select_targets(ops.convert_to_tensor(self.spread))
        return self.select_targets(last_step) + change * units


def select_features(x: BackendTensor, columns: Sequence[int]) -> BackendTensor:
    """Return the indices `columns` of the last axis of `x`, with one slice per run of consecutive ones."""
    runs = np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1)
    slices = [slice_axis(x, int(run[0]), len(run), axis=len(x.shape) - 1) for run in runs]
    return ops.concatenate(slices, -1) if len(slices) > 1 else slices[0]


def compute_reciprocal(x: BackendTensor) -> BackendTensor:
    """Return `1 / x` where `x` is positive, and zero elsewhere."""
    x = ops.convert_to_tensor(x)
    return ops.where(x > 0, 1 / ops.where(x > 0, x, 1), 0)
