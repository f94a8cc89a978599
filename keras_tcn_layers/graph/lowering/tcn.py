"""Lowering rules for `TCN` and `ResidualBlock`, which run the layers' own `compute_steps` on nodes."""

from keras import ops

from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder, make_unbounded_error
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import Node, RecurrentNode
from keras_tcn_layers.layers.residual_block import ResidualBlock
from keras_tcn_layers.layers.step_grid import EVERY_STEP
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.layers.tensor_ops import slice_axis, slice_padded
from keras_tcn_layers.types import BackendTensor


@register_rule(TCN)
def lower_tcn(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the `TCN` call of `builder`.

    Returns:
        The output. None for `go_backwards`, `return_state`, an initial state, or the last step of a masked
        window.

    Raises:
        ValueError: If the stream is unbounded and the layer has `padding="same"`.
    """
    layer: TCN = builder.layer
    is_unbounded = builder.context.is_unbounded
    if layer.go_backwards or layer.return_state or builder.has_extra_inputs:
        return None
    if not layer.use_mask:
        builder = builder.drop_mask()
    if builder.mask and not layer.return_sequences and not is_unbounded:
        # The last unmasked step may be anywhere in the window. The layer itself computes only that step.
        return None
    x = _prepare_input(builder)
    if builder.context.is_window:
        layer.check_window(x.length)
    y = layer.compute_steps(x, builder, EVERY_STEP)
    if layer.return_sequences:
        return MaskedNode(y, builder.mask)
    if builder.mask:
        y = RecurrentNode(
            builder.call, [y, builder.mask], [y.width], builder.dtype, _fill_masked_rows, is_unrolled=False
        )
    output_row = y.length // 2 if layer.padding == "same" else y.length - 1
    return MaskedNode(builder.select_row(y, output_row))


@register_rule(ResidualBlock)
def lower_residual_block(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the `ResidualBlock` call of `builder`.

    Raises:
        ValueError: If the stream is unbounded and the layer has `padding="same"`.
    """
    layer: ResidualBlock = builder.layer
    if builder.has_extra_inputs:
        return None
    y, _ = layer.compute_steps(builder.apply_mask(_prepare_input(builder)), builder, EVERY_STEP)
    return MaskedNode(y, builder.mask)


def _prepare_input(builder: NodeBuilder) -> Node:
    """Return the input of `builder` in the layer's compute dtype, after validating the layer's padding."""
    if builder.context.is_unbounded and builder.layer.padding == "same":
        raise make_unbounded_error(builder.call, 'has padding="same"')
    x = builder.input_node
    if x.dtype == builder.dtype:
        return x
    return builder.map_steps(lambda rows: ops.cast(rows, builder.dtype), x)


def _fill_masked_rows(
    rows: BackendTensor, mask: BackendTensor | None, state: list[BackendTensor]
) -> tuple[BackendTensor, list[BackendTensor]]:
    """Replace each masked row with the last unmasked row before it.

    Args:
        rows: The new rows, of shape `(batch, rows, width)`.
        mask: Their mask, of shape `(batch, rows)`, or None.
        state: A list that contains the last unmasked row of earlier calls.

    Returns:
        The filled rows, and the new state.
    """
    row_count = rows.shape[1]
    if mask is not None:
        is_filled = ops.expand_dims(ops.cast(mask, "bool"), -1)
        # A prefix scan: the shifts 1, 2, 4, ... fill `row_count` rows in a logarithmic number of iterations.
        for exponent in range((row_count - 1).bit_length()):
            shift = 2**exponent
            rows = ops.where(is_filled, rows, slice_padded(rows, -shift, row_count, axis=1))
            is_source_filled = slice_padded(ops.cast(is_filled, "int32"), -shift, row_count, axis=1) > 0
            is_filled = ops.logical_or(is_filled, is_source_filled)
        rows = ops.where(is_filled, rows, ops.expand_dims(state[0], 1))
    return rows, [ops.squeeze(slice_axis(rows, row_count - 1, 1, axis=1), 1)]
