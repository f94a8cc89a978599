"""Discovery and reading of recordings: audio files and delimited logs."""

import glob
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO, TypeIs

import pandas as pd
from tqdm import tqdm

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.io import formats
from keras_tcn_layers.io.audio import SAMPLE_RATE_KEY, check_audio_rate, read_audio, resample_audio
from keras_tcn_layers.io.csv_reader import read_log
from keras_tcn_layers.io.gaps import GAP_ROWS_KEY, MAX_GAP_KEY
from keras_tcn_layers.io.pieces import split_recording
from keras_tcn_layers.io.resampling import resample_log
from keras_tcn_layers.io.table import Table
from keras_tcn_layers.io.timeline import compute_timeline
from keras_tcn_layers.progress import select_progress_stream
from keras_tcn_layers.validation import validate_float, validate_int, validate_names

type PathLike = str | os.PathLike[str]

LOG_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat")
ARRAY_SUFFIXES = (".npy", ".npz")
_MAX_TOTAL_BYTES = 2**29
_MAX_FILE_COUNT = 100_000
_MAX_LISTED_FILES = 10
# Hidden files, archive metadata, Office lock files and project files are skipped without a warning.
_NON_DATA_NAME = re.compile(r"\.|__MACOSX$|~\$|(readme|licen[cs]e|requirements|cmakelists)\b", re.IGNORECASE)
# So are documents, images, source code and models.
_NON_DATA_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".html", ".png", ".jpg", ".jpeg", ".svg", ".ini", ".py", ".pyc", ".ipynb"),
    *(".sh", ".c", ".cc", ".cpp", ".h", ".ino", ".java", ".keras", ".tflite", "thumbs.db"),
)


def read_recordings(
    source: PathLike | Iterable[PathLike],
    columns: Sequence[str | int] | None = None,
    *,
    sample_rate: float | None = None,
    max_gap_seconds: float | None = None,
    skip_rows: int | None = None,
) -> dict[Path, pd.DataFrame]:
    """Read audio files, or delimited logs from a spreadsheet, a data logger or Arduino's serial monitor.

    Each row is a sample, oldest first. Missing values are NaN, and text columns such as labels remain text.
    Audio has the columns "channel_0", "channel_1", ... with values in [-1, 1], and its sample rate in
    `attrs["sample_rate"]`.

    Args:
        source: A file, a directory (searched recursively), a glob such as "logs/*.csv", or a list of them.
        columns: The columns to return, in order. Names are matched in each file, regardless of case and
            position. In a log without a header, integers are column indices from 0. Defaults to all columns.
        sample_rate: The rate in Hz to resample to, with an anti-aliasing filter. A log is resampled by its
            time column. Labels are never interpolated, and missing values and long gaps become NaN.
        max_gap_seconds: The longest interval between the rows of one recording. A log is split at each
            longer one. By default it is not split, and functions that cut windows skip its long gaps.
        skip_rows: The number of lines to ignore at the start of each log, such as numeric metadata.

    Returns:
        A dict from the path of each file to its DataFrame. The files of a directory are in natural sort
        order, with "run2" before "run10". A file that was split has one `PiecePath` key per piece, which is
        a `Path` with a `piece_index`, and the index of each piece continues to count the file's rows.

    Raises:
        ValueError: If a file is missing or malformed, or has more than one interpretation. The message
            names the file and the line. Also if `sample_rate` or `max_gap_seconds` is set, and a log has no
            time column with a plausible unit.

    Warns:
        DataWarning: If a directory contains data files that are not read, or resampling drops a label.
    """
    if skip_rows is not None:
        skip_rows = validate_int("skip_rows", skip_rows, min_value=0)
    if sample_rate is not None:
        sample_rate = validate_float("sample_rate", sample_rate, 1e-9, 1e7)
        # An integer rate remains usable as a number of samples.
        sample_rate = int(sample_rate) if sample_rate.is_integer() else sample_rate
    if max_gap_seconds is not None:
        max_gap_seconds = validate_float("max_gap_seconds", max_gap_seconds, 1e-9, math.inf)
    requested_names = validate_names("columns", columns)
    paths = find_files(source)
    progress_stream = select_progress_stream(sys.stderr, verbose=True)
    tables = read_tables(paths, requested_names, progress_stream, skip_rows=skip_rows)
    recordings = {}
    first_names: list[str] = []
    first_audio: Table | None = None
    for path, table in zip(paths, tables, strict=True):
        first_names = first_names or table.names
        if table.is_audio and sample_rate:
            table = replace(table, cells=resample_audio(table.origin, table.cells, sample_rate))
        elif table.is_audio:
            first_audio = first_audio or table
            expected_rate = first_audio.cells.attrs[SAMPLE_RATE_KEY]
            check_audio_rate(table.origin, table.cells, expected_rate, first_audio.origin)
        names = requested_names
        if (
            not names
            and table.has_names
            and table.names != first_names
            and _has_same_names(table, first_names)
        ):
            names = tuple(first_names)
        frame = (table.select_columns(names) if names else table).to_dataframe()
        if table.is_audio:
            recordings[path] = frame
        else:
            recordings |= _apply_timeline(
                path, table.name_columns(names or ()), frame, sample_rate, max_gap_seconds
            )
    return recordings


