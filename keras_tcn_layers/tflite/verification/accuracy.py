"""The error of a TFLite model's outputs relative to the Keras model's, and its tolerance."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from keras_tcn_layers.tflite.spec.signature import OutputSpec

DEFAULT_TOLERANCE = 0.15
# Fewer disagreements than this may be caused by nearly tied scores, and do not count as a lost class.
_MIN_MISS_COUNT = 3
# A channel's standard deviation is unreliable if fewer samples than this differ from its median.
_MIN_VARYING_COUNT = 8

type ClassifierType = Literal["binary", "categorical"]


@dataclass
class ClassAgreement:
    """The agreement of the TFLite model with the Keras model on one class.

    Attributes:
        label: The class index.
        samples: The number of samples that the Keras model assigns to the class.
        agreed: The number of those that the TFLite model also assigns to it.
    """

    label: int
    samples: int
    agreed: int


@dataclass(frozen=True)
class EventAgreement:
    """The agreement of a quantized model's events of one class with the float model's.

    Attributes:
        label: The class index.
        is_synthetic: Whether the inputs were synthetic faults instead of the calibration data.
        expected_count: The number of the float model's events, excluding those close to the threshold.
        missed_count: The number of those during which the quantized model stays below the threshold.
        spurious_count: The number of the quantized model's events during which the float model stays
            below the threshold.
    """

    label: int
    is_synthetic: bool
    expected_count: int
    missed_count: int
    spurious_count: int

    def __str__(self) -> str:
        source = "synthetic faults" if self.is_synthetic else "the calibration data"
        return (
            f"{self.missed_count} of {self.expected_count} events missed and {self.spurious_count} spurious, "
            f"on {source}"
        )


@dataclass
class Accuracy:
    """The error of one output. A channel is an index of its last axis.

    Attributes:
        output: The name of the output.
        samples: The number of compared samples.
        typical_samples: The number of those whose inputs are not near an extreme of the data.
        max_error: The largest absolute error.
        relative_rms: The largest ratio of a channel's RMS error to its standard deviation, on typical inputs.
        worst_channel: The channel with that ratio.
        extremes_rms: The same ratio around the extremes of the data, where the divisor is at least the
            channel's RMS deviation from its typical mean. None if there are no extremes.
        extremes_channel: The channel with that ratio, or None.
        classes: The agreement on each class; empty unless the output is a classifier's.
    """

    output: str
    samples: int
    typical_samples: int
    max_error: float
    relative_rms: float
    worst_channel: int
    extremes_rms: float | None
    extremes_channel: int | None
    classes: list[ClassAgreement]

    def describe_violation(self, tolerance: float | None) -> str | None:
        """Describe the first error that exceeds `tolerance`.

        Args:
            tolerance: The maximum relative RMS error. None means `DEFAULT_TOLERANCE`.

        Returns:
            A clause for an error message, or None if all errors are within the tolerance.
        """
        limit = DEFAULT_TOLERANCE if tolerance is None else tolerance
        for agreement in self.classes:
            miss_count = agreement.samples - agreement.agreed
            if miss_count >= _MIN_MISS_COUNT and miss_count > max(0.5, limit) * agreement.samples:
                return (
                    f"output '{self.output}' loses class {agreement.label}: the TFLite model agrees with "
                    f"Keras on {agreement.agreed} of its {agreement.samples} samples"
                )
        for error, channel, location in (
            (self.relative_rms, self.worst_channel, ""),
            (self.extremes_rms or 0, self.extremes_channel, " around the extremes of the data"),
        ):
            if not error <= limit:  # NaN is a violation too.
                return (
                    f"channel {channel} of output '{self.output}' has an RMS error of "
                    f"{format_percent(error)} of its standard deviation{location}, and the tolerance is "
                    f"{format_percent(limit)}"
                )
        return None


def flatten_channels(y: np.ndarray) -> np.ndarray:
    """Return `y` as a float64 array of shape `(samples, channels)`."""
    return y.astype("float64").reshape(-1, y.shape[-1] if y.ndim > 1 else 1)


def compute_accuracy(
    output: OutputSpec,
    actual: np.ndarray,
    expected: np.ndarray,
    extra_samples: np.ndarray,
    is_extreme: np.ndarray,
) -> Accuracy:
    """Compute the error of one output, separately on typical and on extreme inputs.

    Pooling the two would let the large outputs at the extremes hide an error on typical inputs.

    Args:
        output: The output's specification.
        actual: The TFLite model's values, of shape `(samples, ...)`.
        expected: The Keras model's values, of the same shape.
        extra_samples: Keras's values on further typical inputs, used only for the standard deviations.
        is_extreme: For each sample, whether its input contains an extreme of the data.

    Returns:
        The output's errors and class agreement.
    """
    if output.has_time_axis and expected.ndim == 2:  # The last axis is time, so add a channel axis.
        actual, expected, extra_samples = (y[..., None] for y in (actual, expected, extra_samples))
    if is_extreme.all():
        is_extreme = np.zeros_like(is_extreme)
    classifier_type = get_classifier_type(output, expected)
    error = actual.astype("float64") - expected
    typical_values = flatten_channels(np.concatenate([expected[~is_extreme], extra_samples]))
    scales = _compute_error_scales(typical_values, has_shared_unit=output.output_type == "features")
    if classifier_type and is_probability(expected):
        # Probabilities share a unit, and a rare class is verified by its agreement instead.
        scales = np.maximum(scales, np.sqrt(flatten_channels(expected).var(0).mean()))
    typical_errors = _compute_rms(error[~is_extreme]) / scales
    extreme_errors = None
    if is_extreme.any():
        deviations = _compute_rms(flatten_channels(expected[is_extreme]) - typical_values.mean(0))
        extreme_errors = _compute_rms(error[is_extreme]) / np.maximum(scales, deviations)
    return Accuracy(
        output=output.name,
        samples=len(actual),
        typical_samples=int((~is_extreme).sum()),
        max_error=float(np.abs(error).max()),
        relative_rms=float(typical_errors.max()),
        worst_channel=int(typical_errors.argmax()),
        extremes_rms=None if extreme_errors is None else float(extreme_errors.max()),
        extremes_channel=None if extreme_errors is None else int(extreme_errors.argmax()),
        classes=_compute_class_agreement(classifier_type, actual, expected),
    )


def is_probability(y: np.ndarray) -> bool:
    """Return whether all values of `y` are in [0, 1]."""
    return bool(((y >= 0) & (y <= 1)).all())


def get_decision_threshold(y: np.ndarray) -> float:
    """Return the threshold of the binary output `y`: 0.5 for probabilities, and 0 for logits."""
    return 0.5 if is_probability(y) else 0


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage.

    >>> [format_percent(fraction) for fraction in (0.00123, 0.15, 0.1537, 91.6)]
    ['0.123%', '15%', '15.4%', '9,160%']
    """
    return f"{fraction:,.0%}" if fraction >= 1 else f"{100 * fraction:.3g}%"


