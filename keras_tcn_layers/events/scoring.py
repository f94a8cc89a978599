"""Counts the misses and false alarms of detected events, given per-output labels."""

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from keras_tcn_layers.runtime import Event, Trigger, convert_tensors
from keras_tcn_layers.types import UNLABELLED
from keras_tcn_layers.validation import MAX_STEPS, validate_int


@dataclass(frozen=True)
class EventScore:
    """The error counts of a trigger. Adding two scores adds their counts.

    Attributes:
        events: The number of true events.
        misses: The number of true events that were not detected with the correct class.
        false_alarms: The number of other detections: at the wrong time, of the wrong class, or duplicates.
        outputs: The number of labelled score rows.
    """

    events: int
    misses: int
    false_alarms: int
    outputs: int

    def __add__(self, other: EventScore) -> EventScore:
        return EventScore(
            self.events + other.events,
            self.misses + other.misses,
            self.false_alarms + other.false_alarms,
            self.outputs + other.outputs,
        )


def score_events(
    events: Any, classes: Any, ignore: Sequence[int] | None = None, latency: int | None = None
) -> EventScore:
    """Count the misses and false alarms in the events of one or several recordings.

    Args:
        events: The result of `Trigger.events`, or a list or dict with one such result per recording.
        classes: The true class at each output, or -1 if it is unlabelled. Each run of one class outside
            `ignore` is a true event. With one sigmoid, 1 marks an event. With several independent sigmoids,
            pass multi-hot rows of shape `(outputs, classes)`.
        ignore: The background classes. None means no class if `classes` is multi-hot or `events` contains
            class 0 among others, and otherwise class 0.
        latency: The number of outputs after a true event's end in which it may still be detected. None means
            the median length of the true events.

    Returns:
        The counts, summed over the recordings.

    Raises:
        ValueError: If `classes` is invalid or does not match `events`, or `ignore` is ambiguous.

    >>> score_events([(2, 1), (3, 1), (9, 1)], [0, 1, 1, 0, 0, 0, 0, 2, 2, 0])
    EventScore(events=2, misses=1, false_alarms=2, outputs=10)
    """
    event_lists, labels = _standardize_events(events, classes)
    detected_classes = {class_index for events in event_lists for _, class_index in events}
    ignore = standardize_ignore(ignore)
    default_ignore: tuple[int, ...]
    if any(y.ndim == 2 for y in labels):
        if any(y.shape[1:] != labels[0].shape[1:] for y in labels):
            raise ValueError(
                "`classes` must have the same number of columns for every recording. Received: shapes "
                f"{[y.shape for y in labels]}."
            )
        rows = np.concatenate(labels)
        is_one_hot = (rows[(rows != UNLABELLED).all(1)].sum(1) == 1).all()
        default_ignore = (0,) if is_one_hot and 0 not in detected_classes else ()
    elif 1 not in (ignore or ()) and all(y.max(initial=0) <= 1 for y in labels) and detected_classes <= {0}:
        if ignore is not None and 0 not in ignore:
            raise ValueError(
                f"No event has class 1, so a 0 in `classes` is ambiguous with ignore={ignore}. For a single "
                "sigmoid, omit `ignore`. If both classes are events, add 1 to the class indices in both "
                "`classes` and `events`."
            )
        # A single sigmoid's events have class 0, and its labels are one multi-hot column.
        labels = [y[:, None] for y in labels]
        ignore = default_ignore = ()
    else:
        default_ignore = () if 0 in detected_classes else (0,)
    ground_truths = [GroundTruth.from_labels(y, default_ignore if ignore is None else ignore) for y in labels]
    return score_recordings(ground_truths, event_lists, resolve_latency(latency, ground_truths))


