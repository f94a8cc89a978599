"""`evaluate_events`, on models whose scores are known in closed form."""

from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import (
    LogMel,
    Stream,
    TFLiteModel,
    Trigger,
    evaluate_events,
    export_tflite,
    score_events,
    tune_trigger,
)
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.streaming import stream as stream_module
from tests.support.oracle import tensorflow_only

WINDOW = 4
TRIGGER = Trigger(0.9)


def build_moving_mean(feature_count=1):
    return keras.Sequential([keras.Input((WINDOW, feature_count)), keras.layers.GlobalAveragePooling1D()])


@pytest.fixture(scope="module")
def stream():
    """A stream of the mean of the last `WINDOW` steps. Sharing it avoids recompilation."""
    return Stream(build_moving_mean())


def make_pulses(*intervals, length=100):
    values = np.zeros(length, "float32")
    for start, stop in intervals:
        values[start:stop] = 1
    return values


def make_random_classes(seed):
    """Return noisy softmax rows and their classes, in runs that `every=2` cannot skip."""
    rng = np.random.default_rng(seed)
    classes = np.repeat(np.tile([0, 1, 0, 2], 15), rng.integers(6, 14, 60))[:500]
    scores = np.exp(2 * np.eye(3)[classes] + rng.normal(0, 1.5, (len(classes), 3)))
    return (scores / scores.sum(1, keepdims=True)).astype("float32"), classes


def get_totals(result):
    return result.events, result.misses, result.false_alarms


def test_outcomes_have_their_times_latencies_and_hourly_rates(stream):
    result = evaluate_events(
        stream, make_pulses((10, 20), (80, 85)), [(10, 20, 1), (40, 50, 1)], TRIGGER, sample_rate=10
    )
    assert [(item.kind, item.step, item.seconds, item.latency) for item in result.outcomes] == [
        ("detected", 10, 1.0, 0.3),
        ("miss", 40, 4.0, None),
        ("false_alarm", 83, 8.3, None),
    ]
    assert get_totals(result) == (2, 1, 1) and all(type(total) is int for total in get_totals(result))
    assert result.errors == list(result.outcomes[1:])
    # 97 outputs follow the warm-up.
    assert result.false_alarms_per_hour == result.misses_per_hour == pytest.approx(3600 / 9.7)
    assert str(result).splitlines()[1].split() == ["event", "2", "1", "(50%)", "1", "(371.1/h)", "0.3", "s"]


def test_recordings_of_different_lengths_share_one_compiled_step():
    recordings = [np.random.default_rng(length).random(length) for length in (5, 30, 71, 150, 333)]
    with mock.patch.object(stream_module, "compile_step", wraps=stream_module.compile_step) as compile_step:
        result = evaluate_events(build_moving_mean(), recordings, None)
    assert compile_step.call_count == 1
    for scores, values in zip(result.scores, recordings, strict=True):
        assert scores[:, 0] == pytest.approx(np.convolve(values, np.ones(WINDOW), "valid") / WINDOW, abs=1e-6)


def test_without_a_sample_rate_times_are_in_steps():
    labels = make_pulses((10, 20)).astype(bool)
    result = evaluate_events(build_moving_mean(), make_pulses((10, 20))[:, None], labels, TRIGGER)
    assert result.latencies.tolist() == [3] and "3 steps" in str(result)
    assert result.hours is result.false_alarms_per_hour is result.outcomes[0].seconds is None
    assert result.plot().axes[0].get_xlabel() == "step"


