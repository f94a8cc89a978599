"""Recognition of the source files that this package generated, which an export may overwrite."""

import hashlib
import re
from pathlib import Path

_GENERATED_HEADING_PATTERN = re.compile(
    rb"(/\*|//|#) Written by keras-tcn-layers"
    rb"|/\* Scaling[^\n]* written by keras-tcn-layers\. C99"
    rb"|package tcn;.*\n \* Runs any file written by keras-tcn-layers",
    re.DOTALL,
)
# The `tcn_host.c` of releases 0.2.0 and 0.3.0 had no heading.
_LEGACY_DIGESTS = (
    "2305d256027b46fd2f2a9fcbdeb149acf724e89506d38cfdcb5975fdf8e0f573",
    "d30f8db9318d5e78ebc5e6afc0fd6c1c2271f686337b7f0e115065f55e0c17ba",
)
_MAX_HEAD_BYTES = 2**16


def is_generated_file(path: Path) -> bool:
    """Return whether `path` is empty, or a source file that any release of this package generated."""
    head = read_head(path).replace(b"\r\n", b"\n")
    return (
        not head
        or bool(_GENERATED_HEADING_PATTERN.match(head))
        or hashlib.sha256(head).hexdigest() in _LEGACY_DIGESTS
    )


def read_head(path: Path) -> bytes:
    """Return the first 64 KiB of the file at `path`."""
    with path.open("rb") as file:
        return file.read(_MAX_HEAD_BYTES)
