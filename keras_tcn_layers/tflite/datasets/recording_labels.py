"""Converts the label forms of `make_windows` in `validation` to one label per step."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.types import UNLABELLED
from keras_tcn_layers.windows.recordings import standardize_recordings


def is_label_pair(validation: object, signature: Signature) -> bool:
    """Return whether `validation` is `(x, y)` for a model with one input."""
    return isinstance(validation, tuple) and len(validation) == 2 and len(signature.inputs) == 1


def has_keyed_labels(validation: Any, signature: Signature) -> bool:
    """Return whether `validation` is recordings with a column name, or with a dict of labels by recording."""
    if not is_label_pair(validation, signature):
        return False
    x, y = validation
    if not (isinstance(x, Mapping) and isinstance(y, Mapping)):
        return isinstance(y, str)
    output_names = {output.name for output in signature.outputs}
    return any(key in x or isinstance(key, Path) for key in y.keys() - output_names)


def expand_recording_labels(
    validation: Any,
    signature: Signature,
    columns: Sequence[str],
    class_names: Sequence[str] | None,
    default_label: int | None = UNLABELLED,
    multi_hot_width: int | None = None,
) -> object:
    """Replace intervals, a column name or a dict by recording with the first output's label at each step.

    Args:
        validation: `(recordings, labels)`, as `make_windows` accepts them.
        signature: The model's inputs and outputs.
        columns: The names of the model's features, or an empty sequence if they are unknown.
        class_names: The names of the first output's channels, if known.
        default_label: See `compute_step_labels`.
        multi_hot_width: See `compute_step_labels`.

    Returns:
        `(recordings, labels)` for `DatasetLoader`.

    Raises:
        ExportError: If the labels do not match the recordings.
    """
    x, y = validation
    try:
        recordings = standardize_recordings(
            x,
            y,
            # The only name of a model with one score belongs to label 1, so it cannot index text labels.
            class_names=class_names if len(class_names or ()) > 1 else None,
            default_label=default_label,
            multi_hot_width=multi_hot_width,
            dtype=None,
            default_columns=columns or None,
            argument_name="validation",
        )
    except ValueError as error:
        raise ExportError(f"In `validation`: {error}") from None
    labels = {signature.outputs[0].name: [recording.labels for recording in recordings]}
    if recordings[0].columns is None:
        return [recording.values for recording in recordings], labels
    # The loader needs the DataFrames themselves, for their time columns and sample rates.
    label_columns = [y] if isinstance(y, str) else []
    if isinstance(x, pd.DataFrame):
        x = [x]
    if isinstance(x, Mapping):
        return {key: frame.drop(columns=label_columns, errors="ignore") for key, frame in x.items()}, labels
    return [frame.drop(columns=label_columns, errors="ignore") for frame in x], labels
