"""Loading of saved models. Expected outputs are from the keras-tcn release in each file name."""

import json
import pickle
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import Stream, TFLiteModel, from_keras_tcn
from keras_tcn_layers.importers.load import load_model
from tests.support.command_line import SCRIPT
from tests.support.keras_tcn_files import EXPECTED, KERAS_TCN_DIRECTORY
from tests.support.models import make_tcn
from tests.support.oracle import (
    assert_close,
    build_sequential,
    make_random_array,
    randomize_weights,
    run_python,
    tensorflow_only,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# In Keras 2, this model's mask propagated through keras-tcn's shortcuts to a pooling layer.
INCOMPATIBLE_MASK_FILE = "3.5.0_k2_masked.h5"
FILE_NAMES = sorted({key[2:] for key in EXPECTED} - {INCOMPATIBLE_MASK_FILE})


def load_saved_model(name):
    path = KERAS_TCN_DIRECTORY / name
    weights_path = KERAS_TCN_DIRECTORY / f"{path.stem}_weights.h5" if path.suffix == ".json" else None
    return from_keras_tcn(path, weights_path)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_outputs_match_the_original_before_and_after_saving(tmp_path, name):
    model = load_saved_model(name)
    x = EXPECTED[f"x {name}"]
    y = EXPECTED[f"y {name}"]
    assert_close(model(x), y, 1e-5)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(x), y, 1e-5)


@pytest.mark.parametrize("name", ["3.1.1_elu.json", "3.5.0_masked.h5", "3.5.0_weight_norm.h5"])
def test_converted_model_streams_and_trains(name):
    model = load_saved_model(name)
    x = EXPECTED[f"x {name}"]
    y = EXPECTED[f"y {name}"]
    assert_close(Stream(model, len(x))(x)[:, -1], y, 1e-5)
    model.compile(keras.optimizers.Adam(1e-3), "mse")
    model.optimizer.build(model.trainable_variables)  # Otherwise TensorFlow traces the step twice.
    losses = [model.train_on_batch(x, y + 1) for _ in range(8)]
    assert losses[-1] < losses[0]


@tensorflow_only
def test_command_exports_json_architecture_with_weights(tmp_path):
    name = "3.1.1_elu.json"
    result = run_python(
        SCRIPT,
        KERAS_TCN_DIRECTORY / name,
        "--weights",
        KERAS_TCN_DIRECTORY / "3.1.1_elu_weights.h5",
        "-o",
        tmp_path / "m.tflite",
    )
    assert result.returncode == 0, result.stderr
    assert_close(TFLiteModel(tmp_path / "m.tflite")(EXPECTED[f"x {name}"]), EXPECTED[f"y {name}"], 1e-5)


def build_functional_model():
    x = keras.Input((12, 3))
    hidden = layers.Conv1D(3, 2, padding="causal")(layers.BatchNormalization()(x))
    return randomize_weights(
        keras.Model(x, layers.LSTM(2)(layers.Masking()(layers.Add()([x, hidden * 2])[:, 2:])))
    )


@pytest.mark.parametrize(
    "build_model", [build_functional_model, lambda: build_sequential((12, 3), make_tcn(), layers.Dense(2))]
)
def test_keras_3_h5_and_json_files_load(tmp_path, build_model):
    model = build_model()
    x = make_random_array(2, 12, 3)
    model.save(tmp_path / "m.h5")
    model.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "m.json").write_text(model.to_json())
    for names in (["m.h5"], ["m.json", "m.weights.h5"], ["m.json", "m.h5"]):
        assert_close(load_model(*(tmp_path / name for name in names))(x), model(x), 1e-5)


def copy_modified_model(tmp_path, update_file):
    """Return a copy of a saved model after `update_file(file, layer_entries)`."""
    with h5py.File(shutil.copyfile(KERAS_TCN_DIRECTORY / "3.5.0_plain.h5", tmp_path / "m.h5"), "r+") as file:
        config = json.loads(file.attrs["model_config"])
        update_file(file, config["config"]["layers"])
        file.attrs["model_config"] = json.dumps(config)
    return tmp_path / "m.h5"


def make_external_weight_modifier(storage_type):
    """Return a modifier that replaces the first weight with an external link or external storage."""

    def update_file(file, _):
        name = next(
            f"model_weights/{group}/{weight}"
            for group in file["model_weights"]
            for weight in file["model_weights"][group].attrs["weight_names"]
        )
        shape = file[name].shape
        del file[name]
        if storage_type == "link":
            file[name] = h5py.ExternalLink("other.h5", "/kernel")
        else:
            file.create_dataset(name, shape, "float32", external="other.bin")

    return update_file


def make_layer_appender(class_name, **config):
    """Return a modifier that appends a layer named "n"."""
    return lambda _, entries: entries.append({"class_name": class_name, "config": {"name": "n", **config}})


UNSAFE_FUNCTION_ENTRY = {"module": "keras.utils", "class_name": "function", "config": "get_file"}


