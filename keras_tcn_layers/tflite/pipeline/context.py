"""The intermediate results that all quantization modes of an export share."""

import logging
from collections.abc import Hashable

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.tflite.conversion.converter import convert_plan, specialize_model
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.pipeline.baseline import FloatBaseline, verify_float_baseline
from keras_tcn_layers.tflite.pipeline.inputs import ExportInputs, prepare_with_extensions
from keras_tcn_layers.tflite.pipeline.reference_outputs import ReferenceOutputs, compute_reference_outputs
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

logger = logging.getLogger(__name__)


class ExportContext:
    """Computes each converted graph, the Keras outputs and each float baseline at most once.

    Args:
        inputs: The user's model and data.
        options: The options with the first quantization mode that uses this context.

    Attributes:
        inputs: The user's model and data.
        prepared: The model, prepared for conversion.
    """

    def __init__(self, inputs: ExportInputs, options: ExportOptions) -> None:
        self.inputs = inputs
        self._options = options
        if options.is_integer == inputs.options.is_integer:
            self.prepared = inputs.prepared
        else:
            self.prepared = prepare_with_extensions(inputs.model, options, inputs.extensions)
        # By plan, and then by `max_slices`. A failed conversion would fail again, so its error is kept too.
        self._conversions: dict[Hashable, dict[float, StatelessModel | ExportError]] = {}
        self._reference_outputs: ReferenceOutputs | None = None
        self._baselines: dict[Hashable, FloatBaseline] = {}

    def supports_options(self, options: ExportOptions) -> bool:
        """Return whether the quantization mode of `options` can use this context's graphs."""
        if options.is_integer == self._options.is_integer:
            return True
        return self._options.is_integer and self.prepared.is_float_compatible

    def get_float_model(self, plan: Plan, options: ExportOptions) -> StatelessModel:
        """Return the float graph of `plan`, in the form that the quantization mode of `options` needs.

        Raises:
            ExportError: If the model cannot be converted.
        """
        conversion = self._get_conversion(plan, options)
        if isinstance(conversion, ExportError):
            raise conversion
        return specialize_model(conversion, options)

    def get_reference_outputs(self, float_model: StatelessModel) -> ReferenceOutputs:
        """Return the Keras model's outputs. The first `float_model` determines how much data they cover."""
        if self._reference_outputs is None:
            self._reference_outputs = compute_reference_outputs(
                self.inputs, self.prepared, self._options, float_model.graph
            )
        return self._reference_outputs

    def get_baseline(self, float_model: StatelessModel, options: ExportOptions) -> FloatBaseline:
        """Return the verified baseline from which `float_model` is quantized in the mode of `options`."""
        # Passes keep the ops that they do not change, so int8 and int16 usually have the same key.
        key = float_model.graph.ops, options.is_integer
        if key not in self._baselines:
            comparison = self.get_reference_outputs(float_model).comparison
            self._baselines[key] = verify_float_baseline(self.inputs, float_model, comparison, options)
        return self._baselines[key]

    def _get_conversion(self, plan: Plan, options: ExportOptions) -> StatelessModel | ExportError:
        # Each mode searches for its own plan objects, so plans are compared by the rows that they compute.
        plan_key = tuple((node, rows.tobytes()) for node, rows in plan.computed_rows.items())
        conversions = self._conversions.setdefault(plan_key, {})
        for max_slices, conversion in conversions.items():
            # A larger limit only replaces gathers with slices.
            if max_slices == options.max_slices or (
                max_slices < options.max_slices and _has_no_gather(conversion)
            ):
                return conversion
        logger.info("Converting a plan of %d multiply-accumulates per window", plan.macs)
        try:
            conversions[options.max_slices] = convert_plan(self.prepared, plan, options)
        except ExportError as error:
            conversions[options.max_slices] = error
        return conversions[options.max_slices]


def _has_no_gather(conversion: StatelessModel | ExportError) -> bool:
    return isinstance(conversion, StatelessModel) and all(
        op.op_type != "GATHER" for op in conversion.graph.ops
    )
