"""The stage that splits the data and runs the user's Keras model on it."""

import logging
from dataclasses import dataclass, replace

from keras_tcn_layers.errors import ExportError, issue_warning
from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.tflite.artifact.builder import HostOptions
from keras_tcn_layers.tflite.conversion.io_analysis import infer_output_types
from keras_tcn_layers.tflite.conversion.prepare import PreparedModel
from keras_tcn_layers.tflite.datasets.labels import Labels, align_labels
from keras_tcn_layers.tflite.datasets.split import DataSplit, split_data
from keras_tcn_layers.tflite.datasets.synthetic import generate_random_split
from keras_tcn_layers.tflite.extensions.trigger.event_task import EventTask, create_event_task
from keras_tcn_layers.tflite.ir.graph import Graph
from keras_tcn_layers.tflite.ir.op_traits import count_graph_macs, estimate_calibration_cost
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.pipeline.inputs import ExportInputs
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.accuracy import get_classifier_type
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.tflite.verification.reference import Reference
from keras_tcn_layers.tflite.verification.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceOutputs:
    """The Keras model's outputs, against which every candidate is verified.

    Attributes:
        comparison: The data split, and the outputs on its test inputs and extremes.
        task: The outputs on labelled data, or None if there are no labels.
        event_task: The trigger's events on the validation recordings, or None if there are none to score.
        host_options: How the exported model will be run. Its metadata may depend on the outputs.
    """

    comparison: Comparison
    task: Task | None
    event_task: EventTask | None
    host_options: HostOptions


def compute_reference_outputs(
    inputs: ExportInputs, prepared: PreparedModel, options: ExportOptions, float_graph: Graph
) -> ReferenceOutputs:
    """Split the data, and run the user's model on it through Keras.

    Args:
        inputs: The user's model and data.
        prepared: The prepared model, whose signature determines how the data is cut.
        options: The options with the first quantization mode that is tried.
        float_graph: The converted graph. Its cost per call determines how much data is sampled.

    Returns:
        The outputs to verify candidates against.

    Raises:
        ExportError: If an output is not finite, or the labels or an extension do not match the outputs.
    """
    signature = infer_output_types(prepared.signature, float_graph)
    reference = Reference(inputs.model, replace(prepared, signature=signature), options.unbounded)
    split = _split_calibration_data(inputs, prepared.signature, options, float_graph)
    logger.info("Running the Keras model on %s", split.origin)
    comparison = Comparison(reference, split, options.quantize is not None)
    host_options = inputs.get_host_options(comparison.test_set)
    task, event_task = _create_tasks(inputs, comparison, host_options, float_graph)
    return ReferenceOutputs(comparison, task, event_task, host_options)


def _split_calibration_data(
    inputs: ExportInputs, signature: Signature, options: ExportOptions, float_graph: Graph
) -> DataSplit:
    if inputs.calibration is None:
        return generate_random_split(signature)
    return split_data(
        replace(inputs.calibration.data.recordings, data_spec=signature),
        inputs.calibration.profile,
        estimate_calibration_cost(float_graph),
        needs_calibration=options.is_integer,
        needs_selection=bool(options.candidate_sharings),
    )


def _create_tasks(
    inputs: ExportInputs, comparison: Comparison, host_options: HostOptions, float_graph: Graph
) -> tuple[Task | None, EventTask | None]:
    """Return the tasks on the user's labels, or else on labels that an extension derives."""
    reference = comparison.reference
    dataset = inputs.validation or inputs.calibration
    if dataset is None:
        return None, None
    data, mac_count = dataset.data, count_graph_macs(float_graph)
    derives_labels = any(extension.derives_labels for extension in inputs.extensions)
    if data.labels or (inputs.validation and not derives_labels):
        try:
            labels = align_labels(
                data.labels, data.recordings, reference.signature.outputs, inputs.options.labels, data.weights
            )
            event_task = None
            if inputs.validation and 0 in labels and "trigger" in host_options.user_metadata:
                trigger = Trigger(**host_options.user_metadata["trigger"])
                test_set = comparison.test_set
                event_task = create_event_task(inputs.model, inputs.options, trigger, test_set, labels[0])
                if event_task and not get_classifier_type(
                    reference.signature.outputs[0], test_set.expected[0]
                ):
                    # The labels mark events. They are not regression targets for a score in real units.
                    del labels[0]
            return Task(inputs.model, reference, labels, mac_count) if labels else None, event_task
        except ExportError as error:
            if inputs.validation:
                raise
            # Labels that come with calibration data may belong to another model.
            message = f"`calibration` was read as `(x, y)`, and its labels were not scored. {error}"
            issue_warning(message)

    derived_labels: dict[int, Labels] = {}
    for extension in inputs.extensions:
        derived_labels |= extension.derive_labels(data.recordings)
    return Task(inputs.model, reference, derived_labels, mac_count) if derived_labels else None, None
