"""Resampling of a log to evenly spaced rows, by its time column."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.io.audio import MAX_RESAMPLED_VALUES, SAMPLE_RATE_KEY
from keras_tcn_layers.io.decimation import decimate_signals
from keras_tcn_layers.io.table import RESAMPLED_LOG_KEY
from keras_tcn_layers.io.time_columns import SECONDS_PER_DAY, TimeFormat
from keras_tcn_layers.io.timeline import Timeline
from keras_tcn_layers.types import SECONDS_PER_HOUR

# Times that differ by less than this fraction of an interval are equal, apart from floating-point error.
_TIME_TOLERANCE = 1e-3
# Up to this ratio of the input rate to the output rate, the difference is clock error and needs no filter.
_MAX_UNFILTERED_RATIO = 1.05
_LABEL_NAME = re.compile(
    r"(?<![a-z])(label|class|category|activity|gesture|state|status|mode|event|anomaly|fault|subject|id)"
    r"(e?s)?(?![a-z])",
    re.IGNORECASE,
)
# A column of integers is categorical if at most this fraction of its rows differ from the previous row.
_MAX_LABEL_CHANGE_FRACTION = 1 / 3
# So is a column of integers from 0 to this value.
_MAX_CLASS_INDEX = 15


@dataclass(frozen=True)
class _Grid:
    """The output rows of a resampled log, except those in gaps.

    Attributes:
        timeline: The times of the input rows.
        sample_rate: The output rate in Hz.
        max_gap: The longest interval in seconds that is interpolated.
        rows: The index of each output row. Row `i` is `i / sample_rate` seconds after the first input row.
        positions: The fractional input row of each output row.
    """

    timeline: Timeline
    sample_rate: float
    max_gap: float
    rows: np.ndarray
    positions: np.ndarray

    @cached_property
    def nearest_rows(self) -> np.ndarray:
        """The nearest input row of each output row. A tie selects the earlier row."""
        return np.ceil(self.positions - 0.5 - _TIME_TOLERANCE).astype(int)


def resample_log(
    origin: str,
    frame: pd.DataFrame,
    timeline: Timeline,
    time_names: Mapping[str, str],
    sample_rate: float,
    max_gap_seconds: float | None,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Resample a log, so that the row with index `i` is `i / sample_rate` seconds after its start.

    Args:
        origin: The description of the log in messages.
        frame: The columns to resample.
        timeline: The time of each row of `frame`.
        time_names: For each time column of `frame`, its name in the table of `timeline`.
        sample_rate: The output rate in Hz.
        max_gap_seconds: The longest interval to interpolate. The rows in a longer one are omitted. If None,
            the rows in a long gap are NaN.

    Returns:
        The resampled log, and the positions of its rows that follow omitted rows.

    Raises:
        ValueError: If the time decreases, or the result would exceed `MAX_RESAMPLED_VALUES`.

    Warns:
        DataWarning: If a piece, a run of one label, or every value of a column lies between output rows.
    """
    if (np.diff(timeline.times) < 0).any():
        raise ValueError(
            f"Cannot resample {origin}: column {timeline.column.name!r} decreases. Sort the rows."
        )
    max_gap = max_gap_seconds or max(timeline.default_max_gap, 1 / sample_rate)
    grid, gap_rows = _make_grid(origin, timeline, sample_rate, max_gap, frame.shape[1], not max_gap_seconds)
    columns = _resample_columns(origin, frame, grid, time_names)
    resampled = pd.DataFrame(columns, grid.rows, copy=False)
    if not max_gap_seconds:
        resampled = resampled.reindex(pd.RangeIndex(grid.rows[-1] + 1))
        gap_rows = gap_rows[:0]
    for name, source_name in time_names.items():
        if source_name in (timeline.column.name, timeline.time_of_day_name):
            seconds = timeline.start + resampled.index.to_numpy() / sample_rate
            resampled[name] = _format_times(seconds, timeline, source_name, frame[name])
    resampled.attrs = {SAMPLE_RATE_KEY: sample_rate, RESAMPLED_LOG_KEY: True}
    return resampled, gap_rows


