"""The derived attributes of hand-built nodes, compared with values calculated by hand."""

import math
from fractions import Fraction

import numpy as np
import pytest

from keras_tcn_layers.graph.lowering.geometry import AxisGeometry
from keras_tcn_layers.graph.nodes import (
    OpaqueNode,
    PerStepNode,
    RecurrentNode,
    SeriesNode,
    SlidingWindowNode,
    UnpackNode,
    ViewNode,
)
from keras_tcn_layers.layers.convolution import ConvWeights


def make_series(length=20, width=4):
    return SeriesNode(0, length, (width,), "float32")


def make_sliding_window(x, operator="average", **geometry):
    return SlidingWindowNode(None, x, operator, "float32", **geometry)


@pytest.mark.parametrize(
    ("geometry", "receptive_field", "lookahead", "padding_free_rows"),
    [
        # Row i reads samples i - 4, i - 2 and i.
        pytest.param({"size": 3, "dilation": 2, "start": -4, "length": 20}, 5, 0, range(4, 20), id="causal"),
        # Row i reads samples i - 2 to i + 2.
        pytest.param({"size": 5, "start": -2, "length": 20}, 5, 2, range(2, 18), id="same"),
        # Row i reads samples i to i + 3.
        pytest.param({"size": 4, "length": 17}, 4, 0, range(17), id="valid"),
        # Row i reads samples 2i - 1 to 2i + 3: row 0 reads sample -1, and row 9 reads samples 20 and 21.
        pytest.param({"size": 5, "stride": 2, "start": -1, "length": 10}, 5, 1, range(1, 9), id="strided"),
    ],
)
def test_sliding_window_attributes_follow_its_geometry(
    geometry, receptive_field, lookahead, padding_free_rows
):
    node = make_sliding_window(make_series(length=20), **geometry)
    assert node.receptive_field == receptive_field
    assert node.lookahead == lookahead
    assert node.padding_free_rows == padding_free_rows


def test_stride_multiplies_the_receptive_field_of_later_nodes():
    # Row i of `strided` reads samples 2i - 2 to 2i. Row i of `node` reads samples 2i - 6 to 2i.
    strided = make_sliding_window(make_series(length=20), size=3, stride=2, start=-2, length=10)
    node = make_sliding_window(strided, size=3, start=-2, length=10)
    assert (node.rate, node.period) == (2, 2)
    assert node.receptive_field == 7
    assert node.padding_free_rows == range(3, 10)


def test_lookahead_accumulates_over_centered_windows():
    first = make_sliding_window(make_series(length=20), size=3, start=-1, length=20)
    second = make_sliding_window(first, size=5, start=-2, length=20)
    assert second.lookahead == 3
    assert second.padding_free_rows == range(3, 17)
    assert ViewNode(None, second, length=17, start=0).lookahead == 0


def test_per_step_node_intersects_the_padding_free_rows_of_its_inputs():
    series = make_series(length=20)
    causal = make_sliding_window(series, size=7, start=-6, length=20)
    centered = make_sliding_window(series, size=3, start=-1, length=20)
    node = PerStepNode(None, [causal, centered], (4,), "float32", np.add, supports_any_rank=True)
    assert node.padding_free_rows == range(6, 19)
    assert node.lookahead == 1


def test_inputs_with_different_rates_leave_no_padding_free_rows():
    series = make_series(length=20)
    inputs = [ViewNode(None, series, length=10, start=0, stride=stride) for stride in (1, 2)]
    assert not PerStepNode(None, inputs, (4,), "float32", np.add, supports_any_rank=True).padding_free_rows


def test_unfolding_divides_the_rate_but_keeps_the_period():
    strided = make_sliding_window(make_series(length=21, width=4), size=3, stride=3, length=7)
    view = ViewNode(None, strided, length=14, start=0, fold=2)
    assert view.shape == (2,)
    assert (view.rate, view.period) == (Fraction(3, 2), 3)
    assert view.padding_free_rows == range(14)


@pytest.mark.parametrize(
    ("pool_type", "expected"), [("average", [-1, 0, 1, 18, 19, 20]), ("max", [0, 0, 1, 18, 19, 19])]
)
def test_only_max_pooling_reads_the_nearest_row_instead_of_padding(pool_type, expected):
    series = make_series(length=20)
    node = make_sliding_window(series, pool_type, size=3, start=-1, length=20)
    assert node.get_required_rows(np.array([0, 19]), series).tolist() == expected


@pytest.mark.parametrize(
    ("groups", "width", "macs"),
    [
        pytest.param([ConvWeights(np.zeros((3, 4, 5)))], 5, 60, id="regular"),
        pytest.param([ConvWeights(np.zeros((3, 2, 5)))] * 2, 10, 60, id="grouped"),
        pytest.param([ConvWeights(np.zeros((3, 4, 2)), depthwise=True)], 8, 24, id="depthwise"),
    ],
)
def test_convolution_width_and_macs_follow_its_kernels(groups, width, macs):
    node = make_sliding_window(make_series(width=4), groups, size=3, length=18)
    assert (node.width, node.macs) == (width, macs)


def test_opaque_node_on_the_last_rows_has_a_finite_receptive_field():
    # The last 3 rows are 2 samples apart and each reads 4 samples, so they cover 4 + 2 * 2 samples.
    strided = make_sliding_window(make_series(length=20), size=4, stride=2, length=9)
    node = OpaqueNode(None, [ViewNode(None, strided, length=3, start=6)], np.sum)
    assert node.receptive_field == 8
    assert not node.padding_free_rows


def test_recurrent_and_whole_window_nodes_have_an_infinite_receptive_field():
    series = make_series()
    assert RecurrentNode(None, [series], [4], "float32", None, is_unrolled=True).receptive_field == math.inf
    assert OpaqueNode(None, [series], np.sum, has_sequence_input=True).receptive_field == math.inf


def test_infinite_lookahead_is_not_removed_by_cropping():
    opaque = OpaqueNode(None, [make_series(length=20)], np.flip, has_sequence_input=True)
    rows = UnpackNode(opaque, 20, (4,), "float32", lookahead=math.inf)
    assert ViewNode(None, rows, length=5, start=0).lookahead == math.inf


@pytest.mark.parametrize(
    ("padding", "output_length", "left_padding"), [("valid", 6, 0), ("same", 10, 2), ("causal", 10, 4)]
)
def test_axis_geometry_follows_keras_padding_rules(padding, output_length, left_padding):
    axis = AxisGeometry(length=10, size=3, stride=1, dilation=2, padding=padding)
    assert (axis.output_length, axis.left_padding) == (output_length, left_padding)
