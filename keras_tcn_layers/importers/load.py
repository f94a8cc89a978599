"""Entry points that load a model saved by Keras 2 or 3, with or without keras-tcn layers."""

import contextlib
import copy
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras

from keras_tcn_layers.importers import configs, keras_2, keras_tcn, readers
from keras_tcn_layers.importers.input_shape import add_missing_input_shape
from keras_tcn_layers.importers.weights import assign_weights
from keras_tcn_layers.layers.tcn import UnseenStepsWarning


def from_keras_tcn(
    path: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None
) -> keras.Model:
    """Load a model that was saved with keras-tcn 3.1 to 3.5.7, and convert its layers to `TCN`.

    No code in the file is run.

    Args:
        path: A `.keras` or `.h5` file of Keras 2 or 3, or a JSON architecture.
        weights: The HDF5 weights file, if `path` is a JSON architecture.

    Returns:
        An uncompiled model whose outputs equal those of the original.

    Raises:
        OSError: If `path` does not exist.
        ValueError: If the file is invalid or unsafe, or the converted model would compute other outputs.
    """
    return _load_file(Path(path), None if weights is None else Path(weights), for_export=False)


def load_model(path: Path, weights: Path | None = None, length: int | None = None) -> keras.Model:
    """Load a model for export, and convert its keras-tcn layers if it has any.

    Args:
        path: A `.keras` or `.h5` file of Keras 2 or 3, or a JSON architecture.
        weights: The HDF5 weights file, if `path` is a JSON architecture.
        length: The number of time steps of a Sequential model that was saved without an input shape.

    Returns:
        The model, compiled with its saved loss if that loss is built in or registered.

    Raises:
        OSError: If `path` does not exist.
        ValueError: If the file is invalid or unsafe, or the loaded model would compute other outputs.
    """
    return _load_file(path, weights, for_export=True, length=length)


def _load_file(path: Path, weights: Path | None, for_export: bool, length: int | None = None) -> keras.Model:
    """Return the model at `path`. `for_export` accepts any native file, and restores the loss."""
    path.stat()  # A missing file raises `FileNotFoundError`, and not the `ValueError` below.
    try:
        with readers.open_model_file(path, weights) as model_file, warnings.catch_warnings():
            warnings.simplefilter("ignore", UnseenStepsWarning)
            config = _prepare_config(model_file, length)
            converted_count = keras_tcn.convert_config(config, model_file.is_keras_2)
            if converted_count or not model_file.is_native:
                if model_file.is_keras_2:
                    model = keras_2.build_model(config)
                else:
                    model = keras.saving.deserialize_keras_object(copy.deepcopy(config))
                assign_weights(model, config, model_file.weights)
            elif for_export:
                model = _load_native_model(path)
            else:
                raise ValueError("the model has no keras-tcn layer. Load it with `keras.saving.load_model`.")
    except Exception as error:
        raise ValueError(f"Cannot load '{path}': {_describe_root_cause(error)}") from error
    if for_export:
        _restore_loss(model, model_file.loss)
    return model


def _prepare_config(model_file: readers.ModelFile, length: int | None) -> readers.Config:
    """Return the validated config of `model_file` in Keras 3's format. See `load_model` for `length`."""
    config: readers.Config = configs.decode_config(model_file.config)
    config.pop("compile_config", None)
    configs.validate_safe_config(config, model_file.is_native)
    if model_file.is_native:
        return config
    configs.wrap_layer_lists(config)
    add_missing_input_shape(config, model_file.weights, length)
    if model_file.is_keras_2:
        keras_2.add_input_layers(config)
        configs.upgrade_config(config)
    configs.set_module_names(config, model_file.is_keras_2)
    return config


def _load_native_model(path: Path) -> keras.Model:
    """Load the Keras 3 archive at `path` with Keras's loader."""
    # Keras requires the ".keras" suffix, which `path` can lack.
    with tempfile.TemporaryDirectory() as directory:
        copy_path = shutil.copyfile(path, Path(directory) / "model.keras")
        return keras.saving.load_model(copy_path, compile=False, safe_mode=True)


def _restore_loss(model: keras.Model, loss_config: Any) -> None:
    """Compile `model` with the loss that `loss_config` describes, if it can be deserialized.

    The exporter uses the loss to distinguish logits from regression outputs, and to compute the task score.
    """
    if loss := _deserialize_loss(loss_config):
        with contextlib.suppress(ValueError):
            model.compile(optimizer=None, loss=loss)


def _deserialize_loss(loss_config: Any) -> Any:
    """Return the built-in or registered loss for `loss_config`, or None. No module is imported.

    For a list or dict with one loss per output, unknown losses are replaced with "mse".
    """
    if isinstance(loss_config, list):
        return [_deserialize_loss(item) or "mse" for item in loss_config]
    if isinstance(loss_config, dict) and "class_name" not in loss_config:
        return {name: _deserialize_loss(item) or "mse" for name, item in loss_config.items()}
    is_class = isinstance(loss_config, dict) and loss_config["class_name"] != "function"
    if is_class:
        name = loss_config.get("registered_name") or loss_config["class_name"]
    else:
        name = loss_config["config"] if isinstance(loss_config, dict) else loss_config
    if not isinstance(name, str):
        return None
    with contextlib.suppress(TypeError, ValueError):
        loss = keras.saving.get_registered_object(name) or keras.losses.get(name)
        if not is_class:
            return loss
        # Arguments such as Huber's `delta` are scalars. Any other value could refer to code.
        arguments = {
            key: value
            for key, value in loss_config["config"].items()
            if isinstance(value, bool | int | float) or key == "name"
        }
        loss_class = loss if isinstance(loss, type) else type(loss)
        return loss_class(**arguments)
    return None


def _describe_root_cause(error: BaseException) -> str:
    """Return a message for the root cause of `error`. Keras's outer errors quote the entire config."""
    while error.__context__ is not None and not error.__suppress_context__:
        error = error.__context__
    message = " ".join(str(error).split())
    if "Could not locate" in message or "cannot be imported" in message or isinstance(error, ImportError):
        first_sentence = message.split(". ")[0]
        return f"{first_sentence}. Register your layers with Keras, and pass their module to --import."
    if isinstance(error, ValueError | TypeError | OSError):
        return message[:600]
    return f"the model config is incomplete or invalid ({error!r:.200})."
