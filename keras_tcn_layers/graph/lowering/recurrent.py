"""The lowering rule for `LSTM`, `GRU` and `SimpleRNN` in unbounded streams."""

import math

from keras import layers, ops

from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import RecurrentNode
from keras_tcn_layers.layers.tensor_ops import slice_axis
from keras_tcn_layers.types import BackendTensor


@register_rule(layers.LSTM, layers.GRU, layers.SimpleRNN)
def lower_recurrent(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the recurrent layer of `builder` to a node that unrolls its cell over the new rows.

    Returns:
        The output. None on a sliding window, where the recurrence restarts for each window; and for a layer
        with an initial state, `go_backwards`, `return_state` or `zero_output_for_mask`.
    """
    layer = builder.layer
    x = builder.input_node
    if not builder.context.is_unbounded or builder.has_extra_inputs:
        return None
    if layer.go_backwards or layer.return_state or layer.zero_output_for_mask:
        return None

    def run_cell(
        rows: BackendTensor, *masks_and_state: BackendTensor
    ) -> tuple[BackendTensor, list[BackendTensor]]:
        *optional_masks, state = masks_and_state
        masks = [mask for mask in optional_masks if mask is not None]
        outputs = []
        for step in range(rows.shape[1]):
            _, new_state = layer.cell(
                ops.squeeze(slice_axis(rows, step, 1, axis=1), 1), state, training=False
            )
            # A masked step leaves the state unchanged.
            for mask in masks:
                is_unmasked = ops.reshape(ops.cast(slice_axis(mask, step, 1, axis=1), "bool"), (-1, 1))
                new_state = [
                    ops.where(is_unmasked, new, old) for new, old in zip(new_state, state, strict=True)
                ]
            state = list(new_state)
            outputs.append(ops.expand_dims(state[0], 1))
        return ops.concatenate(outputs, 1), state

    inputs = [node for node in (x, builder.mask, builder.build_warmup_mask(x)) if node]
    state_widths = [layer.units] * len(layer.state_size)
    y = RecurrentNode(builder.call, inputs, state_widths, builder.dtype, run_cell, is_unrolled=True)
    y.set_macs(math.prod(layer.cell.kernel.shape) + math.prod(layer.cell.recurrent_kernel.shape))
    if layer.return_sequences:
        return MaskedNode(y, builder.mask if layer.supports_masking else None)
    return MaskedNode(builder.select_row(y, y.length - 1))
