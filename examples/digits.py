"""Loader for the Free Spoken Digit Dataset (github.com/Jakobovski/free-spoken-digit-dataset)."""

import re
from pathlib import Path

import numpy as np

from keras_tcn_layers import read_recordings

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

type Split = tuple[list[np.ndarray], np.ndarray]


def load_dataset(directory: Path, *take_ranges: range) -> tuple[int, list[Split]]:
    """Load the recordings and split them by take number, the last number in a file name.

    Args:
        directory: The directory of the WAV files.
        *take_ranges: The take numbers of each split.

    Returns:
        The sample rate, and for each split its `(samples, 1)` clips and their digits.

    Raises:
        SystemExit: If the files cannot be read, or a split is empty.
    """
    try:
        recordings = read_recordings(directory)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    matches = {path: re.fullmatch(r"(\d)_.*_(\d+)\.wav", path.name) for path in recordings}
    splits = []
    for take_range in take_ranges:
        paths = [path for path, match in matches.items() if match and int(match[2]) in take_range]
        if not paths:
            raise SystemExit(
                f"'{directory}' has no file with a take number from {take_range[0]} to {take_range[-1]}. "
                "Expected files named DIGIT_SPEAKER_TAKE.wav, such as 7_jackson_32.wav."
            )
        clips = [recordings[path].to_numpy().mean(1, keepdims=True) for path in paths]
        splits.append((clips, np.array([int(path.name[0]) for path in paths])))
    return recordings[paths[0]].attrs["sample_rate"], splits
