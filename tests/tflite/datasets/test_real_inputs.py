"""A verified TFLite model is accurate on every channel, on extreme inputs, and with any interpreter."""

import itertools

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_tcn_layers import TCN, ExportError, Stream
from tests.support.export import (
    EXPORT_KINDS,
    compute_max_channel_error,
    export_model,
    make_sliding_windows,
    run_on_windows,
    run_without_metadata,
)
from tests.support.models import WINDOW, build_window_model, make_tcn
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    to_numpy,
)

pytestmark = pytest.mark.slow

parametrize_export_kind = pytest.mark.parametrize("kind", EXPORT_KINDS)
CALIBRATION_ROWS = make_random_array(1500, 2, seed=3)
TEST_ROWS = make_random_array(300, 2, seed=4)
MEAN = np.float32([800, 21])
STD = np.float32([50, 0.5])


def build_model(*model_layers, feature_count=2):
    return build_sequential((WINDOW, feature_count), *model_layers)


def make_normalization():
    return layers.Normalization(mean=MEAN, variance=STD**2)


def scale_outputs(dense, scales, offsets=0):
    """Change the weights of `dense` so that it computes `y * scales + offsets` instead of `y`."""
    kernel, bias = dense.get_weights()
    dense.set_weights([kernel * scales, bias * scales + offsets])


def fold_input_scales(block, scales):
    """Divide the input kernels of `block` by `scales`, so that it expects inputs of that magnitude."""
    for conv in (block.convs[0], block.projection):
        conv.kernel.assign(to_numpy(conv.kernel) / np.float32(scales)[:, None])


def compute_error(tflite_model, model, recording):
    """Return the largest per-channel error of `tflite_model` against `model` on `recording`."""
    actual = run_on_windows(tflite_model, recording)
    expected = to_numpy(model(make_sliding_windows(recording, WINDOW)))
    return compute_max_channel_error(actual, expected)


@parametrize_export_kind
@pytest.mark.parametrize("mode", ["int8", "int16"])
def test_linear_head_has_per_channel_output_scales(tmp_path, kind, mode):
    model = build_model(TCN(16), layers.Dense(3))
    scale_outputs(model.layers[1], [100, 0.2, 1], [0, 0, 1000])
    tflite_model, report = export_model(
        tmp_path, model, quantize=mode, calibration=CALIBRATION_ROWS, **EXPORT_KINDS[kind]
    )
    assert compute_error(tflite_model, model, TEST_ROWS) < 0.1
    assert f"channel {report.accuracy[0].worst_channel}: an RMS error" in str(report)
    if kind == "window":
        x = make_sliding_windows(TEST_ROWS, WINDOW)
        assert compute_max_channel_error(run_without_metadata(report, x), to_numpy(model(x))) < 0.1


@pytest.mark.parametrize("head_type", ["reshape", "concatenate", "relu"])
def test_reshaped_concatenated_and_relu_heads_have_per_channel_output_scales(tmp_path, head_type):
    x = keras.Input((WINDOW, 2))
    features = TCN(16)(x)
    dense = layers.Dense(6, "relu" if head_type == "relu" else None)
    y = dense(features)
    if head_type == "reshape":
        y = layers.Reshape((3, 2))(y)
    elif head_type == "concatenate":
        y = layers.Concatenate()([y, layers.Dense(1, "sigmoid")(features)])
    model = randomize_weights(keras.Model(x, y))
    scale_outputs(dense, [100, 0.2] * 3, [300, 0.6] * 3)
    tflite_model, _ = export_model(tmp_path, model, quantize="int8", calibration=CALIBRATION_ROWS)
    assert compute_error(tflite_model, model, TEST_ROWS) < 0.12


def test_error_names_the_inaccurate_channel_and_suggests_int16(tmp_path):
    model = build_model(TCN(16), layers.Dense(2), layers.LeakyReLU())
    scale_outputs(model.layers[1], [100, 1])
    with pytest.raises(ExportError, match=r"channel 1 of output.*'int16' the model passes"):
        export_model(tmp_path, model, quantize="int8", calibration=CALIBRATION_ROWS)
    tflite_model, _ = export_model(tmp_path, model, quantize="int16", calibration=CALIBRATION_ROWS)
    assert compute_error(tflite_model, model, TEST_ROWS) < 0.15


