"""Validation of saved model configs, and their upgrade to the format of Keras 3.

An entry is a serialized Keras object: a dict with the keys "class_name" and "config".
"""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import keras

from keras_tcn_layers.importers.readers import Config

MODEL_CLASS_NAMES = ("Sequential", "Functional", "Model")
_FILE_LOADING_LAYERS = ("TFSMLayer", "TorchModuleWrapper", "FlaxLayer", "JaxLayer")
_SAFE_MODULE_PREFIXES = (
    "keras.activations",
    "keras.ops",
    "keras.src.activations",
    "keras.src.ops",
    "keras.src.losses",
)
# Keras 2 stored these keys. They do not affect the outputs of a layer whose constructor lacks them.
_IGNORED_KEYS = {
    "batch_input_shape",
    "groups",
    "implementation",
    "input_length",
    "kernel_constraint",
    "kernel_initializer",
    "kernel_regularizer",
    "key_shape",
    "query_shape",
    "ragged",
    "seed",
    "time_major",
    "value_shape",
}


def iter_entries(config: Any, parent_class: str | None = None) -> Iterator[tuple[Config, str | None]]:
    """Iterate recursively over the serialized objects in a config, parents before children.

    Args:
        config: A config, or any value in one.
        parent_class: The class name of the entry that contains `config`, if any.

    Yields:
        Each entry, and the class name of the entry that contains it.
    """
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str):
            yield config, parent_class
            parent_class = config["class_name"]
        config = list(config.values())
    if isinstance(config, list):
        for child in config:
            yield from iter_entries(child, parent_class)


def get_class_name(entry: Config) -> str:
    """Return the class name of `entry`, without the "package>" prefix of a registered class."""
    return str(entry["class_name"]).rpartition(">")[2]


def validate_safe_config(config: Config, is_native: bool) -> None:
    """Check that deserializing a config neither runs stored code nor reads another file.

    Args:
        config: The model's config.
        is_native: Whether it is from a Keras 3 `.keras` file, where a `Lambda` can refer to a named function.

    Raises:
        ValueError: If `config` contains a Python lambda, a layer that loads a file, or a function that is
            neither registered nor in a safe module.
    """
    for entry, _ in iter_entries(config["config"]):
        class_name = get_class_name(entry)
        # The config of a function is its name.
        entry_config = entry.get("config")
        arguments = entry_config if isinstance(entry_config, dict) else {}
        name = entry_config.get("name") if isinstance(entry_config, dict) else entry_config
        function = arguments.get("function")
        has_named_function = (
            is_native and isinstance(function, dict) and function.get("class_name") == "function"
        )
        if class_name == "__lambda__" or (class_name == "Lambda" and not has_named_function):
            raise ValueError(
                f"layer '{name}' contains a Python lambda, and code in a file is never run (Keras's "
                "safe_mode). Rebuild the model in Python with a layer or an expression such as `x[:, -1]` "
                "instead, and pass its `model.to_json()` with this model's .h5 weights file as `weights`. "
                "Alternatively, export the model from Python with `export_tflite`."
            )
        if class_name in _FILE_LOADING_LAYERS or isinstance(arguments.get("vocabulary"), str):
            raise ValueError(
                f"layer '{name}' ({class_name}) would load another file or a pickle. Save the model without "
                "this layer."
            )
        module = str(entry.get("module") or "builtins")
        is_registered = keras.saving.get_registered_object(str(entry_config)) or module == "builtins"
        if class_name == "function" and not (is_registered or module.startswith(_SAFE_MODULE_PREFIXES)):
            raise ValueError(
                f"the config refers to the unregistered function {module}.{entry_config}, which is unsafe to "
                "call. If it is your function, register it with Keras and pass its module to --import."
            )


def decode_config(config: Any) -> Any:
    """Return a copy of `config` in which the encoded tuples and shapes of an .h5 file are lists."""
    if isinstance(config, list):
        return list(map(decode_config, config))
    if not isinstance(config, dict):
        return config
    if config.get("class_name") in ("__tuple__", "TensorShape") and "items" in config:
        return decode_config(config["items"])
    return {key: decode_config(value) for key, value in config.items()}


def wrap_layer_lists(config: Config) -> None:
    """Upgrade, in place, each Sequential in `config` that is only a list of layers (Keras before 2.2.3)."""
    for entry, _ in iter_entries(config):
        if entry["class_name"] == "Sequential" and isinstance(entry["config"], list):
            entry["config"] = {"name": "sequential", "layers": entry["config"]}


