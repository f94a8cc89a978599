"""Selects a trigger: by grid search on labelled scores, or from normal data for a false alarm rate."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from keras_tcn_layers.events.joined_scores import JoinedScores
from keras_tcn_layers.events.normal_thresholds import estimate_thresholds
from keras_tcn_layers.events.scoring import (
    EventScore,
    GroundTruth,
    check_unambiguous_background,
    compute_median_length,
    convert_collections,
    resolve_latency,
    score_recordings,
    standardize_labels,
)
from keras_tcn_layers.inspection.plots import create_axes
from keras_tcn_layers.runtime import Event, Trigger
from keras_tcn_layers.types import SECONDS_PER_HOUR

# All are below 255/256, the largest probability that an int8 model outputs.
_PROBABILITY_THRESHOLDS = [
    percent / 100 for percent in (10, 20, 30, 40, 50, 60, 70, 75, 80, 85, 90, 93, 95, 97, 98, 99, 99.5)
]
_LOGIT_THRESHOLD_COUNT = 24
# For scores in real units, the candidates interpolate these quantiles of the background scores and of the
# events' peaks. Evenly spaced candidates would skip the weak events of a heavy-tailed score.
_BACKGROUND_QUANTILES = (0.5, 0.9, 0.99, 1)
_PEAK_QUANTILES = (0, 0.25, 0.5, 0.75)
_THRESHOLDS_PER_INTERVAL = 4
# The candidates for `average` and `pause`, as multiples of the median length of a true event.
_AVERAGE_RATIOS = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_PAUSE_RATIOS = (0, 1 / 2, 1, 2)
_MAX_AVERAGE = 256
# No threshold guarantees a rate of 0 on new data, so that means this many expected alarms per data length.
_ALARM_COUNT_FOR_ZERO_RATE = 0.05
# With normal data only, `tried` also has the triggers for these alarm counts.
_PLOTTED_ALARM_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_MIN_NORMAL_OUTPUTS = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class TunedTrigger(Trigger):
    """The `Trigger` that `tune_trigger` selected, with the results of the search.

    Attributes:
        score: Its score on the tuning data. Expect a somewhat worse score on other data.
        tried: The score of each candidate trigger.
        outputs_per_second: The rate that was passed to `tune_trigger`, or None.
    """

    score: EventScore
    tried: dict[Trigger, EventScore] = field(repr=False)
    outputs_per_second: float | None = field(repr=False)

    def plot(self, ax: Any = None) -> Any:
        """Plot each candidate's miss rate against its false alarms; for normal data, its threshold instead.

        Args:
            ax: The matplotlib axes to draw on. Defaults to the axes of a new figure.

        Returns:
            The matplotlib figure.
        """
        ax = ax or create_axes(height=4)
        rate = self.outputs_per_second
        # The x coordinate of a single false alarm.
        unit = SECONDS_PER_HOUR * rate / self.score.outputs if rate else 1
        if self.score.events:
            self._plot_miss_rates(ax, unit)
        else:
            self._plot_thresholds(ax, unit)
        max_false_alarms = max(score.false_alarms for score in self.tried.values())
        ax.set_xscale("symlog", linthresh=10 ** math.ceil(math.log10(unit)), linscale=0.5)
        ax.set(
            xlabel="false alarms per hour" if rate else "false alarms",
            xlim=(-unit / 4, 2 * unit * max(max_false_alarms, 1)),
        )
        ax.xaxis.set_major_formatter("{x:,g}")
        ax.legend()
        return ax.figure

    def _plot_thresholds(self, ax: Any, unit: float) -> None:
        """Draw each class's thresholds on `ax`. `unit` is the x coordinate of one false alarm."""
        false_alarms = [score.false_alarms * unit for score in self.tried.values()]
        thresholds = np.array([np.ravel(trigger.threshold) for trigger in self.tried])
        selected = np.ravel(self.threshold)
        classes = self.get_enabled_classes(len(selected)) if len(selected) > 1 else [0]
        for k in classes:
            ax.plot(
                false_alarms, thresholds[:, k], ".-", label=f"class {k}" if len(classes) > 1 else "candidates"
            )
        x = np.full(len(classes), self.score.false_alarms * unit)
        ax.scatter(x, selected[classes], s=70, color="C3", zorder=3, label="selected")
        ax.set_ylabel("threshold")

    def _plot_miss_rates(self, ax: Any, unit: float) -> None:
        """Draw the miss rates on `ax`. `unit` is the x coordinate of one false alarm."""

        def to_point(score: EventScore) -> tuple[float, float]:
            return score.false_alarms * unit, 100 * score.misses / score.events

        false_alarms, miss_rates = np.array(sorted(map(to_point, self.tried.values()))).T
        ax.scatter(false_alarms, miss_rates, s=12, color="0.75", linewidths=0, label="candidates")
        ax.step(false_alarms, np.minimum.accumulate(miss_rates), where="post", label="Pareto front")
        settings = f"threshold {self.threshold:.3g}, average {self.average}, pause {self.pause}"
        ax.scatter(*to_point(self.score), s=70, color="C3", zorder=3, label=settings)
        ax.set_ylabel(f"miss rate (% of {self.score.events:,} events)")


