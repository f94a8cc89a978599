"""Gaps in the time axis of a recording, which no window may span."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from keras_tcn_layers.io.table import Table
from keras_tcn_layers.io.timeline import GAP_FACTOR, Timeline, compute_timeline

# Keys in `DataFrame.attrs`. Their values must be JSON-serializable, because `to_parquet` stores them.
# The index labels of the rows that follow a gap. Unlike positions, labels remain valid in a slice.
GAP_ROWS_KEY = "gap_rows"
# The `max_gap_seconds` that the recording was read with.
MAX_GAP_KEY = "max_gap_seconds"


def find_gap_rows(recording: pd.DataFrame | Table) -> np.ndarray:
    """Find the long gaps in a recording.

    The times come from the time column or time index. Without one, the gaps are those that `read_recordings`
    found in the file, and the jumps in an integer index, where rows were removed or recordings concatenated.

    Args:
        recording: The recording, with one row per sample.

    Returns:
        The sorted positions of the rows that follow a gap.
    """
    return analyze_times(recording)[0]


def analyze_times(recording: pd.DataFrame | Table) -> tuple[np.ndarray, float | None]:
    """Return the result of `find_gap_rows`, and the rows per second if the times have a known unit."""
    table = wrap_in_table(recording)
    timeline = compute_timeline(table) or _compute_index_timeline(table.cells.index)
    sample_rate = 1 / timeline.typical_interval if timeline is not None and timeline.unit else None
    return _find_frame_gap_rows(table.cells, timeline), sample_rate


def _find_frame_gap_rows(frame: pd.DataFrame, timeline: Timeline | None) -> np.ndarray:
    """Return the positions of the rows of `frame` that follow a gap in `timeline`, or else in its index."""
    gap_rows = np.zeros(0, int)
    if timeline is not None:
        gap_rows = timeline.find_gap_rows(frame.attrs.get(MAX_GAP_KEY))
        # Dates alone do not show a gap within a day, which the file's other columns can have shown.
        has_repeated_dates = timeline.column.is_date and (timeline.column.intervals == 0).any()
        if timeline.time_of_day_name or not has_repeated_dates:
            return gap_rows
    if frame.index.dtype.kind in "iu" and len(frame) > 1:
        # A named index comes from `set_index`, so its labels are not the file's row numbers.
        gap_labels = frame.attrs.get(GAP_ROWS_KEY, ()) if frame.index.name is None else ()
        gap_rows = np.union1d(gap_rows, _find_index_gap_rows(frame.index, gap_labels))
    return gap_rows


def _compute_index_timeline(index: pd.Index) -> Timeline | None:
    """Return the times in an `index` of periods, text or numbers, or None if it does not contain times."""
    if index.nlevels > 1 or (index.dtype.kind in "iu" and index.name is None):
        return None
    cells = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    return compute_timeline(Table("the index", pd.DataFrame({index.name or "t": cells.array})))


def _find_index_gap_rows(index: pd.Index, gap_labels: tuple[int, ...]) -> np.ndarray:
    """Return the positions at which the integer `index` jumps, or passes one of `gap_labels`."""
    if isinstance(index, pd.RangeIndex) and not gap_labels:
        return np.zeros(0, int)
    labels = index.to_numpy("int64", na_value=0)
    steps = np.diff(labels)
    # The index of a sorted or shuffled frame does not describe time.
    if np.mean(steps > 0) < 0.9:
        return np.zeros(0, int)
    is_jump = (steps < 0) | (steps > GAP_FACTOR * np.median(steps))
    return 1 + np.flatnonzero(is_jump | (np.diff(np.searchsorted(gap_labels, labels, "right")) != 0))


def get_time_column_names(recording: pd.DataFrame | Table) -> list[Hashable]:
    """Return the labels of the time columns of `recording`."""
    table = wrap_in_table(recording)
    if isinstance(table.cells.index, pd.DatetimeIndex | pd.TimedeltaIndex):  # It would be the only time axis.
        table = wrap_in_table(table.cells.reset_index(drop=True))
    names = {axis.name for axis in table.time_axes}
    return [label for label, name in zip(table.cells.columns, table.names, strict=True) if name in names]


def wrap_in_table(recording: pd.DataFrame | Table) -> Table:
    """Return `recording` as a `Table`, which parses its times only once for all functions of this module."""
    return recording if isinstance(recording, Table) else Table("the DataFrame", recording)
