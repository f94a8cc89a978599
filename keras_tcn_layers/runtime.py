"""The Python host for TFLite models written by `export_tflite`.

This module depends only on NumPy and `ai-edge-litert`, so it can be copied to a device without TensorFlow.
"""

import heapq
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

METADATA_NAME = "keras_tcn_layers"
FORMAT_VERSION = 4
_MAX_CHUNKS_PER_BLOCK = 256

Arrays = list[np.ndarray]
# (output index, class index)
Event = tuple[int, int]


def convert_tensors(value: Any) -> Any:
    """Return `value` with each PyTorch tensor, also in nested lists, converted to a NumPy array.

    `np.asarray` rejects a tensor that requires grad, is on an accelerator, or has dtype bfloat16.
    """
    if isinstance(value, list | tuple):
        return [convert_tensors(item) for item in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    if "bfloat16" in str(getattr(tensor, "dtype", "")):
        tensor = tensor.float()
    return tensor.numpy()


def has_time_axis(shape: Sequence[int], is_token_ids: bool) -> bool:
    """Return whether a non-streamed input is a sequence.

    Args:
        shape: The input's shape without the batch axis.
        is_token_ids: Whether the input contains token ids, which have no feature axis.
    """
    return len(shape) > (0 if is_token_ids else 1) and shape[0] > 1


@dataclass(frozen=True)
class Port:
    """The specification of one input or output of a `Runner`.

    Attributes:
        name: The name of the input or output.
        shape: The shape without the batch axis and, if `streamed`, without the time axis.
        dtype: The dtype that the caller passes or receives.
        streamed: Whether axis 1 is the stream's time axis.
        id_range: The half-open range of valid token ids, or None for other data.
        requires_finite: Whether NaN and infinity are rejected, because they cannot be quantized.
        is_audio: Whether the input is audio within ±1. Integer arrays are then rejected as unscaled PCM.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    streamed: bool = False
    id_range: tuple[int, int] | None = None
    requires_finite: bool = False
    is_audio: bool = False

    def validate_values(self, x: np.ndarray) -> None:
        """Raise a ValueError if `x` violates `id_range` or `requires_finite`."""
        if self.id_range and x.size and not (self.id_range[0] <= x.min() and x.max() < self.id_range[1]):
            raise ValueError(
                f"Input '{self.name}' must contain token ids from 0 to {self.id_range[1] - 1}. "
                f"Received: values from {x.min()} to {x.max()}."
            )
        # Fast path: a finite sum of squares implies that every value is finite.
        if self.requires_finite and not math.isfinite(np.vdot(x, x)) and not np.isfinite(x).all():
            raise ValueError(
                f"Input '{self.name}' contains NaN or infinity, which an integer model cannot represent. "
                "Fill in missing samples first."
            )


class Runner:
    """Base class that validates inputs, splits them into blocks, and concatenates the blocks' outputs.

    A block is one batch of windows, or one or more chunks of a stream. Subclasses implement `_run_block`.

    Args:
        inputs: The specification of each input.
        outputs: The specification of each output.
        output_structure: "single", "list" or "dict": how a call returns its outputs.
        batch_size: The batch size of a block.
        chunk: The number of samples per chunk of a stream, or None for a window model.
        windows_per_chunk: The number of windows that end in one chunk.
    """

    def __init__(
        self,
        inputs: list[Port],
        outputs: list[Port],
        output_structure: str,
        batch_size: int,
        chunk: int | None,
        windows_per_chunk: int = 1,
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.batch_size = batch_size
        self._output_structure = output_structure
        self._chunk = chunk
        self._windows_per_chunk = windows_per_chunk
        # Samples that do not fill a chunk are buffered here until the next call.
        self._pending: Arrays | None = None
        # The input whose length determines the number of new samples.
        self._series_index = next((i for i, port in enumerate(inputs) if port.streamed), 0)
        self._constrained_ports = [
            (i, port) for i, port in enumerate(inputs) if port.id_range or port.requires_finite
        ]
        self._block_shapes = [
            (batch_size, chunk, *port.shape) if port.streamed else (batch_size, *port.shape)
            for port in inputs
        ]

    def __call__(self, inputs: Any) -> Any:
        """Run the model.

        Args:
            inputs: An array, a list of arrays in input order, or a dict of arrays by input name.

        Returns:
            NumPy arrays in the structure of the model's outputs.

        Raises:
            ValueError: If an input is missing or has an invalid shape, dtype or value.
        """
        # Fast path for the common call, one array that is exactly one block, where overhead dominates.
        if (
            type(inputs) is np.ndarray
            and self._pending is None
            and [inputs.shape] == self._block_shapes
            and inputs.dtype == self.inputs[0].dtype
        ):
            if self._constrained_ports:
                self.inputs[0].validate_values(inputs)
            outputs = self._run_block([inputs])
        else:
            outputs = self.run(self._standardize_inputs(inputs))
        if self._output_structure == "dict":
            return {port.name: y for port, y in zip(self.outputs, outputs, strict=True)}
        return outputs[0] if self._output_structure == "single" else outputs

    def run(self, arrays: Arrays) -> Arrays:
        """Run the model on inputs whose shapes and dtypes are already valid.

        Args:
            arrays: One array per input.

        Returns:
            One array per output.

        Raises:
            ValueError: If an input contains an invalid value.
        """
        # Validate everything first, so that a call that raises leaves the state unchanged.
        for i, port in self._constrained_ports:
            port.validate_values(arrays[i])
        return self._run_windows(arrays) if self._chunk is None else self._run_stream(arrays, self._chunk)

    def reset(self) -> None:
        """Discard all samples received so far."""
        self._pending = None

    def _run_block(self, arrays: Arrays) -> Arrays:
        """Return the outputs for one block of inputs."""
        raise NotImplementedError

    def _choose_chunk_count(self, available_count: int) -> int:
        """Return how many of the `available_count` complete chunks form the next block."""
        return 1

    def _flatten_inputs(self, inputs: Any) -> list[Any]:
        """Return the caller's `inputs` as a list with one item per port."""
        names = [port.name for port in self.inputs]
        if isinstance(inputs, Mapping):
            values = [inputs[name] for name in names] if set(inputs) == set(names) else []
        elif len(names) > 1:
            values = list(inputs) if isinstance(inputs, list | tuple) else []
        else:
            # `[x]` is either a list of one input or a batch of one item. The rank tells them apart.
            is_wrapped = isinstance(inputs, list | tuple) and len(inputs) == 1 and hasattr(inputs[0], "shape")
            rank = len(self._block_shapes[0])
            values = [inputs[0] if is_wrapped and len(inputs[0].shape) == rank else inputs]
        if len(values) != len(names):
            raise ValueError(
                f"The model's inputs are {names}. Pass them as a list in that order, or as a dict with "
                "those keys."
            )
        return values

    def _standardize_inputs(self, inputs: Any) -> Arrays:
        """Validate the caller's `inputs`, and return one array of the port's dtype per input."""
        values = convert_tensors(self._flatten_inputs(inputs))
        # Validate before casting, which could hide a NaN or overflow a token id.
        for i, port in self._constrained_ports:
            port.validate_values(np.asarray(values[i], "float64"))
        for x, port in zip(values, self.inputs, strict=True):
            if port.is_audio and hasattr(x, "dtype") and (dtype := np.asarray(x).dtype).kind in "iu":
                raise ValueError(
                    f"Input '{port.name}' expects audio within ±1. Received: dtype {dtype}. Divide 16-bit "
                    "PCM by 32768, or read WAV files with `read_recordings`."
                )
        arrays = [np.asarray(x, port.dtype) for x, port in zip(values, self.inputs, strict=True)]
        self._validate_shapes(arrays)
        if self._chunk is not None and len(arrays) > 1:
            self._validate_static_inputs(arrays, self._chunk)
        return arrays

    def _validate_shapes(self, arrays: Arrays) -> None:
        """Raise a ValueError unless `arrays` match their ports, and agree in batch size and length."""
        # The trailing zeros keep the indices valid if the rank is too low.
        series_shape = (*arrays[self._series_index].shape, 0, 0)
        batch_size = series_shape[0] if self._chunk is None else self.batch_size
        for x, port in zip(arrays, self.inputs, strict=True):
            if port.streamed:
                expected_shape = (batch_size, series_shape[1], *port.shape)
            elif self._is_per_window(x, port):
                expected_shape = (batch_size, x.shape[1], *port.shape)
            else:
                expected_shape = (batch_size, *port.shape)
            if x.shape == expected_shape:
                continue
            axes: list[object] = ["batch" if self._chunk is None else batch_size, *port.shape]
            if port.streamed:
                axes.insert(1, "n")
            hint = "Keep every axis, including those of size 1."
            if self._chunk is not None and x.ndim == len(axes) and len(x) != batch_size:
                hint = f"For {len(x)} series, create the stream with batch_size={len(x)}."
            raise ValueError(
                f"Input '{port.name}' must have shape ({', '.join(map(str, axes))}), with sizes that "
                f"agree between inputs. Received: {x.shape}. {hint}"
            )

    def _is_per_window(self, x: np.ndarray, port: Port) -> bool:
        """Return whether `x` is a stream's non-streamed input with shape `(batch, windows, ...)`."""
        return self._chunk is not None and not port.streamed and x.ndim == len(port.shape) + 2

    def _validate_static_inputs(self, arrays: Arrays, chunk: int) -> None:
        """Raise a ValueError unless each non-streamed input has a value for each window of the call."""
        pending_count = 0 if self._pending is None else self._pending[self._series_index].shape[1]
        chunk_count = (pending_count + arrays[self._series_index].shape[1]) // chunk
        window_count = chunk_count * self._windows_per_chunk
        for x, port in zip(arrays, self.inputs, strict=True):
            if port.streamed:
                continue
            is_per_window = self._is_per_window(x, port)
            if is_per_window:
                is_valid = x.shape[1] == window_count
            else:
                is_valid = window_count <= 1 or not has_time_axis(port.shape, port.id_range is not None)
            if not is_valid:
                raise ValueError(
                    f"Input '{port.name}' needs one value per window, and this call completes {window_count} "
                    f"windows. Expected shape {(self.batch_size, window_count, *port.shape)}. Received: "
                    f"{x.shape}. Stack each window's value on axis 1; use `np.repeat` if it is constant."
                )
            if is_per_window and self._windows_per_chunk > 1:
                first_values = x[:, :: self._windows_per_chunk].repeat(self._windows_per_chunk, 1)
                if not np.array_equal(x, first_values, equal_nan=True):
                    raise ValueError(
                        f"Input '{port.name}' changes within a chunk, but this TFLite model accepts one "
                        f"value per {self._windows_per_chunk} windows. Export it without `chunk`."
                    )

    def _run_windows(self, arrays: Arrays) -> Arrays:
        """Return the outputs for any number of windows, run in batches of `batch_size`."""
        window_count = len(arrays[0])
        blocks = []
        for start in range(0, window_count, self.batch_size):
            # The last batch is padded with copies of the last window.
            indices = np.minimum(np.arange(start, start + self.batch_size), window_count - 1)
            blocks.append(self._run_block([x[indices] for x in arrays]))
        return [y[:window_count] for y in self._concatenate_blocks(blocks, ())]

    def _run_stream(self, arrays: Arrays, chunk: int) -> Arrays:
        """Return the outputs for each chunk that `arrays` complete, and buffer the remaining samples."""
        streamed_flags = [port.streamed for port in self.inputs]
        if self._pending is not None:
            arrays = [
                np.concatenate([pending, x], 1) if is_streamed else x
                for pending, x, is_streamed in zip(self._pending, arrays, streamed_flags, strict=True)
            ]

        def slice_samples(start: int, stop: int) -> Arrays:
            pairs = zip(arrays, streamed_flags, strict=True)
            return [x[:, start:stop] if is_streamed else x for x, is_streamed in pairs]

        per_window_indices = [i for i, port in enumerate(self.inputs) if self._is_per_window(arrays[i], port)]
        sample_count = arrays[self._series_index].shape[1]
        start = 0
        blocks = []
        while sample_count - start >= chunk:
            # All windows of a block share its non-streamed inputs, so per-window values limit it to a chunk.
            available_count = (sample_count - start) // chunk
            stop = start + chunk * (1 if per_window_indices else self._choose_chunk_count(available_count))
            block = slice_samples(start, stop)
            for i in per_window_indices:
                block[i] = np.ascontiguousarray(block[i][:, start // chunk * self._windows_per_chunk])
            blocks.append(self._run_block(block))
            start = stop
        has_remainder = start < sample_count
        self._pending = [x.copy() for x in slice_samples(start, sample_count)] if has_remainder else None
        return self._concatenate_blocks(blocks, (self.batch_size,))

    def _concatenate_blocks(self, blocks: list[Arrays], leading_shape: tuple[int, ...]) -> Arrays:
        """Concatenate each output across `blocks`, on the axis that follows `leading_shape`."""
        if not blocks:
            return [np.zeros((*leading_shape, 0, *port.shape), port.dtype) for port in self.outputs]
        if len(blocks) == 1:
            return blocks[0]
        return [np.concatenate(parts, len(leading_shape)) for parts in zip(*blocks, strict=True)]


class RingBuffers:
    """The ring buffers of the state tensors that share a width and a dtype.

    Each row that a call writes has a delay line. The delay lines are contiguous in one buffer and advance
    together, so a call needs one gather and one scatter, both with constant indices.

    Args:
        banks: The entries of `metadata["state"]` for those tensors.
        batch_size: The number of series.

    Attributes:
        taps: For each state tensor, the array that `read_taps` fills.

    This ring buffer receives one row per call, and returns the rows written two calls and one call earlier:

    >>> bank = {"rings": [{"rows": 1, "offsets": [2, 1]}], "width": 1, "dtype": "int8", "fill": 0}
    >>> rings = RingBuffers([bank], batch_size=1)
    >>> for value in (5, 6, 7):
    ...     rings.append_rows([np.full((1, 1, 1, 1), value, "int8")])
    >>> rings.read_taps()
    >>> rings.taps[0].ravel().tolist()
    [6, 7]
    """

    def __init__(self, banks: Sequence[Mapping[str, Any]], batch_size: int) -> None:
        read_indices = []
        write_indices = []
        initial_rows = []
        size = 0
        for bank in banks:
            for ring in list(bank["rings"]) * batch_size:
                row_count = ring["rows"]
                offsets = np.array(ring["offsets"])
                # The age, in calls, of the oldest row that is read. A delay line has one more entry.
                max_age = -(-offsets.max() // row_count)
                heads = size + max_age + (max_age + 1) * np.arange(row_count)
                read_indices.append(heads[-offsets % row_count] + -offsets // row_count)
                write_indices.append(heads)
                initial_rows.append(np.full(((max_age + 1) * row_count, 1), bank["fill"], bank["dtype"]))
                size += len(initial_rows[-1])
        self._read_indices = np.concatenate(read_indices)
        self._write_indices = np.concatenate(write_indices)
        self._initial_rows = np.concatenate(initial_rows)
        self._size = size
        width = banks[0]["width"]
        # The live rows slide through a buffer of twice their size, and are moved back at its end.
        self._buffer = np.empty((2 * size, width), self._initial_rows.dtype)
        self._tap_rows = np.empty((len(self._read_indices), width), self._initial_rows.dtype)
        tap_counts = [batch_size * sum(len(ring["offsets"]) for ring in bank["rings"]) for bank in banks]
        parts = np.split(self._tap_rows, np.cumsum(tap_counts)[:-1])
        self.taps = [
            part.reshape((batch_size, 1, -1, width)[-bank.get("rank", 4) :])
            for part, bank in zip(parts, banks, strict=True)
        ]
        # With each row viewed as one opaque item, `put` scatters rows at half the cost of fancy indexing.
        self._row_dtype = np.dtype((np.void, self._buffer[0].nbytes))
        self._opaque_rows = self._buffer.view(self._row_dtype).ravel()
        self.reset()

    def reset(self) -> None:
        """Fill the ring buffers with their initial value."""
        self._buffer[: self._size] = self._initial_rows
        self._start = 0

    def read_taps(self) -> None:
        """Copy the rows that the next call reads into `taps`."""
        self._buffer[self._start :].take(self._read_indices, 0, self._tap_rows, "clip")

    def append_rows(self, new_rows: Sequence[np.ndarray]) -> None:
        """Append `new_rows`, one array per state tensor, and advance the ring buffers by one call."""
        if len(new_rows) == 1:
            rows = new_rows[0].view(self._row_dtype)
        else:
            rows = np.frombuffer(b"".join(new_rows), self._row_dtype)
        self._opaque_rows[self._start :].put(self._write_indices, rows)
        self._start += 1
        if self._start == self._size:
            self._buffer[: self._size] = self._buffer[self._size :]
            self._start = 0


@dataclass(frozen=True)
class LogMelSpec:
    """The parameters and tables of `LogMel`, shared by the layer, this host and the firmware.

    Attributes:
        sample_rate: The sample rate in Hz.
        frame_length: The number of samples per frame.
        frame_step: The number of samples between the starts of consecutive frames.
        bands: The number of mel bands.
        min_frequency: The lower edge of the first band, in Hz.
        max_frequency: The upper edge of the last band, in Hz, or None for the Nyquist frequency.
    """

    sample_rate: float
    frame_length: int
    frame_step: int
    bands: int
    min_frequency: float = 20
    max_frequency: float | None = None

    # Added to each band's power before the logarithm.
    POWER_FLOOR = 1e-6

    @property
    def fft_length(self) -> int:
        """The smallest power of two that is at least `frame_length`."""
        return 1 << (self.frame_length - 1).bit_length()

    @cached_property
    def window(self) -> np.ndarray:
        """A periodic Hann window."""
        return np.hanning(self.frame_length + 1)[:-1].astype("float32")

    @cached_property
    def mel_positions(self) -> np.ndarray:
        """The position of each FFT bin on the mel scale, normalized so that band i spans i to i + 2."""
        frequencies = np.fft.rfftfreq(self.fft_length, 1 / self.sample_rate)
        mels = np.log1p(frequencies / 700)
        min_mel = math.log1p(self.min_frequency / 700)
        max_mel = mels[-1] if self.max_frequency is None else math.log1p(self.max_frequency / 700)
        return (mels - min_mel) / (max_mel - min_mel) * (self.bands + 1)

    @cached_property
    def filters(self) -> np.ndarray:
        """The triangular mel filter bank, with shape `(bins, bands)`."""
        peaks = np.arange(1, self.bands + 1)
        return np.maximum(1 - np.abs(self.mel_positions[:, None] - peaks), 0).astype("float32")

    def count_frames(self, sample_count: int) -> int:
        """Return the number of complete frames in `sample_count` samples."""
        return (sample_count - self.frame_length) // self.frame_step + 1

    def get_first_frame_end(self, window: int | None) -> int:
        """Return the number of samples into a stream's call at which its first new frame is complete.

        Frames are aligned to the start of a window, so the last frame may end before the window does.

        Args:
            window: The window length in samples, or None for an unbounded stream.

        >>> LogMelSpec(16000, frame_length=400, frame_step=160, bands=40).get_first_frame_end(16000)
        80
        """
        return self.frame_step - ((window or 0) - self.frame_length) % self.frame_step

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the log-mel frames `(batch, frames, bands)` of float32 `samples`, `(batch, samples)`."""
        if self.count_frames(samples.shape[1]) == 1:
            frames = samples[:, None, : self.frame_length]
        else:
            frames = np.lib.stride_tricks.sliding_window_view(samples, self.frame_length, 1)
            frames = frames[:, :: self.frame_step]
        spectrum = np.fft.rfft((frames * self.window).astype("float64"), self.fft_length)
        # In float32, the matmul's rounding error would depend on the number of frames per call.
        power = spectrum.real**2 + spectrum.imag**2
        return np.log(power @ self.filters + self.POWER_FLOOR).astype("float32")


class FrameBuffer:
    """Converts each call's audio to log-mel frames: all frames of a window, or the new frames of a stream.

    Args:
        front_end: The log-mel parameters.
        window: The window length in samples, or None for an unbounded stream.
        is_stream: Whether consecutive calls continue the same signal.
        batch_size: The number of series.
    """

    def __init__(self, front_end: LogMelSpec, window: int | None, is_stream: bool, batch_size: int) -> None:
        self._front_end = front_end
        # The samples of a call's first frame that precede the call. Negative if frames have gaps.
        self._overlap = front_end.frame_length - front_end.get_first_frame_end(window) if is_stream else 0
        self._initial_history = np.zeros((batch_size, max(self._overlap, 0)), "float32")
        self.reset()

    def reset(self) -> None:
        """Replace the buffered samples with zeros."""
        self._history = self._initial_history

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return the frames `(batch, frames, bands)` that `samples`, `(batch, samples, 1)`, complete."""
        if self._overlap <= 0:
            return self._front_end(samples[:, -self._overlap :, 0])
        signal = np.concatenate([self._history, samples[..., 0]], 1)
        self._history = signal[:, -self._overlap :]
        return self._front_end(signal)


@dataclass(frozen=True)
class Trigger:
    """Converts a stream's scores, such as class probabilities or an anomaly score, to events.

    Each column of the scores is a class. A class fires when its mean score reaches its threshold, and is
    then active, and cannot fire again, until the mean passes its release threshold. At most one class fires
    per output: the one with the most extreme mean. If all classes have the same threshold they compete, so
    a class does not fire while the mean of an active class is more extreme.

    Args:
        threshold: The mean score at which a class fires, in the units of the scores. Pass one number, or
            one per class, including the classes in `ignore`.
        average: The number of score rows in the moving mean. Nothing fires before that many have arrived.
        pause: The number of outputs after an event in which no other event fires.
        ignore: The classes that never fire, such as silence. None means class 0 for softmax scores or
            logits, and no class for other scores; see `resolve_ignore`.
        release_threshold: The level that the mean must pass to end an alarm (hysteresis): one number, or
            one per class. None means `threshold`. A NaN mean also ends an alarm.
        direction: "above" fires on means of at least `threshold`, and "below" on means of at most that.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.

    >>> Trigger(0.8).events([[0.9, 0.1], [0.1, 0.9], [0.0, 1.0], [0.5, 0.5], [0.1, 0.9]])
    [(1, 1), (4, 1)]
    >>> Trigger(30, release_threshold=50, direction="below").events([80, 29, 35, 28, 60, 30])
    [(1, 0), (5, 0)]
    """

    threshold: float | Sequence[float]
    average: int = 1
    pause: int = 0
    ignore: Sequence[int] | None = None
    _: KW_ONLY
    release_threshold: float | Sequence[float] | None = None
    direction: str = "above"

    def __post_init__(self) -> None:
        if not isinstance(self.ignore, Iterable | None) or isinstance(self.ignore, str):
            raise ValueError(
                f"`ignore` must be a sequence of class indices, such as (0,). Received: {self.ignore!r}."
            )
        if self.direction not in ("above", "below"):
            raise ValueError(f"`direction` must be 'above' or 'below'. Received: {self.direction!r}.")
        # Built-in types make the fields hashable and JSON-serializable.
        fields: dict[str, object] = {
            "threshold": _validate_threshold("threshold", self.threshold),
            "average": _validate_int("`average`", self.average, 1, 4096),
            "pause": _validate_int("`pause`", self.pause, 0, 2**30),
        }
        if self.ignore is not None:
            classes = {_validate_int("Each class in `ignore`", index, 0, 2**15) for index in self.ignore}
            fields["ignore"] = tuple(sorted(classes))
        if self.release_threshold is not None:
            fields["release_threshold"] = _validate_threshold("release_threshold", self.release_threshold)
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        self._validate_release_threshold()

    @property
    def sign(self) -> int:
        """1 for "above" and -1 for "below", so that a class fires if `sign * mean >= sign * threshold`."""
        return 1 if self.direction == "above" else -1

    @property
    def has_shared_threshold(self) -> bool:
        """Whether all classes have the same threshold in float32, and so compete."""
        return len(np.unique(np.asarray(self.threshold, "float32"))) == 1

    def events(self, scores: Any) -> list[Event]:
        """Detect the events in one recording.

        Args:
            scores: An array of shape `(outputs, classes)`, or `(outputs,)` for a single class.

        Returns:
            The `(output index, class index)` of each event.

        Raises:
            ValueError: If `scores` has the wrong rank, or its classes are inconsistent with the settings.
        """
        scores = np.asarray(convert_tensors(scores), "float32")
        return self.listen()(scores[:, None] if scores.ndim == 1 else scores)

    def listen(self) -> "EventDetector":
        """Return a callable that accepts consecutive blocks of scores, and returns each block's events."""
        return EventDetector(self)

    def resolve_ignore(self, scores: np.ndarray) -> "Trigger":
        """Return this trigger with an explicit `ignore`.

        The default is class 0 if `direction` is "above", there are several classes, and either every row
        sums to 1 (a softmax), or the classes share a threshold and the scores resemble logits: some are
        outside [0, 1], and not all are positive.

        Args:
            scores: An array of shape `(outputs, classes)`.
        """
        if self.ignore is not None:
            return self
        return replace(self, ignore=(0,) if _BackgroundInference(self).update(scores) else ())

    def get_enabled_classes(self, class_count: int) -> np.ndarray:
        """Return the indices of the classes that are not in `ignore`.

        Args:
            class_count: The number of columns in the scores.

        Raises:
            ValueError: If `ignore` contains every class, or an index that is out of range.
        """
        ignore = self.ignore or ()
        enabled_classes = np.array(sorted(set(range(class_count)).difference(ignore)), int)
        if not len(enabled_classes) or max(ignore, default=0) >= class_count:
            raise ValueError(
                f"The scores have classes 0 to {class_count - 1}, and `ignore` must be a proper subset of "
                f"them. Received: ignore={self.ignore}. If there is no background class, as with a single "
                "sigmoid, pass ignore=()."
            )
        return enabled_classes

    def get_thresholds(self, class_count: int) -> np.ndarray:
        """Return the float32 threshold of each of `class_count` classes, or raise a ValueError."""
        return _broadcast_threshold("threshold", self.threshold, class_count)

    def get_release_thresholds(self, class_count: int) -> np.ndarray:
        """Return the release thresholds, in the same way as `get_thresholds`."""
        if self.release_threshold is None:
            return self.get_thresholds(class_count)
        return _broadcast_threshold("release_threshold", self.release_threshold, class_count)

    def get_signed_thresholds(self, class_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the thresholds and the release thresholds of `class_count` classes, times `sign`."""
        classes = self.get_enabled_classes(class_count)
        # No score reaches NaN, so an ignored class never fires.
        thresholds = np.full(class_count, np.nan, "float32")
        thresholds[classes] = self.sign * self.get_thresholds(class_count)[classes]
        return thresholds, self.sign * self.get_release_thresholds(class_count)

    def _validate_release_threshold(self) -> None:
        """Raise a ValueError unless each release threshold is on the normal side of its threshold."""
        if self.release_threshold is None:
            return
        class_count = np.size(self.threshold if np.ndim(self.threshold) else self.release_threshold)
        margins = self.sign * (self.get_thresholds(class_count) - self.get_release_thresholds(class_count))
        if (margins < 0).any():
            raise ValueError(
                f"With direction='{self.direction}', `release_threshold` must be "
                f"{'at most' if self.sign > 0 else 'at least'} `threshold`. Received: "
                f"threshold={self.threshold}, release_threshold={self.release_threshold}."
            )


def _validate_threshold(name: str, value: Any) -> float | tuple[float, ...]:
    """Return the argument `name` as a float or a tuple of floats, or raise a ValueError."""
    value = convert_tensors(value)
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    is_per_class = isinstance(value, list)
    items = value if is_per_class else [value]
    if not items or any(isinstance(item, bool) or not isinstance(item, Real) for item in items):
        raise ValueError(
            f"`{name}` must be a number, such as 0.8, or a list with one number per class. "
            f"Received: {value!r:.80}."
        )
    if not all(abs(item) < 1e30 for item in items):
        raise ValueError(f"`{name}` must be finite, such as 0.8. Received: {value!r:.80}.")
    return tuple(map(float, items)) if is_per_class else float(value)


def _broadcast_threshold(name: str, value: float | Sequence[float], class_count: int) -> np.ndarray:
    """Return `value`, the argument `name`, as a float32 array of length `class_count`."""
    if isinstance(value, Sequence) and len(value) != class_count:
        raise ValueError(
            f"`{name}` must be one number, or one for each of the {class_count} classes, including those in "
            f"`ignore`. Received: a list of length {len(value)}."
        )
    return np.full(class_count, value, "float32")


def _validate_int(subject: str, value: Any, min_value: int, max_value: int) -> int:
    """Return `value` as an int, or raise a ValueError whose message starts with `subject`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise ValueError(
            f"{subject} must be an integer from {min_value} to {max_value:,}. Received: {value!r}."
        )
    return int(value)


class _BackgroundInference:
    """Infers from the scores seen so far whether class 0 is a background class; see `resolve_ignore`."""

    def __init__(self, trigger: Trigger) -> None:
        self._is_above = trigger.direction == "above"
        self._has_shared_threshold = trigger.has_shared_threshold
        self._is_normalized = True
        self._min_score = math.inf
        self._max_score = -math.inf

    def update(self, scores: np.ndarray) -> bool:
        """Add `scores` of shape `(outputs, classes)`, and return whether class 0 is a background class."""
        class_count = scores.shape[1]
        if class_count == 1 or not self._is_above:
            return False
        # An int8 softmax quantizes each score to a multiple of 1/256.
        tolerance = min((class_count + 1) / 256, 0.5)
        self._is_normalized = self._is_normalized and not (np.abs(scores.sum(1) - 1) > tolerance).any()
        # Unlike `min` and `max`, these functions skip NaN.
        self._min_score = np.fmin.reduce(scores, None, initial=self._min_score)
        self._max_score = np.fmax.reduce(scores, None, initial=self._max_score)
        has_logits = self._min_score < 0 or (self._min_score == 0 and self._max_score > 1)
        return self._is_normalized or bool(has_logits and self._has_shared_threshold)


class EventDetector:
    """The state of a trigger on one recording. Output indices count from the start of the recording.

    Args:
        trigger: The trigger's settings.
        skip_count: The number of initial outputs to discard, such as a stream's warm-up.
    """

    def __init__(self, trigger: Trigger, skip_count: int = 0) -> None:
        self._trigger = trigger
        self._has_shared_threshold = trigger.has_shared_threshold
        self._skip_count = skip_count
        self._output_count = 0
        self._class_count = 0
        # The first output index at which an event may fire.
        self._pause_end = 0
        self._active_classes: set[int] = set()
        # The last `average - 1` score rows, times `trigger.sign`. None before the first call.
        self._history: np.ndarray | None = None
        self._background_inference = _BackgroundInference(trigger) if trigger.ignore is None else None

    def __call__(self, scores: Any) -> list[Event]:
        """Return the events in the next block of `scores`, which has shape `(outputs, classes)`."""
        scores = np.asarray(convert_tensors(scores), "float32")
        if scores.ndim != 2 or (self._history is not None and scores.shape[1] != self._class_count):
            raise ValueError(
                "`scores` must have shape (outputs, classes), with the same number of classes in every call. "
                f"Received: {scores.shape}. For a stream's output, pass one series: `scores[0]`. For a "
                "single class, add an axis: `scores[:, None]`."
            )
        if self._history is None:
            self._thresholds = self._trigger.get_signed_thresholds(scores.shape[1])
            self._class_count = scores.shape[1]
            self._history = np.empty((0, self._class_count), "float32")
        has_background = self._background_inference and self._background_inference.update(scores)
        average = self._trigger.average
        rows = scores[max(self._skip_count - self._output_count, 0) :]
        # Negation is exact, so "below" is "above" on the negated scores.
        rows = np.concatenate([self._history, rows if self._trigger.sign > 0 else -rows])
        self._output_count += len(scores)
        self._history = rows[max(len(rows) - average + 1, 0) :].copy()
        if len(rows) < average:
            return []
        means = compute_moving_mean(rows, average)
        if has_background:
            means[:, 0] = -np.inf
        return self._detect_events(means, self._output_count - len(means))

    def is_active(self, class_index: int | None = None) -> bool:
        """Return whether a class has fired, and its mean score has not passed the release threshold since.

        Args:
            class_index: The class to check. None means any class.

        Raises:
            ValueError: If `class_index` is out of range.
        """
        if class_index is None:
            return bool(self._active_classes)
        max_index = self._class_count - 1 if self._class_count else 2**15
        return _validate_int("`class_index`", class_index, 0, max_index) in self._active_classes

    def _detect_events(self, means: np.ndarray, first_index: int) -> list[Event]:
        """Return the events in the signed `means`, whose first row belongs to output `first_index`."""
        if not self._active_classes and not (means >= self._thresholds[0]).any():
            return []
        pause = self._trigger.pause
        crossings = ThresholdCrossings(
            means, self._thresholds, self._has_shared_threshold, self._active_classes
        )
        events = crossings.select_events(
            lambda row: row + pause + 1, self._active_classes, self._pause_end - first_index
        )
        if events:
            self._pause_end = first_index + events[-1][0] + pause + 1
        return [(first_index + row, class_index) for row, class_index in events]


class ThresholdCrossings:
    """The rows of a block of mean scores at which each class can fire, and at which it remains active.

    They do not depend on the trigger's `pause`, so `tune_trigger` shares them between candidates.

    Args:
        means: The mean scores times `Trigger.sign`, with shape `(rows, classes)`.
        thresholds: The result of `Trigger.get_signed_thresholds`.
        has_shared_threshold: Whether the classes compete.
        active_classes: The classes that are active before the first row.
    """

    def __init__(
        self,
        means: np.ndarray,
        thresholds: tuple[np.ndarray, np.ndarray],
        has_shared_threshold: bool,
        active_classes: Iterable[int] = (),
    ) -> None:
        # NumPy is several times faster along the long axis if that is contiguous.
        self._means = means = np.asfortranarray(means)
        can_fire = means >= thresholds[0]
        classes = {*active_classes, *can_fire.any(0).nonzero()[0].tolist()}
        if has_shared_threshold and len(classes) > 1:
            [rows] = np.nonzero(can_fire.sum(1, "uint32") > 1)
            top_classes = np.where(can_fire[rows], means[rows], -np.inf).argmax(1)
            can_fire[rows] = top_classes[:, None] == np.arange(means.shape[1])
        # With one byte per row, `bytes.find` scans to the next row that fires or releases. `select_events`
        # then costs time per event, not per row.
        self._firing_rows = {k: can_fire[:, k].tobytes() for k in classes}
        self._held_rows = {k: (means[:, k] >= thresholds[1][k]).tobytes() for k in classes}

    def select_events(
        self, get_pause_end: Callable[[int], int], active_classes: set[int], pause_end: int = 0
    ) -> list[Event]:
        """Return the `(row, class index)` of each event, in ascending order.

        Args:
            get_pause_end: Returns the first row that may fire after an event at the given row.
            active_classes: The classes that are active before the first row. It is updated in place.
            pause_end: The first row that may fire.
        """
        # The next candidate event of each class, as (row, -mean, class), so that the highest mean wins a row.
        queue: list[tuple[int, float, int]] = []

        def schedule_class(class_index: int, start_row: int) -> None:
            if class_index in active_classes:
                start_row = self._held_rows[class_index].find(False, start_row)
                if start_row < 0:
                    return
                active_classes.remove(class_index)
            row = self._firing_rows[class_index].find(True, max(start_row, pause_end))
            if row >= 0:
                heapq.heappush(queue, (row, -self._means.item(row, class_index), class_index))

        for class_index in self._firing_rows:
            schedule_class(class_index, 0)
        events = []
        while queue:
            row, _, class_index = heapq.heappop(queue)
            if row >= pause_end:
                events.append((row, class_index))
                active_classes.add(class_index)
                pause_end = get_pause_end(row)
            schedule_class(class_index, row)
        return events


def compute_moving_mean(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return the mean of every `row_count` consecutive `rows`.

    The sum is accumulated in float32 from the oldest row to the newest. Every host must use this order for
    their events to be identical.
    """
    if len(rows) == row_count:
        return np.add.accumulate(rows)[-1:] / np.float32(row_count)
    total = rows[: len(rows) - row_count + 1].copy("K")
    for offset in range(1, row_count):
        total += rows[offset : offset + len(total)]
    return total / np.float32(row_count)


def read_metadata(content: bytes) -> dict[str, Any]:
    """Read the metadata that `export_tflite` stored in a TFLite model.

    Args:
        content: The serialized TFLite model.

    Returns:
        The parsed JSON object; see docs/file-format.md.

    Raises:
        ValueError: If the metadata is missing, or its format version is newer than `FORMAT_VERSION`.
    """
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == METADATA_NAME.encode():
            metadata = json.loads(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes())
            if metadata["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"the model has format version {metadata['format']}, and this release supports versions "
                    f"up to {FORMAT_VERSION}. Upgrade keras-tcn-layers."
                )
            return metadata
    raise ValueError(
        f"the model has no '{METADATA_NAME}' metadata, so it was not written by export_tflite. Export the "
        "model again, or use LiteRT directly."
    )


class TFLiteModel(Runner):
    """Runs an exported TFLite model, and manages its state and quantization.

    A window model is called like the Keras model, with any batch size. A streaming model is called like
    `Stream`: it maps `(batch, n, features)` to `(batch, outputs, ...)` for any `n`. Samples that do not
    fill a chunk are buffered until the next call. Non-streamed inputs follow the rules of `Stream`.

    Args:
        path: The path of the `.tflite` file, or its content.
        num_threads: The number of CPU threads.

    Attributes:
        content: The serialized TFLite model.
        metadata: The model's metadata; see docs/file-format.md.
        warmup: The number of stream outputs that precede the first full window.
        clipped: The number of values since the last reset that were outside the calibrated range when an
            integer model quantized them: at an input, or after ops that run in float.
        trigger: The `Trigger` that was exported with the model, or None.
        events: The trigger's events since the last reset, as `(output index, class index)`. No event fires
            during the warm-up. Remove events from the list as you handle them.

    Raises:
        ValueError: If the model is corrupt, was not written by `export_tflite`, or has a newer format.
    """

    def __init__(self, path: str | os.PathLike[str] | bytes, num_threads: int = 1) -> None:
        self.content = content = path if isinstance(path, bytes) else Path(path).read_bytes()
        try:
            self._create_interpreter(content, num_threads)
            self.metadata = metadata = read_metadata(content)
        except ValueError as error:
            name = "this TFLite model" if isinstance(path, bytes) else f"'{path}'"
            raise ValueError(f"Cannot run {name}: {error}") from None
        self.warmup: int = metadata["warmup"]
        is_integer = metadata.get("integer", False)
        batch_size = metadata["batch_size"]
        chunk = metadata["chunk"]
        inputs = [_create_port(entry, is_integer) for entry in metadata["inputs"]]
        outputs = [_create_port(entry, is_integer) for entry in metadata["outputs"]]

        self._frame_buffer = None
        if "front_end" in metadata:  # The graph's input is log-mel frames, which this host computes.
            is_stream = chunk is not None
            front_end = LogMelSpec(**metadata["front_end"])
            self._frame_buffer = FrameBuffer(front_end, metadata["window"], is_stream, batch_size)
            shape = (1,) if is_stream else (metadata["window"], 1)
            inputs = [Port(inputs[0].name, shape, np.dtype("float32"), is_stream, requires_finite=is_integer)]
        if metadata.get("sound"):
            inputs[0] = replace(inputs[0], is_audio=True)
        windows_per_chunk = chunk // metadata["every"] if chunk else 1
        super().__init__(inputs, outputs, metadata["returns"], batch_size, chunk, windows_per_chunk)

        self.trigger = Trigger(**metadata["trigger"]) if "trigger" in metadata else None
        self._reset_events()
        self.clipped = 0
        self._call_count = 0
        self._bind_tensors()

    def reset(self) -> None:
        """Reset the stream's state, `clipped`, `events` and any active alarm."""
        super().reset()
        self.clipped = 0
        self._call_count = 0
        for _, _, rings in self._state_groups:
            rings.reset()
        if self._frame_buffer:
            self._frame_buffer.reset()
        if self.metadata["kind"] == "internal":
            self._reset_variables()
        self._reset_events()

    def is_active(self, class_index: int | None = None) -> bool:
        """Return whether an alarm is active after the last output; see `EventDetector.is_active`.

        Args:
            class_index: The class to check. None means any class.

        Raises:
            ValueError: If the model has no trigger, or `class_index` is out of range.
        """
        if self._event_detector is None:
            raise ValueError("The model has no trigger. Export it with `trigger=Trigger(...)`.")
        return self._event_detector.is_active(class_index)

    def _bind_tensors(self) -> None:
        """Map the metadata's inputs, outputs, monitors and state to the interpreter's tensor indices."""
        metadata = self.metadata
        graph_inputs, graph_outputs = self._get_tensor_indices()
        self._input_indices = [graph_inputs[entry["index"]] for entry in metadata["inputs"]]
        self._output_indices = [graph_outputs[entry["index"]] for entry in metadata["outputs"]]
        # The tensors of these outputs omit leading axes of size 1.
        self._output_shapes = [(i, y["shape"]) for i, y in enumerate(metadata["outputs"]) if "rank" in y]
        self._monitors = [(graph_outputs[entry["output"]], entry) for entry in metadata.get("monitors", [])]
        self._input_encoders = [
            (i, _InputEncoder(entry))
            for i, entry in enumerate(metadata["inputs"])
            if "scale" in entry or "low" in entry
        ]
        self._output_transforms = [
            (i, _AffineTransform(entry)) for i, entry in enumerate(metadata["outputs"]) if "scale" in entry
        ]
        banks_by_row_type: dict[tuple[str, int], list[Mapping[str, Any]]] = {}
        for bank in metadata["state"]:
            banks_by_row_type.setdefault((bank["dtype"], bank["width"]), []).append(bank)
        self._state_groups = [
            (
                [graph_inputs[bank["input"]] for bank in banks],
                [graph_outputs[bank["output"]] for bank in banks],
                RingBuffers(banks, self.batch_size),
            )
            for banks in banks_by_row_type.values()
        ]

    def _reset_events(self) -> None:
        self.events: list[Event] = []
        self._event_detector = EventDetector(self.trigger, self.warmup) if self.trigger else None

    def _create_interpreter(self, content: bytes, num_threads: int) -> None:
        """Create the interpreter and bind its methods. Subclasses override this to use another runtime."""
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter = Interpreter(model_content=content, num_threads=num_threads)
        self._interpreter.allocate_tensors()
        self._set_tensor = self._interpreter.set_tensor
        self._get_tensor = self._interpreter.get_tensor
        self._invoke_graph = self._interpreter.invoke

    def _get_tensor_indices(self) -> tuple[Sequence[int], Sequence[int]]:
        """Return the interpreter's index of each graph input and of each graph output."""
        return (
            [int(details["index"]) for details in self._interpreter.get_input_details()],
            [int(details["index"]) for details in self._interpreter.get_output_details()],
        )

    def _reset_variables(self) -> None:
        """Reset the state variables of a model exported with `state="internal"`."""
        self._interpreter.get_signature_runner("reset")(unused=np.zeros(1, "float32"))

    def _choose_chunk_count(self, available_count: int) -> int:
        return min(available_count, _MAX_CHUNKS_PER_BLOCK)

    def _run_windows(self, arrays: Arrays) -> Arrays:
        initial_count = self.clipped
        outputs = super()._run_windows(arrays)
        total_count = self.clipped
        copy_count = -len(arrays[0]) % self.batch_size
        if copy_count and total_count > initial_count:
            # The last batch was padded with copies of the last window. Subtract their clipped values.
            super()._run_windows([x[-1:] for x in arrays])
            self.clipped = total_count - (self.clipped - total_count) // self.batch_size * copy_count
        return outputs

    def _run_block(self, arrays: Arrays) -> Arrays:
        """Invoke the graph once per chunk of `arrays`. Pre- and postprocessing run once per block."""
        chunk_count = arrays[self._series_index].shape[1] // self._chunk if self._chunk else 1
        arrays = [self._frame_buffer(arrays[0])] if self._frame_buffer else list(arrays)
        for i, encoder in self._input_encoders:
            arrays[i], clipped_count = encoder.encode(arrays[i])
            self.clipped += clipped_count if self.inputs[i].streamed else clipped_count * chunk_count
        if chunk_count == 1:
            outputs = self._run_graph(arrays)
        else:
            chunks_by_input = (
                np.split(x, chunk_count, 1) if port.streamed else [x] * chunk_count
                for x, port in zip(arrays, self.inputs, strict=True)
            )
            chunk_outputs = list(map(self._run_graph, zip(*chunks_by_input, strict=True)))
            outputs = self._concatenate_blocks(chunk_outputs, (self.batch_size,))
        for i, transform in self._output_transforms:
            outputs[i] = transform(outputs[i])
        if self._event_detector:
            scores = outputs[0][0]
            self.events += self._event_detector(scores[:, None] if scores.ndim == 1 else scores)
        return outputs

    def _run_graph(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """Invoke the graph once on encoded `arrays`, update the ring buffers, and return its raw outputs."""
        # This is the hot path: local names and `map` minimize the Python overhead per call.
        set_tensor = self._set_tensor
        get_tensor = self._get_tensor
        for _ in map(set_tensor, self._input_indices, arrays):
            pass
        for indices, _, rings in self._state_groups:
            rings.read_taps()
            for _ in map(set_tensor, indices, rings.taps):
                pass
        self._invoke_graph()
        for _, indices, rings in self._state_groups:
            rings.append_rows(list(map(get_tensor, indices)))
        if self._monitors:
            self._count_clipped_in_graph()
        outputs = list(map(get_tensor, self._output_indices))
        for i, shape in self._output_shapes:
            outputs[i] = outputs[i].reshape(shape)
        return outputs

    def _count_clipped_in_graph(self) -> None:
        """Add the monitored tensors' out-of-range values to `clipped`, once their warm-up has ended."""
        for index, monitor in self._monitors:
            if self._call_count >= monitor["warmup_calls"]:
                values = self._get_tensor(index)
                in_range = (values >= monitor["low"]) & (values <= monitor["high"])
                self.clipped += values.size - int(np.count_nonzero(in_range))
        self._call_count += 1


def _create_port(entry: Mapping[str, Any], is_integer_model: bool) -> Port:
    """Return the `Port` for the metadata `entry` of an input or output."""
    dtype = "float32" if "scale" in entry else entry["dtype"]
    return Port(
        name=entry["name"],
        shape=tuple(entry["shape"][2 if entry["streamed"] else 1 :]),
        dtype=np.dtype(dtype),
        streamed=entry["streamed"],
        id_range=(0, entry["vocabulary"]) if "vocabulary" in entry else None,
        requires_finite=dtype == "float32" and (is_integer_model or entry["dtype"] != dtype),
    )


class _AffineTransform:
    """Computes `x * scale + offset` with the parameters in the metadata `entry` of an input or output."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._scale = np.float32(entry["scale"])
        self._offset = np.float32(entry["offset"])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x * self._scale
        x += self._offset
        return x


class _InputEncoder:
    """Scales and quantizes an input, and counts the values that this host or the graph clips."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._transform = _AffineTransform(entry) if "scale" in entry else None
        self._dtype = np.dtype(entry["dtype"])
        self._is_quantized = self._dtype.kind != "f"
        self._mask_value = entry.get("padding")
        if self._is_quantized:
            limits = np.iinfo(self._dtype).min, np.iinfo(self._dtype).max
        else:
            limits = entry.get("low", -math.inf), entry.get("high", math.inf)
        self._min_value, self._max_value = map(np.float32, limits)

    def encode(self, x: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the input tensor's value for `x`, and the number of clipped values."""
        scaled = x if self._transform is None else self._transform(x)
        if self._is_quantized:
            x = np.rint(scaled)
        clamped = np.minimum(np.maximum(x, self._min_value), self._max_value)
        clipped_count = 0
        if clamped.tobytes() != x.tobytes():  # Comparing bytes is the fastest test for no clipping.
            is_clipped = clamped != x
            if self._mask_value is not None:  # A step is masked if all its features equal the mask value.
                is_clipped &= (x != self._mask_value).any(-1 if x.ndim > 2 else (), keepdims=True)
            clipped_count = int(np.count_nonzero(is_clipped))
        return clamped.astype(self._dtype) if self._is_quantized else scaled, clipped_count