def _apply_timeline(
    path: Path, table: Table, frame: pd.DataFrame, sample_rate: float | None, max_gap_seconds: float | None
) -> dict[Path, pd.DataFrame]:
    """Resample and split `frame`, the selected columns of the log `table`, or else record its gaps."""
    timeline = compute_timeline(table)
    if not sample_rate and not max_gap_seconds:
        if timeline is not None and len(gap_rows := timeline.find_gap_rows()):
            frame.attrs[GAP_ROWS_KEY] = tuple(gap_rows.tolist())
        return {path: frame}
    if timeline is None:
        raise ValueError(
            f"`{'sample_rate' if sample_rate else 'max_gap_seconds'}` requires a time column with at least "
            f"two different times, but {table.origin} has none. Its columns are {table.names}. Name the "
            "column 'time (s)' or 'time (ms)', or omit the argument if the rows are evenly spaced."
        )
    timeline.check_unit(table.origin, sample_rate, max_gap_seconds)
    if sample_rate:
        axis_names = {timeline.time_of_day_name, *(axis.name for axis in table.time_axes)}
        source_names = {name: table.names[table.find_column(str(name))] for name in frame.columns}
        time_names = {name: source for name, source in source_names.items() if source in axis_names}
        frame, gap_rows = resample_log(
            table.origin, frame, timeline, time_names, sample_rate, max_gap_seconds
        )
    else:
        gap_rows = timeline.find_gap_rows(max_gap_seconds)
    if not max_gap_seconds:
        return {path: frame}
    frame.attrs[MAX_GAP_KEY] = max_gap_seconds
    return split_recording(path, frame, gap_rows)


def _has_same_names(table: Table, names: list[str]) -> bool:
    """Return whether the column names of `table` equal `names`, ignoring case and order."""
    return sorted(map(str.casefold, table.names)) == sorted(map(str.casefold, names))


def read_tables(
    paths: Sequence[Path],
    columns: Sequence[str] | None,
    progress_stream: TextIO | None,
    column_count: int | None = None,
    *,
    skip_rows: int | None = None,
) -> Iterator[Table]:
    """Read recordings one at a time, and check their chronological order and units.

    Args:
        paths: The audio files and logs.
        columns: The requested column names, if any. They resolve ambiguous logs, but are not selected.
        progress_stream: The stream for a progress bar, or None to show none.
        column_count: The expected number of columns if `columns` is empty.
        skip_rows: The number of lines to ignore at the start of each log.

    Yields:
        One table for each of `paths`.

    Raises:
        ValueError: If the total file size exceeds the limit, or a file is unreadable or invalid.
    """
    try:
        file_sizes = [path.stat().st_size for path in paths]
    except OSError as error:
        raise _make_read_error(error.filename, error) from None
    total_size = sum(file_sizes)
    if total_size > _MAX_TOTAL_BYTES:
        raise ValueError(
            f"The recordings total {total_size:,} bytes, which exceeds the limit of {_MAX_TOTAL_BYTES:,}. "
            "Read fewer files at a time, or pass arrays."
        )
    if columns:
        column_count = len(columns)
    seen_names: dict[str, tuple[str, str]] = {}
    with tqdm(
        desc="Reading",
        total=total_size,
        unit="B",
        unit_scale=True,
        file=progress_stream,
        disable=progress_stream is None,
        delay=1,
        leave=False,
    ) as progress_bar:
        for path, file_size in zip(paths, file_sizes, strict=True):
            try:
                if not formats.is_audio(path):
                    table = read_log(path, columns or (), column_count, skip_rows)
                elif skip_rows:
                    raise ValueError(f"skip_rows={skip_rows} applies only to logs, but '{path}' is audio.")
                else:
                    table = Table(f"'{path}'", read_audio(path))
            except OSError as error:
                raise _make_read_error(path, error) from None
            table.check_order()
            table.check_same_units(columns or (), seen_names)
            yield table
            progress_bar.update(file_size)


def _make_read_error(path: PathLike, error: OSError) -> ValueError:
    """Return the `ValueError` that reports `error`, which occurred while reading `path`."""
    return ValueError(f"Cannot read '{path}': {error.strerror}. Check the path.")


def is_path(value: object) -> TypeIs[PathLike]:
    """Return whether `value` is a string or a path-like object."""
    return isinstance(value, str | os.PathLike)


