"""Passes that add state to a stateless model: ring buffers in the host, or variables in the graph.

They run after calibration and quantization, so those stages never handle variables.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.tflite.ir.builder import OpBuilder
from keras_tcn_layers.tflite.ir.graph import EntryPoint, Graph, Op, Tensor, make_constant
from keras_tcn_layers.tflite.spec.metadata import StateEntry
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel, StateTensors
from keras_tcn_layers.types import TIME_AXIS

# A narrow ring buffer is padded to the maximum width only within both limits: the padding as a fraction of
# the total state size, and the number of padded values read per invocation.
_MAX_PADDING_FRACTION = 1 / 32
_MAX_PADDED_TAP_VALUES = 512


def add_state_io(model: StatelessModel, grouped: bool) -> tuple[Graph, list[StateEntry]]:
    """Expose the state of `model` as inputs and outputs, for ring buffers that the host maintains.

    Args:
        model: The stateless model.
        grouped: Whether ring buffers with equal quantization share one input and one output. A host's
            overhead per tensor exceeds the cost of copying its few values.

    Returns:
        The graph, and a metadata entry for each pair of state input and state output.
    """
    inputs = list(model.inputs)
    outputs = list(model.outputs)
    ops = list(model.graph.ops)
    groups = _group_states(model.state_tensors) if grouped else [[state] for state in model.state_tensors]
    entries = []
    for group in groups:
        state_input, state_output = _merge_state_tensors(group, ops)
        entries.append(
            StateEntry(
                input=len(inputs),
                output=len(outputs),
                dtype=state_input.dtype,
                width=state_input.shape[-1],
                fill=state_input.zero_point,
                rings=[{"rows": state.ring.rows, "offsets": state.ring.offsets} for state in group],
            )
        )
        inputs.append(state_input)
        outputs.append(state_output)
    return Graph(tuple(inputs), tuple(outputs), tuple(ops)), entries


def _group_states(states: Sequence[StateTensors]) -> list[list[StateTensors]]:
    """Partition `states` by quantization and padded width. Unquantized integer or bool states stay apart."""
    max_width = max((state.ring.width for state in states), default=0)
    total_size = sum(state.ring.length * state.ring.width for state in states)
    groups: dict[Hashable, list[StateTensors]] = defaultdict(list)
    for state in states:
        ring = state.ring
        state_input = state.state_input
        if not (state_input.is_float or state_input.quantization):
            groups[state_input].append(state)
            continue
        padding_size = ring.length * (max_width - ring.width)
        should_pad = (
            padding_size <= _MAX_PADDING_FRACTION * total_size
            and len(ring.offsets) * max_width <= _MAX_PADDED_TAP_VALUES
        )
        groups[state_input.quantization, max_width if should_pad else ring.width].append(state)
    return list(groups.values())


def _merge_state_tensors(group: list[StateTensors], ops: list[Op]) -> tuple[Tensor, Tensor]:
    """Return one state input and one state output for `group`, and insert the required ops into `ops`."""
    widest = max(group, key=lambda state: state.ring.width)
    if len(group) == 1:
        return widest.state_input, widest.state_output
    tap_count = sum(len(state.ring.offsets) for state in group)
    merged_input = widest.state_input.with_size(tap_count, TIME_AXIS)
    output_builder = OpBuilder()
    padded_outputs = []
    first_tap = 0
    for state in group:
        input_builder = OpBuilder()
        input_builder.add_slice(merged_input, first_tap, TIME_AXIS, state.state_input)
        _insert_before_first_use(ops, state.state_input, input_builder.ops)
        first_tap += len(state.ring.offsets)
        new_rows = state.state_output
        if state.ring.width != widest.ring.width:
            new_rows = output_builder.add_pad(new_rows, new_rows.with_size(widest.ring.width, -1))
        padded_outputs.append(new_rows)
    merged_output = output_builder.concatenate_tensors(padded_outputs, TIME_AXIS)
    ops += output_builder.ops
    return merged_input, merged_output


@dataclass(frozen=True)
class _Variable:
    """A resource variable that stores consecutive rows of a ring buffer, oldest first.

    Attributes:
        name: The variable's `shared_name`.
        first_row: The index of its first row in the ring buffer.
        value: The tensor that READ_VARIABLE writes.
    """

    name: str
    first_row: int
    value: Tensor

    @property
    def row_count(self) -> int:
        return self.value.shape[TIME_AXIS]

    def add_handle(self, builder: OpBuilder) -> Tensor:
        return builder.add_op("VAR_HANDLE", [], Tensor((), "resource"), container="", shared_name=self.name)


def add_state_variables(
    model: StatelessModel, max_variable_bytes: float, initial_state: Sequence[np.ndarray] = ()
) -> Graph:
    """Store the ring buffers of `model` in resource variables.

    Args:
        model: The stateless model.
        max_variable_bytes: The approximate size of the variables that a larger ring buffer is split into.
            Shifting a variable requires three times its size in the arena.
        initial_state: The rows of each ring buffer at startup and after a reset. Empty means zeros.

    Returns:
        A graph without state inputs and outputs, whose first op initializes the variables once.
    """
    ops = list(model.graph.ops)
    init_builder = OpBuilder()
    names = (f"ring_{number}" for number in itertools.count())
    for index, state in enumerate(model.state_tensors):
        variables = _split_into_variables(state, max_variable_bytes, names)
        _insert_variable_ops(state, variables, ops)
        for variable in variables:
            _initialize_variable(init_builder, variable, initial_state[index] if initial_state else None)
    call_once = Op("CALL_ONCE", (), (), {"init_subgraph": Graph((), (), tuple(init_builder.ops))})
    return Graph(model.inputs, model.outputs, (call_once, *ops))


def build_reset_entry_point(graph: Graph) -> EntryPoint:
    """Return an entry point that reinitializes the variables of `graph`, from `add_state_variables`."""
    [init_graph] = (op.bodies["init_subgraph"] for op in graph.ops if op.op_type == "CALL_ONCE")
    # IF serves as a subgraph call. A copy of `init_graph` would use more memory on TFLite Micro.
    condition = make_constant(np.array([True]))
    call = Op("IF", (condition,), (), {"then_subgraph": init_graph, "else_subgraph": init_graph})
    # The Java API rejects a signature without inputs.
    unused_input = Tensor((1,))
    builder = OpBuilder()
    unused_output = builder.add_reshape(unused_input, Tensor((1,)))
    reset_graph = Graph((unused_input,), (unused_output,), (call, *builder.ops))
    return EntryPoint(reset_graph, ["unused"], ["unused_out"])


def _split_into_variables(
    state: StateTensors, max_variable_bytes: float, names: Iterable[str]
) -> list[_Variable]:
    """Return the variables for `state`, each with at least the rows that one invocation appends."""
    ring = state.ring
    ring_bytes = state.state_input.with_size(ring.length, TIME_AXIS).nbytes
    variable_count = int(np.clip(round(ring_bytes / max_variable_bytes), 1, ring.length // ring.rows))
    bounds = np.linspace(0, ring.length, variable_count + 1, dtype=int).tolist()
    return [
        _Variable(name, start, state.state_input.with_size(stop - start, TIME_AXIS))
        for (start, stop), name in zip(itertools.pairwise(bounds), names, strict=False)
    ]


def _find_tap_ranges(offsets: Sequence[int], first_row: int, row_count: int) -> list[range]:
    """Return the runs of consecutive rows that `offsets` select in a variable, relative to `first_row`.

    Offsets 6, 5 and 2 select rows 0, 1 and 4 of a ring buffer with 6 rows:

    >>> _find_tap_ranges([6, 5, 2], first_row=0, row_count=6)
    [range(0, 2), range(4, 5)]
    >>> _find_tap_ranges([6, 5, 2], first_row=3, row_count=3)
    [range(1, 2)]
    """
    rows = offsets[0] - np.array(offsets) - first_row
    rows = rows[(rows >= 0) & (rows < row_count)]
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return [range(run[0], run[0] + len(run)) for run in runs if len(run)]


def _insert_variable_ops(state: StateTensors, variables: list[_Variable], ops: list[Op]) -> None:
    """Insert into `ops` the ops that read the taps of `state` from `variables` and shift in its new rows."""
    shift = state.ring.rows
    read_builder = OpBuilder()
    taps = []
    # A variable drops its oldest `shift` rows and appends those that the next variable drops. Its
    # assignment is therefore deferred until the next variable has been read.
    pending_handle = None
    retained_rows: list[Tensor] = []
    for variable in variables:
        handle = variable.add_handle(read_builder)
        value = read_builder.add_op("READ_VARIABLE", [handle], variable.value)
        for rows in _find_tap_ranges(state.ring.offsets, variable.first_row, variable.row_count):
            taps.append(read_builder.slice_axis(value, rows.start, len(rows), TIME_AXIS))
        if pending_handle is not None:
            dropped_rows = read_builder.slice_axis(value, 0, shift, TIME_AXIS)
            _assign_variable(read_builder, pending_handle, [*retained_rows, dropped_rows])
        pending_handle = handle
        retained_rows = []
        if retained_count := variable.row_count - shift:
            retained_rows.append(read_builder.slice_axis(value, shift, retained_count, TIME_AXIS))
    if len(taps) > 1:
        read_builder.add_concatenation(taps, TIME_AXIS, state.state_input)
    else:
        read_builder.add_slice(taps[0], 0, TIME_AXIS, state.state_input)
    _insert_before_first_use(ops, state.state_input, read_builder.ops)

    # Assigning as early as possible lets TFLite Micro reuse the memory of the intermediate copies.
    assert pending_handle is not None
    write_builder = OpBuilder()
    _assign_variable(write_builder, pending_handle, [*retained_rows, state.state_output])
    _insert_after_producers(ops, {state.state_input, state.state_output, *retained_rows}, write_builder.ops)


def _assign_variable(builder: OpBuilder, handle: Tensor, row_blocks: list[Tensor]) -> None:
    """Add ops that assign the concatenation of `row_blocks` to the variable `handle`."""
    value = builder.concatenate_tensors(row_blocks, TIME_AXIS)
    builder.ops.append(Op("ASSIGN_VARIABLE", (handle, value), ()))


def _initialize_variable(builder: OpBuilder, variable: _Variable, initial_rows: np.ndarray | None) -> None:
    """Add ops that set `variable` to its part of `initial_rows`, or to zeros if that is None."""
    tensor = variable.value
    if initial_rows is None:
        # Padding a single zero avoids storing a full-size constant.
        values = np.full([1] * len(tensor.shape), tensor.zero_point, tensor.dtype)
    else:
        values = initial_rows[:, :, variable.first_row : variable.first_row + variable.row_count]
    handle = variable.add_handle(builder)
    padded = builder.add_pad(make_constant(values, tensor.quantization), tensor.with_shape(tensor.shape))
    _assign_variable(builder, handle, [padded])


def _insert_before_first_use(ops: list[Op], tensor: Tensor, new_ops: list[Op]) -> None:
    """Insert `new_ops` into `ops` before the first consumer of `tensor`, or at the start if it has none."""
    index = next((i for i, op in enumerate(ops) if tensor in op.inputs), 0)
    ops[index:index] = new_ops


def _insert_after_producers(ops: list[Op], tensors: set[Tensor], new_ops: list[Op]) -> None:
    """Insert `new_ops` into `ops` directly after the last op that produces one of `tensors`."""
    index = max((i + 1 for i, op in enumerate(ops) if not tensors.isdisjoint(op.outputs)), default=0)
    ops[index:index] = new_ops
