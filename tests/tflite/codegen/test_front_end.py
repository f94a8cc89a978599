"""The firmware's fixed-point log-mel front end, compared with an explicit DFT."""

import subprocess

import numpy as np
import pytest

from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.tflite.codegen.c_syntax import format_float_array
from keras_tcn_layers.tflite.codegen.front_end import compute_frame_tolerances, format_front_end
from tests.support import oracle
from tests.support.firmware import BAD_INPUT
from tests.support.paths import HOSTS_DIRECTORY, TEMPLATES_DIRECTORY
from tests.support.toolchains import CORTEX_M0_PLUS, CORTEX_M4, NATIVE, require_tools

pytestmark = pytest.mark.slow

DEFAULT_SPEC = LogMelSpec(16000, 400, 160, 40)
SPECS = [
    DEFAULT_SPEC,
    LogMelSpec(8000, 200, 80, 40),
    LogMelSpec(8000, 8, 3, 2, min_frequency=0),
    LogMelSpec(8000, 16, 8, 3),
    LogMelSpec(8000, 256, 100, 8, min_frequency=300, max_frequency=3400),
    LogMelSpec(48000, 2048, 480, 64),
]


def run_front_end(directory, spec, frames, toolchain=NATIVE, peak=1):
    """Return the firmware's log-mel values of `frames`, `(count, frame_length)`, and its clipped count."""
    compiler, emulator = toolchain
    require_tools(compiler[0], *emulator[:1])
    self_test = {"rows": [[[peak]]], "last_frame": [0] * spec.bands}
    definitions = format_front_end("model", spec, spec.frame_length, spec.frame_length, self_test)
    samples = format_float_array("samples", frames.ravel()).replace("nanf", "NAN")
    (directory / "front_end.h").write_text(f"#include <math.h>\n{definitions}\n{samples}\n")
    templates = TEMPLATES_DIRECTORY / "c"
    sources = [
        HOSTS_DIRECTORY / "front_end_driver.c",
        templates / "tcn_host.c",
        templates / "tcn_host_sound.c",
    ]
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-I", templates, "-I", directory]
    if toolchain is NATIVE:
        flags += ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    subprocess.run([*compiler, *flags, *sources, "-lm", "-o", directory / "driver"], check=True)
    result = subprocess.run([*emulator, directory / "driver"], check=True, capture_output=True, timeout=60)
    *bits, clipped_count = map(int, result.stdout.split())
    return np.uint32(bits).view("float32").reshape(len(frames), spec.bands), clipped_count


def compute_expected(spec, frames):
    arguments = spec.sample_rate, spec.frame_length, spec.frame_length, spec.bands
    audio = np.float32(frames).reshape(1, -1, 1)
    return oracle.compute_log_mel(audio, *arguments, spec.min_frequency, spec.max_frequency)[0]


def make_extreme_frames(length):
    """Return frames of peak 1 whose power is concentrated in a few bins, or spread over all."""
    t = np.arange(length)
    noise = np.random.default_rng(0).uniform(-1, 1, length)
    square_waves = [np.sign(np.cos(np.pi * t / period + 0.1)) for period in (1, 2, 4, 9)]
    return np.stack([noise, noise.repeat(23)[:length], np.sin(0.7 * t), t >= 0, *square_waves])


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: str(spec.frame_length))
def test_error_is_within_the_self_test_tolerance_at_every_level_without_overflow(tmp_path, spec):
    peaks = np.repeat([2, -2, 1e-2, 1e-3, 1e-5], 8)
    frames = peaks[:, None] * np.tile(make_extreme_frames(spec.frame_length), (5, 1))
    actual, clipped_count = run_front_end(tmp_path, spec, frames)
    expected = compute_expected(spec, frames)
    tolerances = [
        compute_frame_tolerances(spec, frame, min(abs(peak), 1))
        for frame, peak in zip(expected, peaks, strict=True)
    ]
    assert clipped_count == 0
    assert (np.abs(actual - expected) < np.divide(tolerances, 2)).all()


def test_noisy_audio_is_accurate_from_full_scale_to_one_pcm_step(tmp_path):
    audio = oracle.make_test_audio(8 * 400)[0].reshape(8, 400)
    audio /= np.abs(audio).max(1, keepdims=True)
    frames = np.concatenate([gain * audio for gain in (1, 10**-1.5, 1e-3, 2**-15, 0)])
    actual, _ = run_front_end(tmp_path, DEFAULT_SPEC, frames)
    errors = np.abs(actual - compute_expected(DEFAULT_SPEC, frames)).reshape(5, -1).max(1)
    assert (errors < [0.002, 0.002, 0.01, 0.01, 1e-4]).all()


@pytest.mark.parametrize("toolchain", [CORTEX_M4, CORTEX_M0_PLUS], ids=["Cortex-M4", "Cortex-M0+"])
def test_emulated_core_computes_the_same_bits_as_the_native_build(tmp_path, toolchain):
    frames = np.concatenate([gain * make_extreme_frames(400) for gain in (2, 1e-3)])
    actual, _ = run_front_end(tmp_path, DEFAULT_SPEC, frames, toolchain)
    np.testing.assert_array_equal(actual, run_front_end(tmp_path, DEFAULT_SPEC, frames)[0])


@pytest.mark.parametrize(("peak", "limit"), [(0.1, 2), (3, 8)])
def test_samples_beyond_the_headroom_are_clipped_and_counted(tmp_path, peak, limit):
    frames = np.random.default_rng(0).normal(0, limit / 2, (2, 400))
    frames[0, 200] = 1e30
    actual, clipped_count = run_front_end(tmp_path, DEFAULT_SPEC, frames, peak=peak)
    assert clipped_count == np.count_nonzero(np.abs(frames) > limit) > 10
    expected = compute_expected(DEFAULT_SPEC, frames.clip(-limit, limit))
    np.testing.assert_allclose(actual, expected, atol=0.002)


def test_nan_is_rejected_for_a_float_model(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as error:
        run_front_end(tmp_path, DEFAULT_SPEC, np.full((1, 400), np.nan))
    assert error.value.returncode == BAD_INPUT
