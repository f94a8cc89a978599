"""Converts the label forms of `evaluate_events` in `validation` to one label per step."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.tflite.conversion.prepare import PreparedModel
from keras_tcn_layers.tflite.datasets.recording_labels import (
    expand_recording_labels,
    has_keyed_labels,
    is_label_pair,
)


def expand_event_labels(
    validation: Any,
    prepared: PreparedModel,
    trigger: Trigger,
    columns: Sequence[str],
    class_names: Sequence[str] | None,
) -> object:
    """Apply `expand_recording_labels`, with steps outside every interval as the trigger's background.

    Args:
        validation: The user's argument.
        prepared: The model.
        trigger: The user's trigger.
        columns: The names of the model's features, or an empty sequence if they are unknown.
        class_names: The names of the first output's channels, if known.

    Returns:
        `(recordings, labels)` for `DatasetLoader`, or `validation` itself if it has another form.

    Raises:
        ExportError: If the labels do not match the recordings.
    """
    signature = prepared.signature
    if not is_label_pair(validation, signature):
        return validation
    y = validation[1]
    is_keyed = has_keyed_labels(validation, signature)
    has_intervals = _contains_intervals(list(y.values()) if is_keyed and isinstance(y, Mapping) else y)
    if not (is_keyed or has_intervals):
        return validation
    multi_hot_width = _count_independent_scores(prepared, trigger) if has_intervals else None
    return expand_recording_labels(validation, signature, columns, class_names, None, multi_hot_width)


def _count_independent_scores(prepared: PreparedModel, trigger: Trigger) -> int | None:
    """Return the width of the first output if it has several scores and no background class, else None."""
    output = prepared.signature.outputs[0]
    shape = prepared.temporal_graph.keras_graph.outputs[0].shape
    class_count = math.prod(size or 1 for size in shape[1 + output.has_time_axis :])
    if class_count == 1 or output.output_type == "categorical" or 0 in (trigger.ignore or ()):
        return None
    # Otherwise the output can still be a softmax, which only its values would show.
    is_independent = (
        output.output_type in ("sigmoid", "binary")
        or trigger.ignore == ()
        or trigger.direction == "below"
        or not trigger.has_shared_threshold
    )
    return class_count if is_independent else None


def _contains_intervals(labels: object) -> bool:
    """Return whether `labels` is a list of `(start, end, class)`, or contains one for some recording.

    >>> [_contains_intervals(y) for y in ([(0, 5, 1)], [[], [[3, 9, "tap"]]], [0, 2, 1], [[0, 1, 0]])]
    [True, True, False, False]
    """
    if not isinstance(labels, list | tuple) or not labels or not isinstance(labels[0], list | tuple):
        return False
    if len(labels[0]) == 3 and all(isinstance(bound, Integral) for bound in labels[0][:2]):
        return max(labels[0][:2]) > 1  # Otherwise this is a one-hot or multi-hot row.
    return any(map(_contains_intervals, labels))
