"""The flash, static RAM and stack that TFLite Micro adds to a program. All sizes are in bytes.

The sizes are those of TFLite Micro of August 2026 with CMSIS-NN and newlib, built for release with GCC 12 at
-O2 (see docs/benchmarks.md). Flash is the mean for a Cortex-M4F and a Cortex-M0+, from linker maps with one
kernel each. Stack is the larger of the two cores' deepest call chains, from the disassembly.
"""

from typing import NamedTuple

from keras_tcn_layers.tflite.ir.graph import Module
from keras_tcn_layers.tflite.ir.op_traits import parse_op_types
from keras_tcn_layers.tflite.targets.micro.ops import select_registrations


class _KernelSize(NamedTuple):
    """The flash of the code that only one kernel uses, and the peak stack of its functions."""

    flash: int
    stack: int


# The interpreter, the allocator, the startup code, and the C library functions that they and the hosts call.
_INTERPRETER_FLASH = 14_300
# Double-precision arithmetic and the quantization helpers, which every matmul and convolution kernel links.
_COMMON_KERNEL_FLASH = 7200

# `MicroInterpreter`, the error reporter, the generated host's flags, and alignment padding.
_INTERPRETER_RAM = 288
# `MicroMutableOpResolver` has a registration, an op code and a parser for each op type.
_RESOLVER_RAM = 12
_RESOLVER_RAM_PER_OP = 36
_POINTER_BYTES = 4
# A math function that can set `errno` links newlib's reentrancy structure, which is initialized from flash.
_ERRNO_BYTES = 1080
# The frames of the generated host and the interpreter, below those of a kernel.
_CALLER_STACK = 400

