"""Verification that quantization preserves a trigger's events, also outside the range of the data."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Arrays, TFLiteModel, Trigger, compute_moving_mean
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.datasets.distribution_checks import SKIP_CHECK_HINT
from keras_tcn_layers.tflite.datasets.segments import Recordings, Segments, sample_indices
from keras_tcn_layers.tflite.datasets.split import DataSplit
from keras_tcn_layers.tflite.extensions.trigger.score_scale import ScoreScale
from keras_tcn_layers.tflite.extensions.trigger.synthetic_faults import SEGMENT_COUNT, Fault, FaultInjector
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.metadata import PortEntry, get_class_count
from keras_tcn_layers.tflite.spec.signature import OutputSpec
from keras_tcn_layers.tflite.verification.accuracy import (
    DEFAULT_TOLERANCE,
    EventAgreement,
    format_percent,
    get_classifier_type,
    is_probability,
)
from keras_tcn_layers.tflite.verification.reference import Reference

# Synthetic faults are stationary, so a longer average would only cost calls.
_MAX_AVERAGE = 32
_EXTRA_OUTPUTS = 3
# A class that fires on less than this fraction of the data's outputs may produce only false alarms.
_MIN_FIRING_FRACTION = 0.01
# The same for a score in real units, whose false alarms last longer because normal data drifts.
_MIN_ALARM_FRACTION = 0.1
_MAX_GAIN = 2**12
# For a class that is absent from data with other events: wider ranges would reduce their precision.
_MAX_GAIN_FOR_CLASSIFIER = 8
# Relative to the gain that reaches the threshold. The last is far outside the ranges, and saturates.
_CALIBRATION_GAIN = 1.25
_TEST_GAINS = (1, 1.5, 8)
# A gain that suits the median segment can raise another segment's score far past the threshold, which wastes
# the range of an unbounded score. A calibration fault is weakened by this factor, up to this many times,
# while it remains this many logits past the threshold.
_WEAKENING_FACTOR = 0.85
_MAX_WEAKENING_COUNT = 12
_MIN_CALIBRATION_MARGIN = 1
_SYNTHETIC_CALL_BUDGET = 10_000
# An event whose score stays this close to the threshold, in logits, may fire or not after quantization.
# `ScoreScale` defines the equivalent for scores in real units.
_LOGIT_MARGIN = 0.5
# With no real events to compare, "auto" is stricter: a score may cross the threshold only from within this
# fraction of the threshold's distance from the median score, in logits.
_MAX_THRESHOLD_ERROR = 0.03
# Ranges that cover a distant threshold resolve normal scores coarsely. With an explicit integer mode, their
# RMS error may be this fraction of the distance from the median score to the threshold.
_MAX_NORMAL_SCORE_ERROR = 0.1


@dataclass(frozen=True)
class _Series:
    """The inputs of one series, and the float model's scores after the warm-up."""

    arrays: Arrays
    scores: np.ndarray


# The scores of the float model and of the quantized model on one series.
type _ScorePair = tuple[np.ndarray, np.ndarray]


