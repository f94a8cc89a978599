"""Classify nine speakers from utterances of 7 to 29 steps, with padding and masking.

The data is that of Kudo, Toyama and Shimbo (1999), who labelled it; the .ts files are published at
github.com/aeon-toolkit/aeon in aeon/datasets/data/. A fully convolutional network scores 99.3 %.
"""

import math

from common import format_scores, make_cosine_adam, make_epoch_logger, parse_arguments, plot_lines

import keras
import numpy as np
import ucr

from keras_tcn_layers import TCN

BATCH_SIZE = 16


def main() -> None:
    """Train one model per seed and report the test accuracy."""
    arguments = parse_arguments(
        __doc__, "the directory of JapaneseVowels_TRAIN.ts and _TEST.ts", seed_count=3
    )
    (train_series, y), (test_series, test_y) = ucr.load_dataset(arguments.path, "JapaneseVowels")
    train_rows = np.concatenate(train_series)
    mean = train_rows.mean(0)
    std = train_rows.std(0)
    x, test_x = (
        keras.utils.pad_sequences(
            [(series - mean) / std for series in split], dtype="float32", padding="post"
        )
        for split in (train_series, test_series)
    )
    epochs = 4 if arguments.quick else 60
    loss_curves = {}
    accuracies = []
    for seed in arguments.seeds:
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [
                keras.Input((None, x.shape[-1])),
                keras.layers.Masking(),
                TCN([128, 128], normalization="batch", dropout=0.2, return_sequences=True),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(9, activation="softmax"),
            ]
        )
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
        model.compile(make_cosine_adam(3e-3, epochs * math.ceil(len(x) / BATCH_SIZE)), loss)
        history = model.fit(
            x, np.eye(9)[y], BATCH_SIZE, epochs, verbose=0, callbacks=[make_epoch_logger(f"Seed {seed}", 20)]
        )
        loss_curves[f"seed {seed}"] = history.history["loss"]
        accuracies.append(100 * np.mean(model.predict(test_x, verbose=0).argmax(-1) == test_y))
    plot_lines(arguments.out / "japanese_vowels.png", loss_curves, xlabel="epoch", ylabel="training loss")
    print(f"Test accuracy (%): {format_scores(accuracies)}")


if __name__ == "__main__":
    main()
