"""Data that omits a model's future covariates, because its recordings contain them."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from keras_tcn_layers.io.recordings import ARRAY_SUFFIXES, find_files, is_path
from keras_tcn_layers.tflite.datasets.segments import Recordings
from keras_tcn_layers.tflite.spec.data_spec import DataSpec, InputSpec

# The number of values of a derived input that are stored for statistics.
_MAX_SAMPLED_VALUES = 2**20
_MIN_SAMPLED_WINDOWS = 64


def contains_input(item: object, spec: InputSpec) -> bool:
    """Return whether the user's data has values for a future covariate input.

    Args:
        item: An array, a path, or a dict or sequence of them, nested to any depth.
        spec: The input. Its shape cannot be that of a recording, which also has the targets.
    """
    if isinstance(item, Mapping):
        return spec.name in item
    if isinstance(item, list | tuple):
        return any(contains_input(element, spec) for element in item[:3])
    if is_path(item):
        path = find_files(item, ARRAY_SUFFIXES)[0]
        is_archive = path.suffix.lower() == ".npz" and zipfile.is_zipfile(path)
        if not is_archive:
            return False
        with zipfile.ZipFile(path) as archive:
            return f"{spec.name}.npy" in archive.namelist()
    return tuple(getattr(item, "shape", ()))[-2:] == spec.shape


def remove_future_inputs(data_spec: DataSpec) -> DataSpec:
    """Return `data_spec` without the inputs that can be derived from a recording."""
    return replace(data_spec, inputs=tuple(spec for spec in data_spec.inputs if not spec.future_source))


def add_future_inputs(recordings: Recordings, data_spec: DataSpec, argument_name: str) -> Recordings:
    """Return `recordings`, which were loaded for `remove_future_inputs(data_spec)`, with all inputs.

    Args:
        recordings: The loaded data.
        data_spec: All inputs of the model.
        argument_name: The name of the data's argument, for messages.

    Raises:
        ValueError: If no recording continues for a horizon after its first window.
    """
    loaded_arrays = iter(recordings.arrays)
    arrays = [np.zeros(0) if spec.future_source else next(loaded_arrays) for spec in data_spec.inputs]
    derived_indices = tuple(index for index, spec in enumerate(data_spec.inputs) if spec.future_source)
    recordings = replace(recordings, data_spec=data_spec, arrays=arrays, derived_indices=derived_indices)
    window = data_spec.window or data_spec.receptive_field
    for index in derived_indices:
        spec = data_spec.inputs[index]
        horizon = spec.shape[0]
        if recordings.lengths.max() < window + horizon:
            raise ValueError(
                f"`{argument_name}` has no values for input '{spec.name}', and no recording of at least "
                f"{window + horizon:,} steps (a window of {window:,} plus a horizon of {horizon:,}) to take "
                "the future covariates from. Pass entire recordings, or windows as `[past, future]`."
            )
        max_count = max(_MAX_SAMPLED_VALUES // spec.width, _MIN_SAMPLED_WINDOWS)
        windows = recordings.get_full_segments(horizon).sample_windows(window, max_count)
        arrays[index] = recordings.gather_future(
            index, windows.recording_indices, windows.starts + windows.lengths
        )
    return recordings
