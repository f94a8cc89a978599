"""`make_windows` against a loop over every window, and its reports of skipped data."""

import itertools
import warnings
from collections import Counter
from fractions import Fraction

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import make_windows
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.windows.dataset import WindowDataset

pytestmark = pytest.mark.filterwarnings("error::keras_tcn_layers.errors.DataWarning")


def get_expected_event_label(labels, start, length):
    """Return the class of one window, or the reason that it is skipped."""
    coverages = []
    for label, run in itertools.groupby(range(len(labels)), labels.__getitem__):
        steps = set(run)
        if label > 0:
            overlap = len(steps & set(range(start, start + length)))
            coverages.append((Fraction(overlap, min(len(steps), length)), label))
    classes = {label for coverage, label in coverages if coverage > Fraction(85, 100)}
    if classes:
        return classes.pop() if len(classes) == 1 else "mixed_events"
    if -1 in labels[start : start + length]:
        return "unlabelled"
    return 0 if all(coverage < Fraction(35, 100) for coverage, _ in coverages) else "partial_event"


def get_expected_label(frame, start, length, label_mode):
    """Return the label of one window, or the reason that it is skipped."""
    labels = frame["label"]
    window_labels = labels[start : start + length]
    if not np.isfinite(frame["values"][start : start + length]).all():
        return "missing_value"
    if (np.diff(frame["time"][start : start + length]) > 10).any():
        return "time_gap"
    if label_mode == "event":
        return get_expected_event_label(labels, start, length)
    if label_mode == "last":
        return "unlabelled" if window_labels[-1] == -1 else window_labels[-1]
    return "unlabelled" if -1 in window_labels else window_labels


def make_random_log(rng, step_count):
    values = rng.normal(size=(step_count, 2)).astype("float32")
    values[rng.random(values.shape) < 0.005] = rng.choice([np.nan, np.inf])
    classes = rng.choice([-1, 0, 1, 2], step_count, p=[0.1, 0.5, 0.2, 0.2])
    return {
        "time": np.cumsum(np.where(rng.random(step_count) < 0.01, 100, 0.02)),
        "values": values,
        "label": np.repeat(classes, rng.integers(1, 25, step_count))[:step_count].tolist(),
    }


@pytest.mark.parametrize("label_mode", ["last", "sequence", "event"])
@pytest.mark.parametrize("seed", range(12))
def test_windows_labels_and_skip_counts_equal_those_of_a_loop(label_mode, seed):
    rng = np.random.default_rng(seed)
    length = [1, 2, 7, 20][seed % 4]
    stride = 1 + seed % 3
    logs = [make_random_log(rng, step_count) for step_count in (300, 0, 1, 150, 60)]
    frames = [
        pd.DataFrame(log["values"], columns=["a", "b"]).assign(time=log["time"], label=log["label"])
        for log in logs
    ]
    candidates = {
        (i, start): get_expected_label(log, start, length, label_mode)
        for i, log in enumerate(logs)
        for start in range(0, len(log["time"]) - length + 1, stride)
    }
    expected = {position: label for position, label in candidates.items() if not isinstance(label, str)}

    with pytest.warns(DataWarning):
        x, y, index = make_windows(
            frames, length, "label", stride=stride, label_mode=label_mode, return_index=True
        )
    assert list(zip(index.recording_indices, index.starts, strict=True)) == list(expected)
    assert x.dtype == "float32" and x.flags.c_contiguous
    assert np.array_equal(x, [logs[i]["values"][start : start + length] for i, start in expected])
    assert y.tolist() == list(expected.values())
    assert index.skipped == Counter(label for label in candidates.values() if isinstance(label, str))
    assert index.short_keys == ((1,) if length == 1 else (1, 2))


def test_unlabelled_windows_are_copies():
    recording = np.arange(5, dtype="float32")
    x, y = make_windows(recording, 4)
    assert y is None and x[..., 0].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4]]
    assert x.flags.writeable and not np.shares_memory(x, recording)


def test_warning_gives_each_count_and_points_to_the_caller():
    recordings = {"long": np.array([0, 1, np.nan, 3, 4, 5, 6]), "short": np.zeros(1)}
    with pytest.warns(DataWarning) as records:
        make_windows(recordings, 2, {"long": [0, 0, 0, 0, 0, 0, -1], "short": 1})
    [record] = records
    assert record.filename == __file__
    assert "Skipped 3 of 6 windows: 2 contain NaN or infinity, 1 are unlabelled." in str(record.message)
    assert "1 of 2 recordings that are shorter than the window of 2 steps: recording 'short'" in str(
        record.message
    )


