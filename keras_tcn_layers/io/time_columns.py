"""Time columns: detection, chronological order and sample rate."""

import re
import warnings
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pandas as pd

from keras_tcn_layers.types import SECONDS_PER_HOUR

SECONDS_PER_DAY = 86_400
_SECONDS_PER_UNIT = {
    "s|secs?|seconds": 1.0,
    "ms|msecs?|millis|milliseconds": 1e-3,
    "[uµμ]s|usecs?|micros|microseconds": 1e-6,
    "ns|nanos|nanoseconds": 1e-9,
    "mins?|minutes": 60.0,
    "h|hrs?|hours": float(SECONDS_PER_HOUR),
    "days": float(SECONDS_PER_DAY),
}
_UNIT_SUFFIX = rf"([ _(\[]*({'|'.join(_SECONDS_PER_UNIT)}|utc|unix|epoch|local)[)\]]?)?"
_TIME_NAME = re.compile(
    r"(time[ _]?stamp|date[ _]?time|(elapsed[ _])?time|date|((time|seconds)[ _])?elapsed|uptime|millis|micros"
    rf"|epoch|seconds){_UNIT_SUFFIX}",
    re.IGNORECASE,
)
# These can also name a measurement, such as a temperature.
_AMBIGUOUS_NAME = re.compile(rf"(t|ts|ms|secs?)(?![a-z]){_UNIT_SUFFIX}")
_EPOCH_NAME = re.compile(r"[ _]at$|[a-z]At$|(?i:time|stamp)")
# July 1998. Smaller numbers are not treated as Unix timestamps.
MIN_EPOCH_SECONDS = 9e8
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_MONTH_DATE = re.compile(
    rf"([a-z]{{3,9}},? )?(\d+[-/ ]{_MONTH}|{_MONTH}[-/ ]+\d+)[-/, ]+\d\d[-+:. \da-z]*", re.IGNORECASE
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T\d{4}")
_TIMESTAMP = re.compile(
    r"^(?:(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4})(?:[ T,_-]+|$))?"
    r"(?:(?P<hour>\d\d?):(?P<minute>\d\d?(?:[.,]\d+)?)(?::(?P<second>\d\d?(?:[.,]\d+)?))?"
    r"\s*(?:(?P<meridiem>[AaPp])\.?[Mm]\.?)?\s*(?:[A-Z]{1,4})?(?:[-+]\d\d:?\d\d)?)?$"
)
_DATE_FORMATS = ("%Y-%m-%d", "%m-%d-%Y", "%d-%m-%Y", "%m-%d-%y", "%d-%m-%y", "%y-%m-%d")
# A logger's clock or delay loop commonly deviates from its nominal rate by several percent.
_RATE_TOLERANCE = 0.1


class TimeFormat(Enum):
    """The representation of a time column: numbers, times of day, dates, or dates with times."""

    NUMBER = auto()
    CLOCK = auto()
    DATE = auto()
    DATETIME = auto()


@dataclass(frozen=True)
class TimeColumn:
    """A column of times.

    Attributes:
        name: The column name.
        cells: The original values, including missing ones.
        time_format: The representation of the values.
        rows: The indices of the rows that contain a time.
        interpretations: The times in `rows`, for each order of day, month and year that parses. They are
            in seconds, unless `time_format` is `NUMBER`.
        is_primary: Whether the name or position identifies the column as the time axis.
    """

    name: str
    cells: pd.Series
    time_format: TimeFormat
    rows: np.ndarray
    interpretations: list[np.ndarray]
    is_primary: bool

    @property
    def is_date(self) -> bool:
        """Whether the column contains dates without times, including numbers such as 20240105."""
        is_date_number = self.time_format is TimeFormat.NUMBER and self.name.casefold() == "date"
        return is_date_number or self.time_format is TimeFormat.DATE

    @cached_property
    def intervals(self) -> np.ndarray:
        """The differences between consecutive times, in the interpretation that varies least."""
        return min(map(np.diff, self.interpretations), key=lambda intervals: np.abs(intervals).sum())


def is_time_name(name: str) -> bool:
    """Return whether the column `name` unambiguously denotes time, as "timestamp" or "Time (ms)" does."""
    return bool(_TIME_NAME.fullmatch(name))


def is_timestamp(cell: str) -> bool:
    """Return whether `cell` is a date, a time of day, or both."""
    return bool(cell and (_TIMESTAMP.match(cell) or _ISO_DATE.match(cell) or is_named_month_date(cell)))


def is_named_month_date(cell: str) -> bool:
    """Return whether `cell` is a date such as "5 Jan 2024" or "Fri Jan 5 12:00:00 2024"."""
    return bool(_NAMED_MONTH_DATE.fullmatch(cell))


def suggests_time(name: str, is_first: bool) -> bool:
    """Return whether a column's `name` can denote time. `is_first` is whether it is the first column."""
    return bool(
        is_time_name(name) or _EPOCH_NAME.search(name) or (is_first and _AMBIGUOUS_NAME.fullmatch(name))
    )


def is_time_candidate(name: str, cells: pd.Series, is_first: bool) -> bool:
    """Return whether the `name` or first value of a column justifies parsing all its `cells` as times."""
    return suggests_time(name, is_first) or (
        not pd.api.types.is_numeric_dtype(cells) and is_timestamp(_get_first_value(cells))
    )


def parse_time_column(name: str, cells: pd.Series, is_first: bool) -> TimeColumn | None:
    """Parse a column as times.

    Args:
        name: The column name.
        cells: The values: numbers, text, datetimes or timedeltas.
        is_first: Whether it is the first column of its table.

    Returns:
        The parsed column, or None if it does not contain times.
    """
    numbers = cells.to_numpy("float64", na_value=np.nan) if pd.api.types.is_numeric_dtype(cells) else None
    rows = np.flatnonzero(cells.notna() if numbers is None else np.isfinite(numbers))
    if len(rows) < 2:
        return None
    if numbers is not None:
        times = numbers[rows]
        intervals = np.diff(times)
        is_monotonic = max(np.mean(intervals > 0), np.mean(intervals < 0)) >= 0.75
        if is_time_name(name) or (is_first and is_monotonic and _AMBIGUOUS_NAME.fullmatch(name)):
            return TimeColumn(name, cells, TimeFormat.NUMBER, rows, [times], is_primary=True)
        if _EPOCH_NAME.search(name) and times.min() >= MIN_EPOCH_SECONDS:
            return TimeColumn(name, cells, TimeFormat.NUMBER, rows, [times], is_primary=False)
        return None
    time_format, interpretations = _parse_seconds(cells.iloc[rows])
    is_parsed = max((~np.isnan(times) for times in interpretations), key=np.sum, default=np.zeros(0, bool))
    if is_parsed.sum() < max(2, len(rows) / 2):
        return None
    interpretations = [times[is_parsed] for times in interpretations if not np.isnan(times[is_parsed]).any()]
    is_primary = is_first or is_time_name(name)
    return TimeColumn(name, cells, time_format, rows[is_parsed], interpretations, is_primary)


def select_time_axes(columns: list[TimeColumn]) -> list[TimeColumn]:
    """Return the `columns` that order the rows, excluding data such as a due date or a countdown."""
    primary = [column for column in columns if column.is_primary]
    if any(np.median(column.intervals) > 0 for column in primary):
        return primary
    has_date = any(column.time_format is TimeFormat.DATE for column in columns)
    secondary = [
        column
        for column in columns
        if not column.is_primary
        and (has_date or column.time_format is not TimeFormat.CLOCK)
        and _is_mostly_monotonic(column.intervals)
    ]
    # A newest-first log reverses all of its time columns.
    ascending = [column for column in secondary if np.median(column.intervals) > 0]
    return primary + (ascending or secondary)


def find_backward_row(column: TimeColumn, axes: list[TimeColumn]) -> int | None:
    """Find the first row that violates chronological order.

    Args:
        column: The time column to check.
        axes: All time axes of the table. A time of day can decrease where a date column changes.

    Returns:
        The index of the first row by which every interpretation of `column` has decreased, or None if
        some interpretation never decreases.
    """
    is_same_date = np.ones(len(column.rows) - 1, bool)
    for other in axes:
        if other is not column and other.is_date and not column.is_date:
            dates = pd.factorize(other.cells)[0][column.rows]
            is_same_date &= dates[1:] == dates[:-1]
    first_indices = []
    for intervals in map(np.diff, column.interpretations):
        is_backward = intervals < 0
        if column.time_format is not TimeFormat.DATETIME:
            is_backward &= is_same_date
        if column.time_format is TimeFormat.CLOCK:
            is_backward &= intervals > -SECONDS_PER_DAY / 2  # A larger decrease is midnight.
        if column.time_format is not TimeFormat.NUMBER:
            is_backward &= ~is_daylight_saving_end(intervals)
        if not is_backward.any():
            return None
        first_indices.append(is_backward.argmax())
    return int(column.rows[1 + max(first_indices)])


def is_daylight_saving_end(intervals: np.ndarray) -> np.ndarray:
    """Return whether each of `intervals` is an hour shorter than their median, as when clocks go back."""
    median = np.median(intervals)
    return (np.abs(intervals + SECONDS_PER_HOUR - median) <= max(median / 2, 1)) & (median >= 0)


def describe_rate_mismatch(axes: list[TimeColumn], sample_rate: float) -> str | None:
    """Return a description of the rate of `axes`, or None if any of them agrees with `sample_rate`."""
    columns = [column for column in axes if not column.is_date]
    columns = columns or [column for column in axes if column.time_format is not TimeFormat.NUMBER]
    descriptions = [_describe_column_rate(column, sample_rate) for column in columns]
    return descriptions[0] if descriptions and all(descriptions) else None


def _describe_column_rate(column: TimeColumn, sample_rate: float) -> str | None:
    """Return a description of the rate of `column`, or None if it is unknown or matches `sample_rate`."""
    intervals = column.intervals
    if column.time_format is TimeFormat.CLOCK:
        intervals = intervals % SECONDS_PER_DAY
    if not (intervals > 0).any():
        return None
    median = float(np.median(intervals / np.diff(column.rows)))
    # Coarse or batched timestamps show the rate only over many rows.
    lag = max(len(intervals) // 8, 1)
    times = np.concatenate([[0], np.cumsum(intervals)])
    mean = float(np.median((times[lag:] - times[:-lag]) / (column.rows[lag:] - column.rows[:-lag])))
    uncertainty = intervals[intervals > 0].min() / lag if (intervals == 0).any() else 0.0

    scales = get_unit_scales(column)
    is_unitless = column.time_format is TimeFormat.NUMBER and len(scales) > 1
    if is_unitless and median == 1:  # A row index.
        return None
    for expected in (1 / (sample_rate * scale) for scale in scales):
        if min(abs(median - expected), abs(mean - expected) - uncertainty) <= _RATE_TOLERANCE * expected:
            return None
    interval = mean if uncertainty and mean > 0 else (median or float(intervals.mean()))
    rate = min((1 / (interval * scale) for scale in scales), key=lambda rate: abs(np.log(rate / sample_rate)))
    if is_unitless:
        return (
            f"column {column.name!r} has no unit and a median interval of {interval:.4g}, which is "
            f"{rate:.4g} Hz in the closest of s, ms, µs and ns"
        )
    return f"column {column.name!r} has a sample rate of {rate:.4g} Hz"


def get_unit_scales(column: TimeColumn) -> list[float]:
    """Return the duration in seconds of one unit of `column`, for each unit that it can have."""
    if column.time_format is TimeFormat.NUMBER:
        for word in reversed(re.findall(r"[A-Z]?[a-zµμ]+|[A-Z]+", column.name)):
            for pattern, scale in _SECONDS_PER_UNIT.items():
                if re.fullmatch(pattern, word, re.IGNORECASE):
                    return [scale]
        return [1.0, 1e-3, 1e-6, 1e-9]
    if column.time_format is TimeFormat.CLOCK and _get_first_value(column.cells).count(":") == 1:
        return [1.0, 1 / 60]  # "12:30" is hours and minutes, or minutes and seconds.
    return [1.0]


def _get_first_value(cells: pd.Series) -> str:
    """Return the first non-missing value of `cells` as a string."""
    return str(cells.iloc[cells.notna().argmax()]).strip() if len(cells) else ""


def _is_mostly_monotonic(intervals: np.ndarray) -> bool:
    """Return whether at least three quarters of the nonzero `intervals` have the same sign."""
    return abs(np.sign(intervals).sum()) >= np.count_nonzero(intervals) / 2


def _parse_seconds(values: pd.Series) -> tuple[TimeFormat, list[np.ndarray]]:
    """Return the format of `values` and their seconds in each date format, with NaN where parsing fails."""
    if pd.api.types.is_timedelta64_dtype(values):
        return TimeFormat.DATETIME, [values.dt.total_seconds().to_numpy()]
    if pd.api.types.is_datetime64_any_dtype(values):
        interpretations = [convert_to_seconds(values, None)]
    else:
        text = values.astype(str).str.strip()
        first_value = text.iloc[0]
        if not is_timestamp(first_value):
            return TimeFormat.DATETIME, []
        if _ISO_DATE.match(first_value) and not np.isnan(convert_to_seconds(text.head(1), "ISO8601")[0]):
            interpretations = [convert_to_seconds(text, "ISO8601")]
        elif not _TIMESTAMP.match(first_value):  # A month name or ISO date has an unambiguous order.
            with warnings.catch_warnings(action="ignore"):
                date_format = pd.tseries.api.guess_datetime_format(first_value) or "mixed"
            seconds = convert_to_seconds(text, date_format)
            # Parsing each value separately is slow, so it is only for those in another format.
            is_unparsed = np.isnan(seconds)
            seconds[is_unparsed] = convert_to_seconds(text[is_unparsed], "mixed")
            interpretations = [seconds]
        else:
            fields = text.str.extract(_TIMESTAMP)
            clock = _compute_clock_seconds(fields)
            if fields["date"].isna().all():
                return TimeFormat.CLOCK, [clock]
            codes, dates = pd.factorize(fields["date"].fillna(""))
            dates = pd.Series(dates).str.replace(r"[/.]", "-", regex=True)
            interpretations = [
                convert_to_seconds(dates, date_format)[codes] + np.nan_to_num(clock)
                for date_format in _DATE_FORMATS
            ]
    has_clock = any((seconds % SECONDS_PER_DAY > 0).any() for seconds in interpretations)
    return TimeFormat.DATETIME if has_clock else TimeFormat.DATE, interpretations


def convert_to_seconds(values: pd.Series, date_format: str | None) -> np.ndarray:
    """Return `values` as Unix seconds, with NaN where they do not match `date_format`."""
    with warnings.catch_warnings(action="ignore"):
        dates = pd.to_datetime(values, errors="coerce", format=date_format, utc=True)
    return (dates - pd.Timestamp("1970-01-01", tz="UTC")).dt.total_seconds().to_numpy(copy=True)


def _compute_clock_seconds(fields: pd.DataFrame) -> np.ndarray:
    """Return the seconds since midnight for `fields`, the groups that `_TIMESTAMP` extracts."""
    hour, minute, second = (
        fields[name].str.replace(",", ".").astype("float64").to_numpy()
        for name in ("hour", "minute", "second")
    )
    is_pm = fields["meridiem"].isin(["P", "p"]).to_numpy()
    hour = np.where(fields["meridiem"].notna(), hour % 12 + 12 * is_pm, hour)
    return hour * SECONDS_PER_HOUR + minute * 60 + np.nan_to_num(second)
