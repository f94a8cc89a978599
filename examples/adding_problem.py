"""The adding problem of Bai, Kolter and Koltun (2018): sum the two marked values among 600.

A constant prediction has an MSE of 0.167, and the paper's TCN 5.8e-5.
"""

from functools import partial

from common import fit_batches, format_scores, iter_batches, make_cosine_adam, parse_arguments, plot_lines

import keras
import numpy as np

from keras_tcn_layers import TCN

SEQUENCE_LENGTH = 600
BATCH_SIZE = 32
FILTERS = 24
KERNEL_SIZE = 8
DILATIONS = [2**i for i in range(8)]
STEPS_PER_EPOCH = 500


def generate_batch(
    rng: np.random.Generator, batch_size: int, length: int = SEQUENCE_LENGTH
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(batch_size, length, 2)` values and markers, and the sum of each sequence's marked values."""
    x = np.zeros((batch_size, length, 2), "float32")
    x[..., 0] = rng.random((batch_size, length))
    marker_indices = rng.random((batch_size, length)).argpartition(2)[:, :2]
    np.put_along_axis(x[..., 1], marker_indices, 1, axis=1)
    return x, (x[..., 0] * x[..., 1]).sum(1, keepdims=True)


def main() -> None:
    """Train one model per seed and report the test MSE."""
    arguments = parse_arguments(__doc__, seed_count=5)
    epochs = 1 if arguments.quick else 24
    length = 12 if arguments.quick else SEQUENCE_LENGTH
    dilations = [1] if arguments.quick else DILATIONS
    batch_generator = partial(generate_batch, length=length)
    test_x, test_y = batch_generator(np.random.default_rng([0, 1]), 1000)

    loss_curves = {}
    test_losses = []
    for seed in arguments.seeds:
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [keras.Input((length, 2)), TCN(FILTERS, KERNEL_SIZE, dilations), keras.layers.Dense(1)]
        )
        model.compile(make_cosine_adam(1.5e-3, epochs * STEPS_PER_EPOCH, global_clipnorm=1.0), "mse")
        batches = iter_batches(batch_generator, BATCH_SIZE, seed)
        loss_curves[f"seed {seed}"] = fit_batches(model, batches, epochs, STEPS_PER_EPOCH, seed)
        test_losses.append(model.evaluate(test_x, test_y, verbose=0))
        print(f"Seed {seed}: test MSE {test_losses[-1]:.2e}")

    xlabel = f"epoch ({STEPS_PER_EPOCH} steps each)"
    plot_lines(arguments.out / "adding_problem.png", loss_curves, yscale="log", xlabel=xlabel, ylabel="MSE")
    print(f"Test MSE: {format_scores(test_losses)}")


if __name__ == "__main__":
    main()
