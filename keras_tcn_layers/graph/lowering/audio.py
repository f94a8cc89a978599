"""Lowering rules for the layers that split audio into frames: `LogMel` and `STFTSpectrogram`."""

import math

from keras import layers, ops

from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder
from keras_tcn_layers.graph.lowering.geometry import AxisGeometry
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import SlidingFunction
from keras_tcn_layers.layers.log_mel import LogMel
from keras_tcn_layers.layers.tensor_ops import extract_frames
from keras_tcn_layers.types import BackendTensor


@register_rule(LogMel)
def lower_log_mel(builder: NodeBuilder) -> MaskedNode:
    """Lower the `LogMel` call of `builder` to a sliding window that stays in float."""
    layer: LogMel = builder.layer
    x = builder.input_node
    fft_length = layer.front_end.fft_length
    macs = layer.front_end.filters.size + fft_length * fft_length.bit_length()
    operator = SlidingFunction(layer.compute_frames, (layer.bands,), macs, needs_float=True)
    time_axis = AxisGeometry(x.length, layer.frame_length, layer.frame_step, dilation=1, padding="valid")
    return MaskedNode(builder.apply_sliding_window(x, operator, time_axis))


@register_rule(layers.STFTSpectrogram)
def lower_spectrogram(builder: NodeBuilder) -> MaskedNode:
    """Lower the `STFTSpectrogram` call of `builder` to a sliding window that stays in float."""
    layer = builder.layer
    x = builder.input_node
    channel_count = x.width
    frame_length = layer.frame_length
    frame_step = layer.frame_step or frame_length // 2
    # The node adds the padding, and calls a copy of the layer that adds none.
    unpadded_layer = type(layer).from_config({**layer.get_config(), "padding": "valid"})
    unpadded_layer.build((None, None, channel_count))
    unpadded_layer.set_weights(layer.get_weights())

    def compute_frames(samples: BackendTensor, frame_count: int, stride: int) -> BackendTensor:
        if frame_count > 1 and stride != frame_step:
            # The layer's stride is fixed, so make each frame a batch element.
            frames = extract_frames(samples, frame_count, frame_length, stride)
            samples = ops.reshape(frames, (-1, frame_length, channel_count))
        return unpadded_layer(samples)

    row_shape = unpadded_layer.compute_output_shape((None, frame_length, channel_count))[2:]
    macs = channel_count * sum(math.prod(weight.shape) for weight in layer.weights)
    operator = SlidingFunction(compute_frames, row_shape, macs, needs_float=True)
    time_axis = AxisGeometry(x.length, frame_length, frame_step, dilation=1, padding=layer.padding)
    return MaskedNode(builder.apply_sliding_window(x, operator, time_axis))
