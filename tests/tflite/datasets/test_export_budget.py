"""The amount of data that an export compares is bounded by the size of the model's output."""

import pytest
from keras import layers

from tests.support.export import export_model
from tests.support.oracle import build_sequential, make_random_array


@pytest.mark.parametrize("streaming", [False, True])
def test_large_output_limits_the_number_of_compared_windows(tmp_path, streaming):
    output_size = 2**14
    model = build_sequential((4, 2), layers.Flatten(), layers.Dense(output_size))
    _, report = export_model(tmp_path, model, calibration=make_random_array(3000, 2), streaming=streaming)
    assert 128 <= report.accuracy[0].samples <= 2 * 2**22 // output_size
