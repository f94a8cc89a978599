"""The time of each row of a table, combined from its time columns."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from keras_tcn_layers.io.table import Table
from keras_tcn_layers.io.time_columns import (
    MIN_EPOCH_SECONDS,
    SECONDS_PER_DAY,
    TimeColumn,
    TimeFormat,
    convert_to_seconds,
    get_unit_scales,
    is_daylight_saving_end,
)
from keras_tcn_layers.types import SECONDS_PER_HOUR

# An interval is a long gap if it exceeds the typical interval by this factor.
GAP_FACTOR = 5
# A serial or Bluetooth link delivers rows in bursts. A delay that recurs in most blocks of this many rows,
# and is at most this long, is transport latency instead of a gap.
_BURST_BLOCK_ROWS = 32
_MAX_BURST_SECONDS = 0.25
_HOUR_NAME = re.compile(r"hrs?|hours?|hour[ _]?of[ _]?day", re.IGNORECASE)
# The range of Unix timestamps in seconds ends before that of timestamps in milliseconds starts.
_MAX_EPOCH_SECONDS = 1e11
# Spreadsheets store the years 1995 to 2064 as these numbers of days.
_SERIAL_DATES = range(35_000, 60_000)
# For a column without a unit, upsampling by more than these factors suggests that it is not in seconds. The
# first applies to intervals of up to 1, and the second to longer ones, which are typical of milliseconds.
_MAX_UPSAMPLING_FACTORS = (16, 4)


@dataclass(frozen=True)
class Timeline:
    """The time of each row of a table.

    Attributes:
        column: The column with the times or, if they are split over two columns, with the dates.
        start: The time of the first row in seconds: since 1970 for dates, or since midnight for clock times.
        times: The seconds from the first row to each row. Rows with equal timestamps have distinct times.
        unit: The duration in seconds of one unit of `column`, or None if seconds are only assumed.
        time_of_day_name: The name of the column with the time of day, if `column` contains only dates.
    """

    column: TimeColumn
    start: float
    times: np.ndarray
    unit: float | None = 1.0
    time_of_day_name: str | None = None

    @property
    def has_dates(self) -> bool:
        """Whether `column` contains dates without times."""
        return bool(_get_date_seconds(self.column))

    @cached_property
    def typical_interval(self) -> float:
        """The median interval in seconds, refined by averaging out the rounding of the timestamps."""
        intervals = np.diff(self.times)
        median = np.quantile(intervals[intervals > 0], 0.5, method="lower")
        return float(intervals[np.abs(intervals - median) < median / 2].mean())

    @cached_property
    def default_max_gap(self) -> float:
        """The longest interval in seconds that is not a gap, unless the user sets `max_gap_seconds`."""
        intervals = np.diff(self.times)
        blocks = intervals[: len(intervals) - len(intervals) % _BURST_BLOCK_ROWS].reshape(
            -1, _BURST_BLOCK_ROWS
        )
        burst_delay = float(np.median(blocks.max(1))) if len(blocks) >= 4 else 0.0
        return max(
            GAP_FACTOR * self.typical_interval, 2 * burst_delay if burst_delay <= _MAX_BURST_SECONDS else 0
        )

    def find_gap_rows(self, max_gap_seconds: float | None = None) -> np.ndarray:
        """Return the index of each row that is earlier than the previous row, or too long after it.

        Args:
            max_gap_seconds: The longest interval that is not a gap. Defaults to `default_max_gap`.
        """
        intervals = np.diff(self.times)
        # The tolerance absorbs the floating-point error of an interval that equals the limit.
        limit = (max_gap_seconds or self.default_max_gap) + 1e-3 * self.typical_interval
        return 1 + np.flatnonzero((intervals > limit) | (intervals < 0))

    def check_unit(self, origin: str, sample_rate: float | None, max_gap_seconds: float | None) -> None:
        """Check that the intervals are plausible for the arguments of `read_recordings`.

        Args:
            origin: The description of the table in error messages.
            sample_rate: The requested rate in Hz, if any.
            max_gap_seconds: The requested gap limit, if any.

        Raises:
            ValueError: If a column without a unit is unlikely to be in seconds, or if `max_gap_seconds` is
                shorter than the typical interval.
        """
        name = self.column.name
        interval = self.typical_interval
        is_limit_too_short = max_gap_seconds is not None and max_gap_seconds < 0.999 * interval
        if self.unit is None and not MIN_EPOCH_SECONDS <= self.start < _MAX_EPOCH_SECONDS:
            is_rate_too_high = interval * (sample_rate or 0) > _MAX_UPSAMPLING_FACTORS[interval > 1.001]
            rows_per_hour = 1 / (24 * interval)
            is_serial_date = (
                int(self.start) in _SERIAL_DATES
                and abs(rows_per_hour - round(rows_per_hour)) < 2e-3 * rows_per_hour
            )
            if is_limit_too_short or is_rate_too_high or is_serial_date or self.start >= _MAX_EPOCH_SECONDS:
                raise ValueError(
                    f"In {origin}, column {name!r} has no unit, and is implausible as seconds: it starts at "
                    f"{self.start:g} and has a median interval of {interval:.4g}. Received: "
                    f"sample_rate={sample_rate}, max_gap_seconds={max_gap_seconds}. Name its unit in the "
                    f"header or in `columns`, as in '{name} (ms)', '{name} (s)' or '{name} (days)'."
                )
        if is_limit_too_short:
            raise ValueError(
                f"`max_gap_seconds` must be at least the median interval of column {name!r} in {origin}, "
                f"which is {interval:.4g} s. Received: max_gap_seconds={max_gap_seconds:g}."
            )


def compute_timeline(table: Table) -> Timeline | None:
    """Return the time of each row of `table`, or None if it has no time column that advances."""
    axes = [axis for axis in table.time_axes if (axis.intervals > 0).any() or axis.is_date]
    if not axes:
        return None
    row_count = len(table.cells)
    date_column = next((axis for axis in axes if _get_date_seconds(axis)), None)
    # Of several time columns, the one with the finest resolution is used.
    column = max(
        axes,
        key=lambda axis: (
            axis is not date_column,
            np.count_nonzero(axis.intervals),
            len(get_unit_scales(axis)) == 1,
        ),
    )
    unit = _get_unit(column)
    time_of_day_name = None
    if date_column is None or (column is not date_column and not _is_time_of_day(column, date_column)):
        rows = column.rows
        candidates = [times * (unit or 1) for times in column.interpretations]
    else:
        rows = date_column.rows
        candidates = _get_date_seconds(date_column)
        if column is date_column:
            time_of_day_name, seconds = _find_hour_column(table, date_column, candidates[0])
        else:
            rows, date_indices, time_indices = np.intersect1d(rows, column.rows, return_indices=True)
            candidates = [dates[date_indices] for dates in candidates]
            time_of_day_name, seconds = column.name, _compute_time_of_day(column)[time_indices]
        candidates = [dates + seconds for dates in candidates]
        column, unit = date_column, 1.0
    times = _unwrap_times(min(candidates, key=_score_date_order), column.time_format)
    if not (np.diff(times) > 0).any():
        return None
    row_times = _fill_missing_times(_interpolate_equal_times(times - times[0]), rows, row_count)
    return Timeline(column, float(times[0] + row_times[0]), row_times - row_times[0], unit, time_of_day_name)


def _get_unit(column: TimeColumn) -> float | None:
    """Return the duration in seconds of one unit of `column`, or None if it is a number without a unit."""
    scales = get_unit_scales(column)
    if len(scales) == 1:
        return scales[0]
    if column.time_format is TimeFormat.NUMBER:
        return None
    # "12:30" is hours and minutes, but "12:30.5" and "42:30" are minutes and seconds.
    times = column.interpretations[0]
    return 1 / 60 if (times % 60).any() or times.max() > SECONDS_PER_DAY else 1.0


def _get_date_seconds(column: TimeColumn) -> list[np.ndarray]:
    """Return the interpretations of `column` as Unix seconds, or an empty list if it is not a date column."""
    if column.time_format is TimeFormat.DATE:
        return column.interpretations
    if not column.is_date or not 1e7 <= column.interpretations[0][0] < 1e8:
        return []
    seconds = convert_to_seconds(pd.Series(column.interpretations[0]).map("{:.0f}".format), "%Y%m%d")
    return [] if np.isnan(seconds).any() else [seconds]


def _is_time_of_day(column: TimeColumn, date_column: TimeColumn) -> bool:
    """Return whether `column` must be added to `date_column`, because it restarts each day."""
    if column.time_format is not TimeFormat.NUMBER:
        return column.time_format is TimeFormat.CLOCK
    is_clock_number = (
        date_column.time_format is TimeFormat.NUMBER and _decode_clock_numbers(column) is not None
    )
    return is_clock_number or bool((column.intervals < 0).any())


def _decode_clock_numbers(column: TimeColumn) -> np.ndarray | None:
    """Return the seconds since midnight if `column` has numbers of the form HHMM or HHMMSS, else None."""
    numbers = column.interpretations[0]
    if _get_unit(column) is not None or (numbers % 1).any():
        return None
    # Hours alone, as in 0 to 23, have neither minutes nor seconds.
    numbers = numbers * (10_000 if numbers.max() <= 24 else 100 if numbers.max() <= 2400 else 1)
    hours, minutes, seconds = numbers // 10_000, numbers // 100 % 100, numbers % 100
    is_valid = hours.max() <= 24 and max(minutes.max(), seconds.max()) < 60
    return hours * SECONDS_PER_HOUR + minutes * 60 + seconds if is_valid else None


def _compute_time_of_day(column: TimeColumn) -> np.ndarray:
    """Return the values of `column` as seconds since midnight."""
    seconds = _decode_clock_numbers(column)
    return column.interpretations[0] * (_get_unit(column) or 1) if seconds is None else seconds


def _find_hour_column(
    table: Table, date_column: TimeColumn, dates: np.ndarray
) -> tuple[str | None, np.ndarray]:
    """Return the name of the column with the hour of each of `dates` and its seconds, or None and zeros."""
    is_same_date = np.diff(dates) == 0
    for name, (_, cells) in zip(table.names, table.cells.items(), strict=True):
        if _HOUR_NAME.fullmatch(name) and cells.dtype.kind in "iuf" and is_same_date.any():
            hours = cells.to_numpy("float64", na_value=np.nan)[date_column.rows]
            # "hr" can also be a heart rate.
            if hours.min() >= 0 and hours.max() <= 24 and (np.diff(hours)[is_same_date] >= 0).all():
                return name, hours * SECONDS_PER_HOUR
    return None, np.zeros(len(dates))


def _score_date_order(times: np.ndarray) -> tuple[int, bool, float]:
    """Return a sort key for one order of day, month and year. The most regular `times` sort first."""
    intervals = np.diff(times)
    positive = intervals[intervals > 0]
    has_gap = len(positive) > 0 and positive.max() > GAP_FACTOR * np.median(positive)
    return int(np.count_nonzero(intervals < 0)), bool(has_gap), float(np.abs(intervals).sum())


def _unwrap_times(times: np.ndarray, time_format: TimeFormat) -> np.ndarray:
    """Return `times` without the decreases at midnight and at the end of daylight saving time."""
    intervals = np.diff(times)
    if time_format is TimeFormat.NUMBER or not (intervals < 0).any():
        return times
    corrections = SECONDS_PER_HOUR * ((intervals < 0) & is_daylight_saving_end(intervals))
    if time_format is TimeFormat.CLOCK:
        corrections += SECONDS_PER_DAY * (intervals <= -SECONDS_PER_DAY / 2)
    return times + np.concatenate([[0], np.cumsum(corrections)])


def _interpolate_equal_times(times: np.ndarray) -> np.ndarray:
    """Distribute each run of equal `times` over one tick of the clock.

    An incomplete run at the start, or after a gap, is aligned to the end of its tick:

    >>> _interpolate_equal_times(np.array([0.0, 1, 1, 2, 2, 3, 3, 9, 10, 10])).tolist()
    [0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 9.5, 10.0, 10.5]
    """
    starts = np.flatnonzero(np.diff(times, prepend=np.nan))
    if len(starts) == len(times):
        return times
    row_counts = np.diff(starts, append=len(times))
    durations = np.diff(times[starts], append=np.inf)
    tick = np.quantile(durations[durations > 0][:-1], 0.5, method="lower")
    is_last = (durations > 1.5 * tick) | (durations < 0)
    is_first = np.roll(is_last, 1)
    durations = np.where(is_last, tick, durations)
    is_interior = ~(is_first | is_last)
    full_count = np.median(row_counts[is_interior]) if is_interior.any() else row_counts.max()
    slot_counts = np.where(is_interior, row_counts, np.maximum(row_counts, full_count))
    first_slots = np.where(is_first & ~is_last, slot_counts - row_counts, 0)
    slots = np.arange(len(times)) + np.repeat(first_slots - starts, row_counts)
    return times + slots * np.repeat(durations / slot_counts, row_counts)


def _fill_missing_times(times: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return a time for each of `row_count` rows, from the `times` of `rows`.

    A row without a time follows the previous row by the typical interval, so that a gap remains one gap:

    >>> _fill_missing_times(np.array([1.0, 2, 3, 20]), np.array([1, 2, 3, 5]), 7).tolist()
    [0.0, 1.0, 2.0, 3.0, 4.0, 20.0, 21.0]
    """
    if len(rows) == row_count:
        return times
    intervals = np.diff(times) / np.diff(rows)
    typical_interval = np.median(intervals[intervals > 0])
    intervals = np.append(np.minimum(intervals, typical_interval), typical_interval)
    all_rows = np.arange(row_count)
    previous = np.maximum(np.searchsorted(rows, all_rows, "right") - 1, 0)
    return times[previous] + (all_rows - rows[previous]) * intervals[previous]
