"""The exception and warning classes that several packages raise."""

import contextlib
import os
import warnings
from pathlib import Path

import keras

# Keras calls a layer's `build`, and `contextlib` calls a decorated function, so their frames can lie between
# the user's and this package's.
_LIBRARY_PREFIXES = (
    *(f"{Path(path).parent}{os.sep}" for path in (__file__, keras.__file__)),
    contextlib.__file__.removesuffix(".py"),
)


class ExportError(ValueError):
    """The model cannot be exported with the requested options. No file has been written."""


class DataWarning(UserWarning):
    """Part of the input data was skipped or modified. `tcn-export` prints these warnings to stderr."""


def issue_warning(message: str, category: type[Warning] = DataWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package and Keras."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_LIBRARY_PREFIXES)
