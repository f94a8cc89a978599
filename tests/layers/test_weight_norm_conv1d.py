"""`WeightNormConv1D`: the effective kernel, saving and half precision."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_tcn_layers import WeightNormConv1D
from tests.support import oracle
from tests.support.oracle import assert_close, build_sequential, make_random_array


def test_effective_kernel_equals_gain_times_unit_direction():
    layer = WeightNormConv1D(1, 2, padding="causal", use_bias=False)
    layer.build((None, None, 1))
    layer.set_weights([np.array([3.0, 4.0]).reshape(2, 1, 1), np.array([10.0])])
    assert isinstance(layer, keras.layers.Conv1D)
    assert_close(ops.ravel(layer.kernel), np.array([6.0, 8.0]))
    assert_close(ops.ravel(layer(np.array([[[1.0], [2.0]]]))), np.array([8.0, 22.0]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"padding": "causal", "dilation_rate": 3, "activation": "tanh"},
        {"padding": "same", "strides": 2},
        {"padding": "causal", "data_format": "channels_first"},
    ],
)
def test_initial_output_equals_conv1d(arguments):
    x = make_random_array(2, 12, 12)
    initializer = keras.initializers.HeNormal(1)
    arguments = {"kernel_initializer": initializer, "bias_initializer": initializer, **arguments}
    assert_close(WeightNormConv1D(4, 3, **arguments)(x), keras.layers.Conv1D(4, 3, **arguments)(x))


def test_the_gain_is_saved(tmp_path):
    model = build_sequential((9, 2), WeightNormConv1D(4, 3, padding="causal", dilation_rate=2))
    x = make_random_array(2, 9, 2)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(loaded(x), oracle.compute_convolution(model.layers[0], x, 2))


@pytest.mark.parametrize("scale", [0.0, 1e-5])
def test_tiny_kernels_are_finite_in_half_precision(scale):
    initializer = keras.initializers.Constant(scale)
    layer = WeightNormConv1D(4, 3, kernel_initializer=initializer, dtype="mixed_float16")
    x = make_random_array(2, 9, 2)
    assert_close(
        ops.cast(layer(x), "float32"),
        oracle.compute_convolution(layer, x)[:, 2:] if scale else x[:, 2:, :1] * np.zeros(4),
    )
    gradients = oracle.compute_gradients(lambda x: ops.sum(ops.cast(layer(x), "float32")), layer, x)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
