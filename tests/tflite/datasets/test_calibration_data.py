"""Formats of calibration data, and rejection of data that does not match the model."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

from export import to_tflite
from keras_tcn_layers import ExportError, TFLiteModel, read_recordings
from keras_tcn_layers.tflite.datasets.loader import DatasetLoader
from tests.support.data_specs import make_data_spec
from tests.support.export import export_model
from tests.support.models import WINDOW, make_tcn
from tests.support.oracle import build_sequential, make_random_array

COLUMNS = ["a", "b"]
RECORDINGS = [np.float64(make_random_array(length, 2, seed=length)) for length in (150, 90, 120)]
FRAMES = [pd.DataFrame({"time": range(len(x)), "b": x[:, 1], "a": x[:, 0]}) for x in RECORDINGS]


@pytest.fixture
def log_directory(tmp_path):
    """Write `FRAMES` as CSV files with different column orders, and return their directory."""
    directory = tmp_path / "logs"
    directory.mkdir()
    for index, frame in enumerate(FRAMES):
        columns = ["a", "time", "b"] if index % 2 else list(frame)
        frame[columns].to_csv(directory / f"{index}.csv", sep=";", decimal=",")
    return directory


def load_recordings(data, columns=COLUMNS):
    data_spec = make_data_spec(WINDOW, 2)
    return DatasetLoader(data_spec, "calibration", columns).load_data(data).recordings


def test_every_format_yields_the_same_recordings(log_directory):
    paths = sorted(log_directory.iterdir())
    pattern = str(log_directory / "*.csv")
    for data in (RECORDINGS, FRAMES, log_directory, pattern, paths, read_recordings(log_directory)):
        recordings = load_recordings(data)
        assert list(recordings.lengths) == [150, 90, 120]
        np.testing.assert_allclose(recordings.get_rows(0), np.concatenate(RECORDINGS), 1e-6)


def test_list_of_rows_is_one_recording_and_list_of_windows_is_several():
    assert list(load_recordings(list(RECORDINGS[0])).lengths) == [150]
    assert list(load_recordings([x[:WINDOW] for x in RECORDINGS]).lengths) == [WINDOW] * 3


def test_first_table_defines_the_column_order_when_columns_is_omitted():
    recordings = load_recordings([FRAMES[0][["a", "b"]], FRAMES[1][["b", "a"]]], columns=None)
    np.testing.assert_allclose(recordings.get_rows(0), np.concatenate(RECORDINGS[:2]), 1e-6)


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (FRAMES[0], None, r"has the columns \['time', 'b', 'a'\]"),
        (FRAMES[0].assign(a="up"), COLUMNS, "column 'a' at row 0 contains 'up'"),
        ([FRAMES[0], FRAMES[1].shift(1)], COLUMNS, "DataFrame 1, column 'a' at row 0 is empty"),
        (FRAMES[0][::-1], COLUMNS, "goes back in time"),
    ],
)
def test_invalid_table_raises_descriptive_error(data, columns, message):
    with pytest.raises(ExportError, match=message):
        load_recordings(data, columns)


@pytest.mark.parametrize("streaming", [False, True])
def test_no_window_spans_two_recordings(tmp_path, streaming):
    """The model returns the last first difference, which is large only across a recording boundary."""
    x = keras.Input((WINDOW, 1))
    difference = layers.Conv1D(1, 2, padding="causal", use_bias=False)
    model = keras.Model(x, layers.Flatten()(layers.Cropping1D((WINDOW - 1, 0))(difference(x))))
    difference.kernel.assign([[[-1]], [[1]]])
    recordings = [offset + make_random_array(80 + offset, 1, seed=offset) for offset in (0, 10, 0, 20, 1)]
    _, report = export_model(tmp_path, model, quantize="int16", calibration=recordings, streaming=streaming)
    max_difference = max(np.abs(np.diff(rows, axis=0)).max() for rows in recordings)
    assert 32767 * np.max(report.outputs[0]["scale"]) < 2.5 * max_difference < 20


def test_command_reads_every_calibration_argument(tmp_path, log_directory):
    model = build_sequential((WINDOW, 2), make_tcn(), layers.Dense(1))
    model.save(tmp_path / "m.keras")
    tflite_model, _ = export_model(tmp_path, model, quantize="int8", calibration=RECORDINGS, columns=COLUMNS)
    arguments = [f"--calibration={path}" for path in sorted(log_directory.iterdir())]
    to_tflite.main([str(tmp_path / "m.keras"), "--quantize=int8", "--columns=a,b", *arguments])
    x = make_random_array(50, WINDOW, 2)
    np.testing.assert_array_equal(TFLiteModel(tmp_path / "m.tflite")(x), tflite_model(x))


MEAN = np.array([0.5, 9.8, 21])
STD = np.array([4, 3, 2])
TRAINING_ROWS = MEAN + STD * make_random_array(600, 3)
# By case name, the data and the expected error message.
MISMATCHED_DATA = {
    "standardized": ((TRAINING_ROWS - MEAN) / STD, "'heat' has mean .* trained on mean 2[01].*standardized"),
    "zeros": (0 * TRAINING_ROWS, "is constant"),
    "in g": (TRAINING_ROWS / [9.8, 9.8, 1], "'a[xz]' has .*unit"),
    "in Fahrenheit": (TRAINING_ROWS * [1, 1, 1.8] + [0, 0, 32], "'heat' has mean (69|70).*units"),
    "swapped": (TRAINING_ROWS[:, [1, 0, 2]], "'ax' .* swapped with .*'az'"),
}


def build_normalized_model(layer_type):
    """Return a model whose layer of type `layer_type` stores the statistics of `TRAINING_ROWS`."""
    if layer_type == "Normalization":
        normalization = layers.Normalization()
        normalization.adapt(TRAINING_ROWS[:, None])
        return build_sequential((WINDOW, 3), normalization, make_tcn(), layers.Dense(1))
    model = build_sequential((WINDOW, 3), layers.Rescaling(0.5), layers.BatchNormalization(), make_tcn())
    model.layers[1].set_weights([np.ones(3), np.zeros(3), MEAN / 2, (STD / 2) ** 2])
    return model


@pytest.mark.parametrize("layer_type", ["Normalization", "BatchNormalization"])
@pytest.mark.parametrize("case", MISMATCHED_DATA)
def test_data_that_differs_from_the_training_statistics_is_rejected(tmp_path, case, layer_type):
    data, message = MISMATCHED_DATA[case]
    model = build_normalized_model(layer_type)
    with pytest.raises(ExportError, match=f"{message}.*check_data=False"):
        export_model(tmp_path, model, calibration=data, columns=["ax", "az", "heat"])


def test_drift_is_accepted_and_check_data_false_accepts_other_units(tmp_path):
    model = build_normalized_model("Normalization")
    for options in (
        {"calibration": TRAINING_ROWS + np.array([0, 0, 4]), "quantize": "int8"},
        {"calibration": MISMATCHED_DATA["in g"][0], "check_data": False},
    ):
        _, report = export_model(tmp_path, model, **options)
        assert report.accuracy[0].relative_rms < 0.1


def test_hidden_batch_normalization_detects_wrong_units(tmp_path):
    model = build_sequential(
        (WINDOW, 3), layers.Conv1D(6, 3), layers.BatchNormalization(momentum=0), make_tcn()
    )
    model(TRAINING_ROWS[: 20 * WINDOW].reshape(20, WINDOW, 3), training=True)
    _, report = export_model(tmp_path, model, calibration=TRAINING_ROWS)
    assert report.max_error < 1e-3
    with pytest.raises(ExportError, match=r"the input of 'batch_normalization.*units"):
        export_model(tmp_path, model, calibration=1000 * TRAINING_ROWS)


def test_calibration_data_of_a_single_class_is_rejected(tmp_path):
    model = build_sequential((WINDOW, 2), make_tcn(), layers.Dense(3, "softmax"))
    model.layers[-1].bias.assign([0, 30, 0])
    with pytest.raises(ExportError, match=r"'run'.*class"):
        export_model(tmp_path, model, quantize="int8", calibration=RECORDINGS, labels=["sit", "run", "hop"])


def test_static_input_with_too_few_rows_is_rejected(tmp_path):
    series = keras.Input((WINDOW, 2), name="series")
    age = keras.Input((1,), name="age")
    model = keras.Model([series, age], layers.Dense(1)(layers.Concatenate()([make_tcn()(series), age])))
    data = {"series": make_random_array(6, 100, 2), "age": make_random_array(6, 1)}
    with pytest.raises(ExportError, match="only 6 rows of input 'age'"):
        export_model(tmp_path, model, quantize="int8", calibration=data)
