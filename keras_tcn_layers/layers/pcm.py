"""Checks that reject PCM audio that was not scaled to ±1."""

import keras
from keras import ops

from keras_tcn_layers.types import BackendTensor

# Mixing and noise augmentation can produce amplitudes of several times 1.
MAX_AMPLITUDE = 16
_HINT = "Divide 16-bit PCM by 32768, or read WAV files with `read_recordings`."


def validate_sample_dtype(samples: BackendTensor, layer_name: str) -> None:
    """Raise a `ValueError` that names `layer_name` if `samples` has an integer dtype."""
    dtype = keras.backend.standardize_dtype(samples.dtype)
    if keras.backend.is_int_dtype(dtype):
        raise ValueError(f"Layer '{layer_name}' expects audio within ±1. Received: dtype {dtype}. {_HINT}")


def validate_amplitude(samples: BackendTensor, layer_name: str) -> BackendTensor:
    """Check that a training batch is not unscaled PCM.

    A model casts integers to the dtype of its `keras.Input`, so only the values can identify PCM. They are
    either integers with a peak above `MAX_AMPLITUDE` or, after resampling or augmentation, have an RMS above
    it. A peak alone is not enough, because `RandomGain` and impulsive `BackgroundNoise` can produce one.

    Args:
        samples: The audio.
        layer_name: The layer to name in the error message.

    Returns:
        `samples`, with a run-time assertion attached in a TensorFlow graph.

    Raises:
        ValueError: If the samples are PCM. A compiled function raises the backend's runtime error.
    """
    message = (
        f"Layer '{layer_name}' expects audio within ±1. Received: values beyond ±{MAX_AMPLITUDE}. {_HINT}"
    )

    def raise_if_true(condition: object) -> None:
        if condition:
            raise ValueError(message)

    x = ops.cast(samples, "float32")
    is_integer_pcm = (ops.max(ops.abs(x)) > MAX_AMPLITUDE) & (ops.max(x - ops.floor(x)) == 0)
    is_too_large = is_integer_pcm | (ops.mean(x * x) > MAX_AMPLITUDE**2)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if not tf.executing_eagerly():
            with tf.control_dependencies([tf.debugging.Assert(~is_too_large, [message])]):
                # XLA removes assertions. There, a NaN loss signals the error.
                return ops.where(is_too_large, float("nan"), samples)
    elif keras.backend.backend() == "jax":
        import jax

        if isinstance(is_too_large, jax.core.Tracer):
            jax.lax.cond(is_too_large, lambda: jax.debug.callback(raise_if_true, True), lambda: None)
            return samples
    elif samples.is_meta:
        return samples
    raise_if_true(is_too_large)
    return samples
