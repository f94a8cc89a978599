"""Exports of models whose inputs or outputs have an offset far larger than their variation."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import ExportError, LogMel
from tests.support.export import (
    compute_max_channel_error,
    export_model,
    make_sliding_windows,
    read_graph,
    run_on_windows,
)
from tests.support.models import make_tcn
from tests.support.oracle import build_sequential, make_random_array, to_numpy

pytestmark = pytest.mark.slow

MEANS, STDS = np.array([2388, 101325]), np.array([0.07, 20])
RECORDING = (MEANS + STDS * make_random_array(600, 2)).astype("float32")
WINDOW = 8
MAX_ERRORS = {None: 1e-5, "int16": 0.03, "int8": 0.06}


def make_normalization(means=MEANS, stds=STDS, **arguments):
    return layers.Normalization(mean=means, variance=np.square(stds), **arguments)


def export_and_compute_error(tmp_path, model, recording, directory_option=None, **options):
    """Return the TFLite model's relative RMS error against Keras on `recording`, and its report."""
    if directory_option:
        options[directory_option] = tmp_path / "sources"
    tflite_model, report = export_model(tmp_path, model, calibration=recording, **options)
    expected = to_numpy(model(make_sliding_windows(recording, WINDOW)))
    return compute_max_channel_error(run_on_windows(tflite_model, recording), expected), report


@pytest.mark.parametrize(
    ("quantize", "streaming", "directory_option"),
    [
        (None, False, None),
        (None, True, "c_dir"),
        ("int8", False, "c_dir"),
        ("int8", True, "android_dir"),
        ("int16", False, None),
        ("int16", True, "c_dir"),
    ],
)
def test_input_offset_does_not_reduce_accuracy(tmp_path, quantize, streaming, directory_option):
    model = build_sequential((WINDOW, 2), make_normalization(), make_tcn(), layers.Dense(1))
    error, report = export_and_compute_error(
        tmp_path, model, RECORDING, directory_option, quantize=quantize, streaming=streaming
    )
    assert error < MAX_ERRORS[quantize]
    assert "MAXIMUM" not in {op.op_type for op in read_graph(report).ops}


@pytest.mark.parametrize(("quantize", "directory_option"), [(None, None), ("int8", "c_dir"), ("int16", None)])
def test_output_offset_does_not_reduce_accuracy(tmp_path, quantize, directory_option):
    model = build_sequential((WINDOW, 2), make_tcn(), layers.Dense(2), make_normalization(invert=True))
    error, _ = export_and_compute_error(
        tmp_path, model, make_random_array(600, 2), directory_option, quantize=quantize
    )
    # One ULP of 2388 is 0.0035 of the standard deviation.
    assert error < max(MAX_ERRORS[quantize], 0.01)


def test_offset_too_large_for_the_host_is_subtracted_in_the_graph(tmp_path):
    recording = (1.2e7 + 3 * make_random_array(600, 1)).astype("float32")
    model = build_sequential((WINDOW, 1), make_normalization(1.2e7, 3.0), make_tcn(), layers.Dense(1))
    error, report = export_and_compute_error(tmp_path, model, recording, "c_dir", quantize="int8")
    assert error < MAX_ERRORS["int8"]
    assert read_graph(report).inputs[0].dtype == "float32"


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_normalization_after_another_layer_is_not_folded_into_a_kernel(tmp_path, quantize):
    series = keras.Input((WINDOW, 2))
    model = keras.Model(series, layers.Dense(2)(make_normalization()(series[:, -1])))
    error, _ = export_and_compute_error(tmp_path, model, RECORDING, quantize=quantize)
    assert error < MAX_ERRORS[quantize]


def make_batch_normalized_model(mean, std):
    """Keras computes `x * scale + offset` in this layer, so its own output has cancellation error."""
    normalization = layers.BatchNormalization(epsilon=1e-9)
    model = build_sequential((WINDOW, 1), normalization, make_tcn(), layers.Dense(1))
    normalization.set_weights(np.float32([[1], [0.3], [mean], [std**2]]))
    return model


def test_rounding_error_of_keras_itself_is_tolerated(tmp_path):
    model = make_batch_normalized_model(2388, 0.07)
    error, _ = export_and_compute_error(tmp_path, model, RECORDING[:, :1], quantize="int8")
    assert error < MAX_ERRORS["int8"]


def test_error_names_an_offset_that_float32_cannot_resolve(tmp_path):
    recording = (1.2e7 + 3 * make_random_array(600, 1)).astype("float32")
    with pytest.raises(ExportError, match=r"has an offset of 1.2e\+07.*Subtract the offset") as raised:
        export_model(tmp_path, make_batch_normalized_model(1.2e7, 3), calibration=recording)
    assert "random" not in str(raised.value)


def test_log_mel_with_a_dc_offset_exports_for_firmware(tmp_path):
    audio = 0.5 + 0.001 * make_random_array(1200, 1)
    log_mel, normalization = LogMel(8000, bands=8), layers.Normalization()
    normalization.adapt(log_mel(audio[None]))
    model = build_sequential((440, 1), log_mel, normalization, make_tcn(), layers.Dense(2))
    tflite_model, _ = export_model(tmp_path, model, calibration=audio, c_dir=tmp_path / "sources")
    windows = make_sliding_windows(audio, 440)[::20]
    assert compute_max_channel_error(tflite_model(windows), to_numpy(model(windows))) < 0.01


def test_model_that_only_subtracts_an_offset_is_exact(tmp_path):
    model = build_sequential((WINDOW, 2), make_normalization(stds=np.ones(2)))
    tflite_model, report = export_model(tmp_path, model)
    np.testing.assert_array_equal(tflite_model(RECORDING[None, :WINDOW])[0], RECORDING[:WINDOW] - MEANS)
    assert "MAXIMUM" not in {op.op_type for op in read_graph(report).ops}
