"""`concatenate_clips`: one long labelled recording from short clips and background."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_tcn_layers.validation import validate_bool, validate_int
from keras_tcn_layers.windows.labels import BACKGROUND
from keras_tcn_layers.windows.recordings import Recording, check_same_sample_rate, standardize_recordings

_MAX_VALUE_COUNT = 2**31


def concatenate_clips(
    clips: Any,
    labels: Any,
    background: Any,
    *,
    gap: int | tuple[int, int] | None = None,
    shuffle: bool = True,
    seed: int | None = 0,
    columns: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Join clips into one recording, with background before, between and after them.

    Args:
        clips: A list or dict of arrays or DataFrames of any lengths, with one event in each.
        labels: The class of each clip, in any form that `make_windows` accepts. Class 0 is background, so
            event classes start at 1. Steps outside every interval are background.
        background: One or several recordings without events, or zeros for silence. They are used in order,
            and repeated as needed. They are not mixed into the clips.
        gap: The number of background steps before each clip and after the last, or an inclusive range
            `(min, max)` to draw it from. By default all of `background` is divided evenly, and each gap is at
            least as long as the longest clip.
        shuffle: Whether to shuffle the clips.
        seed: The seed for the order and the gaps, or None for a different result at each call.
        columns: The feature columns of DataFrames. Defaults to all but the time and label columns.
        class_names: The text labels, in the order of their class indices, starting with the background.

    Returns:
        A float32 recording of shape `(steps, features)`, and the class index of each step. A row of NaN
        marks each gap in time within a clip or the background, so that no window spans it.

    Raises:
        ValueError: If an argument is invalid, or the clips and the background differ in their features or
            sample rate.

    >>> recording, classes = concatenate_clips([np.full(2, 7), np.full(1, 8)], [1, 2], np.zeros(3), gap=1)
    >>> recording[:, 0].tolist(), classes.tolist()
    ([0.0, 7.0, 7.0, 0.0, 8.0, 0.0], [0, 1, 1, 0, 2, 0])
    """
    shuffle = validate_bool("shuffle", shuffle)
    rng = np.random.default_rng(None if seed is None else validate_int("seed", seed, 2**64, min_value=0))
    clip_list = standardize_recordings(
        clips,
        labels,
        columns=columns,
        class_names=class_names,
        default_label=BACKGROUND,
        argument_name="clips",
    )
    clip_labels = [_get_clip_labels(clip) for clip in clip_list]
    clip_values = [_mark_time_gaps(clip, clip.values, np.nan) for clip in clip_list]
    background_values = _read_background(background, clip_list)
    clip_lengths = list(map(len, clip_values))
    order = rng.permutation(len(clip_list)) if shuffle else np.arange(len(clip_list))
    gap_lengths = _draw_gap_lengths(gap, clip_lengths, len(background_values), rng)

    shape = int(gap_lengths.sum()) + sum(clip_lengths), background_values.shape[1]
    if shape[0] * shape[1] > _MAX_VALUE_COUNT:
        raise ValueError(
            f"The recording would have shape {shape}, which exceeds the limit of {_MAX_VALUE_COUNT:,} "
            "values. Reduce `gap`, or join fewer clips at a time."
        )
    recording = np.empty(shape, "float32")
    step_labels = np.full((shape[0], *clip_labels[0].shape[1:]), BACKGROUND, "int32")
    is_gap = np.ones(shape[0], bool)
    stop = 0
    for clip_index, gap_length in zip(order, gap_lengths[:-1], strict=True):
        start = stop + gap_length
        stop = start + clip_lengths[clip_index]
        recording[start:stop] = clip_values[clip_index]
        step_labels[start:stop] = clip_labels[clip_index]
        is_gap[start:stop] = False
    # A mask of all elements is assigned without an index array, which would exceed the audio's size.
    element_mask = np.broadcast_to(is_gap[:, None], shape)
    recording[element_mask] = np.resize(background_values, int(gap_lengths.sum()) * shape[1])
    return recording, step_labels


def _get_clip_labels(clip: Recording) -> np.ndarray:
    """Validate `clip`, and return the class index of each of its steps."""
    if clip.labels is None or clip.labels.dtype.kind != "i":
        raise ValueError(
            "`labels` must contain class indices, with 0 for background. Received: "
            f"{'None' if clip.labels is None else 'fractions, or values below -1'}."
        )
    if not len(clip.values):
        raise ValueError(f"`clips` contains an empty clip: {clip.origin}. Remove it.")
    # Repeating the next label keeps an event that spans a gap in one piece.
    return _mark_time_gaps(clip, clip.labels, clip.labels[clip.gap_rows])


def _mark_time_gaps(recording: Recording, steps: np.ndarray, marker: Any) -> np.ndarray:
    """Return the per-step array `steps`, with a row of `marker` inserted at each time gap of `recording`."""
    return np.insert(steps, recording.gap_rows, marker, axis=0) if len(recording.gap_rows) else steps


def _read_background(background: Any, clips: Sequence[Recording]) -> np.ndarray:
    """Return the concatenated recordings of `background`, with the features of `clips`."""
    recordings = standardize_recordings(
        background, default_columns=clips[0].columns, argument_name="background"
    )
    check_same_sample_rate([*clips, *recordings])
    values = np.concatenate([_mark_time_gaps(item, item.values, np.nan) for item in recordings])
    feature_count = clips[0].values.shape[1]
    if not len(values) or values.shape[1] != feature_count:
        raise ValueError(
            f"`background` must have at least one step, and the {feature_count} features of `clips`. "
            f"Received: shape {values.shape}. For silence, pass `np.zeros((1, {feature_count}))`."
        )
    return values


def _draw_gap_lengths(
    gap: object, clip_lengths: Sequence[int], background_length: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the number of background steps before each clip, and after the last."""
    gap_count = len(clip_lengths) + 1
    if gap is None:
        total_length = max(background_length, gap_count * max(clip_lengths))
        return np.diff(np.arange(gap_count + 1) * total_length // gap_count)
    bounds = gap if isinstance(gap, tuple | list) and len(gap) == 2 else (gap, gap)
    # Without a gap, consecutive clips of one class would merge into one event.
    min_length, max_length = (validate_int("gap", bound) for bound in bounds)
    if min_length > max_length:
        raise ValueError(f"`gap` must be a number of steps or a range `(min, max)`. Received: gap={gap!r}.")
    return rng.integers(min_length, max_length, gap_count, endpoint=True)
