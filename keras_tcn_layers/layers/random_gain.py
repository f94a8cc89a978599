"""The `RandomGain` augmentation layer."""

from typing import Any, override

import keras

from keras_tcn_layers.layers.augmentation import AugmentationLayer, convert_db_to_amplitude
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import validate_float

_MAX_DB = 60


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class RandomGain(AugmentationLayer):
    """Multiplies each window by a random gain during training.

    The gain is uniform in decibels, and applies to all steps and channels of the window. The result is not
    clipped. The layer is the identity at inference, and streams and exported models omit it.

    Args:
        max_db: The largest amplification and attenuation in decibels, from 0 to 60. 6 dB is a factor of 2,
            and 20 dB a factor of 10.
        seed: The seed of the random numbers.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name`.

    Input shape:
        `(batch, ...)`. The output has the same shape.

    Masking:
        The mask is propagated, and masked steps are unchanged.

    Example:
        >>> y = RandomGain(20)(keras.ops.ones((8, 100, 1)), training=True)
        >>> bool(0.1 <= keras.ops.min(y) < keras.ops.max(y) <= 10)
        True
    """

    def __init__(self, max_db: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed, **kwargs)
        self.max_db = validate_float("max_db", max_db, 0, _MAX_DB)

    @override
    def augment_windows(self, x: BackendTensor, mask: BackendTensor | None) -> BackendTensor:
        return x * convert_db_to_amplitude(self.sample_uniform(x, -self.max_db, self.max_db))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        return {**super().get_config(), "max_db": self.max_db}
