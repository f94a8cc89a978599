"""The state of a `TCN`: the most recent inputs of each of its convolutions."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_tcn_layers.layers.backend_ops import assert_condition
from keras_tcn_layers.layers.tensor_ops import get_length, is_static, slice_axis
from keras_tcn_layers.types import TIME_AXIS, BackendTensor, Size


class ConvState:
    """Supplies each convolution of one call with its state tensor, and collects the updated state.

    Args:
        initial_state: A `(batch, left_context, channels)` tensor for each convolution, in execution
            order.

    Attributes:
        next_state: The updated tensors of the convolutions that have run.
    """

    def __init__(self, initial_state: Sequence[BackendTensor]) -> None:
        self._remaining_state = iter(initial_state)
        self.next_state: list[BackendTensor] = []

    def prepend_state(self, x: BackendTensor) -> BackendTensor:
        """Return `x` preceded by the next state tensor, and append the final rows to `next_state`."""
        previous_rows = ops.expand_dims(ops.cast(next(self._remaining_state), x.dtype), 1)
        all_rows = ops.concatenate([previous_rows, x], TIME_AXIS)
        final_rows = slice_axis(all_rows, get_length(x), get_length(previous_rows))
        self.next_state.append(ops.squeeze(final_rows, 1))
        return all_rows


class StateVariables(keras.layers.Layer):
    """The state variables of a stateful layer, which are excluded from its weights.

    On JAX, `fit` and `predict` propagate only tracked variables, so the state must belong to a layer.
    It is excluded from `get_weights` and from saved files, so that weights can be transferred between
    a stateful model and one with a different batch size or no state.

    Args:
        shapes: The shape of each variable.
        **kwargs: The arguments of `keras.layers.Layer`.

    Attributes:
        values: The variables, which are initially zero.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.values = [
            self.add_weight(name=f"past_{index}", shape=shape, initializer="zeros", trainable=False)
            for index, shape in enumerate(shapes)
        ]
        self.built = True

    @property
    def weights(self) -> list[keras.Variable]:
        """An empty list, which excludes the state from `get_weights` and `set_weights`."""
        return []

    def assign_state(self, state: Sequence[BackendTensor]) -> None:
        """Assign the tensors of `state` to the variables, without gradients."""
        for variable, value in zip(self.values, state, strict=True):
            variable.assign(ops.cast(ops.stop_gradient(value), variable.dtype))

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Write nothing to `store`: the state is not saved."""

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Read nothing from `store`: the state is not saved."""


def validate_state_shapes(
    state: Sequence[BackendTensor], expected_shapes: Sequence[tuple[Size, ...]], layer_name: str
) -> None:
    """Check the shapes of `state`, ignoring the batch axis.

    Args:
        state: The state tensors.
        expected_shapes: The shape of each tensor.
        layer_name: The layer to name in the error message.

    Raises:
        ValueError: If the number of tensors or a shape differs.
    """
    actual_shapes = [tuple(tensor.shape) for tensor in state]
    actual = [shape[1:] for shape in actual_shapes]
    expected = [shape[1:] for shape in expected_shapes]
    if actual == expected:
        return
    hint = "Pass all tensors returned by `get_initial_state` or with `return_state=True`, in order."
    # Detect a state that differs only in the feature count of its first tensor.
    if actual and expected and actual[1:] == expected[1:] and actual[0][:-1] == expected[0][:-1]:
        hint = (
            f"The first state tensor contains previous inputs, which have {actual[0][-1]} features, but this "
            f"layer's input has {expected[0][-1]}. Project both layers' inputs to the same feature count, "
            "for example with `Dense`."
        )
    raise ValueError(
        f"Layer '{layer_name}' expects a state of shapes {expected_shapes}. Received: {actual_shapes}. {hint}"
    )


def validate_state(
    x: BackendTensor,
    state: Sequence[BackendTensor],
    expected_shapes: Sequence[tuple[Size, ...]],
    layer_name: str,
) -> BackendTensor:
    """Check that `state` has the expected shapes and the batch size of `x`.

    Args:
        x: The layer's input, of shape `(batch, steps, features)`.
        state: The state tensors.
        expected_shapes: The shape of each tensor.
        layer_name: The layer to name in the error message.

    Returns:
        `x`, with a run-time assertion attached if its batch size is dynamic.

    Raises:
        ValueError: If a shape or the static batch size differs.
    """
    validate_state_shapes(state, expected_shapes, layer_name)
    for batch_size in {tensor.shape[0] for tensor in state if is_static(tensor.shape[0])}:
        message = (
            f"Layer '{layer_name}' has a state with batch size {batch_size}, but received an input with a "
            "different batch size. Every batch, including the last, must have that size: truncate the data "
            f"to a multiple of {batch_size} samples."
        )
        x = assert_condition(_compute_batch_size(x) == batch_size, message, x)
    return x


def _compute_batch_size(x: BackendTensor) -> Size:
    """Return the batch size of `x`, by counting elements if it is dynamic."""
    if x.shape[0] is not None:
        return x.shape[0]
    # TensorFlow would infer `ops.shape(x)[0]` from the state's static shape, and remove the assertion.
    first_values = slice_axis(slice_axis(x, 0, 1, axis=1), 0, 1)
    return ops.sum(ops.cast(ops.logical_or(first_values == 0, first_values != 0), "int32"))
