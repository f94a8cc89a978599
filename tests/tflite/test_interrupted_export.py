"""A C directory left by a killed export fails to compile, and the next export repairs it."""

import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from keras_tcn_layers import export_tflite
from keras_tcn_layers.tflite.writer import write_files
from tests.support.models import build_window_model, make_tcn
from tests.support.paths import FORMATS_DIRECTORY, HOSTS_DIRECTORY
from tests.support.toolchains import require_tools

pytestmark = pytest.mark.slow

KILL_AFTER_FIRST_RENAME = """
import os, pathlib, pickle, signal, sys
from keras_tcn_layers.tflite.writer import write_files

def rename_and_kill(source, destination):
    os.replace(source, destination)
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.replace = rename_and_kill
write_files(pickle.load(sys.stdin.buffer))
"""
MISMATCH_MESSAGE = "are from different exports"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Return the C files of an old and a new export of one name, each by file name in writing order."""
    results = []
    for is_streaming in (False, True):
        directory = tmp_path_factory.mktemp("export")
        report = export_tflite(
            build_window_model(make_tcn()),
            directory / "model.tflite",
            c_dir=directory,
            streaming=is_streaming,
            verbose=False,
        )
        results.append({path.name: path.read_bytes() for path in map(Path, report.c_files)})
    return results


def resolve_paths(directory, files):
    return {directory / name: content for name, content in files.items()}


def get_preprocessor_errors(directory):
    require_tools("gcc", "g++")
    sources = [directory / name for name in ("tcn_model.c", "tcn_model_run.cpp", "tcn_model_example.cpp")]
    command = ["gcc", "-E", "-DTCN_MODEL_EXAMPLE", "-I", HOSTS_DIRECTORY, *sources]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_any_one_file_of_another_export_fails_to_compile(tmp_path, exports):
    old_files, new_files = exports
    write_files(resolve_paths(tmp_path, new_files))
    assert get_preprocessor_errors(tmp_path) == ""
    for suffix in (".h", ".c", "_ops.h", "_run.cpp", "_example.cpp"):
        path = tmp_path / f"tcn_model{suffix}"
        path.write_bytes(old_files[path.name])
        assert MISMATCH_MESSAGE in get_preprocessor_errors(tmp_path), path.name
        path.write_bytes(new_files[path.name])


def test_every_partial_replacement_of_files_without_an_export_id_fails_to_compile(
    tmp_path, exports, monkeypatch
):
    """Releases up to 0.4.0 wrote no export id."""
    old_files, new_files = exports
    for path, content in resolve_paths(tmp_path, old_files).items():
        content = content.split(b"#if defined(TCN_MODEL_H_)")[0].split(b"#define TCN_MODEL_EXPORT_ID")[0]
        path.write_bytes(content)
    assert get_preprocessor_errors(tmp_path) == ""
    errors = []

    def rename_and_compile(source, destination):
        shutil.move(source, destination)
        errors.append(get_preprocessor_errors(tmp_path))

    monkeypatch.setattr(Path, "replace", rename_and_compile)
    write_files(resolve_paths(tmp_path, new_files))
    assert len(errors) == len(new_files) and errors[-1] == ""
    assert all(MISMATCH_MESSAGE in error for error in errors[:-1])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_next_export_removes_the_temporary_files_of_a_killed_export(tmp_path, exports):
    old_files, new_files = (resolve_paths(tmp_path, files) for files in exports)
    write_files(old_files)
    result = subprocess.run([sys.executable, "-c", KILL_AFTER_FIRST_RENAME], input=pickle.dumps(new_files))
    assert result.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*.tmp")) and MISMATCH_MESSAGE in get_preprocessor_errors(tmp_path)
    write_files(new_files)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == new_files


def test_unprefixed_temporary_files_are_removed_only_if_this_package_wrote_them(tmp_path, exports):
    model_paths = FORMATS_DIRECTORY.glob("*.tflite")
    stale_files = {
        f".{'a' * 32}.tmp": exports[0]["tcn_model.h"],
        f".{'b' * 32}.tmp": min(model_paths).read_bytes(),
    }
    user_files = {
        f".{'c' * 32}.tmp": b"notes",
        f".{'d' * 32}.tmp": b"",
        ".mine.tmp": exports[0]["tcn_model.h"],
    }
    for path, content in resolve_paths(tmp_path, stale_files | user_files).items():
        path.write_bytes(content)
    write_files({tmp_path / "model.tflite": b""})
    assert {path.name for path in tmp_path.glob(".*")} == set(user_files)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot lock a directory")
def test_temporary_files_of_a_concurrent_export_are_kept(tmp_path, monkeypatch):
    def export_concurrently_and_rename(source, destination):
        monkeypatch.undo()
        write_files({tmp_path / "second.tflite": b"2"})
        source.replace(destination)

    monkeypatch.setattr(Path, "replace", export_concurrently_and_rename)
    write_files({tmp_path / "first.tflite": b"1"})
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"1", b"2"]
