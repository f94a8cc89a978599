"""Export and backtests of a `Forecaster` with future covariates and quantiles."""

import json

import numpy as np
import pytest

from keras_tcn_layers import ExportError, TFLiteModel, backtest_forecasts
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from tests.support.command_line import run_main
from tests.support.covariates import (
    QUANTILES,
    build_covariate_model,
    make_covariate_table,
    make_covariate_windows,
    stream_forecasts,
)
from tests.support.export import export_model, needs_micro, read_graph
from tests.support.firmware import OK, Board
from tests.support.forecasting import HORIZON, WINDOW
from tests.support.java import compile_java, run_java_program
from tests.support.oracle import to_numpy
from tests.support.paths import FORMATS_DIRECTORY, HOSTS_DIRECTORY

pytestmark = pytest.mark.slow

TABLE = make_covariate_table(seed=1)
PAST, FUTURE, LABELS = make_covariate_windows(TABLE)


@pytest.fixture(scope="module")
def model():
    return build_covariate_model()


@pytest.fixture(scope="module")
def keras_result(model):
    return backtest_forecasts(model, TABLE)


@pytest.fixture(scope="module")
def int8_export(model, tmp_path_factory):
    """The directory, the `TFLiteModel` and the report of an int8 stream for Android."""
    directory = tmp_path_factory.mktemp("int8")
    options = {"streaming": True, "quantize": "int8", "calibration": TABLE, "android_dir": directory / "app"}
    return directory, *export_model(directory, model, **options)


def compute_quantile_loss(model, forecasts, labels=LABELS):
    errors = (labels[..., None] - forecasts) / np.array(model.layers[-1].get_loss().sizes)[:, None]
    return np.maximum(np.multiply(QUANTILES, errors), np.subtract(QUANTILES, 1) * errors).mean()


def assert_same_backtest(actual, expected, tolerance=1e-4):
    assert (actual.origin_count, actual.target_names) == (expected.origin_count, expected.target_names)
    assert actual.absolute_errors == pytest.approx(expected.absolute_errors, rel=tolerance)
    assert actual.coverage == pytest.approx(expected.coverage, abs=max(tolerance, 0.002))
    assert list(actual.baselines) == ["linear_path", "seasonal_naive", "last_value"]
    for name, errors in expected.baselines.items():
        assert actual.baselines[name].absolute_errors == pytest.approx(errors.absolute_errors, rel=1e-4)


def test_int8_stream_is_scored_with_the_covariates_of_each_window(model, int8_export):
    _, tflite_model, report = int8_export
    expected = to_numpy(model([PAST, FUTURE]))
    actual = stream_forecasts(tflite_model, TABLE)
    assert tflite_model.metadata["cached"] and (np.diff(actual) >= 0).all()
    assert (report.task.metric, report.task.samples) == ("quantile_loss", len(LABELS))
    assert report.task.keras == pytest.approx(compute_quantile_loss(model, expected), rel=1e-4)
    assert report.task.file == pytest.approx(compute_quantile_loss(model, actual), rel=1e-4)
    assert report.task.file < 1.02 * report.task.keras
    # The encoder and the decoder each have four convolutions or more.
    kernel_dtypes = [op.inputs[1].dtype for op in read_graph(report).ops if get_weighted_operands(op)]
    assert kernel_dtypes.count("int8") >= 9


def test_backtest_of_a_stream_preserves_its_state(int8_export, keras_result):
    _, tflite_model, _ = int8_export
    expected = stream_forecasts(tflite_model, TABLE[:41])[-1]
    stream_forecasts(tflite_model, TABLE[:40])
    assert_same_backtest(backtest_forecasts(tflite_model, TABLE), keras_result, tolerance=0.02)
    actual = tflite_model([TABLE.to_numpy()[None, 37:38], FUTURE[None, 38 - WINDOW]])
    np.testing.assert_array_equal(actual[0, 0], expected)


