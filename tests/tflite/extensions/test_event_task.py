"""An export with a trigger scores its events on labelled recordings, in Keras and in the TFLite model."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

from keras_tcn_layers import ExportError, Trigger, evaluate_events, score_events
from keras_tcn_layers.errors import DataWarning
from tests.support.command_line import run_main
from tests.support.export import export_model, make_sliding_windows
from tests.support.triggers import list_events, simulate_trigger

pytestmark = pytest.mark.slow

WINDOW = 8
TRIGGER = Trigger(0.75, average=2, pause=3, ignore=())


def build_level_model(activation=lambda x: x):
    """Return a model whose output is `activation` of the window's mean."""
    inputs = keras.Input((WINDOW, 1))
    return keras.Model(inputs, activation(layers.GlobalAveragePooling1D()(inputs)))


def make_recording(levels, classes, seed=0):
    """Return a noisy recording with a pulse at each of `levels`, and labels that give it one of `classes`."""
    envelope = np.pad(np.ones(20), 20)
    x = np.outer(levels, envelope).reshape(-1, 1)
    noise = np.random.default_rng(seed).normal(0, 0.02, x.shape)
    return np.float32(x + noise), np.outer(classes, envelope).ravel().astype(int)


# Two true events are too weak to detect, and three pulses are not true events.
X, Y = make_recording([1, 1, 0.5, 1, 1, 1, 0.3, 1, 1, 1], [1, 0, 1, 1, 0, 1, 1, 1, 0, 1])
INTERVALS = [(start, start + 20, 1) for start in range(20, 600, 60) if Y[start]]
TABLE = pd.DataFrame({"level": X[:, 0], "state": np.array(["idle", "pulse"])[Y]})


def get_counts(score):
    """Return the true events, and the misses and false alarms of Keras and then of the TFLite model."""
    return (
        score.events,
        (score.keras.misses, score.keras.false_alarms),
        (score.file.misses, score.file.false_alarms),
    )


def test_report_equals_the_row_by_row_oracle_and_evaluate_events(tmp_path):
    recordings, labels = [X[:241], X[241:]], [Y[:241], Y[241:]]
    options = {"streaming": True, "every": 2, "chunk": 6, "sample_rate": 50, "trigger": TRIGGER}
    _, report = export_model(
        tmp_path,
        build_level_model(),
        quantize="int8",
        calibration=X,
        validation=(recordings, labels),
        **options,
    )
    means = [make_sliding_windows(x, WINDOW)[::2].mean(1) for x in recordings]
    events = [list_events(simulate_trigger(scores, TRIGGER)) for scores in means]
    expected = score_events(events, [y[WINDOW - 1 :: 2] for y in labels])
    assert (expected.events, expected.misses, expected.false_alarms) == (7, 2, 3)
    score = report.event_score
    assert get_counts(score) == (7, (2, 3), (2, 3))
    assert score.file.false_alarms_per_hour == pytest.approx(3 * 3600 * 25 / expected.outputs)
    evaluation = evaluate_events(report.path, recordings, labels)
    assert (score.hours, score.file.median_latency) == (evaluation.hours, evaluation.median_latency)
    # The labels are not regression targets of a score in real units.
    assert report.tasks == []
    for text in (str(report), report._repr_html_()):
        assert text.count("misses 2 (28.6%), false alarms 3") == 2


@pytest.mark.parametrize(
    ("validation", "expected_counts"),
    [
        ((X, Y[WINDOW - 1 :]), (7, (2, 3), (2, 3))),
        ((X.reshape(10, 60, 1), Y[30::60]), (7, (2, 3), (2, 3))),
        ((X, np.where(np.arange(len(Y)) < 180, -1, Y)), (5, (1, 2), (1, 2))),
        ((X, Y, np.arange(len(Y)) >= 180), (5, (1, 2), (1, 2))),
        ((X, np.zeros_like(Y)), (0, (0, 8), (0, 8))),
        ((X, np.eye(2)[Y]), (7, (2, 3), (2, 3))),
        (([X[:20], X], [[], INTERVALS]), (7, (2, 3), (2, 3))),
        ((TABLE, "state"), (7, (2, 3), (2, 3))),
        (({"a": TABLE[["level"]], "b": TABLE[["level"]]}, {"b": -1, "a": INTERVALS}), (7, (2, 3), (2, 3))),
    ],
    ids=[
        *("per window", "per recording", "unlabelled", "zero weights", "normal data", "one-hot"),
        *("intervals", "column name", "dict by recording"),
    ],
)
def test_softmax_is_scored_on_each_label_form(tmp_path, validation, expected_counts):
    model = build_level_model(lambda x: ops.softmax(ops.concatenate([7.5 - 10 * x, 10 * x - 7.5], -1)))
    options = {"streaming": True, "trigger": Trigger(0.5), "labels": ["idle", "pulse"]}
    _, report = export_model(tmp_path, model, validation=validation, **options)
    assert get_counts(report.event_score) == expected_counts
    assert report.task.metric == "accuracy"


