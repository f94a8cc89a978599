"""A pass that removes the RESHAPE ops that only add or remove leading axes of size 1.

FULLY_CONNECTED writes `(1, channels)`, and a traced activation has the shape `(1, 1, steps, channels)`. Most
ops accept either rank, so they can read the matmul's output directly.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from keras_tcn_layers.tflite.ir.builder import OpBuilder, make_int32_constant
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Shape, Tensor, make_constant
from keras_tcn_layers.tflite.ir.op_traits import parse_op_types
from keras_tcn_layers.tflite.passes.simplify import simplify_graph

# Ops whose output has the highest rank among their inputs.
_BROADCASTING_OPS = parse_op_types("""
    ABS ADD CAST DEQUANTIZE DIV ELU EXP HARD_SWISH LEAKY_RELU LOG LOGISTIC MAXIMUM MINIMUM MUL NEG QUANTIZE
    RELU RELU6 RSQRT SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
""")
# The ranks that the kernels of all rewritten ops support.
_MIN_RANK, _MAX_RANK = 2, 4


def remove_reshapes(graph: Graph, flexible_ports: Collection[Tensor] = ()) -> Graph:
    """Apply the ops of `graph` at the rank that their inputs already have.

    Args:
        graph: A graph with static shapes.
        flexible_ports: The inputs and outputs of `graph` whose rank may change. A flexible output may
            become the same tensor as an input.

    Returns:
        A graph that computes the same values, with no more RESHAPE ops than `graph`.
    """
    graph = simplify_graph(graph)
    rewritten = simplify_graph(_RankRewriter(graph, flexible_ports).rewrite_graph())
    return min(rewritten, graph, key=lambda x: sum(op.op_type == "RESHAPE" for op in x.ops))


def _change_rank(shape: Sequence[int], rank: int, fill: int = 1) -> Shape:
    """Return the last `rank` entries of `shape`, with `fill` prepended if it has fewer.

    >>> _change_rank((1, 1, 3, 8), 2), _change_rank((3, 8), 3)
    ((3, 8), (1, 3, 8))
    """
    return ((fill,) * rank + tuple(shape))[len(shape) :]


def _get_min_rank(x: Tensor) -> int:
    """Return the rank of `x` without its leading axes of size 1."""
    return next((len(x.shape) - axis for axis, size in enumerate(x.shape) if size != 1), 0)


def _changes_only_rank(op: Op) -> bool:
    """Return whether the RESHAPE `op` only adds or removes leading axes, and its input can replace it."""
    x = op.inputs[0]
    is_supported = not x.is_constant and _MIN_RANK <= len(x.shape) <= _MAX_RANK
    return is_supported and _change_rank(x.shape, len(op.output.shape)) == op.output.shape


def _preserves_rank(op: Op) -> bool:
    """Return whether `op` can be rewritten for any rank that its data inputs and its outputs share."""
    if op.op_type == "FULLY_CONNECTED":
        # For several rows, CMSIS-NN is faster if the output's rank exceeds 2. It has no float kernel.
        max_rank = _MIN_RANK if op.output.is_float else 1
        return bool(op.options.get("keep_num_dims")) and _get_min_rank(op.output) <= max_rank
    if op.op_type == "SLICE":
        return op.inputs[1].is_constant
    if op.op_type == "SPLIT":
        return op.inputs[0].is_constant and op.inputs[0].array.item() == -1
    return op.op_type == "CONCATENATION"


def _accepts_any_rank(op: Op) -> bool:
    """Return whether `op` is valid, without new options, for any rank of its activation inputs."""
    if op.op_type == "FULLY_CONNECTED":
        return not op.options.get("keep_num_dims") and op.inputs[1].is_constant
    return op.op_type == "RESHAPE" or op.op_type in _BROADCASTING_OPS


class _RankRewriter:
    """Maps each tensor of a graph to a tensor with the same values, whose rank may differ."""

    def __init__(self, graph: Graph, flexible_ports: Collection[Tensor]) -> None:
        self._graph = graph
        self._flexible_ports = flexible_ports
        # A flexible input has no entry until its first consumer selects its rank.
        self._replacements = {x: x for x in graph.inputs if x not in flexible_ports}
        self._reshaped: dict[tuple[Tensor, int], Tensor] = {}
        self._builder = OpBuilder()
        # The tensors that a consumer requires at their original rank.
        self._fixed_tensors = {y for y in graph.outputs if y not in flexible_ports}
        for op in reversed(graph.ops):
            if not self._is_rewritable(op):
                self._fixed_tensors.update(op.inputs)

    def rewrite_graph(self) -> Graph:
        """Return the rewritten graph, which may contain dead ops."""
        graph = self._graph.rewrite_ops(self._rewrite_op)
        self._builder = OpBuilder()
        outputs: list[Tensor] = []
        for y in graph.outputs:
            output = self._get_tensor(y, None if y in self._flexible_ports else len(y.shape))
            is_aliased_input = output in graph.inputs and y not in self._flexible_ports and output is not y
            if output in outputs or is_aliased_input:
                output = self._builder.add_reshape(output, output.with_shape(output.shape))
            outputs.append(output)
        inputs = tuple(self._replacements.get(x, x) for x in graph.inputs)
        return Graph(inputs, tuple(outputs), (*graph.ops, *self._builder.ops))

    def _is_rewritable(self, op: Op) -> bool:
        return _accepts_any_rank(op) or (_preserves_rank(op) and self._fixed_tensors.isdisjoint(op.outputs))

    def _rewrite_op(self, op: Op) -> list[Op]:
        self._builder = builder = OpBuilder()
        if op.op_type == "RESHAPE" and _changes_only_rank(op):
            self._replacements[op.output] = self._get_tensor(op.inputs[0])
            return []
        outputs = op.outputs
        if not self._is_rewritable(op):
            op = replace(op, inputs=tuple(self._get_tensor(x, len(x.shape)) for x in op.inputs))
        elif op.op_type in _BROADCASTING_OPS:
            op = self._rewrite_broadcasting_op(op)
        elif op.op_type == "CONCATENATION":
            op = self._rewrite_concatenation(op)
        elif op.op_type == "SLICE":
            x = self._get_tensor(op.inputs[0])
            op = _change_output_rank(op, len(x.shape))
            begin = _change_rank(op.inputs[1].array.tolist(), len(x.shape), fill=0)
            op = replace(op, inputs=(x, make_int32_constant(begin), make_int32_constant(op.output.shape)))
        elif op.op_type == "SPLIT":
            x = self._get_tensor(op.inputs[1])
            op = _change_output_rank(op.with_input(1, x), len(x.shape))
        else:
            op = op.with_input(0, self._get_tensor(op.inputs[0]))
            if op.options.get("keep_num_dims"):
                op = _change_output_rank(op.with_options(keep_num_dims=False), _MIN_RANK)
        self._replacements.update(zip(outputs, op.outputs, strict=True))
        return [*builder.ops, op]

    def _rewrite_broadcasting_op(self, op: Op) -> Op:
        activations = {x: self._get_tensor(x) for x in op.inputs if not x.is_constant}
        rank = max([_get_min_rank(op.output), *(len(x.shape) for x in activations.values())])
        # Some kernels use their slower broadcasting loop whenever the ranks of the inputs differ.
        inputs = tuple(activations.get(x) or self._get_tensor(x, rank) for x in op.inputs)
        return _change_output_rank(replace(op, inputs=inputs), rank)

    def _rewrite_concatenation(self, op: Op) -> Op:
        original_rank = len(op.output.shape)
        trailing_axis_count = original_rank - op.get_int_option("axis") % original_rank
        min_rank = max(trailing_axis_count, _get_min_rank(op.output), min(_MIN_RANK, original_rank))
        activations = [self._replacements[x] for x in op.inputs if x in self._replacements]

        def count_new_reshapes(rank: int) -> int:
            return sum(len(x.shape) != rank and (x, rank) not in self._reshaped for x in activations)

        rank = min(range(min_rank, max(original_rank, _MAX_RANK) + 1), key=count_new_reshapes)
        op = replace(op, inputs=tuple(self._get_tensor(x, rank) for x in op.inputs))
        return _change_output_rank(op.with_options(axis=rank - trailing_axis_count), rank)

    def _get_tensor(self, x: Tensor, rank: int | None = None) -> Tensor:
        """Return a tensor with the values of `x` and with `rank`. None accepts any rank."""
        if x in self._flexible_ports and x not in self._replacements:
            free_rank = len(x.shape) if x in self._fixed_tensors else max(_get_min_rank(x), _MIN_RANK)
            self._replacements[x] = x.with_shape(_change_rank(x.shape, free_rank if rank is None else rank))
        x = self._replacements.get(x, x)
        if rank is None or rank == len(x.shape):
            return x
        shape = _change_rank(x.shape, rank)
        if x.is_constant:
            return make_constant(x.array.reshape(shape), x.quantization)
        if (x, rank) not in self._reshaped:
            self._reshaped[x, rank] = self._builder.add_reshape(x, x.with_shape(shape))
        return self._reshaped[x, rank]


def _change_output_rank(op: Op, rank: int) -> Op:
    """Return a copy of `op` whose outputs have `rank`."""
    return replace(op, outputs=tuple(replace(y, shape=_change_rank(y.shape, rank)) for y in op.outputs))
