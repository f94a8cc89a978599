"""`clipped` counts saturation at every float-to-integer conversion, equally in all three hosts."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import LogMel, TFLiteModel
from tests.support.export import EXPORT_KINDS, export_model, needs_micro
from tests.support.firmware import OK, Board
from tests.support.forecasting import WINDOW, build_adapted_model
from tests.support.java import run_java_program
from tests.support.models import make_tcn
from tests.support.oracle import build_sequential, make_random_array, randomize_weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
INT8_OPTIONS = {"quantize": "int8", "tolerance": 9}
# The first difference after a reset is the level minus the empty state, far outside the calibrated range.
RANDOM_WALK = 1000 + make_random_array(300, 2).cumsum(0)
FORECAST_OPTIONS = INT8_OPTIONS | {"calibration": RANDOM_WALK, "task_tolerance": 1000}


def count_clipped_in_c(directory, calls, output_shape):
    board = Board(directory)
    assert board.library.tcn_model_start() == OK
    counts = []
    for _ in range(2):
        for x in calls:
            assert board.step("tcn_model", x, np.zeros(output_shape))[0] == OK
        counts.append(board.library.tcn_model_clipped())
        board.library.tcn_model_reset()
    assert counts[0] == counts[1]
    return counts[0]


def count_clipped_in_java(java_classpath, path, calls):
    calls_path = f"{path}.calls"
    np.asarray(calls, ">f4").tofile(calls_path)
    [[first_count], [second_count]], exit_status = run_java_program(
        java_classpath, path, "ClippedCounter", path, calls_path
    )
    assert (exit_status, first_count) == (0, second_count)
    return int(first_count)


@needs_micro
@pytest.mark.parametrize(("kind", "chunk"), [("external", 1), ("internal", 2)])
def test_each_saturated_difference_is_counted_once_by_every_host(tmp_path, classpath, kind, chunk):
    model = build_adapted_model(RANDOM_WALK, trained=True)
    options = FORECAST_OPTIONS | EXPORT_KINDS[kind] | {"chunk": chunk, "c_dir": tmp_path / "c"}
    tflite_model, report = export_model(tmp_path, model, **options)
    tflite_model(RANDOM_WALK[None])
    assert tflite_model.clipped == 0

    series = RANDOM_WALK[:60].copy()
    for step, jump in {4: [50, 0], 20: [0, -50], 41: [-50, 50]}.items():
        series[step:] += jump
    amplified = 1000 + 4 * (RANDOM_WALK - 1000)
    for x, expected_counts in ((series, [4]), (amplified, range(100, 400))):
        tflite_model.reset()
        tflite_model(x[None])
        assert tflite_model.clipped in expected_counts
        calls = x.reshape(-1, chunk, 2)
        assert count_clipped_in_java(classpath, report.path, calls) == tflite_model.clipped
    assert count_clipped_in_c(tmp_path / "c", calls, report.outputs[0]["shape"]) == tflite_model.clipped


def test_window_model_counts_saturated_differences(tmp_path):
    tflite_model, _ = export_model(
        tmp_path, build_adapted_model(RANDOM_WALK, trained=True), batch_size=3, **FORECAST_OPTIONS
    )
    x = RANDOM_WALK[None, :WINDOW] + np.float32(5000)
    tflite_model(x)
    assert tflite_model.clipped == 0
    x[0, 5, 1] += 50
    tflite_model(x)
    assert tflite_model.clipped == 2


def test_saturated_quotient_is_counted_when_both_operands_are_in_range(tmp_path):
    inputs = [keras.Input((8, 1)), keras.Input((8, 1))]
    model = randomize_weights(keras.Model(inputs, make_tcn()(keras.ops.divide(*inputs))))
    denominator = np.random.default_rng(0).uniform(0.01, 1, (100, 8, 1)).astype("float32")
    numerator = denominator * make_random_array(100, 8, 1).clip(-1, 1)
    tflite_model, _ = export_model(tmp_path, model, calibration=[numerator, denominator], **INT8_OPTIONS)
    x = [np.full((1, 8, 1), 0.4), np.full((1, 8, 1), 0.8)]
    tflite_model(x)
    assert tflite_model.clipped == 0
    x[1][0, -3:] = 0.05
    tflite_model(x)
    assert tflite_model.clipped == 3


def test_saturated_log_mel_bands_are_counted(tmp_path):
    model = build_sequential((960, 1), LogMel(8000, frame_length=128, frame_step=64, bands=6), make_tcn())
    audio = 0.01 * make_random_array(8000, 1)
    tflite_model, _ = export_model(
        tmp_path, model, calibration=audio, streaming=True, check_data=False, **INT8_OPTIONS
    )
    tflite_model(audio[None, :1920])
    assert tflite_model.clipped == 0
    tflite_model(30 * audio[None, 1920:2560])
    assert 9 * 6 <= tflite_model.clipped <= 10 * 6


def test_feature_equal_to_the_padding_is_counted_unless_its_step_is_masked(tmp_path, classpath):
    scaling = layers.Normalization(mean=[100, 100], variance=[1, 1])
    model = build_sequential((8, 2), layers.Masking(), scaling, make_tcn())
    recording = 100 + make_random_array(200, 2)
    tflite_model, report = export_model(tmp_path, model, calibration=recording, **INT8_OPTIONS)
    x = np.full((1, 8, 2), 100, "float32")
    x[0, 0], x[0, 6, 1] = 0, 0
    tflite_model(x)
    assert tflite_model.clipped == count_clipped_in_java(classpath, report.path, x) == 1


def test_monitors_do_not_change_the_outputs_of_a_host_that_ignores_them(tmp_path, monkeypatch):
    options = FORECAST_OPTIONS | EXPORT_KINDS["external"]
    tflite_model, report = export_model(tmp_path, build_adapted_model(RANDOM_WALK, trained=True), **options)
    assert tflite_model.metadata["format"] == 1
    metadata = dict(tflite_model.metadata)
    del metadata["monitors"]
    monkeypatch.setattr("keras_tcn_layers.runtime.read_metadata", lambda content: metadata)
    np.testing.assert_array_equal(
        TFLiteModel(report.path)(RANDOM_WALK[None]), tflite_model(RANDOM_WALK[None])
    )
