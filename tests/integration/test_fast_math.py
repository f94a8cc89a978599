"""The C host detects NaN with and without `-ffast-math`."""

import subprocess

import pytest

from tests.support.paths import HOSTS_DIRECTORY, TEMPLATES_DIRECTORY
from tests.support.toolchains import require_tools

pytestmark = pytest.mark.slow

C_TEMPLATES_DIRECTORY = TEMPLATES_DIRECTORY / "c"


@pytest.mark.parametrize("optimization_flags", ["-O2", "-O2 -ffast-math", "-Ofast -flto"])
def test_nan_fails_every_check_with_any_optimization_flags(tmp_path, optimization_flags):
    require_tools("gcc")
    program_path = tmp_path / "nan_checks"
    sources = [HOSTS_DIRECTORY / "nan_checks.c", *C_TEMPLATES_DIRECTORY.glob("tcn_host*.c")]
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-I", C_TEMPLATES_DIRECTORY]
    flags += optimization_flags.split()
    subprocess.run(["gcc", *flags, *sources, "-lm", "-o", program_path], check=True)
    for value, expected in (("1", "1"), ("nan", "0"), ("-nan", "0")):
        output = subprocess.run([program_path, value], check=True, capture_output=True, text=True).stdout
        results_by_check = dict(map(str.split, output.splitlines()))
        assert len(results_by_check) == 6
        assert results_by_check == dict.fromkeys(results_by_check, expected)
