"""`TCN.summary`, the receptive field plots, and `effective_receptive_field`."""

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import (
    TCN,
    Stream,
    effective_receptive_field,
    plot_effective_receptive_field,
    plot_receptive_field,
)
from tests.support.models import WINDOW, build_conditioned_model, build_window_model, make_series, make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_summary_matches_manual_calculation(capsys):
    layer = TCN([4, 5], name="t")
    model = build_sequential((10, 3), layer)
    layer.summary()
    _, first_row, second_row, *footer = capsys.readouterr().out.splitlines()
    # Kernels, biases and gains of two convolutions, then the shortcut's kernel and bias.
    assert first_row.split() == ["0", "1", "4", str(36 + 8 + 48 + 8 + 12 + 4), "5"]
    assert second_row.split() == ["1", "2", "5", str(60 + 10 + 75 + 10 + 20 + 5), "13"]
    assert footer == [
        "t: 296 weights, a receptive field of 13 steps",
        "Window of 10 steps: 0 ignored by the output (0%); "
        "3 steps of the receptive field are zero padding (23%)",
        f"In a stream with no mask, {Stream(model).reason}.",
    ]
    layer.summary(20)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Window of 20 steps: 7 ignored by the output (35%); "
        "0 steps of the receptive field are zero padding (0%)",
        # Streaming computes one row per kernel. Recomputing needs 11, 5, 3 and 1 rows of the convolutions,
        # and 5 and 1 of the shortcuts. The state has 2 * dilation input rows per convolution.
        "In a stream with no mask, each output costs 251 multiply-accumulates (recomputing the window "
        "costs 971), and the state contains 50 values.",
    ]
    with pytest.raises(ValueError, match="not built"):
        TCN().summary()


@pytest.mark.parametrize("padding", ["causal", "same"])
@pytest.mark.parametrize(("kernel_size", "dilations", "skip_sum"), [(2, [1, 9], False), (4, [2, 8], True)])
def test_plot_and_summary_match_the_steps_with_nonzero_gradient(
    capsys, padding, kernel_size, dilations, skip_sum
):
    layer = TCN(3, kernel_size, dilations, activation="tanh", padding=padding, skip_sum=skip_sum)
    with pytest.warns(UserWarning, match="ignores") as warnings:
        model = build_sequential((60, 1), layer)
    points = plot_receptive_field(model.layers[0]).axes[0].collections[-1].get_offsets()
    influential_steps = np.flatnonzero(effective_receptive_field(model, make_random_array(3, 60, 1))[::-1])
    assert points[points[:, 1] == 0, 0].tolist() == influential_steps.tolist()
    layer.summary()
    assert f": {60 - len(influential_steps)} ignored" in capsys.readouterr().out
    assert f"ignores {60 - len(influential_steps)} of" in str(warnings[0].message)


@pytest.mark.parametrize("return_sequences", [False, True])
def test_lags_count_from_the_last_unmasked_step(return_sequences):
    model = build_sequential((None, 3), layers.Masking(), make_tcn(return_sequences))
    x = make_random_array(4, 14, 3)
    padded = np.stack([np.pad(row, [(i, 5 - i), (0, 0)]) for i, row in enumerate(x)])
    assert_close(
        effective_receptive_field(model, padded), np.pad(effective_receptive_field(model, x), (0, 5))
    )


@pytest.mark.parametrize(("output_count", "tolerance"), [(2, 1e-4), (40, 0.1)])
def test_effective_receptive_field_of_a_linear_model_is_its_impulse_response(output_count, tolerance):
    model = build_window_model(make_tcn(True, activation="linear"), layers.Dense(output_count))
    impulses = np.eye(WINDOW * 3).reshape(-1, WINDOW, 3)
    response = to_numpy(model(impulses) - model(0 * impulses))[:, -1].reshape(WINDOW, -1)
    expected = np.linalg.norm(response, axis=1)[::-1]
    assert_close(effective_receptive_field(model, make_random_array(70, WINDOW, 3)), expected, tolerance)


def test_effective_receptive_field_and_its_plot_accept_several_inputs():
    model = build_conditioned_model()
    x = make_series(model, WINDOW)
    influence = effective_receptive_field(model, {"static": x[1], "series": x[0]})
    assert influence[:5].all() and not influence[13:].any()
    assert_close(plot_effective_receptive_field(model, x).axes[0].patches[0].get_data().values, influence)


def test_invalid_models_and_inputs_are_rejected():
    with pytest.raises(TypeError, match="get_layer"):
        plot_receptive_field(build_window_model(make_tcn()))
    with pytest.raises(ValueError, match="Embedding"):
        effective_receptive_field(
            build_sequential((8,), layers.Embedding(3, 2), make_tcn()), np.zeros((2, 8))
        )
    with pytest.raises(ValueError, match="must be a batch"):
        effective_receptive_field(build_window_model(make_tcn()), make_random_array(WINDOW, 3))
