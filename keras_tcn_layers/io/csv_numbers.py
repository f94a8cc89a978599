"""Parsing of the number formats that data loggers and spreadsheets write."""

import math
import re
from collections.abc import Iterable

_PLAIN_NUMBER = re.compile(
    r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE | re.ASCII
)
# In "1.013" or "1,013", the separator can be a thousands separator or a decimal separator.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
# A number with thousands separators, such as "1.234,5" or "1 013". Group 1 is the separator.
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,' \u00a0\u202f\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?")
_MISSING_TOKENS = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none")
_TOKEN_VALUES = {"true": 1.0, "false": 0.0} | dict.fromkeys(_MISSING_TOKENS, math.nan)


def parse_number(field: str, decimal_separator: str = ".") -> float | None:
    """Parse the text of one field as a number.

    Args:
        field: The text, which can contain thousands separators or be a boolean.
        decimal_separator: The decimal separator to assume if `field` is ambiguous, as "1.013" is.

    Returns:
        The value, NaN for a missing value, or None if `field` is not numeric.

    >>> [parse_number(field) for field in ("1,5", "1.234,5", "1 013", "TRUE", "12:30")]
    [1.5, 1234.5, 1013.0, 1.0, None]
    >>> parse_number("1.013", decimal_separator=",")
    1013.0
    """
    text = _normalize_field(field)
    if text.lower() in _TOKEN_VALUES:
        return _TOKEN_VALUES[text.lower()]
    ambiguous_match = _AMBIGUOUS_NUMBER.fullmatch(text)
    grouped_match = _GROUPED_NUMBER.fullmatch(text)
    if grouped_match and not (ambiguous_match and ambiguous_match[1] == decimal_separator):
        text = text.replace(grouped_match[1], "")
    text = text.replace(",", ".")
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else None


def is_number(field: str) -> bool:
    """Return whether `field` parses as a number other than NaN."""
    value = parse_number(field)
    return value is not None and not math.isnan(value)


def is_missing(field: str) -> bool:
    """Return whether `field` is empty or a missing-value token such as "NaN"."""
    return math.isnan(_TOKEN_VALUES.get(field.strip().lower(), 0.0))


def is_ambiguous(field: str) -> bool:
    """Return whether the "." or "," in `field` can be either a thousands or a decimal separator."""
    return bool(_AMBIGUOUS_NUMBER.fullmatch(_normalize_field(field)))


def find_decimal_separators(fields: Iterable[str]) -> set[str]:
    """Return the decimal separators that the unambiguous numbers in `fields` imply.

    >>> find_decimal_separators(["1.013", "2,5", "1.000.000"])
    {','}
    """
    decimal_separators = set()
    for text in map(_normalize_field, fields):
        separators = re.findall("[.,]", text)
        if not separators or is_ambiguous(text) or parse_number(text) is None:
            continue
        if len(separators) > 1 and separators[0] == separators[-1]:
            # A repeated separator groups thousands, so the other one is the decimal separator.
            decimal_separators.add("," if separators[0] == "." else ".")
        else:
            decimal_separators.add(separators[-1])
    return decimal_separators


def _normalize_field(field: str) -> str:
    """Return `field` without surrounding whitespace, and with an ASCII minus sign."""
    return field.strip().replace("\u2212", "-")