def tune_trigger(
    scores: Any,
    classes: Any = None,
    false_alarms_per_hour: float = 0,
    outputs_per_second: float | None = None,
    *,
    ignore: Sequence[int] | None = None,
    latency: int | None = None,
    direction: str = "above",
    average: int | None = None,
    pause: int | None = None,
) -> TunedTrigger:
    """Find the most sensitive trigger within a limit on false alarms.

    With labelled events, that is the candidate with the fewest misses. Ties are broken by the number of false
    alarms, then by the total error count at neighbouring thresholds, then by the shorter `average`.

    With normal data only, each class gets the threshold at which new data is expected to produce its share
    of the false alarms, and a release threshold. A rate too low for the data to resolve is extrapolated.

    Args:
        scores: A stream's outputs after its warm-up on a held-out recording, with shape `(outputs, classes)`
            or `(outputs,)`; or a list or dict with one such array per recording.
        classes: For each recording, the true class at each output, or a single class for the entire
            recording. -1 means unlabelled. For sigmoids pass multi-hot rows; with one score, 1 marks an
            event. None means that all of the data is normal.
        false_alarms_per_hour: The maximum false alarm rate.
        outputs_per_second: The number of score rows per second. Required if `false_alarms_per_hour` is not 0.
        ignore: The classes that never fire; see `Trigger`.
        latency: The maximum delay of a detection, in outputs; see `score_events`.
        direction: "above" or "below"; see `Trigger`.
        average: A fixed `average` for the trigger. None searches for it or, with normal data only, means 1.
        pause: A fixed `pause` for the trigger. None searches for it or, with normal data only, means 0.

    Returns:
        The selected trigger.

    Raises:
        ValueError: If an argument is invalid, the scores lag the labels by more than `latency`, or every
            candidate that detects an event exceeds the false alarm limit.
    """
    template = Trigger(0, 1 if average is None else average, pause or 0, ignore, direction=direction)
    recordings, ground_truths, template = _standardize_scores(scores, classes, template)
    output_count = sum(truth.labelled_count for truth in ground_truths)
    alarm_count = _compute_alarm_count(false_alarms_per_hour, outputs_per_second, output_count)
    latency = resolve_latency(latency, ground_truths)
    if any(truth.starts for truth in ground_truths):
        length = compute_median_length(ground_truths)
        averages = {int(np.clip(round(ratio * length), 1, _MAX_AVERAGE)) for ratio in _AVERAGE_RATIOS}
        pauses = {round(ratio * length) for ratio in _PAUSE_RATIOS}
        sweeps = _list_sweeps(
            recordings,
            ground_truths,
            template,
            sorted(averages) if average is None else [template.average],
            sorted(pauses) if pause is None else [template.pause],
        )
        best, results = _search_sweeps(recordings, ground_truths, sweeps, latency, math.floor(alarm_count))
    elif classes is None or outputs_per_second is not None:
        best, results = _tune_on_normal_data(recordings, ground_truths, template, alarm_count)
    else:
        raise ValueError(
            f"`classes` contains no event outside ignore={template.ignore}. Add recordings that contain "
            "events or, to tune on normal data only, pass `false_alarms_per_hour` and `outputs_per_second`."
        )
    return TunedTrigger(
        **vars(best), score=results[best], tried=results, outputs_per_second=outputs_per_second
    )


