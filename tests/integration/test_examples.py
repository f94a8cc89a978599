"""Run each example with `--quick` on synthetic data in the file formats of the real datasets."""

import itertools
import re
import runpy
import sys

import numpy as np
import pytest
import scipy.io
import scipy.io.wavfile

from tests.support.oracle import make_random_array, run_python, tensorflow_only
from tests.support.paths import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"
pytestmark = [pytest.mark.examples, tensorflow_only, pytest.mark.filterwarnings("ignore")]


def write_ett(directory, row_count=14_400):
    values = np.sin(np.arange(row_count)[:, None] / 4 + np.arange(7))
    lines = ["date,a,b,c,d,e,f,g", *(f"{i}," + ",".join(map(str, row)) for i, row in enumerate(values))]
    (directory / "ett.csv").write_text("\n".join(lines))
    return directory / "ett.csv"


def write_bike_rentals(directory):
    """Write rentals with a daily cycle, which is absent on the days that are not working days."""
    days, hours = np.divmod(np.arange(180 * 24), 24)
    is_working_day = np.random.default_rng(0).random(180)[days] < 0.7
    rentals = 60 + 50 * np.sin(hours * np.pi / 12) * is_working_day
    columns = [np.datetime64("2011-01-01") + days, hours, 1 * is_working_day, rentals, rentals]
    lines = [",".join(map(str, row)) + ",1,0.5,0.5,0.1" for row in zip(*columns, strict=True)]
    header = "dteday,hr,workingday,casual,registered,weathersit,temp,hum,windspeed"
    (directory / "hour.csv").write_text("\n".join([header, *lines]))
    return directory / "hour.csv"


def write_chorales(directory):
    """Write chorales that cycle through six chords of four notes."""
    chords = np.tile(np.eye(6, 22, dtype="uint8"), 4)
    piano_rolls = np.empty((1, 200), object)
    for i in range(200):
        piano_rolls[0, i] = chords[np.arange(i, i + 9 + i % 4) % 6]
    scipy.io.savemat(
        directory / "jsb.mat", {f"{split}data": piano_rolls for split in ("train", "valid", "test")}
    )
    return directory / "jsb.mat"


def write_ts_files(directory, name, make_series):
    """Write the UCR dataset `name`. `make_series(i)` returns the channels and the label of series `i`."""
    for split, indices in (("TRAIN", range(180)), ("TEST", range(180, 270))):
        lines = [
            ":".join([*(",".join(map(str, row)) for row in channels), str(label)])
            for channels, label in map(make_series, indices)
        ]
        (directory / f"{name}_{split}.ts").write_text("@classLabel true\n@data\n" + "\n".join(lines))
    return directory


def write_vowels(directory):
    return write_ts_files(
        directory,
        "JapaneseVowels",
        lambda i: (make_random_array(12, 7 + i % 5, seed=i) + 3 * np.eye(12)[:, [i % 9]], i % 9 + 1),
    )


def write_sinusoids(directory):
    return write_ts_files(
        directory, "ItalyPowerDemand", lambda i: ([np.sin(i + np.arange(24) * (1 + i % 5) / 2)], i % 5)
    )


def write_tones(directory):
    """Write WAV files in which each digit is a tone of a different frequency."""
    for digit, take in itertools.product(range(10), range(20)):
        audio = 8000 * np.sin(np.arange(3000 + 50 * take) * (digit + 1) / 4)
        scipy.io.wavfile.write(directory / f"{digit}_tone_{take}.wav", 8000, audio.astype("int16"))
    return directory


def write_wake_words(directory):
    """Write rising chirps as the wake word, falling ones as another word, and white noise at 44.1 kHz."""
    times = np.arange(6400) / 16000
    for word, direction in ("jarvis", 1), ("alexa", -1):
        word_directory = directory / "wake-word-benchmark/audio" / word
        word_directory.mkdir(parents=True)
        for take in range(10):
            chirp = 8000 * np.sin(2 * np.pi * (1000 + 5 * take) * times**2 + 4000 * times)[::direction]
            scipy.io.wavfile.write(
                word_directory / f"{take}.wav", 16000, np.pad(chirp, 12000).astype("int16")
            )
    (directory / "ESC-50/audio").mkdir(parents=True)
    for fold in range(1, 6):
        noise = make_random_array(100_000, seed=fold) / 10
        scipy.io.wavfile.write(directory / f"ESC-50/audio/{fold}-1-A-0.wav", 44100, noise)
    return directory


def write_gestures(directory):
    """Write logs in which each gesture is an oscillation of a different frequency."""
    header = ",".join(f"{sensor}_{axis}" for sensor in ("accel_ms2", "gyro_degs") for axis in "xyz")
    for class_index, (label, file_count, steps) in enumerate(
        [("negative", 2, 15_000), ("flippendo", 30, 250), ("wingardium", 30, 250)]
    ):
        (directory / label).mkdir()
        for take in range(file_count):
            rows = make_random_array(steps, 6, seed=take) + 2 * np.sin(
                np.arange(steps)[:, None] * class_index / 8
            )
            np.savetxt(directory / f"{label}/{take}.csv", rows, "%.3f", ",", header=header, comments="")
    return directory


def write_pump_logs(directory):
    """Write logs in which the flow drops for the last 100 seconds."""
    header = "datetime;Accelerometer1RMS;Accelerometer2RMS;Current;Pressure;Temperature;Thermocouple;Voltage"
    (directory / "valve1").mkdir()
    times = np.datetime64("2020-03-09T10:00:00") + np.arange(400)
    is_fault = np.repeat([0, 1], [300, 100])
    for take in range(6):
        rows = make_random_array(400, 8, seed=take) - np.outer(is_fault, 4 * np.eye(8)[7])
        lines = [";".join(map(str, [t, *row, y])) for t, row, y in zip(times, rows, is_fault, strict=True)]
        (directory / f"valve1/{take}.csv").write_text(
            "\n".join([f"{header};Volume Flow RateRMS;anomaly", *lines])
        )
    return directory