def find_files(source: PathLike | Iterable[PathLike], fallback_suffixes: Sequence[str] = ()) -> list[Path]:
    """Expand files, directories and globs to a list of files.

    Args:
        source: A file, a directory, a glob, or a list of them.
        fallback_suffixes: The suffixes to select in a directory that contains neither logs nor audio.

    Returns:
        The paths of the files, without duplicates.

    Raises:
        ValueError: If `source` has an invalid type, or one of its entries matches no file.

    Warns:
        DataWarning: If a directory contains data files that are not selected.
    """
    entries: list[Any] = [source]
    if isinstance(source, Iterable) and not isinstance(source, str):
        entries = list(source)
    if not entries or not all(map(is_path, entries)):
        raise ValueError(
            f"Expected a file, a directory, a glob or a list of them as recordings. Received: {source!r:.80}."
        )
    # Both are keyed by real path, so that links to one file count once.
    selected_paths: dict[str, Path] = {}
    unselected_paths: dict[str, Path] = {}
    for entry in entries:
        paths, candidates = _expand_path(Path(entry).expanduser(), fallback_suffixes)
        for path in paths:
            selected_paths.setdefault(os.path.realpath(path), path)
        unselected_paths |= {os.path.realpath(path): path for path in set(candidates) - set(paths)}
    skipped_paths = [path for real_path, path in unselected_paths.items() if real_path not in selected_paths]
    if skipped_paths:
        issue_warning(
            f"Skipped {_describe_files(skipped_paths)}. A directory supplies either its audio files or its "
            f"{', '.join(LOG_SUFFIXES)} files. Select files explicitly with a glob or a list."
        )
    return list(selected_paths.values())


def _describe_files(paths: list[Path]) -> str:
    """Return a listing of the first few `paths`, with a count per suffix if it omits any."""
    suffix_counts = Counter(path.suffix.lower() or "no suffix" for path in paths)
    # Rare suffixes come first, so that many files of one format do not hide a label file.
    sorted_paths = sorted(_sort_paths(paths), key=lambda path: suffix_counts[path.suffix.lower()])
    listing = ", ".join(f"'{path}'" for path in sorted_paths[:_MAX_LISTED_FILES])
    if len(paths) <= _MAX_LISTED_FILES:
        return listing
    counts = ", ".join(f"{suffix}: {count:,}" for suffix, count in sorted(suffix_counts.items()))
    return f"{listing} and {len(paths) - _MAX_LISTED_FILES:,} more ({counts})"


def _expand_path(path: Path, fallback_suffixes: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Return the files that `path` selects, and all data files in the directories that it matches."""
    if path.is_file():
        return [path], []
    if path.is_dir():
        candidates = _list_data_files(path)
        files = _select_recordings(candidates)
        if not files:
            files = [candidate for candidate in candidates if candidate.suffix.lower() in fallback_suffixes]
        if not files:
            contents = f" It contains {_describe_files(candidates)}." if candidates else ""
            raise ValueError(
                f"The directory '{path}' contains no audio files and no {', '.join(LOG_SUFFIXES)} files."
                f"{contents} Select the files with a glob, such as '{path / '*.data'}'."
            )
        return files, candidates
    files = []
    candidates = []
    # A glob can match both a directory and its contents. The caller removes the duplicates.
    for match in _sort_paths(map(Path, glob.iglob(str(path), recursive=True))):
        if match.is_dir():
            directory_files = _list_data_files(match)
            candidates += directory_files
            files += _select_recordings(directory_files)
        else:
            files.append(match)
    if not files:
        raise ValueError(f"Cannot read '{path}': no such file or directory. Check the path.")
    return files, candidates


def _select_recordings(paths: list[Path]) -> list[Path]:
    """Return the audio files or the logs in `paths`, whichever are more: audio often has label files."""
    audio_paths = [path for path in paths if formats.has_audio_suffix(path)]
    log_paths = [path for path in paths if path.suffix.lower() in LOG_SUFFIXES]
    return audio_paths if len(audio_paths) >= len(log_paths) else log_paths


def _list_data_files(root: Path) -> list[Path]:
    """Return the data files under `root`. Symbolic links are followed, and each directory is listed once."""
    paths: list[Path] = []
    visited = set(root.resolve().parents)  # A link to an ancestor is a cycle.
    directories = [root]
    links: list[Path] = []
    while directories or links:
        # Links come last, so that a directory with an alias is listed under its real name.
        directory = directories.pop() if directories else links.pop(0)
        if directory.resolve() in visited:
            continue
        visited.add(directory.resolve())
        try:
            children = sorted(path for path in directory.iterdir() if not _NON_DATA_NAME.match(path.name))
        except OSError as error:
            raise _make_read_error(directory, error) from None
        for path in children:
            if path.is_dir():
                (links if path.is_symlink() else directories).append(path)
            elif not path.name.lower().endswith(_NON_DATA_SUFFIXES):
                paths.append(path)
        if len(paths) > _MAX_FILE_COUNT:
            raise ValueError(
                f"The directory '{root}' exceeds the limit of {_MAX_FILE_COUNT:,} files. Pass a subdirectory "
                "or a glob."
            )
    return _sort_paths(paths)


def _sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` in natural sort order, with "run2" before "run10"."""

    def pad_numbers(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda match: match[0].zfill(20), part) for part in path.parts]

    return sorted(paths, key=pad_numbers)
