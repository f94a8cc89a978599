"""`backtest_forecasts` on Keras models, compared with loops over the origins."""

from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import backtest_forecasts
from keras_tcn_layers.backtesting import backtest
from keras_tcn_layers.backtesting.baselines import select_seasonal_period
from keras_tcn_layers.errors import DataWarning
from tests.support.covariates import (
    TARGET_INDICES,
    build_covariate_model,
    make_covariate_table,
    make_covariate_windows,
)
from tests.support.forecasting import HORIZON, WINDOW
from tests.support.oracle import build_sequential, make_random_array, to_numpy

TABLE = make_covariate_table(80, seed=1)
ORIGIN_COUNT = len(TABLE) - WINDOW - HORIZON + 1


@pytest.fixture(scope="module")
def model():
    return build_covariate_model()


@pytest.fixture(scope="module")
def result(model):
    return backtest_forecasts(model, TABLE, seasonal_period=2)


def assert_errors(errors, forecasts, actual):
    differences = forecasts.astype("float64") - actual
    assert isinstance(errors.mae, float) and isinstance(errors.mse, float)
    assert errors.mae == pytest.approx(np.abs(differences).mean(), rel=1e-4)
    assert errors.mse == pytest.approx(np.mean(differences**2), rel=1e-4)
    assert errors.mae_by_target == pytest.approx(np.abs(differences).mean((0, 1)), rel=1e-4)
    assert errors.mae_by_step == pytest.approx(np.abs(differences).mean((0, 2)), rel=1e-4)


def test_errors_coverage_and_baselines_equal_those_of_all_windows(model, result):
    past, future, actual = make_covariate_windows(TABLE)
    lower, median, upper = np.moveaxis(to_numpy(model([past, future])), -1, 0)
    assert (result.origin_count, result.target_names) == (ORIGIN_COUNT, ["level", "demand"])
    assert_errors(result, median, actual)
    assert 0 < result.coverage == pytest.approx(np.mean((lower <= actual) & (actual <= upper)))
    linear = to_numpy(model.layers[-1].compute_linear_forecast([past, future]))
    assert_errors(result.baselines["linear_path"], linear, actual)
    assert_errors(result.baselines["last_value"], past[:, -1:, TARGET_INDICES], actual)
    assert_errors(result.baselines["seasonal_naive"], past[:, [-2, -1, -2]][..., TARGET_INDICES], actual)


def test_result_is_independent_of_batches_column_order_and_container(model, result, monkeypatch):
    monkeypatch.setattr(backtest, "_MAX_BATCH_STEPS", 16 * (WINDOW + HORIZON))
    reordered = TABLE[TABLE.columns[::-1]].assign(note="text")
    for recordings in (reordered, TABLE.to_numpy(), [TABLE[:40], TABLE[40 - WINDOW - HORIZON + 1 :]]):
        other = backtest_forecasts(model, recordings)
        assert other.origin_count == ORIGIN_COUNT
        assert (other.mae, other.coverage) == pytest.approx((result.mae, result.coverage), rel=1e-4)


def test_many_origins_are_predicted_in_compiled_batches_of_one_size(model, result, monkeypatch):
    monkeypatch.setattr(backtest, "_MAX_BATCH_STEPS", 7 * (WINDOW + HORIZON))
    assert ORIGIN_COUNT % 7
    with mock.patch.object(keras.Model, "predict_on_batch", wraps=model.predict_on_batch) as predict_on_batch:
        other = backtest_forecasts(model, TABLE, seasonal_period=2)
    assert {len(call.args[0][0]) for call in predict_on_batch.call_args_list} == {7}
    assert other.absolute_errors == pytest.approx(result.absolute_errors, rel=1e-4)
    assert other.coverage == pytest.approx(result.coverage)


def test_origins_with_missing_values_or_time_gaps_are_skipped_and_counted(model):
    incomplete = TABLE.copy()
    incomplete.loc[40, "wind"] = np.nan
    times = pd.date_range("2024", periods=len(TABLE) + 10, freq="h").delete(range(40, 50))
    recordings = {"missing": incomplete, "gap": TABLE.assign(time=times), "short": TABLE[:WINDOW]}
    with pytest.warns(DataWarning, match=r"17 contain NaN.* 16 span a gap.*'short'"):
        result = backtest_forecasts(model, recordings)
    assert (result.origin_count, result.skipped_origin_count) == (2 * ORIGIN_COUNT - 33, 33)
    assert "33 origins skipped" in str(result)
    assert result.mae_by_recording == pytest.approx(
        {
            "missing": backtest_forecasts(model, [TABLE[:40], TABLE[41:]]).mae,
            "gap": backtest_forecasts(model, [TABLE[:40], TABLE[40:]]).mae,
        },
        rel=1e-4,
    )


