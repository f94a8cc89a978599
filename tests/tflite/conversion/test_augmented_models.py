"""A model exports to the same files with and without its augmentation layers."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import BackgroundNoise, ExportError, LogMel, RandomGain, RandomRotation3D
from tests.support.export import export_model, needs_micro
from tests.support.models import make_tcn
from tests.support.oracle import make_random_array, make_test_audio, randomize_weights

pytestmark = pytest.mark.slow


def export_bytes(directory, shape, model_layers, **options):
    """Export the Sequential model of `model_layers`, and return the contents of the TFLite file."""
    model = keras.Sequential([keras.Input(shape, name="x"), *model_layers], name="model")
    return Path(export_model(directory, model, **options)[1].path).read_bytes()


def test_int8_sensor_model_is_unchanged(tmp_path):
    recording = make_random_array(400, 3) + 9
    normalization = layers.Normalization()
    normalization.adapt(recording[None])
    network = [normalization, make_tcn(), layers.Dense(2)]
    augmentation = [RandomRotation3D(30), RandomGain(3), BackgroundNoise(make_random_array(99, 3))]
    options = {"quantize": "int8", "calibration": recording}
    expected = export_bytes(tmp_path, (13, 3), network, **options)
    assert export_bytes(tmp_path, (13, 3), augmentation + network, **options) == expected


@needs_micro
def test_audio_firmware_is_unchanged(tmp_path):
    network = [LogMel(8000, bands=8), make_tcn(), layers.Dense(2)]
    randomize_weights(keras.Sequential([keras.Input((1210, 1)), *network]))
    augmentation = [BackgroundNoise(make_test_audio(5000)[0]), RandomGain(20)]
    options = {"streaming": True, "c_dir": tmp_path / "c"}
    expected = export_bytes(tmp_path, (1210, 1), network, **options)
    expected_source = (tmp_path / "c/tcn_model.c").read_text()
    assert export_bytes(tmp_path, (1210, 1), augmentation + network, **options) == expected
    assert (tmp_path / "c/tcn_model.c").read_text() == expected_source


def test_statistics_of_rotated_data_accept_the_original_data_but_not_other_units(tmp_path):
    recording = make_random_array(1300, 3) / 20 + np.float32([0, 0, 9.8])
    rotation = RandomRotation3D(40, seed=0)
    normalization = layers.Normalization()
    normalization.adapt(rotation(recording.reshape(-1, 13, 3), training=True))
    network = [normalization, make_tcn()]
    with pytest.raises(ExportError, match="the model was trained on"):
        export_bytes(tmp_path, (13, 3), network, calibration=recording)
    with pytest.raises(ExportError, match="the model was trained on"):
        export_bytes(tmp_path, (13, 3), [rotation, *network], calibration=recording / 9.8)
    assert export_bytes(tmp_path, (13, 3), [rotation, *network], calibration=recording)