@dataclass(frozen=True)
class GroundTruth:
    """The true events of one recording.

    Attributes:
        starts: For each class, the index of the first output of each event, in ascending order.
        stops: For each class, the index after the last output of each event.
        labels: The labels, as `standardize_labels` returns them.
        labelled_count: The number of labelled outputs.
    """

    starts: dict[int, list[int]]
    stops: dict[int, list[int]]
    labels: np.ndarray
    labelled_count: int

    @classmethod
    def from_labels(cls, labels: np.ndarray, ignore: Sequence[int]) -> GroundTruth:
        """Return the events in `labels`: the runs of each class that is not in `ignore`.

        >>> ground_truth = GroundTruth.from_labels(np.array([0, 1, 1, 0, 1]), ignore=[0])
        >>> ground_truth.starts, ground_truth.stops
        ({1: [1, 4]}, {1: [3, 5]})
        """
        is_labelled = find_labelled_rows(labels)
        if labels.ndim == 2:
            masks = {i: column == 1 for i, column in enumerate(labels.T)}
        else:
            # Labels per audio sample are long, and each class occurs at the start of a run.
            classes = np.union1d(labels[:1], labels[1:][labels[1:] != labels[:-1]])
            masks = {i: labels == i for i in classes.tolist() if i != UNLABELLED}
        starts = {}
        stops = {}
        for class_index, mask in masks.items():
            if class_index not in ignore and mask.any():
                edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
                starts[class_index] = edges[::2]
                stops[class_index] = edges[1::2]
        return cls(starts, stops, labels, int(is_labelled.sum()))

    @cached_property
    def event_count(self) -> int:
        """The number of true events."""
        return sum(map(len, self.starts.values()))

    @property
    def event_lengths(self) -> list[int]:
        """The length of each true event, in outputs."""
        return [
            stop - start
            for class_index, starts in self.starts.items()
            for start, stop in zip(starts, self.stops[class_index], strict=True)
        ]

    def is_unlabelled(self, index: int, class_index: int) -> bool:
        """Return whether output `index` is unlabelled for the class `class_index`."""
        if not 0 <= index < len(self.labels):
            return False
        if self.labels.ndim == 1:
            return self.labels.item(index) == UNLABELLED
        if class_index < self.labels.shape[1]:
            return self.labels.item(index, class_index) == UNLABELLED
        return bool((self.labels[index] == UNLABELLED).all())

    def measure_delays(self, events: Iterable[Event]) -> list[int]:
        """Return the latency needed by the first of `events` after the start of each true event."""
        delays: dict[tuple[int, int], int] = {}
        for index, class_index in sorted(events):
            event_index = bisect.bisect_right(self.starts.get(class_index, []), index) - 1
            if event_index >= 0:
                delay = max(index - self.stops[class_index][event_index] + 1, 0)
                delays.setdefault((class_index, event_index), delay)
        return list(delays.values())

    def match_events(
        self, events: Iterable[Event], latency: int
    ) -> tuple[dict[tuple[int, int], int], list[Event]]:
        """Match the detected `events`, each of which may be up to `latency` outputs late, to true events.

        Args:
            events: The `(output index, class index)` of each detection.
            latency: The number of outputs after a true event's end in which it may still be detected.

        Returns:
            The output index that detects each true event, keyed by its class and its index in `starts`, and
            the false alarms.
        """
        hits = {}
        false_alarms = []
        # For each class, the index of the true event after the last one that was matched.
        next_unmatched: dict[int, int] = {}
        for index, class_index in sorted(events):
            starts = self.starts.get(class_index, [])
            stops = self.stops.get(class_index, [])
            # A detection matches the oldest unmatched true event of its class that is within `latency`.
            event_index = max(bisect.bisect_right(stops, index - latency), next_unmatched.get(class_index, 0))
            if event_index < len(starts) and starts[event_index] <= index:
                hits[class_index, event_index] = index
                next_unmatched[class_index] = event_index + 1
            elif not self.is_unlabelled(index, class_index):
                false_alarms.append((index, class_index))
        return hits, false_alarms

    def select_steps(self, steps: np.ndarray) -> GroundTruth:
        """Convert per-step events to the indices of outputs that occur at the ascending `steps`.

        Unlike subsampling the labels, this keeps an event that lies between two outputs.

        >>> truth = GroundTruth.from_labels(np.array([0, 1, 0, 0, 1, 1, 1, 1]), [0])
        >>> truth.select_steps(np.array([3, 5, 7])).stops
        {1: [1, 3]}
        """
        starts = {k: np.searchsorted(steps, indices) for k, indices in self.starts.items()}
        stops = {k: np.maximum(np.searchsorted(steps, self.stops[k]), starts[k] + 1).tolist() for k in starts}
        labels = self.labels[steps]
        labelled_count = int(find_labelled_rows(labels).sum())
        return GroundTruth(
            {k: indices.tolist() for k, indices in starts.items()}, stops, labels, labelled_count
        )


def find_labelled_rows(labels: np.ndarray) -> np.ndarray:
    """Return whether each class index or multi-hot row of `labels` has a label for any class."""
    is_labelled = labels != UNLABELLED
    return is_labelled.any(1) if labels.ndim == 2 else is_labelled


def check_unambiguous_background(argument_name: str, labels: Sequence[np.ndarray], class_count: int) -> None:
    """Raise a `ValueError` if the `labels` of independent scores are class indices, including 0."""
    indices = [y for y in labels if y.ndim == 1]
    if any((y == 0).any() for y in indices) and any((y > 0).any() for y in indices):
        raise ValueError(
            f"Class 0 of the {class_count} independent scores can fire, so the class index 0 in "
            f"`{argument_name}` can mean an event or the background. Pass multi-hot rows of {class_count} "
            "columns, with all zeros for the background. If score 0 is the background, pass ignore=(0,)."
        )


