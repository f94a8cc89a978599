"""The ops and dtypes that TFLite Micro, and each library that packages it, supports."""

from keras_tcn_layers.tflite.ir.graph import Graph, Module, Op
from keras_tcn_layers.tflite.ir.op_traits import parse_op_types

# The `Add...` methods of `MicroMutableOpResolver`.
_RESOLVER_OP_NAMES = """
    Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BroadcastArgs BroadcastTo CallOnce
    Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div DynamicUpdateSlice
    Elu EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd
    Greater GreaterEqual HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log LogSoftmax
    LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg NotEqual Pack
    Pad PadV2 Prelu Quantize ReadVariable ReduceAll ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear
    ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToDepth Split SplitV
    Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv
    UnidirectionalSequenceLSTM Unpack VarHandle While ZerosLike
"""
_RESOLVER_METHODS = {name.upper(): f"Add{name}" for name in _RESOLVER_OP_NAMES.split()}
# The `Register_...` functions for one dtype that every library declares. A library that is built without
# CMSIS-NN defines them as the generic kernel. Chirale's has none for int16 pooling.
_TYPED_KERNELS = parse_op_types("""
    ADD_INT8 ADD_INT16 AVERAGE_POOL_2D_INT8 CONV_2D_INT8 CONV_2D_INT16 DEPTHWISE_CONV_2D_INT8
    DEPTHWISE_CONV_2D_INT16 FULLY_CONNECTED_INT8 FULLY_CONNECTED_INT16 MAX_POOL_2D_INT8 MUL_INT8 SOFTMAX_INT8
    SOFTMAX_INT16
""")

# Ops that lack a quantized kernel in TFLite Micro but have one in LiteRT.
_FLOAT_ONLY_OPS = parse_op_types("COS EXP LOG NEG SIN SQRT SQUARE")
_OPS_WITHOUT_INT16 = parse_op_types("GATHER GATHER_ND MIRROR_PAD REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR")
_UNSUPPORTED_OPS_BY_DTYPE = {"int8": _FLOAT_ONLY_OPS, "int16": _FLOAT_ONLY_OPS | _OPS_WITHOUT_INT16}


def _append_qualifier(op_types: str, qualifier: str) -> frozenset[str]:
    return frozenset(f"{op_type} {qualifier}" for op_type in op_types.split())


# The ops above that each library lacks, according to its kernel sources. pico-tflmicro packages TFLite Micro
# of December 2024, Zephyr 4.1 that of February 2025, and the Arduino libraries that of 2023.
_NOT_IN_PICO = (
    parse_op_types("DYNAMIC_UPDATE_SLICE REDUCE_ALL REDUCE_MIN REVERSE_V2")
    | _append_qualifier("PACK RELU TRANSPOSE UNPACK", "in int16")
    | {"SUB in int32", "CAST to bool"}
)
_NOT_IN_ARDUINO = (
    _NOT_IN_PICO
    | parse_op_types("BATCH_MATMUL EMBEDDING_LOOKUP")
    | _append_qualifier("EXPAND_DIMS MAXIMUM MINIMUM RELU6 RSQRT SQUARED_DIFFERENCE", "in int16")
    | _append_qualifier("ADD DIV", "in int32")
    | _append_qualifier("CAST SLICE", "in bool")
)
_UNSUPPORTED_OPS_BY_LIBRARY = {
    "Google's Arduino library": _NOT_IN_ARDUINO,
    "Chirale's Arduino library": _NOT_IN_ARDUINO
    | _append_qualifier("AVERAGE_POOL_2D MAX_POOL_2D", "in int16"),
    "pico-tflmicro": _NOT_IN_PICO,
    "Zephyr 4.1": _NOT_IN_PICO,
}


def find_missing_library_ops(graph: Graph) -> dict[str, list[str]]:
    """Return the ops of `graph` that each library lacks, omitting the libraries that support all."""
    ops = list(graph.iter_all_ops())
    used_ops = {op.op_type for op in ops}
    used_ops |= {f"{op.op_type} in {op.inputs[0].dtype}" for op in ops if op.inputs}
    used_ops |= {f"CAST to {op.output.dtype}" for op in ops if op.op_type == "CAST"}
    return {
        library: sorted(missing_ops)
        for library, unsupported_ops in _UNSUPPORTED_OPS_BY_LIBRARY.items()
        if (missing_ops := used_ops & unsupported_ops)
    }


def get_resolver_method(op_type: str) -> str | None:
    """Return the `MicroMutableOpResolver` method that registers `op_type`, or None if there is none."""
    return _RESOLVER_METHODS.get(op_type.replace("_", ""))


def find_unsupported_op(op: Op) -> str | None:
    """Return a description of `op` if the reference or CMSIS-NN kernels cannot run it, else None."""
    if op.op_type == "REDUCE_ANY":
        return "REDUCE_ANY, which is required to compute a mask"
    if get_resolver_method(op.op_type) is None:
        return op.op_type
    dtype = op.inputs[0].dtype if op.inputs else ""
    return f"{op.op_type} in {dtype}" if op.op_type in _UNSUPPORTED_OPS_BY_DTYPE.get(dtype, ()) else None


def select_registrations(module: Module) -> dict[str, str | None]:
    """Select the kernel to register for each op type.

    A typed kernel handles one dtype, so the linker can discard the code for the other dtypes.

    Args:
        module: The complete model.

    Returns:
        For each op type, in sorted order, the name of its typed kernel, such as "ADD_INT8". The value is
        None if the op type requires the generic kernel.
    """
    kernel_names: dict[str, set[str]] = {op_type: set() for op_type in module.count_ops()}
    for graph in module.list_graphs():
        for op in graph.ops:
            kernel_names[op.op_type] |= {
                f"{op.op_type}_{x.dtype.upper()}" for x in op.inputs[:1] + op.outputs
            }
    return {
        op_type: min(names) if len(names) == 1 and names <= _TYPED_KERNELS else None
        for op_type, names in kernel_names.items()
    }


def format_resolver_calls(module: Module) -> list[str]:
    """Return the `MicroMutableOpResolver` calls, such as "AddPad()", that register the ops of `module`."""
    return [
        f"{get_resolver_method(op_type)}({f'tflite::Register_{kernel_name}()' if kernel_name else ''})"
        for op_type, kernel_name in select_registrations(module).items()
    ]
