"""Properties of each op type: category, quantization constraints, operand layout and cost."""

import math
from dataclasses import dataclass

from keras_tcn_layers.tflite.ir.graph import ABSENT, Graph, Op, Quantization, Tensor

# The cost, in multiply-accumulates, of copying one value from the interpreter into calibration statistics.
_MACS_PER_ACTIVATION = 32


def parse_op_types(names: str) -> frozenset[str]:
    """Return the op types in `names`, a whitespace-separated list."""
    return frozenset(names.split())


# Ops that copy or select values without arithmetic.
DATA_MOVEMENT_OPS = parse_op_types("""
    BROADCAST_TO CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD PACK PAD PADV2 RESHAPE
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE
    STRIDED_SLICE TILE TRANSPOSE UNPACK
""")
ARITHMETIC_OPS = parse_op_types("ADD DIV MUL SELECT SELECT_V2 SUB")
COMPARISON_OPS = parse_op_types("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")

# Ops whose integer kernels require the same quantization for all inputs and outputs.
SAME_SCALE_OPS = DATA_MOVEMENT_OPS | parse_op_types("""
    ARG_MAX ARG_MIN AVERAGE_POOL_2D MAX_POOL_2D MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR TOPK_V2
""")
# Ops whose integer kernels rescale, so that each tensor can have a different quantization.
INDEPENDENT_SCALE_OPS = parse_op_types("""
    ABS ADD BATCH_MATMUL ELU EXP GELU HARD_SWISH LEAKY_RELU LOG MEAN MUL PRELU RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RSQRT SQRT SQUARED_DIFFERENCE SUB SUM
""")
# Ops that have an int8 kernel but no int16 kernel.
INT8_ONLY_OPS = parse_op_types(
    "ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX SPACE_TO_DEPTH"
)
_UNIT_RANGE = {"int8": Quantization.from_scales(1 / 256, -128), "int16": Quantization.from_scales(1 / 32768)}
_SIGNED_UNIT_RANGE = {"int8": Quantization.from_scales(1 / 128), "int16": Quantization.from_scales(1 / 32768)}
# The output quantization that the kernel requires, by op type and dtype.
FIXED_OUTPUT_QUANTIZATION = {
    "LOGISTIC": _UNIT_RANGE,
    "SOFTMAX": _UNIT_RANGE,
    "TANH": _SIGNED_UNIT_RANGE,
    "L2_NORMALIZATION": _SIGNED_UNIT_RANGE,
    "LOG_SOFTMAX": {"int8": Quantization.from_scales(1 / 16, 127)},
}


@dataclass(frozen=True)
class _OperandIndices:
    """The input indices of an op's data and bias, and the kernel axis that enumerates its filters."""

    data: int
    bias: int
    filter_axis: int


KERNEL_INDEX = 1
WEIGHTED_OPS = {
    "CONV_2D": _OperandIndices(data=0, bias=2, filter_axis=0),
    "FULLY_CONNECTED": _OperandIndices(data=0, bias=2, filter_axis=0),
    "DEPTHWISE_CONV_2D": _OperandIndices(data=0, bias=2, filter_axis=3),
    "TRANSPOSE_CONV": _OperandIndices(data=2, bias=3, filter_axis=0),
}


@dataclass(frozen=True)
class WeightedOperands:
    """The operands of a convolution or FULLY_CONNECTED op with constant weights.

    Attributes:
        data: The input activation.
        kernel: The constant kernel.
        bias: The constant bias, or `ABSENT`.
        indices: The input indices of `data` and `bias`, and the filter axis of `kernel`.
    """

    data: Tensor
    kernel: Tensor
    bias: Tensor
    indices: _OperandIndices

    @property
    def filter_count(self) -> int:
        """The number of output channels."""
        return self.kernel.shape[self.indices.filter_axis]


def get_weighted_operands(op: Op) -> WeightedOperands | None:
    """Return the operands of `op`, or None unless it has a constant kernel and no variable bias."""
    indices = WEIGHTED_OPS.get(op.op_type)
    if indices is None:
        return None
    kernel = op.inputs[KERNEL_INDEX]
    bias = (*op.inputs, ABSENT)[indices.bias]
    if not kernel.is_constant or not (bias is ABSENT or bias.is_constant):
        return None
    return WeightedOperands(op.inputs[indices.data], kernel, bias, indices)


def has_integer_form(op: Op, dtype: str) -> bool:
    """Return whether `op` has a kernel for activations of `dtype`, which is int8 or int16."""
    if dtype == "int16" and op.op_type in INT8_ONLY_OPS:
        return False
    return (
        op.op_type in SAME_SCALE_OPS
        or op.op_type in INDEPENDENT_SCALE_OPS
        or op.op_type in FIXED_OUTPUT_QUANTIZATION
        or bool(get_weighted_operands(op))
    )


def count_op_macs(op: Op) -> int:
    """Return the multiply-accumulates of `op` if it is a matmul or a forward convolution, else 0."""
    if op.op_type == "BATCH_MATMUL":
        return op.output.size * op.inputs[0].shape[-2 if op.options["adj_x"] else -1]
    if op.op_type == "DEPTHWISE_CONV_2D":
        return op.output.size * math.prod(op.inputs[KERNEL_INDEX].shape[1:3])
    if op.op_type in ("CONV_2D", "FULLY_CONNECTED"):
        return op.output.size * math.prod(op.inputs[KERNEL_INDEX].shape[1:])
    return 0


def count_graph_macs(graph: Graph) -> int:
    """Return the multiply-accumulates of one invocation of `graph`, counting each loop body once."""
    return sum(map(count_op_macs, graph.iter_all_ops()))


def estimate_calibration_cost(graph: Graph) -> int:
    """Return the cost of one calibration call of `graph`, in multiply-accumulates."""
    activation_size = sum(y.size for op in graph.iter_all_ops() for y in op.outputs)
    return count_graph_macs(graph) + _MACS_PER_ACTIVATION * activation_size
