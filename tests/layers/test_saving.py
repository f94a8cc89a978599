"""Saving and loading: `.keras` files, weights files, configs, pickles and SavedModels."""

import json
import pickle

import keras
import numpy as np
import pytest

from keras_tcn_layers import TCN
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    run_python,
    tensorflow_only,
)

X = make_random_array(4, 12, 3)

RESAVE_SCRIPT = """
import sys, warnings
import keras, keras_tcn_layers
warnings.simplefilter("error", UserWarning)
for path in sys.argv[1:]:
    keras.saving.load_model(path).save(path)
"""


def test_every_normalization_round_trips_through_a_new_process(tmp_path):
    models = {}
    for normalization in ("weight", "batch", "layer", None):
        tcn = TCN([4, 5], normalization=normalization, dropout=0.1, skip_sum=True, kernel_regularizer="l2")
        model = models[tmp_path / f"{normalization}.keras"] = build_sequential((12, 3), tcn)
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)  # Otherwise TensorFlow traces the step twice.
        model.train_on_batch(X, make_random_array(4, 5))
        model.save(tmp_path / f"{normalization}.keras")
    result = run_python("-c", RESAVE_SCRIPT, *models)
    assert result.returncode == 0, result.stderr
    for path, model in models.items():
        loaded = keras.saving.load_model(path)
        assert json.dumps(loaded.layers[0].get_config()) == json.dumps(model.layers[0].get_config())
        for actual, expected in zip(loaded.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_array_equal(actual, expected)
        assert_close(loaded(X), model(X), 1e-6)


@pytest.mark.parametrize(
    "arguments",
    [{"gated": True, "separable": True}, {"activation": keras.layers.LeakyReLU(0.1)}, {"activation": None}],
)
def test_weights_file_config_and_pickle_round_trips_preserve_outputs(tmp_path, arguments):
    model = build_sequential((12, 3), TCN(4, **arguments))
    model.save_weights(tmp_path / "m.weights.h5")
    clone = keras.models.clone_model(model)
    clone.load_weights(tmp_path / "m.weights.h5")
    assert_close(clone(X), model(X), 1e-6)
    assert_close(pickle.loads(pickle.dumps(model))(X), model(X), 1e-6)


@pytest.mark.parametrize("dilations", [(1, 2), (1, 3, 9), (1, 2, 4, 8)])
def test_weights_of_a_different_schedule_are_rejected(tmp_path, dilations):
    build_sequential((20, 3), TCN(4)).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match=r"Pass dilations=\(1, 2, 4\)"):
        build_sequential((12, 3), TCN(4, dilations=dilations)).load_weights(tmp_path / "m.weights.h5")


@tensorflow_only
def test_saved_model_accepts_a_dynamic_length(tmp_path):
    import tensorflow as tf

    model = build_sequential((None, 3), TCN([4, 4], return_sequences=True, dropout=0.1), TCN([4, 4]))
    model.export(str(tmp_path / "m"), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "m"))
    for steps in (1, 12):
        assert_close(loaded.serve(X[:, :steps]), model(X[:, :steps]))


@pytest.mark.parametrize("functional", [False, True])
def test_frozen_sublayers_and_optimizer_state_are_restored(tmp_path, functional):
    tcn = TCN([4, 4, 4])
    x = keras.Input((12, 3))
    model = keras.Model(x, tcn(x)) if functional else keras.Sequential([x, tcn])
    tcn.blocks[0].trainable = tcn.blocks[2].convs[1].trainable = False
    model.compile("adam", "mse")
    model.train_on_batch(X, make_random_array(4, 4))
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in model.weights]
    for trained_model in (model, loaded):
        trained_model.train_on_batch(X, make_random_array(4, 4, seed=1))
    assert_close(loaded(X), model(X), 1e-6)
