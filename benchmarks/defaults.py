"""Compare the test scores of `TCN(32)` and keras-tcn, with a `Dense` head, default Adam and few epochs.

"Fitted" uses dilations="fit", and "Small initial weights" the initializer of the paper's code. The examples
that load the datasets describe them.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from common import generate_sinusoids, make_forecast_pairs

import digits
import ett
import keras
import numpy as np
import tcn
import ucr

from keras_tcn_layers import TCN, LogMel

LAYER_FACTORIES = {
    "Ours": lambda: TCN(32),
    "Fitted": lambda: TCN(32, dilations="fit"),
    "Small initial weights": lambda: TCN(
        32, kernel_initializer=keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    ),
    "keras-tcn": lambda: tcn.TCN(32),
}
type Split = tuple[np.ndarray, np.ndarray]


def embed_in_noise(clips: list[np.ndarray], sample_rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return each of `clips` at a random offset in one second of low-amplitude noise."""
    windows = rng.normal(0, 1e-3, (len(clips), sample_rate, 1)).astype("float32")
    for window, clip in zip(windows, (clip[:sample_rate] for clip in clips), strict=True):
        start = rng.integers(sample_rate - len(clip) + 1)
        window[start : start + len(clip)] += clip
    return windows


def iter_tasks(arguments: argparse.Namespace) -> Iterator[tuple[str, Split, Split, int, int]]:
    """Yield each task's name, training data, test data, batch size and epoch count."""
    rng = np.random.default_rng(0)
    sample_rate, splits = digits.load_dataset(arguments.digits, range(5, 10**6), range(5))
    frame_splits = [
        (keras.ops.convert_to_numpy(LogMel(sample_rate)(embed_in_noise(x, sample_rate, rng))), y)
        for x, y in splits
    ]
    train_frames = frame_splits[0][0]
    mean = train_frames.mean((0, 1))
    std = train_frames.std((0, 1))
    train, test = (((x - mean) / std, y) for x, y in frame_splits)
    yield "Spoken digits, %", train, test, 32, 8
    for name in ("ArrowHead", "GunPoint", "ItalyPowerDemand"):
        train, test = ((np.stack(x), y) for x, y in ucr.load_dataset(arguments.ucr, name))
        yield f"{name}, %", train, test, 16, 70
    x, y = make_forecast_pairs(generate_sinusoids(4064), 64, 1)
    yield "The demo's task, MSE", (x[:3000], y[:3000, 0]), (x[3000:], y[3000:, 0]), 32, 5
    x, y = make_forecast_pairs(ett.load_dataset(arguments.ett)[: ett.VALIDATION_END], 96, 1)
    train_size = ett.TRAIN_END - 96
    yield (
        "ETTh1 an hour ahead, MSE",
        (x[:train_size], y[:train_size, 0]),
        (x[train_size:], y[train_size:, 0]),
        32,
        3,
    )


def compute_test_scores(
    layer_name: str, train: Split, test: Split, batch_size: int, epochs: int, seeds: list[int]
) -> list[float]:
    """Return the test accuracy in percent, or the test MSE, of `layer_name` for each of `seeds`."""
    x, y = train
    test_x, test_y = test
    is_classification = y.ndim == 1

    def build_model() -> keras.Model:
        head = (
            keras.layers.Dense(int(y.max()) + 1, "softmax")
            if is_classification
            else keras.layers.Dense(y.shape[1])
        )
        return keras.Sequential([keras.Input(x.shape[1:]), LAYER_FACTORIES[layer_name](), head])

    # Reuse one model and reset its weights per seed, so that it is traced only once.
    model = build_model()
    model.compile("adam", "sparse_categorical_crossentropy" if is_classification else "mse")
    model.optimizer.build(model.trainable_weights)
    initial_optimizer_state = [variable.numpy() for variable in model.optimizer.variables]
    scores = []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        model.set_weights(build_model().get_weights())
        model.optimizer.set_weights(initial_optimizer_state)
        for _ in range(epochs):
            for indices in np.split(np.random.permutation(len(x)), range(batch_size, len(x), batch_size)):
                model.train_on_batch(x[indices], y[indices])
        predictions = model.predict(test_x, verbose=0)
        if is_classification:
            scores.append(100 * np.mean(predictions.argmax(1) == test_y))
        else:
            scores.append(np.mean((predictions - test_y) ** 2))
    return scores


def main() -> None:
    """Print a table of the mean score and its standard error, per task and layer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="the directory of the Free Spoken Digit Dataset")
    parser.add_argument("ucr", type=Path, help="a directory that contains the UCR datasets")
    parser.add_argument("ett", type=Path, help="the path of ETTh1.csv")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=list(range(5)), help="random seeds, one per run"
    )
    arguments = parser.parse_args()
    print("| Task |", " | ".join(LAYER_FACTORIES), "|\n" + "|---" * (1 + len(LAYER_FACTORIES)) + "|")
    for name, *task in iter_tasks(arguments):
        scores_by_layer = [
            compute_test_scores(layer_name, *task, arguments.seeds) for layer_name in LAYER_FACTORIES
        ]
        cells = (
            f"{np.mean(scores):#.3g} ± {np.std(scores, ddof=1) / len(scores) ** 0.5:.1g}"
            for scores in scores_by_layer
        )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
