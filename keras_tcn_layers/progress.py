"""Selection of the output stream for progress bars."""

from typing import TextIO


def select_progress_stream(stream: TextIO, verbose: bool) -> TextIO | None:
    """Select the stream on which to draw progress bars.

    Args:
        stream: The candidate, usually `sys.stderr`.
        verbose: Whether progress output is enabled.

    Returns:
        `stream` if `verbose` is set and it can redraw a line (a terminal or a notebook), or else None.
    """
    # The streams of Jupyter and Colab are not terminals.
    is_notebook = any(cls.__module__.startswith("ipykernel") for cls in type(stream).__mro__)
    return stream if verbose and (is_notebook or stream.isatty()) else None
