"""Formatting of values as C source."""

import itertools
import re
import textwrap
from collections.abc import Iterable

import numpy as np

_UNESCAPED_PATTERN = re.compile(rb"[\w .-]")


def format_float(value: float) -> str:
    """Return `value` as a C float literal that round-trips in float32."""
    return f"{np.float32(value):.8e}f"


def format_array(declaration: str, values: Iterable[object]) -> str:
    """Return the definition of the array `declaration`, with 16 `values` per line."""
    lines = "\n".join(", ".join(line) + "," for line in itertools.batched(map(str, values), 16, strict=False))
    return f"{declaration} = {{\n{textwrap.indent(lines, '  ')}\n}};"


def format_float_array(name: str, values: Iterable[float]) -> str:
    """Return the definition of a static float array called `name` that contains `values`."""
    return format_array(f"static const float {name}[]", map(format_float, values))


def format_table(declaration: str, rows: Iterable[Iterable[object]]) -> str:
    """Return the definition of the struct array `declaration`, with one of `rows` per line."""
    return f"{declaration} = {{\n" + "".join(f"  {{{', '.join(map(str, row))}}},\n" for row in rows) + "};"


def format_struct(declaration: str, **fields: object) -> str:
    """Return the definition of the struct `declaration`, with `fields` as designated initializers."""
    return f"{declaration} = {{\n" + "".join(f"  .{key} = {value},\n" for key, value in fields.items()) + "};"


def format_string_array(name: str, strings: list[str]) -> str:
    """Return the definition of a null-terminated array of `strings` called `name`."""
    return format_array(f"const char* const {name}[]", [*map(format_string, strings), 0])


def format_string(text: str) -> str:
    """Return `text` as a C string literal, octal-escaped so that it cannot be parsed as code."""
    characters = (
        chr(byte) if _UNESCAPED_PATTERN.match(bytes([byte])) else f"\\{byte:03o}" for byte in text.encode()
    )
    return '"' + "".join(characters) + '"'
