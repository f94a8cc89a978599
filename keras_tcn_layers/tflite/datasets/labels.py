"""Alignment of labels and sample weights with the windows of recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from keras_tcn_layers.errors import ExportError, issue_warning
from keras_tcn_layers.tflite.datasets.loader import LABEL_KEYS
from keras_tcn_layers.tflite.datasets.segments import Recordings, SourceMap
from keras_tcn_layers.tflite.spec.signature import OutputSpec, Signature
from keras_tcn_layers.types import UNLABELLED

type _LabelUnit = Literal["window", "step", "recording", "future"]


@dataclass(frozen=True)
class Labels:
    """The labels of one model output.

    Attributes:
        values: One label per `unit`, concatenated over the recordings.
        unit: What one label applies to. With "future", `values` contains the steps of the recordings, and
            the label of a window is the `horizon` steps that follow it.
        recordings: The labelled recordings.
        horizon: The number of forecast steps, if `unit` is "future".
        weights: The sample weights, whose unit may differ from that of the labels.
    """

    values: np.ndarray
    unit: _LabelUnit
    recordings: Recordings
    horizon: int = 0
    weights: Labels | None = None

    @property
    def is_per_window(self) -> bool:
        """Whether there is one label per window, and likewise for any sample weights."""
        return self.unit == "window" and (self.weights is None or self.weights.is_per_window)

    @property
    def is_per_recording(self) -> bool:
        """Whether there is one label per recording."""
        return self.unit == "recording"

    def with_recordings(self, recordings: Recordings) -> Labels:
        """Return a copy for `recordings`, which must contain the same windows in the same order."""
        weights = None if self.weights is None else self.weights.with_recordings(recordings)
        return replace(self, recordings=recordings, weights=weights)

    def select_labels(
        self,
        recording_indices: np.ndarray,
        end_steps: np.ndarray,
        output: OutputSpec,
        signature: Signature,
        output_shape: tuple[int, ...],
    ) -> np.ndarray:
        """Return the labels of the given windows.

        For example, with a window of 4 steps, `end_steps=[6]` selects steps 2 to 5 of a recording. Their
        label is that of window 2 or of step 5, and their forecast target starts at step 6.

        Args:
            recording_indices: The recording of each window.
            end_steps: The exclusive end of each window within its recording.
            output: The output that the labels belong to.
            signature: The signature of the TFLite model.
            output_shape: The shape of the output for these windows. Only the length of a sequence is read.

        Returns:
            An array with one entry per window on its first axis.
        """
        offsets = self.recordings.offsets[recording_indices]
        if self.unit == "future":
            return self.values[(offsets + end_steps)[:, None] + np.arange(self.horizon)]
        if self.unit == "step":
            last_rows = offsets + end_steps - 1
            if not output.has_time_axis:
                return self.values[last_rows]
            rows = last_rows[:, None] - signature.delay + np.arange(1 - output_shape[1], 1)
            return self.values[np.maximum(rows, offsets[:, None])]
        if self.unit == "window":
            window_counts = _count_windows(self.recordings)
            window_offsets = np.cumsum(window_counts) - window_counts
            labels = self.values[window_offsets[recording_indices] + end_steps - (signature.window or 1)]
        else:
            labels = self.values[recording_indices]
        # A stream returns only `span` steps of a sequence, which end `delay` steps before the window does.
        if output.has_time_axis and signature.chunk and labels.ndim > 1 and labels.shape[1] > signature.span:
            return labels[:, -signature.delay - signature.span : -signature.delay or None]
        return labels


def align_labels(
    label_items: Sequence[object],
    recordings: Recordings,
    outputs: Sequence[OutputSpec],
    class_names: Sequence[str] | None,
    weight_items: Sequence[object] = (),
) -> dict[int, Labels]:
    """Assign the user's labels and sample weights to the model's outputs, and infer their unit.

    Args:
        label_items: The labels of each item of the data, as in `LabelledData.labels`.
        recordings: The recordings that the labels belong to.
        outputs: The model's outputs.
        class_names: The class names in index order, which are required for string labels.
        weight_items: The sample weights of each item, as in `LabelledData.weights`.

    Returns:
        The labels by output index. Outputs without labels are omitted.

    Raises:
        ExportError: If no output has labels, or the labels or weights have invalid shapes or values.
    """
    labels_by_output = {}
    for output_index, output in enumerate(outputs):
        output_items = [_select_output_values(item, output_index, outputs) for item in label_items]
        if output_items and all(item is not None for item in output_items):
            values, unit = _align_values(output_items, recordings, f"The labels of output '{output.name}'")
            weights = _align_weights(weight_items, recordings, output_index, outputs)
            numeric_values = _encode_labels(values, output, class_names)
            labels_by_output[output_index] = Labels(numeric_values, unit, recordings, weights=weights)

    output_names = [output.name for output in outputs]
    if not labels_by_output:
        raise ExportError(
            f"`validation` has no labels for the outputs {output_names}. Pass `(x, y)`, a dataset of such "
            "pairs, or an .npz file with arrays `x` and `y`."
        )
    first_item = label_items[0]
    if isinstance(first_item, Mapping):
        used_keys = {_find_label_key(first_item, output_index, outputs) for output_index in labels_by_output}
        if unused_keys := [key for key in first_item if key not in used_keys]:
            issue_warning(
                f"The arrays {unused_keys} were not scored: the model's outputs are named {output_names}."
            )
    return labels_by_output


def _find_label_key(
    arrays: Mapping[object, object], output_index: int, outputs: Sequence[OutputSpec]
) -> object:
    """Return the key in `arrays` for `output_index`, or None. A key such as "y" means the first output."""
    output_names = [output.name for output in outputs]
    if output_names[output_index] in arrays:
        return output_names[output_index]
    keys = [key for key in arrays if key not in output_names]
    if len(arrays) > 1:
        keys = [key for key in keys if str(key).lower().startswith(LABEL_KEYS)]
    return keys[0] if output_index == 0 and len(keys) == 1 else None


def _select_output_values(item: object, output_index: int, outputs: Sequence[OutputSpec]) -> object:
    """Return the labels or sample weights in `item` that belong to `output_index`, or None."""
    if isinstance(item, Mapping):
        return item.get(_find_label_key(item, output_index, outputs))
    if len(outputs) == 1:
        return item
    if isinstance(item, list | tuple) and len(item) == len(outputs):
        return item[output_index]
    return item if output_index == 0 else None


def _align_weights(
    items: Sequence[object], recordings: Recordings, output_index: int, outputs: Sequence[OutputSpec]
) -> Labels | None:
    """Return the sample weights of `output_index`. As in Keras, a single array applies to every output."""
    output_items = [
        _select_output_values(item, output_index, outputs)
        if isinstance(item, Mapping | list | tuple)
        else item
        for item in items
    ]
    if all(item is None for item in output_items):
        return None
    description = f"The sample weights of output '{outputs[output_index].name}'"
    weights, unit = _align_values(output_items, recordings, description)
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ExportError(f"{description} must be finite, non-negative numbers.")
    return Labels(weights.astype("float64"), unit, recordings)


def _align_values(
    items: Sequence[object], recordings: Recordings, description: str
) -> tuple[np.ndarray, _LabelUnit]:
    """Return `items` as one array with an entry for each window, step or recording, and that unit."""
    source_map = recordings.source_map
    if source_map is None:
        return _infer_unit(items, recordings, description)
    source_recordings = replace(recordings, lengths=source_map.source_lengths, sources=None, source_map=None)
    try:
        values, unit = _infer_unit(items, source_recordings, description)
    except ExportError as source_error:
        # The labels can also be at the model's sample rate, or already omit the windows that span a gap.
        try:
            return _infer_unit(items, recordings, description)
        except ExportError:
            raise source_error from None
    return values[_map_label_indices(source_map, source_recordings, recordings, unit)], unit


def _map_label_indices(
    source_map: SourceMap, source_recordings: Recordings, recordings: Recordings, unit: _LabelUnit
) -> np.ndarray:
    """Return, for each `unit` of `recordings`, the index of its label among those of `source_recordings`."""
    if unit == "recording":
        return source_map.indices
    # The label of a window is located by its last step.
    first_step = (recordings.data_spec.window or 1) - 1 if unit == "window" else 0
    label_counts = np.maximum(source_recordings.lengths - first_step, 0)
    offsets = (np.cumsum(label_counts) - label_counts)[source_map.indices]
    return np.concatenate(
        [
            offset
            + np.maximum(source_map.get_source_rows(index, np.arange(first_step, length)) - first_step, 0)
            for index, (offset, length) in enumerate(zip(offsets, recordings.lengths, strict=True))
        ]
    )


def _infer_unit(
    items: Sequence[object], recordings: Recordings, description: str
) -> tuple[np.ndarray, _LabelUnit]:
    """Return `items` as one array, and the unit of `recordings` whose count equals the array's length."""
    # A single list may contain one array per recording, and their lengths may differ.
    if len(items) == 1 and isinstance(items[0], list | tuple):
        items = items[0]
    arrays = [np.asarray(item) for item in items]
    lengths = recordings.lengths
    has_scalars = any(y.ndim == 0 for y in arrays)
    if len(arrays) == len(lengths) > 1 and not has_scalars:
        _check_label_counts(np.array([len(y) for y in arrays]), recordings, description)

    # An item may be one label or a batch of labels, and a batch may have shape `(recordings, steps, ...)`.
    candidates = []
    if (len(arrays) > 1 or has_scalars) and len({y.shape for y in arrays}) == 1:
        candidates.append(np.stack(arrays))
    if not has_scalars and len({y.shape[1:] for y in arrays}) == 1:
        candidates.append(np.concatenate(arrays))
    candidates += [
        y.reshape(-1, *y.shape[2:]) for y in candidates if y.shape[:2] == (len(lengths), lengths[0])
    ]

    counts_by_unit: dict[_LabelUnit, int] = {}
    if not recordings.data_spec.is_unbounded:
        counts_by_unit["window"] = int(_count_windows(recordings).sum())
    counts_by_unit["step"] = int(lengths.sum())
    counts_by_unit["recording"] = len(lengths)
    for unit, unit_count in counts_by_unit.items():
        for y in candidates:
            if len(y) == unit_count:
                return y, unit
    expected = " or ".join(f"per {unit} ({unit_count:,})" for unit, unit_count in counts_by_unit.items())
    actual_shape = candidates[0].shape if candidates else [y.shape for y in arrays[:3]]
    raise ExportError(f"{description} must have one entry {expected}. Received: shape {actual_shape}.")


