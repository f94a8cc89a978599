"""Conversion of keras-tcn 3.1 to 3.5.7 layers to `TCN`. keras-tcn does not need to be installed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

import keras
import numpy as np

from keras_tcn_layers.importers import configs
from keras_tcn_layers.importers.readers import Config, StoredArray
from keras_tcn_layers.layers.tcn import TCN

_RENAMED_ARGUMENTS = {
    "nb_filters": "filters",
    "nb_stacks": "stacks",
    "dropout_rate": "dropout",
    "use_skip_connections": "skip_sum",
}
_UNCHANGED_ARGUMENTS = (
    *("name", "trainable", "dtype", "activity_regularizer", "kernel_size", "dilations", "padding"),
    *("return_sequences", "activation", "kernel_initializer", "go_backwards"),
)
_FORWARDED_ARGUMENTS = {*_RENAMED_ARGUMENTS, *_UNCHANGED_ARGUMENTS}
_NORMALIZATIONS = ("batch", "layer", "weight")
_KNOWN_ARGUMENTS = {
    *_FORWARDED_ARGUMENTS,
    *(f"use_{normalization}_norm" for normalization in _NORMALIZATIONS),
    "return_state",
    "batch_input_shape",
}
# For these activations f(f(x)) == f(x), so keras-tcn's extra activation can be omitted.
_IDEMPOTENT_ACTIVATIONS = ("relu", "relu6", "linear", None)
# In a list of blocks, the first block has no index suffix.
WEIGHT_PATH_PATTERN = re.compile(
    r"(?P<layer_path>.*?)(?:residual_blocks/)?residual_block(?:_(?P<block_index>\d+))?/(?P<weight_path>.*)"
)
# In the order of their indices in a `.keras` file.
_NORMALIZATION_WEIGHT_NAMES = ("gamma", "beta", "moving_mean", "moving_variance")


class _SublayerType(Enum):
    """The role of a sublayer in a residual block."""

    CONVOLUTION = auto()
    NORMALIZATION = auto()
    SHORTCUT = auto()


def convert_config(config: Config, is_keras_2: bool) -> int:
    """Replace each keras-tcn layer in a config with an equivalent `TCN`.

    Args:
        config: The model's config, which is modified in place.
        is_keras_2: Whether Keras 2 wrote `config`.

    Returns:
        The number of converted layers.

    Raises:
        ValueError: If a layer has an argument that `TCN` cannot reproduce.
    """
    entries = [
        (entry, parent) for entry, parent in configs.iter_entries(config) if _is_keras_tcn_entry(entry)
    ]
    for entry, parent_class in entries:
        layer = _convert_layer(entry["config"], parent_class, is_keras_2)
        entry.update(keras.saving.serialize_keras_object(layer))
    return len(entries)


def is_converted(layer: Any) -> bool:
    """Return whether `layer` is a `TCN` with `use_mask=False`, as every converted keras-tcn layer is."""
    return isinstance(layer, TCN) and not layer.use_mask


def _is_keras_tcn_entry(entry: Config) -> bool:
    """Return whether `entry` is the `TCN` class of keras-tcn, and not that of this package."""
    return configs.get_class_name(entry) == "TCN" and "nb_filters" in entry.get("config", ())


def _convert_layer(config: Config, parent_class: str | None, is_keras_2: bool) -> TCN:
    """Return the `TCN` for the keras-tcn layer `config`, which is nested in a `parent_class` entry."""
    unsupported_names = [name for name in sorted(config.keys() - _KNOWN_ARGUMENTS) if config[name]]
    # keras-tcn ignores `return_state`, but `Bidirectional` does not.
    if config.get("return_state") and parent_class == "Bidirectional":
        unsupported_names.append("return_state")
    try:
        if unsupported_names:
            name = unsupported_names[0]
            raise ValueError(f"{name}={config[name]!r} has no equivalent in `TCN`. Retrain the model.")
        arguments = {
            _RENAMED_ARGUMENTS.get(name, name): config[name] for name in config.keys() & _FORWARDED_ARGUMENTS
        }
        if is_keras_2:
            arguments["activation"] = configs.convert_keras_2_activation(config["activation"])
        # Releases up to 3.1.2 have neither key, and use ReLU inside a block regardless of `activation`.
        has_fixed_relu = not config.keys() & {"use_weight_norm", "go_backwards"}
        return TCN(
            **{name: keras.saving.deserialize_keras_object(value) for name, value in arguments.items()},
            normalization=next((name for name in _NORMALIZATIONS if config.get(f"use_{name}_norm")), None),
            branch_activation="relu" if has_fixed_relu and config["activation"] != "relu" else None,
            activate_branch=not has_fixed_relu and config["activation"] not in _IDEMPOTENT_ACTIVATIONS,
            use_mask=False,
        )
    except ValueError as error:
        hint = " (use_layer_norm=True)" if "layer normalization" in str(error).lower() else ""
        raise ValueError(f"keras-tcn layer '{config['name']}'{hint} cannot be converted: {error}") from None


def match_weights(
    tcn: TCN, named_arrays: Iterable[tuple[str, StoredArray]]
) -> Iterator[tuple[keras.Variable, StoredArray]]:
    """Match the weights of a converted layer with the stored arrays of the keras-tcn layer.

    Args:
        tcn: The converted layer.
        named_arrays: The stored arrays, each with its weight name (.h5) or its path (.keras).

    Yields:
        Each weight of `tcn` that has a stored array, and that array.

    Raises:
        ValueError: If the arrays are from keras-tcn before 3.1, or weight normalization is uninitialized.
    """
    # Indexed as `stored_sublayers[block_index, sublayer_type][sublayer_index][weight_name]`.
    stored_sublayers: dict[tuple[int, _SublayerType], dict[int, dict[str, StoredArray]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for path, array in named_arrays:
        match = WEIGHT_PATH_PATTERN.fullmatch(path)
        if not match:
            raise ValueError(
                f"keras-tcn layer '{tcn.name}' has a weight outside its residual blocks, as in releases "
                "before 3.1. Their architecture is different and cannot be converted. Retrain the model."
            )
        if re.search("_naked_clone_layer|data_dep_init", path):  # Weight normalization's temporary copy.
            continue
        sublayer_type, sublayer_index, weight_name = _parse_weight_path(
            match["weight_path"], len(array.shape)
        )
        stored_sublayers[int(match["block_index"] or 0), sublayer_type][sublayer_index][weight_name] = array

    for block_index, block in enumerate(tcn.blocks):
        for sublayer_type, sublayers in (
            (_SublayerType.CONVOLUTION, block.convs),
            (_SublayerType.NORMALIZATION, block.norms),
            (_SublayerType.SHORTCUT, [block.projection]),
        ):
            # Releases number the sublayers differently, but always in increasing order.
            indexed_arrays = sorted(stored_sublayers[block_index, sublayer_type].items())
            for sublayer, (_, arrays) in zip(filter(None, sublayers), indexed_arrays, strict=False):
                if not np.all(arrays.get("initialized", True)):
                    raise ValueError(
                        f"keras-tcn layer '{tcn.name}' was saved before its weight normalization was "
                        "initialized. Call the model on a batch, and save it again."
                    )
                for weight in sublayer.weights:
                    stored_name = "g" if weight.name == "gain" else weight.name
                    if stored_name in arrays:
                        yield weight, arrays[stored_name]


def _parse_weight_path(path: str, rank: int) -> tuple[_SublayerType, int, str]:
    """Return the sublayer type, sublayer index and weight name for a `path` within a residual block.

    A `.keras` file stores indices instead of weight names, so the name is inferred from the array's `rank`.

    >>> _parse_weight_path("conv1D_1/kernel:0", rank=3)
    (<_SublayerType.CONVOLUTION: 1>, 1, 'kernel')
    >>> _parse_weight_path("weight_normalization_3/layer/vars/0", rank=1)
    (<_SublayerType.CONVOLUTION: 1>, 3, 'bias')
    """
    *groups, weight_name = path.partition(":")[0].split("/")
    sublayer_name = next(
        (name for name in reversed(groups) if re.search("conv|norm", name, re.IGNORECASE)), ""
    )
    if "match" in sublayer_name:
        sublayer_type = _SublayerType.SHORTCUT
    elif re.search("conv|weight_norm", sublayer_name):
        sublayer_type = _SublayerType.CONVOLUTION
    else:
        sublayer_type = _SublayerType.NORMALIZATION
    if weight_name.isdigit():
        if sublayer_type is _SublayerType.NORMALIZATION:
            weight_name = _NORMALIZATION_WEIGHT_NAMES[int(weight_name)]
        elif rank == 3:
            weight_name = "kernel"
        elif rank == 0:
            weight_name = "initialized"
        else:
            weight_name = "g" if "weight_norm" in groups[-2] else "bias"
    index_match = re.search(r"_(\d+)$", sublayer_name)
    return sublayer_type, int(index_match[1]) if index_match else 0, weight_name
