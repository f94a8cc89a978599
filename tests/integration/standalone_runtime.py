"""Run the stored TFLite models with only `runtime.py`, as on a Raspberry Pi. Used by `make test-runtime`."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
FORMATS_DIRECTORY = ROOT / "tests/formats"


def main():
    assert sys.version_info[:2] == (3, 11) and not importlib.util.find_spec("keras")
    spec = importlib.util.spec_from_file_location("runtime", ROOT / "keras_tcn_layers/runtime.py")
    runtime = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(runtime)

    expected = np.load(FORMATS_DIRECTORY / "expected.npz")
    for path in sorted(FORMATS_DIRECTORY.glob("v1_*.tflite")):
        model = runtime.TFLiteModel(path)
        for _ in range(2):
            error = np.abs(model(expected["x"][:1]) - expected["v1.tflite"]).max()
            assert error < (0.05 if "int8" in path.name else 1e-5) * np.abs(expected["v1.tflite"]).max()
            model.reset()
        print(f"{path.name} runs on Python 3.11")

    model = runtime.TFLiteModel(FORMATS_DIRECTORY / "v3_sound.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v3_expected.npz")
    assert np.abs(model(expected["x"])[0, model.warmup :] - expected["y"]).max() < 1e-4
    assert [
        [output_index - model.warmup, class_index] for output_index, class_index in model.events
    ] == expected["events"].tolist()
    print("v3_sound.tflite reproduces its scores and events on Python 3.11")

    model = runtime.TFLiteModel(FORMATS_DIRECTORY / "v4_alarm.tflite")
    expected = np.load(FORMATS_DIRECTORY / "v4_alarm.npz")
    model(expected["x"])
    assert np.array_equal(model.events, expected["events"] + [model.warmup, 0]) and model.is_active()
    print("v4_alarm.tflite reproduces its events on Python 3.11")


if __name__ == "__main__":
    main()
