"""Containers for a model's input data: recordings of any length, segments of them, and batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.spec.data_spec import DataSpec

_MAX_SAMPLED_ROWS = 100_000
_MAX_LISTED_RECORDINGS = 5


@dataclass(frozen=True)
class RecordingSource:
    """The table that a recording was read from.

    Attributes:
        name: The description of the table in messages.
        lines: The line number of each step, if the table is a text file.
    """

    name: str
    lines: np.ndarray | None = None


@dataclass(frozen=True)
class SourceMap:
    """The location of split or resampled recordings in the user's data, to which any labels refer.

    Attributes:
        source_lengths: The number of rows in each of the user's recordings.
        step_sizes: For each of the user's recordings, its rows per step. It is 1 unless audio was resampled.
        indices: For each resulting recording, the index of the user's recording.
        first_steps: For each resulting recording, the number of steps that precede it there.
    """

    source_lengths: np.ndarray
    step_sizes: np.ndarray
    indices: np.ndarray
    first_steps: np.ndarray

    @classmethod
    def from_lengths(cls, source_lengths: np.ndarray, lengths: np.ndarray) -> SourceMap:
        """Return the map of whole recordings that were resampled from `source_lengths` to `lengths`."""
        return cls(source_lengths, source_lengths / lengths, np.arange(len(lengths)), np.zeros_like(lengths))

    def get_source_rows(self, index: int, steps: np.ndarray) -> np.ndarray:
        """Return the rows in the user's recording `indices[index]` of the `steps` of recording `index`."""
        return ((self.first_steps[index] + steps) * self.step_sizes[self.indices[index]]).astype(int)


