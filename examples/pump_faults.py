"""Detect pump faults with an int8 denoising autoencoder, trained and calibrated on normal data only.

The data is SKAB (Katser and Kozitsin 2020), from github.com/waico/SKAB. Each of its 20 valve recordings has
one fault. Every second recording is held out for testing. Of the others, only the rows before the fault are
used: six recordings for training, and four for tuning the trigger.
"""

from collections.abc import Sequence
from pathlib import Path

from common import parse_arguments

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from sklearn.metrics import roc_auc_score

from keras_tcn_layers import (
    TCN,
    Trigger,
    evaluate_events,
    export_tflite,
    make_windows,
    read_recordings,
    tune_trigger,
)

# A valve fault changes these sensors. The others drift between recordings, so their errors are not scored.
SCORED_SENSORS = ["Pressure", "Volume Flow RateRMS"]
SENSORS = [
    *SCORED_SENSORS,
    *("Accelerometer1RMS", "Accelerometer2RMS", "Current", "Temperature", "Thermocouple", "Voltage"),
]
WINDOW = 32
SAMPLE_RATE = 1
FALSE_ALARMS_PER_HOUR = 2


def read_normal_rows(paths: Sequence[Path]) -> list[pd.DataFrame]:
    """Return the sensor values before the first fault of each log at `paths`."""
    return [log.loc[log["anomaly"].cummax() == 0, SENSORS] for log in read_recordings(paths).values()]


def train_autoencoder(x: np.ndarray, copy_count: int, seed: int) -> keras.Model:
    """Train on `copy_count` corrupted copies of the normal windows `x`, and return the scoring model."""
    keras.utils.set_random_seed(seed)
    normalization = layers.Normalization()
    normalization.adapt(x)
    inputs = keras.Input((WINDOW, len(SENSORS)))
    normalized = normalization(inputs)
    code = layers.Dense(1)(TCN(8, dilations="fit")(normalized))
    error = layers.GlobalAveragePooling1D()(normalized) - layers.Dense(len(SENSORS))(code)
    autoencoder = keras.Model(inputs, error)
    autoencoder.compile(keras.optimizers.Adam(3e-3), "mse")
    # Random offsets on a quarter of the sensors must appear in the error, so the code ignores them.
    rng = np.random.default_rng(seed)
    shape = (copy_count, len(x), len(SENSORS))
    offsets = rng.normal(0, 2, shape) * (rng.random(shape) < 0.25)
    corrupted = x + offsets[:, :, None] * x.std((0, 1), "float64")
    autoencoder.fit(np.concatenate(corrupted), np.concatenate(offsets), batch_size=64, verbose=0)
    return keras.Model(inputs, ops.sum(ops.square(error[:, : len(SCORED_SENSORS)]), -1, keepdims=True))


def build_mahalanobis_model(x: np.ndarray, sensor_count: int) -> keras.Model:
    """Return the baseline: the squared Mahalanobis distance of the first sensors' means from those of `x`."""
    means = x[..., :sensor_count].mean(1, "float64")
    whitening = np.linalg.inv(np.linalg.cholesky(np.cov(means.T))).T
    inputs = keras.Input((WINDOW, len(SENSORS)))
    deviation = layers.GlobalAveragePooling1D()(inputs)[:, :sensor_count] - np.float32(means.mean(0))
    whitened = ops.matmul(deviation, np.float32(whitening))
    return keras.Model(inputs, ops.sum(ops.square(whitened), -1, keepdims=True))


def select_trigger(model: keras.Model, normal_logs: list[pd.DataFrame]) -> Trigger:
    """Return the trigger that raises about `FALSE_ALARMS_PER_HOUR` alarms on data like `normal_logs`."""
    scores = evaluate_events(model, normal_logs, None).scores
    return tune_trigger(scores, false_alarms_per_hour=FALSE_ALARMS_PER_HOUR, outputs_per_second=SAMPLE_RATE)


def main() -> None:
    """Train, tune and export the detector, and compare it with the baselines on the held-out recordings."""
    arguments = parse_arguments(__doc__, "SKAB's data directory, which contains valve1 and valve2", 3)
    paths = sorted(arguments.path.glob("valve[12]/*.csv"), key=lambda x: (x.parent, len(x.name), x.name))
    if len(paths) < 4:
        raise SystemExit(
            f"Expected at least 4 files valve[12]/*.csv in '{arguments.path}'. Found {len(paths)}."
        )
    tuning_paths = paths[::6]
    train = read_normal_rows([path for path in paths[::2] if path not in tuning_paths])
    tuning = read_normal_rows(tuning_paths)
    test = read_recordings(paths[1::2])
    x, _ = make_windows(train, WINDOW)

    def evaluate_model(name: str, model: keras.Model | Path, trigger: Trigger) -> None:
        result = evaluate_events(model, test, "anomaly", trigger, sample_rate=SAMPLE_RATE, columns=SENSORS)
        auc = roc_auc_score(np.concatenate(result.labels), np.concatenate(result.scores).ravel())
        print(f"Test AUC of {name}: {auc:.3f}\n{result}")
        if detected_count := result.events - result.misses:
            print(f"Alarms per detected fault: {1 + result.false_alarms / detected_count:.2f}\n")
        if isinstance(model, Path):
            result.plot().savefig(arguments.out / "pump_faults.png", dpi=110)

    for sensor_count in (len(SENSORS), len(SCORED_SENSORS)):
        baseline = build_mahalanobis_model(x, sensor_count)
        evaluate_model(
            f"the Mahalanobis distance of {sensor_count} sensors", baseline, select_trigger(baseline, tuning)
        )
    for seed in arguments.seeds:
        model = train_autoencoder(x, 2 if arguments.quick else 10, seed)
        trigger = select_trigger(model, tuning)
        path = arguments.out / "pump_faults.tflite"
        export_tflite(model, path, streaming=True, quantize="int8", calibration=train, trigger=trigger)
        evaluate_model(f"the Keras model, seed {seed}", model, trigger)
        evaluate_model(f"the int8 model, seed {seed}", path, trigger)


if __name__ == "__main__":
    main()
