"""The copy-memory task of Bai, Kolter and Koltun (2018): repeat ten digits 1,000 steps later.

Guessing the digits has a loss of 0.0204, and the paper's TCN 3.5e-5.
"""

from functools import partial

from common import fit_batches, format_scores, iter_batches, make_cosine_adam, parse_arguments, plot_lines

import keras
import numpy as np

from keras_tcn_layers import TCN

DELAY = 1000
DIGIT_COUNT = 10
BATCH_SIZE = 8


def generate_batch(rng: np.random.Generator, batch_size: int, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """Return inputs and targets. An input is digits (1 to 8), then blanks (0), then markers (9).

    The target is blank except for its last `DIGIT_COUNT` steps, which repeat the digits.
    """
    x, y = np.zeros((2, batch_size, delay + 2 * DIGIT_COUNT), "int8")
    digits = rng.integers(1, 9, (batch_size, DIGIT_COUNT))
    x[:, :DIGIT_COUNT] = digits
    x[:, -DIGIT_COUNT - 1 :] = 9
    y[:, -DIGIT_COUNT:] = digits
    return x[..., None], y


def main() -> None:
    """Train one model per seed and report the test loss and the sequence accuracy."""
    arguments = parse_arguments(__doc__, seed_count=3)
    epochs = 1 if arguments.quick else 14
    steps_per_epoch = 750 if arguments.quick else 250
    delay = 5 if arguments.quick else DELAY
    block_count = 2 if arguments.quick else 8
    batch_generator = partial(generate_batch, delay=delay)
    test_x, test_y = batch_generator(np.random.default_rng([0, 1]), 1000)

    loss_curves = {}
    losses = []
    accuracies = []
    for seed in arguments.seeds:
        keras.utils.set_random_seed(seed)
        tcn = TCN([10] * block_count, kernel_size=8, return_sequences=True)
        model = keras.Sequential([keras.Input((delay + 2 * DIGIT_COUNT, 1)), tcn, keras.layers.Dense(10)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(make_cosine_adam(5e-3, epochs * steps_per_epoch, global_clipnorm=1.0), loss)
        batches = iter_batches(batch_generator, BATCH_SIZE, seed)
        loss_curves[f"seed {seed}"] = fit_batches(model, batches, epochs, steps_per_epoch, seed)
        losses.append(model.evaluate(test_x, test_y, verbose=0))
        predictions = model.predict(test_x, verbose=0)[:, -DIGIT_COUNT:].argmax(-1)
        accuracies.append(100 * (predictions == test_y[:, -DIGIT_COUNT:]).all(1).mean())
        print(f"Seed {seed}: test loss {losses[-1]:.2e}, sequence accuracy {accuracies[-1]:.1f} %")

    xlabel = f"epoch ({steps_per_epoch} steps each)"
    plot_lines(arguments.out / "copy_memory.png", loss_curves, yscale="log", xlabel=xlabel, ylabel="loss")
    print(f"Test loss: {format_scores(losses)}; all ten digits correct (%): {format_scores(accuracies)}")


if __name__ == "__main__":
    main()
