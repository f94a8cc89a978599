"""The table of one recording: column selection, numeric conversion, and checks of its time columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from keras_tcn_layers.io.audio import SAMPLE_RATE_KEY, check_audio_rate
from keras_tcn_layers.io.csv_numbers import (
    find_decimal_separators,
    is_ambiguous,
    is_missing,
    is_number,
    parse_number,
)
from keras_tcn_layers.io.time_columns import (
    TimeColumn,
    describe_rate_mismatch,
    find_backward_row,
    is_time_candidate,
    parse_time_column,
    select_time_axes,
    suggests_time,
)

# The key in `DataFrame.attrs` that distinguishes a resampled log from audio, which also has a sample rate.
RESAMPLED_LOG_KEY = "is_resampled_log"


@dataclass(frozen=True)
class Table:
    """One recording, from a log, an audio file or a DataFrame.

    Attributes:
        origin: The description of the recording in error messages, such as "'log.csv'".
        cells: The values, with one row per sample. Numeric columns can still be unparsed text.
        lines: For a log, the line number of each row, starting at 1.
        decimal_separators: For a log, the decimal separators in its first samples.
        delimiter: For a log, the character between fields.
        has_names: Whether the columns have names. Otherwise their labels are column indices.
    """

    origin: str
    cells: pd.DataFrame
    lines: np.ndarray | None = None
    decimal_separators: set[str] = field(default_factory=set)
    delimiter: str = ","
    has_names: bool = True

    @property
    def names(self) -> list[str]:
        """The column labels as strings, without surrounding whitespace."""
        return [str(name).strip() for name in self.cells.columns.tolist()]

    @property
    def is_audio(self) -> bool:
        """Whether the table was read from an audio file."""
        return SAMPLE_RATE_KEY in self.cells.attrs and RESAMPLED_LOG_KEY not in self.cells.attrs

    def to_mono(self) -> Table:
        """Return an audio table with one channel, the mean of all channels."""
        cells = self.cells.mean(axis=1, skipna=False).to_frame(self.names[0])
        cells.attrs = self.cells.attrs
        return replace(self, cells=cells)

    def describe_row(self, row: int) -> str:
        """Return the location of the row at index `row` for an error message, such as "line 7"."""
        return f"row {self.cells.index[row]}" if self.lines is None else f"line {self.lines[row]}"

    def select_columns(self, columns: Sequence[str]) -> Table:
        """Select and reorder columns.

        Args:
            columns: The column names. For a table without names, they are either column indices or one
                new name for each column.

        Returns:
            A table whose column labels are `columns`.

        Raises:
            ValueError: If a name matches no column or several, or if two names match the same column.
        """
        if self.has_names or set(columns) <= set(self.names):
            indices = [self.find_column(name) for name in columns]
            for name, index in zip(columns, indices, strict=True):
                first_name = columns[indices.index(index)]
                if name != first_name:
                    raise ValueError(
                        f"In {self.origin}, {first_name!r} and {name!r} both match column "
                        f"{self.names[index]!r}. Its columns are {self.names}."
                    )
            selection = self.cells.iloc[:, indices]
        elif len(columns) == len(self.names):
            selection = self.cells
        else:
            raise ValueError(
                f"{self.origin} has no header, and its {len(self.names)} columns cannot be matched to the "
                f"{len(columns)} names {list(columns)}. Add a header, or select columns by index, from "
                f"{self.names[0]} to {self.names[-1]}."
            )
        return replace(self, cells=selection.set_axis(list(columns), axis=1), has_names=True)

    def name_columns(self, columns: Sequence[str]) -> Table:
        """Return the whole table, with any missing names and units taken from the requested `columns`."""
        if not self.has_names:
            return self if set(columns) <= set(self.names) else self.select_columns(columns)
        names = self.names
        for requested_name in columns:
            index = self.find_column(requested_name)
            if len(_split_name(requested_name)) > len(_split_name(names[index])):
                names[index] = requested_name.strip()
        return self if names == self.names else replace(self, cells=self.cells.set_axis(names, axis=1))

    def to_dataframe(self) -> pd.DataFrame:
        """Parse the numeric columns.

        Returns:
            A DataFrame in which missing values are NaN, and text columns remain text.

        Raises:
            ValueError: If a column name is duplicated, a numeric column contains text or an ambiguous
                number, or the last row contains the column totals.
        """
        if self.is_audio:
            return self.cells
        names = self.names
        for name in names:
            if names.count(name) > 1:
                raise ValueError(
                    f"{self.origin} has {names.count(name)} columns named {name!r}. Rename them."
                )
        frame = self.cells.copy(deep=False)
        frame.attrs = {}
        for i, dtype in enumerate(self.cells.dtypes):
            if dtype.kind not in "iuf":
                frame.isetitem(i, self._convert_column(self.cells.columns[i]))
        self._check_no_totals(frame.select_dtypes("number").to_numpy("float64", na_value=np.nan))
        return frame

    def to_array(self, allow_missing: bool = False) -> np.ndarray:
        """Convert the table to an array of finite values.

        Args:
            allow_missing: Whether to return NaN for a missing value, instead of raising an error.

        Returns:
            An array of shape `(rows, columns)`: float32 for audio, otherwise float64.

        Raises:
            ValueError: If a value is not numeric, missing or infinite, or if `to_dataframe` fails.
        """
        frame = self.to_dataframe()
        for name, column in frame.items():
            if not pd.api.types.is_numeric_dtype(column):
                row = int(column.notna().argmax())
                raise self._make_cell_error(
                    name,
                    row,
                    f"contains {str(column.iloc[row])[:40]!r}, which is not a number. Pass only the names of "
                    "the features as `columns`",
                )
        values = frame.to_numpy("float32" if self.is_audio else "float64", na_value=np.nan)
        is_invalid = np.isinf(values) if allow_missing else ~np.isfinite(values)
        if is_invalid.any():
            row, column_index = np.argwhere(is_invalid)[0]
            problem = "is empty or NaN" if np.isnan(values[row, column_index]) else "is infinite"
            raise self._make_cell_error(
                self.names[column_index],
                row,
                f"{problem}. Fill in the missing samples, or split the recording there",
            )
        return values

    def check_order(self) -> None:
        """Raise a `ValueError` if the rows are not in chronological order."""
        for column in self.time_axes:
            row = find_backward_row(column, self.time_axes)
            if row is not None:
                raise self._make_cell_error(
                    column.name,
                    row,
                    f"goes back in time, to {column.cells.iloc[row]}. Sort the samples oldest first, or "
                    "split the file where a new recording starts",
                )

    def check_sample_rate(self, sample_rate: float | None) -> None:
        """Raise a `ValueError` if the time column or the audio header contradicts `sample_rate`."""
        if sample_rate is None:
            return
        check_audio_rate(self.origin, self.cells, sample_rate, "the model's input")
        mismatch = describe_rate_mismatch(self.time_axes, sample_rate)
        if mismatch:
            raise ValueError(
                f"In {self.origin}, {mismatch}. Received: sample_rate={sample_rate:g}. Correct "
                "`sample_rate`, resample with `read_recordings`, or name the unit, as in 'time (ms)'."
            )

    def check_same_units(self, columns: Sequence[str], seen_names: dict[str, tuple[str, str]]) -> None:
        """Check that the requested columns have the same units as in earlier tables.

        Args:
            columns: The requested column names.
            seen_names: For each of `columns`, the most specific header name so far and the origin of its
                table. It is updated in place.

        Raises:
            ValueError: If a column is missing, or its unit differs from that in `seen_names`.
        """
        if not self.has_names:
            return
        for requested_name in columns:
            name = self.names[self.find_column(requested_name)]
            seen_name, seen_origin = seen_names.setdefault(requested_name, (name, self.origin))
            if not _is_compatible_name(name, seen_name):
                raise ValueError(
                    f"Column {requested_name!r} is {name!r} in {self.origin}, but {seen_name!r} in "
                    f"{seen_origin}. Convert the recordings to one unit, with one spelling."
                )
            if len(_split_name(name)) > len(_split_name(seen_name)):
                seen_names[requested_name] = name, self.origin

    @cached_property
    def time_axes(self) -> list[TimeColumn]:
        """The time columns, or the time index, that determine the order of the rows."""
        if self.is_audio:
            return []
        index = self.cells.index
        if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
            candidates = [(str(index.name or "timestamp"), index.to_series(), True)]
        else:
            # Creating a Series is slow, so numeric columns are first filtered by name.
            candidates = [
                (name, self.cells.iloc[:, i], i == 0)
                for i, (name, dtype) in enumerate(zip(self.names, self.cells.dtypes, strict=True))
                if dtype.kind not in "biuf" or suggests_time(name, i == 0)
            ]
        columns = [
            parse_time_column(name, self._parse_column(cells), is_first)
            for name, cells, is_first in candidates
            if is_time_candidate(name, cells, is_first)
        ]
        return select_time_axes([column for column in columns if column is not None])

    def find_column(self, name: str) -> int:
        """Return the index of the column that matches `name`.

        An exact match is preferred, then a case-insensitive one, then one where only one name has a unit.
        """
        names = self.names
        for indices in (
            [i for i, candidate in enumerate(names) if candidate == name.strip()],
            [i for i, candidate in enumerate(names) if _split_name(candidate) == _split_name(name)],
            [i for i, candidate in enumerate(names) if _is_compatible_name(candidate, name)],
        ):
            if len(indices) == 1:
                return indices[0]
            if indices:
                raise ValueError(
                    f"{self.origin} has {len(indices)} columns named {name!r}: "
                    f"{[names[i] for i in indices]}. Pass a full name, or rename them."
                )
        raise ValueError(f"{self.origin} has no column {name!r}. Its columns are {names}.")

    def _convert_column(self, name: str) -> pd.Series:
        """Return the column `name` as integers, floats or stripped text, and reject invalid numbers."""
        column = self.cells[name]
        if pd.api.types.is_bool_dtype(column) and not column.hasnans:
            return column.astype("int64")
        parsed_column = self._parse_column(column)
        if parsed_column is column:
            return column
        if pd.api.types.is_string_dtype(parsed_column):
            return parsed_column.str.strip()
        for row in np.flatnonzero(parsed_column.isna() & column.notna()):
            text = str(column.iloc[row])
            if parse_number(text) is None:
                raise self._make_cell_error(
                    name,
                    int(row),
                    f"contains {text[:40]!r}, which is not a number. Fix the value, or delete rows that are "
                    "not samples",
                )
        self._check_no_ambiguous_number(name, column)
        is_integer = (
            not parsed_column.hasnans and column.astype(str).str.fullmatch(r"\s*[-+]?\d{1,15}\s*").all()
        )
        return parsed_column.astype("int64") if is_integer else parsed_column

    def _parse_column(self, column: pd.Series) -> pd.Series:
        """Return a text `column` as floats if at least half of its values are numbers, otherwise as strings.

        A column that is not text is returned unchanged.
        """
        if not (pd.api.types.is_string_dtype(column) or column.dtype == object):
            return column
        strings = column.map(str, na_action="ignore") if column.dtype == object else column
        # Each distinct value is parsed once. The code of NaN is -1, which selects the appended last element.
        codes, unique_values = pd.factorize(strings)
        # A label column can contain only "none".
        if all(map(is_missing, unique_values)) and "none" not in unique_values:
            return pd.Series(np.nan, column.index)
        if not any(map(is_number, unique_values[:: 1 + len(unique_values) // 1000])):
            return column.astype("str")
        is_missing_value = np.array([*map(is_missing, unique_values), True])
        separators = self._infer_decimal_separators(unique_values)
        separator = next(iter(separators)) if len(separators) == 1 else self._default_decimal_separator
        numbers = [parse_number(value, separator) for value in unique_values]
        values = np.array([*numbers, None], "float64")[codes]
        if 2 * np.count_nonzero(~np.isnan(values)) < np.count_nonzero(~is_missing_value[codes]):
            return column.astype("str")
        return pd.Series(values, column.index)

    def _infer_decimal_separators(self, values: Sequence[str]) -> set[str]:
        """Return the decimal separators of a column's `values`, or of the table if they imply none."""
        return find_decimal_separators(values) or self.decimal_separators or self._all_decimal_separators

    @property
    def _default_decimal_separator(self) -> str:
        """The decimal separator that conventionally accompanies the delimiter."""
        return "," if self.delimiter == ";" else "."

    @cached_property
    def _all_decimal_separators(self) -> set[str]:
        """The decimal separators in all rows and columns."""
        return {
            separator
            for _, column in self.cells.items()
            for separator in find_decimal_separators(map(str, column.unique()))
        }

    def _check_no_ambiguous_number(self, name: str, column: pd.Series) -> None:
        """Raise a `ValueError` if `column` has a value such as "1.013" whose separator cannot be inferred."""
        values = [str(value).strip() for value in column.dropna().unique()]
        ambiguous_value = next(filter(is_ambiguous, values), None)
        if ambiguous_value is None or len(self._infer_decimal_separators(values)) == 1:
            return
        # Beside a three-digit integer such as "998", even the default separator can group thousands.
        has_default_separator = self._default_decimal_separator in ambiguous_value
        if has_default_separator and not any(re.fullmatch(r"[-+]?\d{3}", value) for value in values):
            return
        row = int(np.argmax(column.astype(str).str.strip() == ambiguous_value))
        raise self._make_cell_error(
            name,
            row,
            f"contains {ambiguous_value!r}, which can have a thousands separator or a decimal separator. "
            "Save the file without thousands separators, with decimal points and comma delimiters",
        )

    def _check_no_totals(self, values: np.ndarray) -> None:
        """Raise a `ValueError` if the last row of `values` is the sum of the other rows."""
        if len(values) < 4:
            return
        last_row = values[-1]
        other_rows = values[:-1]
        # A zero-mean signal can end on its sum by chance, but that value is rarely also a new extremum.
        is_extremum = (last_row > other_rows.max(0)) | (last_row < other_rows.min(0))
        if is_extremum.any() and np.allclose(last_row, other_rows.sum(0), rtol=1e-3, atol=0):
            raise ValueError(
                f"In {self.origin}, {self.describe_row(len(values) - 1)} is a row of totals. Delete it."
            )

    def _make_cell_error(self, name: object, row: int, message: str) -> ValueError:
        """Return an error that locates column `name` at index `row`, and continues with `message`."""
        return ValueError(f"In {self.origin}, column {name!r} at {self.describe_row(row)} {message}.")


def _normalize_name(name: str) -> str:
    """Return `name` case-folded, with one space for each run of whitespace or underscores."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def _split_name(name: str) -> list[str]:
    """Return the normalized base of `name`, followed by the contents of its trailing brackets.

    >>> _split_name("Acc[0] (m/s^2)")
    ['acc', '0', 'm/s^2']
    """
    base = re.sub(r"[(\[].*[)\]]\s*$", "", name, flags=re.DOTALL)
    suffixes = re.split(r"[)\]]\s*[(\[]", name[len(base) :].strip()[1:-1])
    return [
        _normalize_name(base),
        *(_normalize_name(suffix).replace(" ", "") for suffix in suffixes if suffix),
    ]


def _is_compatible_name(first: str, second: str) -> bool:
    """Return whether the names `first` and `second` are equal, except for brackets that only one has."""
    return all(a == b for a, b in zip(_split_name(first), _split_name(second), strict=False))
