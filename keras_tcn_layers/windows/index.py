"""The positions of the valid windows in a set of recordings, and the copying of their steps."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.validation import validate_int
from keras_tcn_layers.windows.recordings import Recording, describe_key

_MAX_LISTED_RECORDINGS = 3
_SKIP_DESCRIPTIONS = {
    "missing_value": "contain NaN or infinity",
    "time_gap": "span a gap in time",
    "unlabelled": "are unlabelled",
    "partial_event": "contain only part of an event",
    "mixed_events": "contain events of different classes",
}


@dataclass(frozen=True, eq=False)
class WindowIndex:
    """The position of each window, and the counts of those that were skipped.

    Attributes:
        recording_indices: For each window, the index of its recording.
        starts: For each window, the index of its first step within that recording.
        length: The number of steps in a window.
        keys: For each recording, its dict key or list index.
        skipped: The number of skipped windows by reason: "missing_value", "time_gap", "unlabelled",
            "partial_event" or "mixed_events". A window counts once, under the first reason that applies.
        short_keys: The keys of the recordings that are shorter than `length`.
    """

    recording_indices: np.ndarray
    starts: np.ndarray
    length: int
    keys: tuple[Hashable, ...]
    skipped: Mapping[str, int]
    short_keys: tuple[Hashable, ...]

    def __len__(self) -> int:
        return len(self.starts)

    def select_windows(self, selection: np.ndarray) -> WindowIndex:
        """Return the index of the windows in `selection`, a boolean mask or an array of window indices."""
        return replace(
            self, recording_indices=self.recording_indices[selection], starts=self.starts[selection]
        )

    def skip_windows(self, masks: Mapping[str, np.ndarray]) -> WindowIndex:
        """Return the index without the windows in `masks`, which maps reasons to disjoint boolean masks."""
        counts = Counter({reason: int(mask.sum()) for reason, mask in masks.items()})
        index = self.select_windows(~np.any(list(masks.values()), axis=0))
        return replace(index, skipped=dict(Counter(self.skipped) + counts))

    def compute_byte_count(self, steps: np.ndarray) -> int:
        """Return the size of all windows, if their steps have the shape and dtype of those in `steps`."""
        return len(self) * self.length * math.prod(steps.shape[1:]) * steps.itemsize

    def split_starts(self) -> list[np.ndarray]:
        """Return the `starts` of each recording. The windows must be in their original order."""
        return np.split(self.starts, np.searchsorted(self.recording_indices, np.arange(1, len(self.keys))))

    def report_skipped(self, short_hint: str = "") -> None:
        """Report the skipped windows and recordings.

        Args:
            short_hint: A sentence that is appended if a recording is shorter than `length`.

        Raises:
            ValueError: If there is no window.

        Warns:
            DataWarning: If a window or a recording was skipped.
        """
        sentences = []
        if self.skipped:
            skipped_count = sum(self.skipped.values())
            reasons = ", ".join(
                f"{count:,} {_SKIP_DESCRIPTIONS[reason]}" for reason, count in self.skipped.items()
            )
            sentences.append(
                f"Skipped {skipped_count:,} of {skipped_count + len(self):,} windows: {reasons}."
            )
        if "unlabelled" in self.skipped:
            sentences.append("The class -1 means unlabelled, as do NaN and an empty cell.")
        if self.short_keys:
            listing = ", ".join(map(describe_key, self.short_keys[:_MAX_LISTED_RECORDINGS]))
            if len(self.short_keys) > _MAX_LISTED_RECORDINGS:
                listing += ", ..."
            sentences.append(
                f"Skipped {len(self.short_keys):,} of {len(self.keys):,} recordings that are shorter than "
                f"the window of {self.length:,} steps: {listing}. {short_hint}".strip()
            )
        message = " ".join(sentences)
        if not len(self):
            raise ValueError(f"The recordings contain no valid window. {message}")
        if message:
            issue_warning(message)


def find_windows(recordings: Sequence[Recording], length: int, stride: int = 1) -> WindowIndex:
    """Find the windows that contain no missing value and no gap in time.

    Args:
        recordings: The result of `standardize_recordings`.
        length: The number of steps in a window.
        stride: Windows start at the multiples of this number of steps in each recording.

    Returns:
        The windows, ordered by recording and then by start.

    Raises:
        ValueError: If `length` or `stride` is not a positive integer.

    >>> values = np.array([[0], [1], [2], [np.nan], [4], [5], [6]])
    >>> index = find_windows([Recording(0, values)], 2)
    >>> index.starts, index.skipped
    (array([0, 1, 4, 5]), {'missing_value': 2})
    """
    length = validate_int("length", length)
    stride = validate_int("stride", stride)
    all_starts = []
    skipped: Counter[str] = Counter()
    for recording in recordings:
        starts = np.arange(0, len(recording.values) - length + 1, stride)
        # A gap precedes its row, so a window can start on that row.
        for reason, rows, first_offset in (
            ("missing_value", recording.find_missing_rows(), 0),
            ("time_gap", recording.gap_rows, 1),
        ):
            if len(rows):
                is_skipped = contains_rows(starts + first_offset, starts + length, rows)
                skipped[reason] += int(is_skipped.sum())
                starts = starts[~is_skipped]
        all_starts.append(starts)
    return WindowIndex(
        recording_indices=np.repeat(np.arange(len(recordings)), list(map(len, all_starts))),
        starts=np.concatenate(all_starts),
        length=length,
        keys=tuple(recording.key for recording in recordings),
        skipped=dict(+skipped),
        short_keys=tuple(recording.key for recording in recordings if len(recording.values) < length),
    )


def contains_rows(starts: np.ndarray, stops: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return whether each half-open range from `starts` to `stops` contains any of the sorted `rows`."""
    return np.searchsorted(rows, starts) < np.searchsorted(rows, stops)


class WindowReader:
    """Copies windows from per-step arrays, such as the values or the labels of recordings.

    Args:
        arrays: For each recording, an array whose first axis is its steps.
        index: The windows.
        offset: The first step to read, counted from the start of each window.
        length: The number of steps to read. Defaults to the rest of the window.
    """

    def __init__(
        self, arrays: Sequence[np.ndarray], index: WindowIndex, offset: int = 0, length: int | None = None
    ) -> None:
        self._length = index.length - offset if length is None else length
        self._steps = np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))
        first_steps = np.cumsum([0, *map(len, arrays)])
        self._starts = first_steps[index.recording_indices] + index.starts + offset

    def read_windows(self, window_indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a copy of the windows at `window_indices`, which defaults to all windows."""
        return gather_steps(self._steps, self._starts[window_indices], self._length)


def gather_steps(steps: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return a copy of the `length` consecutive `steps` from each of `starts`, as `(starts, length, ...)`."""
    if not len(starts):
        return np.empty((0, length, *steps.shape[1:]), steps.dtype)
    windows = np.lib.stride_tricks.sliding_window_view(steps, length, axis=0)
    return np.moveaxis(windows, -1, 1)[starts]


def gather_windows(
    arrays: Sequence[np.ndarray], index: WindowIndex, offset: int = 0, length: int | None = None
) -> np.ndarray:
    """Return all windows as an array of shape `(windows, length, ...)`. See `WindowReader`."""
    return WindowReader(arrays, index, offset, length).read_windows()
