"""The first stage of an export: validate the model, and load and validate the user's data."""

import logging
from dataclasses import dataclass
from typing import TextIO

import keras

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.keras_graph import KerasGraph
from keras_tcn_layers.tflite.artifact.builder import HostOptions
from keras_tcn_layers.tflite.conversion.prepare import PreparedModel, prepare_model
from keras_tcn_layers.tflite.datasets.columns import order_columns
from keras_tcn_layers.tflite.datasets.loader import DatasetLoader, LabelledData
from keras_tcn_layers.tflite.datasets.profile import DataProfile
from keras_tcn_layers.tflite.datasets.recording_labels import expand_recording_labels, has_keyed_labels
from keras_tcn_layers.tflite.datasets.split import validate_data_size
from keras_tcn_layers.tflite.datasets.training_statistics import check_training_statistics
from keras_tcn_layers.tflite.extensions.audio import AudioExtension
from keras_tcn_layers.tflite.extensions.base import Extension
from keras_tcn_layers.tflite.extensions.forecast import ForecastExtension
from keras_tcn_layers.tflite.extensions.trigger.event_labels import expand_event_labels
from keras_tcn_layers.tflite.extensions.trigger.extension import TriggerExtension
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.metadata import UserMetadata
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet

logger = logging.getLogger(__name__)

EXTENSION_TYPES = (AudioExtension, ForecastExtension, TriggerExtension)


@dataclass(frozen=True)
class Dataset:
    """The data of one argument of `export_tflite`, and its profile."""

    data: LabelledData
    profile: DataProfile


@dataclass(frozen=True, kw_only=True)
class ExportInputs:
    """What an export reads once, whichever quantization modes it tries.

    Attributes:
        model: The user's model.
        options: The user's arguments. `quantize` may be "auto".
        extensions: The extensions that are active for this model and these options.
        prepared: The model, prepared for `options`.
        calibration: The data of the `calibration` argument, if any.
        validation: The data of the `validation` argument, if any.
        columns: The names of the model's features, if known.
        progress_stream: Where to draw progress bars, or None to draw none.
    """

    model: keras.Model
    options: ExportOptions
    extensions: tuple[Extension, ...]
    prepared: PreparedModel
    calibration: Dataset | None
    validation: Dataset | None
    columns: list[str]
    progress_stream: TextIO | None

    @property
    def is_task_enforced(self) -> bool:
        """Whether a poor task score rejects a quantized model. Otherwise the score is only reported."""
        return _is_task_enforced(self.options, self.extensions)

    def get_host_options(self, keras_outputs: EvaluationSet | None = None) -> HostOptions:
        """Return how the exported model will be run, with its metadata.

        Args:
            keras_outputs: See `Extension.get_metadata`.
        """
        options, metadata = self.options, UserMetadata()
        if self.columns:
            metadata["columns"] = self.columns
        if options.labels:
            metadata["labels"] = list(options.labels)
        if options.sample_rate:
            metadata["sample_rate"] = options.sample_rate
        for extension in self.extensions:
            metadata.update(extension.get_metadata(keras_outputs))
        return HostOptions(options.target, options.state, options.has_generated_host, metadata)