def get_classifier_type(output: OutputSpec, y: np.ndarray) -> ClassifierType | None:
    """Determine whether an output is a classifier's.

    Args:
        output: The output's specification.
        y: The Keras model's values for it.

    Returns:
        "binary", "categorical", or None for any other output.
    """
    if y.dtype.kind != "f" or y.ndim < 2:
        return None
    if output.output_type == "binary" or (output.output_type == "sigmoid" and is_probability(y)):
        return "binary"
    is_softmax = is_probability(y) and np.allclose(y.sum(-1), 1, atol=1e-3)
    return "categorical" if y.shape[-1] > 1 and (is_softmax or output.output_type == "categorical") else None


def _compute_rms(values: np.ndarray) -> np.ndarray:
    """Return the root mean square of each channel of `values`."""
    return np.sqrt(np.mean(flatten_channels(values) ** 2, 0))


def _compute_error_scales(y: np.ndarray, has_shared_unit: bool) -> np.ndarray:
    """Return the divisor of each channel's error: its standard deviation in `y`, unless nearly constant."""
    stds = y.std(0)
    magnitudes = np.abs(y).max(0)
    varying_counts = (np.abs(y - np.median(y, 0)) > 1e-6 * magnitudes).sum(0)
    # Hidden features share a unit, so one that a ReLU often zeroes uses the scale of the others.
    min_varying_count = 0.9 * len(y) if has_shared_unit else min(_MIN_VARYING_COUNT, len(y) // 2)
    fallback_scales = np.maximum(np.sqrt(np.mean(stds**2)), np.where(varying_counts, 0, magnitudes))
    scales = np.where(varying_counts < min_varying_count, np.maximum(stds, fallback_scales), stds)
    return np.maximum(scales, np.maximum(1e-5 * magnitudes, 1e-30))


def _compute_class_agreement(
    classifier_type: ClassifierType | None, actual: np.ndarray, expected: np.ndarray
) -> list[ClassAgreement]:
    """Return the agreement of `actual` with `expected` on each class; empty without a `classifier_type`."""
    if classifier_type is None:
        return []
    channel_count = expected.shape[-1]
    actual = flatten_channels(actual)
    expected = flatten_channels(expected)
    if classifier_type == "binary":
        threshold = get_decision_threshold(expected)
        actual_mask = actual >= threshold
        expected_mask = expected >= threshold
        if channel_count == 1:
            actual_mask = np.hstack([~actual_mask, actual_mask])
            expected_mask = np.hstack([~expected_mask, expected_mask])
        sample_counts = expected_mask.sum(0)
        agreed_counts = (actual_mask & expected_mask).sum(0)
    else:
        classes = expected.argmax(-1)
        sample_counts = np.bincount(classes, minlength=channel_count)
        agreed_counts = np.bincount(classes[actual.argmax(-1) == classes], minlength=channel_count)
    return [
        ClassAgreement(label, int(sample_count), int(agreed_count))
        for label, (sample_count, agreed_count) in enumerate(zip(sample_counts, agreed_counts, strict=True))
    ]