@pytest.mark.parametrize("every", [1, 2])
def test_totals_match_score_events_on_scores_computed_with_numpy(every):
    recordings, labels = zip(*map(make_random_classes, range(3)), strict=True)
    trigger = Trigger(0.6, average=2, pause=1)
    result = evaluate_events(build_moving_mean(3), list(recordings), list(labels), trigger, every=every)

    scores = [np.lib.stride_tricks.sliding_window_view(x, WINDOW, 0).mean(-1)[::every] for x in recordings]
    classes = [y[WINDOW - 1 :: every] for y in labels]
    expected = score_events([trigger.events(x) for x in scores], classes)
    assert get_totals(result) == get_totals(expected) and expected.misses and expected.false_alarms
    np.testing.assert_allclose(np.concatenate(result.scores), np.concatenate(scores), atol=1e-6)
    np.testing.assert_array_equal(np.concatenate(result.labels), np.concatenate(classes))
    for class_index in (1, 2):
        events = [[event for event in trigger.events(x) if event[1] == class_index] for x in scores]
        latency = int(np.ceil(np.median(list_run_lengths(classes))))
        expected = score_events(events, classes, ignore=(0, 3 - class_index), latency=latency)
        assert get_totals(result.by_class[class_index]) == get_totals(expected)


def list_run_lengths(classes):
    runs = [run for y in classes for run in np.split(y, np.flatnonzero(np.diff(y)) + 1)]
    return [len(run) for run in runs if run[0]]


def test_events_between_outputs_and_in_the_warmup_are_counted():
    labels = [(0, 1, 1), (21, 23, 1)]
    result = evaluate_events(build_moving_mean(), np.zeros(40), labels, TRIGGER, every=4)
    assert [(item.kind, item.step) for item in result.outcomes] == [("miss", 0), ("miss", 21)]


def test_missing_values_reset_the_stream_without_splitting_an_event(stream):
    values = make_pulses((10, 30))
    values[12] = np.nan
    with pytest.warns(DataWarning, match="3 steps have no score.*1 of 2 recordings.*recording 'short'"):
        result = evaluate_events(
            stream, {"a": values, "short": np.ones(2)}, {"a": [(10, 30, 1)], "short": 1}, TRIGGER
        )
    assert get_totals(result) == (1, 0, 0) and result.latencies.tolist() == [6]
    assert [len(scores) for scores in result.scores] == [12 - 3, 87 - 3]


def test_dataframe_labels_can_be_a_text_column_and_unlabelled_steps_are_not_scored(stream):
    states = np.array(["ok"] * 10 + ["leak"] * 10 + ["ok"] * 50 + [None] * 30)
    frame = pd.DataFrame({"flow": make_pulses((10, 20), (80, 90)), "state": states})
    result = evaluate_events(stream, frame, "state", TRIGGER, class_names=["ok", "leak"], sample_rate=1)
    assert get_totals(result) == (1, 0, 0) and result.hours == pytest.approx(67 / 3600)
    assert str(result).splitlines()[1].startswith("leak")


def test_normal_data_has_only_false_alarms_with_independent_scores():
    values = np.stack([make_pulses((10, 20)), make_pulses((50, 60))], 1)
    result = evaluate_events(build_moving_mean(2), values, None, TRIGGER)
    assert [get_totals(counts) for counts in result.by_class.values()] == [(0, 0, 1), (0, 0, 1)]


def test_without_a_trigger_the_result_can_tune_one_but_has_no_counts(stream):
    values = make_pulses((10, 20), (50, 60))
    result = evaluate_events(stream, values, values.astype(int), sample_rate=5)
    with pytest.raises(ValueError, match="requires a trigger"):
        _ = result.misses
    trigger = tune_trigger(result.scores, result.labels, 0, result.outputs_per_second)
    assert get_totals(evaluate_events(stream, values, values.astype(int), trigger)) == (2, 0, 0)


def test_the_state_of_a_stream_is_unaffected():
    stream = Stream(build_moving_mean())
    stream(np.ones((1, 3, 1)))
    evaluate_events(stream, np.zeros(4), None, TRIGGER)
    assert stream(np.ones((1, 1, 1))).item() == 1