def load_inputs(model: keras.Model, options: ExportOptions, progress_stream: TextIO | None) -> ExportInputs:
    """Validate `model` against `options`, and load the calibration and validation data.

    Args:
        model: The user's model.
        options: The user's arguments.
        progress_stream: Where to draw progress bars, or None to draw none.

    Returns:
        The inputs of all later stages.

    Raises:
        ExportError: If the model, the options and the data do not agree.
    """
    graph = KerasGraph(model)
    candidates = (extension_type(graph, options) for extension_type in EXTENSION_TYPES)
    extensions = tuple(extension for extension in candidates if extension.is_active)
    prepared = prepare_with_extensions(model, options, extensions)
    signature = prepared.signature
    for extension in extensions:
        extension.validate_model(signature)
    if options.task_tolerance is not None and not _is_task_enforced(options, extensions):
        raise ExportError(
            "`task_tolerance` limits the score on `validation`, which is missing. Received: "
            f"task_tolerance={options.task_tolerance}. Pass `validation` too, or omit `task_tolerance`."
        )

    def load_dataset(argument_name: str, source: object, columns: list[str]) -> Dataset | None:
        if source is None:
            return None
        loader = DatasetLoader(
            signature,
            argument_name,
            columns or None,
            progress_stream,
            options.sample_rate,
            skip_missing_rows=any(extension.derives_labels for extension in extensions),
        )
        data = _load_data(loader, source, signature, extensions)
        logger.info("Loaded %d %s recordings", len(data.recordings.lengths), argument_name)
        is_calibrating = argument_name == "calibration" and options.quantize is not None
        validate_data_size(
            data.recordings, argument_name, signature.outputs_per_window if is_calibrating else None
        )
        profile = DataProfile(data.recordings)  # This rejects NaN, so it precedes the other checks.
        for extension in extensions:
            extension.validate_data(signature, data, argument_name)
        if options.check_data:
            check_training_statistics(model, data.recordings, f"the {argument_name} data")
        return Dataset(data, profile)

    columns = _resolve_columns(signature, options, extensions)
    calibration = load_dataset("calibration", options.calibration, columns)
    if calibration:
        columns = list(calibration.data.recordings.columns or columns)
    validation_source = _normalize_validation(options.validation, extensions)
    if options.trigger:
        validation_source = expand_event_labels(
            validation_source, prepared, options.trigger, columns, options.labels
        )
    elif has_keyed_labels(validation_source, signature):
        validation_source = expand_recording_labels(validation_source, signature, columns, options.labels)
    validation = load_dataset("validation", validation_source, columns)
    return ExportInputs(
        model=model,
        options=options,
        extensions=extensions,
        prepared=prepared,
        calibration=calibration,
        validation=validation,
        columns=columns,
        progress_stream=progress_stream,
    )


def prepare_with_extensions(
    model: keras.Model, options: ExportOptions, extensions: tuple[Extension, ...]
) -> PreparedModel:
    """Return `model` prepared for `options`, without any front end that one of `extensions` hosts."""
    front_ends = (extension.find_hosted_front_end() for extension in extensions)
    return prepare_model(model, options, next(filter(None, front_ends), None))


def _is_task_enforced(options: ExportOptions, extensions: tuple[Extension, ...]) -> bool:
    has_labels = options.validation is not None or any(extension.derives_labels for extension in extensions)
    return has_labels or options.is_auto


def _resolve_columns(
    signature: Signature, options: ExportOptions, extensions: tuple[Extension, ...]
) -> list[str]:
    """Return the user's `columns` in the model's order, or else an extension's default."""
    if options.columns:
        return order_columns(signature, options.columns)
    defaults = (extension.get_default_columns(signature) for extension in extensions)
    return next(filter(None, defaults), [])


def _normalize_validation(validation: object, extensions: tuple[Extension, ...]) -> object:
    """Convert `[x, y]` and `[x, y, weights]` to tuples, as `fit` accepts both forms."""
    if (
        not isinstance(validation, list)
        or len(validation) not in (2, 3)
        or not hasattr(validation[0], "shape")
    ):
        return validation
    # Where recordings contain their own labels, a list of tables is a list of recordings.
    is_recording_list = len(validation[0].shape) < 3 and any(x.derives_labels for x in extensions)
    return validation if is_recording_list else tuple(validation)


def _load_data(
    loader: DatasetLoader, source: object, signature: Signature, extensions: tuple[Extension, ...]
) -> LabelledData:
    """Load `source`. If that fails, the error includes the extensions' explanations."""
    try:
        return loader.load_data(source)
    except ExportError as error:
        hints = [extension.explain_data_error(signature, error) for extension in extensions]
        raise ExportError(" ".join([str(error), *filter(None, hints)])) from None
