"""Application of a `QuantSpec`: replacing float ops and tensors with integer ones."""

from dataclasses import replace

from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor
from keras_tcn_layers.tflite.ir.op_traits import (
    FIXED_OUTPUT_QUANTIZATION,
    KERNEL_INDEX,
    WeightedOperands,
    get_weighted_operands,
)
from keras_tcn_layers.tflite.quantization import bias, weights
from keras_tcn_layers.tflite.quantization.calibration import Stats
from keras_tcn_layers.tflite.spec.quantization import QuantSpec
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

# The minimum op versions for each dtype, which let an older runtime reject an unsupported model.
_MIN_OP_VERSIONS = {
    "int8": {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 5, "ADD": 2},
    "int16": {"CONV_2D": 4, "DEPTHWISE_CONV_2D": 5, "FULLY_CONNECTED": 7, "ADD": 4},
}
_PER_CHANNEL_FULLY_CONNECTED_VERSION = 12


def apply_quantization(model: StatelessModel, spec: QuantSpec, stats: Stats) -> StatelessModel:
    """Build the integer graph that `spec` describes.

    Args:
        model: A float model.
        spec: The precision of each op, and the quantization of each tensor and kernel.
        stats: The calibration statistics, whose means are used for bias correction.

    Returns:
        The quantized model, with QUANTIZE and DEQUANTIZE ops between its float and integer ops.
    """
    rewriter = _Rewriter(spec, stats)
    inputs = tuple(map(rewriter.convert_input, model.graph.inputs))
    for op in model.graph.ops:
        if op in spec.precision.float_ops:
            rewriter.add_float_op(op)
        else:
            rewriter.add_integer_op(op)
    outputs = [rewriter.get_produced_tensor(y) for y in model.outputs]
    for state in model.state_tensors:
        if state.state_input in spec.precision.float_inputs:
            outputs.append(rewriter.as_float(state.state_output))
        else:
            outputs.append(rewriter.as_integer(state.state_output))
    return replace(model, graph=Graph(inputs, tuple(outputs), tuple(rewriter.ops)), mode=spec.dtype)


class _Rewriter:
    """Accumulates the new graph's ops, converting between float and integer tensors on first use."""

    def __init__(self, spec: QuantSpec, stats: Stats) -> None:
        self._spec = spec
        self._stats = stats
        self.ops: list[Op] = []
        self._integer_tensors: dict[Tensor, Tensor] = {}
        self._produced_as_integers: set[Tensor] = set()
        self._dequantized: set[Tensor] = set()
        self._kernel_cache: dict[tuple[Tensor, Quantization], Tensor] = {}

    def convert_input(self, x: Tensor) -> Tensor:
        """Return the new graph's input for the float graph's input `x`."""
        return x if x in self._spec.precision.float_inputs else self._define_integer_tensor(x)

    def add_float_op(self, op: Op) -> None:
        """Append `op` unchanged, after dequantizing its inputs where needed."""
        for x in op.inputs:
            self.as_float(x)
        self.ops.append(op)

    def add_integer_op(self, op: Op) -> None:
        """Append the integer version of `op`, after quantizing its inputs where needed."""
        if operands := get_weighted_operands(op):
            new_op = self._quantize_operands(op, operands)
        else:
            new_op = replace(op, inputs=tuple(map(self.as_integer, op.inputs)))
        new_op = replace(
            new_op, outputs=tuple(map(self._define_integer_tensor, op.outputs)), version=self._get_version(op)
        )
        if op.op_type in ("ADD", "SUB"):
            new_op = new_op.with_options(pot_scale_int16=False)
        fixed_quantization = FIXED_OUTPUT_QUANTIZATION.get(op.op_type, {}).get(self._spec.dtype)
        if fixed_quantization and new_op.output.quantization != fixed_quantization:
            # The output shares a scale with a tensor of wider range, so it must be requantized.
            fixed_output = replace(new_op.output, quantization=fixed_quantization)
            self.ops.append(replace(new_op, outputs=(fixed_output,)))
            self.ops.append(Op("QUANTIZE", (fixed_output,), new_op.outputs, layer=op.layer))
        else:
            self.ops.append(new_op)

    def get_produced_tensor(self, x: Tensor) -> Tensor:
        """Return the version of `x`, float or integer, that its producer writes."""
        return self._integer_tensors[x] if x in self._produced_as_integers else x

    def as_float(self, x: Tensor) -> Tensor:
        """Return `x`, and add a DEQUANTIZE op on first use if it is produced as an integer tensor."""
        if x in self._produced_as_integers and x not in self._dequantized:
            self._dequantized.add(x)
            self.ops.append(Op("DEQUANTIZE", (self._integer_tensors[x],), (x,)))
        return x

    def as_integer(self, x: Tensor) -> Tensor:
        """Return the integer version of `x`, adding a QUANTIZE op on first use if it is produced in float."""
        if not x.is_float:
            return x
        if x not in self._integer_tensors:
            integer_tensor = self._create_integer_tensor(x)
            if x.is_constant:
                return replace(integer_tensor, value=integer_tensor.quantize_values(x.array))
            self._integer_tensors[x] = integer_tensor
            self.ops.append(Op("QUANTIZE", (x,), (integer_tensor,)))
        return self._integer_tensors[x]

    def _create_integer_tensor(self, x: Tensor) -> Tensor:
        return Tensor(x.shape, self._spec.dtype, self._spec.activations[x], name=x.name)

    def _define_integer_tensor(self, x: Tensor) -> Tensor:
        """Return the integer version of `x`, and record that an integer op or the caller writes it."""
        if not x.is_float:
            return x
        self._produced_as_integers.add(x)
        self._integer_tensors[x] = self._create_integer_tensor(x)
        return self._integer_tensors[x]

    def _quantize_operands(self, op: Op, operands: WeightedOperands) -> Op:
        data = self.as_integer(operands.data)
        cache_key = operands.kernel, self._spec.kernels[op]
        if cache_key not in self._kernel_cache:
            self._kernel_cache[cache_key] = weights.quantize_kernel(
                operands.kernel.array, self._spec.kernels[op]
            )
        kernel = self._kernel_cache[cache_key]
        if op.op_type == "TRANSPOSE_CONV" or operands.data.is_constant:
            float_bias = bias.get_float_bias(operands)
        else:
            float_bias = bias.compute_corrected_bias(operands, kernel, self._stats[operands.data].mean)
        op = op.with_input(operands.indices.data, data).with_input(KERNEL_INDEX, kernel)
        return op.with_input(operands.indices.bias, bias.quantize_bias(float_bias, data, kernel))

    def _get_version(self, op: Op) -> int:
        dtype = self._spec.dtype
        if op.op_type == "FULLY_CONNECTED" and dtype == "int8" and len(self._spec.kernels[op].scales) > 1:
            return _PER_CHANNEL_FULLY_CONNECTED_VERSION
        return max(op.version, _MIN_OP_VERSIONS[dtype].get(op.op_type, 1))
