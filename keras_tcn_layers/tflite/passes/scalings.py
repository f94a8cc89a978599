"""Passes that move input and output scalings into the graph without losing precision on large offsets."""

from dataclasses import replace

import numpy as np

from keras_tcn_layers.graph.affine import FUSION_BARRIER, IDENTITY, MAX_FOLDED_OFFSET, Affine
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor, make_constant
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

# In float32, `value * scale + offset` has an error of up to 1.5 * 2**-23 * offset. At this limit on the
# offset, in quantization steps, the error is 3/8 of a step.
_MAX_HOST_OFFSET_STEPS = 2**21
# The resolution required of a float input: that of a normalized input in int16.
_FLOAT_INPUT_STEP = 2**-12


def inline_scalings(model: StatelessModel) -> StatelessModel:
    """Move all input and output scalings of `model` from the host into its graph.

    The new ops have `needs_float` set, because an integer input or output has one scale for all channels.

    Args:
        model: A float model.

    Returns:
        An equivalent model whose scalings are all the identity.
    """
    for index in range(len(model.input_scalings)):
        model = inline_input_scaling(model, index)
    outputs = list(model.graph.outputs)
    scaling_ops = []
    for index, scaling in enumerate(model.output_scalings):
        if not scaling.is_identity:
            unscaled_output = outputs[index]
            outputs[index] = Tensor(unscaled_output.shape)
            steps = [("MUL", scaling.scale), ("ADD", scaling.offset)]
            scaling_ops += _build_arithmetic_ops(unscaled_output, steps, outputs[index])
    return replace(
        model,
        graph=replace(model.graph, outputs=tuple(outputs), ops=(*model.graph.ops, *scaling_ops)),
        output_scalings=(IDENTITY,) * len(model.output_scalings),
    )


def inline_input_scaling(model: StatelessModel, index: int) -> StatelessModel:
    """Return `model` with the scaling of input `index` moved from its host into float ops."""
    scaling = model.input_scalings[index]
    if scaling.is_identity:
        return model
    inputs = list(model.graph.inputs)
    scaled_input = inputs[index]
    inputs[index] = Tensor(scaled_input.shape)
    scalings = list(model.input_scalings)
    scalings[index] = IDENTITY
    scaling_ops = _build_arithmetic_ops(inputs[index], _list_input_steps(scaling), scaled_input)
    graph = replace(model.graph, inputs=tuple(inputs), ops=(*scaling_ops, *model.graph.ops))
    return replace(model, graph=graph, input_scalings=tuple(scalings))


def is_precise_on_host(scaling: Affine, quantization: Quantization | None) -> bool:
    """Return whether a host can apply `scaling` in float32 to within half a step of `quantization`."""
    step = quantization.scale if quantization else _FLOAT_INPUT_STEP
    return bool(np.abs(scaling.offset).max() / step <= _MAX_HOST_OFFSET_STEPS)


def remove_fusion_barriers(graph: Graph) -> Graph:
    """Return `graph` without the ops that kept the converter from folding a large offset."""
    sources: dict[Tensor, Tensor] = {}

    def rewrite_op(op: Op) -> list[Op] | None:
        inputs = tuple(sources.get(x, x) for x in op.inputs)
        if op.op_type == "MAXIMUM" and inputs[1].is_constant and (inputs[1].array == FUSION_BARRIER).all():
            sources[op.output] = inputs[0]
            return []
        return None if inputs == op.inputs else [replace(op, inputs=inputs)]

    graph = graph.rewrite_ops(rewrite_op)
    return replace(graph, outputs=tuple(sources.get(y, y) for y in graph.outputs))


def _list_input_steps(scaling: Affine) -> list[tuple[str, np.ndarray]]:
    """Return the op types and constant operands that apply `scaling` most precisely."""
    if not scaling.scale.all():
        return [("MUL", scaling.scale), ("ADD", scaling.offset)]
    # Subtracting the mean first is exact, however large it is.
    center = -scaling.offset / scaling.scale
    if np.abs(scaling.offset).max() <= MAX_FOLDED_OFFSET:
        return [("ADD", -center), ("MUL", scaling.scale)]
    # Float32 may not represent a large center. The remainder is added after scaling, unless it is negligible.
    float32_center = center.astype("float32")
    remainder = ((float32_center - center) * scaling.scale).round(6)
    return [("ADD", -float32_center), ("MUL", scaling.scale), ("ADD", remainder)]


def _build_arithmetic_ops(x: Tensor, steps: list[tuple[str, np.ndarray]], output: Tensor) -> list[Op]:
    """Return float ops that apply `steps` to `x` and write `output`, skipping identity steps."""
    identity_operands = {"ADD": 0, "MUL": 1}
    steps = [
        (op_type, operand) for op_type, operand in steps if (operand != identity_operands[op_type]).any()
    ]
    ops = []
    for step_number, (op_type, operand) in enumerate(steps, 1):
        y = output if step_number == len(steps) else Tensor(x.shape)
        ops.append(Op(op_type, (x, make_constant(operand)), (y,), needs_float=True))
        x = y
    return ops
