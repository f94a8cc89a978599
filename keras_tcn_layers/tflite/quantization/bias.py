"""Bias correction and bias quantization for ops with a quantized kernel."""

import numpy as np

from keras_tcn_layers.tflite.ir.graph import ABSENT, Quantization, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import WeightedOperands
from keras_tcn_layers.tflite.quantization.weights import expand_along_axis


def get_float_bias(operands: WeightedOperands) -> np.ndarray:
    """Return the bias in `operands`, or zeros if it is absent."""
    return np.zeros(operands.filter_count) if operands.bias is ABSENT else operands.bias.array


def compute_corrected_bias(
    operands: WeightedOperands, quantized_kernel: Tensor, input_mean: np.ndarray
) -> np.ndarray:
    """Return a float bias that cancels the mean output error caused by quantizing the kernel.

    Args:
        operands: The float op's operands.
        quantized_kernel: The int8 version of `operands.kernel`.
        input_mean: The mean of each input channel.

    Returns:
        One value per filter. The bias is uncorrected if the input channels do not divide the kernel's last
        axis.
    """
    kernel = operands.kernel.array
    filter_axis = operands.indices.filter_axis
    if kernel.shape[-1] % input_mean.size:
        return get_float_bias(operands)
    assert quantized_kernel.quantization
    scales = expand_along_axis(np.array(quantized_kernel.quantization.scales), filter_axis, kernel.ndim)
    kernel_error = quantized_kernel.array * scales - kernel
    # A depthwise kernel's last axis is (channel, multiplier); a FULLY_CONNECTED kernel's is (tap, channel).
    expand_channels = np.repeat if filter_axis else np.tile
    mean_errors = kernel_error * expand_channels(input_mean, kernel.shape[-1] // input_mean.size)
    output_error = np.moveaxis(mean_errors, filter_axis, 0).reshape(operands.filter_count, -1).sum(1)
    return get_float_bias(operands) - output_error


def quantize_bias(bias: np.ndarray, data: Tensor, kernel: Tensor) -> Tensor:
    """Return `bias` quantized with the accumulator's scale: the product of `data`'s and `kernel`'s scales."""
    assert data.quantization and kernel.quantization
    scales = np.array(kernel.quantization.scales, "float32") * data.quantization.scale
    dtype = "int64" if data.dtype == "int16" else "int32"
    return make_constant(np.rint(bias / scales).astype(dtype), Quantization.from_scales(scales))
