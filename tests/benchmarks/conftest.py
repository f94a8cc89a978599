"""The benchmarks are scripts that import each other by module name."""

import sys

from tests.support.paths import ROOT

sys.path.append(str(ROOT / "benchmarks"))
