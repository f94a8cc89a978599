"""Training shared by the keyword examples: from clips of words, and noise, to a streamable audio model."""

from collections.abc import Sequence
from typing import Any

from common import make_cosine_adam, make_epoch_logger

import keras
import numpy as np
from keras import layers

from keras_tcn_layers import TCN, BackgroundNoise, LogMel, RandomGain, concatenate_clips, make_windows


def build_spotter(log_mel: LogMel, noise: Any, class_count: int) -> keras.Model:
    """Build a classifier of one-second windows, which trains on them with added `noise` and a random gain."""
    tcn = TCN([32, 32, 32], dropout=0.1, return_sequences=True)
    return keras.Sequential(
        [
            keras.Input((log_mel.sample_rate, 1), name="sound"),
            BackgroundNoise(noise, snr_db=(0, 35)),
            RandomGain(25),
            log_mel,
            layers.BatchNormalization(momentum=0.95),
            tcn,
            # Crop the steps that depend on padding: they differ per window, so a stream cannot cache them.
            layers.Cropping1D((tcn.receptive_field - 1, 0)),
            # The word may be at any position in the window.
            layers.GlobalMaxPooling1D(),
            layers.Dense(class_count, activation="softmax"),
        ]
    )


def train_spotter(model: keras.Model, clips: Sequence[np.ndarray], classes: Any, epochs: int) -> None:
    """Train `model` on `clips`, which contain one word each and no silence. Class 0 is any other word."""
    window = model.input_shape[1]
    # `BackgroundNoise` fills the silence, so the longer gaps provide windows of noise alone.
    recording, step_classes = concatenate_clips(clips, classes, np.zeros(1), gap=(window // 5, 2 * window))
    # `max_bytes=0` always returns a dataset, which copies the overlapping windows one batch at a time.
    batches, _ = make_windows(
        recording, window, step_classes, stride=window // 10, label_mode="event", max_bytes=0
    )
    model.compile(make_cosine_adam(3e-3, epochs * len(batches)), "sparse_categorical_crossentropy")
    model.fit(batches, epochs=epochs, verbose=0, callbacks=[make_epoch_logger("Training")])
