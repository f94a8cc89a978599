"""Queries about the `LogMel` layers of a model."""

import math

import keras

from keras_tcn_layers.graph.keras_graph import KerasGraph, SymbolicTensor, iter_nested_layers
from keras_tcn_layers.layers.log_mel import LogMel


def find_log_mel_layers(model: keras.Model) -> list[LogMel]:
    """Return the `LogMel` layers of `model`, including nested ones."""
    return [layer for layer in iter_nested_layers(model) if isinstance(layer, LogMel)]


def find_log_mel_consumers(graph: KerasGraph, tensor: SymbolicTensor) -> list[LogMel]:
    """Return the `LogMel` layers of `graph` that are called directly on `tensor`."""
    return [call.operation for call in graph.get_consumers(tensor) if isinstance(call.operation, LogMel)]


def get_frame_step(model: keras.Model) -> int:
    """Return the least common multiple of the `LogMel` frame steps of `model`, or 1 if it has none."""
    return math.lcm(*(layer.frame_step for layer in find_log_mel_layers(model)))
