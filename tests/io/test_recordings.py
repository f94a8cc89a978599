"""Reading of logs in common formats, and expansion of files, directories and globs."""

import os

import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import read_recordings
from keras_tcn_layers.io import recordings

VALUES = np.round(np.random.default_rng(0).normal(0, 5, (12, 2)), 2)
ROWS = [f"{10 * i},{b:.2f},{a:.2f},walk" for i, (a, b) in enumerate(VALUES)]
HEADER = "time,b,a,label\n"
BODY = "".join(f"{row}\n" for row in ROWS)
STANDARD_LOG = HEADER + BODY
HEADERLESS_LOG = "".join(f"{a:.2f},{b:.2f}\n" for a, b in VALUES)
DECIMAL_COMMA_LOG = STANDARD_LOG.replace(",", ";").replace(".", ",")
MONITOR_TIMESTAMP = "12:00:00.000 -> "


def read_log(tmp_path, text, columns=("a", "b")):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    [frame] = read_recordings(tmp_path / "t.csv", columns).values()
    return frame


def map_lines(text, transform):
    return "".join(f"{transform(line)}\n" for line in text.splitlines())


LOGS_BY_FORMAT = {
    "standard": STANDARD_LOG,
    "semicolons": STANDARD_LOG.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_LOG,
    "quoted decimal commas": map_lines(DECIMAL_COMMA_LOG, lambda line: '"' + line.replace(";", '","') + '"'),
    "tabs": STANDARD_LOG.replace(",", "\t"),
    "spaces": STANDARD_LOG.replace(",", "   "),
    "padded": STANDARD_LOG.replace(",", ", "),
    "CRLF": STANDARD_LOG.replace("\n", "\r\n"),
    "carriage returns": STANDARD_LOG.replace("\n", "\r"),
    "trailing commas": STANDARD_LOG.replace("\n", ",\n"),
    "trailing commas below the header": HEADER + BODY.replace("\n", ",\n"),
    "blank rows": STANDARD_LOG.replace("\n50,", "\n\n50,") + ",,,\n\n",
    "quoted text": STANDARD_LOG.replace("walk", '"walk, slowly"'),
    "byte order mark": "\ufeff" + STANDARD_LOG,
    "utf-16": STANDARD_LOG.encode("utf-16"),
    "cp1252": STANDARD_LOG.replace(",a,", ",a (°C),").encode("cp1252"),
    "title": "Sensor log\n\n" + STANDARD_LOG,
    "padded title": "Sensor log,,,\nRate,50,,\n" + STANDARD_LOG,
    "comments": "# by logger 2, at 50 Hz\n" + STANDARD_LOG.replace("\n50,", "\n# restarted, 2\n50,"),
    "sep line": "sep=;\n" + DECIMAL_COMMA_LOG,
    "units row": HEADER + "ms,m/s²,m/s²,\n" + BODY,
    "uppercase header": HEADER.upper() + BODY,
    "no header": HEADERLESS_LOG,
    "NumPy header": "# a,b\n" + HEADERLESS_LOG,
    "truncated last line": STANDARD_LOG + "120,1.",
    "truncated last number": "a,b\n" + HEADERLESS_LOG + "1.25,3.1",
    "trailing NUL bytes": STANDARD_LOG + "\0" * 512,
    "no final newline": STANDARD_LOG.rstrip(),
    "banner": "IMU ready!\nSample rate = 119.00 Hz\n" + STANDARD_LOG + "Done\n",
    "serial monitor": map_lines("Started\n" + STANDARD_LOG, lambda line: MONITOR_TIMESTAMP + line),
    "serial plotter": "Ready\n" + "".join(f"a:{a:.2f},b:{b:.2f}\n" for a, b in VALUES),
    "serial plotter with timestamps": "".join(
        f"{MONITOR_TIMESTAMP}b: {b:.2f} a: {a:.2f}\n" for a, b in VALUES
    ),
    "summary row": STANDARD_LOG + "Average,0.5,0.25,\n",
    "pandas index": pd.DataFrame(VALUES, columns=["a", "b"]).to_csv(),
    "Unicode minus signs": STANDARD_LOG.replace("-", "\u2212"),
}


@pytest.mark.parametrize("name", LOGS_BY_FORMAT)
def test_all_formats_parse_to_the_same_values(tmp_path, name):
    frame = read_log(tmp_path, LOGS_BY_FORMAT[name])
    assert list(frame) == ["a", "b"]
    np.testing.assert_array_equal(frame, VALUES)


