"""Loader for the hourly Bike Sharing data (Fanaee-T and Gama 2013), published in the UCI repository."""

from pathlib import Path

import numpy as np
import pandas as pd

TARGETS = ["casual", "registered"]
VALIDATION_HOURS = 30 * 24
TEST_HOURS = 90 * 24
_MEASUREMENTS = [*TARGETS, "temp", "hum", "windspeed"]
# The values of `weathersit` from this one on are rain or snow.
_MIN_RAIN_CODE = 3


def load_dataset(path: Path) -> pd.DataFrame:
    """Return the targets and covariates at `path`, with the missing hours interpolated."""
    try:
        table = pd.read_csv(path, usecols=[*_MEASUREMENTS, "dteday", "hr", "workingday", "weathersit"])
        dates = pd.to_datetime(table.pop("dteday"), format="mixed")
        table = table.set_index(dates + pd.to_timedelta(table["hr"], unit="h")).asfreq("h")
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read '{path}': {error}\nExpected hour.csv as published.") from None
    if len(table) < 1.5 * (VALIDATION_HOURS + TEST_HOURS):
        raise SystemExit(f"'{path}' must cover at least 180 days. Received: {len(table):,} hours.")
    frame = table[_MEASUREMENTS].interpolate()
    frame["rain"] = table["weathersit"].ffill() >= _MIN_RAIN_CODE
    frame["workingday"] = table["workingday"].groupby(table.index.date).transform("max")
    return add_hour_columns(frame, frame.index.hour)


def add_hour_columns(frame: pd.DataFrame, hours: pd.Index) -> pd.DataFrame:
    """Return `frame` with `hours` as a point on a circle, so that 23:00 is next to 0:00."""
    angles = 2 * np.pi * np.asarray(hours) / 24
    return frame.assign(hour_sin=np.sin(angles), hour_cos=np.cos(angles))


def split_frame(
    frame: pd.DataFrame, window: int, validation_length: int, test_length: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the training, validation and test rows. The last two start with the `window` before them."""
    test_start = len(frame) - test_length
    validation_start = test_start - validation_length
    return (
        frame.iloc[:validation_start],
        frame.iloc[validation_start - window : test_start],
        frame.iloc[test_start - window :],
    )
