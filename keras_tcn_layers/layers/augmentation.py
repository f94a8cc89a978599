"""The base class of the augmentation layers."""

from typing import Any

import keras
from keras import ops

from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import validate_int

_MAX_SEED = 2**31 - 1


class AugmentationLayer(keras.layers.Layer):
    """A layer that randomly transforms each window in training, and is the identity at inference.

    A subclass implements `augment_windows`. Streams and exports omit the layer, unless the subclass
    overrides `call`.

    The input is not cast to the compute dtype, because under mixed precision that would round it at
    inference.

    Args:
        seed: The seed of the random numbers. Defaults to one drawn from `keras.utils.set_random_seed`.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name`.
    """

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.seed = None if seed is None else validate_int("seed", seed, _MAX_SEED, min_value=0)
        self.seed_generator = keras.random.SeedGenerator(self.seed)
        self.supports_masking = True

    def call(
        self, inputs: BackendTensor, training: bool = False, mask: BackendTensor | None = None
    ) -> BackendTensor:
        """Return the augmented `inputs` if `training` is true, and otherwise `inputs`.

        Args:
            inputs: A batch of windows. In training, integers are converted to float32.
            training: Whether to augment.
            mask: An optional boolean tensor of shape `(batch, steps)`. Masked steps are returned unchanged.
        """
        if not training:
            return inputs
        x = ops.cast(inputs, "float32")
        if mask is not None:
            mask = append_axes(ops.cast(mask, "bool"), len(x.shape))
        outputs = self.augment_windows(x, mask)
        if keras.backend.is_float_dtype(inputs.dtype):
            x, outputs = inputs, ops.cast(outputs, inputs.dtype)
        return outputs if mask is None else ops.where(mask, outputs, x)

    def augment_windows(self, x: BackendTensor, mask: BackendTensor | None) -> BackendTensor:
        """Return a random transform of the float32 windows `x`. `mask` is None or has the rank of `x`."""
        raise NotImplementedError

    def sample_uniform(self, x: BackendTensor, low: float, high: float) -> BackendTensor:
        """Return one uniform value in `[low, high]` per window of `x`, in a tensor of the rank of `x`."""
        fractions = keras.random.uniform((ops.shape(x)[0],), dtype="float32", seed=self.seed_generator)
        return append_axes(low + (high - low) * fractions, len(x.shape))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """Return `input_shape`."""
        return input_shape

    def compute_output_spec(self, inputs: keras.KerasTensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        """Return a symbolic tensor with the shape and dtype of `inputs`."""
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        return {**super().get_config(), "seed": self.seed}


def append_axes(x: BackendTensor, rank: int) -> BackendTensor:
    """Return `x` with trailing axes of size 1, so that its rank is `rank`."""
    for _ in range(rank - len(x.shape)):
        x = ops.expand_dims(x, -1)
    return x


def convert_db_to_amplitude(decibels: BackendTensor) -> BackendTensor:
    """Return the amplitude ratio `10 ** (decibels / 20)`."""
    return ops.power(10.0, decibels / 20)
