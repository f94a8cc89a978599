"""Classify short series with one configuration, on three datasets of the UCR archive (Dau et al. 2019).

The files are published at github.com/aeon-toolkit/aeon in aeon/datasets/data/. ResNet's accuracies
are those of Ismail Fawaz et al. (2019).
"""

from common import format_scores, make_cosine_adam, parse_arguments, plot_lines

import keras
import numpy as np
import ucr
from keras import layers

from keras_tcn_layers import TCN

RESNET_ACCURACIES = {"ArrowHead": 84.5, "GunPoint": 99.1, "ItalyPowerDemand": 96.3}
BATCH_SIZE = 16
STEPS_PER_EPOCH = 100


def apply_time_warp(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the single-channel series of `x`, each with a small random piecewise-linear time warp."""
    time = np.arange(x.shape[1])
    knots = np.linspace(0, time[-1], 5)
    warped = []
    for series in x:
        positions = np.interp(time, knots, rng.normal(knots, 0.02 * len(time)))
        warped.append(np.interp(positions, time, series[:, 0]))
    return np.stack(warped)[..., None]


def append_slope(x: np.ndarray, train_x: np.ndarray) -> np.ndarray:
    """Append the slope of `x` as a second channel, scaled by its standard deviation in `train_x`.

    The slope of a smooth series is small, so the network would be slow to learn it.
    """
    return np.concatenate([x, np.gradient(x, axis=1) / np.gradient(train_x, axis=1).std()], -1)


def build_classifier(input_shape: tuple[int, int], class_count: int) -> keras.Model:
    """Build a non-causal TCN classifier. Global pooling makes it invariant to a pattern's position."""
    series = keras.Input(input_shape)
    h = TCN(32, 5, padding="same", normalization="batch", return_sequences=True)(series)
    pooled = layers.Concatenate()([layers.GlobalAveragePooling1D()(h), layers.GlobalMaxPooling1D()(h)])
    return keras.Model(series, layers.Dense(class_count, activation="softmax")(pooled))


def main() -> None:
    """Train one model per dataset and seed, and report the test accuracy."""
    arguments = parse_arguments(
        __doc__, "the directory of each dataset's _TRAIN.ts and _TEST.ts", seed_count=3
    )
    epochs = 2 if arguments.quick else 10
    dataset_names = ["ItalyPowerDemand"] if arguments.quick else list(RESNET_ACCURACIES)
    loss_curves = {}
    mean_accuracies = []
    for name in dataset_names:
        (train_series, y), (test_series, test_y) = ucr.load_dataset(arguments.path, name)
        x = np.stack(train_series)
        targets = keras.utils.to_categorical(y)
        accuracies = []
        for seed in arguments.seeds:
            keras.utils.set_random_seed(seed)
            model = build_classifier((x.shape[1], 2), targets.shape[1])
            loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
            model.compile(make_cosine_adam(3e-3, epochs * STEPS_PER_EPOCH), loss)
            # Repeat the series, so that every dataset has the same number of full batches.
            indices = np.arange(BATCH_SIZE * STEPS_PER_EPOCH) % len(x)
            augmented = append_slope(apply_time_warp(x[indices], np.random.default_rng(seed)), x)
            history = model.fit(augmented, targets[indices], BATCH_SIZE, epochs, verbose=0)
            loss_curves[name] = history.history["loss"]
            predictions = model.predict(append_slope(np.stack(test_series), x), verbose=0).argmax(-1)
            accuracies.append(100 * np.mean(predictions == test_y))
        print(f"{name}: {format_scores(accuracies)}; ResNet {RESNET_ACCURACIES[name]}", flush=True)
        mean_accuracies.append(np.mean(accuracies))
    plot_lines(arguments.out / "classify_ucr.png", loss_curves, xlabel="epoch", ylabel="training loss")
    print(f"Test accuracy (%), mean over datasets: {np.mean(mean_accuracies):.1f}")


if __name__ == "__main__":
    main()
