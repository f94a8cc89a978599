"""Task scores: the accuracy or loss of a TFLite model and the Keras model on labelled data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import keras
import numpy as np

from keras_tcn_layers.errors import ExportError, issue_warning
from keras_tcn_layers.runtime import Runner
from keras_tcn_layers.tflite.datasets.labels import Labels
from keras_tcn_layers.tflite.datasets.segments import Segments, sample_indices
from keras_tcn_layers.tflite.spec.signature import OutputSpec, Signature
from keras_tcn_layers.tflite.verification.accuracy import format_percent, get_classifier_type
from keras_tcn_layers.tflite.verification.evaluation import build_labelled_set, build_unbounded_set
from keras_tcn_layers.tflite.verification.masks import compute_output_mask
from keras_tcn_layers.tflite.verification.metrics import (
    Metric,
    expand_to_rank,
    get_loss_metric,
    get_unlabelled_values,
    match_class_labels,
)
from keras_tcn_layers.tflite.verification.reference import Reference
from keras_tcn_layers.types import UNLABELLED

MAX_LOSS_INCREASE = 0.1
MAX_ACCURACY_DROP = 0.02
# A difference must exceed its limit by this many standard errors, so that noise rarely rejects a model.
_STANDARD_ERRORS = 2
# The number of random groups of samples from which the standard error is estimated.
_GROUP_COUNT = 32
# Scoring costs about this many multiply-accumulates, within the limits on outputs and on a stream's calls.
_MAC_BUDGET = 2 * 10**11
_MIN_OUTPUT_COUNT = 500
_MAX_OUTPUT_COUNT = 20_000
_MAX_CALL_COUNT = 200_000
# The approximate limit on label values in memory. A long forecast has thousands for each output.
_MAX_LABEL_VALUES = 2**23
# A stream's sample consists of at least this many runs of consecutive outputs.
_MIN_RUN_COUNT = 4
# The number of windows that are searched for labelled ones.
_MAX_CANDIDATES = 2**20


@dataclass(frozen=True)
class TaskScore:
    """The score of one output on labelled data.

    Attributes:
        output: The name of the output.
        metric: "accuracy", or the name of the loss.
        keras: The Keras model's score.
        file: The TFLite model's score on the same samples.
        samples: The number of scored samples.
        standard_error: The standard error of the difference between the two scores.
        total_samples: The number of outputs in the data.
        excluded_samples: The number of examined samples that were unlabelled, masked or of weight zero.
    """

    output: str
    metric: str
    keras: float
    file: float
    samples: int
    standard_error: float
    total_samples: int | None = None
    excluded_samples: int = 0

    def __str__(self) -> str:
        spec = ".1%" if self.metric == "accuracy" else ".4g"
        return f"{self.metric} {self.keras:{spec}} in Keras and {self.file:{spec}} in the TFLite model"

    def describe_samples(self) -> str:
        """Return the scored and total sample counts, and the reasons for the difference.

        >>> TaskScore("y", "mse", 1, 1, 700, 0, 2000, 300).describe_samples()
        '700 of 2,000 samples (300 unlabelled, masked or of weight zero; 1,000 not sampled)'
        """
        total = self.total_samples or self.samples
        counts = {
            "unlabelled, masked or of weight zero": self.excluded_samples,
            "not sampled": total - self.samples - self.excluded_samples,
        }
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in counts.items() if count > 0)
        return f"{self.samples:,} of {total:,} samples" + (f" ({reasons})" if reasons else "")

    def describe_violation(self, tolerance: float | None) -> str | None:
        """Describe the degradation of the score, if it significantly exceeds `tolerance`.

        Args:
            tolerance: The maximum absolute drop in accuracy, or the maximum relative increase in the loss.
                None means `MAX_ACCURACY_DROP` or `MAX_LOSS_INCREASE`.

        Returns:
            A clause for an error message, or None if the score is acceptable.
        """
        if self.metric == "accuracy":
            limit = MAX_ACCURACY_DROP if tolerance is None else tolerance
            excess = self.keras - self.file - limit
            change = (
                f"a drop of {100 * (self.keras - self.file):.3g} points, where {100 * limit:.3g} are allowed"
            )
        else:
            limit = MAX_LOSS_INCREASE if tolerance is None else tolerance
            excess = self.file - self.keras - limit * abs(self.keras)
            increase = (self.file - self.keras) / max(abs(self.keras), 1e-30)
            change = f"an increase of {format_percent(increase)}, where {format_percent(limit)} is allowed"
        if excess <= _STANDARD_ERRORS * self.standard_error:
            return None
        return f"output '{self.output}' has {self} on {self.samples:,} labelled samples: {change}"


class Task:
    """Labelled data and the Keras model's score, computed once and reused for every TFLite model.

    Args:
        model: The user's model, which supplies the loss and the output masks.
        reference: The reference for `model`.
        labels: The labels by output index. All must belong to the same recordings.
        mac_count: The multiply-accumulates per call of the TFLite model, which limit the sample count.

    Raises:
        ExportError: If the labels or sample weights do not match an output, or no sample can be scored.
    """

    def __init__(
        self, model: keras.Model, reference: Reference, labels: Mapping[int, Labels], mac_count: int
    ) -> None:
        signature = reference.signature
        recordings = replace(next(iter(labels.values())).recordings, data_spec=signature)
        if signature.chunk == 1 and all(y.is_per_window for y in labels.values()):
            recordings = recordings.merge_sliding_windows()
            labels = {index: y.with_recordings(recordings) for index, y in labels.items()}
        label_size = sum(max(y.horizon, 1) * math.prod(y.values.shape[1:]) for y in labels.values())
        horizon = max(y.horizon for y in labels.values())
        max_count = int(np.clip(_MAC_BUDGET // max(mac_count, 1), _MIN_OUTPUT_COUNT, _MAX_OUTPUT_COUNT))
        max_count = min(max_count, max(_MAX_LABEL_VALUES // label_size, _MIN_OUTPUT_COUNT))
        if horizon:  # With quantiles, a forecast is several times as large as its label.
            max_count = min(max_count, signature.max_compared_outputs)
        only_last = signature.is_unbounded and any(y.is_per_recording for y in labels.values())
        segments = recordings.get_full_segments(horizon)
        _warn_of_skipped_recordings(segments, horizon)
        self._total_count = len(segments) if only_last else _count_outputs(segments, signature)
        self._unlabelled_count = 0
        if signature.is_unbounded:
            segments = _sample_unbounded(segments, max_count, only_last)
            self._eval_set = build_unbounded_set(model, reference, segments, max_count, only_last)
        else:
            if self._total_count > max_count:
                segments, self._unlabelled_count = _remove_unlabelled_windows(reference, segments, labels)
            self._eval_set = build_labelled_set(reference, _sample_bounded(segments, max_count))
        self._scorers = [self._create_scorer(model, index, y) for index, y in labels.items()]

    def compute_scores(self, runner: Runner) -> list[TaskScore]:
        """Score a TFLite model on the labelled data.

        Args:
            runner: The TFLite model.

        Returns:
            One score for each output that has labels.
        """
        outputs = self._eval_set.run(runner)
        return [
            scorer.compute_score(outputs[scorer.index], self._total_count, self._unlabelled_count)
            for scorer in self._scorers
        ]

    def _create_scorer(self, model: keras.Model, index: int, labels: Labels) -> _Scorer:
        """Return the scorer of output `index`: accuracy if `labels` are classes, and otherwise the loss."""
        signature = self._eval_set.signature
        output = signature.outputs[index]
        expected = self._eval_set.expected[index]
        lookup = (*self._eval_set.locate_samples(), output, signature, expected.shape)
        y = labels.select_labels(*lookup)
        weights = np.ones(len(y)) if labels.weights is None else labels.weights.select_labels(*lookup)
        if expand_to_rank(weights, expected.ndim).shape[1:] not in _list_weight_shapes(expected.shape[1:]):
            raise ExportError(
                f"The sample weights do not fit output '{output.name}': each has shape {weights.shape[1:]}, "
                f"and the output {expected.shape[1:]}. Pass one weight for each sample, or for each step."
            )
        mask = compute_output_mask(model, self._eval_set, index)
        mask = np.ones(len(y), bool) if mask is None else mask
        if classifier_type := get_classifier_type(output, expected):
            unlabelled_values = get_unlabelled_values(model, index, signature.outputs)
            if match := match_class_labels(classifier_type, y, expected, unlabelled_values):
                metric, classes, is_labelled = match
                samples = _Samples(classes, weights, _intersect_masks(mask, is_labelled))
                return _Scorer(index, output, "accuracy", metric, samples, expected)
        if y.size == expected.size:
            y = y.reshape(expected.shape)
            if classifier_type:  # These are probabilities of a binary output.
                mask = _intersect_masks(mask, (y != UNLABELLED).all(-1))
        name, loss = get_loss_metric(model, index, signature.outputs)
        try:
            if name == "mse" and y.shape != expected.shape:
                raise ValueError  # Broadcasting would produce a meaningless score.
            return _Scorer(index, output, name, loss, _Samples(y, weights, mask), expected)
        except ExportError:
            raise
        except Exception:  # A loss may raise any exception type for invalid labels.
            class_count = expected.shape[-1]
            if classifier_type == "categorical" and y.size * class_count == expected.size:
                raise ExportError(
                    f"The labels of output '{output.name}' must be class indices from 0 to {class_count - 1},"
                    f" or {UNLABELLED} for unlabelled samples. Received: "
                    f"{np.setdiff1d(y, np.arange(UNLABELLED, class_count))[:5].tolist()}."
                ) from None
            raise ExportError(
                f"The labels do not fit output '{output.name}': each has shape {y.shape[1:]}, and the output "
                f"{expected.shape[1:]}. Pass labels in the shape that `fit` accepts."
            ) from None


@dataclass(frozen=True)
class _Samples:
    """The labels, weights and mask of an output. The first axis of each is the sample."""

    labels: np.ndarray
    weights: np.ndarray
    mask: np.ndarray


class _Scorer:
    """Scores output `index` with `metric` on `samples`, relative to the Keras outputs in `expected`."""

    def __init__(
        self,
        index: int,
        output: OutputSpec,
        metric_name: str,
        metric: Metric,
        samples: _Samples,
        expected: np.ndarray,
    ) -> None:
        self.index = index
        self._output = output
        self._metric_name = metric_name
        self._metric = metric
        self._samples = samples
        is_scored = _intersect_masks(samples.mask, samples.weights > 0).reshape(len(expected), -1).any(1)
        self._scored_count = int(is_scored.sum())
        if not self._scored_count:
            raise ExportError(
                f"No sample of output '{output.name}' can be scored: all {len(expected):,} examined "
                f"are labelled {UNLABELLED}, are masked or have weight zero."
            )
        self._keras_score, self._keras_group_scores = self._compute_group_scores(expected)

    def compute_score(self, actual: np.ndarray, total_count: int, unlabelled_count: int) -> TaskScore:
        """Return the score of `actual`. `unlabelled_count` samples were removed before the sampling."""
        score, group_scores = self._compute_group_scores(actual)
        is_defined = ~np.isnan(self._keras_group_scores)
        differences = (group_scores - self._keras_group_scores)[is_defined]
        standard_error = (
            float(differences.std(ddof=1) / math.sqrt(len(differences))) if len(differences) > 1 else 0.0
        )
        return TaskScore(
            self._output.name,
            self._metric_name,
            self._keras_score,
            score,
            self._scored_count,
            standard_error,
            total_samples=max(total_count, len(actual)),
            excluded_samples=len(actual) - self._scored_count + unlabelled_count,
        )

    def _compute_group_scores(self, outputs: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the score of all `outputs`, and the scores of random groups, for the standard error."""
        arrays = self._samples.labels, outputs, self._samples.weights, self._samples.mask
        group_count = min(_GROUP_COUNT, len(outputs))
        groups = np.array_split(np.random.default_rng(0).permutation(len(outputs)), group_count)
        group_scores = [self._metric(*(array[group] for array in arrays)) for group in groups]
        return self._metric(*arrays), np.array(group_scores)