_KERNEL_SIZES = {
    "ABS": _KernelSize(1100, 200),
    "ADD": _KernelSize(10600, 800),
    "ADD_INT16": _KernelSize(4600, 800),
    "ADD_INT8": _KernelSize(4600, 750),
    "ADD_N": _KernelSize(1700, 300),
    "ARG_MAX": _KernelSize(1500, 250),
    "ARG_MIN": _KernelSize(1500, 250),
    "ASSIGN_VARIABLE": _KernelSize(700, 100),
    "AVERAGE_POOL_2D": _KernelSize(2800, 450),
    "AVERAGE_POOL_2D_INT8": _KernelSize(2100, 450),
    "BATCH_MATMUL": _KernelSize(7500, 1050),
    "BROADCAST_TO": _KernelSize(1500, 500),
    "CALL_ONCE": _KernelSize(400, 50),
    "CAST": _KernelSize(1900, 150),
    "CEIL": _KernelSize(600, 250),
    "CONCATENATION": _KernelSize(3600, 550),
    "CONV_2D": _KernelSize(17800, 1250),
    "CONV_2D_INT16": _KernelSize(6200, 800),
    "CONV_2D_INT8": _KernelSize(2800, 850),
    "COS": _KernelSize(600, 600),
    "CUMSUM": _KernelSize(2100, 450),
    "DEPTHWISE_CONV_2D": _KernelSize(17000, 1400),
    "DEPTHWISE_CONV_2D_INT16": _KernelSize(4200, 700),
    "DEPTHWISE_CONV_2D_INT8": _KernelSize(7900, 1000),
    "DEQUANTIZE": _KernelSize(1100, 200),
    "DIV": _KernelSize(7300, 850),
    "DYNAMIC_UPDATE_SLICE": _KernelSize(2400, 500),
    "ELU": _KernelSize(1600, 200),
    "EMBEDDING_LOOKUP": _KernelSize(1400, 200),
    "EQUAL": _KernelSize(8200, 1200),
    "EXP": _KernelSize(500, 200),
    "EXPAND_DIMS": _KernelSize(600, 250),
    "FILL": _KernelSize(800, 200),
    "FLOOR": _KernelSize(500, 250),
    "FLOOR_DIV": _KernelSize(2200, 650),
    "FLOOR_MOD": _KernelSize(2200, 600),
    "FULLY_CONNECTED": _KernelSize(9100, 800),
    "FULLY_CONNECTED_INT16": _KernelSize(2600, 400),
    "FULLY_CONNECTED_INT8": _KernelSize(5700, 600),
    "GATHER": _KernelSize(1900, 150),
    "GATHER_ND": _KernelSize(1400, 250),
    "GREATER": _KernelSize(10000, 1150),
    "GREATER_EQUAL": _KernelSize(7100, 1150),
    "HARD_SWISH": _KernelSize(1400, 250),
    "IF": _KernelSize(1100, 150),
    "L2_NORMALIZATION": _KernelSize(1900, 350),
    "LEAKY_RELU": _KernelSize(1300, 350),
    "LESS": _KernelSize(7100, 1150),
    "LESS_EQUAL": _KernelSize(7100, 1150),
    "LOG": _KernelSize(400, 150),
    "LOGICAL_AND": _KernelSize(1500, 650),
    "LOGICAL_NOT": _KernelSize(400, 50),
    "LOGICAL_OR": _KernelSize(1500, 650),
    "LOGISTIC": _KernelSize(3900, 250),
    "LOG_SOFTMAX": _KernelSize(4400, 350),
    "MAXIMUM": _KernelSize(1900, 750),
    "MAX_POOL_2D": _KernelSize(2900, 500),
    "MAX_POOL_2D_INT8": _KernelSize(2300, 500),
    "MEAN": _KernelSize(2000, 400),
    "MINIMUM": _KernelSize(1900, 750),
    "MIRROR_PAD": _KernelSize(1100, 250),
    "MUL": _KernelSize(9100, 900),
    "MUL_INT8": _KernelSize(5500, 850),
    "NEG": _KernelSize(300, 200),
    "NOT_EQUAL": _KernelSize(8200, 1200),
    "PACK": _KernelSize(1400, 100),
    "PAD": _KernelSize(200, 850),
    "PADV2": _KernelSize(200, 850),
    "PRELU": _KernelSize(4000, 700),
    "QUANTIZE": _KernelSize(2100, 200),
    "READ_VARIABLE": _KernelSize(400, 100),
    "REDUCE_ALL": _KernelSize(1400, 250),
    "REDUCE_MAX": _KernelSize(500, 250),
    "REDUCE_MIN": _KernelSize(500, 250),
    "RELU": _KernelSize(1100, 250),
    "RELU6": _KernelSize(1000, 150),
    "RESHAPE": _KernelSize(1200, 100),
    "RESIZE_BILINEAR": _KernelSize(2800, 750),
    "RESIZE_NEAREST_NEIGHBOR": _KernelSize(2700, 700),
    "REVERSE_V2": _KernelSize(4500, 400),
    "ROUND": _KernelSize(700, 250),
    "RSQRT": _KernelSize(2000, 200),
    "SELECT_V2": _KernelSize(6400, 350),
    "SIN": _KernelSize(600, 600),
    "SLICE": _KernelSize(2600, 650),
    "SOFTMAX": _KernelSize(7500, 700),
    "SOFTMAX_INT16": _KernelSize(2800, 350),
    "SOFTMAX_INT8": _KernelSize(6400, 600),
    "SPLIT": _KernelSize(1800, 100),
    "SPLIT_V": _KernelSize(1700, 200),
    "SQRT": _KernelSize(600, 100),
    "SQUARE": _KernelSize(400, 100),
    "SQUARED_DIFFERENCE": _KernelSize(6300, 1050),
    "SQUEEZE": _KernelSize(700, 200),
    "STRIDED_SLICE": _KernelSize(12100, 450),
    "SUB": _KernelSize(9400, 1000),
    "SUM": _KernelSize(1300, 300),
    "TANH": _KernelSize(5000, 350),
    "TRANSPOSE": _KernelSize(2100, 550),
    "TRANSPOSE_CONV": _KernelSize(8300, 1550),
    "UNPACK": _KernelSize(1200, 100),
    "VAR_HANDLE": _KernelSize(600, 100),
    "ZEROS_LIKE": _KernelSize(500, 250),
}
# For the ops that Keras layers are not known to produce.
_DEFAULT_KERNEL_SIZE = _KernelSize(3000, 1000)
# In float32, these kernels do not call CMSIS-NN, whose frames are most of their stack. Measured by emulation.
_FLOAT_STACK_SIZES = {"CONV_2D": 600, "FULLY_CONNECTED": 300}

