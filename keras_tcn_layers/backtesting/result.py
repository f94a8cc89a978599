"""The result of a backtest: its errors, its table and its plot."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_tcn_layers.inspection.plots import create_subplots

_MAX_LISTED_TARGETS = 24
_MAX_PLOTTED_TARGETS = 4


@dataclass(frozen=True, eq=False, repr=False)
class ForecastErrors:
    """The errors of one forecasting method, in the units of the data.

    Attributes:
        absolute_errors: The mean absolute error over all origins, of shape `(horizon, targets)`.
        squared_errors: The mean squared error, of the same shape.
        mae_by_recording: The mean absolute error of each recording, by its dict key or list index.
    """

    absolute_errors: np.ndarray
    squared_errors: np.ndarray
    mae_by_recording: Mapping[Hashable, float]

    @property
    def mae(self) -> float:
        """The mean absolute error over all origins, steps and targets."""
        return float(self.absolute_errors.mean())

    @property
    def mse(self) -> float:
        """The mean squared error over all origins, steps and targets."""
        return float(self.squared_errors.mean())

    @property
    def mae_by_target(self) -> np.ndarray:
        """The mean absolute error of each target."""
        return np.asarray(self.absolute_errors.mean(0))

    @property
    def mae_by_step(self) -> np.ndarray:
        """The mean absolute error at each step of the horizon."""
        return np.asarray(self.absolute_errors.mean(1))

    def __repr__(self) -> str:
        return f"ForecastErrors(mae={self.mae:.4g}, mse={self.mse:.4g})"


@dataclass(frozen=True, eq=False)
class ForecastExample:
    """Consecutive forecasts from the start of one recording, for the plot.

    Attributes:
        steps: The row indices of `actual` in the recording.
        actual: The targets' values, of shape `(steps, targets)`.
        origins: The row index of each forecast's first step.
        forecasts: The point forecasts, of shape `(origins, horizon, targets)`.
        intervals: Their lower and upper bounds on an additional axis, or None without quantiles.
    """

    steps: np.ndarray
    actual: np.ndarray
    origins: np.ndarray
    forecasts: np.ndarray
    intervals: np.ndarray | None


@dataclass(frozen=True, eq=False, repr=False)
class BacktestResult(ForecastErrors):
    """The errors of a model and of its baselines. With quantiles, the errors are those of the median.

    Attributes:
        baselines: The errors of "last_value", "seasonal_naive" and, for a `Forecaster`, "linear_path".
        target_names: The name of each target.
        window: The number of steps that a forecast reads.
        origin_count: The number of evaluated origins.
        skipped_origin_count: The number of origins whose window or horizon has a missing value or a gap.
        seasonal_period: The period of the seasonal naive forecast.
        quantiles: The model's quantiles; empty for a point forecast.
        covered_fractions: The fraction of actual values between the lowest and the highest quantile, of shape
            `(horizon, targets)`. None with fewer than two quantiles.
        examples: The forecasts that `plot` shows, by recording.
    """

    baselines: Mapping[str, ForecastErrors]
    target_names: Sequence[str]
    window: int
    origin_count: int
    skipped_origin_count: int
    seasonal_period: int
    quantiles: Sequence[float]
    covered_fractions: np.ndarray | None
    examples: Mapping[Hashable, ForecastExample]

    @property
    def coverage(self) -> float | None:
        """The fraction of actual values between the lowest and the highest quantile, or None."""
        return None if self.covered_fractions is None else float(self.covered_fractions.mean())

    def plot(self, targets: Sequence[int | str] | None = None, recording: Hashable | None = None) -> Any:
        """Plot one row per target: consecutive forecasts, and each method's error along the horizon.

        Args:
            targets: Names in `target_names`, or indices into it. Defaults to the first four targets.
            recording: The dict key or list index of the recording whose forecasts are shown. Defaults to the
                first recording.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If a target or `recording` is unknown.
            ImportError: If matplotlib is not installed.
        """
        if recording is not None and recording not in self.examples:
            raise ValueError(
                f"`recording` must be the key of an evaluated recording, such as {list(self.examples)[:3]}. "
                f"Received: recording={recording!r}."
            )
        example = self.examples[next(iter(self.examples)) if recording is None else recording]
        indices = self._find_target_indices(targets)
        axes = create_subplots(len(indices), 2, row_height=2.7, width=12, width_ratios=[5, 2])
        for (forecast_axes, error_axes), index in zip(axes, indices, strict=True):
            self._plot_forecasts(forecast_axes, example, index)
            for label, errors in self._get_errors_by_label().items():
                mae_by_step = errors.absolute_errors[:, index]
                marker = "." if len(mae_by_step) <= 12 else ""
                error_axes.plot(np.arange(1, len(mae_by_step) + 1), mae_by_step, marker=marker, label=label)
            error_axes.set(ylabel="MAE", ylim=(0, None))
            error_axes.locator_params("x", integer=True, min_n_ticks=1)
        axes[-1, 0].set_xlabel("step of the recording")
        axes[-1, 1].set_xlabel("steps ahead")
        for top_axes, column_count in zip(axes[0], (4, 2), strict=True):
            top_axes.legend(
                loc="lower left", bbox_to_anchor=(0, 1), ncols=column_count, frameon=False, fontsize="small"
            )
        return axes[0, 0].figure

    def __repr__(self) -> str:
        horizon = len(self.absolute_errors)
        heading = (
            f"Backtest at {self.origin_count:,} origins, with window {self.window:,} and horizon {horizon:,}"
        )
        if self.skipped_origin_count:
            heading += f" ({self.skipped_origin_count:,} origins skipped for missing values or gaps)"
        errors_by_label = self._get_errors_by_label()
        steps = sorted({1, math.ceil(horizon / 2), horizon}) if horizon > 1 else []
        rows = [["", "MAE", "RMSE", *(f"MAE, step {step}" for step in steps)]]
        for label, errors in errors_by_label.items():
            values = [errors.mae, math.sqrt(errors.mse), *(errors.mae_by_step[step - 1] for step in steps)]
            rows.append([label, *map(_format_error, values)])
        sections = [heading, _format_table(rows)]
        if len(self.target_names) > 1:
            sections.append(self._format_target_table())
        if self.coverage is not None:
            sections.append(
                f"The {self._describe_interval()} covers {self.coverage:.1%} of the actual values."
            )
        return "\n\n".join(sections)

    def _get_errors_by_label(self) -> dict[str, ForecastErrors]:
        """Return the errors of the model and of each baseline, by the label to display."""
        labels = {
            "linear_path": "linear path",
            "seasonal_naive": f"seasonal naive ({self.seasonal_period})",
            "last_value": "last value",
        }
        return {"model": self} | {labels[name]: errors for name, errors in self.baselines.items()}

    def _describe_interval(self) -> str:
        return f"{100 * (self.quantiles[-1] - self.quantiles[0]):.4g}% interval"

    def _format_target_table(self) -> str:
        """Return a table with each method's MAE, and the coverage, for each of the first targets."""
        columns = {
            label: list(map(_format_error, errors.mae_by_target))
            for label, errors in self._get_errors_by_label().items()
        }
        if self.covered_fractions is not None:
            columns["coverage"] = [f"{fraction:.1%}" for fraction in self.covered_fractions.mean(0)]
        rows = list(zip(self.target_names, *columns.values(), strict=True))
        table = _format_table([["MAE by target", *columns], *rows[:_MAX_LISTED_TARGETS]])
        omitted_count = len(rows) - _MAX_LISTED_TARGETS
        return f"{table}\n... and {omitted_count:,} more in `mae_by_target`" if omitted_count > 0 else table

    def _find_target_indices(self, targets: Sequence[int | str] | None) -> list[int]:
        """Return the indices in `target_names` of the `targets` argument of `plot`."""
        names = list(self.target_names)
        if targets is None:
            return list(range(len(names)))[:_MAX_PLOTTED_TARGETS]
        requested = np.atleast_1d(np.array(targets, object))
        indices = [names.index(target) if target in names else target for target in requested]
        if not indices or not all(index in range(len(names)) for index in indices):
            raise ValueError(
                f"`targets` must contain names in {names}, or indices into that list. Received: "
                f"targets={targets!r}."
            )
        return list(map(int, indices))

    def _plot_forecasts(self, axes: Any, example: ForecastExample, index: int) -> None:
        """Draw the actual values and the forecasts in `example` of the target at `index`."""
        horizon = example.forecasts.shape[1]

        def join_forecasts(values: np.ndarray) -> np.ndarray:
            # NaN interrupts a line between forecasts. One-step forecasts form a single line.
            separators = np.full((len(values), int(horizon > 1)), np.nan)
            return np.hstack([values, separators]).ravel()

        steps = join_forecasts(example.origins[:, None] + np.arange(horizon))
        forecasts = example.forecasts[..., index]
        axes.plot(example.steps, example.actual[:, index], color="0.2", linewidth=1, label="actual")
        axes.plot(steps, join_forecasts(forecasts), color="C0", label="forecast")
        if horizon > 1:
            axes.plot(example.origins, forecasts[:, 0], ".", color="C0", label="origin")
        if example.intervals is not None:
            lower, upper = (join_forecasts(example.intervals[:, :, index, side]) for side in (0, 1))
            label = self._describe_interval()
            axes.fill_between(steps, lower, upper, color="C0", alpha=0.25, linewidth=0, label=label)
        axes.set_ylabel(self.target_names[index], parse_math=False)


def _format_error(value: float) -> str:
    """Return `value` with four significant digits, and without an exponent if it is large.

    >>> [_format_error(value) for value in (0.012345, 20.2, 123456.7)]
    ['0.01235', '20.20', '123,457']
    """
    return f"{value:,.0f}" if value >= 999.95 else f"{value:#.4g}"


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as aligned text: the first column to the left, and the others to the right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)])
        for label, *cells in rows
    )
