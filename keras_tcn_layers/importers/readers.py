"""Readers that extract the config and the stored weights from `.keras`, HDF5 and JSON files."""

import contextlib
import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

type Config = dict[str, Any]
# An HDF5 dataset, whose values are read only when it is converted to an array.
type StoredArray = h5py.Dataset

_SAVE_HINT = "Pass a complete model from `model.save('model.keras')` or `model.save('model.h5')`"
# The first bytes of a file from `torch.save`, before it used ZIP archives.
_PYTORCH_PICKLE_SIGNATURE = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")


@dataclass(frozen=True)
class StoredWeights:
    """The weights in a file. Exactly one attribute is set, depending on the file format.

    Attributes:
        by_layer: For a legacy `.h5` file, the ordered weight names and arrays of each layer that has any.
        by_path: For a `.keras` or `.weights.h5` file, the arrays by attribute path, as `layers/dense/vars/0`.
    """

    by_layer: dict[str, list[tuple[str, StoredArray]]] | None = None
    by_path: dict[str, StoredArray] | None = None


@dataclass(frozen=True)
class ModelFile:
    """The contents of a saved model.

    Attributes:
        config: The serialized architecture.
        weights: The stored weights.
        is_keras_2: Whether Keras 2 or `tf.keras` wrote the file.
        loss: The config of the loss that the model was compiled with, if any.
        is_native: Whether it is a `.keras` file of Keras 3, which Keras can load without an upgrade.
    """

    config: Config
    weights: StoredWeights
    is_keras_2: bool
    loss: Any = None
    is_native: bool = False


@contextlib.contextmanager
def open_model_file(path: Path, weights: Path | None) -> Iterator[ModelFile]:
    """Open a saved model.

    The format is detected from the content, because a file in a DVC or Hugging Face cache has no suffix.

    Args:
        path: A `.keras` or `.h5` file, or a JSON architecture.
        weights: The HDF5 weights file if `path` is a JSON architecture, otherwise None.

    Yields:
        The contents of the file. Its weights are readable until the context exits.

    Raises:
        ValueError: If the files are corrupt, have an unsupported format, or are not one complete model.
    """
    if path.is_dir() or path.suffix == ".pb":
        raise ValueError(
            "the path is a directory or a SavedModel, which contains traced functions instead of layers. "
            f"{_SAVE_HINT}: load the model with the Keras version that saved it, and save it again."
        )
    with contextlib.ExitStack() as exit_stack:
        if _has_zip_signature(path):
            model_file = _read_keras_archive(path, exit_stack)
        elif h5py.is_hdf5(path):
            model_file = _read_h5_model(_open_hdf5(path, exit_stack))
        else:
            yield _read_json_model(path, weights, exit_stack)
            return
        if weights is not None:
            raise ValueError(
                "the file already contains weights, and `weights` applies only to a JSON architecture. "
                f"Received: weights='{weights}'. Omit it."
            )
        yield model_file


def _has_zip_signature(path: Path) -> bool:
    """Return whether the file at `path` starts with the ZIP signature.

    `zipfile.is_zipfile` and `h5py.is_hdf5` search within a file, so the latter can match the HDF5 file
    inside a `.keras` archive.
    """
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _read_h5_model(file: h5py.File) -> ModelFile:
    """Return the model in the legacy `.h5` `file`."""
    if "model_config" not in file.attrs:
        raise ValueError(
            f"the file contains weights but no architecture. {_SAVE_HINT}, or pass the JSON from "
            "`model.to_json()` with this file as `weights` (--weights)."
        )
    config = json.loads(file.attrs["model_config"])
    loss = json.loads(file.attrs.get("training_config", "{}")).get("loss")
    return ModelFile(config, _read_weights(file), _is_keras_2(file.attrs.get("keras_version")), loss)


