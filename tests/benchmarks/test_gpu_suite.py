"""The GPU benchmark, on a CPU at a tiny size."""

import os

import keras
import pytest
import stock
from gpu_cases import GPU_COLUMNS, list_gpu_cases
from inputs import make_batch
from results import load_results
from specs import ModelSpec

from keras_tcn_layers import TCN
from tests.support.dependencies import import_test_dependency
from tests.support.oracle import assert_close, build_sequential, run_python
from tests.support.paths import ROOT


@pytest.mark.parametrize("return_sequences", [False, True])
def test_conv1d_peer_computes_the_same_function_as_the_layer(return_sequences):
    spec = ModelSpec(12, 2, 4, 3, 2, batch_size=2, return_sequences=return_sequences)
    tcn = TCN(4, 3, spec.dilations, normalization=None, return_sequences=return_sequences)
    model = build_sequential((12, 2), tcn, keras.layers.Dense(1))
    peer = stock.build_conv1d_tcn(spec)
    first, second = tcn.blocks
    # The peer's layers are sorted by depth, so its projection is beside its second convolution.
    layers = [first.convs[0], first.projection, first.convs[1], *second.convs, model.layers[-1]]
    peer.set_weights([weight for layer in layers for weight in layer.get_weights()])
    x, _ = make_batch(spec)
    assert_close(peer(x), model(x))
    assert spec.kernel_element_count == sum(layer.kernel.numpy().size for layer in layers[:-1])


def test_lstm_has_about_as_many_weights_as_the_tcn():
    spec = list_gpu_cases()[0].spec
    lstm = keras.layers.LSTMCell(spec.lstm_units)
    lstm.build((1, spec.features))
    assert lstm.count_params() == pytest.approx(spec.kernel_element_count, rel=0.05)


# The suite selects its own backends, so it needs to run in only one of the test runs that have both.
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="runs with the JAX tests")
def test_suite_and_package_run_without_tensorflow(tmp_path):
    import_test_dependency("pytorch_tcn", "make test-backends")
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError('tensorflow is blocked')")
    arguments = ["--suite", "gpu-smoke", "--only", "Last step.*bfloat16", "--rounds", "1", "--out", tmp_path]
    python_path = os.pathsep.join([str(tmp_path), str(ROOT)])
    process = run_python(ROOT / "benchmarks/run.py", *arguments, PYTHONPATH=python_path)
    assert process.returncode == 0, process.stderr
    training, prediction = load_results(tmp_path / "gpu-smoke.json").values()
    assert list(training.samples) == list(prediction.samples) == GPU_COLUMNS
