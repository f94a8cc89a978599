"""The generated C and Java hosts, compared with the Python host."""

import re
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers.runtime import RingBuffers
from keras_tcn_layers.tflite.codegen.c_sources import make_identifier
from tests.support.export import EXPORT_KINDS, export_model
from tests.support.firmware import NAME_WITH_SPECIAL_CHARACTERS
from tests.support.java import JSON_JAR, compile_java, run_java_program
from tests.support.models import make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array
from tests.support.paths import HOSTS_DIRECTORY
from tests.support.toolchains import CORTEX_M4, NATIVE, require_tools

pytestmark = pytest.mark.slow

# The C and Java drivers in HOSTS_DIRECTORY use the same values, and the same formulas for their inputs.
STEP_COUNT = 40
RESET_STEP = 30
SATURATING_STEP = 35


def export_test_model(directory, mode, **options):
    """Export a normalized TCN with a batch size of 2 into `directory`, quantized to `mode`."""
    model = build_sequential(
        (32, 3),
        layers.Normalization(mean=[1, 0, -1], variance=[1, 4, 9]),
        make_tcn(dilations=(1, 5)),
        layers.Dense(2),
        name=NAME_WITH_SPECIAL_CHARACTERS,
    )
    return export_model(
        directory, model, quantize=mode, calibration=make_random_array(400, 3) * 2, batch_size=2, **options
    )


@pytest.mark.parametrize("mode", [None, "int8", "int16"])
@pytest.mark.parametrize("board", ["native", "emulated Cortex-M4"])
def test_c_host_matches_the_python_ring_buffers_and_input_encoding(tmp_path, mode, board):
    compiler, emulator = NATIVE if board == "native" else CORTEX_M4
    require_tools(compiler[0], *emulator[:1])
    c_directory = tmp_path / "c"
    tflite_model, report = export_test_model(
        tmp_path, mode, **EXPORT_KINDS["external"], chunk=2, c_dir=c_directory
    )
    sources = [HOSTS_DIRECTORY / "driver.c", *c_directory.glob("*.c")]
    flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-I", c_directory]
    driver_path = tmp_path / "driver"
    subprocess.run([*compiler, *flags, *sources, "-lm", "-o", driver_path], check=True)
    result = subprocess.run([*emulator, driver_path], check=True, capture_output=True, timeout=60)
    printed_lines = map(bytes.fromhex, result.stdout.decode().split())

    states = [(entry, RingBuffers([entry], 2)) for entry in tflite_model.metadata["state"]]
    for step in range(STEP_COUNT):
        for entry, ring_buffers in states:
            if step == RESET_STEP:
                ring_buffers.reset()
            ring_buffers.read_taps()
            assert next(printed_lines).startswith(ring_buffers.taps[0].tobytes())
            shape = (2, 1, sum(ring["rows"] for ring in entry["rings"]), entry["width"])
            row_bytes = ((step * 31 + entry["output"] * 17 + np.arange(1024) * 7) % 113).astype("uint8")
            ring_buffers.append_rows([row_bytes.view(entry["dtype"])[: np.prod(shape)].reshape(shape)])
    expected_input = np.float32((np.arange(12) - 6) * 1.25).reshape(2, 2, 3)
    if mode:
        expected_input = dict(tflite_model._input_encoders)[0].encode(expected_input)[0]
    assert next(printed_lines).startswith(expected_input.tobytes())
    assert next(printed_lines).decode() == NAME_WITH_SPECIAL_CHARACTERS

    registered_ops = re.findall(r"resolver\.Add(\w+)", (c_directory / "tcn_model_ops.h").read_text())
    assert [name.upper() for name in registered_ops] == [op.replace("_", "") for op in report.ops]
    source = (c_directory / "tcn_model.c").read_text()
    assert bytes.fromhex("".join(re.findall(r"0x(\w\w),", source))) == Path(report.path).read_bytes()
    storage_bytes = sum(int(size) + 4 for size in re.findall(r"storage_\d+\[(\d+)\]", source))
    assert (report.micro.ring_bytes, report.micro.buffer_bytes) == (storage_bytes, 0)


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("My model-v2", "tcn_my_model_v2"),
        ("9*/\n#x", "tcn_9_x"),
        ("模型", "tcn_model_" + f"{zlib.crc32('模型'.encode()):08x}"),
        ("host", "tcn_host_model"),
    ],
)
def test_file_name_is_converted_to_a_c_identifier(stem, expected):
    assert make_identifier(stem, HOSTS_DIRECTORY) == expected