@pytest.mark.parametrize("activation", [None, "relu", "softmax", "sigmoid"])
def test_constant_channel_and_rare_class_pass_verification(tmp_path, activation):
    model = build_model(TCN(16), layers.Dense(4, activation))
    scale_outputs(model.layers[1], [2, 2, 0, 2], [2, 2, 0.37, -9])
    tflite_model, _ = export_model(tmp_path, model, quantize="int8", calibration=CALIBRATION_ROWS)
    expected = model(make_sliding_windows(TEST_ROWS, WINDOW))
    assert_close(run_on_windows(tflite_model, TEST_ROWS), expected, 0.08)


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_unnormalized_inputs_need_no_metadata_unless_host_code_is_generated(tmp_path, target):
    model = build_model(make_normalization(), TCN(8), layers.Dense(1))
    options = {"quantize": "int8", "calibration": CALIBRATION_ROWS * STD + MEAN}
    x = make_sliding_windows(TEST_ROWS * STD + MEAN, WINDOW)
    expected = to_numpy(model(x))

    _, report = export_model(tmp_path, model, target=target, **options)
    assert not report.host_scales
    assert compute_max_channel_error(run_without_metadata(report, x), expected) < 0.1

    tflite_model, report = export_model(tmp_path, model, c_dir=tmp_path / "c", **options)
    assert report.host_scales
    assert report.inputs[0]["dtype"] == "int8"
    assert compute_max_channel_error(tflite_model(x), expected) < 0.1


@parametrize_export_kind
@pytest.mark.parametrize(("mode", "ratio"), [("dynamic", 1e3), ("float16", 1e8), ("int8", 1e3)])
def test_quantization_is_accurate_when_input_channel_scales_differ(tmp_path, kind, mode, ratio):
    scales = np.float32([ratio] + [1] * 7)
    model = build_model(TCN(64, normalization=None), layers.Dense(2), feature_count=8)
    fold_input_scales(model.layers[0].blocks[0], scales)
    data = make_random_array(900, 8) * scales if mode == "int8" else None
    tflite_model, _ = export_model(tmp_path, model, quantize=mode, calibration=data, **EXPORT_KINDS[kind])
    tolerance = 0.1 if mode == "int8" else 0.04
    assert compute_error(tflite_model, model, make_random_array(200, 8, seed=5) * scales) < tolerance


@parametrize_export_kind
def test_rare_spikes_are_not_clipped(tmp_path, kind):
    model = build_model(TCN(8), layers.Dense(1))
    data = make_random_array(10**6, 2)
    data[123_457::200_003, 1] = 20
    test_rows = TEST_ROWS[:31].copy()
    test_rows[15, 1] = 20
    tflite_model, report = export_model(
        tmp_path, model, quantize="int8", calibration=data, **EXPORT_KINDS[kind]
    )
    expected = to_numpy(model(make_sliding_windows(test_rows, WINDOW)))
    assert np.abs(run_on_windows(tflite_model, test_rows) - expected).max() < 0.1 * np.abs(expected).max()
    assert report.accuracy[0].extremes_rms < 0.15


@parametrize_export_kind
def test_error_names_the_row_and_column_of_an_outlier(tmp_path, kind):
    model = build_model(make_normalization(), TCN(8), layers.Dense(1))
    data = make_random_array(8000, 2) * STD + MEAN
    data[4321, 0] = 65535
    with pytest.raises(ExportError, match=r"65535 at row 4321, column 'lux'"):
        export_model(
            tmp_path, model, quantize="int8", calibration=data, columns=["lux", "t"], **EXPORT_KINDS[kind]
        )


@parametrize_export_kind
@pytest.mark.parametrize("mode", ["int8", "int16"])
@pytest.mark.parametrize("has_normalization", [False, True])
def test_mask_is_computed_from_the_unquantized_input(tmp_path, kind, mode, has_normalization):
    preprocessing = [make_normalization()] if has_normalization else []
    model = build_model(layers.Masking(), *preprocessing, TCN(8), layers.Dense(1))
    data, test_rows = (
        x * STD + MEAN if has_normalization else x.copy() for x in (CALIBRATION_ROWS, TEST_ROWS)
    )
    data[::7] = 0
    test_rows[::7] = 0
    # These rows are not padding, but become zero after normalization or quantization.
    test_rows[3::5] = MEAN if has_normalization else 0.005
    tflite_model, _ = export_model(tmp_path, model, quantize=mode, calibration=data, **EXPORT_KINDS[kind])
    assert compute_error(tflite_model, model, test_rows) < 0.12


