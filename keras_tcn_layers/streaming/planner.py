"""Validates a stream's options against the model, and searches for the best plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.graph.audio import get_frame_step
from keras_tcn_layers.graph.keras_graph import KerasGraph, find_stateful_layer
from keras_tcn_layers.graph.nodes import Node, OpaqueNode, RecurrentNode, SeriesNode, StridedNode, ViewNode
from keras_tcn_layers.graph.temporal_graph import Replacements, TemporalGraph
from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.validation import MAX_LENGTH, MAX_WIDTH, validate_bool, validate_int

_MAX_REPEATS = 512
# Copy cost is ignored for states of at most this many values.
_NEGLIGIBLE_STATE_SIZE = 2048
# Even if ring buffers are not copied, the fully cached state adds this fraction to the arithmetic's cost.
_STATE_PENALTY = 0.1
# The search stops at this total cost, in rows visited. A node costs as much as `_SEARCH_COST_PER_NODE` rows.
_MAX_SEARCH_COST = 2**25
_SEARCH_COST_PER_NODE = 400

# The cache depth of each node whose caching is optional; see `Plan`.
type CacheDepths = tuple[float, ...]


@dataclass(frozen=True)
class StreamOptions:
    """The keyword arguments of `Stream`, which documents them."""

    every: int | None = None
    delay: int | None = None
    span: int = 1
    length: int | None = None
    unbounded: bool = False


class Planner:
    """Generates the plans of one stream. They all produce the same outputs, and differ in what they cache.

    Args:
        graph: The model's Keras graph.
        options: The stream's options.
        copying: The cost of copying one state value per window, in multiply-accumulates.
        replacements: Substitutes for some of the model's calls and dtypes.

    Attributes:
        every: The number of samples between consecutive windows.
        window: The window length in steps, or None for an unbounded stream.
        delay: The `delay` of sequence outputs, or 0 if there are none.
        span: The `span` of sequence outputs, or 1 if there are none.
        warmup: The number of windows that precede the first full window.
        output_rows: The rows of each output that a window returns.
        fully_cached_plan: The plan that caches every row that can be cached.

    Raises:
        ValueError: If the model cannot be streamed with `options`.
    """

    def __init__(
        self,
        graph: KerasGraph,
        options: StreamOptions,
        copying: float,
        replacements: Replacements | None = None,
    ) -> None:
        every = get_frame_step(graph.model) if options.every is None else options.every
        self.every = validate_int("every", every, MAX_WIDTH)
        self._copy_cost = copying
        is_stateful = find_stateful_layer(graph.model) is not None
        unbounded = validate_bool("unbounded", options.unbounded) or is_stateful
        if unbounded and options.length is not None:
            subject = "A stateful model" if is_stateful else "A stream with unbounded=True"
            raise ValueError(
                f"{subject} uses the entire history, and has no window. Received: length={options.length}. "
                "Omit `length`."
            )
        # An unbounded stream has a nominal length that is a multiple of every stride that divides `every`.
        nominal_length = self.every * 2**32 if unbounded else None
        self.temporal_graph = TemporalGraph(
            graph,
            options.length,
            series_length=nominal_length,
            unbounded=unbounded,
            every=self.every,
            replacements=replacements,
        )
        self.window = None if unbounded else self.temporal_graph.window
        self._validate_window()
        if is_stateful and not options.unbounded:
            _validate_stateful_model(self.temporal_graph)
        self.delay, self.span = self._resolve_delay_and_span(options)
        self.output_rows = self.get_output_rows(self.temporal_graph)
        self.warmup = (self._count_samples_to_first_output() - 1) // self.every

        self.fully_cached_plan = Plan(self.temporal_graph, self.output_rows, self.every)
        self._plans: dict[CacheDepths, Plan] = {}
        self._search_cost = 0
        # The nodes that can be either cached or recomputed.
        self._optional_nodes: list[Node] = []
        if not unbounded:
            cached_nodes = self.fully_cached_plan.cache_lookups
            self._optional_nodes = [node for node in cached_nodes if not isinstance(node, SeriesNode)]

    def get_output_rows(self, temporal_graph: TemporalGraph) -> list[np.ndarray]:
        """Return the rows that `delay` and `span` select from each output of `temporal_graph`."""
        output_rows = []
        for node in temporal_graph.outputs:
            if isinstance(node, OpaqueNode):
                output_rows.append(np.zeros(1, int))
            else:
                stop = node.length - self.delay
                output_rows.append(np.arange(stop - self.span, stop))
        return output_rows

    def estimate_cost(self, plan: Plan) -> float:
        """Return the estimated cost of `plan` per window, in multiply-accumulates."""
        state_penalty = _STATE_PENALTY * plan.state_size / max(self.fully_cached_plan.state_size, 1)
        copied_size = max(plan.state_size - _NEGLIGIBLE_STATE_SIZE, 0)
        return plan.op_count * (1 + state_penalty) + self._copy_cost * copied_size

    def find_fastest_plan(self) -> Plan:
        """Return the plan with the lowest `estimate_cost` that a local search finds."""
        if self.fully_cached_plan.state_size <= _NEGLIGIBLE_STATE_SIZE or not self._optional_nodes:
            return self.fully_cached_plan
        self._search_cost = 0
        depths = (math.inf,) * len(self._optional_nodes)
        # Raise the copy cost in stages, and start each search from the previous result.
        for fraction in (1 / 16, 1 / 4, 1) if self._copy_cost > 1 else (1,):
            discount = (1 - fraction) * self._copy_cost
            depths = self._optimize_depths(
                depths, lambda plan, discount=discount: self.estimate_cost(plan) - discount * plan.state_size
            )
        return min(self._plans.values(), key=self.estimate_cost)

    def make_uncached_plan(self) -> Plan:
        """Return the plan that caches only the inputs, and recomputes the window."""
        if not self._optional_nodes:
            return self.fully_cached_plan
        return self._get_plan((0,) * len(self._optional_nodes))

    def find_pareto_plans(self, estimate_memory: Callable[[Plan], float]) -> list[Plan]:
        """Search for plans that trade speed for memory.

        Args:
            estimate_memory: Returns the memory that a plan needs.

        Returns:
            The plans found that need less memory than every faster one, from the fastest to the smallest.
        """
        depths = (math.inf,) * len(self._optional_nodes)
        min_cost = self.estimate_cost(self.find_fastest_plan())
        # Minimize `cost + weight * memory` for geometrically increasing weights.
        weight = min_cost / max(estimate_memory(self.fully_cached_plan), 1) / 8
        self._search_cost = 0
        while self._optional_nodes and weight < 4 * self.estimate_cost(self.make_uncached_plan()):
            depths = self._optimize_depths(
                depths, lambda plan, weight=weight: self.estimate_cost(plan) + weight * estimate_memory(plan)
            )
            if not any(depths):
                break
            weight *= 2
        pareto_plans: list[Plan] = []
        for plan in sorted([self.fully_cached_plan, *self._plans.values()], key=self.estimate_cost):
            if not pareto_plans or estimate_memory(plan) < estimate_memory(pareto_plans[-1]):
                pareto_plans.append(plan)
        return pareto_plans

    def _get_plan(self, depths: CacheDepths) -> Plan:
        """Return the plan for the cache depths `depths`, which is built on first use."""
        if depths not in self._plans:
            cache_depths = dict(zip(self._optional_nodes, depths, strict=True))
            plan = Plan(self.temporal_graph, self.output_rows, self.every, cache_depths)
            self._search_cost += sum(_SEARCH_COST_PER_NODE + len(x) for x in plan.computed_rows.values())
            self._plans[depths] = plan
        return self._plans[depths]

    def _optimize_depths(self, depths: CacheDepths, cost_function: Callable[..., float]) -> CacheDepths:
        """Minimize `cost_function(plan)` by coordinate descent from `depths`.

        Each step restores, shortens or removes one node's ring buffer, or swaps it with the previous node's.
        """
        previous_depths = None
        while depths != previous_depths and self._search_cost < _MAX_SEARCH_COST:
            previous_depths = depths
            for i, node in enumerate(self._optional_nodes):
                candidates = [
                    (*depths[:i], depth, *depths[i + 1 :]) for depth in (math.inf, node.length // 8, 0)
                ]
                if i and (depths[i - 1] == math.inf) != (depths[i] == math.inf):
                    candidates.append((*depths[: i - 1], depths[i], depths[i - 1], *depths[i + 1 :]))
                depths = min(depths, *candidates, key=lambda x: cost_function(self._get_plan(x)))
                if self._search_cost > _MAX_SEARCH_COST:
                    break
        return depths

    def _validate_window(self) -> None:
        """Raise a ValueError unless the model has a time axis, and a known window or a valid `every`."""
        graph = self.temporal_graph
        if not graph.streamed_inputs:
            raise ValueError(
                f"Model '{graph.keras_graph.model.name}' cannot be streamed: no input has a time axis."
            )
        if not graph.unbounded and self.window is None:
            raise ValueError(
                "The model accepts any sequence length, so the stream's window is unknown. Pass `length` "
                "(the length that it was trained on), or unbounded=True to use the entire history."
            )
        validate_int("length", self.window or 1, MAX_LENGTH)
        strided_node = next((node for node in graph.nodes if self.every % node.period), None)
        if graph.unbounded and strided_node and strided_node.call:
            period = math.lcm(*(node.period for node in graph.nodes))
            raise ValueError(
                f"Layer {strided_node.call.label} has a stride, so in an unbounded stream `every` must be a "
                f"multiple of {period}. Received: every={self.every}. Pass every={period}, or stream over a "
                "window."
            )

    def _resolve_delay_and_span(self, options: StreamOptions) -> tuple[int, int]:
        """Validate and return `delay` and `span` of `options`, or `(0, 1)` if no output is a sequence."""
        span = validate_int("span", options.span, MAX_LENGTH)
        delay = validate_int("delay", 0 if options.delay is None else options.delay, MAX_LENGTH, 0)
        graph = self.temporal_graph
        sequence_names = {
            node: name
            for node, name in zip(graph.outputs, graph.keras_graph.output_names, strict=True)
            if not isinstance(node, OpaqueNode)
        }
        for node in sorted(sequence_names, key=lambda node: -node.lookahead):
            if options.delay is None and node.lookahead:
                raise ValueError(_format_lookahead_error(sequence_names[node], node, span))
            if delay + span > node.length:
                raise ValueError(
                    f"Output '{sequence_names[node]}' has {node.length} steps per window, so `delay + span` "
                    f"must be at most {node.length}. Received: delay={delay}, span={span}."
                )
        return (delay, span) if sequence_names else (0, 1)

    def _count_samples_to_first_output(self) -> int:
        """Return the number of samples after which every row in `output_rows` exists."""
        if self.window:
            return self.window
        graph = self.temporal_graph
        oldest_rows = [(x, int(rows[0])) for x, rows in zip(graph.outputs, self.output_rows, strict=True)]
        for node in graph.nodes:
            if isinstance(node, OpaqueNode):
                oldest_rows += [(x.inputs[0], x.start) for x in node.inputs if isinstance(x, ViewNode)]
        sample_counts = [
            int(graph.series_length - row * node.rate)
            for node, row in oldest_rows
            if not isinstance(node, OpaqueNode)
        ]
        return max([1, *sample_counts])


def _validate_stateful_model(graph: TemporalGraph) -> None:
    """Raise a ValueError if a layer of `graph` depends on earlier chunks but is not stateful.

    Keras restarts such a layer at every chunk. A stream does not, so their outputs would differ.
    """
    selected_steps = {
        x for node in graph.nodes if isinstance(node, OpaqueNode) for x in node.inputs if x.length == 1
    }
    for node in graph.nodes:
        if isinstance(node, StridedNode) and node not in selected_steps:
            spans_chunks = node.start or (node.size - 1) * node.dilation >= node.stride
            needs_state = spans_chunks or (graph.window or 0) % node.period
        else:
            needs_state = isinstance(node, RecurrentNode)
        if needs_state and node.call and not find_stateful_layer(node.call.operation):
            raise ValueError(
                f"The model is stateful, but layer {node.call.label} is not, so Keras restarts that layer at "
                "each chunk and the outputs depend on the chunk boundaries. Make that layer stateful too, or "
                "pass unbounded=True to give it the entire history."
            )


def check_repeats(plan: Plan, window_count: int) -> None:
    """Raise a ValueError if one call of `plan` on `window_count` windows would unroll too many ops."""
    repeat_count = plan.count_repeats(window_count)
    if repeat_count > _MAX_REPEATS:
        raise ValueError(
            f"A call may contain at most {_MAX_REPEATS} recurrent steps, or windows that must be run one at "
            f"a time. Received: {repeat_count}. Use a smaller `chunk` or `every`."
        )


def _format_lookahead_error(output_name: str, output: Node, span: int) -> str:
    """Return the error message for a non-causal `output` that is streamed without `delay`."""
    origin = output
    while sources := [x for x in origin.inputs if x.lookahead]:
        origin = max(sources, key=lambda x: x.lookahead)
    cause = f"Output '{output_name}' is not causal"
    if origin.call:
        cause += f", because of layer {origin.call.label}"
    if output.lookahead + span > output.length:
        return (
            f"{cause}, and no step is ever final: later samples change all of them. Pass delay=0 for the "
            "newest step of each window, or a larger `delay` for a step with more future context."
        )
    return (
        f"{cause}, so its newest {output.lookahead} steps depend on padding. Pass delay={output.lookahead} "
        "for steps that later samples do not change, or delay=0 for the newest step regardless."
    )
