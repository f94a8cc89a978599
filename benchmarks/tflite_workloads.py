"""Workloads on TFLite models. Each `prepare_*` function returns a `Workload`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from arena import find_min_arena_size
from inputs import make_batch, make_recording
from measurement import Call
from models import build_model
from specs import ModelSpec

from keras_tcn_layers import TFLiteModel, export_tflite
from keras_tcn_layers.tflite.targets.micro.interpreter import MicroModel


def prepare_exported_model(
    spec: ModelSpec, invoke_only: bool = False, micro: bool = False, **options: Any
) -> Call:
    """Prepare one call of a TFLite model from `export_tflite`.

    Args:
        spec: The model and its input shape.
        invoke_only: Whether to time only the interpreter, without the Python host.
        micro: Whether to run on TFLite Micro instead of LiteRT.
        **options: Arguments for `export_tflite`.

    Returns:
        The call to time.
    """
    if "quantize" in options:
        target = "micro" if micro else "litert"
        options |= {"calibration": make_recording(spec), "tolerance": 10, "target": target}
    with tempfile.TemporaryDirectory() as directory:
        report = export_tflite(build_model(spec), Path(directory) / "m.tflite", verbose=False, **options)
        content = Path(report.path).read_bytes()
    model = MicroModel(content, report.micro.arena_size_desktop) if micro else TFLiteModel(content)
    x = np.ascontiguousarray(make_batch(spec)[0][:, : model.metadata["chunk"]])
    model(x)
    if micro:
        ram_bytes = find_min_arena_size(content) + report.micro.ring_bytes
        return attach_memory_note(model._invoke_graph, len(content), ram_bytes)
    return model._invoke_graph if invoke_only else lambda: model(x)


def attach_memory_note(call: Call, flash_bytes: int, ram_bytes: int) -> Call:
    """Wrap `call` in a function whose `note` attribute reports the memory use for the results table."""

    def wrapper() -> None:
        call()

    wrapper.note = f"{ram_bytes:,} B RAM, {flash_bytes:,} B flash"
    return wrapper


def convert_function(
    function: Callable[..., Any], example_inputs: list[np.ndarray], quantize: str | None = None
) -> bytes:
    """Convert `function` with the built-in TFLite converter, with static shapes, its fastest setting."""
    traced = tf.function(function).get_concrete_function(*[tf.TensorSpec(x.shape) for x in example_inputs])
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
    converter.target_spec.supported_types = [tf.float16] if quantize == "float16" else []
    if quantize in ("int8", "int16"):
        op_sets = {
            "int8": tf.lite.OpsSet.TFLITE_BUILTINS_INT8,
            "int16": tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
        }
        converter.target_spec.supported_ops = [op_sets[quantize]]
        converter.representative_dataset = lambda: [example_inputs]
        converter.inference_input_type = tf.as_dtype(quantize)
        converter.inference_output_type = tf.as_dtype(quantize)
    return converter.convert()


def prepare_litert_invoke(content: bytes) -> Call:
    """Return the `invoke` method of a single-threaded LiteRT interpreter for the model `content`."""
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.ones(detail["shape"], detail["dtype"]))
    return interpreter.invoke


def prepare_peer_tflite_model(spec: ModelSpec, quantize: str | None = None, micro: bool = False) -> Call:
    """Prepare one window of the peer's model from the built-in converter, on LiteRT or TFLite Micro."""
    model = build_model(spec, is_peer=True)
    content = convert_function(lambda x: model(x), [make_batch(spec)[0]], quantize)
    if not micro:
        return prepare_litert_invoke(content)
    from tflite_micro.python.tflite_micro import runtime

    arena_size = find_min_arena_size(content)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_size)
    return attach_memory_note(interpreter.invoke, len(content), arena_size)


def prepare_lstm_step(spec: ModelSpec) -> Call:
    """Prepare one LiteRT step of an LSTM with about as many parameters as the model of `spec`."""
    units = spec.lstm_units
    cell = keras.layers.LSTMCell(units)
    head = keras.layers.Dense(1)

    def run_step(x: Any, hidden_state: Any, cell_state: Any) -> list[Any]:
        y, states = cell(x, [hidden_state, cell_state])
        return [head(y), *states]

    example_inputs = [np.ones((1, width), "float32") for width in (spec.features, units, units)]
    run_step(*example_inputs)
    return prepare_litert_invoke(convert_function(run_step, example_inputs))
