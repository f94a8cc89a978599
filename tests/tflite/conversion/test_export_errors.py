"""An export's error names the cause that was observed, and no other."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_tcn_layers import ExportError
from tests.support.export import export_model
from tests.support.oracle import assert_close, build_sequential, make_random_array


class NumpyNoise(layers.Layer):
    """Random in Keras, and constant once traced."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def call(self, x):
        return x + self.rng.normal()


class ShiftWhenTraced(layers.Layer):
    def call(self, x):
        return x if tf.executing_eagerly() else x + 0.01


def test_observed_randomness_is_reported(tmp_path):
    with pytest.raises(ExportError, match=r"different outputs for identical inputs.*random"):
        export_model(tmp_path, build_sequential((4, 2), NumpyNoise()))


def test_deterministic_mismatch_is_not_attributed_to_randomness_or_an_offset(tmp_path):
    with pytest.raises(ExportError, match=r"differs from Keras.*reproducible") as raised:
        export_model(tmp_path, build_sequential((4, 2), ShiftWhenTraced()))
    assert "random" not in str(raised.value)
    assert "offset" not in str(raised.value)


@pytest.mark.filterwarnings("ignore:.*model.quantize")
@pytest.mark.parametrize("mode", ["int8", "float8"])
def test_model_quantized_by_keras_is_rejected_with_the_alternative(tmp_path, mode):
    model = build_sequential((4, 2), layers.Flatten(), layers.Dense(2, name="head"))
    model.quantize(mode)
    with pytest.raises(ExportError, match=rf"'head': `model.quantize\('{mode}'\)`.*quantize='int8'"):
        export_model(tmp_path, model)


def test_embedding_quantized_by_keras_still_exports(tmp_path):
    model = build_sequential((4,), layers.Embedding(5, 2))
    model.quantize("int8")
    tflite_model, _ = export_model(tmp_path, model)
    token_ids = np.float32([[0, 4, 2, 1]])
    assert_close(tflite_model(token_ids), model(token_ids))


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"target": "micro"}])
def test_mel_spectrogram_error_recommends_log_mel(tmp_path, options):
    mel = layers.MelSpectrogram(64, 32, num_mel_bins=4, name="mel")
    model = build_sequential((128, 1), layers.Reshape((128,)), mel, layers.Dense(2))
    with pytest.raises(ExportError, match=r"'mel'.*FFT.*LogMel"):
        export_model(tmp_path, model, calibration=0.1 * make_random_array(4000, 1), **options)