def _intersect_masks(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the logical AND of the masks `first` and `second`, aligned on their leading axes."""
    rank = max(first.ndim, second.ndim)
    return np.asarray(expand_to_rank(first, rank) & expand_to_rank(second, rank))


def _list_weight_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the shapes of weights that apply to the leading axes of one sample of an output.

    >>> _list_weight_shapes((5, 3))
    [(1, 1), (5, 1)]
    """
    return [shape[:rank] + (1,) * (len(shape) - rank) for rank in range(max(len(shape), 1))]


def _count_outputs(segments: Segments, signature: Signature) -> int:
    """Return the number of outputs that the TFLite model returns for `segments` after its warm-up."""
    if signature.is_unbounded:
        return int(np.maximum(segments.lengths // signature.every - signature.warmup, 1).sum())
    return segments.count_windows(signature.window or 1, signature.every if signature.chunk else 1)


def _warn_of_skipped_recordings(segments: Segments, horizon: int) -> None:
    """Warn about recordings that are absent from `segments`, being too short for the `horizon`."""
    recordings = segments.recordings
    skipped = np.setdiff1d(np.arange(len(recordings.lengths)), segments.recording_indices)
    if len(skipped):
        issue_warning(
            f"{len(skipped):,} of {len(recordings.lengths):,} recordings were not scored, because they are "
            f"shorter than the window plus horizon={horizon}: {recordings.describe_recordings(skipped)}."
        )


def _remove_unlabelled_windows(
    reference: Reference, segments: Segments, labels: Mapping[int, Labels]
) -> tuple[Segments, int]:
    """Return the windows to sample from, and the approximate number of unlabelled outputs removed.

    An even sample of all windows could miss most labels of a sparsely labelled recording.
    """
    signature = reference.signature
    if not all(
        not signature.outputs[i].has_time_axis and (output_labels.values == UNLABELLED).any()
        for i, output_labels in labels.items()
    ):
        return segments, 0
    window = signature.window or 1
    total_count = _count_outputs(segments, signature)
    candidates = segments.sample_windows(window, _MAX_CANDIDATES)
    first_outputs = build_labelled_set(reference, candidates[np.arange(1)]).expected
    is_labelled = np.zeros(len(candidates), bool)
    for index, output_labels in labels.items():
        output = signature.outputs[index]
        if not get_classifier_type(output, first_outputs[index]):  # In a regression, -1 is a value.
            return segments, 0
        has_class = (output_labels.values != UNLABELLED).reshape(len(output_labels.values), -1).any(1)
        is_labelled |= replace(output_labels, values=has_class).select_labels(
            candidates.recording_indices, candidates.starts + window, output, signature, ()
        )
    # A stream needs runs of consecutive windows, which a subsample of the candidates does not contain.
    is_subsample = len(candidates) < segments.count_windows(window)
    if not is_labelled.any() or (signature.chunk and (is_subsample or signature.every > 1)):
        return segments, 0
    labelled = candidates[is_labelled]
    if signature.chunk:
        labelled = _merge_adjacent_windows(labelled)
    return labelled, round(total_count * (1 - is_labelled.mean()))


def _merge_adjacent_windows(windows: Segments) -> Segments:
    """Return one segment for each run of `windows` that start at consecutive steps."""
    is_new = (np.diff(windows.starts, prepend=-2) != 1) | (
        np.diff(windows.recording_indices, prepend=-1) != 0
    )
    segments = windows[is_new]
    counts = np.diff(np.flatnonzero(is_new), append=len(windows))
    return replace(segments, lengths=segments.lengths + counts - 1)


def _sample_unbounded(segments: Segments, max_count: int, only_last: bool) -> Segments:
    """Return a sample of `segments` that an unbounded stream runs in about `_MAX_CALL_COUNT` calls."""
    data_spec = segments.recordings.data_spec
    max_steps = _MAX_CALL_COUNT * (data_spec.chunk or 1)
    if segments.lengths.sum() > max_steps and not only_last:
        # Keep the segments long, so that few outputs lack the history they have in the full recording.
        segments = segments.split_evenly(max(max_steps // _GROUP_COUNT, 8 * data_spec.steady_state_steps))
    segment_count = math.ceil(len(segments) * max_steps / segments.lengths.sum())
    return segments[sample_indices(len(segments), min(segment_count, max_count))]


def _sample_bounded(segments: Segments, max_count: int) -> Segments:
    """Return an even sample of `segments` with about `max_count` outputs."""
    data_spec = segments.recordings.data_spec
    window = data_spec.window or 1
    if data_spec.chunk is None:
        return segments.sample_windows(window, min(max_count, data_spec.max_window_count))
    run_length = min(max(8 * window, 1024), max_count * data_spec.every // _MIN_RUN_COUNT)
    segments = segments.split_evenly(run_length, overlap=window - 1)
    fraction = min(
        max_count * data_spec.every / segments.count_windows(window),
        _MAX_CALL_COUNT * data_spec.chunk / segments.lengths.sum(),
    )
    return segments[sample_indices(len(segments), math.ceil(fraction * len(segments)))]
