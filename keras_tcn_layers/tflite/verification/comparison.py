"""Comparison of a TFLite model's outputs with the Keras reference, on typical and extreme inputs."""

import copy
from functools import cached_property

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Arrays, Runner
from keras_tcn_layers.tflite.datasets.segments import Segments, sample_indices
from keras_tcn_layers.tflite.datasets.split import DataSplit
from keras_tcn_layers.tflite.verification import accuracy
from keras_tcn_layers.tflite.verification.accuracy import Accuracy, flatten_channels
from keras_tcn_layers.tflite.verification.evaluation import (
    EvaluationSet,
    build_evaluation_set,
    concatenate_batches,
)
from keras_tcn_layers.tflite.verification.mismatch import Sensitivity, describe_rounding, measure_sensitivity
from keras_tcn_layers.tflite.verification.reference import Reference

# The number of extra samples from which each channel's standard deviation is estimated.
_STD_SAMPLE_COUNT = 200
# The median top probability above which a classifier counts as confident.
_MIN_CONFIDENCE = 0.9
# Few samples suffice to detect an incorrect float model, and those of an unbounded stream are expensive.
_UNBOUNDED_FLOAT_SAMPLE_COUNT = 16
# Measured rounding error raises the tolerance by at most this fraction of a channel's range.
_MAX_ROUNDING_FRACTION = 0.01


