"""Predicates that describe how layers and operations treat the time and batch axes.

Layer types are compared exactly, not with `isinstance`, because a subclass can override `call`. Operations of
`keras.ops` are identified by class name, because their classes are private.
"""

import math
from typing import Any

import numpy as np
from keras import Sequential, activations, layers, tree

from keras_tcn_layers.graph.keras_graph import Call, SymbolicTensor, WithMask, iter_nested_layers


def _parse_layer_types(names: str) -> set[type]:
    """Return the classes of `keras.layers` with the space-separated `names`."""
    return {getattr(layers, name) for name in names.split()}


# Layers that are always per-step at inference.
_ELEMENTWISE_LAYERS = {WithMask} | _parse_layer_types(
    "ActivityRegularization AlphaDropout Dropout ELU GaussianDropout GaussianNoise Identity LeakyReLU "
    "ReLU SpatialDropout1D SpatialDropout2D Embedding"
)
# Layers that are per-step if their inputs have the same rank and a feature axis.
_FEATURE_LAYERS = _parse_layer_types("Dense Masking Activation Add Average Maximum Minimum Multiply Subtract")
# Layers that are per-step if their `axis` excludes the batch and time axes.
_AXIS_LAYERS = _parse_layer_types(
    "BatchNormalization Concatenate LayerNormalization Normalization RMSNormalization Softmax "
    "UnitNormalization"
)
_OTHER_ARITHMETIC_LAYERS = _parse_layer_types(
    "AveragePooling1D Conv1D Conv1DTranspose DepthwiseConv1D Flatten GlobalAveragePooling1D "
    "GlobalMaxPooling1D MaxPooling1D PReLU Rescaling Reshape SeparableConv1D UpSampling1D ZeroPadding1D "
    "AveragePooling2D Conv2D Cropping2D DepthwiseConv2D GlobalAveragePooling2D GlobalMaxPooling2D "
    "MaxPooling2D Permute SeparableConv2D ZeroPadding2D"
)
_ARITHMETIC_LAYERS = _ELEMENTWISE_LAYERS | _FEATURE_LAYERS | _AXIS_LAYERS | _OTHER_ARITHMETIC_LAYERS
_ANY_RANK_LAYERS = _parse_layer_types(
    "Activation Add Average Dropout ELU Identity LeakyReLU Maximum Minimum Multiply ReLU Subtract"
)
_ATTENTION_LAYERS = tuple(
    _parse_layer_types("AdditiveAttention Attention GroupQueryAttention MultiHeadAttention")
)
_SINGLE_KERNEL_LAYERS = _parse_layer_types("Conv1D Conv2D Conv3D Dense")
# Layers whose weights can have a rank above 1 although they compute no matrix product.
_LAYERS_WITHOUT_MATMUL = _parse_layer_types("Embedding LayerNormalization Normalization PReLU")

