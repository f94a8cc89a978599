"""Determines which rows of each node a call computes, and which it reads from the cache of earlier calls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_tcn_layers.graph.nodes import (
    Node,
    OpaqueNode,
    RecurrentNode,
    SeriesNode,
    SlidingWindowNode,
    UnpackNode,
    ViewNode,
)
from keras_tcn_layers.graph.temporal_graph import TemporalGraph
from keras_tcn_layers.streaming.gather import find_runs

# Rows that form more runs than this are filled in to a regular grid, if that multiplies their number by less
# than the fill ratio.
_MAX_RUNS = 4
_MAX_WINDOW_FILL_RATIO = 2.0
_MAX_STREAM_FILL_RATIO = 1.15


@dataclass(frozen=True)
class CacheLookup:
    """The source of each cached row of a node.

    Attributes:
        rows: The rows that are read from the cache, in ascending order.
        written_rows: The computed rows that each window writes to the cache.
        age: For each of `rows`, how many windows earlier it was computed.
        slot: For each of `rows`, its index in that window's `written_rows`.
    """

    rows: np.ndarray
    written_rows: np.ndarray
    age: np.ndarray
    slot: np.ndarray

    def compute_offsets(self, windows: np.ndarray | int = 0) -> np.ndarray:
        """Return the offset of each of `rows` from the end of the ring buffer, where 1 is the newest row.

        Args:
            windows: The index, within a chunk, of each window that reads the rows.

        >>> lookup = CacheLookup(np.array([3, 5]), np.array([9]), age=np.array([3, 2]), slot=np.array([0, 0]))
        >>> lookup.compute_offsets().tolist(), lookup.compute_offsets(1).tolist()
        ([3, 2], [2, 1])
        """
        return (self.age - windows) * len(self.written_rows) - self.slot


@dataclass(frozen=True, eq=False)
class RingBufferSpec:
    """The specification of one ring buffer of a stream's state.

    Attributes:
        key: `(node, 0)` for cached rows, or `(node, i)` for the i-th state tensor of a recurrent node.
        offsets: The offsets that a call reads, in descending order. 1 is the newest row.
        rows: The maximum number of rows that a call appends.
        width: The number of values per row.
        dtype: The dtype of the values.
    """

    key: tuple[Node, int]
    offsets: list[int]
    rows: int
    width: int
    dtype: str

    @property
    def length(self) -> int:
        """The number of rows in the ring buffer."""
        return self.offsets[0]


class Plan:
    """The rows to compute and to cache for each node, found by a backward traversal from the outputs.

    A padding-free row of this window equals a later row of an earlier window. Among the required padding-free
    rows that are a multiple of the hop apart, only the newest is therefore computed.

    Args:
        temporal_graph: The model's temporal graph.
        output_rows: The required rows of each output.
        every: The number of samples between consecutive windows, or None for a single window.
        cache_depths: For each node, the maximum distance in rows between a cached row and the computed row
            that it equals. Nodes that are not listed are not cached. None means no limit for any node.
        cropped_node: A node to plan as if it read only padding-free rows, to estimate the saving.

    Attributes:
        computed_rows: For each node in use, the rows that are computed, in ascending order.
        cache_lookups: For each node with cached rows, the source of those rows.
        touches_padding: Whether any required row is out of bounds, and therefore padding.
    """

    def __init__(
        self,
        temporal_graph: TemporalGraph,
        output_rows: list[np.ndarray],
        every: int | None,
        cache_depths: Mapping[Node, float] | None = None,
        cropped_node: Node | None = None,
    ) -> None:
        self.temporal_graph = temporal_graph
        self.output_rows = output_rows
        self.every = every
        self.computed_rows: dict[Node, np.ndarray] = {}
        self.cache_lookups: dict[Node, CacheLookup] = {}
        self.touches_padding = False

        required_rows: dict[Node, list[np.ndarray]] = {node: [] for node in temporal_graph.nodes}
        for node, rows in zip(temporal_graph.outputs, output_rows, strict=True):
            required_rows[node].append(rows)
        for node in reversed(temporal_graph.nodes):
            if not required_rows[node]:
                continue
            rows = np.unique(np.concatenate(required_rows[node]))
            valid_rows = rows[(rows >= 0) & (rows < node.length)]
            self.touches_padding |= len(valid_rows) < len(rows)
            # Past input samples cannot be recomputed, so their cache has no limit.
            if cache_depths is None or isinstance(node, SeriesNode):
                cache_depth = math.inf
            else:
                cache_depth = cache_depths.get(node, 0)
            self.computed_rows[node] = rows = self._partition_rows(node, valid_rows, cache_depth)
            for source in node.inputs:
                if node is cropped_node:
                    required_rows[source].append(np.array(source.padding_free_rows, int))
                else:
                    required_rows[source].append(node.get_required_rows(rows, source))

    @cached_property
    def macs(self) -> int:
        """The multiply-accumulates per window of the convolutional, dense and recurrent layers."""
        return sum(node.macs * len(rows) for node, rows in self.computed_rows.items())

    @cached_property
    def op_count(self) -> int:
        """`macs`, plus one for each value that is computed or gathered."""
        return self.macs + sum(self.count_values(node) for node in self.computed_rows)

    @cached_property
    def state_size(self) -> int:
        """The number of values in the ring buffers of one series."""
        recurrent_nodes = [node for node in self.computed_rows if isinstance(node, RecurrentNode)]
        recurrent_size = sum(sum(node.widths) for node in recurrent_nodes)
        return recurrent_size + sum(map(self.get_ring_size, self.cache_lookups))

    @property
    def cached(self) -> bool:
        """Whether the plan caches anything other than inputs, possibly scaled or masked."""
        derived_nodes: set[Node] = set()
        for node in self.temporal_graph.nodes:
            if (
                node.macs
                or isinstance(node, SlidingWindowNode | RecurrentNode)
                or not derived_nodes.isdisjoint(node.inputs)
            ):
                derived_nodes.add(node)
        return self.temporal_graph.unbounded or not derived_nodes.isdisjoint(self.cache_lookups)

    @cached_property
    def is_batch_independent(self) -> bool:
        """Whether several windows can share a batch without affecting each other."""
        return all(node.is_batch_independent for node in self.computed_rows if isinstance(node, OpaqueNode))

    def get_ring_size(self, node: Node) -> int:
        """Return the number of values in the ring buffer that caches `node`."""
        return int(self.cache_lookups[node].compute_offsets().max()) * node.width

    def count_values(self, node: Node) -> int:
        """Return the approximate number of values in memory while `node` is computed for one window."""
        if isinstance(node, OpaqueNode):
            return sum(x.length * x.width for x in node.inputs)
        return 0 if isinstance(node, ViewNode | UnpackNode) else len(self.computed_rows[node]) * node.width

    def count_repeats(self, window_count: int) -> int:
        """Return the number of windows or recurrent steps that a chunk of `window_count` unrolls."""
        step_counts = [
            len(rows)
            for node, rows in self.computed_rows.items()
            if isinstance(node, RecurrentNode) and node.is_unrolled
        ]
        if step_counts:
            return window_count * max(step_counts)
        return 1 if self.is_batch_independent else window_count

    def get_ring_specs(self, window_count: int, read_all_rows: bool = False) -> list[RingBufferSpec]:
        """Return the specification of each ring buffer, in node order.

        Args:
            window_count: The number of windows per call.
            read_all_rows: Whether a call receives every row of a ring buffer, or only the rows that it uses.
        """
        specs = []
        for node in self.temporal_graph.nodes:
            if node not in self.computed_rows:
                continue
            if isinstance(node, RecurrentNode):
                for i, width in enumerate(node.widths, 1):
                    specs.append(RingBufferSpec((node, i), [1], 1, width, node.dtype))
            if lookup := self.cache_lookups.get(node):
                length = int(lookup.compute_offsets().max())
                if read_all_rows:
                    offsets = np.arange(1, length + 1)
                    row_count = length
                else:
                    # Later windows find all their cached rows within the chunk.
                    windows = np.arange(min(window_count, lookup.age.max()))[:, None]
                    offsets = np.unique(lookup.compute_offsets(windows))
                    row_count = min(window_count * len(lookup.written_rows), length)
                descending_offsets = offsets[offsets > 0][::-1].tolist()
                specs.append(RingBufferSpec((node, 0), descending_offsets, row_count, node.width, node.dtype))
        return specs

    def _partition_rows(self, node: Node, rows: np.ndarray, cache_depth: float) -> np.ndarray:
        """Return the rows of `node` to compute, and record the other required `rows` in `cache_lookups`.

        With a hop of 2, rows 3 and 5 were computed as row 9 of earlier windows, and row 8 is computed now:

            rows          3  5  8  9
            source_rows   9  9  8  9
            age           3  2  0  0
        """
        if isinstance(node, ViewNode) or not len(rows):
            return rows
        if isinstance(node, UnpackNode) or (isinstance(node, SeriesNode) and self.every is None):
            return np.arange(node.length)
        if self.every is None or not (node.is_cacheable and cache_depth):
            return self._fill_to_grid(rows)

        # The row grids of two windows coincide if they are `cycle` samples, or `hop` rows, apart.
        cycle = math.lcm(self.every, node.period)
        hop = int(cycle / node.rate)
        is_padding_free = (rows >= node.padding_free_rows.start) & (rows < node.padding_free_rows.stop)
        is_sequential = isinstance(node, SeriesNode | RecurrentNode)
        if is_sequential or self.temporal_graph.unbounded:
            # Only the last `hop` rows are new in a call. In an unbounded stream, an older row may precede
            # the first sample.
            source_rows = node.length - 1 - (node.length - 1 - rows) % hop
        else:
            phases, phase_indices = np.unique(rows % hop, return_inverse=True)
            newest_by_phase = np.zeros(len(phases), int)
            np.maximum.at(newest_by_phase, phase_indices[is_padding_free], rows[is_padding_free])
            newest_rows = newest_by_phase[phase_indices]
            source_rows = np.where(is_padding_free & (newest_rows - rows <= cache_depth), newest_rows, rows)

        if is_sequential:
            computed_rows = np.arange(node.length - hop, node.length)
        else:
            uses_cache = np.isin(source_rows, source_rows[source_rows != rows])
            uses_cache |= is_padding_free & (cache_depth == math.inf)
            computed_rows = np.union1d(source_rows[uses_cache], self._fill_to_grid(rows[~uses_cache]))

        is_cached = ~np.isin(rows, computed_rows)
        if is_cached.any():
            written_rows, slot = np.unique(source_rows[is_cached], return_inverse=True)
            age = (source_rows[is_cached] - rows[is_cached]) // hop * (cycle // self.every)
            self.cache_lookups[node] = CacheLookup(rows[is_cached], written_rows, age, slot)
        return computed_rows

    def _fill_to_grid(self, rows: np.ndarray) -> np.ndarray:
        """Return a regular grid that contains `rows`, if they are irregular and it adds few; else `rows`.

        A regular grid needs one convolution, whereas irregular rows also need a gather.
        """
        if len(rows) <= 2 * _MAX_RUNS or find_runs(rows, _MAX_RUNS) is not None:
            return rows
        spacing = np.gcd.reduce(np.diff(rows))
        max_ratio = _MAX_STREAM_FILL_RATIO if self.every else _MAX_WINDOW_FILL_RATIO
        if rows[-1] - rows[0] < max_ratio * spacing * len(rows):
            return np.arange(rows[0], rows[-1] + 1, spacing)
        return rows


def make_window_plan(temporal_graph: TemporalGraph) -> Plan:
    """Return the plan that computes every output row of one window of `temporal_graph`, with no cache."""
    return Plan(temporal_graph, [np.arange(node.length) for node in temporal_graph.outputs], None)
