"""All-or-nothing writing of an export's files, which never overwrites the user's files."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.io.recordings import is_path
from keras_tcn_layers.runtime import METADATA_NAME
from keras_tcn_layers.tflite.codegen.generated_files import is_generated_file, read_head
from keras_tcn_layers.tflite.temporary_files import lock_directory, make_temporary_path, remove_stale_files

_PROTECTED_SUFFIXES = (".keras", ".h5", ".hdf5", ".json", ".npy", ".npz", ".csv", ".tsv", ".wav", ".py")
# Magic numbers of zip, HDF5 and NumPy files, which have no suffix in DVC and Hugging Face caches.
_PROTECTED_MAGIC_NUMBERS = (b"PK\x03\x04", b"\x89HDF", b"\x93NUMPY")


def check_destination(path: Path, directories: list[Path | None], data: list[object]) -> None:
    """Check that the outputs can be written, so that an export fails before the conversion.

    Args:
        path: The output path of the TFLite model.
        directories: The output directories for generated sources. None entries are skipped.
        data: The export's data arguments. Those that are paths must not be overwritten.

    Raises:
        ExportError: If `path` is protected, or a destination is not writable.
    """
    _check_replaceable(path)
    real_path = _resolve_path(path)
    is_input = any(is_path(source) and _resolve_path(Path(source)) == real_path for source in data)
    suffixes = {path.suffix.lower(), real_path.suffix.lower()}
    if is_input or suffixes.intersection(_PROTECTED_SUFFIXES):
        raise ExportError(
            f"The output path '{path}' names a model, data or source file. Pass a path that ends in .tflite."
        )
    _write_temporary_file(real_path, b"").unlink(missing_ok=True)
    for directory in map(_resolve_path, filter(None, directories)):
        existing_ancestor = next(parent for parent in (directory, *directory.parents) if parent.exists())
        _write_temporary_file(existing_ancestor / "probe", b"").unlink(missing_ok=True)


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write each file to a temporary path, then rename them in order. Roll back on failure.

    Args:
        contents: The content of each file, by destination path. Missing directories are created.

    Raises:
        ExportError: If a destination is protected or cannot be written. No file is changed.
    """
    for path in contents:
        _check_replaceable(path)
    resolved_contents = {_resolve_path(path): content for path, content in contents.items()}
    if len(resolved_contents) < len(contents):
        raise ExportError("Two output paths are links to the same file. Remove the links.")
    new_directories = sorted(
        {directory for path in resolved_contents for directory in path.parents if not directory.exists()}
    )
    staged_paths: dict[Path, Path] = {}
    backup_paths: dict[Path, Path] = {}
    locks = contextlib.ExitStack()
    try:
        for directory in new_directories:
            directory.mkdir(exist_ok=True)
        for directory in {path.parent for path in resolved_contents}:
            remove_stale_files(directory, _has_generated_content)
            locks.enter_context(lock_directory(directory))
        for path, content in resolved_contents.items():
            staged_paths[path] = _write_temporary_file(path, content)
            if path.exists():
                backup_paths[path] = _write_temporary_file(path, path.read_bytes())
        for path, temporary_path in staged_paths.items():
            temporary_path.replace(path)
    except BaseException as error:
        replaced_paths = [
            path for path, temporary_path in reversed(staged_paths.items()) if not temporary_path.exists()
        ]
        for path in replaced_paths:
            if path in backup_paths:
                os.replace(backup_paths[path], path)
            else:
                path.unlink()
        if isinstance(error, OSError):
            raise ExportError(
                f"Cannot write '{error.filename}': {error.strerror}. No file was changed."
            ) from None
        raise
    finally:
        for temporary_path in (*staged_paths.values(), *backup_paths.values()):
            temporary_path.unlink(missing_ok=True)
        locks.close()
        for directory in reversed(new_directories):
            with contextlib.suppress(OSError):  # The directory is empty only after a failure.
                directory.rmdir()


def _has_generated_content(path: Path) -> bool:
    """Return whether `path` contains a source file or a TFLite model that this package wrote."""
    header = read_head(path)
    if header[4:8] == b"TFL3":
        return METADATA_NAME.encode() in path.read_bytes()
    return bool(header) and is_generated_file(path)


def _resolve_path(path: Path) -> Path:
    """Return `path` as an absolute path with symbolic links resolved."""
    return Path(os.path.realpath(path))


def _check_replaceable(path: Path) -> None:
    """Raise if `path` exists and is neither a TFLite model nor a generated source file."""
    if not os.path.lexists(_resolve_path(path)):
        return
    if not path.is_file():
        raise ExportError(
            f"'{path}' is not a regular file. Remove it, or choose another .tflite path or directory."
        )
    header = read_head(path)
    if header.startswith(_PROTECTED_MAGIC_NUMBERS):
        raise ExportError(
            f"'{path}' contains or links to a Keras model or data, which would be lost. "
            "Choose another .tflite path or output directory."
        )
    is_tflite = _resolve_path(path).suffix.lower() == ".tflite" or header[4:8] == b"TFL3"
    if not (is_tflite or is_generated_file(path)):
        raise ExportError(
            f"'{path}' was not written by this package, and would be lost. Move it, or choose another "
            ".tflite path or output directory."
        )


def _write_temporary_file(path: Path, content: bytes) -> Path:
    """Write `content` to a temporary sibling of `path`, with its permissions, and return that path."""
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except BaseException as error:
        if temporary_path.exists():
            temporary_path.unlink()
        if isinstance(error, OSError):
            raise ExportError(
                f"Cannot write in '{path.parent}': {error.strerror}. Choose an existing, writable "
                "directory with enough free space."
            ) from None
        raise
    return temporary_path
