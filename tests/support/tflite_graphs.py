"""Helpers that build small TFLite graphs directly, and run them in LiteRT."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_tcn_layers.graph.affine import IDENTITY
from keras_tcn_layers.tflite.ir.flatbuffer import serialize_module
from keras_tcn_layers.tflite.ir.graph import Graph, Module, make_constant
from keras_tcn_layers.tflite.spec.data_spec import InputSpec
from keras_tcn_layers.tflite.spec.signature import OutputSpec, Signature
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel


def build_graph(builder, inputs, outputs):
    return Graph(tuple(inputs), tuple(outputs), tuple(builder.ops))


def list_op_types(graph):
    return [op.op_type for op in graph.ops]


def make_random_constant(*shape, seed=0):
    return make_constant(np.random.default_rng(seed).normal(size=shape))


def add_convolution(builder, x, kernel, output, op_type="CONV_2D", **options):
    """Add a convolution with a random bias. By default it has stride 1 and no padding."""
    bias = make_random_constant(output.shape[-1], seed=1)
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1, **options}
    return builder.add_op(op_type, [x, kernel, bias], output, **options)


def make_stateless_model(graph, rings=()):
    """Wrap `graph`, whose last inputs and outputs are the state tensors of `rings`."""
    input_specs = tuple(
        InputSpec(
            name=f"input_{index}",
            shape=x.shape[1:],
            has_time_axis=False,
            dtype=np.dtype("float32"),
            is_integer=False,
            vocabulary_size=None,
            embedding_size=None,
            padding=None,
            scaling=IDENTITY,
        )
        for index, x in enumerate(graph.inputs[: len(graph.inputs) - len(rings)])
    )
    output_count = len(graph.outputs) - len(rings)
    signature = Signature(
        inputs=input_specs,
        outputs=tuple(OutputSpec(f"output_{index}", False, None) for index in range(output_count)),
        has_dict_inputs=False,
        batch_size=1,
        window=None,
        chunk=None,
        every=1,
        warmup=0,
        receptive_field=1,
        frame_step=1,
        sample_rate=None,
        output_structure="single" if output_count == 1 else "list",
        delay=0,
        span=1,
        front_end=None,
    )
    input_scalings = [IDENTITY] * len(input_specs)
    return StatelessModel(graph, signature, rings, input_scalings, [IDENTITY] * output_count, None, {})


def create_interpreter(graph, entry_points=None, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    content = serialize_module(Module(graph, entry_points or {}))
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def invoke_interpreter(interpreter, arrays):
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def run_graph(graph, arrays):
    """Return the outputs of `graph` for the inputs `arrays`, both as real values."""
    inputs = [x.quantize_values(array) for x, array in zip(graph.inputs, arrays, strict=True)]
    outputs = invoke_interpreter(create_interpreter(graph), inputs)
    return [y.dequantize_values(array) for y, array in zip(graph.outputs, outputs, strict=True)]


def assert_equivalent_graphs(actual_graph, expected_graph, atol=1e-5):
    rng = np.random.default_rng(2)
    arrays = [rng.normal(size=x.shape) for x in expected_graph.inputs]
    for actual, expected in zip(
        run_graph(actual_graph, arrays), run_graph(expected_graph, arrays), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)
