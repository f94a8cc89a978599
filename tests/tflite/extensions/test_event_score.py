"""The rule that decides whether a TFLite model's events are significantly worse than the Keras model's."""

import numpy as np
import pytest

from keras_tcn_layers import Trigger
from keras_tcn_layers.events.records import ScoredRecording
from keras_tcn_layers.events.result import EventEvaluation
from keras_tcn_layers.tflite.extensions.trigger.event_score import compare_evaluations
from keras_tcn_layers.tflite.report_formatting import format_event_score_rows

# Each period has one true event in its first two steps. False alarms occur in its second half.
PERIOD = 40


def make_evaluation(classes, missed=(), false_alarm_steps=(), sample_rate=None):
    """Return an evaluation of one event per item of `classes`, without the events at the indices `missed`."""
    labels = np.zeros(PERIOD * len(classes), int)
    scores = np.zeros((len(labels), 3), "float32")
    for index, class_index in enumerate(classes):
        labels[PERIOD * index : PERIOD * index + 2] = class_index
        scores[PERIOD * index + 1, class_index] = index not in missed
    scores[list(false_alarm_steps), 1] = 1
    recording = ScoredRecording(0, labels, np.arange(len(labels)), [(0, scores)])
    options = {"latency": None, "steps_per_output": 1, "sample_rate": sample_rate, "class_names": None}
    return EventEvaluation([recording], Trigger(0.5, ignore=(0,)), **options)


def compute_score(classes, keras_errors, file_errors, sample_rate=None):
    evaluations = (
        make_evaluation(classes, **x, sample_rate=sample_rate) for x in (keras_errors, file_errors)
    )
    return compare_evaluations(*evaluations, block_length=PERIOD)


def make_false_alarms(period_indices):
    return {"false_alarm_steps": [PERIOD * index + 20 for index in period_indices]}


@pytest.mark.parametrize(
    ("event_count", "keras_misses", "file_misses", "is_rejected"),
    [
        (2, [], [0, 1], False),
        (3, [], [0, 1, 2], True),
        (20, [], range(4), False),
        (20, [], range(5), True),
        (100, [], range(7), False),
        (100, [], range(8), True),
        # The same increase is chance if the models miss different events, and significant otherwise.
        (100, range(50, 65), range(23), False),
        (100, range(15), range(23), True),
        (100, range(50), [], False),
    ],
)
def test_only_a_significant_increase_in_misses_is_rejected(
    event_count, keras_misses, file_misses, is_rejected
):
    score = compute_score([1] * event_count, {"missed": keras_misses}, {"missed": file_misses})
    assert (score.keras.misses, score.file.misses) == (len(keras_misses), len(file_misses))
    assert bool(score.describe_violation(None)) == is_rejected
    assert score.describe_violation(1) is None


@pytest.mark.parametrize(
    ("keras_periods", "file_periods", "is_rejected"),
    [
        ([], range(4), False),
        ([], range(5), True),
        (range(50), range(60), False),
        (range(50), range(62), True),
        (range(70, 100), range(45), False),
        (range(50), [], False),
    ],
)
def test_only_a_significant_increase_in_false_alarms_is_rejected(keras_periods, file_periods, is_rejected):
    score = compute_score([1] * 100, make_false_alarms(keras_periods), make_false_alarms(file_periods))
    assert (score.keras.false_alarms, score.file.false_alarms) == (len(keras_periods), len(file_periods))
    assert bool(score.describe_violation(None)) == is_rejected
    assert score.describe_violation(5) is None


def test_one_burst_of_false_alarms_is_accepted():
    score = compute_score([1] * 10, {}, {"false_alarm_steps": range(10, 40, 2)})
    assert score.file.false_alarms == 15
    assert score.describe_violation(None) is None


def test_losing_a_rare_class_is_rejected():
    score = compute_score([2] * 6 + [1] * 300, {}, {"missed": range(6)})
    expected = (
        "the trigger misses 6 of 6 events of class 2 in `validation`, against 0 in Keras. The limit is 5"
    )
    assert score.describe_violation(None) == expected


@pytest.mark.parametrize(("error_probability", "max_rejection_rate"), [(0.03, 0.01), (0.5, 0.05)])
def test_equally_good_models_are_rarely_rejected(error_probability, max_rejection_rate):
    rng = np.random.default_rng(0)

    def draw_errors():
        missed, periods = (np.flatnonzero(rng.random(40) < error_probability) for _ in range(2))
        return {"missed": set(missed)} | make_false_alarms(periods)

    scores = [compute_score([1, 2] * 20, draw_errors(), draw_errors()) for _ in range(300)]
    assert np.mean([bool(score.describe_violation(None)) for score in scores]) <= max_rejection_rate


def test_rows_give_rates_latency_and_each_class():
    file_errors = {"missed": [0]} | make_false_alarms([1, 2])
    score = compute_score([1, 1, 1, 2], {}, file_errors, sample_rate=2)
    assert [(row.label, row.value) for row in format_event_score_rows(score, ["idle", "tap", "shake"])] == [
        ("event score", "true events: 4, in 0.0222 hours"),
        ("Keras", "misses 0 (0.0%), false alarms 0 (0.0 per hour), median latency 0.5 s"),
        ("TFLite model", "misses 1 (25.0%), false alarms 2 (90.0 per hour), median latency 0.5 s"),
        ("class tap", "misses 0 of 3 in Keras and 1 in the TFLite model; false alarms 0 and 2"),
        ("class shake", "misses 0 of 1 in Keras and 0 in the TFLite model; false alarms 0 and 0"),
    ]


def test_undefined_figures_are_none_and_omitted_from_the_rows():
    score = compute_score([1], {}, {"missed": [0]})
    assert score.hours is score.file.false_alarms_per_hour is score.file.median_latency is None
    assert [row.value for row in format_event_score_rows(score, [])][1:] == [
        "misses 0 (0.0%), false alarms 0, median latency 1 steps",
        "misses 1 (100.0%), false alarms 0",
    ]
