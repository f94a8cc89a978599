"""Storage and sampling of the noise recordings of `BackgroundNoise`."""

import base64
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.types import BackendTensor, Size
from keras_tcn_layers.windows.recordings import Recording

# About 2.3 hours of mono audio at 16 kHz, in 512 MiB.
_MAX_VALUES = 2**27
# Gathering blocks of steps is several times faster than gathering single steps, but a segment then starts
# only at a block boundary. Short noise therefore gets shorter blocks.
_MAX_BLOCK_LENGTH = 64
_MIN_BLOCK_COUNT = 4096
_STORED_DTYPE = "<f4"


class NoiseBank:
    """A circular buffer of noise, on the backend's device.

    This is not a layer, so Keras does not track its variable. The noise is therefore not among a model's
    weights, and is not copied by checkpoints of weights, `EarlyStopping` or `model.export`.

    Args:
        samples: The noise, with shape `(steps, channels)` and dtype float32.

    Attributes:
        step_count: The number of steps.
        channel_count: The number of channels.
    """

    def __init__(self, samples: np.ndarray) -> None:
        self.step_count, self.channel_count = samples.shape
        self._block_length = min(max(self.step_count // _MIN_BLOCK_COUNT, 1), _MAX_BLOCK_LENGTH)
        padded = np.pad(samples, [(0, -self.step_count % self._block_length), (0, 0)], "wrap")
        blocks = padded.reshape(-1, self._block_length * self.channel_count)
        # A callable initializer also works while Keras traces the `build` method of an enclosing layer.
        self._blocks = keras.Variable(
            lambda shape, dtype: ops.convert_to_tensor(blocks, dtype),
            shape=blocks.shape,
            dtype="float32",
            trainable=False,
            autocast=False,
            name="noise",
        )

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording]) -> Self:
        """Concatenate `recordings`, each without leading and trailing zeros and scaled to unit power.

        Raises:
            ValueError: If `recordings` are all zeros or too long, or if one has more channels than steps or
                a value that is not finite.
        """
        if (value_count := sum(recording.values.size for recording in recordings)) > _MAX_VALUES:
            raise ValueError(
                f"`noise` can have at most {_MAX_VALUES:,} values, because the model stores them. "
                f"Received: {value_count:,}. Pass fewer or shorter recordings."
            )
        segments = [segment for segment in map(_normalize_recording, recordings) if len(segment)]
        if not segments:
            raise ValueError("`noise` contains only zeros. Pass recordings of noise that are not silent.")
        return cls(np.concatenate(segments))

    def sample_segments(
        self, batch_size: Size, length: Size, seed: keras.random.SeedGenerator
    ) -> BackendTensor:
        """Return segments from random offsets, with shape `(batch_size, length, channels)`."""
        block_count = self._blocks.shape[0]
        blocks_per_segment = (length + self._block_length - 1) // self._block_length
        first_blocks = keras.random.randint((batch_size, 1), 0, block_count, seed=seed)
        indices = (first_blocks + ops.arange(blocks_per_segment, dtype="int32")) % block_count
        blocks = ops.take(ops.convert_to_tensor(self._blocks), indices, axis=0)
        segments = ops.reshape(blocks, (batch_size, -1, self.channel_count))
        return ops.slice(segments, (0, 0, 0), (batch_size, length, self.channel_count))

    def get_config(self) -> dict[str, Any]:
        """Return the noise as JSON: the channel count, and the little-endian float32 samples in Base64."""
        samples = ops.convert_to_numpy(self._blocks).reshape(-1, self.channel_count)[: self.step_count]
        encoded_samples = base64.b64encode(samples.astype(_STORED_DTYPE).tobytes()).decode()
        return {"channel_count": self.channel_count, "samples": encoded_samples}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Return the bank whose `get_config` returned `config`."""
        samples = np.frombuffer(base64.b64decode(config["samples"]), _STORED_DTYPE)
        return cls(samples.reshape(-1, config["channel_count"]))


def _normalize_recording(recording: Recording) -> np.ndarray:
    """Return the values of `recording` without leading and trailing zeros, scaled to unit power."""
    values = recording.values
    if values.shape[1] > len(values):
        raise ValueError(
            f"A recording in `noise` must have shape (steps, channels). Received: shape {values.shape}. For "
            "an array of mono clips, add the channel axis with `noise[..., None]`."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"In `noise`, {recording.origin} contains NaN or infinity. Remove those steps.")
    # Clips are often padded with zeros, which no gain can raise to the requested signal-to-noise ratio.
    nonzero_steps = np.flatnonzero(values.any(1))
    if not len(nonzero_steps):
        return values[:0]
    values = values[nonzero_steps[0] : nonzero_steps[-1] + 1]
    return values / np.float32(np.sqrt(np.square(values, dtype="float64").mean()))
