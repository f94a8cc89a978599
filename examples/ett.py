"""Loader for ETTh1 (Zhou et al., AAAI 2021), published at github.com/zhouhaoyi/ETDataset in ETT-small/."""

from pathlib import Path

import numpy as np

# End rows of the standard split: 12 months for training, 4 for validation and 4 for testing.
TRAIN_END = 8640
VALIDATION_END = 11520
TEST_END = 14400


def load_dataset(path: Path) -> np.ndarray:
    """Return the `(hours, 7)` rows at `path`, standardized with the statistics of the training rows."""
    hint = "Expected ETTh1.csv as published: a header, then comma-separated rows of a date and seven numbers."
    try:
        rows = np.loadtxt(
            path, delimiter=",", quotechar='"', skiprows=1, usecols=range(1, 8), ndmin=2, encoding="utf-8-sig"
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read '{path}': {error}\n{hint}") from None
    if len(rows) < TEST_END or not np.isfinite(rows).all():
        raise SystemExit(
            f"'{path}' must have at least {TEST_END:,} rows, and only finite values. "
            f"Received: {len(rows):,} rows. {hint}"
        )
    return (rows - rows[:TRAIN_END].mean(0)) / rows[:TRAIN_END].std(0)
