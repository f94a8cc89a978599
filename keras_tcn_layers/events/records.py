"""The records that `evaluate_events` produces for each recording and each event."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.runtime import Event, Trigger


def list_output_steps(step_count: int, every: int, span: int) -> np.ndarray:
    """Return the step of each output of a stream of `step_count` steps, including the warm-up outputs.

    Args:
        step_count: The number of input steps.
        every: The number of steps between windows.
        span: The number of outputs per window, which are spaced evenly up to its last step.

    >>> list_output_steps(9, every=4, span=2).tolist()
    [1, 3, 5, 7]
    """
    output_count = step_count // every * span
    return (np.arange(1, output_count + 1) * every - 1) // span


@dataclass(frozen=True, eq=False)
class ScoredRecording:
    """A model's scores on one recording.

    Attributes:
        key: The recording's key in the user's dict, or its index in the user's list.
        step_labels: The class index or multi-hot row of each step.
        steps: The index of the step that completes each output, including the warm-up outputs.
        segments: For each run of outputs after a warm-up, the index of its first output and its
            `(outputs, classes)` scores.
    """

    key: Hashable
    step_labels: np.ndarray
    steps: np.ndarray
    segments: Sequence[tuple[int, np.ndarray]]

    @property
    def class_count(self) -> int:
        """The number of scores per output."""
        return self.segments[0][1].shape[1]

    def detect_events(self, trigger: Trigger) -> list[Event]:
        """Return the events of `trigger`, which is reset for each segment, with indices into `steps`."""
        return [(first + i, k) for first, scores in self.segments for i, k in trigger.events(scores)]


@dataclass(frozen=True)
class EventOutcome:
    """A detected event, a miss or a false alarm.

    Attributes:
        kind: "detected", "miss" or "false_alarm".
        recording: The recording's key in the user's dict, or its index in the user's list.
        class_index: The column of the scores, which is 0 for a model with one score.
        step: The row in the recording at which the true event starts or the false alarm fires.
        seconds: `step` divided by the sample rate, or None if that is unknown.
        latency: For a detected event, the time from its start to its detection, in seconds, or in steps if
            the sample rate is unknown.
    """

    kind: str
    recording: Hashable
    class_index: int
    step: int
    seconds: float | None
    latency: float | None = None
