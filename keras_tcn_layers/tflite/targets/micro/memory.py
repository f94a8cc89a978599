"""An estimate of a model's RAM and flash on TFLite Micro. The arena size simulates its memory planner."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from keras_tcn_layers.tflite.ir.graph import Graph, Module, Op
from keras_tcn_layers.tflite.spec.metadata import Metadata
from keras_tcn_layers.tflite.targets.micro import host_memory, library_memory, scratch
from keras_tcn_layers.tflite.targets.micro.instructions import estimate_instructions
from keras_tcn_layers.tflite.targets.micro.ops import find_missing_library_ops
from keras_tcn_layers.tflite.targets.micro.scratch import KernelMemoryModel, align_size

# A safety factor for allocations that are not modelled, such as the overhead of other releases.
_SAFETY_FACTOR = 1.08
# On a desktop, pointers have 64 bits, and the Python interpreter records its allocations.
_DESKTOP_OVERHEAD_FACTOR = 2.5
_DESKTOP_RECORDING_BYTES = 4096
# The persistent bytes of an op's node, options and kernel data on a 32-bit device.
_OP_OVERHEAD_BYTES = {
    **dict.fromkeys(("SLICE", "READ_VARIABLE", "ASSIGN_VARIABLE", "GATHER"), 40),
    "VAR_HANDLE": 64,
    **dict.fromkeys(("LOGISTIC", "SPLIT", "TANH"), 56),
    "QUANTIZE": 72,
    "MUL": 88,
    "ADD": 120,
    "PAD": 96,
    "RESHAPE": 72,
    "CONCATENATION": 72,
    "FULLY_CONNECTED": 120,
    "ELU": 400,
}


@dataclass(frozen=True)
class MicroReport:
    """The resources that firmware needs to run the model. Sizes are in bytes.

    Attributes:
        arena_size: The arena to reserve on a 32-bit device, with CMSIS-NN or the reference kernels.
        arena_size_helium: The arena with CMSIS-NN for Helium.
        arena_size_esp_nn: The arena with ESP-NN.
        arena_size_desktop: The arena on a 64-bit host.
        ring_bytes: The host's ring buffers, for external state.
        buffer_bytes: The buffers of the host's audio front end and trigger.
        io_bytes: The input and output arrays that the application passes to the generated functions.
        library_bytes: The other static data: the interpreter, the op resolver and the C library's.
        stack_bytes: The peak stack of the generated functions, including the self-test.
        total_ram: The static RAM and stack of the linked program: `arena_size` and the five sizes above.
        total_flash: The flash of the linked program, without `printf`: the model, the generated sources,
            the interpreter and the registered kernels.
        variables: The number of resource variables, for internal state.
        instructions: The estimated instructions (not cycles) per invocation on a Cortex-M4 with CMSIS-NN.
        missing_ops: The unsupported ops of each library that packages TFLite Micro and cannot run the model.
        checked: Whether the model was verified in the `tflite-micro` interpreter.
    """

    arena_size: int
    arena_size_helium: int
    arena_size_esp_nn: int
    arena_size_desktop: int
    ring_bytes: int
    buffer_bytes: int
    io_bytes: int
    library_bytes: int
    stack_bytes: int
    total_ram: int
    total_flash: int
    variables: int
    instructions: int
    missing_ops: dict[str, list[str]]
    checked: bool = False


def estimate_resources(module: Module, metadata: Metadata, model_bytes: int) -> MicroReport:
    """Estimate the RAM, flash and instruction count of a model on TFLite Micro.

    Args:
        module: The final TFLite model.
        metadata: Its metadata, which describes the host's ring buffers, audio front end and trigger.
        model_bytes: Its serialized size.

    Returns:
        The estimates, with `checked=False`.
    """
    arena_size = _estimate_arena_size(module, scratch.estimate_dsp_memory)
    ring_bytes = host_memory.count_ring_bytes(metadata)
    buffer_bytes = host_memory.count_buffer_bytes(metadata)
    io_bytes = host_memory.count_io_bytes(metadata)
    library_bytes = library_memory.estimate_library_ram(module)
    stack_bytes = library_memory.estimate_stack_size(module)
    program_bytes = host_memory.estimate_host_flash(metadata) + library_memory.estimate_library_flash(module)
    return MicroReport(
        arena_size=arena_size,
        arena_size_helium=_estimate_arena_size(module, scratch.estimate_helium_memory),
        arena_size_esp_nn=_estimate_arena_size(module, scratch.estimate_esp_nn_memory),
        arena_size_desktop=compute_desktop_arena_size(module),
        ring_bytes=ring_bytes,
        buffer_bytes=buffer_bytes,
        io_bytes=io_bytes,
        library_bytes=library_bytes,
        stack_bytes=stack_bytes,
        total_ram=arena_size + ring_bytes + buffer_bytes + io_bytes + library_bytes + stack_bytes,
        total_flash=model_bytes + program_bytes,
        variables=sum(op.op_type == "VAR_HANDLE" for op in module.main.ops),
        instructions=estimate_instructions(module.main, metadata),
        missing_ops=find_missing_library_ops(module.main),
    )


def compute_desktop_arena_size(module: Module) -> int:
    """Return the arena size in bytes for `module` on a 64-bit host.

    Tensors get the same space as on a device, so running in this arena tests that part of the estimate.
    """
    arena_size = _estimate_arena_size(module, scratch.estimate_dsp_memory, _DESKTOP_OVERHEAD_FACTOR)
    return arena_size + _DESKTOP_RECORDING_BYTES


class _Buffer(NamedTuple):
    """An allocation of `size` bytes that is live from the op index `first_use` to `last_use`, inclusive."""

    size: int
    first_use: int
    last_use: int


def _estimate_arena_size(module: Module, kernel_model: KernelMemoryModel, overhead_factor: float = 1) -> int:
    """Return the arena size for `module` with the kernels of `kernel_model`, including the safety factor.

    `overhead_factor` is the size of the interpreter's data structures relative to a 32-bit device.
    """
    has_loops = "WHILE" in module.count_ops()
    persistent_bytes = 320
    planner_bytes = 256
    tensor_bytes = 0
    for graph in module.list_graphs():
        kernel_memory = [kernel_model(op) for op in graph.ops]
        scratch_buffers = [
            _Buffer(memory.scratch, index, index)
            for index, memory in enumerate(kernel_memory)
            if memory.scratch
        ]
        buffers = _list_tensor_buffers(graph) + scratch_buffers
        packed_bytes = _compute_packed_size(buffers)
        # A loop body runs while the main graph's tensors are live. Other subgraphs run before they are.
        tensor_bytes = tensor_bytes + packed_bytes if has_loops else max(tensor_bytes, packed_bytes)
        tensor_count = len(graph.list_tensors())
        persistent_bytes += 16 + 12 * tensor_count
        persistent_bytes += sum(map(_estimate_op_overhead, graph.ops))
        persistent_bytes += sum(memory.persistent for memory in kernel_memory)
        persistent_bytes += sum(map(_count_transposed_bytes, graph.ops))
        planner_bytes += 28 * (tensor_count + len(scratch_buffers)) + 40 * len(buffers)
    # Input and output descriptors and variables are allocated after the planner has freed its memory.
    io_bytes = 64 * len(module.main.inputs + module.main.outputs)
    variable_bytes = sum(op.output.nbytes + 16 for op in module.main.ops if op.op_type == "READ_VARIABLE")
    working_bytes = max(tensor_bytes + overhead_factor * io_bytes, overhead_factor * planner_bytes)
    total_bytes = overhead_factor * persistent_bytes + working_bytes
    return align_size(int(_SAFETY_FACTOR * total_bytes) + variable_bytes)


def _list_tensor_buffers(graph: Graph) -> list[_Buffer]:
    """Return the size and lifetime of each activation of `graph`."""
    first_uses = dict.fromkeys(graph.inputs, 0)
    last_uses = {}
    for index, op in enumerate(graph.ops):
        first_uses.update(dict.fromkeys(op.outputs, index))
        last_uses.update(dict.fromkeys(op.inputs, index))
    last_uses.update(dict.fromkeys(graph.outputs, len(graph.ops)))
    return [_Buffer(x.nbytes, first_use, last_uses.get(x, first_use)) for x, first_use in first_uses.items()]


def _estimate_op_overhead(op: Op) -> int:
    """Return the persistent bytes of `op`'s node, options and kernel data."""
    if "CONV" in op.op_type:
        multiplier_bytes = 2 * align_size(4 * op.output.shape[-1]) if op.inputs[1].quantization else 0
        return 176 + multiplier_bytes
    overhead_bytes = _OP_OVERHEAD_BYTES.get(op.op_type, 128)
    if op.op_type in ("SOFTMAX", "RSQRT") and op.inputs[0].dtype == "int16":
        overhead_bytes += 2 * 1040  # Lookup tables.
    return overhead_bytes


