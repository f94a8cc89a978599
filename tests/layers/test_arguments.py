"""Argument validation, default dilations and window-length checks."""

import re
import warnings

import keras
import numpy as np
import pytest

from keras_tcn_layers import TCN, ResidualBlock, WeightNormConv1D
from tests.support.oracle import build_sequential, make_random_array, tensorflow_only


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filters": 0}, "filters=0"),
        ({"filters": 2.5}, "filters=2.5"),
        ({"filters": True}, "filters=True"),
        ({"filters": []}, "filters=[]"),
        ({"filters": [4, 4], "dilations": [1]}, "one width for each dilation"),
        ({"filters": [4] * 40}, "receptive field must be at most"),
        ({"kernel_size": 0}, "kernel_size=0"),
        ({"kernel_size": 1}, "pass a list of dilations"),
        ({"dilations": 4}, "dilations=4"),
        ({"dilations": [1, 0]}, "dilations[1]=0"),
        ({"dilations": [2**40]}, "dilations[0]=1099511627776"),
        ({"stacks": 10**6}, "stacks=1000000"),
        ({"padding": "valid"}, "'causal', 'same'"),
        ({"normalization": "group"}, "normalization='group'"),
        ({"normalization": "layer", "filters": 1}, "at least 2 filters"),
        ({"dropout": 1}, "dropout=1"),
        ({"dropout": float("nan")}, "dropout=nan"),
        ({"activation": "rleu"}, "activation='rleu'"),
        ({"activation": keras.layers.PReLU()}, "no weights"),
        ({"kernel_initializer": "nope"}, "kernel_initializer='nope'"),
        ({"return_sequences": "False"}, "Pass True or False"),
        ({"use_bias": False, "bias_regularizer": "l2"}, "requires a bias"),
        ({"seed": -1}, "seed=-1"),
        ({"stateful": True, "padding": "same"}, "requires a causal layer"),
        ({"return_state": True, "go_backwards": True}, "requires a causal layer"),
        ({"nb_filters": 8}, "Use `filters`"),
        ({"nb_stacks": 2}, "Use `stacks`"),
        ({"dropout_rate": 0.1}, "Use `dropout`"),
        ({"use_skip_connections": True}, "Use `skip_sum`"),
        ({"use_batch_norm": True}, 'Use `normalization="batch"`'),
        ({"filter": 8}, "filter"),
    ],
)
def test_invalid_arguments_raise_at_construction(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        TCN(**arguments)


def test_residual_block_and_weight_norm_conv_validate_arguments():
    with pytest.raises(ValueError, match="dilation_rate=0"):
        ResidualBlock(4, dilation_rate=0)
    with pytest.raises(ValueError, match="Use `filters`"):
        ResidualBlock(4, nb_filters=4)
    with pytest.raises(ValueError, match="kernel_constraint"):
        WeightNormConv1D(4, 3, kernel_constraint="non_neg")


def test_missing_feature_axis_error_suggests_adding_it():
    with pytest.raises(ValueError, match=re.escape("x[..., None]")):
        TCN()(make_random_array(2, 10))


def test_numpy_values_are_accepted():
    layer = TCN(np.array([4, 5]), np.int64(2), 2 ** np.arange(2), dropout=np.float32(0.5))
    assert (layer.filters, layer.kernel_size, layer.dilations, layer.dropout) == ((4, 5), 2, (1, 2), 0.5)


@pytest.mark.parametrize(
    ("steps", "arguments", "dilations"),
    [
        (61, {}, (1, 2, 4, 8)),
        (62, {}, (1, 2, 4, 8, 16)),
        (None, {}, (1, 2, 4, 8, 16, 32)),
        (13, {"filters": [2, 3]}, (1, 2)),
        (7, {"kernel_size": 2, "padding": "same"}, (1, 2, 4)),
    ],
)
def test_default_dilations_cover_the_window_and_appear_in_config(steps, arguments, dilations):
    layer = build_sequential((steps, 1), TCN(**{"filters": 2, **arguments})).layers[0]
    assert layer.get_config()["dilations"] == dilations


def test_receptive_field_shorter_than_window_warns_once():
    with pytest.warns(UserWarning, match=r"ignores 87 of the 100.*\(1, 2, 4, 8, 16\)") as warning_records:
        build_sequential((100, 1), TCN(2, dilations=[1, 2]))(make_random_array(1, 100, 1))
    assert len(warning_records) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        build_sequential((64, 1), TCN(2, dilations=[1, 2, 4, 8]))
        build_sequential((100, 1), TCN(2, dilations=[1], return_sequences=True))


def test_inferred_dilations_reject_a_longer_input(tmp_path):
    model = keras.Sequential([TCN(8), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for steps in (10, 13):
        model.fit(make_random_array(4, steps, 1), make_random_array(4, 1), verbose=0)
    model.save(tmp_path / "m.keras")
    # TensorFlow now traces with a dynamic length, so it raises its own runtime error type.
    with pytest.raises(Exception, match=r"shorter input.*dilations="):
        model.fit(make_random_array(4, 500, 1), make_random_array(4, 1), verbose=0)
    with pytest.raises(ValueError, match=r"dilations=\(1, 2, 4, 8, 16, 32, 64\)"):
        keras.saving.load_model(tmp_path / "m.keras").layers[0](make_random_array(1, 500, 1))


def test_unknown_length_warns_once_when_called_with_a_long_input():
    model = build_sequential((None, 1), TCN(8))
    with pytest.warns(UserWarning, match="ignores 1747 of the 2000") as warning_records:
        for steps in (200, 2000, 2001):
            model(make_random_array(1, steps, 1))
    assert len(warning_records) == 1


@pytest.mark.parametrize("get_sublayer", [lambda block: block, lambda block: block.convs[0]])
def test_activity_regularizer_on_a_sublayer_is_rejected(get_sublayer):
    model = build_sequential((8, 1), TCN(2))
    get_sublayer(model.layers[0].blocks[0]).activity_regularizer = keras.regularizers.L2()
    with pytest.raises(ValueError, match=r"'block_0.*activity regularizer"):
        model(make_random_array(1, 8, 1))


@tensorflow_only
@pytest.mark.parametrize("layer_class", [TCN, ResidualBlock])
def test_ragged_tensor_error_suggests_padding(layer_class):
    import tensorflow as tf

    x = tf.RaggedTensor.from_row_lengths(make_random_array(7, 2), [3, 4])
    for layer in (layer_class(4), build_sequential((None, 2), layer_class(4))):
        with pytest.raises(ValueError, match=r"ragged.*to_tensor"):
            layer(x)
