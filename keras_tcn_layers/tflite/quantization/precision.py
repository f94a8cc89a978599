"""Selection of the ops that stay in float in an integer model.

An op that requires unquantized values stays in float, as does every op between it and the raw input.
Set `Op.needs_float` to keep an additional op in float.

A tensor is *raw* if it is still in the input's units: a model input, or a tensor derived from model inputs
only by data movement, arithmetic with constants, or ops with `needs_float`.
"""

from collections import defaultdict

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.ir.graph import Op, Tensor, filter_float_tensors
from keras_tcn_layers.tflite.ir.op_traits import (
    ARITHMETIC_OPS,
    COMPARISON_OPS,
    DATA_MOVEMENT_OPS,
    has_integer_form,
)
from keras_tcn_layers.tflite.spec.quantization import Precision
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel, find_downstream_tensors

# Masks are computed by exact comparison. Integer DIV fails on a zero divisor, such as an empty mask's count.
_FLOAT_ONLY_OPS = COMPARISON_OPS | {"CAST", "DIV"}


def choose_precision(model: StatelessModel, dtype: str) -> Precision:
    """Select the ops and graph inputs of `model` that stay in float.

    Args:
        model: A float model.
        dtype: The dtype of the quantized activations: "int8" or "int16".

    Returns:
        The float ops and float inputs. All others are to be quantized.

    Raises:
        ExportError: If an op that is to be quantized has no `dtype` kernel.
    """
    states = model.state_tensors
    raw_tensors = _find_raw_tensors(model)
    float_ops = {op for op in model.graph.ops if _needs_float(op, raw_tensors)}
    unquantized: set[Tensor] = set()
    previous_count = -1
    # Ring buffers carry values between invocations, so iterate to a fixed point.
    while previous_count != len(unquantized):
        previous_count = len(unquantized)
        for op in reversed(model.graph.ops):
            if op in float_ops or not unquantized.isdisjoint(op.outputs):
                float_ops.add(op)
                unquantized.update(raw_tensors.intersection(filter_float_tensors(op.inputs)))
        unquantized.update(state.state_output for state in states if state.state_input in unquantized)
    _validate_integer_ops(model, float_ops, dtype)

    float_operands = {x for op in float_ops for x in op.inputs}
    float_operands |= {state.state_output for state in states if state.state_input in float_operands}
    return Precision(frozenset(float_ops), frozenset(float_operands.intersection(model.graph.inputs)))


def _needs_float(op: Op, raw_tensors: set[Tensor]) -> bool:
    if not filter_float_tensors(op.inputs + op.outputs):
        return False
    return op.needs_float or op.op_type in _FLOAT_ONLY_OPS or _is_raw_arithmetic(op, raw_tensors)


def _get_input_activations(op: Op) -> set[Tensor]:
    """Return the non-constant float inputs of `op`."""
    return {x for x in filter_float_tensors(op.inputs) if not x.is_constant}


def _is_raw_arithmetic(op: Op, raw_tensors: set[Tensor]) -> bool:
    """Return whether `op` scales or masks one raw tensor, whose channels may have unrelated units."""
    activations = _get_input_activations(op)
    return op.op_type in ARITHMETIC_OPS and len(activations) == 1 and activations <= raw_tensors


def _has_raw_outputs(op: Op, raw_tensors: set[Tensor]) -> bool:
    activations = _get_input_activations(op)
    if not activations:
        return op.op_type == "CAST" or op.needs_float
    preserves_raw = op.needs_float or op.op_type in DATA_MOVEMENT_OPS or _is_raw_arithmetic(op, raw_tensors)
    return preserves_raw and activations <= raw_tensors


def _find_raw_tensors(model: StatelessModel) -> set[Tensor]:
    """Return the raw tensors of `model`, as defined in the module docstring."""
    # A state input is raw if its state output is, but that output may be sliced from a tensor that contains
    # the input. To resolve the cycle, assume that all states are raw and remove those that are not.
    candidate_states = model.state_tensors
    while True:
        sources = [*model.inputs, *(state.state_input for state in candidate_states)]
        raw_tensors = find_downstream_tensors(model.graph, sources, [], _has_raw_outputs)
        raw_states = [state for state in candidate_states if state.state_output in raw_tensors]
        if len(raw_states) == len(candidate_states):
            return raw_tensors
        candidate_states = raw_states


def _validate_integer_ops(model: StatelessModel, float_ops: set[Op], dtype: str) -> None:
    """Raise `ExportError` if an op on float tensors is not in `float_ops` and has no `dtype` kernel."""
    op_types_by_origin = defaultdict(set)
    for op in model.graph.ops:
        if op in float_ops or has_integer_form(op, dtype):
            continue
        if filter_float_tensors(op.inputs + op.outputs):
            op_types_by_origin[op.origin].add(op.op_type)
    if op_types_by_origin:
        descriptions = "; ".join(
            f"{', '.join(sorted(op_types))} in {origin}" for origin, op_types in op_types_by_origin.items()
        )
        raise ExportError(
            f"These ops have no {dtype} kernel: {descriptions}. Replace the layers that use them."
        )