@pytest.mark.parametrize("label_mode", ["last", "sequence", "event"])
def test_error_gives_the_reason_if_no_window_remains(label_mode):
    with pytest.raises(ValueError, match=r"no valid window.*shorter than the window of 9"):
        make_windows([np.zeros(3), np.zeros(4)], 9, [0, 1], label_mode=label_mode)
    with pytest.raises(ValueError, match=r"no valid window.*2 are unlabelled"):
        make_windows(np.zeros(3), 2, -1, label_mode=label_mode)


def test_short_clips_are_padded_at_the_start():
    x, y = make_windows([np.ones(2), np.full(4, 2)], 3, [5, 6], pad_value=-9)
    assert x[..., 0].tolist() == [[-9, 1, 1], [2, 2, 2], [2, 2, 2]]
    assert y.tolist() == [5, 6, 6]


def test_event_that_the_stride_steps_over_is_reported():
    with pytest.warns(DataWarning, match="No window is labelled with 1 of the events"):
        _, y = make_windows(np.zeros(30), 5, [(1, 3, 1), (16, 18, 2)], stride=10, label_mode="event")
    assert y.tolist() == [1, 0, 0]


def test_steps_outside_intervals_are_unlabelled_for_events_if_background_has_intervals():
    with pytest.warns(DataWarning, match="1 are unlabelled"):
        _, y = make_windows(np.zeros(15), 5, [(0, 5, 0), (6, 9, 1)], stride=5, label_mode="event")
    assert y.tolist() == [0, 1]


@pytest.mark.parametrize("label_mode", ["last", "sequence", "event"])
def test_dataset_contains_the_same_windows_as_arrays(label_mode):
    recordings = [np.arange(50.0), np.arange(100.0, 130)]
    labels = [np.arange(50) // 20, 1]
    arguments = {"label_mode": label_mode, "return_index": True}
    with warnings.catch_warnings(action="ignore"):
        x, y, _ = make_windows(recordings, 5, labels, **arguments)
        dataset, dataset_y, index = make_windows(recordings, 5, labels, max_bytes=0, **arguments)
    batches_x, batches_y = map(np.concatenate, zip(*dataset, strict=True))
    order = np.argsort(batches_x[:, 0, 0])
    assert dataset_y is None
    assert np.array_equal(batches_x[order], x) and np.array_equal(batches_y[order], y)
    assert np.array_equal(batches_x[:, 0, 0], 100 * index.recording_indices + index.starts)
    assert label_mode == "sequence" or np.array_equal(dataset.labels, batches_y)
    assert set(index.recording_indices[:32]) == {0, 1}


def test_terabytes_of_windows_are_served_in_chronological_batches():
    recording = np.arange(2**20, dtype="float32")
    with pytest.warns(DataWarning, match="Keras dataset"):
        dataset, y = make_windows(recording, 2**19, batch_size=2)
    assert isinstance(dataset, WindowDataset) and y is None and len(dataset) == 2**18 + 1
    assert np.array_equal(dataset[3][0][1, :, 0], recording[7 : 7 + 2**19])
    assert np.array_equal(dataset[-1][0][..., 0], recording[None, 2**19 :])
    with pytest.raises(TypeError, match="split the recordings"):
        dataset[np.arange(3)]


def test_keras_trains_on_a_dataset_and_predicts_in_the_order_of_its_labels():
    recording = np.random.default_rng(0).normal(size=400)
    x, y = make_windows(recording, 2, 3 * recording, max_bytes=0)
    normalization = keras.layers.Normalization()
    normalization.adapt(x)
    model = keras.Sequential(
        [keras.Input((2, 1)), normalization, keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.2), "mse")
    model.fit(x, y, epochs=3, validation_data=(x, y), verbose=0)
    assert np.allclose(model.predict(x, verbose=0)[:, 0], x.labels, atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": 0}, "`length` must be an integer"),
        ({"length": 2.5}, "`length` must be an integer"),
        ({"stride": 0}, "`stride` must be an integer"),
        ({"label_mode": "first"}, "'last', 'sequence', 'event'"),
        ({"label_mode": "event", "labels": None}, "require `labels`"),
        ({"label_mode": "event", "labels": 0.5}, "regression targets"),
        ({"label_mode": "event", "labels": np.eye(5)}, r"labels of shape \(5, 5\)"),
        ({"pad_value": np.nan}, "`pad_value` must be a finite number"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_windows(np.zeros(5), **{"length": 2, "labels": 0, **arguments})
