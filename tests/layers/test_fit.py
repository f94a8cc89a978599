"""`TCN(dilations="fit")`, and `extra_taps` with one pair for each block."""

import itertools
import re

import keras
import numpy as np
import pytest

from keras_tcn_layers import TCN, ResidualBlock, Stream, plot_receptive_field
from keras_tcn_layers.schedules.exact_fit import ExactFit, compute_exact_fit
from tests.support import oracle
from tests.support.oracle import assert_close, build_sequential, make_random_array

KERNEL_SIZES = [2, 3, 5, 8]
WINDOWS = [*range(5, 700), *range(700, 16000, 97), 16000]


def assert_exact_receptive_field(fit, kernel_size, steps):
    """Assert that the last output depends on lags 0 to `steps - 1`, and on no other."""
    lag_bits = 1
    for dilation, pair in zip(fit.dilations, fit.extra_taps, strict=True):
        for extra in pair:
            for _ in range(kernel_size + extra - 1):
                lag_bits |= lag_bits << dilation
    assert lag_bits == 2**steps - 1, (fit, steps)


@pytest.mark.parametrize("kernel_size", KERNEL_SIZES)
def test_receptive_field_equals_the_window(kernel_size):
    for steps in (steps for steps in WINDOWS if steps >= 2 * kernel_size - 1):
        fit = compute_exact_fit(steps, kernel_size)
        assert_exact_receptive_field(fit, kernel_size, steps)
        assert all(later % earlier == 0 for earlier, later in itertools.pairwise(fit.dilations))
        assert compute_exact_fit(steps, kernel_size, len(fit.dilations)) == fit


@pytest.mark.parametrize("kernel_size", KERNEL_SIZES)
def test_every_block_count_of_release_0_4_is_accepted(kernel_size):
    # In 0.4.0, each block added at least `span` steps and multiplied the receptive field by at most
    # `span + 1`, and the first block had fewer than `2 * span` extra taps.
    span = 2 * (kernel_size - 1)
    for block_count in [*range(1, 16), 100]:
        min_steps = 1 + span * block_count
        max_steps = 3 * span * (span + 1) ** (block_count - 1)
        for steps in [min_steps, min(max_steps, 20000), *WINDOWS[::13]]:
            if min_steps <= steps <= max_steps:
                fit = compute_exact_fit(steps, kernel_size, block_count)
                assert len(fit.dilations) == block_count
                assert_exact_receptive_field(fit, kernel_size, steps)


def test_schedules_are_stable_so_that_saved_weights_load():
    assert compute_exact_fit(98, 3) == ExactFit((1, 4, 16), ((0, 1), (0, 3), (0, 0)))
    assert compute_exact_fit(600, 3) == ExactFit((1, 4, 16, 64), ((0, 3), (0, 0), (0, 0), (0, 4)))
    assert compute_exact_fit(98, 3, 5) == ExactFit((1, 2, 4, 8, 8), ((0, 1), (0, 0), (0, 1), (0, 0), (0, 0)))


@pytest.mark.parametrize(
    ("steps", "features", "options"),
    [
        (40, 1, {}),
        (36, 6, {"filters": [4, 5, 4], "separable": True, "skip_sum": True}),
        (70, 2, {"kernel_size": 5, "gated": True}),
    ],
)
def test_exact_fit_matches_the_oracle_in_calls_streams_and_saved_models(tmp_path, steps, features, options):
    model = build_sequential((steps, features), TCN(**{"filters": 4, **options}, dilations="fit"))
    tcn = model.layers[0]
    x = make_random_array(2, steps + 5, features)
    assert tcn.receptive_field == steps and np.any(tcn.extra_taps)
    expected = oracle.compute_tcn_sequence(tcn, x)[:, steps - 1 :]
    assert_close(model(x[:, :steps]), expected[:, 0])
    stream = Stream(model, 2)
    assert_close(stream(x)[:, stream.warmup :], expected)
    assert "padding" not in stream.reason

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert tuple(loaded.layers[0].get_config()["dilations"]) == tcn.dilations
    assert_close(loaded(x[:, :steps]), expected[:, 0])
    model.save_weights(tmp_path / "model.weights.h5")
    model_without_extra_taps = build_sequential(
        (steps, features), TCN(**{"filters": 4, **options}, dilations=tcn.dilations)
    )
    with pytest.raises(ValueError, match=re.escape(f"extra_taps={tcn.extra_taps}")):
        model_without_extra_taps.load_weights(tmp_path / "model.weights.h5")


