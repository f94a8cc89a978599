"""`evaluate_events`, which streams labelled recordings through a model and scores its trigger."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.events.records import ScoredRecording
from keras_tcn_layers.events.result import EventEvaluation
from keras_tcn_layers.events.scorers import ScoredModel, Scorer, create_scorer
from keras_tcn_layers.events.scoring import check_unambiguous_background
from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.validation import validate_float, validate_int, validate_names
from keras_tcn_layers.windows.labels import compute_step_labels
from keras_tcn_layers.windows.recordings import Recording, parse_recordings

# The relative difference that is allowed between a time column's rate and the model's.
_MEASURED_RATE_TOLERANCE = 0.1


def evaluate_events(
    model: ScoredModel,
    recordings: Any,
    labels: Any,
    trigger: Trigger | None = None,
    *,
    every: int | None = None,
    sample_rate: float | None = None,
    latency: int | None = None,
    columns: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
) -> EventEvaluation:
    """Stream labelled recordings through a model, and count its trigger's misses and false alarms.

    The stream and the trigger are reset for each recording, and after each missing value or gap in time.

    Args:
        model: A Keras model, a `Stream`, a `TFLiteModel` or the path of a .tflite file. The trigger reads
            its first output.
        recordings: One recording of shape `(steps, features)`, or a list or dict of them.
        labels: The classes in any form that `make_windows` accepts, or None if there are no events. Each
            run of a class that can fire is a true event. With one output, label 1 marks an event. Steps
            outside every interval are background, unless an interval has the background class 0. With several
            independent scores, pass multi-hot rows, or intervals whose class is a column of the scores.
        trigger: The trigger to evaluate. None means that of the TFLite model. If there is none, the result
            contains only the scores and labels, for `tune_trigger`.
        every: The number of steps between outputs. Defaults to a stream's own value, the frame step for
            audio, and otherwise 1.
        sample_rate: The number of steps per second. Defaults to that of the recordings or the model, or
            else to that of a time column with a known unit.
        latency: The number of outputs after a true event's end in which it may still be detected. Defaults
            to the median length of the true events.
        columns: The feature columns of DataFrames. Defaults to those of the TFLite model, or else to all but
            the time and label columns.
        class_names: The text labels, in the order of their class indices.

    Returns:
        The counts, the time of each error, and the scores.

    Raises:
        TypeError: If `model` or `trigger` has the wrong type.
        ValueError: If the recordings, labels or sample rate do not match the model, or no recording is as
            long as its window.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((2, 1)), keras.layers.GlobalAveragePooling1D()])
    >>> result = evaluate_events(model, [0, 0, 1, 1, 0, 0, 0, 1, 1], [(2, 4, 1)], Trigger(0.9))
    >>> result.events, result.misses, result.false_alarms
    (1, 0, 1)
    """
    if not isinstance(trigger, Trigger | None):
        raise TypeError(f"`trigger` must be a `Trigger`, such as Trigger(0.8). Received: {trigger!r:.80}.")
    if latency is not None:
        latency = validate_int("latency", latency, min_value=0)
    class_names = validate_names("class_names", class_names)
    scorer = create_scorer(model, every)
    # The only name of a model with one score belongs to label 1, so it cannot index text labels.
    has_name_per_class = len(scorer.class_names or ()) > 1
    label_names = class_names or (scorer.class_names if has_name_per_class and labels is not None else None)
    recording_list, label_sources = parse_recordings(
        recordings,
        0 if labels is None else labels,
        columns=columns,
        class_names=label_names,
        dtype=None,
        default_columns=scorer.columns,
    )
    sample_rate = _resolve_sample_rate(sample_rate, recording_list, scorer)
    scored_recordings = _score_recordings(scorer, recording_list)
    scores = np.concatenate([scores for item in scored_recordings for _, scores in item.segments])
    class_count = scores.shape[1]
    trigger = trigger or scorer.trigger
    resolved_trigger = (trigger or Trigger(0)).resolve_ignore(scores)
    has_independent_scores = _has_independent_scores(scores, resolved_trigger.ignore or ())
    step_labels, _ = compute_step_labels(
        label_sources, label_names, None, class_count if has_independent_scores else None
    )
    for source, recording_labels in zip(label_sources, step_labels, strict=True):
        _validate_labels(recording_labels, source.origin, class_count)
    if trigger and has_independent_scores:
        check_unambiguous_background("labels", step_labels, class_count)
    labels_by_key = {item.key: y for item, y in zip(recording_list, step_labels, strict=True)}
    if class_count == 1 and class_names:
        class_names = class_names[-1:]
    return EventEvaluation(
        [replace(item, step_labels=labels_by_key[item.key]) for item in scored_recordings],
        trigger and resolved_trigger,
        latency=latency,
        steps_per_output=scorer.every / scorer.span,
        sample_rate=sample_rate,
        class_names=class_names or scorer.class_names,
    )


def _resolve_sample_rate(
    sample_rate: float | None, recordings: Sequence[Recording], scorer: Scorer
) -> float | None:
    """Return the one sample rate of the user's argument, `recordings` and the model, or None if unknown."""
    rates = {
        "`sample_rate`": None
        if sample_rate is None
        else validate_float("sample_rate", sample_rate, 1e-9, 1e9),
        "the recordings": next((item.sample_rate for item in recordings if item.sample_rate), None),
        "the model": scorer.sample_rate,
    }
    known_rates = {origin: rate for origin, rate in rates.items() if rate}
    if known_rates and not np.allclose(list(known_rates.values()), max(known_rates.values()), 1e-3, 0):
        listing = ", ".join(f"{rate:g} Hz for {origin}" for origin, rate in known_rates.items())
        raise ValueError(
            f"The sample rates differ: {listing}. Pass the model's `sample_rate` to `read_recordings`."
        )
    measured_rates = [item.measured_sample_rate for item in recordings if item.measured_sample_rate]
    if sample_rate or rates["the recordings"] or not measured_rates:
        return next(iter(known_rates.values()), None)
    measured_rate = float(np.median(measured_rates))
    if scorer.sample_rate and abs(measured_rate / scorer.sample_rate - 1) > _MEASURED_RATE_TOLERANCE:
        raise ValueError(
            f"The sample rates differ: {measured_rate:g} Hz for the time column, {scorer.sample_rate:g} Hz "
            "for the model. Pass the model's `sample_rate` to `read_recordings`."
        )
    return scorer.sample_rate or measured_rate