def _tune_on_normal_data(
    recordings: Sequence[np.ndarray],
    ground_truths: Sequence[GroundTruth],
    template: Trigger,
    alarm_count: float,
) -> tuple[Trigger, dict[Trigger, EventScore]]:
    """Return `template` with thresholds for `alarm_count` alarms, and the scores of several such triggers."""
    class_count = recordings[0].shape[1]
    classes = template.get_enabled_classes(class_count).tolist()
    joined_scores = JoinedScores(recordings, template.sign)
    # Each recording is followed by one unlabelled row, as in `joined_scores`.
    is_labelled = np.concatenate(
        [
            np.pad(np.broadcast_to(_get_label_columns(truth) == 0, x.shape), ((0, 1), (0, 0)))
            for x, truth in zip(recordings, ground_truths, strict=True)
        ]
    )
    means = np.where(
        is_labelled[template.average - 1 :], joined_scores.compute_means(template.average), np.nan
    )
    columns = {k: means[:, k] for k in classes}
    for class_index, column in columns.items():
        _validate_normal_means(column[~np.isnan(column)], class_index, template)
    is_probability = all(((x >= 0) & (x <= 1)).all() for x in recordings)

    def create_trigger(count: float) -> Trigger:
        pairs = {k: estimate_thresholds(x, count / len(classes), is_probability) for k, x in columns.items()}
        # An ignored class needs a threshold too, so it repeats the first class's.
        values = template.sign * np.array([pairs.get(k, pairs[classes[0]]) for k in range(class_count)])
        threshold, release_threshold = (values.T if len(classes) > 1 else values[0]).tolist()
        return replace(template, threshold=threshold, release_threshold=release_threshold)

    alarm_count = alarm_count or _ALARM_COUNT_FOR_ZERO_RATE
    triggers = {count: create_trigger(count) for count in sorted({alarm_count, *_PLOTTED_ALARM_COUNTS})}
    results = {
        trigger: score_recordings(ground_truths, event_lists, 0)
        for trigger, event_lists in joined_scores.iter_events(triggers.values())
    }
    return triggers[alarm_count], results


def _validate_normal_means(means: np.ndarray, class_index: int, trigger: Trigger) -> None:
    """Raise a ValueError unless the signed `means` of class `class_index` can determine a threshold."""
    if len(means) < _MIN_NORMAL_OUTPUTS:
        raise ValueError(
            f"Tuning on normal data requires at least {_MIN_NORMAL_OUTPUTS} labelled outputs after the "
            f"moving mean. Received: {len(means)}, with average={trigger.average}. Pass longer recordings."
        )
    if means.max() == np.median(means):
        raise ValueError(
            f"No score of class {class_index} is {trigger.direction} its median, "
            f"{trigger.sign * means.max():g}, so the data cannot determine a threshold. Add recordings with "
            "events and pass `classes`, or choose the threshold yourself."
        )


def _get_label_columns(truth: GroundTruth) -> np.ndarray:
    """Return `(outputs, 1 or classes)`: 1 during a true event, 0 for background, and -1 if unlabelled."""
    is_multi_hot = truth.labels.ndim == 2
    columns = np.minimum(truth.labels if is_multi_hot else truth.labels[:, None], 0)
    for class_index, starts in truth.starts.items():
        for start, stop in zip(starts, truth.stops[class_index], strict=True):
            columns[start:stop, class_index if is_multi_hot else 0] = 1
    return columns


