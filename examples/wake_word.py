"""Train a detector of the wake word "jarvis", export it as int8 firmware, and test it in noise.

`path` is a directory that contains clones of two repositories:

- github.com/Picovoice/wake-word-benchmark (Picovoice; Apache 2.0) has crowd-sourced recordings of six wake
  words. The other five are the negative examples. Of every five files, three are for training, one is for
  tuning the trigger, and one is for testing. The speakers are not identified, so the splits share them.
- github.com/karolpiczak/ESC-50 (Piczak 2015; CC BY-NC 3.0) has environmental sounds. Folds 1 to 3 are the
  training noise, fold 4 is for tuning, and fold 5 is for testing.
"""

from dataclasses import dataclass
from pathlib import Path

from common import parse_arguments

import keras
import numpy as np
from spotting import build_spotter, train_spotter

from keras_tcn_layers import (
    LogMel,
    concatenate_clips,
    evaluate_events,
    export_tflite,
    read_recordings,
    tune_trigger,
)

WAKE_WORD = "jarvis"
SAMPLE_RATE = 16000
# One output per 20 ms.
EVERY = 320
FALSE_ALARMS_PER_HOUR = 2


@dataclass(frozen=True)
class Word:
    """A recording of one word.

    Attributes:
        audio: The samples, with shape `(samples,)`.
        start: The index of the word's first sample.
        stop: The index after its last sample.
        label: 1 for the wake word, and 0 for another.
    """

    audio: np.ndarray
    start: int
    stop: int
    label: int

    @property
    def speech(self) -> np.ndarray:
        """The samples of the word, without the surrounding silence."""
        return self.audio[self.start : self.stop]


def read_audio(source: Path) -> dict[Path, np.ndarray]:
    """Return the samples at `SAMPLE_RATE` of each mono file in the glob `source`."""
    try:
        recordings = read_recordings(source, sample_rate=SAMPLE_RATE)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    return {path: table["channel_0"].to_numpy("float32") for path, table in recordings.items()}


def read_words(directory: Path) -> list[Word]:
    """Read the benchmark's recordings. A word is taken to span the central 99.8 % of its file's energy."""
    words = []
    for path, audio in read_audio(directory / "wake-word-benchmark/audio/*/*").items():
        energy = np.cumsum(audio**2, dtype="float64")
        start, stop = np.searchsorted(energy, [0.001 * energy[-1], 0.999 * energy[-1]])
        words.append(Word(audio, start, stop, int(path.parent.name == WAKE_WORD)))
    return words


def read_noise(directory: Path, pattern: str) -> list[np.ndarray]:
    """Read the ESC-50 files whose names match `pattern`, without their zero padding."""
    return [np.trim_zeros(audio) for audio in read_audio(directory / "ESC-50/audio" / pattern).values()]


def join_words(words: list[Word], noise: list[np.ndarray] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return one recording of `words`, and its labels. Each word gets one of `noise`, at 10 dB SNR."""
    rng = np.random.default_rng(0)
    clips = [word.audio for word in words]
    if noise:
        for index, word in enumerate(words):
            segment = np.resize(noise[rng.integers(len(noise))], len(word.audio))
            power_ratio = np.mean(word.speech**2) / max(np.mean(segment**2), 1e-12)
            clips[index] = word.audio + segment * np.sqrt(power_ratio / 10)
    labels = [[(word.start, word.stop, 1)] if word.label else 0 for word in words]
    return concatenate_clips(clips, labels, np.zeros(1), gap=SAMPLE_RATE // 2)


def train_model(words: list[Word], noise: list[np.ndarray]) -> keras.Model:
    """Return a detector that is trained on `words`, with `noise` added."""
    # There are five times as many recordings of other words.
    words = words + 4 * [word for word in words if word.label]
    keras.utils.set_random_seed(0)
    # Resampling attenuates the noise near the Nyquist frequency, which would distinguish it from speech.
    model = build_spotter(LogMel(SAMPLE_RATE, max_frequency=7200), noise, class_count=2)
    train_spotter(model, [word.speech for word in words], [word.label for word in words], epochs=3)
    return model


def main() -> None:
    """Train the detector, tune its trigger in noise, export it, and test the TFLite model."""
    arguments = parse_arguments(__doc__, "the directory that contains wake-word-benchmark and ESC-50")
    directory = arguments.path
    words = read_words(directory)
    training_words = [word for index, word in enumerate(words) if index % 5 < 3]
    tuning_words, test_words = words[3::5], words[4::5]
    if arguments.quick:
        training_words = training_words[:: 1 + len(training_words) // 100]
    # The first clip of each source recording gives about an hour of noise.
    model = train_model(training_words, read_noise(directory, "[123]-*-A-*.wav"))

    noise = read_noise(directory, "4-*.wav")
    noisy_audio, classes = join_words(tuning_words, noise)
    tuning = evaluate_events(model, [noisy_audio, np.concatenate(noise)], [classes, 0], every=EVERY)
    trigger = tune_trigger(tuning.scores, tuning.labels, FALSE_ALARMS_PER_HOUR, tuning.outputs_per_second)
    print(f"Selected {trigger}")

    model_path = arguments.out / "wake_word.tflite"
    # The export verifies the model on part of this audio, so about half of the words are the wake word.
    calibration_words = [word for word in tuning_words if word.label][:25] + tuning_words[::15]
    clean_audio = join_words(calibration_words)[0]
    export_tflite(
        model,
        model_path,
        streaming=True,
        every=EVERY,
        quantize="int8",
        calibration=[join_words(calibration_words, noise)[0], clean_audio, clean_audio / 10],
        labels=["other", WAKE_WORD],
        trigger=trigger,
        c_dir=arguments.out / "firmware",
    )

    noise = read_noise(directory, "5-*.wav")
    clean_audio, classes = join_words(test_words)
    print(f"Noise alone:\n{evaluate_events(model_path, np.concatenate(noise), None)}")
    conditions = {
        "clean": clean_audio,
        "20 dB quieter": clean_audio / 10,
        "at 10 dB SNR": join_words(test_words, noise)[0],
    }
    for condition, audio in conditions.items():
        result = evaluate_events(model_path, audio, classes)
        print(f"Test words missed, {condition} (%): {100 * result.misses / result.events:.1f}\n{result}")
    result.plot().savefig(arguments.out / "wake_word.png", dpi=110)
    print(f"Wrote {arguments.out / 'wake_word.png'}")


if __name__ == "__main__":
    main()