_ELEMENTWISE_OPERATIONS = {
    *("Abs", "Absolute", "Add", "Cast", "Clip", "Cos", "Divide", "Exp", "Log", "Log1p", "Maximum", "Minimum"),
    *("Multiply", "Negative", "Power", "Sign", "Sin", "Sqrt", "Square", "Subtract", "TrueDivide", "Where"),
    *("Elu", "Gelu", "LeakyRelu", "ReLU", "Relu", "Selu", "Sigmoid", "Silu", "Softplus", "Tanh"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual", "LogicalAnd", "LogicalNot"),
    *("LogicalOr", "OnesLike", "ZerosLike", "StopGradient", "ConvertToTensor"),
}
_AXIS_OPERATIONS = {"All", "Any", "Concatenate", "Max", "Mean", "Min", "Softmax", "Split", "Squeeze", "Sum"}
_RESHAPING_OPERATIONS = {"ExpandDims", "GetItem", "Reshape", "Stack", "Transpose"}
_ARITHMETIC_OPERATIONS = _ELEMENTWISE_OPERATIONS | _AXIS_OPERATIONS | _RESHAPING_OPERATIONS
_MATMUL_OPERATIONS = {"Conv", "DepthwiseConv", "Dot", "Einsum", "Matmul", "Tensordot"}


def is_builtin(obj: object) -> bool:
    """Return whether the function `obj`, or the class of the instance `obj`, is defined in Keras."""
    return getattr(obj, "__module__", "").startswith("keras.")


def get_operation_name(call: Call) -> str | None:
    """Return the class name of the `keras.ops` operation of `call`, or None for a layer or custom code."""
    operation = call.operation
    if is_builtin(operation) and not isinstance(operation, layers.Layer):
        return type(operation).__name__
    return None


def has_builtin_activations(layer: object) -> bool:
    """Return whether the activations of `layer` are known to be per-step. A custom one could mix steps."""
    return all(
        _is_per_step_activation(getattr(layer, name, None)) for name in ("activation", "recurrent_activation")
    )


def is_elementwise_activation(activation: Any) -> bool:
    """Return whether `activation` preserves the width of its input and accepts any rank."""
    if type(activation) is layers.Activation:
        return is_elementwise_activation(activation.activation)
    if activation is None or type(activation) in (layers.ELU, layers.LeakyReLU, layers.ReLU):
        return True
    name = getattr(activation, "__name__", "")
    is_keras_op = is_builtin(activation) and name.title().replace("_", "") in _ELEMENTWISE_OPERATIONS
    is_keras_activation = getattr(activations, name, None) is activation and activation is not activations.glu
    is_package_activation = getattr(activation, "__module__", "").startswith("keras_tcn_layers.")
    return is_keras_op or is_keras_activation or is_package_activation


def is_per_step(call: Call) -> bool:
    """Return whether step `t` of each output of `call` depends only on step `t` of its inputs."""
    operation = call.operation
    layer_type = type(operation)
    operation_name = get_operation_name(call)
    rank = len(call.inputs[0].shape)
    if not _is_time_invariant(call.constants, rank) or any(None in y.shape[2:] for y in call.outputs):
        return False
    if layer_type is layers.Reshape or operation_name == "Reshape":
        return _is_per_step_reshape(call)
    if layer_type is layers.Permute:
        return operation.dims[0] == 1
    if operation_name == "Transpose":
        return operation.axes is not None and tuple(operation.axes[:2]) == (0, 1)
    if operation_name == "ExpandDims":
        return _is_feature_axis(operation.axis, rank + 1)
    if operation_name == "GetItem":
        return _is_feature_index(call)
    if operation_name in _AXIS_OPERATIONS or operation_name in _ELEMENTWISE_OPERATIONS:
        constants = [leaf for leaf in tree.flatten(call.args) if not isinstance(leaf, SymbolicTensor)]
        if {len(x.shape) for x in call.inputs} != {rank} or not _is_time_invariant(constants, rank):
            return False
        return operation_name in _ELEMENTWISE_OPERATIONS or _is_feature_axis(operation.axis, rank)
    if layer_type is layers.TimeDistributed:
        # State or random numbers would differ between windows.
        may_be_random = not is_known_layer(operation) and any(
            "seed_generator" in variable.path for variable in operation.variables
        )
        return not (may_be_random or getattr(operation.layer, "stateful", False))
    if layer_type in _ELEMENTWISE_LAYERS:
        return True
    if layer_type is layers.Rescaling:
        return _is_time_invariant([operation.scale, operation.offset], rank)
    if layer_type is layers.PReLU:
        return operation.alpha.shape[0] == 1
    if layer_type in _AXIS_LAYERS:
        has_scalar_statistics = layer_type is layers.Normalization and not operation.axis
        return has_scalar_statistics or _is_feature_axis(operation.axis, rank)
    has_equal_ranks = {len(x.shape) for x in tree.flatten(call.args[:1])} == {rank}
    return (
        layer_type in _FEATURE_LAYERS and rank > 2 and has_equal_ranks and has_builtin_activations(operation)
    )


def is_reshape_only(call: Call) -> bool:
    """Return whether the per-step `call` changes only the shape of each step, not its elements or dtype."""
    is_reshape_op = get_operation_name(call) in ("ExpandDims", "Reshape", "Squeeze")
    is_reshape = is_reshape_op or type(call.operation) is layers.Reshape
    return is_reshape and call.outputs[0].dtype == call.inputs[0].dtype


def is_arithmetic(operation: Any) -> bool:
    """Return whether `operation` is known to run the same short sequence of tensor ops at every call."""
    layer_type = type(operation)
    if layer_type is layers.TimeDistributed:
        return is_arithmetic(operation.layer)
    if not isinstance(operation, layers.Layer) and is_builtin(operation):
        return layer_type.__name__ in _ARITHMETIC_OPERATIONS
    if layer_type is layers.Embedding:
        return False  # XLA would return a value for an out-of-range id, where the model raises an error.
    is_known = layer_type in _ARITHMETIC_LAYERS or _is_package_layer(operation)
    return is_known and has_builtin_activations(operation)


def is_known_layer(layer: object) -> bool:
    """Return whether `layer` and its sublayers run no custom code and do not act along the batch axis."""

    def is_known(sublayer: layers.Layer) -> bool:
        is_functional_model = hasattr(sublayer, "operations") and not isinstance(sublayer, Sequential)
        if is_functional_model or isinstance(sublayer, layers.Lambda):
            return False
        axis = getattr(sublayer, "axis", None)
        if axis is not None and 0 in tree.flatten(axis):
            return False
        return (is_builtin(sublayer) or _is_package_layer(sublayer)) and has_builtin_activations(sublayer)

    return all(map(is_known, iter_nested_layers(layer)))


def is_batch_independent(call: Call) -> bool:
    """Return whether `call` is known to process each batch element independently of the others."""
    operation = call.operation
    operation_name = get_operation_name(call)
    tensors = call.inputs + call.outputs
    rank = len(call.inputs[0].shape) if call.inputs else 0
    if call.kwargs.get("training"):
        return False
    if not all(x.shape for x in tensors) or len({x.shape[0] for x in tensors}) > 1:
        return False
    # A constant with a batch axis fixes the batch size, unless that axis is broadcast.
    is_concatenation = "Concatenate" in type(operation).__name__
    if any(
        len(constant.shape) >= rank and (constant.shape[0] > 1 or is_concatenation)
        for constant in call.constants
    ):
        return False
    if operation_name is None:
        return isinstance(operation, layers.Layer) and is_known_layer(operation)
    if operation_name in _ELEMENTWISE_OPERATIONS:
        return len({len(x.shape) for x in tensors}) == 1
    if operation_name in _AXIS_OPERATIONS:
        return _is_non_batch_axis(operation.axis, rank)
    if operation_name in ("ExpandDims", "Stack"):
        return _is_non_batch_axis(operation.axis, rank + 1)
    if operation_name == "Reshape":
        element_counts = {math.prod(size or -1 for size in x.shape[1:]) for x in tensors}
        return operation.newshape[0] == -1 and len(element_counts) == 1
    if operation_name == "Transpose":
        return operation.axes is not None and operation.axes[0] == 0
    return operation_name == "GetItem" and len(call.inputs) == 1 and _is_full_slice(get_index_key(call)[0])


def has_lookahead(call: Call) -> bool:
    """Return whether an output step of the opaque `call` is known to depend on later input steps."""
    operation_name = get_operation_name(call)
    if operation_name == "Flip":
        return not _is_feature_axis(call.operation.axis, len(call.inputs[0].shape))
    if operation_name == "GetItem":
        return any(isinstance(index, slice) and (index.step or 1) < 0 for index in get_index_key(call)[1:2])
    if isinstance(call.operation, layers.TimeDistributed):
        return False
    is_masked = call.kwargs.get("use_causal_mask") or call.kwargs.get("attention_mask") is not None
    if isinstance(call.operation, _ATTENTION_LAYERS) and not is_masked:
        return True
    return any(map(_is_non_causal_layer, iter_nested_layers(call.operation)))


def is_mask_source(layer: object) -> bool:
    """Return whether `layer` creates a Keras mask."""
    return isinstance(layer, layers.Masking | WithMask) or getattr(layer, "mask_zero", False)


def is_mask_preserving(layer: Any) -> bool:
    """Return whether `layer` propagates its input's mask without reading or changing it."""
    if not getattr(layer, "supports_masking", False) or is_mask_source(layer):
        return False
    return type(layer).compute_mask is layers.Layer.compute_mask and type(layer) is not layers.Softmax


def supports_any_rank(call: Call) -> bool:
    """Return whether the per-step `call` computes the same values with an extra axis after the batch axis."""
    operation = call.operation
    if any(len(x.shape) != 3 for x in call.inputs + call.outputs):
        return False
    if any(len(constant.shape) > 1 for constant in call.constants):
        return False
    if type(operation).__name__ in ("Concatenate", "Split") and operation.axis == -1:
        return True
    if type(operation) in _ANY_RANK_LAYERS:
        return is_elementwise_activation(getattr(operation, "activation", None))
    return get_operation_name(call) in _ELEMENTWISE_OPERATIONS


def count_call_macs(call: Call, leading_axis_count: int) -> int | None:
    """Return the number of multiply-accumulate operations of a call.

    Args:
        call: The call.
        leading_axis_count: Number of leading output axes to exclude from the count: 1 to count per batch
            element, 2 to count per time step.

    Returns:
        The count; 0 if the call has no matrix product or convolution; None if the count is unknown.
    """
    layer = call.operation
    if type(layer) is layers.TimeDistributed:
        layer = layer.layer
    if type(layer) in _SINGLE_KERNEL_LAYERS:
        position_count = math.prod(size or 1 for size in call.outputs[0].shape[leading_axis_count:-1])
        return position_count * math.prod(layer.kernel.shape)
    if get_operation_name(call) in _MATMUL_OPERATIONS or any(map(_has_matmul, iter_nested_layers(layer))):
        return None
    return 0


def get_index_key(call: Call) -> tuple[Any, ...]:
    """Return the key of the `x[key]` call `call`, with an ellipsis and omitted axes expanded to slices.

    >>> x = SymbolicTensor((None, 8, 3), "float32")
    >>> get_index_key(Call(None, (x, (..., 0)), {})) == (slice(None), slice(None), 0)
    True
    """
    key = call.args[1] if len(call.args) > 1 else call.kwargs["key"]
    key = tuple(key) if isinstance(key, tuple | list) else (key,)
    indexed_axis_count = sum(index is not None and index is not Ellipsis for index in key)
    full_slices = (slice(None),) * (len(call.inputs[0].shape) - indexed_axis_count)
    ellipsis_position = next((i for i, index in enumerate(key) if index is Ellipsis), len(key))
    return key[:ellipsis_position] + full_slices + key[ellipsis_position + 1 :]


def _is_package_layer(layer: object) -> bool:
    """Return whether the class of `layer` is defined in this package."""
    return type(layer).__module__.startswith("keras_tcn_layers.")


def _is_per_step_activation(activation: Any) -> bool:
    """Return whether `activation`, a function or a layer, is known to be per-step on a rank-3 input."""
    if type(activation) is layers.PReLU:
        return 1 in (activation.shared_axes or ())
    is_over_features = type(activation) in _AXIS_LAYERS and _is_feature_axis(activation.axis, 3)
    return is_elementwise_activation(activation) or is_over_features or activation is activations.glu


def _is_per_step_reshape(call: Call) -> bool:
    """Return whether the reshape `call` preserves the number of steps and the size of each step."""
    input_shape = call.inputs[0].shape
    output_shape = call.outputs[0].shape
    if len(call.inputs) > 1 or len(output_shape) < 2 or output_shape[1] != input_shape[1]:
        return False
    input_width = math.prod(size or 0 for size in input_shape[2:])
    output_width = math.prod(size or 0 for size in output_shape[2:])
    return None not in input_shape[2:] and input_width == output_width


def _is_non_causal_layer(layer: layers.Layer) -> bool:
    """Return whether `layer` runs backwards in time, or has a centered window of more than one step."""
    if isinstance(layer, layers.Bidirectional) or getattr(layer, "go_backwards", False):
        return True
    window_size = tree.flatten(getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", 1))[0]
    window_size = getattr(layer, "frame_length", window_size)
    return getattr(layer, "padding", None) == "same" and window_size > 1


def _has_matmul(layer: layers.Layer) -> bool:
    """Return whether `layer` may compute a matrix product or a convolution."""
    has_kernel = any(len(weight.shape) > 1 for weight in layer.weights)
    if has_kernel and type(layer) not in _LAYERS_WITHOUT_MATMUL:
        return True
    return isinstance(layer, (*_ATTENTION_LAYERS, layers.Dot))


def _is_full_slice(index: object) -> bool:
    """Return whether `index` is `:`."""
    return isinstance(index, slice) and index == slice(None)


def _is_feature_index(call: Call) -> bool:
    """Return whether the `x[key]` call `call` has a constant key that starts with `:, :`."""
    key = get_index_key(call)
    is_basic_indexing = all(isinstance(index, int | slice | None) for index in key)
    return is_basic_indexing and key[:2] == (slice(None), slice(None))


def _is_non_batch_axis(axis: Any, rank: int) -> bool:
    """Return whether `axis`, one or several axes of a tensor of `rank`, excludes the batch axis."""
    return axis is not None and all(index % rank for index in tree.flatten(axis))


def _is_feature_axis(axis: Any, rank: int) -> bool:
    """Return whether `axis`, one or several axes of a tensor of `rank`, excludes the batch and time axes."""
    return axis is not None and all(index % rank > 1 for index in tree.flatten(axis))


def _is_time_invariant(constants: list[Any], rank: int) -> bool:
    """Return whether all `constants` are broadcast over the batch and time axes of a tensor of `rank`.

    >>> _is_time_invariant([np.ones(3), np.ones((1, 3))], 3), _is_time_invariant([np.ones((8, 3))], 3)
    (True, False)
    """
    feature_axis_count = rank - 2
    shapes = [tuple(value.shape) if hasattr(value, "shape") else np.shape(value) for value in constants]
    return all(size == 1 for shape in shapes for size in shape[: max(0, len(shape) - feature_axis_count)])
