"""Tensors, ops and graphs.

All are immutable, and tensors and ops compare by identity. A pass returns a new graph that shares the
unchanged objects, so dictionaries keyed by tensor, such as calibration statistics, stay valid.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Quantization:
    """Affine quantization parameters: `real = scale * (quantized - zero_point)`.

    Attributes:
        scales: One scale for the tensor, or one for each entry of `axis`.
        zero_point: The quantized value of real zero.
        axis: The quantized axis, if there are several scales.
    """

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0

    @classmethod
    def from_scales(cls, scales: np.ndarray | float, zero_point: int = 0, axis: int = 0) -> Quantization:
        """Return parameters with `scales` rounded to float32, the precision that TFLite stores."""
        float32_scales = np.array(scales, "float32", ndmin=1)
        return cls(tuple(float32_scales.tolist()), zero_point, axis if len(float32_scales) > 1 else 0)

    @property
    def scale(self) -> float:
        """The scale of a per-tensor quantization, as activations have."""
        [scale] = self.scales
        return scale


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation or, if it has a `value`, a constant.

    Attributes:
        shape: The static shape.
        dtype: The TFLite type name in lower case, such as "float32" or "resource".
        quantization: The quantization parameters, or None if the tensor is not quantized.
        value: The data of a constant, or None for an activation.
        name: The converter's name, which identifies the source layer. It is not serialized.
        dynamic_shape: The shape with -1 for each dimension determined at run time; None if all are static.
    """

    shape: Shape
    dtype: str = "float32"
    quantization: Quantization | None = None
    value: np.ndarray | None = field(default=None, repr=False)
    name: str = ""
    dynamic_shape: Shape | None = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the data in bytes; 0 for a resource handle."""
        return 0 if self.dtype == "resource" else self.size * np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        """Whether `dtype` is float32."""
        return self.dtype == "float32"

    @property
    def is_constant(self) -> bool:
        """Whether the tensor has a `value`."""
        return self.value is not None

    @property
    def array(self) -> np.ndarray:
        """The value of a constant."""
        assert self.value is not None
        return self.value

    @property
    def zero_point(self) -> int:
        """The stored value that represents real zero."""
        return self.quantization.zero_point if self.quantization else 0

    def with_shape(self, shape: Iterable[int]) -> Tensor:
        """Return a new activation with `shape` and this tensor's dtype and quantization."""
        return Tensor(tuple(map(int, shape)), self.dtype, self.quantization)

    def with_size(self, size: int, axis: int) -> Tensor:
        """Return a new activation like this tensor, with `size` entries on `axis`."""
        shape = list(self.shape)
        shape[axis] = size
        return self.with_shape(shape)

    def quantize_values(self, real_values: np.ndarray) -> np.ndarray:
        """Return `real_values` in this tensor's dtype, rounded and saturated if it is quantized."""
        if self.quantization is None:
            return np.asarray(real_values, self.dtype)
        limits = np.iinfo(self.dtype)
        quantized_values = np.rint(real_values / self.quantization.scale) + self.zero_point
        return np.asarray(np.clip(quantized_values, limits.min, limits.max), self.dtype)

    def dequantize_values(self, quantized_values: np.ndarray) -> np.ndarray:
        """Return the real values that `quantized_values` represent in this tensor."""
        if self.quantization is None:
            return quantized_values
        return (quantized_values.astype("float32") - self.zero_point) * self.quantization.scale


# The placeholder for an omitted optional input.
ABSENT = Tensor((), "absent")


def make_constant(value: np.ndarray, quantization: Quantization | None = None) -> Tensor:
    """Return a constant with `value` and `quantization`. Float64 is converted to float32."""
    if value.dtype == "float64":
        value = value.astype("float32")
    return Tensor(value.shape, value.dtype.name, quantization, value)


def filter_float_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the float32 members of `tensors`."""
    return [tensor for tensor in tensors if tensor.is_float]


type Option = bool | int | float | str | bytes | tuple[int, ...] | Graph | None


@dataclass(frozen=True, eq=False)
class Op:
    """A TFLite builtin operator.

    Attributes:
        op_type: The operator's name, such as "CONV_2D".
        inputs: The operands, with `ABSENT` for an omitted one.
        outputs: The results.
        options: The builtin options, keyed by schema field name in snake case. `padding` and `activation`
            are enum names such as "VALID" and "RELU", and subgraph options are `Graph` objects. Omitted
            options have the schema's defaults.
        layer: The label of the source Keras layer, if there is one.
        needs_float: Whether the op requires unquantized inputs. See `quantization/precision.py`.
        version: The operator version, which lets an older runtime reject a variant that it lacks.
        options_type: The name of the schema's options table, for a parsed op.
    """

    op_type: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Option] = field(default_factory=dict)
    layer: str | None = None
    needs_float: bool = False
    version: int = 1
    options_type: str | None = None

    @property
    def output(self) -> Tensor:
        """The output of a single-output op."""
        [output] = self.outputs
        return output

    @property
    def origin(self) -> str:
        """The op's source, for error messages: its layer, or "the model" if unknown."""
        return f"layer {self.layer}" if self.layer else "the model"

    @property
    def activation(self) -> str:
        """The name of the fused activation, which may be "NONE"."""
        return str(self.options.get("activation", "NONE"))

    @property
    def bodies(self) -> dict[str, Graph]:
        """The subgraphs that the op calls, keyed by option name."""
        return {name: value for name, value in self.options.items() if isinstance(value, Graph)}

    def get_int_option(self, name: str, default: int = 1) -> int:
        """Return the integer option `name`, such as a stride or an axis, or `default` if it is omitted."""
        value = self.options.get(name, default)
        assert isinstance(value, int)
        return value

    def with_input(self, index: int, tensor: Tensor) -> Op:
        """Return a copy with `tensor` as input `index`. An index past the last input appends it."""
        return replace(self, inputs=(*self.inputs[:index], tensor, *self.inputs[index + 1 :]))

    def with_options(self, **options: Option) -> Op:
        """Return a copy with `options` added or overridden."""
        return replace(self, options={**self.options, **options})


