"""Detection of a log's dialect from its first lines: the delimiter, the header and the first sample.

A line is a string, a row is the list of its fields, and a sample is a row that contains data. All line
indices in this module start at 0. Error messages show line numbers, which start at 1.
"""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from keras_tcn_layers.io.csv_numbers import find_decimal_separators, is_missing, is_number, parse_number
from keras_tcn_layers.io.time_columns import is_named_month_date, is_time_name, is_timestamp

# Consecutive spaces count as one delimiter.
SPACE_DELIMITER = " "
# In order of preference, which breaks ties.
_DELIMITERS = ("\t", ";", "|", ",", SPACE_DELIMITER)
# The number of lines that format detection inspects.
SNIFF_LINE_COUNT = 200
# The number of rows with an unambiguous decimal separator that determine `Dialect.decimal_separators`.
_DECIMAL_ROW_COUNT = 5
# Spreadsheet error values such as "#N/A" also start with "#".
_COMMENT_PREFIX = re.compile(r"\s*(//|#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?|##))")
_NUMERIC_TEXT = re.compile(r"\d|true|false", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^(\[]*[/^°%µ²][^(\[]*|-*|[mun]?s|sec|min|[mk]?[gmVAWN]|[hkM]?Pa|m?bar|k?Hz|deg ?\w*"
    r"|rad|dps|[um]T|lu?x|dBm?|pp[mb]|[rb]pm|[CFK]|[ck]m|k?Wh|mAh|Nm|psi|mmHg|hh:mm.*"
    r"|(?i:percent|pct|celsius|fahrenheit|kelvin|utc|(milli|micro)?(second|volt|amp|ampere|meter|metre)s?"
    r"|(count|unit|minute|hour|watt|ohm|pascal)s?)"
)
_QUOTED_FIELD = re.compile(r'(?<![^,;\t| \n])"(?:[^"]|"")*+"(?![^,;\t| \n])')


@dataclass(frozen=True)
class Dialect:
    """The format of a delimited log.

    Attributes:
        delimiter: The character between fields.
        field_count: The number of fields in a sample, including trailing empty fields.
        column_names: The fields of the header, or None if there is no header.
        data_start: The index of the first line that must be a sample.
        decimal_separators: The decimal separators in the first samples.
    """

    delimiter: str
    field_count: int
    column_names: list[str] | None
    data_start: int
    decimal_separators: set[str]


class LogParseError(ValueError):
    """An invalid or ambiguous line in a log.

    Args:
        line_index: The index of the line.
        message: The problem and its fix, as a continuation of "In 'log.csv', line 3 ...".
    """

    def __init__(self, line_index: int, message: str) -> None:
        super().__init__(message)
        self.line_index = line_index


def is_comment(line: str) -> bool:
    """Return whether `line` starts with "#" or "//", and is not a spreadsheet error value."""
    return bool(_COMMENT_PREFIX.match(line))


def split_fields(line: str, delimiter: str) -> list[str]:
    """Return the fields of `line`, split at `delimiter`, without quotes or surrounding whitespace."""
    if delimiter == SPACE_DELIMITER:
        line = line.strip()
    # A newline that is quoted for one candidate delimiter is unquoted for the others, which `csv` rejects.
    reader = csv.reader([line.replace("\n", "\u2028")], delimiter=delimiter, skipinitialspace=True)
    return [field.strip().replace("\u2028", "\n") for field in next(reader, [])]


def strip_empty_fields(fields: list[str]) -> list[str]:
    """Return `fields` without its trailing empty fields."""
    length = len(fields)
    while length and not fields[length - 1]:
        length -= 1
    return fields[:length]


def sniff_dialect(
    lines: Sequence[str],
    columns: Sequence[str] = (),
    column_count: int | None = None,
    has_skip_rows: bool = False,
) -> Dialect:
    """Detect the dialect of a log from its first `SNIFF_LINE_COUNT` lines.

    Args:
        lines: The lines of the log.
        columns: The requested column names, which identify the header if several lines could be it.
        column_count: The expected number of columns, which determines whether "21,5" is one value or two.
        has_skip_rows: Whether the user has skipped any metadata, so that a numeric first line is a sample.

    Returns:
        The detected dialect.

    Raises:
        LogParseError: If `lines` contains no samples, or has more than one interpretation.
    """
    lines = _join_quoted_lines(lines[:SNIFF_LINE_COUNT])
    if lines[0].startswith(('"TOA5",', "TOA5,")) and len(lines) > 4:
        # Campbell Scientific's four header lines are the station, names, units and aggregations.
        column_names = split_fields(lines[1], ",")
        return Dialect(",", len(column_names), column_names, data_start=4, decimal_separators={"."})
    numeric_lines = list(itertools.filterfalse(is_comment, filter(_NUMERIC_TEXT.search, lines)))
    if not numeric_lines:
        raise LogParseError(
            0,
            f"starts a table with no numbers in its first {SNIFF_LINE_COUNT} lines. Pass a log with one "
            "line per sample",
        )
    # Later lines are less likely to be titles, but the last line can be truncated.
    stop = -1 if len(numeric_lines) > 6 else None
    sample_lines = numeric_lines[len(numeric_lines) // 3 : stop][-12:]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(sample_lines, delimiter))
    dialect = _build_dialect(lines, sample_lines, delimiter, columns, has_skip_rows)
    if delimiter == "," and dialect.column_names is None and dialect.field_count == 2 and dialect.data_start:
        return _resolve_decimal_comma(lines, sample_lines, dialect, columns, column_count)
    return dialect


def _join_quoted_lines(lines: Sequence[str]) -> list[str]:
    """Return `lines` with each multi-line record on its first line, and "" on its other lines."""
    text = "\n".join(lines)
    if '"' not in text:
        return list(lines)
    # Line endings are already normalized, so a carriage return can represent a quoted newline.
    text = _QUOTED_FIELD.sub(lambda match: match[0].replace("\n", "\r"), text)
    joined_lines: list[str] = []
    for record in text.split("\n"):
        joined_lines += [record.replace("\r", "\n")] + [""] * record.count("\r")
    return joined_lines


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    """Return the fraction of the text of `lines` that is in numeric fields when split at `delimiter`."""
    rows = [split_fields(line, delimiter) for line in lines]
    numeric_length = sum(
        len(field) + 1
        for row in rows
        for field in row
        # Otherwise the day and year of "5 Jan 2024" would make the space the delimiter.
        if is_number(field) or (len(row) > 1 and is_named_month_date(field))
    )
    score = numeric_length / sum(len(field) + 1 for row in rows for field in row if field)
    # A delimiter that splits no line loses a tie.
    return score if max(map(len, rows)) > 1 else score - 1e-6


def _build_dialect(
    lines: Sequence[str],
    sample_lines: list[str],
    delimiter: str,
    columns: Sequence[str],
    has_skip_rows: bool = False,
) -> Dialect:
    """Return the dialect of `lines` for a known `delimiter`. `sample_lines` are representative samples."""
    samples = [split_fields(line, delimiter) for line in sample_lines]
    field_count = max(statistics.multimode(map(len, samples)))
    samples = [row for row in samples if len(row) == field_count]
    column_values = [[row[i] for row in samples if not is_missing(row[i])] for i in range(field_count)]
    numeric_indices = [
        i for i, values in enumerate(column_values) if 2 * sum(map(is_number, values)) > len(values)
    ]

    def is_sample(row: list[str]) -> bool:
        if not len(strip_empty_fields(row)) <= field_count <= len(row) + 1 or not any(map(is_number, row)):
            return False
        return all(parse_number(row[i]) is not None for i in numeric_indices if i < len(row))

    # The comment prefix is removed because a header can be a comment.
    rows = [
        split_fields(_COMMENT_PREFIX.sub("", line, count=1) if is_comment(line) else line, delimiter)
        for line in lines
    ]
    sample_index = next(
        (i for i, row in enumerate(rows) if is_sample(row) and not is_comment(lines[i])), None
    )
    if sample_index is None:
        raise LogParseError(
            lines.index(sample_lines[0]),
            "has no numeric field. Expected one row per sample, with numbers that have no unit suffix",
        )
    if _has_row_names(lines, rows, sample_index, delimiter):
        rows[sample_index - 1].insert(0, "")

    header_index: int | None
    if _is_numeric_header(rows, sample_index, columns, has_skip_rows):
        header_index = sample_index
    else:
        min_header_length = max(len(strip_empty_fields(row)) for row in samples)
        header_lengths = range(min_header_length, field_count + 2)
        header_index, sample_index = _find_header_and_first_sample(
            lines, rows, sample_index, header_lengths, columns, has_skip_rows
        )

    # A column with another decimal separator than these is read as text, then parsed field by field.
    separators_per_row = filter(None, map(find_decimal_separators, rows[sample_index:]))
    decimal_separators = set().union(*itertools.islice(separators_per_row, _DECIMAL_ROW_COUNT))
    if header_index is None:
        return Dialect(delimiter, field_count, None, sample_index, decimal_separators)

    # A line below the header with a number, or with a timestamp and all fields, is a malformed sample.
    # It must not be skipped as a title.
    malformed_indices = (
        i
        for i in range(header_index + 1, sample_index)
        if not is_comment(lines[i])
        and (any(map(is_number, rows[i])) or (len(rows[i]) == field_count and is_timestamp(rows[i][0])))
    )
    data_start = next(malformed_indices, max(sample_index, header_index + 1))
    return Dialect(delimiter, field_count, rows[header_index], data_start, decimal_separators)


def _find_header_and_first_sample(
    lines: Sequence[str],
    rows: list[list[str]],
    sample_index: int,
    header_lengths: range,
    columns: Sequence[str],
    has_skip_rows: bool,
) -> tuple[int | None, int]:
    """Return the indices of the header (None if there is none) and of the first sample.

    Samples whose values are all missing can precede `sample_index`, the first sample with a number.
    """
    samples = [row for i, row in enumerate(rows) if i >= sample_index and not is_comment(lines[i])]
    numeric_indices = [
        index
        for index, column in enumerate(itertools.zip_longest(*samples, fillvalue=""))
        if is_number(next(itertools.filterfalse(is_missing, column), ""))
    ]
    missing_indices = [
        i
        for i in range(sample_index)
        if len(rows[i]) == len(rows[sample_index])
        and not is_comment(lines[i])
        and all(is_missing(field) for index, field in enumerate(rows[i]) if index in numeric_indices)
    ]
    text_rows = [[] if i in missing_indices else row for i, row in enumerate(rows)]
    header_index = _find_header(lines, text_rows, sample_index, header_lengths, columns)
    if header_index is not None:
        missing_indices = [i for i in missing_indices if i > header_index and not _is_unit_row(rows[i])]
        return header_index, min(missing_indices, default=sample_index)

    # A spreadsheet pads a title with delimiters, so "text,," is a title or a sample with a label.
    title_indices = [i for i in range(sample_index) if any(text_rows[i]) and not is_comment(lines[i])]
    labels = {row[0] for row in samples if row} | {""}
    for i in missing_indices:
        label = rows[i][0]
        if any(rows[i][1:]) or label in labels or is_missing(label) or is_timestamp(label):
            continue
        if is_timestamp(rows[sample_index][0]):
            title_indices.append(i)
        elif not has_skip_rows:
            raise LogParseError(
                i,
                f"can be a title or a sample without values. Pass skip_rows={i + 1} to `read_recordings` if "
                f"it is a title, or skip_rows={i} if it is a sample",
            )
    if title_indices:  # A row of only delimiters below a title is a blank line.
        missing_indices = [i for i in missing_indices if i > max(title_indices) and any(rows[i])]
    return None, min(missing_indices, default=sample_index)


def _has_row_names(lines: Sequence[str], rows: list[list[str]], sample_index: int, delimiter: str) -> bool:
    """Return whether each of `rows` starts with a row name that has no header field, as R writes tables."""
    if not sample_index:
        return False
    names = rows[sample_index - 1]
    header_line = lines[sample_index - 1]
    sample_line = lines[sample_index]
    if len(names) != len(rows[sample_index]) - 1 or not names or not all(names) or is_comment(header_line):
        return False
    if header_line.startswith('"') and sample_line.startswith('"'):
        return sample_line.count('"') < 2 * len(rows[sample_index])  # R does not quote numbers.
    samples = [row for row in rows[sample_index:] if row]
    is_counter = [row[0] for row in samples] == [str(i + 1) for i in range(len(samples))]
    # Otherwise a decimal comma or an unnamed last column can explain the extra field.
    has_decimal_point = any("." in field for row in samples for field in row)
    is_counter_named = is_time_name(names[0]) or re.fullmatch(r"(?i)[tin]|id|index|sample|step", names[0])
    return (
        is_counter
        and (has_decimal_point or delimiter != ",")
        and not is_counter_named
        and _is_name_row(names)
    )


def _is_numeric_header(
    rows: list[list[str]], sample_index: int, columns: Sequence[str], has_skip_rows: bool
) -> bool:
    """Return whether `rows[sample_index]`, which parses as a sample, is a numeric header such as "0,1,2"."""
    row = strip_empty_fields(rows[sample_index])
    is_requested = bool(columns) and all(map(is_number, columns)) and set(columns) <= set(row)
    if is_requested and not set(columns) <= set(map(str, range(len(row)))):
        return True
    has_index = not row[0]
    names = row[1:] if has_index else row
    is_range = names == list(map(str, range(len(names))))  # pandas's default column names.
    if not (is_range or is_requested) or not all(map(str.isdigit, names)):
        return False
    if any(len(strip_empty_fields(earlier_row)) >= len(row) for earlier_row in rows[:sample_index]):
        return False
    samples = [sample for sample in rows[sample_index + 1 :] if sample]
    if has_index and samples and all(sample[0] for sample in samples):
        return True
    if has_skip_rows:
        return False
    # An integer above a column of decimals is a name.
    is_decimal = [
        any("." in field for field in column) and not any(field.lstrip("-").isdigit() for field in column)
        for column in itertools.zip_longest(*samples, fillvalue="")
        if not all(map(is_missing, column))
    ]
    if is_decimal and all(is_decimal):
        return True
    if is_requested or any(is_decimal) or len(names) >= 3:
        raise LogParseError(
            sample_index,
            f"can be a header or a sample: {row}. Pass skip_rows={sample_index + 1} to `read_recordings` if "
            f"it is a header, or skip_rows={sample_index} if it is a sample",
        )
    return False


def _find_header(
    lines: Sequence[str],
    rows: list[list[str]],
    sample_index: int,
    header_lengths: range,
    columns: Sequence[str],
) -> int | None:
    """Return the index of the header among the `rows` before `sample_index`, or None if there is none.

    The header's field count must be in `header_lengths`. A row that contains all `columns` is preferred.
    """
    requested_names = {name.casefold() for name in columns}
    if requested_names:
        for i in reversed(range(sample_index)):
            if requested_names <= {field.casefold() for field in rows[i]} and len(rows[i]) in header_lengths:
                return i
    text_indices = [
        i
        for i in range(sample_index)
        if any(rows[i]) and 2 * sum(map(is_number, rows[i])) < len(strip_empty_fields(rows[i]))
    ]
    candidates = [
        i
        for i in text_indices
        if len(rows[i]) in header_lengths
        and (len(strip_empty_fields(rows[i])) > 1 or header_lengths.start == 1)
    ]
    # NumPy writes its header as a comment, but an uncommented line is more likely to be the header.
    candidates = [i for i in candidates if not is_comment(lines[i])] or candidates
    if candidates:
        return _select_header(lines, rows, candidates)
    if not text_indices:
        return None
    text_index = text_indices[-1]
    if not is_comment(lines[text_index]) and _is_name_row(strip_empty_fields(rows[text_index])):
        raise LogParseError(
            sample_index,
            f"has {len(rows[sample_index])} fields, but line {text_index + 1} names {len(rows[text_index])} "
            "columns. If the numbers have decimal commas, save the file with decimal points or with "
            f"semicolon delimiters. If line {text_index + 1} is a title, pass `skip_rows` to "
            "`read_recordings`",
        )
    return None


def _select_header(lines: Sequence[str], rows: list[list[str]], candidates: list[int]) -> int:
    """Return the header's index among `candidates`, which can include titles above it and units below it."""
    non_unit_indices = [i for i in candidates if not _is_unit_row(rows[i])]
    if not non_unit_indices:
        return candidates[0]
    lower_index = non_unit_indices[-1]
    upper_index = lower_index - 1
    if upper_index not in non_unit_indices or is_comment(lines[lower_index]):
        return lower_index
    upper_row = strip_empty_fields(rows[upper_index])
    lower_row = strip_empty_fields(rows[lower_index])
    has_duplicates = len(set(upper_row)) < len(upper_row)
    is_title = len(upper_row) < len(lower_row) or has_duplicates or not _is_name_row(upper_row)
    if is_title or any(field[:1].isdigit() for field in upper_row):
        return lower_index
    if 2 * sum(bool(_UNIT.fullmatch(field)) for field in lower_row) >= len(lower_row):
        return upper_index
    upper_has_time = any(map(is_time_name, upper_row))
    if upper_has_time != any(map(is_time_name, lower_row)):
        return upper_index if upper_has_time else lower_index
    if len(upper_row) == 2:  # A key and its value.
        return lower_index
    raise LogParseError(
        upper_index,
        f"or line {lower_index + 1} can be the header: {upper_row} or {lower_row}. Pass the column names as "
        "`columns`, or pass `skip_rows` to `read_recordings`",
    )


def _is_unit_row(row: list[str]) -> bool:
    """Return whether `row` contains only units, such as "ms" or "m/s²", and empty fields."""
    return any(row) and all(map(_UNIT.fullmatch, row))


def _is_name_row(row: list[str]) -> bool:
    """Return whether `row` resembles column names, and not a sentence that was split at spaces or commas."""
    return len(row) > 1 and not any(re.search(r"[!:=.]$|^=|^\w+ \w+ ", field) for field in row)


def _resolve_decimal_comma(
    lines: Sequence[str],
    sample_lines: list[str],
    two_column_dialect: Dialect,
    columns: Sequence[str],
    column_count: int | None,
) -> Dialect:
    """Return the dialect of `lines` such as "21,5" that follow a single field of text.

    They are either two integer columns with a title (`two_column_dialect`), or one column with a header and
    decimal commas. `column_count` selects between the two.
    """
    if column_count == 2 or not all(re.fullmatch(r"\s*[-+]?\d+,\d+\s*", line) for line in sample_lines):
        return two_column_dialect
    if column_count == 1:
        return _build_dialect(lines, sample_lines, ";", columns)
    if all(is_comment(line) or not line.strip() for line in lines[: two_column_dialect.data_start]):
        return two_column_dialect
    raise LogParseError(
        two_column_dialect.data_start,
        "can be two integers or one number with a decimal comma. Pass the column names as `columns`",
    )
