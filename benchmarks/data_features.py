"""Time the functions that read, window and evaluate recordings, beside the plain code that they replace.

The data is synthetic. Each figure is the median CPU time of interleaved runs, after one warm-up run. The
baselines do less: they detect no format, find no gaps, and count no errors.
"""

import argparse
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import soundfile
from numpy.lib.stride_tricks import sliding_window_view
from report import format_measurement

from keras_tcn_layers import (
    TCN,
    Forecaster,
    Trigger,
    backtest_forecasts,
    evaluate_events,
    export_tflite,
    make_windows,
    read_recordings,
    tune_trigger,
)

FEATURES = ["ax", "ay", "az", "gx", "gy", "gz"]
WINDOW = 100
HORIZON = 24
STRIDE = 10
FILE_COUNT = 500
PREDICT_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Comparison:
    """A call of this package, and the code that a user would otherwise write."""

    name: str
    run: Callable[[], object]
    baseline_name: str
    run_baseline: Callable[[], object]


def make_log(row_count: int) -> pd.DataFrame:
    """Return a 100 Hz log of random `FEATURES`."""
    log = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, len(FEATURES))), columns=FEATURES)
    return log.round(4).assign(**{"time (s)": np.arange(row_count) / 100})


def make_labels(step_count: int) -> np.ndarray:
    """Return class 1 for 50 of every 500 steps, and otherwise class 0."""
    return (np.arange(step_count) % 500 < 50).astype(int)


def cut_windows(values: np.ndarray, stride: int = 1) -> np.ndarray:
    """Return a view of the `(windows, WINDOW, features)` windows of `values`."""
    return sliding_window_view(values, WINDOW, 0)[::stride].transpose(0, 2, 1)


def predict_windows(model: keras.Model, recordings: list[np.ndarray]) -> np.ndarray:
    """Return the output of `model` for every window of `recordings`. The time includes tracing."""
    model.make_predict_function(force=True)
    return model.predict(np.concatenate(list(map(cut_windows, recordings))), PREDICT_BATCH_SIZE, verbose=0)


def iter_reading_comparisons(directory: Path) -> Iterator[Comparison]:
    """Yield the comparisons of `read_recordings` and `make_windows`. The files are written to `directory`."""
    long_log = make_log(1_000_000)
    long_path = directory / "long.csv"
    long_log.to_csv(long_path, index=False)
    short_text = long_log[:200].to_csv(index=False)
    csv_paths = [directory / f"{index}.csv" for index in range(FILE_COUNT)]
    wav_paths = [path.with_suffix(".wav") for path in csv_paths]
    for csv_path, wav_path in zip(csv_paths, wav_paths, strict=True):
        csv_path.write_text(short_text)
        soundfile.write(wav_path, long_log["ax"][:16_000] / 8, 16_000)
    for name, paths, baseline_name, read_file in (
        ("a CSV file of 1,000,000 rows", [long_path], "`pandas.read_csv`", pd.read_csv),
        (f"{FILE_COUNT} CSV files of 200 rows", csv_paths, "`pandas.read_csv`", pd.read_csv),
        (f"{FILE_COUNT} WAV files of 1 s", wav_paths, "`soundfile.read`", soundfile.read),
    ):
        yield Comparison(
            f"`read_recordings`, {name}",
            lambda paths=paths: read_recordings(paths),
            baseline_name,
            lambda paths=paths, read_file=read_file: list(map(read_file, paths)),
        )
    for name, logs in (
        ("a DataFrame of 1,000,000 rows", [long_log]),
        (f"{FILE_COUNT} DataFrames of 200 rows", [long_log[:200]] * FILE_COUNT),
    ):
        yield Comparison(
            f"`make_windows`, {name}",
            lambda logs=logs: make_windows(logs, WINDOW, [0] * len(logs), stride=STRIDE),
            "`sliding_window_view`",
            lambda logs=logs: np.concatenate(
                [cut_windows(log[FEATURES].to_numpy("float32"), STRIDE) for log in logs]
            ),
        )


