"""Loader for labelled series in the .ts format of the UCR and UEA archives."""

from pathlib import Path

import numpy as np

type Split = tuple[list[np.ndarray], np.ndarray]


def load_dataset(directory: Path, name: str) -> tuple[Split, Split]:
    """Return the training and test splits of dataset `name`: `(steps, features)` series and class indices."""
    train_series, train_labels = _read_split(directory, f"{name}_TRAIN.ts")
    test_series, test_labels = _read_split(directory, f"{name}_TEST.ts")
    class_indices = np.unique(train_labels + test_labels, return_inverse=True)[1]
    train_count = len(train_labels)
    return (train_series, class_indices[:train_count]), (test_series, class_indices[train_count:])


def _read_split(directory: Path, file_name: str) -> tuple[list[np.ndarray], list[str]]:
    """Return the series and labels of `file_name`, searched for recursively in `directory`.

    Each line after `@data` contains the channels and then the label, separated by colons.
    """
    if (path := next(directory.rglob(file_name), None)) is None:
        raise SystemExit(f"Cannot find {file_name} under '{directory}'. Pass a directory that contains it.")
    hint = "Expected the file as published: a header, @data, then numbers and a label on each line."
    try:
        rows = [line.split(":") for line in path.read_text("utf-8-sig").partition("@data")[2].split()]
        series = [np.array([channel.split(",") for channel in row[:-1]], "float32").T for row in rows]
        is_finite = np.isfinite(np.concatenate(series)).all()
    except ValueError as error:
        raise SystemExit(f"Cannot read '{path}': {error}\n{hint}") from None
    if not is_finite:
        raise SystemExit(f"'{path}' has missing values. {hint}")
    return series, [row[-1] for row in rows]
