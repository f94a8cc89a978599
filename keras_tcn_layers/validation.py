"""Argument validation. Each error message states the constraint, the value received and the fix."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

# Larger sizes are assumed to be typos, and are rejected before they exhaust memory.
MAX_STEPS = 2**24
MAX_LENGTH = 2**20
MAX_WIDTH = 2**16
MAX_BLOCKS = 1024

# The values of `quantize` that produce an integer model.
INTEGER_MODES = ("int8", "int16")


def validate_int(name: str, value: object, max_value: int = MAX_STEPS, min_value: int = 1) -> int:
    """Validate an integer argument.

    Args:
        name: The argument name for the error message.
        value: A Python or NumPy integer.
        max_value: The inclusive upper bound.
        min_value: The inclusive lower bound.

    Returns:
        `value` as an int.

    Raises:
        ValueError: If `value` is a bool, is not an integer, or is out of range.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise ValueError(
            f"`{name}` must be an integer from {min_value} to {max_value:,}. "
            f"Received: {name}={value!r}. Pass an int in that range."
        )
    return int(value)


def validate_float(name: str, value: object, min_value: float, max_value: float) -> float:
    """Validate a real-valued argument.

    Args:
        name: The argument name for the error message.
        value: A Python or NumPy number.
        min_value: The inclusive lower bound.
        max_value: The inclusive upper bound.

    Returns:
        `value` as a float.

    Raises:
        ValueError: If `value` is a bool, is not a real number, or is NaN or out of range.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not min_value <= float(value) <= max_value:
        raise ValueError(
            f"`{name}` must be a number from {min_value:g} to {max_value:g}. "
            f"Received: {name}={value!r}. Pass a number in that range."
        )
    return float(value)


def validate_ints(name: str, values: Any, max_value: int = MAX_STEPS) -> tuple[int, ...]:
    """Validate an argument that contains one positive integer for each block.

    Args:
        name: The argument name for the error message.
        values: A sequence or a 1D array.
        max_value: The inclusive upper bound of each element.

    Returns:
        `values` as a tuple of ints.

    Raises:
        ValueError: If `values` is not a sequence of 1 to `MAX_BLOCKS` integers in range.
    """
    is_sequence = isinstance(values, Sequence) or (isinstance(values, np.ndarray) and values.ndim == 1)
    if not is_sequence or isinstance(values, str) or not 1 <= len(values) <= MAX_BLOCKS:
        raise ValueError(
            f"`{name}` must be a list of 1 to {MAX_BLOCKS} integers, one for each block. "
            f"Received: {name}={values!r:.80}. Pass a list such as {name}=[2, 4, 8]."
        )
    return tuple(validate_int(f"{name}[{index}]", value, max_value) for index, value in enumerate(values))


def validate_choice(name: str, value: object, choices: Sequence[str | None]) -> Any:
    """Validate an argument that has a fixed set of values.

    Args:
        name: The argument name for the error message.
        value: The value received.
        choices: The valid values.

    Returns:
        `value`.

    Raises:
        ValueError: If `value` is not in `choices`.
    """
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}. "
            f"Received: {name}={value!r}. Pass one of those values."
        )
    return value


def validate_bool(name: str, value: object) -> bool:
    """Validate a boolean argument.

    Args:
        name: The argument name for the error message.
        value: A Python or NumPy bool, 0 or 1.

    Returns:
        `value` as a bool.

    Raises:
        ValueError: For any other value, including a string such as "False", which would be truthy.
    """
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ValueError(f"`{name}` must be a boolean. Received: {name}={value!r}. Pass True or False.")
    return bool(value)


def validate_names(name: str, values: object) -> tuple[str, ...] | None:
    """Validate an optional argument that lists names, such as columns or class labels.

    Args:
        name: The argument name for the error message.
        values: An ordered iterable, or None.

    Returns:
        `values` as a tuple of strings, or None if it is None.

    Raises:
        ValueError: If `values` is empty, contains duplicates, or is a string, a set or a dict.
    """
    if values is None:
        return None
    names: tuple[str, ...] = ()
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | set | dict):
        names = tuple(map(str, values))
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"`{name}` must list distinct names in order. Received: {name}={values!r:.200}. "
            f"Pass a list such as {name}=['a', 'b']."
        )
    return names
