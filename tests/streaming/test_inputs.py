"""Non-streamed inputs, and inputs that are accelerator tensors."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import Stream, Trigger, effective_receptive_field
from tests.support.models import WINDOW, build_window_model, make_tcn
from tests.support.oracle import assert_close, make_random_array, to_numpy
from tests.support.streams import HORIZON, build_known_future_model, check_known_future_backtest


@pytest.mark.parametrize("every", [1, 2])
def test_known_future_input_is_required_per_window(every):
    model = build_known_future_model()
    check_known_future_backtest(Stream(model, every=every), model, every)


def test_known_future_token_ids_are_required_per_window():
    past = keras.Input((WINDOW, 3))
    hours = keras.Input((HORIZON,), dtype="int32")
    future = [layers.RepeatVector(HORIZON)(make_tcn()(past)), layers.Embedding(24, 2)(hours)]
    stream = Stream(keras.Model([past, hours], layers.Concatenate()(future)))
    with pytest.raises(ValueError, match="one value per window"):
        stream([make_random_array(1, 5, 3), np.array([[1, 2, 3]])])


def test_static_vector_may_be_passed_per_window():
    series = keras.Input((WINDOW, 3))
    static = keras.Input((2,))
    model = keras.Model([series, static], layers.Concatenate()([make_tcn()(series), static]))
    values = make_random_array(2, 5, 2)
    assert_close(Stream(model, 2)([make_random_array(2, 5, 3), values])[..., -2:], values)


class DeviceTensor:
    """Behaves like a PyTorch tensor that is on an accelerator and requires grad."""

    def __init__(self, array, requires_grad=True, device="cuda"):
        self.array = array
        self.requires_grad = requires_grad
        self.device = device
        self.shape = array.shape
        self.dtype = array.dtype

    def detach(self):
        return DeviceTensor(self.array, False, self.device)

    def cpu(self):
        return DeviceTensor(self.array, self.requires_grad, "cpu")

    def numpy(self):
        if self.requires_grad or self.device != "cpu":
            raise TypeError(f"Cannot convert: device={self.device}, requires_grad={self.requires_grad}.")
        return self.array

    def __array__(self, dtype=None, copy=None):
        return self.numpy()


def make_device_tensor(array):
    if keras.backend.backend() == "torch":
        return keras.ops.convert_to_tensor(array).requires_grad_()
    return DeviceTensor(array)


def test_device_tensors_are_converted():
    model = build_window_model(make_tcn())
    x = make_random_array(1, WINDOW, 3)
    stream = Stream(model)
    tensor = make_device_tensor(x)
    for inputs in (tensor, [tensor], [make_device_tensor(x[0])]):
        assert_close(stream(inputs)[:, -1], to_numpy(model(x)))
    assert_close(effective_receptive_field(model, tensor), effective_receptive_field(model, x))
    scores = make_device_tensor(np.float32([[0.9, 0.1], [0.1, 0.9]]))
    assert Trigger(0.8, ignore=(0,)).events(scores) == [(1, 1)]
