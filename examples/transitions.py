"""Detect postural transitions, such as sitting down, as events, and test the int8 stream on other people.

The data is that of activities.py, whose --help gives the source and the credit.
"""

import math

from common import make_cosine_adam, make_epoch_logger, parse_arguments

import hapt
import keras
import numpy as np
from keras import layers

from keras_tcn_layers import TCN, RandomRotation3D, evaluate_events, export_tflite, make_windows, tune_trigger

LABELS = ["activity", *hapt.TRANSITIONS]
WINDOW = 256
EVERY = 4
BATCH_SIZE = 64
# A transition with the wrong label is also a false alarm, and these recordings have about 80 per hour.
FALSE_ALARMS_PER_HOUR = 10


def relabel_intervals(split: hapt.Split) -> list[list[hapt.Interval]]:
    """Return the intervals of `split` with the classes of `LABELS`, in which every activity is class 0."""
    return [
        [(start, end, max(label - len(hapt.ACTIVITIES) + 1, 0)) for start, end, label in intervals]
        for intervals in split.intervals
    ]


def train_model(x: np.ndarray, y: np.ndarray, epochs: int) -> keras.Model:
    """Return a classifier of the transition at any position in a window."""
    keras.utils.set_random_seed(0)
    normalization = layers.Normalization()
    normalization.adapt(x)
    tcn = TCN([32, 32, 32], dropout=0.1, return_sequences=True)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:], name="motion"),
            RandomRotation3D(30),
            normalization,
            layers.AveragePooling1D(EVERY),
            tcn,
            layers.Cropping1D((tcn.receptive_field - 1, 0)),
            layers.GlobalMaxPooling1D(),
            layers.Dense(len(LABELS), activation="softmax"),
        ]
    )
    optimizer = make_cosine_adam(3e-3, epochs * math.ceil(len(x) / BATCH_SIZE))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0, callbacks=[make_epoch_logger("Training")])
    return model


def main() -> None:
    """Train the detector, tune its trigger, export it and evaluate the TFLite model."""
    arguments = parse_arguments(__doc__, "the dataset's RawData directory")
    train, validation, test = (hapt.load_split(arguments.path, subjects) for subjects in hapt.SUBJECT_SPLITS)
    x, y = make_windows(train.recordings, WINDOW, relabel_intervals(train), stride=16, label_mode="event")
    model = train_model(x, y, 3 if arguments.quick else 6)

    tuning = evaluate_events(
        model, validation.recordings, relabel_intervals(validation), every=EVERY, sample_rate=hapt.SAMPLE_RATE
    )
    trigger = tune_trigger(tuning.scores, tuning.labels, FALSE_ALARMS_PER_HOUR, tuning.outputs_per_second)
    print(f"Selected {trigger}")
    model_path = arguments.out / "transitions.tflite"
    export_tflite(
        model,
        model_path,
        streaming=True,
        every=EVERY,
        quantize="int8",
        calibration=train.recordings,
        labels=LABELS,
        sample_rate=hapt.SAMPLE_RATE,
        trigger=trigger,
    )

    result = evaluate_events(model_path, test.recordings, relabel_intervals(test))
    print(result)
    print(f"Test events detected with the correct label (%): {100 * (1 - result.misses / result.events):.1f}")
    result.plot().savefig(arguments.out / "transitions.png", dpi=110)
    print(f"Wrote {arguments.out / 'transitions.png'}")


if __name__ == "__main__":
    main()
