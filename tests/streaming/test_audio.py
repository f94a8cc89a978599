"""Streams of spectrograms, and of layers over time and frequency."""

import re

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import LogMel, Stream
from tests.support import graphs
from tests.support.models import make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array, make_test_audio, to_numpy


def get_macs(stream):
    """Return the multiply-accumulates per output that `stream.reason` reports."""
    return int(re.search(r"costs ([\d,]+)", stream.reason)[1].replace(",", ""))


def assert_stream_matches_model(model, x, every, stream):
    expected = graphs.compute_expected_outputs(model, x, every, delay=0, span=1)
    assert_close(graphs.run_generated_stream(stream, model, x, [7, 7 + every]), expected)


def test_log_mel_stream_computes_one_frame_per_hop():
    model = build_sequential((1210, 1), LogMel(8000, bands=8), make_tcn())
    stream = Stream(model)
    assert_stream_matches_model(model, make_test_audio(1500), 80, stream)
    macs_per_frame = 129 * 8 + 256 * 9
    assert stream.warmup == 15
    assert get_macs(stream) == macs_per_frame + get_macs(Stream(build_sequential((13, 8), make_tcn())))


def test_unbounded_audio_stream_returns_every_frame():
    model = build_sequential((None, 1), LogMel(8000, bands=8), make_tcn(True))
    audio = make_test_audio(1040)
    stream = Stream(model, unbounded=True)
    assert_close(stream(audio)[:, stream.warmup :], to_numpy(model(audio)))


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_stft_stream_computes_only_new_frames(padding):
    model = build_sequential(
        (512, 1), layers.STFTSpectrogram("magnitude", 32, 16, padding=padding), make_tcn()
    )
    stream = Stream(model, every=16)
    assert_stream_matches_model(model, make_random_array(1, 580, 1), 16, stream)
    frame_count = 2 if padding == "same" else 1
    assert frame_count * 2 * 32 * 17 < get_macs(stream) < (frame_count + 1) * 2 * 32 * 17 + 600


def test_conv2d_costs_the_same_as_the_equivalent_conv1d():
    head = [layers.Flatten(), layers.Dense(1)]
    model_1d = build_sequential((50, 8), layers.Conv1D(16, 5), layers.DepthwiseConv1D(9), *head)
    layers_2d = [layers.Reshape((50, 1, 8)), layers.Conv2D(16, (5, 1)), layers.DepthwiseConv2D((9, 1))]
    model = build_sequential((50, 8), *layers_2d, *head)
    stream = Stream(model)
    assert_stream_matches_model(model, make_random_array(1, 60, 8), 1, stream)
    assert stream.cached
    assert get_macs(stream) == get_macs(Stream(model_1d)) == 640 + 144 + 38 * 16


def test_convolution_and_pooling_over_frequency_compute_one_row_per_step():
    stack = [layers.Conv2D(4, (3, 4), (1, 2)), layers.MaxPooling2D((1, 2)), layers.SeparableConv2D(2, (3, 2))]
    model = build_sequential((20, 12), layers.Reshape((20, 12, 1)), *stack, layers.Reshape((16, 2)))
    stream = Stream(model)
    assert_stream_matches_model(model, np.tanh(make_random_array(1, 30, 12)), 1, stream)
    assert get_macs(stream) == 5 * 3 * 4 * 4 + 3 * 2 * 4 + 4 * 2
