"""A Keras model as a flat list of layer and operation calls.

Keras has no public API for traversing a model's graph. This is the only module that reads the private
attributes needed for it.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_tcn_layers.layers.augmentation import AugmentationLayer
from keras_tcn_layers.types import BackendTensor

type Shape = tuple[int | None, ...]


@dataclass(eq=False)
class SymbolicTensor:
    """A tensor of a `KerasGraph`. Instances are compared and hashed by identity.

    Attributes:
        shape: Shape, including the batch axis. Constructing a `TemporalGraph` updates it in place.
        dtype: Name of the data type.
        name: Name of a model input; empty for any other tensor.
    """

    shape: Shape
    dtype: str
    name: str = ""


@dataclass(eq=False)
class Call:
    """One call of a layer or operation. Instances are compared and hashed by identity.

    Attributes:
        operation: The layer or `keras.Operation`.
        args: Positional arguments, with a `SymbolicTensor` in place of each Keras tensor.
        kwargs: Keyword arguments, in the same form.
        outputs: Flattened outputs.
    """

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[SymbolicTensor] = field(default_factory=list)

    @property
    def inputs(self) -> list[SymbolicTensor]:
        """The symbolic tensors among the arguments, flattened."""
        return [leaf for leaf in tree.flatten((self.args, self.kwargs)) if isinstance(leaf, SymbolicTensor)]

    @property
    def mask(self) -> SymbolicTensor | None:
        """The mask that is passed as a keyword argument, if any."""
        masks = tree.flatten([self.kwargs.get(name) for name in ("mask", "sequences_mask")])
        return next((mask for mask in masks if isinstance(mask, SymbolicTensor)), None)

    @property
    def constants(self) -> list[BackendTensor]:
        """The arguments that are constant arrays or tensors."""
        leaves = tree.flatten((self.args, self.kwargs))
        return [leaf for leaf in leaves if hasattr(leaf, "shape") and not isinstance(leaf, SymbolicTensor)]

    @property
    def label(self) -> str:
        """The operation's name and type for messages, as in `'head' (Dense)`."""
        return f"'{self.operation.name}' ({type(self.operation).__name__})"

    def map_arguments(
        self, convert: Callable[[SymbolicTensor], object]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `(args, kwargs)` with each symbolic tensor replaced by `convert(tensor)`."""
        return _map_instances((self.args, self.kwargs), SymbolicTensor, convert)


class WithMask(keras.layers.Layer):
    """Identity layer that attaches a Keras mask to a tensor that has none."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.supports_masking = True
        self.built = True

    def __call__(self, inputs: BackendTensor, mask: BackendTensor | None = None) -> BackendTensor:
        """Return `inputs` with `mask` attached, or unchanged if `mask` is None."""
        return inputs if mask is None else super().__call__(inputs, mask=mask)

    def call(self, inputs: BackendTensor, mask: BackendTensor) -> BackendTensor:
        """Return `inputs`. Keras attaches `mask` to the result, because the layer supports masking."""
        return inputs


class _MaskReader(keras.layers.Layer):
    """Layer that returns its input's Keras mask in a list, which is empty if there is no mask."""

    def __init__(self) -> None:
        super().__init__(autocast=False, name="mask_of")
        self.supports_masking = True
        self.built = True

    def call(self, inputs: BackendTensor, mask: BackendTensor | None = None) -> list[BackendTensor]:
        return [] if mask is None else [mask]

    def compute_mask(self, inputs: BackendTensor, mask: BackendTensor | None = None) -> None:
        return None


with_mask = WithMask(name="with_mask")
_mask_reader = _MaskReader()


def get_keras_mask(x: BackendTensor) -> BackendTensor | None:
    """Return the mask that Keras has attached to `x`, or None."""
    return next(iter(_mask_reader(x)), None)


def iter_nested_layers(operation: object) -> Iterator[keras.layers.Layer]:
    """Yield `operation` and all its sublayers, recursively. Yield nothing if it is not a layer."""
    if isinstance(operation, keras.layers.Layer):
        yield from operation._flatten_layers()


def find_stateful_layer(operation: object) -> keras.layers.Layer | None:
    """Return the first layer with `stateful=True` among `operation` and its sublayers, or None."""
    return next((layer for layer in iter_nested_layers(operation) if getattr(layer, "stateful", False)), None)


class KerasGraph:
    """The calls of a model in execution order, with nested models inlined and augmentation layers omitted.

    A subclassed model is represented as a single call.

    Args:
        model: A Keras model whose input shapes are known.
        lone_layer: Whether to also accept a built layer as `model`. It is represented as a single call.

    Attributes:
        model: The `model` argument.
        calls: The calls, in topological order.
        inputs: The model's flattened inputs.
        outputs: The model's flattened outputs.
        output_names: One unique name per output.
        output_structure: How the model returns its outputs: "single", "list" or "dict".
        has_layer_graph: Whether `calls` lists the layers of a Functional or Sequential model.
        has_declared_shapes: Whether the user declared the input shapes. If False, they may be only the shapes
            of the model's first call.

    Raises:
        TypeError: If `model` is not a Keras model.
        ValueError: If the input shapes of `model` are unknown.
    """

    def __init__(self, model: keras.Model, lone_layer: bool = False) -> None:
        if not isinstance(model, keras.Layer if lone_layer else keras.Model):
            raise TypeError(
                f"`model` must be a Keras model. Received: {type(model).__name__}. Wrap a layer in "
                "`keras.Sequential([keras.Input(...), layer])`; load a file with `keras.saving.load_model`."
            )
        self.model = model
        self.calls: list[Call] = []
        self.has_layer_graph = has_graph(model)
        if self.has_layer_graph:
            keras_inputs, keras_outputs = _get_nested_inputs_and_outputs(model)
            declared_names = [x.name for x in model.inputs]
        else:
            keras_inputs = _make_inputs_from_build_config(model)
            keras_outputs = model.compute_output_spec(keras_inputs)
            declared_names = []
        self.has_declared_shapes = self.has_layer_graph and _has_declared_input(model)
        self._input_structure = keras_inputs
        input_names = _resolve_names(keras_inputs, "input", declared_names)
        self.inputs = [
            SymbolicTensor(tuple(x.shape), x.dtype, name)
            for x, name in zip(tree.flatten(keras_inputs), input_names, strict=True)
        ]
        if self.has_layer_graph:
            self.outputs = self._inline_model(model, self.inputs)
        else:
            self.outputs = self._add_call(model, (self.pack_inputs(self.inputs),), {}, keras_outputs)
        self.output_names = _resolve_names(keras_outputs, "output", getattr(model, "output_names", []))
        if isinstance(keras_outputs, dict) and len(keras_outputs) == len(self.outputs):
            self.output_structure = "dict"
        else:
            self.output_structure = "single" if len(self.outputs) == 1 else "list"

    def pack_inputs(self, inputs: list[Any]) -> Any:
        """Return the flat list `inputs` in the nested structure that the model accepts."""
        return tree.pack_sequence_as(self._input_structure, inputs)

    def can_run_on(self, inputs: list[np.ndarray]) -> bool:
        """Return whether calling the model on the flat list `inputs` succeeds. No variable is modified."""
        tensors = [
            keras.ops.convert_to_tensor(array, x.dtype) for array, x in zip(inputs, self.inputs, strict=True)
        ]
        try:
            with keras.StatelessScope(), warnings.catch_warnings(action="ignore"):
                self.model(self.pack_inputs(tensors), training=False)
        except Exception:  # A fixed-length layer may reject another length with any exception type.
            return False
        return True

    def get_consumers(self, tensor: SymbolicTensor) -> list[Call]:
        """Return the calls that have `tensor` as an input."""
        return [call for call in self.calls if tensor in call.inputs]

    def get_producer(self, tensor: SymbolicTensor) -> Call | None:
        """Return the call that outputs `tensor`, or None if it is a model input."""
        return next((call for call in self.calls if tensor in call.outputs), None)

    def get_embedding_size(self, tensor: SymbolicTensor) -> int | None:
        """Return the smallest `input_dim` of the `Embedding` layers called directly on `tensor`, or None."""
        consumers = [call.operation for call in self.get_consumers(tensor)]
        return min(
            (layer.input_dim for layer in consumers if isinstance(layer, keras.layers.Embedding)),
            default=None,
        )

    def find_descendants(self, tensors: Iterable[SymbolicTensor]) -> set[SymbolicTensor]:
        """Return `tensors` and every tensor that depends on one of them."""
        descendants = set(tensors)
        for call in self.calls:
            if descendants.intersection(call.inputs):
                descendants.update(call.outputs)
        return descendants

    def _add_call(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output_specs: Any
    ) -> list[SymbolicTensor]:
        """Append a call of `operation`, and return new tensors shaped like the nested `output_specs`."""
        outputs = [SymbolicTensor(tuple(spec.shape), spec.dtype) for spec in tree.flatten(output_specs)]
        self.calls.append(Call(operation, args, kwargs, outputs))
        return outputs

    def _inline_model(self, model: keras.Model, inputs: list[SymbolicTensor]) -> list[SymbolicTensor]:
        """Append the calls that `model` makes on `inputs`, and return its flattened outputs."""
        tensors_by_id = {id(keras_input): x for keras_input, x in zip(model.inputs, inputs, strict=True)}
        stack = list(model.outputs)
        while stack:
            if id(stack[-1]) in tensors_by_id:
                stack.pop()
                continue
            operation, node_index, _ = stack[-1]._keras_history
            keras_node = operation._inbound_nodes[node_index]
            unvisited = [x for x in keras_node.input_tensors if id(x) not in tensors_by_id]
            if unvisited:
                stack += unvisited
                continue
            arguments = keras_node.arguments.args, keras_node.arguments.kwargs
            args, kwargs = _map_instances(arguments, keras.KerasTensor, lambda x: tensors_by_id[id(x)])
            if _can_inline(operation, args, kwargs):
                outputs = self._inline_model(operation, self._attach_masks(args[0], kwargs.get("mask")))
            elif _is_inactive_augmentation(operation, args, kwargs):
                outputs = [args[0] if args else kwargs["inputs"]]
            else:
                outputs = self._add_call(operation, args, kwargs, keras_node.output_tensors)
            tensors_by_id.update(zip(map(id, keras_node.output_tensors), outputs, strict=True))
        return [tensors_by_id[id(y)] for y in model.outputs]

    def _attach_masks(self, inputs: Any, masks: Any) -> list[SymbolicTensor]:
        """Return a nested model's flattened `inputs`, after a `WithMask` call for each of its `masks`."""
        flat_inputs = tree.flatten(inputs)
        for index, mask in enumerate(tree.flatten(masks)):
            if mask is not None:
                x = flat_inputs[index]
                [flat_inputs[index]] = self._add_call(with_mask, (x,), {"mask": mask}, x)
        return flat_inputs


def has_graph(model: Any) -> bool:
    """Return whether `model` is a Functional or Sequential model with known inputs and the default `call`."""
    overrides_call = type(model).call.__qualname__ not in ("Functional.call", "Sequential.call")
    return isinstance(model, keras.Model) and not overrides_call and bool(getattr(model, "outputs", None))


def _map_instances[T](structure: Any, leaf_type: type[T], convert: Callable[[T], object]) -> Any:
    """Return the nested `structure` with `convert` applied to each leaf of type `leaf_type`."""
    return tree.map_structure(lambda leaf: convert(leaf) if isinstance(leaf, leaf_type) else leaf, structure)


def _get_nested_inputs_and_outputs(model: keras.Model) -> tuple[Any, Any]:
    """Return the inputs and outputs of a Functional or Sequential `model`, nested as in a call."""
    if not isinstance(model, keras.Sequential):
        return model.input, model.output
    inputs = model.inputs[0] if len(model.inputs) == 1 else model.input
    outputs = model.layers[-1].output if len(model.outputs) > 1 else model.outputs[0]
    return inputs, outputs


def _has_declared_input(model: keras.Model) -> bool:
    """Return whether the input of `model` was declared by the user, not generated by its first call.

    A Sequential model without a `keras.Input` generates one at its first call, with that call's batch size.
    """
    first_input = model.inputs[0]
    if not isinstance(model, keras.Sequential) or first_input.shape[0] is None or find_stateful_layer(model):
        return True
    # A generated input layer has a `batch_shape`, a `dtype` and the default name. Loading a model also passes
    # the first two, but preserves a user's name.
    layer = first_input._keras_history.operation
    config = layer._auto_config.config
    is_generated = config["batch_shape"] and config["dtype"] and layer.name.startswith("input_layer")
    return not is_generated


def _can_inline(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether `operation` is a nested model that passes `args` to its layers unchanged."""
    if not has_graph(operation) or len(args) != 1 or kwargs.get("training"):
        return False
    if isinstance(args[0], dict) and not isinstance(getattr(operation, "input", None), dict):
        return False
    # The rank of each input, and whether it is a float.
    actual = [(len(x.shape), "float" in x.dtype) for x in tree.flatten(args[0])]
    expected = [(len(x.shape), "float" in x.dtype) for x in operation.inputs]
    # A model casts integers to the dtype of a float input, and an `Embedding` casts them back.
    return actual == expected or (
        isinstance(operation, keras.Sequential)
        and isinstance(operation.layers[0], keras.layers.Embedding)
        and actual[0][0] == expected[0][0]
    )


def _is_inactive_augmentation(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether calling `operation` on `args` and `kwargs` is augmentation that inference skips."""
    is_augmentation = (
        isinstance(operation, AugmentationLayer) and type(operation).call is AugmentationLayer.call
    )
    return is_augmentation and len(args) <= 1 and not kwargs.get("training")


def _make_inputs_from_build_config(model: keras.Model) -> Any:
    """Return nested Keras tensors with the shapes that `model` was built on, and any batch size."""
    shapes = (model.get_build_config() or {}).get("input_shape") if model.built else None
    if shapes is None:
        raise ValueError(
            f"Model '{model.name}' has no known input shape. Start it with `keras.Input(...)`, or "
            "call it once on a batch, with all its inputs in the first argument."
        )
    return tree.map_shape_structure(lambda shape: keras.KerasTensor((None, *shape[1:])), shapes)


def _resolve_names(structure: Any, prefix: str, declared_names: list[str]) -> list[str]:
    """Return one unique name per leaf of `structure`: its dict keys, `declared_names`, or `{prefix}_{i}`."""
    leaf_count = len(tree.flatten(structure))
    if isinstance(structure, dict) and len(structure) == leaf_count:
        return [str(key) for key in tree.flatten(type(structure)((key, key) for key in structure))]
    if len(set(declared_names)) == len(declared_names) == leaf_count:
        return list(declared_names)
    return [f"{prefix}_{index}" for index in range(leaf_count)]
