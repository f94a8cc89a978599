"""Files of TensorFlow 1, and Sequential models that were saved without an input shape."""

import json
import shutil

import h5py
import keras
import pytest
from keras import layers

from keras_tcn_layers import TCN, TFLiteModel
from keras_tcn_layers.importers import configs
from keras_tcn_layers.importers.load import load_model
from tests.support.command_line import run_main
from tests.support.keras_tcn_files import EXPECTED, KERAS_TCN_DIRECTORY
from tests.support.oracle import assert_close, make_random_array, randomize_weights, tensorflow_only

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def copy_with_config(source, target, update_config):
    shutil.copyfile(source, target)
    with h5py.File(target, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        update_config(config)
        file.attrs["model_config"] = json.dumps(config)
    return target


def add_initializer_dtypes(config):
    entries = [entry for entry, _ in configs.iter_entries(config)]
    initializers = [entry for entry in entries if hasattr(keras.initializers, entry["class_name"])]
    assert initializers
    for entry in initializers:
        entry["config"]["dtype"] = "float32"


def remove_input_shape(config):
    model_config = config["config"]
    model_config.pop("build_input_shape", None)
    config.pop("build_config", None)
    model_config["layers"] = [
        entry for entry in model_config["layers"] if entry["class_name"] != "InputLayer"
    ]
    for entry in model_config["layers"]:
        entry["config"].pop("batch_input_shape", None)
        entry.pop("build_config", None)


@pytest.mark.parametrize("name", ["3.5.0_k2_stock.h5", "3.5.0_plain.h5"])
def test_initializer_dtype_of_tensorflow_1_is_ignored(tmp_path, name):
    path = copy_with_config(KERAS_TCN_DIRECTORY / name, tmp_path / name, add_initializer_dtypes)
    assert_close(load_model(path)(EXPECTED[f"x {name}"]), EXPECTED[f"y {name}"], 1e-5)


def test_sequential_config_that_is_a_list_of_layers_loads(tmp_path):
    name = "3.5.0_plain.h5"
    path = copy_with_config(
        KERAS_TCN_DIRECTORY / name,
        tmp_path / name,
        lambda config: config.update(config=config["config"]["layers"]),
    )
    assert_close(load_model(path)(EXPECTED[f"x {name}"]), EXPECTED[f"y {name}"], 1e-5)


@tensorflow_only
def test_command_exports_keras_2_sequential_without_input_shape(tmp_path, capfd):
    name = "3.5.0_plain.h5"
    x = EXPECTED[f"x {name}"]
    path = copy_with_config(KERAS_TCN_DIRECTORY / name, tmp_path / name, remove_input_shape)
    result = run_main(capfd, path, "--length", x.shape[1], "-o", tmp_path / "m.tflite")
    assert result.returncode == 0, result.stderr
    assert_close(TFLiteModel(tmp_path / "m.tflite")(x), EXPECTED[f"y {name}"], 1e-5)


def save_without_input_shape(directory, model_layers):
    model = keras.Sequential([keras.Input((12, 4)), *model_layers, layers.Flatten(), layers.Dense(2)])
    randomize_weights(model)
    config = json.loads(model.to_json())
    remove_input_shape(config)
    (directory / "m.json").write_text(json.dumps(config))
    model.save_weights(directory / "m.weights.h5")
    return model


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [layers.Dropout(0.1), TCN(6, dilations=[1, 2])],
        lambda: [layers.Conv1D(6, 3, groups=2)],
        lambda: [layers.BatchNormalization(), layers.Conv1D(6, 3)],
        lambda: [layers.Bidirectional(layers.GRU(3))],
    ],
)
def test_first_weights_determine_the_feature_count(tmp_path, create_layers):
    model = save_without_input_shape(tmp_path, create_layers())
    x = make_random_array(2, 12, 4)
    assert_close(load_model(tmp_path / "m.json", tmp_path / "m.weights.h5", length=12)(x), model(x), 1e-5)


def test_reshape_before_the_first_kernel_raises_an_error(tmp_path):
    save_without_input_shape(tmp_path, [layers.Reshape((6, 8)), layers.Conv1D(6, 3)])
    with pytest.raises(ValueError, match="saved without an input shape"):
        load_model(tmp_path / "m.json", tmp_path / "m.weights.h5", length=12)
