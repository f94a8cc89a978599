"""The loop that tries quantization modes in turn, and completes the first model that passes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.artifact.builder import build_artifact
from keras_tcn_layers.tflite.codegen.self_test import make_self_test
from keras_tcn_layers.tflite.pipeline.candidates import build_fastest_candidate
from keras_tcn_layers.tflite.pipeline.context import ExportContext
from keras_tcn_layers.tflite.pipeline.inputs import ExportInputs
from keras_tcn_layers.tflite.pipeline.plan_search import PlanSearch
from keras_tcn_layers.tflite.pipeline.result import Candidate, ExportResult, Failure
from keras_tcn_layers.tflite.spec.metadata import SelfTest
from keras_tcn_layers.tflite.verification.diagnostics import explain_quantization_error
from keras_tcn_layers.tflite.verification.verifier import verify_artifact

logger = logging.getLogger(__name__)

_AUTO_MODES = ("int8", "int16", None)


def search_quantization(inputs: ExportInputs) -> ExportResult:
    """Build the model in the requested mode or, for "auto", in the first mode that passes.

    If a requested mode is rejected, more precise modes are tried only so that the error can name one that
    passes.

    Args:
        inputs: The user's model, options and data.

    Returns:
        The verified model, and all that its report and device sources need.

    Raises:
        ExportError: If the requested mode, or every mode of "auto", is rejected.
    """
    requested = inputs.options
    modes = _AUTO_MODES if requested.is_auto else (requested.quantize, *requested.fallback_modes)
    context: ExportContext | None = None
    rejected: list[Candidate | Failure] = []
    for mode in modes:
        options = replace(requested, quantize=mode)
        try:
            if context is None or not context.supports_options(options):
                context = ExportContext(inputs, options)
            plan_search = PlanSearch(context, options)
            result = build_fastest_candidate(context, plan_search, options)
        except ExportError as error:
            if mode == requested.quantize:
                raise
            result = Failure(options, str(error))
        logger.info("%s: %s", mode or "float32", result.error_message or "passed")
        if isinstance(result, Failure) or result.error_message:
            rejected.append(result)
            continue
        if rejected and not requested.is_auto:
            passing_mode = f"quantize={mode!r}" if mode else "no quantization"
            raise ExportError(
                f"{_explain_rejection(inputs, rejected[0])} With {passing_mode} the model passes."
            )
        assert context
        candidate, self_test = _add_self_test(result)
        return ExportResult(
            candidate=candidate,
            prepared=context.prepared,
            self_test=self_test,
            attempts=[x.to_attempt() for x in (*rejected, candidate)] if requested.is_auto else [],
            trade_offs=plan_search.find_trade_offs(candidate.artifact, candidate.plan),
        )
    raise ExportError(
        _list_rejections(rejected) if requested.is_auto else _explain_rejection(inputs, rejected[0])
    )


def _add_self_test(candidate: Candidate) -> tuple[Candidate, SelfTest | None]:
    """Return the self-test for device sources, and `candidate` with it embedded if Android needs that."""
    options, artifact = candidate.options, candidate.artifact
    if not (options.c_dir or options.android_dir):
        return candidate, None
    recordings = candidate.comparison.split.test.recordings
    self_test = make_self_test(artifact, recordings, candidate.verification.target_runner)
    if not options.android_dir:
        return candidate, self_test
    # The Android class reads its self-test from the metadata. That changes the bytes, so verify them again.
    metadata = artifact.host_options.user_metadata | {"self_test": self_test}
    artifact = build_artifact(artifact.model, replace(artifact.host_options, user_metadata=metadata))
    verification = verify_artifact(artifact, candidate.comparison, options.tolerance)
    if verification.error_message:
        raise ExportError(verification.error_message)
    return replace(candidate, artifact=artifact, verification=verification), self_test


def _explain_rejection(inputs: ExportInputs, result: Candidate | Failure) -> str:
    """Return the error message of `result`, with the measured cause of any inaccuracy."""
    if isinstance(result, Failure):
        return result.error_message
    sentences = [result.error_message]
    if quantized := result.quantized:
        sentences.append(
            explain_quantization_error(
                inputs.model, quantized.float_model, quantized.model, result.comparison.split
            )
        )
    sentences.append(f"Raise `{result.limit_name}` to accept this error.")
    return " ".join(filter(None, sentences))


def _list_rejections(rejected: Sequence[Candidate | Failure]) -> str:
    messages = dict.fromkeys(str(result.error_message) for result in rejected)
    return f"None of int8, int16 and float32 passes. {' '.join(messages)}"
