"""Property-based tests of `Stream` on randomly generated models."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from keras import layers

from keras_tcn_layers import Stream
from tests.support import graphs
from tests.support.models import make_tcn
from tests.support.oracle import assert_close, build_sequential, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXAMPLE_COUNT = {"tensorflow": 24, "torch": 24, "jax": 6}[keras.backend.backend()]


@settings(max_examples=EXAMPLE_COUNT)
@given(graphs.seeds, graphs.cuts)
def test_stream_matches_model_on_sliding_windows(seed, split_indices):
    model, options = graphs.generate_model(seed)
    x = graphs.make_recording(100)
    assert_close(
        graphs.run_generated_stream(Stream(model, 2, **options), model, x, split_indices),
        graphs.compute_expected_outputs(model, x, **options),
    )


@settings(max_examples=EXAMPLE_COUNT // 2)
@given(graphs.seeds, graphs.cuts)
def test_unbounded_stream_matches_model_on_the_entire_history(seed, split_indices):
    model, options = graphs.generate_model(seed, unbounded=True)
    x = graphs.make_recording(70 + options["every"])
    expected = graphs.compute_expected_outputs(model, x, **options)
    assert_close(
        graphs.run_generated_stream(Stream(model, 2, **options), model, x, split_indices)[
            :, -expected.shape[1] :
        ],
        expected,
    )


@pytest.mark.parametrize("make_head", [lambda: make_tcn(True), lambda: layers.GRU(2, return_sequences=True)])
def test_padding_after_a_valid_convolution_starts_at_its_first_output(make_head):
    model = build_sequential((None, 2), layers.Conv1D(3, 6, strides=2), make_head())
    x = graphs.make_recording(20)
    stream = Stream(model, 2, every=2, unbounded=True)
    assert stream.warmup == 2
    assert_close(
        np.concatenate([stream(part) for part in np.split(x, [2, 4], 1)], 1)[:, 2:], to_numpy(model(x))
    )
