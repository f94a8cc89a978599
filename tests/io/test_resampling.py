"""Resampling of logs by their time column."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal

from keras_tcn_layers import read_recordings
from keras_tcn_layers.errors import DataWarning

TIMES = np.arange(2000) / 100


@pytest.fixture
def resample(tmp_path):
    """A function that writes columns to a log, and returns its resampled pieces as one DataFrame."""

    def resample_columns(columns, sample_rate, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
        return pd.concat(read_recordings(tmp_path, sample_rate=sample_rate, **options).values())

    return resample_columns


def make_tone(times, frequency):
    return np.sin(2 * np.pi * frequency * np.asarray(times) + 1)


@pytest.mark.parametrize("sample_rate", [10, 25, 30, 64])
def test_downsampling_preserves_low_and_removes_high_frequencies(resample, sample_rate):
    low, high = make_tone(TIMES, 0.1 * sample_rate), make_tone(TIMES, 0.7 * sample_rate)
    frame = resample({"time": TIMES, "low": 1e5 + low, "high": high, "ramp": 3 * TIMES}, sample_rate)
    times = np.arange(20 * sample_rate) / sample_rate
    np.testing.assert_allclose(frame["time"], times)
    errors = np.abs(frame["low"] - 1e5 - make_tone(times, 0.1 * sample_rate))
    assert errors[20:-20].max() < 5e-3 and errors.max() < 0.1
    assert frame["high"][20:-20].abs().max() < 0.02
    np.testing.assert_allclose(frame["ramp"], 3 * times, atol=5e-3)
    assert frame.attrs["sample_rate"] == sample_rate


def test_downsampling_matches_scipy(resample):
    noise = np.random.default_rng(0).normal(size=len(TIMES))
    signal = scipy.signal.sosfiltfilt(scipy.signal.butter(8, 8, fs=100, output="sos"), noise)
    actual = resample({"time": TIMES, "a": signal + make_tone(TIMES, 37)}, 30)["a"]
    expected = scipy.signal.resample_poly(signal, 3, 10)
    np.testing.assert_allclose(actual[30:-30], expected[30:-30], atol=0.01)


def test_upsampling_of_irregular_rows_matches_pandas(resample):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-05") + pd.to_timedelta(np.cumsum(rng.integers(60, 140, 200)), "ms")
    series = pd.Series(rng.normal(size=200), times)
    frame = resample({"timestamp": times, "a": series}, 20)
    grid = pd.date_range(times[0], times[-1], freq="50ms")
    assert frame["timestamp"].tolist() == grid.tolist()
    np.testing.assert_allclose(
        frame["a"], series.reindex(times.union(grid)).interpolate("time")[grid], atol=1e-4
    )


def test_resampling_to_the_same_rate_changes_nothing(resample):
    frame = pd.DataFrame({"time": TIMES, "a": make_tone(TIMES, 49), "label": 3, "note": "ok"})
    frame.loc[7, "a"] = np.nan
    pd.testing.assert_frame_equal(resample(frame, 100), frame)


@pytest.mark.parametrize("sample_rate", [30, 250])
def test_labels_come_from_the_nearest_row(resample, sample_rate):
    steps = np.arange(len(TIMES))
    labels = pd.DataFrame(
        {"y": steps // 70 % 2 * 5, "name": np.array(["sit", "run"])[steps // 90 % 2]}, TIMES
    )
    counts = np.rint(1000 * make_tone(TIMES, 3)).astype(int)
    frame = resample(labels.reset_index(names="time").assign(counts=counts), sample_rate)
    expected = labels.reindex(frame["time"], method="nearest").reset_index(drop=True)
    pd.testing.assert_frame_equal(frame[["y", "name"]], expected)
    # Integer sensor readings are a signal.
    np.testing.assert_allclose(frame["counts"][20:-20], 1000 * make_tone(frame["time"], 3)[20:-20], atol=8)


@pytest.mark.parametrize("sample_rate", [20, 100, 200])
@pytest.mark.parametrize("max_gap_seconds", [None, 1])
def test_values_do_not_leak_across_a_gap(resample, sample_rate, max_gap_seconds):
    times = np.concatenate([TIMES, 30.01 + TIMES])
    signal = np.where(times < 25, 0.0, 100) + make_tone(times, 1)
    frame = resample({"time": times, "a": signal}, sample_rate, max_gap_seconds=max_gap_seconds)
    np.testing.assert_allclose(frame["time"], frame.index / sample_rate)
    is_in_gap = frame["time"].between(19.991, 30.009)
    assert is_in_gap.any() == (max_gap_seconds is None) and frame["a"].isna().equals(is_in_gap)
    frame = frame.dropna()
    expected = np.where(frame["time"] < 25, 0, 100) + make_tone(frame["time"], 1)
    np.testing.assert_allclose(frame["a"], expected, atol=0.02)


@pytest.mark.parametrize(
    ("sample_rate", "expected_rows"),
    [(20, [20, *range(200, 221)]), (200, [201, 202, 203, *range(1999, 2200)])],
)
def test_missing_values_remain_missing_in_their_column_only(resample, sample_rate, expected_rows):
    frame = pd.DataFrame({"time": TIMES, "a": make_tone(TIMES, 1), "b": make_tone(TIMES, 1)})
    frame.loc[[101, *range(1000, 1100)], "a"] = np.nan
    frame = resample(frame, sample_rate)
    assert np.flatnonzero(frame["a"].isna()).tolist() == expected_rows and frame["b"].notna().all()
    np.testing.assert_allclose(frame.dropna()["a"], frame.dropna()["b"], atol=0.02)


def test_filter_overshoot_stays_within_the_input_range(resample):
    signal = np.where(TIMES % 2 < 1, 0, 7.5)
    assert resample({"time": TIMES, "a": signal}, 10)["a"].between(0, 7.5).all()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": TIMES, "fault": (TIMES == 1.03).astype(int)}, "1 of 3 runs.*'fault'"),
        ({"time": [*TIMES, 25.01, 25.02], "a": 1.5}, "1 of 2 pieces"),
        ({"time": TIMES, "b": 1.5, "a": np.where(np.arange(2000) % 2, TIMES, np.nan)}, "'a' is NaN"),
    ],
)
def test_data_between_output_rows_emits_warning(resample, columns, message):
    with pytest.warns(DataWarning, match=message) as records:
        resample(columns, 10)
    assert records[0].filename == __file__
