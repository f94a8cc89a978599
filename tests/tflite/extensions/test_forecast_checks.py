"""Exports of a `Forecaster`: column names, post-processing, mixed scales and the linear baseline."""

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import ExportError
from keras_tcn_layers.graph.forecast_outputs import find_forecast_outputs
from keras_tcn_layers.graph.keras_graph import KerasGraph
from tests.support.export import export_model, run_on_windows
from tests.support.forecasting import (
    HORIZON,
    WINDOW,
    SubclassedForecastModel,
    build_adapted_layer,
    build_adapted_model,
    make_cycle,
    make_forecast_windows,
)
from tests.support.oracle import assert_close, to_numpy

pytestmark = pytest.mark.slow

TABLE = pd.DataFrame({"temperature": make_cycle(), "pump": make_cycle(seed=1, period=7)})
LOAD = np.float32(1000 + make_cycle() + 0.5 * np.arange(600))[:, None]


def append_postprocessing(model, postprocess):
    inputs = keras.Input(model.input_shape[1:])
    return keras.Model(inputs, postprocess(model(inputs)))


def test_calibration_columns_are_matched_to_the_adapted_names(tmp_path):
    model = build_adapted_model(TABLE)
    tflite_model, report = export_model(
        tmp_path, model, calibration=TABLE.assign(unused=1)[["pump", "unused", "temperature"]]
    )
    x, y = make_forecast_windows(TABLE.to_numpy("float32"))
    assert tflite_model.metadata["columns"] == ["temperature", "pump"]
    assert report.task.keras == pytest.approx(np.mean((to_numpy(model(x)) - y) ** 2), rel=1e-3)


def test_columns_that_contradict_the_adapted_names_are_rejected(tmp_path):
    model = build_adapted_model(TABLE)
    with pytest.raises(ExportError, match=r"adapted on the columns \['temperature', 'pump'\]"):
        export_model(tmp_path, model, columns=["pump", "temperature"])
    with pytest.raises(ExportError, match=r"no column 'pump'.* adapted on the columns"):
        export_model(tmp_path, model, calibration=TABLE.rename(columns={"pump": "valve"}))


@pytest.mark.parametrize(
    ("postprocess", "expected_function", "options"),
    [
        (keras.layers.ReLU(), lambda y: y, {"quantize": "auto"}),
        (
            lambda y: keras.layers.Flatten()(keras.layers.Lambda(keras.ops.sqrt)(keras.ops.softplus(y)) * 2),
            lambda y: 2 * np.sqrt(y),
            {"quantize": "int8", "streaming": True},
        ),
    ],
    ids=["relu", "ops"],
)
def test_postprocessing_stays_in_float_and_is_scored(tmp_path, postprocess, expected_function, options):
    model = append_postprocessing(build_adapted_model(LOAD, trained=True), postprocess)
    tflite_model, report = export_model(tmp_path, model, calibration=LOAD, **options)
    x, y = make_forecast_windows(LOAD)
    expected_mse = np.mean((to_numpy(model(x)).reshape(y.shape) - expected_function(y)) ** 2)
    assert report.quantize == "int8"
    assert [report.task.keras, report.task.file] == pytest.approx([expected_mse] * 2, rel=0.02)
    # An integer op would saturate at this level.
    shifted_recording = LOAD[:40] + 5000
    assert_close(
        run_on_windows(tflite_model, shifted_recording),
        model(make_forecast_windows(shifted_recording, 0)[0]),
        1e-5,
    )


@pytest.mark.parametrize("postprocess", [keras.layers.Dense(1), lambda y: keras.ops.cumsum(y, 1)])
def test_output_that_is_not_a_stepwise_function_of_the_forecast_is_not_scored(postprocess):
    assert not find_forecast_outputs(
        KerasGraph(append_postprocessing(build_adapted_model(LOAD), postprocess))
    )


def test_level_is_not_quantized_in_a_subclassed_model(tmp_path):
    model = SubclassedForecastModel()
    x = make_forecast_windows(LOAD[:40] + 5000)[0]
    model.forecaster.adapt(LOAD)
    expected = model(x)
    tflite_model, _ = export_model(tmp_path, model, quantize="int8", calibration=LOAD, length=WINDOW)
    assert_close(tflite_model(x), expected, 1e-5)


def test_small_series_of_a_mixed_scale_model_is_exported(tmp_path):
    small = np.float32(make_cycle()[:, None])
    large = 1e4 * make_cycle(seed=2)[:, None]
    model = keras.Sequential(
        [keras.Input((WINDOW, 1)), build_adapted_layer([large, small], 1, is_trained=True)]
    )
    options = {"quantize": "int8", "streaming": True, "state": "external", "target": "micro"}
    tflite_model, _ = export_model(tmp_path, model, calibration=small, **options)
    assert_close(
        run_on_windows(tflite_model, small[:60]), model(make_forecast_windows(small[:60], 0)[0]), 0.01
    )


def test_model_trained_on_broadcast_labels_is_rejected(tmp_path):
    recording = np.float32(np.stack([make_cycle(), make_cycle(seed=1) + 20], 1))
    model = build_adapted_model(recording, targets=[0])
    x, y = make_forecast_windows(recording)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    model.fit(x, y, epochs=2, verbose=0)
    for data in {"calibration": recording}, {"validation": (x[::3], y[::3, :, :1])}:
        with pytest.raises(ExportError, match=r"linear path alone .* shape \(windows, 3, 1\)"):
            export_model(tmp_path, model, **data)


def test_model_that_is_better_in_its_compiled_loss_is_accepted(tmp_path):
    def compute_pinball_loss(y_true, y_pred):
        return keras.ops.maximum(0.999 * (y_true - y_pred), -0.001 * (y_true - y_pred))

    model = build_adapted_model(LOAD)
    x, y = make_forecast_windows(LOAD)
    linear_mse = np.mean((to_numpy(model(x)) - y) ** 2)
    model.layers[0].head.bias.assign(np.full(HORIZON, 3.0))
    model.compile("adam", compute_pinball_loss)
    assert np.mean((to_numpy(model(x)) - y) ** 2) > 8 * linear_mse
    assert export_model(tmp_path, model, calibration=LOAD)[1].task.metric == "compute_pinball_loss"
