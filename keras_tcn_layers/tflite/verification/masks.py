"""The Keras masks of a model's outputs, which `model.evaluate` applies to the loss and the metrics."""

import keras
import numpy as np
from keras import layers, ops, tree

from keras_tcn_layers.graph.keras_graph import KerasGraph, iter_nested_layers
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.conversion.device import disable_cudnn, use_cpu
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet
from keras_tcn_layers.types import BackendTensor

_MAX_BATCH_STEPS = 2**16


class _MaskReader(keras.Layer):
    """A layer that returns the mask of a sequence, which Keras's public API passes only to layers."""

    def call(self, inputs: BackendTensor, mask: BackendTensor | None = None) -> BackendTensor:
        return ops.ones(ops.shape(inputs)[:2], "bool") if mask is None else mask

    def compute_mask(self, inputs: BackendTensor, previous_mask: BackendTensor | None) -> None:
        return None


def compute_output_mask(model: keras.Model, eval_set: EvaluationSet, index: int) -> np.ndarray | None:
    """Compute the Keras mask of one output on the samples of an evaluation set.

    Args:
        model: The user's model.
        eval_set: The inputs, and the steps at which outputs are compared.
        index: The index of the output.

    Returns:
        A boolean array of shape `(samples, steps)`, or None if the output has no mask.
    """
    signature = eval_set.signature
    is_masked = any(port.padding is not None for port in signature.inputs) or any(
        isinstance(layer, layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in iter_nested_layers(model)
    )
    if not (is_masked and signature.outputs[index].has_time_axis):
        return None
    step_offsets = np.arange(-eval_set.expected[index].shape[1], 0) - signature.delay
    masks = []
    for part in eval_set.parts:
        step_mask = _compute_step_mask(model, signature, part.batch.arrays, index)
        if step_mask is None:
            return None
        masks.append(step_mask[:, np.maximum(part.ends[:, None] + step_offsets, 0)])
    return np.concatenate([mask.reshape(-1, len(step_offsets)) for mask in masks])


def _compute_step_mask(
    model: keras.Model, signature: Signature, arrays: Arrays, index: int
) -> np.ndarray | None:
    """Return the `(series, steps)` mask of output `index` on `arrays`, or None if it is not per step.

    A step's mask depends only on that step, so `model` can run on non-overlapping blocks.
    """
    graph = KerasGraph(model)
    series_count = len(arrays[0])
    step_count = signature.count_steps(arrays)
    input_shape = next(
        x.shape for x, port in zip(graph.inputs, signature.inputs, strict=True) if port.has_time_axis
    )
    block_length = signature.window or input_shape[1] or step_count
    block_count = -(-step_count // block_length)
    steps = np.minimum(np.arange(block_count * block_length), step_count - 1)
    blocks = [
        x[:, steps].reshape(-1, block_length, *port.shape) if port.has_time_axis else x.repeat(block_count, 0)
        for x, port in zip(arrays, signature.inputs, strict=True)
    ]
    total_block_count = series_count * block_count
    batch_size = input_shape[0] or min(total_block_count, max(1, _MAX_BATCH_STEPS // block_length))
    reader = _MaskReader()
    masks = []
    with use_cpu(), disable_cudnn(iter_nested_layers(model)), keras.StatelessScope():
        for start in range(0, total_block_count, batch_size):
            inputs = [
                ops.convert_to_tensor(x.take(range(start, start + batch_size), 0, mode="wrap"), value.dtype)
                for x, value in zip(blocks, graph.inputs, strict=True)
            ]
            output = tree.flatten(model(graph.pack_inputs(inputs), training=False))[index]
            masks.append(ops.convert_to_numpy(reader(output)))
    if masks[0].shape != (batch_size, block_length):
        return None
    return np.concatenate(masks)[:total_block_count].reshape(series_count, -1)[:, :step_count].astype(bool)