# Returns the replacement ops for an op (an empty sequence deletes it), or None to keep it.
type RewriteRule = Callable[[Op], Sequence[Op] | None]


@dataclass(frozen=True, eq=False)
class Graph:
    """A TFLite subgraph: its input and output tensors, and its ops in execution order."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ops: tuple[Op, ...]

    def list_graphs(self) -> list[Graph]:
        """Return this graph, followed by each subgraph that it calls directly or indirectly."""
        subgraphs = (graph for op in self.ops for body in op.bodies.values() for graph in body.list_graphs())
        return list(dict.fromkeys([self, *subgraphs]))

    def iter_all_ops(self) -> Iterator[Op]:
        """Yield the ops of this graph and of all its subgraphs."""
        for graph in self.list_graphs():
            yield from graph.ops

    def list_tensors(self) -> list[Tensor]:
        """Return the distinct tensors of this graph in order of first use, without `ABSENT`."""
        tensors = dict.fromkeys(self.inputs)
        for op in self.ops:
            tensors.update(dict.fromkeys(op.inputs + op.outputs))
        tensors.update(dict.fromkeys(self.outputs))
        tensors.pop(ABSENT, None)
        return list(tensors)

    def get_producers(self) -> dict[Tensor, Op]:
        """Return the op that writes each tensor. Graph inputs and constants have none."""
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def get_consumers(self) -> defaultdict[Tensor, list[Op]]:
        """Return the ops that read each tensor, with one entry per operand."""
        consumers = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs:
                consumers[tensor].append(op)
        return consumers

    def rewrite_ops(self, rule: RewriteRule) -> Graph:
        """Return a copy of the graph with its ops replaced by `rule`.

        Args:
            rule: Called once per op, in execution order, excluding the ops of subgraphs. Replacement ops
                inherit `layer` and `needs_float` from the op that they replace.

        Returns:
            The rewritten graph, with the same inputs and outputs.
        """
        ops = []
        for op in self.ops:
            new_ops = rule(op)
            if new_ops is None:
                ops.append(op)
            else:
                ops += [replace(new_op, layer=op.layer, needs_float=op.needs_float) for new_op in new_ops]
        return replace(self, ops=tuple(ops))

    def map_bodies(self, graph_pass: Pass) -> Graph:
        """Return a copy of the graph with `graph_pass` applied to each subgraph that it calls directly."""

        def rewrite_op(op: Op) -> list[Op] | None:
            new_bodies = {name: graph_pass(body) for name, body in op.bodies.items()}
            return [op.with_options(**new_bodies)] if new_bodies else None

        return self.rewrite_ops(rewrite_op)

    def remove_unused_ops(self) -> Graph:
        """Return a copy of the graph without dead ops. Ops with no outputs have side effects, and stay."""
        live_tensors = set(self.outputs)
        live_ops = []
        for op in reversed(self.ops):
            if not op.outputs or not live_tensors.isdisjoint(op.outputs):
                live_ops.append(op)
                live_tensors.update(op.inputs)
        return replace(self, ops=tuple(reversed(live_ops)))


type Pass = Callable[[Graph], Graph]


@dataclass(frozen=True)
class EntryPoint:
    """A TFLite signature: a graph that callers invoke by key, with names for its inputs and outputs."""

    graph: Graph
    input_names: Sequence[str]
    output_names: Sequence[str]


@dataclass(frozen=True)
class Module:
    """A complete TFLite model.

    Attributes:
        main: The primary subgraph.
        entry_points: The signatures, by key.
        metadata: The metadata buffers, by name.
    """

    main: Graph
    entry_points: Mapping[str, EntryPoint] = field(default_factory=dict)
    metadata: Mapping[str, bytes] = field(default_factory=dict)

    def list_graphs(self) -> list[Graph]:
        """Return all distinct subgraphs in serialization order, starting with `main`."""
        roots = [self.main, *(entry.graph for entry in self.entry_points.values())]
        return list(dict.fromkeys(graph for root in roots for graph in root.list_graphs()))

    def count_ops(self) -> dict[str, int]:
        """Return the number of ops of each type in all subgraphs, sorted by type."""
        return dict(sorted(Counter(op.op_type for graph in self.list_graphs() for op in graph.ops).items()))
