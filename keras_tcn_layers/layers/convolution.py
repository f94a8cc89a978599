"""Convolution along the time axis, in the fastest form for each backend."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from keras import backend, ops

from keras_tcn_layers.layers.backend_ops import convolve_with_torch, is_converting
from keras_tcn_layers.layers.tensor_ops import get_length, is_static, slice_axis, slice_padded, slice_strided
from keras_tcn_layers.types import TIME_AXIS, BackendTensor, Size

# In TensorFlow, copying this many elements costs as much as the fixed overhead of a convolution op.
_MAX_IM2COL_ELEMENTS = 2**16
# Used to estimate the element count if the batch size is dynamic.
_DEFAULT_BATCH_SIZE = 32
_HEIGHT_AXIS = 1


@dataclass(frozen=True)
class ConvWeights:
    """The kernel, bias and activation of a convolution.

    The bias and activation are applied before any reshape, so that they fuse into the convolution op.

    Attributes:
        kernel: A tensor of shape `(taps, input_channels, output_channels)`. In a depthwise kernel the
            last axis is the depth multiplier.
        bias: A tensor with one value per output channel, or None.
        activation: The function that is applied after the bias, or None.
        depthwise: Whether each input channel is convolved separately.
    """

    kernel: BackendTensor
    bias: BackendTensor | None = None
    activation: Callable[[BackendTensor], BackendTensor] | None = None
    depthwise: bool = False

    @property
    def taps(self) -> int:
        """The kernel size."""
        return int(self.kernel.shape[0])

    def apply_bias_and_activation(self, y: BackendTensor) -> BackendTensor:
        """Return `activation(y + bias)`, omitting either if it is None."""
        y = y if self.bias is None else ops.add(y, self.bias)
        return y if self.activation is None else self.activation(y)


def convolve_rows(
    x: BackendTensor, weights: ConvWeights, start: Size, count: Size, stride: int, dilation: Size
) -> BackendTensor:
    """Compute `y[i] = activation(bias + sum_j x[start + i * stride + j * dilation] @ kernel[j])`.

    Args:
        x: A tensor of shape `(batch, 1, rows, channels)`. Out-of-range rows are treated as zero.
        weights: The kernel, bias and activation.
        start: The row that the first tap of the first output reads. It may be negative.
        count: The number of output rows.
        stride: The number of input rows between adjacent outputs.
        dilation: The number of input rows between adjacent taps.

    Returns:
        A tensor of shape `(batch, 1, count, output_channels)`.
    """
    kernel = ops.cast(weights.kernel, x.dtype)
    taps = weights.taps
    row_count = get_length(x)
    has_static_sizes = is_static(row_count, start, count, dilation)
    if has_static_sizes:
        # Remove the taps that read only padding. With one output, start=-8 and dilation=4, the taps 0 and 1
        # read the rows -8 and -4, so `first_tap` is 2.
        first_tap = min(max(0, -((start + (count - 1) * stride) // dilation)), taps - 1)
        taps = max(min(taps, (row_count - 1 - start) // dilation + 1) - first_tap, 1)
        kernel = slice_axis(kernel, first_tap, taps, axis=0)
        start += first_tap * dilation
    bias = None if weights.bias is None else ops.cast(weights.bias, x.dtype)
    weights = replace(weights, kernel=kernel, bias=bias)

    if backend.backend() == "tensorflow":
        is_small = (
            has_static_sizes
            and (x.shape[0] or _DEFAULT_BATCH_SIZE) * count * taps * x.shape[-1] <= _MAX_IM2COL_ELEMENTS
        )
        if is_small and not (weights.depthwise or is_converting()):
            return _convolve_with_matmul(x, weights, start, count, stride, dilation)
        return _convolve_without_dilation(x, weights, start, count, stride, dilation)

    x = slice_padded(x, start, (count - 1) * stride + (taps - 1) * dilation + 1)
    if backend.backend() == "torch":
        y = convolve_with_torch(x, kernel, bias, stride, dilation, weights.depthwise)
        return replace(weights, bias=None).apply_bias_and_activation(y)
    # On JAX, a 1D convolution is twice as fast as a 2D one.
    conv_op = ops.depthwise_conv if weights.depthwise else ops.conv
    y = conv_op(ops.squeeze(x, 1), kernel, stride, "valid", "channels_last", dilation)
    return weights.apply_bias_and_activation(ops.expand_dims(y, 1))


def _convolve_without_dilation(
    x: BackendTensor, weights: ConvWeights, start: Size, count: Size, stride: int, dilation: Size
) -> BackendTensor:
    """Compute `convolve_rows` with an undilated convolution op, by rearranging `x`.

    TensorFlow has no CPU gradient for a dilated convolution. It emulates one with space-to-batch
    copies, which TFLite Micro computes incorrectly.
    """
    taps = weights.taps
    if taps == 1 or (is_static(dilation) and dilation == 1):
        x = slice_padded(x, start, (count - 1) * stride + taps)
        return _convolve_along_axis(x, weights, TIME_AXIS, stride)
    if stride > 1:
        # Stack the inputs of the taps along the height axis.
        x = slice_padded(x, start, count * stride + (taps - 1) * dilation)
        tap_inputs = [slice_strided(x, tap * dilation, count, stride) for tap in range(taps)]
        return _convolve_along_axis(ops.concatenate(tap_inputs, _HEIGHT_AXIS), weights, _HEIGHT_AXIS)

    # In an image of width `dilation`, the taps are vertically adjacent. With dilation=4, the rows 1, 5 and 9
    # become the pixels (0, 1), (1, 1) and (2, 1).
    output_height = (count + dilation - 1) // dilation
    input_height = output_height + taps - 1
    padded = slice_padded(x, start, input_height * dilation)
    image = ops.reshape(padded, (-1, input_height, dilation, x.shape[-1]))
    y = _convolve_along_axis(image, weights, _HEIGHT_AXIS)
    return slice_axis(ops.reshape(y, (-1, 1, output_height * dilation, y.shape[-1])), 0, count)


def _convolve_with_matmul(
    x: BackendTensor, weights: ConvWeights, start: int, count: int, stride: int, dilation: int
) -> BackendTensor:
    """Compute `convolve_rows` as one matmul, after copying the inputs of each output from `x` (im2col)."""
    channel_count = x.shape[-1]
    group_count = count + (weights.taps - 1) * dilation // stride
    groups = ops.reshape(
        slice_padded(x, start, group_count * stride), (-1, group_count, stride, channel_count)
    )
    tap_inputs = [
        ops.slice(groups, (0, *divmod(tap * dilation, stride), 0), (-1, count, 1, channel_count))
        for tap in range(weights.taps)
    ]
    kernel = ops.reshape(weights.kernel, (weights.taps * channel_count, -1))
    y = ops.matmul(ops.reshape(ops.concatenate(tap_inputs, -1), (-1, kernel.shape[0])), kernel)
    return ops.reshape(weights.apply_bias_and_activation(y), (-1, 1, count, kernel.shape[1]))


def _convolve_along_axis(x: BackendTensor, weights: ConvWeights, axis: int, stride: int = 1) -> BackendTensor:
    """Apply an undilated 2D convolution to `x`, with the taps along `axis` (1 or 2)."""
    kernel = ops.expand_dims(weights.kernel, TIME_AXIS - axis)
    if weights.depthwise:
        # This op requires equal strides. If `stride` exceeds 1, the height is 1, so its stride has no effect.
        y = ops.depthwise_conv(x, kernel, stride, "valid", "channels_last")
    else:
        y = ops.conv(x, kernel, (1, stride), "valid", "channels_last")
    return weights.apply_bias_and_activation(y)
