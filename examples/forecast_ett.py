"""Forecast the next 96 hours of ETTh1's seven channels, export, and evaluate the TFLite model.

The data is that of Zhou et al. (AAAI 2021), published at github.com/zhouhaoyi/ETDataset in
ETT-small/. Repeating the previous day has an MSE of 0.512, and DLinear 0.375.

There are two models: `Forecaster`, which streams, and a custom model, which requires full windows.
"""

import itertools

from common import (
    format_scores,
    make_cosine_adam,
    make_epoch_logger,
    make_forecast_pairs,
    parse_arguments,
    plot_lines,
)

import ett
import keras
import numpy as np
from keras import layers, ops

from keras_tcn_layers import TCN, Forecaster, TFLiteModel, export_tflite

WINDOW = 336
HORIZON = 96
CHANNELS = 7
BATCH_SIZE = 16


def build_forecaster_model(train_rows: np.ndarray) -> keras.Model:
    """Build a model from a `Forecaster` adapted to `train_rows`."""
    forecaster = Forecaster(HORIZON)
    forecaster.adapt(train_rows)
    return keras.Sequential([keras.Input((WINDOW, CHANNELS), name="past"), forecaster])


def build_custom_model(train_rows: np.ndarray) -> keras.Model:
    """Build a model that shares one network across channels, to reduce overfitting. Ignores `train_rows`."""
    past = keras.Input((WINDOW, CHANNELS), name="past")
    series = ops.reshape(ops.transpose(past, (0, 2, 1)), (-1, WINDOW))
    # The mean drifts over the months, so forecast the change from the window's mean.
    window_mean = ops.mean(series, axis=1, keepdims=True)
    centered = series - window_mean
    features = layers.Concatenate()([TCN(16, dropout=0.1)(ops.expand_dims(centered, -1)), centered])
    future = layers.Dense(HORIZON, kernel_initializer="zeros")(features) + window_mean
    return keras.Model(past, ops.transpose(ops.reshape(future, (-1, CHANNELS, HORIZON)), (0, 2, 1)))


# For each model: its label, the stem of its output files, and its builder.
MODELS = [
    ("Forecaster", "ett_with_forecaster", build_forecaster_model),
    ("custom", "ett_by_hand", build_custom_model),
]


def main() -> None:
    """Train and export each model with each seed, and report the test MSE."""
    arguments = parse_arguments(__doc__, "the path of ETTh1.csv", seed_count=3)
    rows = ett.load_dataset(arguments.path)
    epochs = 1 if arguments.quick else 3
    stride = 20 if arguments.quick else 1
    splits = (WINDOW, ett.TRAIN_END), (ett.TRAIN_END, ett.VALIDATION_END), (ett.VALIDATION_END, ett.TEST_END)
    train, validation, (x, y) = (
        [array[::stride] for array in make_forecast_pairs(rows[start - WINDOW : stop], WINDOW, HORIZON)]
        for start, stop in splits
    )
    hours = np.arange(-168, HORIZON)
    lines = {"actual": (hours, np.concatenate([x[0, -168:, 0], y[0, :, 0]]))}
    scores: dict[str, list[float]] = {}
    for (name, file_stem, build_model), seed in itertools.product(MODELS, arguments.seeds):
        keras.utils.set_random_seed(seed)
        model = build_model(rows[: ett.TRAIN_END])
        model.compile(make_cosine_adam(1e-3, epochs * len(train[0]) // BATCH_SIZE), "mse")
        callbacks = [
            keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True),
            make_epoch_logger(f"{name}, seed {seed}"),
        ]
        model.fit(
            *train, BATCH_SIZE, epochs, validation_data=tuple(validation), verbose=0, callbacks=callbacks
        )
        path = arguments.out / f"{file_stem}.tflite"
        model.save(path.with_suffix(".keras"))
        export_tflite(model, path, verbose=False)
        forecast = TFLiteModel(path)(x)
        scores.setdefault(name, []).append(float(np.mean((forecast - y) ** 2)))
        lines[name] = hours[168:], forecast[0, :, 0]
    plot_lines(
        arguments.out / "forecast_ett.png",
        lines,
        xlabel="hours",
        title="The first test window, first channel",
    )
    previous_day = np.tile(x[:, -24:], (1, HORIZON // 24, 1))
    print(f"Baseline MSE, repeating the previous day: {np.mean((previous_day - y) ** 2):.3f}")
    for name, model_scores in scores.items():
        print(f"Test MSE of the TFLite model, {name}: {format_scores(model_scores)}")


if __name__ == "__main__":
    main()
