"""Construction of models from Keras 2 configs, which Keras 3 deserializes only in simple cases.

In a functional config, a node is one call of a layer. A tensor reference is the list
`[layer_name, node_index, tensor_index]`, optionally followed by the keyword arguments of the call.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers, ops

from keras_tcn_layers.graph.keras_graph import Call, KerasGraph, SymbolicTensor
from keras_tcn_layers.graph.layer_traits import is_mask_source
from keras_tcn_layers.importers.configs import MODEL_CLASS_NAMES, iter_entries
from keras_tcn_layers.importers.keras_tcn import is_converted
from keras_tcn_layers.importers.readers import Config

_OP_WRAPPER_CLASSES = ("TFOpLambda", "SlicingOpLambda")
_TENSORFLOW_OP_CLASSES = (*_OP_WRAPPER_CLASSES, "TensorFlowOpLayer", "InstanceMethod", "InstanceProperty")
_RECURRENT_LAYERS = (layers.Bidirectional, layers.RNN)
_MERGE_CLASSES = ("Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract")
# A reference with this layer name has a constant instead of a tensor index.
_CONSTANT_MARKER = "_CONSTANT_VALUE"


def _decode_index(spec: Any) -> Any:
    """Return the integer, slice or ellipsis that Keras 2 serialized as `spec`."""
    if not isinstance(spec, dict):
        return spec
    return ... if "class_name" in spec else slice(spec["start"], spec["stop"], spec["step"])


def _slice_tensor(x: Any, slice_spec: Any) -> Any:
    """Return `x` indexed by `slice_spec`, which is one serialized index or a list with one per axis."""
    if isinstance(slice_spec, list):
        return x[tuple(map(_decode_index, slice_spec))]
    return x[_decode_index(slice_spec)]


# Equivalents of TensorFlow functions by unqualified name. They accept TensorFlow's keyword arguments.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getitem": _slice_tensor,
    "add": lambda x, y: ops.add(x, y),
    "subtract": lambda x, y: ops.subtract(x, y),
    "multiply": lambda x, y: ops.multiply(x, y),
    "truediv": lambda x, y: ops.divide(x, y),
    **{
        name: getattr(ops, name)
        for name in ("abs", "exp", "negative", "relu", "sigmoid", "sqrt", "square", "tanh")
    },
    **{f"reduce_{name}": getattr(ops, name) for name in ("max", "mean", "min", "sum")},
    **{name: getattr(ops, name) for name in ("expand_dims", "squeeze")},
    "concat": ops.concatenate,
    "reshape": lambda x, shape: ops.reshape(x, shape),
    "softmax": ops.softmax,
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
}


def add_input_layers(config: Config) -> None:
    """Insert an `InputLayer` in each Sequential in `config` that stores its input shape as an argument."""
    model_configs = [
        entry["config"] for entry, _ in iter_entries(config) if entry["class_name"] == "Sequential"
    ]
    for model_config in model_configs:
        first_entry = model_config["layers"][0]
        shape = first_entry["config"].get("batch_input_shape") or model_config.get("build_input_shape")
        if first_entry["class_name"] != "InputLayer" and shape:
            name = f"{first_entry['config']['name']}_input"
            input_config = {"batch_input_shape": shape, "dtype": "float32", "name": name}
            model_config["layers"].insert(0, {"class_name": "InputLayer", "config": input_config})


def build_model(config: Config) -> keras.Model:
    """Build a Keras 3 model from a Keras 2 config.

    Args:
        config: The model's config, after `configs.upgrade_config` and `configs.set_module_names`.

    Returns:
        The model, with initial weights.

    Raises:
        ValueError: If the model has an unsupported TensorFlow operation or an incomplete graph, or if Keras 3
            would apply its masks differently.
    """
    model = _build_layer(config)
    _check_mask_compatibility(model)
    return model


def _build_layer(entry: Config) -> Any:
    """Return the layer, model, input tensor or tensor function that `entry` describes."""
    class_name = entry["class_name"]
    config = entry["config"]
    if class_name == "InputLayer":
        return keras.Input(
            batch_shape=config["batch_input_shape"], dtype=config["dtype"], name=config["name"]
        )
    if class_name in _OP_WRAPPER_CLASSES and (
        function := _OPERATIONS.get(config["function"].rpartition(".")[2])
    ):
        return lambda x, **kwargs: function(
            x, **{key: value for key, value in kwargs.items() if value is not None and key != "name"}
        )
    if class_name in _TENSORFLOW_OP_CLASSES:
        raise ValueError(
            f"layer '{config['name']}' is a TensorFlow operation with no supported equivalent. Rebuild the "
            "model in Python with `keras.ops` instead, and pass its `model.to_json()` with this file as "
            "`weights`."
        )
    if class_name == "Sequential":
        model_layers = [layer for child in config["layers"] for layer in _build_equivalent_layers(child)]
        return keras.Sequential(model_layers, name=config["name"])
    if class_name in MODEL_CLASS_NAMES:
        return _build_functional_model(config)
    wrapped_entry = config.get("layer")
    if isinstance(wrapped_entry, dict) and wrapped_entry["class_name"] in MODEL_CLASS_NAMES:
        return getattr(layers, class_name)(_build_layer(wrapped_entry), name=config["name"])
    return keras.saving.deserialize_keras_object(copy.deepcopy(entry), safe_mode=True)


def _build_equivalent_layers(entry: Config) -> list[Any]:
    """Return the one or two consecutive layers that are equivalent to `entry`."""
    config = entry["config"]
    if entry["class_name"] != "SeparableConv1D" or config["padding"] != "causal":
        return [_build_layer(entry)]
    # Keras 3's `SeparableConv1D` does not support causal padding.
    [kernel_size] = config["kernel_size"]
    [dilation] = config["dilation_rate"]
    padding = layers.ZeroPadding1D(
        ((kernel_size - 1) * dilation, 0), data_format=config["data_format"], name=f"{config['name']}_padding"
    )
    return [padding, _build_layer({**entry, "config": {**config, "padding": "valid"}})]


def _compose_layers(first: Any, second: Any = None) -> Any:
    """Return a callable that applies `first` and then, if it is not None, `second`."""
    return first if second is None else lambda x, **kwargs: second(first(x), **kwargs)


def _build_functional_model(config: Config) -> keras.Model:
    """Build the functional model that `config` describes, by calling its nodes in topological order."""
    layers_by_name = {
        entry["name"]: _compose_layers(*_build_equivalent_layers(entry)) for entry in config["layers"]
    }
    nodes_by_name = {entry["name"]: entry["inbound_nodes"] for entry in config["layers"]}
    # References number the nodes of a nested model from 1, and those of other layers from 0.
    node_offsets: dict[str, int] = {}
    for name, node_index, *_ in _iter_references([*nodes_by_name.values(), config["output_layers"]]):
        node_offsets[name] = min(node_index, node_offsets.get(name, node_index))
    # The output tensors by layer name and node index. Only the model's inputs have no nodes.
    node_outputs = {(name, 0): [layers_by_name[name]] for name, nodes in nodes_by_name.items() if not nodes}

    def resolve_references(value: Any) -> Any:
        if _is_reference(value):
            name, node_index, tensor_index = value[:3]
            if name == _CONSTANT_MARKER:
                return tensor_index
            return node_outputs[name, node_index - node_offsets.get(name, 0)][tensor_index]
        if isinstance(value, dict):
            return {key: resolve_references(item) for key, item in value.items()}
        return list(map(resolve_references, value)) if isinstance(value, list) else value

    def has_all_inputs(node: Any) -> bool:
        return all(
            name == _CONSTANT_MARKER or (name, node_index - node_offsets[name]) in node_outputs
            for name, node_index, *_ in _iter_references(node)
        )

    pending_nodes = {
        (name, node_index): node
        for name, nodes in nodes_by_name.items()
        for node_index, node in enumerate(nodes)
    }
    while pending_nodes:
        ready_keys = [key for key, node in pending_nodes.items() if has_all_inputs(node)]
        if not ready_keys:
            name, _ = next(iter(pending_nodes))
            raise ValueError(
                f"an inbound node of layer '{name}' references a layer that is not in the file. "
                "Save the model again."
            )
        for name, node_index in ready_keys:
            node = pending_nodes.pop((name, node_index))
            first_reference = next(_iter_references(node))
            kwargs = first_reference[3] if len(first_reference) == 4 else {}
            inputs = _unwrap_singleton(resolve_references(node))
            outputs = layers_by_name[name](inputs, **resolve_references(kwargs))
            node_outputs[name, node_index] = keras.tree.flatten(outputs)
    model_inputs = _unwrap_singleton(resolve_references(config["input_layers"]))
    model_outputs = _unwrap_singleton(resolve_references(config["output_layers"]))
    return keras.Model(model_inputs, model_outputs, name=config["name"])


def _is_reference(value: Any) -> bool:
    """Return whether `value` is a tensor reference."""
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and isinstance(value[1], int)
    )


def _iter_references(value: Any) -> Iterator[list[Any]]:
    """Yield each tensor reference in the nested `value`, including those in keyword arguments."""
    if _is_reference(value):
        yield value
        value = value[3:]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _iter_references(child)


def _unwrap_singleton(tensors: Any) -> Any:
    """Return the only element of `tensors` if it is a list of length 1, otherwise `tensors`."""
    return tensors[0] if isinstance(tensors, list) and len(tensors) == 1 else tensors


def _check_mask_compatibility(model: keras.Model) -> None:
    """Raise a `ValueError` if masks would make the outputs of `model` differ between Keras 2 and Keras 3.

    Keras 3 merges masked steps differently, and drops the mask in some layers that propagated it.
    """
    masked_tensors: set[SymbolicTensor] = set()
    # For each tensor that has a mask only in Keras 2, the call that drops the mask in Keras 3.
    dropping_calls: dict[SymbolicTensor, Call] = {}
    for call in KerasGraph(model).calls:
        layer = call.operation
        sequences = [output for output in call.outputs if len(output.shape) > 2 and output.dtype != "bool"]
        has_mask = call.mask or not masked_tensors.isdisjoint(call.inputs)
        dropping_call = next(filter(None, map(dropping_calls.get, call.inputs)), None)
        is_sequence_merge = type(layer).__name__ in _MERGE_CLASSES and sequences
        if (has_mask and is_sequence_merge) or (dropping_call and _uses_mask(layer)):
            raise ValueError(
                f"a mask passes through layer {(dropping_call or call).label}, which handles masks "
                "differently in Keras 3, so the outputs would differ. Rebuild the model in Keras 3, copy the "
                "weights, and verify it on padded data."
            )
        if is_mask_source(layer):
            masked_tensors.update(sequences)
        elif (has_mask or dropping_call) and _is_mask_propagated_in_keras_2(layer):
            if not (dropping_call or is_converted(layer)) and getattr(layer, "supports_masking", False):
                masked_tensors.update(sequences)
            else:
                dropping_calls.update(dict.fromkeys(sequences, dropping_call or call))


def _is_mask_propagated_in_keras_2(layer: Any) -> bool:
    """Return whether the Keras 2 original of `layer` propagated the mask of its input to its output."""
    if is_converted(layer):  # keras-tcn propagated it only along shortcuts without a convolution.
        return not (layer.skip_sum or layer.go_backwards or any(block.projection for block in layer.blocks))
    return isinstance(layer, _RECURRENT_LAYERS) or getattr(layer, "supports_masking", True)


def _uses_mask(layer: Any) -> bool:
    """Return whether the inference output of `layer` can depend on a mask."""
    if isinstance(layer, layers.Bidirectional):
        return _uses_mask(layer.forward_layer)
    if is_converted(layer) or isinstance(layer, layers.BatchNormalization | layers.TimeDistributed):
        return False
    return any("mask" in name for name in inspect.signature(layer.call).parameters)
