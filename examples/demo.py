"""Forecast the next value of two noisy sinusoids, export the model, and run the TFLite model."""

from common import (
    generate_sinusoids,
    make_cosine_adam,
    make_epoch_logger,
    make_forecast_pairs,
    parse_arguments,
    plot_lines,
)

import keras
import numpy as np

from keras_tcn_layers import TCN, TFLiteModel, export_tflite


def main() -> None:
    """Train, export and evaluate the forecaster."""
    arguments = parse_arguments(__doc__)
    keras.utils.set_random_seed(0)
    x, y = make_forecast_pairs(generate_sinusoids(4064), window=64, horizon=1)
    y = y[:, 0]
    epochs = 1 if arguments.quick else 12

    model = keras.Sequential([keras.Input((64, 1), name="past"), TCN(32), keras.layers.Dense(1)])
    model.compile(make_cosine_adam(2e-3, epochs * 94), "mse")
    model.fit(x[:3000], y[:3000], epochs=epochs, verbose=0, callbacks=[make_epoch_logger("Training")])
    model.save(arguments.out / "demo.keras")
    export_tflite(model, arguments.out / "demo.tflite")

    forecast = TFLiteModel(arguments.out / "demo.tflite")(x[3000:])
    lines = {"actual": y[3000:3200, 0], "forecast": forecast[:200, 0]}
    plot_lines(
        arguments.out / "demo.png", lines, xlabel="step", title="One-step forecast of the TFLite model"
    )
    print(f"Test MSE of the TFLite model: {np.mean((forecast - y[3000:]) ** 2):.4f} (noise floor: 0.0100)")


if __name__ == "__main__":
    main()
