"""Analysis of a model's inputs and outputs: affine scalings, token ids, padding and output types."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import keras
from keras import layers

from keras_tcn_layers.graph.affine import IDENTITY, Affine, extract_affine
from keras_tcn_layers.graph.keras_graph import Call, KerasGraph, SymbolicTensor, iter_nested_layers
from keras_tcn_layers.layers.base import BaseResidualLayer
from keras_tcn_layers.tflite.ir import graph as ir
from keras_tcn_layers.tflite.ir.op_traits import DATA_MOVEMENT_OPS
from keras_tcn_layers.tflite.spec.signature import Signature

# Output types, keyed by the name of a `keras.ops` class or of an activation function.
_OUTPUT_TYPES = {
    "Sigmoid": "sigmoid",
    "sigmoid": "sigmoid",
    "HardSigmoid": "sigmoid",
    "hard_sigmoid": "sigmoid",
    "LogSoftmax": "categorical",
    "log_softmax": "categorical",
}


@dataclass(frozen=True)
class BoundaryAffine:
    """An affine transform at an input or output of a model.

    Attributes:
        scaling: The composed transform.
        calls: The calls that compute it, in execution order.
    """

    scaling: Affine
    calls: tuple[Call, ...] = ()


def find_input_affine(graph: KerasGraph, x: SymbolicTensor, has_time_axis: bool = False) -> BoundaryAffine:
    """Find the chain of affine calls through which every consumer of `x` reads it.

    Args:
        graph: The graph of the Keras model.
        x: An input of `graph`, or the output of its front end.
        has_time_axis: Whether axis 1 of `x` is the time axis.

    Returns:
        The composed transform and its calls, or the identity if there is no such chain.
    """
    boundary = BoundaryAffine(IDENTITY)
    tensor = x
    while (
        tensor not in graph.outputs
        and len(calls := graph.get_consumers(tensor)) == 1
        and (affine := extract_affine(calls[0]))
    ):
        boundary = BoundaryAffine(boundary.scaling.compose_with(affine), (*boundary.calls, calls[0]))
        tensor = calls[0].outputs[0]
    return _drop_time_axis_scaling(boundary, x, has_time_axis)


def find_output_affine(graph: KerasGraph, y: SymbolicTensor, has_time_axis: bool) -> BoundaryAffine:
    """Find the chain of affine calls that ends at `y` and feeds no other tensor.

    Args:
        graph: The graph of the Keras model.
        y: An output of `graph`.
        has_time_axis: Whether axis 1 of `y` is the time axis.

    Returns:
        The composed transform and its calls, or the identity if there is no such chain. Calls that
        belong to an input's transform are excluded.
    """
    input_affine_calls = {call for x in graph.inputs for call in find_input_affine(graph, x).calls}
    boundary = BoundaryAffine(IDENTITY)
    tensor = y
    while len(graph.get_consumers(tensor)) + graph.outputs.count(tensor) == 1 and (
        call := graph.get_producer(tensor)
    ):
        affine = extract_affine(call)
        if affine is None or call in input_affine_calls:
            break
        boundary = BoundaryAffine(affine.compose_with(boundary.scaling), (call, *boundary.calls))
        tensor = call.inputs[0]
    return _drop_time_axis_scaling(boundary, y, has_time_axis)


def _drop_time_axis_scaling(
    boundary: BoundaryAffine, tensor: SymbolicTensor, has_time_axis: bool
) -> BoundaryAffine:
    """Return `boundary`, or the identity if its scale varies along the time axis of `tensor`.

    The last axis of a `(batch, steps)` tensor is time, so a vector of scales is per step, not per feature.
    """
    is_per_step = has_time_axis and len(tensor.shape) == 2 and boundary.scaling.scale.size > 1
    return BoundaryAffine(IDENTITY) if is_per_step else boundary


def _find_input_layers(graph: KerasGraph, x: SymbolicTensor) -> list[keras.layers.Layer]:
    """Return the layers on the paths from input `x`, up to and including the first with weights."""
    input_layers: list[keras.layers.Layer] = []
    reachable_tensors = {x}
    for call in graph.calls:
        if reachable_tensors.intersection(call.inputs):
            input_layers += iter_nested_layers(call.operation)
            if not getattr(call.operation, "weights", None):
                reachable_tensors.update(y for y in call.outputs if y.dtype != "bool")
    return input_layers


def get_vocabulary_size(graph: KerasGraph, x: SymbolicTensor) -> int | None:
    """Return the number of valid token ids for input `x`.

    Args:
        graph: The graph of the Keras model.
        x: An input of `graph`.

    Returns:
        The smallest `input_dim` of the `Embedding` layers that read `x`, or None if `x` is not token ids.
    """
    embeddings = [layer for layer in _find_input_layers(graph, x) if isinstance(layer, layers.Embedding)]
    # A subclassed model has no layer graph, so only an input of rank < 3 is assumed to contain token ids.
    return (
        min(embedding.input_dim for embedding in embeddings)
        if embeddings and (graph.has_layer_graph or len(x.shape) < 3)
        else None
    )


def get_padding_value(graph: KerasGraph, x: SymbolicTensor) -> float | None:
    """Return the value that marks a step of input `x` as padding.

    Args:
        graph: The graph of the Keras model.
        x: An input of `graph`.

    Returns:
        The `mask_value` of a `Masking` layer, 0 for a layer with `mask_zero`, or None if `x` is not masked.
    """
    for layer in _find_input_layers(graph, x):
        if isinstance(layer, layers.Masking) or getattr(layer, "mask_zero", False):
            return getattr(layer, "mask_value", 0)
    return None


def infer_output_type(graph: KerasGraph, y: SymbolicTensor, model: keras.Model) -> str | None:
    """Infer the `OutputSpec.output_type` of `y` from the model's loss or the layer that produces `y`.

    Args:
        graph: The graph of the Keras model.
        y: An output of `graph`.
        model: The original model, which has the compiled loss.

    Returns:
        "binary", "categorical", "sigmoid" or "features", or None if the type is unknown.
    """
    producer = graph.get_producer(y)
    output_layers = list(iter_nested_layers(producer.operation)) if producer else []
    # Only the loss distinguishes logits from regression outputs.
    loss = str(getattr(model, "loss", "")).lower() if len(graph.outputs) == 1 else ""
    if "crossentropy" in loss:
        return "binary" if "binary" in loss else "categorical"
    if output_layers and isinstance(output_layers[0], BaseResidualLayer):
        return "features"
    # Keras does not export the classes of its ops, so they are matched by name.
    names = [type(producer.operation).__name__] if producer else []
    names += [getattr(getattr(layer, "activation", None), "__name__", "") for layer in output_layers]
    return next((_OUTPUT_TYPES[name] for name in names if name in _OUTPUT_TYPES), None)


def infer_output_types(signature: Signature, converted: ir.Graph) -> Signature:
    """Detect sigmoid outputs in the converted graph.

    This finds a sigmoid inside a `Lambda` or a custom layer, or before a reshape.

    Args:
        signature: The signature, with the output types inferred from the Keras model.
        converted: The converted TFLite graph.

    Returns:
        `signature`, with `output_type="sigmoid"` for each untyped output that a sigmoid computes.
    """
    producers = converted.get_producers()
    outputs = []
    for output, tensor in zip(signature.outputs, converted.outputs, strict=False):
        is_sigmoid = output.output_type is None and _is_sigmoid(tensor, producers)
        outputs.append(replace(output, output_type="sigmoid") if is_sigmoid else output)
    return replace(signature, outputs=tuple(outputs))


def _is_sigmoid(tensor: ir.Tensor, producers: Mapping[ir.Tensor, ir.Op]) -> bool:
    """Return whether `tensor` is the output of LOGISTIC ops, ignoring data movement ops in `producers`."""
    op = producers.get(tensor)
    if op is None or op.op_type not in DATA_MOVEMENT_OPS:
        return op is not None and op.op_type == "LOGISTIC"
    sources = [x for x in ir.filter_float_tensors(op.inputs) if not x.is_constant]
    return bool(sources) and all(_is_sigmoid(x, producers) for x in sources)
