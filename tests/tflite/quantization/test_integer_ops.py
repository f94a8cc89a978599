"""Each quantizable op in isolation, in each dtype and runtime, compared with the same op in float.

Error bounds are fractions of the op's output range, so a model-level tolerance cannot hide a wrong kernel.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import OpResolverType

from keras_tcn_layers import ExportError
from keras_tcn_layers.tflite.artifact.recorder import TensorRecorder
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import Graph, Module, Op, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import (
    FIXED_OUTPUT_QUANTIZATION,
    INDEPENDENT_SCALE_OPS,
    INT8_ONLY_OPS,
    SAME_SCALE_OPS,
    WEIGHTED_OPS,
)
from keras_tcn_layers.tflite.passes.legalize import legalize_integer_ops
from keras_tcn_layers.tflite.quantization.calibration import compute_stats, list_activations
from keras_tcn_layers.tflite.quantization.integer import to_integers
from keras_tcn_layers.tflite.targets.litert import LITERT
from keras_tcn_layers.tflite.targets.micro.target import MICRO
from tests.support.export import needs_micro
from tests.support.oracle import make_random_array
from tests.support.tflite_graphs import create_interpreter, invoke_interpreter, make_stateless_model

SHAPE = (1, 4, 6, 4)
CONDITION = make_random_array(*SHAPE, seed=5) > 0
SLOPES = np.float32([[[0.08, 0.3, -0.2, 0.01]]])


def make_exact_kernel(*shape):
    """Return a kernel that int8 represents exactly, so that only the op's arithmetic causes error."""
    kernel = np.sign(make_random_array(*shape, seed=7))
    return tf.constant(kernel / 4)


def make_positive(x):
    return x + 3.0


