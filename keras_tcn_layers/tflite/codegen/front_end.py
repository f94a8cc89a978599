"""The fixed-point formats and tables of the firmware's log-mel front end, `tcn_host_sound.c`."""

import math

import numpy as np
from numpy.typing import ArrayLike

from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.tflite.codegen.c_syntax import (
    format_array,
    format_float,
    format_float_array,
    format_struct,
    format_table,
)
from keras_tcn_layers.tflite.spec.metadata import SelfTest

# The 16-bit window and twiddle factors add less error than white noise of this size, relative to the peak.
_RELATIVE_NOISE = 2**-13
# The self-test's tolerance for a log-mel value that is far above the noise.
_MIN_TOLERANCE = 0.01


def format_front_end(
    name: str, spec: LogMelSpec, call_samples: int, first_end: int, self_test: SelfTest
) -> str:
    """Return the C tables, buffers and `tcn_front_end` struct of a model.

    Args:
        name: The model's C identifier.
        spec: The log-mel parameters.
        call_samples: The number of samples per call of the model.
        first_end: The number of samples of a call that complete its first frame.
        self_test: The model's self-test, with its last frame.
    """
    fft_length = spec.fft_length
    bin_count = fft_length // 2
    stage_count = bin_count.bit_length() - 1
    peak = float(np.abs(self_test["rows"][0]).max())
    spectrum_bits = _count_spectrum_bits(spec, peak)
    # The window and every FFT pass but the last halve the values.
    sample_bits = spectrum_bits + (stage_count + 1) // 2
    # The last bin lies at or above the upper edge of the last mel filter, so its weight is zero.
    positions = spec.mel_positions[:bin_count]
    bit_reversed_indices = [int(f"{k:0{stage_count}b}"[::-1], 2) for k in range(bin_count)]
    bin_entries = zip(bit_reversed_indices, _convert_to_fixed_point(positions % 1, 16, "uint16"), strict=True)
    integer_tables = {
        "window": _convert_to_fixed_point(spec.window, 15, "int16"),
        "edges": np.searchsorted(positions, range(spec.bands + 2)).astype("uint16"),
        "fft_twiddles": _pack_twiddles(np.outer(np.arange(bin_count // 4), [1, 2, 3]) / bin_count),
        "split_twiddles": _pack_twiddles(np.arange(1, bin_count // 2 + 1) / fft_length),
    }
    expected = np.array(self_test["last_frame"])
    float_tables = {"expected": expected, "tolerances": compute_frame_tolerances(spec, expected, peak)}
    return "\n".join(
        [
            *(format_array(f"static const {x.dtype}_t {key}[]", x) for key, x in integer_tables.items()),
            *(format_float_array(key, values) for key, values in float_tables.items()),
            format_table("static const tcn_bin_entry bins[]", bin_entries),
            f"static int32_t history[{spec.frame_length}];",
            f"static tcn_bin spectrum[{bin_count}];",
            f"static float frame[{spec.bands}];",
            "static tcn_sound_state sound_state;",
            format_struct(
                f"const tcn_front_end {name}_front_end",
                frame_length=spec.frame_length,
                frame_step=spec.frame_step,
                bands=spec.bands,
                fft_length=fft_length,
                call_samples=call_samples,
                first_end=first_end,
                sample_scale=2**sample_bits,
                max_amplitude=format_float(_get_max_amplitude(peak)),
                power_fraction_bits=2 * spectrum_bits,
                power_floor=math.ceil(spec.POWER_FLOOR * 4**spectrum_bits),
                **{key: key for key in (*integer_tables, *float_tables)},
                **{key: key for key in ("bins", "history", "spectrum", "frame")},
                state="&sound_state",
            ),
        ]
    )


def estimate_noise(spec: LogMelSpec, peak: float) -> float:
    """Return the standard deviation of white noise whose effect bounds the firmware's rounding errors.

    Args:
        spec: The log-mel parameters.
        peak: The largest magnitude of the samples.
    """
    return _RELATIVE_NOISE * peak + 2.0 ** -_count_spectrum_bits(spec, peak)


def compute_frame_tolerances(spec: LogMelSpec, frame: np.ndarray, peak: float) -> np.ndarray:
    """Bound the firmware's error in each band of a log-mel frame.

    Args:
        spec: The log-mel parameters.
        frame: The exact log-mel values, `(..., bands)`.
        peak: The largest magnitude of the frame's samples.

    Returns:
        The maximum absolute errors, with the shape of `frame`.
    """
    noise_power = estimate_noise(spec, peak) ** 2 * np.sum(spec.window**2) * spec.filters.sum(0)
    # A relative amplitude error r changes the logarithm of the power by at most 4 r, up to r = 0.8.
    return _MIN_TOLERANCE + 4 * np.sqrt(noise_power / np.exp(frame))


def _get_max_amplitude(peak: float) -> int:
    """Return the power of two at which samples are clipped, for typical samples of up to `peak`."""
    # Filtered or mixed audio can exceed ±1.
    return 2 << math.ceil(math.log2(max(peak, 1)))


def _count_spectrum_bits(spec: LogMelSpec, peak: float) -> int:
    """Return the number of fraction bits of the spectrum, for typical samples of up to `peak`."""
    # A bin is at most half of `fft_length` times the amplitude, and the sum of two bins must fit in int32.
    return 31 - int(math.log2(spec.fft_length * _get_max_amplitude(peak)))


def _convert_to_fixed_point(values: ArrayLike, fraction_bits: int, dtype: str) -> np.ndarray:
    """Return `values` in a fixed-point format, saturated to the range of `dtype`."""
    limits = np.iinfo(dtype)
    return np.clip(np.rint(np.ldexp(values, fraction_bits)), limits.min, limits.max).astype(dtype)


def _pack_twiddles(turns: np.ndarray) -> np.ndarray:
    """Return int32 words with the Q15 cosine of each angle in the lower half and its sine in the upper.

    The angles, `turns`, are fractions of a full turn.
    """
    factors = np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], -1)
    return _convert_to_fixed_point(factors, 15, "<i2").view("<i4").ravel()
