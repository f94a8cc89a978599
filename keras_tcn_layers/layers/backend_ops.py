"""Backend-specific operations that `keras.ops` does not provide, and modes that the exporter sets."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import keras

from keras_tcn_layers.types import BackendTensor

_is_converting = ContextVar("is_converting", default=False)
_uses_float64_fft = ContextVar("uses_float64_fft", default=False)


def enable_conversion_mode() -> AbstractContextManager[object]:
    """Return a context in which layers trace for the TFLite converter, without TensorFlow-only fast paths."""
    return _is_converting.set(True)


def is_converting() -> bool:
    """Return whether `enable_conversion_mode` is active."""
    return _is_converting.get()


def enable_float64_fft() -> AbstractContextManager[object]:
    """Return a context in which `LogMel` computes its FFT in float64, as LiteRT does.

    This is not the default, because JAX disables float64 by default.
    """
    return _uses_float64_fft.set(True)


def get_fft_dtype() -> str:
    """Return "float64" if `enable_float64_fft` is active, and "float32" otherwise."""
    return "float64" if _uses_float64_fft.get() else "float32"


def convolve_with_torch(
    x: BackendTensor,
    kernel: BackendTensor,
    bias: BackendTensor | None,
    stride: int,
    dilation: int,
    depthwise: bool,
) -> BackendTensor:
    """Convolve along the time axis with `torch.conv2d`, which fuses the bias addition.

    Args:
        x: A padded tensor of shape `(batch, 1, rows, channels)`.
        kernel: A tensor of shape `(taps, channels, output_channels)`, or `(taps, channels, 1)` if
            `depthwise` is set.
        bias: A tensor with one value per output channel, or None.
        stride: The number of input rows between adjacent outputs.
        dilation: The number of input rows between adjacent taps.
        depthwise: Whether each channel is convolved separately.

    Returns:
        A tensor of shape `(batch, 1, output_rows, output_channels)`, with the dtype of `x`.
    """
    import torch

    groups = x.shape[-1] if depthwise else 1
    kernel = kernel.reshape(1, kernel.shape[0], 1 if depthwise else x.shape[-1], -1).permute(3, 2, 0, 1)
    y = torch.conv2d(x.permute(0, 3, 1, 2), kernel, bias, (1, stride), 0, (1, dilation), groups)
    return y.permute(0, 2, 3, 1).to(x.dtype)  # Under autocast, the convolution returns a lower precision.


def assert_condition(condition: bool | BackendTensor, message: str, x: BackendTensor) -> BackendTensor:
    """Assert `condition`, at run time if it depends on a dynamic size in a TensorFlow graph.

    Args:
        condition: A Python bool, or a scalar TensorFlow tensor.
        message: The error message.
        x: The tensor to attach a run-time assertion to.

    Returns:
        `x`, with a control dependency on the assertion if `condition` is a tensor.

    Raises:
        ValueError: If `condition` is False. A false tensor raises TensorFlow's `InvalidArgumentError`.
    """
    if isinstance(condition, bool):
        if not condition:
            raise ValueError(message)
        return x
    import tensorflow as tf

    with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
        return tf.identity(x)


def is_known_zero_on_jax(flag: keras.Variable) -> bool:
    """Return whether the JAX variable `flag` is zero. The value of a traced variable is unknown."""
    import jax

    return not isinstance(flag.value, jax.core.Tracer) and not flag.value


def assert_variable_set(
    flag: keras.Variable, is_initially_set: bool, message: str, x: BackendTensor
) -> BackendTensor:
    """Assert that the scalar variable `flag` is nonzero.

    A call that only infers shapes is not checked, because the weights may be loaded afterwards.

    Args:
        flag: The variable to check.
        is_initially_set: Whether the initializer of `flag` is nonzero. It is used if TensorFlow has not
            run the initializer yet.
        message: The error message.
        x: The layer's input.

    Returns:
        `x`.

    Raises:
        ValueError: If `flag` is zero. In a compiled JAX function, a callback raises the error.
    """

    def raise_if_zero(value: object) -> None:
        if not value:
            raise ValueError(message)

    value = flag.value
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if isinstance(value, tf.Variable) or tf.executing_eagerly():
            # Check at trace time, because XLA removes assertions.
            with tf.init_scope():
                # A variable that was created in this trace has no value yet.
                is_uninitialized = isinstance(value, tf.Variable) and not value.is_initialized()
                raise_if_zero(is_initially_set if is_uninitialized else tf.convert_to_tensor(value))
    elif keras.backend.backend() == "jax":
        import jax

        if isinstance(value, jax.core.Tracer):
            jax.lax.cond(value == 0, lambda: jax.debug.callback(raise_if_zero, 0), lambda: None)
        else:
            raise_if_zero(value)
    elif not (value.is_meta or x.is_meta):
        raise_if_zero(value)
    return x