@pytest.mark.parametrize("name", sorted(LOGS_BY_FORMAT.keys() - {"no header"}))
def test_header_is_detected_without_requested_columns(tmp_path, name):
    frame = read_log(tmp_path, LOGS_BY_FORMAT[name], None).rename(columns=lambda column: column[:1].lower())
    np.testing.assert_array_equal(frame[["a", "b"]], VALUES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n1.5\n20.25\n3\n\n", [1.5, 20.25, 3]),
        ("a\n1,5\n20,25\n3,0\n", [1.5, 20.25, 3]),
        ("a,b\nTrue,1\nFALSE,2\ntrue,3\n", [1, 0, 1]),
        ("a;b\n1.013,5;1\n998,5;2\n", [1013.5, 998.5]),
        ("a;b\n1.013;1,5\n998;2,25\n", [1013, 998]),
        ('a,b\n"1,013.5",1\n998.5,2\n', [1013.5, 998.5]),
        ("a,b\n1,1\n,2\nNaN,3\n4,4\n", [1, np.nan, np.nan, 4]),
        ("a\n1\n2\n\n3\n", [1, 2, np.nan, 3]),
        ("a\n3\n-4\n2\n1\n", [3, -4, 2, 1]),
        ("a,b\n1,2\n3,\n5,6\n", [1, 3, 5]),
        ("time,a\n23:59:59,1\n00:00:00,2\n", [1, 2]),
        ("date,a\n31/01/2024,1\n01/02/2024,2\n", [1, 2]),
    ],
)
def test_number_formats_and_missing_values_are_parsed(tmp_path, text, expected):
    np.testing.assert_array_equal(read_log(tmp_path, text, ["a"])["a"], expected)


def test_text_column_is_not_converted(tmp_path):
    frame = read_log(tmp_path, DECIMAL_COMMA_LOG, None)
    assert (list(frame), set(frame["label"])) == (["time", "b", "a", "label"], {"walk"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STANDARD_LOG.replace(",a,", ",c,"), r"no column 'a'.*\['time', 'b', 'c', 'label'\]"),
        (STANDARD_LOG.replace("label", "a"), "2 columns named 'a'"),
        (STANDARD_LOG.replace("\n50,", "\n"), "line 7 has 3 fields"),
        (STANDARD_LOG.replace("\n0,", "\n"), "line 2 has 3 fields"),
        (STANDARD_LOG.replace(f"{VALUES[5, 0]:.2f}", "ovf"), "'a' at line 7 contains 'ovf'"),
        (STANDARD_LOG + STANDARD_LOG, "line 14 repeats the header"),
        (STANDARD_LOG + BODY, "'time' at line 14 goes back in time"),
        (HEADER + "\n".join(reversed(ROWS)), "line 3 goes back in time"),
        ("date,a,b\n2024-01-02,1,2\n2024-01-01,3,4\n", "line 3 goes back in time"),
        ("a;b\n998;1\n1.013;2\n", "line 3 contains '1.013'"),
        ("a,b\n" + HEADERLESS_LOG.replace(".", ","), "line 2 has 4 fields.*decimal commas"),
        ("a,b,,\n" + HEADERLESS_LOG.replace(".", ","), "line 2 has a number in a column with no name"),
        ("a,b\n" + HEADERLESS_LOG + "{:.2f},{:.2f}\n".format(*VALUES.sum(0)), "line 14 is a row of totals"),
        ("a:1,b:2\n" * 5 + "a:1\n" + "a:1,b:2\n", "line 6 does not have the keys"),
        ("a,b\n1,2\n3\n4,5\n", "line 3 has 1 fields"),
        ("a 0.1 b 0.2\n" * 3, "no header"),
        (BODY, "no header, and its 4 columns"),
        (HEADER, "no numbers"),
        ("", "is empty"),
        (b"PK\x03\x04\x14\x00", "workbook"),
    ],
)
def test_invalid_log_raises_error_that_names_the_file_and_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message) as error_info:
        read_log(tmp_path, text)
    assert "t.csv" in str(error_info.value)


@pytest.fixture
def log_directory(tmp_path):
    for name in ("run10.csv", "run2.CSV", "inner/run1.txt", "README.txt", "._run2.csv", "notes.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("B,A\n2,1\n" if "10" in name else "a,b\n1,2\n")
    return tmp_path


def test_directory_glob_and_list_expand_to_ordered_unique_files(log_directory):
    def read_file_names(source):
        return [path.name for path in read_recordings(source)]

    assert (
        read_file_names(log_directory)
        == read_file_names(str(log_directory))
        == ["run1.txt", "run2.CSV", "run10.csv"]
    )
    assert read_file_names(log_directory / "**/run1*") == ["run1.txt", "run10.csv"]
    assert read_file_names([log_directory / "run10.csv", log_directory]) == [
        "run10.csv",
        "run1.txt",
        "run2.CSV",
    ]
    for frame in read_recordings(log_directory).values():
        assert frame.to_dict("list") == {"a": [1], "b": [2]}


def test_source_without_logs_raises_error(log_directory):
    (log_directory / "empty").mkdir()
    for source, message in [
        (log_directory / "empty", "contains no audio files and no .csv"),
        (log_directory / "*.tsv", "no such file"),
        ([], "a file, a directory"),
        (3, "a file, a directory"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_recordings(source)


def test_size_limit_is_checked_before_any_file_is_read(log_directory, monkeypatch):
    os.truncate(log_directory / "run10.csv", 2**29 + 1)
    monkeypatch.setattr(recordings, "read_log", None)
    with pytest.raises(ValueError, match="exceeds the limit"):
        read_recordings(log_directory)
