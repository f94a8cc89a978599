"""Forecast the next 24 hours of bike rentals with 80 % intervals, from the last week and the weather.

The data is hour.csv of Bike Sharing (Fanaee-T and Gama 2013), published in the UCI Machine Learning
Repository. The observed weather stands in for a weather forecast. Repeating the previous week has an MAE of
38.9.
"""

from common import format_scores, make_cosine_adam, make_epoch_logger, parse_arguments

import bike
import keras
import pandas as pd

from keras_tcn_layers import Forecaster, backtest_forecasts

WINDOW = 168
HORIZON = 24
BATCH_SIZE = 64
EPOCHS = 6
# Coprime with 24, so that the test origins cover every hour of the day.
TEST_STRIDE = 5


def train_model(
    train: pd.DataFrame, validation: pd.DataFrame, targets: list[str], seed: int, epochs: int = EPOCHS
) -> keras.Model:
    """Return a calibrated model that forecasts `targets`, and knows the future of all other columns."""
    keras.utils.set_random_seed(seed)
    covariates = [name for name in train.columns if name not in targets]
    forecaster = Forecaster(HORIZON, targets=targets, future_covariates=covariates, quantiles=[0.1, 0.5, 0.9])
    forecaster.adapt(train)
    past = keras.Input((WINDOW, train.shape[1]), name="past")
    future = keras.Input((HORIZON, len(covariates)), name="future")
    model = keras.Model([past, future], forecaster([past, future]))

    x, y = forecaster.make_windows(train, WINDOW)
    model.compile(make_cosine_adam(3e-3, epochs * len(y) // BATCH_SIZE), forecaster.get_loss())
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0, callbacks=[make_epoch_logger(f"Seed {seed}")])
    forecaster.calibrate_intervals(*forecaster.make_windows(validation, WINDOW))
    return model


def main() -> None:
    """Train a model with each seed, and backtest it on the last 90 days."""
    arguments = parse_arguments(__doc__, "the path of hour.csv", seed_count=3)
    frame = bike.load_dataset(arguments.path)
    train, validation, test = bike.split_frame(frame, WINDOW, bike.VALIDATION_HOURS, bike.TEST_HOURS)
    results = []
    for seed in arguments.seeds:
        model = train_model(train, validation, bike.TARGETS, seed, 2 if arguments.quick else EPOCHS)
        results.append(backtest_forecasts(model, test, stride=TEST_STRIDE, seasonal_period=WINDOW))
    model.save(arguments.out / "bike.keras")
    print(results[-1])
    results[-1].plot().savefig(arguments.out / "forecast_bike.png", dpi=110)
    print(f"Wrote {arguments.out / 'forecast_bike.png'}")
    print(f"Coverage of the 80 % interval: {format_scores([result.coverage for result in results])}")
    print(f"Test MAE: {format_scores([result.mae for result in results])}")


if __name__ == "__main__":
    main()