def write_hapt(directory):
    """Write one recording per subject, in which each class is an oscillation of a different frequency."""
    classes = np.arange(12).reshape(2, 6).T.ravel()  # Activities alternate with transitions.
    lengths = np.tile([400, 100], 6)
    ends = np.cumsum(lengths)
    wave = np.sin(np.cumsum(np.repeat(classes + 1, lengths) / 24 + 0.2 * (np.repeat(classes, lengths) > 5)))
    rows = []
    for subject in range(1, 31):
        for seed, sensor in enumerate(("acc", "gyro"), 2 * subject):
            values = wave[:, None] + 0.1 * make_random_array(len(wave), 3, seed=seed)
            np.savetxt(directory / f"{sensor}_exp{subject:02}_user{subject:02}.txt", values, "%.3f")
        rows += zip([subject] * 12, [subject] * 12, classes + 1, ends - lengths + 1, ends, strict=True)
    np.savetxt(directory / "labels.txt", rows, "%d")
    return directory


def run_example(name, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    monkeypatch.setattr(sys, "argv", [name, "--quick", *map(str, arguments)])
    runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")


# The comments give the score of the best constant prediction.
@pytest.mark.parametrize(
    ("name", "write_dataset", "min_score", "max_score"),
    [
        ("compare_families", None, 0, 0.2),  # 0.63
        ("demo", None, 0, 0.1),
        ("hybrid", None, 0, 0.1),
        ("forecast_ett", write_ett, 0, 0.2),  # 1
        ("forecast_bike", write_bike_rentals, 0, 4),  # 18; the linear path scores 8
        ("quantize_ett", write_ett, 0, 0.2),
        ("adding_problem", None, 0, 0.05),  # 0.167
        ("copy_memory", None, 0, 0.4),  # 0.83 with the correct timing
        ("jsb_chorales", write_chorales, 0, 5),  # 10.8
        ("japanese_vowels", write_vowels, 90, 100),  # 11 %
        ("classify_ucr", write_sinusoids, 90, 100),  # 20 %
        ("pump_faults", write_pump_logs, 0.9, 1),  # 0.5
        ("gestures", write_gestures, 80, 100),  # Almost no events
        ("activities", write_hapt, 60, 100),  # 15 %
        ("transitions", write_hapt, 50, 100),
        ("keyword_spotter", write_tones, 90, 100),
        ("wake_word", write_wake_words, 0, 0),  # 100 % missed
    ],
)
def test_example_learns_and_writes_plot(
    tmp_path, monkeypatch, capsys, name, write_dataset, min_score, max_score
):
    dataset_arguments = [write_dataset(tmp_path)] if write_dataset else []
    run_example(name, monkeypatch, "--out", tmp_path, *dataset_arguments)
    scores = re.findall(r"(?:Test [^:\n]*|test MSE): ([\d.e-]+)", capsys.readouterr().out)
    assert scores and all(min_score <= float(score) <= max_score for score in scores), scores
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    if name == "keyword_spotter":
        assert '"seven"' in (tmp_path / "firmware/tcn_keyword.c").read_text()


def test_missing_or_invalid_series_and_audio_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="Cannot find ItalyPowerDemand_TRAIN"):
        run_example("classify_ucr", monkeypatch, "--out", tmp_path, tmp_path)
    with pytest.raises(SystemExit, match="missing values"):
        run_example(
            "classify_ucr",
            monkeypatch,
            "--out",
            tmp_path,
            write_ts_files(tmp_path, "ItalyPowerDemand", lambda i: ([[np.nan]], 1)),
        )
    scipy.io.wavfile.write(tmp_path / "1_tone_0.wav", 8000, np.zeros(100, "int16"))
    with pytest.raises(SystemExit, match="Expected files named"):
        run_example("keyword_spotter", monkeypatch, "--out", tmp_path, tmp_path)
    scipy.io.wavfile.write(tmp_path / "1_tone_1.wav", 16000, np.zeros(100, "int16"))
    with pytest.raises(SystemExit, match="8000 Hz"):
        run_example("keyword_spotter", monkeypatch, "--out", tmp_path, tmp_path)


def test_short_or_malformed_ett_file_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="14,400"):
        run_example("forecast_ett", monkeypatch, "--out", tmp_path, write_ett(tmp_path, 100))
    (tmp_path / "ett.csv").write_text("date;a\n1;2")
    with pytest.raises(SystemExit, match="as published"):
        run_example("forecast_ett", monkeypatch, "--out", tmp_path, tmp_path / "ett.csv")


def test_multi_worker_weights_match_single_process(tmp_path):
    result = run_python(EXAMPLES_DIRECTORY / "distributed.py", "--quick", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-5
    assert (tmp_path / "distributed.tflite").exists()


MIRRORED_SCRIPT = """
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
import keras
from keras_tcn_layers import TCN
from tests.support.oracle import assert_close, make_random_array

def train_weights(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((12, 3)), TCN([4, 4], kernel_regularizer="l2", seed=0)])
        model.compile("sgd", "mse")
    model.fit(make_random_array(32, 12, 3), make_random_array(32, 4), 8, shuffle=False, verbose=0)
    return model.get_weights()

mirrored = train_weights(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
for actual, expected in zip(mirrored, train_weights(tf.distribute.get_strategy())):
    assert_close(actual, expected, 1e-5)
"""


def test_mirrored_strategy_weights_match_single_device():
    result = run_python("-c", MIRRORED_SCRIPT)
    assert result.returncode == 0, result.stderr
