"""No recording is dropped silently, and the data checks are robust to outliers and rounding."""

import itertools
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile
from keras import layers

from keras_tcn_layers import ExportError, LogMel, export_tflite, read_recordings
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.tflite.datasets import loader
from keras_tcn_layers.tflite.datasets.loader import DatasetLoader
from keras_tcn_layers.tflite.datasets.profile import DataProfile
from keras_tcn_layers.tflite.datasets.training_statistics import check_training_statistics
from tests.support.data_specs import make_data_spec

WINDOW = 10


def load_recordings(data, padding=None):
    return DatasetLoader(make_data_spec(WINDOW, 2, padding), "calibration").load_data(data).recordings


def make_rows(row_count):
    return np.random.default_rng(row_count).normal(size=(row_count, 2))


def build_audio_model(training_audio):
    log_mel = LogMel(8000, bands=8)
    normalization = layers.Normalization()
    normalization.adapt(log_mel(np.float32(training_audio)))
    head = [layers.GlobalAveragePooling1D(), layers.Dense(2, "softmax")]
    return keras.Sequential([keras.Input((4000, 1)), log_mel, normalization, *head])


@pytest.fixture
def clips(tmp_path):
    """Write noise clips of 4,000 samples and tone clips of 3,990, and return both padded with silence."""
    rng = np.random.default_rng(0)
    padded_clips = np.zeros((8, 4000, 1))
    for index in range(8):
        is_tone = index % 2
        audio = rng.normal(0, 0.02, 4000) + is_tone * 0.3 * np.sin(np.arange(4000))
        audio[:1500] = 0
        padded_clips[index, :, 0] = audio
        soundfile.write(
            tmp_path / f"{'tone' if is_tone else 'noise'}_{index}.wav", audio[10 * is_tone :], 8000
        )
    return padded_clips


def test_short_clips_are_padded_for_calibration(tmp_path, clips):
    with pytest.warns(DataWarning, match=r"4 of 8 recordings.*tone_1\.wav' \(3,990 steps\).*padded"):
        export_tflite(
            build_audio_model(clips), tmp_path / "model.tflite", calibration=tmp_path, verbose=False
        )
    data_spec = make_data_spec(WINDOW, 2)
    audio_input = replace(data_spec.inputs[0], shape=(1,))
    data_spec = replace(data_spec, inputs=(audio_input,), window=4000, sample_rate=8000)
    with pytest.warns(DataWarning):
        recordings = DatasetLoader(data_spec, "calibration").load_data(str(tmp_path / "tone*.wav")).recordings
    np.testing.assert_allclose(recordings.get_rows(0).reshape(4, 4000, 1), clips[1::2], atol=1e-4)


def test_short_labelled_clips_raise_with_their_names(tmp_path, clips):
    validation = read_recordings(tmp_path), [0] * 4 + [1] * 4
    with pytest.raises(ExportError, match=r"`validation`, 4 of 8 recordings.*tone_1\.wav"):
        export_tflite(build_audio_model(clips), tmp_path / "model.tflite", validation=validation)


def test_model_trained_on_unscaled_pcm_is_rejected_with_wav_files(tmp_path, clips):
    model = build_audio_model(np.rint(clips[::2] * 2**15))
    with pytest.raises(ExportError, match="trained on unscaled 16-bit PCM"):
        export_tflite(model, tmp_path / "model.tflite", calibration=str(tmp_path / "noise*.wav"))


@pytest.mark.parametrize("padding", [None, -5.0])
def test_short_sensor_recording_is_padded(padding):
    short_rows = make_rows(7)
    with pytest.warns(DataWarning, match=r"recording 1 \(7 steps\)"):
        recordings = load_recordings([make_rows(30), short_rows], padding)
    pad_options = {"mode": "reflect"} if padding is None else {"constant_values": padding}
    np.testing.assert_array_equal(
        recordings.get_rows(0)[30:], np.pad(short_rows, [(3, 0), (0, 0)], **pad_options)
    )


def test_error_in_a_padded_recording_names_the_original_row():
    short_rows = make_rows(7)
    short_rows[2, 1] = np.nan
    with pytest.warns(DataWarning), pytest.raises(ExportError, match="1, row 2, channel 1"):
        DataProfile(load_recordings([make_rows(30), short_rows]))


def test_window_sample_covers_every_recording():
    recordings = load_recordings([make_rows(5000), *[make_rows(WINDOW)] * 20, make_rows(5000)])
    windows = recordings.get_full_segments().sample_windows(WINDOW, 100)
    assert len(windows) <= 100
    assert set(windows.recording_indices) == set(range(22))


def test_truncated_dataset_warns_and_a_list_is_read_completely(monkeypatch):
    monkeypatch.setattr(loader, "_MAX_ITEMS", 20)
    with pytest.warns(DataWarning, match="first 20 items"):
        assert len(load_recordings(itertools.repeat(make_rows(WINDOW))).lengths) == 20
    assert len(load_recordings([make_rows(WINDOW)] * 30).lengths) == 30


def test_recordings_passed_as_lists_of_rows_keep_all_rows():
    assert load_recordings([list(make_rows(30)), list(make_rows(20))]).lengths.tolist() == [30, 20]


def test_time_column_that_contradicts_sample_rate_raises(tmp_path):
    log = pd.DataFrame(make_rows(200), columns=["a", "b"]).assign(time_s=np.arange(200) / 100)
    log.to_csv(tmp_path / "log.csv", index=False)
    model = keras.Sequential([keras.Input((WINDOW, 2)), layers.Dense(1)])
    options = {"calibration": tmp_path / "log.csv", "columns": ["a", "b"], "sample_rate": 50}
    with pytest.raises(ExportError, match="100 Hz"):
        export_tflite(model, tmp_path / "model.tflite", **options)


@pytest.mark.parametrize("jitter", [0, 1e-12])
def test_constant_feature_does_not_mark_steps_as_outliers(jitter):
    rows = make_rows(1000) * [1, jitter] + [0, 21.3]
    profile = DataProfile(load_recordings(rows))
    assert not profile.find_outlier_steps([np.float32(rows)[None]]).any()
    rows[500, 1] = 21.4
    assert DataProfile(load_recordings(rows)).describe_outlier() is None


def build_normalized_model(rows):
    normalization = layers.Normalization(mean=rows.mean(0), variance=rows.var(0))
    return keras.Sequential([keras.Input((WINDOW, 2)), normalization])


@pytest.mark.parametrize("case", ["small values", "sentinel"])
def test_training_data_passes_the_data_check_and_other_units_do_not(case):
    rows = make_rows(1_000_000)
    if case == "sentinel":
        rows[123_456, 1] = -99_999
    else:
        rows *= [1, 1e-7]
    model = build_normalized_model(rows)
    check_training_statistics(model, load_recordings(rows), "the data")
    with pytest.raises(ExportError, match="channel 0"):
        check_training_statistics(model, load_recordings(rows[:1000] * [100, 1]), "the data")


def test_outlier_does_not_fail_the_check_of_a_hidden_layer():
    rows = make_rows(200)
    hidden_layers = layers.Conv1D(6, 3), layers.BatchNormalization(momentum=0)
    model = keras.Sequential([keras.Input((WINDOW, 2)), *hidden_layers])
    model(rows.reshape(-1, WINDOW, 2), training=True)
    rows = make_rows(2500)
    rows[1000] = -9999
    check_training_statistics(model, load_recordings(rows.reshape(-1, WINDOW, 2)), "the data")
    with pytest.raises(ExportError, match="the input of"):
        check_training_statistics(model, load_recordings(100 * rows), "the data")
