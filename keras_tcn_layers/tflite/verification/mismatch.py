"""Diagnosis of a float model's mismatch with Keras, so that an error names only an observed cause."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.datasets.segments import Batch
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.accuracy import flatten_channels
from keras_tcn_layers.tflite.verification.reference import Reference

# Changes a float32 value by 2 to 4 ULP.
_RELATIVE_PERTURBATION = np.float32(2**-22)
# Two correct implementations may differ by this multiple of the response to that perturbation.
_SENSITIVITY_FACTOR = 4
# The ratio of an input channel's mean to its standard deviation above which an error message reports it.
_MIN_REPORTED_OFFSET = 100


@dataclass(frozen=True)
class Sensitivity:
    """The variation of the Keras model's outputs. Each attribute has one value per channel of each output.

    Attributes:
        randomness: The largest difference between two runs on identical inputs.
        rounding_error: The error that float32 rounding can cause, estimated by perturbing the inputs.
    """

    randomness: Arrays
    rounding_error: Arrays


def measure_sensitivity(
    reference: Reference, evaluate: Callable[[Reference], Arrays], expected: Arrays
) -> Sensitivity:
    """Measure how the Keras model's outputs respond to a repeated run and to perturbed inputs.

    Args:
        reference: The Keras model.
        evaluate: A function that returns the outputs of a reference on fixed inputs.
        expected: The result of an earlier `evaluate(reference)`.

    Returns:
        The randomness and the estimated rounding error of each channel.
    """
    rng = np.random.default_rng(0)

    def compute_differences(other: Reference) -> Arrays:
        pairs = zip(evaluate(other), expected, strict=True)
        return [
            np.nan_to_num(np.abs(flatten_channels(y) - flatten_channels(baseline))).max(0)
            for y, baseline in pairs
        ]

    def apply_uniform_perturbation(x: np.ndarray) -> np.ndarray:
        return x * (1 + _RELATIVE_PERTURBATION)

    def apply_random_perturbation(x: np.ndarray) -> np.ndarray:
        return x * (1 + _RELATIVE_PERTURBATION * rng.choice(np.array([-1, 1], "float32"), x.shape))

    uniform = compute_differences(reference.with_perturbation(apply_uniform_perturbation))
    random = compute_differences(reference.with_perturbation(apply_random_perturbation))
    rounding_error = [_SENSITIVITY_FACTOR * np.maximum(*pair) for pair in zip(uniform, random, strict=True)]
    return Sensitivity(compute_differences(reference), rounding_error)


def describe_rounding(signature: Signature, batch: Batch) -> str:
    """Describe a mismatch that float32 rounding explains.

    Args:
        signature: The model's inputs and outputs.
        batch: Test inputs, which are searched for a channel with a large offset.

    Returns:
        Sentences for an error message: the cause and the fix.
    """
    cause = "Keras's own output varies comparably when its inputs change by float32 rounding."
    for port, x in zip(signature.inputs, batch.arrays, strict=True):
        values = flatten_channels(x if port.shape else x[..., None])
        means = values.mean(0)
        stds = values.std(0)
        ratios = np.abs(means) / np.where(stds > 0, stds, np.inf)
        channel = int(ratios.argmax())
        if not port.is_integer and ratios[channel] > _MIN_REPORTED_OFFSET:
            return (
                f"{cause} Channel {channel} of input '{port.name}' has an offset of {means[channel]:.6g} and "
                f"a standard deviation of {stds[channel]:.2g}. Subtract the offset before the data reaches "
                "the model, and train it again."
            )
    return f"{cause} Look for a layer that subtracts nearly equal values or divides by a value near zero."
