"""Tracing of a plan, and its conversion to TFLite. No other module calls the TensorFlow converter."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import tensorflow as tf

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.keras_graph import Call, iter_nested_layers
from keras_tcn_layers.graph.nodes import Node
from keras_tcn_layers.layers.backend_ops import enable_conversion_mode
from keras_tcn_layers.streaming.executor import ExecutionOptions, execute_plan
from keras_tcn_layers.streaming.plan import Plan, RingBufferSpec
from keras_tcn_layers.tflite.conversion.limits import validate_plan_size
from keras_tcn_layers.tflite.conversion.prepare import PreparedModel, describe_keras_quantization
from keras_tcn_layers.tflite.conversion.tf_lowering import convolve_with_tensorflow
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import Graph, Op
from keras_tcn_layers.tflite.native_logs import suppress_native_logs
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.passes.legalize import legalize_integer_ops
from keras_tcn_layers.tflite.passes.scalings import inline_scalings, remove_fusion_barriers
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel
from keras_tcn_layers.types import BackendTensor

# LiteRT computes these ops correctly, but TFLite Micro silently returns incorrect results.
_SPACE_TO_BATCH_OPS = ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
# Each layer call is traced in a name scope that contains its index, and prefixes its tensor names.
_CALL_SCOPE_PATTERN = re.compile(r"\bcall_(\d+)_/")
# A nested scope marks the ops that must not be quantized.
_FLOAT_SCOPE_PATTERN = re.compile(r"\bcall_\d+_/in_float/")


def convert_plan(prepared: PreparedModel, plan: Plan, options: ExportOptions) -> StatelessModel:
    """Convert `plan` to a float graph, which all quantization modes share.

    Args:
        prepared: The inference graph and signature of the Keras model.
        plan: The execution plan to trace.
        options: The export options.

    Returns:
        The float model, after the passes of `options.target`.

    Raises:
        ExportError: If `plan` exceeds a size limit, or a layer cannot be converted.
    """
    validate_plan_size(plan, options, prepared.signature.warmup)
    rings = plan.get_ring_specs(options.windows_per_call)
    calls = prepared.temporal_graph.keras_graph.calls
    function = _trace_plan(prepared, plan, rings, options)
    _validate_traced_ops(function, calls)
    module = flatbuffer.parse_module(_run_converter(function, calls))
    graph = remove_fusion_barriers(_annotate_layers(module.main, calls))
    _validate_graph(graph)
    model = StatelessModel(
        graph=graph,
        signature=prepared.signature,
        rings=rings,
        input_scalings=prepared.input_scalings,
        output_scalings=prepared.output_scalings,
        cached=plan.cached if options.streaming else None,
        converter_metadata=module.metadata,
    )
    return model.apply_passes(*options.target.passes)


def specialize_model(model: StatelessModel, options: ExportOptions) -> StatelessModel:
    """Apply the passes that depend on the quantization mode to a converted float model.

    Args:
        model: The result of `convert_plan`.
        options: The export options, which select the target and the quantization mode.

    Returns:
        The float model in the form that `options.quantize` requires.

    Raises:
        ExportError: If `model` contains an FFT that the target or the mode does not support.
    """
    _validate_fft_ops(model.graph, options)
    if not options.is_integer:
        # The model may have been converted for an integer mode, which leaves scalings to the host.
        model = inline_scalings(model)
    model = model.apply_passes(*options.target.passes_by_mode.get(options.quantize, ()))
    if options.is_integer:
        model = model.apply_passes(functools.partial(legalize_integer_ops, dtype=str(options.quantize)))
    return model


def _trace_plan(
    prepared: PreparedModel, plan: Plan, rings: Sequence[RingBufferSpec], options: ExportOptions
) -> tf.types.experimental.ConcreteFunction:
    """Trace `plan` as a function from inputs and ring buffer rows to outputs and new rows."""
    signature = prepared.signature
    target = options.target
    call_indices = {call: index for index, call in enumerate(prepared.temporal_graph.keras_graph.calls)}

    def make_scope(node: Node) -> contextlib.AbstractContextManager[object]:
        if node.call is None:
            return contextlib.nullcontext()
        float_scope = "in_float/" if node.needs_float else ""
        # With a trailing slash, TensorFlow re-enters the scope instead of appending a unique suffix.
        return tf.name_scope(f"call_{call_indices[node.call]}_/{float_scope}")

    execution_options = ExecutionOptions(
        options.max_slices,
        functools.partial(convolve_with_tensorflow, use_native_dilation=target.has_fast_dilation),
        make_scope,
    )

    def compute_outputs(*arguments: BackendTensor) -> list[BackendTensor]:
        inputs = arguments[: len(signature.inputs)]
        state_inputs = arguments[len(signature.inputs) :]
        outputs, state_outputs = execute_plan(
            plan, list(inputs), dict(zip(rings, state_inputs, strict=True)), execution_options
        )
        return outputs + state_outputs

    zero_inputs = signature.make_zero_inputs()
    frame_buffer = signature.create_frame_buffer()
    input_specs = [
        tf.TensorSpec(x.shape, x.dtype)
        for x in ([frame_buffer(*zero_inputs)] if frame_buffer else zero_inputs)
    ]
    input_specs += [
        tf.TensorSpec((signature.batch_size, 1, len(ring.offsets), ring.width), ring.dtype) for ring in rings
    ]
    with enable_conversion_mode(), warnings.catch_warnings(action="ignore"):
        return tf.function(compute_outputs, autograph=False).get_concrete_function(*input_specs)


def _validate_traced_ops(function: tf.types.experimental.ConcreteFunction, calls: Sequence[Call]) -> None:
    """Reject training-only ops in `function`: random number generation and variable updates.

    This runs before the converter, whose error for these ops is less specific.
    """
    ops = function.graph.get_operations()
    for pattern, problem in (
        ("Random", "generates random numbers"),
        ("Assign.*Variable", "updates a variable"),
    ):
        for op in (op for op in ops if re.search(pattern, op.type)):
            label = _find_layer_label(op.name, calls)
            raise ExportError(
                f"Cannot export {f'layer {label}' if label else 'the model'}: it {problem} at each call. "
                "If it is called with `training=True`, rebuild the model without that argument and copy the "
                "weights. Otherwise remove the layer."
            )


def _run_converter(function: tf.types.experimental.ConcreteFunction, calls: Sequence[Call]) -> bytes:
    """Return the TFLite flatbuffer of `function`. An `ExportError` names the failing layer in `calls`."""
    try:
        # Without a trackable object, the converter preserves the order of inputs and outputs.
        with suppress_native_logs():
            return bytes(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
    except Exception as error:  # The converter's exception class is private.
        message = str(error)
        unsupported_types = sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op", message)))
        unsupported_names = [
            op.name for op in function.graph.get_operations() if op.type in unsupported_types
        ]
        label = _find_layer_label(" ".join([*unsupported_names, message]), calls)
        # The converter does not always name the layer whose int8 operand it rejects.
        candidate_calls = [call for call in calls if call.label == label or (not label and "xi8>" in message)]
        for layer in (layer for call in candidate_calls for layer in iter_nested_layers(call.operation)):
            if getattr(layer, "quantization_mode", None):
                raise ExportError(describe_keras_quantization(layer)) from error
        if unsupported_types:
            cause = f"it requires {', '.join(unsupported_types)}, for which TFLite has no builtin op"
        else:
            cause = message.strip().splitlines()[0].rpartition("error: ")[2][:200].rstrip(".")
        raise ExportError(
            f"TensorFlow cannot convert {f'layer {label}' if label else 'the model'}: {cause}. "
            "Replace the layer, or run it outside the model."
        ) from error


def _find_layer_label(text: str, calls: Sequence[Call]) -> str | None:
    """Return the label of the call whose scope is in `text` (a tensor name or error message), or None."""
    match = _CALL_SCOPE_PATTERN.search(text)
    return calls[int(match[1])].label if match else None


def _find_latest_name(names: Iterable[str]) -> str:
    """Return the tensor name in `names` with the highest call index, or "" if none has a call scope."""
    call_indices = {name: int(match[1]) for name in names if (match := _CALL_SCOPE_PATTERN.search(name))}
    return max(call_indices, key=call_indices.__getitem__, default="")


def _annotate_layers(graph: Graph, calls: Sequence[Call]) -> Graph:
    """Return `graph` with the `layer` and `needs_float` of each op set from its tensors' name scopes."""
    graph = graph.map_bodies(lambda body: _annotate_layers(body, calls))

    def annotate_op(op: Op) -> Op:
        # The converter renames graph outputs, so fall back to the op's input with the highest call index.
        tensor_name = _find_latest_name(x.name for x in op.outputs) or _find_latest_name(
            x.name for x in op.inputs
        )
        return replace(
            op,
            layer=_find_layer_label(tensor_name, calls),
            needs_float=bool(_FLOAT_SCOPE_PATTERN.match(tensor_name)),
        )

    return replace(graph, ops=tuple(map(annotate_op, graph.ops)))


