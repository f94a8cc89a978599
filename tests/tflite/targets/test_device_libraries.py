"""The memory model and op tables against the libraries that package TFLite Micro."""

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN
from keras_tcn_layers.tflite.ir.graph import Graph, Module, Op, Quantization, Tensor
from keras_tcn_layers.tflite.targets.micro import scratch
from keras_tcn_layers.tflite.targets.micro.ops import find_missing_library_ops, format_resolver_calls
from tests.support.export import export_model, needs_micro
from tests.support.models import build_functional_model, make_tcn
from tests.support.oracle import build_sequential, make_random_array

pytestmark = pytest.mark.slow

ARDUINO = {"Google's Arduino library", "Chirale's Arduino library"}
ALL_LIBRARIES = ARDUINO | {"pico-tflmicro", "Zephyr 4.1"}


def make_int8_tensor(*shape):
    return Tensor(shape, "int8", Quantization.from_scales(1.0))


def find_missing_ops(op_type, input_dtype, output_dtype):
    op = Op(op_type, (Tensor((4,), input_dtype),), (Tensor((4,), output_dtype),))
    return find_missing_library_ops(Graph(op.inputs, op.outputs, (op,)))


@pytest.mark.parametrize(
    ("op_types", "dtype", "expected_libraries"),
    [
        ("PACK UNPACK TRANSPOSE RELU", "int16", ALL_LIBRARIES),
        ("EXPAND_DIMS MAXIMUM MINIMUM RELU6 RSQRT SQUARED_DIFFERENCE", "int16", ARDUINO),
        ("SUB", "int32", ALL_LIBRARIES),
        ("ADD DIV", "int32", ARDUINO),
        ("SLICE CAST", "bool", ARDUINO),
    ],
)
def test_op_is_reported_only_in_the_type_that_a_library_lacks(op_types, dtype, expected_libraries):
    for op_type in op_types.split():
        expected = {library: [f"{op_type} in {dtype}"] for library in expected_libraries}
        assert find_missing_ops(op_type, dtype, "int32" if op_type == "CAST" else dtype) == expected
        assert find_missing_ops(op_type, "int8", "int8") == {}


def test_cast_to_bool_is_reported():
    assert find_missing_ops("CAST", "float32", "bool") == {name: ["CAST to bool"] for name in ALL_LIBRARIES}


@pytest.mark.parametrize(
    ("op_type", "dtypes", "expected_call"),
    [
        ("FULLY_CONNECTED", ["int8:int8"] * 2, "AddFullyConnected(tflite::Register_FULLY_CONNECTED_INT8())"),
        ("CONV_2D", ["int16:int16"], "AddConv2D(tflite::Register_CONV_2D_INT16())"),
        ("FULLY_CONNECTED", ["int8:int8", "float32:float32"], "AddFullyConnected()"),
        ("ADD", ["int8:int8", "int16:int16"], "AddAdd()"),
        ("SOFTMAX", ["int8:int16"], "AddSoftmax()"),
        ("MAX_POOL_2D", ["int16:int16"], "AddMaxPool2D()"),
        ("SLICE", ["int8:int8"], "AddSlice()"),
    ],
)
def test_typed_kernel_requires_one_dtype_that_all_libraries_declare(op_type, dtypes, expected_call):
    ops = [
        Op(op_type, (Tensor((4,), input_dtype),), (Tensor((4,), output_dtype),))
        for input_dtype, output_dtype in (pair.split(":") for pair in dtypes)
    ]
    assert format_resolver_calls(Module(Graph((), (), tuple(ops)))) == [expected_call]


def test_int16_layer_normalization_is_reported_for_arduino(tmp_path):
    model = build_sequential((8, 3), make_tcn(normalization="layer"))
    _, report = export_model(
        tmp_path, model, target="micro", quantize="int16", calibration=make_random_array(200, 3), tolerance=1
    )
    assert all("RSQRT in int16" in report.micro.missing_ops[library] for library in ARDUINO)
    assert "RSQRT in int16" in str(report)


def test_esp_arena_includes_a_lookup_table_for_each_quantize_and_logistic(tmp_path):
    model = build_sequential((61, 3), TCN(16, gated=True), layers.Dense(2))
    options = {"quantize": "int8", "calibration": make_random_array(400, 3), "tolerance": 1}
    _, report = export_model(tmp_path, model, target="micro", streaming=True, state="external", **options)
    table_count = report.ops["QUANTIZE"] + report.ops["LOGISTIC"]
    assert table_count > 8
    assert report.micro.arena_size_esp_nn >= report.micro.arena_size + 257 * table_count


# `required_bytes` is the largest result of ESP-NN 1.6.0's scratch size functions for the ESP32, S3 and P4.
@pytest.mark.parametrize(
    ("op_type", "input_shape", "kernel_shape", "output_shape", "required_bytes"),
    [
        ("CONV_2D", (128, 64), (1, 1, 1, 64), (128, 1), 16252),
        ("CONV_2D", (33, 16), (1, 1, 16, 16), (33, 1), 16012),
        ("CONV_2D", (33, 64), (1, 1, 33, 64), (33, 1), 35968),
        ("CONV_2D", (1, 256), (1, 1, 1, 256), (1, 1), 6232),
        ("DEPTHWISE_CONV_2D", (1, 8), (1, 1, 1, 8), (1, 8), 3232),
        ("DEPTHWISE_CONV_2D", (1, 256), (1, 1, 1, 256), (1, 256), 6448),
        ("SOFTMAX", (1, 4), (), (1, 4), 2064),
    ],
)
def test_esp_scratch_covers_esp_nn(op_type, input_shape, kernel_shape, output_shape, required_bytes):
    inputs = (make_int8_tensor(1, 1, *input_shape), make_int8_tensor(*kernel_shape))
    op = Op(op_type, inputs, (make_int8_tensor(1, 1, *output_shape),))
    assert required_bytes <= scratch.estimate_esp_nn_memory(op).scratch < 1.5 * required_bytes


@needs_micro
def test_arena_includes_the_transposed_operand_of_a_batch_matmul(tmp_path):
    """The export runs the model in Micro with the estimated arena."""
    model = build_functional_model(lambda x: layers.Dot(1)([x, layers.Dense(2048)(x)]))
    tflite_model, report = export_model(tmp_path, model, target="micro")
    operand_bytes = 4 * np.prod([tflite_model.metadata["window"], 2048])
    assert "BATCH_MATMUL" in report.ops and report.micro.checked
    assert report.micro.arena_size > 2 * operand_bytes
