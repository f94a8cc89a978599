"""`Trigger` on scores in real units, and `tune_trigger` on such scores and on normal data alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.special

from keras_tcn_layers import Trigger, score_events, tune_trigger
from keras_tcn_layers.events.joined_scores import JoinedScores
from tests.support.triggers import list_events, make_random_case, simulate_trigger


def test_events_and_active_classes_match_oracle_for_any_split_of_the_scores():
    for seed in range(200):
        trigger, scores = make_random_case(seed)
        expected = simulate_trigger(scores, trigger)
        assert trigger.events(scores) == list_events(expected), trigger
        detector = trigger.listen()
        events = []
        stops = [*np.sort(np.random.default_rng(seed).integers(1, 96, 30)), 96]
        for start, stop in zip([0, *stops], stops, strict=False):
            events += detector(scores[start:stop])
            active_classes = [k for k in range(scores.shape[1]) if detector.is_active(k)]
            assert active_classes == expected[stop - 1][1] and detector.is_active() == bool(active_classes)
        assert events == list_events(expected), trigger


def test_alarm_fires_again_only_after_passing_the_release_threshold():
    scores = [0, 5, 4, 5, 2, 6, 1.9, 5]
    assert Trigger(5).events(scores) == [(1, 0), (3, 0), (5, 0), (7, 0)]
    assert Trigger(5, release_threshold=2).events(scores) == [(1, 0), (7, 0)]
    below = Trigger(-5, release_threshold=-2, direction="below")
    assert below.events(np.negative(scores)) == [(1, 0), (7, 0)]


def test_active_class_does_not_block_a_class_with_another_threshold():
    temperature_and_vibration = [[60, 0.1], [80, 0.1], [80, 0.5], [60, 0.1], [80, 0.5], [80, 0.5]]
    assert Trigger([70, 0.3]).events(temperature_and_vibration) == [(1, 0), (2, 1), (4, 0), (5, 1)]


@pytest.mark.parametrize(
    ("trigger", "scores", "expected_ignore"),
    [
        (Trigger(3), [[5, 0.2], [0.3, 0.1]], ()),
        (Trigger(3), [[5, -0.2], [0.3, 0.1]], (0,)),
        (Trigger([3, 4]), [[5, -0.2], [0.3, 0.1]], ()),
        (Trigger([0.5, 0.8]), [[0.9, 0.1]], (0,)),
        (Trigger(3, direction="below"), [[-5, 20]], ()),
    ],
)
def test_class_0_is_ignored_only_for_scores_that_resemble_a_classifier(trigger, scores, expected_ignore):
    assert trigger.resolve_ignore(np.array(scores)).ignore == expected_ignore
    assert trigger.events(scores) == ([] if expected_ignore else [(0, 0)])


def make_normal_scores(seed, output_count, feature_count=1):
    """Return autocorrelated squared errors, whose features differ in scale by factors of 100."""
    noise = np.random.default_rng(seed).normal(size=(output_count, feature_count, 3))
    return (scipy.signal.lfilter([1], [1, -0.8], noise, 0) ** 2).mean(2) * 100.0 ** np.arange(feature_count)


@pytest.mark.parametrize(
    ("transform", "options", "feature_count"),
    [
        (lambda x: x[:, 0], {}, 1),
        (lambda x: 125 - x, {"direction": "below", "average": 5}, 1),
        (lambda x: scipy.special.expit(x / 4 - 3), {}, 1),
        (lambda x: x, {}, 2),
    ],
)
def test_threshold_from_normal_data_gives_the_stated_rate_on_new_data(transform, options, feature_count):
    recordings = {seed: transform(make_normal_scores(seed, 36_000, feature_count)) for seed in (0, 1)}
    trigger = tune_trigger(recordings, false_alarms_per_hour=4, outputs_per_second=1, **options)
    assert 75 < trigger.score.false_alarms == sum(len(trigger.events(x)) for x in recordings.values()) <= 80
    events = trigger.events(transform(make_normal_scores(2, 360_000, feature_count)))
    counts = np.bincount([k for _, k in events], minlength=feature_count)
    np.testing.assert_allclose(counts, 400 / feature_count, rtol=0.4)


@pytest.mark.parametrize(
    ("transform", "direction"),
    [(np.positive, "above"), (scipy.special.expit, "above"), (lambda x: scipy.special.expit(-x), "below")],
)
def test_rate_below_the_resolution_of_the_data_is_extrapolated(transform, direction):
    """An exponential score exceeds t with probability exp(-t), so one in 360,000 exceeds log(360,000)."""
    recordings = transform(np.random.default_rng(0).exponential(size=(15, 3600)) - 6)
    thresholds = [tune_trigger(x, None, 0.01, 1, direction=direction).threshold for x in recordings]
    low, high = np.sort(transform(np.log(360_000) - 6 + np.array([-1, 1])))
    assert low < np.median(thresholds) < high


def test_default_rate_leaves_a_margin_above_normal_data():
    scores = make_normal_scores(0, 2000)
    trigger = tune_trigger(scores)
    assert 1.1 * scores.max() < trigger.threshold < 3 * scores.max()
    assert np.median(scores) < trigger.release_threshold < trigger.threshold
    assert trigger.plot().axes[0].collections[0].get_offsets().tolist() == [[0, trigger.threshold]]


def test_drifting_score_does_not_meet_the_rate_by_staying_active():
    scores = np.linspace(0, 10, 3600)
    assert tune_trigger(scores, None, 5, 1).release_threshold >= 8.99


def test_normal_data_may_be_labelled_and_in_any_container():
    scores = make_normal_scores(0, 3600)[:, 0]
    expected = tune_trigger(scores[:, None], None, 10, 1).threshold
    for x in scores, [scores], scores.tolist(), pd.Series(scores, index=np.arange(5, 3605)), iter([scores]):
        assert tune_trigger(x, None, 10, 1).threshold == expected
    assert tune_trigger(scores, 0, 10, 1).threshold == expected
    per_sensor = make_normal_scores(0, 3600, 2)
    assert tune_trigger(per_sensor, 0, 10, 1).threshold == tune_trigger(per_sensor, None, 10, 1).threshold
    with_unlabelled_fault = np.append(scores, np.full(50, 1000))
    assert tune_trigger(with_unlabelled_fault, np.repeat([0, -1], [3600, 50]), 10, 1).threshold == expected


@pytest.mark.parametrize(("scale", "direction"), [(1, "above"), (1e-6, "above"), (-1, "below")])
def test_labelled_faults_of_very_different_sizes_are_all_detected(scale, direction):
    def make_recording(seed):
        classes = np.tile(np.repeat([0, 1, 0], [100, 50, 50]), 6)
        amplitudes = np.repeat([40, 50, 60, 80, 3000, 100_000], 200)
        return scale * (make_normal_scores(seed, 1200)[:, 0] + classes * amplitudes), classes

    trigger = tune_trigger(*make_recording(0), direction=direction, average=4)
    scores, classes = make_recording(1)
    score = score_events(trigger.events(scores), classes)
    assert (score.events, score.misses, score.false_alarms) == (6, 0, 0)
    assert trigger.average == 4 and trigger.release_threshold is not None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Trigger(1, direction="up"), "'above' or 'below'"),
        (lambda: Trigger(1, release_threshold=2), "at most `threshold`"),
        (lambda: Trigger([1, 3], release_threshold=2, direction="below"), "at least `threshold`"),
        (lambda: Trigger([1, 2], release_threshold=[0]), "each of the 2 classes"),
        (lambda: Trigger([]), "one number per class"),
        (lambda: Trigger([[1, 2]]), "one number per class"),
        (lambda: Trigger(1, release_threshold=[0, np.inf]), "`release_threshold` must be finite"),
        (lambda: Trigger([1, 2]).events(np.eye(3)), "each of the 3 classes"),
        (lambda: Trigger(1).listen()([0.1, 0.9]), "add an axis"),
        (lambda: Trigger(1).listen().is_active(-1), "`class_index`"),
        (lambda: tune_trigger(np.arange(40), average=20), "at least 32"),
        (lambda: tune_trigger(np.ones(100)), "above its median"),
        (lambda: tune_trigger(np.arange(100), false_alarms_per_hour=1), "outputs_per_second"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_threshold_tuned_on_one_fault_detects_a_slightly_weaker_fault():
    scores = np.random.default_rng(0).uniform(0, 2, 400)
    labels = np.arange(400) // 20 == 10
    trigger = tune_trigger(np.where(labels, 10, scores), labels)
    assert [index // 20 for index, _ in trigger.events(np.where(labels, 8, scores))] == [10]


def test_joined_recordings_have_the_events_of_separate_recordings():
    for seed in range(100):
        trigger, scores = make_random_case(seed)
        trigger = trigger.resolve_ignore(scores)
        # Some recordings are empty, or shorter than `average` or `pause`.
        recordings = np.split(scores, np.sort(np.random.default_rng(seed).integers(0, 96, 5)))
        triggers = {replace(trigger, average=a, pause=p) for a in (trigger.average, 3) for p in (0, 4, 200)}
        actual = dict(JoinedScores(recordings, trigger.sign).iter_events(triggers))
        assert actual == {t: [list_events(simulate_trigger(x, t)) for x in recordings] for t in triggers}
