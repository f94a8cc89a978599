"""Naming of an export's temporary files, and removal of stale ones after a killed export."""

import contextlib
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_NAME_PATTERN = re.compile(r"\.(?P<prefix>tcn-export-)?[0-9a-f]{32}\.tmp")


def make_temporary_path(destination: Path) -> Path:
    """Return a unique hidden path in the directory of `destination`."""
    return destination.with_name(f".tcn-export-{uuid.uuid4().hex}.tmp")


@contextlib.contextmanager
def lock_directory(directory: Path, *, exclusive: bool = False) -> Iterator[bool]:
    """Acquire an advisory lock on `directory` without blocking.

    An export holds a shared lock while its temporary files exist. The kernel releases it if the process is
    killed.

    Args:
        directory: The directory to lock.
        exclusive: Whether to acquire an exclusive lock instead of a shared one.

    Yields:
        False if another lock conflicts, otherwise True, also where directories cannot be locked.
    """
    with contextlib.ExitStack() as stack:
        has_conflict = False
        if sys.platform != "win32":
            try:
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            except OSError as error:
                has_conflict = isinstance(error, BlockingIOError)
        yield not has_conflict


def remove_stale_files(directory: Path, is_generated: Callable[[Path], bool]) -> None:
    """Remove the temporary files in `directory`, unless another export is writing there.

    Args:
        directory: The directory to clean.
        is_generated: Returns whether this package wrote the content at a path. Releases up to 0.4.0 used
            names without a prefix, as other programs do, so those files are removed only if it returns True.
    """
    matches = {
        path: match for path in directory.glob(".*.tmp") if (match := _NAME_PATTERN.fullmatch(path.name))
    }
    if not matches:
        return
    # The files were listed first, so if no export holds a lock now, none of them is in use.
    with lock_directory(directory, exclusive=True) as is_idle:
        if not is_idle:
            return
    for path, match in matches.items():
        with contextlib.suppress(OSError):  # It may belong to another user, or be removed concurrently.
            if path.is_file() and (match["prefix"] or is_generated(path)):
                path.unlink()