def _has_independent_scores(scores: np.ndarray, ignore: Sequence[int]) -> bool:
    """Return whether there are several scores, and the background is not represented by class index 0."""
    class_count = scores.shape[1]
    # A softmax without ignored classes reports states, and so has no background. It can be int8.
    has_states = not ignore and np.allclose(scores.sum(1), 1, 0, (class_count + 1) / 256)
    return class_count > 1 and 0 not in ignore and not has_states


def _score_recordings(scorer: Scorer, recordings: Sequence[Recording]) -> list[ScoredRecording]:
    """Return the scores of the `recordings` that have outputs, and warn of any steps that have none.

    The results have empty labels, because the meaning of the user's labels depends on the scores.
    """
    # `parse_recordings` has checked that all recordings have the same features.
    first = recordings[0]
    if first.values.shape[1] != np.prod(scorer.step_shape):
        raise ValueError(
            f"`model` reads {np.prod(scorer.step_shape, dtype=int)} features per step, but {first.origin} "
            f"has {first.columns or f'shape {first.values.shape}'}. Pass recordings of shape "
            "(steps, features), and select the features of DataFrames with `columns`."
        )
    bounds_by_recording = {recording: recording.find_segments() for recording in recordings}
    segment_values = [
        recording.values[start:stop].reshape(stop - start, *scorer.step_shape)
        for recording, bounds in bounds_by_recording.items()
        for start, stop in bounds
    ]
    segment_scores = iter(scorer.compute_scores(segment_values))
    scored_recordings = []
    skipped_origins = []
    skipped_step_count = 0
    for recording, bounds in bounds_by_recording.items():
        step_blocks = []
        segments = []
        output_count = 0
        skipped_step_count += len(recording.values)
        for start, stop in bounds:
            scores = next(segment_scores)
            if len(scores):
                step_blocks.append(start + scorer.list_output_steps(stop - start))
                output_count += len(step_blocks[-1])
                segments.append((output_count - len(scores), scores))
                skipped_step_count -= stop - start
        if segments:
            steps = np.concatenate(step_blocks)
            scored_recordings.append(ScoredRecording(recording.key, np.zeros(0, int), steps, segments))
        else:
            skipped_origins.append(recording.origin)
    if not scored_recordings:
        raise ValueError(
            "No recording has a full window of `model` without a missing value or a gap in time. The longest "
            f"has {max(len(item.values) for item in recordings):,} steps. Join short clips with "
            "`concatenate_clips`."
        )
    if skipped_step_count:
        message = (
            f"{skipped_step_count:,} steps have no score, because they are missing values, or consecutive "
            "steps that do not fill a window. "
        )
        if skipped_origins:
            message += (
                f"{len(skipped_origins):,} of {len(recordings):,} recordings have no score at all, and their "
                f"events are not counted: {', '.join(skipped_origins[:3])}. "
            )
        issue_warning(f"{message}Events in the other recordings are counted.")
    return scored_recordings


def _validate_labels(labels: np.ndarray, origin: str, class_count: int) -> None:
    """Raise a `ValueError` unless the `labels` of recording `origin` suit `class_count` scores."""
    max_label = 1 if labels.ndim == 2 else max(class_count - 1, 1)
    has_valid_shape = labels.shape[1:] in ((), (class_count,))
    if labels.dtype.kind == "f" or labels.max(initial=0) > max_label or not has_valid_shape:
        expected = (
            "1 at an event and 0 elsewhere, because `model` has one score"
            if class_count == 1
            else f"class indices below {class_count}, or multi-hot rows of that length"
        )
        raise ValueError(
            f"`labels` must be {expected}. Received: shape {labels.shape} and maximum "
            f"{np.nanmax(labels, initial=0):g} for {origin}."
        )