def test_median_is_interpolated_and_stride_selects_origins():
    model = build_covariate_model(quantiles=[0.2, 0.6], has_dict_inputs=True)
    past, future, actual = (x[::5] for x in make_covariate_windows(TABLE))
    forecasts = to_numpy(model({"past": past, "future": future}))
    assert_errors(backtest_forecasts(model, TABLE, stride=5), forecasts @ [0.25, 0.75], actual)


def test_model_without_a_forecaster_requires_targets_unless_it_predicts_all_features():
    past, _, actual = make_covariate_windows(TABLE)
    model = build_sequential((WINDOW, 4), keras.layers.Flatten(), keras.layers.Dense(2 * HORIZON))
    with pytest.raises(ValueError, match=r"`targets` must list the features .* shape \(6,\)"):
        backtest_forecasts(model, TABLE)
    result = backtest_forecasts(model, TABLE, targets=["level", 0])
    assert_errors(result, to_numpy(model(past)).reshape(actual.shape), actual)
    assert result.coverage is None and list(result.baselines) == ["seasonal_naive", "last_value"]

    last_step = build_sequential((WINDOW, 4), keras.layers.Cropping1D((WINDOW - 1, 0)))
    result = backtest_forecasts(last_step, TABLE)
    assert result.mae == pytest.approx(np.abs(np.diff(TABLE, axis=0)[WINDOW - 1 :]).mean(), rel=1e-5)


def test_seasonal_period_is_the_shortest_that_fits_targets_of_any_scale():
    cycles = [np.tile(make_random_array(period, seed=period), 30)[:60] for period in (2, 3)]
    series = np.stack([1e6 * cycles[0], cycles[1], np.ones(60)], 1).astype("float64")
    segments = np.stack([series[start : start + 30] for start in range(30)])
    assert select_seasonal_period(segments[:, :20], segments[:, 20:]) == 6


@pytest.mark.parametrize(
    ("recordings", "options", "message"),
    [
        (TABLE.drop(columns="wind"), {}, "no column 'wind'"),
        (TABLE.to_numpy()[:, :3], {}, r"model's 4 features.* shape \(80, 3\)"),
        (TABLE[: WINDOW + 2], {}, "no valid window.* 14 input steps plus a horizon of 3"),
        (TABLE, {"seasonal_period": WINDOW + 1}, "`seasonal_period` must be an integer from 1 to 14"),
        (TABLE, {"stride": 0}, "`stride` must be"),
        (TABLE, {"targets": [0, 2]}, r"predicts the features \[2, 0\]"),
        (TABLE, {"targets": ["rain"]}, "Received: 'rain'"),
    ],
)
def test_invalid_arguments_are_rejected(model, recordings, options, message):
    with pytest.raises(ValueError, match=message):
        backtest_forecasts(model, recordings, **options)


def test_layer_and_model_without_a_fixed_window_are_rejected(model):
    with pytest.raises(TypeError, match="Received: Forecaster"):
        backtest_forecasts(model.layers[-1], TABLE)
    with pytest.raises(ValueError, match="windows of a fixed shape"):
        backtest_forecasts(build_sequential((None, 4), keras.layers.Dense(4)), TABLE)


def test_table_lists_each_method_and_target(result):
    rows = {line.split("  ")[0]: line.split() for line in str(result).splitlines()}
    assert float(rows["model"][1]) == pytest.approx(result.mae, rel=1e-3)
    assert float(rows["last value"][-1]) == pytest.approx(
        result.baselines["last_value"].mae_by_step[-1], 1e-3
    )
    assert float(rows["level"][2]) == pytest.approx(result.baselines["linear_path"].mae_by_target[0], 1e-3)
    assert "seasonal naive (2)" in rows and f"80% interval covers {result.coverage:.1%}" in str(result)


def test_plot_aligns_each_forecast_with_the_actual_values(model, result):
    forecast_axes, error_axes = result.plot(targets=["demand"]).axes
    actual_line, forecast_line, _ = forecast_axes.lines
    np.testing.assert_array_equal(actual_line.get_ydata(), TABLE["demand"][actual_line.get_xdata()])
    steps, values = forecast_line.get_xydata()[~np.isnan(forecast_line.get_xdata())].T
    past, future, _ = make_covariate_windows(TABLE)
    np.testing.assert_array_equal(steps, np.arange(WINDOW, len(TABLE)))
    np.testing.assert_allclose(values, to_numpy(model([past, future]))[::HORIZON, :, 1, 1].ravel(), 1e-6)
    np.testing.assert_array_equal(error_axes.lines[0].get_ydata(), result.absolute_errors[:, 1])
    for options in ({"targets": ["price"]}, {"recording": 1}):
        with pytest.raises(ValueError, match="Received"):
            result.plot(**options)
