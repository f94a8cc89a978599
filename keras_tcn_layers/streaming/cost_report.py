"""Describes a plan's cost and how to reduce it, for `Stream.reason`, the export report and `TCN.summary`."""

import math

from keras import layers

from keras_tcn_layers.graph.nodes import GlobalPoolNode, OpaqueNode
from keras_tcn_layers.graph.temporal_graph import TemporalGraph
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.schedules.exact_fit import compute_exact_fit
from keras_tcn_layers.schedules.receptive_field import TapPair
from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.streaming.planner import Planner

_GLOBAL_POOLING_LAYERS = (layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D)
# A change is suggested only if it saves more than this fraction of the multiply-accumulates.
_MIN_SAVING = 0.3


def describe_cost(planner: Planner, plan: Plan) -> str:
    """Describe the cost of a stream, and the changes that would reduce it.

    Args:
        planner: The stream's planner.
        plan: The selected plan.

    Returns:
        One or more sentences, without the initial capital and the final period.
    """
    unknown_node = next((node for node in plan.computed_rows if not node.has_known_macs), None)
    has_known_cost = unknown_node is None
    if unknown_node is not None:
        assert unknown_node.call
        cost = f"layer {unknown_node.call.label} has no cost estimate"
    else:
        subject = f"each window returns {planner.span:,} outputs and" if planner.span > 1 else "each output"
        cost = f"{subject} costs {plan.macs:,} multiply-accumulates"
        if planner.window:
            cost += f" (recomputing the window costs {planner.make_uncached_plan().macs:,})"
    sentences = [f"{cost}, and the state contains {plan.state_size:,} values"]

    cached_plan = planner.fully_cached_plan
    nodes = planner.temporal_graph.nodes
    opaque_node = next((x for x in nodes if isinstance(x, OpaqueNode) and x.has_sequence_input), None)
    if opaque_node is not None:
        sentences += _describe_full_window_layer(planner, opaque_node, has_known_cost)
    elif has_known_cost and planner.window and cached_plan.touches_padding:
        sentences += _describe_padding_cost(planner, planner.window)
    if has_known_cost and _is_significant_saving(cached_plan.macs, plan.macs):
        sentences.append(
            f"With a state of {cached_plan.state_size:,} values it would cost {cached_plan.macs:,}, which is "
            'faster if the state is not copied: use state="external" and, on TFLite Micro, a larger `max_ram`'
        )
    return ". ".join(sentences)


def _is_significant_saving(macs: int, baseline_macs: int) -> bool:
    return macs < (1 - _MIN_SAVING) * baseline_macs


def _describe_full_window_layer(planner: Planner, node: OpaqueNode, has_known_cost: bool) -> list[str]:
    """Return sentences about `node`, the first node that reads the full window, and its alternatives."""
    assert node.call
    layer = node.call.operation
    if isinstance(node, GlobalPoolNode):
        source = node.source
        sentences = [f"Layer {node.call.label} pools in two stages, and the first stage is cached"]
    else:
        source = node.inputs[0]
        sentences = [f"Layer {node.call.label} reads the full window at each call"]
    if isinstance(layer, layers.RNN) or (isinstance(layer, TCN) and len(node.inputs) > 1):
        sentences.append("With unbounded=True it would use the entire history, and process only new steps")

    # If at least half the rows remain after cropping, their receptive fields together cover the window.
    rows = source.padding_free_rows
    can_crop = isinstance(layer, _GLOBAL_POOLING_LAYERS) and source.length / 2 <= len(rows) < source.length
    if has_known_cost and can_crop:
        macs = Plan(planner.temporal_graph, planner.output_rows, planner.every, cropped_node=node).macs
        if _is_significant_saving(macs, planner.fully_cached_plan.macs):
            sentences.append(
                f"Trained with Cropping1D(({rows.start}, {source.length - rows.stop})) before that layer, "
                f"which drops the steps that depend on padding, it would cost {macs:,}"
            )
    return sentences


def _describe_padding_cost(planner: Planner, window: int) -> list[str]:
    """Return a sentence on how to avoid padding, if the receptive field exceeds `window` at a high cost."""
    graph = planner.temporal_graph
    period = math.lcm(*(node.period for node in graph.nodes))
    max_rate = max(node.rate for node in graph.outputs)
    # The shortest window whose outputs read no padding, aligned to the strides in the same way as `window`.
    unpadded_window = math.ceil(graph.receptive_field + max_rate * (planner.delay + planner.span - 1))
    unpadded_window += (window - unpadded_window) % period
    if unpadded_window <= window or any(node.lookahead for node in graph.nodes):
        return []
    unpadded_graph = graph.with_series_length(unpadded_window)
    plan = Plan(unpadded_graph, planner.get_output_rows(unpadded_graph), planner.every)
    if not _is_significant_saving(plan.macs, planner.fully_cached_plan.macs):
        return []
    hint = _describe_exact_fit(graph, plan)
    if hint is None:
        hint = f"trained on a window of {unpadded_window:,} steps, it would cost {plan.macs:,}"
    return [f"Steps that depend on padding cannot be cached: {hint}"]


def _describe_exact_fit(graph: TemporalGraph, unpadded_plan: Plan) -> str | None:
    """Return a hint to use `dilations="fit"`, or None unless one TCN that supports it does all padding."""
    nodes = [node for node in graph.nodes if node.call and isinstance(node.call.operation, TCN)]
    if len({node.call for node in nodes}) != 1:
        return None
    call = nodes[0].call
    assert call
    tcn = call.operation
    source = nodes[0].inputs[0]
    is_only_padded_layer = (
        source.padding_free_rows == range(source.length)
        and graph.receptive_field <= source.receptive_field + (tcn.receptive_field - 1) * source.rate
    )
    if not is_only_padded_layer or tcn.stacks > 1 or source.length < 2 * tcn.kernel_size - 1:
        return None
    width = tcn.blocks[0].filters
    fit = compute_exact_fit(source.length, tcn.kernel_size)

    def count_inputs(extra_taps: tuple[TapPair, ...]) -> int:
        """Return the number of inputs that one row of every convolution reads."""
        first_size, *other_sizes = (tcn.kernel_size + extra for pair in extra_taps for extra in pair)
        return first_size * source.width + sum(other_sizes) * width

    tcn_macs = sum(
        node.macs * len(rows) for node, rows in unpadded_plan.computed_rows.items() if node.call is call
    )
    relative_change = count_inputs(fit.extra_taps) / count_inputs(tcn.schedule.block_extra_taps) - 1
    # The result is an estimate, so report two significant digits.
    macs = int(float(f"{unpadded_plan.macs + relative_change * tcn_macs:.2g}"))
    return f'trained with dilations="fit" in layer {call.label}, it would cost about {macs:,}'
