"""The pieces of a recording that was split at gaps."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

# The keys in `DataFrame.attrs` for the path of a piece's file, as a string, and for the file's length.
PATH_KEY = "path"
FILE_ROW_COUNT_KEY = "file_row_count"


# Only a subclass of `PosixPath` or `WindowsPath` also overrides `path == piece_path`.
class PiecePath(type(Path())):  # type: ignore[misc]
    """The path of a file, as the dict key of one of its pieces. `Path(piece_path)` is the plain path.

    Args:
        path: The file.
        piece_index: The position of the piece in the file, from 0.
    """

    def __init__(self, path: str | os.PathLike[str], piece_index: int) -> None:
        super().__init__(path)
        self.piece_index = piece_index

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        """Return a plain `Path`, because a derived path such as `parent` is not a piece."""
        return Path(*segments)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, PiecePath) and self.piece_index == other.piece_index and super().__eq__(other)
        )

    def __hash__(self) -> int:
        return hash((super().__hash__(), self.piece_index))

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return PiecePath, (str(self), self.piece_index)

    def __repr__(self) -> str:
        return f"PiecePath({str(self)!r}, {self.piece_index})"


def split_recording(path: Path, frame: pd.DataFrame, gap_rows: np.ndarray) -> dict[Path, pd.DataFrame]:
    """Split a recording into pieces, which keep their index labels.

    Args:
        path: The file of the recording.
        frame: The recording.
        gap_rows: The sorted positions at which a new piece starts.

    Returns:
        The pieces by `PiecePath`, or `frame` by `path` if there is no gap.
    """
    frame.attrs |= {PATH_KEY: str(path), FILE_ROW_COUNT_KEY: int(frame.index[-1]) + 1}
    if not len(gap_rows):
        return {path: frame}
    bounds = zip([0, *gap_rows], [*gap_rows, len(frame)], strict=True)
    return {PiecePath(path, index): frame.iloc[start:stop] for index, (start, stop) in enumerate(bounds)}
