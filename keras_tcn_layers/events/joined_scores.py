"""Detects the events of many candidate triggers in the same recordings."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from keras_tcn_layers.runtime import Event, ThresholdCrossings, Trigger, compute_moving_mean


class JoinedScores:
    """The scores of several recordings in one array, so that a trigger scans them all in one pass.

    A row of NaN follows each recording. It ends every alarm, and no mean that includes it can fire, so it
    has the effect of a reset.

    Args:
        recordings: The float32 `(outputs, classes)` scores of each recording.
        sign: The `Trigger.sign` of all triggers.
    """

    def __init__(self, recordings: Sequence[np.ndarray], sign: int) -> None:
        self._starts = [0, *itertools.accumulate(len(x) + 1 for x in recordings)]
        self._scores = np.full((self._starts[-1], recordings[0].shape[1]), np.nan, "float32", order="F")
        for start, x in zip(self._starts, recordings, strict=False):
            self._scores[start : start + len(x)] = sign * x

    def compute_means(self, average: int) -> np.ndarray:
        """Return the signed moving mean. Its row i is the mean of the `average` joined rows from row i on."""
        return (
            compute_moving_mean(self._scores, average) if len(self._scores) >= average else self._scores[:0]
        )

    def iter_events(self, triggers: Iterable[Trigger]) -> Iterator[tuple[Trigger, list[list[Event]]]]:
        """Yield each of `triggers`, in any order, with the result of its `events` for each recording.

        Args:
            triggers: Triggers with an explicit `ignore`.

        >>> scores = JoinedScores([np.float32([[0], [1]]), np.float32([[1], [0], [1]])], sign=1)
        >>> next(scores.iter_events([Trigger(0.5, pause=9, ignore=())]))[1]
        [[(1, 0)], [(0, 0)]]
        """
        # Triggers that differ only in `pause` share their crossings, and those with one `average` the means.
        groups: dict[int, dict[Trigger, list[Trigger]]] = {}
        for trigger in triggers:
            groups.setdefault(trigger.average, {}).setdefault(replace(trigger, pause=0), []).append(trigger)
        for average, variants_by_trigger in groups.items():
            means = self.compute_means(average)
            for trigger, variants in variants_by_trigger.items():
                thresholds = trigger.get_signed_thresholds(means.shape[1])
                crossings = ThresholdCrossings(means, thresholds, trigger.has_shared_threshold)
                for variant in variants:
                    yield variant, self._select_events(crossings, variant)

    def _select_events(self, crossings: ThresholdCrossings, trigger: Trigger) -> list[list[Event]]:
        """Return the events of `trigger` in each recording, with that recording's output indices."""
        starts = self._starts

        def get_pause_end(row: int) -> int:
            return min(row + trigger.pause + 1, starts[bisect.bisect(starts, row)])

        event_lists: list[list[Event]] = [[] for _ in starts[1:]]
        for row, class_index in crossings.select_events(get_pause_end, set()):
            index = bisect.bisect(starts, row) - 1
            event_lists[index].append((row - starts[index] + trigger.average - 1, class_index))
        return event_lists
