"""Test `export/to_tflite.py` on models saved by the backend that runs the tests."""

import json
import signal
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import soundfile

from keras_tcn_layers import LogMel, TFLiteModel, Trigger
from tests.support.command_line import SCRIPT, run_main
from tests.support.models import WINDOW, build_window_model, make_tcn
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    make_test_audio,
    run_python,
    tensorflow_only,
)

INPUTS = make_random_array(1, WINDOW, 3)

CUSTOM_LAYER_SOURCE = """
import keras
print("unrelated output on stdout")

@keras.saving.register_keras_serializable("custom")
class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""


def get_error_line(result):
    """Assert that the command failed with one line on standard error, and return it."""
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1), result.stderr
    return result.stderr


def test_trained_model_exports_with_only_json_on_stdout(tmp_path):
    model = build_window_model(make_tcn(normalization="batch"), keras.layers.Dense(3))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.train_on_batch(make_random_array(6, WINDOW, 3), np.arange(6) % 3)
    model.save(tmp_path / "my model.keras")
    result = run_python(
        SCRIPT, tmp_path / "my model.keras", "--streaming", "--state=external", "--every=4", "--json"
    )
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["kind"] == "external"
    assert report["receptive_field"] == 13
    assert len(report["accuracy"][0]["classes"]) == 3
    assert_close(TFLiteModel(tmp_path / "my model.tflite")(INPUTS)[:, -1], model(INPUTS))


@tensorflow_only
def test_audio_model_with_trigger_exports_firmware_sources(tmp_path):
    model = build_sequential((1210, 1), LogMel(8000, bands=8), make_tcn(), keras.layers.Dense(3, "softmax"))
    audio = make_test_audio(8000)[0]
    model.save(tmp_path / "m.keras")
    soundfile.write(tmp_path / "room.wav", audio, 8000)
    options = "--streaming", "--calibration", tmp_path / "room.wav", "--c-dir", tmp_path / "c"
    result = run_python(SCRIPT, tmp_path / "m.keras", *options, "--trigger-pause=9")
    assert result.returncode == 2 and "requires --trigger" in result.stderr
    trigger = "--trigger=0.3", "--trigger-average=4", "--trigger-pause=9", "--trigger-ignore="
    result = run_python(SCRIPT, tmp_path / "m.keras", *options, *trigger)
    assert (result.returncode, result.stderr) == (0, "")
    tflite_model = TFLiteModel(tmp_path / "m.tflite")
    assert tflite_model.trigger == Trigger(0.3, 4, 9, ()) and (tmp_path / "c/tcn_host_sound.c").exists()
    assert_close(tflite_model(audio[None])[:, -1], model(audio[None, -1210:]), 1e-3)


@tensorflow_only
def test_help_does_not_import_numpy():
    result = run_python("-X", "importtime", SCRIPT, "--help")
    assert "--calibration" in result.stdout
    assert "numpy" not in result.stderr


@tensorflow_only
def test_custom_layer_requires_import_option(tmp_path, capfd):
    (tmp_path / "custom.py").write_text(CUSTOM_LAYER_SOURCE)
    exec(CUSTOM_LAYER_SOURCE, namespace := {"__name__": "custom"})
    model = build_window_model(namespace["Double"](), make_tcn())
    model.save(tmp_path / "m.keras")
    assert "--import" in get_error_line(run_python(SCRIPT, tmp_path / "m.keras"))
    del keras.saving.get_custom_objects()["custom>Double"]
    result = run_main(capfd, tmp_path / "m.keras", "--import", tmp_path / "custom.py")
    assert result.stdout.startswith("Wrote"), result.stderr
    assert_close(TFLiteModel(tmp_path / "m.tflite")(INPUTS), model(INPUTS))


@tensorflow_only
def test_invalid_model_prints_one_error_line_and_preserves_output(tmp_path, capfd):
    build_window_model(keras.layers.Lambda(lambda x: x), make_tcn()).save(tmp_path / "m.keras")
    (tmp_path / "truncated.keras").write_bytes((tmp_path / "m.keras").read_bytes()[:5000])
    (tmp_path / "m.tflite").write_bytes(b"old")
    output = "-o", tmp_path / "m.tflite"
    assert "does not exist" in get_error_line(run_python(SCRIPT, tmp_path / "missing.keras", *output))
    assert "truncated or corrupt" in get_error_line(run_main(capfd, tmp_path / "truncated.keras", *output))
    assert "lambda" in get_error_line(run_main(capfd, tmp_path / "m.keras"))
    assert (tmp_path / "m.tflite").read_bytes() == b"old"


@tensorflow_only
def test_symlinked_model_loads_and_is_not_overwritten(tmp_path, capfd):
    model = build_window_model(make_tcn(), keras.layers.Dense(1))
    blob_path = tmp_path / "3fa9c1"  # Download caches store files by hash, without a suffix.
    model.save(tmp_path / "m.keras")
    (tmp_path / "m.keras").rename(blob_path)
    for name in ("m.keras", "link.tflite"):
        (tmp_path / name).symlink_to(blob_path)
    content = blob_path.read_bytes()
    rows = make_random_array(300, 3)
    result = run_main(capfd, tmp_path / "m.keras", "-o", tmp_path / "link.tflite")
    assert "would be lost" in get_error_line(result)
    lines = ['time;"c, raw";a;b', *(f"t{i};{c};{a};{b}" for i, (a, b, c) in enumerate(rows))]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    options = "--quantize", "int8", "--calibration", tmp_path / "log.csv", "--columns", 'a, b, "c, raw"'
    result = run_main(capfd, tmp_path / "m.keras", *options)
    assert "worst channel" in result.stdout, result.stderr
    assert_close(TFLiteModel(tmp_path / "m.tflite")(INPUTS), model(INPUTS), 0.05)
    assert blob_path.read_bytes() == content


@tensorflow_only
def test_interrupt_preserves_existing_output(tmp_path):
    build_window_model(make_tcn()).save(tmp_path / "m.keras")
    (tmp_path / "m.tflite").write_bytes(b"old")
    # Block the export at the final rename, after the temporary file has been written.
    (tmp_path / "block.py").write_text(
        "import pathlib, time\n"
        "def block_rename(*_):\n"
        "    pathlib.Path(__file__).with_name('blocked').touch()\n"
        "    time.sleep(60)\n"
        "pathlib.Path.replace = block_rename\n"
    )
    command = [sys.executable, "-B", SCRIPT, tmp_path / "m.keras", "--import", tmp_path / "block.py"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "blocked").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "error: interrupted; no file was changed\n"
    assert process.returncode == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["block.py", "blocked", "m.keras", "m.tflite"]
    assert (tmp_path / "m.tflite").read_bytes() == b"old"


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="requires another backend")
def test_layers_and_streams_work_without_tensorflow():
    code = (
        "import sys; sys.modules['tensorflow'] = None\n"
        "from keras_tcn_layers import TCN, Stream\n"
        "import keras\n"
        "print(Stream(keras.Sequential([keras.Input((8, 1)), TCN(2)]))([[[1.0]]]).shape)"
    )
    result = run_python("-c", code)
    assert result.stdout == "(1, 1, 2)\n", result.stderr


@tensorflow_only
def test_closed_pipe_exits_quietly_and_skipped_files_are_named(tmp_path):
    build_sequential((400, 1), LogMel(8000, bands=8), keras.layers.Flatten()).save(tmp_path / "m.keras")
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/a.wav", 0.1 * make_random_array(4000), 8000)
    (tmp_path / "clips/labels.csv").write_text("file,label\na.wav,1\n")
    command = [sys.executable, SCRIPT, tmp_path / "m.keras", "--calibration", tmp_path / "clips"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        [line] = process.stderr.read().splitlines()
    assert line.startswith("warning: ") and "labels.csv" in line
    assert process.returncode == 0 and (tmp_path / "m.tflite").exists()
