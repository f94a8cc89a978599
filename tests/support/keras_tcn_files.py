"""The models saved by keras-tcn releases, with their inputs and expected outputs."""

import numpy as np

from tests.support.paths import FORMATS_DIRECTORY

KERAS_TCN_DIRECTORY = FORMATS_DIRECTORY / "keras_tcn"
EXPECTED = dict(np.load(KERAS_TCN_DIRECTORY / "expected.npz"))
