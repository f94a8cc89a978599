"""Validation of a Keras model, and construction of its inference copy, temporal graph and signature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.affine import IDENTITY, Affine
from keras_tcn_layers.graph.audio import find_log_mel_layers, get_frame_step
from keras_tcn_layers.graph.forecast_calls import get_future_input
from keras_tcn_layers.graph.keras_graph import (
    Call,
    KerasGraph,
    SymbolicTensor,
    find_stateful_layer,
    iter_nested_layers,
)
from keras_tcn_layers.graph.temporal_graph import Replacements, TemporalGraph
from keras_tcn_layers.layers.forecaster import Forecaster
from keras_tcn_layers.layers.residual_block import ResidualBlock
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.runtime import LogMelSpec, Port
from keras_tcn_layers.streaming.planner import Planner
from keras_tcn_layers.tflite.conversion.inference_copy import make_inference_copy
from keras_tcn_layers.tflite.conversion.io_analysis import (
    BoundaryAffine,
    find_input_affine,
    find_output_affine,
    get_padding_value,
    get_vocabulary_size,
    infer_output_type,
)
from keras_tcn_layers.tflite.conversion.tf_lowering import build_replacements
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.data_spec import FutureSource, InputSpec
from keras_tcn_layers.tflite.spec.signature import OutputSpec, Signature
from keras_tcn_layers.types import InputKind, StateMode
from keras_tcn_layers.validation import MAX_LENGTH, validate_int

# An RNN over a longer window is converted to a loop, unless the mode or the target does not support loops.
_MAX_UNROLLED_WINDOW = 64
# Conversion takes about one minute per 1,000 unrolled recurrent steps.
_MAX_UNROLLED_STEPS = 4096
MAX_TENSOR_SIZE = 2**28


@dataclass(frozen=True)
class HostedFrontEnd:
    """A chain of calls at the model's only input, which the host computes in place of the TFLite model.

    Attributes:
        spec: How the host computes frames from samples.
        call_count: The number of calls from the input to the frames.
    """

    spec: LogMelSpec
    call_count: int

    def get_calls(self, graph: KerasGraph) -> tuple[Call, ...]:
        """Return the calls of the chain in `graph`, from the input to the frames."""
        calls = []
        tensor = graph.inputs[0]
        for _ in range(self.call_count):
            [call] = graph.get_consumers(tensor)
            calls.append(call)
            tensor = call.outputs[0]
        return tuple(calls)


@dataclass(frozen=True)
class PreparedModel:
    """A model that has been validated against the export options.

    Attributes:
        temporal_graph: The temporal graph of the inference copy.
        signature: The inputs and outputs of the TFLite model.
        planner: The planner of a streaming model, or None for a window model.
        input_scalings: The affine transform of each input that `temporal_graph` omits.
        output_scalings: The affine transform of each output that `temporal_graph` omits.
        receptive_field: The model's receptive field. If a layer reads the full window, the largest
            receptive field of a `TCN` or `ResidualBlock`, or None if the model contains neither.
        is_float_compatible: Whether a float export would have the same input dtypes and loops, so that it
            can reuse this model's converted graphs.
    """

    temporal_graph: TemporalGraph
    signature: Signature
    planner: Planner | None
    input_scalings: Sequence[Affine]
    output_scalings: Sequence[Affine]
    receptive_field: int | None
    is_float_compatible: bool


def prepare_model(
    model: keras.Model, options: ExportOptions, front_end: HostedFrontEnd | None = None
) -> PreparedModel:
    """Validate `model` against `options`, and build its inference graph and signature.

    Args:
        model: The Keras model to export. It is not modified.
        options: The export options.
        front_end: The calls at the input that the host computes, if any.

    Returns:
        The model in the form that `convert_plan` accepts.

    Raises:
        ExportError: If `model` cannot be exported with `options`.
    """
    original_graph = _analyze_original_model(model, options)
    window = _get_window(original_graph)
    receptive_field = _compute_receptive_field(original_graph)
    _validate_tensor_size(model, options, window or receptive_field or 1)
    unrolls_in_float = not options.target.supports_loops or (window or math.inf) <= _MAX_UNROLLED_WINDOW
    unroll = not original_graph.unbounded and (options.is_integer or unrolls_in_float)
    if unroll:
        _validate_unrolled_steps(original_graph)
    graph = KerasGraph(
        make_inference_copy(model, length=options.length, unroll=unroll, unbounded=original_graph.unbounded)
    )

    input_affines, output_affines = _find_boundary_affines(graph, original_graph)
    boundaries = list(zip(graph.inputs, original_graph.get_ports(), input_affines, strict=True))
    inputs = tuple(_build_input_spec(graph, *boundary, options.is_integer) for boundary in boundaries)
    float_dtypes = [_build_input_spec(graph, *boundary, is_integer=False).dtype for boundary in boundaries]
    has_recurrence = any(isinstance(layer, keras.layers.RNN) for layer in iter_nested_layers(model))
    has_extra_unrolling = has_recurrence and unroll and not unrolls_in_float
    is_float_compatible = float_dtypes == [spec.dtype for spec in inputs] and not has_extra_unrolling
    # Only integer modes omit the scalings from the graph: the converter would fuse them into kernels, and
    # the quantized tensors would then have to represent unnormalized values.
    if not options.is_integer:
        input_affines = [BoundaryAffine(IDENTITY)] * len(input_affines)
        output_affines = [BoundaryAffine(IDENTITY)] * len(output_affines)
    if front_end:
        input_affines = [_find_front_end_affine(graph, front_end, options.is_integer)]
    omitted_calls = [
        call for boundary_affine in input_affines + output_affines for call in boundary_affine.calls
    ]
    dtypes = {tensor: spec.dtype.name for tensor, spec in zip(graph.inputs, inputs, strict=True)}
    replacements = build_replacements(graph, omitted_calls, dtypes, front_end.spec if front_end else None)

    temporal_graph, planner = _build_temporal_graph(graph, replacements, options, original_graph.unbounded)
    signature = _build_signature(
        original_graph, graph, temporal_graph, planner, inputs, replacements.front_end, options
    )
    input_scalings = [boundary_affine.scaling for boundary_affine in input_affines]
    output_scalings = [boundary_affine.scaling for boundary_affine in output_affines]
    return PreparedModel(
        temporal_graph,
        signature,
        planner,
        input_scalings,
        output_scalings,
        receptive_field,
        is_float_compatible,
    )


def _get_window(graph: TemporalGraph) -> int | None:
    """Return the window length of `graph`, or None if it is unbounded."""
    return None if graph.unbounded else graph.window


def _find_boundary_affines(
    graph: KerasGraph, original_graph: TemporalGraph
) -> tuple[list[BoundaryAffine], list[BoundaryAffine]]:
    """Return the affine transforms at the inputs and at the outputs of `graph`."""
    input_affines = [
        find_input_affine(graph, x, original in original_graph.temporal_tensors)
        for x, original in zip(graph.inputs, original_graph.keras_graph.inputs, strict=True)
    ]
    output_affines = [
        find_output_affine(graph, y, original in original_graph.temporal_tensors)
        for y, original in zip(graph.outputs, original_graph.keras_graph.outputs, strict=True)
    ]
    return input_affines, output_affines


def _find_front_end_affine(graph: KerasGraph, front_end: HostedFrontEnd, is_integer: bool) -> BoundaryAffine:
    """Return the calls of `front_end` and, if `is_integer`, the affine transform that follows them."""
    hosted_calls = front_end.get_calls(graph)
    frames = hosted_calls[-1].outputs[0]
    affine = find_input_affine(graph, frames) if is_integer else BoundaryAffine(IDENTITY)
    return BoundaryAffine(affine.scaling, hosted_calls + affine.calls)


def _build_temporal_graph(
    graph: KerasGraph, replacements: Replacements, options: ExportOptions, unbounded: bool
) -> tuple[TemporalGraph, Planner | None]:
    """Return the temporal graph of `graph`, and its planner if `options.streaming` is set."""
    if not options.streaming:
        return TemporalGraph(graph, options.length, replacements=replacements), None
    copy_cost = options.target.copy_cost if options.state == StateMode.INTERNAL else 0
    stream_options = replace(options.stream_options, unbounded=unbounded)
    planner = Planner(graph, stream_options, copy_cost / options.windows_per_call, replacements)
    return planner.temporal_graph, planner


def _build_signature(
    original_graph: TemporalGraph,
    graph: KerasGraph,
    temporal_graph: TemporalGraph,
    planner: Planner | None,
    inputs: tuple[InputSpec, ...],
    front_end: LogMelSpec | None,
    options: ExportOptions,
) -> Signature:
    """Return the signature of the TFLite model, after validating `options.labels` against `graph`."""
    model = original_graph.keras_graph.model
    outputs = tuple(
        OutputSpec(name, y in temporal_graph.temporal_tensors, infer_output_type(graph, y, model))
        for name, y in zip(graph.output_names, graph.outputs, strict=True)
    )
    _validate_labels(graph, options.labels)
    return Signature(
        inputs=inputs,
        has_dict_inputs=isinstance(graph.pack_inputs(graph.inputs), dict),
        outputs=outputs,
        output_structure=graph.output_structure,
        batch_size=options.batch_size,
        window=_get_window(original_graph),
        chunk=options.windows_per_call * options.every if planner else None,
        every=options.every,
        delay=planner.delay if planner else 0,
        span=planner.span if planner else 1,
        warmup=planner.warmup if planner else 0,
        receptive_field=_compute_receptive_field(original_graph) or 1,
        frame_step=get_frame_step(model),
        sample_rate=options.sample_rate,
        front_end=front_end,
        output_size=_count_output_values(temporal_graph, planner),
    )


def _analyze_original_model(model: keras.Model, options: ExportOptions) -> TemporalGraph:
    """Validate `model` against `options`, and return its temporal graph.

    This uses the original model, because the inference copy does not record which layers are stateful.
    """
    graph = KerasGraph(model)
    _validate_weights(model)
    if options.streaming:
        return Planner(graph, options.stream_options, copying=0).temporal_graph
    if stateful_layer := find_stateful_layer(model):
        raise ExportError(
            f"Layer '{stateful_layer.name}' is stateful, but a window model has no state. "
            "Pass streaming=True."
        )
    temporal_graph = TemporalGraph(graph, options.length)
    if temporal_graph.window is None and temporal_graph.streamed_inputs:
        raise ExportError(
            "The model accepts any sequence length, but a TFLite model requires static shapes. "
            "Pass `length`, the number of steps in a window."
        )
    return temporal_graph


def _count_output_values(temporal_graph: TemporalGraph, planner: Planner | None) -> int:
    """Return the number of output values for one window. A stream returns `span` steps of a sequence."""
    shapes = [
        (planner.span, *y.shape[2:]) if planner and y in temporal_graph.temporal_tensors else y.shape[1:]
        for y in temporal_graph.keras_graph.outputs
    ]
    return sum(math.prod(size or 1 for size in shape) for shape in shapes)


def _compute_receptive_field(temporal_graph: TemporalGraph) -> int | None:
    """Return the receptive field of `temporal_graph` or, if infinite, the largest of its TCN layers."""
    if temporal_graph.receptive_field < math.inf:
        return math.ceil(temporal_graph.receptive_field)
    layers = iter_nested_layers(temporal_graph.keras_graph.model)
    return max((x.receptive_field for x in layers if isinstance(x, TCN | ResidualBlock)), default=None)


def _build_input_spec(
    graph: KerasGraph, x: SymbolicTensor, port: Port, boundary_affine: BoundaryAffine, is_integer: bool
) -> InputSpec:
    """Return the `InputSpec` of input `x`. `is_integer` is whether the quantization mode is integer."""
    vocabulary_size = get_vocabulary_size(graph, x)
    has_integer_dtype = port.dtype.kind != "f"
    dtype = port.dtype
    # An integer model cannot cast float token ids, and int32 is the dtype that every runtime supports.
    if vocabulary_size and len(x.shape) == 2 and (is_integer or has_integer_dtype):
        dtype = np.dtype("int32")
    elif not has_integer_dtype or (is_integer and boundary_affine.calls):
        dtype = np.dtype("float32")
    return InputSpec(
        name=x.name,
        shape=port.shape,
        has_time_axis=port.streamed,
        dtype=dtype,
        is_integer=has_integer_dtype,
        vocabulary_size=vocabulary_size,
        embedding_size=graph.get_embedding_size(x),
        padding=get_padding_value(graph, x),
        scaling=boundary_affine.scaling,
        kind=InputKind.AUDIO if port.streamed and find_log_mel_layers(graph.model) else InputKind.FEATURES,
        future_source=_find_future_source(graph, x),
    )


def _find_future_source(graph: KerasGraph, x: SymbolicTensor) -> FutureSource | None:
    """Return the features of another input whose future steps form input `x`, if a `Forecaster` reads it."""
    for call in graph.get_consumers(x):
        if get_future_input(call) is x and call.inputs[0] in graph.inputs:
            return FutureSource(graph.inputs.index(call.inputs[0]), tuple(call.operation.future_columns))
    return None


def _validate_labels(graph: KerasGraph, labels: Sequence[str] | None) -> None:
    """Validate the number of `labels` against the channel count of the first output of `graph`."""
    y = graph.outputs[0]
    channel_count = y.shape[-1] if len(y.shape) > 1 else 1
    # A single sigmoid channel can represent two classes.
    valid_label_counts = (1, 2) if channel_count == 1 else (channel_count,)
    if labels is not None and len(labels) not in valid_label_counts:
        raise ExportError(
            f"`labels` must name the {channel_count} channels of output '{graph.output_names[0]}' in order. "
            f"Received: {len(labels)} names."
        )


def _validate_tensor_size(model: keras.Model, options: ExportOptions, window_length: int) -> None:
    """Validate that the activations of `model` over `window_length` steps fit in `MAX_TENSOR_SIZE`."""
    step_count = max(
        validate_int("the window or receptive field", window_length, MAX_LENGTH), options.chunk or 1
    )
    max_channels = max((w.shape[-1] for w in model.weights if len(w.shape) == 3), default=1)
    if options.batch_size * step_count * max_channels > MAX_TENSOR_SIZE:
        raise ExportError(
            f"A tensor with batch size {options.batch_size}, {step_count:,} steps and {max_channels} "
            f"channels exceeds the limit of {MAX_TENSOR_SIZE:,} values. Use a smaller batch size or length."
        )


def _validate_unrolled_steps(temporal_graph: TemporalGraph) -> None:
    """Validate that the RNN layers of `temporal_graph` unroll to at most `_MAX_UNROLLED_STEPS` steps."""
    steps_by_layer = {
        call.label: (call.inputs[0].shape[1] or 1) * rnn_count
        for call in temporal_graph.keras_graph.calls
        if (rnn_count := sum(isinstance(x, keras.layers.RNN) for x in iter_nested_layers(call.operation)))
    }
    total_steps = sum(steps_by_layer.values())
    if total_steps > _MAX_UNROLLED_STEPS:
        longest_layer = max(steps_by_layer, key=steps_by_layer.__getitem__)
        raise ExportError(
            "Recurrent layers are unrolled for integer quantization and for TFLite Micro. With layer "
            f"{longest_layer}, the model has {total_steps:,} recurrent steps, which exceeds the limit of "
            f"{_MAX_UNROLLED_STEPS:,}. Pass streaming=True and unbounded=True to run one step per call, "
            "add pooling before that layer, or export a float model for LiteRT."
        )


def describe_keras_quantization(layer: keras.Layer) -> str:
    """Return the error message for a `layer` that `model.quantize` has made impossible to export."""
    return (
        f"Cannot export layer '{layer.name}': `model.quantize({layer.quantization_mode!r})` replaced its "
        "arithmetic with ops that TFLite does not support. Export the model as it was before that call, and "
        "pass quantize='int8' with `calibration`, or quantize='dynamic'."
    )


def _validate_weights(model: keras.Model) -> None:
    """Reject a `model` with an unadapted `Forecaster`, or with non-float32 or non-finite float weights."""
    for layer in iter_nested_layers(model):
        if isinstance(layer, Forecaster) and not ops.convert_to_numpy(layer.adapted):
            raise ExportError(layer.unadapted_message)
        if getattr(layer, "quantization_mode", None) == "float8":  # Converts, but no runtime supports it.
            raise ExportError(describe_keras_quantization(layer))
    for weight in model.weights:
        if "float" in weight.dtype and weight.dtype != "float32":
            raise ExportError(
                f"Weight '{weight.path}' is {weight.dtype}, but a TFLite model computes in float32. Copy the "
                "weights to a float32 or mixed-precision model with `set_weights`, and export that model."
            )
        if not np.isfinite(ops.convert_to_numpy(weight.value)).all():
            raise ExportError(
                f"Weight '{weight.path}' contains NaN or infinity. Check the training data for such values. "
                "If training diverged, export an earlier checkpoint, or train again with a lower "
                "learning rate."
            )
