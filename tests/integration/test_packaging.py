"""Test installed copies of the package outside the checkout, with this environment's dependencies."""

import shutil
import subprocess
import sys

import pytest

from tests.support.oracle import tensorflow_only
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

USAGE_SCRIPT = """
import sys
import keras, numpy as np, keras_tcn_layers, keras_tcn_export.to_tflite as command
assert all(module.__file__.startswith(sys.argv[1]) for module in (keras_tcn_layers, command))
model = keras.Sequential([keras.Input((5, 1)), keras_tcn_layers.TCN(2)])
model.compile("sgd", "mse")
model.train_on_batch(np.ones((2, 5, 1)), np.ones((2, 2)))
model.save("m.keras")
sys.exit(command.main(["m.keras", "--c-dir", "c"]))
"""


@tensorflow_only
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_installed_package_trains_and_exports(tmp_path, install_method):
    def run_command(*command, cwd=tmp_path, env=None):
        subprocess.run(command, check=True, cwd=cwd, env=env)

    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    for name in ("keras_tcn_layers", "export"):
        shutil.copytree(ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source_directory)
    pip = sys.executable, "-m", "pip", "-q"
    if install_method == "wheel":
        run_command(*pip, "wheel", "--no-deps", source_directory)
        [package] = tmp_path.glob("keras_tcn_layers-*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run_command(
                "git",
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.invalid",
                *command,
                cwd=source_directory,
            )
        package = f"git+{source_directory.as_uri()}"
    run_command(*pip, "install", "--no-deps", "--target", site_directory, package)
    run_command(site_directory / "bin/tcn-export", "--help", env={"PYTHONPATH": str(site_directory)})
    run_command(
        sys.executable,
        "-c",
        USAGE_SCRIPT,
        site_directory,
        env={"PYTHONPATH": str(site_directory), "KERAS_HOME": str(tmp_path)},
    )
    assert (tmp_path / "m.tflite").read_bytes()[4:8] == b"TFL3"
    assert (tmp_path / "c/tcn_host.c").exists()