class EventCheck:
    """Inputs on which the trigger fires, and the float model's scores on them.

    If the data has no events of a class, synthetic faults both widen the calibrated ranges and test them.

    Args:
        options: The arguments of the export. `options.trigger` must have an explicit `ignore`.
        reference: The Keras model.
        float_model: The float stream. It has been verified against Keras, and computes all outputs faster.
        split: The calibration and test data.

    Attributes:
        split: The `split` argument, with any synthetic faults among its extremes.
        unverified_classes: The classes that fire on no input.
        default_tolerance: The `tolerance` that allows for the widened ranges, or None if none is needed.
    """

    def __init__(
        self, options: ExportOptions, reference: Reference, float_model: TFLiteModel, split: DataSplit
    ) -> None:
        assert options.trigger
        self._options = options
        self._float_model = float_model
        self._trigger = replace(options.trigger, average=min(options.trigger.average, _MAX_AVERAGE))
        output_count = self._trigger.average + _EXTRA_OUTPUTS
        self._injector = FaultInjector(reference, split.test.recordings, output_count)
        self.split = split
        self._synthetic_series: list[list[_Series]] = []
        self._synthetic_classes: list[int] = []

        held_out = self._read_series(split.test) + self._read_series(split.extremes)
        calibration = self._read_series(split.calibration) if options.is_integer else []
        self._real_series = held_out + [x for x in calibration if self._trigger.events(x.scores)]
        scores = np.concatenate([x.scores for x in held_out + calibration])
        self._is_classifier = get_classifier_type(reference.signature.outputs[0], scores) is not None
        self._scale = ScoreScale(self._trigger, scores, self._is_classifier)
        self._thresholds = self._trigger.get_thresholds(scores.shape[1])
        self._classes: list[int] = self._trigger.get_enabled_classes(scores.shape[1]).tolist()
        if options.is_integer:
            self._add_synthetic_faults(reference, scores)
        all_series = [*self._real_series, *(x for group in self._synthetic_series for x in group)]
        is_reached = np.any([self._is_firing(x.scores).any(0) for x in all_series], 0)
        self.unverified_classes = [k for k in self._classes if not is_reached[k]]
        self.default_tolerance: float | None = None
        # The tolerance applies to every output and channel, so all must be alarm scores with wider ranges.
        is_widened = len(self._synthetic_classes) == scores.shape[1] and len(float_model.outputs) == 1
        if is_widened and not (self._is_classifier or options.is_auto):
            distances = np.abs(self._thresholds - np.median(scores, 0))
            if (stds := scores.std(0)).all():
                tolerance = _MAX_NORMAL_SCORE_ERROR * float((distances / stds).min())
                self.default_tolerance = max(tolerance, DEFAULT_TOLERANCE)

    @property
    def covers_all_classes(self) -> bool:
        """Whether every class of the trigger fires on some input."""
        return not self.unverified_classes

    def verify_artifact(self, artifact: Artifact) -> list[EventAgreement]:
        """Return the agreement of the quantized `artifact` on each class that has events.

        Args:
            artifact: A quantized streaming model.

        Returns:
            The agreement on the real data, followed by that on synthetic faults.

        Raises:
            ExportError: If too many events differ, or an integer model cannot be verified on any.
        """
        _check_threshold_reachable(self._trigger, artifact.metadata["outputs"][0])
        options = self._options
        mode = artifact.model.mode
        model = artifact.create_runner()
        if options.is_integer and options.check_data and self.unverified_classes == self._classes:
            raise ExportError(
                f"The trigger cannot be verified in {mode}: the Keras model does not reach "
                f"threshold={self._trigger.threshold} on the calibration data, also with synthetic faults "
                "added. Add recordings with events to `calibration`, or pass a less extreme threshold. "
                f"{SKIP_CHECK_HINT}"
            )
        tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        real_counts = self._count_errors(_compute_score_pairs(model, self._real_series))
        synthetic_pairs = [_compute_score_pairs(model, group) for group in self._synthetic_series]
        counts_by_fault = list(map(self._count_errors, synthetic_pairs))
        synthetic_counts = sum(counts_by_fault, np.zeros_like(real_counts))
        # Check each fault separately too, because the total could hide one that is always missed.
        checks = [(False, real_counts, tolerance), (True, synthetic_counts, tolerance)]
        checks += [(True, counts * [1, 1, 0], max(tolerance, 0.5)) for counts in counts_by_fault]
        for is_synthetic, counts, limit in checks:
            for agreement in self._list_agreements(counts, is_synthetic):
                error_count = agreement.missed_count + agreement.spurious_count
                is_lost = agreement.missed_count == agreement.expected_count > 0 and not is_synthetic
                if (error_count > 1 or is_lost) and error_count > limit * max(agreement.expected_count, 1):
                    raise ExportError(
                        f"In {mode}, the trigger's events of class {agreement.label} differ from the "
                        f"float model's: {agreement}."
                    )
        if options.is_auto and synthetic_pairs:
            self._check_threshold_error(list(itertools.chain(*synthetic_pairs)), mode)
        return self._list_agreements(real_counts, False) + self._list_agreements(synthetic_counts, True)

    def _check_threshold_error(self, pairs: Sequence[_ScorePair], mode: str | None) -> None:
        """Raise an error if an output that is not near the threshold is quantized to its other side."""
        expected, actual = map(np.concatenate, zip(*pairs, strict=True))
        distances = np.maximum(self._scale.threshold_distances, _LOGIT_MARGIN)
        errors = np.abs(self._scale.compute_margins(expected, self._thresholds)) / distances
        is_wrong = self._is_firing(expected) != self._is_firing(actual)
        error = (errors * is_wrong)[:, self._synthetic_classes].max(initial=0)
        if error > _MAX_THRESHOLD_ERROR:
            raise ExportError(
                f"In {mode}, a score on a synthetic fault is on the wrong side of the "
                f"trigger's threshold. Its margin in float is {format_percent(error)} of the distance from "
                f"the median score to the threshold, and the limit is {format_percent(_MAX_THRESHOLD_ERROR)}."
            )

    def _is_firing(self, scores: np.ndarray) -> np.ndarray:
        """Return whether each of `scores`, of shape `(outputs, classes)`, reaches its threshold."""
        return self._trigger.sign * scores >= self._trigger.sign * self._thresholds

    def _add_synthetic_faults(self, reference: Reference, real_scores: np.ndarray) -> None:
        """Add test and calibration inputs for the classes that rarely or never fire in `real_scores`."""
        split = self.split
        injector = self._injector
        fractions = self._is_firing(real_scores).mean(0)
        min_fraction = _MIN_FIRING_FRACTION if self._is_classifier else _MIN_ALARM_FRACTION
        classes = [k for k in self._classes if fractions[k] < min_fraction]
        faults = injector.list_faults()
        max_gain = _MAX_GAIN
        has_events = len(classes) < len(self._classes) or np.count_nonzero(fractions[self._classes]) > 1
        if has_events and is_categorical(reference.signature.outputs[0], real_scores):
            classes = [k for k in classes if not fractions[k]]
            faults = faults[:1]
            max_gain = _MAX_GAIN_FOR_CLASSIFIER
        if not classes:
            return
        segments = injector.sample_segments(split.calibration)
        held_out = injector.sample_segments(split.test)
        gains = injector.find_gains(segments, faults, classes, self._trigger, max_gain)
        self._synthetic_classes = sorted({class_index for _, class_index in gains})
        call_count = max(len(gains), 1) * injector.step_count // (reference.signature.chunk or 1)
        max_count = int(np.clip(_SYNTHETIC_CALL_BUDGET // call_count, 1, SEGMENT_COUNT))

        calibration_faults = []
        for (fault, class_index), gain in gains.items():
            firing = self._iter_calibration_series(segments, fault, gain * _CALIBRATION_GAIN, class_index)
            group = list(itertools.islice(firing, max_count))
            calibration_faults += [x.arrays for x in group]
            indices = sample_indices(len(held_out[0]), max(max_count // 2, 1))
            for factor in _TEST_GAINS:
                group += self._run_float(
                    injector.inject_fault([x[indices] for x in held_out], fault, gain * factor)
                )
            if group:
                self._synthetic_series.append(group)
        if calibration_faults:
            extremes = [batch.arrays for batch in split.extremes.make_batches()] if split.extremes else []
            self.split = replace(
                split,
                extremes=Recordings.from_batches(
                    reference.signature, extremes + calibration_faults
                ).get_full_segments(),
                origin=f"{split.origin}, with synthetic faults",
            )

    def _iter_calibration_series(
        self, segments: Arrays, fault: Fault, gain: float, class_index: int
    ) -> Iterator[_Series]:
        """Yield each of `segments` in which `fault`, at `gain` or less, makes `class_index` fire."""
        gain_count = 1 if self._is_classifier else _MAX_WEAKENING_COUNT
        for index in range(len(segments[0])):
            segment = [x[index : index + 1] for x in segments]
            gains = gain * _WEAKENING_FACTOR ** np.arange(gain_count)
            candidates = (
                x for g in gains for x in self._run_float(self._injector.inject_fault(segment, fault, g))
            )
            series = next(candidates, None)
            if series is None or not self._is_firing(series.scores)[:, class_index].any():
                continue
            for weaker_series in candidates:
                means = compute_moving_mean(weaker_series.scores, self._trigger.average)
                margins = self._scale.compute_margins(means, self._thresholds)
                if margins[:, class_index].max() < _MIN_CALIBRATION_MARGIN:
                    break
                series = weaker_series
            yield series

    def _read_series(self, segments: Segments | None) -> list[_Series]:
        """Return each series in `segments` with the float model's scores."""
        batches = segments.make_batches(self._injector.step_count) if segments else []
        return [series for batch in batches for series in self._run_float(batch.arrays)]

    def _run_float(self, batch: Arrays) -> Iterator[_Series]:
        """Yield each series of `batch`, unless it is outside the model's domain (NaN or infinite outputs)."""
        for index in range(len(batch[0])):
            arrays = [x[index : index + 1] for x in batch]
            outputs = _run_series(self._float_model, arrays)
            if all(np.isfinite(y).all() for y in outputs):
                yield _Series(arrays, outputs[0])

    def _count_errors(self, pairs: Sequence[_ScorePair]) -> np.ndarray:
        """Return `(classes, 3)`: the counts of expected, missed and spurious events."""
        counts = np.zeros((max(self._classes) + 1, 3), int)
        for expected, actual in pairs:
            for class_index, is_matched in self._match_events(expected, actual):
                counts[class_index] += [1, not is_matched, 0]
            for class_index, is_matched in self._match_events(actual, expected):
                counts[class_index, 2] += not is_matched
        return counts

    def _match_events(self, scores: np.ndarray, other_scores: np.ndarray) -> Iterator[tuple[int, bool]]:
        """Yield the class of each clear event in `scores`, and whether `other_scores` fire during it."""
        trigger = self._trigger
        events = trigger.events(scores)
        if not events:
            return
        means, other_means = (compute_moving_mean(x, trigger.average) for x in (scores, other_scores))
        margins = self._scale.compute_margins(means, self._thresholds)
        release_thresholds = trigger.get_release_thresholds(scores.shape[1])
        run_ids = np.cumsum(self._scale.compute_margins(means, release_thresholds) < -_LOGIT_MARGIN, 0)
        is_other_firing = self._is_firing(other_means)
        if trigger.release_threshold is not None:
            # Keep only the rows that start an alarm, so that a model that fails to release is detected.
            is_other_firing = np.zeros_like(is_other_firing)
            for k in self._classes:
                class_trigger = Trigger(
                    self._thresholds[k], release_threshold=release_thresholds[k], direction=trigger.direction
                )
                is_other_firing[[row for row, _ in class_trigger.events(other_means[:, k])], k] = True
        runs = dict.fromkeys((k, run_ids[index - trigger.average + 1, k]) for index, k in events)
        for class_index, run_id in runs:
            in_run = run_ids[:, class_index] == run_id
            if margins[in_run, class_index].max() >= _LOGIT_MARGIN:
                yield class_index, bool(is_other_firing[in_run, class_index].any())

    @staticmethod
    def _list_agreements(counts: np.ndarray, is_synthetic: bool) -> list[EventAgreement]:
        """Return an agreement for each class that has a nonzero row in `counts`."""
        return [EventAgreement(k, is_synthetic, *row) for k, row in enumerate(counts.tolist()) if any(row)]


def _compute_score_pairs(model: TFLiteModel, group: Sequence[_Series]) -> list[_ScorePair]:
    """Return the float scores and the scores of `model` for each series in `group`."""
    return [(series.scores, _run_series(model, series.arrays)[0]) for series in group]


def _run_series(model: TFLiteModel, arrays: Arrays) -> Arrays:
    """Return each output of a freshly reset stream, after its warm-up and without the batch axis."""
    model.reset()
    scores, *others = (y[0, model.warmup :] for y in model.run(arrays))
    return [scores[:, None] if scores.ndim == 1 else scores, *others]


def is_categorical(output: OutputSpec, scores: np.ndarray) -> bool:
    """Determine whether the classes of an output are mutually exclusive.

    Args:
        output: The output's specification.
        scores: The model's values for it.

    Returns:
        True for a softmax or its logits, and False for independent sigmoids or a single score.
    """
    is_normalized = is_probability(scores) and np.allclose(scores.sum(-1), 1, atol=1e-3)
    return scores.shape[-1] > 1 and (is_normalized or get_classifier_type(output, scores) == "categorical")


def _check_threshold_reachable(trigger: Trigger, port: PortEntry) -> None:
    """Raise an `ExportError` if a threshold of `trigger` is beyond the range of the integer output `port`.

    For example, the largest value of an int8 softmax is 255/256.
    """
    if np.dtype(port["dtype"]).kind != "i" or "scale" not in port:
        return
    limits = np.iinfo(port["dtype"])
    class_count = get_class_count(port)
    bounds = np.outer([limits.min, limits.max], port["scale"]) + port["offset"]
    extremes = np.resize(bounds.max(0) if trigger.sign > 0 else bounds.min(0), class_count)
    thresholds = trigger.get_thresholds(class_count)
    for k in trigger.get_enabled_classes(class_count):
        if trigger.sign * thresholds[k] > trigger.sign * extremes[k]:
            raise ExportError(
                f"In {port['dtype']}, score {k} of output '{port['name']}' is "
                f"{'at most' if trigger.sign > 0 else 'at least'} {extremes[k]:.4g}, so the trigger would "
                f"never fire. Received: threshold={thresholds[k]:g}. Pass a less extreme threshold or, if "
                "the Keras model can reach it, add recordings with events to `calibration`."
            )