def _validate_fft_ops(graph: Graph, options: ExportOptions) -> None:
    """Reject an FFT in `graph` outside `LogMel`, if the target or mode of `options` has no FFT kernel."""
    if options.target.has_fft and not options.is_integer:
        return
    for op in graph.ops:
        if op.op_type == "RFFT2D" and not op.needs_float:
            target_or_mode = options.quantize if options.target.has_fft else options.target.name
            raise ExportError(
                f"Cannot export {op.origin}: it computes an FFT (RFFT2D), for which {target_or_mode} "
                "has no kernel. Use `keras_tcn_layers.LogMel`, which is not quantized, as the first layer "
                "of a Sequential or Functional model and retrain; or export for LiteRT without quantization."
            )


def _validate_graph(graph: Graph) -> None:
    """Reject space-to-batch ops and dynamic shapes in `graph`."""
    for op in graph.iter_all_ops():
        if op.op_type in _SPACE_TO_BATCH_OPS:
            raise ExportError(
                f"Cannot export {op.origin}: it converts to {op.op_type}, which TFLite Micro computes "
                "incorrectly. Use padding='causal'."
            )
    for op in graph.ops:
        if any(y.dynamic_shape for y in op.outputs):
            raise ExportError(
                f"Cannot export {op.origin}: its output shape depends on the input values, but a TFLite "
                "model requires static shapes. Replace the layer."
            )
