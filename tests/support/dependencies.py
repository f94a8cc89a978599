"""Optional test dependencies. A missing one skips its tests locally, and fails them in CI."""

import importlib
import importlib.util
import os

import pytest


def is_skippable(module_name):
    """Return whether `module_name` is not installed and the tests are running outside CI."""
    return not os.environ.get("CI") and importlib.util.find_spec(module_name) is None


def import_test_dependency(module_name, install_command):
    """Import `module_name`, or skip with a hint to run `install_command` if it is skippable."""
    if is_skippable(module_name):
        pytest.skip(f"requires `{install_command}`", allow_module_level=True)
    return importlib.import_module(module_name)
