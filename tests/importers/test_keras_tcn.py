"""Conversion of keras-tcn layers, compared with the outputs of the installed keras-tcn."""

import keras
import pytest
from keras import layers

from keras_tcn_layers import TCN, Stream, from_keras_tcn
from keras_tcn_layers.graph.keras_graph import iter_nested_layers
from tests.support.dependencies import import_test_dependency
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    tensorflow_only,
)

if keras.backend.backend() == "tensorflow":
    OriginalTCN = import_test_dependency("tcn", "pip install --no-deps keras-tcn").TCN

pytestmark = [tensorflow_only, pytest.mark.filterwarnings("ignore::UserWarning")]
INPUTS = make_random_array(2, 12, 3)


def save_and_convert(tmp_path, model):
    model.save(tmp_path / "m.keras")
    return from_keras_tcn(tmp_path / "m.keras")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_skip_connections": False, "nb_stacks": 6, "return_sequences": True},
        {"nb_filters": [3, 5], "use_skip_connections": False, "nb_stacks": 2},
        {"dilations": (3,), "activation": "tanh"},
        {"activation": "gelu", "use_skip_connections": False, "dropout_rate": 0.5},
        {"activation": keras.activations.elu, "kernel_initializer": keras.initializers.GlorotUniform(1)},
        {"activation": layers.LeakyReLU(0.2)},
        {"use_batch_norm": True},
        {"use_layer_norm": True, "kernel_size": 1},
        {"padding": "same", "kernel_size": 4, "dilations": (1, 3)},
        {"padding": "same", "go_backwards": True},
        {"go_backwards": True, "return_sequences": True, "return_state": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_converted_outputs_match_the_original_for_each_option(tmp_path, options):
    model = build_sequential(
        (12, 3), OriginalTCN(**{"nb_filters": 4, "dilations": (1, 2), **options}), layers.Dense(2)
    )
    converted_model = save_and_convert(tmp_path, model)
    assert type(converted_model.layers[0]) is TCN
    assert_close(converted_model(INPUTS), model(INPUTS), 1e-5)


def test_nested_shared_and_bidirectional_layers_are_converted(tmp_path):
    x = keras.Input((None, 3))
    shared_tcn = OriginalTCN(3, dilations=(1, 2), return_sequences=True, use_batch_norm=True)
    nested_model = keras.Sequential(
        [layers.Bidirectional(OriginalTCN(2, dilations=(2,), return_sequences=True))]
    )
    model = randomize_weights(
        keras.Model(
            x, OriginalTCN(2, dilations=(1,), padding="same")(nested_model(shared_tcn(shared_tcn(x))))
        )
    )
    save_and_convert(tmp_path, model).save(tmp_path / "converted.keras")
    converted_model = keras.saving.load_model(tmp_path / "converted.keras")
    assert sum(type(layer) is TCN for layer in iter_nested_layers(converted_model)) == 4
    for step_count in (5, 12):
        assert_close(converted_model(INPUTS[:, :step_count]), model(INPUTS[:, :step_count]), 1e-5)


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [layers.Conv1D(3, 1), OriginalTCN(4)],
        lambda: [layers.Dense(2), OriginalTCN(4)],
        lambda: [layers.Dense(4), OriginalTCN(4, return_sequences=True), layers.GlobalAveragePooling1D()],
        lambda: [layers.Bidirectional(OriginalTCN(2))],
    ],
)
def test_converted_layer_ignores_the_mask_like_the_original(tmp_path, create_layers):
    model = build_sequential((12, 3), layers.Masking(), *create_layers())
    x = INPUTS * (make_random_array(2, 12, 1, seed=1) > 0)
    converted_model = save_and_convert(tmp_path, model)
    assert_close(converted_model(x), model(x), 1e-5)
    assert_close(Stream(converted_model, 2)(x)[:, -1], model(x), 1e-5)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: build_sequential((12, 3), OriginalTCN(1, use_layer_norm=True)), "use_layer_norm"),
        (lambda: build_sequential((12, 3), layers.Lambda(lambda x: x), OriginalTCN(4)), "safe_mode"),
        (lambda: build_sequential((12, 3), TCN(4)), "no keras-tcn layer"),
    ],
)
def test_unconvertible_model_raises_error(tmp_path, build_model, message):
    with pytest.raises(ValueError, match=message):
        save_and_convert(tmp_path, build_model())
