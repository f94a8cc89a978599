"""The augmentation layers: their distributions, seeds, masks, serialization and argument validation."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from keras import layers
from scipy.spatial.transform import Rotation

from keras_tcn_layers import TCN, BackgroundNoise, LogMel, RandomGain, RandomRotation3D, Stream
from keras_tcn_layers.layers import noise_bank
from tests.support.oracle import assert_close, build_sequential, make_random_array, make_test_audio, to_numpy

NOISE = np.random.default_rng(1).normal(size=300).astype("float32")
WINDOWS = make_random_array(4, 20, 6)
LAYER_FACTORIES = {
    "gain": lambda **kwargs: RandomGain(12, **kwargs),
    "noise": lambda **kwargs: BackgroundNoise(NOISE, (0, 10), **kwargs),
    "rotation": lambda **kwargs: RandomRotation3D(90, channels=[5, 1, 2], **kwargs),
}
for_each_layer = pytest.mark.parametrize("make_layer", LAYER_FACTORIES.values(), ids=LAYER_FACTORIES)


def augment_windows(layer, x, **kwargs):
    return to_numpy(layer(x, training=True, **kwargs))


def build_all_layers(**kwargs):
    return [make_layer(**kwargs) for make_layer in LAYER_FACTORIES.values()]


def compute_snr(signal, noise):
    return 10 * np.log10(np.mean(signal**2, (1, 2)) / np.mean(noise**2, (1, 2)))


def assert_uniform(values, low, high):
    assert low - 1e-3 <= values.min() and values.max() <= high + 1e-3
    assert scipy.stats.kstest((values - low) / (high - low), "uniform").pvalue > 1e-4


def test_gain_is_constant_in_a_window_and_uniform_in_decibels():
    x = make_random_array(1000, 5, 2)
    gains = augment_windows(RandomGain(20), x) / x
    np.testing.assert_allclose(gains, np.broadcast_to(gains[:, :1, :1], x.shape), 1e-5)
    assert_uniform(20 * np.log10(gains[:, 0, 0]), -20, 20)


def test_rotation_is_shared_by_steps_and_sensors_with_uniform_angle_and_axis():
    x = make_random_array(1000, 7, 6)
    x[:, :3, :3] = np.eye(3)
    y = augment_windows(RandomRotation3D(40), x)
    matrices = y[:, :3, :3]
    assert_close(y, (x.reshape(1000, -1, 3) @ matrices).reshape(x.shape), 1e-5)
    rotations = Rotation.from_matrix(matrices)
    assert_close(rotations.as_matrix(), matrices, 1e-5)
    assert_uniform(np.degrees(rotations.magnitude()), 0, 40)
    # Each coordinate of a uniform point on the sphere is uniform.
    for coordinates in rotations.as_rotvec().T / rotations.magnitude():
        assert_uniform(coordinates, -1, 1)


def test_rotation_changes_only_the_selected_channels():
    x = make_random_array(4, 10, 8)
    channels = [7, 0, 2, 3, 4, 6]
    expected = x.copy()
    expected[..., channels] = augment_windows(RandomRotation3D(90, seed=3), x[..., channels])
    assert_close(augment_windows(RandomRotation3D(90, channels=channels, seed=3), x), expected, 1e-6)


def test_snr_is_uniform_regardless_of_signal_and_noise_levels():
    x = make_random_array(1000, 50, 1) * np.geomspace(1e-3, 1, 1000, dtype="float32")[:, None, None]
    layer = BackgroundNoise(NOISE * np.geomspace(1, 1000, len(NOISE)))
    assert_uniform(compute_snr(x, augment_windows(layer, x) - x), 5, 30)


@pytest.mark.parametrize(("noise_length", "window_length"), [(300, 50), (30, 101), (3 * 4096, 50)])
def test_added_noise_is_a_segment_of_the_looped_recording(noise_length, window_length):
    noise = np.random.default_rng(2).normal(size=noise_length)
    x = np.ones((16, window_length, 1), "float32")
    added = (augment_windows(BackgroundNoise(noise, 0), x) - x)[..., 0]
    segments = noise[(np.arange(noise_length)[:, None] + np.arange(window_length)) % noise_length]
    segments /= np.sqrt(np.mean(segments**2, 1, keepdims=True))
    offsets = (added @ segments.T).argmax(1)
    assert_close(added, segments[offsets], 1e-5)
    assert len(set(offsets)) > 8


def test_recordings_contribute_equal_power_without_their_zero_padding():
    recordings = {
        "quiet": pd.DataFrame({"channel_0": np.pad(np.full(100, 1e-3), (50, 900))}),
        "silent": pd.DataFrame({"channel_0": np.zeros(100)}),
        "loud": pd.DataFrame({"channel_0": np.full(100, -0.9)}),
    }
    added = augment_windows(BackgroundNoise(recordings, 0), np.ones((200, 20, 1), "float32")) - 1
    assert_close(np.abs(added), np.ones_like(added), 1e-5)
    assert abs(added.mean()) < 0.3


@pytest.mark.parametrize(
    ("noise_row", "expected_row"), [([1], [1, 1]), ([1, -7], [0.2, -1.4]), ([1, -7], [-1])]
)
def test_noise_channels_are_broadcast_matched_or_averaged(noise_row, expected_row):
    x = np.ones((2, 5, len(expected_row)), "float32")
    added = augment_windows(BackgroundNoise(np.tile(np.float32(noise_row), (40, 1)), 0), x) - x
    assert_close(added, x * expected_row, 1e-5)


def test_silent_window_gets_noise_relative_to_its_batch_and_silence_stays_finite():
    x = np.zeros((2, 50, 1), "float32")
    assert not augment_windows(BackgroundNoise(NOISE), x).any()
    x[0] = 2
    assert np.mean(augment_windows(BackgroundNoise(NOISE, 10), x)[1] ** 2) == pytest.approx(0.2, 1e-4)
    clicks = np.pad(np.zeros(10**6), 1, constant_values=1)
    assert_close(augment_windows(BackgroundNoise(clicks, seed=0), x), x, 1e-7)


def test_snr_excludes_masked_steps():
    x = make_random_array(3, 50, 1)
    x[:, 20:] = -99
    x[2] = -99
    y = augment_windows(build_sequential((50, 1), layers.Masking(-99), BackgroundNoise(NOISE, 10)), x)
    assert_close(compute_snr(x[:2, :20], (y - x)[:2, :20]), np.full(2, 10), 1e-4)
    assert not y[2].any()


@for_each_layer
def test_mask_is_propagated_and_masked_steps_are_unchanged(make_layer):
    mask = np.arange(20) < np.array([[20], [5], [1], [12]])
    y = augment_windows(make_layer(), WINDOWS, mask=keras.ops.convert_to_tensor(mask))
    assert np.array_equal(y[~mask], WINDOWS[~mask]) and (y != WINDOWS).any(2)[mask].all()

    x = WINDOWS * mask[..., None]
    y = augment_windows(build_sequential((20, 6), layers.Masking(), make_layer(seed=1)), x)
    pooling = layers.GlobalAveragePooling1D()
    means = augment_windows(build_sequential((20, 6), layers.Masking(), make_layer(seed=1), pooling), x)
    assert_close(means, y.sum(1) / mask.sum(1, keepdims=True), 1e-5)


@for_each_layer
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_inference_is_the_exact_identity(make_layer, dtype):
    layer = make_layer(dtype=dtype)
    assert np.array_equal(to_numpy(layer(WINDOWS)), WINDOWS)
    assert np.array_equal(to_numpy(layer(WINDOWS, training=False)), WINDOWS)
    assert layer(keras.Input((None, 6))).dtype == augment_windows(layer, WINDOWS).dtype == "float32"


@for_each_layer
def test_seed_determines_the_sequence_and_survives_the_config(make_layer):
    layer = make_layer(seed=7)
    restored = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    first, second = augment_windows(layer, WINDOWS), augment_windows(layer, WINDOWS)
    assert np.array_equal(augment_windows(restored, WINDOWS), first)
    assert np.array_equal(augment_windows(restored, WINDOWS), second)
    assert not np.allclose(first, second) and not np.allclose(
        augment_windows(make_layer(seed=8), WINDOWS), first
    )


def test_saved_and_cloned_models_augment_identically_and_have_no_weights(tmp_path):
    model = build_sequential((20, 6), *build_all_layers(seed=5))
    model.save(tmp_path / "model.keras")
    copies = [keras.saving.load_model(tmp_path / "model.keras"), keras.models.clone_model(model)]
    expected = augment_windows(model, WINDOWS)
    assert all(np.array_equal(augment_windows(copy, WINDOWS), expected) for copy in copies)
    assert not model.weights


@pytest.mark.parametrize("jit_compile", [False] if keras.backend.backend() == "torch" else [False, True])
def test_compiled_training_draws_new_values_at_each_step_for_any_length(jit_compile):
    model = build_sequential((None, 6), *build_all_layers(), layers.Dense(1))
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile)
    batches = [(x, to_numpy(model(x))) for x in (WINDOWS, WINDOWS[:3, :13], WINDOWS)]
    history = model.fit((batch for batch in batches), epochs=3, steps_per_epoch=1, shuffle=False, verbose=0)
    losses = history.history["loss"]
    assert len(set(losses)) == 3 and min(losses) > 1e-3
    assert model.evaluate(*batches[0], verbose=0) < 1e-10


def test_integer_input_is_augmented_in_float():
    counts = np.full((4, 10, 3), 30_000, "int16")
    expected = augment_windows(RandomGain(12, seed=1), counts.astype("float32"))
    assert_close(augment_windows(RandomGain(12, seed=1), counts), expected, 1e-6)


def test_log_mel_accepts_strong_augmentation_but_still_rejects_augmented_pcm():
    audio = make_test_audio(400, batch=32)
    audio /= np.abs(audio).max()
    augmentation = build_sequential((400, 1), BackgroundNoise(NOISE, (0, 10), seed=0), RandomGain(36, seed=1))
    log_mel = LogMel(8000, bands=4)
    augmented = augment_windows(augmentation, audio)
    assert np.abs(augmented).max() > 16 and np.isfinite(augment_windows(log_mel, augmented)).all()
    with pytest.raises(ValueError, match="Divide 16-bit PCM"):
        augment_windows(log_mel, augment_windows(augmentation, np.rint(audio * 1000)))


@pytest.mark.parametrize("window", [13, None])
def test_stream_has_the_outputs_and_cost_of_the_model_without_augmentation(window):
    tcn = TCN(4, dilations=[1, 2])
    options = {"batch_size": len(WINDOWS), "unbounded": window is None}
    plain = Stream(build_sequential((window, 6), tcn), **options)
    augmentation = build_sequential((window, 6), *build_all_layers())
    stream = Stream(build_sequential((window, 6), augmentation, tcn), **options)
    assert np.array_equal(stream(WINDOWS), plain(WINDOWS))
    assert stream.cached and stream.reason == plain.reason


def make_noise_table(sample_rate):
    table = pd.DataFrame({"channel_0": NOISE})
    table.attrs["sample_rate"] = sample_rate
    return table


@pytest.mark.parametrize(
    ("run_invalid_call", "message"),
    [
        (lambda: RandomGain(-6), "max_db=-6"),
        (lambda: RandomGain(float("nan")), "max_db=nan"),
        (lambda: RandomGain(6, seed=0.5), "seed=0.5"),
        (lambda: RandomRotation3D(200), "0 to 180"),
        (lambda: RandomRotation3D(9, channels=[0, 1]), "three distinct"),
        (lambda: RandomRotation3D(9, channels=[0, 1, 1]), "three distinct"),
        (lambda: RandomRotation3D(9)(keras.Input((9, 7))), "7 channels.*`channels`"),
        (lambda: RandomRotation3D(9, channels=[1, 2, 3])(keras.Input((9, 3))), "0 to 2"),
        (lambda: RandomRotation3D(9)(keras.Input((9,))), "batch, steps, channels"),
        (lambda: BackgroundNoise(NOISE, (30, 5)), "low <= high"),
        (lambda: BackgroundNoise("noise/*.wav"), "not paths.*read_recordings"),
        (lambda: BackgroundNoise([]), "`noise`"),
        (lambda: BackgroundNoise(np.zeros(9)), "only zeros"),
        (lambda: BackgroundNoise(np.append(NOISE, np.nan)), "NaN"),
        (lambda: BackgroundNoise(NOISE.reshape(3, 100)), r"noise\[..., None\]"),
        (lambda: BackgroundNoise([make_noise_table(8000), make_noise_table(44100)]), "sample.rate"),
        (lambda: BackgroundNoise(NOISE.reshape(-1, 2))(keras.Input((9, 3))), "3 channels.*has 2"),
        (lambda: BackgroundNoise(NOISE)(keras.Input((9,))), r"x\[..., None\]"),
    ],
)
def test_invalid_argument_is_rejected(run_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        run_invalid_call()


def test_noise_beyond_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(noise_bank, "_MAX_VALUES", 299)
    with pytest.raises(ValueError, match="at most 299 values"):
        BackgroundNoise(NOISE)
