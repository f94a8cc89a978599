"""Splitting of the calibration data into calibration, selection and test sets."""

import math
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.datasets.profile import DataProfile
from keras_tcn_layers.tflite.datasets.segments import Recordings, Segments, sample_indices

# The description of the test inputs of a model that needs no calibration.
UNCALIBRATED_ORIGIN = "the calibration data and its extremes"

# With fewer outputs, the estimates of a range and a standard deviation are unreliable.
_MIN_OUTPUT_COUNT = 32
# With fewer blocks, the three sets would have different distributions.
_MIN_BLOCK_COUNT = 24
_TARGET_BLOCK_COUNT = 48
# The limit on the target length of a block, unless four windows are longer.
_MAX_BLOCK_LENGTH = 2048
# The number of overlapping blocks for a windowed and an unbounded stream, if there is too little data.
_OVERLAPPING_BLOCK_COUNT = 16
_UNBOUNDED_OVERLAPPING_BLOCK_COUNT = 256
_TEST_FRACTION = 1 / 4
_SELECTION_FRACTION = 1 / 8
# Calibration and verification share this budget of multiply-accumulates, within these limits on model calls.
_MAC_BUDGET = 3 * 10**10
_MIN_CALLS = 400
_MAX_WINDOW_CALLS = 8_000
_MAX_STREAM_CALLS = 40_000
# The number of equal consecutive steps that identifies duplicated data.
_DUPLICATE_RUN_LENGTH = 8


@dataclass(frozen=True)
class DataSplit:
    """The subsets of the data that an export uses, each sampled evenly.

    Attributes:
        calibration: The segments that determine the quantization ranges.
        selection: The segments on which the scale sharing is selected.
        test: The segments on which the final TFLite model is verified.
        extremes: The segments around each channel's extrema, used for both calibration and testing. None
            for synthetic data.
        profile: The profile of the data, or None for synthetic data.
        overlaps: Whether the first three sets share steps, because the data is too short or has duplicates.
        origin: The description of the test inputs in the report.
    """

    calibration: Segments
    selection: Segments
    test: Segments
    extremes: Segments | None
    profile: DataProfile | None
    overlaps: bool
    origin: str


