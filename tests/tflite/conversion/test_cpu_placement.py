"""An export computes on the CPU, whatever device its caller has selected."""

from unittest import mock

import pytest
import tensorflow as tf
from keras import layers

from keras_tcn_layers.errors import DataWarning, issue_warning
from keras_tcn_layers.tflite.conversion.device import use_cpu
from tests.support.export import export_model
from tests.support.oracle import assert_close, build_sequential, make_random_array, run_python

# Logical devices must be configured before TensorFlow initializes. CPU:1 stands in for a GPU.
EXPORT_ON_SECOND_DEVICE = """
import sys
import numpy as np
import tensorflow as tf

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import keras
from keras_tcn_layers import export_tflite

devices = set()

def record_device(x):
    if tf.executing_eagerly():
        devices.add((x + 1).device.rpartition("device:")[2])
    return x

def compute_loss(y_true, y_pred):
    return record_device(keras.losses.mean_squared_error(y_true, y_pred))

x = np.random.default_rng(0).normal(size=(200, 4, 2)).astype("float32")
with tf.device("/CPU:1"):
    stack = [keras.layers.Activation(record_device), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4, 2)), *stack])
    model.compile(loss=compute_loss)
    devices.clear()
    export_tflite(model, sys.argv[1], calibration=x, validation=(x, x), verbose=False)
    print(sorted(devices), tf.add(1, 1).device.rpartition("device:")[2])
"""


def test_export_overrides_and_restores_the_device_scope(tmp_path):
    result = run_python("-c", EXPORT_ON_SECOND_DEVICE, tmp_path / "model.tflite")
    assert result.stdout.strip() == "['CPU:0'] CPU:1", result.stderr


@pytest.mark.parametrize("window", [4, 65], ids=["unrolled", "loop"])
def test_recurrent_layer_does_not_call_cudnn_when_a_gpu_is_visible(tmp_path, window):
    model = build_sequential((window, 2), layers.LSTM(2))
    with (
        mock.patch.object(tf.config, "list_logical_devices", return_value=["GPU:0"]),
        mock.patch.object(tf.raw_ops, "CudnnRNN", side_effect=AssertionError),
        mock.patch.object(tf.raw_ops, "CudnnRNNV3", side_effect=AssertionError),
    ):
        tflite_model, _ = export_model(tmp_path, model)
    assert model.layers[0].use_cudnn == "auto"
    x = make_random_array(1, window, 2)
    assert_close(tflite_model(x), model(x))


def test_warning_from_a_function_on_the_cpu_is_attributed_to_its_caller():
    with pytest.warns(DataWarning) as records:
        use_cpu()(issue_warning)("skipped")
    assert records[0].filename == __file__
