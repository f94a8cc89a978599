"""Task scores of a TFLite model, and the selection of a quantization mode by them."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from export import to_tflite
from keras_tcn_layers import ExportError, TFLiteModel
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.tflite.verification.task import TaskScore
from tests.support.export import export_model, make_sliding_windows
from tests.support.models import WINDOW, make_tcn
from tests.support.oracle import build_sequential, make_random_array

RECORDING = make_random_array(400, 2)
X = make_sliding_windows(RECORDING, WINDOW)


@pytest.fixture(scope="module")
def regressor():
    """A model and labels whose error is far below int8's quantization error, and above int16's."""
    keras.utils.set_random_seed(0)
    model = build_sequential((WINDOW, 2), make_tcn(), layers.Dense(1))
    y = model.predict(X, verbose=0)
    return model, y + 0.02 * y.std() * make_random_array(*y.shape, seed=1)


def build_classifier(class_count=3):
    model = build_sequential(
        (WINDOW, 2), make_tcn(), layers.Dense(class_count, "softmax" if class_count > 1 else "sigmoid")
    )
    logits = np.asarray(model.layers[0](X)) @ model.layers[1].kernel.numpy()
    model.layers[1].bias.assign(-logits.mean(0))
    return model


def test_model_within_tolerance_but_with_a_worse_task_score_is_rejected(tmp_path, regressor):
    model, y = regressor
    options = {"quantize": "int8", "calibration": RECORDING, "validation": (X, y)}
    with pytest.raises(
        ExportError, match=r"mse .* an increase of .*task_tolerance.*'(in|floa)t16' the model passes"
    ):
        export_model(tmp_path, model, **options)
    assert not list(tmp_path.iterdir())
    tflite_model, report = export_model(tmp_path, model, task_tolerance=1000, **options)
    assert report.task.metric == "mse"
    assert report.task.keras == pytest.approx(np.mean((model.predict(X, verbose=0) - y) ** 2), 1e-3)
    assert report.task.file == pytest.approx(np.mean((tflite_model(X) - y) ** 2), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dict", "column"])
def test_validation_accepts_labels_by_recording_or_in_a_column(tmp_path, form):
    model = build_classifier()
    frames = {
        name: pd.DataFrame(rows, columns=["a", "b"])
        for name, rows in zip(["first", "second"], [RECORDING[:150], RECORDING[150:]], strict=True)
    }
    labels = {"unused": "sit", "second": "walk", "first": "run"}
    validation = (frames, labels)
    if form == "column":
        validation = ({name: frame.assign(state=labels[name]) for name, frame in frames.items()}, "state")
    _, report = export_model(tmp_path, model, validation=validation, labels=["sit", "walk", "run"])
    classes = model.predict(X, verbose=0).argmax(-1)
    is_correct = np.concatenate([classes[: 151 - WINDOW] == 2, classes[150:] == 1])
    assert (report.task.samples, report.task.keras) == (len(is_correct), pytest.approx(is_correct.mean()))


def test_calibration_labels_are_reported_but_not_enforced(tmp_path, regressor):
    model, y = regressor
    _, report = export_model(tmp_path, model, quantize="int8", calibration=(X, y))
    assert report.task.file > 1.2 * report.task.keras
    assert str(report.task) in str(report)
    with pytest.warns(DataWarning, match="labels were not scored"):
        assert export_model(tmp_path, model, calibration=(X, make_random_array(len(X), 7)))[1].task is None


@pytest.mark.parametrize("argument", ["validation", "calibration"])
def test_auto_selects_the_first_mode_that_passes(tmp_path, regressor, argument):
    model, y = regressor
    _, report = export_model(tmp_path, model, quantize="auto", **{"calibration": RECORDING, argument: (X, y)})
    assert report.quantize == "int16"
    assert [(x.quantize, bool(x.refusal)) for x in report.attempts] == [("int8", True), ("int16", False)]
    assert report.attempts[0].task.file > report.attempts[1].task.file == report.task.file
    assert "tried int8" in str(report) and "bytes of RAM" in str(report)


def test_auto_selects_int8_if_it_passes_and_float_if_no_mode_does(tmp_path, regressor):
    model, _ = regressor
    options = {"quantize": "auto", "calibration": RECORDING}
    assert export_model(tmp_path, model, **options)[1].quantize == "int8"
    _, report = export_model(tmp_path, model, validation=(X, model.predict(X, verbose=0) + 1e-6), **options)
    assert (report.quantize, len(report.attempts)) == (None, 3)


def pad_to_step_labels(y):
    return np.concatenate([np.zeros((WINDOW - 1, 1)), y])


VALIDATION_FORMATS = {
    "windows": lambda y: (X, y),
    "flat labels": lambda y: [X, y[:, 0]],
    "a dataset": lambda y: tf.data.Dataset.from_tensor_slices((X, y)).batch(32),
    "a recording and its windows' labels": lambda y: (RECORDING, y),
    "a recording and its steps' labels": lambda y: (RECORDING, pad_to_step_labels(y)),
    "recordings": lambda y: (
        [RECORDING[:150], RECORDING[151 - WINDOW :]],
        [pad_to_step_labels(y)[:150], pad_to_step_labels(y)[151 - WINDOW :]],
    ),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("data_format", VALIDATION_FORMATS)
def test_score_matches_keras_for_each_validation_format(tmp_path, regressor, data_format, streaming):
    model, y = regressor
    _, report = export_model(
        tmp_path, model, validation=VALIDATION_FORMATS[data_format](y), streaming=streaming
    )
    expected = np.mean((model.predict(X, verbose=0) - y) ** 2)
    assert report.task.samples == len(X)
    assert [report.task.keras, report.task.file] == pytest.approx([expected] * 2, 1e-2)


@pytest.mark.parametrize("data_format", ["numbers", "one-hot", "names", "binary"])
def test_classifier_is_scored_by_accuracy(tmp_path, data_format):
    model = build_classifier(1 if data_format == "binary" else 3)
    class_names = ["sit", "run", "hop"]
    scores = model.predict(X, verbose=0)
    predictions = np.int64(scores[:, 0] >= 0.5) if data_format == "binary" else scores.argmax(1)
    y = np.where(np.arange(len(X)) % 3, predictions, 0)
    labels = {"one-hot": np.eye(3)[y], "names": np.array(class_names)[y]}.get(data_format, y)
    _, report = export_model(tmp_path, model, validation=(X, labels), labels=class_names[: scores.shape[1]])
    assert report.task.metric == "accuracy"
    assert [report.task.keras, report.task.file] == pytest.approx([np.mean(predictions == y)] * 2)


def test_sequence_output_is_scored_at_the_steps_that_the_stream_returns(tmp_path):
    model = build_sequential((WINDOW, 2), make_tcn(True), layers.Dense(1))
    y = make_random_array(len(X), WINDOW, 1, seed=2)
    errors = (model.predict(X, verbose=0) - y) ** 2
    assert export_model(tmp_path, model, validation=(X, y))[1].task.file == pytest.approx(errors.mean(), 1e-4)
    _, report = export_model(tmp_path, model, validation=(X, y), streaming=True, delay=2)
    assert report.task.file == pytest.approx(errors[:, -3].mean(), 1e-4)


def test_command_scores_with_the_compiled_loss(tmp_path, capsys):
    model = build_sequential((WINDOW, 2), make_tcn(), layers.Dense(1))
    y = 3 * make_random_array(len(X), 1)
    model.compile("adam", keras.losses.Huber(0.3))
    model.save(tmp_path / "m.keras")
    np.savez(tmp_path / "v.npz", x=X, y=y)
    to_tflite.main(
        [str(tmp_path / "m.keras"), f"--validation={tmp_path / 'v.npz'}", "--sample-rate=12.5", "--json"]
    )
    task = json.loads(capsys.readouterr().out)["task"]
    assert task["metric"] == "huber_loss"
    assert task["file"] == pytest.approx(model.evaluate(X, y, verbose=0), 1e-4)
    assert TFLiteModel(tmp_path / "m.tflite").metadata["sample_rate"] == 12.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": X}, "has no labels"),
        ({"validation": (X, np.zeros(7))}, "must have one entry per window"),
        ({"validation": (X, np.zeros((len(X), 4)))}, "do not fit output"),
        ({"validation": (X, np.full(len(X), np.nan))}, "contain NaN"),
        ({"validation": (X, ["up"] * len(X))}, "strings that are not in `labels`"),
        ({"task_tolerance": -1}, "task_tolerance"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"quantize": "auto"}, "calibration"),
    ],
)
def test_invalid_task_arguments_are_rejected(tmp_path, regressor, options, message):
    with pytest.raises(ExportError, match=message):
        export_model(tmp_path, regressor[0], **options)


@pytest.mark.parametrize(
    ("metric", "keras_score", "tflite_score", "standard_error", "passes"),
    [
        ("accuracy", 0.9, 0.885, 0, True),
        ("accuracy", 0.9, 0.87, 0.002, False),
        ("accuracy", 0.9, 0.87, 0.02, True),
        ("mse", 2, 2.15, 0, True),
        ("mse", 2, 2.3, 0.01, False),
        ("mse", 2, 2.3, 0.1, True),
    ],
)
def test_degradation_is_a_violation_only_if_statistically_significant(
    metric, keras_score, tflite_score, standard_error, passes
):
    score = TaskScore("y", metric, keras_score, tflite_score, 100, standard_error)
    assert (score.describe_violation(None) is None) == passes
