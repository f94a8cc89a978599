"""Files that release 0.4.0 saved, when `dilations="fit"` selected a different schedule."""

import ast
import re

import keras
import numpy as np
import pytest

from keras_tcn_layers import TCN, Forecaster
from tests.support.oracle import assert_close
from tests.support.paths import FORMATS_DIRECTORY


def build_classifier(dilations="fit", **arguments):
    tcn = TCN(3, dilations=dilations, **arguments)
    return keras.Sequential([keras.Input((98, 2)), tcn, keras.layers.Dense(1)])


def build_forecaster(**arguments):
    return keras.Sequential([keras.Input((40, 2)), Forecaster(3, 4, targets=[1], **arguments)])


def parse_suggested_arguments(message):
    """Return the keyword arguments that follow "Pass" in an error message."""
    call = ast.parse("layer({})".format(re.search(r"Pass (dilations=[^.]*)\.", message)[1]), mode="eval")
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.body.keywords}


def test_keras_file_keeps_its_schedule():
    model = keras.saving.load_model(FORMATS_DIRECTORY / "v3_fit.keras")
    expected = np.load(FORMATS_DIRECTORY / "v3_fit.npz")
    assert_close(model(expected["x"]), expected["y"], 1e-5)
    assert np.shape(model.layers[0].extra_taps) == (2,) and model.layers[0].receptive_field == 98


@pytest.mark.parametrize(
    ("name", "build_model"), [("v3_fit", build_classifier), ("v3_forecast", build_forecaster)]
)
def test_weights_load_with_the_arguments_in_the_error_message(name, build_model):
    path = FORMATS_DIRECTORY / f"{name}.weights.h5"
    expected = np.load(FORMATS_DIRECTORY / f"{name}.npz")
    with pytest.raises(ValueError, match="different dilation schedule") as error:
        build_model().load_weights(path)
    model = build_model(**parse_suggested_arguments(str(error.value)))
    model.load_weights(path)
    assert_close(model(expected["x"]), expected["y"], 1e-5)


def test_a_single_pair_equals_a_list_with_that_pair_first(tmp_path):
    path = tmp_path / "model.weights.h5"
    x = np.load(FORMATS_DIRECTORY / "v3_fit.npz")["x"]
    saved = build_classifier([1, 6, 17], extra_taps=(1, 2))
    saved.save_weights(path)
    loaded = build_classifier([1, 6, 17], extra_taps=[(1, 2), (0, 0), (0, 0)])
    loaded.load_weights(path)
    assert_close(loaded(x), keras.ops.convert_to_numpy(saved(x)))
