"""Train, stream and export a TCN followed by an LSTM and attention over a window of 48 steps.

The LSTM and attention depend on the whole window, so the stream caches the TCN's outputs and recomputes
only those two layers.
"""

from common import (
    format_scores,
    generate_sinusoids,
    make_cosine_adam,
    make_epoch_logger,
    make_forecast_pairs,
    parse_arguments,
    plot_lines,
)

import keras
import numpy as np
from keras import layers

from keras_tcn_layers import TCN, Stream, TFLiteModel, export_tflite

WINDOW = 48


def build_hybrid_model() -> keras.Model:
    """Build a one-step forecaster from a TCN, an LSTM and multi-head attention."""
    past = keras.Input((WINDOW, 1), name="past")
    h = layers.LSTM(16, return_sequences=True)(TCN([16, 16], return_sequences=True)(past))
    attended = layers.MultiHeadAttention(2, 8)(h[:, -1:], h)
    return keras.Model(past, layers.Dense(1, name="forecast")(h[:, -1] + attended[:, 0]))


def main() -> None:
    """Train one model per seed, then export the last one and compare it with the Keras stream."""
    arguments = parse_arguments(__doc__, seed_count=3)
    series = generate_sinusoids(4000 + WINDOW)
    epochs = 1 if arguments.quick else 15
    test_losses = []
    x, y = make_forecast_pairs(series, WINDOW, 1)
    recording = series[None, 3000:-1]
    targets = y[3000:, 0]
    for seed in arguments.seeds:
        keras.utils.set_random_seed(seed)
        model = build_hybrid_model()
        model.compile(make_cosine_adam(4e-3, epochs * 94), "mse")
        model.fit(
            x[:3000], y[:3000, 0], epochs=epochs, verbose=0, callbacks=[make_epoch_logger(f"Seed {seed}", 5)]
        )
        stream = Stream(model)
        keras_forecast = stream(recording)[0, stream.warmup :]
        test_losses.append(float(np.mean((keras_forecast - targets) ** 2)))
    export_tflite(model, arguments.out / "hybrid.tflite", streaming=True)
    forecast = TFLiteModel(arguments.out / "hybrid.tflite")(recording)[0, stream.warmup :]
    lines = {"actual": targets[:200, 0], "TFLite stream": forecast[:200, 0]}
    plot_lines(
        arguments.out / "hybrid.png", lines, xlabel="step", title="TCN, LSTM and attention, one step ahead"
    )
    print(f"Maximum difference, TFLite against Keras: {np.abs(forecast - keras_forecast).max():.1e}")
    print(f"Test MSE, streamed: {format_scores(test_losses)}")


if __name__ == "__main__":
    main()
