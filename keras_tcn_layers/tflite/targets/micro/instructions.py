"""An estimate of the instructions per invocation on a Cortex-M4 with an FPU and CMSIS-NN.

The coefficients are fitted to per-op instruction counts from an emulator.
"""

import math
from typing import NamedTuple

import numpy as np

from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.tflite.ir.graph import Graph, Op
from keras_tcn_layers.tflite.ir.op_traits import count_op_macs
from keras_tcn_layers.tflite.spec.metadata import Metadata


class _MatmulCost(NamedTuple):
    """The instruction counts of a matmul or convolution.

    CMSIS-NN computes output rows in pairs. `per_unpaired_mac` is the extra cost of a remaining odd row.
    """

    fixed: float
    per_output: float
    per_mac: float
    per_unpaired_mac: float = 0


class _CopyCost(NamedTuple):
    """The instruction counts of a data movement op."""

    fixed: float
    per_byte: float
    per_row: float = 0
    per_value: float = 0


class _ElementwiseCost(NamedTuple):
    """The fixed instruction count of an op, and its count per element in each dtype."""

    fixed: float
    int8: float
    int16: float
    float32: float


_MATMUL_COSTS = {
    "CONV_2D": {
        "float32": _MatmulCost(0, 108, 7.4),
        "int8": _MatmulCost(1500, 48, 1.75, 1.3),
        "int16": _MatmulCost(0, 66, 1.85, 3.4),
    },
    "DEPTHWISE_CONV_2D": {
        "float32": _MatmulCost(610, 80, 21),
        "int8": _MatmulCost(700, 50, 8),
        "int16": _MatmulCost(650, 140, 12),
    },
    "FULLY_CONNECTED": {
        "float32": _MatmulCost(390, 22, 5),
        "int8": _MatmulCost(560, 46, 1.9),
        "int16": _MatmulCost(340, 58, 2.4),
    },
}
_COPY_COSTS = {
    **dict.fromkeys(("ASSIGN_VARIABLE", "READ_VARIABLE", "RESHAPE"), _CopyCost(180, 0.53)),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _CopyCost(350, 8)),
    "CALL_ONCE": _CopyCost(50, 0),
    "CONCATENATION": _CopyCost(470, 0.54),
    "GATHER": _CopyCost(330, 0.47, 27),
    "PAD": _CopyCost(500, 0.53),
    "SLICE": _CopyCost(470, 0, per_row=8, per_value=4),
    "VAR_HANDLE": _CopyCost(70, 0),
}
_ELEMENTWISE_COSTS = {
    **dict.fromkeys(("ADD", "SUB"), _ElementwiseCost(680, 81, 81, 14)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _ElementwiseCost(450, 8.5, 9, 9)),
    **dict.fromkeys(("ABS", "CAST"), _ElementwiseCost(130, 60, 60, 6)),
    "DEQUANTIZE": _ElementwiseCost(180, 100, 100, 100),
    "QUANTIZE": _ElementwiseCost(180, 45, 43, 20),
    "LOGISTIC": _ElementwiseCost(150, 355, 23, 70),
    "MEAN": _ElementwiseCost(700, 95, 95, 95),
    "MUL": _ElementwiseCost(720, 36, 32, 15),
    "REDUCE_MAX": _ElementwiseCost(700, 96, 96, 96),
    "RSQRT": _ElementwiseCost(300, 400, 150, 20),
    "SOFTMAX": _ElementwiseCost(300, 515, 45, 80),
    "SQUARED_DIFFERENCE": _ElementwiseCost(600, 100, 100, 20),
    "TANH": _ElementwiseCost(200, 365, 27, 85),
}
# Broadcasting falls back to the reference kernels.
_BROADCAST_COSTS = {
    **dict.fromkeys(("ADD", "SUB"), _ElementwiseCost(950, 105, 100, 30)),
    "MUL": _ElementwiseCost(950, 50, 45, 30),
}
_DEFAULT_COST = _ElementwiseCost(500, 60, 60, 30)
_PER_TAP = 80
_PER_CONCATENATED_BLOCK = 38
_PER_AVERAGE = 19
_FLOAT_PADDING_PER_BYTE = 9
# The interpreter's dispatch loop.
_PER_OP = 25
# The generated C host: input and output conversion, ring buffers, audio front end and trigger.
_PER_IO_VALUE = 30
_PER_RING = 140
_PER_RING_ROW = 5
_PER_RING_BYTE = 0.45
_PER_FFT_POINT = 20
_PER_FFT_POINT_AND_STAGE = 2.6
_PER_MEL_BAND = 71
_PER_AUDIO_SAMPLE = 5
_PER_SCORE = 35
_PER_AVERAGED_SCORE = 6


