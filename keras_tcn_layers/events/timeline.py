"""The plot of an event evaluation: scores, thresholds, true events and errors against time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from keras_tcn_layers.events.records import EventOutcome, ScoredRecording
from keras_tcn_layers.events.scoring import GroundTruth
from keras_tcn_layers.runtime import Trigger, compute_moving_mean

# The default time range shows at most this many events and false alarms, so that each is legible.
_MAX_OUTCOMES = 20
# The markers are drawn at this fraction of the axes' height, above the scores.
_MARKER_HEIGHT = 0.95
_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "detected": {"marker": "v", "color": "black", "label": "detection"},
    "miss": {"marker": "o", "color": "red", "facecolors": "none", "label": "miss"},
    "false_alarm": {"marker": "x", "color": "red", "label": "false alarm"},
}


@dataclass(frozen=True)
class Timeline:
    """Draws recordings with common settings.

    Attributes:
        trigger: The evaluated trigger.
        class_names: The name of each class to draw, by its column in the scores.
        sample_rate: The number of steps per second, or None to plot against steps.
        time_range: The limits of the time axis, or None to select them for each recording.
    """

    trigger: Trigger
    class_names: Mapping[int, str]
    sample_rate: float | None
    time_range: tuple[float, float] | None

    def draw_recording(
        self, ax: Any, recording: ScoredRecording, truth: GroundTruth, outcomes: Sequence[EventOutcome]
    ) -> None:
        """Draw `recording` on `ax`, with its true events `truth`, in steps, and its `outcomes`."""
        rate = self.sample_rate or 1
        start, stop = self.time_range or np.divide(_select_step_range(recording, outcomes), rate)
        for color_index, class_index in enumerate(self.class_names):
            color = f"C{color_index}"
            self._draw_scores(ax, recording, class_index, color, (start, stop))
            starts = np.divide(truth.starts.get(class_index, []), rate)
            widths = np.divide(truth.stops.get(class_index, []), rate) - starts
            spans = list(zip(starts, widths, strict=True))
            ax.broken_barh(spans, (0, 1), transform=ax.get_xaxis_transform(), color=color, alpha=0.15)
        classes = list(self.class_names)
        thresholds = self.trigger.get_thresholds(recording.class_count)[classes]
        release_thresholds = self.trigger.get_release_thresholds(recording.class_count)[classes]
        for level in set(thresholds):
            ax.axhline(level, color="0.3", linestyle="--", linewidth=0.8, label="threshold")
        for level in set(release_thresholds) - set(thresholds):
            ax.axhline(level, color="0.3", linestyle=":", linewidth=0.8, label="release threshold")
        low, high = ax.get_ylim()
        for kind, style in _MARKER_STYLES.items():
            times = [item.step / rate + (item.latency or 0) for item in outcomes if item.kind == kind]
            ax.scatter(times, [_MARKER_HEIGHT] * len(times), transform=ax.get_xaxis_transform(), **style)
        ax.set(
            xlim=(start, stop),
            ylim=(low, high + 0.12 * (high - low)),
            xlabel="time (s)" if self.sample_rate else "step",
            ylabel="mean score" if self.trigger.average > 1 else "score",
        )
        key = recording.key
        name = PurePath(*key.parts[-2:]) if isinstance(key, PurePath) else key
        ax.set_title(f"Recording {name}: true events are shaded", loc="left", fontsize=10, parse_math=False)

    def draw_legend(self, figure: Any) -> None:
        """Add one legend for all axes of `figure`."""
        handles, labels = figure.axes[0].get_legend_handles_labels()
        handles_by_label = dict(zip(labels, handles, strict=True))
        legend = figure.legend(
            handles_by_label.values(), handles_by_label, loc="outside right upper", fontsize=8
        )
        for text in legend.get_texts():
            text.set_parse_math(False)

    def _draw_scores(
        self, ax: Any, recording: ScoredRecording, class_index: int, color: str, limits: tuple[float, float]
    ) -> None:
        """Draw the mean score of `class_index` at the times within `limits`."""
        average = self.trigger.average
        means = np.full(len(recording.steps), np.nan)
        for first, scores in recording.segments:
            if len(scores) >= average:
                segment_means = compute_moving_mean(scores[:, class_index], average)
                means[first + average - 1 : first + len(scores)] = segment_means
        times = recording.steps / (self.sample_rate or 1)
        visible = slice(*np.searchsorted(times, limits))
        ax.plot(times[visible], means[visible], color=color, linewidth=1, label=self.class_names[class_index])


def _select_step_range(recording: ScoredRecording, outcomes: Sequence[EventOutcome]) -> tuple[float, float]:
    """Return the step range of the `_MAX_OUTCOMES` consecutive `outcomes` that contain the most errors."""
    step_count = len(recording.step_labels)
    if len(outcomes) <= _MAX_OUTCOMES:
        return 0, step_count
    is_error = [int(outcome.kind != "detected") for outcome in outcomes]
    first = int(np.convolve(is_error, np.ones(_MAX_OUTCOMES, int), "valid").argmax())
    start = outcomes[first].step
    stop = outcomes[first + _MAX_OUTCOMES - 1].step
    margin = max(stop - start, 1) / _MAX_OUTCOMES
    return max(start - margin, 0), min(stop + margin, step_count)
