"""The `RandomRotation3D` augmentation layer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.layers.augmentation import AugmentationLayer
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import MAX_WIDTH, validate_float, validate_int

_IDENTITY = np.eye(3, dtype="float32")
# Row i is the flattened matrix of the cross product with basis vector i.
_CROSS_PRODUCT_BASIS = np.cross(_IDENTITY[None], _IDENTITY[:, None]).reshape(3, 9)


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class RandomRotation3D(AugmentationLayer):
    """Rotates the three-axis sensor readings of each window by a random rotation during training.

    This simulates mounting the device at another angle. The rotation's axis is uniform on the sphere, and its
    angle is uniform up to `max_degrees`. All steps and all sensors of a window get the same rotation.

    Place the layer before any per-channel normalization, and give the sensors a common coordinate frame. It
    is the identity at inference, and streams and exported models omit it.

    Args:
        max_degrees: The largest angle, from 0 to 180.
        channels: The channel indices of each sensor's x, y and z axes, such as `[0, 1, 2, 4, 5, 6]`. Other
            channels are unchanged. Defaults to all channels, in consecutive groups of three.
        seed: The seed of the random numbers.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name`.

    Input shape:
        `(batch, steps, channels)`. The output has the same shape.

    Masking:
        The mask is propagated, and masked steps are unchanged.

    Example:
        >>> gravity = np.tile(np.float32([0, 0, 1]), (8, 100, 1))
        >>> y = RandomRotation3D(60)(gravity, training=True)
        >>> bool(0.5 <= ops.min(y[..., 2]) < 1)
        True
    """

    def __init__(
        self,
        max_degrees: float,
        *,
        channels: Sequence[int] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed, **kwargs)
        self.max_degrees = validate_float("max_degrees", max_degrees, 0, 180)
        self.channels = None if channels is None else _validate_channels(channels)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Validate `input_shape`. The layer has no weights."""
        channel_count = input_shape[-1]
        if len(input_shape) != 3 or channel_count is None:
            raise ValueError(
                f"Layer '{self.name}' expects inputs of shape (batch, steps, channels), with a known number "
                f"of channels. Received: shape {tuple(input_shape)}."
            )
        if self.channels is None and channel_count % 3:
            raise ValueError(
                f"Layer '{self.name}' rotates groups of three channels. Received: {channel_count} channels. "
                "Select each sensor's x, y and z axes with `channels`, such as channels=[0, 1, 2]."
            )
        if self.channels and max(self.channels) >= channel_count:
            raise ValueError(
                f"The input of layer '{self.name}' has {channel_count} channels. Received: "
                f"channels={list(self.channels)}. Pass indices from 0 to {channel_count - 1}."
            )
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: channel_count})

    @override
    def augment_windows(self, x: BackendTensor, mask: BackendTensor | None) -> BackendTensor:
        if self.channels is None:
            return self._rotate_vectors(x)
        rotated = self._rotate_vectors(ops.take(x, np.array(self.channels, "int32"), axis=2))
        # The index of each output channel in `[x, rotated]`: 4 channels and (1, 2, 3) give [0, 4, 5, 6].
        source_indices = np.arange(x.shape[2], dtype="int32")
        source_indices[list(self.channels)] = x.shape[2] + np.arange(len(self.channels))
        return ops.take(ops.concatenate([x, rotated], 2), source_indices, axis=2)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        channels = None if self.channels is None else list(self.channels)
        return {**super().get_config(), "max_degrees": self.max_degrees, "channels": channels}

    def _rotate_vectors(self, x: BackendTensor) -> BackendTensor:
        """Return `x` with one random rotation per window applied to each group of three channels."""
        batch_size = ops.shape(x)[0]
        axes = keras.random.normal((batch_size, 3), dtype="float32", seed=self.seed_generator)
        angles = self.sample_uniform(x, 0, math.radians(self.max_degrees))
        # Rodrigues' formula.
        cross = ops.reshape(ops.matmul(ops.normalize(axes), _CROSS_PRODUCT_BASIS), (-1, 3, 3))
        offsets = ops.sin(angles) * cross + (1 - ops.cos(angles)) * ops.matmul(cross, cross)
        vectors = ops.reshape(x, (batch_size, -1, 3))
        return x + ops.reshape(ops.matmul(vectors, offsets), ops.shape(x))


def _validate_channels(channels: object) -> tuple[int, ...]:
    """Return `channels` as a tuple, or raise a `ValueError` unless it lists groups of three indices."""
    indices: tuple[int, ...] = ()
    if isinstance(channels, Iterable) and not isinstance(channels, str | set):
        indices = tuple(
            validate_int(f"channels[{i}]", index, MAX_WIDTH, min_value=0) for i, index in enumerate(channels)
        )
    if not indices or len(indices) % 3 or len(set(indices)) < len(indices):
        raise ValueError(
            "`channels` must list three distinct indices for each sensor, in the order x, y, z. "
            f"Received: channels={channels!r:.80}. Pass a list such as channels=[0, 1, 2]."
        )
    return indices
