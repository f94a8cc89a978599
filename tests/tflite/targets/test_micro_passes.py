"""The optimized ops in models exported for TFLite Micro, and two-stage pooling in streams."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_tcn_layers import TCN, Stream
from keras_tcn_layers.tflite.targets.micro.interpreter import MicroModel
from tests.support.export import (
    EXPORT_KINDS,
    compute_relative_error,
    export_model,
    make_sliding_windows,
    needs_micro,
    read_graph,
    run_on_windows,
)
from tests.support.models import build_functional_model, build_window_model, make_tcn
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    to_numpy,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
POOLS = {"max": layers.GlobalMaxPooling1D, "mean": layers.GlobalAveragePooling1D}
ENVELOPE = np.float32(1.1 + np.sin(np.arange(1200) / 30))[:, None]
RECORDING = make_random_array(1200, 3) * ENVELOPE
TEST_RECORDING = make_random_array(400, 3, seed=1) * ENVELOPE[:400]


def open_micro_model(report):
    return MicroModel(Path(report.path).read_bytes(), report.micro.arena_size_desktop)


def compute_error_on_micro(report, model, recording):
    actual = run_on_windows(open_micro_model(report), recording)
    expected = to_numpy(model(make_sliding_windows(recording, model.input_shape[1])))
    return compute_relative_error(actual, expected)


@needs_micro
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(
    ("kind", "mode", "steps"),
    [
        ("window", "int8", 71),
        ("window", "int16", 40),
        ("window", None, 20),
        ("external", "int8", 74),
        ("external", "int16", 75),
        ("internal", "int8", 60),
    ],
)
def test_global_pooling_uses_no_reduction_op(tmp_path, pool, kind, mode, steps):
    model = build_sequential(
        (steps, 3), layers.Conv1D(8, 5, activation="relu"), POOLS[pool](), layers.Dense(2)
    )
    _, report = export_model(
        tmp_path, model, target="micro", quantize=mode, calibration=RECORDING, **EXPORT_KINDS[kind]
    )
    assert not {"REDUCE_MAX", "MEAN"} & set(report.ops)
    error = compute_error_on_micro(report, model, TEST_RECORDING)
    assert error < {"int8": 0.05, "int16": 0.02, None: 1e-5}[mode]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(("padding", "every"), [("valid", 1), ("causal", 3), ("same", 4), ("valid", 40)])
def test_stream_computes_global_pooling_in_two_stages(tmp_path, pool, padding, every):
    model = build_sequential((101, 3), layers.Conv1D(4, 5, padding=padding), POOLS[pool](), layers.Dense(2))
    x = make_random_array(1, 240, 3)
    expected = model(make_sliding_windows(x[0], 101)[-101 % every :: every])
    stream = Stream(model, every=every)
    assert_close(stream(x)[0, stream.warmup :], expected)
    tflite_model, _ = export_model(tmp_path, model, streaming=True, state="external", every=every)
    assert_close(tflite_model(x)[0, tflite_model.warmup :], expected)
    if every < 40:
        tap_count = sum(
            len(ring["offsets"]) for state in tflite_model.metadata["state"] for ring in state["rings"]
        )
        assert "two stages" in stream.reason
        assert tap_count < 45


@needs_micro
@pytest.mark.parametrize(
    ("make_layers", "max_error"),
    [
        (lambda: [TCN(16, 3, [1, 2], gated=True)], 0.1),
        (lambda: [layers.Conv1D(8, 3), layers.LSTM(8)], 0.1),
        (lambda: [layers.Conv1D(8, 3), layers.GRU(8)], 0.1),
    ],
    ids=["gated", "lstm", "gru"],
)
def test_gates_of_an_int8_model_run_in_int16(tmp_path, make_layers, max_error):
    model = build_sequential((13, 3), *make_layers(), layers.Dense(2))
    options = {"quantize": "int8", "calibration": RECORDING, "c_dir": tmp_path / "c", "streaming": True}
    _, report = export_model(tmp_path, model, **options)
    gate_ops = [op for op in read_graph(report).ops if op.op_type in ("TANH", "LOGISTIC")]
    assert {op.output.dtype for op in gate_ops} == {"int16"}
    assert compute_error_on_micro(report, model, TEST_RECORDING) < max_error


@needs_micro
@pytest.mark.parametrize("kind", ["window", "external"])
def test_layer_normalization_uses_no_mean_op(tmp_path, kind):
    model = keras.Sequential([keras.Input((13, 3)), TCN(16, normalization="layer")])
    data = make_random_array(900, 3)
    _, report = export_model(
        tmp_path, model, target="micro", quantize="int8", calibration=data, tolerance=1, **EXPORT_KINDS[kind]
    )
    assert "MEAN" not in report.ops
    assert compute_error_on_micro(report, model, data[:99]) < 0.1


def test_report_lists_the_libraries_that_lack_an_op(tmp_path):
    assert export_model(tmp_path, build_window_model(make_tcn()), target="micro")[1].micro.missing_ops == {}
    _, report = export_model(
        tmp_path, build_functional_model(lambda x: ops.min(make_tcn(True)(x), 1)), target="micro"
    )
    assert len(report.micro.missing_ops) == 4
    assert "pico-tflmicro, which lacks REDUCE_MIN" in str(report)
    x = keras.Input((8, 3))
    _, report = export_model(
        tmp_path,
        randomize_weights(keras.Model(x, layers.Dot(2)([x, make_tcn(True)(x)[..., :3]]))),
        target="micro",
    )
    assert report.micro.missing_ops == {
        f"{vendor} Arduino library": ["BATCH_MATMUL"] for vendor in ("Google's", "Chirale's")
    }
