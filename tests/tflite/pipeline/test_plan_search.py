"""The outputs, multiply-accumulate counts and RAM of the plans that streaming exports select."""

import re

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_tcn_layers import TCN, ExportError, TFLiteModel
from tests.support import graphs, oracle
from tests.support.export import compute_relative_error, export_model, make_sliding_windows, run_on_windows
from tests.support.models import make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array, to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
STATES = ["internal", "external"]


def count_state_bytes(tflite_model):
    rings = [(entry, ring) for entry in tflite_model.metadata["state"] for ring in entry["rings"]]
    rows = tflite_model.batch_size * np.array([ring["offsets"][0] for _, ring in rings])
    return rows @ [entry["width"] * np.dtype(entry["dtype"]).itemsize for entry, _ in rings]


@settings(max_examples=10)
@given(
    graphs.seeds,
    st.sampled_from([False, False, True]),
    st.sampled_from(STATES),
    st.sampled_from([1, 1, 2, 5]),
    st.sampled_from([None, None, 1, 1.5, 3]),
    st.sampled_from([None, None, None, "int16"]),
)
def test_generated_graph_stream_matches_keras(
    tmp_path_factory, seed, unbounded, state, windows_per_call, ram_factor, mode
):
    model, options = graphs.generate_model(seed, unbounded)
    directory = tmp_path_factory.mktemp("m")
    chunk = options["every"] * windows_per_call
    # A random model's batch normalization statistics do not match any data.
    export_options = {"streaming": True, "batch_size": 2, "state": state, "chunk": chunk, "check_data": False}
    if mode:
        calibration = graphs.to_model_inputs(model, graphs.make_recording(900, 1))
        export_options |= {"quantize": mode, "calibration": calibration, "tolerance": 1}
    if ram_factor:
        try:
            _, report = export_model(directory, model, max_ram=1, **options, **export_options)
        except ExportError as error:
            export_options["max_ram"] = int(ram_factor * int(re.search(r"Pass max_ram=(\d+)", str(error))[1]))
        else:
            # Only a stream without any state fits in one byte.
            assert "ASSIGN_VARIABLE" not in report.ops and not TFLiteModel(report.path).metadata["state"]
    tflite_model, _ = export_model(directory, model, **options, **export_options)
    x = graphs.make_recording(100 + -100 % chunk)
    expected = graphs.compute_expected_outputs(model, x, **options)
    actual = graphs.run_generated_stream(tflite_model, model, x, [3, 50])
    assert_close(actual[:, -expected.shape[1] :], expected, 0.05 if mode else 1e-4)
    if "max_ram" in export_options and state == "external":
        assert count_state_bytes(tflite_model) <= export_options["max_ram"]
    assert tflite_model.metadata["format"] == 1 + (options["span"] > 1 and len(model.output_shape) > 2)


@pytest.mark.parametrize("seed", range(8))
def test_generated_graph_window_model_matches_keras(tmp_path, seed):
    model, _ = graphs.generate_model(seed)
    x = graphs.make_recording(100, 6)
    x = graphs.to_model_inputs(model, x[:, : model.inputs[0].shape[1]])
    assert_close(export_model(tmp_path, model)[0](x), model(x))


def make_sequence_tcn(**options):
    return TCN([32] * 3, return_sequences=True, **options)


def make_separable_layers(*sizes):
    return [layers.SeparableConv1D(48, size, activation="relu") for size in sizes]


def make_pooled_layers(*widths):
    return [x for width in widths for x in (layers.Conv1D(width, 7, padding="same"), layers.MaxPooling1D(4))]


POOL = layers.GlobalAveragePooling1D
PLANNED_MODELS = {
    "default": ((98, 40), lambda: [TCN(32)], 1, 120_000),
    "A": ((256, 8), lambda: [TCN(64)], 1, 693_000),
    "A, every 16": ((256, 8), lambda: [TCN(64)], 16, 990_000),
    "B": ((1024, 3), lambda: [TCN(32)], 1, 234_000),
    "keras-tcn's": ((100, 3), lambda: [TCN([64] * 6, skip_sum=True)], 1, 616_000),
    "pooled": ((98, 40), lambda: [make_sequence_tcn(), POOL()], 1, 249_000),
    "cropped": ((98, 40), lambda: [make_sequence_tcn(), layers.Cropping1D((28, 0)), POOL()], 1, 20_500),
    "same": ((128, 9), lambda: [make_sequence_tcn(padding="same"), POOL()], 1, 239_000),
    "wake word": (
        (98, 40),
        lambda: [layers.Conv1D(32, 5, 3), *make_separable_layers(5, 7, 9, 9), layers.Flatten()],
        3,
        16_200,
    ),
    "MatchboxNet": ((98, 40), lambda: [*make_separable_layers(11, 13, 15, 17), POOL()], 1, 11_400),
    "pools": ((1024, 3), lambda: [*make_pooled_layers(16, 32, 32), POOL()], 64, 196_000),
}


@pytest.mark.parametrize("name", PLANNED_MODELS)
def test_published_architectures_stay_within_planned_macs(tmp_path, name):
    shape, make_layers, every, expected_macs = PLANNED_MODELS[name]
    _, report = export_model(
        tmp_path, build_sequential(shape, *make_layers()), streaming=True, state="external", every=every
    )
    assert report.cached and report.multiply_accumulates <= 1.15 * expected_macs