@dataclass(frozen=True)
class Recordings:
    """A set of independent time series. A single window also counts as a recording.

    Attributes:
        data_spec: The inputs and window of the model.
        arrays: For each input, the steps of all recordings concatenated on the first axis. An input without
            a time axis has one row per recording.
        lengths: The number of steps in each recording.
        columns: The feature names of `data_spec.table_inputs`, if known.
        sources: The source of each recording, if they were read from tables.
        prefix_lengths: The number of padding steps at the start of each recording, if any was padded.
        derived_indices: The inputs that `gather_future` reads from another input. Their `arrays` contain only
            a sample of their values, for statistics.
        source_map: Their location in the user's data, if any was split or resampled.
    """

    data_spec: DataSpec
    arrays: Arrays
    lengths: np.ndarray
    columns: Sequence[str] | None = None
    sources: Sequence[RecordingSource] | None = None
    prefix_lengths: np.ndarray | None = None
    derived_indices: tuple[int, ...] = ()
    source_map: SourceMap | None = None

    @classmethod
    def from_batches(cls, data_spec: DataSpec, batches: Sequence[Arrays]) -> Recordings:
        """Concatenate batches of recordings.

        Args:
            data_spec: The inputs and window of the model.
            batches: Each has one array per input, of shape `(recordings, steps, ...)`, or
                `(recordings, ...)` without a time axis. `steps` may differ between batches.

        Returns:
            The recordings of all batches, in order.
        """
        lengths = np.concatenate([np.full(len(batch[0]), data_spec.count_steps(batch)) for batch in batches])
        arrays = []
        for spec, input_batches in zip(data_spec.inputs, zip(*batches, strict=True), strict=True):
            rows = [x.reshape(-1, *spec.shape) for x in input_batches]
            arrays.append(rows[0] if len(rows) == 1 else np.concatenate(rows))
        return cls(data_spec, arrays, lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index of each recording's first step in `arrays`."""
        return np.cumsum(self.lengths) - self.lengths

    def get_full_segments(self, reserved_steps: int = 0) -> Segments:
        """Return one segment per recording, omitting those that are shorter than a window.

        Args:
            reserved_steps: The number of steps to exclude at the end of each recording.

        Returns:
            Segments that start at step 0.
        """
        indices = np.flatnonzero(self.lengths - reserved_steps >= (self.data_spec.window or 1))
        return Segments(self, indices, np.zeros_like(indices), self.lengths[indices] - reserved_steps)

    def merge_sliding_windows(self) -> Recordings:
        """Merge consecutive windows that slide by one step into the recordings that they came from.

        For example, the windows `[1, 2, 3]`, `[2, 3, 4]` and `[7, 8, 9]` become the recordings
        `[1, 2, 3, 4]` and `[7, 8, 9]`.

        Returns:
            The merged recordings, or `self` unless every recording is one window and every input has a
            time axis.
        """
        window = self.data_spec.window or 1
        inputs = self.data_spec.inputs
        if window == 1 or not all(spec.has_time_axis for spec in inputs) or (self.lengths != window).any():
            return self
        window_count = len(self.lengths)
        windows = [self.get_rows(index).reshape(window_count, window, -1) for index in range(len(inputs))]
        is_continuation = np.all([(x[1:, :-1] == x[:-1, 1:]).all((1, 2)) for x in windows], 0)
        is_first_window = np.concatenate([[True], ~is_continuation])
        is_new_step = is_first_window[:, None] | (np.arange(window) == window - 1)
        lengths = np.diff(np.append(np.flatnonzero(is_first_window), window_count)) + window - 1
        arrays = [x[is_new_step.ravel()] for x in self.arrays]
        return Recordings(self.data_spec, arrays, lengths, self.columns)

    def get_rows(self, input_index: int) -> np.ndarray:
        """Return the values of input `input_index`, with shape `(rows, channels)`."""
        values = self.arrays[input_index]
        return values.reshape(len(values), -1)

    def gather_future(self, input_index: int, recording_indices: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the future covariates of some windows. Past its end, a recording's last step is repeated.

        Args:
            input_index: An input that has a `future_source`.
            recording_indices: The recording of each window. It must broadcast to the shape of `ends`.
            ends: The exclusive end of each window within its recording.

        Returns:
            An array of shape `(*ends.shape, horizon, covariates)`.
        """
        spec = self.data_spec.inputs[input_index]
        assert spec.future_source
        recording_indices = recording_indices[..., None]
        steps = np.minimum(ends[..., None] + np.arange(spec.shape[0]), self.lengths[recording_indices] - 1)
        rows = self.offsets[recording_indices] + steps
        series = self.arrays[spec.future_source.input_index]
        return np.asarray(series[rows[..., None], np.array(spec.future_source.columns)], spec.dtype)

    def sample_rows(
        self, input_index: int, include_padding: bool = False, max_count: int = _MAX_SAMPLED_ROWS
    ) -> np.ndarray:
        """Return a reproducible random sample of an input's rows.

        Args:
            input_index: The input to sample.
            include_padding: Whether to keep masked rows. They are always kept if all rows are masked.
            max_count: The maximum number of rows.

        Returns:
            A float64 array of shape `(rows, channels)`.
        """
        rows = self.get_rows(input_index)
        indices = np.random.default_rng(0).choice(len(rows), min(len(rows), max_count), replace=False)
        sample = rows[indices].astype("float64")
        padding = self.data_spec.inputs[input_index].padding
        if padding is None or include_padding:
            return sample
        unmasked_rows = sample[(sample != padding).any(1)]
        return unmasked_rows if len(unmasked_rows) else sample

    def locate_row(self, input_index: int, row: int) -> tuple[int, int]:
        """Return the recording index and the step of `row` of input `input_index`.

        For example, with `lengths` of `[5, 3]`, row 6 is `(1, 1)`.
        """
        if not self.data_spec.inputs[input_index].has_time_axis:
            return row, 0
        recording_index = int(np.searchsorted(self.offsets, row, "right")) - 1
        return recording_index, row - int(self.offsets[recording_index])

    def describe_recordings(self, indices: np.ndarray) -> str:
        """Return the names and lengths of the first few recordings of `indices`, for a message."""
        descriptions = []
        for index in indices[:_MAX_LISTED_RECORDINGS]:
            name = self.sources[index].name if self.sources else f"recording {index}"
            descriptions.append(f"{name} ({self.lengths[index]:,} steps)")
        omitted_count = len(indices) - len(descriptions)
        return ", ".join(descriptions) + (f" and {omitted_count:,} more" if omitted_count else "")

    def describe_channel(self, input_index: int, channel: int) -> str:
        """Return the column name of `channel` of input `input_index`, or else its index, for a message."""
        inputs = self.data_spec.inputs
        table_inputs = self.data_spec.table_inputs
        if self.columns and inputs[input_index] in table_inputs:
            column_offset = sum(spec.width for spec in inputs[:input_index] if spec in table_inputs)
            return f"column {self.columns[column_offset + channel]!r}"
        return f"channel {channel} of input '{inputs[input_index].name}'"

    def describe_location(self, input_index: int, row: int, channel: int) -> str:
        """Return the location of a value in the user's original, unpadded data.

        Args:
            input_index: The input that contains the value.
            row: The value's row in `get_rows(input_index)`.
            channel: The value's channel.

        Returns:
            Text such as "line 12 of 'log.csv', column 'ax'".
        """
        recording_index, step = self.locate_row(input_index, row)
        length = self.lengths[recording_index]
        if self.prefix_lengths is not None:
            prefix_length = self.prefix_lengths[recording_index]
            step = int(mirror_indices(step - prefix_length, length - prefix_length))
        if not self.data_spec.inputs[input_index].has_time_axis:
            location = f"row {recording_index}"
        elif self.sources:
            source = self.sources[recording_index]
            location = f"row {step}" if source.lines is None else f"line {source.lines[step]}"
            location += f" of {source.name}"
        elif len(self.lengths) > 1:
            unit = "window" if length == self.data_spec.window else "recording"
            location = f"{unit} {recording_index}, row {step}"
        else:
            location = f"row {step}"
        return f"{location}, {self.describe_channel(input_index, channel)}"


@dataclass(frozen=True)
class Segments:
    """Ranges of consecutive steps, each within one recording.

    Indexing with an array selects segments, and `+` concatenates two sets of segments.

    Attributes:
        recordings: The data that the segments refer to.
        recording_indices: The recording of each segment.
        starts: The first step of each segment within its recording.
        lengths: The number of steps in each segment.
    """

    recordings: Recordings
    recording_indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.recording_indices)

    def __getitem__(self, indices: np.ndarray) -> Segments:
        return Segments(
            self.recordings, self.recording_indices[indices], self.starts[indices], self.lengths[indices]
        )

    def __add__(self, other: Segments) -> Segments:
        return Segments(
            self.recordings,
            np.concatenate([self.recording_indices, other.recording_indices]),
            np.concatenate([self.starts, other.starts]),
            np.concatenate([self.lengths, other.lengths]),
        )

    def count_windows(self, length: int, stride: int = 1) -> int:
        """Return the number of windows of `length` steps at `stride`. A shorter segment counts as one."""
        return int((np.maximum(self.lengths - length, 0) // stride + 1).sum())

    def sample_windows(self, length: int, max_count: int) -> Segments:
        """Return evenly spaced windows from the segments.

        Every segment contributes at least one window, unless there are more than `max_count` segments.
        For example, three windows of 4 steps from a segment of 10 steps start at steps 0, 3 and 6.

        Args:
            length: The number of steps in a window. A shorter segment counts as one window.
            max_count: The maximum number of windows.

        Returns:
            One segment per window.
        """
        # Windows are numbered consecutively across the segments.
        window_counts = np.maximum(self.lengths - length + 1, 1)
        window_ends = np.cumsum(window_counts)
        total_count = int(window_counts.sum())
        window_indices = sample_indices(total_count, max_count)
        segment_indices = np.searchsorted(window_ends, window_indices, "right")
        if len(np.unique(segment_indices)) < len(self) <= max_count:
            window_indices = np.union1d(window_ends - 1, sample_indices(total_count, max_count - len(self)))
            segment_indices = np.searchsorted(window_ends, window_indices, "right")
        parents = self[segment_indices]
        starts = parents.starts + window_indices - (window_ends - window_counts)[segment_indices]
        return replace(parents, starts=starts, lengths=np.minimum(parents.lengths, length))

    def split_evenly(self, min_length: int, overlap: int = 0) -> Segments:
        """Split each segment into parts of nearly equal length.

        For example, with `min_length=4` and `overlap=2`, steps 0 to 9 become steps 0 to 5 and 4 to 9.

        Args:
            min_length: The minimum number of steps in a part, excluding `overlap`. A segment that is too
                short for two parts is unchanged.
            overlap: The number of steps that consecutive parts share.

        Returns:
            One segment per part.
        """
        new_step_counts = self.lengths - overlap
        part_counts = np.maximum(new_step_counts // min_length, 1)
        segment_indices = np.repeat(np.arange(len(self)), part_counts)
        part_offsets = np.cumsum(part_counts) - part_counts
        part_indices = np.arange(len(segment_indices)) - part_offsets[segment_indices]
        starts = part_indices * new_step_counts[segment_indices] // part_counts[segment_indices]
        stops = (part_indices + 1) * new_step_counts[segment_indices] // part_counts[segment_indices]
        parents = self[segment_indices]
        return replace(parents, starts=parents.starts + starts, lengths=stops - starts + overlap)

    def make_batches(self, min_steps: int = 0, prepend_warmup: bool = False) -> list[Batch]:
        """Gather the segments' values, padded at the start by reflection to a multiple of the chunk size.

        Args:
            min_steps: The minimum number of steps after padding.
            prepend_warmup: Whether to add `window - 1` steps to a segment that is shorter than two windows,
                so that all of its steps follow a stream's warm-up.

        Returns:
            One batch for each distinct segment length, in ascending order.
        """
        data_spec = self.recordings.data_spec
        window = data_spec.window or 1
        chunk = data_spec.chunk or 1
        batches = []
        for length in np.unique(self.lengths).tolist():
            warmup_steps = window - 1 if prepend_warmup and length < 2 * window else 0
            step_count = max(length + warmup_steps, min_steps)
            step_count += -step_count % chunk
            prefix_length = step_count - length
            segments = self[self.lengths == length]
            arrays = segments._gather_values(mirror_indices(np.arange(-prefix_length, length), length))
            batches.append(Batch(segments, arrays, prefix_length))
        return batches

    def _gather_values(self, steps: np.ndarray) -> Arrays:
        """Return each input's values at `steps`, which are relative to the start of each segment."""
        recordings = self.recordings
        rows = (recordings.offsets[self.recording_indices] + self.starts)[:, None] + steps
        data_spec = recordings.data_spec
        arrays = []
        for index, (x, spec) in enumerate(zip(recordings.arrays, data_spec.inputs, strict=True)):
            if index not in recordings.derived_indices:
                arrays.append(
                    np.asarray(x[rows if spec.has_time_axis else self.recording_indices], spec.dtype)
                )
            elif data_spec.chunk:
                ends = self.starts[:, None] + steps[data_spec.every - 1 :: data_spec.every] + 1
                arrays.append(recordings.gather_future(index, self.recording_indices[:, None], ends))
            else:
                arrays.append(
                    recordings.gather_future(index, self.recording_indices, self.starts + steps[-1] + 1)
                )
        return arrays


@dataclass(frozen=True)
class Batch:
    """The values of equally long segments, in the input format of the TFLite model.

    Attributes:
        segments: The segments in the batch.
        arrays: For each input, an array of shape `(segments, steps, ...)`, or `(segments, ...)` without a
            time axis. A stream's derived input has shape `(segments, windows, ...)`.
        prefix_length: The number of steps added at the start. They are a reflection of the segment, which
            avoids a discontinuity.
    """

    segments: Segments
    arrays: Arrays
    prefix_length: int

    @property
    def step_count(self) -> int:
        """The number of steps per segment, including the prefix."""
        return self.segments.recordings.data_spec.count_steps(self.arrays)

    def split_into_groups(self, group_size: int) -> list[Arrays]:
        """Return `arrays` in groups of `group_size` segments. The last group wraps around to the start."""
        return [
            [x.take(range(start, start + group_size), 0, mode="wrap") for x in self.arrays]
            for start in range(0, len(self.segments), group_size)
        ]


def sample_indices(length: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `length`.

    >>> sample_indices(10, 4).tolist()
    [0, 3, 6, 9]
    """
    return np.unique(np.linspace(0, length - 1, min(length, max_count), dtype=int))


def mirror_indices(steps: np.ndarray, length: int) -> np.ndarray:
    """Return `steps` reflected into the range from 0 to `length - 1`.

    >>> mirror_indices(np.arange(-5, 3), 3).tolist()
    [1, 0, 1, 2, 1, 0, 1, 2]
    """
    period = max(2 * (length - 1), 1)
    return np.minimum(steps % period, -steps % period)
