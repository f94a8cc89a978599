"""A pass that computes the gates of an int8 graph in int16.

TFLite Micro's int8 LOGISTIC and TANH execute about 380 instructions per value. The int16 kernels use a
lookup table.
"""

from dataclasses import replace

from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor
from keras_tcn_layers.tflite.ir.op_traits import FIXED_OUTPUT_QUANTIZATION, parse_op_types

_GATE_ACTIVATIONS = parse_op_types("LOGISTIC TANH")
_SLICING_OPS = parse_op_types("SLICE SPLIT")
# For a smaller tensor, requantization costs more than it saves. A larger one would enlarge the arena.
_GATE_SIZES = range(8, 129)


def widen_gates(graph: Graph) -> Graph:
    """Convert the int8 gates of `graph` to int16.

    A gate comprises a LOGISTIC or TANH op, the slices that feed only such ops, each MUL without
    broadcasting that reads an int16 result, and each ADD of two int16 results.

    Args:
        graph: A graph after quantization. Only int8 graphs are changed.

    Returns:
        A graph with QUANTIZE ops between its int8 and int16 ops.
    """
    consumers = graph.get_consumers()
    int16_tensors: dict[Tensor, Tensor] = {}
    widened_outputs: set[Tensor] = set()

    def should_widen(op: Op) -> bool:
        if op.op_type in _SLICING_OPS:
            return all(consumers[y] and all(map(_is_gate_activation, consumers[y])) for y in op.outputs)
        if op.op_type == "MUL":
            has_int16_input = not widened_outputs.isdisjoint(op.inputs)
            return has_int16_input and all(x.shape == op.output.shape for x in op.inputs)
        if op.op_type == "ADD":
            return widened_outputs.issuperset(op.inputs)
        return _is_gate_activation(op)

    def rewrite_op(op: Op) -> list[Op] | None:
        if not should_widen(op):
            return None
        widening_ops = []
        for x in op.inputs:
            if x.quantization and x not in int16_tensors:
                int16_tensors[x] = _to_int16(x)
                widening_ops.append(Op("QUANTIZE", (x,), (int16_tensors[x],)))
        fixed_quantization = FIXED_OUTPUT_QUANTIZATION.get(op.op_type, {}).get("int16")
        for y in op.outputs:
            int16_tensors[y] = (
                Tensor(y.shape, "int16", fixed_quantization) if fixed_quantization else _to_int16(y)
            )
        widened_outputs.update(op.outputs)
        inputs = tuple(int16_tensors.get(x, x) for x in op.inputs)
        outputs = tuple(int16_tensors[y] for y in op.outputs)
        # `remove_unused_ops` deletes the conversions whose int8 result has no consumer.
        narrowing_ops = [Op("QUANTIZE", (int16_tensors[y],), (y,)) for y in op.outputs]
        return [*widening_ops, replace(op, inputs=inputs, outputs=outputs), *narrowing_ops]

    return graph.rewrite_ops(rewrite_op).remove_unused_ops()


def _is_gate_activation(op: Op) -> bool:
    return op.op_type in _GATE_ACTIVATIONS and op.output.dtype == "int8" and op.output.size in _GATE_SIZES


def _to_int16(x: Tensor) -> Tensor:
    """Return an int16 tensor that represents every value of the int8 tensor `x` exactly."""
    assert x.quantization
    return Tensor(x.shape, "int16", Quantization.from_scales(x.quantization.scale / 128))