# Each function accepts two inputs in [-2, 2].
OPS = {
    "ABS": lambda x, y: tf.abs(x),
    "ADD": lambda x, y: x + y,
    "ARG_MAX": lambda x, y: tf.argmax(x, -1, tf.int32),
    "ARG_MIN": lambda x, y: tf.argmin(x, -1, tf.int32),
    "AVERAGE_POOL_2D": lambda x, y: tf.nn.avg_pool2d(x, (1, 3), (1, 2), "SAME"),
    "BATCH_MATMUL": lambda x, y: tf.matmul(x, y, transpose_b=True),
    "BROADCAST_TO": lambda x, y: tf.broadcast_to(tf.reshape(x, (1, 4, 6, 1, 4)), (2, 4, 6, 3, 4)),
    "CONCATENATION": lambda x, y: tf.concat([x, y], 2),
    "CONV_2D": lambda x, y: tf.nn.conv2d(x, make_exact_kernel(1, 3, 4, 5), 1, "SAME") + 0.5,
    "DEPTHWISE_CONV_2D": lambda x, y: (
        tf.nn.depthwise_conv2d(x, make_exact_kernel(1, 3, 4, 2), [1] * 4, "VALID") + 0.5
    ),
    "DEPTH_TO_SPACE": lambda x, y: tf.nn.depth_to_space(x, 2),
    "ELU": lambda x, y: tf.nn.elu(x),
    "EXP": lambda x, y: tf.exp(x),
    "FULLY_CONNECTED": lambda x, y: tf.reshape(x, (24, 4)) @ make_exact_kernel(4, 5) + 0.5,
    "GATHER": lambda x, y: tf.gather(x, [5, 0, 0, 3], axis=2),
    "GATHER_ND": lambda x, y: tf.gather_nd(x, [[0, 3], [0, 1], [0, 2]]),
    "GELU": lambda x, y: tf.nn.gelu(x),
    "HARD_SWISH": lambda x, y: x * tf.nn.relu6(x + 3) * (1 / 6),
    "L2_NORMALIZATION": lambda x, y: tf.nn.l2_normalize(make_positive(x), -1),
    "LEAKY_RELU": lambda x, y: tf.nn.leaky_relu(x, 0.08),
    "LOG": lambda x, y: tf.math.log(make_positive(x)),
    "LOGISTIC": lambda x, y: tf.sigmoid(x),
    "LOG_SOFTMAX": lambda x, y: tf.nn.log_softmax(x),
    "MAXIMUM": lambda x, y: tf.maximum(x, y),
    "MAX_POOL_2D": lambda x, y: tf.nn.max_pool2d(x, (1, 3), (1, 2), "SAME"),
    "MEAN": lambda x, y: tf.reduce_mean(x, 2),
    "MINIMUM": lambda x, y: tf.minimum(x, y),
    "MIRROR_PAD": lambda x, y: tf.pad(x, [(0, 0), (0, 0), (2, 1), (0, 0)], "REFLECT"),
    "MUL": lambda x, y: x * y,
    "NEG": lambda x, y: -x,
    "PACK": lambda x, y: tf.stack([x[0], y[0]], 1),
    "PAD": lambda x, y: tf.pad(make_positive(x), [(0, 0), (0, 0), (2, 1), (0, 0)]),
    "PADV2": lambda x, y: tf.pad(x, [(0, 0), (0, 0), (2, 1), (0, 0)], constant_values=1.5),
    "PRELU": lambda x, y: tf.nn.relu(x) + -SLOPES * tf.nn.relu(-x),
    "REDUCE_MAX": lambda x, y: tf.reduce_max(x, 2),
    "REDUCE_MIN": lambda x, y: tf.reduce_min(x, 2),
    "RELU": lambda x, y: tf.nn.relu(x),
    "RELU6": lambda x, y: tf.nn.relu6(tf.exp(x)),
    "RELU_0_TO_1": lambda x, y: tf.minimum(tf.maximum(x, 0.0), 1.0),
    "RELU_N1_TO_1": lambda x, y: tf.clip_by_value(x, -1.0, 1.0),
    "RESHAPE": lambda x, y: tf.reshape(x, (4, 24)),
    "RESIZE_BILINEAR": lambda x, y: tf.image.resize(x, (8, 9)),
    "RESIZE_NEAREST_NEIGHBOR": lambda x, y: tf.image.resize(x, (8, 12), "nearest"),
    "REVERSE_V2": lambda x, y: tf.reverse(x, [2]),
    "RSQRT": lambda x, y: tf.math.rsqrt(make_positive(x)),
    "SELECT": lambda x, y: tf.raw_ops.Select(condition=CONDITION, x=x, y=y),
    "SELECT_V2": lambda x, y: tf.where(CONDITION[..., :1], x, y[..., :1, :]),
    "SLICE": lambda x, y: tf.slice(x, (0, 1, 2, 0), (1, 2, 3, 4)),
    "SOFTMAX": lambda x, y: tf.nn.softmax(x),
    "SPACE_TO_DEPTH": lambda x, y: tf.nn.space_to_depth(x, 2),
    "SPLIT": lambda x, y: tf.subtract(*tf.split(x, 2, 2)),
    "SPLIT_V": lambda x, y: tf.concat(tf.split(x, [1, 5], 2)[::-1], 2),
    "SQRT": lambda x, y: tf.sqrt(make_positive(x)),
    "SQUARE": lambda x, y: tf.square(x),
    "SQUARED_DIFFERENCE": lambda x, y: tf.math.squared_difference(x, y),
    "STRIDED_SLICE": lambda x, y: x[:, :, ::2],
    "SUB": lambda x, y: x - y,
    "SUM": lambda x, y: tf.reduce_sum(x, 2),
    "TANH": lambda x, y: tf.tanh(x),
    "TILE": lambda x, y: tf.tile(x, (1, 1, 2, 1)),
    "TOPK_V2": lambda x, y: tf.math.top_k(x, 2)[0],
    "TRANSPOSE": lambda x, y: tf.transpose(x, (0, 2, 1, 3)),
    "TRANSPOSE_CONV": lambda x, y: tf.nn.conv2d_transpose(
        x, make_exact_kernel(1, 3, 5, 4), (1, 4, 12, 5), (1, 2)
    ),
    "UNPACK": lambda x, y: tf.subtract(*tf.unstack(x, axis=1)[:2]),
}
# The converter emits RESHAPE for these ops when shapes are static.
NEVER_CONVERTED = {"EXPAND_DIMS", "SQUEEZE"}
# A few quantization steps of the output: the inputs are also quantized, and some kernels use lookup tables.
ERROR_BOUNDS = {"int8": 0.025, "int16": 0.001}
CASES = [
    (op_type, dtype)
    for op_type in OPS
    for dtype in ERROR_BOUNDS
    if dtype == "int8" or op_type not in INT8_ONLY_OPS
]


@pytest.mark.parametrize("op_type", sorted(INT8_ONLY_OPS))
def test_op_without_int16_kernel_raises_export_error(op_type):
    with pytest.raises(ExportError, match=f"no int16 kernel: {op_type}"):
        quantize_op(op_type, "int16", LITERT)


