"""An export writes all of its files or none, and never overwrites the user's files."""

import os
from pathlib import Path

import pytest

from keras_tcn_layers import ExportError, export_tflite
from tests.support.models import build_window_model, make_tcn
from tests.support.paths import FORMATS_DIRECTORY


def export_small_model(path, **options):
    return export_tflite(build_window_model(make_tcn()), path, verbose=False, **options)


def read_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("name", ["m.keras", "3fa9c1"])
def test_link_to_keras_model_is_rejected(tmp_path, name):
    build_window_model(make_tcn()).save(tmp_path / "m.keras")
    (tmp_path / "link.tflite").symlink_to((tmp_path / "m.keras").rename(tmp_path / name))
    original_contents = read_directory(tmp_path)
    with pytest.raises(ExportError, match="would be lost"):
        export_small_model(tmp_path / "link.tflite")
    assert read_directory(tmp_path) == original_contents


def test_only_regular_file_is_replaced_and_permissions_are_preserved(tmp_path):
    os.mkfifo(tmp_path / "pipe.tflite")
    with pytest.raises(ExportError, match="not a regular file"):
        export_small_model(tmp_path / "pipe.tflite")
    (tmp_path / "m.tflite").touch(0o600)
    (tmp_path / "link.tflite").symlink_to(tmp_path / "m.tflite")
    export_small_model(tmp_path / "link.tflite")
    assert (tmp_path / "link.tflite").is_symlink() and (tmp_path / "m.tflite").read_bytes()[4:8] == b"TFL3"
    assert (tmp_path / "m.tflite").stat().st_mode & 0o777 == 0o600


def test_failed_write_leaves_all_files_unchanged(tmp_path, monkeypatch):
    export_small_model(tmp_path / "model.tflite", c_dir=tmp_path / "c")
    original_contents = read_directory(tmp_path)
    original_replace = Path.replace

    def fail_on_tflite_rename(self, target):
        if target.suffix == ".tflite":
            raise PermissionError(13, "Permission denied", str(target))
        return original_replace(self, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", fail_on_tflite_rename)
        for directory in ("c", "new/c"):
            with pytest.raises(ExportError, match="No file was changed"):
                export_small_model(tmp_path / "model.tflite", c_dir=tmp_path / directory, streaming=True)
    assert read_directory(tmp_path) == original_contents
    (tmp_path / "c/tcn_host.c").unlink()
    (tmp_path / "c/tcn_host.c").mkdir()
    original_contents = read_directory(tmp_path)
    with pytest.raises(ExportError, match=r"tcn_host\.c"):
        export_small_model(tmp_path / "model.tflite", c_dir=tmp_path / "c", streaming=True)
    assert read_directory(tmp_path) == original_contents


def test_models_with_similar_names_get_distinct_source_files(tmp_path):
    def export_model_sources(stem):
        files = export_small_model(tmp_path / f"{stem}.tflite", c_dir=tmp_path / "c").c_files
        return {name for name in files if name.endswith(".c") and "tcn_host" not in name}

    source_paths = [export_model_sources(stem) for stem in ("温度", "湿度", "my-model", "My model")]
    assert len(set.union(*source_paths)) == 4
    assert export_model_sources("My model") == source_paths[3]


@pytest.mark.parametrize(
    "name", ["model.h", "notes.txt", "notes", "c/tcn_model.h", "c/tcn_host.c", "app/java/tcn/TcnModel.java"]
)
def test_user_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("/* Mine. It goes with the files written by keras-tcn-layers. */")
    original_contents = read_directory(tmp_path)
    path = tmp_path / ("model.tflite" if "/" in name else name)
    with pytest.raises(ExportError, match=rf"{Path(name).name}' was not written by this package"):
        export_small_model(path, c_dir=tmp_path / "c", android_dir=tmp_path / "app")
    assert read_directory(tmp_path) == original_contents


def test_files_generated_by_older_releases_are_overwritten(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "app/java/tcn").mkdir(parents=True)
    legacy_files = {
        "c/tcn_host.h": "/* Scaling and ring buffers for a file written by keras-tcn-layers. C99; allocates",
        "c/tcn_host.c": (FORMATS_DIRECTORY / "v2_tcn_host.c").read_text(),
        "c/tcn_model.h": "/* Written by keras-tcn-layers; exporting again replaces this file. */",
        "app/java/tcn/TcnModel.java": "package tcn;\n\n/**\n * Runs any file written by keras-tcn-layers: a",
        "model.bin": "",
    }
    for name, text in legacy_files.items():
        (tmp_path / name).write_text(text)
    for _ in range(2):
        export_small_model(tmp_path / "model.bin", c_dir=tmp_path / "c", android_dir=tmp_path / "app")
    assert all((tmp_path / name).read_bytes() != text.encode() for name, text in legacy_files.items())
