"""Directories of the repository that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMATS_DIRECTORY = ROOT / "tests/formats"
HOSTS_DIRECTORY = ROOT / "tests/support/hosts"
TEMPLATES_DIRECTORY = ROOT / "keras_tcn_layers/tflite/codegen/templates"