class Comparison:
    """The Keras model's outputs on a data split, computed once and reused for every TFLite model.

    Args:
        reference: The Keras model.
        split: The inputs to compare on.
        is_quantized: Whether quantized models will be compared, which needs more samples.

    Attributes:
        test_set: The typical inputs on which a TFLite model is verified, and the expected outputs.

    Raises:
        ExportError: If an output of the Keras model is not finite.
    """

    def __init__(self, reference: Reference, split: DataSplit, is_quantized: bool) -> None:
        self.reference = reference
        self.split = split
        self._is_quantized = is_quantized
        self._eval_sets = self._build_eval_sets(reference)
        self.test_set = self._eval_sets[0]
        self._selection_set: EvaluationSet | None = None
        # The test segments alone may be too few to estimate each channel's standard deviation.
        self._extra_samples = [y[:0] for y in self.test_set.expected]
        if split.calibration is not split.test and not reference.signature.is_unbounded:
            segments = split.calibration[sample_indices(len(split.calibration), _STD_SAMPLE_COUNT)]
            extra_set = build_evaluation_set(reference, segments, _STD_SAMPLE_COUNT)
            is_typical = ~self._find_extreme_samples(extra_set)
            self._extra_samples = [y[is_typical] for y in extra_set.expected]

    def with_extremes(self, split: DataSplit) -> Comparison:
        """Return a comparison on `split`, which must differ from `self.split` only in its extremes."""
        if split is self.split or split.extremes is None:
            return self
        comparison = copy.copy(self)
        comparison.split = split
        is_unbounded = self.reference.signature.is_unbounded
        extremes_set = _run_reference(self.reference, split.extremes, is_unbounded, has_prefix=True)
        comparison._eval_sets = [self.test_set, extremes_set]
        return comparison

    def compute_accuracy(self, runner: Runner, runtime_name: str, exact: bool) -> list[Accuracy]:
        """Run a TFLite model on the test inputs and the extremes, and compute its errors.

        Args:
            runner: The TFLite model.
            runtime_name: The name of its interpreter, for error messages.
            exact: Whether the model must match Keras up to float rounding.

        Returns:
            The accuracy of each output.

        Raises:
            ExportError: If `exact` is true and an output differs by more than rounding.
        """
        results = [eval_set.run(runner) for eval_set in self._eval_sets]
        if exact:
            for eval_set, outputs in zip(self._eval_sets, results, strict=True):
                self._check_exact(outputs, eval_set.expected, runtime_name)
        return self._compare_outputs(self._eval_sets, results)

    def compute_selection_accuracy(self, runner: Runner) -> list[Accuracy]:
        """Compute errors on the selection inputs, so that choosing a candidate does not bias its test.

        Args:
            runner: A candidate TFLite model.

        Returns:
            The accuracy of each output on `split.selection` and the extremes.
        """
        if self._selection_set is None:
            self._selection_set = _run_reference(self.reference, self.split.selection)
        eval_sets = [self._selection_set, *self._eval_sets[1:]]
        return self._compare_outputs(eval_sets, [eval_set.run(runner) for eval_set in eval_sets])

    def find_single_class(self) -> tuple[str, int] | None:
        """Find an output for which the Keras model confidently predicts one class on all the data.

        Returns:
            The output's name and the class index, or None if there is no such output.
        """
        expected = concatenate_batches([self._extra_samples, _concatenate_expected(self._eval_sets)])
        for output, y in zip(self.reference.signature.outputs, expected, strict=True):
            classifier_type = accuracy.get_classifier_type(output, y)
            scores = flatten_channels(y)
            if classifier_type == "binary" and scores.shape[1] == 1:
                scores = np.hstack([2 * accuracy.get_decision_threshold(y) - scores, scores])
            elif classifier_type != "categorical":
                continue
            if not np.allclose(scores.sum(1), 1, atol=1e-2):  # The scores are logits.
                scores = np.exp(scores - scores.max(1, keepdims=True))
                scores /= scores.sum(1, keepdims=True)
            classes = np.unique(scores.argmax(1))
            if len(classes) == 1 and np.median(scores.max(1)) > _MIN_CONFIDENCE:
                return output.name, int(classes[0])
        return None

    def _build_eval_sets(self, reference: Reference) -> list[EvaluationSet]:
        """Return the outputs of `reference` on the test inputs and, if there are any, on the extremes."""
        is_unbounded = reference.signature.is_unbounded
        eval_sets = [_run_reference(reference, self.split.test, is_unbounded and not self._is_quantized)]
        if self.split.extremes:
            eval_sets.append(_run_reference(reference, self.split.extremes, is_unbounded, has_prefix=True))
        return eval_sets

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        """The variation of Keras's outputs. It costs three Keras runs, so it is measured on demand."""
        return measure_sensitivity(
            self.reference,
            lambda reference: _concatenate_expected(self._build_eval_sets(reference)),
            _concatenate_expected(self._eval_sets),
        )

    def _find_extreme_samples(self, eval_set: EvaluationSet) -> np.ndarray:
        """Return for each sample of `eval_set` whether its window contains an outlier."""
        if profile := self.split.profile:
            return eval_set.find_flagged_samples(profile.find_outlier_steps)
        return np.zeros(len(eval_set.expected[0]), bool)

    def _compare_outputs(self, eval_sets: list[EvaluationSet], results: list[Arrays]) -> list[Accuracy]:
        """Return the accuracy of `results` on `eval_sets`, of which all but the first are extremes."""
        typical_set, *extreme_sets = eval_sets
        extreme_count = sum(len(eval_set.expected[0]) for eval_set in extreme_sets)
        is_extreme = np.concatenate([self._find_extreme_samples(typical_set), np.ones(extreme_count, bool)])
        return [
            accuracy.compute_accuracy(output, actual, expected, extra_samples, is_extreme)
            for output, actual, expected, extra_samples in zip(
                typical_set.signature.outputs,
                concatenate_batches(results),
                _concatenate_expected(eval_sets),
                self._extra_samples,
                strict=True,
            )
        ]

    def _check_exact(self, actual: Arrays, expected: Arrays, runtime_name: str) -> None:
        """Raise an `ExportError` if `actual` differs from `expected` by more than rounding."""
        for index, output in enumerate(self.reference.signature.outputs):
            subject = f"output '{output.name}' differs from Keras"
            if actual[index].shape != expected[index].shape:
                raise ExportError(
                    f"On {runtime_name}, {subject} in shape, so no file was written. Expected "
                    f"{expected[index].shape[1:]} per sample. Received: {actual[index].shape[1:]}."
                )
            values = flatten_channels(expected[index])
            tolerance = _compute_float_tolerance(values, self.reference.rounding_step)
            error = np.abs(flatten_channels(actual[index]) - values).max(0)
            if (error <= tolerance).all():
                continue
            # A large offset amplifies float32 rounding, in Keras too.
            is_random = self._sensitivity.randomness[index] > tolerance
            rounding_error = np.where(is_random, 0, self._sensitivity.rounding_error[index])
            is_rounding = error <= tolerance + rounding_error
            ranges = np.ptp(flatten_channels(_concatenate_expected(self._eval_sets)[index]), axis=0)
            tolerance += np.minimum(rounding_error, _MAX_ROUNDING_FRACTION * ranges)
            if (error <= tolerance).all():
                continue
            channel = int(np.argmax(error / tolerance))
            cause = self._describe_cause(is_random[channel], is_rounding[channel])
            raise ExportError(
                f"On {runtime_name}, channel {channel} of {subject} by {error[channel]:.3g} where "
                f"{tolerance[channel]:.3g} is allowed, so no file was written. {cause}"
            )

    def _describe_cause(self, is_random: bool, is_rounding: bool) -> str:
        """Return the cause of a float mismatch and its fix, given `is_random` and `is_rounding`."""
        if is_random:
            return (
                "Keras returns different outputs for identical inputs. Look for a layer that is random at "
                "inference."
            )
        if self.reference.rounding_step:
            return (
                "The Keras model computes in mixed precision, and the TFLite model in float32. If the Keras "
                "model's rounding error is that large, copy its weights to a float32 model, evaluate that "
                "model, and export it."
            )
        if is_rounding:
            return describe_rounding(self.reference.signature, self.test_set.parts[0].batch)
        return (
            "Keras's output is reproducible, and float32 rounding does not explain the difference. If the "
            "model has custom layers, check that they compute the same inside `tf.function`. Otherwise "
            "report a bug."
        )


