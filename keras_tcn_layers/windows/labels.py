"""Conversion of labels per recording, per step or per interval to one label per step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_tcn_layers.runtime import convert_tensors
from keras_tcn_layers.types import UNLABELLED

BACKGROUND = 0
# Labels are parsed as float32, which represents every integer up to this value.
_MAX_CLASS_INDEX = 2**24
_UNLABELLED_TEXT = ("", "-1", "nan", "None", "<NA>")
_MAX_LISTED_NAMES = 50


@dataclass(frozen=True)
class LabelSource:
    """The user's labels for one recording.

    Attributes:
        labels: A scalar, an array-like with one label per step, or `(start, end, label)` intervals.
        origin: The description of the recording in error messages.
        step_count: The number of steps that `labels` describes.
        rows: The steps that the recording contains, if it is only a part of those that `labels` describes.
    """

    labels: Any
    origin: str
    step_count: int
    rows: np.ndarray | None = None


@dataclass(frozen=True)
class _ParsedLabels:
    """Labels in their original form, with one of `values` per step, per interval or per recording."""

    values: np.ndarray
    bounds: np.ndarray | None = None


def compute_step_labels(
    sources: Sequence[LabelSource],
    class_names: Sequence[str] | None,
    default_label: int | None,
    multi_hot_width: int | None = None,
) -> tuple[list[np.ndarray], bool]:
    """Convert the labels of each recording to one label per step.

    Labels are class indices if all of them are whole numbers of at least -1. Otherwise they are
    regression targets.

    Args:
        sources: The labels of each recording.
        class_names: The text labels, in the order of their class indices.
        default_label: The label of steps outside every interval. None means the background class 0, unless
            an interval has that class, in which case those steps are unlabelled.
        multi_hot_width: The number of independent classes, if class 0 is not the background. Intervals then
            become multi-hot rows and may overlap, and a recording whose only label is 0 has no events.

    Returns:
        An array of shape `(steps,)` or `(steps, k)` for each recording, and whether any label had a
        floating-point dtype. Class indices are int32, with -1 where unlabelled. Regression targets are
        float32, with NaN where unlabelled.

    Raises:
        ValueError: If labels have an invalid form, or do not match their recording or `class_names`.

    >>> compute_step_labels([LabelSource([(1, 3, 2)], "recording 0", 4)], None, -1)[0]
    [array([-1,  2,  2, -1], dtype=int32)]
    """
    parsed = [_parse_labels(source) for source in sources]
    has_floats = any(item.values.dtype.kind == "f" and item.values.size for item in parsed)
    if class_names is None:
        _check_no_text([item.values for item in parsed])
    values = [
        _encode_labels(item.values, class_names, source.origin)
        for item, source in zip(parsed, sources, strict=True)
    ]
    if default_label is None:
        has_background_interval = any(
            item.bounds is not None and (labels == BACKGROUND).any()
            for item, labels in zip(parsed, values, strict=True)
        )
        default_label = UNLABELLED if has_background_interval else BACKGROUND
    fill_value: float = np.nan if default_label == UNLABELLED else default_label
    if all(map(_has_only_class_indices, values)):
        values = [np.nan_to_num(labels, nan=UNLABELLED).astype("int32") for labels in values]
        fill_value = default_label
    elif multi_hot_width:
        raise ValueError("`labels` must contain class indices. Received: fractions, or values below -1.")
    has_class_indices = any(
        item.bounds is None and labels.ndim < 2 and labels.max(initial=0) > 0
        for item, labels in zip(parsed, values, strict=True)
    )

    step_labels = []
    for source, item, labels in zip(sources, parsed, values, strict=True):
        if multi_hot_width and item.bounds is not None:
            labels = _expand_to_multi_hot(item.bounds, labels, source, multi_hot_width)
        elif multi_hot_width and labels.ndim < 2 and not has_class_indices:
            labels = np.broadcast_to(labels[..., None], (source.step_count, multi_hot_width))
        elif item.bounds is not None:
            labels = _expand_intervals(item.bounds, labels, source, fill_value)
        elif labels.ndim == 0:
            labels = np.broadcast_to(labels, source.step_count)
        step_labels.append(labels if source.rows is None else labels[source.rows])
    if len({labels.shape[1:] for labels in step_labels}) > 1:
        raise ValueError(
            "`labels` must have the same number of columns for every recording. Received: shapes "
            f"{sorted({labels.shape for labels in step_labels})[:4]}."
        )
    return step_labels, has_floats


def find_unlabelled(labels: np.ndarray) -> np.ndarray:
    """Return whether each row of `labels`, a result of `compute_step_labels`, has a missing label."""
    is_missing = np.isnan(labels) if labels.dtype.kind == "f" else labels == UNLABELLED
    return is_missing.any(1) if labels.ndim == 2 else is_missing


def _parse_labels(source: LabelSource) -> _ParsedLabels:
    """Determine the form of `source.labels`, and convert them to arrays."""
    labels = source.labels
    is_list = isinstance(labels, list | tuple)
    try:
        array = np.asarray(labels if is_list else convert_tensors(labels))
    except ValueError:
        raise _make_form_error(source, f"a nested list of unequal lengths, {labels!r:.60}") from None
    if array.ndim == 0:
        return _ParsedLabels(array)
    if len(array) == 0:
        return _ParsedLabels(np.zeros(0, int), np.zeros((0, 2), int))
    has_step_count = len(array) == source.step_count
    if array.shape[1:] == (3,) and (not has_step_count or (is_list and isinstance(labels[0], tuple))):
        # An object array keeps the bounds numeric beside text labels, and integer labels beside float bounds.
        rows = np.array(labels if is_list else array, object)
        return _ParsedLabels(np.array(rows[:, 2].tolist()), _validate_bounds(rows[:, :2], source))
    if not has_step_count or array.ndim > 2:
        raise _make_form_error(source, f"shape {array.shape}")
    return _ParsedLabels(array[:, 0] if array.shape[1:] == (1,) else array)


def _make_form_error(source: LabelSource, received: str) -> ValueError:
    """Return the error for labels that have none of the valid forms."""
    return ValueError(
        f"The labels of {source.origin} must be one label, one label for each of its {source.step_count:,} "
        f"steps, a column name, or a list of `(start, end, class)` intervals. Received: {received}."
    )


def _validate_bounds(rows: np.ndarray, source: LabelSource) -> np.ndarray:
    """Return the `(start, end)` pairs in `rows` as integers, and check that they are within the recording."""
    try:
        bounds = rows.astype("float64")
    except TypeError, ValueError:
        bounds = np.full(rows.shape, np.nan)
    starts, ends = bounds.T
    is_valid = (bounds == bounds.round()).all(1) & (starts >= 0) & (starts < ends)
    is_valid &= ends <= source.step_count
    if not is_valid.all():
        start, end = rows[is_valid.argmin()]
        raise ValueError(
            f"Each interval of {source.origin} must be `(start, end, class)`, with row indices that satisfy "
            f"0 <= start < end <= {source.step_count:,}. Received: start={start}, end={end}. `end` is "
            "exclusive. To convert seconds to rows, use `round(seconds * sample_rate)`."
        )
    return bounds.astype("int64")


def _expand_intervals(
    bounds: np.ndarray, labels: np.ndarray, source: LabelSource, fill_value: float
) -> np.ndarray:
    """Return one label per step, which is `fill_value` outside `bounds`. Conflicting overlaps raise."""
    step_labels = np.full(source.step_count, fill_value, labels.dtype)
    covered_end = 0
    for index in np.argsort(bounds[:, 0], kind="stable"):
        start, end = bounds[index]
        if start < covered_end and step_labels[start] != labels[index]:
            raise ValueError(
                f"Intervals of {source.origin} with the labels {step_labels[start]} and {labels[index]} "
                f"overlap at row {start:,}. `end` is exclusive. For simultaneous classes, pass multi-hot "
                "labels of shape `(steps, classes)`."
            )
        step_labels[max(start, covered_end) : end] = labels[index]
        covered_end = max(covered_end, end)
    return step_labels


def _expand_to_multi_hot(
    bounds: np.ndarray, classes: np.ndarray, source: LabelSource, class_count: int
) -> np.ndarray:
    """Return multi-hot rows that are 0 outside `bounds`. An interval of class -1 is unlabelled."""
    if classes.max(initial=0) >= class_count:
        raise ValueError(
            f"The class of an interval must be a column of the scores, from 0 to {class_count - 1}. "
            f"Received: class {classes.max()} for {source.origin}."
        )
    rows = np.zeros((source.step_count, class_count), "int32")
    for start, end in bounds[classes == UNLABELLED]:
        rows[start:end] = UNLABELLED
    for (start, end), class_index in zip(bounds, classes, strict=True):
        if class_index != UNLABELLED:
            rows[start:end, class_index] = 1
    return rows


def _convert_to_numbers(labels: np.ndarray) -> np.ndarray | None:
    """Return `labels` as float32, with NaN for None, or None if they contain anything but numbers."""
    if labels.dtype.kind not in "biufO":
        return None
    if labels.dtype.kind == "O" and any(isinstance(label, str) for label in labels.flat):
        return None
    try:
        with np.errstate(over="ignore"):
            return labels.astype("float32")
    except TypeError, ValueError:
        return None


def _list_text(labels: np.ndarray) -> list[str]:
    """Return the flattened `labels` as strings."""
    return list(map(str, labels.ravel().tolist()))


def _check_no_text(label_arrays: Sequence[np.ndarray]) -> None:
    """Raise a `ValueError` that lists the text labels in `label_arrays`, if there are any."""
    text_arrays = [
        labels
        for labels in label_arrays
        if labels.dtype.kind not in "biuf" and _convert_to_numbers(labels) is None
    ]
    if text_arrays:
        names = sorted({name for labels in text_arrays for name in _list_text(labels)} - {*_UNLABELLED_TEXT})
        # Indices inferred from the data would differ between a training set and a test set.
        raise ValueError(
            "Text labels require `class_names`, which assigns their class indices. Pass the same list for "
            f"training and test data, such as class_names={names[:_MAX_LISTED_NAMES]}. For events, list "
            "the background class first."
        )


def _encode_labels(labels: np.ndarray, class_names: Sequence[str] | None, origin: str) -> np.ndarray:
    """Return `labels` as float32, with each of `class_names` replaced by its index."""
    numbers = _convert_to_numbers(labels)
    if numbers is None:
        indices = dict.fromkeys(_UNLABELLED_TEXT, UNLABELLED)
        indices |= {name: index for index, name in enumerate(class_names or ())}
        try:
            return np.array([indices[name] for name in _list_text(labels)], "float32").reshape(labels.shape)
        except KeyError as error:
            raise ValueError(
                f"The label {error} of {origin} is not in class_names={list(class_names or ())}. Add it, or "
                "replace it with an empty string to leave its steps unlabelled."
            ) from None
    if str(UNLABELLED) in (class_names or ()) and (numbers == UNLABELLED).any():
        raise ValueError(
            f"The labels of {origin} contain the number -1, which means unlabelled, but class_names="
            f"{list(class_names or ())} lists it as a class. Convert the labels to strings or class indices."
        )
    if np.isinf(numbers).any():
        raise ValueError(f"The labels of {origin} contain infinity. Use NaN for an unlabelled step.")
    if class_names and (not _has_only_class_indices(numbers) or (numbers >= len(class_names)).any()):
        raise ValueError(
            f"With {len(class_names)} `class_names`, numeric labels must be class indices from 0 to "
            f"{len(class_names) - 1}, or -1. The labels of {origin} range from {np.nanmin(numbers):g} to "
            f"{np.nanmax(numbers):g}."
        )
    return numbers


def _has_only_class_indices(labels: np.ndarray) -> bool:
    """Return whether each of the float `labels` is a class index, -1 or NaN."""
    is_class = (labels == labels.round()) & (labels >= UNLABELLED) & (labels < _MAX_CLASS_INDEX)
    return bool((is_class | np.isnan(labels)).all())