def test_layer_normalization_is_accurate_in_int16(tmp_path):
    model = build_model(TCN(16, normalization="layer"), layers.Dense(2))
    tflite_model, _ = export_model(tmp_path, model, quantize="int16", calibration=CALIBRATION_ROWS)
    assert compute_error(tflite_model, model, TEST_ROWS) < 0.1


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("shape", [(1, 48, 2), (4, 32, 2)])
@pytest.mark.parametrize("dilations", [None, (1,)])
def test_resizing_the_input_tensor_raises(tmp_path, mode, shape, dilations):
    model = build_sequential((32, 2), TCN(8, dilations=dilations), layers.Dense(1))
    _, report = export_model(tmp_path, model, quantize=mode, calibration=CALIBRATION_ROWS)
    interpreter = Interpreter(report.path)
    with pytest.raises(RuntimeError):
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
        interpreter.allocate_tensors()
        interpreter.invoke()


@pytest.mark.parametrize("has_rescaling", [False, True])
@pytest.mark.parametrize("state", ["internal", "external"])
def test_non_finite_input_raises_and_leaves_the_state_unchanged(tmp_path, state, has_rescaling):
    preprocessing = [layers.Rescaling(2)] if has_rescaling else []
    model = build_model(*preprocessing, make_tcn(), layers.Dense(1))
    x = TEST_ROWS[None, :24]
    tflite_model, _ = export_model(
        tmp_path, model, quantize="int8", calibration=CALIBRATION_ROWS, streaming=True, state=state, every=4
    )
    expected = tflite_model(x)
    tflite_model.reset()
    first_outputs = tflite_model(x[:, :10])
    for step_count, value in itertools.product((1, 4, 7), (np.nan, np.inf, -np.inf)):
        invalid_input = make_random_array(1, step_count, 2)
        invalid_input[0, -1] = value
        with pytest.raises(ValueError, match="NaN"):
            tflite_model(invalid_input)
    np.testing.assert_array_equal(np.concatenate([first_outputs, tflite_model(x[:, 10:])], 1), expected)


@pytest.mark.parametrize("runtime", ["tflite", "keras"])
def test_invalid_token_id_raises_and_leaves_the_state_unchanged(tmp_path, runtime):
    model = build_sequential((WINDOW,), layers.Embedding(5, 3), make_tcn())
    x = np.arange(20)[None] % 5
    if runtime == "keras":
        stream = Stream(model, every=4)
    else:
        stream, _ = export_model(tmp_path, model, streaming=True, every=4)
    stream(x[:, :10])
    for invalid_ids in ([7], [1, 1, 1, 1, 1, 5]):
        with pytest.raises(ValueError, match="from 0 to 4"):
            stream([invalid_ids])
    assert_close(stream(x[:, 10:])[:, -1], model(x[:, -WINDOW:]))


@pytest.mark.parametrize("window_count", [2, 4])
@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_too_few_calibration_windows_raises_with_the_minimum_count(tmp_path, window_count, mode):
    model = build_window_model(make_tcn())
    with pytest.raises(ExportError, match=r"too little.*at least 32 windows"):
        export_model(tmp_path, model, quantize=mode, calibration=make_random_array(window_count, WINDOW, 3))


@parametrize_export_kind
@pytest.mark.parametrize("axis", [None, -1])
def test_normalized_input_without_feature_axis_is_accurate_in_int8(tmp_path, kind, axis):
    data = CALIBRATION_ROWS[:, 0] * 50 + 800
    normalization = layers.Normalization(axis)
    normalization.adapt(make_sliding_windows(data, WINDOW))
    model = build_sequential((WINDOW,), normalization, layers.Reshape((WINDOW, 1)), TCN(8), layers.Dense(1))
    tflite_model, _ = export_model(tmp_path, model, quantize="int8", calibration=data, **EXPORT_KINDS[kind])
    assert compute_error(tflite_model, model, TEST_ROWS[:, 0] * 50 + 800) < 0.12


def test_calibration_dict_with_integer_keys_is_rejected(tmp_path):
    data = {0: CALIBRATION_ROWS, 1: CALIBRATION_ROWS}
    with pytest.raises(ExportError, match=r"arrays named.*\[0, 1\]"):
        export_model(tmp_path, build_model(make_tcn()), quantize="int8", calibration=data)


