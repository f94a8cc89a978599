"""Splitting of loaded recordings at gaps in time and at missing values."""

from dataclasses import replace

import numpy as np

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.tflite.datasets.segments import Recordings, RecordingSource, SourceMap


def split_at_gaps(
    recordings: Recordings,
    argument_name: str,
    gap_rows: np.ndarray | None = None,
    is_piece: np.ndarray | None = None,
) -> Recordings:
    """Return each run of steps without a gap or NaN as a recording. Pieces shorter than a window are omitted.

    Args:
        recordings: The loaded data. It is returned unchanged if an input has no time axis.
        argument_name: The name of the data's argument, for messages.
        gap_rows: The rows of the concatenated recordings that follow a gap in time.
        is_piece: Whether each recording is a piece of a file that `read_recordings` has split.

    Raises:
        ValueError: If every window spans a gap or contains NaN.

    Warns:
        DataWarning: If windows are skipped, with the number of gaps and omitted steps.
    """
    data_spec = recordings.data_spec
    if not all(spec.has_time_axis for spec in data_spec.inputs):
        return recordings
    window = data_spec.window or 1
    gap_rows = np.zeros(0, int) if gap_rows is None else gap_rows
    is_missing = np.any([np.isnan(recordings.get_rows(i)).any(1) for i in range(len(recordings.arrays))], 0)
    missing_bounds = np.flatnonzero(is_missing[1:] != is_missing[:-1]) + 1
    bounds = np.unique(np.concatenate([recordings.offsets, [len(is_missing)], gap_rows, missing_bounds]))
    starts, lengths = bounds[:-1], np.diff(bounds)
    indices = np.searchsorted(recordings.offsets, starts, "right") - 1
    # An unsplit recording that is too short is left to `pad_short_recordings`.
    is_unsplit = (lengths == recordings.lengths[indices]) & (True if is_piece is None else ~is_piece[indices])
    is_kept = ~is_missing[starts] & (is_unsplit | (lengths >= window))
    if is_kept.all() and not len(gap_rows):
        return recordings

    causes = [f"{len(gap_rows):,} gaps in time"] if len(gap_rows) else []
    if is_missing.any():
        causes.append(f"{is_missing.sum():,} steps with NaN")
    if (short_count := np.count_nonzero(~is_kept & ~is_missing[starts])) > 0:
        causes.append(f"{short_count:,} pieces shorter than the model's window of {window:,} steps")
    affected = recordings.describe_recordings(np.unique(indices[~is_unsplit | ~is_kept]))
    subject = f"`{argument_name}` has {', '.join(causes)}, in {affected}."
    if not is_kept.any():
        raise ValueError(
            f"{subject} No complete window remains. Fill in the missing values, or accept longer gaps with "
            "`read_recordings(..., max_gap_seconds=...)`."
        )
    issue_warning(f"{subject} The windows that span them were skipped.")
    indices, piece_lengths = indices[is_kept], lengths[is_kept]
    first_steps = starts[is_kept] - recordings.offsets[indices]
    source_map = recordings.source_map or SourceMap.from_lengths(recordings.lengths, recordings.lengths)
    return replace(
        recordings,
        arrays=[x[is_kept.repeat(lengths)] for x in recordings.arrays],
        lengths=piece_lengths,
        sources=[
            _get_piece_source(recordings, *piece)
            for piece in zip(indices, first_steps, piece_lengths, strict=True)
        ],
        source_map=replace(source_map, indices=indices, first_steps=first_steps),
    )


def _get_piece_source(recordings: Recordings, index: int, first_step: int, length: int) -> RecordingSource:
    """Return the source of the `length` steps from `first_step` of recording `index`."""
    source = recordings.sources[index] if recordings.sources else RecordingSource(f"recording {index}")
    if source.lines is not None:
        return replace(source, lines=source.lines[first_step : first_step + length])
    return RecordingSource(f"{source.name} from row {first_step}") if first_step else source
