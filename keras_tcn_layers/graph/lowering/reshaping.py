"""Lowering rules for calls that move steps along time: upsampling, cropping, padding and indexing."""

import functools

from keras import layers, ops

from keras_tcn_layers.graph.layer_traits import get_index_key
from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder
from keras_tcn_layers.graph.lowering.registry import register_operation_rule, register_rule
from keras_tcn_layers.graph.nodes import Node, OpaqueNode, PerStepNode, ViewNode
from keras_tcn_layers.layers.tensor_ops import slice_padded
from keras_tcn_layers.types import BackendTensor


@register_rule(layers.UpSampling1D)
def lower_upsampling(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the `UpSampling1D` call of `builder`: repeat each row along its channels, and unfold it."""
    if builder.context.is_unbounded:
        return None
    x = builder.input_node
    factor = builder.layer.size

    def repeat_channels(rows: BackendTensor) -> BackendTensor:
        return ops.concatenate([rows] * factor, -1)

    folded = PerStepNode(
        builder.call, [x], [factor * x.width], x.dtype, repeat_channels, supports_any_rank=True
    )
    folded.is_cacheable = False
    return MaskedNode(ViewNode(builder.call, folded, factor * x.length, start=0, fold=factor))


@register_rule(layers.Cropping1D)
@register_rule(layers.Cropping2D, input_rank=4)
def lower_cropping(builder: NodeBuilder) -> MaskedNode:
    """Lower the cropping layer of `builder` to a view."""
    x = builder.input_node
    if len(x.shape) == 1:
        before, after = builder.layer.cropping
    else:
        (before, after), (left, right) = builder.layer.cropping
        x = _pad_bins(builder, x, -left, -right)
    return MaskedNode(ViewNode(builder.call, x, x.length - before - after, start=before))


@register_rule(layers.ZeroPadding1D)
@register_rule(layers.ZeroPadding2D, input_rank=4)
def lower_zero_padding(builder: NodeBuilder) -> MaskedNode:
    """Lower the zero-padding layer of `builder` to a view."""
    x = builder.input_node
    if len(x.shape) == 1:
        before, after = builder.layer.padding
    else:
        (before, after), (left, right) = builder.layer.padding
        x = _pad_bins(builder, x, left, right)
    view = ViewNode(builder.call, builder.zero_warmup_rows(x), x.length + before + after, start=-before)
    builder.check_causal(view)
    return MaskedNode(view)


@register_operation_rule("GetItem")
def lower_indexing(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the call `x[:, time_index, ...]` of `builder`.

    A slice whose length grows with that of `x`, such as `x[:, 2:]` or `x[:, :-1:2]`, keeps the time axis. A
    fixed number of rows, such as `x[:, -1]`, `x[:, -3:]` or `x[:, :4]`, is an opaque value.

    Returns:
        The output. None if the key indexes the batch axis, is not made of integers and slices, reverses time
        or selects no rows; or if it selects the first rows of an unbounded stream.
    """
    call = builder.call
    x = builder.input_node
    key = get_index_key(call)
    batch_index, time_index, *feature_indices = key
    if not all(isinstance(index, int | slice) for index in key) or batch_index != slice(None):
        return None
    is_slice = isinstance(time_index, slice)
    time_slice = time_index if is_slice else slice(time_index, time_index + 1 or None)
    rows = range(x.length)[time_slice]
    if not rows or rows.step < 0:
        return None
    stop_is_from_end = time_slice.stop is None or time_slice.stop < 0
    if builder.context.is_unbounded and not stop_is_from_end:
        return None
    view = ViewNode(call, x, len(rows), rows.start, rows.step)
    view_key = (batch_index, slice(None) if is_slice else 0, *feature_indices)

    def index_view(tensor: BackendTensor) -> BackendTensor:
        return tensor[view_key]

    keeps_time_axis = is_slice and (time_slice.start or 0) >= 0 and stop_is_from_end
    if not keeps_time_axis:
        return MaskedNode(OpaqueNode(call, [view], index_view))
    if all(index == slice(None) for index in feature_indices):
        return MaskedNode(view)
    shape = call.outputs[0].shape[2:]
    return MaskedNode(PerStepNode(call, [view], shape, builder.dtype, index_view, supports_any_rank=False))


def _pad_bins(builder: NodeBuilder, x: Node, left: int, right: int) -> Node:
    """Return `x` with `left` and `right` zero bins added to each row. A negative count crops instead."""
    if not left and not right:
        return x
    bin_count = x.shape[0] + left + right
    resize_rows = functools.partial(slice_padded, start=-left, count=bin_count, axis=2)
    return PerStepNode(
        builder.call, [x], (bin_count, x.shape[1]), x.dtype, resize_rows, supports_any_rank=False
    )
