"""Formats the text that `TCN.summary` prints."""

from typing import Any

import numpy as np

from keras_tcn_layers.graph.keras_graph import KerasGraph
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.streaming.cost_report import describe_cost
from keras_tcn_layers.streaming.planner import Planner, StreamOptions
from keras_tcn_layers.validation import validate_int

_MIN_COLUMN_WIDTH = 10


def resolve_window(tcn: TCN, length: int | None) -> int | None:
    """Return the window length to describe, or None if it is unknown.

    Args:
        tcn: A built layer.
        length: The requested length. None means the input length that `tcn` was built for.

    Raises:
        ValueError: If `tcn` is not built, or `length` is not a positive integer.
    """
    if not tcn.built:
        raise ValueError(
            f"Layer '{tcn.name}' is not built. Add it to a model with a `keras.Input`, or call it on data."
        )
    build_config: Any = tcn.get_build_config()
    return build_config["input_shape"][1] if length is None else validate_int("length", length)


def describe_output(tcn: TCN) -> str:
    """Return a phrase that names the output step of `tcn` whose receptive field is reported."""
    if not tcn.return_sequences:
        return "the output"
    return "the middle step" if tcn.padding == "same" else "the last step"


def format_summary(tcn: TCN, length: int | None) -> str:
    """Format a table of the blocks, a comparison of receptive field and window, and the streaming cost.

    Args:
        tcn: A built layer.
        length: The window length; see `resolve_window`.

    Returns:
        The text, without a trailing newline.
    """
    window = resolve_window(tcn, length)
    receptive_field = 1
    rows: list[tuple[object, ...]] = [("block", "dilation", "taps", "filters", "weights", "receptive field")]
    for i, block in enumerate(tcn.blocks):
        receptive_field += block.receptive_field - 1
        taps = ", ".join(str(extent.taps) for extent in block.kernel_extents)
        weight_count = f"{block.count_params():,}"
        rows.append((i, block.dilation_rate, taps, block.filters, weight_count, f"{receptive_field:,}"))
    if not np.any(tcn.extra_taps):  # Every kernel has `kernel_size` taps, so omit that column.
        rows = [(*row[:2], *row[3:]) for row in rows]
    widths = [max(_MIN_COLUMN_WIDTH, len(str(heading)) + 2) for heading in rows[0]]
    lines = ["".join(f"{cell:>{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows]

    lines.append(
        f"{tcn.name}: {tcn.count_params():,} weights, a receptive field of {receptive_field:,} steps"
    )
    if window is None:
        lines.append("The window is unknown; pass `length` to compare it with the receptive field.")
    else:
        ignored_count = tcn.schedule.count_unseen_steps(window)
        padding_count = receptive_field - 1 - sum(tcn.schedule.count_covered_steps(window))
        lines.append(
            f"Window of {window:,} steps: {ignored_count:,} ignored by {describe_output(tcn)} "
            f"({ignored_count / window:.0%}); {padding_count:,} steps of the receptive field are zero "
            f"padding ({padding_count / receptive_field:.0%})"
        )
    lines.append(_describe_streaming_cost(tcn, window))
    return "\n".join(lines)


def _describe_streaming_cost(tcn: TCN, window: int | None) -> str:
    """Return a sentence on the cost of streaming `tcn` alone over `window` steps."""
    if tcn.return_state or (window is None and (tcn.padding == "same" or tcn.go_backwards)):
        return "For the streaming cost, print `Stream(model)`."
    unbounded = tcn.stateful or window is None
    options = StreamOptions(delay=0, length=None if unbounded else window, unbounded=unbounded)
    planner = Planner(KerasGraph(tcn, lone_layer=True), options, 0)
    cost = describe_cost(planner, planner.find_fastest_plan())
    return f"In {'an unbounded' if unbounded else 'a'} stream with no mask, {cost}."
