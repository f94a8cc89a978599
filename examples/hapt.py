"""The smartphone recordings of activities and postural transitions (HAPT), split by subject."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SAMPLE_RATE = 50
ACTIVITIES = ["walking", "upstairs", "downstairs", "sitting", "standing", "lying"]
TRANSITIONS = ["stand to sit", "sit to stand", "sit to lie", "lie to sit", "stand to lie", "lie to stand"]
# The dataset's own test subjects.
TEST_SUBJECTS = {2, 4, 9, 10, 12, 13, 18, 20, 24}
VALIDATION_SUBJECTS = {5, 11, 16, 22, 28}
TRAIN_SUBJECTS = set(range(1, 31)) - TEST_SUBJECTS - VALIDATION_SUBJECTS
SUBJECT_SPLITS = TRAIN_SUBJECTS, VALIDATION_SUBJECTS, TEST_SUBJECTS

type Interval = tuple[int, int, int]


@dataclass(frozen=True)
class Split:
    """Labelled recordings.

    Attributes:
        recordings: Arrays of shape `(steps, 6)`, with three axes of acceleration, then of rotation rate.
        intervals: For each recording, its `(start, end, class)` intervals. The classes index `ACTIVITIES`
            followed by `TRANSITIONS`.
    """

    recordings: list[np.ndarray]
    intervals: list[list[Interval]]


def load_split(directory: Path, subjects: Collection[int]) -> Split:
    """Read the recordings of `subjects` from the dataset's `RawData` directory."""
    if not (directory / "labels.txt").is_file():
        raise SystemExit(f"Cannot find labels.txt in '{directory}'. Pass the dataset's RawData directory.")
    intervals: dict[str, list[Interval]] = {}
    for experiment, subject, activity, first_row, last_row in np.loadtxt(directory / "labels.txt", int):
        if subject in subjects:
            # The file counts rows and activities from 1, and includes the last row.
            name = f"exp{experiment:02}_user{subject:02}.txt"
            intervals.setdefault(name, []).append((first_row - 1, last_row, activity - 1))
    recordings = [
        np.hstack([np.loadtxt(directory / f"{sensor}_{name}", "float32") for sensor in ("acc", "gyro")])
        for name in intervals
    ]
    return Split(recordings, list(intervals.values()))
