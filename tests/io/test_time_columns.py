"""Chronological order and sample rate of a recording's time column."""

import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import read_recordings
from keras_tcn_layers.io.table import Table

STEPS = np.arange(2000)
TIMES = pd.Timestamp("2024-01-05 23:59:50") + pd.to_timedelta(10 * STEPS, "ms")


@pytest.mark.parametrize(("start", "interval"), [("2024-01-05 11:50", "1min"), ("2023-12-20", "25h")])
@pytest.mark.parametrize(
    "formats",
    [
        {"time": "%m/%d/%Y %I:%M:%S %p"},
        {"when": "%m/%d/%y %H:%M"},
        {"Zeit": "%d.%m.%Y %H:%M:%S"},
        {"stamp": "%Y/%m/%d %H:%M:%S.%f"},
        {"date": "%m/%d/%y", "time": "%H:%M:%S"},
        {"Datum": "%d.%m.%Y", "Uhrzeit": "%H:%M"},
        {"Date": "%Y-%m-%d", "Time": "%I:%M:%S %p"},
        {"date": "%Y%m%d", "time": "%H%M"},
        {"created_at": "%Y-%m-%d %H:%M:%S UTC"},
        {"created_at": "%Y-%m-%dT%H:%M:%S+01:00"},
        {"logged": "%d-%b-%Y %H:%M"},
        {"logged": "%a %b %d %H:%M:%S %Y"},
    ],
    ids=str,
)
def test_newest_first_log_raises_error(tmp_path, formats, start, interval):
    path = tmp_path / "log.csv"
    times = pd.date_range(start, periods=90, freq=interval)
    time_columns = {name: times.strftime(time_format) for name, time_format in formats.items()}
    table = pd.DataFrame({"a": STEPS[:90] + 0.5} | time_columns)
    table.to_csv(path, index=False)
    np.testing.assert_array_equal(read_recordings(path, ["a"])[path]["a"], table["a"])
    table[::-1].to_csv(path, index=False)
    with pytest.raises(ValueError, match="at line 3 goes back in time"):
        read_recordings(path, ["a"])


@pytest.mark.parametrize(
    "columns",
    [
        {"time": ["11:59:59 AM", "12:00:00 PM", "12:59:59 PM", "1:00:00 PM"]},
        {"date": ["2024-10-27"] * 4, "time": ["02:40", "02:50", "02:00", "02:10"]},
        {"date": ["24/01/30", "24/01/31", "24/02/01", "24/02/02"]},
        {"time": [0, 1, 2, 3], "due": ["2024-04-01", "2024-03-01", "2024-02-01", "2024-01-01"]},
        {"a": [1, 2, 3, 4], "time_to_failure": [3, 2, 1, 0], "left": ["0:03", "0:02", "0:01", "0:00"]},
    ],
)
def test_chronological_log_is_accepted(tmp_path, columns):
    path = tmp_path / "log.csv"
    table = pd.DataFrame(columns).assign(value=1.5)
    table.to_csv(path, index=False)
    pd.testing.assert_frame_equal(read_recordings(path)[path], table)


@pytest.mark.parametrize(
    "frame",
    [pd.DataFrame({"a": STEPS}, TIMES), pd.DataFrame({"a": STEPS, "created_at": 1.7e9 + STEPS})],
)
def test_newest_first_dataframe_raises_error(frame):
    Table("the DataFrame", frame).check_order()
    with pytest.raises(ValueError, match="goes back in time"):
        Table("the DataFrame", frame[::-1]).check_order()


@pytest.mark.parametrize(
    "columns",
    [
        {"time": STEPS / 100},
        {"t": STEPS * 10},
        {"timestamp": 1.7e15 + STEPS * 10_000},
        {"timestamp": STEPS * 10**7},
        {"Time (s)": STEPS / 100 + 60 * (STEPS // 700)},
        {"millis": STEPS * 10 + np.random.default_rng(0).integers(0, 4, len(STEPS))},
        {"time_us": STEPS * 10_000},
        {"timeMs": STEPS // 5 * 50},
        {"timestamp": TIMES},
        {"date": TIMES.strftime("%d/%m/%Y"), "time": TIMES.strftime("%H:%M:%S.%f")},
    ],
    ids=lambda columns: ",".join(columns),
)
def test_sample_rate_must_match_100_hz_time_column(columns):
    table = Table("'log.csv'", pd.DataFrame(columns).assign(a=1.5))
    for sample_rate in (None, 100, 104):
        table.check_sample_rate(sample_rate)
    for sample_rate in (50, 200):
        with pytest.raises(
            ValueError, match=rf"'log.csv'.* (100|99\.\d+|100\.\d) Hz.*sample_rate={sample_rate}"
        ):
            table.check_sample_rate(sample_rate)


def test_sample_rate_is_estimated_from_timestamps_with_one_second_resolution():
    table = Table("'log.csv'", pd.DataFrame({"time": TIMES.strftime("%Y-%m-%d %H:%M:%S")}))
    table.check_sample_rate(100)
    with pytest.raises(ValueError, match="sample_rate=25"):
        table.check_sample_rate(25)


def test_row_index_matches_any_sample_rate_only_without_unit():
    Table("'log.csv'", pd.DataFrame({"time": STEPS})).check_sample_rate(50)
    with pytest.raises(ValueError, match="1000 Hz"):
        Table("'log.csv'", pd.DataFrame({"time (ms)": STEPS})).check_sample_rate(50)
