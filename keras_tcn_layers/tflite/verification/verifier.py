"""The checks that a serialized TFLite model must pass before it is written."""

import re
from dataclasses import dataclass, replace

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import TFLiteModel
from keras_tcn_layers.tflite.artifact.builder import Artifact, HostOptions, build_artifact
from keras_tcn_layers.tflite.quantization.scale_limits import describe_cancellation
from keras_tcn_layers.tflite.targets.litert import LITERT
from keras_tcn_layers.tflite.verification import state
from keras_tcn_layers.tflite.verification.accuracy import Accuracy
from keras_tcn_layers.tflite.verification.comparison import Comparison


@dataclass(frozen=True)
class VerificationResult:
    """The result of comparing a TFLite model with the Keras model.

    Attributes:
        accuracy: The error of each output on LiteRT, or on the runtime on which it is too large.
        error_message: A description of the error that exceeds the tolerance, or None if the model passed.
        target_runner: The model in its target's interpreter, if it was run there too.
    """

    accuracy: list[Accuracy]
    error_message: str | None
    target_runner: TFLiteModel | None = None


def verify_artifact(
    artifact: Artifact, comparison: Comparison, tolerance: float | None
) -> VerificationResult:
    """Run the bytes that will be written, in LiteRT and in their target's interpreter.

    Args:
        artifact: The TFLite model.
        comparison: The test inputs, and the Keras model's outputs on them.
        tolerance: The relative RMS error allowed. None means the default for a quantized model.

    Returns:
        The accuracy, and an error message if it exceeds `tolerance`.

    Raises:
        ExportError: If a runtime cannot run the model, its state is wrong, or a float model differs from
            Keras by more than rounding.
    """
    target = artifact.host_options.target
    target.validate_graph(artifact.module.main)
    try:
        result = _verify_on_litert(artifact, comparison, tolerance)
    except RuntimeError as error:
        raise ExportError(_explain_failure(artifact, str(error))) from None
    if result.error_message or target.open_interpreter is None:
        return result
    runner = target.open_interpreter(artifact.content, artifact.module)
    if runner is None:
        return result
    target_result = _verify_runner(artifact, runner, target.name, comparison, tolerance)
    return target_result if target_result.error_message else replace(result, target_runner=runner)


def _verify_on_litert(
    artifact: Artifact, comparison: Comparison, tolerance: float | None
) -> VerificationResult:
    """Verify `artifact` in LiteRT, through external state if its variables are too slow to fill."""
    runner = artifact.create_runner()
    if not state.is_too_long_to_fill(artifact):
        return _verify_runner(artifact, runner, LITERT.name, comparison, tolerance)
    # Verify the same graph with external state, and then compare the variables with that state.
    external_runner = build_artifact(artifact.model, HostOptions()).create_runner()
    result = _verify_runner(artifact, external_runner, LITERT.name, comparison, tolerance)
    if not result.error_message:
        batch = comparison.test_set.parts[0].batch
        state.check_variables(artifact, batch)
        state.check_reset(runner, artifact.model.signature, batch, LITERT.name)
    return result


def _verify_runner(
    artifact: Artifact,
    runner: TFLiteModel,
    runtime_name: str,
    comparison: Comparison,
    tolerance: float | None,
) -> VerificationResult:
    """Verify `runner`, which is `artifact` loaded in the interpreter named `runtime_name`."""
    model = artifact.model
    if model.signature.chunk:
        state.check_reset(runner, model.signature, comparison.test_set.parts[0].batch, runtime_name)
    accuracy = comparison.compute_accuracy(runner, runtime_name, exact=model.mode is None)
    violation = next(filter(None, (entry.describe_violation(tolerance) for entry in accuracy)), None)
    # A float model has passed a much tighter bound, so only an explicit tolerance applies to it.
    if violation is None or (model.mode is None and tolerance is None):
        return VerificationResult(accuracy, None)
    sentences = [f"In {model.mode or 'float32'} on {runtime_name}, {violation}."]
    if model.mode and (cancellation := describe_cancellation(model.graph)):
        sentences.append(cancellation)
    return VerificationResult(accuracy, " ".join(sentences))


def _explain_failure(artifact: Artifact, message: str) -> str:
    """Return an error message that names the op and layer of `artifact` in LiteRT's `message`."""
    mode = artifact.model.mode or "float32"
    ops = artifact.module.main.ops
    node = re.search(r"Node number (\d+) \((\w+)\)", message)
    if node is None or int(node[1]) >= len(ops):
        return f"LiteRT cannot run this model in {mode}: {message[:200].rstrip('.')}."
    return (
        f"LiteRT cannot run {node[2]} in {mode}, which {ops[int(node[1])].origin} needs. Replace it. "
        f"LiteRT's message: {message[:200].strip().rstrip('.')}."
    )