@pytest.mark.parametrize("export_kind", EXPORT_KINDS)
@pytest.mark.parametrize("mode", [None, "int8", "int16"])
def test_java_host_matches_the_python_outputs_and_clipped_count(tmp_path, classpath, export_kind, mode):
    chunk_options = {} if export_kind == "window" else {"chunk": 2}
    tflite_model, report = export_test_model(tmp_path, mode, **EXPORT_KINDS[export_kind], **chunk_options)
    driver_flags = ["integer"] if mode else []
    (*java_outputs, clipped_line), exit_status = run_java_program(
        classpath, report.path, "Driver", report.path, *driver_flags
    )
    assert (exit_status, len(java_outputs)) == (0, STEP_COUNT)
    shape = report.inputs[0]["shape"]
    for step, actual in enumerate(java_outputs):
        if step == RESET_STEP:
            tflite_model.reset()
        gain = 10 if step == SATURATING_STEP else 1
        x = ((step * 31 + np.arange(np.prod(shape)) * 7) % 23 - 11) / 4 * gain
        assert_close(np.array(actual, float), tflite_model(x.reshape(shape)).ravel(), 1e-6)
    assert clipped_line == [str(tflite_model.clipped)]
    assert bool(tflite_model.clipped) == bool(mode)


@pytest.mark.parametrize(
    ("export_kind", "mode"), [("window", None), ("internal", "int8"), ("external", "int8")]
)
def test_android_directory_compiles_and_its_self_test_detects_wrong_outputs(
    tmp_path, capfd, export_kind, mode
):
    require_tools("javac", "java", JSON_JAR)
    user_metadata = {"labels": [NAME_WITH_SPECIAL_CHARACTERS, "b"], "sample_rate": 12.5}
    tflite_model, report = export_test_model(
        tmp_path, mode, **EXPORT_KINDS[export_kind], android_dir=tmp_path / "app", **user_metadata
    )
    asset_path = tmp_path / "app/assets/model.tflite"
    assert asset_path.read_bytes() == Path(report.path).read_bytes()
    assert tflite_model.metadata["labels"][0] == NAME_WITH_SPECIAL_CHARACTERS
    (tmp_path / "App.java").write_text(
        "class App { public static void main(String[] a) throws Exception {"
        "var file = java.nio.ByteBuffer.wrap(java.nio.file.Files.readAllBytes(java.nio.file.Path.of(a[0])));"
        'if (a.length > 1) System.out.println("rate " + new tcn.TcnModel(file).sampleRate); else '
        'System.out.println("output " + tcn.TcnModelExample.run(new java.io.FileInputStream(a[0]))[0]); } }'
    )
    sources = [*tmp_path.rglob("*.java"), *HOSTS_DIRECTORY.glob("org/**/*.java")]
    arguments = (compile_java(sources, tmp_path), asset_path, "App", asset_path)
    [[actual]], exit_status = run_java_program(*arguments)
    assert exit_status == 0
    expected = tflite_model(np.zeros(report.inputs[0]["shape"])).ravel()[0]
    assert_close(np.array(float(actual)), expected, 1e-6)
    assert run_java_program(*arguments, "rate") == ([["12.5"]], 0)
    assert run_java_program(*arguments, transform_output=np.zeros_like) == ([], 1)
    assert "Self-test failed" in capfd.readouterr().err
