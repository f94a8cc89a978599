"""The rules that derive the label of a window from the labels of its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from keras_tcn_layers.windows.index import WindowIndex, contains_rows, gather_windows
from keras_tcn_layers.windows.labels import BACKGROUND, find_unlabelled

# A window has an event's class if it covers more than this percentage of the event.
_POSITIVE_COVERAGE = 85
# It is background if it covers less than this percentage of every event.
_BACKGROUND_COVERAGE = 35


class LabelMode(StrEnum):
    """How a window is labelled. The values are those of the `label_mode` argument."""

    LAST = "last"
    SEQUENCE = "sequence"
    EVENT = "event"


def label_last_steps(labels: Sequence[np.ndarray], index: WindowIndex) -> tuple[WindowIndex, np.ndarray]:
    """Return the windows of `index` whose last step is labelled, and those labels."""
    last_labels = gather_windows(labels, index, offset=index.length - 1)[:, 0]
    is_unlabelled = find_unlabelled(last_labels)
    return index.skip_windows({"unlabelled": is_unlabelled}), last_labels[~is_unlabelled]


def select_labelled_windows(labels: Sequence[np.ndarray], index: WindowIndex) -> WindowIndex:
    """Return the windows of `index` in which every step is labelled."""
    return index.skip_windows({"unlabelled": _has_unlabelled_step(labels, index)})


def label_events(labels: Sequence[np.ndarray], index: WindowIndex) -> tuple[WindowIndex, np.ndarray, int]:
    """Label each window with the event that it contains, or as background.

    An event is a run of one class other than 0. Its coverage is the number of its steps in the window,
    divided by its length or by the window's, whichever is smaller.

    Args:
        labels: The class index of each step of each recording.
        index: The candidate windows.

    Returns:
        The unambiguous windows, their classes, and the number of events that none of them is labelled with.

    Raises:
        ValueError: If `labels` are not class indices.
    """
    if labels[0].ndim != 1 or labels[0].dtype.kind != "i":
        raise ValueError(
            '`label_mode="event"` requires one class index per step, with 0 for background. Received: '
            f"{'regression targets' if labels[0].ndim == 1 else f'labels of shape {labels[0].shape}'}. "
            'Use label_mode="last" or "sequence".'
        )
    results = [
        _match_events(step_labels, starts, index.length)
        for step_labels, starts in zip(labels, index.split_starts(), strict=True)
    ]
    classes = np.concatenate([result.classes for result in results])
    is_mixed = np.concatenate([result.is_mixed for result in results])
    is_partial = np.concatenate([result.is_partial for result in results])
    # Unlabelled steps can contain an event, so they are not background.
    is_unlabelled = (classes == BACKGROUND) & _has_unlabelled_step(labels, index)
    masks = {
        "unlabelled": is_unlabelled,
        "partial_event": is_partial & ~is_unlabelled,
        "mixed_events": is_mixed,
    }
    is_kept = ~(is_unlabelled | is_partial | is_mixed)
    return index.skip_windows(masks), classes[is_kept], sum(result.unmatched_count for result in results)


def _has_unlabelled_step(labels: Sequence[np.ndarray], index: WindowIndex) -> np.ndarray:
    """Return whether each window of `index` contains an unlabelled step."""
    return np.concatenate(
        [
            contains_rows(starts, starts + index.length, np.flatnonzero(find_unlabelled(step_labels)))
            for step_labels, starts in zip(labels, index.split_starts(), strict=True)
        ]
    )


@dataclass(frozen=True)
class _EventMatches:
    """The events in the windows of one recording.

    Attributes:
        classes: For each window, the class of the first event that it covers, or the background class.
        is_mixed: Whether each window covers events of different classes.
        is_partial: Whether each window covers no event, but too much of one to be background.
        unmatched_count: The number of events that no unmixed window covers.
    """

    classes: np.ndarray
    is_mixed: np.ndarray
    is_partial: np.ndarray
    unmatched_count: int


def _match_events(step_labels: np.ndarray, starts: np.ndarray, length: int) -> _EventMatches:
    """Compare the windows at `starts` with the events in `step_labels`.

    >>> matches = _match_events(np.array([0, 0, 0, 2, 2, 0, 0, 0]), np.arange(6), 3)
    >>> matches.classes, matches.is_partial.astype(int)
    (array([0, 0, 2, 2, 0, 0]), array([0, 1, 0, 0, 1, 0]))
    """
    is_run_start = np.ones(len(step_labels) + 1, bool)
    is_run_start[1:-1] = step_labels[1:] != step_labels[:-1]
    run_bounds = np.flatnonzero(is_run_start)
    is_event = step_labels[run_bounds[:-1]] > BACKGROUND
    event_starts = run_bounds[:-1][is_event]
    event_stops = run_bounds[1:][is_event]
    max_overlaps = np.minimum(event_stops - event_starts, length)

    def get_start_ranges(min_overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the half-open range of the window starts that overlap each event by `min_overlaps`."""
        return event_starts + min_overlaps - length, event_stops - min_overlaps + 1

    def find_event_ranges(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the half-open range of the events whose start range contains each window's start."""
        # Events are disjoint, so both bounds are sorted.
        return np.searchsorted(highs, starts, "right"), np.searchsorted(lows, starts, "right")

    positive_ranges = get_start_ranges(max_overlaps * _POSITIVE_COVERAGE // 100 + 1)
    first, stop = find_event_ranges(*positive_ranges)
    is_positive = first < stop
    # The appended element is for the windows after the last event.
    event_classes = np.append(step_labels[event_starts], np.array(BACKGROUND, step_labels.dtype))
    class_changes = np.flatnonzero(np.diff(event_classes)) + 1
    is_mixed = contains_rows(first + 1, stop, class_changes)
    partial_ranges = get_start_ranges(-(-max_overlaps * _BACKGROUND_COVERAGE // 100))
    is_matched = contains_rows(*positive_ranges, starts[~is_mixed])
    return _EventMatches(
        classes=np.where(is_positive, event_classes[first], BACKGROUND),
        is_mixed=is_mixed,
        is_partial=np.less(*find_event_ranges(*partial_ranges)) & ~is_positive,
        unmatched_count=int((~is_matched).sum()),
    )
