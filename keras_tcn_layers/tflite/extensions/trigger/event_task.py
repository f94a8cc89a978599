"""Streams labelled recordings through the Keras model and each TFLite model, and scores the trigger."""

import math
from collections.abc import Mapping
from dataclasses import replace

import keras
import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.events.records import ScoredRecording, list_output_steps
from keras_tcn_layers.events.result import EventEvaluation
from keras_tcn_layers.events.scoring import check_unambiguous_background
from keras_tcn_layers.events.segment_streaming import SegmentStreamer
from keras_tcn_layers.runtime import Runner, TFLiteModel, Trigger
from keras_tcn_layers.streaming.stream import Stream
from keras_tcn_layers.tflite.conversion.device import use_cpu
from keras_tcn_layers.tflite.datasets.labels import Labels
from keras_tcn_layers.tflite.datasets.segments import Segments
from keras_tcn_layers.tflite.extensions.trigger.event_check import is_categorical
from keras_tcn_layers.tflite.extensions.trigger.event_score import EventTaskScore, compare_evaluations
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet
from keras_tcn_layers.tflite.verification.metrics import get_unlabelled_values
from keras_tcn_layers.types import UNLABELLED


class EventTask:
    """Labelled recordings and the Keras model's events, computed once and reused for every TFLite model.

    Args:
        stream: The Keras model, as a stream with the outputs of the TFLite model.
        signature: The inputs and outputs of the TFLite model.
        trigger: The trigger, with an explicit `ignore`.
        segments: The recordings. Each has an output after the warm-up, and a multiple of `every` steps.
        step_labels: The class indices or multi-hot rows of each recording's steps, by recording index.
    """

    def __init__(
        self,
        stream: Stream,
        signature: Signature,
        trigger: Trigger,
        segments: Segments,
        step_labels: Mapping[int, np.ndarray],
    ) -> None:
        self._signature = signature
        self._trigger = trigger
        self._segments = segments
        self._step_labels = step_labels
        with use_cpu():
            self._keras_evaluation = self._evaluate_runner(stream)

    def compute_score(self, runner: TFLiteModel) -> EventTaskScore:
        """Return the trigger's errors with the Keras model, and with the TFLite model `runner`."""
        signature = self._signature
        trigger_steps = (self._trigger.average + self._trigger.pause) * signature.every // signature.span
        block_length = (signature.window or signature.receptive_field) + trigger_steps
        return compare_evaluations(self._keras_evaluation, self._evaluate_runner(runner), block_length)

    def _evaluate_runner(self, runner: Stream | TFLiteModel) -> EventEvaluation:
        """Return the trigger's events on all recordings."""
        signature = self._signature
        indices = self._segments.recording_indices
        source_map = self._segments.recordings.source_map
        # The pieces of a recording are scored together, so that an event that spans a gap counts once.
        source_indices = source_map.indices[indices] if source_map else indices
        groups = np.split(np.arange(len(indices)), np.flatnonzero(np.diff(source_indices)) + 1)
        streamer = SegmentStreamer(runner, self._segments.lengths)
        recordings = [self._score_pieces(runner, streamer, self._segments[group]) for group in groups]
        return EventEvaluation(
            recordings,
            self._trigger,
            latency=None,
            steps_per_output=signature.every / signature.span,
            sample_rate=signature.sample_rate,
            class_names=None,
        )

    def _score_pieces(self, runner: Runner, streamer: SegmentStreamer, pieces: Segments) -> ScoredRecording:
        """Return the scores of the consecutive `pieces` of one recording, with a reset before each."""
        signature = self._signature
        warmup = signature.warmup * signature.span
        labels = [self._step_labels[index] for index in pieces.recording_indices.tolist()]
        step_blocks = []
        score_blocks = []
        first_step = first_output = 0
        for index, length in enumerate(pieces.lengths.tolist()):
            steps = list_output_steps(length, signature.every, signature.span)
            output_count = len(steps)
            scores = _stream_segment(runner, streamer, signature, pieces[np.array([index])])
            step_blocks.append(first_step + steps)
            score_blocks.append((first_output + warmup, scores[warmup:output_count]))
            first_step += len(labels[index])
            first_output += output_count
        key = int(pieces.recording_indices[0])
        return ScoredRecording(key, np.concatenate(labels), np.concatenate(step_blocks), score_blocks)


