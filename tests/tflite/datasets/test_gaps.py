"""Gaps, missing values and other sample rates in the data of an export."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile

from keras_tcn_layers import ExportError, read_recordings
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.tflite.datasets.labels import align_labels
from keras_tcn_layers.tflite.datasets.loader import DatasetLoader
from tests.support.data_specs import make_data_spec

WINDOW = 10
# Three runs of 30, 4 and 20 steps. The feature "a" equals the step.
STEPS = np.concatenate([np.arange(30), np.arange(100, 104), np.arange(200, 220)])
KEPT_STEPS = np.delete(STEPS, slice(30, 34))


def load_data(data, columns=("a",), **options):
    data_spec = make_data_spec(WINDOW, 1)
    return DatasetLoader(data_spec, "validation", columns, **options).load_data(data)


def get_labels(dataset):
    return align_labels(dataset.labels, dataset.recordings, [SimpleNamespace(name="y")], None)[0]


@pytest.fixture
def path(tmp_path):
    pd.DataFrame({"time": STEPS, "a": STEPS}).to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


def test_log_is_split_at_gaps_in_every_form(path):
    for data in (
        path,
        pd.read_csv(path),
        read_recordings(path, ["a"]),
        read_recordings(path, ["a"], sample_rate=1),
        read_recordings(path, ["a"], max_gap_seconds=5),
    ):
        with pytest.warns(DataWarning, match="1 pieces shorter than the model's window of 10"):
            recordings = load_data(data).recordings
        assert recordings.lengths.tolist() == [30, 20]
        np.testing.assert_array_equal(recordings.get_rows(0)[:, 0], KEPT_STEPS)
    assert load_data(read_recordings(path, max_gap_seconds=100)).recordings.lengths.tolist() == [54]


@pytest.mark.filterwarnings("ignore:.*gaps in time")
def test_labels_of_a_file_follow_its_pieces(path):
    window_ends = [*range(9, 30), *range(209, 220)]
    for labels, unit, expected in [
        (STEPS, "step", KEPT_STEPS),
        (STEPS[WINDOW - 1 :], "window", window_ends),
        (np.array(window_ends), "window", window_ends),
        ([7], "recording", [7, 7]),
    ]:
        actual = get_labels(load_data(([path], labels)))
        assert actual.unit == unit and actual.values.tolist() == list(expected)
    with pytest.raises(ExportError, match=r"per step \(54\)"):
        get_labels(load_data(([path], STEPS[:-1])))
    assert load_data(path).recordings.describe_location(0, 30, 0) == f"line 36 of '{path}', column 'a'"


def test_log_without_a_complete_window_raises_error():
    frame = pd.DataFrame({"time": np.arange(45) + np.arange(45) // 9 * 100, "a": 1.5})
    with pytest.raises(ExportError, match=r"4 gaps in time.*max_gap_seconds"):
        load_data(frame)


def test_missing_rows_are_skipped_only_on_request():
    frame = pd.DataFrame({"a": np.where(np.arange(40) == 15, np.nan, 1.5)})
    with pytest.raises(ExportError, match="empty or NaN"):
        load_data(frame)
    for data in (frame, frame.to_numpy()):
        with pytest.warns(DataWarning, match="1 steps with NaN"):
            assert load_data(data, skip_missing_rows=True).recordings.lengths.tolist() == [15, 24]


def test_audio_and_its_labels_are_resampled_to_the_model_rate(tmp_path):
    paths = [tmp_path / f"{rate}.wav" for rate in (44100, 4000)]
    times = [np.arange(rate) / rate for rate in (44100, 4000)]
    for path, seconds in zip(paths, times, strict=True):
        soundfile.write(path, 0.5 * np.sin(2 * np.pi * 440 * seconds), len(seconds))
    dataset = load_data((paths, times), None, sample_rate=8000)
    expected_times = np.tile(np.arange(8000) / 8000, (2, 1))
    samples = dataset.recordings.get_rows(0).reshape(2, 8000)
    np.testing.assert_allclose(
        samples[:, 300:-300], 0.5 * np.sin(2 * np.pi * 440 * expected_times[:, 300:-300]), atol=1e-3
    )
    np.testing.assert_allclose(get_labels(dataset).values, expected_times.ravel(), atol=1 / 4000)
    with pytest.raises(ExportError, match=r"4000\.wav' is sampled at 4000 Hz"):
        load_data(paths, None)
