"""The windows, future covariates and labels on which a `Forecaster` is trained."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.windows.dataset import MAX_ARRAY_BYTES, WindowDataset
from keras_tcn_layers.windows.index import WindowIndex, WindowReader
from keras_tcn_layers.windows.recordings import Recording

_DATASET_BATCH_SIZE = 32


class ForecastWindowReader:
    """Copies the inputs and labels of a `Forecaster` from recordings.

    Args:
        recordings: The recordings, with all features.
        index: Segments that consist of a window and its forecast steps.
        horizon: The number of forecast steps.
        columns: The indices of the targets.
        future_columns: The indices of the future covariates, if any.
        dtype: The dtype of the results.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        index: WindowIndex,
        horizon: int,
        columns: Sequence[int],
        future_columns: Sequence[int] = (),
        dtype: str = "float32",
    ) -> None:
        steps = index.length - horizon
        arrays = [np.asarray(recording.values, dtype) for recording in recordings]
        self._window_count = len(index)
        self._past = WindowReader(arrays, index, length=steps)
        self._labels = WindowReader([array[:, columns] for array in arrays], index, steps)
        self._future = None
        if future_columns:
            self._future = WindowReader([array[:, future_columns] for array in arrays], index, steps)
        step_bytes = np.dtype(dtype).itemsize
        value_count = steps * arrays[0].shape[1] + horizon * (len(columns) + len(future_columns))
        self._byte_count = len(index) * value_count * step_bytes

    def read_windows(self, window_indices: np.ndarray | slice = slice(None)) -> tuple[Any, np.ndarray]:
        """Return `(past, y)`, or `([past, future], y)` with future covariates, for `window_indices`."""
        past = self._past.read_windows(window_indices)
        inputs = past if self._future is None else [past, self._future.read_windows(window_indices)]
        return inputs, self._labels.read_windows(window_indices)

    def read_all(self, max_bytes: int = MAX_ARRAY_BYTES) -> tuple[Any, np.ndarray | None]:
        """Return all windows as `read` does, or above `max_bytes` a shuffled dataset of them and None."""
        if self._byte_count <= max_bytes:
            return self.read_windows()
        issue_warning(
            f"The {self._window_count:,} windows require {self._byte_count:,} bytes, which exceeds "
            f"max_bytes={max_bytes:,}. `x` is therefore a Keras dataset of shuffled, labelled batches, and "
            "`y` is None. For arrays, increase `stride` or `max_bytes`."
        )
        # `fit` shuffles only the order of a dataset's batches, and consecutive windows are nearly equal.
        order = np.random.default_rng(0).permutation(self._window_count)

        def read_batch(window_indices: np.ndarray) -> tuple[Any, np.ndarray]:
            inputs, labels = self.read_windows(order[window_indices])
            return tuple(inputs) if isinstance(inputs, list) else inputs, labels

        return WindowDataset(read_batch, self._window_count, _DATASET_BATCH_SIZE), None
