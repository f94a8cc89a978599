"""Parsing and serialization of exported models."""

from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated as schema
from keras import layers

from keras_tcn_layers import TFLiteModel
from keras_tcn_layers.tflite.ir import flatbuffer
from tests.support.export import export_model
from tests.support.models import build_window_model, make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"quantize": "float16"}])
def test_model_with_loops_or_variables_round_trips_byte_for_byte(tmp_path, options):
    model, x = build_sequential((70, 3), make_tcn(True), layers.GRU(2)), make_random_array(1, 70, 3)
    _, report = export_model(tmp_path, model, **options)
    content = Path(report.path).read_bytes()
    reserialized = flatbuffer.serialize_module(flatbuffer.parse_module(content))
    assert reserialized == content
    assert report.ops["WHILE"]
    assert_close(TFLiteModel(reserialized)(x).reshape(-1, 2)[-1:], model(x), 0.01)


def test_every_buffer_is_aligned_to_16_bytes(tmp_path):
    options = {"quantize": "int16", "calibration": make_random_array(200, 3), "c_dir": tmp_path / "c"}
    _, report = export_model(tmp_path, build_window_model(make_tcn(), layers.Dense(3)), **options)
    model = schema.Model.GetRootAs(Path(report.path).read_bytes())
    tables = [model.Buffers(i)._tab for i in range(1, model.BuffersLength())]
    assert len(tables) > 10
    assert {table.Vector(table.Offset(4)) % 16 for table in tables} == {0}
