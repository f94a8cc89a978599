"""The Python, C and Java hosts report the oracle's events and active classes for every trigger setting."""

import ctypes
import json
import subprocess

import keras
import numpy as np
import pytest

from export.to_tflite import parse_options
from keras_tcn_layers import TFLiteModel, Trigger
from keras_tcn_layers.tflite.extensions.trigger.extension import build_trigger_entry, format_trigger
from keras_tcn_layers.tflite.spec.metadata import get_format_version
from tests.support.export import needs_micro
from tests.support.firmware import OK, Board, export_firmware
from tests.support.java import run_java_program
from tests.support.paths import FORMATS_DIRECTORY, TEMPLATES_DIRECTORY
from tests.support.toolchains import require_tools
from tests.support.triggers import make_random_case, simulate_trigger

ROWS_PER_CALL = 4
WARMUP = 4
ANY_CLASS = -2


def make_metadata(trigger, row_shape=(3,)):
    outputs = [{"shape": [1, ROWS_PER_CALL, *row_shape]}]
    return {"trigger": build_trigger_entry(trigger), "warmup": WARMUP, "span": 1, "outputs": outputs}


def make_host_case(seed):
    """Return metadata, each call's scores, and each call's expected `[events, active classes]`."""
    trigger, scores = make_random_case(seed)
    results = [(-1, [])] * WARMUP + simulate_trigger(scores[WARMUP:], trigger)
    calls = [results[start : start + ROWS_PER_CALL] for start in range(0, len(scores), ROWS_PER_CALL)]
    expected = [[[event for event, _ in rows if event >= 0], rows[-1][1]] for rows in calls]
    row_shape = () if scores.shape[1] == 1 and seed % 2 else scores.shape[1:]
    return make_metadata(trigger, row_shape), scores.reshape(len(calls), -1), expected


def build_c_triggers(directory, metadata_by_case):
    """Return a shared library that defines `case_<index>_trigger` for each entry of `metadata_by_case`."""
    require_tools("gcc")
    for index, metadata in enumerate(metadata_by_case):
        source = f'#include "tcn_host_trigger.h"\n{format_trigger(f"case_{index}", metadata)}\n'
        (directory / f"case_{index}.c").write_text(source)
    sources = [*directory.glob("*.c"), TEMPLATES_DIRECTORY / "c/tcn_host_trigger.c"]
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    library_path = directory / "triggers.so"
    subprocess.run(["gcc", *flags, "-I", TEMPLATES_DIRECTORY / "c", *sources, "-o", library_path], check=True)
    return ctypes.CDLL(library_path)


@pytest.mark.slow
def test_c_trigger_matches_oracle(tmp_path):
    cases = [make_host_case(seed) for seed in range(40)]
    library = build_c_triggers(tmp_path, [metadata for metadata, _, _ in cases])
    for index, (metadata, calls, expected) in enumerate(cases):
        trigger = ctypes.byref(ctypes.c_char.in_dll(library, f"case_{index}_trigger"))
        for scores, (expected_events, expected_classes) in zip(calls, expected, strict=True):
            library.tcn_trigger_update(trigger, ctypes.c_void_p(scores.ctypes.data))
            events = [library.tcn_trigger_next(trigger) for _ in range(len(expected_events) + 1)]
            assert events == [*expected_events, -1], metadata
            assert [k for k in range(-1, 6) if library.tcn_trigger_is_active(trigger, k)] == expected_classes
            assert library.tcn_trigger_is_active(trigger, ANY_CLASS) == bool(expected_classes)


