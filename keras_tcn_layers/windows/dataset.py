"""A Keras dataset that copies windows one batch at a time."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

# Keras copies an array into a tensor, so training on it takes at least twice this memory.
MAX_ARRAY_BYTES = 2**31


class WindowDataset(keras.utils.PyDataset):
    """Batches of windows for `fit`, `evaluate` and `predict`. Every epoch has the same batches.

    Args:
        get_batch: Returns the batch `(x, y)` or `(x,)` for an array of window indices.
        window_count: The number of windows.
        batch_size: The number of windows in each batch but the last.
        labels: The label of each window, in the order of the batches, if they are held in memory.
    """

    def __init__(
        self,
        get_batch: Callable[[np.ndarray], tuple[Any, ...]],
        window_count: int,
        batch_size: int,
        labels: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.get_batch = get_batch
        self.window_count = window_count
        self.batch_size = batch_size
        self.labels = labels

    def __len__(self) -> int:
        return math.ceil(self.window_count / self.batch_size)

    def __getitem__(self, batch_index: int) -> tuple[Any, ...]:
        if not isinstance(batch_index, int | np.integer):
            raise TypeError(
                "A `WindowDataset` is indexed by batch, with an integer. Received: "
                f"{type(batch_index).__name__}. To split the data, split the recordings before cutting them."
            )
        start = range(0, self.window_count, self.batch_size)[batch_index]
        return self.get_batch(np.arange(start, min(start + self.batch_size, self.window_count)))
