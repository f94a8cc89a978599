"""Train a detector of two gestures on motion-sensor logs, and export it as firmware sources.

The data is published at github.com/jewang/gesture-demo (Apache 2.0), whose author recorded and labelled it:
one directory per gesture, and one of background motion. Each gesture's recordings, and each background
recording, are split into 50 % for training, 20 % for tuning the trigger and 30 % for testing.
"""

import math
from pathlib import Path

from common import make_cosine_adam, make_epoch_logger, parse_arguments

import keras
import numpy as np
from keras import layers

from keras_tcn_layers import (
    TCN,
    concatenate_clips,
    evaluate_events,
    export_tflite,
    make_windows,
    read_recordings,
    tune_trigger,
)

LABELS = ["negative", "flippendo", "wingardium"]
COLUMNS = [f"{sensor}_{axis}" for sensor in ("accel_ms2", "gyro_degs") for axis in "xyz"]
SAMPLE_RATE = 120
WINDOW = 256
EVERY = 4
BATCH_SIZE = 32


def load_recordings(directory: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return training, tuning and test recordings with their labels: gestures between background motion."""
    try:
        logs = [read_recordings(directory / label, COLUMNS).values() for label in LABELS]
    except ValueError as error:
        raise SystemExit(str(error)) from None
    backgrounds, *gestures = ([log.to_numpy("float32") for log in class_logs] for class_logs in logs)
    recordings = []
    for start, stop in (0, 0.5), (0.5, 0.7), (0.7, 1):
        background_parts, gesture_parts = (
            [x[round(start * len(x)) : round(stop * len(x))] for x in group]
            for group in (backgrounds, gestures)
        )
        clips = [clip for class_clips in gesture_parts for clip in class_clips]
        classes = [label for label, class_clips in enumerate(gesture_parts, 1) for _ in class_clips]
        recordings.append(concatenate_clips(clips, classes, background_parts))
    return recordings


def main() -> None:
    """Train the classifier, tune its trigger, export it and evaluate the TFLite model."""
    arguments = parse_arguments(__doc__, "the directory that has one subdirectory per class")
    (train, train_labels), tuning, test = load_recordings(arguments.path)
    output_directory = arguments.out
    epochs = 2 if arguments.quick else 3
    x, y = make_windows(train, WINDOW, train_labels, stride=8 if arguments.quick else 4, label_mode="event")

    keras.utils.set_random_seed(0)
    normalization = layers.Normalization()
    normalization.adapt(train[None])
    tcn = TCN([16, 16, 16], dropout=0.1, return_sequences=True)
    model = keras.Sequential(
        [
            keras.Input((WINDOW, len(COLUMNS)), name="motion"),
            normalization,
            layers.AveragePooling1D(EVERY),  # Downsample: hand motion is far below the sample rate.
            tcn,
            layers.Cropping1D((tcn.receptive_field - 1, 0)),
            layers.GlobalMaxPooling1D(),
            layers.Dense(len(LABELS), activation="softmax"),
        ]
    )
    model.compile(
        make_cosine_adam(4e-3, epochs * math.ceil(len(x) / BATCH_SIZE)), "sparse_categorical_crossentropy"
    )
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0, callbacks=[make_epoch_logger("Training")])

    validation = evaluate_events(model, *tuning, every=EVERY, sample_rate=SAMPLE_RATE)
    trigger = tune_trigger(validation.scores, validation.labels, 0, validation.outputs_per_second)
    trigger.plot().savefig(output_directory / "gestures_trigger.png", dpi=110)
    print(f"Selected {trigger}")
    export_tflite(
        model,
        output_directory / "gestures.tflite",
        streaming=True,
        every=EVERY,
        quantize="auto",
        calibration=train,
        columns=COLUMNS,
        labels=LABELS,
        sample_rate=SAMPLE_RATE,
        trigger=trigger,
        c_dir=output_directory / "firmware",
    )
    result = evaluate_events(output_directory / "gestures.tflite", *test)
    print(result)
    print(f"Test events detected with the correct label (%): {100 * (1 - result.misses / result.events):.1f}")
    result.plot().savefig(output_directory / "gestures.png", dpi=110)
    print(f"Wrote {output_directory / 'gestures.png'}")


if __name__ == "__main__":
    main()
