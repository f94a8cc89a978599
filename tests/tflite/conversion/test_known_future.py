"""Streaming files with a known-future input."""

import pytest

from keras_tcn_layers import ExportError
from tests.support.export import export_model
from tests.support.streams import build_known_future_model, check_known_future_backtest


def test_known_future_input_is_required_per_window(tmp_path):
    model = build_known_future_model()
    lite, _ = export_model(tmp_path, model, streaming=True, every=2)
    check_known_future_backtest(lite, model, every=2)


def test_chunk_of_several_windows_is_rejected(tmp_path):
    with pytest.raises(ExportError, match=r"own time axis.*chunk=4, every=1"):
        export_model(tmp_path, build_known_future_model(), streaming=True, chunk=4)
