"""Compare `Forecaster` with gradient boosting and ridge regression, all given the same covariates.

The bike rentals are hour.csv of Bike Sharing (Fanaee-T and Gama 2013), from the UCI repository. The
electricity demand is `vic_elec` of tsibbledata (O'Hara-Wild et al. 2022), published as vic_electricity.csv
at github.com/skforecast/skforecast-datasets. The air pollution is Beijing PM2.5 (Liang et al. 2015),
published as pollution.csv at github.com/jbrownlee/Datasets. Observed weather stands in for a forecast.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from common import format_scores

import bike
import numpy as np
import pandas as pd
from forecast_bike import HORIZON, TEST_STRIDE, WINDOW, train_model
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from keras_tcn_layers import Forecaster, backtest_forecasts

DAY = 24
MAX_BOOSTING_ROWS = 150_000

# `([past, future], y)`.
type Windows = tuple[list[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Task:
    """Hourly data whose first columns are `targets`. The other columns are future covariates."""

    name: str
    frame: pd.DataFrame
    targets: list[str]
    validation_length: int = 90 * DAY
    test_length: int = 365 * DAY


def load_electricity(path: Path) -> pd.DataFrame:
    """Return the hourly demand in Victoria, with the temperature and the local calendar."""
    table = pd.read_csv(path, index_col="Time", parse_dates=True)
    table = table[["Demand", "Temperature", "Holiday"]].resample("h").mean()
    times = table.index.tz_convert("Australia/Melbourne")
    table = table.assign(saturday=times.weekday == 5, sunday=times.weekday == 6)
    return bike.add_hour_columns(table, times.hour)


def load_pollution(path: Path) -> pd.DataFrame:
    """Return the hourly PM2.5 concentration in Beijing, with the weather. Missing values remain NaN."""
    table = pd.read_csv(path)
    frame = table[["pm2.5", "DEWP", "TEMP", "PRES"]].assign(wind=np.log1p(table["Iws"]), rain=table["Ir"] > 0)
    return bike.add_hour_columns(frame.join(pd.get_dummies(table["cbwd"])), table["hour"])


def iter_tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    """Yield a task for each path in `arguments`."""
    if arguments.bike:
        frame = bike.load_dataset(arguments.bike)
        yield Task("Bike rentals", frame, bike.TARGETS, bike.VALIDATION_HOURS, bike.TEST_HOURS)
    if arguments.electricity:
        yield Task("Electricity demand", load_electricity(arguments.electricity), ["Demand"])
    if arguments.pollution:
        yield Task("PM2.5", load_pollution(arguments.pollution), ["pm2.5"])


def compute_ridge_mae(splits: list[Windows]) -> float:
    """Return the test MAE of ridge regression on all inputs, with the penalty that is best on validation."""
    inputs = [np.hstack([array.reshape(len(y), -1) for array in x]) for x, y in splits]
    labels = [y.reshape(len(y), -1) for _, y in splits]
    scaler = StandardScaler().fit(inputs[0])
    inputs = [scaler.transform(x) for x in inputs]
    errors = []
    for penalty in 10.0 ** np.arange(1, 6):
        model = Ridge(penalty).fit(inputs[0], labels[0])
        errors.append([np.abs(model.predict(inputs[split]) - labels[split]).mean() for split in (1, 2)])
    return float(min(errors)[1])


def make_boosting_rows(windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and labels of each pair of a window and a forecast step."""
    (past, future), y = windows
    history = past[..., : y.shape[-1]]
    window_features = np.hstack(
        [history[:, -2], history[:, -3], history.mean(1), past[:, -1], past[:, -DAY:].mean(1)]
    )
    step_counts = np.arange(1, HORIZON + 1)[:, None]
    features = [
        np.broadcast_to(step_counts, (len(y), HORIZON, 1)),
        future,
        future.cumsum(1) / step_counts,
        past[:, -DAY:],
        # The targets at the same hour of each earlier day.
        *np.split(history[:, :-DAY], WINDOW // DAY - 1, axis=1),
        np.repeat(window_features[:, None], HORIZON, 1),
    ]
    return np.concatenate(features, -1).reshape(len(y) * HORIZON, -1), y.reshape(len(y) * HORIZON, -1)


def compute_boosting_mae(splits: list[Windows]) -> float:
    """Return the test MAE of gradient boosting, with the loss that is best on validation."""
    (x, y), *held_out = map(make_boosting_rows, splits)
    rows = np.random.default_rng(0).permutation(len(x))[:MAX_BOOSTING_ROWS]
    errors = []
    for loss in "squared_error", "absolute_error":
        regressor = HistGradientBoostingRegressor(loss=loss, max_iter=300, random_state=0)
        target_errors = []
        for target in range(y.shape[1]):
            validation_x, validation_y = held_out[0]
            regressor.fit(x[rows], y[rows, target], X_val=validation_x, y_val=validation_y[:, target])
            target_errors.append(
                [np.abs(regressor.predict(inputs) - labels[:, target]).mean() for inputs, labels in held_out]
            )
        errors.append(np.mean(target_errors, 0).tolist())
    return min(errors)[1]


def main() -> None:
    """Print a table of the test MAE of each method, per task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bike", type=Path, help="the path of hour.csv")
    parser.add_argument("--electricity", type=Path, help="the path of vic_electricity.csv")
    parser.add_argument("--pollution", type=Path, help="the path of pollution.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="random seeds, one per run")
    arguments = parser.parse_args()
    lines = ["| Series | Ridge | Gradient boosting | Linear path | `Forecaster` | Coverage |"]
    lines.append("|---" * 6 + "|")
    for task in iter_tasks(arguments):
        train, validation, test = bike.split_frame(
            task.frame, WINDOW, task.validation_length, task.test_length
        )
        layer = Forecaster(HORIZON, future_covariates=list(train.columns[len(task.targets) :]))
        splits = [
            layer.make_windows(frame, WINDOW, stride)
            for frame, stride in ((train, 1), (validation, TEST_STRIDE), (test, TEST_STRIDE))
        ]
        results = [
            backtest_forecasts(train_model(train, validation, task.targets, seed), test, stride=TEST_STRIDE)
            for seed in arguments.seeds
        ]
        lines.append(
            f"| {task.name} | {compute_ridge_mae(splits):.4g} | {compute_boosting_mae(splits):.4g} | "
            f"{results[0].baselines['linear_path'].mae:.4g} | {format_scores([r.mae for r in results])} | "
            f"{format_scores([100 * r.coverage for r in results])} |"
        )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
