"""Scales on which an integer kernel would abort the process."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import ExportError
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor
from keras_tcn_layers.tflite.ir.op_traits import FIXED_OUTPUT_QUANTIZATION
from keras_tcn_layers.tflite.quantization.scale_limits import compute_min_scales
from tests.support.export import compute_max_channel_error, export_model
from tests.support.oracle import make_random_array, to_numpy
from tests.support.tflite_graphs import create_interpreter, invoke_interpreter

TINY_SCALE = 1e-20
SUM_OPTIONS = {"pot_scale_int16": False}
# Each op's NumPy equivalent, input count, and options.
OPS = {
    "ADD": (np.add, 2, SUM_OPTIONS),
    "SUB": (np.subtract, 2, SUM_OPTIONS),
    "MUL": (np.multiply, 2, {}),
    "SQUARED_DIFFERENCE": (lambda a, b: (a - b) ** 2, 2, {}),
    "HARD_SWISH": (lambda x: x * np.clip(x + 3, 0, 6) / 6, 1, {}),
    "RELU": (lambda x: np.maximum(x, 0), 1, {}),
    "SOFTMAX": (lambda x: np.exp(x) / np.exp(x).sum(), 1, {"beta": 1.0}),
}


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [(op_type, "int8") for op_type in OPS]
    + [(op_type, "int16") for op_type in ("ADD", "SUB", "MUL", "RELU")],
)
def test_kernel_is_correct_at_the_minimum_scale(op_type, dtype):
    function, input_count, options = OPS[op_type]
    fixed_output = FIXED_OUTPUT_QUANTIZATION.get(op_type, {}).get(dtype)
    float_op = Op(op_type, tuple(Tensor((1, 4)) for _ in range(input_count)), (Tensor((1, 4)),))
    quantizations = dict.fromkeys(
        float_op.inputs, Quantization.from_scales(TINY_SCALE if fixed_output else 0.01)
    )
    quantizations[float_op.output] = fixed_output or Quantization.from_scales(TINY_SCALE)
    for tensor, min_scale in compute_min_scales(float_op, quantizations, dtype).items():
        quantizations[tensor] = Quantization.from_scales(min_scale)
    *inputs, output = (Tensor((1, 4), dtype, quantization) for quantization in quantizations.values())
    options_type = "SoftmaxOptions" if op_type == "SOFTMAX" else None
    op = Op(op_type, tuple(inputs), (output,), options, options_type=options_type)

    interpreter = create_interpreter(Graph(op.inputs, op.outputs, (op,)))
    values = np.array([[[0, 1, -3, 100]], [[0, -1, -3, 1]]], dtype)[:input_count]
    [actual] = invoke_interpreter(interpreter, values)
    expected = output.quantize_values(function(*inputs[0].dequantize_values(values)))
    np.testing.assert_allclose(actual.astype(int), expected.astype(int), atol=1)


def make_cancelling_model(activation, relative_difference):
    series = keras.Input((4, 2))
    first, second = (layers.Dense(2, activation, use_bias=False) for _ in range(2))
    model = keras.Model(series, layers.Subtract(name="residual")([first(series), second(series)]))
    second.set_weights([first.get_weights()[0] * (1 + relative_difference)])
    return model


def test_linear_branches_that_cancel_export_in_int16(tmp_path):
    model, x = make_cancelling_model(None, 1e-5), make_random_array(100, 4, 2)
    tflite_model, _ = export_model(tmp_path, model, quantize="int16", calibration=x)
    assert compute_max_channel_error(tflite_model(x), to_numpy(model(x))) < 0.05


@pytest.mark.parametrize(("quantize", "relative_difference"), [("int16", 5e-5), ("int8", 1e-3)])
def test_error_names_the_layer_whose_inputs_cancel(tmp_path, quantize, relative_difference):
    model = make_cancelling_model("tanh", relative_difference)
    with pytest.raises(ExportError, match=r"SUB in layer 'residual'.* nearly cancel"):
        export_model(tmp_path, model, quantize=quantize, calibration=make_random_array(100, 4, 2))
