"""The stage that quantizes a verified float model, and selects which tensors share a scale."""

import logging
import math
from dataclasses import dataclass

from keras_tcn_layers.tflite.artifact.builder import HostOptions, build_artifact
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.passes.scalings import inline_scalings
from keras_tcn_layers.tflite.pipeline.baseline import Calibration, FloatBaseline
from keras_tcn_layers.tflite.quantization.calibration import Stats
from keras_tcn_layers.tflite.quantization.integer import to_integers
from keras_tcn_layers.tflite.quantization.weights import to_dynamic, to_float16
from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel
from keras_tcn_layers.tflite.verification.accuracy import DEFAULT_TOLERANCE, Accuracy
from keras_tcn_layers.tflite.verification.comparison import Comparison

logger = logging.getLogger(__name__)

# Sharing more scales may multiply the relative RMS error by this factor, and then add this margin.
_MAX_ERROR_FACTOR, _ERROR_MARGIN = 1.15, 0.002
# The error must also stay below this fraction of the tolerance, because the test inputs are different ones.
_MAX_TOLERANCE_FRACTION = 0.8


@dataclass(frozen=True)
class QuantizedModel:
    """A quantized model, and the float model whose tensors it approximates."""

    model: StatelessModel
    float_model: StatelessModel


def quantize_model(baseline: FloatBaseline, options: ExportOptions) -> QuantizedModel:
    """Quantize the float model of `baseline` in the mode of `options`.

    Raises:
        ExportError: If an op has no kernel in that mode.
    """
    if options.quantize == "dynamic":
        return QuantizedModel(to_dynamic(baseline.model), baseline.model)
    if options.quantize == "float16":
        return QuantizedModel(to_float16(baseline.model), baseline.model)
    calibration = baseline.calibration
    return QuantizedModel(_select_scale_sharing(calibration, baseline.comparison, options), calibration.model)


def build_integer_model(
    model: StatelessModel, stats: Stats, options: ExportOptions, sharing: ScaleSharing
) -> StatelessModel:
    """Quantize `model` to the integer type of `options`.

    Args:
        model: The float model.
        stats: The statistics of its activations.
        options: Without a generated host, which would apply them, scalings become ops of the graph.
        sharing: Which tensors share a scale.

    Returns:
        The integer model.
    """
    if not options.has_generated_host:
        model = inline_scalings(model)
    return to_integers(model, stats, str(options.quantize), sharing)


def _select_scale_sharing(
    calibration: Calibration, comparison: Comparison, options: ExportOptions
) -> StatelessModel:
    """Return the cheapest integer model that is about as accurate as the target's baseline sharing."""

    def compute_accuracy(model: StatelessModel) -> list[Accuracy]:
        return comparison.compute_selection_accuracy(build_artifact(model, HostOptions()).create_runner())

    baseline_model = build_integer_model(
        calibration.model, calibration.stats, options, options.target.baseline_sharing
    )
    if not options.candidate_sharings:
        return baseline_model
    options.target.validate_graph(baseline_model.graph)
    try:
        baseline_accuracy = compute_accuracy(baseline_model)
    except RuntimeError:  # LiteRT cannot run the model. `verify_artifact` reports the cause.
        return baseline_model
    tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    # On few samples, two equally accurate models have different errors.
    max_factor = _MAX_ERROR_FACTOR + 2 / math.sqrt(baseline_accuracy[0].typical_samples)
    for sharing in options.candidate_sharings:
        model = build_integer_model(calibration.model, calibration.stats, options, sharing)
        if all(
            accuracy.relative_rms <= max_factor * baseline.relative_rms + _ERROR_MARGIN
            and not accuracy.describe_violation(_MAX_TOLERANCE_FRACTION * tolerance)
            for accuracy, baseline in zip(compute_accuracy(model), baseline_accuracy, strict=True)
        ):
            logger.info("Selected %s", sharing)
            return model
    return baseline_model
