"""Export of a `Forecaster`: real units, derived labels and the ops of its linear path."""

import keras
import numpy as np
import pytest

from keras_tcn_layers import ExportError, Forecaster
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from tests.support.export import EXPORT_KINDS, export_model, read_graph, run_on_windows
from tests.support.forecasting import (
    WINDOW,
    build_adapted_model,
    make_forecast_series,
    make_forecast_windows,
    make_logistic_map,
)
from tests.support.oracle import assert_close, make_random_array, randomize_weights, to_numpy

pytestmark = pytest.mark.slow

RECORDING = make_forecast_series(seed=7)


@pytest.mark.parametrize(
    ("kind", "mode", "directory_option"),
    [
        ("window", None, None),
        ("window", "int8", None),
        ("internal", "int8", "android_dir"),
        ("external", "int8", "c_dir"),
        ("external", "int16", "c_dir"),
    ],
)
def test_forecast_is_in_real_units_and_is_scored_on_derived_labels(tmp_path, kind, mode, directory_option):
    model = build_adapted_model(trained=True, targets=[2, 0])
    options = {directory_option: tmp_path / "device"} if directory_option else {}
    tflite_model, report = export_model(
        tmp_path, model, quantize=mode, calibration=RECORDING, **EXPORT_KINDS[kind], **options
    )
    x, y = make_forecast_windows(RECORDING)
    expected = to_numpy(model(x))
    forecast = run_on_windows(tflite_model, RECORDING)[: len(x)]
    errors = [np.mean((y_pred - y[..., [2, 0]]) ** 2, (0, 1)) for y_pred in (expected, forecast)]
    assert report.task.metric == "mse" and report.task.samples == len(x)
    assert [report.task.keras, report.task.file] == pytest.approx(
        [error.mean() for error in errors], rel=1e-4
    )
    assert errors[1] == pytest.approx(errors[0], rel=0.02 if mode else 1e-4)
    # The TCN is quantized, and the two linear paths and the head are not.
    kernels = [op.inputs[1].dtype for op in read_graph(report).ops if get_weighted_operands(op)]
    assert kernels.count("float32") == (3 if mode else len(kernels)) and len(kernels) > 4


def test_level_far_outside_the_calibration_range_adds_no_error(tmp_path):
    model = build_adapted_model(trained=True)
    shifted_recording = make_forecast_series(100, seed=9) + np.float32([5000, 3, 1])
    tflite_model, _ = export_model(tmp_path, model, quantize="int8", calibration=RECORDING, streaming=True)
    errors = np.abs(
        run_on_windows(tflite_model, shifted_recording)
        - to_numpy(model(make_forecast_windows(shifted_recording, 0)[0]))
    ).mean((0, 1))
    assert (errors <= [0.05, 0, 5e-5]).all()


def test_worse_forecast_is_rejected_without_validation_data(tmp_path):
    recording = make_logistic_map()[:, None]
    model = build_adapted_model(recording, horizon=1, filters=8, dropout=0)
    model.compile(keras.optimizers.Adam(1e-2), "mse")
    model.fit(*make_forecast_windows(recording, 1), epochs=4, verbose=0)
    # One outlier widens the TCN's calibrated ranges.
    outlier_recording = recording[:WINDOW] + 60 * np.eye(WINDOW)[:, [5]]
    options = {"quantize": "int8", "calibration": [recording, outlier_recording], "tolerance": 9}
    with pytest.raises(ExportError, match=r"mse .* in the TFLite model .* an increase of"):
        export_model(tmp_path, model, **options)
    task = export_model(tmp_path, model, task_tolerance=1000, **options)[1].task
    assert task.file > 1.1 * task.keras


def test_labels_are_derived_from_recordings_but_not_from_separate_windows(tmp_path):
    model = build_adapted_model()
    x, _ = make_forecast_windows(RECORDING)
    assert export_model(tmp_path, model, calibration=x[::2])[1].task is None
    report = export_model(tmp_path, model, validation=[RECORDING[:100], RECORDING[100:150]])[1]
    assert report.task.samples == 150 - 2 * (WINDOW + 2)


def test_wrong_units_and_an_unadapted_layer_are_rejected(tmp_path):
    with pytest.raises(ExportError, match=r"channel 2 .* changes by about .* adapted to 0\.00"):
        export_model(tmp_path, build_adapted_model(), calibration=RECORDING * [1, 1, 1000])
    with pytest.raises(ExportError, match="not been adapted"):
        export_model(tmp_path, keras.Sequential([keras.Input((WINDOW, 3)), Forecaster(2)]))


@pytest.mark.parametrize(
    ("horizon", "matmul_count", "target"), [(2, 1, "litert"), (60, 10, "litert"), (60, 10, "micro")]
)
def test_linear_path_uses_matmuls_for_a_long_horizon_and_a_convolution_for_a_short_one(
    tmp_path, horizon, matmul_count, target
):
    recording = make_random_array(400, 9).cumsum(0) + np.sin(np.arange(400, dtype="float32"))[:, None]
    forecaster = Forecaster(horizon, 4)
    forecaster.adapt(recording)
    model = keras.Sequential([keras.Input((40, 9)), forecaster])
    randomize_weights(forecaster.head)
    tflite_model, report = export_model(tmp_path, model, streaming=True, state="external", target=target)
    assert_close(tflite_model(recording[None, :50])[:, -1], model(recording[None, 10:50]))
    assert report.ops["FULLY_CONNECTED"] >= matmul_count and ("DEPTHWISE_CONV_2D" in report.ops) == (
        horizon == 2
    )