def split_data(
    recordings: Recordings,
    profile: DataProfile,
    mac_count: int,
    *,
    needs_calibration: bool,
    needs_selection: bool,
) -> DataSplit:
    """Split `recordings` into subsets whose size fits a fixed compute budget.

    Args:
        recordings: The calibration data, with the `data_spec` of the TFLite model.
        profile: The profile of `recordings`.
        mac_count: The number of multiply-accumulates in one call of the TFLite model.
        needs_calibration: Whether the model is calibrated. If False, all of the data is test data.
        needs_selection: Whether to exclude the selection set from the calibration set.

    Returns:
        The split, which is deterministic.
    """
    data_spec = recordings.data_spec
    max_calls = _MAX_STREAM_CALLS if data_spec.chunk else _MAX_WINDOW_CALLS
    call_count = int(np.clip(_MAC_BUDGET // max(mac_count, 1), _MIN_CALLS, max_calls))
    # A stream is compared at a subset of its calls, and a window model at every call.
    if data_spec.chunk:
        max_compared_calls = call_count
    else:
        call_count = min(call_count, data_spec.max_window_count)
        max_compared_calls = data_spec.max_compared_outputs
    extremes = profile.get_extremum_segments(recordings, min(call_count // 2, max_compared_calls))
    full_segments = recordings.get_full_segments()
    blocks, has_overlap = _split_into_blocks(full_segments, call_count)
    if not needs_calibration:
        test = _sample_segments(full_segments if has_overlap else blocks, min(call_count, max_compared_calls))
        return DataSplit(test, test, test, extremes, profile, overlaps=False, origin=UNCALIBRATED_ORIGIN)

    # The assignment is random, because a regular pattern could alias with the classes or a seasonal period.
    order = np.random.default_rng(0).permutation(len(blocks))
    test_count = max(1, int(_TEST_FRACTION * len(blocks)))
    selection_count = max(1, int(_SELECTION_FRACTION * len(blocks)))
    test = blocks[np.sort(order[:test_count])]
    selection = blocks[np.sort(order[-selection_count:])]
    if has_overlap and data_spec.is_unbounded:
        # The state of an unbounded stream accumulates, so it is calibrated on entire recordings.
        calibration = full_segments
    elif needs_selection and not has_overlap:
        calibration = blocks[np.sort(order[test_count:-selection_count])]
    else:
        calibration = blocks[np.sort(order[test_count:])]
    has_overlap = has_overlap or _has_shared_steps(test, calibration)
    if has_overlap:
        origin = "data that overlaps the calibration set, and the extremes"
    else:
        origin = "held-out data and the extremes"
    return DataSplit(
        calibration=_sample_segments(calibration, call_count * (1 - _TEST_FRACTION)),
        selection=_sample_segments(selection, min(call_count * _SELECTION_FRACTION, max_compared_calls)),
        test=_sample_segments(test, min(call_count * _TEST_FRACTION, max_compared_calls)),
        extremes=extremes,
        profile=profile,
        overlaps=has_overlap,
        origin=origin,
    )


def validate_data_size(recordings: Recordings, argument_name: str, outputs_per_window: int | None) -> None:
    """Check that `recordings` contains enough windows.

    Args:
        recordings: The data to check.
        argument_name: The name of the data's argument, for messages.
        outputs_per_window: The number of outputs per window if the data calibrates a quantized model, or
            None to require only one window.

    Raises:
        ExportError: If the data has no complete window, consists of windows of the wrong length, or has too
            few windows for calibration.
    """
    window = recordings.data_spec.window or 1
    recording_count = len(recordings.lengths)
    max_length = recordings.lengths.max()
    is_window_batch = (
        recording_count > 1 and recordings.lengths.min() == max_length and recordings.sources is None
    )
    if max_length < window or (is_window_batch and window < max_length < 2 * window):
        names = (
            f": {recordings.describe_recordings(np.arange(recording_count))}" if recordings.sources else ""
        )
        raise ExportError(
            f"`{argument_name}` must contain windows of {window} steps, one longer recording, or several "
            f"recordings of at least {2 * window} steps. Received: {recording_count} series of at most "
            f"{max_length} steps{names}."
        )
    if outputs_per_window is None:
        return
    min_window_count = max(2, math.ceil(_MIN_OUTPUT_COUNT / outputs_per_window))
    frame_step = recordings.data_spec.frame_step
    window_count = recordings.get_full_segments().count_windows(window, frame_step)
    if window_count < min_window_count:
        raise ExportError(
            f"`{argument_name}` has too little data for quantization. Received: {window_count} windows of "
            f"{window} steps. Pass at least {min_window_count} windows, or a recording of "
            f"{window + (min_window_count - 1) * frame_step} steps. Several hundred windows are recommended."
        )


def _split_into_blocks(full_segments: Segments, call_count: int) -> tuple[Segments, bool]:
    """Split `full_segments` into the blocks to assign to the three sets, and return whether they overlap."""
    data_spec = full_segments.recordings.data_spec
    window = data_spec.window or 1
    step_count = int(full_segments.lengths.sum())
    min_length = 3 * data_spec.steady_state_steps // 2 if data_spec.is_unbounded else 2 * window
    target_length = min(step_count // _TARGET_BLOCK_COUNT, max(4 * window, _MAX_BLOCK_LENGTH))
    blocks = full_segments.split_evenly(max(min_length, target_length))
    is_window_batch = len(full_segments) > 1 and (full_segments.lengths == window).all()
    if len(blocks) >= _MIN_BLOCK_COUNT or is_window_batch:
        return blocks, False

    if data_spec.is_unbounded:
        blocks = full_segments.sample_windows(
            data_spec.steady_state_steps, _UNBOUNDED_OVERLAPPING_BLOCK_COUNT
        )
    elif data_spec.chunk is None:
        blocks = full_segments.sample_windows(window, call_count)
    else:
        windows_per_block = max(1, full_segments.count_windows(window) // _OVERLAPPING_BLOCK_COUNT)
        blocks = full_segments.split_evenly(windows_per_block, overlap=window - 1)
    return blocks, True


def _sample_segments(segments: Segments, call_count: float) -> Segments:
    """Return an even sample of `segments` that requires about `call_count` calls of the TFLite model."""
    data_spec = segments.recordings.data_spec
    if data_spec.chunk is None:
        return segments.sample_windows(data_spec.window or 1, math.ceil(call_count))
    calls_per_segment = max(float(segments.lengths.mean()), data_spec.steady_state_steps) / data_spec.chunk
    return segments[sample_indices(len(segments), max(2, int(call_count / calls_per_segment)))]


def _has_shared_steps(test: Segments, calibration: Segments) -> bool:
    """Return whether `test` and `calibration` contain an identical run of steps, as sliding windows do."""
    inputs = test.recordings.data_spec.inputs
    run_length = min(_DUPLICATE_RUN_LENGTH, int(test.lengths.min()), int(calibration.lengths.min()))
    input_index = next((index for index, spec in enumerate(inputs) if spec.has_time_axis), None)
    if input_index is None or inputs[input_index].vocabulary_size or len(test.recordings.lengths) == 1:
        return False

    def collect_runs(segments: Segments, max_count: int) -> set[bytes]:
        [batch] = segments.sample_windows(run_length, max_count).make_batches()
        runs = batch.arrays[input_index][:, batch.prefix_length :]
        # Skip runs with repeated rows: silence, or a signal with few levels, can match by chance.
        return {run.tobytes() for run in runs if len(np.unique(run, axis=0)) == run_length}

    return not collect_runs(test, 256).isdisjoint(collect_runs(calibration, 2048))
