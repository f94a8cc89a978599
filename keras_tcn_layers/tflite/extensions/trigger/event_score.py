"""A trigger's misses and false alarms in Keras and in a TFLite model, and the test of their difference."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace

from keras_tcn_layers.events.result import EventCounts, EventEvaluation
from keras_tcn_layers.tflite.verification.task import MAX_ACCURACY_DROP, MAX_LOSS_INCREASE

# An increase must exceed its limit by this many standard errors, so that chance rarely rejects a model.
_STANDARD_ERRORS = 2
# Each class is another opportunity for a chance difference.
_STANDARD_ERRORS_PER_CLASS = 3


@dataclass(frozen=True)
class EventErrors:
    """One model's errors. The field names are keys of the JSON report.

    Attributes:
        misses: The number of true events that were not detected with the correct class.
        false_alarms: The number of other detections.
        false_alarms_per_hour: Their rate over the labelled duration, or None without a sample rate.
        median_latency: The median time from an event's start to its detection, in seconds, or in steps
            without a sample rate. None if no event was detected.
    """

    misses: int
    false_alarms: int
    false_alarms_per_hour: float | None
    median_latency: float | None


@dataclass(frozen=True)
class EventTaskScore:
    """The errors of the Keras model and the TFLite model. The field names are keys of the JSON report.

    Attributes:
        label: The class that was scored, or None for the total of all classes.
        events: The number of true events.
        hours: The labelled duration, or None without a sample rate.
        keras: The Keras model's errors.
        file: The TFLite model's errors.
        misses_standard_error: The standard error of `file.misses - keras.misses`.
        false_alarms_standard_error: The standard error of `file.false_alarms - keras.false_alarms`.
        classes: In the total, the score of each class that has true events or false alarms.
    """

    label: int | None
    events: int
    hours: float | None
    keras: EventErrors
    file: EventErrors
    misses_standard_error: float
    false_alarms_standard_error: float
    classes: tuple[EventTaskScore, ...] = ()

    def __str__(self) -> str:
        return (
            f"misses {self.keras.misses:,} of {self.events:,} in Keras and {self.file.misses:,} in the "
            f"TFLite model; false alarms {self.keras.false_alarms:,} and {self.file.false_alarms:,}"
        )

    def describe_violation(self, tolerance: float | None) -> str | None:
        """Describe an increase in errors, in total or of one class, that significantly exceeds `tolerance`.

        Args:
            tolerance: The maximum increase in the fraction of missed events, and the maximum relative
                increase in false alarms. None means `MAX_ACCURACY_DROP` and `MAX_LOSS_INCREASE`.

        Returns:
            A clause for an error message, or None if the errors are acceptable.
        """
        factor = _STANDARD_ERRORS if self.label is None else _STANDARD_ERRORS_PER_CLASS
        of_class = "" if self.label is None else f" of class {self.label}"
        max_misses = (
            self.keras.misses
            + (MAX_ACCURACY_DROP if tolerance is None else tolerance) * self.events
            + factor * self.misses_standard_error
        )
        if self.file.misses > max_misses:
            return (
                f"the trigger misses {self.file.misses:,} of {self.events:,} events{of_class} in "
                f"`validation`, against {self.keras.misses:,} in Keras. The limit is {int(max_misses):,}"
            )
        max_false_alarms = (
            self.keras.false_alarms
            + (MAX_LOSS_INCREASE if tolerance is None else tolerance) * max(self.keras.false_alarms, 1)
            + factor * self.false_alarms_standard_error
        )
        if self.file.false_alarms > max_false_alarms:
            return (
                f"the trigger raises {self.file.false_alarms:,} false alarms{of_class} on `validation`, "
                f"against {self.keras.false_alarms:,} in Keras. The limit is {int(max_false_alarms):,}"
            )
        return next(filter(None, (score.describe_violation(tolerance) for score in self.classes)), None)


def compare_evaluations(keras: EventEvaluation, file: EventEvaluation, block_length: int) -> EventTaskScore:
    """Return the total and per-class errors of two models on the same recordings.

    Args:
        keras: The events of the Keras model.
        file: The events of the TFLite model.
        block_length: The number of consecutive steps whose false alarms may have a common cause.
    """
    classes = (
        _compare_counts(k, counts, file.by_class[k], block_length) for k, counts in keras.by_class.items()
    )
    return replace(
        _compare_counts(None, keras, file, block_length),
        classes=tuple(x for x in classes if x.events or x.keras.false_alarms or x.file.false_alarms),
    )


def _compare_counts(
    label: int | None, keras: EventCounts, file: EventCounts, block_length: int
) -> EventTaskScore:
    """Return the score of class `label`, or of all classes if it is None."""
    # This is McNemar's test. Two equally good models disagree by chance on at most half of the events on
    # average. That bound on the variance makes it significant to lose all of a few events.
    miss_variance = min(len(_find_misses(keras) ^ _find_misses(file)), keras.events / 2)
    # A score that stays near the threshold causes a burst of false alarms, so the samples are blocks.
    differences = _count_false_alarms(file, block_length)
    differences.subtract(_count_false_alarms(keras, block_length))
    return EventTaskScore(
        label=label,
        events=keras.events,
        hours=keras.hours,
        keras=_summarize_errors(keras),
        file=_summarize_errors(file),
        misses_standard_error=math.sqrt(miss_variance),
        false_alarms_standard_error=math.hypot(*differences.values()),
    )


def _find_misses(counts: EventCounts) -> set[Hashable]:
    """Return the recording, class and first step of each missed event in `counts`."""
    return {(x.recording, x.class_index, x.step) for x in counts.outcomes if x.kind == "miss"}


def _count_false_alarms(counts: EventCounts, block_length: int) -> Counter[Hashable]:
    """Return the number of false alarms in `counts`, by recording and block of `block_length` steps."""
    return Counter((x.recording, x.step // block_length) for x in counts.outcomes if x.kind == "false_alarm")


def _summarize_errors(counts: EventCounts) -> EventErrors:
    """Return the figures of `counts`, with None for those that are undefined, because JSON has no NaN."""
    return EventErrors(
        misses=counts.misses,
        false_alarms=counts.false_alarms,
        false_alarms_per_hour=counts.false_alarms_per_hour if counts.hours else None,
        median_latency=counts.median_latency if counts.misses < counts.events else None,
    )
