"""Quantization modes share the results of the early stages, and diagnostics go through `logging`."""

import logging
import os

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import ExportError
from tests.support.export import export_model, run_on_windows
from tests.support.models import WINDOW, build_window_model, make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDING = make_random_array(400, 3)
# Only float32 meets this tolerance.
STRICT_OPTIONS = {"calibration": RECORDING, "tolerance": 1e-5, "check_data": False}


def build_model():
    normalization = layers.Normalization(mean=[1, 0, -1], variance=[1, 4, 9])
    return build_window_model(normalization, make_tcn(), layers.Dense(2), layers.Rescaling(3, 7))


def count_stages(caplog):
    prefixes = ("Converting", "Running the Keras model", "Calibrating")
    return [sum(message.startswith(prefix) for message in caplog.messages) for prefix in prefixes]


@pytest.mark.parametrize("streaming", [False, True])
def test_auto_converts_calibrates_and_runs_keras_once_for_three_modes(tmp_path, caplog, streaming):
    model = build_model()
    with caplog.at_level(logging.INFO, "keras_tcn_layers"):
        tflite_model, report = export_model(
            tmp_path, model, quantize="auto", streaming=streaming, **STRICT_OPTIONS
        )
    assert [attempt.quantize for attempt in report.attempts] == ["int8", "int16", None]
    assert count_stages(caplog) == [1, 1, 1]
    assert not report.host_scales and not report.data_overlaps
    series = make_random_array(WINDOW, 3, seed=5)
    assert_close(run_on_windows(tflite_model, series), model(series[None]), 1e-5)


def test_rejected_export_converts_once_to_find_a_mode_that_passes(tmp_path, caplog):
    with (
        caplog.at_level(logging.INFO, "keras_tcn_layers"),
        pytest.raises(ExportError, match="no quantization"),
    ):
        export_model(tmp_path, build_model(), quantize="int8", **STRICT_OPTIONS)
    assert count_stages(caplog) == [1, 1, 1]


def test_float32_after_integer_modes_keeps_the_input_type_of_a_float_export(tmp_path):
    """An integer model accepts token ids as int32, so its converted graph cannot serve the float32 model."""
    model = build_sequential((12,), layers.Embedding(9, 4), make_tcn(), layers.Dense(2))
    tokens = np.random.default_rng(0).integers(9, size=(100, 12))
    _, report = export_model(tmp_path, model, quantize="auto", **STRICT_OPTIONS | {"calibration": tokens})
    assert (report.quantize, report.inputs[0]["dtype"]) == (None, "float32")


def test_standard_error_is_not_redirected_between_native_calls(tmp_path, capfd):
    class StandardErrorHandler(logging.Handler):
        def emit(self, record):
            os.write(2, f"{record.getMessage()}\n".encode())

    logger, handler = logging.getLogger("keras_tcn_layers"), StandardErrorHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        export_model(tmp_path, build_model())
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert capfd.readouterr().err.splitlines()[-1] == "float32: passed"