def test_plot_marks_each_outcome_at_its_time(stream):
    recordings = [np.zeros(100), make_pulses((10, 20), (80, 85))]
    result = evaluate_events(stream, recordings, [0, [(10, 20, 1), (40, 50, 1)]], TRIGGER, sample_rate=10)
    ax = result.plot().axes[0]
    times = {item.get_label(): item.get_offsets()[:, 0].tolist() for item in ax.collections[1:]}
    assert times == {"detection": [1.3], "miss": [4.0], "false alarm": [8.3]}
    assert result.plot(0, time_range=(1, 2)).axes[0].get_xlim() == (1, 2)
    with pytest.raises(ValueError, match="recording=2"):
        result.plot(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recordings": np.zeros((100, 2))}, "reads 1 features per step"),
        ({"recordings": np.zeros(3)}, "The longest has 3 steps"),
        ({"labels": [(10, 20, 2)]}, "1 at an event and 0 elsewhere"),
        ({"labels": np.full(100, 0.5)}, "maximum 0.5"),
        ({"every": 2}, "stream with every=1"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"trigger": 0.9}, "must be a `Trigger`"),
        ({"model": keras.layers.Dense(1)}, "Received: Dense"),
    ],
)
def test_invalid_arguments_are_rejected(stream, arguments, message):
    defaults = {"model": stream, "recordings": np.zeros(100), "labels": None, "trigger": TRIGGER}
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate_events(**defaults | arguments)


def test_audio_at_another_sample_rate_is_rejected():
    model = keras.Sequential([keras.Input((800, 1)), LogMel(8000), keras.layers.GlobalMaxPooling1D()])
    with pytest.raises(ValueError, match="16000 Hz for `sample_rate`, 8000 Hz for the model"):
        evaluate_events(model, np.zeros(1600), None, TRIGGER, sample_rate=16000)


@pytest.mark.slow
@tensorflow_only
def test_tflite_stream_and_window_models_give_the_outcomes_of_keras(tmp_path):
    model = build_moving_mean(3)
    values, classes = make_random_classes(0)
    frame = pd.DataFrame(values[:498], columns=["a", "b", "c"])
    trigger = Trigger(0.6, average=2, ignore=(0,))
    expected = evaluate_events(model, frame, classes[:498], trigger, every=2, sample_rate=50)

    metadata = {"columns": ["a", "b", "c"], "labels": ["idle", "walk", "run"], "sample_rate": 50}
    export_tflite(
        model, tmp_path / "stream.tflite", streaming=True, every=2, chunk=8, trigger=trigger, **metadata
    )
    export_tflite(model, tmp_path / "window.tflite", **metadata)
    reordered_frame = frame[["c", "a", "b"]]
    text_labels = np.array(metadata["labels"])[classes[:498]]
    for actual in (
        evaluate_events(tmp_path / "stream.tflite", reordered_frame, text_labels),
        evaluate_events(
            TFLiteModel(tmp_path / "window.tflite"), reordered_frame, text_labels, trigger, every=2
        ),
    ):
        assert actual.outcomes == expected.outcomes and "walk" in str(actual)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-6)


def test_independent_scores_accept_intervals_of_any_column_and_reject_class_indices():
    stream = Stream(build_moving_mean(2))
    values = np.stack([make_pulses((10, 30), (80, 90)), make_pulses((20, 40))], 1)
    trigger = Trigger([0.9, 0.8])
    for intervals, expected in [
        ([(10, 30, 0), (20, 40, 1)], (2, 0, 1)),
        ([(10, 30, 0)], (1, 0, 2)),
        ([(20, 40, 1), (70, 100, -1)], (1, 0, 1)),
    ]:
        result = evaluate_events(stream, [values, 0 * values], [intervals, 0], trigger)
        assert get_totals(result) == expected
    with pytest.raises(ValueError, match="class index 0 in `labels`"):
        evaluate_events(stream, values, values[:, 1], trigger)
    with pytest.raises(ValueError, match="class index 0 in `classes`"):
        tune_trigger(values, values[:, 1])


def test_a_time_column_with_a_unit_gives_the_sample_rate(stream):
    frame = pd.DataFrame({"time (ms)": 100 * np.arange(100), "flow": make_pulses((10, 20))})
    assert evaluate_events(stream, frame, None, TRIGGER).false_alarms_per_hour == pytest.approx(3600 / 9.7)
    assert evaluate_events(stream, frame.rename(columns={"time (ms)": "time"}), None, TRIGGER).hours is None
