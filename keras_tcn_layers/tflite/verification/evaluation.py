"""Evaluation sets: the inputs on which a TFLite model is verified, with the Keras model's outputs."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np

from keras_tcn_layers.runtime import Arrays, Runner
from keras_tcn_layers.streaming.stream import Stream
from keras_tcn_layers.tflite.conversion.device import use_cpu
from keras_tcn_layers.tflite.datasets.segments import Batch, Segments, sample_indices
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.reference import Reference

# The maximum number of steps in one Keras call.
_MAX_BATCH_STEPS = 2**16
# For each compared output of a bounded stream, Keras computes a whole window. This is the total budget.
_STEP_BUDGET = 2**21
_MIN_SAMPLE_COUNT = 24
_MAX_SAMPLE_COUNT = 2000
# For each compared step of an unbounded stream, Keras is called once.
_MIN_END_COUNT = 4
_MAX_UNBOUNDED_STEPS = 20_000
_MAX_STREAM_BATCH_SIZE = 32
_MIN_STREAM_OUTPUTS = 64


@dataclass(frozen=True)
class _Part:
    """A batch of inputs, and the step counts (`ends`) after which its outputs are compared."""

    batch: Batch
    ends: np.ndarray


@dataclass(frozen=True)
class EvaluationSet:
    """Inputs and the Keras model's outputs. Samples are ordered by segment, and then by step.

    Attributes:
        signature: The inputs and outputs of the TFLite model.
        parts: The batches of inputs, and the steps at which each is compared.
        expected: For each output, an array of shape `(samples, ...)`.
    """

    signature: Signature
    parts: Sequence[_Part]
    expected: Arrays

    def run(self, runner: Runner) -> Arrays:
        """Run a TFLite model on the inputs. A stream is reset before each segment.

        Args:
            runner: The TFLite model.

        Returns:
            Its outputs, in the shapes and order of `expected`.
        """
        return concatenate_batches(self._run_part(runner, part) for part in self.parts)

    def find_flagged_samples(self, flag_steps: Callable[[Arrays], np.ndarray]) -> np.ndarray:
        """Find the samples whose window contains a flagged step.

        Args:
            flag_steps: A function from a batch of inputs to a boolean array of shape `(series, steps)`.

        Returns:
            A boolean array of shape `(samples,)`.
        """
        masks = []
        for part in self.parts:
            cumulative_counts = np.pad(flag_steps(part.batch.arrays).cumsum(1), [(0, 0), (1, 0)])
            starts = np.maximum(part.ends - (self.signature.window or self.signature.receptive_field), 0)
            masks.append((cumulative_counts[:, part.ends] > cumulative_counts[:, starts]).ravel())
        return np.concatenate(masks)

    def locate_samples(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's recording index, and the exclusive end of its window in that recording.

        For example, if a segment starts at step 100 and its batch has a prefix of 5 steps, an end of 21 in
        the batch is step 100 + 21 - 5 = 116 of the recording.
        """
        recording_indices, ends = [], []
        for part in self.parts:
            segments = part.batch.segments
            recording_indices.append(segments.recording_indices.repeat(len(part.ends)))
            ends.append((segments.starts[:, None] + part.ends - part.batch.prefix_length).ravel())
        return np.concatenate(recording_indices), np.concatenate(ends)

    def get_peak_segments(self) -> list[Segments]:
        """Return the windows with each output's largest and smallest value; none for an unbounded stream."""
        if self.signature.is_unbounded:
            return []
        rows = [y.reshape(len(y), -1) for y in self.expected]
        peaks = np.unique([index for y in rows for index in (y.max(1).argmax(), y.min(1).argmin())])
        window = self.signature.window or 1
        recording_indices, ends = (locations[peaks] for locations in self.locate_samples())
        recordings = self.parts[0].batch.segments.recordings
        return [Segments(recordings, recording_indices, ends - window, np.full(len(peaks), window))]

    def select_ends(self, outputs: Arrays, ends: np.ndarray) -> Arrays:
        """Select the outputs that a stream returns after given numbers of steps.

        Args:
            outputs: All outputs of the stream on a batch of series.
            ends: Multiples of `every`. With `every=4`, an end of 12 selects the output at index 2.

        Returns:
            For each output, an array of shape `(series, ends, ...)`.
        """
        selected = []
        for y, output in zip(outputs, self.signature.outputs, strict=True):
            by_window = (
                y.reshape(len(y), -1, self.signature.span, *y.shape[2:]) if output.has_time_axis else y
            )
            selected.append(by_window[:, ends // self.signature.every - 1])
        return selected

    def _run_part(self, runner: Runner, part: _Part) -> Arrays:
        """Return the samples of `runner` on `part`."""
        results = []
        for arrays in part.batch.split_into_groups(self.signature.batch_size):
            if self.signature.chunk:
                runner.reset()
                results.append(self.select_ends(runner.run(arrays), part.ends))
            else:
                results.append([y[:, None] for y in runner.run(arrays)])
        return [_flatten_samples(y[: len(part.batch.segments)]) for y in concatenate_batches(results)]


def concatenate_batches(batches: Iterable[Arrays]) -> Arrays:
    """Concatenate the corresponding arrays of `batches` along their first axis."""
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def build_evaluation_set(
    reference: Reference, segments: Segments, max_count: int = _MAX_SAMPLE_COUNT, has_prefix: bool = False
) -> EvaluationSet:
    """Run the Keras model on an even sample of the windows in `segments`.

    Args:
        reference: The Keras model.
        segments: The input data.
        max_count: The approximate maximum number of a stream's outputs to compare.
        has_prefix: Whether a bounded stream first runs on a prefix before each segment.

    Returns:
        The inputs and the expected outputs.
    """
    signature = reference.signature
    if signature.is_unbounded:
        return _predict_parts(reference, _make_unbounded_parts(reference, segments, max_count))
    window = signature.window or 1
    max_count = min(
        max_count,
        signature.max_compared_outputs,
        max(_STEP_BUDGET // signature.estimate_cost(window), _MIN_SAMPLE_COUNT),
    )
    stride = math.ceil(segments.count_windows(window) / signature.every / max_count)
    return _predict_parts(reference, _make_bounded_parts(signature, segments, stride, has_prefix))


def build_labelled_set(reference: Reference, segments: Segments) -> EvaluationSet:
    """Run the Keras model on every window in `segments`, for a task score.

    Args:
        reference: The Keras model of a window model or a bounded stream.
        segments: The input data.

    Returns:
        The inputs and the expected outputs.
    """
    parts = _make_bounded_parts(reference.signature, segments, stride=1, has_prefix=False)
    return _predict_parts(reference, parts)


def build_unbounded_set(
    model: keras.Model, reference: Reference, segments: Segments, max_count: int, only_last: bool
) -> EvaluationSet:
    """Compute an even sample of the outputs of an unbounded stream, for a task score.

    `reference` needs one Keras call per output, so these outputs come from `Stream`, in linear time.

    Args:
        model: The user's model.
        reference: The reference for `model`, which supplies the signature.
        segments: The input data.
        max_count: The approximate maximum number of outputs.
        only_last: Whether to keep only the last output of each segment.

    Returns:
        The inputs and the expected outputs.
    """
    signature = reference.signature
    every = signature.every
    chunk = signature.chunk or 1
    if not only_last:
        # Padding at the start would change the state, so an incomplete last chunk is removed instead.
        lengths = segments.lengths
        segments = replace(segments, lengths=np.where(lengths < chunk, lengths, lengths - lengths % chunk))
    fraction = min(1, max_count * every / segments.lengths.sum())
    parts = []
    for batch in segments.make_batches():
        first_end = batch.step_count if only_last else batch.prefix_length + (signature.warmup + 1) * every
        ends = np.arange(batch.step_count, min(first_end, batch.step_count) - 1, -every)[::-1]
        end_count = max(1, int(fraction * (batch.step_count // every)))
        # Sample backwards, so that the last output is always included.
        indices = len(ends) - 1 - sample_indices(len(ends), end_count)[::-1]
        parts.append(_Part(batch, ends[indices]))
    eval_set = EvaluationSet(signature, parts, [])
    batch_size = min(_MAX_STREAM_BATCH_SIZE, max(len(part.batch.segments) for part in parts))
    if reference.may_mix_batch_rows:
        batch_size = signature.batch_size
    delay = signature.delay if any(output.has_time_axis for output in signature.outputs) else None
    with use_cpu():
        stream = Stream(model, batch_size, every=every, delay=delay, span=signature.span, unbounded=True)
        expected = concatenate_batches(_run_stream(stream, batch_size, eval_set, part) for part in parts)
    return replace(
        eval_set, expected=[y.astype("float32") if "float" in y.dtype.name else y for y in expected]
    )


def _run_stream(stream: Stream, batch_size: int, eval_set: EvaluationSet, part: _Part) -> Arrays:
    """Return the samples of `part`. `Stream` compiles each input length, so pad to a power of two."""
    signature = eval_set.signature
    step_count = part.batch.step_count
    output_count = max(_MIN_STREAM_OUTPUTS, 1 << (step_count // signature.every - 1).bit_length())
    steps = np.minimum(np.arange(output_count * signature.every), step_count - 1)
    outputs = concatenate_batches(
        eval_set.select_ends(copy.deepcopy(stream).run(signature.slice_steps(arrays, steps)), part.ends)
        for arrays in part.batch.split_into_groups(batch_size)
    )
    return [_flatten_samples(y[: len(part.batch.segments)]) for y in outputs]


def _flatten_samples(y: np.ndarray) -> np.ndarray:
    """Reshape `y` from `(series, ends, ...)` to `(samples, ...)`."""
    return y.reshape(-1, *y.shape[2:])


def _make_bounded_parts(
    signature: Signature, segments: Segments, stride: int, has_prefix: bool
) -> list[_Part]:
    """Batch `segments`, and select every `stride`-th output of each, counting back from the last."""
    window = signature.window or 1
    parts = []
    for batch in segments.make_batches(prepend_warmup=has_prefix and signature.chunk is not None):
        first_end = batch.prefix_length + window
        parts.append(
            _Part(batch, np.arange(batch.step_count, first_end - 1, -stride * signature.every)[::-1])
        )
    return parts


def _make_unbounded_parts(reference: Reference, segments: Segments, max_count: int) -> list[_Part]:
    """Return one batch of series from `segments`, with about `max_count` outputs selected in total."""
    signature = reference.signature
    step_count = reference.series_length
    series_count = min(
        reference.series_count,
        max_count // _MIN_END_COUNT,
        max(2, _MAX_UNBOUNDED_STEPS // signature.estimate_cost(step_count)),
    )
    series = segments.sample_windows(step_count, series_count)
    # Keras runs them as one batch, so crop all to the shortest, and then extend them equally.
    [batch] = series.sample_windows(int(series.lengths.min()), len(series)).make_batches(step_count)
    first_end = (signature.warmup + 1) * signature.every
    ends = np.arange(batch.step_count, min(first_end, batch.step_count) - 1, -signature.every)[::-1]
    end_count = int(np.clip(min(max_count, 256) // len(series), _MIN_END_COUNT, reference.max_end_count))
    return [_Part(batch, reference.select_comparable_steps(ends[sample_indices(len(ends), end_count)]))]


def _predict_parts(reference: Reference, parts: list[_Part]) -> EvaluationSet:
    """Return the evaluation set of `parts`, with the outputs of `reference` as the expected values."""
    if reference.signature.is_unbounded:
        outputs = (reference.predict_prefixes(part.batch.arrays, part.ends) for part in parts)
        expected = concatenate_batches([_flatten_samples(y) for y in arrays] for arrays in outputs)
    else:
        expected = _predict_windows(reference, parts)
    return EvaluationSet(reference.signature, parts, expected)


def _predict_windows(reference: Reference, parts: list[_Part]) -> Arrays:
    """Return the outputs of `reference` for the window before each end in `parts`."""
    signature = reference.signature
    batch_size = max(1, _MAX_BATCH_STEPS // signature.estimate_cost(signature.window or 1))
    results, pending = [], []
    for part in parts:
        series_count = len(part.batch.segments)
        series_indices = np.repeat(np.arange(series_count), len(part.ends))
        ends = np.tile(part.ends, series_count)
        for start in range(0, len(ends), batch_size):
            rows = slice(start, start + batch_size)
            pending.append(_gather_windows(signature, part, series_indices[rows], ends[rows]))
            # Recordings of many lengths produce many small parts. Merge them to save Keras's call overhead.
            if 2 * sum(len(arrays[0]) for arrays in pending) > batch_size:
                results.append(reference.predict_windows(concatenate_batches(pending)))
                pending.clear()
    if pending:
        results.append(reference.predict_windows(concatenate_batches(pending)))
    expected = concatenate_batches(results)
    if reference.may_mix_batch_rows:
        # Test on the first sample whether the batch composition affects the outputs.
        first_part = _Part(parts[0].batch, parts[0].ends[:1])
        first_outputs = _predict_in_export_batches(reference, first_part, max_batch_count=1)
        tolerance = max(1e-4, 8 * reference.rounding_step)
        pairs = zip(first_outputs, expected, strict=True)
        if not all(_is_close(y[0], baseline[0], tolerance) for y, baseline in pairs):
            return concatenate_batches(_predict_in_export_batches(reference, part) for part in parts)
    return expected


def _gather_windows(
    signature: Signature, part: _Part, series_indices: np.ndarray, ends: np.ndarray
) -> Arrays:
    """Return the window of `part` before each of `ends`, from the corresponding one of `series_indices`."""
    steps = ends[:, None] + np.arange(-(signature.window or 1), 0)
    windows = []
    for x, spec in zip(part.batch.arrays, signature.inputs, strict=True):
        if spec.is_per_window(x):
            windows.append(x[series_indices, ends // signature.every - 1])
        else:
            windows.append(x[series_indices[:, None], steps] if spec.has_time_axis else x[series_indices])
    return windows


def _predict_in_export_batches(
    reference: Reference, part: _Part, max_batch_count: int | None = None
) -> Arrays:
    """Return the outputs of `reference` on `part`, in up to `max_batch_count` of the TFLite model's batches.

    This is slower than `_predict_windows`, and is needed only if the model mixes the rows of a batch.
    """
    signature = reference.signature
    series_count = len(part.batch.segments)
    batch_size = signature.batch_size
    starts = range(0, series_count, batch_size)[:max_batch_count]
    groups = [np.arange(start, start + batch_size) % series_count for start in starts]
    outputs_by_end = [
        concatenate_batches(
            reference.predict_windows(_gather_windows(signature, part, group, np.full(batch_size, end)))
            for group in groups
        )
        for end in part.ends
    ]
    return [_flatten_samples(np.stack(y, 1)[:series_count]) for y in zip(*outputs_by_end, strict=True)]


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Return whether `actual` equals `expected` within the relative `tolerance`."""
    absolute_tolerance = tolerance / 10 * np.abs(expected).max()
    return np.allclose(actual, expected, rtol=tolerance, atol=absolute_tolerance, equal_nan=True)