def create_event_task(
    model: keras.Model, options: ExportOptions, trigger: Trigger, keras_outputs: EvaluationSet, labels: Labels
) -> EventTask | None:
    """Return the task of detecting the events that `labels` mark.

    Args:
        model: The user's model.
        options: The arguments of the export.
        trigger: The trigger, with an explicit `ignore`.
        keras_outputs: A sample of the Keras model's outputs, which determines their type.
        labels: The labels of the first output.

    Returns:
        The task; or None if `labels` are not classes, or the data consists of separate windows.

    Raises:
        ExportError: If the label 0 can mean both the background and a class that fires.
    """
    signature = keras_outputs.signature
    segments = labels.recordings.get_full_segments()
    segments = replace(segments, lengths=segments.lengths - segments.lengths % signature.every)
    window_counts = segments.lengths // signature.every - signature.warmup
    if window_counts.max(initial=0) < 2:
        return None
    segments = segments[window_counts > 0]

    output = signature.outputs[0]
    scores = keras_outputs.expected[0]
    scores = scores.reshape(-1, math.prod(scores.shape[1 + output.has_time_axis :]))
    values = labels.values.reshape(len(labels.values), -1)
    is_unlabelled = np.isin(values, get_unlabelled_values(model, 0, signature.outputs))
    values = np.where(is_unlabelled, np.int8(UNLABELLED), values)
    class_count = scores.shape[1]
    is_exclusive = is_categorical(output, scores)
    classes = _convert_to_classes(values, class_count, is_exclusive)
    if classes is None or (classes == UNLABELLED).all():
        return None
    if class_count > 1 and not is_exclusive and 0 not in (trigger.ignore or ()):
        try:
            check_unambiguous_background("validation", [classes], class_count)
        except ValueError as error:
            raise ExportError(str(error)) from None
    step_labels = {}
    for index in segments.recording_indices.tolist():
        step_labels[index] = _select_step_values(replace(labels, values=classes), index, UNLABELLED)
        if labels.weights:
            weights = _select_step_values(labels.weights, index, 1)
            step_labels[index][~weights.reshape(len(weights), -1).any(1)] = UNLABELLED
    with use_cpu():
        stream = Stream(
            model,
            every=options.every,
            delay=options.delay,
            span=options.span,
            length=options.length,
            unbounded=options.unbounded,
        )
    return EventTask(stream, signature, trigger, segments, step_labels)


def _convert_to_classes(labels: np.ndarray, class_count: int, is_exclusive: bool) -> np.ndarray | None:
    """Return `labels` of shape `(rows, width)` as class indices or multi-hot rows, or else None.

    >>> _convert_to_classes(np.array([[0.1, 0.9], [0, 0]]), 2, is_exclusive=True).tolist()
    [1, -1]
    >>> _convert_to_classes(np.array([[0], [1]]), 1, is_exclusive=False).tolist()
    [0, 1]
    >>> _convert_to_classes(np.array([[120], [119]]), 1, is_exclusive=False) is None
    True
    """
    if labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.shape[1] != class_count:
        return None
    elif is_exclusive:
        # `one_hot` encodes -1 as a row of zeros.
        labels = np.where((labels > 0).any(1), labels.argmax(1), UNLABELLED)
    max_label = 1 if labels.ndim == 2 else max(class_count - 1, 1)
    if labels.min() < UNLABELLED or labels.max() > max_label:
        return None
    classes = labels.astype("int32")
    return classes if (classes == labels).all() else None


def _select_step_values(labels: Labels, recording_index: int, fill_value: int) -> np.ndarray:
    """Return a copy of the value at each step of one recording.

    The label of a window applies to its last step, so the steps before the first one get `fill_value`.
    """
    recordings = labels.recordings
    length = recordings.lengths[recording_index]
    if labels.is_per_recording:
        return labels.values[recording_index][None].repeat(length, 0)
    skipped_count = (recordings.data_spec.window or 1) - 1 if labels.unit == "window" else 0
    # Labelled recordings are never shorter than a window.
    offset = recordings.offsets[recording_index] - recording_index * skipped_count
    values = labels.values[offset : offset + length - skipped_count]
    return np.concatenate([np.full((skipped_count, *values.shape[1:]), fill_value, values.dtype), values])


def _stream_segment(
    runner: Runner, streamer: SegmentStreamer, signature: Signature, segment: Segments
) -> np.ndarray:
    """Return the `(outputs, classes)` scores of `segment`, followed by those of any padding."""
    [batch] = segment.make_batches()
    # A prefix would change the events, so it is skipped.
    scores = streamer.stream_segment(
        lambda steps: runner.run(signature.slice_steps(batch.arrays, batch.prefix_length + steps))[0],
        batch.step_count - batch.prefix_length,
    )
    return scores.reshape(len(scores), -1).astype("float32")
