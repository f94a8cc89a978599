"""Compare `Forecaster`, trained with default Adam and "mse", with last-value and ridge baselines.

ETTh1 is that of Zhou et al. (AAAI 2021), published at github.com/zhouhaoyi/ETDataset. The ECG is record 208
of MIT-BIH (Moody and Mark 2001), published at github.com/scipy/dataset-ecg. The aeon package has the others
in datasets/data: series 135 of the UCR anomaly archive (Wu and Keogh 2021), and ElectricDevices of the UCR
classification archive (Dau et al. 2019) as one series.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from common import make_forecast_pairs

import ett
import keras
import numpy as np

from keras_tcn_layers import Forecaster, export_tflite

EPOCHS = 5
# Indices into `Task.split_ends`.
TRAIN_SPLIT = 0
TEST_SPLIT = 2


@dataclass(frozen=True)
class Task:
    """A forecasting task. `split_ends` are the end rows of the training, validation and test splits."""

    name: str
    rows: np.ndarray
    split_ends: tuple[int, int, int]
    window: int
    horizon: int

    def get_rows(self, split: int) -> np.ndarray:
        """Return the rows of `split`, preceded by the window that its first forecast needs."""
        start = self.split_ends[split - 1] - self.window if split else 0
        return self.rows[start : self.split_ends[split]]

    def get_windows(self, split: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the input windows and the targets of `split`."""
        return make_forecast_pairs(self.get_rows(split), self.window, self.horizon)


def iter_tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    """Yield the tasks, loading the datasets at the paths in `arguments`."""
    rows = ett.load_dataset(arguments.ett)
    split_ends = (ett.TRAIN_END, ett.VALIDATION_END, ett.TEST_END)
    for window, horizon in (62, 1), (62, 24), (336, 96):
        yield Task("ETTh1", rows, split_ends, window, horizon)
    yield Task("ETTh1, oil temperature only", rows[:, -1:], split_ends, 62, 1)
    millivolts = (np.load(arguments.ecg)["ecg"][:, None] - 1024.0) / 200
    yield Task("ECG, mV²", millivolts, (40_000, 50_000, 70_000), 62, 1)
    pressure = read_second_column(arguments.aeon / "KDD-TSAD_135/135_UCR_Anomaly_InternalBleeding16_TEST.csv")
    yield Task("Blood pressure", pressure, (4500, 5500, 7500), 200, 12)
    power = read_second_column(arguments.aeon / "segmentation/ElectricDevices.csv")
    yield Task("Electric devices", power, (7000, 8000, 11_500), 96, 4)


def read_second_column(path: Path) -> np.ndarray:
    """Return the second column of the CSV file at `path`, with shape `(rows, 1)`."""
    return np.loadtxt(path, delimiter=",", skiprows=1, usecols=[1], ndmin=2)


def compute_ridge_mse(task: Task) -> float:
    """Return the test MSE of per-channel ridge regression, with the penalty that minimizes it.

    Inputs and targets are differences from the last value of the window.
    """

    def make_regression_data(split: int, channel: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = splits[split]
        last_values = x[:, -1:, channel].astype("float64")
        return np.c_[x[:, :-1, channel] - last_values, np.ones(len(x))], y[..., channel] - last_values

    splits = {split: task.get_windows(split) for split in (TRAIN_SPLIT, TEST_SPLIT)}
    errors = []
    for channel in range(task.rows.shape[1]):
        x, y = make_regression_data(TRAIN_SPLIT, channel)
        test_x, test_y = make_regression_data(TEST_SPLIT, channel)
        gram = x.T @ x
        moments = x.T @ y
        penalties = np.logspace(-9, 2, 23) * np.trace(gram) / len(gram)
        solutions = [np.linalg.solve(gram + penalty * np.eye(len(gram)), moments) for penalty in penalties]
        errors.append([np.mean((test_x @ weights - test_y) ** 2) for weights in solutions])
    return float(np.mean(errors, 0).min())


def train_forecaster(task: Task, seed: int) -> keras.Model:
    """Return a `Forecaster` model trained on `task` with `seed`."""
    keras.utils.set_random_seed(seed)
    forecaster = Forecaster(task.horizon)
    forecaster.adapt(task.get_rows(TRAIN_SPLIT))
    model = keras.Sequential([keras.Input((task.window, task.rows.shape[1])), forecaster])
    model.compile("adam", "mse")
    model.fit(*task.get_windows(TRAIN_SPLIT), epochs=EPOCHS, verbose=0)
    return model


def measure_int8_loss_increase(task: Task, model: keras.Model) -> float:
    """Return the relative increase in the test loss of `model` after an int8 export."""
    with tempfile.TemporaryDirectory() as directory:
        data = {"calibration": task.get_rows(TRAIN_SPLIT), "validation": [task.get_rows(TEST_SPLIT)]}
        score = export_tflite(model, Path(directory, "m.tflite"), quantize="int8", verbose=False, **data).task
    return score.file / score.keras - 1


def main() -> None:
    """Print a table of the test MSE of each method, per task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ett", type=Path, help="the path of ETTh1.csv")
    parser.add_argument("ecg", type=Path, help="the path of ecg.dat")
    parser.add_argument("aeon", type=Path, help="the datasets/data directory of the aeon package")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=list(range(3)), help="random seeds, one per run"
    )
    arguments = parser.parse_args()
    print("| Series | Window, horizon | Last value | Ridge | `Forecaster` | Ratio to ridge | int8 increase |")
    print("|---" * 7 + "|")
    for task in iter_tasks(arguments):
        x, y = task.get_windows(TEST_SPLIT)
        models = [train_forecaster(task, seed) for seed in arguments.seeds]
        errors = np.array([np.mean((model.predict(x, 512, verbose=0) - y) ** 2) for model in models])
        last_value_mse = np.mean((x[:, -1:] - y) ** 2)
        ridge_mse = compute_ridge_mse(task)
        print(
            f"| {task.name} | {task.window}, {task.horizon} | {last_value_mse:#.3g} | {ridge_mse:#.3g} | "
            f"{errors.mean():#.3g} | {errors.min() / ridge_mse:.2f} to {errors.max() / ridge_mse:.2f} | "
            f"{100 * measure_int8_loss_increase(task, models[0]):.1f} % |",
            flush=True,
        )


if __name__ == "__main__":
    main()
