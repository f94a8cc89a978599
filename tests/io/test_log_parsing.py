"""Headers, missing values, column matching and encodings of delimited logs."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest

from keras_tcn_layers import read_recordings
from keras_tcn_layers.io.csv_dialect import split_fields

NAN = np.nan
CAMPBELL_TOA5_LOG = """\
"TOA5","Station","CR1000","1234","CR1000.Std.32","CPU:met.CR1","5678","Table1"
"TIMESTAMP","RECORD","AirT"
"TS","RN","Deg C"
"","","Avg"
"2024-01-01 00:00:00",0,"NAN"
"2024-01-01 00:10:00",1,2.5
"""
EMPATICA_E4_LOG = "1600000000.000000, 1600000000.000000\n32.000000, 32.000000\n-1,65\n0,64\n2,63\n"


@pytest.fixture
def read_log(tmp_path):
    def read_content(content, columns=None, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_recordings(path, columns, **options)[path]

    return read_content


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\n1.5,1.5\n,\n,\n4.5,4.5\n,\n,\n", {"a": [1.5, NAN, NAN, 4.5], "b": [1.5, NAN, NAN, 4.5]}),
        ("a\tb\n\t\n1.5\t2\n\n\t\n3\t4\n", {"a": [NAN, 1.5, NAN, 3], "b": [NAN, 2, NAN, 4]}),
        ("a,b\nnan,nan\n1.5,2\nnan,nan\n", {"a": [NAN, 1.5, NAN], "b": [NAN, 2, NAN]}),
        ("nan,nan\n1.5,2\n3,4\n", {0: [NAN, 1.5, 3], 1: [NAN, 2, 4]}),
        ("Title,\n,\n1.5,2\n3,4\n", {0: [1.5, 3], 1: [2, 4]}),
        ("a,b\n1,NaN\n2,NaN\n3,0.5\n4,NaN\n", {"a": [1, 2, 3, 4], "b": [NAN, NAN, 0.5, NAN]}),
        ("a,b\n1,NaN\n2,NaN\n", {"a": [1, 2], "b": [NAN, NAN]}),
        ('a\n""\n1.5\n""\n', {"a": [NAN, 1.5, NAN]}),
        ("1.5,,2\n2.5,,3\n", {0: [1.5, 2.5], 1: [NAN, NAN], 2: [2, 3]}),
        (
            "label,a\nwalk,\nwalk,1.5\nrun,2\nrun,\n",
            {"label": ["walk"] * 2 + ["run"] * 2, "a": [NAN, 1.5, 2, NAN]},
        ),
        ("a,label\n1,none\n2,none\n", {"a": [1, 2], "label": ["none"] * 2}),
        ("33,Jog,-0.5,3.25;\n33,Jog,1.5,2;\n", {0: [33, 33], 1: ["Jog"] * 2, 2: [-0.5, 1.5], 3: [3.25, 2]}),
        ("a,b\n1,2;\n3,4;\n", {"a": [1, 3], "b": [2, 4]}),
        ("a;b\n1,5;\n2,5;\n", {"a": [1.5, 2.5], "b": [NAN, NAN]}),
        ("time,temp,rh\ns,degC,percent\n0,21.5,40\n", {"time": [0], "temp": [21.5], "rh": [40]}),
        ("depth,flow\nm,litres\n1.5,2\n", {"depth": [1.5], "flow": [2]}),
        ("time,a,b\nticks,raw,raw\n0,1.5,2\n", {"time": [0], "a": [1.5], "b": [2]}),
        ("Device,Logger\nax,ay\n1.5,2\n", {"ax": [1.5], "ay": [2]}),
        ("Device,Logger\nx (m/s),y (m/s)\n1.5,2\n", {"x (m/s)": [1.5], "y (m/s)": [2]}),
        (
            CAMPBELL_TOA5_LOG,
            {
                "TIMESTAMP": ["2024-01-01 00:00:00", "2024-01-01 00:10:00"],
                "RECORD": [0, 1],
                "AirT": [NAN, 2.5],
            },
        ),
        ('"a","b"\n"1",1.5,2\n"2",NA,4\n', {"a": [1.5, NAN], "b": [2, 4]}),
        ('"a" "b"\n"3" 1 2\n"7" 3 4\n', {"a": [1, 3], "b": [2, 4]}),
        ("a\tb\n1\t1.5\t2\n2\t3\t4\n", {"a": [1.5, 3], "b": [2, 4]}),
        ('a,note\n1.5,"x\ny"\n2.5,z\n', {"a": [1.5, 2.5], "note": ["x\ny", "z"]}),
        ('note,a\n"x\n3,4",1.5\nz,2.5\n', {"note": ["x\n3,4", "z"], "a": [1.5, 2.5]}),
        ('"a\n(g)",b\n1.5,2\n', {"a\n(g)": [1.5], "b": [2]}),
        (",0,1\n0,5,6\n1,7,8\n", {"0": [5, 7], "1": [6, 8]}),
        ("0\n0.5\n1\n", {0: [0, 0.5, 1]}),
        ("1600000000,1.5\n1600000001,2\n", {0: [1600000000, 1600000001], 1: [1.5, 2]}),
    ],
)
def test_log_is_parsed_to_expected_table(read_log, content, expected):
    pd.testing.assert_frame_equal(
        read_log(content), pd.DataFrame(expected), check_column_type=False, check_dtype=False
    )


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("Temp (°F),b\n70,1\n", ["Temp (°C)"], r"no column 'Temp \(°C\)'.*°F"),
        ("acc[0],b\n1,2\n", ["acc[0]", "acc[1]"], r"no column 'acc\[1\]'"),
        ("acc,b\n1,2\n", ["acc[0]", "acc[1]"], "both match column 'acc'"),
        ("ax,b\n1,2\n", ["ax", "AX"], "both match column 'ax'"),
        (EMPATICA_E4_LOG, None, "line 1 looks like a start time.*skip_rows"),
        ("1600000000.0\n4.0\n0.1\n0.2\n", ["eda"], "line 1 looks like a start time.*skip_rows"),
        ("2023-05-01 10:00:00\n4.0\n0.1\n0.2\n", None, "line 1 looks like a start time.*skip_rows"),
        ("left,right,rear\nraw,filtered,scaled\n1,2,3\n", None, "line 1 or line 2 can be the header"),
        ("0,1,2\n5,6,7\n8,9,10\n", None, "line 1 can be a header or a sample"),
        ("run,,\nwalk,1.5,2\n", None, "line 1 can be a title or a sample"),
        ("time,a\n1,2,5\n2,3,7\n", None, "decimal commas"),
        ("1.5,2,3,4\n5,6,7,8\n", [1, 9], "by index, from 0 to 3"),
        ("a,b\n1,2\n\0\0003,4\n5,6\n", None, "line 3 contains NUL bytes"),
    ],
)
def test_ambiguous_log_raises_error(read_log, content, columns, message):
    with pytest.raises(ValueError, match=message):
        read_log(content, columns)


def test_name_matches_header_with_additional_unit(read_log):
    frame = read_log("acc[1] (g),acc[0] (g),Temp [°C]\n1,2,3\n", ["acc[0]", "acc[1]", "temp (°C)"])
    assert frame.to_numpy().tolist() == [[2, 1, 3]]


def test_different_units_across_files_raise_error(tmp_path):
    for index, name in enumerate(["Temp", "Temp (°C)", "Temp (°F)"]):
        (tmp_path / f"{index}.csv").write_text(f"{name},b\n20,1\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"°F.*2\.csv.*°C.*1\.csv"):
        read_recordings(tmp_path, ["Temp"])


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("0.5,1.5,2.5,3.5\n1.0,4.5,5.5,6.5\n", [1, 2, 3], [[1.5, 2.5, 3.5], [4.5, 5.5, 6.5]]),
        ("1.5,2.5\n3.5,4.5\n", [1, 0], [[2.5, 1.5], [4.5, 3.5]]),
        (",1.5,,2.5\n,3.5,,4.5\n", [3, 1], [[2.5, 1.5], [4.5, 3.5]]),
        ("2020,2021\n5,6\n", [2021], [[6]]),
        ("0,1,2\n0.5,1.5,2.5\n", [2, 1], [[2.5, 1.5]]),
    ],
)
def test_integer_columns_select_by_index_or_numeric_name(read_log, content, columns, expected):
    assert read_log(content, columns).to_numpy().tolist() == expected


def test_skip_rows_ignores_metadata_and_preserves_line_numbers(read_log):
    assert read_log(EMPATICA_E4_LOG, skip_rows=2).to_numpy().tolist() == [[-1, 65], [0, 64], [2, 63]]
    assert read_log("0,1,2\n5,6,7\n", skip_rows=0).to_numpy().tolist() == [[0, 1, 2], [5, 6, 7]]
    assert len(read_log(EMPATICA_E4_LOG, skip_rows=0)) == 5
    with pytest.raises(ValueError, match="line 6 has 3 fields"):
        read_log(EMPATICA_E4_LOG + "1,2,3\n4,5\n", skip_rows=2)
    with pytest.raises(ValueError, match="line 6 contains 'ovf'"):
        read_log(EMPATICA_E4_LOG + "ovf,2\n4,5\n", skip_rows=2)


@pytest.mark.parametrize("skip_rows", [-1, 1.5, True, "2", 5])
def test_invalid_skip_rows_raises_error(read_log, skip_rows):
    with pytest.raises(ValueError, match="skip_rows"):
        read_log(EMPATICA_E4_LOG, skip_rows=skip_rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["°", "T (°C)", "m/s²", "µT", "Größe", "€", "±²³°µ"])
@pytest.mark.parametrize("row_count", [1, 1000])
def test_non_ascii_header_is_decoded(read_log, encoding, name, row_count):
    assert list(read_log((f"x {name},b\n" + "1.5,2\n" * row_count).encode(encoding))) == [f"x {name}", "b"]


@pytest.mark.parametrize(
    "noise", [b"\xf8\xa0", b"\x81\x8d\xff\x00", b"\xff\xfe\x80\x80", bytes(range(128, 256))]
)
def test_serial_boot_noise_does_not_change_the_table(read_log, noise):
    frame = read_log(noise + "\ntime,Temp (°C)\n0,1.5\n1,2.5\n".encode(), ["time", "Temp"])
    assert frame.to_dict("list") == {"time": [0, 1], "Temp": [1.5, 2.5]}


@pytest.mark.parametrize(
    ("name", "content", "description"),
    [
        ("a.parquet", b"PAR1\x15\x04\x15 1,2\n3,4\nPAR1", "Parquet"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n"), "gzip"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(64), r"workbook \(\.xls\)"),
        ("a.json", b"[\n1.5,\n2.5\n]", "JSON"),
        ("a.txt", b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "JSON"),
        ("a.xml", b"<?xml version='1.0'?>\n<a>1</a>", "XML"),
        ("a.bin", np.random.default_rng(0).bytes(5000), r"binary \.bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named(tmp_path, name, content, description):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}': it is .*{description}"):
        read_recordings(tmp_path / name)


def make_random_table(rng):
    """Return a table with missing values. The last row has values: the reader drops empty ones."""
    row_count = rng.integers(3, 40)
    column_count = rng.integers(1, 5)
    values = rng.normal(0, 10 ** rng.uniform(-1, 4), (row_count, column_count))
    values = values.round(rng.choice([0, 1, 2, 6]))
    values[rng.random(values.shape) < rng.choice([0, 0.1, 0.8])] = NAN
    values[rng.random(row_count) < rng.choice([0, 0.3])] = NAN
    values[-1] = np.arange(column_count) + 0.25
    table = pd.DataFrame(values, columns=["ax", "ay", "Temp (°C)", "rel hum"][:column_count])
    if rng.random() < 0.3:
        labels = rng.choice(["walk", "run, fast", 'say "a"', "up\nstairs"], row_count)
        table.insert(rng.choice([0, column_count]), "label", labels)
    if rng.random() < 0.3:
        table.insert(0, "timestamp", pd.date_range("2024-01-31", periods=row_count, freq="7h").astype(str))
    return table


def write_random_format(table, path, rng):
    """Write `table` with pandas or `csv`, and return whether the file has a header."""
    delimiter = str(rng.choice([",", ";", "\t", "|"]))
    missing_token = str(rng.choice(["", "", "NaN", "nan", "NA"]))
    quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
    has_header = rng.random() < 0.75
    if rng.random() < 0.5:
        table.to_csv(
            path,
            sep=delimiter,
            na_rep=missing_token,
            quoting=quoting,
            header=has_header,
            index=has_header and rng.random() < 0.3,
            decimal="," if delimiter == ";" and table.shape[1] > 1 and rng.random() < 0.5 else ".",
        )
        return has_header
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        if has_header:
            writer.writerow(table.columns)
        writer.writerows(
            [missing_token if pd.isna(value) else value for value in row] for row in table.to_numpy(object)
        )
    return has_header


def test_random_tables_round_trip_or_raise_error(tmp_path):
    path = tmp_path / "log.csv"
    table_count = 300
    error_count = 0
    for seed in range(table_count):
        rng = np.random.default_rng(seed)
        expected = make_random_table(rng)
        if not write_random_format(expected, path, rng):
            expected.columns = range(expected.shape[1])
        try:
            actual = read_recordings(path)[path]
        except ValueError as error:
            assert "log.csv" in str(error), f"seed {seed}"
            error_count += 1
            continue
        pd.testing.assert_frame_equal(
            actual, expected, check_dtype=False, check_column_type=False, rtol=1e-12, obj=f"seed {seed}"
        )
    assert error_count <= 0.02 * table_count


def test_timestamped_sample_without_numbers_has_the_same_result_in_the_first_row(read_log):
    def parse_log(error_index):
        rows = [f"2024-01-01 10:00:0{i}," + ("ERR,ERR" if i == error_index else f"{i},2") for i in range(9)]
        try:
            return len(read_log("time,a,b\n" + "\n".join(rows) + "\n"))
        except ValueError as error:
            return "ERR" in str(error)

    assert parse_log(0) == parse_log(4) != 8


@pytest.mark.parametrize("delimiter", ",;|\t")
def test_fields_equal_those_of_the_csv_module(delimiter):
    rng = np.random.default_rng(0)
    for _ in range(300):
        line = "".join(rng.choice(list(f'a1.  ,\t"{delimiter}'), rng.integers(9)))
        [expected] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        assert split_fields(line, delimiter) == [field.strip() for field in expected]
