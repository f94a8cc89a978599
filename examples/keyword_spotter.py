"""Train a keyword spotter on WAV files of spoken digits, and export firmware sources that accept PCM audio.

The data is the Free Spoken Digit Dataset of Zohar Jackson and its contributors (CC BY-SA 4.0), published at
github.com/Jakobovski/free-spoken-digit-dataset. Each speaker's takes 0 to 4 are for testing, 5 to 9 for
tuning the trigger, and the rest for training.

The background class is learned from synthetic noise and from partial words. For a real deployment, use
recorded noise and add other speech, as `wake_word.py` does.
"""

from common import parse_arguments

import digits
import keras
import numpy as np
from spotting import build_spotter, train_spotter

from keras_tcn_layers import LogMel, concatenate_clips, evaluate_events, export_tflite, tune_trigger

LABELS = ["no word", *digits.WORDS]
# A misclassified word counts as a false alarm, and these recordings have about 2,200 words per hour.
FALSE_ALARMS_PER_HOUR = 30


def generate_noise(length: int, sample_rate: int, seed: int) -> np.ndarray:
    """Return `(length, 1)` samples of quiet noise, whose level and color change every five seconds."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=length)
    for segment in np.split(noise, range(0, length, 5 * sample_rate)[1:]):
        filter_length = rng.integers(1, 6)
        kernel = np.full(filter_length, 10 ** rng.uniform(-3.7, -2.7) / filter_length**0.5)
        segment[:] = np.convolve(segment, kernel)[: len(segment)]
    return noise[:, None].astype("float32")


def make_recording(split: digits.Split, sample_rate: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the clips of `split` in noise, 1 to 1.4 s apart, and the class of each sample."""
    clips, spoken_digits = split
    gap = sample_rate, int(1.4 * sample_rate)
    audio, classes = concatenate_clips(clips, spoken_digits + 1, np.zeros(1), gap=gap, seed=seed)
    return audio + generate_noise(len(audio), sample_rate, seed), classes


def main() -> None:
    """Train the classifier, tune its trigger, export it and evaluate the TFLite model."""
    arguments = parse_arguments(__doc__, "the directory of the dataset's .wav files")
    training_takes = range(10, 20 if arguments.quick else 10**6)
    sample_rate, splits = digits.load_dataset(arguments.path, training_takes, range(5, 10), range(5))
    (clips, spoken_digits), tuning_split, test_split = splits

    keras.utils.set_random_seed(0)
    noise = np.split(generate_noise(100 * sample_rate, sample_rate, seed=0), 20)
    model = build_spotter(LogMel(sample_rate), noise, len(LABELS))
    train_spotter(model, clips, spoken_digits + 1, epochs=5)
    model.save(arguments.out / "keyword.keras")

    tuning_audio, classes = make_recording(tuning_split, sample_rate, seed=1)
    tuning = evaluate_events(model, tuning_audio, classes)
    trigger = tune_trigger(tuning.scores, tuning.labels, FALSE_ALARMS_PER_HOUR, tuning.outputs_per_second)
    trigger.plot().savefig(arguments.out / "keyword_trigger.png", dpi=110)
    print(f"Selected {trigger}")

    model_path = arguments.out / "keyword.tflite"
    export_tflite(
        model,
        model_path,
        streaming=True,
        quantize="int8",
        calibration=tuning_audio,
        labels=LABELS,
        trigger=trigger,
        c_dir=arguments.out / "firmware",
    )
    result = evaluate_events(model_path, *make_recording(test_split, sample_rate, seed=2))
    print(result)
    print(f"Test words detected with the correct label (%): {100 * (1 - result.misses / result.events):.1f}")
    result.plot(time_range=(0, 15)).savefig(arguments.out / "keyword_spotter.png", dpi=110)
    print(f"Wrote {arguments.out / 'keyword_spotter.png'}")


if __name__ == "__main__":
    main()
