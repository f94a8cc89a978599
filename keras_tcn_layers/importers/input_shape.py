"""Inference of the input shape of a Sequential model that was saved without one."""

from keras_tcn_layers.importers import configs
from keras_tcn_layers.importers.readers import Config, StoredArray, StoredWeights
from keras_tcn_layers.importers.weights import get_group_names

# After one of these layers, the shape of a kernel does not determine the model's feature count.
_RESHAPING_LAYERS = ("Flatten", "Reshape", "Permute", "RepeatVector", "CategoryEncoding")


def add_missing_input_shape(config: Config, weights: StoredWeights, length: int | None) -> None:
    """Set `build_input_shape` in the `config` of a Sequential model that has no input shape.

    Args:
        config: The model's config, which is modified in place.
        weights: The stored weights, whose first kernel determines the feature count.
        length: The number of time steps, or None for any number.

    Raises:
        ValueError: If the stored weights do not determine the feature count.
    """
    if config["class_name"] != "Sequential":
        return
    entries = config["config"]["layers"]
    first_config = entries[0]["config"]
    if (
        first_config.get("batch_input_shape")
        or first_config.get("batch_shape")
        or config["config"].get("build_input_shape")
    ):
        return
    shape = [None, length, *_infer_step_shape(entries, weights)]
    config["config"]["build_input_shape"] = shape
    config["build_config"] = {"input_shape": shape}


def _infer_step_shape(entries: list[Config], weights: StoredWeights) -> list[int]:
    """Return the shape of one time step, from the first of the layer `entries` that has `weights`."""
    for entry, group_name in zip(entries, get_group_names(entries), strict=True):
        class_name = configs.get_class_name(entry)
        if class_name in _RESHAPING_LAYERS or entry["config"].get("data_format") == "channels_first":
            break
        if class_name == "Embedding":
            return []
        if arrays := _get_layer_arrays(weights, entry["config"]["name"], group_name):
            # A kernel has shape (..., input channels, output channels); a normalization layer has vectors.
            kernel = next((array for array in arrays if array.ndim > 1), None)
            if kernel is None:
                return [arrays[0].size]
            return [kernel.shape[-2] * entry["config"].get("groups", 1)]
    raise ValueError(
        "the model was saved without an input shape, and its weights do not determine one. Start it with "
        "`keras.Input(shape)`, and pass its `model.to_json()` with these weights as `weights` (--weights)."
    )


def _get_layer_arrays(weights: StoredWeights, layer_name: str, group_name: str) -> list[StoredArray]:
    """Return the arrays in `weights` of the layer `layer_name` or the group `group_name`, in file order."""
    if weights.by_layer is not None:
        return [array for _, array in weights.by_layer.get(layer_name, [])]
    prefix = f"layers/{group_name}/"
    return [array for path, array in (weights.by_path or {}).items() if path.startswith(prefix)]
