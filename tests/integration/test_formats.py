"""Files saved by earlier releases must still load. Add files to `tests/formats/`; never modify one."""

import keras
import numpy as np
import pytest

from keras_tcn_layers import TFLiteModel, from_keras_tcn
from tests.support.oracle import assert_close, to_numpy
from tests.support.paths import FORMATS_DIRECTORY

EXPECTED = dict(np.load(FORMATS_DIRECTORY / "expected.npz"))
INPUTS = EXPECTED["x"]


def test_v1_keras_and_weights_files_reproduce_outputs():
    model = keras.saving.load_model(FORMATS_DIRECTORY / "v1.keras")
    assert_close(model(INPUTS), EXPECTED["v1.keras"], 1e-5)
    clone = keras.models.clone_model(model)
    clone.load_weights(FORMATS_DIRECTORY / "v1.weights.h5")
    assert_close(clone(INPUTS), EXPECTED["v1.keras"], 1e-5)


@pytest.mark.parametrize("name", ["window", "internal", "external", "external_int8"])
def test_v1_tflite_model_reproduces_outputs_after_reset(name):
    tflite_model = TFLiteModel(FORMATS_DIRECTORY / f"v1_{name}.tflite")
    expected = EXPECTED["v1.tflite"]
    for _ in range(2):
        assert_close(tflite_model(INPUTS[:1]), expected, 0.05 if "int8" in name else 1e-5)
        tflite_model.reset()


def test_keras_tcn_file_reproduces_outputs():
    assert_close(
        from_keras_tcn(FORMATS_DIRECTORY / "keras_tcn.keras")(INPUTS), EXPECTED["keras_tcn.keras"], 1e-5
    )


def test_v2_tflite_model_reproduces_outputs():
    tflite_model = TFLiteModel(FORMATS_DIRECTORY / "v2_span.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v2_expected.npz")
    assert tflite_model.metadata["format"] == 2
    assert_close(tflite_model(expected["x"])[:, tflite_model.warmup :], expected["y"], 1e-5)


def test_v3_audio_models_reproduce_outputs_and_events():
    tflite_model = TFLiteModel(FORMATS_DIRECTORY / "v3_sound.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v3_expected.npz")
    assert tflite_model.metadata["format"] == 3
    assert_close(tflite_model(expected["x"])[0, tflite_model.warmup :], expected["y"], 1e-4)
    assert [
        [output_index - tflite_model.warmup, class_index] for output_index, class_index in tflite_model.events
    ] == expected["events"].tolist()
    model = keras.saving.load_model(FORMATS_DIRECTORY / "v3_sound.keras")
    assert_close(model(expected["x"][:, -1210:]), expected["y"][-1:], 1e-4)


def test_v3_forecaster_with_fitted_dilations_reproduces_outputs():
    model = keras.saving.load_model(FORMATS_DIRECTORY / "v3_forecast.keras")
    expected = np.load(FORMATS_DIRECTORY / "v3_forecast.npz")
    assert_close(model(expected["x"]), expected["y"], 1e-5)


def test_v4_alarm_reproduces_outputs_and_events():
    tflite_model = TFLiteModel(FORMATS_DIRECTORY / "v4_alarm.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v4_alarm.npz")
    assert tflite_model.metadata["format"] == 4
    assert_close(tflite_model(expected["x"])[0, tflite_model.warmup :], expected["y"], 1e-5)
    assert np.array_equal(tflite_model.events, expected["events"] + [tflite_model.warmup, 0])
    assert tflite_model.is_active(0) and not tflite_model.is_active(1)


def test_v4_frequency_range_and_augmentation_layers_reproduce_outputs():
    tflite_model = TFLiteModel(FORMATS_DIRECTORY / "v4_frequency_range.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v4_frequency_range.npz")
    assert tflite_model.metadata["format"] == 4
    assert_close(tflite_model(expected["x"])[0, tflite_model.warmup :], expected["y"], 1e-4)
    model = keras.saving.load_model(FORMATS_DIRECTORY / "v4_frequency_range.keras")
    assert_close(model(expected["x"][:, -1210:]), expected["y"][-1:], 1e-4)
    # The noise has 100 samples, and repeats.
    noise = to_numpy(model.layers[0](np.ones((1, 200, 1), "float32"), training=True)) - 1
    assert noise.std() > 0.3 and np.array_equal(noise[:, :100], noise[:, 100:])


def test_v4_stream_with_reduced_ranks_reproduces_outputs():
    tflite_model = TFLiteModel(FORMATS_DIRECTORY / "v4_rank.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v4_rank.npz")
    metadata = tflite_model.metadata
    assert metadata["format"] == 4 and all("rank" in x for x in metadata["outputs"] + metadata["state"])
    assert_close(tflite_model(expected["x"])[0, tflite_model.warmup :], expected["y"], 1e-5)
