"""Conversion of the user's recordings and labels to arrays with one label per step."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from keras_tcn_layers.runtime import convert_tensors
from keras_tcn_layers.types import UNLABELLED
from keras_tcn_layers.validation import validate_names
from keras_tcn_layers.windows.labels import LabelSource, compute_step_labels


@dataclass(frozen=True, eq=False)
class Recording:
    """One recording as arrays.

    Attributes:
        key: Its key in the user's dict, or its index in the user's list.
        values: The features, with shape `(steps, features)`. They can contain NaN.
        labels: One label per step, as `compute_step_labels` returns them, or None.
        gap_rows: The sorted indices of the steps that follow a gap in time.
        columns: The column labels of the features, if it came from a DataFrame.
        sample_rate: The sample rate that `read_recordings` stored, if any.
        measured_sample_rate: The typical rows per second of its times, if they have a known unit.
        has_float_labels: Whether the user's labels were floating-point numbers.
    """

    key: Hashable
    values: np.ndarray
    labels: np.ndarray | None = None
    gap_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    columns: tuple[Any, ...] | None = None
    sample_rate: float | None = None
    measured_sample_rate: float | None = None
    has_float_labels: bool = False

    @property
    def origin(self) -> str:
        """The description of the recording in messages."""
        return describe_key(self.key)

    def find_missing_rows(self) -> np.ndarray:
        """Return the indices of the steps that contain NaN or infinity."""
        is_finite = np.isfinite(self.values)
        return np.zeros(0, int) if is_finite.all() else np.flatnonzero(~is_finite.all(1))

    def find_segments(self) -> list[tuple[int, int]]:
        """Return the `(start, stop)` of each longest run of steps with no missing value and no gap in time.

        >>> Recording(0, np.array([[1], [np.nan], [1], [1], [1]]), gap_rows=np.array([4])).find_segments()
        [(0, 1), (2, 4), (4, 5)]
        """
        missing_rows = self.find_missing_rows()
        bounds = np.unique(
            np.concatenate([[0, len(self.values)], missing_rows, missing_rows + 1, self.gap_rows])
        )
        is_valid = ~np.isin(bounds[:-1], missing_rows)
        return list(zip(bounds[:-1][is_valid].tolist(), bounds[1:][is_valid].tolist(), strict=True))


def describe_key(key: Hashable) -> str:
    """Return the description in messages of the recording with `key`, such as "recording 'a.csv'"."""
    if hasattr(key, "piece_index"):
        return f"piece {key.piece_index} of recording '{key}'"
    return f"recording '{key}'" if isinstance(key, str | PurePath) else f"recording {key}"


def standardize_recordings(
    recordings: Any,
    labels: Any = None,
    *,
    columns: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    default_label: int | None = UNLABELLED,
    multi_hot_width: int | None = None,
    dtype: str | None = "float32",
    default_columns: Sequence[Any] | None = None,
    argument_name: str = "recordings",
) -> list[Recording]:
    """Convert one or several recordings, and their labels in any form, to arrays.

    Args:
        recordings: An array, a tensor or a DataFrame, an array of rank 3, or an iterable or a mapping of
            recordings.
        labels: None, a column name or a list of them, one label for all recordings, or the labels of each
            recording. A mapping has the keys of `recordings`, or the paths of their files.
        columns: The feature columns of DataFrames. Defaults to all but the time and label columns, in the
            order of the first DataFrame.
        class_names: See `compute_step_labels`.
        default_label: See `compute_step_labels`.
        multi_hot_width: See `compute_step_labels`.
        dtype: The dtype of the values, or None to keep that of each recording.
        default_columns: As `columns`, but ignored for arrays.
        argument_name: The name of `recordings` in error messages.

    Returns:
        The recordings, in order. Their arrays can share memory with the arguments.

    Raises:
        ValueError: If there is no recording, a feature is not numeric, the recordings differ in their
            features or sample rate, or `labels` does not match them.
    """
    class_names = validate_names("class_names", class_names)
    results, sources = parse_recordings(
        recordings,
        labels,
        columns=columns,
        class_names=class_names,
        dtype=dtype,
        default_columns=default_columns,
        argument_name=argument_name,
    )
    if labels is None:
        return results
    step_labels, has_float_labels = compute_step_labels(sources, class_names, default_label, multi_hot_width)
    return [
        replace(result, labels=result_labels, has_float_labels=has_float_labels)
        for result, result_labels in zip(results, step_labels, strict=True)
    ]


def parse_recordings(
    recordings: Any,
    labels: Any,
    *,
    columns: Sequence[str] | None,
    class_names: Sequence[str] | None,
    dtype: str | None,
    default_columns: Sequence[Any] | None,
    argument_name: str = "recordings",
) -> tuple[list[Recording], list[LabelSource]]:
    """Return the recordings without labels, and the part of `labels` for each, if there are any.

    The arguments are those of `standardize_recordings`.
    """
    column_names = validate_names("columns", columns)
    items, is_single = _list_recordings(recordings, argument_name)
    label_columns = _get_label_columns(labels, next(iter(items.values())), class_names)
    feature_columns = column_names or default_columns
    frames = {key: item for key, item in items.items() if _is_dataframe(item)}
    converted_frames = _convert_dataframes(frames, feature_columns, label_columns) if frames else {}
    results: list[Recording] = []
    for key, item in items.items():
        if key in frames:
            results.append(converted_frames[key])
        elif column_names or label_columns:
            raise ValueError(
                f"Column names require DataFrames, but {describe_key(key)} is of type {type(item).__name__}. "
                f"Received: {list(column_names or label_columns)}."
            )
        elif _is_series(item):
            # Its name is not a column name, but its index and `attrs` can show gaps.
            frame = item.to_frame("value").assign(value=_convert_array(key, item)[:, 0])
            results.append(replace(_convert_dataframes({key: frame}, ["value"])[key], columns=None))
        else:
            results.append(Recording(key, _convert_array(key, item)))
    results = _align_features(results)
    check_same_sample_rate(results)
    with np.errstate(over="ignore"):
        results = [replace(result, values=np.asarray(result.values, dtype)) for result in results]
    if labels is None:
        return results, []

    if label_columns:
        sources = [
            LabelSource(_select_labels(key, item, label_columns), describe_key(key), len(item))
            for key, item in items.items()
        ]
    else:
        if isinstance(recordings, Mapping) and _is_series(labels) and set(labels.index) == set(items):
            labels = labels.to_dict()
        sources = _assign_labels(labels, items, results, is_single)
        if not feature_columns:
            results = _drop_label_columns(results, items, sources)
    return results, sources


def check_same_sample_rate(recordings: Sequence[Recording]) -> None:
    """Raise a `ValueError` if `recordings` have different known sample rates."""
    origins = {item.sample_rate: item.origin for item in reversed(recordings) if item.sample_rate}
    if len(origins) > 1:
        listing = ", ".join(f"{rate:g} Hz in {origin}" for rate, origin in sorted(origins.items())[:4])
        raise ValueError(
            f"The recordings must have one sample rate. Received: {listing}. Pass the same `sample_rate` to "
            "each call of `read_recordings`."
        )


def _is_dataframe(value: object) -> bool:
    """Return whether `value` is a pandas DataFrame, without importing pandas."""
    return hasattr(value, "columns") and hasattr(value, "iloc")


def _is_series(value: object) -> bool:
    """Return whether `value` is a pandas Series, without importing pandas."""
    return hasattr(value, "iloc") and not _is_dataframe(value)


def _list_recordings(recordings: Any, argument_name: str) -> tuple[dict[Hashable, Any], bool]:
    """Return the recordings by key, and whether `recordings` is one recording instead of a collection."""
    if hasattr(recordings, "shape"):
        is_single = len(recordings.shape) != 3
    elif isinstance(recordings, list | tuple) and recordings:
        # Nested lists of numbers have the meaning of the equivalent array.
        is_single = not getattr(recordings[0], "shape", ()) and np.array(recordings[0], object).ndim < 2
    else:
        is_single = isinstance(recordings, str) or not isinstance(recordings, Iterable)
    if is_single:
        return {0: recordings}, True
    items = dict(recordings) if isinstance(recordings, Mapping) else dict(enumerate(recordings))
    if not items:
        raise ValueError(f"`{argument_name}` must contain at least one recording. Received: none.")
    return items, False


def _convert_array(key: Hashable, item: Any) -> np.ndarray:
    """Return the array-like `item` as a numeric array of shape `(steps, features)`."""
    try:
        array = np.asarray(item if isinstance(item, list | tuple) else convert_tensors(item))
        if array.dtype.kind == "O":
            array = array.astype("float64")
    except TypeError, ValueError:
        array = None
    if array is None or array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or 0 in array.shape[1:]:
        received = f"shape {array.shape}" if array is not None and array.ndim > 2 else f"{item!r:.60}"
        raise ValueError(
            f"Expected a numeric array or a DataFrame of shape `(steps, features)` as {describe_key(key)}. "
            f"Received: {received}. To read files, use `read_recordings`."
        )
    return array[:, None] if array.ndim == 1 else array


def _convert_dataframes(
    frames: Mapping[Hashable, Any], columns: Sequence[Any] | None, label_columns: Sequence[str] = ()
) -> dict[Hashable, Recording]:
    """Return the features and the time gaps of `frames`. `columns` defaults to all but times and labels."""
    from keras_tcn_layers.io.gaps import analyze_times, get_time_column_names, wrap_in_table

    excluded_columns: set[Any] = set(label_columns)
    times = {}
    for key, frame in frames.items():
        table = wrap_in_table(frame)
        times[key] = analyze_times(table)
        # A column is excluded if it contains times in any frame, because one row cannot identify them.
        excluded_columns.update(() if columns else get_time_column_names(table))
    return {
        key: _convert_dataframe(
            key,
            frame,
            columns or [name for name in frame.columns if name not in excluded_columns],
            *times[key],
        )
        for key, frame in frames.items()
    }


def _convert_dataframe(
    key: Hashable,
    frame: Any,
    columns: Sequence[Any],
    gap_rows: np.ndarray,
    measured_sample_rate: float | None,
) -> Recording:
    """Return the feature `columns` of `frame` as a recording, with the result of `analyze_times`."""
    if frame.columns.has_duplicates:
        raise ValueError(f"The columns of {describe_key(key)} have duplicate names: {list(frame.columns)}.")
    features = _select_columns(key, frame, columns)
    invalid_names = [name for name, dtype in features.dtypes.items() if dtype.kind not in "biuf"]
    if (invalid_names and len(frame)) or not columns:
        problem = f"the non-numeric columns {invalid_names}" if columns else "only time and label columns"
        raise ValueError(
            f"Features must be numeric, but {describe_key(key)} has {problem}. Pass the names of the "
            "features as `columns`."
        )
    values = features.to_numpy()
    if values.dtype.kind == "O":  # Booleans beside numbers, or nullable dtypes.
        values = features.to_numpy("float64", na_value=np.nan)
    return Recording(
        key,
        values,
        gap_rows=gap_rows,
        columns=tuple(features.columns),
        sample_rate=frame.attrs.get("sample_rate"),
        measured_sample_rate=measured_sample_rate,
    )


def _select_columns(key: Hashable, frame: Any, names: Sequence[Any]) -> Any:
    """Return the columns of `frame` whose labels equal `names` as strings."""
    indices = {str(label): index for index, label in enumerate(frame.columns.tolist())}
    for name in names:
        if str(name) not in indices:
            raise ValueError(
                f"There is no column {name!r} in {describe_key(key)}. Its columns are {list(frame.columns)}."
            )
    selection = [indices[str(name)] for name in names]
    return frame if selection == list(range(frame.shape[1])) else frame.take(selection, axis=1)


def _align_features(recordings: Sequence[Recording]) -> list[Recording]:
    """Check that `recordings` have the same features, and order named ones as in the first DataFrame."""
    reference = next((item for item in recordings if item.columns), recordings[0])
    expected = reference.columns or ()
    aligned = []
    for item in recordings:
        if item.columns and item.columns != expected and set(item.columns) == set(expected):
            order = [item.columns.index(name) for name in expected]
            item = replace(item, values=item.values[:, order], columns=expected)
        if item.columns not in (None, expected) or item.values.shape[1] != reference.values.shape[1]:
            descriptions = [
                f"{list(other.columns) if other.columns else other.values.shape[1]} in {other.origin}"
                for other in (reference, item)
            ]
            raise ValueError(
                f"The recordings must have the same features. Received: {' and '.join(descriptions)}. Select "
                "the same columns from each, with the shape `(steps, features)`."
            )
        aligned.append(item)
    return aligned


def _get_label_columns(labels: Any, first_item: Any, class_names: Sequence[str] | None) -> list[str]:
    """Return the column names in `labels`, or an empty list if it contains the labels themselves."""
    columns = list(first_item.columns) if _is_dataframe(first_item) else []
    if isinstance(labels, str):
        return [labels] if labels in columns or labels not in (class_names or ()) else []
    if isinstance(labels, list | tuple) and all(isinstance(name, str) and name in columns for name in labels):
        return list(labels)
    return []


def _drop_label_columns(
    recordings: list[Recording], items: Mapping[Hashable, Any], sources: Sequence[LabelSource]
) -> list[Recording]:
    """Return `recordings` without the features that were passed as labels, as in `frame["label"]`."""
    names = recordings[0].columns or ()
    if not all(map(_is_dataframe, items.values())):
        return recordings
    pairs = list(zip(items.values(), (source.labels for source in sources), strict=True))
    label_names = {name for name in names if all(_is_label_column(*pair, name) for pair in pairs)}
    # A constant array, such as the zeros of normal data, can equal a feature by chance.
    if all(isinstance(labels, np.ndarray) for _, labels in pairs):
        frames = items.values()
        label_names = {name for name in label_names if len(set().union(*(x[name] for x in frames))) > 1}
    indices = [index for index, name in enumerate(names) if name not in label_names]
    # An autoencoder's labels are all of its features.
    if not label_names or not indices:
        return recordings
    columns = tuple(names[index] for index in indices)
    return [replace(item, values=item.values[:, indices], columns=columns) for item in recordings]


def _is_label_column(frame: Any, labels: Any, name: Any) -> bool:
    """Return whether `labels` is the column `name` of `frame`, or a DataFrame that contains it."""
    if isinstance(labels, np.ndarray):
        values = frame[name].to_numpy("float64", na_value=np.nan)
        return labels.dtype.kind in "biuf" and np.array_equal(labels, values, equal_nan=True)
    labels = labels.to_frame() if _is_series(labels) else labels
    # A shifted or transformed column keeps its name, and the original remains a feature.
    return _is_dataframe(labels) and name in labels and labels[name].equals(frame[name])


def _select_labels(key: Hashable, frame: Any, label_columns: Sequence[str]) -> np.ndarray:
    """Return the `label_columns` of `frame` as an array, with None or NaN for a missing value."""
    selection = _select_columns(key, frame, label_columns)
    labels = selection.to_numpy()
    return selection.astype(object).to_numpy(na_value=None) if labels.dtype.kind == "O" else labels


def _assign_labels(
    labels: Any, items: Mapping[Hashable, Any], recordings: Sequence[Recording], is_single: bool
) -> list[LabelSource]:
    """Return the part of `labels` that belongs to each of `recordings`, which came from `items`."""
    if isinstance(labels, Mapping):
        if all(isinstance(key, Path) for key in items):
            labels = {Path(key) if isinstance(key, str) else key: entry for key, entry in labels.items()}
        return [_look_up_labels(labels, items[recording.key], recording) for recording in recordings]
    entries: Any
    if isinstance(labels, str) or not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) == 0:
        entries = [labels] * len(recordings)
    else:
        entries = labels if isinstance(labels, list | tuple) or hasattr(labels, "shape") else list(labels)
        if len(recordings) == 1 and not _is_singleton_list(entries, is_single):
            entries = [entries]
        elif hasattr(entries, "shape"):
            entries = np.asarray(convert_tensors(entries))
    if len(entries) != len(recordings):
        raise ValueError(
            f"`labels` must have one entry for each of the {len(recordings):,} recordings: a label, an array "
            f"with one label per step, or a list of intervals. Received: {len(entries):,} entries."
        )
    return [
        LabelSource(entry, recording.origin, len(recording.values))
        for entry, recording in zip(entries, recordings, strict=True)
    ]


def _is_singleton_list(labels: Any, is_single: bool) -> bool:
    """Return whether `labels` wraps the labels of one recording, instead of being those labels."""
    if len(labels) != 1:
        return False
    # One row of three values is an interval.
    is_interval = np.array(labels, object).shape == (1, 3)
    return not is_interval or (not is_single and not isinstance(next(iter(labels)), tuple))


def _look_up_labels(labels: Mapping[Any, Any], item: Any, recording: Recording) -> LabelSource:
    """Return the entry of `labels` for `recording`, by its key or by the file that it is a piece of."""
    if recording.key in labels:
        return LabelSource(labels[recording.key], recording.origin, len(recording.values))
    if _is_dataframe(item):
        from keras_tcn_layers.io.pieces import FILE_ROW_COUNT_KEY, PATH_KEY

        if PATH_KEY in item.attrs and (path := Path(item.attrs[PATH_KEY])) in labels:
            if np.isscalar(labels[path]):
                return LabelSource(labels[path], recording.origin, len(item))
            rows = _get_file_rows(item, recording)
            return LabelSource(labels[path], describe_key(path), item.attrs[FILE_ROW_COUNT_KEY], rows)
    raise ValueError(
        f"`labels` has no entry for {recording.origin}, whose key is {recording.key!r}. Its first keys are "
        f"{list(labels)[:3]}. Use the label -1 for an unlabelled recording."
    )


def _get_file_rows(piece: Any, recording: Recording) -> np.ndarray:
    """Return the row of its file that each row of the DataFrame `piece` came from."""
    is_index_reset = getattr(recording.key, "piece_index", 0) > 0 and 0 in piece.index
    if piece.index.dtype.kind not in "iu" or is_index_reset:
        raise ValueError(
            f"The index of {recording.origin} no longer contains its row numbers in the file, which the "
            "file's labels refer to. Keep the index that `read_recordings` returns."
        )
    return piece.index.to_numpy()