def test_every_quantizable_op_has_a_test_case():
    quantized = SAME_SCALE_OPS | INDEPENDENT_SCALE_OPS | set(FIXED_OUTPUT_QUANTIZATION) | set(WEIGHTED_OPS)
    assert quantized - NEVER_CONVERTED <= set(OPS)


@functools.cache
def convert_float_op(op_type):
    """Return a float model of the op, its test inputs, and TensorFlow's outputs for them."""
    function = tf.function(OPS[op_type], autograph=False).get_concrete_function(*[tf.TensorSpec(SHAPE)] * 2)
    graph = flatbuffer.parse_module(
        tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    ).main
    if op_type == "RELU_0_TO_1":  # The converter emits this op only within other functions.
        graph = replace(graph, ops=(Op(op_type, graph.inputs[:1], graph.outputs),))
    assert op_type in {op.op_type for op in graph.ops}
    # Arithmetic on a raw input stays in float, so each input first passes through a no-op MAXIMUM.
    inputs = tuple(Tensor(SHAPE) for _ in graph.inputs)
    identity_ops = [
        Op("MAXIMUM", (x, make_constant(np.array([-2.0]))), (op_input,))
        for x, op_input in zip(inputs, graph.inputs, strict=True)
    ]
    graph = Graph(inputs, graph.outputs, (*identity_ops, *graph.ops))
    # Values lie near a grid, so that ARG_MAX and TOPK_V2 have no near ties.
    data = np.random.default_rng(0).permuted(np.tile([-2, -0.7, 0.4, 1.7], (40, 2, *SHAPE[:-1], 1)), axis=-1)
    data = np.float32(data + 0.3 * np.random.default_rng(1).random(data.shape))
    model = make_stateless_model(graph)
    return model, data, np.array([function(*map(tf.constant, pair)) for pair in data])


def quantize_op(op_type, dtype, target):
    model, data, _ = convert_float_op(op_type)
    model = model.apply_passes(
        *target.passes,
        *target.passes_by_mode.get(dtype, ()),
        functools.partial(legalize_integer_ops, dtype=dtype),
    )
    recorder = TensorRecorder(model)
    tensors = list_activations(model.graph)
    batches = recorder.read_tensors(
        tensors, (call for pair in data for call in recorder.run_calls(list(pair)))
    )
    quantized = to_integers(model, compute_stats(tensors, batches, []), dtype, target.baseline_sharing)
    return quantized.apply_passes(*target.final_passes).graph


def assert_matches_float_op(op_type, dtype, graph, invoke_graph):
    _, data, expected = convert_float_op(op_type)
    outputs = [
        invoke_graph([tensor.quantize_values(x) for tensor, x in zip(graph.inputs, pair, strict=True)])[0]
        for pair in data
    ]
    bound = ERROR_BOUNDS[dtype]
    if op_type == "RESIZE_BILINEAR":  # Its interpolation weights have 10 bits.
        bound = max(bound, 0.003)
    actual = graph.outputs[0].dequantize_values(np.array(outputs))
    assert np.abs(actual - expected).max() <= bound * np.ptp(np.append(expected, 0))


@pytest.mark.parametrize(("op_type", "dtype"), CASES)
def test_quantized_op_matches_float_on_litert(op_type, dtype):
    graph = quantize_op(op_type, dtype, LITERT)
    assert all(x.dtype == dtype for x in graph.inputs)
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        interpreter = create_interpreter(graph, resolver=resolver)
        assert_matches_float_op(op_type, dtype, graph, functools.partial(invoke_interpreter, interpreter))


@needs_micro
@pytest.mark.parametrize(("op_type", "dtype"), CASES)
def test_quantized_op_matches_float_on_micro_or_is_rejected(op_type, dtype):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    graph = quantize_op(op_type, dtype, MICRO)
    content = flatbuffer.serialize_module(Module(graph))

    def invoke_graph(arrays):
        interpreter = Interpreter.from_bytes(content, arena_size=10**5)
        for i, x in enumerate(arrays):
            interpreter.set_input(x, i)
        interpreter.invoke()
        return [interpreter.get_output(0).copy()]

    if any(map(MICRO.find_unsupported_op, graph.ops)):
        with pytest.raises(ExportError, match="TFLite Micro cannot run"):
            MICRO.validate_graph(graph)
    else:
        assert_matches_float_op(op_type, dtype, graph, invoke_graph)
