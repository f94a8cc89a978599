"""The ops, scales, outputs and RAM of representative exports, pinned to detect unintended changes.

`PIN=1 pytest tests/tflite/test_pinned.py` stores the current values.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN
from tests.support.export import export_model, run_on_windows
from tests.support.models import CACHED_MODELS, WINDOW, build_window_model, make_tcn
from tests.support.oracle import build_sequential, make_random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PINNED_PATH = Path(__file__).with_name("pinned.json")
INTERNAL = {"streaming": True, "state": "internal"}
EXTERNAL = {"streaming": True, "state": "external"}


def build_plain_model():
    return build_window_model(TCN(32, 3, [1, 2]), layers.Dense(2))


def build_normalized_model():
    return build_window_model(
        layers.Normalization(mean=[1, 0, -1], variance=[1, 4, 9]), make_tcn(), layers.Dense(2)
    )


def build_masked_model():
    return build_window_model(layers.Masking(), make_tcn(True), layers.GlobalAveragePooling1D())


def build_unequal_head_model():
    model = build_plain_model()
    model.layers[1].kernel.assign(model.layers[1].kernel * [100, 0.2])
    return model


def build_strided_model():
    return build_window_model(
        layers.Conv1D(8, 4, strides=2), make_tcn(dilations=(1,)), layers.Dense(3, "softmax")
    )


CASES = {
    "window": (build_plain_model, {}),
    "dynamic": (build_plain_model, {"quantize": "dynamic"}),
    "float16": (build_plain_model, {"quantize": "float16"} | INTERNAL),
    "int8 window": (build_plain_model, {"quantize": "int8"}),
    "int8 external": (build_plain_model, {"quantize": "int8"} | EXTERNAL),
    "int16 internal": (CACHED_MODELS["options"], {"quantize": "int16", "tolerance": 1} | INTERNAL),
    "scaled": (build_normalized_model, {"quantize": "int8"} | INTERNAL),
    "masked": (build_masked_model, {"quantize": "int8", "tolerance": 1} | EXTERNAL),
    "uneven head": (build_unequal_head_model, {"quantize": "int8"}),
    "layer norm": (
        lambda: build_window_model(make_tcn(normalization="layer")),
        {"quantize": "int16", "tolerance": 1},
    ),
    "loop": (lambda: build_sequential((70, 3), make_tcn(True), layers.GRU(2)), {}),
    "micro float": (build_plain_model, {"target": "micro"} | INTERNAL),
    "firmware": (build_normalized_model, {"quantize": "int8", "c_dir": "c"} | EXTERNAL),
    "firmware window": (build_strided_model, {"quantize": "int8", "c_dir": "c"}),
    "firmware int16": (build_strided_model, {"quantize": "int16", "c_dir": "c", "every": 2} | INTERNAL),
}


@pytest.mark.parametrize("name", CASES)
def test_export_matches_pinned_values(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    build_model, options = CASES[name]
    tflite_model, report = export_model(
        tmp_path, build_model(), calibration=make_random_array(600, 3, seed=3), check_data=False, **options
    )
    outputs = run_on_windows(
        tflite_model, make_random_array(tflite_model.metadata["window"] + WINDOW, 3, seed=4)
    )
    actual = {
        "ops": report.ops,
        "multiply_accumulates": report.multiply_accumulates,
        "ram": report.micro and report.micro.total_ram,
        "scales": [value for port in report.inputs + report.outputs for value in port.get("scale", [])],
        "outputs": outputs[-3:].ravel().tolist(),
    }
    pinned = json.loads(PINNED_PATH.read_text())
    if os.environ.get("PIN"):
        pinned[name] = actual
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in pinned.items())
        PINNED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    expected = pinned[name]
    for key in ("ops", "multiply_accumulates", "ram"):
        assert actual[key] == expected[key], key
    np.testing.assert_allclose(actual["scales"], expected["scales"], rtol=1e-4)
    # On another processor an integer kernel may round differently.
    tolerance = 0.03 if options.get("quantize") else 1e-5
    np.testing.assert_allclose(actual["outputs"], expected["outputs"], atol=tolerance * np.abs(outputs).max())
