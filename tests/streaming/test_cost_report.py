"""The units and wording of `Stream.reason`, which the export report also prints."""

from keras import layers

from keras_tcn_layers import Stream
from tests.support.models import build_window_model, make_tcn


def test_cost_is_per_window_when_a_window_returns_several_outputs():
    model = build_window_model(layers.Conv1D(5, 2))
    assert Stream(model).reason.startswith(f"each output costs {2 * 3 * 5} multiply-accumulates")
    reason = Stream(model, every=4, span=4).reason
    assert reason.startswith(f"each window returns 4 outputs and costs {4 * 2 * 3 * 5} multiply-accumulates")


def test_unknown_cost_names_the_layer_and_not_the_report():
    reason = Stream(build_window_model(make_tcn(True), layers.LSTM(4, name="memory"))).reason
    assert "'memory'" in reason and "no cost estimate" in reason and "report" not in reason
