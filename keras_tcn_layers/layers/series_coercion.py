"""Conversion of the recordings that `Forecaster` receives, and resolution of its named columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from keras_tcn_layers.layers.series_checks import describe_feature
from keras_tcn_layers.validation import MAX_WIDTH, validate_int, validate_names
from keras_tcn_layers.windows.recordings import Recording, standardize_recordings

# Feature indices, or column names.
type FeatureKeys = tuple[int, ...] | tuple[str, ...]

# A dataset may repeat indefinitely, so iteration stops after this many recordings.
_MAX_ITERATED_RECORDINGS = 100_000


def coerce_recordings(
    data: Any, columns: Sequence[str] | None = None
) -> tuple[list[Recording], tuple[str, ...] | None]:
    """Convert one or several recordings to float64.

    Args:
        data: An array, a tensor, a DataFrame or a list of numbers, or an iterable or a mapping of
            recordings.
        columns: The columns to select from DataFrames. Defaults to those of the first, except for times.

    Returns:
        The recordings, in which NaN marks a missing value, and the column names. The names are None unless
        the columns have string labels.

    Raises:
        ValueError: If there is no recording, if the features differ between recordings, or if a value is
            infinite in float32.
    """
    is_dataset = isinstance(data, Iterable) and not isinstance(data, Sequence | Mapping)
    if is_dataset and not hasattr(data, "shape"):
        batches = (item if len(getattr(item, "shape", ())) == 3 else [item] for item in data)
        data = list(islice((item for batch in batches for item in batch), _MAX_ITERATED_RECORDINGS))
    recordings = standardize_recordings(
        data, dtype="float64", default_columns=validate_names("columns", columns)
    )
    labels = next((recording.columns for recording in recordings if recording.columns), ())
    # The column labels of a table without a header are its indices.
    has_names = all(isinstance(name, str) and name for name in labels) and not "".join(labels).isdigit()
    feature_names = labels if labels and has_names else None
    for recording in recordings:
        is_infinite = np.abs(recording.values) >= np.finfo("float32").max
        if is_infinite.any():
            step, feature = np.argwhere(is_infinite)[0]
            raise ValueError(
                f"There is infinity, or a value that overflows float32, in {recording.origin} at step "
                f"{step}, {describe_feature(feature, feature_names)}. Replace it with NaN to skip it."
            )
    return recordings, feature_names


def round_recordings(recordings: Sequence[Recording], is_constant: np.ndarray, dtype: str) -> list[Recording]:
    """Return `recordings` rounded to `dtype`, with zeros for the features in the mask `is_constant`.

    The fit must include the rounding error of the layer's inputs, or its kernel may amplify that error.
    """
    return [
        replace(recording, values=(recording.values * ~is_constant).astype(dtype).astype("float64"))
        for recording in recordings
    ]


def validate_feature_keys(name: str, keys: Any) -> FeatureKeys | None:
    """Return the optional argument `name` as a tuple of indices or of names, or raise a `ValueError`."""
    if keys is None:
        return None
    if isinstance(keys, str) or np.ndim(keys) != 1 or not len(keys):
        raise ValueError(
            f"`{name}` must be a non-empty list of feature indices or of column names. Received: "
            f"{name}={keys!r:.200}. Pass a list such as {name}=[0], or None."
        )
    if all(isinstance(key, str) for key in keys):
        return validate_names(name, keys)
    return tuple(
        validate_int(f"{name}[{index}]", key, MAX_WIDTH, -MAX_WIDTH) for index, key in enumerate(keys)
    )


def resolve_feature_keys(
    name: str, keys: FeatureKeys, feature_count: int, feature_names: Sequence[str] | None
) -> list[int]:
    """Return the non-negative feature index of each of `keys`.

    Args:
        name: The argument name for the error message.
        keys: The result of `validate_feature_keys`.
        feature_count: The number of features.
        feature_names: The name of each feature, or None if they are unknown.

    Raises:
        ValueError: If an index is out of range, or a name is not in `feature_names`.
    """
    indices = []
    for key in keys:
        if isinstance(key, int):
            if not -feature_count <= key < feature_count:
                raise ValueError(
                    f"`{name}` must contain indices of the {feature_count} features. Received: "
                    f"{name}={keys}. Pass integers from 0 to {feature_count - 1}."
                )
            indices.append(key % feature_count)
        elif feature_names is None:
            raise ValueError(
                f"`{name}` contains column names, but the layer has not been adapted on named columns. "
                f"Received: {name}={keys}. Call `adapt` with DataFrames, or pass feature indices."
            )
        elif key not in feature_names:
            raise ValueError(
                f"`{name}` contains {key!r}, which is not a feature. The features are {list(feature_names)}."
            )
        else:
            indices.append(feature_names.index(key))
    return indices
