"""Gathers rows with a few slice ops where possible, because slices are fast in every runtime."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_tcn_layers.layers.tensor_ops import slice_padded, slice_strided
from keras_tcn_layers.types import TIME_AXIS, BackendTensor

# The position that stands for a row of zeros.
PADDING = -1
# Added to a position once per preceding part, so that no run spans two parts.
_PART_SEPARATION = 2**40
# A strided slice needs three ops, so a shorter strided run is sliced row by row.
_OPS_PER_STRIDED_SLICE = 3
_MAX_CONSTANT_SIZE = 1024


class Run(NamedTuple):
    """A subsequence of `length` values from index `start`, each larger than the previous by `step`."""

    start: int
    length: int
    step: int


def find_runs(values: np.ndarray, max_count: float) -> list[Run] | None:
    """Split a sequence into increasing arithmetic progressions.

    Args:
        values: A 1D integer array.
        max_count: The maximum number of runs.

    Returns:
        The runs in order, or None if there are more than `max_count`.

    >>> find_runs(np.array([4, 5, 6, 0, 10, 12, 14, 16]), 3)
    [Run(start=0, length=3, step=1), Run(start=3, length=1, step=1), Run(start=4, length=4, step=2)]
    """
    steps = np.diff(values)
    # The index of the last value of each maximal progression.
    ends = np.append(np.flatnonzero(steps[1:] != steps[:-1]) + 1, len(steps))
    runs: list[Run] = []
    start = 0
    while start < len(values) and len(runs) < max_count:
        length = step = 1
        if start < len(steps):
            length = int(ends[bisect.bisect(ends, start)]) - start + 1
            step = int(steps[start])
        if step != 1 and not (1 < step < _PART_SEPARATION // 2 and length >= _OPS_PER_STRIDED_SLICE):
            length = step = 1
        runs.append(Run(start, length, step))
        start += length
    return runs if start == len(values) else None


def count_operations(runs: list[Run]) -> int:
    """Return the number of ops needed to slice `runs`."""
    return sum(1 if run.step == 1 else _OPS_PER_STRIDED_SLICE for run in runs)


@dataclass(frozen=True)
class RowBuffer:
    """A sequence of rows, stored as tensors that are logically concatenated along time.

    Attributes:
        parts: Tensors of shape `(batch, 1, rows, width)`.
    """

    parts: list[BackendTensor]

    @property
    def width(self) -> int:
        """The number of values per row."""
        return int(self.parts[0].shape[-1])

    def unfold_rows(self, fold: int) -> RowBuffer:
        """Return a buffer in which each row is split into `fold` narrower rows."""
        return RowBuffer([ops.reshape(x, (x.shape[0], 1, -1, self.width // fold)) for x in self.parts])

    def plan_slices(self, positions: np.ndarray, max_slices: float) -> list[Run] | None:
        """Return `positions` as runs that are one slice each, or None if they need over `max_slices` ops."""
        # Padding is treated as consecutive rows of an extra part.
        is_padding = positions == PADDING
        part_indices = np.where(is_padding, len(self.parts), self._find_part(positions))
        keys = np.where(is_padding, np.arange(len(positions)), positions) + part_indices * _PART_SEPARATION
        runs = find_runs(keys, max_slices)
        return runs if runs and count_operations(runs) <= max_slices else None

    def gather_rows(self, positions: np.ndarray, max_slices: float) -> BackendTensor:
        """Gather rows by position.

        Args:
            positions: A 1D array of row positions. `PADDING` selects a row of zeros.
            max_slices: The maximum number of slice ops. Above it, one gather op is used.

        Returns:
            A tensor of shape `(batch, 1, len(positions), width)`.
        """
        runs = self.plan_slices(positions, max_slices)
        if runs is None:
            parts = self.parts
            if (positions == PADDING).any():
                parts = [self._make_zeros(1), *parts]
                positions = positions + 1
            return ops.take(_concatenate_parts(parts), positions.astype("int32"), axis=TIME_AXIS)
        # Padding at either end needs one pad op, unless it can be a small constant in a concatenation.
        pad_widths = [0, 0]
        for end in (0, -1):
            run = runs[end]
            is_constant = len(runs) > 2 and run.length * self.width <= _MAX_CONSTANT_SIZE
            if len(runs) > 1 and positions[run.start] == PADDING and not is_constant:
                pad_widths[end] = runs.pop(end).length
        slices = [self._slice_rows(int(positions[run.start]), run.length, run.step) for run in runs]
        return slice_padded(_concatenate_parts(slices), -pad_widths[0], len(positions))

    def _compute_part_starts(self) -> np.ndarray:
        return np.cumsum([0, *(x.shape[TIME_AXIS] for x in self.parts)])

    def _find_part(self, positions: np.ndarray | int) -> np.ndarray:
        """Return the index of the part that contains each of `positions`."""
        return np.searchsorted(self._compute_part_starts(), positions, "right") - 1

    def _slice_rows(self, position: int, row_count: int, step: int) -> BackendTensor:
        """Return `row_count` rows of one part, `step` apart and starting at `position`."""
        if position == PADDING:
            return self._make_zeros(row_count)
        part_index = int(self._find_part(position))
        start = position - int(self._compute_part_starts()[part_index])
        return slice_strided(self.parts[part_index], start, row_count, step)

    def _make_zeros(self, row_count: int) -> BackendTensor:
        return ops.zeros((self.parts[0].shape[0], 1, row_count, self.width), self.parts[0].dtype)


def _concatenate_parts(parts: list[BackendTensor]) -> BackendTensor:
    return ops.concatenate(parts, TIME_AXIS) if len(parts) > 1 else parts[0]
