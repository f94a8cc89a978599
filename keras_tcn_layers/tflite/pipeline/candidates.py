"""The stages from a plan to a verified TFLite model, for one quantization mode."""

from dataclasses import replace

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.tflite.artifact.builder import Artifact, build_artifact
from keras_tcn_layers.tflite.datasets.distribution_checks import check_static_inputs
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.pipeline.baseline import FloatBaseline
from keras_tcn_layers.tflite.pipeline.context import ExportContext
from keras_tcn_layers.tflite.pipeline.plan_search import PlanSearch
from keras_tcn_layers.tflite.pipeline.quantize import quantize_model
from keras_tcn_layers.tflite.pipeline.reference_outputs import ReferenceOutputs
from keras_tcn_layers.tflite.pipeline.result import Candidate, Failure
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.tflite.verification.diagnostics import check_class_coverage
from keras_tcn_layers.tflite.verification.verifier import verify_artifact


def build_fastest_candidate(
    context: ExportContext, plan_search: PlanSearch, options: ExportOptions
) -> Candidate | Failure:
    """Build the candidate of the fastest plan that fits the RAM limit.

    Args:
        context: The results that modes share.
        plan_search: The plans for `options`.
        options: The options with one quantization mode.

    Returns:
        See `build_candidate`.

    Raises:
        ExportError: If no plan fits `max_ram`, or see `build_candidate`.
    """
    plan = plan_search.find_fastest_plan(options.cheapest_sharing)
    result = build_candidate(context, plan, options)
    if isinstance(result, Failure) or result.error_message:
        return result
    if not plan_search.is_ram_allowed(result.device_ram):
        # Accuracy required more scales, and so more RAM, than the search assumed.
        smaller_plan = plan_search.find_fastest_plan(options.target.baseline_sharing)
        if smaller_plan is not plan:
            result = build_candidate(context, smaller_plan, options)
    if isinstance(result, Failure) or result.error_message:
        return result
    if options.max_ram and result.device_ram > options.max_ram:
        raise plan_search.make_ram_error(result.device_ram)
    return result


def build_candidate(context: ExportContext, plan: Plan, options: ExportOptions) -> Candidate | Failure:
    """Convert `plan`, quantize it in the mode of `options`, and verify the final bytes.

    Args:
        context: The results that modes share.
        plan: The plan to convert.
        options: The options with one quantization mode.

    Returns:
        A `Candidate`, whose `error_message` is set if it is too inaccurate, or a `Failure` if quantization
        fails in another way. In both cases a more precise mode may pass.

    Raises:
        ExportError: If the float model cannot be converted, differs from Keras or does not suit the data.
    """
    float_model = context.get_float_model(plan, options)
    reference = context.get_reference_outputs(float_model)
    if options.quantize is None:
        artifact = build_artifact(float_model, reference.host_options)
        candidate = _verify_candidate(artifact, plan, reference, reference.comparison, options)
        return _add_event_score(candidate, reference)

    baseline = context.get_baseline(float_model, options)
    if options.is_integer and options.check_data:
        _validate_calibration_coverage(baseline, reference.comparison, options)
    try:
        return _build_quantized_candidate(context, plan, baseline, options)
    except ExportError as error:
        return Failure(options, str(error))


def _build_quantized_candidate(
    context: ExportContext, plan: Plan, baseline: FloatBaseline, options: ExportOptions
) -> Candidate:
    """Quantize `baseline`, and check the accuracy, then the extensions' checks, then the task scores."""
    reference = context.get_reference_outputs(baseline.model)
    if options.tolerance is None:
        tolerances = filter(None, (check.default_tolerance for check in baseline.checks))
        options = replace(options, tolerance=min(tolerances, default=None))
    quantized = quantize_model(baseline, options)
    artifact = build_artifact(quantized.model, reference.host_options)
    candidate = _verify_candidate(artifact, plan, reference, baseline.comparison, options)
    candidate = replace(candidate, quantized=quantized)
    if candidate.error_message:
        return candidate
    events = [agreement for check in baseline.checks for agreement in check.verify_artifact(artifact)]
    candidate = _add_event_score(replace(candidate, events=events), reference)
    if context.inputs.is_task_enforced:
        for score in filter(None, (candidate.event_score, *candidate.tasks)):
            if violation := score.describe_violation(options.task_tolerance):
                message = f"In {options.quantize}, {violation}."
                return replace(candidate, error_message=message, limit_name="task_tolerance")
    return candidate


def _verify_candidate(
    artifact: Artifact,
    plan: Plan,
    reference: ReferenceOutputs,
    comparison: Comparison,
    options: ExportOptions,
) -> Candidate:
    verification = verify_artifact(artifact, comparison, options.tolerance)
    return Candidate(
        options=options,
        plan=plan,
        artifact=artifact,
        comparison=comparison,
        verification=verification,
        tasks=reference.task.compute_scores(artifact.create_runner()) if reference.task else [],
        error_message=verification.error_message,
        limit_name="tolerance" if verification.error_message else None,
    )


def _add_event_score(candidate: Candidate, reference: ReferenceOutputs) -> Candidate:
    """Return `candidate` with its trigger's errors, which require streaming all of the validation data."""
    if reference.event_task is None:
        return candidate
    return replace(
        candidate, event_score=reference.event_task.compute_score(candidate.artifact.create_runner())
    )


def _validate_calibration_coverage(
    baseline: FloatBaseline, comparison: Comparison, options: ExportOptions
) -> None:
    """Raise an `ExportError` if the user's data, in `comparison`, is too uniform to determine ranges."""
    check_static_inputs(comparison.split.test.recordings)
    if not any(check.covers_all_classes for check in baseline.checks):
        check_class_coverage(comparison, options.labels)
