"""Reading of WAV files."""

import numpy as np
import pytest
import scipy.io.wavfile

from keras_tcn_layers import read_recordings
from keras_tcn_layers.errors import DataWarning
from tests.support.audio import SAMPLES, write_wav


def test_all_pcm_widths_and_float_formats_decode_to_the_same_samples(tmp_path):
    for width in (1, 2, 3, 4):
        write_wav(tmp_path / f"{width}.WAV", width=width)
    for dtype in ("float32", "float64"):
        scipy.io.wavfile.write(tmp_path / f"{dtype} é.wav", 8000, SAMPLES.astype(dtype))
    (tmp_path / "testing_list.txt").write_text("1.WAV\n")
    with pytest.warns(DataWarning, match=r"testing_list\.txt"):
        recordings = read_recordings(tmp_path)
    assert len(recordings) == 6
    for frame, tolerance in zip(recordings.values(), [2**-8, 2**-16, *[2**-23] * 4], strict=True):
        assert list(frame) == ["channel_0", "channel_1"] and frame.attrs["sample_rate"] == 8000
        np.testing.assert_allclose(frame, SAMPLES, atol=tolerance, rtol=0)
    [right_channel] = read_recordings(tmp_path / "3.WAV", ["channel_1"]).values()
    assert right_channel.attrs["sample_rate"] == 8000 and np.allclose(
        right_channel, SAMPLES[:, 1:], atol=1e-6
    )


def test_truncated_file_returns_its_complete_samples(tmp_path):
    path = write_wav(tmp_path / "cut.wav")
    path.write_bytes(path.read_bytes()[:-402])
    np.testing.assert_allclose(read_recordings(path)[path], SAMPLES[:399], atol=2**-16)


@pytest.mark.parametrize(
    ("write_invalid_file", "message"),
    [
        (lambda path: write_wav(path, rate=16000), r"b\.wav' is sampled at 16000 Hz, but .*a\.wav' at 8000"),
        (lambda path: path.write_bytes(b""), r"b\.wav' as audio"),
        (lambda path: path.write_text("1,2\n3,4\n" * 20), r"b\.wav' as audio"),
        (lambda path: write_wav(path, SAMPLES[:0]), r"b\.wav' contains no samples"),
        (lambda path: scipy.io.wavfile.write(path, 8000, np.float32([0, 0, np.nan])), r"b\.wav', sample 2"),
    ],
)
def test_invalid_audio_raises_error_that_names_the_file(tmp_path, write_invalid_file, message):
    write_wav(tmp_path / "a.wav")
    write_invalid_file(tmp_path / "b.wav")
    with pytest.raises(ValueError, match=message):
        read_recordings(tmp_path)


@pytest.mark.parametrize("source_rate", [8000, 16000, 44100])
def test_resampling_preserves_tone_below_nyquist_frequency(tmp_path, source_rate):
    def make_tones(rate):
        return 0.4 * np.sin(2 * np.pi * np.arange(rate)[:, None] / rate * [440, 3000])

    path = tmp_path / "tones.wav"
    scipy.io.wavfile.write(path, source_rate, make_tones(source_rate).astype("float32"))
    frame = read_recordings(path, sample_rate=16000.0)[path]
    assert frame.shape == (16000, 2) and frame.to_numpy().dtype == "float32"
    assert repr(frame.attrs["sample_rate"]) == "16000"
    np.testing.assert_allclose(frame[300:-300], make_tones(16000)[300:-300], atol=1e-3)


def test_resampling_removes_tone_above_nyquist_frequency(tmp_path):
    tone = np.sin(2 * np.pi * 9000 * np.arange(44100) / 44100)
    scipy.io.wavfile.write(tmp_path / "a.wav", 44100, tone.astype("float32"))
    write_wav(tmp_path / "b.wav")
    filtered, upsampled = read_recordings(tmp_path, sample_rate=16000).values()
    assert np.abs(filtered[300:-300].to_numpy()).max() < 1e-4
    assert len(upsampled) == 2 * len(SAMPLES)


@pytest.mark.parametrize("sample_rate", [0, -1, np.nan, True, "16000", 1])
def test_invalid_sample_rate_raises_error(tmp_path, sample_rate):
    with pytest.raises(ValueError, match="`sample_rate`"):
        read_recordings(write_wav(tmp_path / "a.wav"), sample_rate=sample_rate)
