"""Inference copies of a model: float32, stateless and, optionally, with recurrent layers unrolled.

A copy shares the weights of the original model, which is not modified. Layers are copied by attribute,
because cloning from the config would require every custom layer to be serializable.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import keras
from keras import ops, tree

from keras_tcn_layers.graph.keras_graph import has_graph, iter_nested_layers
from keras_tcn_layers.layers.augmentation import AugmentationLayer
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.types import BackendTensor

type Observer = Callable[[keras.Layer, BackendTensor], None]


def make_inference_copy(
    model: keras.Model, *, length: int | None, unroll: bool, unbounded: bool
) -> keras.Model:
    """Return a copy of `model` whose layers are configured for conversion.

    Args:
        model: The Keras model to copy.
        length: The window length in steps, if the user specified one.
        unroll: Whether to unroll recurrent layers.
        unbounded: Whether the stream is unbounded, which disables the window check of `TCN` layers.

    Returns:
        A copy that shares the weights of `model`, or `model` itself if no layer needs an override.
    """
    copier = _LayerCopier(unroll, unbounded)
    if not any(map(copier.get_overrides, iter_nested_layers(model))):
        return model
    return copier.clone_graph(model, length) if has_graph(model) else copier.copy_operation(model)


def make_observed_copy(
    model: keras.Model, observed_layers: Sequence[keras.Layer], observer: Observer, augment: bool = False
) -> keras.Model:
    """Return a copy of `model` that passes the inputs of selected layers to a callback.

    Args:
        model: The Keras model to copy.
        observed_layers: The layers of `model` whose inputs are observed.
        observer: Called as `observer(layer, inputs)` with the original layer, before its copy runs.
        augment: Whether the augmentation layers of the copy behave as in training.

    Returns:
        A copy that shares the weights of `model`.
    """
    return _LayerCopier(
        unroll=False, unbounded=True, observed_layers=observed_layers, observer=observer, augment=augment
    ).copy_operation(model)


@dataclass(frozen=True)
class _LayerCopier:
    """Copies layers with attribute overrides. `copies` is keyed by `id`, so shared layers stay shared."""

    unroll: bool
    unbounded: bool
    observed_layers: Sequence[keras.Layer] = ()
    observer: Observer = lambda layer, inputs: None
    augment: bool = False
    copies: dict[int, keras.Operation] = field(default_factory=dict)

    def get_overrides(self, layer: keras.Operation) -> dict[str, object]:
        """Return the attributes to override in the copy of `layer`, by name."""
        overrides: dict[str, object] = {}
        if getattr(layer, "stateful", False):
            overrides["stateful"] = False
        if isinstance(layer, keras.Layer) and layer.compute_dtype != layer.variable_dtype:
            overrides["dtype_policy"] = keras.DTypePolicy("float32")
        if isinstance(layer, keras.layers.RNN) and self.unroll and not layer.unroll:
            overrides["unroll"] = True
        if getattr(layer, "use_cudnn", False):  # cuDNN ops run only on a GPU, and cannot be converted.
            overrides["use_cudnn"] = False
        if isinstance(layer, TCN) and self.unbounded:
            # An unbounded stream has no window to validate.
            overrides["check_window"] = lambda steps: None
        return overrides

    def copy_operation(self, original: keras.Operation) -> keras.Operation:
        """Return the cached copy of `original`, creating it and its sublayers on first use."""
        if id(original) in self.copies:
            return self.copies[id(original)]
        if has_graph(original):
            self.copies[id(original)] = self.clone_graph(original)
            return self.copies[id(original)]
        clone = self.copies[id(original)] = object.__new__(type(original))
        vars(clone).update({name: self._copy_attribute(value) for name, value in vars(original).items()})
        overrides = self.get_overrides(original)
        for name, value in overrides.items():
            setattr(clone, name, value)
        if "unroll" in overrides and clone.go_backwards and clone.zero_output_for_mask:
            clone.zero_output_for_mask = False
            clone.inner_loop = functools.partial(_run_masked_backward_loop, clone)
        if any(original is layer for layer in self.observed_layers):
            clone.call = functools.partial(self._call_with_observer, original, clone)
        if self.augment and isinstance(original, AugmentationLayer):
            clone.call = lambda inputs, mask=None, **_: type(clone).call(clone, inputs, True, mask)
        return clone

    def _call_with_observer(
        self, original: keras.Layer, clone: keras.Layer, inputs: BackendTensor, **kwargs: object
    ) -> BackendTensor:
        """Pass `original` and `inputs` to the observer, then call `clone` on `inputs`."""
        self.observer(original, inputs)
        return type(clone).call(clone, inputs, **kwargs)

    def clone_graph(self, model: keras.Model, length: int | None = None) -> keras.Model:
        """Rebuild `model` from copies of its layers. `length` sets a Sequential model's input length."""
        if isinstance(model, keras.Sequential):
            [x] = model.inputs
            shape = (x.shape[0], length, *x.shape[2:]) if length else x.shape
            model_input = keras.Input(batch_shape=shape, dtype=x.dtype, name=x.name)
            return keras.Sequential([model_input, *map(self.copy_operation, model.layers)], name=model.name)
        # Cloning a compiled model recompiles it, and its loss may not be serializable.
        uncompiled_model = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(uncompiled_model, clone_function=self.copy_operation)

    def _copy_attribute(self, value: object) -> object:
        """Return `value` with each layer in it replaced by its copy."""
        if isinstance(value, keras.Layer):
            return self.copy_operation(value)
        if isinstance(value, list):
            return list(map(self._copy_attribute, value))
        if isinstance(value, dict | tuple) and any(isinstance(x, keras.Layer) for x in tree.flatten(value)):
            return tree.map_structure(self._copy_attribute, value)
        return value


def _run_masked_backward_loop(
    layer: keras.layers.RNN,
    sequences: BackendTensor,
    initial_state: BackendTensor,
    mask: BackendTensor | None,
    training: bool = False,
) -> tuple[BackendTensor, BackendTensor, BackendTensor]:
    """Run the loop of the `go_backwards` RNN `layer`, and zero its outputs where `mask` is false.

    This replaces `zero_output_for_mask`: in an unrolled loop, Keras applies the unreversed mask to the
    reversed outputs.
    """
    last_output, outputs, states = type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    if mask is None:
        return last_output, outputs, states
    step_mask = ops.expand_dims(ops.flip(ops.cast(tree.flatten(mask)[0], "bool"), 1), -1)
    return (
        ops.where(step_mask[:, -1], last_output, 0),
        ops.where(step_mask[:, -outputs.shape[1] :], outputs, 0),
        states,
    )