_EXP_KERNELS = parse_op_types("ELU EXP LOGISTIC LOG_SOFTMAX SOFTMAX SOFTMAX_INT8 SOFTMAX_INT16")
_ERRNO_KERNELS = _EXP_KERNELS | parse_op_types("FLOOR_MOD L2_NORMALIZATION LOG RSQRT SQRT TANH")
_POOL_KERNELS = parse_op_types("AVERAGE_POOL_2D AVERAGE_POOL_2D_INT8 MAX_POOL_2D MAX_POOL_2D_INT8")
_INT64_DIVISION_KERNELS = _POOL_KERNELS | parse_op_types("""
    CONV_2D CONV_2D_INT8 CONV_2D_INT16 DEPTHWISE_CONV_2D DEPTHWISE_CONV_2D_INT8 DEPTHWISE_CONV_2D_INT16 MEAN
    SUM TRANSPOSE_CONV
""")
# The flash of code that is linked once if any of the kernels is registered.
_SHARED_FLASH = {
    parse_op_types("CONV_2D CONV_2D_INT8 TRANSPOSE_CONV"): 4900,
    parse_op_types("CONV_2D CONV_2D_INT8 FULLY_CONNECTED FULLY_CONNECTED_INT8"): 2100,
    parse_op_types("BATCH_MATMUL FULLY_CONNECTED FULLY_CONNECTED_INT8"): 2900,
    parse_op_types("COS SIN"): 4200,
    parse_op_types("LOG LOGISTIC LOG_SOFTMAX TANH"): 900,
    parse_op_types("MAXIMUM MINIMUM"): 5300,
    parse_op_types("MEAN SUM"): 2500,
    parse_op_types("PAD PADV2"): 3800,
    parse_op_types("REDUCE_MAX REDUCE_MIN"): 1600,
    _ERRNO_KERNELS: _ERRNO_BYTES,
    _EXP_KERNELS: 700,
    _INT64_DIVISION_KERNELS: 800,
    _POOL_KERNELS: 900,
}


def estimate_library_flash(module: Module) -> int:
    """Return the flash of the interpreter and of the kernels that `module` registers."""
    kernel_names = _list_kernel_names(module)
    kernel_bytes = sum(_get_kernel_size(name).flash for name in kernel_names)
    shared_bytes = sum(size for users, size in _SHARED_FLASH.items() if users & kernel_names)
    return _INTERPRETER_FLASH + _COMMON_KERNEL_FLASH + kernel_bytes + shared_bytes


def estimate_library_ram(module: Module) -> int:
    """Return the static RAM, outside the arena, of the interpreter and the C library for `module`."""
    kernel_names = _list_kernel_names(module)
    resolver_bytes = _RESOLVER_RAM + _RESOLVER_RAM_PER_OP * len(kernel_names)
    # The generated host caches the data pointer of each input and output tensor.
    pointer_bytes = _POINTER_BYTES * len(module.main.inputs + module.main.outputs)
    libc_bytes = _ERRNO_BYTES if kernel_names & _ERRNO_KERNELS else 0
    return _INTERPRETER_RAM + resolver_bytes + pointer_bytes + libc_bytes


def estimate_stack_size(module: Module) -> int:
    """Return the peak stack of the generated functions for `module`, including the self-test."""
    ops = [op for graph in module.list_graphs() for op in graph.ops]
    integer_op_types = {op.op_type for op in ops if not all(y.is_float for y in op.outputs)}
    stack_sizes = {name: _get_kernel_size(name).stack for name in _list_kernel_names(module)}
    for op_type in (stack_sizes.keys() & _FLOAT_STACK_SIZES) - integer_op_types:
        stack_sizes[op_type] = _FLOAT_STACK_SIZES[op_type]
    return _CALLER_STACK + max(stack_sizes.values(), default=0)


def _list_kernel_names(module: Module) -> set[str]:
    """Return the kernels that `module` registers, such as "ADD_INT8", or "ADD" for the generic one."""
    return {name or op_type for op_type, name in select_registrations(module).items()}


def _get_kernel_size(kernel_name: str) -> _KernelSize:
    return _KERNEL_SIZES.get(kernel_name, _DEFAULT_KERNEL_SIZE)
