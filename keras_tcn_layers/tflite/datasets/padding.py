"""Padding of recordings that are shorter than the model's window."""

from dataclasses import replace

import numpy as np

from keras_tcn_layers.errors import ExportError, issue_warning
from keras_tcn_layers.tflite.datasets.segments import Recordings, mirror_indices


def pad_short_recordings(recordings: Recordings, argument_name: str, has_labels: bool) -> Recordings:
    """Pad each recording at the start to at least one window, with a `DataWarning`.

    Audio is padded with silence, a masked input with its padding value, and any other input by reflection.

    Args:
        recordings: The recordings to pad.
        argument_name: The name of the data's argument, for messages.
        has_labels: Whether the recordings are labelled.

    Returns:
        The padded recordings.

    Raises:
        ExportError: If labelled recordings need padding, because their score would depend on it.
    """
    data_spec = recordings.data_spec
    lengths = recordings.lengths
    window = data_spec.window or 1
    prefix_lengths = np.maximum(window - lengths, 0)
    is_audio = data_spec.sample_rate is not None
    # Except for audio files, data whose recordings are all short has the wrong shape, and
    # `validate_data_size` rejects it.
    if not prefix_lengths.any() or (prefix_lengths.all() and not (is_audio and recordings.sources)):
        return recordings
    message = (
        f"In `{argument_name}`, {np.count_nonzero(prefix_lengths):,} of {len(lengths):,} recordings are "
        f"shorter than the model's window of {window:,} steps: "
        f"{recordings.describe_recordings(np.flatnonzero(prefix_lengths))}."
    )
    if has_labels:
        raise ExportError(
            f"{message} Their labels cannot be scored. Pad them as you did for training, or pass only "
            "recordings of at least that length."
        )
    issue_warning(f"{message} They were padded at the start.")
    arrays = []
    for values, spec in zip(recordings.arrays, data_spec.inputs, strict=True):
        if not spec.has_time_axis:
            arrays.append(values)
            continue
        fill_value = 0 if spec.padding is None and is_audio else spec.padding
        per_recording = np.split(values, recordings.offsets[1:])
        arrays.append(np.concatenate([_pad_start(rows, window, fill_value) for rows in per_recording]))
    return replace(recordings, arrays=arrays, lengths=lengths + prefix_lengths, prefix_lengths=prefix_lengths)


def _pad_start(values: np.ndarray, length: int, fill_value: float | None) -> np.ndarray:
    """Return `values` with at least `length` rows, padded with `fill_value` or, if None, by reflection."""
    if len(values) >= length:
        return values
    prefix = values[mirror_indices(np.arange(len(values) - length, 0), len(values))]
    if fill_value is not None:
        prefix = np.full(prefix.shape, fill_value, "float32")
    return np.concatenate([prefix, values])
