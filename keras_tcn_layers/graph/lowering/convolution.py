"""Lowering rules for `Dense`, and for 1-D, 2-D and transposed convolutions.

The input of a 2-D layer has shape `(batch, time, bins, channels)`, so each of its rows is `(bins, channels)`.
"""

import math
from dataclasses import replace

import keras
import numpy as np
from keras import layers, ops

from keras_tcn_layers.graph.affine import to_float64
from keras_tcn_layers.graph.layer_traits import is_elementwise_activation
from keras_tcn_layers.graph.lowering.builder import MaskedNode, NodeBuilder
from keras_tcn_layers.graph.lowering.geometry import AxisGeometry
from keras_tcn_layers.graph.lowering.registry import register_rule
from keras_tcn_layers.graph.nodes import (
    Node,
    Operator,
    PerStepNode,
    SlidingFunction,
    TensorFunction,
    ViewNode,
)
from keras_tcn_layers.layers.convolution import ConvWeights
from keras_tcn_layers.layers.tensor_ops import extract_frames, slice_axis, slice_padded
from keras_tcn_layers.layers.weight_norm_conv1d import WeightNormConv1D
from keras_tcn_layers.schedules.receptive_field import KernelExtent
from keras_tcn_layers.types import BackendTensor


@register_rule(layers.Dense)
def lower_dense(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the `Dense` call of `builder` to a pointwise convolution; return None if it is quantized."""
    layer = builder.layer
    if layer.quantization_mode:
        return None
    fused_activation = _get_fusable_activation(layer)
    weights = ConvWeights(to_float64(layer.kernel)[None], layer.bias, fused_activation)
    y = builder.apply_convolution(
        builder.input_node, weights, KernelExtent(taps=1, dilation=1, left_context=0)
    )
    return MaskedNode(y if fused_activation else _apply_activation(builder, y), builder.mask)


@register_rule(layers.Conv1D, WeightNormConv1D, layers.DepthwiseConv1D)
@register_rule(layers.Conv2D, layers.DepthwiseConv2D, input_rank=4)
def lower_convolution(builder: NodeBuilder) -> MaskedNode:
    """Lower the regular, grouped or depthwise convolution of `builder`."""
    layer = builder.layer
    channel_count = builder.input_node.shape[-1]
    group_count = getattr(layer, "groups", 1)
    kernel = to_float64(layer.kernel)
    bias = _copy_bias(layer)
    fused_activation = _get_fusable_activation(layer)
    if isinstance(layer, layers.DepthwiseConv1D | layers.DepthwiseConv2D) or group_count == channel_count > 1:
        kernel = kernel.reshape(*layer.kernel_size, channel_count, -1)
        groups = [ConvWeights(kernel, bias, fused_activation, depthwise=True)]
    else:
        if group_count > 1:
            fused_activation = None  # An activation such as softmax needs the channels of all groups.
        biases = [None] * group_count if bias is None else np.split(bias, group_count)
        groups = [
            ConvWeights(group_kernel, group_bias, fused_activation)
            for group_kernel, group_bias in zip(np.split(kernel, group_count, -1), biases, strict=True)
        ]
    y = _convolve_input(builder, groups)
    return MaskedNode(y if fused_activation else _apply_activation(builder, y))


@register_rule(layers.SeparableConv1D)
@register_rule(layers.SeparableConv2D, input_rank=4)
def lower_separable_convolution(builder: NodeBuilder) -> MaskedNode:
    """Lower the separable convolution of `builder` to a depthwise and a pointwise convolution."""
    layer = builder.layer
    fused_activation = _get_fusable_activation(layer)
    x = _convolve_input(builder, [ConvWeights(to_float64(layer.depthwise_kernel), depthwise=True)])
    groups = [ConvWeights(to_float64(layer.pointwise_kernel), _copy_bias(layer), fused_activation)]
    operator: Operator = groups
    if len(x.shape) == 2:
        bin_axis = AxisGeometry(x.shape[0], size=1, stride=1, dilation=1, padding="valid")
        operator = _build_conv2d_operator(groups, bin_axis)
    y = _restore_bin_axis(builder, builder.build_sliding_window_node(x, operator, size=1, length=x.length))
    return MaskedNode(y if fused_activation else _apply_activation(builder, y))


@register_rule(layers.Conv1DTranspose)
def lower_transposed_convolution(builder: NodeBuilder) -> MaskedNode | None:
    """Lower the `Conv1DTranspose` call of `builder` to a regular convolution and a view.

    The convolution computes `stride` consecutive output steps per row, concatenated along the channel axis,
    and the view unfolds them. With `kernel_size=5`, `strides=2` and 4 filters, it has 3 taps and 8 filters.

    Returns:
        The output, or None if the layer has `output_padding` or the stream is unbounded.
    """
    layer = builder.layer
    x = builder.input_node
    if layer.output_padding is not None or builder.context.is_unbounded:
        return None
    [kernel_size] = layer.kernel_size
    [stride] = layer.strides
    [dilation] = layer.dilation_rate
    tap_count = math.ceil(kernel_size / stride)
    # From `(kernel_size, filters, channels)` to `(tap_count, channels, stride * filters)`, reversed in time.
    kernel = np.pad(to_float64(layer.kernel), [(0, tap_count * stride - kernel_size), (0, 0), (0, 0)])
    kernel = np.ascontiguousarray(kernel.reshape(tap_count, -1, x.width)[::-1].transpose(0, 2, 1))
    bias = None if layer.bias is None else np.tile(to_float64(layer.bias), stride)
    is_fused = layer.activation in (keras.activations.linear, keras.activations.relu)
    padding = (tap_count - 1) * dilation
    folded = builder.build_sliding_window_node(
        x,
        [ConvWeights(kernel, bias, layer.activation if is_fused else None)],
        size=tap_count,
        length=x.length + padding,
        dilation=dilation,
        left_padding=padding,
    )
    # "valid" padding returns this many steps beyond `x.length * stride`. "same" crops them from both ends.
    extra_step_count = max((kernel_size - 1) * dilation + 1 - stride, 0)
    if layer.padding == "same":
        y = ViewNode(builder.call, folded, x.length * stride, start=extra_step_count // 2, fold=stride)
    else:
        y = ViewNode(builder.call, folded, x.length * stride + extra_step_count, start=0, fold=stride)
    return MaskedNode(y if is_fused else _apply_activation(builder, y))


def _copy_bias(layer: layers.Layer) -> np.ndarray | None:
    """Return a copy of the bias of `layer`, or None if it has none."""
    return None if layer.bias is None else to_float64(layer.bias)


def _get_fusable_activation(layer: layers.Layer) -> TensorFunction | None:
    """Return the activation of `layer` if it can be fused into a convolution node, otherwise None."""
    return layer.activation if is_elementwise_activation(layer.activation) else None


def _apply_activation(builder: NodeBuilder, x: Node) -> Node:
    """Return a separate node that applies the activation of the builder's layer to `x`."""
    activation = builder.layer.activation
    shape = builder.call.outputs[0].shape[2:]
    return PerStepNode(
        builder.call, [x], shape, builder.dtype, activation, is_elementwise_activation(activation)
    )


def _convolve_input(builder: NodeBuilder, groups: list[ConvWeights]) -> Node:
    """Return the convolution of the builder's input with `groups`, at its layer's strides and padding."""
    x = builder.input_node
    time_axis = AxisGeometry.from_layer(builder.layer, 0, x.length)
    if len(x.shape) == 1:
        return builder.apply_sliding_window(x, groups, time_axis)
    operator = _build_conv2d_operator(groups, AxisGeometry.from_layer(builder.layer, 1, x.shape[0]))
    return _restore_bin_axis(builder, builder.apply_sliding_window(x, operator, time_axis))


def _restore_bin_axis(builder: NodeBuilder, y: Node) -> Node:
    """Return `y` with a bin axis of size 1 if the builder's 2-D layer was computed as a 1-D convolution."""
    if len(y.shape) == len(builder.input_node.shape):
        return y
    return ViewNode.from_reshape(builder.call, y, (1, y.width))


def _build_conv2d_operator(groups: list[ConvWeights], bin_axis: AxisGeometry) -> Operator:
    """Return the operator of a 2-D convolution by `groups`, with `(taps, bins, inputs, outputs)` kernels."""
    is_depthwise = groups[0].depthwise
    tap_count = groups[0].taps
    covers_all_bins = (
        bin_axis.padding == "valid" and bin_axis.dilation == 1 and bin_axis.size == bin_axis.length
    )
    if bin_axis.length == bin_axis.size == 1 or (covers_all_bins and len(groups) == 1 and not is_depthwise):
        # The kernel has one position on the bin axis, so it is a 1-D convolution and is optimized as one.
        return [
            replace(group, kernel=group.kernel.reshape(group.taps, -1, group.kernel.shape[-1]))
            for group in groups
        ]

    def convolve_rows(x: BackendTensor, output_count: int, time_stride: int) -> BackendTensor:
        x = slice_padded(x, -bin_axis.left_padding, bin_axis.padded_length, axis=2)
        if output_count <= 1:
            time_stride = bin_axis.stride  # The time stride of a single output is arbitrary.
        if is_depthwise and time_stride != bin_axis.stride:
            # TensorFlow's depthwise convolution requires equal strides: make each output a batch element.
            frames = extract_frames(x, output_count, tap_count, time_stride)
            x = ops.reshape(frames, (-1, tap_count, *x.shape[2:]))
            time_stride = bin_axis.stride
        group_width = x.shape[-1] // len(groups)
        outputs = []
        for index, group in enumerate(groups):
            group_input = slice_axis(x, index * group_width, group_width, axis=3)
            outputs.append(
                _convolve_2d(group_input, group, (time_stride, bin_axis.stride), bin_axis.dilation)
            )
        return ops.concatenate(outputs, -1) if len(outputs) > 1 else outputs[0]

    filter_count = sum(math.prod(group.kernel.shape[2 if group.depthwise else 3 :]) for group in groups)
    macs = bin_axis.output_length * sum(group.kernel.size for group in groups)
    return SlidingFunction(convolve_rows, (bin_axis.output_length, filter_count), macs)


def _convolve_2d(
    x: BackendTensor, weights: ConvWeights, strides: tuple[int, int], bin_dilation: int
) -> BackendTensor:
    """Return the "valid" 2-D convolution of `x` with `weights`, including the bias and activation."""
    tap_count, bin_count, *channel_shape = weights.kernel.shape
    # A dilation cannot be combined with a stride, so insert zeros into the kernel instead.
    kernel = np.zeros((tap_count, (bin_count - 1) * bin_dilation + 1, *channel_shape))
    kernel[:, ::bin_dilation] = weights.kernel
    bias = None if weights.bias is None else ops.convert_to_tensor(weights.bias, x.dtype)
    convolve = ops.depthwise_conv if weights.depthwise else ops.conv
    y = convolve(x, ops.convert_to_tensor(kernel, x.dtype), strides, "valid", "channels_last")
    return replace(weights, bias=bias).apply_bias_and_activation(y)
