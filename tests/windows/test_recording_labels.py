"""The forms of recordings and labels that `make_windows` and the evaluation functions accept."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import make_windows, read_recordings
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.windows.recordings import standardize_recordings

ROWS = np.arange(8.0).reshape(4, 2)
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])
NAMES = ["rest", "walk", "run"]


def get_labels(recordings, labels, **kwargs):
    return [item.labels.tolist() for item in standardize_recordings(recordings, labels, **kwargs)]


@pytest.mark.parametrize(
    ("recordings", "recording_count"),
    [
        (ROWS, 1),
        (ROWS.tolist(), 1),
        (FRAME, 1),
        (FRAME.astype({"a": "Int64"}), 1),
        (FRAME.assign(time=np.arange(4) / 50), 1),
        (np.stack([ROWS] * 3), 3),
        ([ROWS.tolist()] * 2, 2),
        ([ROWS, FRAME, FRAME[["b", "a"]]], 3),
        ({"first": FRAME, "second": FRAME}.values(), 2),
    ],
)
def test_each_form_of_recordings_gives_the_same_values(recordings, recording_count):
    actual = [item.values.tolist() for item in standardize_recordings(recordings)]
    assert actual == [ROWS.tolist()] * recording_count


def test_backend_tensors_are_accepted():
    x, y = make_windows(keras.ops.convert_to_tensor(ROWS), 3, keras.ops.arange(4))
    assert np.array_equal(x, [ROWS[:3], ROWS[1:]]) and y.tolist() == [2, 3]


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 1, 1, 2],
        [[-1, 1, 1, 2]],
        np.array([[-1], [1], [1], [2]]),
        pd.Series([np.nan, 1, 1, 2]),
        [None, "walk", "walk", "run"],
        [(1, 3, 1), (3, 4, 2)],
        [[(3, 4, "run"), (1, 3, "walk"), (2, 3, "walk")]],
        [(1, 2, 1), (2, 3, 1), (3, 4, 2), (3, 4, 2)],
        np.array([[1.0, 3, 1], [3, 4, 2]]),
        pd.DataFrame({"start": [1, 3], "end": [3, 4], "class": ["walk", "run"]}),
    ],
)
def test_each_form_of_labels_gives_the_same_step_labels(labels):
    assert get_labels(ROWS, labels, class_names=NAMES) == [[-1, 1, 1, 2]]
    assert get_labels([ROWS], labels, class_names=NAMES) == [[-1, 1, 1, 2]]


@pytest.mark.parametrize(
    "column",
    [
        [np.nan, 1, 1, 2],
        pd.array([None, 1, 1, 2], "Int64"),
        [None, "walk", "walk", "run"],
        pd.Categorical([None, "walk", "walk", "run"]),
    ],
)
def test_label_column_is_not_a_feature(column):
    [recording] = standardize_recordings(FRAME.assign(state=column), "state", class_names=NAMES)
    assert recording.labels.tolist() == [-1, 1, 1, 2]
    assert recording.columns == ("a", "b") and np.array_equal(recording.values, ROWS)


@pytest.mark.parametrize(("column", "expected"), [([0, 1, 1, 0], ("a", "b")), ([0] * 4, ("a", "b", "c"))])
def test_column_passed_as_an_array_is_not_a_feature_unless_it_is_constant(column, expected):
    frame = FRAME.assign(c=column)
    [recording] = standardize_recordings(frame, frame["c"].to_numpy())
    assert recording.columns == expected and recording.labels.tolist() == column


def test_forms_of_labels_can_differ_between_recordings():
    labels = [2, [0, 1, 0, 1], [(0, 1, 1)], []]
    assert get_labels([ROWS] * 4, labels) == [[2] * 4, [0, 1, 0, 1], [1, -1, -1, -1], [-1] * 4]


def test_one_label_applies_to_every_recording():
    assert get_labels([ROWS, ROWS[:1]], "run", class_names=NAMES) == [[2] * 4, [2]]
    assert get_labels(ROWS, [True]) == [[1] * 4]
    assert get_labels(ROWS, [(1, 3, 1)], default_label=None) == [[0, 1, 1, 0]]


def test_dict_of_labels_is_matched_by_key():
    assert get_labels({"b": ROWS[:1], "a": ROWS[:2]}, {"a": 1, "unused": 5, "b": 0}) == [[0], [1, 1]]


def test_minus_one_is_a_valid_regression_target():
    with pytest.warns(DataWarning, match="1 are unlabelled"):
        _, y = make_windows([ROWS, ROWS[:2]], 2, [[0, -1, np.nan, 0.5], -1])
    assert y.dtype == "float32" and y.tolist() == [-1, 0.5, -1]


def test_whole_number_targets_keep_their_float_dtype():
    assert make_windows(ROWS, 2, np.arange(4.0))[1].dtype.kind == "f"
    assert make_windows(ROWS, 2, np.arange(4))[1].dtype.kind == "i"


def test_several_label_columns_give_several_targets():
    x, y = make_windows(FRAME.assign(c=[0.5, 1.5, 2.5, 3.5]), 3, ["c", "a"])
    assert x[..., 0].tolist() == [[1, 3, 5], [3, 5, 7]]
    assert y.tolist() == [[2.5, 4], [3.5, 6]]


def test_multi_hot_rows_of_three_classes_are_not_intervals():
    rows = [[0, 1, 1], [0, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert get_labels(ROWS, rows) == [rows]


def test_columns_select_and_order_features():
    x, _ = make_windows(FRAME.assign(note="text"), 4, columns=["b", "a"])
    assert np.array_equal(x[0], ROWS[:, ::-1])


def make_frame_with_rate(sample_rate):
    frame = FRAME.copy()
    frame.attrs["sample_rate"] = sample_rate
    return frame


@pytest.mark.parametrize(
    ("recordings", "labels", "message"),
    [
        ([], None, "Received: "),
        ("logs", None, "use `read_recordings`"),
        (["a.csv", "b.csv"], None, "use `read_recordings`"),
        (np.zeros((2, 2, 2, 2)), None, r"shape \(2, 2, 2, 2\)"),
        ([ROWS, ROWS.T], None, "2 in recording 0 and 4 in recording 1"),
        ([FRAME, FRAME.rename(columns={"b": "c"})], None, r"\['a', 'c'\] in recording 1"),
        (FRAME.assign(note="text"), None, r"non-numeric columns \['note'\]"),
        ([make_frame_with_rate(8000), make_frame_with_rate(16000)], None, "16000 Hz in recording 1"),
        (FRAME, "state", "no column 'state'"),
        (ROWS, "state", "require DataFrames"),
        (ROWS, [0, 1, 1], "each of its 4 steps"),
        ([ROWS, ROWS], [0, 1, 1], "each of the 2 recordings"),
        ([ROWS, ROWS], [np.eye(4), 0], "same number of columns"),
        ({"a": ROWS}, {"b": 0}, "no entry for recording 'a'"),
        ([ROWS, ROWS], ["walk", "run"], r"class_names=\['run', 'walk'\]"),
        (ROWS, [0, 1, np.inf, 0], "infinity"),
        (ROWS, [(0, 5, 1)], "start=0, end=5"),
        (ROWS, [(2, 2, 1)], "start=2, end=2"),
        (ROWS, [(-1, 2, 1)], "start=-1, end=2"),
        (ROWS, [(0.5, 1.5, 1)], "convert seconds to rows"),
        (ROWS, [(0, 4, 1), (1, 2, 1), (3, 4, 2)], "overlap at row 3"),
    ],
)
def test_invalid_recordings_or_labels_are_rejected(recordings, labels, message):
    with pytest.raises(ValueError, match=message):
        standardize_recordings(recordings, labels)


@pytest.mark.parametrize(("label", "message"), [("jump", "'jump' of recording 0"), (3, "from 0 to 2")])
def test_label_outside_class_names_is_rejected(label, message):
    with pytest.raises(ValueError, match=message):
        standardize_recordings(ROWS, [label], class_names=NAMES)


@pytest.fixture
def log_path(tmp_path):
    """A 10 Hz log of the values 0 to 39, with a gap of 100 s after row 19."""
    rows = np.arange(40)
    pd.DataFrame({"time (s)": rows / 10 + 100 * (rows >= 20), "a": rows}).to_csv(
        tmp_path / "log.csv", index=False
    )
    return tmp_path / "log.csv"


@pytest.mark.parametrize("columns", [None, ["a"]])
def test_gap_in_a_file_is_skipped_with_or_without_its_time_column(log_path, columns):
    [frame] = read_recordings(log_path, columns).values()
    with pytest.warns(DataWarning, match="4 span a gap in time"):
        x, _ = make_windows(frame[10:], 5)
    assert x[:, 0].tolist() == [[start] for start in (*range(10, 16), *range(20, 36))]


@pytest.mark.parametrize("labels", [np.arange(40) // 25, [(0, 25, 0), (25, 40, 1)]])
def test_labels_of_a_file_apply_to_its_pieces(log_path, labels):
    pieces = read_recordings(log_path, ["a"], max_gap_seconds=1)
    x, y = make_windows(pieces, 5, {log_path: labels})
    assert len(pieces) == 2 and len(x) == 32
    assert np.array_equal(y, x[:, -1, 0] // 25)


def test_class_of_a_file_applies_to_its_pieces_with_any_index(log_path):
    pieces = read_recordings(log_path, ["a"], max_gap_seconds=1)
    pieces = {key: piece.reset_index(drop=True) for key, piece in pieces.items()}
    assert get_labels(pieces, {log_path: 3}) == [[3] * 20] * 2
    with pytest.raises(ValueError, match=r"index of piece 1 of .* no longer contains its row numbers"):
        standardize_recordings(pieces, {log_path: [(0, 25, 1)]})


def test_a_series_keeps_the_gaps_of_its_time_index():
    times = pd.to_datetime([0, 1, 2, 60, 61, 62], unit="s")
    with pytest.warns(DataWarning, match="1 span a gap"):
        x, _ = make_windows(pd.Series(np.arange(6), times), 2)
    assert x[..., 0].tolist() == [[0, 1], [1, 2], [3, 4], [4, 5]]


@pytest.mark.parametrize(
    ("labels", "expected_columns"),
    [(FRAME["b"], ("a",)), (FRAME[["b"]], ("a",)), (FRAME["b"].shift(-1), ("a", "b")), (FRAME, ("a", "b"))],
)
def test_a_column_that_is_passed_as_labels_is_not_a_feature(labels, expected_columns):
    [recording] = standardize_recordings(FRAME, labels)
    np.testing.assert_array_equal(recording.values, FRAME[list(expected_columns)])


def test_labels_are_matched_by_series_index_and_by_path_string():
    assert get_labels({"a": ROWS, "b": ROWS}, pd.Series({"b": 2, "a": 1})) == [[1] * 4, [2] * 4]
    assert get_labels({Path("logs/a.csv"): ROWS}, {"logs/a.csv": 1}) == [[1] * 4]


def test_a_column_named_sec_is_a_time_column():
    [recording] = standardize_recordings(pd.DataFrame({"sec": np.r_[0:50, 90:140] / 10, "a": 1.0}))
    assert recording.columns == ("a",) and recording.gap_rows.tolist() == [50]


def test_class_named_minus_one_requires_text_labels():
    with pytest.raises(ValueError, match="Convert the labels to strings"):
        get_labels([ROWS, ROWS], [1, -1], class_names=[-1, 1])
    assert get_labels([ROWS, ROWS], ["1", "-1"], class_names=[-1, 1]) == [[1] * 4, [0] * 4]
    with pytest.warns(DataWarning, match="The class -1 means unlabelled"):
        make_windows([ROWS, ROWS], 2, [1, -1])
