"""The `LogMel` layer, an audio front end."""

from numbers import Real
from typing import Any

import keras
from keras import ops

from keras_tcn_layers.layers import pcm
from keras_tcn_layers.layers.backend_ops import assert_condition, get_fft_dtype
from keras_tcn_layers.layers.tensor_ops import extract_frames, get_length, is_static
from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.types import BackendTensor, Size
from keras_tcn_layers.validation import MAX_WIDTH, validate_float, validate_int

_DEFAULT_FRAME_SECONDS = 0.025
_DEFAULT_STEP_SECONDS = 0.010
_MIN_FRAME_LENGTH = 8
_MAX_FRAME_LENGTH = 2**14
_MAX_BANDS = 1024
# Limits `frame_length / frame_step`: framing requires one slice op for each step that a frame spans.
_MAX_STEPS_PER_FRAME = 256


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class LogMel(keras.layers.Layer):
    """Computes the log-mel spectrogram of mono audio.

    Each frame is multiplied by a periodic Hann window and zero-padded to a power of two. Its power
    spectrum is projected onto triangular filters that are evenly spaced on the mel scale from `min_frequency`
    to `max_frequency`, and the output is `log(power + 1e-6)`. Incomplete frames are dropped. A frame
    depends only on its own samples, so a stream computes each frame once. The layer has no weights, and
    computes in float32 under any dtype policy.

    Unscaled PCM raises an error: as an integer tensor always, and as floats during training.

    Args:
        sample_rate: The sample rate in Hz.
        frame_length: The number of samples per frame. Defaults to 25 ms.
        frame_step: The number of samples between the starts of adjacent frames (the hop length).
            Defaults to 10 ms.
        bands: The number of mel filters.
        min_frequency: The lower edge of the first filter, in Hz.
        max_frequency: The upper edge of the last filter, in Hz. Defaults to half the sample rate.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Input shape:
        `(batch, samples, 1)`, with values within ±1.

    Output shape:
        `(batch, frames, bands)`, where `frames = 1 + (samples - frame_length) // frame_step`.

    Masking:
        Not supported.

    Example:
        >>> tuple(LogMel(16000)(ops.zeros((1, 16000, 1))).shape)
        (1, 98, 40)
    """

    def __init__(
        self,
        sample_rate: float,
        frame_length: int | None = None,
        frame_step: int | None = None,
        bands: int = 40,
        *,
        min_frequency: float = 20,
        max_frequency: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if not isinstance(sample_rate, Real) or not 100 <= float(sample_rate) <= 10**7:
            raise ValueError(
                "`sample_rate` must be a number from 100 to 10,000,000. "
                f"Received: sample_rate={sample_rate!r}. Pass the rate in Hz, such as 16000."
            )
        rate = float(sample_rate)
        self.sample_rate: float = int(rate) if rate.is_integer() else rate
        if frame_length is None:
            frame_length = round(_DEFAULT_FRAME_SECONDS * rate)
        if frame_step is None:
            frame_step = round(_DEFAULT_STEP_SECONDS * rate)
        self.frame_length: int = validate_int(
            "frame_length", frame_length, _MAX_FRAME_LENGTH, _MIN_FRAME_LENGTH
        )
        min_frame_step = -(-self.frame_length // _MAX_STEPS_PER_FRAME)
        self.frame_step: int = validate_int("frame_step", frame_step, MAX_WIDTH, min_frame_step)
        self.bands: int = validate_int("bands", bands, _MAX_BANDS)
        nyquist_frequency = rate / 2
        if max_frequency is None:
            max_frequency = nyquist_frequency
        self.min_frequency: float = validate_float("min_frequency", min_frequency, 0, nyquist_frequency)
        self.max_frequency: float = validate_float("max_frequency", max_frequency, 0, nyquist_frequency)
        if self.min_frequency >= self.max_frequency:
            raise ValueError(
                f"`min_frequency` must be below `max_frequency`. Received: min_frequency={min_frequency}, "
                f"max_frequency={max_frequency}. Pass both in Hz."
            )
        self.front_end: LogMelSpec = LogMelSpec(
            self.sample_rate,
            self.frame_length,
            self.frame_step,
            self.bands,
            self.min_frequency,
            # The default keeps the exported model readable by hosts that predate the frequency range.
            None if self.max_frequency == nyquist_frequency else self.max_frequency,
        )
        self._validate_filterbank()

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Validate `input_shape`. The layer has no weights."""
        self.compute_output_shape(input_shape)

    def call(self, inputs: BackendTensor, training: bool = False) -> BackendTensor:
        """Compute the spectrogram.

        Args:
            inputs: Audio of shape `(batch, samples, 1)`.
            training: Whether to check the amplitude of `inputs`.

        Returns:
            A tensor of shape `(batch, frames, bands)`.

        Raises:
            ValueError: If `inputs` has an invalid shape, is shorter than one frame, or is unscaled PCM.
        """
        self.compute_output_shape(tuple(size if is_static(size) else None for size in inputs.shape))
        pcm.validate_sample_dtype(inputs, self.name)
        if training:
            inputs = pcm.validate_amplitude(inputs, self.name)
        sample_count = get_length(inputs, 1)
        message = self._format_short_input_error("fewer samples")
        inputs = assert_condition(sample_count >= self.frame_length, message, inputs)
        return self.compute_frames(inputs, self.front_end.count_frames(sample_count), self.frame_step)

    def compute_frames(self, samples: BackendTensor, count: Size, stride: int) -> BackendTensor:
        """Compute log-mel frames, without validating the input.

        Args:
            samples: Audio of shape `(batch, samples, 1)`.
            count: The number of frames.
            stride: The number of samples between the starts of adjacent frames.

        Returns:
            A tensor of shape `(batch, count, bands)`.
        """
        front_end = self.front_end
        waveform = ops.squeeze(ops.cast(samples, "float32"), 2)
        frames = extract_frames(waveform, count, self.frame_length, stride)
        windowed_frames = ops.cast(ops.multiply(frames, front_end.window), get_fft_dtype())
        real, imaginary = ops.rfft(windowed_frames, front_end.fft_length)
        power = ops.cast(real * real + imaginary * imaginary, "float32")
        mel_power = ops.cast(ops.matmul(power, front_end.filters), "float32")
        return ops.cast(ops.log(mel_power + front_end.POWER_FLOOR), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """Return `(batch, frames, bands)`, or raise a `ValueError` if `input_shape` is invalid."""
        if len(input_shape) != 3 or input_shape[2] != 1:
            raise ValueError(
                f"Layer '{self.name}' expects mono audio of shape (batch, samples, 1). Received: shape "
                f"{tuple(input_shape)}. Add the channel axis with `x[..., None]`, or downmix with "
                "`x.mean(-1, keepdims=True)`."
            )
        batch_size, sample_count, _ = input_shape
        if sample_count is None:
            return batch_size, None, self.bands
        if sample_count < self.frame_length:
            raise ValueError(self._format_short_input_error(f"{sample_count} samples"))
        return batch_size, self.front_end.count_frames(sample_count), self.bands

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments, with the defaults resolved."""
        return {
            **super().get_config(),
            "sample_rate": self.sample_rate,
            "frame_length": self.frame_length,
            "frame_step": self.frame_step,
            "bands": self.bands,
            "min_frequency": self.min_frequency,
            "max_frequency": self.max_frequency,
        }

    def _format_short_input_error(self, received: str) -> str:
        """Return the error message for an input shorter than one frame, whose length is `received`."""
        return (
            f"Layer '{self.name}' requires at least one frame of {self.frame_length} samples. "
            f"Received: {received}. Pad the audio, or pass a smaller `frame_length`."
        )

    def _validate_filterbank(self) -> None:
        """Raise a `ValueError` if a mel filter covers no FFT bin.

        Its output would be constant, and a `Normalization` layer would amplify its rounding error.
        """
        if not self.front_end.filters.any(0).all():
            raise ValueError(
                f"With frame_length={self.frame_length}, the FFT has too few bins from "
                f"{self.min_frequency:g} to {self.max_frequency:g} Hz for `bands`, so some mel filters would "
                f"be empty. Received: bands={self.bands}. Pass fewer `bands`, a wider frequency range, or "
                f"frame_length={2 * self.front_end.fft_length}."
            )