def iter_trigger_comparisons() -> Iterator[Comparison]:
    """Yield the comparisons of `Trigger.events` and `tune_trigger`, on softmax scores of 12 classes."""
    labels = make_labels(100_000)
    scores = np.exp(5 * np.eye(12)[labels] + np.random.default_rng(0).normal(size=(len(labels), 12)))
    scores = (scores / scores.sum(1, keepdims=True)).astype("float32")

    def find_rising_edges() -> np.ndarray:
        is_above = pd.DataFrame(scores[:, 1:]).rolling(10).mean().to_numpy() >= 0.5
        return np.argwhere(is_above[1:] & ~is_above[:-1])

    yield Comparison(
        "`Trigger.events`, 100,000 outputs",
        lambda: Trigger(0.5, average=10).events(scores),
        "`DataFrame.rolling`",
        find_rising_edges,
    )
    recordings = np.split(scores, 200)
    candidates = tune_trigger(scores[:1000], labels[:1000]).tried
    yield Comparison(
        "`tune_trigger`, 200 recordings of 500 outputs",
        lambda: tune_trigger(recordings, np.split(labels, len(recordings))),
        "`Trigger.events` per candidate",
        lambda: [trigger.events(x) for trigger in candidates for x in recordings],
    )


def iter_model_comparisons(directory: Path) -> Iterator[Comparison]:
    """Yield the comparisons of `evaluate_events` and `backtest_forecasts`, on untrained models."""
    values = make_log(100_000)[FEATURES].to_numpy("float32")
    inputs = keras.Input((WINDOW, len(FEATURES)))
    detector = keras.Sequential([inputs, TCN(32, dilations="fit"), keras.layers.Dense(2, "softmax")])
    detector_path = directory / "detector.tflite"
    export_tflite(detector, detector_path, streaming=True, verbose=False)
    recordings = np.split(values, np.cumsum(np.random.default_rng(0).integers(500, 1400, 99)))
    labels = [make_labels(len(x)) for x in recordings]
    for name, model in (("Keras", detector), ("TFLite", detector_path)):
        yield Comparison(
            f"`evaluate_events`, {name}, 100,000 steps in 100 recordings",
            lambda model=model: evaluate_events(model, recordings, labels, Trigger(0.9)),
            "`model.predict`",
            lambda: predict_windows(detector, recordings),
        )

    series = values[:20_000]
    layer = Forecaster(HORIZON)
    layer.adapt(series)
    forecaster = keras.Sequential([inputs, layer])
    forecaster_path = directory / "forecaster.tflite"
    export_tflite(forecaster, forecaster_path, streaming=True, verbose=False)

    def backtest_without_traces(model: keras.Model | Path) -> object:
        forecaster.make_predict_function(force=True)
        return backtest_forecasts(model, series)

    for name, model in (("Keras", forecaster), ("TFLite", forecaster_path)):
        yield Comparison(
            f"`backtest_forecasts`, {name}, 20,000 steps",
            lambda model=model: backtest_without_traces(model),
            "`model.predict`",
            lambda: predict_windows(forecaster, [series]),
        )


def measure_comparison(comparison: Comparison, round_count: int) -> tuple[float, float]:
    """Return the median CPU seconds of this package and of the baseline, over `round_count` runs each."""
    samples: tuple[list[float], list[float]] = ([], [])
    for _ in range(1 + round_count):
        for function, durations in zip((comparison.run, comparison.run_baseline), samples, strict=True):
            start = time.process_time()
            function()
            durations.append(time.process_time() - start)
    return statistics.median(samples[0][1:]), statistics.median(samples[1][1:])


def main() -> None:
    """Print a Markdown table of the selected comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure the rows whose name matches this regex")
    parser.add_argument("--rounds", type=int, default=3, help="timing samples per side (default: 3)")
    arguments = parser.parse_args()
    print("| Call | CPU time | Baseline | Speedup |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for comparison in itertools.chain(
            iter_reading_comparisons(directory), iter_trigger_comparisons(), iter_model_comparisons(directory)
        ):
            if re.search(arguments.only, comparison.name):
                seconds, baseline_seconds = measure_comparison(comparison, arguments.rounds)
                print(
                    f"| {comparison.name} | {format_measurement(seconds, 'time')} | "
                    f"{format_measurement(baseline_seconds, 'time')} ({comparison.baseline_name}) | "
                    f"{baseline_seconds / seconds:.2g}× |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
