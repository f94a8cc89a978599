"""Detection of gaps in time, and splitting of recordings at them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import read_recordings
from keras_tcn_layers.io.gaps import find_gap_rows, get_time_column_names

# 400 steps with one dropped sample, and gaps before rows 99 and 249.
STEPS = np.concatenate([np.arange(50), np.arange(51, 100), np.arange(700, 850), np.arange(3000, 3151)])
GAP_ROWS = [99, 249]
SECONDS = pd.Timestamp("2024-01-31 23:59:30") + pd.to_timedelta(STEPS, "s")
HOURS = pd.Timestamp("2011-01-01") + pd.to_timedelta(STEPS, "h")
MINUTES = pd.Timestamp("2024-01-31 23:00") + pd.to_timedelta(STEPS, "min")


def write_log(directory, columns, name="log.csv"):
    pd.DataFrame(columns).to_csv(directory / name, index=False)
    return directory / name


@pytest.mark.parametrize(
    ("columns", "interval"),
    [
        ({"time": STEPS / 100}, 0.01),
        ({"time": STEPS * 60}, 60),
        ({"timestamp": 1_700_000_000 + STEPS * 3600}, 3600),
        ({"millis": STEPS * 20}, 0.02),
        ({"time (days)": 45365 + STEPS / 1440}, 60),
        ({"time_ns": 17 * 10**17 + STEPS * 10**7}, 0.01),
        ({"timestamp": SECONDS}, 1),
        ({"time": SECONDS.strftime("%H:%M:%S")}, 1),
        ({"date": SECONDS.strftime("%d/%m/%Y"), "time": SECONDS.strftime("%I:%M:%S %p")}, 1),
        ({"date": MINUTES.strftime("%Y%m%d"), "time": MINUTES.strftime("%H%M")}, 60),
        ({"day": HOURS.strftime("%m/%d/%y"), "hr": HOURS.hour}, 3600),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
def test_time_formats_give_the_same_gaps_and_rows(tmp_path, columns, interval):
    path = write_log(tmp_path, {**columns, "a": STEPS + 0.5})
    for names in (None, ["a"]):
        assert find_gap_rows(read_recordings(path, names)[path]).tolist() == GAP_ROWS
        pieces = read_recordings(path, names, max_gap_seconds=2 * interval)
        assert [piece.index[0] for piece in pieces.values()] == [0, *GAP_ROWS]
        np.testing.assert_array_equal(pd.concat(pieces.values())["a"], STEPS + 0.5)
        # The value of "a" is its step, so it shows where each resampled row is in time.
        frame = read_recordings(path, names, sample_rate=1 / interval)[path].dropna()
        np.testing.assert_array_equal(frame.index, np.insert(STEPS, 50, 50))
        np.testing.assert_allclose(frame["a"], frame.index + 0.5, atol=1e-3)
        assert find_gap_rows(frame).tolist() == [100, 250]


def test_piece_key_is_a_distinct_path_of_its_file(tmp_path):
    path = write_log(tmp_path, {"time": STEPS, "a": 1.5}, "walk.csv")
    whole_path = write_log(tmp_path, {"time": STEPS[:50], "a": 1.5}, "whole.csv")
    recordings = read_recordings(tmp_path, max_gap_seconds=10)
    *keys, whole_key = recordings
    assert whole_key == whole_path and path not in recordings and path != keys[0] != keys[1]
    for index, key in enumerate(keys):
        assert (Path(key), key.stem, key.parent, key.piece_index) == (path, "walk", tmp_path, index)
        assert key.with_suffix(".txt") == tmp_path / "walk.txt" and key.read_text() == path.read_text()
        assert json.loads(json.dumps(recordings[key].attrs))["path"] == str(path)
    assert list(pickle.loads(pickle.dumps(recordings))) == list(recordings)


def test_gap_below_max_gap_seconds_is_accepted(tmp_path):
    path = write_log(tmp_path, {"time": STEPS, "a": 1.5})
    for names in (None, ["a"]):
        pieces = read_recordings(path, names, max_gap_seconds=601).values()
        assert [(len(piece), len(find_gap_rows(piece))) for piece in pieces] == [(249, 0), (151, 0)]


def test_gaps_survive_slicing_and_column_selection(tmp_path):
    path = write_log(tmp_path, {"time": STEPS, "a": 1.5})
    frame = read_recordings(path)[path]
    assert get_time_column_names(frame) == ["time"]
    assert find_gap_rows(frame[["a"]][90:]).tolist() == [9, 159]
    assert find_gap_rows(frame[["a"]][99:249]).tolist() == []
    assert find_gap_rows(frame[["a"]][::10]).tolist() == [10, 25]


def test_index_shows_gaps_unless_it_is_shuffled():
    frame = pd.DataFrame({"a": np.zeros(400)})
    for index in (
        *(STEPS, STEPS / 100, pd.Index(STEPS, name="millis"), pd.to_timedelta(STEPS, "ms")),
        *(SECONDS, SECONDS.tz_localize("Europe/Paris"), SECONDS.astype(str), HOURS.to_period("h")),
    ):
        assert find_gap_rows(frame.set_axis(index)).tolist() == GAP_ROWS
    assert find_gap_rows(pd.concat([frame, frame])).tolist() == [400]
    assert find_gap_rows(frame.sample(frac=1, random_state=0)).tolist() == []
    assert find_gap_rows(frame[:0]).tolist() == []


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2024-01-01", periods=100),
        pd.date_range("2020-01-01", periods=30, freq="MS").strftime("%m/%d/%Y"),
        pd.date_range("2024-10-27", periods=30, freq="10min", tz="Europe/Paris").tz_localize(None),
        np.arange(37, 1000) // 100,
        np.arange(1000) // 10 * 0.1 + np.arange(1000) % 10 * 1e-4,
        np.where(np.arange(100) % 7, np.arange(100), np.nan),
    ],
    ids=["weekends", "months", "daylight_saving", "coarse_clock", "bursts", "missing_times"],
)
def test_regular_log_has_no_gaps(times):
    assert find_gap_rows(pd.DataFrame({"time": times, "a": 1.5})).tolist() == []


def test_gap_is_detected_with_timestamps_of_one_second_resolution(tmp_path):
    steps = np.concatenate([np.arange(37, 500), np.arange(620, 1000)])
    path = write_log(tmp_path, {"time": steps // 100, "a": steps + 0.5})
    pieces = read_recordings(path, max_gap_seconds=0.5, sample_rate=100).values()
    np.testing.assert_allclose(pd.concat(pieces)["a"], steps + 0.5)
    assert len(pieces) == 2


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"time": STEPS * 20}, {"max_gap_seconds": 1}, r"'time' has no unit.* 20\b.*'time \(ms\)'"),
        ({"time": STEPS * 10}, {"sample_rate": 1}, "no unit"),
        ({"time": STEPS}, {"sample_rate": 50}, "no unit"),
        ({"time": 17 * 10**11 + STEPS * 20}, {"max_gap_seconds": 60}, "no unit"),
        ({"time": 45365 + STEPS / 1440}, {"max_gap_seconds": 600}, r"no unit.*\(days\)"),
        ({"time (s)": STEPS}, {"max_gap_seconds": 0.5}, "at least the median interval"),
        ({"time (s)": STEPS}, {"sample_rate": 1e6}, "exceeds the limit"),
        ({"b": STEPS}, {"sample_rate": 50}, "`sample_rate` requires a time column"),
        ({"b": STEPS}, {"max_gap_seconds": 1}, "`max_gap_seconds` requires a time column"),
        ({"time": STEPS}, {"max_gap_seconds": 0}, "`max_gap_seconds` must be a number"),
    ],
)
def test_implausible_time_column_raises_error(tmp_path, columns, options, message):
    with pytest.raises(ValueError, match=message):
        read_recordings(write_log(tmp_path, {**columns, "a": 1.5}), **options)


@pytest.mark.parametrize("has_header", [True, False])
def test_requested_name_supplies_the_time_unit(tmp_path, has_header):
    pd.DataFrame({"time": STEPS * 20, "a": 1.5}).to_csv(tmp_path / "log.csv", index=False, header=has_header)
    pieces = read_recordings(tmp_path, ["time (ms)", "a"], sample_rate=50, max_gap_seconds=1).values()
    assert pd.concat(pieces)["time (ms)"].tolist() == (20 * np.insert(STEPS, 50, 50)).tolist()