@pytest.mark.parametrize(
    ("update_file", "message"),
    [
        (make_external_weight_modifier("link"), "another file"),
        (make_external_weight_modifier("storage"), "another file"),
        (
            make_layer_appender("Lambda", function=["4wEAAAA=", None, None], function_type="lambda"),
            "'n'.*never run",
        ),
        (make_layer_appender("Activation", activation=UNSAFE_FUNCTION_ENTRY), "keras.utils.get_file"),
        (make_layer_appender("StringLookup", vocabulary="words.txt"), "another file"),
        (make_layer_appender("TFSMLayer", filepath="other"), "another file"),
        (make_layer_appender("Mine"), "--import"),
        (make_layer_appender("TFOpLambda", function="signal.stft"), "'n'.*no supported equivalent"),
        (make_layer_appender("Dense", units=2), "layers with weights"),
        (lambda _, entries: entries[1]["config"].update(kernel_size=9), "has shape"),
        (lambda _, entries: entries[1]["config"].update(nb_stacks=2), "no value"),
    ],
)
def test_stored_code_external_files_and_weight_mismatches_raise_error(tmp_path, update_file, message):
    with pytest.raises(ValueError, match=message):
        from_keras_tcn(copy_modified_model(tmp_path, update_file))


def test_incomplete_or_incompatible_model_raises_specific_error(tmp_path):
    (tmp_path / "truncated.h5").write_bytes((KERAS_TCN_DIRECTORY / "3.5.0_plain.h5").read_bytes()[:5000])
    for arguments, message in [
        ([KERAS_TCN_DIRECTORY / "3.1.1_elu_weights.h5"], "no architecture.*--weights"),
        ([KERAS_TCN_DIRECTORY / "3.1.1_elu.json"], "architecture but no weights"),
        (
            [KERAS_TCN_DIRECTORY / "3.5.0_plain.h5", KERAS_TCN_DIRECTORY / "3.1.1_elu_weights.h5"],
            "already contains weights",
        ),
        ([tmp_path], "SavedModel"),
        ([tmp_path / "truncated.h5"], "truncated or corrupt"),
        ([KERAS_TCN_DIRECTORY / INCOMPATIBLE_MASK_FILE], "a mask passes through layer 'tcn"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_keras_tcn(*arguments)


@pytest.mark.parametrize("weights_offset", [2048, 4096])
def test_keras_archive_is_not_detected_as_hdf5_when_its_weights_are_aligned(tmp_path, weights_offset):
    """HDF5 searches for its signature at each power-of-two offset from 512."""
    model = build_sequential((12, 3), layers.Dense(2))
    x = make_random_array(2, 12, 3)
    model.save(tmp_path / "saved.keras")
    with (
        zipfile.ZipFile(tmp_path / "saved.keras") as source,
        zipfile.ZipFile(tmp_path / "m.keras", "w") as target,
    ):
        header_size = 2 * 30 + len("metadata.json") + len("model.weights.h5")
        target.writestr("metadata.json", source.read("metadata.json").ljust(weights_offset - header_size))
        for name in ("model.weights.h5", "config.json"):
            target.writestr(name, source.read(name))
    assert h5py.is_hdf5(tmp_path / "m.keras")
    assert_close(load_model(tmp_path / "m.keras")(x), model(x), 1e-6)
    with pytest.raises(ValueError, match="not an HDF5 file"):
        load_model(KERAS_TCN_DIRECTORY / "3.1.1_elu.json", tmp_path / "m.keras")
    (tmp_path / "truncated.keras").write_bytes((tmp_path / "m.keras").read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated or corrupt"):
        load_model(tmp_path / "truncated.keras")


@pytest.mark.parametrize("model_class", ["Sequential", "Functional"])
def test_keras_2_causal_separable_convolution_matches_reference(tmp_path, model_class):
    x = make_random_array(2, 12, 3)
    depthwise = make_random_array(3, 3, 1, seed=1)
    pointwise = make_random_array(1, 3, 4, seed=2)
    conv_config = {
        "name": "conv",
        "filters": 4,
        "kernel_size": [3],
        "dilation_rate": [2],
        "padding": "causal",
    }
    conv_config |= {"use_bias": False, "data_format": "channels_last"}
    input_config = {"name": "x", "batch_input_shape": [None, 12, 3], "dtype": "float32"}
    entries = [
        {"class_name": "InputLayer", "config": input_config, "name": "x", "inbound_nodes": []},
        {
            "class_name": "SeparableConv1D",
            "config": conv_config,
            "name": "conv",
            "inbound_nodes": [[["x", 0, 0, {}]]],
        },
    ]
    config = {
        "name": "m",
        "layers": entries,
        "input_layers": [["x", 0, 0]],
        "output_layers": [["conv", 0, 0]],
    }
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs.update(
            keras_version="2.15.0", model_config=json.dumps({"class_name": model_class, "config": config})
        )
        file["model_weights/conv/depthwise"] = depthwise
        file["model_weights/conv/pointwise"] = pointwise
        file["model_weights"].attrs["layer_names"] = ["conv"]
        file["model_weights/conv"].attrs["weight_names"] = ["depthwise", "pointwise"]
    padded = np.pad(x, [(0, 0), (4, 0), (0, 0)])
    expected = sum(padded[:, 2 * j : 2 * j + 12] * depthwise[j, :, 0] for j in range(3)) @ pointwise[0]
    assert_close(load_model(tmp_path / "m.h5")(x), expected, 1e-5)


def test_unsupported_format_is_not_reported_as_corrupt(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    (tmp_path / "old.pth").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2))
    np.savez(tmp_path / "weights.npz", make_random_array(3))
    (tmp_path / "m.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    for name, message in {
        "model.pth": "PyTorch",
        "old.pth": "PyTorch",
        "weights.npz": "unsupported format",
        "m.onnx": "unsupported format",
    }.items():
        with pytest.raises(ValueError, match=message):
            load_model(tmp_path / name)
