"""Exports for TFLite Micro, run in its interpreter."""

import importlib.util
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN
from keras_tcn_layers.tflite.targets.micro.interpreter import MicroModel
from tests.support.export import EXPORT_KINDS, compute_relative_error, export_model, needs_micro, read_graph
from tests.support.models import CACHED_MODELS, WINDOW, build_window_model, make_series, make_tcn, slice_steps
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    to_numpy,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
RECORDING = make_random_array(400, 3, seed=3)
MODEL_NAMES = ["dilated", "same", "options", "stock", "tokens"]
CASES_WITH_QUANTIZED_WEIGHTS = [("float16", name) for name in MODEL_NAMES] + [
    ("dynamic", name) for name in ("dilated", "same")
]


@needs_micro
@pytest.mark.parametrize("kind", EXPORT_KINDS)
@pytest.mark.parametrize("mode", [None, "int8", "int16"])
def test_each_export_kind_matches_keras_before_and_after_reset(tmp_path, kind, mode):
    model, x = build_window_model(make_tcn(True), layers.Dense(2)), make_random_array(1, WINDOW, 3)
    _, report = export_model(
        tmp_path, model, target="micro", quantize=mode, calibration=RECORDING, **EXPORT_KINDS[kind]
    )
    assert report.micro.variables == (4 if kind == "internal" else 0)
    micro_model = MicroModel(Path(report.path).read_bytes(), report.micro.arena_size_desktop)
    for _ in range(2):
        assert compute_relative_error(micro_model(x), to_numpy(model(x))) < (0.06 if mode else 1e-5)
        micro_model.reset()


@needs_micro
@pytest.mark.parametrize("mode", [None, "dynamic", "float16", "int8"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_litert_model_is_correct_on_micro_or_fails_to_load(tmp_path, name, mode):
    builders = {
        "dilated": lambda: build_sequential((None, 3), TCN(32, 3, [2], return_sequences=True)),
        "same": lambda: build_window_model(
            layers.Conv1D(32, 3, dilation_rate=2, padding="same"),
            layers.DepthwiseConv1D(33, padding="same"),
            layers.Dense(64),
        ),
        "tokens": lambda: build_sequential((WINDOW,), layers.Embedding(500, 8), make_tcn()),
    }
    model = {**CACHED_MODELS, **builders}[name]()
    data = make_series(model, WINDOW, batch=40)
    tflite_model, report = export_model(
        tmp_path, model, length=WINDOW, quantize=mode, calibration=data[0], tolerance=1
    )
    content, x = Path(report.path).read_bytes(), slice_steps(data, 0, WINDOW)
    # The other models load because kernels that are small, or that read the raw input, stay in float32.
    if (mode, name) in CASES_WITH_QUANTIZED_WEIGHTS:
        with pytest.raises(RuntimeError):
            MicroModel(content, 10**6)
    else:
        assert_close(MicroModel(content, 10**6)(x), tflite_model(x), 0.05 if mode == "int8" else 1e-4)


@pytest.mark.parametrize(
    ("make_layers", "options", "message"),
    [
        (lambda: [make_tcn()], {"quantize": "dynamic"}, "cannot run dynamic"),
        (lambda: [make_tcn(activation="gelu", name="t")], {}, "GELU, from layer 't'"),
        (lambda: [layers.Masking(), make_tcn(True)], {}, "REDUCE_ANY"),
    ],
)
def test_error_names_the_unsupported_op_or_mode(tmp_path, make_layers, options, message):
    with pytest.raises(ValueError, match=message):
        export_model(tmp_path, build_window_model(*make_layers()), target="micro", **options)


@needs_micro
def test_long_chunks_respect_the_concatenation_input_limit(tmp_path):
    model, x = build_window_model(make_tcn(dilations=None)), make_random_array(1, 24, 3)
    _, report = export_model(tmp_path, model, target="micro", streaming=True, chunk=12)
    micro_model = MicroModel(Path(report.path).read_bytes(), report.micro.arena_size_desktop)
    assert_close(micro_model(x)[:, -1], model(x[:, -WINDOW:]))


@needs_micro
@pytest.mark.parametrize("kind", EXPORT_KINDS)
def test_arena_estimate_matches_the_interpreter_allocation(tmp_path, capfd, kind):
    """Tensor memory is independent of pointer size, so the desktop interpreter can validate it."""
    model = build_sequential((60, 3), TCN(24, return_sequences=True), layers.GlobalAveragePooling1D())
    _, report = export_model(tmp_path, model, target="micro", **EXPORT_KINDS[kind])
    content, arena_size = Path(report.path).read_bytes(), report.micro.arena_size
    MicroModel(content, report.micro.arena_size_desktop)._interpreter.print_allocations()
    total_bytes, tensor_bytes = map(
        int, re.findall(r"Arena allocation (?:total|head) (\d+)", capfd.readouterr().err)
    )
    assert tensor_bytes < arena_size
    assert 0.7 * arena_size < total_bytes < 1.25 * arena_size
    assert report.micro.arena_size_desktop < 1.5 * total_bytes


@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
@pytest.mark.parametrize("layer_class", [layers.Conv1D, layers.DepthwiseConv1D])
def test_dilation_of_a_convolution_subclass_is_removed(tmp_path, layer_class, padding):
    if (layer_class, padding) == (layers.DepthwiseConv1D, "causal"):
        layer_class, padding = layers.SeparableConv1D, "valid"
    sizes = (4,) if layer_class is layers.DepthwiseConv1D else (5, 4)
    subclass = type("CustomConvolution", (layer_class,), {})
    model = build_window_model(subclass(*sizes, padding=padding, dilation_rate=3))
    x = make_random_array(2, WINDOW, 3)
    tflite_model, report = export_model(tmp_path, model, target="micro")
    assert {op.options.get("dilation_w_factor", 1) for op in read_graph(report).ops} == {1}
    assert_close(tflite_model(x), model(x))


def test_export_without_interpreter_is_reported_and_still_validates_ops(tmp_path, monkeypatch):
    _, verified_report = export_model(
        tmp_path, build_window_model(make_tcn()), target="micro", streaming=True
    )
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *args: None if name == "tflite_micro" else find_spec(name, *args),
    )
    _, report = export_model(tmp_path, build_window_model(make_tcn()), target="micro", streaming=True)
    assert "NOT RUN" in str(report)
    assert report.micro.arena_size == verified_report.micro.arena_size
    embedding_model = build_sequential((WINDOW,), layers.Embedding(5, 3, name="table"), make_tcn())
    with pytest.raises(ValueError, match="GATHER in int16, from layer 'table'"):
        export_model(
            tmp_path, embedding_model, target="micro", quantize="int16", calibration=np.arange(99) % 5
        )


@needs_micro
@pytest.mark.parametrize("mode", [None, "int8", "int16"])
def test_forecast_with_future_covariates_matches_keras(tmp_path, mode):
    past, covariates = keras.Input((WINDOW, 3)), keras.Input((12, 2))
    future = layers.Concatenate()([layers.RepeatVector(12)(make_tcn()(past)), covariates])
    model = randomize_weights(keras.Model([past, covariates], make_tcn(True, (1,))(future)))
    data = [make_random_array(60, WINDOW, 3), make_random_array(60, 12, 2, seed=1)]
    _, report = export_model(tmp_path, model, target="micro", quantize=mode, calibration=data)
    micro_model = MicroModel(Path(report.path).read_bytes(), report.micro.arena_size_desktop)
    assert compute_relative_error(micro_model(data), to_numpy(model(data))) < (0.06 if mode else 1e-5)