def _read_keras_archive(path: Path, exit_stack: contextlib.ExitStack) -> ModelFile:
    """Return the model in the `.keras` archive at `path`. `exit_stack` closes its weights file."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if "config.json" not in names:
                raise _make_format_error(is_pytorch=any(name.endswith("data.pkl") for name in names))
            config = json.loads(archive.read("config.json"))
            metadata = json.loads(archive.read("metadata.json"))
            weights_buffer = io.BytesIO(archive.read("model.weights.h5"))
    except zipfile.BadZipFile, KeyError, json.JSONDecodeError, UnicodeError:
        raise _make_corruption_error() from None
    is_keras_2 = _is_keras_2(metadata.get("keras_version"))
    loss = (config.get("compile_config") or {}).get("loss")
    weights = _read_weights(_open_hdf5(weights_buffer, exit_stack))
    return ModelFile(config, weights, is_keras_2, loss, is_native=not is_keras_2)


def _read_json_model(path: Path, weights_path: Path | None, exit_stack: contextlib.ExitStack) -> ModelFile:
    """Return the architecture at `path` with the weights at `weights_path`, which `exit_stack` closes."""
    content = path.read_bytes()
    try:
        config = json.loads(content)
    except ValueError:
        if content.lstrip()[:1] in (b"", b"{"):
            raise _make_corruption_error() from None
        raise _make_format_error(is_pytorch=content.startswith(_PYTORCH_PICKLE_SIGNATURE)) from None
    if not isinstance(config, dict) or not {"class_name", "config"} <= config.keys():
        raise ValueError(f"the JSON is not an architecture from `model.to_json()`. {_SAVE_HINT}.")
    if weights_path is None:
        raise ValueError(
            "the file contains an architecture but no weights. Pass their file as `weights` (--weights)."
        )
    if not (weights_path.is_file() and h5py.is_hdf5(weights_path)) or _has_zip_signature(weights_path):
        raise ValueError(
            f"weights='{weights_path}' is not an HDF5 file. Pass the file from "
            "`model.save_weights('model.weights.h5')`."
        )
    weights = _read_weights(_open_hdf5(weights_path, exit_stack))
    return ModelFile(config, weights, _is_keras_2(config.get("keras_version")))


def _make_format_error(is_pytorch: bool) -> ValueError:
    """Return the error for a file in an unsupported format, with a specific hint if `is_pytorch`."""
    if is_pytorch:
        return ValueError(
            "the file is a PyTorch file, not a Keras model. Build the model with this package's `TCN`, which "
            "also trains on PyTorch (KERAS_BACKEND=torch), and save it with `model.save('model.keras')`."
        )
    return ValueError(
        f"the file has an unsupported format. Expected a .keras, .h5 or JSON file. {_SAVE_HINT}."
    )


def _make_corruption_error() -> ValueError:
    """Return the error for a file that starts like a supported format, but cannot be parsed."""
    return ValueError(
        "the file is truncated or corrupt. Expected a .keras, .h5 or JSON file. Copy it again, or save the "
        "model again with `model.save('model.keras')`."
    )


def _is_keras_2(version: str | bytes | None) -> bool:
    """Return whether the stored Keras `version`, such as "2.2.4-tf", is earlier than Keras 3."""
    # Only Keras 3's JSON stores no version.
    return version is not None and not _decode_string(version).startswith("3")


def _open_hdf5(source: Path | io.BytesIO, exit_stack: contextlib.ExitStack) -> h5py.File:
    """Open `source` in `exit_stack`, and reject it if it has links or externally stored data."""
    try:
        file = exit_stack.enter_context(h5py.File(source, "r"))
    except OSError:
        raise _make_corruption_error() from None

    def find_external_entry(name: str, link: object) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        item = file[name]
        return name if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual) else None

    if name := file.visititems_links(find_external_entry):
        raise ValueError(
            f"the HDF5 entry '{name}' is a link or is stored in another file, which is never read. "
            f"{_SAVE_HINT}."
        )
    return file


def _read_weights(file: h5py.File) -> StoredWeights:
    """Return the datasets of `file`: by layer if it has the legacy `.h5` layout, otherwise by path."""
    root = file.get("model_weights", file)
    if layer_names := _read_name_list(root, "layer_names"):
        by_layer = {}
        for layer_name in layer_names:
            group = root[layer_name]
            if weight_names := _read_name_list(group, "weight_names"):
                by_layer[layer_name] = [(name, group[name]) for name in weight_names]
        return StoredWeights(by_layer=by_layer)
    by_path = {}

    def collect_dataset(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            # Keras 2 wrote backslashes on Windows, and before 2.14 used another name for "layers".
            by_path[name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")] = item

    file.visititems(collect_dataset)
    return StoredWeights(by_path=by_path)


def _read_name_list(group: h5py.Group, key: str) -> list[str]:
    """Return the names in the attribute `key` of `group`. A long list is in `key0`, `key1`, etc."""
    if key in group.attrs:
        chunk_keys = [key]
    else:
        chunk_keys = [f"{key}{i}" for i in range(len(group.attrs)) if f"{key}{i}" in group.attrs]
    return [_decode_string(name) for chunk_key in chunk_keys for name in group.attrs[chunk_key]]


def _decode_string(value: object) -> str:
    """Return the HDF5 attribute `value`, which can be bytes, as a string."""
    return value.decode() if isinstance(value, bytes) else str(value)
