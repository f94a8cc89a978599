"""The hooks through which an extension participates in an export."""

from typing import Protocol

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.keras_graph import KerasGraph
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.codegen.c_sources import CFragment
from keras_tcn_layers.tflite.conversion.prepare import HostedFrontEnd
from keras_tcn_layers.tflite.datasets.labels import Labels
from keras_tcn_layers.tflite.datasets.loader import LabelledData
from keras_tcn_layers.tflite.datasets.segments import Recordings
from keras_tcn_layers.tflite.datasets.split import DataSplit
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.metadata import SelfTest, UserMetadata
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.accuracy import EventAgreement
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet


class QuantizationCheck(Protocol):
    """An extension's additional verification of quantized models."""

    @property
    def split(self) -> DataSplit:
        """The data to calibrate and verify on. The check may have added inputs to its extremes."""

    @property
    def covers_all_classes(self) -> bool:
        """Whether the check has inputs for every class, so that the calibration data need not."""

    @property
    def default_tolerance(self) -> float | None:
        """The `tolerance` to use if the user passes none, or None for the usual default."""

    def verify_artifact(self, artifact: Artifact) -> list[EventAgreement]:
        """Return how the events of `artifact` compare with the float model's.

        Args:
            artifact: A quantized TFLite model.

        Returns:
            The agreement on each class that has events.

        Raises:
            ExportError: If `artifact` fails the check.
        """


class Extension:
    """A feature that applies to some exports only. Each hook does nothing unless it is overridden.

    The hooks are listed in the order in which the pipeline calls them.

    Args:
        graph: The graph of the user's model.
        options: The arguments of the export.
    """

    def __init__(self, graph: KerasGraph, options: ExportOptions) -> None:
        self.graph = graph
        self.options = options

    @property
    def is_active(self) -> bool:
        """Whether the extension applies to this export. If not, no hook is called."""
        raise NotImplementedError

    @property
    def derives_labels(self) -> bool:
        """Whether `derive_labels` can score the model on unlabelled recordings."""
        return False

    def find_hosted_front_end(self) -> HostedFrontEnd | None:
        """Return the leading layers that the host computes in place of the TFLite model, if any."""
        return None

    def validate_model(self, signature: Signature) -> None:
        """Raise an `ExportError` if the model with this `signature` conflicts with the options."""

    def get_default_columns(self, signature: Signature) -> list[str] | None:
        """Return the table columns that `signature` reads if the user names none, or None if unknown."""
        return None

    def explain_data_error(self, signature: Signature, error: ExportError) -> str | None:
        """Return a sentence to append to an `error` in loading data for `signature`, if any."""
        return None

    def validate_data(self, signature: Signature, data: LabelledData, argument_name: str) -> None:
        """Raise an `ExportError` if `data` is invalid for the model.

        Args:
            signature: The model's inputs and outputs.
            data: The loaded data.
            argument_name: "calibration" or "validation".

        Raises:
            ExportError: If the extension rejects `data`.
        """

    def derive_labels(self, recordings: Recordings) -> dict[int, Labels]:
        """Return the labels that `recordings` contain, by output index."""
        return {}

    def get_metadata(self, keras_outputs: EvaluationSet | None) -> UserMetadata:
        """Return entries for the metadata of the TFLite model.

        Args:
            keras_outputs: The Keras model's outputs on test data. It is None while plans are compared,
                when the metadata only determines the sizes of the host's buffers.

        Returns:
            The entries, which are merged with those of the other extensions.
        """
        return UserMetadata()

    def create_quantization_check(
        self, options: ExportOptions, float_artifact: Artifact, comparison: Comparison
    ) -> QuantizationCheck | None:
        """Return a check that quantized models must pass, if the extension has one.

        Args:
            options: The options with the quantization mode that is being tried.
            float_artifact: The float TFLite model, which has been verified against Keras.
            comparison: The data split and the Keras model's outputs on it.

        Returns:
            The check, or None.
        """
        return None

    def generate_c_sources(self, name: str, artifact: Artifact, self_test: SelfTest) -> CFragment | None:
        """Return the extension's part of the firmware sources, if any.

        Args:
            name: The prefix of the model's C identifiers.
            artifact: The verified TFLite model.
            self_test: The inputs and expected outputs that the device checks at start-up.

        Returns:
            The C definitions and the host module that they require, or None.
        """
        return None
