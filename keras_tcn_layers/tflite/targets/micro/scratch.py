"""The arena memory that each optimized kernel library allocates for an op, in addition to its tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_tcn_layers.tflite.ir.graph import Op

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
# Since esp-tflite-micro 1.4.2 each of these ops keeps a 256-byte table and a flag, whatever its type.
_ESP_LOOKUP_TABLE_OPS = ("HARD_SWISH", "LOGISTIC", "QUANTIZE")
_ESP_LOOKUP_TABLE_BYTES = 272
_ESP_MAX_TILE_BYTES = 16384


class KernelMemory(NamedTuple):
    """The bytes that an op allocates for the interpreter's lifetime, and only while it executes."""

    persistent: int = 0
    scratch: int = 0


type KernelMemoryModel = Callable[[Op], KernelMemory]


def align_size(size: int) -> int:
    """Return `size` rounded up to the arena's alignment of 16 bytes."""
    return size + -size % 16


def estimate_dsp_memory(op: Op) -> KernelMemory:
    """Return the memory that CMSIS-NN allocates for `op` on a core with the DSP extension or none."""
    if not (op.outputs and op.outputs[0].quantization):
        return KernelMemory()
    if op.op_type in _CONVOLUTIONS:
        # The kernel widens the input patches of two outputs to 16 bits, or of one output if depthwise.
        bytes_per_value = 4 if op.op_type == "CONV_2D" else 2
        return KernelMemory(scratch=bytes_per_value * align_size(math.prod(op.inputs[1].shape[1:])))
    if op.op_type in ("TRANSPOSE_CONV", "MEAN", "SUM"):
        return KernelMemory(scratch=8 * op.output.size + 32)
    if op.op_type in ("FULLY_CONNECTED", "AVERAGE_POOL_2D", "BATCH_MATMUL"):
        return KernelMemory(scratch=8 * op.output.shape[-1])
    return KernelMemory()


def estimate_helium_memory(op: Op) -> KernelMemory:
    """Return the memory that CMSIS-NN allocates for `op` with Helium, on a Cortex-M55 or M85."""
    persistent, scratch = estimate_dsp_memory(op)
    if not scratch:
        return KernelMemory()
    if op.op_type in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        persistent = align_size(4 * op.output.shape[-1])
    if op.op_type == "DEPTHWISE_CONV_2D":
        scratch = max(scratch, 4 * 124 * math.prod(op.inputs[1].shape[1:3]))
    return KernelMemory(persistent, 2 * scratch if op.inputs[0].dtype == "int16" else scratch)


def estimate_esp_nn_memory(op: Op) -> KernelMemory:
    """Return an upper bound on the memory that ESP-NN allocates for `op` on the ESP32, S3 and P4.

    The sizes are those of esp-tflite-micro 1.4.4 with ESP-NN 1.6.
    """
    if op.op_type in _ESP_LOOKUP_TABLE_OPS:
        return KernelMemory(persistent=_ESP_LOOKUP_TABLE_BYTES)
    if op.op_type == "SOFTMAX":
        return KernelMemory(persistent=16, scratch=max(2064, 4 * op.inputs[0].shape[-1]))
    if op.op_type not in _CONVOLUTIONS:
        return estimate_dsp_memory(op)
    if not op.inputs[1].quantization:  # It allocates per-channel multipliers and shifts in float too.
        return KernelMemory(persistent=16 + 2 * align_size(4 * op.output.shape[-1]))
    if op.inputs[0].dtype != "int8":
        return estimate_dsp_memory(op)
    if op.op_type == "CONV_2D":
        return KernelMemory(persistent=16, scratch=_estimate_esp_conv_scratch(op))
    return KernelMemory(persistent=16, scratch=_estimate_esp_depthwise_scratch(op))


def _count_padded_positions(op: Op) -> int:
    """Return an upper bound on the height times the width of a convolution's padded input."""
    _, height, width, _ = op.inputs[0].shape
    _, kernel_height, kernel_width, _ = op.inputs[1].shape
    padded_height = height + kernel_height + op.get_int_option("stride_h") - 2
    padded_width = width + kernel_width + op.get_int_option("stride_w")
    return padded_height * padded_width


def _estimate_esp_conv_scratch(op: Op) -> int:
    filter_count, *kernel_size, group_channels = op.inputs[1].shape
    channel_count = align_size(op.inputs[0].shape[-1])
    filter_size = math.prod(kernel_size) * channel_count
    output_positions = op.output.size // filter_count
    # The S3 copies the filters, up to twice, and the padded input.
    s3_bytes = (
        (2 * filter_size + 24) * filter_count + (_count_padded_positions(op) + 24) * channel_count + 128
    )
    # The ESP32 widens input patches to 16 bits, up to a limit.
    esp32_bytes = min(_ESP_MAX_TILE_BYTES, (output_positions + 1) * (2 * filter_size + 4) + 20)
    # The P4 copies 17 input patches, and on long inputs also the filters.
    p4_bytes = 17 * filter_size + 20 * filter_count + 64
    if output_positions >= 256:
        p4_bytes += filter_size * filter_count + 1360
    is_grouped = group_channels < op.inputs[0].shape[-1]
    group_bytes = op.inputs[0].size + op.output.size + 64 if is_grouped else 0
    return max(s3_bytes, esp32_bytes, p4_bytes) + group_bytes


def _estimate_esp_depthwise_scratch(op: Op) -> int:
    tap_count = math.prod(op.inputs[1].shape[1:3])
    filter_count = align_size(op.output.shape[-1])
    input_positions = _count_padded_positions(op)
    output_positions = math.prod(op.output.shape[1:3])
    s3_bytes = (2 * tap_count + output_positions + 24) * filter_count + 128
    s3_bytes += 2 * input_positions * align_size(op.inputs[0].shape[-1])
    # The ESP32 has a kernel for 3 x 3 filters only.
    esp32_bytes = _ESP_MAX_TILE_BYTES if op.inputs[1].shape[1:3] == (3, 3) else 0
    p4_bytes = 2912 + 18 * filter_count + 16 * (input_positions + tap_count)
    return max(s3_bytes, esp32_bytes, p4_bytes)
