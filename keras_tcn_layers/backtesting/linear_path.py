"""Extraction of the linear path from an exported `Forecaster`."""

from dataclasses import replace

import numpy as np

from keras_tcn_layers.runtime import TFLiteModel
from keras_tcn_layers.tflite.ir.flatbuffer import parse_module, serialize_module
from keras_tcn_layers.tflite.ir.graph import Graph, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import WEIGHTED_OPS


def extract_linear_path(model: TFLiteModel, output_index: int, quantile_count: int) -> TFLiteModel:
    """Return a copy of an exported `Forecaster` whose head outputs zero, as it does before training.

    Args:
        model: The exported model.
        output_index: The index of the forecast among its outputs.
        quantile_count: The number of quantiles, or 0.

    Returns:
        A model with the same inputs and outputs, whose point forecast is that of the linear path.
    """
    module = parse_module(model.content)
    graph = module.main
    forecast = graph.outputs[model.metadata["outputs"][output_index]["index"]]
    # Only the sum of the quantiles' gaps can follow the head, which is wider.
    head_output = next(x for x in _find_deepest_path(graph, forecast)[::-1] if x.shape[-1] != quantile_count)
    zeros = make_constant(np.zeros(head_output.shape, head_output.dtype))
    ops = tuple(
        replace(op, inputs=tuple(zeros if x is head_output else x for x in op.inputs)) for op in graph.ops
    )
    linear_graph = replace(graph, ops=ops).remove_unused_ops()
    entry_points = {
        key: replace(entry_point, graph=linear_graph) if entry_point.graph is graph else entry_point
        for key, entry_point in module.entry_points.items()
    }
    return TFLiteModel(serialize_module(replace(module, main=linear_graph, entry_points=entry_points)))


def _find_deepest_path(graph: Graph, forecast: Tensor) -> tuple[Tensor, ...]:
    """Return the outputs of the ops with a kernel, on the path to `forecast` that has the most of them.

    That path runs through the TCN. A TFLite model does not store the names of its layers.
    """
    paths: dict[Tensor, tuple[Tensor, ...]] = {}
    for op in graph.ops:
        path = max((paths.get(x, ()) for x in op.inputs), key=len, default=())
        paths.update(dict.fromkeys(op.outputs, (*path, op.output) if op.op_type in WEIGHTED_OPS else path))
    return paths[forecast]
