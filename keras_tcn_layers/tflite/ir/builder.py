"""A builder for the ops that graph passes insert."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from keras_tcn_layers.tflite.ir.graph import Op, Option, Tensor, make_constant

# CONCATENATION accepts 10 inputs on TFLite Micro, 5 on XNNPACK, and 4 on older XNNPACK releases.
MAX_CONCATENATION_INPUTS = 4


def make_int32_constant(values: Iterable[int] | np.ndarray) -> Tensor:
    """Return an int32 constant that contains `values`."""
    return make_constant(np.array(values, "int32"))


class OpBuilder:
    """Accumulates ops in execution order.

    Each `add_*` method writes to the `output` tensor that it receives, and returns that tensor.
    `slice_axis` and `concatenate_tensors` create their output, and add no op if none is needed.

    Attributes:
        ops: The ops added so far.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add_op(self, op_type: str, inputs: Sequence[Tensor], output: Tensor, **options: Option) -> Tensor:
        """Append an `op_type` op with `inputs`, `output` and `options`, and return `output`."""
        self.ops.append(Op(op_type, tuple(inputs), (output,), options))
        return output

    def add_slice(self, x: Tensor, start: int, axis: int, output: Tensor) -> Tensor:
        """Append a SLICE of `x` with the shape of `output`, from `start` on `axis` and 0 on other axes."""
        begin = [0] * len(x.shape)
        begin[axis] = start
        inputs = [x, make_int32_constant(begin), make_int32_constant(output.shape)]
        return self.add_op("SLICE", inputs, output)

    def slice_axis(self, x: Tensor, start: int, length: int, axis: int) -> Tensor:
        """Return `length` entries of `x` from `start` on `axis`, or `x` itself if that is the full axis."""
        if length == x.shape[axis]:
            return x
        return self.add_slice(x, start, axis, x.with_size(length, axis))

    def add_reshape(self, x: Tensor, output: Tensor) -> Tensor:
        """Append a RESHAPE of `x` to the shape of `output`."""
        return self.add_op("RESHAPE", [x, make_int32_constant(output.shape)], output)

    def add_pad(self, x: Tensor, output: Tensor, leading_padding: Sequence[int] | None = None) -> Tensor:
        """Append a PAD that extends `x` with zeros to the shape of `output`.

        Args:
            x: The tensor to pad.
            output: The padded tensor.
            leading_padding: The number of zeros before `x` on each axis. The remainder follows `x`.

        Returns:
            `output`.
        """
        leading = np.zeros(len(x.shape), int) if leading_padding is None else np.array(leading_padding)
        trailing = np.subtract(output.shape, x.shape) - leading
        return self.add_op("PAD", [x, make_int32_constant(np.stack([leading, trailing], 1))], output)

    def add_concatenation(
        self, inputs: Sequence[Tensor], axis: int, output: Tensor, activation: str = "NONE"
    ) -> Tensor:
        """Append a tree of CONCATENATION ops, each with at most `MAX_CONCATENATION_INPUTS` inputs.

        Args:
            inputs: The tensors to concatenate.
            axis: The concatenation axis.
            output: The concatenated tensor.
            activation: The activation to fuse into the last op.

        Returns:
            `output`.
        """
        while len(inputs) > MAX_CONCATENATION_INPUTS:
            groups = itertools.batched(inputs, MAX_CONCATENATION_INPUTS, strict=False)
            inputs = [self.concatenate_tensors(group, axis) for group in groups]
        return self.add_op("CONCATENATION", inputs, output, axis=axis, activation=activation)

    def concatenate_tensors(self, inputs: Sequence[Tensor], axis: int) -> Tensor:
        """Return `inputs` concatenated on `axis`, or the input itself if there is only one."""
        if len(inputs) == 1:
            return inputs[0]
        total_size = sum(x.shape[axis] for x in inputs)
        return self.add_concatenation(inputs, axis, inputs[0].with_size(total_size, axis))
