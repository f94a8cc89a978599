"""TensorFlow lowerings for the layers whose Keras implementations convert poorly to TFLite."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from keras_tcn_layers.graph.keras_graph import Call, KerasGraph, SymbolicTensor, get_keras_mask, with_mask
from keras_tcn_layers.graph.layer_traits import get_operation_name
from keras_tcn_layers.graph.temporal_graph import Replacements
from keras_tcn_layers.layers import convolution
from keras_tcn_layers.layers.convolution import ConvWeights
from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.streaming.sliding_window import convolve_with_keras
from keras_tcn_layers.types import BackendTensor

# Runtimes iterate over taps, so a single-channel filter with this many taps is faster as a matmul.
_MIN_MATMUL_TAPS = 32


def build_replacements(
    graph: KerasGraph,
    omitted_calls: Iterable[Call],
    dtypes: dict[SymbolicTensor, str],
    front_end: LogMelSpec | None,
) -> Replacements:
    """Return the substitutions to apply when tracing `graph` for TFLite.

    Args:
        graph: The graph of the inference copy.
        omitted_calls: The calls to remove from the traced graph.
        dtypes: The dtype of each input in the TFLite model.
        front_end: The log-mel front end that the host computes, if any.

    Returns:
        The `Replacements` that remove `omitted_calls` and substitute this module's lowerings.
    """
    functions: dict[Call, Callable[..., BackendTensor] | None] = dict.fromkeys(omitted_calls)
    for call in graph.calls:
        lowering = _LOWERINGS.get(type(call.operation))
        if lowering and not call.operation.quantization_mode:
            functions[call] = functools.partial(lowering, call.operation)
        elif _is_single_channel_sum(call):
            functions[call] = functools.partial(_lower_sum, call.operation)
    return Replacements(functions, dtypes, front_end)


def convolve_with_tensorflow(
    x: BackendTensor,
    weights: ConvWeights,
    output_count: int,
    stride: int,
    dilation: int,
    use_native_dilation: bool,
) -> BackendTensor:
    """Apply an unpadded convolution with constant weights, using TensorFlow ops.

    Args:
        x: The input, with shape `(batch, 1, rows, width)`.
        weights: The kernel, bias and activation.
        output_count: The number of output rows.
        stride: The number of input rows between consecutive outputs.
        dilation: The number of input rows between consecutive taps.
        use_native_dilation: Whether to emit a dilated convolution op when `stride` is 1. Otherwise the
            rows are rearranged so that the op needs no dilation.

    Returns:
        The output, with shape `(batch, 1, output_count, filters)`.
    """
    kernel, bias = (w if w is None else tf.constant(np.float32(w)) for w in (weights.kernel, weights.bias))
    weights = replace(weights, kernel=kernel, bias=bias)
    is_long_single_channel = weights.taps >= _MIN_MATMUL_TAPS and x.shape[-1] == 1 and not weights.depthwise
    if is_long_single_channel and output_count == dilation == 1:
        return convolve_with_keras(x, weights, output_count, stride, dilation)
    if not use_native_dilation or dilation == 1 or stride > 1:
        return convolution.convolve_rows(x, weights, 0, output_count, stride, dilation)
    # The raw ops preserve the dilation, which `tf.nn` would rewrite as space-to-batch.
    conv_op = tf.raw_ops.DepthwiseConv2dNative if weights.depthwise else tf.raw_ops.Conv2D
    conv_kwargs = {"strides": [1] * 4, "padding": "VALID", "dilations": [1, 1, dilation, 1]}
    return weights.apply_bias_and_activation(
        conv_op(input=x, filter=tf.expand_dims(kernel, 0), **conv_kwargs)
    )


def _is_single_channel_sum(call: Call) -> bool:
    """Return whether `call` adds or averages tensors, with a single-channel sequence after the first.

    At batch size 1, Keras treats such an operand as a bias, and the converter fails on the resulting op.
    """
    is_sum = (
        type(call.operation) in (keras.layers.Add, keras.layers.Average) or get_operation_name(call) == "Add"
    )
    has_same_rank_and_dtype = (
        len(call.inputs) > 1 and len({(len(x.shape), x.dtype) for x in call.inputs}) == 1
    )
    return (
        is_sum
        and has_same_rank_and_dtype
        and any(len(x.shape) == 3 and x.shape[-1] == 1 for x in call.inputs[1:])
    )


def _lower_sum(operation: keras.Operation, *terms: BackendTensor) -> BackendTensor:
    """Compute the sum or average `operation` of `terms` with `tf.add`, and propagate their masks."""
    tensors = keras.tree.flatten(terms)
    total = functools.reduce(tf.add, tensors)
    if isinstance(operation, keras.layers.Average):
        total = total * (1 / len(tensors))
    if not isinstance(operation, keras.Layer):
        return total
    return with_mask(total, mask=operation.compute_mask(tensors, list(map(get_keras_mask, tensors))))


def _lower_embedding(layer: keras.layers.Embedding, ids: BackendTensor) -> BackendTensor:
    """Look up `ids` in the embeddings of `layer` with a single gather.

    Keras also supports negative ids, using integer ops that TFLite Micro and GPUs do not support.
    """
    return with_mask(tf.gather(layer.embeddings, tf.cast(ids, "int32")), mask=layer.compute_mask(ids))


def _lower_repeat_vector(layer: keras.layers.RepeatVector, x: BackendTensor) -> BackendTensor:
    """Repeat `x` `layer.n` times by concatenation, because TFLite Micro has no op for Keras's tiling."""
    return tf.concat([tf.expand_dims(tf.cast(x, "float32"), 1)] * layer.n, 1)


def _lower_upsampling(layer: keras.layers.UpSampling1D, x: BackendTensor) -> BackendTensor:
    """Repeat each step of `x` `layer.size` times, by concatenation and a reshape."""
    return tf.reshape(tf.concat([x] * layer.size, -1), (-1, x.shape[1] * layer.size, x.shape[2]))


_LOWERINGS = {
    keras.layers.Embedding: _lower_embedding,
    keras.layers.RepeatVector: _lower_repeat_vector,
    keras.layers.UpSampling1D: _lower_upsampling,
}