def score_recordings(
    ground_truths: Sequence[GroundTruth], event_lists: Sequence[Sequence[Event]], latency: int
) -> EventScore:
    """Return the total score of `event_lists` against `ground_truths`, one per recording, at `latency`."""
    event_count = hit_count = false_alarm_count = output_count = 0
    for truth, events in zip(ground_truths, event_lists, strict=True):
        event_count += truth.event_count
        output_count += truth.labelled_count
        if events:
            hits, false_alarms = truth.match_events(events, latency)
            hit_count += len(hits)
            false_alarm_count += len(false_alarms)
    return EventScore(event_count, event_count - hit_count, false_alarm_count, output_count)


def compute_median_length(ground_truths: Sequence[GroundTruth]) -> int:
    """Return the median length of the events in `ground_truths`, rounded up, or 0 if there are none."""
    return math.ceil(np.median([length for truth in ground_truths for length in truth.event_lengths] or [0]))


def resolve_latency(latency: int | None, ground_truths: Sequence[GroundTruth]) -> int:
    """Validate and return `latency`. None means the median length of the events in `ground_truths`."""
    if latency is None:
        return compute_median_length(ground_truths)
    return validate_int("latency", latency, MAX_STEPS, 0)


def standardize_ignore(ignore: Sequence[int] | None) -> Sequence[int] | None:
    """Validate `ignore` as `Trigger` does, and return it as a sorted tuple or None."""
    return Trigger(0, ignore=ignore).ignore


def standardize_labels(classes: Any) -> np.ndarray:
    """Convert the labels of one recording to an integer array.

    Args:
        classes: An array-like of class indices or multi-hot rows, with -1 where unlabelled.

    Returns:
        Class indices of shape `(outputs,)`, or multi-hot rows of shape `(outputs, classes)`.

    Raises:
        ValueError: If `classes` has an invalid shape, dtype or value.
    """
    labels = np.asarray(convert_tensors(classes))
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim not in (1, 2) or labels.dtype.kind not in "biuf":
        raise ValueError(
            f"`classes` must contain the true class index at each output. Received: dtype {labels.dtype}, "
            f"shape {labels.shape}. Convert class names to indices."
        )
    values = labels.astype("float64")
    max_value = 1 if labels.ndim == 2 else np.iinfo("int32").max
    is_valid = (values == values.round()) & (values >= UNLABELLED) & (values <= max_value)
    if not is_valid.all():
        expected = "0 or 1 in multi-hot rows" if labels.ndim == 2 else "class indices"
        raise ValueError(
            f"`classes` must be {expected}, or -1 where unlabelled. Received: {labels[~is_valid][0]} at "
            f"output {np.argwhere(~is_valid)[0, 0]}."
        )
    return labels.astype(int)


def convert_collections(argument_name: str, recordings: Any, classes: Any) -> tuple[Any, Any]:
    """Convert dicts and iterators to lists, and tensors to NumPy arrays.

    Args:
        argument_name: The name of the user's argument that `recordings` came from, for error messages.
        recordings: The scores or events of one or several recordings.
        classes: Their labels.

    Returns:
        The converted `recordings` and `classes`, in the same order.

    Raises:
        ValueError: If `recordings` is a dict, and `classes` is not a dict with the same keys.
    """
    if isinstance(recordings, Mapping):
        if not isinstance(classes, Mapping) or classes.keys() != recordings.keys():
            raise ValueError(f"`{argument_name}` is a dict, so `classes` must be a dict with the same keys.")
        classes = [classes[key] for key in recordings]
        recordings = list(recordings.values())
    if isinstance(recordings, Iterator | ValuesView):
        recordings = list(recordings)
    if isinstance(classes, Iterator | ValuesView):
        classes = list(classes)
    return convert_tensors(recordings), convert_tensors(classes)


def _standardize_events(events: Any, classes: Any) -> tuple[list[list[Event]], list[np.ndarray]]:
    """Return `events` and `classes` as lists with one item per recording."""
    events, classes = convert_collections("events", events, classes)
    events = list(events)
    # An event is a pair of numbers, so any other first item is a recording's list of events.
    if not events or np.shape(events[0]) == (2,):
        events = [events]
        classes = [classes]
    if not hasattr(classes, "__len__") or len(classes) != len(events):
        raise ValueError(
            f"`events` contains {len(events)} recordings, so `classes` must be a list of the same length. "
            f"Received: classes={classes!r:.80}"
        )
    event_lists = [[(int(index), int(class_index)) for index, class_index in items] for items in events]
    return event_lists, [standardize_labels(y) for y in classes]