@pytest.mark.parametrize("stream_options", [{"unbounded": True}, {"length": 12, "every": 4, "span": 4}])
def test_sequence_output_is_scored_at_each_step(tmp_path, stream_options):
    smoothing = layers.Conv1D(1, 4, padding="causal", kernel_initializer=keras.initializers.Constant(0.25))
    model = keras.Sequential([keras.Input((None, 1)), smoothing])
    _, report = export_model(
        tmp_path, model, streaming=True, validation=(X, Y), trigger=Trigger(0.9), **stream_options
    )
    assert get_counts(report.event_score) == (7, (2, 3), (2, 3))
    assert report.event_score.keras.median_latency == report.event_score.file.median_latency == 3


@pytest.mark.parametrize(
    "validation",
    [(make_sliding_windows(X, WINDOW)[::3], Y[WINDOW - 1 :: 3]), (X, X[:, 0])],
    ids=["windows", "regression targets"],
)
def test_report_states_that_other_validation_data_has_no_event_score(tmp_path, validation):
    _, report = export_model(
        tmp_path, build_level_model(), streaming=True, validation=validation, trigger=TRIGGER
    )
    assert report.event_score is None and report.task.metric == "mse"
    assert "not measured: it requires `validation` recordings" in str(report)


def test_int8_that_loses_events_is_rejected_and_auto_selects_int16(tmp_path):
    # An int8 step is about 0.16 for this calibration data, so events at 0.06 round to the background's 0.
    calibration = make_recording(np.linspace(0, 40, 30), np.ones(30))[0].round()
    labels = make_recording(np.ones(12), np.ones(12))[1]
    validation = (np.float32(0.06 * labels[:, None]), labels)
    options = {"streaming": True, "calibration": calibration, "validation": validation}
    options["trigger"] = Trigger(0.04, release_threshold=0.02)
    message = "In int8, the trigger misses 12 of 12 events in `validation`, against 0 in Keras.*'int16'"
    with pytest.raises(ExportError, match=message):
        export_model(tmp_path, build_level_model(), quantize="int8", **options)
    assert not list(tmp_path.iterdir())
    _, report = export_model(tmp_path, build_level_model(), quantize="auto", **options)
    assert [(x.quantize, x.event_score.file.misses) for x in report.attempts] == [("int8", 12), ("int16", 0)]
    assert "misses 0 of 12 in Keras and 12 in the TFLite model" in str(report)
    _, report = export_model(tmp_path, build_level_model(), quantize="int8", task_tolerance=1, **options)
    assert get_counts(report.event_score) == (12, (0, 0), (12, 0))


def test_event_that_spans_a_gap_in_time_counts_once(tmp_path):
    steps = np.arange(len(X))
    table = TABLE.assign(time_s=steps + 500 * (steps >= 210), state=Y)
    options = {"streaming": True, "trigger": TRIGGER, "columns": ["level"]}
    with pytest.warns(DataWarning, match="gaps in time"):
        _, report = export_model(tmp_path, build_level_model(), validation=(table, "state"), **options)
    # The trigger is reset at the gap, so it reports that event twice.
    assert get_counts(report.event_score) == (7, (2, 4), (2, 4))


def test_interval_beyond_the_recording_is_rejected(tmp_path):
    with pytest.raises(ExportError, match=r"In `validation`: Each interval .* start=590, end=610"):
        export_model(
            tmp_path, build_level_model(), streaming=True, validation=(X, [(590, 610, 1)]), trigger=TRIGGER
        )


def test_command_reports_the_event_score_as_json(tmp_path, capfd):
    build_level_model().save(tmp_path / "model.keras")
    np.savez(tmp_path / "validation.npz", x=X, y=Y)
    arguments = ["--streaming", "--trigger=0.9", f"--validation={tmp_path / 'validation.npz'}", "--json"]
    process = run_main(capfd, tmp_path / "model.keras", *arguments)
    assert process.returncode == 0, process.stderr
    score = json.loads(process.stdout)["event_score"]
    expected = {"misses": 2, "false_alarms": 3, "false_alarms_per_hour": None, "median_latency": 7}
    assert score["events"] == 7 and score["keras"] == score["file"] == expected
    assert [entry["label"] for entry in score["classes"]] == [0]


def test_intervals_of_independent_sigmoids_have_no_background_class(tmp_path):
    inputs = keras.Input((WINDOW, 2))
    model = keras.Model(inputs, layers.Activation("sigmoid")(layers.GlobalAveragePooling1D()(inputs)))
    x = np.zeros((200, 2), "float32")
    x[20:40, 0] = x[80:100, 1] = x[150:170, 0] = 5
    validation = (x, [(20, 40, 0), (80, 100, 1)])
    _, report = export_model(tmp_path, model, streaming=True, validation=validation, trigger=Trigger(0.9))
    assert get_counts(report.event_score) == (2, (0, 1), (0, 1))
    class_indices = (x[:, 1] > 0).astype(int)
    with pytest.raises(ExportError, match="can mean an event or the background"):
        export_model(tmp_path, model, streaming=True, validation=(x, class_indices), trigger=Trigger(0.9))