def _list_sweeps(
    recordings: Sequence[np.ndarray],
    ground_truths: Sequence[GroundTruth],
    template: Trigger,
    averages: Sequence[int],
    pauses: Sequence[int],
) -> list[list[Trigger]]:
    """Return the candidates. A sweep has one `average` and `pause`, and increasingly extreme thresholds."""
    sign = template.sign
    thresholds, background_level = _choose_thresholds(recordings, ground_truths, template)
    sweeps = []
    for average in averages:
        sweep = [replace(template, threshold=sign * x, average=average) for x in thresholds]
        if background_level is not None:
            # Hysteresis takes the role of the pause: it prevents repeated alarms during one fault.
            release_thresholds = sign * np.minimum(thresholds, np.add(thresholds, background_level) / 2)
            pairs = zip(sweep, release_thresholds, strict=True)
            sweeps.append([replace(x, pause=pauses[0], release_threshold=level) for x, level in pairs])
        sweeps += [[replace(x, pause=pause) for x in sweep] for pause in pauses]
    return sweeps


def _search_sweeps(
    recordings: Sequence[np.ndarray],
    ground_truths: Sequence[GroundTruth],
    sweeps: Sequence[Sequence[Trigger]],
    latency: int,
    max_false_alarms: int,
) -> tuple[Trigger, dict[Trigger, EventScore]]:
    """Return the best trigger in `sweeps`, and the score of each one."""
    triggers = list(itertools.chain(*sweeps))
    scores = {}
    events_by_trigger = {}
    for trigger, event_lists in JoinedScores(recordings, triggers[0].sign).iter_events(triggers):
        scores[trigger] = score = score_recordings(ground_truths, event_lists, latency)
        # A larger latency can only turn a false alarm and a miss into a hit, so skip other candidates.
        if 0 < score.false_alarms <= score.misses + max_false_alarms:
            events_by_trigger[trigger] = event_lists
    # The order of the sweeps breaks the remaining ties.
    results = {trigger: scores[trigger] for trigger in triggers}
    _check_latency(results, events_by_trigger, ground_truths, latency, max_false_alarms)
    return _select_trigger(results, sweeps, max_false_alarms), results


def _check_latency(
    results: Mapping[Trigger, EventScore],
    events_by_trigger: Mapping[Trigger, Sequence[Sequence[Event]]],
    ground_truths: Sequence[GroundTruth],
    latency: int,
    max_false_alarms: int,
) -> None:
    """Raise a ValueError if most events are missed, but a candidate detects them after a consistent delay."""
    event_count = sum(truth.event_count for truth in ground_truths)
    miss_counts = [score.misses for score in results.values() if score.false_alarms <= max_false_alarms]
    if min(miss_counts, default=event_count) <= event_count / 2:
        return
    candidates = []
    for event_lists in events_by_trigger.values():
        pairs = zip(ground_truths, event_lists, strict=True)
        delays = [delay for truth, events in pairs for delay in truth.measure_delays(events)]
        # Events that are unrelated to the labels also follow some true event, but by widely varying delays.
        if len(delays) > event_count / 2 and latency < max(delays) <= 2 * np.median(delays):
            score = score_recordings(ground_truths, event_lists, max(delays))
            if score.false_alarms <= max_false_alarms and score.misses <= event_count / 10:
                candidates.append((score.misses, max(delays)))
    if candidates:
        miss_count, delay = min(candidates)
        raise ValueError(
            f"The scores lag the labels: events are detected up to {delay:,} outputs after a true event "
            f"ends, and `latency` allows {latency:,}. With latency={delay}, a trigger detects "
            f"{event_count - miss_count:,} of {event_count:,} events. Pass that value, or shift `classes`."
        )


