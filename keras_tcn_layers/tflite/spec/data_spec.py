"""Input shapes and windowing of a TFLite model."""

import math
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.graph.affine import Affine
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.types import InputKind

# An audio frame costs about as much as this many steps of other data.
_STEP_COST_PER_FRAME = 8
_MAX_BUFFERED_STEPS = 2**25
_MIN_WINDOWS = 500
# A comparison keeps several float64 copies of its outputs in memory.
_MAX_COMPARED_VALUES = 2**22
_MIN_COMPARED_OUTPUTS = 128


@dataclass(frozen=True)
class FutureSource:
    """The features `columns` of input `input_index`, whose steps after each window form another input."""

    input_index: int
    columns: tuple[int, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class InputSpec:
    """An input of the model.

    Attributes:
        shape: The shape without the batch and time axes.
        has_time_axis: Whether it has the window's time axis.
        dtype: The input dtype of the float TFLite model.
        is_integer: Whether the model expects integer values.
        vocabulary_size: The number of token ids, if the input contains token ids.
        embedding_size: `vocabulary_size` if the ids are looked up directly, so out-of-range ids are errors.
        padding: The value that marks a step as padding.
        kind: Whether its values are audio samples.
        scaling: The model's initial affine transform of this input.
        future_source: For future covariates, where a recording contains their values.
    """

    name: str
    shape: tuple[int, ...]
    has_time_axis: bool
    dtype: np.dtype
    is_integer: bool
    vocabulary_size: int | None
    embedding_size: int | None
    padding: float | None
    scaling: Affine
    kind: InputKind = InputKind.FEATURES
    future_source: FutureSource | None = None

    @property
    def width(self) -> int:
        """The number of values in a sample."""
        return math.prod(self.shape)

    def is_per_window(self, x: np.ndarray) -> bool:
        """Return whether `x` contains a value for each window of a stream: `(series, windows, *shape)`."""
        return not self.has_time_axis and x.ndim == len(self.shape) + 2


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """The inputs of a TFLite model, and their division into windows and chunks.

    Attributes:
        has_dict_inputs: Whether the model accepts its inputs as a dict, which Keras sorts by key.
        window: The window length; None for an unbounded stream or a model with no time axis.
        chunk: The number of samples per call of a stream; None for a window model.
        every: The stride between the windows of a stream, in samples.
        warmup: The number of a stream's windows before the first full one.
        receptive_field: The model's receptive field, or 1.
        frame_step: The samples between frames if the model has a `LogMel` audio input; else 1.
        output_size: The number of values that the model returns for one window.
    """

    inputs: tuple[InputSpec, ...]
    has_dict_inputs: bool
    batch_size: int
    window: int | None
    chunk: int | None
    every: int
    warmup: int
    receptive_field: int
    frame_step: int
    sample_rate: float | None
    output_size: int = 1

    def estimate_cost(self, steps: int) -> int:
        """Return the relative cost of `steps` time steps. An audio sample costs less than a frame."""
        return max(steps // max(self.frame_step // _STEP_COST_PER_FRAME, 1), 1)

    @property
    def max_window_count(self) -> int:
        """The maximum number of separate windows in memory."""
        return max(_MAX_BUFFERED_STEPS // (self.window or 1), _MIN_WINDOWS)

    @property
    def max_compared_outputs(self) -> int:
        """The number of windows whose outputs may be compared at once."""
        return max(_MAX_COMPARED_VALUES // self.output_size, _MIN_COMPARED_OUTPUTS)

    @property
    def has_audio(self) -> bool:
        """Whether any input is audio."""
        return any(spec.kind is InputKind.AUDIO for spec in self.inputs)

    @property
    def is_unbounded(self) -> bool:
        """Whether the model streams without a fixed window."""
        return self.chunk is not None and self.window is None

    @property
    def steady_state_steps(self) -> int:
        """The step count to reach steady state: one window, or several receptive fields."""
        if self.window:
            return self.window
        return max(3 * self.receptive_field + 32, 96) + self.warmup * self.every + 4 * (self.chunk or 0)

    @property
    def table_inputs(self) -> list[InputSpec]:
        """The inputs that are read from a table: those with a time axis or, if none has one, all."""
        return [x for x in self.inputs if x.has_time_axis] or list(self.inputs)

    def make_zero_inputs(self) -> Arrays:
        """Return zero-filled inputs for one call."""
        steps = self.chunk or self.window or 0
        return [
            np.zeros((self.batch_size, *[steps] * x.has_time_axis, *x.shape), x.dtype) for x in self.inputs
        ]

    def count_steps(self, arrays: Arrays) -> int:
        """Return the length of the time axis of `arrays`, or 1 if no input has one."""
        return next(
            (x.shape[1] for x, port in zip(arrays, self.inputs, strict=True) if port.has_time_axis), 1
        )

    def slice_steps(self, arrays: Arrays, steps: slice | np.ndarray) -> Arrays:
        """Return `arrays` with each time axis indexed by `steps`, and per-window values to match."""
        sliced = []
        for x, spec in zip(arrays, self.inputs, strict=True):
            if spec.is_per_window(x):
                last_steps = np.arange(self.count_steps(arrays))[steps][:: -self.every][::-1]
                x = x[:, last_steps // self.every]
            sliced.append(x[:, steps] if spec.has_time_axis else x)
        return sliced

    def select_last_window(self, arrays: Arrays) -> Arrays:
        """Return `arrays` with each per-window input reduced to its last value, as one model call needs."""
        return [x[:, -1] if spec.is_per_window(x) else x for x, spec in zip(arrays, self.inputs, strict=True)]
