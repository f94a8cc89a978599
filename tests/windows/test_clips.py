"""`concatenate_clips`."""

import itertools

import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import concatenate_clips, make_windows
from keras_tcn_layers.errors import DataWarning

# Clip `i` has class `i`, and the values `100 * i`, `100 * i + 1`, ... The background is negative.
CLASSES = [1, 2, 3, 4, 5]
CLIPS = [100 * i + np.arange(i + 2) for i in CLASSES]
BACKGROUND = -np.arange(1, 101)


def list_runs(labels):
    return [(label, len(list(run))) for label, run in itertools.groupby(labels.tolist())]


def test_every_clip_and_all_background_are_used_once():
    recording, labels = concatenate_clips(CLIPS, CLASSES, [BACKGROUND[:30], BACKGROUND[30:]])
    assert recording.dtype == "float32" and recording.shape == (125, 1)
    for class_index, clip in enumerate([BACKGROUND, *CLIPS]):
        assert np.array_equal(recording[labels == class_index, 0], clip)
    assert {length for label, length in list_runs(labels) if label == 0} == {16, 17}


def test_short_background_is_repeated_to_the_length_of_the_longest_clip():
    background = np.array([[-1, -2], [-3, -4], [-5, -6]])
    recording, labels = concatenate_clips([np.ones((4, 2)), np.ones((1, 2))], 1, background, shuffle=False)
    assert list_runs(labels) == [(0, 4), (1, 4), (0, 4), (1, 1), (0, 4)]
    assert np.array_equal(recording[labels == 0], np.tile(background, (4, 1)))


def test_seed_determines_the_order_and_the_gaps():
    runs = [
        list_runs(concatenate_clips(CLIPS, CLASSES, BACKGROUND, gap=(2, 4), seed=seed)[1])
        for seed in (0, 0, 1, 2)
    ]
    assert runs[0] == runs[1] and runs[0][1::2] != runs[2][1::2]
    assert {length for run in runs for _, length in run[::2]} == {2, 3, 4}


def test_interval_marks_the_event_within_its_clip():
    _, labels = concatenate_clips(
        [np.ones(4)], [[(1, 3, "word")]], np.zeros(1), gap=1, class_names=["silence", "word"]
    )
    assert labels.tolist() == [0, 0, 1, 1, 0, 0]


def test_steps_outside_intervals_are_background_beside_a_clip_of_class_0():
    intervals = [[(1, 2, 0)], [(1, 2, 1)]]
    _, labels = concatenate_clips([np.ones(3)] * 2, intervals, np.zeros(1), gap=1, shuffle=False)
    assert labels.tolist() == [0, 0, 0, 0, 0, 0, 1, 0, 0]


def test_background_columns_are_matched_by_name():
    clip = pd.DataFrame({"a": [1.0], "b": [2.0], "label": [1]})
    background = pd.DataFrame({"label": [0], "b": [-2.0], "a": [-1.0]})
    recording, _ = concatenate_clips([clip], "label", background)
    assert recording.tolist() == [[-1, -2], [1, 2], [-1, -2]]


def test_no_window_spans_a_time_gap_within_a_clip():
    rows = np.arange(20)
    clip = pd.DataFrame({"time (s)": rows / 10 + 100 * (rows >= 10), "a": rows + 1})
    recording, labels = concatenate_clips([clip], 1, np.zeros(1), gap=1)
    with pytest.warns(DataWarning, match="2 contain NaN"):
        x, _ = make_windows(recording, 2, labels)
    assert [10, 11] not in x[..., 0].tolist() and len(x) == 20
    assert list_runs(labels) == [(0, 1), (1, 21), (0, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": None}, "must contain class indices"),
        ({"labels": 0.5}, "must contain class indices"),
        ({"labels": [1, 2]}, "each of the 5 recordings"),
        ({"clips": {}}, "`clips` must contain at least one"),
        ({"clips": [np.ones(2), np.ones(0)]}, "empty clip: recording 1"),
        ({"background": np.zeros((9, 2))}, "the 1 features of `clips`"),
        ({"background": np.zeros(0)}, "at least one step"),
        ({"gap": 0}, "`gap` must be an integer from 1"),
        ({"gap": (3, 2)}, r"range `\(min, max\)`"),
        ({"gap": 2**24, "clips": [np.ones(1)] * 200}, "exceeds the limit"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        concatenate_clips(**{"clips": CLIPS, "labels": 1, "background": BACKGROUND, **arguments})