def _make_grid(
    origin: str, timeline: Timeline, sample_rate: float, max_gap: float, column_count: int, fill_gaps: bool
) -> tuple[_Grid, np.ndarray]:
    """Return the output rows outside of gaps, and the positions among them that follow a gap."""
    times = timeline.times
    gap_rows = timeline.find_gap_rows(max_gap)
    starts, ends = np.append(0, gap_rows), np.append(gap_rows, len(times)) - 1
    tolerance = _TIME_TOLERANCE * min(timeline.typical_interval * sample_rate, 1)
    first_rows = np.ceil(times[starts] * sample_rate - tolerance)
    last_rows = np.floor(times[ends] * sample_rate + tolerance)
    row_count = last_rows[-1] + 1 if fill_gaps else (last_rows - first_rows + 1).sum()
    if row_count > max(MAX_RESAMPLED_VALUES // max(column_count, 4), len(times)):
        raise ValueError(
            f"Resampling {origin}, which spans {times[-1]:,.0f} s, to sample_rate={sample_rate:g} would "
            f"produce {row_count:,.0f} rows of {column_count} columns, which exceeds the limit. Check that "
            "`sample_rate` is in Hz, and pass `max_gap_seconds` to omit long gaps."
        )
    counts = (last_rows - first_rows + 1).astype(int)
    if not counts.all():
        issue_warning(
            f"In {origin}, {np.count_nonzero(counts == 0):,} of {len(counts):,} pieces between gaps were "
            f"dropped, because they lie between two rows at sample_rate={sample_rate:g}."
        )
    offsets = np.cumsum(counts) - counts
    rows = np.arange(counts.sum()) + np.repeat(first_rows.astype(int) - offsets, counts)
    positions = np.interp(rows / sample_rate, times, np.arange(len(times)))
    positions = np.where(
        np.abs(positions - np.rint(positions)) < _TIME_TOLERANCE, np.rint(positions), positions
    )
    positions = np.clip(positions, np.repeat(starts, counts), np.repeat(ends, counts))
    return _Grid(timeline, sample_rate, max_gap, rows, positions), offsets[counts > 0][1:]


def _resample_columns(
    origin: str, frame: pd.DataFrame, grid: _Grid, time_names: Collection[str]
) -> dict[str, object]:
    """Return the values of each column of `frame` at the rows of `grid`."""
    columns: dict[str, object] = {}
    signal_names = []
    for name, cells in frame.items():
        if cells.dtype.kind in "iuf" and name in time_names:
            columns[name] = _interpolate_values(_to_finite_or_nan(frame[[name]]), grid.positions)[:, 0]
        elif name in time_names or _is_categorical(str(name), cells):
            columns[name] = cells.array.take(grid.nearest_rows)
            if name not in time_names:
                _warn_about_dropped_labels(origin, cells, grid)
        else:
            signal_names.append(name)
    if signal_names:
        values = _to_finite_or_nan(frame[signal_names])
        signals = _resample_signals(values, grid)
        columns |= dict(zip(signal_names, signals.T, strict=True))
        for index in np.flatnonzero(np.isnan(signals).all(0) & ~np.isnan(values).all(0)):
            issue_warning(
                f"In {origin}, column {signal_names[index]!r} is NaN after resampling, because every row is "
                "next to one of its missing values. Fill them in the file, or omit it from `columns`."
            )
    return {name: columns[name] for name in frame.columns}


def _to_finite_or_nan(frame: pd.DataFrame) -> np.ndarray:
    """Return `frame` as a float64 array, with NaN in place of infinity."""
    values = frame.to_numpy("float64")
    return np.where(np.isfinite(values), values, np.nan)


def _is_categorical(name: str, cells: pd.Series) -> bool:
    """Return whether the column `name` contains labels or states, between which there are no values."""
    if cells.dtype.kind not in "iuf":
        return True
    values = cells.to_numpy("float64")
    values = values[~np.isnan(values)]
    if (values != np.rint(values)).any():
        return False
    change_count = np.count_nonzero(values[1:] != values[:-1])
    return bool(
        _LABEL_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
        or change_count <= _MAX_LABEL_CHANGE_FRACTION * len(values)
        # In a very short log, small integers can also be a ramp.
        or (values.min() >= 0 and values.max() <= np.clip(len(values) // 4, 1, _MAX_CLASS_INDEX))
    )


def _warn_about_dropped_labels(origin: str, cells: pd.Series, grid: _Grid) -> None:
    """Emit a `DataWarning` if `grid` skips a short event in the label column `cells`."""
    codes = pd.factorize(cells)[0]
    is_run_start = np.diff(codes, prepend=-2) != 0
    is_dropped = codes[is_run_start] >= 0
    is_dropped[(np.cumsum(is_run_start) - 1)[grid.nearest_rows]] = False
    if is_dropped.any():
        issue_warning(
            f"In {origin}, {is_dropped.sum():,} of {len(is_dropped):,} runs of equal values in the label "
            f"column {cells.name!r} were dropped, because they lie between two rows at "
            f"sample_rate={grid.sample_rate:g}. Use a higher rate, or omit the column from `columns`."
        )


def _interpolate_values(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate `values` linearly at the fractional rows `positions`. A NaN neighbour gives NaN."""
    previous, following = values[np.floor(positions).astype(int)], values[np.ceil(positions).astype(int)]
    return previous + (positions % 1)[:, None] * (following - previous)


def _resample_signals(values: np.ndarray, grid: _Grid) -> np.ndarray:
    """Return `values`, of shape `(rows, signals)`, at the rows of `grid`, with NaN at missing values."""
    outputs = _interpolate_values(values, grid.positions)
    times = grid.timeline.times
    if grid.timeline.typical_interval * grid.sample_rate * _MAX_UNFILTERED_RATIO >= 1:
        return outputs
    is_missing = np.isnan(values)
    is_output_missing = np.isnan(outputs)
    has_missing = is_missing.any(0)
    # Complete signals are filtered in one call. Each other signal has its own gaps.
    for indices in [np.flatnonzero(~has_missing), *np.flatnonzero(has_missing)[:, None]]:
        if not len(indices):
            continue
        is_valid = ~is_missing[:, indices[0]]
        _filter_segments(times[is_valid], values[:, indices][is_valid], grid, outputs, indices)
        # A missing value between two output rows makes the nearer one NaN.
        missing_rows = np.rint(times[~is_valid] * grid.sample_rate)
        is_output_missing[:, indices[0]] |= np.isin(grid.rows, missing_rows)
    outputs[is_output_missing] = np.nan
    return outputs


def _filter_segments(
    times: np.ndarray, values: np.ndarray, grid: _Grid, outputs: np.ndarray, indices: np.ndarray
) -> None:
    """Write the decimated `values` to the columns `indices` of `outputs`, separately between gaps."""
    if not len(times):
        return
    interval = grid.timeline.typical_interval
    tolerance = _TIME_TOLERANCE * interval
    output_times = grid.rows / grid.sample_rate
    gap_rows = 1 + np.flatnonzero(np.diff(times) > grid.max_gap + tolerance)
    starts, stops = np.append(0, gap_rows), np.append(gap_rows, len(times))
    output_starts = np.searchsorted(output_times, times[starts] - tolerance)
    output_stops = np.searchsorted(output_times, times[stops - 1] + tolerance)
    for segment in np.flatnonzero(output_stops > output_starts):
        rows = slice(starts[segment], stops[segment])
        output_rows = slice(output_starts[segment], output_stops[segment])
        outputs[output_rows, indices] = decimate_signals(
            times[rows], values[rows], interval, output_times[output_rows], grid.sample_rate
        )


def _format_times(seconds: np.ndarray, timeline: Timeline, name: str, cells: pd.Series) -> np.ndarray:
    """Return `seconds` in the representation of the time column `name`, whose input values are `cells`."""
    is_time_of_day = name == timeline.time_of_day_name
    if not is_time_of_day and timeline.column.time_format is TimeFormat.NUMBER and not timeline.has_dates:
        numbers = seconds / (timeline.unit or 1)
        is_integer = cells.dtype.kind in "iu" and np.allclose(
            numbers, np.rint(numbers), rtol=1e-15, atol=1e-6
        )
        return np.rint(numbers).astype("int64") if is_integer else numbers
    timestamps = np.rint(seconds * 1e6).astype("int64").view("datetime64[us]")
    if is_time_of_day and cells.dtype.kind in "iuf" and cells.max() <= 24:
        hours = seconds.round(3) % SECONDS_PER_DAY / SECONDS_PER_HOUR
        return hours if (hours % 1).any() else hours.astype("int64")
    if is_time_of_day or timeline.column.time_format is TimeFormat.CLOCK:
        return np.strings.slice(np.datetime_as_string(timestamps), len("1970-01-01T"), None)
    return timestamps
