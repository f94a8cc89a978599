"""TFLite models on LiteRT's GPU accelerator, using software Vulkan and the documented float32 precision."""

import os
import shutil

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN, export_tflite, runtime
from tests.support.export import EXPORT_KINDS, make_sliding_windows
from tests.support.oracle import assert_close, build_sequential, make_random_array, run_python, to_numpy
from tests.support.paths import ROOT
from tests.support.toolchains import skip_or_fail

pytestmark = pytest.mark.slow

WINDOW = 32
MEAN = np.float32([101_325, 20])
STD = np.float32([300, 5])
LAYER_FACTORIES = {
    "last": lambda: [TCN(8), layers.Dense(2)],
    "pooled": lambda: [
        layers.Conv1D(8, 3, 2),
        TCN([8, 8], return_sequences=True),
        layers.GlobalAveragePooling1D(),
    ],
}


def test_window_and_external_state_models_run_fully_on_the_gpu_and_match_keras(tmp_path):
    driver_path = os.environ.get("TCN_VULKAN_DRIVER")
    if not driver_path:
        skip_or_fail("TCN_VULKAN_DRIVER")
    series = make_random_array(44, 2) * STD + MEAN
    windows = make_sliding_windows(series, WINDOW)
    expected_by_stem = {}
    for name, make_layers in LAYER_FACTORIES.items():
        normalization = layers.Normalization(mean=MEAN, variance=STD**2)
        model = build_sequential((WINDOW, 2), normalization, *make_layers())
        for export_kind, inputs in (("window", windows), ("external", series[None])):
            stem = tmp_path / f"{name}_{export_kind}"
            export_tflite(model, f"{stem}.tflite", verbose=False, **EXPORT_KINDS[export_kind])
            np.save(stem, inputs)
            expected_by_stem[stem] = to_numpy(model(windows))
    environment = {"VK_ICD_FILENAMES": driver_path, "PYTHONPATH": str(tmp_path)}
    shutil.copy(runtime.__file__, tmp_path / "runtime.py")
    result = run_python(ROOT / "tests/support/gpu_runner.py", *expected_by_stem, **environment)
    assert result.returncode == 0, result.stderr
    for stem, expected in expected_by_stem.items():
        gpu_results = np.load(f"{stem}_out.npz")
        assert gpu_results["is_fully_accelerated"], stem.name
        actual = gpu_results["y"].reshape(-1, expected.shape[-1])[-len(expected) :]
        assert_close(actual, expected, 1e-3)
