"""Receptive field plots. They require matplotlib, which the `plot` extra installs."""

from typing import Any

import keras
import numpy as np

from keras_tcn_layers.inspection.effective_receptive_field import effective_receptive_field
from keras_tcn_layers.inspection.summary import describe_output, resolve_window
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.schedules.receptive_field import compute_dependencies

_MAX_EDGES = 2_000_000
_MAX_MARKER_SIZE = 22.0


def plot_receptive_field(tcn: TCN, length: int | None = None, ax: Any = None) -> Any:
    """Plot one row of steps per convolution, and highlight the steps that a single output depends on.

    Args:
        tcn: A built layer.
        length: The window length. Defaults to the layer's input length or, if unknown, its receptive field.
        ax: The matplotlib axes to draw on. Defaults to the axes of a new figure.

    Returns:
        The matplotlib figure.

    Raises:
        TypeError: If `tcn` is not a `TCN`.
        ValueError: If `tcn` is not built, or the window is too long to plot.
        ImportError: If matplotlib is not installed.
    """
    if not isinstance(tcn, TCN):
        raise TypeError(
            f"`tcn` must be a TCN layer. Received: an instance of {type(tcn).__name__}. To get the layer "
            "from a model, call `model.get_layer(name)`."
        )
    step_count = resolve_window(tcn, length) or tcn.receptive_field
    extents = tcn.schedule.kernel_extents
    if step_count * (len(extents) + 1) * tcn.kernel_size > _MAX_EDGES:
        raise ValueError(f"A window of {step_count:,} steps is too long to plot. Pass a smaller `length`.")
    ax = ax or create_axes(height=1.6 + 0.3 * len(extents))

    output_step = step_count // 2 if tcn.padding == "same" else step_count - 1
    bitsets = compute_dependencies(tcn.schedule.blocks, tcn.skip_sum, step_count, output_step)
    # Level 0 is the input, and level i is the output of convolution i - 1.
    required_steps = [_list_set_bits(bitset) for bitset in bitsets]
    edges = []
    for level, extent in enumerate(extents):
        offsets = np.arange(extent.taps) * extent.dilation - extent.left_context
        targets = np.repeat(required_steps[level + 1], len(offsets))
        sources = (required_steps[level + 1][:, None] + offsets).ravel()
        in_bounds = (sources >= 0) & (sources < step_count)
        for source, target in zip(sources[in_bounds], targets[in_bounds], strict=True):
            edges.append(((source, level), (target, level + 1)))

    from matplotlib.collections import LineCollection

    marker_size = min(_MAX_MARKER_SIZE, max(0.5, 1500 / step_count))
    level_count = len(required_steps)
    grid = np.meshgrid(np.arange(step_count), np.arange(level_count))
    ax.scatter(*grid, s=marker_size, color="0.82", linewidths=0, label="unused")
    ax.add_collection(LineCollection(edges, colors="C0", linewidths=0.5, alpha=0.4))
    steps = np.concatenate(required_steps)
    levels = np.repeat(np.arange(level_count), list(map(len, required_steps)))
    ax.scatter(steps, levels, s=marker_size, color="C0", linewidths=0, label="required", zorder=3)

    labels = ["input"]
    for i, extent in enumerate(extents):
        suffix = "" if extent.taps == tcn.kernel_size else f", {extent.taps} taps"
        labels.append(f"block {i // 2}, conv {i % 2}, dilation {extent.dilation}{suffix}")
    ax.set_yticks(range(level_count), labels)
    ax.locator_params("x", integer=True)
    required_fraction = sum(map(len, required_steps[1:])) / (step_count * len(extents))
    ax.set(
        xlabel="time step (reversed)" if tcn.go_backwards else "time step",
        title=(
            f"Receptive field {tcn.receptive_field:,}: {describe_output(tcn)} requires "
            f"{required_fraction:.0%} of the activations"
        ),
    )
    marker_scale = (_MAX_MARKER_SIZE / marker_size) ** 0.5
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, markerscale=marker_scale)
    return ax.figure


def plot_effective_receptive_field(model: keras.Model, x: Any, ax: Any = None) -> Any:
    """Plot `effective_receptive_field(model, x)` against the lag.

    Args:
        model: A model with a float series input.
        x: A batch of representative windows, in the structure of the model's inputs.
        ax: The matplotlib axes to draw on. Defaults to the axes of a new figure.

    Returns:
        The matplotlib figure.

    Raises:
        ValueError: If `effective_receptive_field` rejects `model` or `x`.
        ImportError: If matplotlib is not installed.
    """
    influence = effective_receptive_field(model, x)
    ax = ax or create_axes(height=3.2)
    cutoff_lag = int(np.searchsorted(np.cumsum(influence), 0.95 * influence.sum()))
    ax.stairs(influence, np.arange(len(influence) + 1) - 0.5, fill=True)
    ax.axvline(cutoff_lag + 0.5, color="C1", label=f"95% of the influence is within lag {cutoff_lag}")
    ax.set(xlabel="lag (0 is the newest step)", ylabel="RMS gradient norm", title="Effective receptive field")
    ax.locator_params("x", integer=True)
    ax.legend()
    return ax.figure


def create_axes(height: float) -> Any:
    """Return the axes of a new figure `height` inches high, or raise ImportError without matplotlib."""
    return create_subplots(1, 1, height)[0, 0]


def create_subplots(
    row_count: int, column_count: int, row_height: float, width: float = 9, **options: Any
) -> Any:
    """Return a 2D array of axes in a new figure. Sizes are in inches, and `options` go to `plt.subplots`."""
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("Plotting requires matplotlib. Run `pip install matplotlib`.") from None
    size = (width, row_count * row_height)
    return plt.subplots(
        row_count, column_count, squeeze=False, figsize=size, layout="constrained", **options
    )[1]


def _list_set_bits(bitset: int) -> np.ndarray:
    """Return the indices of the set bits of `bitset`.

    >>> _list_set_bits(0b1101).tolist()
    [0, 2, 3]
    """
    return np.flatnonzero(np.array(list(f"{bitset:b}"))[::-1] == "1")
