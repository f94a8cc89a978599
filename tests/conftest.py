"""Shared fixtures and collection rules.

Keras is imported inside functions, because the xdist controller loads this file but runs no tests.
"""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.dependencies import import_test_dependency
from tests.support.java import compile_java
from tests.support.paths import HOSTS_DIRECTORY, TEMPLATES_DIRECTORY

TESTS_DIRECTORY = Path(__file__).parent
# The tests that call the exporter in-process.
TENSORFLOW_ONLY_PATHS = [
    TESTS_DIRECTORY / "tflite",
    TESTS_DIRECTORY / "integration/test_device_builds.py",
    TESTS_DIRECTORY / "integration/test_gpu.py",
    TESTS_DIRECTORY / "integration/test_hosts.py",
    TESTS_DIRECTORY / "integration/test_injected_faults.py",
]

os.environ["MPLBACKEND"] = "Agg"
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _set_random_seed():
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture
def tflite_micro():
    """The `tflite_micro` module. If it is missing, the test is skipped locally and fails in CI."""
    return import_test_dependency("tflite_micro", "pip install '.[micro]'")


@pytest.fixture(scope="session")
def classpath(tmp_path_factory):
    """The classpath of the compiled Java host, its test drivers and the LiteRT stub."""
    sources = [*HOSTS_DIRECTORY.rglob("*.java"), TEMPLATES_DIRECTORY / "java/TcnModel.java"]
    return compile_java(sources, tmp_path_factory.mktemp("classes"))


def pytest_ignore_collect(collection_path):
    """Ignore `TENSORFLOW_ONLY_PATHS` on JAX and PyTorch, which export through the command instead."""
    import keras

    requires_tensorflow = any(collection_path.is_relative_to(path) for path in TENSORFLOW_ONLY_PATHS)
    if requires_tensorflow and keras.backend.backend() != "tensorflow":
        return True
    return None  # False would override pytest's own ignore rules.
