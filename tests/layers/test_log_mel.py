"""`LogMel` against the oracle, and its input validation."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN, LogMel
from tests.support import oracle
from tests.support.oracle import assert_close, build_sequential, make_test_audio, to_numpy


@pytest.mark.parametrize(
    ("arguments", "resolved_arguments", "samples"),
    [
        ((16000,), (400, 160, 40), 1999),
        ((44100,), (1102, 441, 40), 2500),
        ((8000, 256, 128, 23), (256, 128, 23), 256),
        ((8000, 50, 77, 5), (50, 77, 5), 500),
        ((100.5, 9, 1, 1), (9, 1, 1), 20),
    ],
)
def test_spectrogram_matches_the_oracle(arguments, resolved_arguments, samples):
    layer = LogMel(*arguments)
    audio = make_test_audio(samples, batch=2)
    expected = oracle.compute_log_mel(audio, arguments[0], *resolved_arguments)
    assert_close(layer(audio), expected, 2e-5)
    assert_close(layer.front_end(audio[..., 0]), expected, 2e-5)
    assert layer.compute_output_shape(audio.shape) == expected.shape


@pytest.mark.parametrize(
    "frequencies",
    [{"min_frequency": 300, "max_frequency": 3400}, {"min_frequency": 0}, {"max_frequency": 999.5}],
)
def test_frequency_range_matches_the_oracle_and_survives_the_config(frequencies):
    layer = LogMel.from_config(LogMel(8000, bands=12, **frequencies).get_config())
    audio = make_test_audio(500, batch=2)
    expected = oracle.compute_log_mel(audio, 8000, 200, 80, 12, **frequencies)
    assert_close(layer(audio), expected, 2e-5)
    assert_close(layer.front_end(audio[..., 0]), expected, 2e-5)


def test_impulse_affects_only_overlapping_frames_and_silence_equals_the_floor():
    audio = np.zeros((1, 1000, 1), "float32")
    audio[0, 610] = 1
    frames = to_numpy(LogMel(8000)(audio))[0]
    assert np.flatnonzero(frames.max(1) > -13.8).tolist() == [6, 7]
    assert_close(frames[0], np.full(40, np.log(1e-6)), 1e-6)


def test_mixed_precision_model_trains_with_variable_length_and_reloads(tmp_path):
    log_mel = LogMel(8000, bands=8, dtype="mixed_float16")
    model = build_sequential((None, 1), log_mel, TCN(4, dilations=[1]), layers.Dense(1))
    model.compile("adam", "mse")
    for samples in (400, 555):
        assert np.isfinite(model.train_on_batch(make_test_audio(samples, 2), np.ones((2, 1))))
    audio = make_test_audio(700)
    assert_close(
        to_numpy(log_mel(audio)).astype("float32"), oracle.compute_log_mel(audio, 8000, 200, 80, 8), 1e-3
    )
    model.save(tmp_path / "model.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(audio), model(audio), 1e-3
    )


@pytest.mark.parametrize(
    ("run_invalid_call", "message"),
    [
        (lambda: LogMel(16), "in Hz"),
        (lambda: LogMel("16000"), "in Hz"),
        (lambda: LogMel(16000, 0.025), "frame_length=0.025"),
        (lambda: LogMel(16000, frame_step=0), "frame_step=0"),
        (lambda: LogMel(16000, bands=200), "empty.*frame_length=1024"),
        (lambda: LogMel(16000, max_frequency=8001), "0 to 8000.*max_frequency=8001"),
        (lambda: LogMel(16000, min_frequency=-1), "min_frequency=-1"),
        (lambda: LogMel(16000, min_frequency=900, max_frequency=900), "below `max_frequency`"),
        (lambda: LogMel(16000, max_frequency=300), "20 to 300 Hz.*wider frequency range"),
        (lambda: LogMel(16000)(keras.Input((16000,))), r"x\[..., None\]"),
        (lambda: LogMel(16000)(keras.Input((16000, 2))), "mono audio"),
        (lambda: LogMel(16000)(np.zeros((1, 399, 1))), "400 samples.*399"),
    ],
)
def test_invalid_input_is_rejected(run_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        run_invalid_call()


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_fit_raises_on_unscaled_pcm(dtype):
    model = build_sequential((400, 1), LogMel(8000, bands=4), layers.Flatten(), layers.Dense(1))
    model.compile("sgd", "mse")
    audio = make_test_audio(400, batch=2)
    targets = np.ones((2, 1))
    # The exception type of a compiled training step depends on the backend.
    with pytest.raises(Exception, match="Divide 16-bit PCM"):
        model.fit((audio * 2**15).astype(dtype), targets, verbose=0)


def test_integer_tensor_raises():
    with pytest.raises(ValueError, match=r"dtype int16\. Divide 16-bit PCM"):
        LogMel(8000)(np.zeros((1, 400, 1), "int16"))


def test_saved_model_with_integer_input_loads(tmp_path):
    model = keras.Sequential([keras.Input((400, 1), dtype="int16"), LogMel(8000, bands=4), layers.Dense(1)])
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras").get_weights()[0], model.get_weights()[0])
