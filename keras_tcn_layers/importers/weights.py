"""Assignment of stored arrays to the weights of a rebuilt model.

A legacy `.h5` file lists the arrays of each layer in order. A `.keras` or `.weights.h5` file stores each
array under the path of attributes that leads to its weight.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_tcn_layers.graph.keras_graph import iter_nested_layers
from keras_tcn_layers.importers import configs, keras_tcn
from keras_tcn_layers.importers.readers import Config, StoredArray, StoredWeights

type _WeightMatches = Iterator[tuple[keras.Variable, StoredArray]]
_MISMATCH_HINT = "Pass the weights that were saved with this architecture."


def assign_weights(model: keras.Model, config: Config, stored_weights: StoredWeights) -> None:
    """Assign a stored array to every weight of a model.

    Args:
        model: The model, which is modified in place.
        config: The config that `model` was built from.
        stored_weights: The arrays in the file.

    Raises:
        ValueError: If `model` is not built, or a weight has no stored array of the same shape.
    """
    if not model.built:  # It has no weights to assign, and its first call would create random ones.
        raise ValueError(
            "the model was saved before it was built. Call it once on a batch, and save it again."
        )
    if stored_weights.by_layer is None:
        matches = _match_by_path(model, config, stored_weights.by_path or {})
    else:
        matches = _match_by_order(model, config, stored_weights.by_layer)
    assigned_ids = set()
    for weight, array in matches:
        if tuple(weight.shape) != array.shape:
            raise ValueError(
                f"weight '{weight.path}' has shape {tuple(weight.shape)}, but the stored array has shape "
                f"{array.shape}. {_MISMATCH_HINT}"
            )
        weight.assign(np.asarray(array))
        assigned_ids.add(id(weight))
    for weight in model.weights:
        if id(weight) not in assigned_ids:
            raise ValueError(f"the file has no value for weight '{weight.path}'. {_MISMATCH_HINT}")
    for layer in iter_nested_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def get_group_names(entries: list[Config]) -> Iterator[str]:
    """Yield the HDF5 group name of each of the layer `entries`: its class in snake case, with a counter.

    >>> list(get_group_names([{"class_name": name} for name in ("Dense", "TimeDistributed", "Dense")]))
    ['dense', 'time_distributed', 'dense_1']
    """
    counts = Counter[str]()
    for entry in entries:
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", configs.get_class_name(entry)).lower()
        yield f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1


def _list_layer_entries(model: keras.Model, config: Config) -> list[tuple[keras.Layer, Config]]:
    """Return each layer of `model` with its entry, in the order of `config`, which rebuilding can change."""
    layers_by_name = {layer.name: layer for layer in model.layers}
    return [
        (layers_by_name[entry["config"]["name"]], entry)
        for entry in config["config"]["layers"]
        if entry["config"].get("name") in layers_by_name
    ]


def _is_model(entry: Config) -> bool:
    """Return whether `entry` is a Sequential or functional model."""
    return entry["class_name"] in configs.MODEL_CLASS_NAMES


def _match_by_order(
    model: keras.Model, config: Config, arrays_by_layer: dict[str, list[tuple[str, StoredArray]]]
) -> _WeightMatches:
    """Yield each weight of `model` with its array from `arrays_by_layer`, the layout of a legacy .h5 file."""
    layer_entries = [(layer, entry) for layer, entry in _list_layer_entries(model, config) if layer.weights]
    if len(layer_entries) != len(arrays_by_layer):
        raise ValueError(
            f"the model has {len(layer_entries)} layers with weights, but the file has "
            f"{len(arrays_by_layer)}. {_MISMATCH_HINT}"
        )
    # A model that was recreated in Python has other layer names. It is matched by order, as in Keras.
    has_same_names = arrays_by_layer.keys() == {layer.name for layer, _ in layer_entries}
    for (layer, entry), stored_name in zip(layer_entries, arrays_by_layer, strict=True):
        named_arrays = arrays_by_layer[layer.name if has_same_names else stored_name]
        yield from _match_layer_by_order(layer, entry, named_arrays)


def _match_layer_by_order(
    layer: keras.Layer, entry: Config, named_arrays: list[tuple[str, StoredArray]]
) -> _WeightMatches:
    """Yield each weight of the top-level `layer` with its array from `named_arrays`.

    The file lists trainable weights before non-trainable ones. Those of keras-tcn layers are matched by name.
    """
    leaf_layers = list(dict.fromkeys(_iter_leaf_layers(layer, entry)))
    tcn_layers = sorted(filter(keras_tcn.is_converted, leaf_layers), key=lambda tcn: not tcn.trainable)
    other_layers = [leaf for leaf in leaf_layers if leaf not in tcn_layers]
    other_weights = [weight for leaf in other_layers for weight in leaf.trainable_weights]
    other_weights += [weight for leaf in other_layers for weight in leaf.non_trainable_weights]

    arrays_by_tcn = defaultdict(list)
    other_arrays = []
    for path, array in named_arrays:
        if tcn_layers and (match := keras_tcn.WEIGHT_PATH_PATTERN.fullmatch(path)):
            arrays_by_tcn[match["layer_path"]].append((path, array))
        else:
            other_arrays.append((path, array))
    if tcn_layers and len(other_arrays) > len(other_weights):
        # Raises the specific error for keras-tcn weights outside a residual block.
        yield from keras_tcn.match_weights(tcn_layers[0], other_arrays)
    if len(other_arrays) != len(other_weights) or len(arrays_by_tcn) != len(tcn_layers):
        raise ValueError(
            f"the weights of layer '{layer.name}' do not match those in the file. {_MISMATCH_HINT}"
        )
    yield from zip(other_weights, (array for _, array in other_arrays), strict=True)
    for tcn, tcn_arrays in zip(tcn_layers, arrays_by_tcn.values(), strict=True):
        yield from keras_tcn.match_weights(tcn, tcn_arrays)


def _iter_leaf_layers(layer: keras.Layer, entry: Config | None) -> Iterator[keras.Layer]:
    """Yield the layers in `layer` that are neither models nor wrappers, in the order of its `entry`."""
    if entry and _is_model(entry):
        for child, child_entry in _list_layer_entries(layer, entry):
            yield from _iter_leaf_layers(child, child_entry)
    elif isinstance(layer, keras.layers.Bidirectional):
        yield from _iter_leaf_layers(layer.forward_layer, None)
        yield from _iter_leaf_layers(layer.backward_layer, None)
    elif isinstance(layer, keras.layers.TimeDistributed):
        yield from _iter_leaf_layers(layer.layer, entry["config"]["layer"] if entry else None)
    else:
        yield layer


def _match_by_path(layer: Any, entry: Config | None, arrays: dict[str, StoredArray]) -> _WeightMatches:
    """Yield each weight of `layer` with its array, for the layout of a `.keras` or `.weights.h5` file.

    Args:
        layer: A layer, a model, or a list of layers.
        entry: The serialized `layer`, if it is known.
        arrays: The stored arrays, by their paths relative to `layer`.
    """
    if keras_tcn.is_converted(layer):
        yield from keras_tcn.match_weights(layer, arrays.items())
        return
    groups = _group_arrays(arrays)
    if isinstance(layer, list | tuple):
        group_names = get_group_names([{"class_name": type(child).__name__} for child in layer])
        for name, child in zip(group_names, layer, strict=True):
            yield from _match_by_path(child, None, groups[name])
        return
    if entry and _is_model(entry):
        layer_entries = _list_layer_entries(layer, entry)
        layer_groups = _group_arrays(groups["layers"])
        group_names = get_group_names([child_entry for _, child_entry in layer_entries])
        for name, (child, child_entry) in zip(group_names, layer_entries, strict=True):
            yield from _match_by_path(child, child_entry, layer_groups[name])
        return

    # The group "vars" contains the layer's direct weights by index. The other groups are its attributes.
    direct_arrays = groups.pop("vars", {})
    sublayer_weight_ids = {
        id(weight)
        for sublayer in iter_nested_layers(layer)
        if sublayer is not layer
        for weight in sublayer.weights
    }
    direct_weights = [weight for weight in layer.weights if id(weight) not in sublayer_weight_ids]
    for index, weight in enumerate(direct_weights):
        if str(index) in direct_arrays:
            yield weight, direct_arrays[str(index)]
    for name, child_arrays in groups.items():
        # Some attributes have gained or lost a leading underscore between Keras versions.
        attributes = (getattr(layer, spelling, None) for spelling in (name, f"_{name}", name.lstrip("_")))
        if child := next(
            (value for value in attributes if isinstance(value, keras.Layer | list | tuple)), None
        ):
            argument = entry["config"].get(name) if entry and "config" in entry else None
            yield from _match_by_path(child, argument if isinstance(argument, dict) else None, child_arrays)


def _group_arrays(arrays: dict[str, StoredArray]) -> defaultdict[str, dict[str, StoredArray]]:
    """Return `arrays` grouped by the first component of each path, and keyed by the remainder.

    >>> dict(_group_arrays({"vars/0": 1, "cell/vars/0": 2}))
    {'vars': {'0': 1}, 'cell': {'vars/0': 2}}
    """
    groups: defaultdict[str, dict[str, StoredArray]] = defaultdict(dict)
    for path, array in arrays.items():
        group_name, _, relative_path = path.partition("/")
        groups[group_name][relative_path] = array
    return groups