def test_max_ram_selects_fastest_plan_within_limit(tmp_path):
    model = build_sequential((256, 8), TCN(64))
    options = {"streaming": True, "state": "external"}
    for state_size, expected_macs in ((19_000, 1_670_000), (47_000, 957_000)):
        tflite_model, report = export_model(tmp_path, model, max_ram=4 * state_size, **options)
        assert (
            count_state_bytes(tflite_model) <= 4 * state_size
            and report.multiply_accumulates < 1.15 * expected_macs
        )
    with pytest.raises(ExportError, match=f"max_ram={255 * 8 * 4},"):
        export_model(tmp_path, model, max_ram=5000, **options)


def export_for_micro(directory, model, **options):
    options = {"streaming": True, "quantize": "int8", "c_dir": directory / "c", "tolerance": 1} | options
    calibration = make_random_array(300, model.input_shape[-1])
    _, report = export_model(directory, model, calibration=calibration, **options)
    return report


def test_firmware_is_cached_by_default_and_reported_trade_offs_are_accurate(tmp_path):
    model = build_sequential((64, 3), TCN(16), layers.Dense(1))
    default_report = export_for_micro(tmp_path, model)
    assert (default_report.kind, default_report.cached) == ("external", True)
    [smaller_plan] = default_report.trade_offs
    assert f"max_ram={smaller_plan.max_ram} would cost" in str(default_report)
    limited_report = export_for_micro(tmp_path, model, max_ram=smaller_plan.max_ram)
    assert limited_report.micro.total_ram <= smaller_plan.max_ram < default_report.micro.total_ram
    assert limited_report.micro.instructions == pytest.approx(smaller_plan.instructions, rel=0.1)
    assert max(other.max_ram for other in limited_report.trade_offs) > limited_report.micro.total_ram


def test_micro_default_ram_limit_is_64_kb(tmp_path):
    model = build_sequential((150, 2), TCN(24), layers.Dense(1))
    options = {"quantize": None, "target": "micro"}
    default_report, unlimited_report = (
        export_for_micro(tmp_path, model, max_ram=n, **options) for n in (None, 10**6)
    )
    assert (
        default_report.cached and default_report.micro.total_ram <= 64_000 < unlimited_report.micro.total_ram
    )
    assert default_report.multiply_accumulates > unlimited_report.multiply_accumulates


@pytest.mark.parametrize("state", STATES)
def test_max_ram_suggested_by_error_is_sufficient(tmp_path, state):
    model = build_sequential((20, 3), TCN(8), layers.Dense(1))
    with pytest.raises(ExportError) as error_info:
        export_for_micro(tmp_path, model, max_ram=1000, state=state)
    min_ram = int(re.search(r"Pass max_ram=(\d+)", str(error_info.value))[1])
    assert 1000 < export_for_micro(tmp_path, model, max_ram=min_ram, state=state).micro.total_ram <= min_ram


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("name", ["default", "same", "wake word"])
def test_int8_planned_model_matches_keras(tmp_path, name, state):
    (steps, width), make_layers, every, _ = PLANNED_MODELS[name]
    model = build_sequential((steps, width), *make_layers(), layers.Dense(3))
    test_series = make_random_array(steps + 201, width, seed=1)
    if name == "wake word":
        # Without larger kernels, the biases dominate the signal.
        for layer in model.layers[1:5]:
            layer.depthwise_kernel.assign(layer.depthwise_kernel * 9)
    calibration = make_random_array(1500, width) * np.sin(np.arange(1500) / 50)[:, None]
    test_series *= np.sin(np.arange(len(test_series)) / 50)[:, None]
    tflite_model, _ = export_model(
        tmp_path, model, streaming=True, state=state, every=every, quantize="int8", calibration=calibration
    )
    expected = to_numpy(model(make_sliding_windows(test_series, steps)[-steps % every :: every]))
    assert compute_relative_error(run_on_windows(tflite_model, test_series), expected) < 0.1


def test_builtin_layers_lower_without_intermediate_reshapes(tmp_path):
    x = h = keras.Input((None, 1))
    for dilation in (1, 4, 64, 256):
        z = layers.Conv1D(8, 3, padding="causal", dilation_rate=dilation)(h)
        z = layers.Activation("tanh")(layers.Add()([z, layers.Conv1D(8, 1)(x)]))
        h = layers.Dense(8)(layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(8, 1)(z)))) + z
    _, report = export_model(
        tmp_path, oracle.randomize_weights(keras.Model(x, h)), streaming=True, unbounded=True, chunk=64
    )
    assert report.ops["RESHAPE"] <= 3 and "MUL" not in report.ops


def test_long_internal_state_is_verified_without_filling_it_call_by_call(tmp_path):
    model = build_sequential((None, 2), make_tcn(True, (1, 6000)), layers.Dense(1))
    tflite_model, report = export_model(tmp_path, model, streaming=True, unbounded=True)
    x = make_random_array(1, 50, 2)
    assert report.kind == "internal"
    assert_close(tflite_model(x), model(x))


def test_stream_too_expensive_to_verify_is_rejected(tmp_path):
    model = build_sequential((500_000, 2), layers.Dense(8), layers.GlobalMaxPooling1D())
    with pytest.raises(ExportError, match=r"exceeds the limit.*every=\d+"):
        export_model(tmp_path, model, streaming=True)
