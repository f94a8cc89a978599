"""`Conv1D` with weight normalization."""

from collections.abc import Callable, MutableMapping
from typing import Any

import keras
from keras import ops

from keras_tcn_layers.types import BackendTensor

# Keeps an all-zero filter, and its gradient, finite.
_EPSILON = 1e-12


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class WeightNormConv1D(keras.layers.Conv1D):
    """A `Conv1D` whose filters are each `gain * direction / ‖direction‖`.

    This is the weight normalization of Salimans and Kingma (2016). The gain is initialized to the
    norm of the direction, so a new layer equals a `Conv1D` with the same initializer. The weights
    are `direction`, `bias` and `gain`, in that order.

    Args:
        filters: The number of output channels.
        kernel_size: The number of taps.
        *args: The remaining positional arguments of `Conv1D`.
        initial_gain: A multiplier of the initial gain. It scales the effective kernel without
            increasing the norm of `direction`, which would lower its effective learning rate.
        **kwargs: The keyword arguments of `Conv1D`, except `kernel_constraint` and `lora_rank`.
            `kernel_regularizer` is applied to the effective kernel.

    Input shape:
        `(batch, steps, channels)`, or `(batch, channels, steps)` with `data_format="channels_first"`.

    Output shape:
        `(batch, new_steps, filters)`, or `(batch, filters, new_steps)`, as for `Conv1D`.

    Masking:
        Not supported, as in `Conv1D`.

    Example:
        >>> layer = WeightNormConv1D(4, 3, padding="causal", dilation_rate=2)
        >>> tuple(layer(ops.ones((1, 10, 2))).shape)
        (1, 10, 4)
    """

    def __init__(
        self, filters: int, kernel_size: int, *args: Any, initial_gain: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(filters, kernel_size, *args, **kwargs)
        self.initial_gain = float(initial_gain)
        for name in ("kernel_constraint", "lora_rank"):
            if getattr(self, name) is not None:
                raise ValueError(
                    f"`{name}` is not supported, because the kernel is computed from a direction and a gain. "
                    f"Received: {name}={getattr(self, name)!r}. Omit it, or use `Conv1D`."
                )

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Create the weights of `Conv1D` for `input_shape`, and the gain."""
        super().build(input_shape)

        def initialize_gain(shape: tuple[int], dtype: str) -> BackendTensor:
            return ops.cast(self.initial_gain * ops.sqrt(_compute_squared_norm(self.direction)), dtype)

        self.gain = self.add_weight(name="gain", shape=(self.filters,), initializer=initialize_gain)
        if self.kernel_regularizer is not None:
            self.direction.regularizer = _EffectiveKernelRegularizer(
                self.kernel_regularizer, self._compute_kernel
            )

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Create a weight. Only the bias is autocast to the compute dtype."""
        # Squares of small weights underflow in half precision, so the norm is computed before the cast.
        return super().add_weight(*args, **{**kwargs, "autocast": kwargs.get("name") == "bias"})

    @property
    def direction(self) -> keras.Variable:
        """The trainable, unnormalized kernel."""
        # `torch.compile` evaluates `super().kernel` to the property object.
        return keras.layers.Conv1D.kernel.fget(self)

    @property
    def kernel(self) -> BackendTensor:
        """The effective kernel, `gain * direction / ‖direction‖`."""
        return self._compute_kernel(self.direction)

    def _compute_kernel(self, direction: BackendTensor) -> BackendTensor:
        """Return `direction` with each filter rescaled to the norm `gain`."""
        scale = ops.multiply(self.gain, ops.rsqrt(_compute_squared_norm(direction)))
        return ops.cast(ops.multiply(direction, scale), self.variable_dtype)

    def call(self, inputs: BackendTensor) -> BackendTensor:
        """Convolve `inputs` with the effective kernel, then apply the bias and the activation."""
        is_channels_last = self.data_format == "channels_last"
        padding = self.padding
        if padding == "causal":
            time_padding = ((self.kernel_size[0] - 1) * self.dilation_rate[0], 0)
            pad_width = [(0, 0), time_padding, (0, 0)] if is_channels_last else [(0, 0), (0, 0), time_padding]
            inputs = ops.pad(inputs, pad_width)
            padding = "valid"
        kernel = ops.cast(self.kernel, inputs.dtype)
        outputs = ops.conv(inputs, kernel, self.strides, padding, self.data_format, self.dilation_rate)
        if self.use_bias:
            outputs = ops.add(outputs, self.bias if is_channels_last else ops.expand_dims(self.bias, -1))
        return self.activation(outputs)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        config = super().get_config()
        if self.initial_gain != 1:
            config["initial_gain"] = self.initial_gain
        return config

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Write all weights to `store`. `Conv1D` would write the effective kernel and omit the gain."""
        keras.layers.Layer.save_own_variables(self, store)

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Read all weights from `store`."""
        keras.layers.Layer.load_own_variables(self, store)


def _compute_squared_norm(direction: BackendTensor) -> BackendTensor:
    """Return the squared norm of each filter of `direction` plus `_EPSILON`, in at least float32."""
    direction = ops.cast(direction, keras.backend.result_type(direction.dtype, "float32"))
    return ops.sum(ops.square(direction), axis=(0, 1)) + _EPSILON


class _EffectiveKernelRegularizer(keras.regularizers.Regularizer):
    """Applies `regularizer` to `compute_kernel(direction)`. The output ignores the norm of `direction`."""

    def __init__(
        self,
        regularizer: Callable[[BackendTensor], BackendTensor],
        compute_kernel: Callable[[BackendTensor], BackendTensor],
    ) -> None:
        self._regularizer = regularizer
        self._compute_kernel = compute_kernel

    def __call__(self, direction: BackendTensor) -> BackendTensor:
        return self._regularizer(self._compute_kernel(direction))
