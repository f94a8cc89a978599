"""Weight quantization: int8 kernels, and the weight-only modes "dynamic" and "float16"."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import KERNEL_INDEX, get_weighted_operands
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel, StateTensors, find_downstream_tensors

# Kernels with fewer elements do not benefit from dynamic-range quantization.
_MIN_DYNAMIC_KERNEL_SIZE = 1024
_FLOAT16_DEQUANTIZE_VERSION = 3

# A rewrite rule that receives an op, the input index of its weights, and their filter axis.
type _WeightsRule = Callable[[Op, int, int], list[Op] | None]


def compute_filter_scales(kernel: np.ndarray, axis: int) -> np.ndarray:
    """Return the symmetric int8 scale of each filter of `kernel` along `axis`.

    An all-zero filter gets the largest scale of the other filters.
    """
    peaks = np.abs(np.moveaxis(kernel, axis, 0)).reshape(kernel.shape[axis], -1).max(1).astype("float64")
    return np.where(peaks > 0, peaks, peaks.max() or 1) / 127


def quantize_kernel(kernel: np.ndarray, quantization: Quantization) -> Tensor:
    """Return `kernel` as an int8 constant with the symmetric `quantization`."""
    scales = expand_along_axis(np.array(quantization.scales), quantization.axis, kernel.ndim)
    return make_constant(np.rint(kernel / scales).astype("int8"), quantization)


def expand_along_axis(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Return the vector `values` reshaped to broadcast along `axis` of an array of `rank` dimensions."""
    return values.reshape([-1 if i == axis else 1 for i in range(rank)])


def to_dynamic(model: StatelessModel) -> StatelessModel:
    """Apply dynamic-range quantization: int8 weights, with activations quantized by LiteRT at run time.

    Args:
        model: A float model.

    Returns:
        The model with int8 kernels and embedding tables. Small kernels, transposed convolutions and kernels
        that read the raw input stay in float.
    """

    @functools.cache
    def quantize_weights(weights: Tensor, axis: int, is_embedding: bool) -> Tensor:
        # An embedding table has a single scale.
        scales = compute_filter_scales(weights.array[None] if is_embedding else weights.array, axis)
        return quantize_kernel(weights.array, Quantization.from_scales(scales, axis=axis))

    def rewrite_op(op: Op, weights_index: int, filter_axis: int) -> list[Op] | None:
        if op.inputs[weights_index].size < _MIN_DYNAMIC_KERNEL_SIZE or op.op_type == "TRANSPOSE_CONV":
            return None
        weights = quantize_weights(op.inputs[weights_index], filter_axis, _is_embedding_lookup(op))
        op = op.with_input(weights_index, weights)
        if op.op_type == "FULLY_CONNECTED":
            return [op.with_options(asymmetric_quantize_inputs=True)]
        if op.op_type == "GATHER":
            gathered = weights.with_shape(op.output.shape)
            return [replace(op, outputs=(gathered,)), Op("DEQUANTIZE", (gathered,), op.outputs)]
        return [op]

    graph = _rewrite_weights(model.graph, rewrite_op, model.inputs, model.state_tensors)
    return replace(model, graph=graph, mode="dynamic")


def to_float16(model: StatelessModel) -> StatelessModel:
    """Store kernels and embedding tables in float16.

    Other constants stay in float32, because a value such as a raw sensor's mean may not fit in float16.

    Args:
        model: A float model.

    Returns:
        The model with float16 weights. Kernels that read the raw input, or that have a filter outside
        float16's normal range, stay in float32.
    """
    dequantized: dict[Tensor, Tensor] = {}
    limits = np.finfo("float16")

    def rewrite_op(op: Op, weights_index: int, filter_axis: int) -> list[Op] | None:
        weights = op.inputs[weights_index]
        if weights in dequantized:
            return [op.with_input(weights_index, dequantized[weights])]
        peaks = 127 * compute_filter_scales(weights.array, filter_axis)
        if peaks.min() < limits.smallest_normal or peaks.max() > limits.max:
            return None
        dequantized[weights] = Tensor(weights.shape)
        float16_weights = make_constant(weights.array.astype("float16"))
        return [
            Op(
                "DEQUANTIZE", (float16_weights,), (dequantized[weights],), version=_FLOAT16_DEQUANTIZE_VERSION
            ),
            op.with_input(weights_index, dequantized[weights]),
        ]

    graph = _rewrite_weights(model.graph, rewrite_op, model.inputs, model.state_tensors)
    return replace(model, graph=graph, mode="float16")


def _rewrite_weights(
    graph: Graph, rule: _WeightsRule, inputs: Iterable[Tensor], states: Sequence[StateTensors] = ()
) -> Graph:
    """Return `graph` with `rule` applied to each op that has float weights, including in loop bodies.

    The first kernel on each path from `inputs` is skipped: input channels may differ in magnitude by any
    factor, which cannot be detected without calibration data.
    """

    def has_raw_outputs(op: Op, raw_tensors: set[Tensor]) -> bool:
        if raw_tensors.isdisjoint(op.inputs):
            return False
        return not _is_embedding_lookup(op) and not get_weighted_operands(op)

    numeric_inputs = (x for x in inputs if x.dtype != "bool")
    raw_tensors = find_downstream_tensors(graph, numeric_inputs, states, has_raw_outputs)

    def rewrite_op(op: Op) -> list[Op] | None:
        if _is_embedding_lookup(op):
            return rule(op, 0, 0)
        operands = get_weighted_operands(op)
        if operands and operands.kernel.is_float and raw_tensors.isdisjoint(op.inputs) and not op.needs_float:
            return rule(op, KERNEL_INDEX, operands.indices.filter_axis)
        return None

    return graph.map_bodies(lambda body: _rewrite_weights(body, rule, body.inputs)).rewrite_ops(rewrite_op)


def _is_embedding_lookup(op: Op) -> bool:
    return op.op_type == "GATHER" and op.inputs[0].is_constant and op.inputs[0].is_float
