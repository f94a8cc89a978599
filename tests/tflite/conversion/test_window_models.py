import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, tree

from keras_tcn_layers import TCN, TFLiteModel, export_tflite
from tests.support import oracle
from tests.support.export import EXPORT_KINDS, export_model, open_interpreter
from tests.support.models import (
    CACHED_MODELS,
    RECOMPUTING_MODELS,
    WINDOW,
    build_window_model,
    make_series,
    make_tcn,
    slice_steps,
)
from tests.support.oracle import assert_close, build_sequential, make_random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODELS = CACHED_MODELS | {name: build for name, (build, *_) in RECOMPUTING_MODELS.items()}


@pytest.mark.parametrize("name", MODELS)
def test_window_model_matches_keras_at_any_batch_size(tmp_path, name):
    model = MODELS[name]()
    lite, report = export_model(tmp_path, model, batch_size=2, length=WINDOW)
    x = slice_steps(make_series(model, WINDOW, batch=5), 0, WINDOW)
    x = x[:2] if name == "scaled by its peak" else x  # That one mixes the rows of a batch.
    tree.map_structure(assert_close, lite(x), model(x))
    assert not {"SPACE_TO_BATCH_ND", "CUSTOM", "VAR_HANDLE", "SHAPE"} & set(report.ops)


@pytest.mark.parametrize("normalization", ["weight", "batch"])
@pytest.mark.parametrize("sequences", [False, True])
def test_norms_are_folded_and_the_keras_model_is_unmodified(tmp_path, normalization, sequences):
    model = build_window_model(
        make_tcn(sequences, normalization=normalization, dropout=0.5, dtype="mixed_float16")
    )
    config, weights, x = model.get_config(), model.get_weights(), make_random_array(3, WINDOW, 3)
    lite, report = export_model(tmp_path, model)
    assert set(report.ops) <= {"ADD", "CONV_2D", "PAD", "RESHAPE", "SLICE"}
    assert {d["dtype"] for d in open_interpreter(report).get_tensor_details()} == {np.float32, np.int32}
    expected = oracle.compute_tcn_sequence(model.layers[0], x)
    assert_close(lite(x), expected if sequences else expected[:, -1])
    assert model.get_config() == config
    tree.map_structure(np.testing.assert_array_equal, model.get_weights(), weights)


def test_report_counts_only_the_required_steps(tmp_path, capsys):
    model = build_sequential((None, 3), make_tcn(), layers.Dense(2))
    report = export_tflite(model, tmp_path / "m.tflite", length=1000)
    first, second, shortcut, head = 11 * 3 * 12 + 5 * 3 * 16, (3 + 1) * 3 * 16, 5 * 12, 8
    assert report.multiply_accumulates == first + second + shortcut + head
    assert (report.receptive_field, report.size_bytes) == (13, (tmp_path / "m.tflite").stat().st_size)
    assert json.loads(json.dumps(report.as_dict()))["inputs"][0]["shape"] == [1, 1000, 3]
    assert capsys.readouterr().out == f"{report}\n"


def test_long_recurrence_is_not_unrolled(tmp_path):
    model, x = build_sequential((100, 3), make_tcn(True), layers.LSTM(3)), make_random_array(2, 100, 3)
    assert_close(export_model(tmp_path, model)[0](x), model(x))


def test_signature_runner_finds_inputs_by_name(tmp_path):
    model = CACHED_MODELS["branches"]()
    x = dict(zip(("series", "other", "static"), make_series(model, WINDOW, batch=1), strict=True))
    actual = open_interpreter(export_model(tmp_path, model)[1]).get_signature_runner()(**x)
    tree.map_structure(assert_close, actual, model(list(x.values())))


@pytest.mark.parametrize("kind", ["window", "external"])
@pytest.mark.parametrize("sequences", [False, True])
def test_model_is_compatible_with_gpu_delegates(tmp_path, capsys, kind, sequences):
    _, report = export_model(
        tmp_path, build_window_model(make_tcn(sequences), layers.Dense(2)), **EXPORT_KINDS[kind]
    )
    tf.lite.experimental.Analyzer.analyze(report.path, gpu_compatibility=True)
    assert "looks compatible with GPU delegate" in capsys.readouterr().out


class Unconvertible(layers.Layer):
    def call(self, x):
        return tf.math.igamma(x * x + 1, x * x)


class MismatchedWhenConverted(layers.Layer):
    """Wrong once traced, and only where `where` holds."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def call(self, x):
        return x if tf.executing_eagerly() else x + ops.cast(self.where(x), x.dtype)


def build_diverged_model():
    model = build_window_model(make_tcn())
    model.weights[0].assign(model.weights[0] * np.nan)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: build_sequential((None, 3), make_tcn()), {}, "Pass `length`"),
        (lambda: build_sequential((None, 3), make_tcn()), {"length": 10**9}, "length=1000000000"),
        (lambda: build_sequential((10**9, 3), make_tcn(True)), {}, "1000000000"),
        (lambda: build_window_model(make_tcn()), {"length": 8}, "fixed window"),
        (lambda: build_window_model(make_tcn()), {"every": 2}, "streaming=True"),
        (lambda: build_window_model(make_tcn()), {"streaming": True, "every": 2, "chunk": 3}, "chunk=4"),
        (lambda: build_window_model(make_tcn()), {"quantize": "int4"}, "'int8'"),
        (lambda: build_window_model(make_tcn()), {"quantize": "int8"}, "Pass `calibration`"),
        (lambda: build_window_model(make_tcn()), {"tolerance": 0}, "Raise `tolerance`"),
        (lambda: build_sequential((4, 3), make_tcn(stateful=True), batch_size=1), {}, "streaming=True"),
        (lambda: build_window_model(TCN(4, dtype="float64")), {}, "float64"),
        (build_diverged_model, {}, "diverged"),
        (lambda: build_window_model(make_tcn(), Unconvertible(name="odd")), {}, "'odd'.*Igamma"),
        (
            lambda: build_window_model(MismatchedWhenConverted(lambda x: x > 1), make_tcn()),
            {},
            "differs from Keras",
        ),
        # These two go wrong only on high token ids, and only on padding.
        (
            lambda: build_sequential(
                (16,), MismatchedWhenConverted(lambda x: x == 3), layers.Embedding(5, 3), make_tcn()
            ),
            {},
            "differs",
        ),
        (
            lambda: build_window_model(
                MismatchedWhenConverted(lambda x: x == 0), layers.Masking(), make_tcn()
            ),
            {},
            "differs from Keras",
        ),
    ],
)
def test_failed_export_preserves_existing_file(tmp_path, build, options, message):
    (tmp_path / "model.tflite").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        export_model(tmp_path, build(), **options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("name", ["missing/m.tflite", "m.keras", "."])
def test_invalid_output_path_is_rejected(tmp_path, name):
    with pytest.raises(ValueError, match=r"Cannot write|\.tflite"):
        export_tflite(build_window_model(make_tcn()), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_other_files_are_rejected_by_the_runtime(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    function = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((1, 2)))
    with pytest.raises(ValueError, match="not written by export_tflite"):
        TFLiteModel(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
    export_model(tmp_path, build_window_model(make_tcn()))
    content = (tmp_path / "model.tflite").read_bytes()
    with pytest.raises(ValueError, match="Upgrade"):
        TFLiteModel(content.replace(b'"format":1', b'"format":9'))
    with pytest.raises(ValueError, match="Cannot run"):
        TFLiteModel(content[: len(content) // 2])
