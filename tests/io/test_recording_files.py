"""File discovery, audio formats and audio headers."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile

from keras_tcn_layers import read_recordings
from keras_tcn_layers.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error::keras_tcn_layers.errors.DataWarning")

SAMPLES = 0.5 * np.sin(np.arange(8000) / 5)


def write_files(directory, *names):
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".wav", ".flac", ".ogg", ".mp3", ".aiff", ".rf64"):
            soundfile.write(path, SAMPLES, 8000)
        else:
            path.write_text("a,b\n1,2\n")


def read_relative_paths(directory):
    return [path.relative_to(directory).as_posix() for path in read_recordings(directory)]


def test_directory_with_mixed_audio_formats_is_read_completely(tmp_path):
    write_files(tmp_path, "no/a.wav", "yes/b.flac", "yes/c.ogg", "yes/d.mp3", "yes/e.aiff", "README.md")
    recordings = read_recordings(tmp_path)
    assert [path.stem for path in recordings] == list("abcde")
    for frame in recordings.values():
        assert frame.attrs["sample_rate"] == 8000
        assert np.sqrt(np.mean((frame["channel_0"] - SAMPLES) ** 2)) < 0.02


def test_audio_is_identified_by_signature(tmp_path):
    path = tmp_path / "clip.dat"
    soundfile.write(path, SAMPLES, 8000, format="FLAC")
    np.testing.assert_allclose(read_recordings(path)[path]["channel_0"], SAMPLES, atol=2**-15)
    with pytest.raises(ValueError, match="skip_rows=1 applies only to logs"):
        read_recordings(path, skip_rows=1)


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, "data/no/a.csv", "external/b.csv", "unrelated/c.csv")
    for name, target in {"yes": "external", "alias": "data/no", "no/loop": "data", "up": "."}.items():
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert read_relative_paths(tmp_path / "data") == ["no/a.csv", "yes/b.csv"]


def test_broken_symbolic_links_are_reported(tmp_path):
    write_files(tmp_path, "a.csv")
    (tmp_path / "yes").symlink_to(tmp_path / "missing")
    with pytest.warns(DataWarning, match="yes'"):
        read_recordings(tmp_path)
    (tmp_path / "yes").rename(tmp_path / "b.csv")
    with pytest.raises(ValueError, match=r"Cannot read .*b\.csv"):
        read_recordings(tmp_path)


@pytest.mark.parametrize(
    ("names", "skipped_name"),
    [
        (["a.csv"], "b.xlsx"),
        (["a.csv"], "b.csv.gz"),
        (["a.csv", "b.csv"], "c.wav"),
        (["a.wav"], "labels.csv"),
        (["a.wav"], "b.m4a"),
    ],
)
def test_skipped_data_file_is_named_in_warning(tmp_path, names, skipped_name):
    write_files(tmp_path, *names, skipped_name, "README.txt", "LICENSE", ".hidden.csv", "plot.png")
    with pytest.warns(DataWarning, match=rf"Skipped '[^']*{skipped_name}'\. "):
        assert read_relative_paths(tmp_path) == names


def test_warning_counts_files_that_it_does_not_list(tmp_path):
    write_files(tmp_path, "a.wav", "labels.csv", *(f"{index}.m4a" for index in range(12)))
    with pytest.warns(DataWarning, match=r"labels\.csv.* 3 more \(\.csv: 1, \.m4a: 12\)"):
        read_recordings(tmp_path)


@pytest.mark.parametrize("data_size", [0, 1024])
@pytest.mark.parametrize(
    ("name", "chunk_id", "offset", "byte_order"),
    [("a.wav", b"data", 4, "little"), ("a.rf64", b"ds64", 16, "little"), ("a.aiff", b"SSND", 4, "big")],
)
def test_stale_data_size_never_truncates_audio(tmp_path, name, chunk_id, offset, byte_order, data_size):
    write_files(tmp_path, name)
    path = tmp_path / name
    content = bytearray(path.read_bytes())
    start = content.index(chunk_id) + offset
    content[start : start + 4] = data_size.to_bytes(4, byte_order)
    path.write_bytes(content)
    if soundfile.info(path).frames == len(SAMPLES):  # libsndfile recovers some headers.
        assert len(read_recordings(path)[path]) == len(SAMPLES)
        return
    with pytest.raises(ValueError, match=f"header of .*{name}' declares {data_size:,} bytes"):
        read_recordings(path)


@pytest.mark.parametrize(
    "trailer", [b"LIST\4\0\0\0INFO", b"cue \4\0\0\0\0\0\0\0", b"TAG" + b"x" * 125, bytes(512)]
)
def test_metadata_after_audio_is_ignored(tmp_path, trailer):
    write_files(tmp_path, "a.wav")
    path = tmp_path / "a.wav"
    path.write_bytes(path.read_bytes() + trailer)
    assert len(read_recordings(path)[path]) == len(SAMPLES)


def test_package_import_requires_neither_pandas_nor_soundfile():
    # Keras imports pandas if it is installed, so the modules are blocked instead of detected.
    script = "import sys; sys.modules.update(pandas=None, soundfile=None); import keras_tcn_layers"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