def test_exact_fit_stream_costs_a_third_of_the_default_as_the_cost_report_predicts():
    def parse_stream_costs(**options):
        reason = Stream(keras.Sequential([keras.Input((98, 8)), TCN(8, **options)])).reason
        return [int(x.replace(",", "")) for x in re.findall(r"(?:costs|contains|about) ([\d,]+)", reason)]

    macs, _, state_size, predicted_macs = parse_stream_costs()
    fitted_macs, _, fitted_state_size = parse_stream_costs(dilations="fit")
    assert 3 * fitted_macs <= macs and 3 * fitted_state_size <= state_size
    assert predicted_macs == pytest.approx(fitted_macs, rel=0.05)


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (4, {}, "receptive field of 5 steps"),
        (None, {}, "no fixed length"),
        (50, {"kernel_size": 1}, "kernel_size=1"),
        (50, {"stacks": 2}, "stacks=2"),
        (50, {"padding": "same"}, "padding='same'"),
        (50, {"extra_taps": (1, 0)}, "extra_taps"),
        (500, {"filters": [4, 4]}, "too few .* list of length 4"),
        (9, {"filters": [4, 4, 4]}, "too many .* list of length 2"),
    ],
)
def test_unsupported_exact_fit_arguments_are_rejected(steps, options, message):
    with pytest.raises(ValueError, match=message):
        TCN.from_config(TCN(**options, dilations="fit").get_config())(keras.Input((steps, 2)))


def test_pairs_of_extra_taps_repeat_in_each_stack():
    tcn = TCN(3, 2, [1, 3], extra_taps=np.array([[1, 0], [0, 2]]), stacks=2, return_sequences=True)
    model = build_sequential((30, 2), tcn)
    x = make_random_array(2, 30, 2)
    assert [conv.kernel.shape[0] for block in tcn.blocks for conv in block.convs] == [3, 2, 2, 4] * 2
    assert tcn.receptive_field == 1 + 2 * (2 + 1 + 3 + 9)
    assert_close(model(x), oracle.compute_tcn_sequence(tcn, x))


@pytest.mark.parametrize(
    ("layer_class", "arguments", "message"),
    [
        (TCN, {"dilations": [1, 2, 4], "extra_taps": [(0, 1), (0, 1)]}, "one pair for each dilation"),
        (TCN, {"extra_taps": [(0, 1)]}, "dilations=None"),
        (TCN, {"dilations": [1, 2], "extra_taps": [(0, 1), (0,)]}, "extra_taps"),
        (TCN, {"dilations": [1, 2], "extra_taps": [(0, 1), (0, -1)]}, "extra_taps"),
        (ResidualBlock, {"extra_taps": [(0, 1)]}, "a single pair"),
    ],
)
def test_invalid_extra_taps_are_rejected(layer_class, arguments, message):
    with pytest.raises(ValueError, match=message):
        layer_class(4, **arguments)


def test_summary_and_plot_show_the_kernel_sizes(capsys):
    tcn = TCN(2, dilations="fit")
    build_sequential((98, 1), tcn)
    tcn.summary()
    rows = capsys.readouterr().out.splitlines()[1:4]
    assert [row.split()[1:4] for row in rows] == [["1", "3,", "4"], ["4", "3,", "6"], ["16", "3,", "3"]]
    labels = [label.get_text() for label in plot_receptive_field(tcn).axes[0].get_yticklabels()]
    assert labels[3:5] == ["block 1, conv 0, dilation 4", "block 1, conv 1, dilation 4, 6 taps"]


@pytest.mark.parametrize(
    ("steps", "kernel_size", "dilations"), [(8, 3, (1,)), (9, 3, (1, 1)), (16, 3, (1, 2)), (64, 8, (1, 3))]
)
def test_short_window_gets_two_blocks_if_they_fit(steps, kernel_size, dilations):
    tcn = TCN(4, kernel_size, dilations="fit")
    tcn.build((None, steps, 2))
    assert (tcn.dilations, tcn.receptive_field) == (dilations, steps)


def test_short_fitted_stack_attenuates_its_input_as_much_as_four_blocks():
    def compute_projection_rms(**kwargs):
        tcn = TCN(64, seed=0, **kwargs)
        tcn.build((None, 30, 16))
        return np.sqrt(np.mean(keras.ops.convert_to_numpy(tcn.blocks[0].projection.kernel) ** 2))

    assert compute_projection_rms(dilations="fit") == pytest.approx(
        compute_projection_rms(dilations=[1, 2, 4, 8]), rel=1e-3
    )