def _select_trigger(
    results: Mapping[Trigger, EventScore], sweeps: Sequence[Sequence[Trigger]], max_false_alarms: int
) -> Trigger:
    """Return the trigger in `results` with the fewest misses and at most `max_false_alarms`."""
    # Among equal scores, a trigger that is insensitive to its threshold generalizes best.
    neighbour_errors: dict[Trigger, int] = {}
    for sweep in sweeps:
        error_counts = [results[x].misses + results[x].false_alarms for x in sweep]
        totals = np.convolve(np.pad(error_counts, 3, "edge"), np.ones(7, int), "valid")
        neighbour_errors.update(zip(sweep, totals.tolist(), strict=True))

    def get_sort_key(trigger: Trigger) -> tuple[int, ...]:
        score = results[trigger]
        return score.misses, score.false_alarms, neighbour_errors[trigger], trigger.average

    results_with_hits = {trigger: score for trigger, score in results.items() if score.misses < score.events}
    candidates = [x for x, score in results_with_hits.items() if score.false_alarms <= max_false_alarms]
    if not candidates:
        if results_with_hits:
            min_false_alarms = min(score.false_alarms for score in results_with_hits.values())
            detail = f"The minimum is {min_false_alarms:,}"
        else:
            detail = "Every candidate misses every event"
        raise ValueError(
            f"No trigger detects events with at most {max_false_alarms:,} false alarms in these recordings. "
            f"{detail}. Check that `classes` is aligned with `scores` to within `latency`, increase "
            "`false_alarms_per_hour`, or train the model on more background data."
        )
    return min(candidates, key=get_sort_key)


def _standardize_scores(
    scores: Any, classes: Any, trigger: Trigger
) -> tuple[list[np.ndarray], list[GroundTruth], Trigger]:
    """Return the scores and the true events of each recording, and `trigger` with an explicit `ignore`."""
    has_classes = classes is not None
    is_mapping = isinstance(scores, Mapping)
    if is_mapping and not has_classes:
        classes = dict.fromkeys(scores)
    scores, classes = convert_collections("scores", scores, classes)
    if not (is_mapping and len(scores)) and _is_single_recording(scores):
        scores = [scores]
        classes = [classes]
    recordings = [np.asarray(x, "float32") for x in scores]
    recordings = [x[:, None] if x.ndim == 1 else x for x in recordings]
    if not has_classes:
        classes = [0] * len(recordings)
    is_sequence = isinstance(classes, Sequence) or np.ndim(classes) > 0
    if not is_sequence or len(classes) != len(recordings):
        raise ValueError(
            f"`scores` contains {len(recordings)} recordings, so `classes` must be a list of the same "
            "length. For a stream's output, pass one series: `scores[0]`."
        )
    labels = []
    for index, (x, raw_labels) in enumerate(zip(recordings, classes, strict=True)):
        if x.ndim != 2 or x.shape[1] != recordings[0].shape[1] or not np.isfinite(x).all():
            raise ValueError(
                "`scores` must be finite and have shape (outputs, classes), with the same number of classes "
                f"in every recording. Received: shape {x.shape} for recording {index}."
            )
        y = standardize_labels(np.full(len(x), raw_labels) if np.ndim(raw_labels) == 0 else raw_labels)
        if len(y) != len(x) or y.max(initial=0) >= max(x.shape[1], 2) or y.shape[1:] not in ((), x.shape[1:]):
            raise ValueError(
                f"Recording {index} has `scores` of shape {x.shape}, but `classes` of shape {y.shape} with "
                f"maximum {y.max(initial=0)}. Pass one class for each row of scores or, for sigmoids, "
                "multi-hot rows. For a stream with every=n, pass `classes[n - 1 :: n]`."
            )
        labels.append(y[:, None] if x.shape[1] == 1 else y)

    all_scores = np.concatenate(recordings)
    resolved_trigger = trigger.resolve_ignore(all_scores)
    ignore = resolved_trigger.ignore or ()
    if ignore and trigger.ignore is None and any(y.ndim == 2 for y in labels):
        raise ValueError(
            "`classes` has one column per class, but `scores` contains softmax probabilities or logits. For "
            "one-hot rows, pass `classes.argmax(-1)`. For the logits of independent sigmoids, pass ignore=()."
        )
    if not ignore and trigger.ignore is None:
        check_unambiguous_background("classes", labels, all_scores.shape[1])
    resolved_trigger.get_enabled_classes(all_scores.shape[1])  # Validates `ignore`.
    # In normal data, label 0 is the background even if class 0 can fire.
    is_normal = all(y.max(initial=0) == 0 for y in labels)
    ground_truths = [GroundTruth.from_labels(y, (0,) if is_normal else ignore) for y in labels]
    return recordings, ground_truths, resolved_trigger


