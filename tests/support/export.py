"""Helpers that export models, inspect the TFLite models and measure their errors."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_tcn_layers import TFLiteModel, export_tflite
from keras_tcn_layers.tflite.ir import flatbuffer

EXPORT_KINDS = {
    "window": {},
    "internal": {"streaming": True, "state": "internal"},
    "external": {"streaming": True, "state": "external"},
}
needs_micro = pytest.mark.usefixtures("tflite_micro")


def export_model(directory, model, **options):
    """Export `model` into `directory` with `options`, and return the `TFLiteModel` and the report."""
    report = export_tflite(model, directory / "model.tflite", verbose=False, **options)
    return TFLiteModel(report.path), report


def read_graph(report):
    """Return the main graph of the TFLite model at `report.path`."""
    return flatbuffer.parse_module(Path(report.path).read_bytes()).main


def replace_op(graph, old_op, new_op):
    """Return `graph` with `old_op` replaced by `new_op`."""
    return graph.rewrite_ops(lambda op: [new_op] if op is old_op else None)


def open_interpreter(report):
    """Return a LiteRT interpreter, without delegates, for the TFLite model at `report.path`."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(report.path, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def run_without_metadata(report, x):
    """Run a window model on `x` using only the tensors' quantization parameters, not its metadata."""
    interpreter = open_interpreter(report)
    [input_details] = interpreter.get_input_details()
    [output_details] = interpreter.get_output_details()
    outputs = []
    for window in x[:, None].astype("float32"):
        scale, zero_point = input_details["quantization"]
        if scale:
            limits = np.iinfo(input_details["dtype"])
            window = np.clip(np.rint(window / scale) + zero_point, limits.min, limits.max)
        interpreter.set_tensor(input_details["index"], window.astype(input_details["dtype"]))
        interpreter.invoke()
        scale, zero_point = output_details["quantization"]
        outputs.append(
            (interpreter.get_tensor(output_details["index"])[0].astype("float64") - zero_point) * (scale or 1)
        )
    return np.stack(outputs)


def compute_max_channel_error(actual, expected):
    """Return the maximum over channels of the RMS error divided by the standard deviation of `expected`."""
    actual, expected = (np.float64(y).reshape(-1, y.shape[-1]) for y in (actual, expected))
    return (np.sqrt(np.mean((actual - expected) ** 2, 0)) / expected.std(0)).max()


def run_on_windows(tflite_model, recording):
    """Return the output of a window or streaming `tflite_model` for each full window of `recording`."""
    if tflite_model.metadata["kind"] == "window":
        return tflite_model(make_sliding_windows(recording, tflite_model.metadata["window"]))
    tflite_model.reset()
    return tflite_model(recording[None])[0, tflite_model.warmup :]


def make_sliding_windows(recording, steps):
    """Return every window of `steps` rows of `recording`."""
    return np.stack([recording[t : t + steps] for t in range(len(recording) - steps + 1)])


def compute_relative_error(actual, expected):
    """Return the RMS error of `actual` divided by the standard deviation of `expected`."""
    return np.sqrt(np.mean((actual - expected) ** 2)) / np.std(expected)
