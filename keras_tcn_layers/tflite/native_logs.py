"""Suppression of the logs that the converter and LiteRT write directly to standard error."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator

_STDERR_DESCRIPTOR = 2


@contextlib.contextmanager
def suppress_native_logs() -> Iterator[None]:
    """Discard standard error, including the output of native code.

    This affects the whole process, so use it only around a single native call.
    """
    sys.stderr.flush()
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        # In a notebook, `sys.stderr` is not file descriptor 2.
        with open(os.devnull, "w") as null, contextlib.redirect_stderr(io.StringIO()):
            os.dup2(null.fileno(), _STDERR_DESCRIPTOR)
            yield
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