def test_android_example_passes_its_self_test(int8_export):
    directory, tflite_model, report = int8_export
    (directory / "App.java").write_text(
        "class App { public static void main(String[] a) throws Exception {"
        'System.out.println("output " + tcn.TcnModelExample.run(new java.io.FileInputStream(a[0]))[0]); } }'
    )
    sources = [*directory.rglob("*.java"), *HOSTS_DIRECTORY.glob("org/**/*.java")]
    [[actual]], exit_status = run_java_program(
        compile_java(sources, directory), report.path, "App", report.path
    )
    tflite_model.reset()
    expected = tflite_model([np.zeros(entry["shape"]) for entry in report.inputs])
    assert exit_status == 0 and float(actual) == pytest.approx(expected.ravel()[0], rel=1e-5)


@needs_micro
def test_command_exports_firmware_from_a_csv_log_with_missing_values(model, tmp_path, capfd):
    model.save(tmp_path / "model.keras")
    table = TABLE[TABLE.columns[::-1]].copy()
    table.loc[100, "wind"] = np.nan
    table.to_csv(tmp_path / "log.csv", index=False)
    options = ["--streaming", "--quantize=int8", "--calibration", tmp_path / "log.csv", "--json"]
    result = run_main(capfd, tmp_path / "model.keras", *options, "--c-dir", tmp_path / "c")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["task"]["samples"] == len(LABELS) - WINDOW - HORIZON

    board = Board(tmp_path / "c")
    assert board.library.tcn_model_start() == OK
    expected = to_numpy(model([PAST[:1], FUTURE[:1]]))
    for sample in PAST[0]:
        status, actual = board.step("tcn_model", [*sample, *FUTURE[0].ravel()], expected)
    assert status == OK and (np.abs(actual - expected) < 0.1 * np.diff(expected).max(-1, keepdims=True)).all()


def test_window_model_accepts_windows_and_labels(model, keras_result, tmp_path):
    _, report = export_model(tmp_path, model, validation=([PAST, FUTURE], LABELS))
    assert report.task.file == pytest.approx(
        compute_quantile_loss(model, to_numpy(model([PAST, FUTURE]))), 1e-4
    )
    assert_same_backtest(backtest_forecasts(report.path, TABLE), keras_result)


def test_stream_with_a_hop_and_a_batch_is_evaluated_at_every_origin(keras_result, tmp_path):
    model = build_covariate_model(has_dict_inputs=True)
    options = {"streaming": True, "state": "external", "every": 4, "batch_size": 3}
    tflite_model, report = export_model(tmp_path, model, validation=[TABLE[:150], TABLE[150:]], **options)
    assert report.task.file == pytest.approx(report.task.keras, rel=1e-4)
    assert report.task.keras < 1.2 * compute_quantile_loss(
        model, to_numpy(model({"past": PAST, "future": FUTURE}))
    )
    assert_same_backtest(backtest_forecasts(tflite_model, TABLE), keras_result)


def test_windows_without_future_covariates_are_rejected(model, tmp_path):
    with pytest.raises(ExportError, match=r"no values for input 'future'.* at least 17 steps"):
        export_model(tmp_path, model, calibration=PAST)


def test_windows_of_a_chunk_cannot_share_one_step_of_future_covariates(tmp_path):
    with pytest.raises(ExportError, match=r"'future' has its own time axis.* Omit `chunk`"):
        export_model(tmp_path, build_covariate_model(horizon=1), streaming=True, chunk=2)


def test_targets_and_linear_path_are_recovered_from_a_model_of_release_0_4():
    stored = np.load(FORMATS_DIRECTORY / "v3_forecast_stream.npz")
    recording = stored["recording"]
    actual = np.stack(
        [recording[t : t + HORIZON, [2, 0]] for t in range(WINDOW, len(recording) - HORIZON + 1)]
    )
    result = backtest_forecasts(TFLiteModel(FORMATS_DIRECTORY / "v3_forecast.tflite"), recording)
    assert result.target_names == ["feature 2", "feature 0"]
    for errors, name in (result, "forecasts"), (result.baselines["linear_path"], "linear_forecasts"):
        assert errors.absolute_errors == pytest.approx(np.abs(stored[name] - actual).mean(0), rel=1e-4)