def _is_single_recording(scores: Any) -> bool:
    """Return whether the first axis of `scores` indexes outputs, and not recordings."""
    if hasattr(scores, "ndim"):
        return scores.ndim < 3
    if not isinstance(scores, Sequence) or not scores:
        return True
    if np.ndim(scores[0]) != 1:
        return np.ndim(scores[0]) == 0
    # The items are either rows of class scores, or recordings of a single score.
    lengths = {np.size(x) for x in scores}
    return len(lengths) == 1 and lengths.pop() <= len(scores)


def _compute_alarm_count(
    false_alarms_per_hour: float, outputs_per_second: float | None, output_count: int
) -> float:
    """Validate both rates, and return the number of false alarms allowed in `output_count` outputs."""
    if not isinstance(false_alarms_per_hour, Real) or not 0 <= false_alarms_per_hour < math.inf:
        raise ValueError(
            "`false_alarms_per_hour` must be a finite, non-negative number. "
            f"Received: false_alarms_per_hour={false_alarms_per_hour!r}."
        )
    if outputs_per_second is None and not false_alarms_per_hour:
        return 0
    if not isinstance(outputs_per_second, Real) or not 0 < outputs_per_second < math.inf:
        raise ValueError(
            "To convert false alarms to an hourly rate, `outputs_per_second` must be a positive number: the "
            "sample rate divided by the stream's `every`. "
            f"Received: outputs_per_second={outputs_per_second!r}."
        )
    # Rounding prevents a whole number from being floored to the next lower one.
    return float(f"{false_alarms_per_hour * output_count / outputs_per_second / SECONDS_PER_HOUR:.12g}")


def _choose_thresholds(
    recordings: Sequence[np.ndarray], ground_truths: Sequence[GroundTruth], trigger: Trigger
) -> tuple[list[float], float | None]:
    """Return the ascending candidate thresholds, and the median background score, both times `trigger.sign`.

    The median is None for a classifier's scores, which are tuned without hysteresis.
    """
    scores = trigger.sign * np.concatenate(recordings)
    classes = trigger.get_enabled_classes(scores.shape[1])
    peaks = [
        (trigger.sign * x[start:stop, k]).max()
        for x, truth in zip(recordings, ground_truths, strict=True)
        for k in truth.starts
        for start, stop in zip(truth.starts[k], truth.stops[k], strict=True)
    ]
    # A small reconstruction error is in [0, 1] too, but its events stay far below 1.
    if (
        trigger.sign > 0
        and 0 <= scores.min() <= scores.max() <= 1
        and (trigger.ignore or np.median(peaks) >= 0.5)
    ):
        return list(_PROBABILITY_THRESHOLDS), None
    top_scores = scores[:, classes].max(1)
    is_background = np.concatenate([(_get_label_columns(truth) == 0).all(1) for truth in ground_truths])
    if trigger.ignore or not is_background.any():
        # Logits have no fixed scale, so cover the observed range of the top score outside `ignore`.
        thresholds = np.linspace(np.quantile(top_scores, 0.1), top_scores.max(), _LOGIT_THRESHOLD_COUNT)
        return np.unique(thresholds).tolist(), None
    background = top_scores[is_background]
    knots = np.unique([*np.quantile(background, _BACKGROUND_QUANTILES), *np.quantile(peaks, _PEAK_QUANTILES)])
    thresholds = np.linspace(knots[:-1], knots[1:], _THRESHOLDS_PER_INTERVAL, endpoint=False)
    # A candidate that misses every event keeps the tie-break from selecting the peak itself.
    unreachable_threshold = np.nextafter(max(peaks), np.float32(np.inf))
    return np.union1d(thresholds, [*knots, unreachable_threshold]).tolist(), float(np.median(background))
