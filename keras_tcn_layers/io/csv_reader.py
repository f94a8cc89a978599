"""Reader for one delimited log from a spreadsheet, a data logger or Arduino's serial monitor.

`read_log` decodes the file, detects its dialect, extracts and validates the sample records, and parses
them with pandas. A record is the text of one row, which spans several lines if a quoted field does.
"""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from keras_tcn_layers.io import formats
from keras_tcn_layers.io.csv_dialect import (
    SNIFF_LINE_COUNT,
    SPACE_DELIMITER,
    Dialect,
    LogParseError,
    is_comment,
    sniff_dialect,
    split_fields,
    strip_empty_fields,
)
from keras_tcn_layers.io.csv_numbers import is_number, parse_number
from keras_tcn_layers.io.table import Table
from keras_tcn_layers.io.time_columns import MIN_EPOCH_SECONDS, is_timestamp

# In order of preference. Latin-1 decodes any bytes, so a log with serial noise always has a match.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_SERIAL_MONITOR_TIMESTAMP = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} -> ?", re.MULTILINE)
# The format of Arduino's serial plotter, as in "ax:0.13,ay:0.2".
_KEY_VALUE_PAIR = re.compile(r"([A-Za-z_][^:=,;\t]*?) *[:=] *([-+]?[\d.]+(?:[eE][-+]?\d+)?|nan|inf)")
_KEY_VALUE_LINE = re.compile(rf"\s*(?:{_KEY_VALUE_PAIR.pattern}(?:[,;\s]+|$))+")
_SUMMARY_LABEL = re.compile(
    r"((grand |sub)?totals?|sum(me)?|averages?|avg|mean|median|min(imum)?|max(imum)?|std\.? ?(dev)?|count):?",
    re.IGNORECASE,
)


def read_log(
    path: Path, columns: Sequence[str] = (), column_count: int | None = None, skip_rows: int | None = None
) -> Table:
    """Read the samples of a delimited log.

    Args:
        path: The log file.
        columns: The requested column names. They only resolve an ambiguous dialect.
        column_count: The expected number of columns, which also only resolves an ambiguous dialect.
        skip_rows: The number of lines to ignore at the start, or None to detect metadata lines.

    Returns:
        A table with all columns of the log.

    Raises:
        ValueError: If the file is not delimited text, is malformed, or has more than one interpretation.
    """
    lines = _read_lines(path)
    if skip_rows and not any(lines[skip_rows:]):
        raise ValueError(f"'{path}' has no lines after skip_rows={skip_rows}. Pass a smaller value.")
    is_binary = formats.is_binary(lines[:SNIFF_LINE_COUNT])
    line_offset = skip_rows or 0
    del lines[:line_offset]
    try:
        content, line_indices, dialect = _extract_samples(lines, columns, column_count, skip_rows is not None)
        del lines  # Reduces peak memory: the parser needs only `content`.
        table = _build_table(path, _parse_samples(content, dialect), line_indices, dialect)
        if skip_rows is None:
            _check_no_start_time(table, dialect.data_start)
        return replace(table, lines=line_indices + 1 + line_offset)
    except LogParseError as error:
        if is_binary:
            raise formats.make_format_error(path, f"a binary {path.suffix or 'data'} file") from None
        raise ValueError(f"In '{path}', line {error.line_index + 1 + line_offset} {error}.") from None
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(
            f"Cannot parse '{path}' as delimited text: {error}. Check for an unmatched quotation mark."
        ) from None


