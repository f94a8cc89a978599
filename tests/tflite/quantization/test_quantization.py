"""Quantized exports: accuracy in each mode, calibration data formats, and rejected models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_tcn_layers import TCN
from tests.support import oracle
from tests.support.export import EXPORT_KINDS, compute_relative_error, export_model, open_interpreter
from tests.support.models import (
    CACHED_MODELS,
    WINDOW,
    build_window_model,
    compute_expected_stream,
    make_series,
    make_tcn,
    run_stream,
    slice_steps,
)
from tests.support.oracle import build_sequential, make_random_array, randomize_weights, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
for_each_export_kind = pytest.mark.parametrize("kind", EXPORT_KINDS)
RECORDING = make_random_array(600, 3, seed=3)
WINDOWS = RECORDING[:576].reshape(-1, WINDOW, 3)


def compute_export_error(tflite_model, model, arrays):
    if tflite_model.metadata["kind"] == "window":
        x = slice_steps(arrays, 0, WINDOW)
        return compute_relative_error(tflite_model(x), to_numpy(model(x)))
    arrays = [x[:1] for x in arrays]
    return compute_relative_error(
        run_stream(tflite_model, arrays, [])[0], compute_expected_stream(model, arrays)[0]
    )


@for_each_export_kind
@pytest.mark.parametrize(
    ("mode", "max_error"), [("dynamic", 0.05), ("float16", 0.002), ("int8", 0.1), ("int16", 0.03)]
)
def test_quantized_model_is_smaller_and_accurate(tmp_path, kind, mode, max_error):
    model = build_window_model(TCN(32, 3, [1, 2]), layers.Dense(4))
    _, float_report = export_model(tmp_path, model, **EXPORT_KINDS[kind])
    tflite_model, report = export_model(
        tmp_path, model, quantize=mode, calibration=RECORDING, **EXPORT_KINDS[kind]
    )
    assert 0 < compute_export_error(tflite_model, model, [make_random_array(40, 60, 3)]) < max_error
    assert report.size_bytes < 0.75 * float_report.size_bytes
    if mode.startswith("int"):
        tensor_details = open_interpreter(report).get_tensor_details()
        assert not any("float" in str(details["dtype"]) for details in tensor_details)


@for_each_export_kind
def test_integer_state_starts_at_its_zero_point(tmp_path, kind):
    model, x = build_window_model(make_tcn(True)), make_random_array(1, WINDOW, 3)
    tflite_model, _ = export_model(
        tmp_path, model, quantize="int8", calibration=RECORDING, **EXPORT_KINDS[kind]
    )
    for _ in range(2):
        assert compute_relative_error(tflite_model(x), to_numpy(model(x))) < 0.05
        tflite_model.reset()


@for_each_export_kind
@pytest.mark.parametrize("mode", ["int8", "float16"])
def test_normalization_of_raw_sensor_units_preserves_accuracy(tmp_path, kind, mode):
    mean, std = np.array([0.01, 101_325, -5]), np.array([0.001, 300, 1])
    normalize, denormalize = (
        layers.Normalization(mean=mean, variance=std**2, invert=invert) for invert in (False, True)
    )
    model = build_window_model(
        normalize, layers.Rescaling(0.5, 0.1), make_tcn(), layers.Dense(3), denormalize
    )
    tflite_model, _ = export_model(
        tmp_path, model, quantize=mode, calibration=RECORDING * std + mean, **EXPORT_KINDS[kind]
    )
    x = (make_random_array(1, 200, 3) * std + mean).astype("float32")
    windows = np.stack([x[0, t : t + WINDOW] for t in range(200 - WINDOW + 1)])
    actual = tflite_model(windows) if kind == "window" else tflite_model(x)[0, tflite_model.warmup :]
    expected = to_numpy(model(windows))
    assert compute_relative_error((actual - mean) / std, (expected - mean) / std) < 0.08


INTEGER_MODELS = {
    "gated and separable": CACHED_MODELS["options"],
    "buffered window": lambda: build_window_model(make_tcn(dilations=None)),
    "tokens": lambda: build_sequential((WINDOW,), layers.Embedding(5, 3), make_tcn()),
    "masked": lambda: build_window_model(layers.Masking(), make_tcn()),
    "layer norm": lambda: build_window_model(TCN(16, 3, [1, 2], normalization="layer")),
    "lstm": lambda: build_window_model(make_tcn(True), layers.LSTM(3)),
}


@pytest.mark.parametrize("kind", ["window", "internal"])
@pytest.mark.parametrize("name", INTEGER_MODELS)
def test_int8_is_accurate_for_each_architecture(tmp_path, name, kind):
    model = INTEGER_MODELS[name]()
    data = make_series(model, 400, batch=1)[0]
    tflite_model, _ = export_model(
        tmp_path, model, quantize="int8", calibration=data, tolerance=0.25, **EXPORT_KINDS[kind]
    )
    assert compute_export_error(tflite_model, model, make_series(model, 60, batch=30)) < 0.15


@pytest.mark.parametrize("shape", [(640, 2), (40, 16, 2)])
def test_unbounded_stream_is_calibrated_with_full_ring_buffers(tmp_path, shape):
    tcn = TCN([4] * 5, 2, stateful=True, return_sequences=True, kernel_initializer="he_normal", seed=2)
    model = keras.Sequential([keras.Input((16, 2), batch_size=4), tcn])
    x = 2 + np.sin(np.arange(640) / 9)[:, None] + 0.1 * make_random_array(640, 2)
    tflite_model, _ = export_model(
        tmp_path, model, streaming=True, quantize="int16", calibration=x.reshape(shape)
    )
    assert compute_relative_error(tflite_model(x[None]), oracle.compute_tcn_sequence(tcn, x[None])) < 0.03


def test_recording_in_uneven_segments_yields_the_same_scales(tmp_path):
    model = build_window_model(make_tcn())
    dataset = tf.data.Dataset.from_tensor_slices(RECORDING).batch(64)
    _, array_report = export_model(tmp_path, model, quantize="int8", calibration=RECORDING)
    _, dataset_report = export_model(tmp_path, model, quantize="int8", calibration=dataset)
    assert dataset_report.outputs == array_report.outputs


def test_calibration_data_for_multiple_inputs_is_matched_by_name(tmp_path):
    series, static = keras.Input((WINDOW, 3), name="series"), keras.Input((2,), name="static")
    x = layers.Concatenate()([series, layers.RepeatVector(WINDOW)(static)])
    model = randomize_weights(keras.Model([series, static], make_tcn()(x)))
    data = {"static": make_random_array(len(WINDOWS), 2), "series": WINDOWS}
    np.savez(tmp_path / "data.npz", **data, labels=np.zeros(3))
    for calibration in (tmp_path / "data.npz", tf.data.Dataset.from_tensor_slices((data, WINDOWS)).batch(5)):
        tflite_model, _ = export_model(
            tmp_path, model, quantize="int8", calibration=calibration, streaming=True
        )
        actual = tflite_model({name: values[:1] for name, values in data.items()})[:, -1]
        assert compute_relative_error(actual, to_numpy(model(data))[:1]) < 0.1
    with pytest.raises(ValueError, match="by name"):
        export_model(tmp_path, model, quantize="int8", calibration=WINDOWS)


def test_every_calibration_format_yields_the_same_scales(tmp_path):
    model, integer_windows = build_window_model(make_tcn()), np.round(WINDOWS * 20)
    labels = np.zeros(len(integer_windows))
    np.save(tmp_path / "data.npy", np.asfortranarray(integer_windows.astype(">i2")))
    np.savez_compressed(tmp_path / "data.npz", X_train=integer_windows, y_train=labels)
    dataset = tf.data.Dataset.from_tensor_slices((integer_windows, labels))
    sources = [
        integer_windows.astype("float64"),
        (integer_windows, labels),
        list(integer_windows),
        (integer_windows.tolist(), labels),
        lambda: ([x[None]] for x in integer_windows),
        dataset,
        dataset.batch(7),
        str(tmp_path / "data.npy"),
        tmp_path / "data.npz",
    ]
    scales = [
        export_model(tmp_path, model, quantize="int8", calibration=source)[1].outputs for source in sources
    ]
    assert all(actual == scales[0] for actual in scales)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_random_array(9, WINDOW, 4), r"\(windows, 16, 3\), or \(steps, 3\)"),
        (make_random_array(9, WINDOW + 1, 3), "windows of 16 steps"),
        (make_random_array(10, 3), "windows of 16 steps"),
        (WINDOWS * np.nan, "NaN"),
        (WINDOWS[:0], "empty"),
        ([], "empty"),
        (WINDOWS.astype(str), "numeric"),
        ([WINDOWS[0], WINDOWS[0, :, 1:]], "differ in shape"),
        (7, "must be an array"),
        ("data.xlsx", "no such file"),
        ("missing.npy", "Cannot read"),
    ],
)
def test_invalid_calibration_data_raises_descriptive_error(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        export_model(tmp_path, build_window_model(make_tcn()), quantize="int8", calibration=data)


def test_calibration_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", WINDOWS.astype(object))
    np.savez(tmp_path / "a.npz", WINDOWS.astype(object))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match="never unpickled"):
            export_model(
                tmp_path, build_window_model(make_tcn()), quantize="int8", calibration=tmp_path / name
            )


def test_excessive_quantization_error_is_rejected_with_the_layer_name(tmp_path):
    amplify = layers.Dense(3, use_bias=False, name="amplify")
    discard = layers.Dense(3, use_bias=False, name="discard")
    model = build_window_model(layers.Dense(3), amplify, layers.Activation("leaky_relu"), discard, make_tcn())
    amplify.set_weights([np.diag([1e3, 1, 1])])
    discard.set_weights([np.diag([0, 1, 1])])
    with pytest.raises(ValueError, match=r"RMS error.*layer '(amplify|discard)'.*'float16' the model passes"):
        export_model(tmp_path, model, quantize="int8", calibration=RECORDING)
    _, report = export_model(tmp_path, model, quantize="int8", calibration=RECORDING, tolerance=9)
    assert report.accuracy[0].relative_rms > 0.15


def test_loss_of_a_rare_class_is_reported_and_rejected(tmp_path):
    """Class 2 differs from class 1 by less than one int8 step of the input."""
    head = layers.Dense(3, activation="softmax")
    model = build_sequential((4, 2), layers.GlobalAveragePooling1D(), head)
    head.set_weights([np.array([[-1, 1, 1], [0, 0, 100.0]]), np.array([0, 0, -0.05])])
    x = np.zeros((800, 4, 2))
    x[::2, :, 0], x[1::2, :, 0], x[:60:2, :, 1] = 5, -5, 0.001
    with pytest.raises(ValueError, match="loses class 2"):
        export_model(tmp_path, model, quantize="int8", calibration=x)
    _, report = export_model(tmp_path, model, quantize="int8", calibration=x, tolerance=1)
    common, _, rare = report.accuracy[0].classes
    assert common.agreed == common.samples > 50
    assert f"agrees on 0 of {rare.samples}" in str(report)


def test_op_without_integer_kernel_is_rejected(tmp_path):
    x = keras.Input((WINDOW, 3))
    model = keras.Model(x, make_tcn()(keras.ops.sin(x)))
    with pytest.raises(ValueError, match="SIN in layer"):
        export_model(tmp_path, model, quantize="int16", calibration=RECORDING)


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_int16_prelu_preserves_its_slope(tmp_path, target):
    prelu = layers.PReLU(keras.initializers.Constant(0.08), shared_axes=[1])
    model = keras.Sequential([keras.Input((WINDOW, 3)), layers.Conv1D(8, 3), prelu, layers.Conv1D(4, 3)])
    tflite_model, _ = export_model(tmp_path, model, quantize="int16", calibration=RECORDING, target=target)
    assert compute_relative_error(tflite_model(WINDOWS), to_numpy(model(WINDOWS))) < 0.015
