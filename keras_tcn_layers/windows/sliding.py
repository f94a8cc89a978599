"""`make_windows`: labelled sliding windows from recordings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.types import UNLABELLED
from keras_tcn_layers.validation import validate_bool, validate_choice, validate_int
from keras_tcn_layers.windows.dataset import MAX_ARRAY_BYTES, WindowDataset
from keras_tcn_layers.windows.index import WindowIndex, WindowReader, find_windows
from keras_tcn_layers.windows.label_modes import (
    LabelMode,
    label_events,
    label_last_steps,
    select_labelled_windows,
)
from keras_tcn_layers.windows.recordings import Recording, standardize_recordings


def make_windows(
    recordings: Any,
    length: int,
    labels: Any = None,
    *,
    stride: int = 1,
    label_mode: str = "last",
    columns: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    pad_value: float | None = None,
    return_index: bool = False,
    max_bytes: int = MAX_ARRAY_BYTES,
    batch_size: int = 32,
) -> tuple[Any, ...]:
    """Cut recordings into labelled windows.

    No window spans two recordings or a gap in time, or contains NaN or infinity.

    Args:
        recordings: An array or a DataFrame of shape `(steps, features)` or `(steps,)`, or a list or dict of
            them, such as the result of `read_recordings`.
        length: The number of steps in a window.
        labels: A column name or a list of them, or each recording's labels in a list or dict: one label, an
            array with one label per step, or a list of `(start, end, label)` row intervals with an exclusive
            `end`. A label is a class index, one of `class_names`, or a regression target. The class -1 and
            NaN mean unlabelled.
        stride: The number of steps between the starts of consecutive windows.
        label_mode: "last" uses the label of a window's last step, and "sequence" those of all its steps.
            "event" uses the class of an event of which the window contains over 85 %, or 0 if it contains
            under 35 % of every event, and skips the other windows.
        columns: The feature columns of DataFrames. Defaults to all but the time and label columns.
        class_names: The text labels, in the order of their class indices.
        pad_value: If set, a recording shorter than `length` is padded at its start with this value to form
            one window. By default it is skipped.
        return_index: Whether to also return a `WindowIndex`, with the recording and start of each window.
        max_bytes: The size above which the windows are returned as a dataset.
        batch_size: The batch size of that dataset.

    Returns:
        `(x, y)`, or `(x, y, index)`. `x` is float32 with shape `(windows, length, features)`, and `y` is None
        without `labels`. Above `max_bytes`, `x` is a `WindowDataset` whose batches include the labels and
        `y` is None, so `model.fit(x, y)` accepts both. A labelled dataset is shuffled once, and its `labels`
        attribute and `index` have the same order.

    Raises:
        ValueError: If an argument is invalid, the labels do not match the recordings, or no window is valid.

    Warns:
        DataWarning: If windows, recordings or events are skipped, with the count for each reason.

    >>> x, y = make_windows(np.arange(6), 3, [0, 0, 0, 1, 1, 2], stride=3)
    >>> x[..., 0].tolist(), y.tolist()
    ([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]], [0, 2])
    """
    length = validate_int("length", length)
    mode = LabelMode(validate_choice("label_mode", label_mode, [mode.value for mode in LabelMode]))
    return_index = validate_bool("return_index", return_index)
    max_bytes = validate_int("max_bytes", max_bytes, 2**62, min_value=0)
    batch_size = validate_int("batch_size", batch_size)
    if labels is None and (mode is not LabelMode.LAST or class_names is not None):
        raise ValueError("`label_mode` and `class_names` require `labels`. Received: labels=None.")
    recording_list = standardize_recordings(
        recordings,
        labels,
        columns=columns,
        class_names=class_names,
        default_label=None if mode is LabelMode.EVENT else UNLABELLED,
    )
    if pad_value is not None:
        if not isinstance(pad_value, Real) or not np.isfinite(pad_value):
            raise ValueError(f"`pad_value` must be a finite number. Received: pad_value={pad_value!r}.")
        recording_list = [_pad_recording(recording, length, pad_value) for recording in recording_list]

    index = find_windows(recording_list, length, stride)
    step_labels = [recording.labels for recording in recording_list if recording.labels is not None]
    y = None
    unmatched_count = 0
    if mode is LabelMode.EVENT:
        index, y, unmatched_count = label_events(step_labels, index)
    elif mode is LabelMode.SEQUENCE:
        index = select_labelled_windows(step_labels, index)
    elif step_labels:
        index, y = label_last_steps(step_labels, index)
    index.report_skipped("Reduce `length`, or pass `pad_value` to pad them.")
    if unmatched_count:
        issue_warning(
            f"No window is labelled with {unmatched_count:,} of the events. Reduce stride={stride}, or leave "
            "more valid steps around them."
        )

    x, y, index = _read_windows(recording_list, index, y, max_bytes, batch_size)
    return (x, y, index) if return_index else (x, y)


def _pad_recording(recording: Recording, length: int, pad_value: float) -> Recording:
    """Return `recording` with at least `length` steps, unless it is empty. Padding has the first label."""
    pad_count = length - len(recording.values)
    if not 0 < pad_count < length:
        return recording
    labels = recording.labels
    return replace(
        recording,
        values=np.pad(recording.values, [(pad_count, 0), (0, 0)], constant_values=pad_value),
        labels=None if labels is None else np.concatenate([labels[:1].repeat(pad_count, 0), labels]),
        gap_rows=recording.gap_rows + pad_count,
    )


def _read_windows(
    recordings: Sequence[Recording],
    index: WindowIndex,
    window_labels: np.ndarray | None,
    max_bytes: int,
    batch_size: int,
) -> tuple[np.ndarray | WindowDataset, np.ndarray | None, WindowIndex]:
    """Return `x`, `y` and their index. If `window_labels` is None, `y` has the labels of every step."""
    values = [recording.values for recording in recordings]
    step_labels = [recording.labels for recording in recordings if recording.labels is not None]
    # Whole-number regression targets are indistinguishable from class indices, so floats remain floats.
    label_dtype = "float32" if recordings[0].has_float_labels else None
    label_sequences = []
    if window_labels is None:
        label_sequences = [np.asarray(labels, label_dtype) for labels in step_labels]
    else:
        window_labels = np.asarray(window_labels, label_dtype)

    byte_count = sum(index.compute_byte_count(arrays[0]) for arrays in (values, label_sequences) if arrays)
    is_lazy = byte_count > max_bytes
    if is_lazy and step_labels:
        # `fit` shuffles only the order of a dataset's batches, and consecutive windows are nearly equal.
        order = np.random.default_rng(0).permutation(len(index))
        index = index.select_windows(order)
        window_labels = None if window_labels is None else window_labels[order]
    readers = [WindowReader(arrays, index) for arrays in (values, label_sequences) if arrays]
    if not is_lazy:
        return (
            readers[0].read_windows(),
            readers[1].read_windows() if label_sequences else window_labels,
            index,
        )

    if max_bytes:
        issue_warning(
            f"The {len(index):,} windows require {byte_count:,} bytes, which exceeds "
            f"max_bytes={max_bytes:,}. `x` is therefore a Keras dataset of "
            f"{'shuffled, labelled ' if step_labels else ''}batches, and `y` is None. For arrays, increase "
            "`stride` or `max_bytes`."
        )
    get_batch = partial(_read_batch, readers, window_labels)
    return WindowDataset(get_batch, len(index), batch_size, window_labels), None, index


def _read_batch(
    readers: Sequence[WindowReader], window_labels: np.ndarray | None, window_indices: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the windows at `window_indices` from each of `readers`, followed by their labels."""
    batch = tuple(reader.read_windows(window_indices) for reader in readers)
    return batch if window_labels is None else (*batch, window_labels[window_indices])
