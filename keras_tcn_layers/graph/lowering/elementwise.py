"""Generic lowering of per-step calls: elementwise layers, and those that act only along feature axes.

These calls have no registered rule. `layer_traits.is_per_step` identifies them, and their nodes call the
original layer or operation on the new rows.
"""

import inspect
from collections.abc import Callable, Mapping

from keras import layers, ops

from keras_tcn_layers.graph.affine import extract_affine
from keras_tcn_layers.graph.keras_graph import Call, SymbolicTensor, get_keras_mask, with_mask
from keras_tcn_layers.graph.layer_traits import (
    count_call_macs,
    is_known_layer,
    is_mask_preserving,
    is_mask_source,
    is_reshape_only,
    supports_any_rank,
)
from keras_tcn_layers.graph.lowering.builder import (
    MaskedNode,
    NodeBuilder,
    attach_masks,
    flatten_nodes,
    make_unbounded_error,
)
from keras_tcn_layers.graph.nodes import PerStepNode, ViewNode
from keras_tcn_layers.types import BackendTensor

# Maps the value of each input of a call to the call's flattened outputs.
type CallEvaluator = Callable[[Mapping[SymbolicTensor, BackendTensor]], list[BackendTensor]]


def lower_per_step_call(builder: NodeBuilder, evaluate_call: CallEvaluator) -> list[MaskedNode]:
    """Lower a call that processes each step independently.

    Args:
        builder: The call's builder.
        evaluate_call: Computes the call's outputs from its input tensors.

    Returns:
        The nodes of each output.

    Raises:
        ValueError: If the stream is unbounded and the input includes padding before the first sample.
    """
    call = builder.call
    layer = builder.layer
    x = builder.input_node
    if is_reshape_only(call):
        return [MaskedNode(ViewNode.from_reshape(call, x, call.outputs[0].shape[2:]))]
    if builder.context.is_longer_than_series(x):
        raise make_unbounded_error(call, "is applied to padding that precedes the first sample")
    preserves_mask = len(builder.inputs) == 1 and is_mask_preserving(layer)
    if preserves_mask and (affine := extract_affine(call)):
        scaled = builder.map_steps(lambda rows: ops.cast(affine(rows), builder.dtype), x)
        return [MaskedNode(scaled, builder.mask)]
    if type(layer) is layers.Reshape or type(layer) is layers.TimeDistributed:
        evaluate_call = _make_length_independent(call, evaluate_call)

    if preserves_mask:
        # The mask bypasses the layer.
        inputs = {tensor: MaskedNode(nodes.node) for tensor, nodes in builder.inputs.items()}
        uses_masks = False
    else:
        inputs = dict(builder.inputs)
        uses_masks = any(nodes.mask for nodes in inputs.values()) or is_mask_source(layer)
    computes_mask = is_mask_source(layer) or (uses_masks and getattr(layer, "supports_masking", False))
    input_nodes = flatten_nodes(inputs)
    is_any_rank = supports_any_rank(call) and not uses_masks

    def lower_output(index: int, y: SymbolicTensor) -> MaskedNode:
        def compute_output(*tensors: BackendTensor) -> BackendTensor:
            return evaluate_call(attach_masks(inputs, tensors))[index]

        def compute_mask(*tensors: BackendTensor) -> BackendTensor | None:
            return get_keras_mask(compute_output(*tensors))

        node = PerStepNode(call, input_nodes, y.shape[2:], y.dtype, compute_output, is_any_rank)
        node.set_macs(count_call_macs(call, leading_axis_count=2))
        if computes_mask:
            mask = PerStepNode(
                call, input_nodes, y.shape[2:-1], "bool", compute_mask, supports_any_rank=False
            )
            return MaskedNode(node, mask)
        return MaskedNode(node, builder.mask if preserves_mask else None)

    return [lower_output(index, y) for index, y in enumerate(call.outputs)]


def _make_length_independent(call: Call, evaluate_call: CallEvaluator) -> CallEvaluator:
    """Return an evaluator of the `Reshape` or `TimeDistributed` `call` that suits any number of steps.

    Keras fixes the length in a `Reshape`, and unrolls a `TimeDistributed` into one layer call per step.
    """
    wrapped_layer = getattr(call.operation, "layer", None)
    if wrapped_layer and not is_known_layer(wrapped_layer):
        return evaluate_call
    output = call.outputs[0]
    row_shape = output.shape[2:]

    def evaluate_any_length(tensors: Mapping[SymbolicTensor, BackendTensor]) -> list[BackendTensor]:
        x = tensors[call.inputs[0]]
        mask = tensors[call.mask] if call.mask else get_keras_mask(x)
        if not wrapped_layer:
            return [ops.reshape(ops.cast(x, output.dtype), (*x.shape[:2], *row_shape))]
        if mask is not None and "mask" in inspect.signature(wrapped_layer.call).parameters:
            return evaluate_call(tensors)
        # Merge time into the batch axis, to call the layer once.
        y = wrapped_layer(ops.reshape(x, (-1, *x.shape[2:])))
        return [with_mask(ops.reshape(y, (*x.shape[:2], *row_shape)), mask=mask)]

    return evaluate_any_length
