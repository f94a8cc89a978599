"""External programs that tests run. A missing one skips its tests locally, and fails them in CI."""

import os
import shutil
from pathlib import Path

import pytest


def skip_or_fail(requirement):
    """Skip the test because `requirement` is missing, or fail it in CI."""
    message = f"requires {requirement}; see docs/contributing.md"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def require_tools(*tools):
    """Skip or fail the test unless each of `tools` is a program on PATH or an existing file."""
    for tool in tools:
        if not (shutil.which(tool) or Path(tool).exists()):
            skip_or_fail(tool)


def _make_cortex_toolchain(core, board):
    compiler = ["arm-none-eabi-gcc", f"-mcpu={core}", "-mthumb", "--specs=rdimon.specs"]
    emulator = ["qemu-system-arm", "-M", board, "-nographic", "-semihosting", "-kernel"]
    return [*compiler, "-Wl,--section-start=.vectors=0"], emulator


# The commands that compile a C program and that run it.
NATIVE = ["gcc"], []
CORTEX_M4 = _make_cortex_toolchain("cortex-m4", "mps2-an386")
# The board has a Cortex-M3, which also runs the instruction set of the Cortex-M0+.
CORTEX_M0_PLUS = _make_cortex_toolchain("cortex-m0plus", "mps2-an385")
