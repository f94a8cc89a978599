"""The smallest scales that the integer kernels of LiteRT and TFLite Micro accept.

A kernel converts a ratio of scales to a fixed-point multiplier when it is prepared. If the ratio is out of
range, several kernels call `abort()`, which no exception handler can catch, and others overflow.
"""

from collections.abc import Mapping

import numpy as np

from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor, filter_float_tensors
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands, parse_op_types
from keras_tcn_layers.tflite.quantization.weights import compute_filter_scales

# A scale that underflows to zero in float32 makes every ratio zero or infinite.
MIN_SCALE = float(np.finfo("float32").smallest_normal)
# XNNPACK requires the multiplier of MUL, a matmul or a convolution to be below 256.
_MAX_PRODUCT_MULTIPLIER = 128
# ADD and SUB abort unless `2 * input_scale / (2**shift * output_scale) < 1`. The shift is 20 bits for int8
# and 15 for int16. These limits leave a factor of 2.
_MAX_SUM_RATIO = {"int8": 2**18, "int16": 2**13}
# SQUARED_DIFFERENCE aborts unless `(2 * input_scale)**2 / (2**14 * output_scale) < 1`.
_MAX_SQUARED_DIFFERENCE_RATIO = 2**11
# HARD_SWISH fails unless `input_scale / (128 * output_scale) < 1`.
_MAX_HARD_SWISH_RATIO = 64
# These ops left-shift a 32-bit value by `log2(input_scale / output_scale)`.
_RESCALING_OPS = parse_op_types("ABS LEAKY_RELU MEAN PRELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SUM")
_MAX_RESCALING_RATIO = {"int8": 2**20, "int16": 2**14}
# SOFTMAX and LOG_SOFTMAX abort unless `input_scale * 2**26 > 1`. Micro's LOGISTIC and TANH shift by a
# negative count below a similar limit.
_EXPONENTIAL_OPS = parse_op_types("LOG_SOFTMAX LOGISTIC SOFTMAX TANH")
_MIN_EXPONENTIAL_INPUT_SCALE = 2.0**-24
# The upper bound of a clipping activation, at most 6, must fit in 32 bits.
_CLIPPING_ACTIVATIONS = parse_op_types("RELU6 RELU_0_TO_1 RELU_N1_TO_1")
_MIN_CLIPPED_SCALE = 6 / 2**30
# A sum that spans at most this many quantization steps of its inputs is mostly rounding error.
_MAX_CANCELLED_STEPS = 8


def compute_min_scales(
    op: Op, quantizations: Mapping[Tensor, Quantization], dtype: str
) -> dict[Tensor, float]:
    """Return the lower bounds that the integer kernel of `op` imposes on scales.

    Args:
        op: A float op that is to be quantized.
        quantizations: The quantization of each of its float inputs, except a kernel and bias.
        dtype: The dtype of the quantized activations: "int8" or "int16".

    Returns:
        The minimum scale of each constrained tensor of `op`.
    """
    if not filter_float_tensors(op.outputs):
        return {}
    if op.op_type in _EXPONENTIAL_OPS:
        return {op.inputs[0]: _MIN_EXPONENTIAL_INPUT_SCALE}
    min_scale = _compute_min_output_scale(op, quantizations, dtype)
    if op.op_type in _CLIPPING_ACTIVATIONS or op.activation in _CLIPPING_ACTIVATIONS:
        min_scale = max(min_scale, _MIN_CLIPPED_SCALE)
    return {op.output: min_scale} if min_scale else {}


def _compute_min_output_scale(op: Op, quantizations: Mapping[Tensor, Quantization], dtype: str) -> float:
    if operands := get_weighted_operands(op):
        kernel_scale = compute_filter_scales(operands.kernel.array, operands.indices.filter_axis).max()
        return float(quantizations[operands.data].scale * kernel_scale / _MAX_PRODUCT_MULTIPLIER)
    input_scales = [quantizations[x].scale for x in filter_float_tensors(op.inputs)]
    if op.op_type in ("MUL", "BATCH_MATMUL"):
        return input_scales[0] * input_scales[1] / _MAX_PRODUCT_MULTIPLIER
    if op.op_type in ("ADD", "SUB"):
        return max(input_scales) / _MAX_SUM_RATIO[dtype]
    if op.op_type == "SQUARED_DIFFERENCE":
        return max(input_scales) ** 2 / _MAX_SQUARED_DIFFERENCE_RATIO
    if op.op_type == "HARD_SWISH":
        return input_scales[0] / _MAX_HARD_SWISH_RATIO
    if op.op_type in _RESCALING_OPS:
        return input_scales[0] / _MAX_RESCALING_RATIO[dtype]
    return 0


def describe_cancellation(graph: Graph) -> str | None:
    """Return a message if the result of an ADD or SUB in `graph` is mostly quantization error, else None."""
    for op in graph.ops:
        if op.op_type not in ("ADD", "SUB") or not op.output.quantization or op.activation != "NONE":
            continue
        input_scale = max(x.quantization.scale for x in op.inputs if x.quantization)
        step_count = np.iinfo(op.output.dtype).max * op.output.quantization.scale / input_scale
        if step_count <= _MAX_CANCELLED_STEPS:
            return (
                f"The inputs of {op.op_type} in {op.origin} nearly cancel: the result stays within "
                f"{_MAX_CANCELLED_STEPS} of their quantization steps. Compute the difference with one layer, "
                "or export without quantization."
            )
    return None
