"""Diagnosis of quantization error, and checks that the calibration data is varied enough to detect it."""

import itertools
from collections.abc import Sequence

import keras
import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.keras_graph import iter_nested_layers
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.artifact.recorder import TensorRecorder
from keras_tcn_layers.tflite.datasets.distribution_checks import SKIP_CHECK_HINT
from keras_tcn_layers.tflite.datasets.split import DataSplit
from keras_tcn_layers.tflite.ir.graph import Tensor
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.validation import INTEGER_MODES

# The number of model calls on which the error of each layer is measured.
_MAX_CALL_COUNT = 256


def explain_quantization_error(
    model: keras.Model, float_model: StatelessModel, quantized_model: StatelessModel, split: DataSplit
) -> str:
    """Describe the most likely cause of a quantized model's error.

    Args:
        model: The user's Keras model.
        float_model: The converted model before quantization.
        quantized_model: The model that exceeded the tolerance.
        split: The data on which it was calibrated and verified.

    Returns:
        Sentences for an error message: the cause and, if one is known, the fix.
    """
    is_integer = quantized_model.mode in INTEGER_MODES
    has_audio = quantized_model.signature.has_audio
    if is_integer and not has_audio and split.profile and (outlier := split.profile.describe_outlier()):
        return (
            f"The data contains {outlier}, and the quantized range must cover it. If it is a glitch, remove "
            "or clip it."
        )
    cause = f"The error increases most in {_find_worst_layer(float_model, quantized_model, split)}."
    has_normalization = any(isinstance(x, keras.layers.Normalization) for x in iter_nested_layers(model))
    if is_integer and not has_normalization:
        return (
            f"{cause} If the input features differ in scale or offset, start the model with `Normalization`."
        )
    return cause


def check_class_coverage(comparison: Comparison, class_names: Sequence[str] | None) -> None:
    """Check that a classifier's calibration data contains more than one class.

    Ranges calibrated on one class would clip the activations of the others, and verification on the same
    data would not detect it.

    Args:
        comparison: The Keras model's outputs on the calibration data.
        class_names: The `labels` argument of the export.

    Raises:
        ExportError: If an output confidently predicts the same class for all the data.
    """
    single_class = comparison.find_single_class()
    if single_class is None:
        return
    output_name, class_index = single_class
    class_name = ""
    if class_names and len(class_names) > max(class_index, 1):
        class_name = f" ({class_names[class_index]!r})"
    raise ExportError(
        f"The calibration data lacks the other classes: output '{output_name}' predicts class "
        f"{class_index}{class_name} for all of it, and an integer model would clip the activations of the "
        f"others. Add recordings of every class. {SKIP_CHECK_HINT}"
    )


def _find_worst_layer(float_model: StatelessModel, quantized_model: StatelessModel, split: DataSplit) -> str:
    """Return the layer of `quantized_model` that adds the most error relative to `float_model`."""
    float_tensors = _get_layer_outputs(float_model)
    quantized_tensors = _get_layer_outputs(quantized_model)
    layers = [
        layer
        for layer, tensor in float_tensors.items()
        if layer in quantized_tensors and tensor.size == quantized_tensors[layer].size
    ]
    expected_values = _record_tensors(float_model, [float_tensors[layer] for layer in layers], split)
    actual_values = _record_tensors(quantized_model, [quantized_tensors[layer] for layer in layers], split)
    errors = [0.0]
    for actual, expected in zip(actual_values, expected_values, strict=True):
        stds = expected.reshape(-1, expected.shape[-1]).std(0) + 1e-4 * np.abs(expected).max() + 1e-30
        relative_errors = (actual.reshape(expected.shape) - expected) / stds
        errors.append(float(np.sqrt(np.mean(relative_errors**2))))
    increases = dict(zip(layers, np.diff(errors), strict=True))
    return max(increases, key=increases.__getitem__, default="the model")


def _get_layer_outputs(model: StatelessModel) -> dict[str, Tensor]:
    """Return the output of each layer of `model`, which is the output of the layer's last op."""
    return {op.origin: op.outputs[0] for op in model.graph.ops if op.layer}


def _record_tensors(model: StatelessModel, tensors: list[Tensor], split: DataSplit) -> Arrays:
    """Return the dequantized values of `tensors` while `model` runs on `split.test`."""
    recorder = TensorRecorder(model)
    calls = itertools.islice(recorder.run_after_warmup(split.test), _MAX_CALL_COUNT)
    raw_values = (np.concatenate(parts) for parts in zip(*recorder.read_tensors(tensors, calls), strict=True))
    return [
        tensor.dequantize_values(x).astype("float32") for tensor, x in zip(tensors, raw_values, strict=True)
    ]