def test_export_does_not_modify_the_model_even_temporarily(tmp_path):
    tcn = make_tcn(True, dtype="mixed_float16")
    gru = layers.GRU(2)
    recorded_settings = []

    class SettingsRecorder(layers.Layer):
        def call(self, x):
            recorded_settings.append((tcn.compute_dtype, gru.unroll))
            return x

    export_model(tmp_path, build_window_model(tcn, gru, SettingsRecorder()))
    assert set(recorded_settings) == {("float16", False)}


SCALES = st.sampled_from([1e-3, 0.2, 1, 1, 100, 1e4])


@settings(max_examples=10)
@given(
    input_scales=st.lists(SCALES, min_size=3, max_size=3),
    output_scales=st.lists(SCALES, min_size=1, max_size=3),
    mode=st.sampled_from(["int8", "int8", "int8", "int16", "dynamic", "float16"]),
    kind=st.sampled_from(list(EXPORT_KINDS)),
    spike_height=st.sampled_from([0, 12, 25, 2000]),
    model_options=st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, None, "leaky_relu"])),
    seed=st.integers(0, 99),
)
def test_export_is_either_rejected_or_accurate_on_unseen_data(
    tmp_path_factory, input_scales, output_scales, mode, kind, spike_height, model_options, seed
):
    has_masking, has_normalization, activation = model_options
    preprocessing = []
    if has_masking:
        preprocessing.append(layers.Masking())
    if has_normalization:
        mean = np.multiply(input_scales, 5)
        preprocessing.append(layers.Normalization(mean=mean, variance=np.square(input_scales)))
    tcn = TCN(24, normalization=None)
    head = layers.Dense(len(output_scales), activation)
    model = build_sequential((WINDOW, 3), *preprocessing, tcn, head, seed=seed)
    scale_outputs(head, output_scales)
    if not has_normalization:
        fold_input_scales(tcn.blocks[0], input_scales)

    def make_recording(step_count, seed, spike_steps):
        x = make_random_array(step_count, 3, seed=seed)
        x[spike_steps, 1] += spike_height
        if has_normalization:
            x = x + 5
        x = x * input_scales
        if has_masking:
            x *= make_random_array(step_count, 1, seed=seed + 1) > -1
        return np.float32(x)

    data = make_recording(3000, seed, slice(100, None, 1400))
    try:
        tflite_model, _ = export_model(
            tmp_path_factory.mktemp("export"), model, quantize=mode, calibration=data, **EXPORT_KINDS[kind]
        )
    except ExportError as error:
        assert "RMS error" in str(error)
        assert spike_height or activation
        return
    # Verification used other samples, so the error may be slightly above its tolerance here.
    assert compute_error(tflite_model, model, make_recording(600, seed + 2, slice(0))) < 0.18
    assert compute_error(tflite_model, model, make_recording(600, seed + 4, slice(20, None, 40))) < 0.18


@parametrize_export_kind
def test_masked_average_pooling_accepts_a_fully_padded_window(tmp_path, kind):
    model = build_model(layers.Masking(), make_tcn(True), layers.GlobalAveragePooling1D(), layers.Dense(2))
    tflite_model, _ = export_model(
        tmp_path, model, quantize="int16", calibration=CALIBRATION_ROWS, **EXPORT_KINDS[kind]
    )
    tflite_model(np.zeros((1, WINDOW, 2)))
    assert compute_error(tflite_model, model, TEST_ROWS * (make_random_array(300, 1) > -1)) < 0.1


@pytest.mark.parametrize("preprocessing", ["none", "normalization", "masking"])
def test_clipped_counts_inputs_outside_the_calibrated_range(tmp_path, preprocessing):
    preprocessing_layers = {
        "none": [],
        "normalization": [make_normalization()],
        "masking": [layers.Masking(), make_normalization()],
    }[preprocessing]
    model = build_model(*preprocessing_layers, make_tcn(), layers.Dense(1))
    mean, std = (0, 1) if preprocessing == "none" else (MEAN, STD)
    tflite_model, _ = export_model(
        tmp_path, model, quantize="int8", calibration=CALIBRATION_ROWS * std + mean, streaming=True
    )
    x = TEST_ROWS[None].clip(-2, 2)
    x[0, ::50] = [12, -12]
    x = x * std + mean
    if preprocessing == "masking":
        x[0, 7] = 0  # Padding is outside the calibrated range, but must not be counted.
    tflite_model(x)
    assert tflite_model.clipped == 12
