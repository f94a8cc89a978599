"""The stored self-test passes on every LiteRT kernel set, and fails on a faulty kernel."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from keras import layers

from keras_tcn_layers import TCN, TFLiteModel, export_tflite
from keras_tcn_layers.tflite.codegen.kernel_sets import KernelSetModel
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import Module
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from tests.support.export import replace_op

pytestmark = pytest.mark.slow

KERNEL_SETS = [
    OpResolverType.AUTO,
    OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    OpResolverType.BUILTIN_REF,
]


@pytest.fixture(scope="module", params=[("dynamic", 0), ("dynamic", 1), ("int8", 0), ("int8", 1)], ids=str)
def model_content(request, tmp_path_factory):
    """Return a TFLite model with a self-test. Seed 1 is a classifier, and seed 0 a regressor."""
    mode, seed = request.param
    keras.utils.set_random_seed(seed)
    head = layers.Dense(4, "softmax") if seed else layers.Dense(1)
    directory = tmp_path_factory.mktemp("app")
    report = export_tflite(
        keras.Sequential([keras.Input((128, 3)), TCN(64), head]),
        directory / "model.tflite",
        quantize=mode,
        calibration=np.random.default_rng(seed).normal(size=(500, 3)).astype("float32"),
        android_dir=directory,
        tolerance=1,
        verbose=False,
    )
    return Path(report.path).read_bytes()


def count_failed_checks(model, perturb=lambda x: x):
    """Run the self-test of a window model as TcnModel.java does, with `perturb` applied to each input."""
    self_test = model.metadata["self_test"]
    rows, window = np.float32(self_test["rows"][0]), model.metadata["window"]
    outputs = []
    for call in range(self_test["calls"]):
        counters = ((call * window + step) // self_test["dwell"] for step in range(window))
        indices = [(n * (n + 1) * 2654435761 % 2**32 >> 16) % len(rows) for n in counters]
        outputs.append(model(perturb(rows[indices])[None]).ravel())
    return sum(
        not abs(outputs[call][index] - expected) <= tolerance
        for call, _, index, expected, tolerance in self_test["checks"]
    )


@pytest.mark.parametrize("kernel_set", KERNEL_SETS, ids=lambda kernel_set: kernel_set.name)
def test_self_test_passes_on_each_kernel_set_with_inputs_perturbed_by_one_ulp(model_content, kernel_set):
    model = KernelSetModel(model_content, kernel_set)
    rng = np.random.default_rng(7)

    def move_one_ulp(x):
        return np.nextafter(x, rng.choice(np.float32([-np.inf, np.inf]), x.shape))

    assert count_failed_checks(model) == 0
    assert [count_failed_checks(model, move_one_ulp) for _ in range(5)] == [0] * 5


@pytest.mark.parametrize(("op_index", "factor"), [(0, 0), (4, -1), (-1, 0.7)])
def test_self_test_fails_if_a_kernel_is_scaled(model_content, op_index, factor):
    module = flatbuffer.parse_module(model_content)
    op = [op for op in module.main.ops if get_weighted_operands(op)][op_index]
    kernel = op.inputs[1]
    faulty_op = op.with_input(1, replace(kernel, value=(factor * kernel.value).astype(kernel.dtype)))
    faulty_module = Module(replace_op(module.main, op, faulty_op), metadata=module.metadata)
    assert count_failed_checks(TFLiteModel(flatbuffer.serialize_module(faulty_module))) > 0
