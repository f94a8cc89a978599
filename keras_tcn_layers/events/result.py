"""The result of `evaluate_events`: error counts, detection latencies and their table."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keras_tcn_layers.events.records import EventOutcome, ScoredRecording
from keras_tcn_layers.events.scoring import GroundTruth, find_labelled_rows, resolve_latency
from keras_tcn_layers.events.timeline import Timeline
from keras_tcn_layers.inspection.plots import create_subplots
from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.types import SECONDS_PER_HOUR

_MAX_PLOTTED_RECORDINGS = 4


class EventCounts:
    """The totals of a list of outcomes.

    Args:
        outcomes: The detected events, misses and false alarms.
        hours: See the attribute.

    Attributes:
        hours: The labelled duration after the warm-ups, or None if the sample rate is unknown.
    """

    def __init__(self, outcomes: Sequence[EventOutcome], hours: float | None) -> None:
        self._outcomes = outcomes
        self.hours = hours

    @property
    def outcomes(self) -> Sequence[EventOutcome]:
        """The detected events, misses and false alarms, in order of recording and time."""
        return self._outcomes

    @property
    def errors(self) -> list[EventOutcome]:
        """The misses and false alarms, in order of recording and time."""
        return [outcome for outcome in self.outcomes if outcome.kind != "detected"]

    @property
    def events(self) -> int:
        """The number of true events."""
        return len(self.outcomes) - self.false_alarms

    @property
    def misses(self) -> int:
        """The number of true events that were not detected with the correct class."""
        return sum(outcome.kind == "miss" for outcome in self.outcomes)

    @property
    def false_alarms(self) -> int:
        """The number of other detections: at the wrong time, of the wrong class, or duplicates."""
        return sum(outcome.kind == "false_alarm" for outcome in self.outcomes)

    @property
    def misses_per_hour(self) -> float | None:
        """`misses` divided by `hours`, or None without a sample rate."""
        return self.misses / self.hours if self.hours else None

    @property
    def false_alarms_per_hour(self) -> float | None:
        """`false_alarms` divided by `hours`, or None without a sample rate."""
        return self.false_alarms / self.hours if self.hours else None

    @property
    def latencies(self) -> np.ndarray:
        """The latency of each detected event, in seconds, or in steps without a sample rate."""
        return np.array([outcome.latency for outcome in self.outcomes if outcome.kind == "detected"], float)

    @property
    def median_latency(self) -> float:
        """The median of `latencies`, or NaN if no event was detected."""
        latencies = self.latencies
        return float(np.median(latencies)) if len(latencies) else math.nan

    def __repr__(self) -> str:
        return f"EventCounts(events={self.events}, misses={self.misses}, false_alarms={self.false_alarms})"


class EventEvaluation(EventCounts):
    """The scores of a model on labelled recordings, and the outcomes of its trigger.

    Args:
        recordings: See the attribute.
        trigger: See the attribute. Without one, reading any count raises a `ValueError`.
        latency: See `evaluate_events`.
        steps_per_output: The number of input steps per row of scores.
        sample_rate: See the attribute.
        class_names: The name of each column of the scores, or None.

    Attributes:
        recordings: The scores and the labels of each recording that has outputs.
        trigger: The trigger, with an explicit `ignore`, or None.
        scores: The `(outputs, classes)` scores of each recording, without the warm-up. A recording with
            missing values or gaps has one array per continuous part.
        labels: The label at each row of `scores`.
        sample_rate: The number of steps per second, or None if unknown.
        outputs_per_second: The number of score rows per second, or None if unknown.
    """

    def __init__(
        self,
        recordings: Sequence[ScoredRecording],
        trigger: Trigger | None,
        *,
        latency: int | None,
        steps_per_output: float,
        sample_rate: float | None,
        class_names: Sequence[str] | None,
    ) -> None:
        self.recordings = recordings
        self.scores = [scores for recording in recordings for _, scores in recording.segments]
        self.labels = [
            recording.step_labels[recording.steps[first : first + len(scores)]]
            for recording in recordings
            for first, scores in recording.segments
        ]
        self.sample_rate = sample_rate
        self.outputs_per_second = sample_rate and sample_rate / steps_per_output
        self.trigger = trigger
        self._class_names = class_names or ()
        labelled_count = sum(int(find_labelled_rows(labels).sum()) for labels in self.labels)
        hours = self.outputs_per_second and labelled_count / self.outputs_per_second / SECONDS_PER_HOUR
        super().__init__(self._match_events(self.trigger, latency) if self.trigger else [], hours)

    @property
    def outcomes(self) -> Sequence[EventOutcome]:
        """The detected events, misses and false alarms, in order of recording and time."""
        self._get_trigger()
        return self._outcomes

    @cached_property
    def by_class(self) -> dict[int, EventCounts]:
        """The counts of each class that can fire, by its column in the scores."""
        classes = self._get_trigger().get_enabled_classes(self.recordings[0].class_count)
        outcomes: dict[int, list[EventOutcome]] = {k: [] for k in classes.tolist()}
        for outcome in self.outcomes:
            outcomes[outcome.class_index].append(outcome)
        return {k: EventCounts(items, self.hours) for k, items in outcomes.items()}

    def get_class_name(self, class_index: int) -> str:
        """Return the name of column `class_index` of the scores."""
        if class_index < len(self._class_names):
            return self._class_names[class_index]
        return "event" if self.recordings[0].class_count == 1 else f"class {class_index}"

    def plot(self, recording: Hashable | None = None, time_range: tuple[float, float] | None = None) -> Any:
        """Plot the mean scores, the thresholds, the true events and the errors against time.

        Args:
            recording: The key or index of the recording to plot. Defaults to the four with the most errors.
            time_range: The start and end of the plot, in seconds, or in steps without a sample rate.
                Defaults to the whole recording or, if it has many events, the part with the most errors.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If there is no trigger, or `recording` has no scores.
        """
        trigger = self._get_trigger()
        error_counts = Counter(error.recording for error in self.errors)
        selected = [item for item in self.recordings if recording in (None, item.key)]
        if not selected:
            raise ValueError(
                f"`recording` must be the key of a scored recording, such as {self.recordings[0].key!r}. "
                f"Received: recording={recording!r}."
            )
        selected.sort(key=lambda item: -error_counts[item.key])
        selected = selected[:_MAX_PLOTTED_RECORDINGS]
        names = {k: self.get_class_name(k) for k in self.by_class}
        timeline = Timeline(trigger, names, self.sample_rate, time_range)
        axes = create_subplots(len(selected), 1, row_height=2.8, width=10)[:, 0]
        for ax, item in zip(axes, selected, strict=True):
            outcomes = [outcome for outcome in self.outcomes if outcome.recording == item.key]
            timeline.draw_recording(ax, item, self._find_true_events(item), outcomes)
        timeline.draw_legend(axes[0].figure)
        return axes[0].figure

    def __repr__(self) -> str:
        if self.trigger is None:
            return f"EventEvaluation({sum(map(len, self.scores)):,} scores and labels, and no trigger)"
        counts_by_name = [(self.get_class_name(k), counts) for k, counts in self.by_class.items()]
        if len(counts_by_name) > 1:
            counts_by_name.append(("total", self))
        rows = [["Class", "Events", "Misses", "False alarms", "Median latency"]]
        for name, counts in counts_by_name:
            miss_rate = f" ({counts.misses / counts.events:.0%})" if counts.events else ""
            hourly_rate = f" ({counts.false_alarms_per_hour:,.1f}/h)" if self.hours else ""
            latency = f"{counts.median_latency:,.4g} {'s' if self.sample_rate else 'steps'}"
            rows.append(
                [
                    name,
                    f"{counts.events:,}",
                    f"{counts.misses:,}{miss_rate}",
                    f"{counts.false_alarms:,}{hourly_rate}",
                    latency if counts.events > counts.misses else "",
                ]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)

    def _get_trigger(self) -> Trigger:
        """Return `trigger`, or raise a `ValueError` if there is none."""
        if self.trigger is None:
            raise ValueError(
                "Counting events requires a trigger, and the model has none. Pass `trigger=Trigger(...)` to "
                "`evaluate_events`. `tune_trigger(result.scores, result.labels)` can select one."
            )
        return self.trigger

    def _find_true_events(self, recording: ScoredRecording) -> GroundTruth:
        """Return the true events of `recording`, with their bounds in steps."""
        labels = recording.step_labels
        if recording.class_count == 1:
            labels = labels.reshape(-1, 1)
        ignore = self._get_trigger().ignore or ()
        # Among class indices, 0 is the background of normal data even if class 0 can fire.
        return GroundTruth.from_labels(labels, (0,) if self._is_normal_data and labels.ndim == 1 else ignore)

    @cached_property
    def _is_normal_data(self) -> bool:
        return all(recording.step_labels.max() <= 0 for recording in self.recordings)

    def _match_events(self, trigger: Trigger, latency: int | None) -> list[EventOutcome]:
        """Return the outcomes of `trigger` on all recordings, allowing `latency` outputs of delay."""
        step_truths = [self._find_true_events(recording) for recording in self.recordings]
        truths = [
            truth.select_steps(recording.steps)
            for truth, recording in zip(step_truths, self.recordings, strict=True)
        ]
        latency = resolve_latency(latency, truths)
        rate = self.sample_rate
        outcomes = []
        for recording, step_truth, truth in zip(self.recordings, step_truths, truths, strict=True):
            hits, false_alarms = truth.match_events(recording.detect_events(trigger), latency)
            items: list[tuple[int, int, str, float | None]] = [
                (int(recording.steps[index]), k, "false_alarm", None) for index, k in false_alarms
            ]
            for k, starts in step_truth.starts.items():
                for event_index, start in enumerate(starts):
                    if (k, event_index) in hits:
                        delay = int(recording.steps[hits[k, event_index]]) - start
                        items.append((start, k, "detected", delay / (rate or 1)))
                    else:
                        items.append((start, k, "miss", None))
            outcomes += [
                EventOutcome(kind, recording.key, k, step, rate and step / rate, delay)
                for step, k, kind, delay in sorted(items)
            ]
        return outcomes