def _run_reference(
    reference: Reference, segments: Segments, use_few_samples: bool = False, has_prefix: bool = False
) -> EvaluationSet:
    """Return the outputs of `reference` on `segments`, or raise an `ExportError` if any is not finite."""
    if use_few_samples:
        eval_set = build_evaluation_set(reference, segments, _UNBOUNDED_FLOAT_SAMPLE_COUNT)
    else:
        eval_set = build_evaluation_set(reference, segments, has_prefix=has_prefix)
    for output, y in zip(eval_set.signature.outputs, eval_set.expected, strict=True):
        if not np.isfinite(y).all():
            raise ExportError(
                f"In Keras, output '{output.name}' is NaN or infinite on the inputs used to verify the "
                "TFLite model. If the model accepts only some values, such as positive ones, pass real "
                "inputs as `calibration`."
            )
    return eval_set


def _concatenate_expected(eval_sets: list[EvaluationSet]) -> Arrays:
    """Return the expected values of each output over all `eval_sets`."""
    return concatenate_batches(eval_set.expected for eval_set in eval_sets)


def _compute_float_tolerance(values: np.ndarray, rounding_step: float) -> np.ndarray:
    """Return the absolute tolerance for each channel of `values`, at a mixed-precision `rounding_step`.

    Rounding error grows with the magnitude, but that term is small so that an offset cannot hide an error.
    """
    ranges = np.ptp(values, axis=0)
    magnitudes = np.abs(values).max(0)
    float32_tolerance = 2e-4 * ranges + 1e-5 * magnitudes + 4e-6 * ranges.max() + 1e-30
    return float32_tolerance + rounding_step * (8 * ranges + 4 * magnitudes + 2 * ranges.max())
