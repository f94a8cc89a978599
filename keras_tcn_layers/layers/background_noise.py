"""The `BackgroundNoise` augmentation layer."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self, override

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.layers.augmentation import AugmentationLayer, convert_db_to_amplitude
from keras_tcn_layers.layers.noise_bank import NoiseBank
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import validate_float
from keras_tcn_layers.windows.recordings import standardize_recordings

_MIN_SNR_DB = -40
_MAX_SNR_DB = 120
# The recordings have unit power, so a segment below this is silence or rounding error, and is not amplified.
_MIN_NOISE_POWER = 1e-12


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class BackgroundNoise(AugmentationLayer):
    """Adds a random segment of recorded noise to each window during training.

    The segment is scaled to a random signal-to-noise ratio: the mean square of the window divided by that of
    the segment. A window of zeros has no such ratio, so it is treated as having the mean power of its batch.

    The recordings are scaled to equal power, stripped of leading and trailing zeros, and joined into a loop,
    so they may be shorter than a window. They are stored in the layer's config, and a `.keras` file therefore
    loads without the audio files. The layer is the identity at inference, and streams and exported models
    contain neither the layer nor the noise.

    Args:
        noise: The result of `read_recordings`, an array of shape `(steps,)` or `(steps, channels)`, or a list
            of such arrays, at the sample rate of the input. Mono noise is added to every channel. For a mono
            input, the channels of the noise are averaged.
        snr_db: The range `(low, high)` in decibels from which the ratio is drawn uniformly, or one number.
        seed: The seed of the random numbers.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name`.

    Input shape:
        `(batch, steps, channels)`. The output has the same shape.

    Masking:
        The mask is propagated. Masked steps are unchanged, and do not count towards either power.

    Example:
        >>> hum = np.sin(np.arange(8000) / 20)
        >>> y = BackgroundNoise(hum, snr_db=20)(ops.ones((8, 1000, 1)), training=True)
        >>> round(float(ops.mean((y - 1) ** 2)), 4)
        0.01
    """

    def __init__(
        self, noise: Any, snr_db: float | Sequence[float] = (5, 30), *, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(seed, **kwargs)
        self.snr_db = _validate_snr_range(snr_db)
        self.noise = noise if isinstance(noise, NoiseBank) else _make_noise_bank(noise)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Validate `input_shape`. The layer has no weights."""
        if len(input_shape) != 3:
            raise ValueError(
                f"Layer '{self.name}' expects inputs of shape (batch, steps, channels). Received: shape "
                f"{tuple(input_shape)}. For mono audio, add the channel axis with `x[..., None]`."
            )
        channel_counts = {input_shape[2], self.noise.channel_count}
        if len(channel_counts - {1}) > 1:
            raise ValueError(
                f"The input of layer '{self.name}' has {input_shape[2]} channels, but `noise` has "
                f"{self.noise.channel_count}. Pass noise with the input's channels, or with one channel."
            )

    @override
    def augment_windows(self, x: BackendTensor, mask: BackendTensor | None) -> BackendTensor:
        batch_size, length, _ = ops.shape(x)
        noise = self.noise.sample_segments(batch_size, length, self.seed_generator)
        if x.shape[2] == 1 < self.noise.channel_count:
            noise = ops.mean(noise, 2, keepdims=True)
        signal_power = _compute_power(x, mask)
        signal_power = ops.where(signal_power > 0, signal_power, ops.mean(signal_power))
        noise_power = ops.maximum(_compute_power(noise, mask), _MIN_NOISE_POWER)
        attenuation = convert_db_to_amplitude(-self.sample_uniform(x, *self.snr_db))
        # The square root has an infinite gradient at zero, and the noise level is not meant to be learned.
        return x + noise * ops.stop_gradient(ops.sqrt(signal_power / noise_power) * attenuation)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments, including the encoded noise."""
        return {**super().get_config(), "noise": self.noise.get_config(), "snr_db": list(self.snr_db)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Return the layer whose `get_config` returned `config`."""
        return cls(**{**config, "noise": NoiseBank.from_config(config["noise"])})


def _compute_power(x: BackendTensor, mask: BackendTensor | None) -> BackendTensor:
    """Return the mean square of the unmasked steps of each window of `x`, with shape `(batch, 1, 1)`."""
    if mask is None:
        return ops.mean(x * x, (1, 2), keepdims=True)
    unmasked_fraction = ops.mean(ops.cast(mask, "float32"), (1, 2), keepdims=True)
    return ops.divide_no_nan(_compute_power(ops.where(mask, x, 0.0), None), unmasked_fraction)


def _make_noise_bank(noise: Any) -> NoiseBank:
    """Return the `NoiseBank` of the `noise` argument, or raise a `ValueError`."""
    items = noise if isinstance(noise, list | tuple) else [noise]
    if any(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError(
            f"`noise` must contain recordings, not paths. Received: noise={noise!r:.80}. Pass "
            "`read_recordings(path, sample_rate=...)`, with the sample rate of the model."
        )
    return NoiseBank.from_recordings(standardize_recordings(noise, argument_name="noise"))


def _validate_snr_range(snr_db: Any) -> tuple[float, float]:
    """Return the `snr_db` argument as `(low, high)`, or raise a `ValueError`."""
    bounds = [snr_db, snr_db] if isinstance(snr_db, Real) else snr_db
    if isinstance(bounds, Sequence | np.ndarray) and len(bounds) == 2:
        low, high = (validate_float("snr_db", bound, _MIN_SNR_DB, _MAX_SNR_DB) for bound in bounds)
        if low <= high:
            return low, high
    raise ValueError(
        f"`snr_db` must be a number, or a pair (low, high) with low <= high. Received: snr_db={snr_db!r}. "
        "Pass decibels, such as snr_db=(5, 30)."
    )
