"""`dilations_for`: covering and fitting dilation schedules."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_tcn_layers import dilations_for


@given(st.integers(15, 10**6), st.integers(2, 8))
def test_schedules_are_the_shortest_that_cover_and_the_longest_that_fit(steps, kernel_size):
    def compute_receptive_field(block_count):
        return 1 + 2 * (kernel_size - 1) * (2**block_count - 1)

    covering = dilations_for(steps, kernel_size)
    fitting = dilations_for(steps, kernel_size, fit=True)
    assert covering == tuple(2**i for i in range(len(covering)))
    assert compute_receptive_field(len(covering) - 1) < steps <= compute_receptive_field(len(covering))
    assert fitting[:-1] == covering[: len(fitting) - 1] and 1 <= fitting[-1] <= 2 ** (len(fitting) - 1)
    assert 0 <= steps - 1 - 2 * (kernel_size - 1) * sum(fitting) < 2 * (kernel_size - 1)


def test_boundary_lengths_and_invalid_arguments():
    assert dilations_for(1) == (1,)
    assert dilations_for(13) == dilations_for(13, fit=True) == (1, 2)
    with pytest.raises(ValueError, match=r"must be at least 5.*steps=4"):
        dilations_for(4, fit=True)
    with pytest.raises(ValueError, match="kernel_size=1"):
        dilations_for(4, 1)
    with pytest.raises(ValueError, match="steps=1000000000"):
        dilations_for(10**9)
