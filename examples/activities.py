"""Classify activities from a waist-worn phone's motion, and test the int8 model on other people.

The data is "Smartphone-Based Recognition of Human Activities and Postural Transitions" (HAPT), recorded and
labelled by Reyes-Ortiz et al. (2016), and published in the UCI Machine Learning Repository. There is a copy
at github.com/akashlevy/HATRNet, in data/HAPT_dataset/RawData. This example requires scikit-learn.
"""

import math
from collections.abc import Callable

from common import make_cosine_adam, make_epoch_logger, parse_arguments

import hapt
import keras
import numpy as np
from keras import layers, ops
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import ConfusionMatrixDisplay, accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from keras_tcn_layers import TCN, RandomRotation3D, TFLiteModel, export_tflite, make_windows

LABELS = hapt.ACTIVITIES + hapt.TRANSITIONS
WINDOW = 256
BATCH_SIZE = 64
MAX_Z_SCORE = 4
# Rotations by 30 degrees in both directions about each axis of the sensor.
TILTS = Rotation.from_rotvec(30 * np.vstack([np.eye(3), -np.eye(3)]), degrees=True).as_matrix()


def compute_statistics(x: np.ndarray) -> np.ndarray:
    """Return the random forest's features: five statistics of each channel, over 32, 128 and 256 steps."""
    return np.hstack(
        [
            statistic
            for steps in (x[:, -32:], x[:, -128:], x)
            for statistic in (
                *(steps.mean(1), steps.std(1), steps.min(1), steps.max(1)),
                np.abs(np.diff(steps, axis=1)).mean(1),
            )
        ]
    )


def train_model(x: np.ndarray, y: np.ndarray, epochs: int, seed: int) -> keras.Model:
    """Return a classifier that is trained on randomly rotated windows."""
    keras.utils.set_random_seed(seed)
    normalization = layers.Normalization()
    normalization.adapt(x)
    motion = keras.Input(x.shape[1:], name="motion")
    features = normalization(RandomRotation3D(60)(motion))
    # Walking has far larger values than sitting and standing. Bounding the inputs and the activations leaves
    # enough int8 levels to distinguish those two.
    features = TCN(32, dilations="fit", activation="relu6")(ops.clip(features, -MAX_Z_SCORE, MAX_Z_SCORE))
    model = keras.Model(motion, layers.Dense(len(LABELS), activation="softmax")(features))
    optimizer = make_cosine_adam(3e-3, epochs * math.ceil(len(x) / BATCH_SIZE))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0, callbacks=[make_epoch_logger(f"Seed {seed}")])
    return model


def print_accuracy(
    name: str, predict: Callable[[np.ndarray], np.ndarray], x: np.ndarray, y: np.ndarray
) -> None:
    """Print the accuracy of `predict` on the windows `x`, as recorded and with each of `TILTS`."""
    accuracy = 100 * accuracy_score(y, predict(x))
    tilted = [
        100 * accuracy_score(y, predict((x.reshape(-1, 3) @ tilt.T).reshape(x.shape))) for tilt in TILTS
    ]
    print(f"Test accuracy of {name} (%): {accuracy:.1f}")
    print(f"Tilted by 30 degrees (%): mean {np.mean(tilted):.1f}, worst direction {min(tilted):.1f}")


def main() -> None:
    """Train and export the classifier, and compare it with a random forest on the test subjects."""
    arguments = parse_arguments(__doc__, "the dataset's RawData directory", seed_count=3)
    train, validation, test = (hapt.load_split(arguments.path, subjects) for subjects in hapt.SUBJECT_SPLITS)
    x, y = make_windows(train.recordings, WINDOW, train.intervals, stride=16)
    validation_data = make_windows(validation.recordings, WINDOW, validation.intervals, stride=64)
    test_x, test_y = make_windows(test.recordings, WINDOW, test.intervals, stride=64)

    forest = make_pipeline(FunctionTransformer(compute_statistics), RandomForestClassifier(random_state=0))
    forest.fit(x[::2], y[::2])
    print_accuracy("the random forest", forest.predict, test_x, test_y)

    # The model clips its input to this range, so the int8 input does not need to cover more.
    mean, std = x.mean((0, 1), "float64"), x.std((0, 1), "float64")
    calibration = np.clip(x, mean - MAX_Z_SCORE * std, mean + MAX_Z_SCORE * std, dtype="float32")
    for seed in arguments.seeds:
        model = train_model(x, y, 2 if arguments.quick else 8, seed)
        model_path = arguments.out / "activities.tflite"
        export_tflite(
            model,
            model_path,
            quantize="int8",
            calibration=calibration,
            validation=validation_data,
            labels=LABELS,
        )
        tflite_model = TFLiteModel(model_path)
        print_accuracy("the int8 model", lambda x, run=tflite_model: run(x).argmax(1), test_x, test_y)

    figure = Figure(figsize=(7, 6), layout="constrained")
    ConfusionMatrixDisplay.from_predictions(
        test_y,
        tflite_model(test_x).argmax(1),
        labels=range(len(LABELS)),
        display_labels=LABELS,
        xticks_rotation="vertical",
        colorbar=False,
        cmap="Blues",
        ax=figure.subplots(),
    )
    figure.savefig(arguments.out / "activities.png", dpi=110)
    print(f"Wrote {arguments.out / 'activities.png'}")


if __name__ == "__main__":
    main()