@pytest.mark.slow
def test_java_trigger_matches_oracle(tmp_path, classpath):
    lines, expected = [], []
    for metadata, calls, results in map(make_host_case, range(100)):
        fields = [" ".join(map(json.dumps, scores)) for scores in calls.tolist()]
        lines.append(json.dumps(metadata | {"calls": fields}))
        expected.append(results)
    (tmp_path / "cases.jsonl").write_text("\n".join(lines))
    command = ["java", "-cp", classpath, "TriggerDriver", tmp_path / "cases.jsonl"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert list(map(json.loads, output.splitlines())) == expected


@pytest.mark.slow
@needs_micro
def test_all_hosts_agree_on_an_exported_alarm_with_no_class_axis(tmp_path, classpath):
    inputs = keras.Input((3, 2))
    model = keras.Model(inputs, keras.ops.mean(keras.layers.GlobalAveragePooling1D()(inputs), -1))
    trigger = Trigger(-0.3, release_threshold=0.6, direction="below")
    options = {"streaming": True, "quantize": None, "calibration": None, "android_dir": tmp_path / "app"}
    report = export_firmware(tmp_path, model, trigger=trigger, **options)
    tflite_model = TFLiteModel(report.path)
    board = Board(tmp_path / "c")
    library = board.library
    assert library.tcn_model_start() == OK and "below threshold -0.3, release 0.6" in str(report)
    python_results, c_results = [], []
    for step in range(40):  # As Driver.java does.
        if step == 30:
            tflite_model.reset()
            library.tcn_model_reset()
        x = ((step * 31 + np.arange(2) * 7) % 23 - 11) / 4 * (1 + 9 * (step == 35))
        board.step("tcn_model", x, tflite_model(x.reshape(1, 1, 2)))
        events = [k for _, k in tflite_model.events]
        tflite_model.events.clear()
        python_results.append([*events, tflite_model.is_active(), tflite_model.is_active(0)])
        c_results.append(
            [*iter(library.tcn_model_event, -1), *map(library.tcn_model_is_active, (ANY_CLASS, 0))]
        )
    arguments = "-Devents=true", "-Dactive=true", "Driver", report.path
    java_lines, status = run_java_program(classpath, report.path, *arguments)
    assert status == 0
    assert python_results == c_results == [list(map(json.loads, line)) for line in java_lines[:-1]]
    assert {tuple(row) for row in python_results} == {(0, True, True), (True, True), (False, False)}


@pytest.mark.slow
def test_java_rejects_a_newer_format(tmp_path, classpath):
    content = (FORMATS_DIRECTORY / "v4_alarm.tflite").read_bytes()
    (tmp_path / "model.tflite").write_bytes(content.replace(b'"format":4', b'"format":5'))
    command = ["java", "-cp", classpath, "Driver", tmp_path / "model.tflite"]
    result = subprocess.run(command, check=False, capture_output=True, text=True, input="")
    assert result.returncode and "Unsupported metadata format 5" in result.stderr


@pytest.mark.parametrize(
    ("trigger", "row_shape", "expected_version"),
    [
        (Trigger(2), (3,), 1),
        (Trigger([2, 2, 2], release_threshold=2), (3,), 1),
        (Trigger([2, 2, 3]), (3,), 4),
        (Trigger(2, release_threshold=1), (3,), 4),
        (Trigger(2, direction="below"), (3,), 4),
        (Trigger(2), (), 4),
    ],
)
def test_format_is_4_only_if_an_older_host_would_be_wrong(trigger, row_shape, expected_version):
    assert get_format_version(make_metadata(trigger, row_shape)) == expected_version


def test_command_line_accepts_every_setting(capsys):
    flags = ["--trigger=-1,2.5", "--trigger-release-threshold=3", "--trigger-direction=below"]
    trigger = Trigger(**parse_options(["m.keras", *flags])["trigger"])
    assert trigger == Trigger([-1, 2.5], release_threshold=3, direction="below")
    with pytest.raises(SystemExit):
        parse_options(["m.keras", flags[1]])
    assert "--trigger-release-threshold requires --trigger" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_c_trigger_fires_if_only_rounding_lifts_the_mean_to_the_threshold(tmp_path, sign):
    score = np.float32(0.3)
    scores = np.full((WARMUP + 4096, 1), sign * score)
    threshold = sum(scores[WARMUP:, 0]) / np.float32(4096)
    assert abs(threshold) > score
    trigger = Trigger(float(threshold), 4096, ignore=(), direction="above" if sign > 0 else "below")
    library = build_c_triggers(tmp_path, [make_metadata(trigger, (1,))])
    c_trigger = ctypes.byref(ctypes.c_char.in_dll(library, "case_0_trigger"))
    for rows in scores.reshape(-1, ROWS_PER_CALL):
        library.tcn_trigger_update(c_trigger, ctypes.c_void_p(rows.ctypes.data))
    assert library.tcn_trigger_next(c_trigger) == 0