def set_module_names(config: Config, is_keras_2: bool) -> None:
    """Set each entry's "module" to the Keras 3 module of its class, and upgrade its build config.

    An .h5 file stores no module names, and those of Keras 2 no longer exist.

    Args:
        config: The model's config, which is modified in place.
        is_keras_2: Whether Keras 2 wrote `config`.
    """
    for entry, _ in iter_entries(config):
        class_name = entry["class_name"]
        entry_config = entry.get("config") or {}
        has_valid_module = "module" in entry and not (
            is_keras_2 and str(entry["module"]).startswith("keras.")
        )
        if class_name.startswith("__") or has_valid_module:
            continue
        module_name: str | None
        if class_name == "Sequential":
            module_name = "keras"
        elif class_name in MODEL_CLASS_NAMES:
            module_name = _find_functional_module_name()
        else:
            # An operation such as `Add` can have the same class name as a layer, but has no dtype.
            is_operation = not is_keras_2 and "inbound_nodes" in entry and "dtype" not in entry_config
            modules = _find_operation_modules() if is_operation else []
            modules += [keras.layers, keras.initializers, keras.regularizers, keras.constraints]
            module_name = next((module.__name__ for module in modules if hasattr(module, class_name)), None)
        entry.update(module=module_name, registered_name=class_name)
        if is_keras_2:
            entry.pop("build_config", None)
        elif class_name == "Sequential" and entry_config.get("build_input_shape"):
            entry.setdefault("build_config", {"input_shape": entry_config["build_input_shape"]})


def upgrade_config(config: Config) -> None:
    """Convert the arguments of Keras 2 layers to those of Keras 3.

    Args:
        config: The model's config, which is modified in place.

    Raises:
        ValueError: If a layer has `time_major=True`, which has no equivalent.
    """
    for entry, _ in iter_entries(config):
        layer_config = entry.get("config")
        if not isinstance(layer_config, dict):
            continue
        if "name" not in layer_config:
            _remove_obsolete_initializer_arguments(entry)
            continue
        if isinstance(policy := layer_config.get("dtype"), dict):
            layer_config["dtype"] = policy["config"]["name"]
        layer_class = getattr(keras.layers, entry["class_name"], None)
        if isinstance(layer_class, type) and layer_class is not keras.layers.InputLayer:
            _upgrade_layer_config(layer_class, layer_config)


def _upgrade_layer_config(layer_class: type, layer_config: Config) -> None:
    """Convert the Keras 2 `layer_config` of the built-in `layer_class` in place."""
    if layer_config.get("time_major"):
        raise ValueError(
            f"layer '{layer_config['name']}' has time_major=True, which Keras 3 does not support. Save the "
            "model with time_major=False."
        )
    parameters = inspect.signature(layer_class.__init__).parameters  # type: ignore[misc]
    ignored_keys = _IGNORED_KEYS if "kwargs" in parameters else _IGNORED_KEYS | {"trainable", "noise_shape"}
    for key in (layer_config.keys() & ignored_keys) - parameters.keys():
        del layer_config[key]
    if layer_class is keras.layers.BatchNormalization and isinstance(layer_config["axis"], list):
        [layer_config["axis"]] = layer_config["axis"]
    if layer_class is keras.layers.LeakyReLU:
        layer_config["negative_slope"] = layer_config.pop("alpha")
    for key in ("activation", "recurrent_activation"):
        if key in layer_config:
            layer_config[key] = convert_keras_2_activation(layer_config[key])


def _remove_obsolete_initializer_arguments(entry: Config) -> None:
    """Remove arguments such as TensorFlow 1's `dtype` from `entry`. They do not affect loaded weights."""
    if isinstance(initializer := getattr(keras.initializers, entry["class_name"], None), type):
        parameters = inspect.signature(initializer).parameters
        entry["config"] = {key: value for key, value in entry["config"].items() if key in parameters}


def convert_keras_2_activation(activation: Any) -> Any:
    """Return the serialized Keras 3 activation that is equivalent to the serialized Keras 2 `activation`."""
    if activation == "hard_sigmoid":
        return keras.saving.serialize_keras_object(hard_sigmoid_of_keras_2)
    return activation


# Saved models store this function's name, so it must not be renamed.
@keras.saving.register_keras_serializable(package="keras_tcn_layers")
def hard_sigmoid_of_keras_2(x: Any) -> Any:
    """Return the hard sigmoid of `x` with Keras 2's slope of 1/5. Keras 3 uses 1/6."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)


def _find_functional_module_name() -> str:
    """Return the name of the module of Keras's `Functional` class, which is not public."""
    # Explicit names leave Keras's automatic name counters unchanged.
    inputs = keras.Input((1,), name="x")
    model = keras.Model(inputs, keras.layers.Identity(name="y")(inputs), name="m")
    return type(model).__module__


def _find_operation_modules() -> list[ModuleType]:
    """Return the modules of Keras's operation classes, which are not public."""
    functions = (keras.ops.add, keras.ops.relu, keras.ops.cast, keras.ops.rsqrt)
    return [module for function in functions if (module := inspect.getmodule(function))]