def _count_transposed_bytes(op: Op) -> int:
    """Return the size of the persistent transposed operands of `op`, if it is a BATCH_MATMUL."""
    if op.op_type != "BATCH_MATMUL":
        return 0
    is_copied = (op.options.get("adj_x"), not op.options.get("adj_y"))
    return sum(align_size(x.nbytes) + 48 for x in itertools.compress(op.inputs, is_copied))


def _compute_packed_size(buffers: list[_Buffer]) -> int:
    """Return the size of the greedy plan for `buffers`: largest first, each at the lowest free offset.

    The first and last buffers below are never live together, so they share an offset:

    >>> _compute_packed_size([_Buffer(64, 0, 1), _Buffer(16, 1, 2), _Buffer(32, 2, 3)])
    80
    """
    allocations: list[tuple[int, int, _Buffer]] = []
    for buffer in sorted(buffers, key=lambda buffer: (-align_size(buffer.size), -buffer.first_use)):
        size = align_size(buffer.size)
        occupied_ranges = [
            (start, end)
            for start, end, other in allocations
            if other.first_use <= buffer.last_use and buffer.first_use <= other.last_use
        ]
        offset = 0
        for start, end in sorted(occupied_ranges):
            if start - offset >= size:
                break
            offset = max(offset, end)
        allocations.append((offset, offset + size, buffer))
    return max((end for _, end, _ in allocations), default=0)