def estimate_instructions(graph: Graph, metadata: Metadata) -> int:
    """Estimate the instructions of one invocation, including the generated C host.

    Args:
        graph: The model's main graph.
        metadata: The model's metadata, which describes the host's work.

    Returns:
        The instruction count, rounded to two significant digits.
    """
    total = sum(_PER_OP + _estimate_op_cost(op) for op in graph.ops)
    io_entries = metadata["inputs"] + metadata["outputs"]
    total += _PER_IO_VALUE * sum(math.prod(entry["shape"]) for entry in io_entries)
    for state in metadata["state"]:
        row_cost = _PER_RING_ROW + _PER_RING_BYTE * state["width"] * np.dtype(state["dtype"]).itemsize
        for ring in state["rings"]:
            total += metadata["batch_size"] * (_PER_RING + row_cost * (len(ring["offsets"]) + ring["rows"]))
    if "front_end" in metadata:
        frame_count = metadata["inputs"][0]["shape"][1]
        total += frame_count * _estimate_frame_cost(LogMelSpec(**metadata["front_end"]))
    if "trigger" in metadata:
        score_count = math.prod(metadata["outputs"][0]["shape"])
        # The trigger averages only the classes near their threshold. The estimate assumes one.
        total += _PER_SCORE * score_count + _PER_AVERAGED_SCORE * metadata["trigger"]["average"]
    return int(float(f"{total:.2g}"))


def _estimate_frame_cost(front_end: LogMelSpec) -> float:
    fft_length = front_end.fft_length
    fft_cost = fft_length * (_PER_FFT_POINT + _PER_FFT_POINT_AND_STAGE * math.log2(fft_length / 2))
    return fft_cost + _PER_MEL_BAND * front_end.bands + _PER_AUDIO_SAMPLE * front_end.frame_step


def _estimate_op_cost(op: Op) -> float:
    if op.op_type in _COPY_COSTS:
        return _estimate_copy_cost(op, _COPY_COSTS[op.op_type])
    if not op.outputs:
        return _DEFAULT_COST.fixed
    if count_op_macs(op):
        return _estimate_matmul_cost(op)
    cost = _ELEMENTWISE_COSTS.get(op.op_type, _DEFAULT_COST)
    if op.op_type in _BROADCAST_COSTS and op.inputs[0].size != op.inputs[1].size:
        cost = _BROADCAST_COSTS[op.op_type]
    y = op.outputs[0]
    total = cost.fixed + getattr(cost, y.dtype, cost.float32) * max(y.size, op.inputs[0].size)
    return total + _PER_AVERAGE * y.size if op.op_type == "AVERAGE_POOL_2D" else total


def _estimate_copy_cost(op: Op, cost: _CopyCost) -> float:
    total = cost.fixed
    for y in op.outputs or op.inputs[-1:]:
        per_byte = _FLOAT_PADDING_PER_BYTE if op.op_type == "PAD" and y.is_float else cost.per_byte
        total += per_byte * y.nbytes + cost.per_row * math.prod(y.shape[:-1]) + cost.per_value * y.size
    if op.op_type == "CONCATENATION":
        block_count = len(op.inputs) * math.prod(op.output.shape[: op.get_int_option("axis")])
        total += _PER_CONCATENATED_BLOCK * block_count
    return total


def _estimate_matmul_cost(op: Op) -> float:
    y = op.output
    mac_count = count_op_macs(op)
    cost = _MATMUL_COSTS.get(op.op_type, _MATMUL_COSTS["CONV_2D"])[y.dtype]
    row_count = y.size // y.shape[-1]
    total = cost.fixed + cost.per_output * y.size + cost.per_mac * mac_count
    if row_count % 2:
        total += cost.per_unpaired_mac * mac_count / row_count
    if op.op_type == "CONV_2D" and y.dtype == "int8":
        total += _PER_TAP * row_count * math.prod(op.inputs[1].shape[1:3])
    return total
