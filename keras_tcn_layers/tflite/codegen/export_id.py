"""A preprocessor check that all of a model's C and C++ files come from one export."""

import hashlib
from collections.abc import Mapping

_DEFINITION = """
/* The model's other files compile only with this value. */
#define {prefix}_EXPORT_ID {export_id}
"""
_CHECK = """
#if defined({prefix}_H_) && {prefix}_EXPORT_ID != {export_id}
#error "{file_name} and {name}.h are from different exports. Export the model again."
#endif
"""


def add_export_id(name: str, sources: Mapping[str, str]) -> dict[str, str]:
    """Add a digest of `sources` that `<name>.h` defines and the model's other files check.

    Args:
        name: The model's C identifier.
        sources: The text of each file, by file name.

    Returns:
        The modified sources in writing order, with `<name>.c` first and `<name>.h` last. A partly replaced
        directory therefore fails to compile even if the old files have no check, as is the case for the
        shared files and those of older releases.
    """
    digest = hashlib.sha256("\0".join(sources.values()).encode()).hexdigest()
    fields = {"name": name, "prefix": name.upper(), "export_id": f"0x{digest[:15]}"}
    result = {f"{name}.c": "", **sources}
    for suffix in (".c", "_ops.h", "_run.cpp", "_example.cpp"):
        result[name + suffix] += _CHECK.format(file_name=name + suffix, **fields)
    header = result.pop(f"{name}.h") + _DEFINITION.format(**fields)
    return result | {f"{name}.h": header}