def _check_label_counts(counts: np.ndarray, recordings: Recordings, description: str) -> None:
    """Raise an `ExportError` if the per-recording label `counts` match only in total, as after reordering."""
    for expected_counts in (_count_windows(recordings), recordings.lengths):
        mismatches = np.flatnonzero(counts != expected_counts)
        if len(mismatches) and counts.sum() == expected_counts.sum() and np.ptp(counts):
            raise ExportError(
                f"{description} do not match the recordings. Expected {expected_counts[mismatches[0]]:,} for "
                f"{recordings.describe_recordings(mismatches[:1])}. Received: {counts[mismatches[0]]:,}."
            )


def _count_windows(recordings: Recordings) -> np.ndarray:
    """Return the number of windows in each of `recordings`, at a stride of one step."""
    return np.maximum(recordings.lengths - (recordings.data_spec.window or 1) + 1, 0)


def _encode_labels(y: np.ndarray, output: OutputSpec, class_names: Sequence[str] | None) -> np.ndarray:
    """Return the labels `y` as finite numbers, with each string replaced by its index in `class_names`."""
    if y.dtype.kind in "biuf":
        if not np.isfinite(y).all():
            raise ExportError(
                f"The labels of output '{output.name}' contain NaN or infinity. Drop those samples or, for a "
                f"classifier, label them {UNLABELLED}."
            )
        return y
    unique_names, inverse_indices = np.unique(y.astype(str), return_inverse=True)
    class_indices = {str(UNLABELLED): UNLABELLED}
    class_indices |= {name: index for index, name in enumerate(class_names or ())}
    if unknown_names := sorted(set(unique_names.tolist()) - set(class_indices)):
        raise ExportError(
            f"The labels of output '{output.name}' contain strings that are not in `labels`: "
            f"{unknown_names[:5]}. Pass the class names in the model's order as `labels`, or use class "
            "indices."
        )
    return np.array([class_indices[name] for name in unique_names])[inverse_indices].reshape(y.shape)
