"""The RAM and flash of the generated C sources on a 32-bit Arm core. All sizes are in bytes."""

import math

import numpy as np

from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.tflite.spec.metadata import Metadata, PortEntry, count_self_test_rows, get_class_count

# The size of a pointer, a float and a uint32_t.
_WORD_BYTES = 4
# The number of 16-bit samples that the example program passes to `feed_pcm16`.
_PCM_BLOCK_LENGTH = 256
_SOUND_STATE_BYTES = 12
_TRIGGER_STATE_BYTES = 20

# The machine code of each host at -O2: the mean for a Cortex-M4F and a Cortex-M0+.
_HOST_CODE_BYTES = 3700
_SOUND_CODE_BYTES = 2500
_TRIGGER_CODE_BYTES = 800
# The constant structs of the hosts' headers.
_PORT_BYTES = 44
_RING_BYTES = 40
_MONITOR_BYTES = 20
_FRONT_END_BYTES = 96
_TRIGGER_BYTES = 64
# The self-test has up to 32 checks of 20 bytes per output.
_SELF_TEST_OUTPUT_BYTES = 640


def count_ring_bytes(metadata: Metadata) -> int:
    """Return the RAM of the ring buffers in `metadata`, including the head index of each."""
    return metadata["batch_size"] * sum(
        ring["offsets"][0] * state["width"] * np.dtype(state["dtype"]).itemsize + _WORD_BYTES
        for state in metadata["state"]
        for ring in state["rings"]
    )


def count_buffer_bytes(metadata: Metadata) -> int:
    """Return the RAM of the audio front end and the trigger in `metadata`."""
    byte_count = 0
    if "front_end" in metadata:
        spec = LogMelSpec(**metadata["front_end"])
        word_count = spec.frame_length + spec.fft_length + spec.bands + _count_values(metadata["outputs"])
        byte_count += _WORD_BYTES * word_count + _SOUND_STATE_BYTES
    if "trigger" in metadata:
        class_count = get_class_count(metadata["outputs"][0])
        row_count = _count_values(metadata["outputs"][:1]) // class_count
        # Each class has an 8-bit flag and a 16-bit countdown, in two arrays that are padded to whole words.
        word_count = math.ceil(class_count / 4) + math.ceil(class_count / 2)
        word_count += metadata["trigger"]["average"] * class_count + row_count
        byte_count += _WORD_BYTES * word_count + _TRIGGER_STATE_BYTES
    return byte_count


def count_io_bytes(metadata: Metadata) -> int:
    """Return the RAM of the arrays that the application passes to the model with this `metadata`."""
    if "front_end" in metadata:
        return 2 * max(_PCM_BLOCK_LENGTH, metadata["chunk"] or 0)
    return _WORD_BYTES * _count_values(metadata["inputs"] + metadata["outputs"])


def estimate_host_flash(metadata: Metadata) -> int:
    """Return the flash of the hosts' code, the generated tables and the self-test for `metadata`."""
    byte_count = _HOST_CODE_BYTES + sum(map(_count_port_bytes, metadata["inputs"] + metadata["outputs"]))
    byte_count += metadata["batch_size"] * sum(
        _RING_BYTES + _WORD_BYTES * len(ring["offsets"])
        for state in metadata["state"]
        for ring in state["rings"]
    )
    byte_count += _MONITOR_BYTES * len(metadata.get("monitors", []))
    names = [*metadata.get("columns", []), *metadata.get("labels", [])]
    byte_count += sum(_WORD_BYTES + len(name.encode()) + 1 for name in names)
    widths = [1] if "front_end" in metadata else [port["shape"][-1] for port in metadata["inputs"]]
    byte_count += _WORD_BYTES * sum(width * count_self_test_rows(width) for width in widths)
    byte_count += _SELF_TEST_OUTPUT_BYTES * len(metadata["outputs"])
    if "front_end" in metadata:
        byte_count += _SOUND_CODE_BYTES + _count_front_end_table_bytes(LogMelSpec(**metadata["front_end"]))
    if "trigger" in metadata:
        # Each class has an ignore flag and an idle bound, and may have a threshold and a release threshold.
        class_bytes = (1 + 3 * _WORD_BYTES) * get_class_count(metadata["outputs"][0])
        byte_count += _TRIGGER_CODE_BYTES + _TRIGGER_BYTES + class_bytes
    return byte_count


def _count_values(ports: list[PortEntry]) -> int:
    return sum(math.prod(port["shape"]) for port in ports)


def _count_port_bytes(port: PortEntry) -> int:
    """Return the flash of the descriptor of `port`: its struct, name, scalings and limits."""
    float_count = 2 * (len(port.get("scale", [])) + len(port.get("low", [])))
    return _PORT_BYTES + len(port["name"].encode()) + 1 + _WORD_BYTES * float_count


def _count_front_end_table_bytes(spec: LogMelSpec) -> int:
    """Return the flash of the constant tables of the log-mel front end with the parameters `spec`."""
    window_bytes = 2 * spec.frame_length
    # Each bin has a bit-reversed index and a mel weight of 16 bits, and 1.25 twiddle factors of 32 bits.
    bin_bytes = 9 * spec.fft_length // 2
    # Each band has a 16-bit edge, and the self-test's expected value and tolerance.
    band_bytes = (2 + 2 * _WORD_BYTES) * spec.bands
    return _FRONT_END_BYTES + window_bytes + bin_bytes + band_bytes
