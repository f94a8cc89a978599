"""Describe the hardware and the library versions of a benchmark run."""

import importlib.metadata
import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

_PACKAGES = ["keras", "tensorflow", "jax", "torch", "ai-edge-litert", "keras-tcn", "pytorch-tcn"]


def describe_cpu() -> str:
    """Return the number of CPU cores and their model."""
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{os.cpu_count()} cores of {name}"


def describe_gpu() -> str | None:
    """Return the model and the driver version of the first NVIDIA GPU, or None if there is none."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:
        return None
    return output.strip().replace(", ", " with driver ")


def describe_versions() -> str:
    """Return the versions of Python and of the installed frameworks and peers."""
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(versions)