def _read_lines(path: Path) -> list[str]:
    """Return the decoded lines of the file at `path`. The last is "" if the file ends with a newline."""
    content = path.read_bytes()
    formats.check_text_format(path, content)
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    text = str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))
    del content, matches  # Reduces peak memory.
    if not text.strip():
        raise ValueError(f"'{path}' is empty. Pass a log with one line per sample.")
    # A file on an SD card that lost power ends with NUL bytes, and a DOS file with the EOF character 0x1a.
    text = text.rstrip("\0\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if _SERIAL_MONITOR_TIMESTAMP.search(text, 0, 10_000):
        text = _SERIAL_MONITOR_TIMESTAMP.sub("", text)
    return text.split("\n")


def _extract_samples(
    lines: list[str], columns: Sequence[str], column_count: int | None, has_skip_rows: bool
) -> tuple[bytes, np.ndarray, Dialect]:
    """Return the sample records of `lines` as one UTF-8 string, their line indices, and the dialect.

    One string needs half the memory of a list of records. The arguments are those of `sniff_dialect`.
    """
    if _is_key_value_log(lines):
        lines, dialect = _convert_key_value_lines(lines)
    else:
        if _has_row_terminators(lines):
            lines = [line.rstrip(" ").removesuffix(";") for line in lines]
        dialect = sniff_dialect(lines, columns, column_count, has_skip_rows)
    records, line_indices = _select_sample_records(lines, dialect)
    content = "\n".join([*records, ""]).encode()
    if b"\0" in content:  # pandas would truncate the field there.
        index = next(i for i, record in enumerate(records) if "\0" in record)
        raise LogParseError(int(line_indices[index]), "contains NUL bytes. Fix it, or split the file there")
    return content, line_indices, dialect


def _has_row_terminators(lines: list[str]) -> bool:
    """Return whether ";" terminates `lines` that have another delimiter, as in "1.5,3.25;"."""
    records = [line.strip() for line in lines[:SNIFF_LINE_COUNT] if line.strip() and not is_comment(line)]
    contents = [record.removesuffix(";") for record in records]
    return (
        2 * sum(record.endswith(";") for record in records) >= len(records)
        and not any(";" in content for content in contents)
        and any(re.search("[,\t]", content) and not is_number(content) for content in contents)
    )


def _is_key_value_log(lines: list[str]) -> bool:
    """Return whether the samples in `lines` are key-value pairs, as in "ax:0.13,ay:0.2"."""
    nonblank_lines = [line for line in lines[:SNIFF_LINE_COUNT] if line.strip()]
    # The first half can contain startup messages.
    later_lines = nonblank_lines[len(nonblank_lines) // 2 :]
    match_count = sum(bool(_KEY_VALUE_LINE.fullmatch(line)) for line in later_lines)
    return match_count > 0 and 2 * match_count >= len(later_lines)


def _convert_key_value_lines(lines: list[str]) -> tuple[list[str], Dialect]:
    """Return `lines` such as "ax:0.13,ay:0.2" as CSV lines at the same indices, and their dialect."""
    pairs_per_line = [
        _KEY_VALUE_PAIR.findall(line) if _KEY_VALUE_LINE.fullmatch(line) else [] for line in lines
    ]
    keys_per_line = [tuple(key for key, _ in pairs) for pairs in pairs_per_line]
    candidates = [keys for keys in keys_per_line[:SNIFF_LINE_COUNT] if keys]
    column_names = max(candidates, key=lambda keys: (candidates.count(keys), len(keys)))
    data_start = keys_per_line.index(column_names)
    csv_lines = [""] * data_start
    for index in range(data_start, len(lines)):
        if sorted(keys_per_line[index]) == sorted(column_names):
            values = dict(pairs_per_line[index])
            csv_lines.append(",".join(values[name] for name in column_names))
        elif not lines[index].strip() or is_comment(lines[index]) or index == len(lines) - 1:
            csv_lines.append("")
        else:
            raise LogParseError(
                index, f"does not have the keys of the other lines, {list(column_names)}. Fix or delete it"
            )
    return csv_lines, Dialect(",", len(column_names), list(column_names), data_start, {"."})


def _select_sample_records(lines: list[str], dialect: Dialect) -> tuple[list[str], np.ndarray]:
    """Return the samples in `lines`, normalized to `dialect.field_count`, and their line indices."""
    records, line_indices, field_counts = _split_records(lines[dialect.data_start :], dialect.delimiter)
    line_indices += dialect.data_start
    if dialect.column_names:
        _check_no_repeated_header(lines, dialect)
    padding_characters = f' \t"{dialect.delimiter}'
    # Only a record that starts with one of these characters needs a Python call, which is slow.
    first_characters = np.array(records, "U1")
    is_empty = np.isin(first_characters, ["", *padding_characters])
    is_empty[is_empty] = [not records[i].strip(padding_characters) for i in np.flatnonzero(is_empty).tolist()]
    is_comment_record = np.isin(first_characters, list("#/ "))
    is_comment_record[is_comment_record] = [
        is_comment(records[i]) for i in np.flatnonzero(is_comment_record).tolist()
    ]
    sample_indices = _find_sample_indices(records, is_empty, is_comment_record, dialect)

    # A record can differ from the others only in its number of trailing empty fields.
    column_count = (
        len(strip_empty_fields(dialect.column_names)) if dialect.column_names else dialect.field_count
    )
    for i in sample_indices[field_counts[sample_indices] != dialect.field_count]:
        fields = split_fields(records[i], dialect.delimiter)
        if not is_empty[i] and len(strip_empty_fields(fields)) != column_count:
            raise LogParseError(
                int(line_indices[i]),
                f"has {len(fields)} fields, but the other lines have {dialect.field_count}: "
                f"{records[i][:60]!r}. Fix or delete it, or split the file there if a new recording starts",
            )
        padded_fields = (fields + [""] * dialect.field_count)[: dialect.field_count]
        records[i] = dialect.delimiter.join(map(_escape_field, padded_fields))
    return list(map(records.__getitem__, sample_indices.tolist())), line_indices[sample_indices]


def _find_sample_indices(
    records: list[str], is_empty: np.ndarray, is_comment_record: np.ndarray, dialect: Dialect
) -> np.ndarray:
    """Return the indices of the `records` that are not comments, blank lines or a footer.

    `is_empty` is true for each record that contains only delimiters, quotes and whitespace.
    """
    # A record of only delimiters or quotes is a missing sample, but a blank line is not.
    is_blank = is_empty.copy()
    whitespace = " " if dialect.delimiter == "\t" and dialect.field_count > 1 else None
    is_blank[is_empty] = [not records[i].strip(whitespace) for i in np.flatnonzero(is_empty)]
    nonempty_indices = np.flatnonzero(~is_comment_record & ~is_empty)
    if not len(nonempty_indices):
        raise LogParseError(dialect.data_start - 1, "is not followed by any samples")
    footer_length = _count_footer_records(
        [records[i] for i in nonempty_indices[-SNIFF_LINE_COUNT:]],
        dialect,
        is_unterminated=nonempty_indices[-1] == len(records) - 1,
    )
    # Spreadsheets append rows of only delimiters. A single column has none, and its `""` is a missing value.
    if dialect.field_count == 1 and not footer_length:
        stop = len(records)
    else:
        stop = nonempty_indices[len(nonempty_indices) - footer_length - 1] + 1
    indices = np.flatnonzero((~is_comment_record & ~is_blank)[:stop])
    # In a single column, a blank line is a missing sample, unless the entire file is double-spaced.
    if dialect.field_count == 1 and 1 in np.diff(indices):
        indices = np.flatnonzero(~is_comment_record[: indices[-1] + 1])
        indices = indices[np.argmin(is_blank[indices]) :]
    return indices


def _check_no_repeated_header(lines: list[str], dialect: Dialect) -> None:
    """Raise a `LogParseError` if `lines` repeats the header, which indicates a restart and a gap in time."""
    for line in lines[: dialect.data_start]:
        is_header = split_fields(line, dialect.delimiter) == dialect.column_names
        if is_header and line in lines[dialect.data_start :]:
            raise LogParseError(
                lines.index(line, dialect.data_start),
                "repeats the header. Split the file there if a new recording starts, or delete the line",
            )


def _escape_field(field: str) -> str:
    """Return `field` as a quoted CSV field."""
    return '"' + field.replace('"', '""') + '"'


def _split_records(lines: list[str], delimiter: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the records in `lines`, the index of the first line of each, and their field counts."""
    if delimiter == SPACE_DELIMITER:
        lines = [" ".join(line.split()) for line in lines]
    if '"' not in "".join(lines):
        field_counts = 1 + np.fromiter(map(str.count, lines, itertools.repeat(delimiter)), int, len(lines))
        return lines, np.arange(len(lines)), field_counts
    # A quotation mark in a comment must not start a quoted field.
    reader = csv.reader(
        ("#" if is_comment(line) else line for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    field_counts, stops = np.array([(len(fields), reader.line_num) for fields in reader]).T
    starts = np.concatenate([[0], stops[:-1]])
    records = ["\n".join(lines[start:stop]) for start, stop in zip(starts, stops, strict=True)]
    return records, starts, field_counts


def _count_footer_records(records: list[str], dialect: Dialect, is_unterminated: bool) -> int:
    """Return the number of trailing `records` that are a truncated line, a status message or a summary.

    `is_unterminated` is whether the last record lacks a newline.
    """
    all_rows = [split_fields(record, dialect.delimiter) for record in records]
    last_rows = all_rows[-20:]
    footer_length = 0
    if is_unterminated and len(last_rows) > 1 and _is_last_row_truncated(all_rows, last_rows):
        footer_length = 1
    # A word such as "max" that also occurs in earlier samples is a label, and does not mark a summary.
    earlier_fields = {field for row in last_rows[: len(last_rows) // 2] for field in row}
    labels = {row[0] for row in all_rows if any(row[1:])}
    for row in reversed(last_rows[1 : len(last_rows) - footer_length]):
        first_field = row[0]
        is_value = parse_number(first_field) is not None or is_timestamp(first_field) or first_field in labels
        is_message = (
            dialect.field_count > 1
            and len(strip_empty_fields(row)) == 1
            and re.match(r"[^\W\d]", first_field)
            and not (is_value and len(row) == dialect.field_count)
        )
        is_summary = _SUMMARY_LABEL.fullmatch(first_field) and first_field not in earlier_fields
        if not (is_message or is_summary):
            break
        footer_length += 1
    return footer_length


def _is_last_row_truncated(all_rows: list[list[str]], last_rows: list[list[str]]) -> bool:
    """Return whether the last row has fewer fields than `last_rows`, or fewer decimals than `all_rows`."""
    fields = strip_empty_fields(last_rows[-1])
    min_field_count = min(len(strip_empty_fields(row)) for row in last_rows[:-1])
    if len(fields) < min_field_count or fields[-1] in ("-", "+", "."):
        return True
    matches = [re.search(r"[.,](\d+)$", strip_empty_fields(row)[-1]) for row in all_rows]
    *digit_counts, last_digit_count = (len(match[1]) if match else 0 for match in matches)
    return len(digit_counts) >= 8 and len(set(digit_counts)) == 1 and last_digit_count < digit_counts[0]


def _parse_samples(content: bytes, dialect: Dialect) -> pd.DataFrame:
    """Parse `content` with pandas: as numbers if `dialect` has one decimal separator, otherwise as text."""
    decimal_separators = dialect.decimal_separators | ({"."} if dialect.delimiter == "," else set())
    # With both separators, or with neither, `Table` parses each field individually.
    is_unambiguous = len(decimal_separators) == 1
    return pd.read_csv(
        io.BytesIO(content),
        sep=dialect.delimiter,
        header=None,
        skipinitialspace=True,
        skip_blank_lines=False,
        decimal=next(iter(decimal_separators)) if is_unambiguous else ".",
        dtype=None if is_unambiguous else str,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )


def _build_table(path: Path, frame: pd.DataFrame, line_indices: np.ndarray, dialect: Dialect) -> Table:
    """Return `frame` as a table with the column names of `dialect`, without padding or index columns."""
    table = Table(f"'{path}'", frame, line_indices + 1, dialect.decimal_separators, dialect.delimiter)
    if dialect.column_names is None:
        # Only leading and trailing empty columns are padding. The others keep their indices in the file.
        nonempty_indices = np.flatnonzero(frame.notna().any())
        trimmed_frame = frame.iloc[:, nonempty_indices[0] : nonempty_indices[-1] + 1]
        return replace(table, cells=trimmed_frame, has_names=False)
    names = dialect.column_names + [""] * dialect.field_count
    for i in range(1, dialect.field_count):
        if names[i]:
            continue
        row = next((row for row, value in frame[i].dropna().items() if is_number(str(value))), None)
        if row is not None:
            raise LogParseError(
                int(line_indices[row]),
                "has a number in a column with no name. If the numbers have decimal commas, save the file "
                "with decimal points or with semicolon delimiters. Otherwise add a name to the header",
            )
    name_count = len(strip_empty_fields(dialect.column_names))
    if name_count > dialect.field_count:
        raise LogParseError(
            int(line_indices[0]),
            f"has {dialect.field_count} fields, but the header has {name_count} names. Write one field per "
            "name in every row",
        )
    # pandas writes its index as an unnamed first column.
    is_row_index = not names[0] and (pd.to_numeric(frame[0], "coerce").diff().iloc[1:] >= 1).all()
    data_indices = [
        i
        for i in range(dialect.field_count)
        if names[i] or (i == 0 and not is_row_index and frame[0].notna().any())
    ]
    if len(data_indices) < frame.shape[1]:
        frame = frame[data_indices]
    return replace(table, cells=frame.set_axis([names[i] for i in data_indices], axis=1))


def _check_no_start_time(table: Table, data_start: int) -> None:
    """Raise a `LogParseError` if the header or first row of `table` is a start time, as in Empatica E4."""
    if table.has_names:
        has_start_time = len(set(table.names)) == 1 and is_timestamp(table.names[0])
        line_index = data_start - 1
    else:
        first_rows = table.cells.head(SNIFF_LINE_COUNT)
        magnitudes = first_rows.apply(pd.to_numeric, errors="coerce").astype(float).abs()
        first_values = magnitudes.iloc[0]
        max_values = magnitudes.iloc[1:].max()
        has_start_time = ((first_values >= MIN_EPOCH_SECONDS) & (max_values < first_values / 100)).any()
        line_index = data_start
    if has_start_time:
        raise LogParseError(
            line_index,
            "looks like a start time, not a sample or a header. Pass the number of metadata lines to "
            "`read_recordings`, as in skip_rows=2 for a start time and a sample rate, or skip_rows=0 if "
            "there are none",
        )
