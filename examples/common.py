"""Helpers shared by the examples: argument parsing, synthetic data, training, logging and plotting."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_tcn_layers import make_windows

type Batch = tuple[np.ndarray, np.ndarray]


def parse_arguments(
    description: str | None, path_help: str | None = None, seed_count: int = 0
) -> argparse.Namespace:
    """Parse an example's command line and create its output directory.

    Args:
        description: The text that `--help` prints.
        path_help: The help text of a positional dataset `path`, or None to omit that argument.
        seed_count: The default number of `--seeds`, or 0 to omit that option.

    Returns:
        The parsed arguments. With `--quick`, only the first seed is kept.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if path_help:
        parser.add_argument("path", type=Path, help=path_help)
    if seed_count:
        parser.add_argument(
            "--seeds", type=int, nargs="+", default=list(range(seed_count)), help="random seeds, one per run"
        )
    parser.add_argument("--out", type=Path, default=Path("out"), help="output directory (default: out)")
    parser.add_argument("--quick", action="store_true", help="smoke test: fewer epochs or an easier task")
    arguments = parser.parse_args()
    if path_help and not arguments.path.exists():
        parser.error(f"'{arguments.path}' does not exist; expected {path_help}")
    if seed_count and arguments.quick:
        arguments.seeds = arguments.seeds[:1]
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def make_forecast_pairs(series: np.ndarray, window: int, horizon: int) -> Batch:
    """Return every `window` steps of a `(steps, features)` series, and the next `horizon` steps of each."""
    segments, _ = make_windows(series, window + horizon)
    return segments[:, :window], segments[:, window:]


def generate_sinusoids(steps: int, seed: int = 0) -> np.ndarray:
    """Return a `(steps, 1)` sum of a daily and a weekly sinusoid, with a noise floor of 0.010 MSE."""
    t = np.arange(steps)
    noise = np.random.default_rng(seed).normal(0, 0.1, steps)
    return (np.sin(2 * np.pi * t / 24) + 0.5 * np.sin(2 * np.pi * t / 168) + noise)[:, None]


def iter_batches(
    generate_batch: Callable[[np.random.Generator, int], Batch], batch_size: int, seed: int
) -> Iterator[Batch]:
    """Yield `generate_batch(rng, batch_size)` indefinitely.

    No example repeats, so the training loss is also a validation loss.
    """
    rng = np.random.default_rng([seed, 0])
    while True:
        yield generate_batch(rng, batch_size)


def make_cosine_adam(peak_rate: float, total_steps: int, **kwargs: Any) -> keras.optimizers.Optimizer:
    """Return Adam with a learning rate that warms up to `peak_rate` and decays to zero at `total_steps`."""
    warmup_steps = total_steps // 20 + 1
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, total_steps - warmup_steps + 1, warmup_target=peak_rate, warmup_steps=warmup_steps
    )
    return keras.optimizers.Adam(schedule, **kwargs)


def make_epoch_logger(label: str, interval: int = 1) -> keras.callbacks.Callback:
    """Return a callback that prints `label` and the metrics every `interval` epochs."""

    def print_metrics(epoch: int, logs: dict[str, float]) -> None:
        if (epoch + 1) % interval == 0:
            metrics = " ".join(f"{name} {value:.4g}" for name, value in logs.items())
            print(f"{label}, epoch {epoch + 1}: {metrics}", flush=True)

    return keras.callbacks.LambdaCallback(on_epoch_end=print_metrics)


def fit_batches(
    model: keras.Model, batches: Iterator[Batch], epochs: int, steps_per_epoch: int, seed: int
) -> list[float]:
    """Train `model` on `batches` and return the loss of each epoch. `seed` only labels the log."""
    callbacks = [make_epoch_logger(f"Seed {seed}")]
    history = model.fit(
        batches, epochs=epochs, steps_per_epoch=steps_per_epoch, verbose=0, shuffle=False, callbacks=callbacks
    )
    return history.history["loss"]


def format_scores(scores: Sequence[float]) -> str:
    """Format the mean and range of `scores`, which has one value per seed."""
    if len(scores) == 1:
        return f"{scores[0]:.4g}"
    return f"{statistics.mean(scores):.4g} ({min(scores):.4g} to {max(scores):.4g}, {len(scores)} seeds)"


def plot_lines(path: Path, lines: dict[str, Any], **axes_settings: Any) -> None:
    """Save a plot to `path`. `lines` maps each label to `y` or to a tuple `(x, y)`."""
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        coordinates = line if isinstance(line, tuple) else (line,)
        axes.plot(*coordinates, label=label, linewidth=1.3)
    axes.set(**axes_settings)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")
