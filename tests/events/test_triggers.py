"""`Trigger`, `score_events` and `tune_trigger`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_tcn_layers import Trigger, score_events, tune_trigger
from keras_tcn_layers.events.scoring import EventScore
from tests.support import oracle


@settings(max_examples=300)
@given(
    st.integers(0, 10**6),
    st.sampled_from([0.25, 0.5, 0.75]),
    st.sampled_from([1, 2, 4]),
    st.integers(0, 6),
    st.sampled_from([(), (0,), (0, 2)]),
    st.lists(st.integers(0, 60), max_size=8).map(sorted),
)
def test_events_match_oracle_for_any_split_of_the_scores(
    seed, threshold, average, pause, ignore, split_indices
):
    rng = np.random.default_rng(seed)
    scores = (rng.integers(0, 5, (30, 4)) / 4).repeat(rng.integers(1, 4, 30), 0)
    trigger = Trigger(threshold, average, pause, ignore)
    expected = oracle.compute_events(scores, threshold, average, pause, ignore)
    assert trigger.events(scores) == expected
    detector = trigger.listen()
    assert [event for block in np.split(scores, split_indices) for event in detector(block)] == expected


def test_average_and_pause_delay_or_suppress_events():
    scores = np.eye(3)[[0, 1, 1, 1, 2, 2, 2, 0, 0, 1, 1]]
    assert Trigger(0.9).events(scores) == [(1, 1), (4, 2), (9, 1)]
    assert Trigger(0.9, average=2).events(scores) == [(2, 1), (5, 2), (10, 1)]
    assert Trigger(0.9, pause=4).events(scores) == [(1, 1), (6, 2)]
    assert Trigger(0.9, average=20).events(scores) == Trigger(0.9).events(scores[:0]) == []


def test_each_true_event_is_matched_once_within_latency():
    classes = np.repeat([0, 1, 0, 1, 0, 2, 0], [2, 3, 1, 3, 6, 3, 9])
    assert vars(score_events([(6, 1), (7, 1), (20, 2)], classes)) == {
        "events": 3,
        "misses": 0,
        "false_alarms": 0,
        "outputs": 27,
    }
    late_score = score_events([(1, 1), (3, 1), (4, 1), (7, 2), (21, 2)], classes)
    assert (late_score.misses, late_score.false_alarms) == (2, 4)
    assert score_events([(21, 2)], classes, latency=4).misses == 2


def make_recording(seed, event_count=30):
    """Return noisy softmax scores that lag their labels and have one-row outliers, and the labels."""
    rng = np.random.default_rng(seed)
    classes = np.repeat(np.stack([np.zeros(event_count, int), rng.integers(1, 3, event_count)], 1), 24)
    logits = 4 * np.eye(3)[np.roll(np.append(classes, np.zeros(30, int)), 4)] + rng.normal(
        size=(len(classes) + 30, 3)
    )
    logits[rng.integers(len(logits), size=20), 1] += 14
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True), np.append(classes, np.zeros(30, int))


def test_tuned_trigger_generalizes_to_another_recording():
    scores, classes = zip(make_recording(0), make_recording(1, 20), strict=True)
    trigger = tune_trigger(scores, classes)
    assert (trigger.score.events, trigger.score.misses, trigger.score.false_alarms) == (50, 0, 0)
    scores, classes = make_recording(2)
    tuned_score, baseline_score = (score_events(x.events(scores), classes) for x in (trigger, Trigger(0.8)))
    assert (tuned_score.misses, tuned_score.false_alarms) == (0, 0)
    assert baseline_score.false_alarms > 20
    assert len(trigger.plot().axes[0].collections[0].get_offsets()) == len(trigger.tried)


def test_tuning_minimizes_misses_within_the_false_alarm_limit():
    """The scores have ten weak events, ten strong events, and three weak pulses that are not events."""
    amplitudes = np.repeat([0.55, 0.9, 0.65], [10, 10, 3])
    pulse_classes = np.repeat([1, 1, 0], [10, 10, 3])
    pulses = np.tile(np.repeat([1, 0], [8, 32]), 23)
    scores = (pulses * amplitudes.repeat(40))[:, None]
    classes = pulses * pulse_classes.repeat(40)
    for false_alarm_rate, misses, false_alarms in (0, 10, 0), (2.9, 10, 0), (3, 0, 3):
        trigger = tune_trigger(scores, classes, false_alarm_rate, len(scores) / 3600, ignore=())
        score = score_events(trigger.events(scores), classes)
        assert (score.misses, score.false_alarms) == (misses, false_alarms) and score == trigger.score


def test_tuning_accepts_logits_and_one_class_per_recording():
    clips = [np.tile(20 * np.eye(3)[k] - 5, (10, 1)) for k in (0, 1, 2, 1)]
    trigger = tune_trigger(clips, [0, 1, 2, 1])
    assert -5 < trigger.threshold <= 15 and (trigger.score.events, trigger.score.misses) == (3, 0)


SCORES, CLASSES = make_recording(0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Trigger("high"), "a number"),
        (lambda: Trigger(np.nan), "finite"),
        (lambda: Trigger(0.5, average=0), "`average`"),
        (lambda: Trigger(0.5, pause=0.5), "`pause`"),
        (lambda: Trigger(0.5, ignore=0), "must be a sequence"),
        (lambda: Trigger(0.5).events(SCORES[None]), r"scores\[0\]"),
        (lambda: Trigger(0.5, ignore=(0,)).events(SCORES[:, :1]), r"ignore=\(\)"),
        (lambda: tune_trigger(SCORES, CLASSES - 2), "or -1 where unlabelled. Received: -2 at output 0"),
        (lambda: score_events([[], []], [CLASSES]), "2 recordings"),
        (lambda: Trigger(0.5, ignore=[3]).events(SCORES), "classes 0 to 2"),
        (lambda: tune_trigger(SCORES, CLASSES[1:]), "one class for each row"),
        (lambda: tune_trigger(SCORES, np.eye(3)[CLASSES]), "argmax"),
        (lambda: tune_trigger(SCORES, 0 * CLASSES), "no event"),
        (lambda: tune_trigger(SCORES * np.nan, CLASSES), "finite"),
        (lambda: tune_trigger([SCORES, SCORES], [CLASSES]), "2 recordings"),
        (lambda: tune_trigger(SCORES, CLASSES, 1), "outputs_per_second"),
        (lambda: tune_trigger(np.eye(3)[0 * CLASSES], CLASSES), "misses every event"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_scoring_and_tuning_agree_for_a_single_sigmoid():
    classes = np.repeat([0, 1] * 5 + [0], 10)
    scores = np.float32(classes[:, None])
    scores[30:40] = 0
    trigger = tune_trigger({"a": scores}, {"a": classes[:, None]}, ignore=())
    assert score_events(trigger.events(scores), classes) == trigger.score
    assert (trigger.score.events, trigger.score.misses, trigger.score.false_alarms) == (5, 1, 0)
    with pytest.raises(ValueError, match="omit `ignore`"):
        score_events(trigger.events(scores), classes, ignore=())


def make_sigmoid_scores():
    """Return scores and multi-hot labels with two events for each of three independent sigmoids."""
    labels = np.eye(4, 3, -1)[np.repeat([0, 1, 0, 2, 0, 3] * 2 + [0], 10)]
    return 0.01 + 0.98 * labels, labels


def test_every_independent_sigmoid_fires_by_default():
    scores, _ = make_sigmoid_scores()
    expected = oracle.compute_events(scores, 0.8, ignore=())
    assert [class_index for _, class_index in expected] == [0, 1, 2] * 2
    assert Trigger(0.8).events(scores) == expected
    detector = Trigger(0.8).listen()
    assert [event for row in scores for event in detector(row[None])] == expected
    assert Trigger(0.8).events(scores[:, :1]) == [(10, 0), (70, 0)]


def test_class_0_of_a_softmax_or_of_logits_is_ignored_by_default():
    int8_scores = np.minimum(np.rint(SCORES * 256), 255) / 256
    for scores, threshold in (SCORES, 0.8), (int8_scores, 0.8), (np.log(SCORES), -0.2):
        assert Trigger(threshold).events(scores) == oracle.compute_events(scores, threshold, ignore=(0,))


def test_independent_sigmoids_are_tuned_and_scored_on_multi_hot_labels():
    scores, labels = make_sigmoid_scores()
    scores[:20] = 0.01
    trigger = tune_trigger(scores, labels)
    assert trigger.ignore == ()
    assert trigger.score == score_events(trigger.events(scores), labels) == EventScore(6, 1, 0, 130)
    assert tune_trigger(scores[:, 0, None], labels[:, 0]).score == EventScore(2, 1, 0, 130)


@pytest.mark.parametrize("class_count", [1, 2])
def test_unlabelled_outputs_count_as_neither_events_nor_false_alarms(class_count):
    classes = np.repeat([0, 1, 0, 0, -1, 0, 1, -1], 10)
    scores = np.eye(2)[np.abs(classes)][:, -class_count:]
    scores[70:] = scores[0]
    trigger = tune_trigger(scores, classes)
    assert len(trigger.events(scores)) == 3
    assert trigger.score == score_events(trigger.events(scores), classes) == EventScore(2, 0, 0, 60)


def test_error_for_lagging_scores_names_latency_and_the_delay():
    classes = np.tile(np.repeat([0, 1, 0], [10, 5, 45]), 8)
    scores = np.eye(2)[np.roll(classes, 20)]
    with pytest.raises(ValueError, match=r"up to 16 outputs .* `latency` allows 5\. With latency=16"):
        tune_trigger(scores, classes)
    assert tune_trigger(scores, classes, latency=16).score == EventScore(8, 0, 0, 480)


def test_scores_unrelated_to_the_labels_are_not_reported_as_lag():
    classes = np.tile(np.repeat([0, 1, 0], [10, 5, 185]), 20)
    is_firing = np.random.default_rng(0).random(len(classes)) < 1 / 200
    with pytest.raises(ValueError, match="No trigger detects events"):
        tune_trigger(np.eye(2)[is_firing.astype(int)], classes)


def test_score_events_sums_over_recordings():
    events = [[], [(2, 1), (5, 2)], [(1, 2)]]
    classes = [[0, 1, 1], [0, 1, 1, 0, 0, 0], [2, 2, 0, 0]]
    assert score_events(events, classes) == EventScore(3, 1, 1, 13)
    assert score_events(events[1:], classes[1:]) == EventScore(2, 0, 1, 10)
    assert score_events(dict(enumerate(events)), dict(enumerate(classes))) == EventScore(3, 1, 1, 13)


class DeviceTensor:
    """A mock of a CUDA or MPS tensor, which NumPy cannot convert."""

    def __init__(self, values, device="cuda"):
        self.values = values
        self.device = device

    def __array__(self, *args, **kwargs):
        raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")

    def detach(self):
        return self

    def cpu(self):
        return DeviceTensor(self.values, "cpu")

    def numpy(self):
        return self.values if self.device == "cpu" else self.__array__()


def test_accelerator_tensors_are_converted():
    expected = tune_trigger(SCORES, CLASSES)
    assert tune_trigger(DeviceTensor(SCORES), DeviceTensor(CLASSES)).score == expected.score
    assert tune_trigger({"a": DeviceTensor(SCORES)}, {"a": DeviceTensor(CLASSES)}).score == expected.score
    assert score_events(expected.events(SCORES), DeviceTensor(CLASSES)) == expected.score
